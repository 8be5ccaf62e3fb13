"""Profile files: what they keep, and what a bad one says."""

import json
import lzma
from pathlib import Path

import pytest

from parity.core.arch import LARGE_WORKSPACE, SMALL_WORKSPACE
from parity.core.errors import InputError
from parity.core.plan import Plan
from parity.cublas import profile as profiles
from parity.cublas.log import read_gemms
from parity.cublas.profile import (
    Check,
    Choice,
    Profile,
    Source,
    encode_profile,
    find_profile,
    read_profile,
    recorded_as,
)
from parity.ops import parse_case
from parity.studies.profile.checks import check_hash

LINES = (Path(__file__).parents[1] / "data/h100_cublas.jsonl").read_text().splitlines()
LOGS = {row["case"]: row["log"] for row in map(json.loads, LINES)}
PROFILE = Profile(
    Source("NVIDIA H100", "sm90", 132, "13.1.0", "2.11.0"),
    (SMALL_WORKSPACE, LARGE_WORKSPACE),
    {
        name: (Choice.of(line, parse_case(name), Check("h0", Plan(64))),) * 2
        for name, line in LOGS.items()
    },
)
TEXT = encode_profile(PROFILE, Path("p.json"))


@pytest.mark.parametrize("name", ["p.json", "p.json.xz", "p"])
def test_a_file_keeps_what_cublas_logged(name, tmp_path):
    (tmp_path / name).write_bytes(encode_profile(PROFILE, tmp_path / name))
    read = read_profile(find_profile(name, tmp_path))
    assert read == PROFILE
    for case, line in LOGS.items():
        assert [read.cases[case][0].observed(parse_case(case))] == read_gemms(line)
        assert "0X" not in read.cases[case][0].log


def test_a_profile_of_format_1_stays_readable_and_its_samples_stay_the_same():
    """The file is from a real H200. Never write it again: users hold files like it."""
    old = read_profile(Path(__file__).parents[1] / "data/profile-v1.json")
    assert (str(old.source), len(old.cases)) == ("NVIDIA H200 with cuBLAS 13.1.0", 8)
    for name, choices in old.cases.items():
        case = parse_case(name)
        for choice in choices:
            again = check_hash(case, choice.observed(case), choice.check.sample_hash, old.arch)
            assert again.plan == choice.check.plan
            assert (again.plan is None) == (case.k == 11528)  # where cuBLAS drops terms


def test_a_file_that_an_editor_saved_is_read(tmp_path):
    text = json.dumps(json.loads(TEXT), indent=2)
    (tmp_path / "p.json").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert read_profile(tmp_path / "p.json") == PROFILE


def edited(**changes):
    return json.dumps(json.loads(TEXT) | changes).encode()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "damaged"),
        (b"\x89PNG\r\n", "damaged"),
        (b"[" * 10**5, "damaged"),
        (b'{"hidden_size": 768}', "not a profile.*parity_profile"),
        (TEXT[:-9], "damaged"),
        (lzma.compress(TEXT)[:-9], "cut short"),
        (lzma.compress(TEXT).replace(b"YZ", b"ZZ"), "damaged"),
        (edited(parity_profile=2, cases=None), "format 2.*Upgrade parity"),
        (edited(logs=[]), "outside the tables"),
        (edited(cases={"matmul/1x1x1/fp32/nn": [[0, 0, -1]] * 2}), "outside the tables"),
        (edited(cases={"matmul/1x1x1/fp32/nn": [[0, 0, 0]]}), "lacks a workspace size"),
        (edited(checks=[{"plan": {"lanes": 4, "run": 0}}]), "valid plan"),
        (edited(checks=[{"plan": {"dealt": 4}, "sample_hash": 1}]), "damaged"),
        (edited(checks=[{}]), "nor a reason"),
        (TEXT.replace(b"sm90", b"sm999"), "sm999"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_cause(data, message, tmp_path):
    (tmp_path / "p").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_profile(tmp_path / "p")


def test_a_file_past_the_limit_is_not_expanded(tmp_path, monkeypatch):
    monkeypatch.setattr(profiles, "MAX_BYTES", 2**21)
    (tmp_path / "p").write_bytes(lzma.compress(b" " * 2**23, preset=0))
    with pytest.raises(InputError, match="past the limit of 2 MiB"):
        read_profile(tmp_path / "p")


@pytest.mark.parametrize("name", ["h10", "", ".", "x" * 5000, "~nobody/p", "a\0b"])
def test_a_missing_profile_lists_the_shipped_ones(name):
    with pytest.raises(InputError, match="one of: h100, h200"):
        find_profile(name)


@pytest.mark.parametrize(
    ("case", "recorded"),
    [
        ("linear/2x3x4/bf16/nt", "matmul/2x3x4/bf16/nt"),
        ("linear/2x3x4/bf16/nt/addend=3/grad=a", "matmul/2x4x3/bf16/nn"),
        ("linear/2x3x4/bf16/nt/grad=b", "matmul/3x4x2/bf16/tn"),
        ("matmul/2x3x4/fp32/nn/grad=a", "matmul/2x4x3/fp32/nt"),
        ("matmul/2x3x4/fp32/nn/grad=b", "matmul/4x3x2/fp32/tn"),
        ("matmul/2x3x4/fp32/nn/inputs=outliers", "matmul/2x3x4/fp32/nn"),
        ("matmul/2x3x4/fp32/nn/operands=mine", "matmul/2x3x4/fp32/nn"),
        ("linear/2x3x4/bf16/nt/addend=3", None),
        ("linear/2x3x4/bf16/nt/addend=3/grad=c", None),
        ("linear/2x3x4/bf16/nt/a_batch=2", None),
        ("linear/2x3x4/bf16/nt/offset=1", None),
        ("matmul/2x3x4/fp32/tn/grad=a", None),
        ("matmul/2x3x4/fp32/nn/inputs=subnormal", None),
    ],
)
def test_only_the_same_call_shares_a_record(case, recorded):
    assert recorded_as(parse_case(case)).name == (recorded or case)

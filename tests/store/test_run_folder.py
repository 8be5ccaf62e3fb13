import csv
import io
import json
import math
import random
import shutil
import struct
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from stored_runs import (
    APART,
    HOSTILE_DETAIL,
    HOSTILE_NAME,
    cases,
    make_info,
    make_run,
    rows_of,
    write_run,
)

from parity.core.errors import InputError, SetupError
from parity.core.labels import Detail
from parity.store import Run, RunWriter, merge_runs, read_run, save_run

CSVS = ("results.csv", "pairs.csv")
ODD = {
    "torch": {"detail": HOSTILE_DETAIL, "metrics": replace(APART, max_ulp=2**64 - 1)},
    "paddle": {"worst_index": "[0, 1]", "worst_value": math.nan, "worst_exact": -math.inf},
    (3, "paddle"): {"status": "crash", "detail": "SIGSEGV"},
}


def assert_same_rows(one, other):
    assert_frame_equal(one.results, other.results, check_exact=True)
    assert_frame_equal(one.pairs, other.pairs, check_exact=True)


def contents(folder):
    return [(folder / name).read_bytes() for name in CSVS]


def in_python(code, folder):
    prelude = "import sys; from stored_runs import *; folder = sys.argv[1]\n"
    command = [
        sys.executable,
        "-c",
        f"import sys; sys.path += {sys.path!r}\n{prelude}{code}",
        folder,
    ]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def test_a_run_reads_back_as_it_was_made(tmp_path):
    run = read_run(write_run(tmp_path, edits=ODD))
    assert_same_rows(run, make_run(edits=ODD))
    assert run.complete and run.info == replace(make_info(), created=run.info.created)
    assert run.info.created.endswith("+00:00")
    first = run.results.iloc[0]
    assert (first.max_ulp, first.max_abs, first.detail) == (2**64 - 1, 0.1 + 0.2, HOSTILE_DETAIL)
    assert run.results["compared"].isna().tolist() == [False, False, False, True, False, False]


def test_floats_read_back_exactly():
    bits = random.Random(0).randbytes(8 * 500)
    values = [each for each in struct.unpack("500d", bits) if not math.isnan(each)] + [5e-324]
    row = rows_of(make_info(), cases(1)[0])[0][0]
    run = Run.from_rows(make_info(), [replace(row, worst_value=each) for each in values], [])
    assert run.results["worst_value"].tolist() == values


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.text("'=-+@;\\x0a\"\n\r\t ,\0\x85\xa0\u2028é", max_size=6), max_size=30))
def test_any_text_reads_back(details):
    row = rows_of(make_info(), cases(1)[0])[0][0]
    run = Run.from_rows(make_info(), [replace(row, detail=Detail(each)) for each in details], [])
    assert run.results["detail"].tolist() == details


def test_names_stay_text_and_no_cell_is_a_formula(tmp_path):
    names = ["NA", "nan", "007", HOSTILE_NAME, "-x", "'=1"]
    edits = {"NA": {"detail": HOSTILE_DETAIL, "worst_value": -2.5}}
    run = read_run(write_run(tmp_path, make_info(names), edits))
    assert run.results["backend"].unique().tolist() == names
    for separator in ",;":
        text = "".join(data.decode() for data in contents(tmp_path))
        cells = {cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row}
        risky = {cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))}
        assert risky == ({"-2.5"} if separator == "," else set())


@pytest.mark.parametrize("name", CSVS)
def test_a_file_cut_at_any_byte_keeps_whole_cases_and_resumes(tmp_path, name):
    info = make_info(count=2)
    edits = {(3, "paddle"): {"detail": '漢,nn\n",nn'}}
    whole = contents(write_run(tmp_path, info, edits))
    data = (tmp_path / name).read_bytes()
    last_line = data.rindex(b"\n", 0, -1)
    for cut in range(last_line - 1, len(data)):
        (tmp_path / name).write_bytes(data[:cut])
        run = read_run(tmp_path)
        lost = (cut < len(data) - 1) + (name == "pairs.csv" and cut < last_line)
        assert (len(run.cases), len(run.results), len(run.pairs)) == (
            2 - lost,
            4 - 2 * lost,
            2 - lost,
        )
        if cut % 20 == 0 or cut > len(data) - 4:
            assert contents(write_run(tmp_path, info, edits, resume=True)) == whole


def test_a_live_run_holds_its_folder_until_it_is_killed(tmp_path):
    code = """with RunWriter(folder, make_info()) as writer:
        writer.append(*rows_of(writer.info, cases(1)[0])); print(flush=True); input()"""
    with in_python(code, tmp_path) as child:
        child.stdout.readline()
        with pytest.raises(InputError, match="another run is writing"):
            write_run(tmp_path, resume=True)
        child.kill()
    with RunWriter(tmp_path, make_info(), resume=True) as writer:
        assert writer.finished == {cases(1)[0].name}
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "pairs.csv",
        "results.csv",
        "run.json",
    ]


def test_a_full_disk_names_resume_and_loses_no_finished_case(tmp_path):
    resource = pytest.importorskip("resource")
    info, limits = make_info(count=40), resource.getrlimit(resource.RLIMIT_FSIZE)
    with RunWriter(tmp_path, info) as writer, pytest.raises(SetupError, match="--resume"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
        try:
            for written, case in enumerate(cases(40)):  # noqa: B007
                writer.append(*rows_of(info, case))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(read_run(tmp_path).cases) == written > 0
    assert_same_rows(read_run(write_run(tmp_path, info, resume=True)), make_run(info))


def test_a_run_overwrites_nothing(tmp_path):
    write_run(tmp_path / "run")
    with pytest.raises(InputError, match=r"already holds a run.*--resume"):
        write_run(tmp_path / "run")
    for name in ("results.csv", "summary.md"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(InputError, match=f"{name} would be overwritten"):
            write_run(tmp_path, resume=True)
        assert (tmp_path / name).read_text() == "mine"
        with pytest.raises(InputError, match="in the way"):
            write_run(tmp_path / name)
        (tmp_path / name).unlink()


def test_a_start_that_was_killed_before_run_json_starts_again(tmp_path):
    with RunWriter(tmp_path, make_info()):
        (tmp_path / "run.json").unlink()
    assert read_run(write_run(tmp_path, resume=True)).complete


def test_fresh_folders_are_safe_and_distinct(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {write_run(None, make_info(name="../../<x>")) for _ in range(3)}
    assert len(folders) == 3
    assert all(each.parent == Path("reports") and each.name.startswith("x-") for each in folders)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed: 0 -> 1"),
        ({"shard": [1, 2]}, "shard: 1/1 -> 1/2"),
        ({"cases_digest": "other"}, "list of cases"),
        ({"machine": {**make_info().machine, "driver": "590"}}, "driver: unset -> 590"),
        ({"config": {**make_info().config, "timeout": 5}}, "config.timeout"),
        ({"backends": make_info(fidelity="policy").backends}, "torch fidelity: measured -> policy"),
    ],
)
def test_resume_refuses_a_change(tmp_path, change, named):
    write_run(tmp_path, chosen=cases(1))
    with pytest.raises(InputError, match=named):
        write_run(tmp_path, replace(make_info(), **change), resume=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "version 2, newer.*Upgrade"),
        ({"format_version": "1"}, "no format_version"),
        ({"seed": "x"}, r"\$.seed"),
        ({"shard": [3, 2]}, "shard"),
        ({"config": {"pairs": [["torch", "jax"]]}}, "a pair names a backend"),
        ({"config": {"known": [{"case": 1}]}}, "known"),
        ("[" * 100_000, "damaged"),
        ("[]", "damaged"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_run_json_is_named(tmp_path, change, message):
    path = write_run(tmp_path) / "run.json"
    stored = json.loads(path.read_text())
    path.write_text(change if isinstance(change, str) else json.dumps(stored | change))
    with pytest.raises(InputError, match=message):
        read_run(tmp_path)


def test_a_folder_of_format_version_1_still_reads(tmp_path):
    stored = Path(__file__).parents[1] / "data" / "run-v1"
    run = read_run(stored)
    assert run.complete
    assert_same_rows(run, make_run(edits=ODD))
    for new, old in zip(contents(save_run(run, tmp_path).folder), contents(stored), strict=True):
        lines = zip(new.splitlines(), old.splitlines(), strict=True)
        assert all(line.startswith(earlier + b",") for line, earlier in lines)  # columns were added


def make_shard(folder, number, positions, **fields):
    info = make_info(count=len(positions), **{"shard": [number, 3], **fields})
    info.config["positions"] = positions
    return read_run(write_run(folder, info, ODD, [cases(5)[each] for each in positions]))


@pytest.fixture
def shards(tmp_path):
    cut = {1: [1, 4], 2: [0, 2, 3], 3: []}
    return [make_shard(tmp_path / f"shard{i}", i, positions) for i, positions in cut.items()]


def test_merged_shards_equal_the_whole_run(tmp_path, shards):
    whole = read_run(write_run(tmp_path / "whole", make_info(count=5), ODD))
    merged = save_run(merge_runs(shards[::-1]), tmp_path / "merged")
    assert_same_rows(merged, whole)
    assert contents(merged.folder) == contents(whole.folder)
    assert replace(read_run(merged.folder).info, created="") == replace(whole.info, created="")


def test_merge_names_the_shard_at_fault(tmp_path, shards):
    def second(**fields):
        shutil.rmtree(tmp_path / "odd", ignore_errors=True)
        return [shards[0], make_shard(tmp_path / "odd", 2, [0, 2, 3], **fields), shards[2]]

    for runs, message in [
        (shards[::2], "missing shard 2/3"),
        ([*shards, shards[0]], "shard 1/3 is repeated"),
        (second(case_count=4), "shard 2/3 is unfinished.*3 of 4"),
        (second(seed=7), "odd is foreign.*seed: 0 -> 7"),
        (second(cases_digest="other"), "odd is foreign.*list of cases"),
        (second(shard=[2, 4]), "odd is foreign.*number of shards"),
    ]:
        with pytest.raises(InputError, match=message):
            merge_runs(runs)
    merged = merge_runs(second(machine={**make_info().machine, "cpu": "Other"}))
    assert merged.info.notes == ["Shard 2 ran with another cpu: Test CPU -> Other."]

"""Input past a limit is refused before it is expanded, and what users bring is not."""

import json
import lzma
import subprocess
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from program import COMMAND, ROOT, environment

import parity
from parity.audit.auditor import auditing
from parity.backends import find_target
from parity.core.config import Config
from parity.core.errors import InputError
from parity.cublas import profile as profiles
from parity.ops import parse_case
from parity.store.tensors import read_as_stored
from parity.sweep import load_config

PROFILE = json.loads((ROOT / "tests/data/profile-v1.json").read_text())
CUBE = "1000000x1000000x1000000"
# A small parent, because a process inherits the peak memory of the one that forked it.
MEASURE = """
import resource, subprocess, sys
print(subprocess.call(sys.argv[1:]), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def write_profile(path, key, text):
    whole = json.dumps(PROFILE | {key: "HERE"}).replace('"HERE"', text)
    path.write_bytes(lzma.compress(whole.encode(), preset=0))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    write_profile(folder / "objects.json.xz", "checks", "[" + "{}," * 10**7 + "{}]")
    write_profile(folder / "values.json.xz", "logs", "[" + '"ab",' * 6 * 10**6 + '""]')
    write_profile(folder / "plan.json.xz", "checks", '[{"plan": {"width": 1, "lanes": 1024}}]')
    with (
        zipfile.ZipFile(folder / "zeros.npz", "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("a.npy", "w") as member,
    ):
        np.save(member, np.broadcast_to(np.float32(0), (8300, 8300)))
    (folder / "cube.yaml").write_text(f"sweeps: [{{shapes: {CUBE}}}]")
    (folder / "stored.yaml").write_text("sweeps: [{shapes: 8x8x8, operands: zeros.npz}]")
    (folder / "config.json").write_text('{"model_type": "mixtral", "num_local_experts": 1000000}')
    return folder


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run cube.yaml", "limit of 2^54"),
        (f"compare --arch sm90 --shape {CUBE}", "limit of 2^54"),
        (f"profile --case matmul/{CUBE}/fp32/nn --out p.json", "limit of 2^54"),
        ("invariance --n 1000000 --k 1000000", "limit of 2^36"),
        ("compare --arch sm90 --profile objects.json.xz", "100,000 JSON objects"),
        ("compare --arch sm90 --profile values.json.xz", "4,000,000 JSON values"),
        ("compare --arch sm90 --profile plan.json.xz", "valid plan"),
        ("compare --arch sm90 --config config.json", "`num_local_experts` is past the limit"),
        ("run stored.yaml", "would grow"),
        ("check a.npy b.npy mine=zeros.npz:a", "would grow"),
    ],
)
def test_a_refusal_is_quick_and_small(files, command, message):
    ran = subprocess.run(
        [COMMAND[0], "-c", MEASURE, *COMMAND, *command.split()],
        cwd=files,
        env=environment(PYTHONPROFILEIMPORTTIME="1"),
        capture_output=True,
        text=True,
    )
    status, kib = map(int, ran.stdout.split())
    assert status == 2 and message in ran.stderr and kib < 500_000
    # These imports are what would take seconds; a clock would fail on a busy machine.
    assert " torch\n" not in ran.stderr and " transformers\n" not in ran.stderr


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"shapes": "4096x4096x4096", "batch": "2^20"}, "multiply-adds"),
        ({"shapes": "2^21x2^21x0"}, "elements"),
        ({"shapes": "8x8x8", "b_pad": "2^38"}, "elements"),
        ({"shapes": "8x8x8", "step": "2^38"}, "elements"),
        ({"shapes": "8x8x8", "op": "addmm", "addend_offset": "2^50"}, "elements"),
        ({"random": {"count": 3, **dict.fromkeys("mnk", (1, 10**6))}}, "multiply-adds"),
        ({"shapes": "8x8x8", "pad": range(5000)}, "4,096 values"),
        ({"model": "config.json", "tokens": "1e12"}, "tokens: this is past"),
    ],
)
def test_a_huge_sweep_is_refused(sweep, message):
    with pytest.raises(InputError, match=message):
        load_config({"sweeps": [sweep]})


@pytest.mark.parametrize(
    "backends",
    [
        {"torch": {"threads": "1e9"}},
        {"kernel": {"plan": {"width": 1, "lanes": 1024}}},
        {str(number): {"kind": "torch"} for number in range(300)},
    ],
)
def test_huge_backends_are_refused(backends):
    with pytest.raises(InputError, match=r"limit|too large"):
        load_config({"backends": backends, "sweeps": [{"shapes": "8x8x8"}]})


def test_the_largest_real_cases_are_taken():
    shapes = ["131072x131072x131072", "1048576x262144x16384", "1x1x2^32"]
    assert len(load_config({"sweeps": [{"shapes": shapes}]}).cases) == 3


def test_a_huge_case_from_a_stored_run_is_not_begun():
    with auditing(Config("old", (), ()), find_target(None, "cpu")) as auditor:
        assert auditor.prepare(parse_case(f"matmul/{CUBE}/fp32/nn")).label == "too large"


def test_a_profile_has_room_for_ten_shipped_ones_and_is_not_written_past_that(monkeypatch):
    for limit in ("MAX_BYTES", "MAX_VALUES", "MAX_OBJECTS"):
        monkeypatch.setattr(profiles, limit, getattr(profiles, limit) // 10)
    shipped = profiles.read_profile("h200")
    more = {f"{name}/x": each for name, each in shipped.cases.items()} | shipped.cases
    with pytest.raises(InputError, match="would be past the limit"):
        profiles.encode_profile(replace(shipped, cases=more), Path("p.json"))


def test_small_operands_with_a_huge_product_are_refused():
    with pytest.raises(InputError, match="too large to multiply"):
        parity.check(torch.ones(10**6, 1), torch.ones(1, 10**6))


@pytest.mark.parametrize("kind", ["expanded", "sparse"])
def test_a_tensor_that_would_grow_is_refused(kind, tmp_path):
    one, shape = torch.ones(1, 1), (10**5, 10**5)
    grown = one.expand(shape) if kind == "expanded" else one.to_sparse().sparse_resize_(shape, 2, 0)
    torch.save({"grown": grown, "small": one.expand(64, 64)}, tmp_path / "t.pt")
    with pytest.raises(InputError, match="would grow"):
        read_as_stored(f"{tmp_path}/t.pt:grown")
    assert read_as_stored(f"{tmp_path}/t.pt:small").sum() == 64 * 64


def test_a_checkpoint_that_was_zipped_again_keeps_its_values(tmp_path):
    values = torch.arange(4096.0).view(64, 64)
    torch.save({"a": values, "b": torch.rand(2**14)}, tmp_path / "plain.pt")
    with (
        zipfile.ZipFile(tmp_path / "plain.pt") as plain,
        zipfile.ZipFile(tmp_path / "packed.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    assert torch.equal(read_as_stored(f"{tmp_path}/packed.pt:a"), values)

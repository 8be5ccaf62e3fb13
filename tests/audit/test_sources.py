"""Rows from other code or other operands are never passed off as today's."""

import json
import shutil
import sys

import numpy as np
import pytest
from program import call

import parity
from parity.worker.sources import sources_of

HEALTHY, ZEROS = "def f(a, b):\n    return a @ b\n", "def f(a, b):\n    return (a @ b).zero_()\n"
RUN = "run", "c.yaml", "--device", "cpu"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def config(function):
    return f"backends: {{mine: {{function: '{function}'}}}}\nsweeps: [{{shapes: [9x7x33, 8x8x8]}}]"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"c.yaml": config("gemm.py:f"), "gemm.py": HEALTHY})
    return tmp_path


def test_a_changed_kernel_is_not_resumed_and_fails_a_baseline_only_by_its_results(folder):
    call(*RUN, "--out", "r", "--resume")
    write(folder, {"gemm.py": HEALTHY, "unrelated.py": ""})
    call(*RUN, "--out", "r", "--resume")
    write(folder, {"gemm.py": ZEROS})
    assert "this changed: mine's gemm.py: " in call(*RUN, "--out", "r", "--resume", status=2)
    write(folder, {"gemm.py": HEALTHY + "# a remark\n"})
    assert "mine's gemm.py: " in call(*RUN, "--out", "next", "--baseline", "r")


def test_shards_of_two_versions_of_a_module_do_not_merge(folder):
    files = {"ops/__init__.py": "from .threads import f", "ops/threads.py": HEALTHY}
    write(folder, {"c.yaml": config("ops:f"), **files})
    call(*RUN, "--shard", "1/2", "--out", "one")
    call(*RUN, "--shard", "2/2", "--out", "two")
    call("report", "one", "two", "--out", "whole")
    write(folder, {"ops/threads.py": HEALTHY + "# a remark\n"})
    call(*RUN, "--shard", "2/2", "--out", "later")
    assert "mine's ops/threads.py: " in call("report", "one", "later", "--out", "mixed", status=2)


def test_stored_operands_count_by_their_values(folder):
    a, b = np.random.default_rng(0).standard_normal((2, 8, 8), "f")
    write(folder, {"c.yaml": "backends: [kernel]\nsweeps: [{shapes: 8x8x8, operands: x.npz}]"})
    np.savez("x.npz", a=a, b=b)
    call(*RUN, "--out", "r", "--resume")
    np.savez_compressed("x.npz", b=b, a=a)
    call(*RUN, "--out", "r", "--resume")
    np.savez("x.npz", a=a, b=b.T)
    assert "this changed: b in x.npz: " in call(*RUN, "--out", "r", "--resume", status=2)


def test_a_folder_with_no_record_of_its_kernel_runs_again(folder):
    call(*RUN, "--out", "r")
    stored = json.loads((folder / "r/run.json").read_text())
    del stored["sources"]
    (folder / "r/run.json").write_text(json.dumps(stored))
    shutil.copy("r/results.csv", "before.csv")
    write(folder, {"gemm.py": ZEROS})
    assert "every case ran again" in call(*RUN, "--out", "r", "--resume", status=1)
    run = parity.read_run("r")
    assert list(run.results["verdict"]) == ["wrong", "wrong"] and run.info.sources
    assert (folder / "r/earlier-results.csv").read_text() == (folder / "before.csv").read_text()


PROJECT = {
    "gemm.py": (
        "import json, torch, near, library\n"
        "def f(a, b):\n"
        "    from spaced.inner import late\n"
        "    importlib.import_module('by_name')\n"
        "    build(HERE / 'csrc' / 'gemm.cu', f'{HERE}/made.so')\n"
    ),
    "near.py": "try:\n    import absent, gemm\nexcept ImportError:\n    pass",
    "by_name.py": "",
    "computed.py": "",
    "spaced/inner/late.py": "from . import sibling\nraise SystemExit('never run')",
    "spaced/inner/sibling.py": "not Python",
    "csrc/gemm.cu": '#include "tile.cuh"',
    "csrc/tile.cuh": "",
    "site-packages/library-1.dist-info/RECORD": "library/__init__.py,sha256=",
}
UNUSED = {"other.py": "", "spaced/other.py": "", "made.so": "", "site-packages/library/log": ""}


@pytest.mark.parametrize("edited", [*PROJECT, *UNUSED])
def test_only_the_code_that_a_function_can_reach_is_a_source(folder, monkeypatch, edited):
    files = PROJECT | UNUSED | {"site-packages/library/__init__.py": ""}
    write(folder, files)
    monkeypatch.setattr(sys, "path", [str(folder), str(folder / "site-packages"), *sys.path])
    before = sources_of(f"{folder}/gemm.py:f", ["computed"])
    write(folder, {edited: files[edited] + " "})
    after = sources_of(f"{folder}/gemm.py:f", ["computed"])
    assert len(before) == len(PROJECT)
    assert sum(before[name] != after[name] for name in before) == (edited in PROJECT)


def test_a_binary_with_no_source_is_a_source(folder):
    write(folder, {"gemm.py": "ctypes.CDLL('./build/gemm.so')", "build/gemm.so": "1"})
    before = sources_of(f"{folder}/gemm.py:f", [])
    write(folder, {"build/gemm.so": "2"})
    assert sources_of(f"{folder}/gemm.py:f", []) != before

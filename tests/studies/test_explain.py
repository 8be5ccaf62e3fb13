"""The loop of observing, replaying and fixing, on a CPU."""

import json
import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import warm
from program import ROOT, call

import parity
from parity.studies.explain.run import explain_run

LONG = {"shapes": ["16x16x8192", "32x16x16384", "768x768x32768"], "dtype": "bf16"}


def run_of(backends, *sweeps, out=None):
    return parity.run({"backends": backends, "sweeps": list(sweeps)}, out, device="cpu")


def fix_of(cause):
    return {(change.backend, change.setting, change.value) for change in cause.study.search.fix}


def test_the_kernels_workspace_is_named_and_fixed(tmp_path):
    backends = {"kernel": {}, "small": {"kind": "kernel", "workspace": 0}}
    run_of(backends, {**LONG, "out_dtype": "fp32"}, out=tmp_path)
    output = call("explain", tmp_path)
    assert "3 differing pairs in 1 group: 3 tested, 3 with a fix" in output
    assert "small: K whole" in output and "gives small's bits, in all 256 elements" in output
    assert "Fixed by workspace: 32MiB for small (ran it: identical)." in output
    assert set(pd.read_csv(tmp_path / "explain.csv")["tested"]) == {"yes"}


def test_two_causes_at_once_get_two_changes_and_no_more():
    backends = {"kernel": {}, "both": {"kind": "kernel", "workspace": 0, "tf32": True}}
    run = run_of(backends, {"shapes": ["16x16x8192", "16x16x16"]})
    tf32, workspace = ("both", "tf32", False), ("both", "workspace", 2**25)
    assert list(map(fix_of, explain_run(run, None, 300).causes)) == [{tf32}, {tf32, workspace}]


def test_cases_past_the_budget_only_share_a_signature():
    run = run_of(
        {"kernel": {}, "tf32": {"kind": "kernel", "tf32": True}}, {**LONG, "dtype": "fp32"}
    )
    (cause,) = explain_run(run, None, 0).causes
    assert (cause.study, cause.tested, len(cause.alike)) == (None, [], 3)


def test_a_transposed_copy_is_named_and_fixed():
    backends = {"torch": {}, "copying": {"kind": "torch", "transpose": "copy"}}
    run = run_of(backends, {"shapes": ["1x64x768", "2x64x768", "3x100x1000"], "layout": "nt"})
    assert "different" in set(run.pairs["verdict"])
    assert list(map(fix_of, explain_run(run, None, 300).causes)) == [
        {("copying", "transpose", "view")}
    ]


@pytest.fixture
def own(tmp_path):
    (tmp_path / "f.py").write_text(
        "import torch\n"
        "def shuffled(a, b):\n"
        "    order = torch.randperm(len(b))\n"
        "    return a[:, order] @ b[order]\n"
        "def nudged(a, b):\n"
        "    return a @ b * (1 + 2**-23)\n"
    )
    return lambda name: {"kind": "python", "function": f"{tmp_path}/f.py:{name}", "threads": 1}


def test_what_nothing_fixes_is_unstable_or_unexplained(own, tmp_path):
    backends = {"torch": {"threads": 1}, "shuffled": own("shuffled"), "nudged": own("nudged")}
    config = {"backends": backends, "sweeps": [{"shapes": "16x16x64", "layout": "nt"}]}
    config["pairs"] = [["torch", "shuffled"], ["torch", "nudged"]]
    parity.run(config, tmp_path / "run", device="cpu")
    output = call("explain", tmp_path / "run")
    assert "0 with a fix" in output and "Unstable shuffled gave other bits" in output
    assert "Unexplained tried transpose: copy for nudged" in output


def test_a_run_folder_cannot_start_code(tmp_path):
    backends = {"kernel": {}, "tf32": {"kind": "kernel", "tf32": True}}
    run_of(backends, {"shapes": "8x8x8"}, out=tmp_path / "run")
    (tmp_path / "evil.py").write_text(f"open({str(tmp_path / 'sprung')!r}, 'w')")
    path = tmp_path / "run/run.json"
    stored = json.loads(path.read_text())
    for edit in (
        {"kind": "python", "function": f"{tmp_path}/evil.py:f"},
        {"kind": "torch", "python": f"{tmp_path}/evil.py"},
        {"kind": "torch", "env": {"PYTHONPATH": str(tmp_path)}},
    ):
        stored["config"]["backends"]["tf32"] = edit
        path.write_text(json.dumps(stored))
        with pytest.raises(ValueError, match="never runs code"):
            explain_run(parity.read_run(tmp_path / "run"), None, 300)
    assert not (tmp_path / "sprung").exists()


def test_a_gpu_run_is_only_observed_without_a_gpu():
    output = call("explain", ROOT / "reports/sample", status=3, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "0 tested" in output and "cuBLAS algorithm" in output and "Fixed by" not in output


def test_different_cublas_builds_are_noticed(tmp_path):
    shutil.copytree(ROOT / "reports/sample", tmp_path / "run")
    stored = json.loads((tmp_path / "run/run.json").read_text())
    stored["backends"]["paddle-8m"]["cublas"] = "12.9.1"
    (tmp_path / "run/run.json").write_text(json.dumps(stored))
    output = call("explain", tmp_path / "run", status=3, env={"CUDA_VISIBLE_DEVICES": ""})
    assert "different cuBLAS builds, 13.1.0 and 12.9.1" in output


@pytest.mark.parametrize(
    "sweep",
    [
        {"op": "linear", "bias": True, "shapes": "64x64x512", "layout": "nt", "inputs": "wide"},
        pytest.param(
            {"op": "addmm", "shapes": "64x96x512", "alpha": 0.1, "layout": "tn", "grad": "a"}
            | {"pad": 3},
            marks=pytest.mark.long,
        ),
    ],
)
def test_a_repro_is_small_and_runs_without_parity(tmp_path, sweep, monkeypatch):
    # On some CPUs the two builds of MKL agree, so one is held to its code for the oldest CPUs.
    run = run_of({"torch": {}, "paddle": {"env": {"MKL_CBWR": "COMPATIBLE"}}}, sweep)
    with monkeypatch.context() as patch:  # explain's own tries of the script can be forks
        for kind in ("torch", "paddle"):
            patch.setenv(f"{kind.upper()}_PYTHON", warm.python(kind))
        repro = explain_run(run, None, 300, tmp_path / "repro.py").repro
    assert repro.shown and repro.case.multiply_adds < 64 * 64 * 512
    (tmp_path / "parity.py").write_text("raise ImportError('parity is not installed here')")
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    ran = subprocess.run([sys.executable, repro.path], env=env, capture_output=True, text=True)
    assert ran.returncode == 1 and "elements differ" in ran.stdout


def test_a_repro_of_a_function_keeps_the_path_and_says_why_it_failed(tmp_path, monkeypatch):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/factors.py").write_text("TWO = 2")
    (tmp_path / "mine.py").write_text("from factors import TWO\ndef f(a, b): return TWO * a @ b")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"), os.pathsep)
    run = run_of({"mine": {"function": f"{tmp_path}/mine.py:f"}}, {"shapes": "4x4x4"})
    assert explain_run(run, None, 60, tmp_path / "repro.py").repro.shown
    monkeypatch.setenv("TORCH_PYTHON", "/no/python")
    repro = explain_run(run, None, 60, tmp_path / "other.py").repro
    assert not repro.shown and "/no/python" in repro.output


def test_a_repro_shows_a_write_into_the_gaps_of_out(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def f(a, b, out):\n"
        "    out.as_strided([1], [1], out.storage_offset() + out.shape[1]).zero_()\n"
        "    return out.copy_(a @ b)"
    )
    sweep = {"shapes": "4x4x1", "out": True, "out_pad": 3}
    run = run_of({"mine": {"function": f"{tmp_path}/mine.py:f"}}, sweep)
    repro = explain_run(run, None, 300, tmp_path / "repro.py").repro
    assert repro.shown and "the gaps of out, at [4]" in repro.output


def test_invariance_finds_the_ranges_of_the_planner(tmp_path):
    arguments = "--n", 64, "--k", 1024, "--dtype", "bf16", "--device", "cpu", "--out", tmp_path
    output = call("invariance", *arguments, "--backends", "kernel,paddle", status=3)
    assert "kernel-0 modelled no no no no kernel modelled yes no no no" in output
    assert "paddle host not run not run not run not run" in output
    assert "kernel-0: 1-4096 " in output
    readings = pd.read_csv(tmp_path / "invariance.csv").query(
        "backend == 'kernel' and call == 'mm'"
    )
    changes = readings["row_hash"] != readings["row_hash"].shift()
    assert (readings["m"].diff()[changes].iloc[1:] == 1).all()


def test_reduced_precision_gets_a_way_out_where_no_pair_shows_it(tmp_path):
    config = {"backends": {"kernel": {"tf32": True}}, "sweeps": [{"shapes": "16x16x64"}]}
    parity.run(config, tmp_path, device="cpu")
    output = call("explain", tmp_path)
    assert "1 kind of reduced result: 1 with a way out" in output
    assert "Avoided by tf32: false for kernel (ran it: right)" in output

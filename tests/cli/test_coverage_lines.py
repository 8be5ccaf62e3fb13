"""The real program, where what the user asked about did not run."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from program import call

import parity

CPU = "--device", "cpu"


def write(folder, function, sweeps, other="torch"):
    (folder / "gemm.py").write_text(function)
    backends = f"{{mine: {{function: 'gemm.py:f'}}, {other}: {{}}}}"
    (folder / "mine.yaml").write_text(f"{{backends: {backends}, sweeps: [{sweeps}]}}")
    return "run", folder / "mine.yaml", *CPU


def test_a_function_that_lacks_keywords_is_told_all_of_them(tmp_path):
    run = write(tmp_path, "f = lambda a, b: a @ b", "{op: addmm, alpha: 2, shapes: 4x6x8}")
    output = call(*run, "--out", tmp_path / "run", status=3)
    assert output.startswith("mine was not tested. Of 1 result: no fault; 1 more did not run.")
    assert "it lacks the keywords 'alpha', 'c'" in output
    assert not parity.read_run(tmp_path / "run").ok
    assert "mine was not tested" in (tmp_path / "run/report.html").read_text()
    assert "'alpha'" in ElementTree.parse(tmp_path / "run/junit.xml").find(".//error").text
    again = call(*run, "--baseline", tmp_path / "run", status=3, cwd=tmp_path)
    assert again.startswith("mine was not tested. No news in the 1 result compared; 1 more did")


def test_a_function_past_the_budget_is_told_the_flag_that_runs_it(tmp_path):
    run = write(tmp_path, "f = lambda a, b: 0 * (a @ b)", "{shapes: 64x64x64}", "kernel")
    output = call(*run, "--cpu-budget", 1000, "--fail-on", "never", status=3, cwd=tmp_path)
    assert "262,144 multiply-adds" in output and "Raise --cpu-budget" in output
    assert "1 was only sampled" in output
    call(*run, "--cpu-budget", 262144, status=1, cwd=tmp_path)


def test_a_named_framework_must_run_in_the_merged_shards(tmp_path):
    (tmp_path / "half.yaml").write_text("sweeps: [{shapes: [4x4x4, 4x4x8], dtype: bf16}]")
    run = "run", "half.yaml", "--backends", "kernel,paddle", *CPU
    for shard in (1, 2):
        output = call(*run, "--shard", f"{shard}/2", "--out", shard, cwd=tmp_path)
        assert f"this is only shard {shard}/2. paddle ran no case." in output
    merged = call("report", 1, 2, status=3, cwd=tmp_path)
    assert "paddle ran no case: no bfloat16 for this call on cpu." in merged


def test_check_needs_a_result_of_each_named_backend(tmp_path):
    np.save(tmp_path / "a", np.ones((4, 4), np.float16))
    check = "check", "a.npy", "a.npy", "--backends", "kernel,paddle", *CPU
    assert call(*check, status=3, cwd=tmp_path).startswith("paddle was not tested.")


def test_invariance_needs_a_result_of_each_function(tmp_path):
    (tmp_path / "gemm.py").write_text("def f(a, b):\n    raise NotImplementedError('only FP8')")
    flags = "--n", 2, "--k", 2, "--function", "gemm.py:f", "--backends", "kernel", *CPU
    output = call("invariance", *flags, status=3, cwd=tmp_path)
    assert output.startswith("f was not tested; ") and "declined (only FP8)" in output


def test_invariance_does_not_pass_a_function_whose_results_are_blank(tmp_path):
    (tmp_path / "gemm.py").write_text(
        "zeros = lambda a, b: a @ b * 0\nnan = lambda a, b: a @ b * float('nan')\n"
        "late = lambda a, b: a @ b * (a.shape[-2] < 40)"
    )
    functions = [x for name in ("zeros", "nan", "late") for x in ("--function", f"gemm.py:{name}")]
    output = call("invariance", "--n", 2, "--k", 2, *functions, *CPU, status=3, cwd=tmp_path)
    assert output.startswith("A row's bits are not invariant in late.")
    assert "zeros ran no case: blank" in output and "nan ran no case: blank" in output


@pytest.mark.parametrize(
    ("most", "status", "said"),
    [(1, 3, "f was not tested; "), (8, 0, "calls ended in a fault. f ran only up to M = 8.")],
)
def test_invariance_says_how_far_a_function_ran(tmp_path, most, status, said):
    function = f"def f(a, b):\n    assert a.shape[-2] <= {most}\n    return a @ b"
    (tmp_path / "gemm.py").write_text(function)
    flags = "--n", 2, "--k", 2, "--function", "gemm.py:f", *CPU
    output = call("invariance", *flags, status=status, cwd=tmp_path)
    assert said in output and "compared, not judged" in output


def test_a_fault_that_only_the_probe_sees_is_not_fixed_by_turning_it_off(tmp_path):
    function = "f = lambda a, b: a @ b + float(a.equal(a.round()))"
    run = write(tmp_path, function, "{shapes: 8x8x32}", "kernel")
    call(*run, "--out", "old", status=1, cwd=tmp_path)
    output = call(*run, "--no-probe", "--baseline", "old", status=1, cwd=tmp_path)
    assert "lost mine, 1 case: not probed, and was wrong." in output and "fixed" not in output


def test_a_run_counts_what_its_capture_did_not_record(tmp_path):
    with parity.capture(tmp_path / "cases"):
        torch.ones(4, 8) @ torch.ones(8, 4)
        for _ in range(2):
            torch.ones(2, 2).long() @ torch.ones(2, 2).long()
    run = "run", "cases", "--backends", "kernel", "--out", "run", "--resume", *CPU
    output = call(*run, cwd=tmp_path)
    assert output.startswith("No fault was seen in 1 result; 2 calls were not seen. Not captured")
    assert "dtype int64" in output

    stored = json.loads((tmp_path / "run/run.json").read_text())
    del stored["config"]["unrecorded"], stored["config"]["source_notes"]
    (tmp_path / "run/run.json").write_text(json.dumps(stored))
    assert call(*run, cwd=tmp_path) == output


def test_a_clean_check_says_that_no_probe_ran(tmp_path):
    a = np.random.default_rng(0).standard_normal((16, 16), "f")
    np.savez(tmp_path / "t", a=a, c=a @ a)
    assert "No probe ran" in call("check", "t.npz:a", "t.npz:a", "t.npz:c", *CPU, cwd=tmp_path)


def test_showing_a_clean_hunt_again_keeps_its_coverage_and_its_limits(tmp_path):
    flags = "--backends", "kernel", "--dtype", "fp32", "--seconds", 0.2, "--out", "hunt", *CPU
    hunted = call("hunt", *flags, cwd=tmp_path)
    shown = call("report", "hunt", cwd=tmp_path)
    assert all("special values" in each and "state" in each for each in (hunted, shown))
    assert "Coverage" in (tmp_path / "hunt/summary.md").read_text()
    assert "parity diff" not in shown


def test_compare_fails_when_its_profile_decides_nothing(tmp_path):
    flags = "--shape", "5x7x11", "--dtype", "bf16", "--backends", "cublas,kernel", *CPU
    output = call("compare", "--arch", "sm90", *flags, "--out", tmp_path / "own", status=3)
    assert output.startswith("No answer: 0 of 1 case decided") and "Next: parity profile" in output
    assert not parity.read_run(tmp_path / "own").ok
    assert ElementTree.parse(tmp_path / "own/junit.xml").find(".//error") is not None
    call("compare", "--arch", "sm100", *flags, "--out", tmp_path / "guide")

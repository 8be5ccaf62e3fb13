"""The real program, where what the user asked about did not run."""

from xml.etree import ElementTree

import numpy as np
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
    assert output.startswith("mine was not tested. Of 1 result: no new fault; 1 more did not run.")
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


def test_compare_fails_when_its_profile_decides_nothing(tmp_path):
    flags = "--shape", "5x7x11", "--dtype", "bf16", "--backends", "cublas,kernel", *CPU
    output = call("compare", "--arch", "sm90", *flags, "--out", tmp_path / "own", status=3)
    assert output.startswith("No answer: 0 of 1 case decided") and "Next: parity profile" in output
    assert not parity.read_run(tmp_path / "own").ok
    assert ElementTree.parse(tmp_path / "own/junit.xml").find(".//error") is not None
    call("compare", "--arch", "sm100", *flags, "--out", tmp_path / "guide")

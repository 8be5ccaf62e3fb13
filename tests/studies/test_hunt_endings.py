"""However a hunt ends, it keeps what it met, and claims no more than it saw."""

import json
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import warm
from markdown_it import MarkdownIt
from program import ROOT, call, environment

import parity
from parity.backends import Batch
from parity.ops import parse_case
from parity.studies.hunt import run as hunting
from parity.studies.hunt import search
from parity.sweep import load_config

KERNELS = """
import torch

def right(a, b):
    return a @ b

def doubled(a, b):
    return 2 * (a @ b)

def clears_a(a, b):
    result = a @ b
    if a.shape[-1] % 8 == 3:
        a.zero_()
    return result

def needs_scales(a, b, scale_a):
    return a @ b

def fp32_only(a, b):
    if a.dtype != torch.float32:
        raise NotImplementedError
    return doubled(a, b)

def wrong_or_raising(a, b):
    assert a.shape[-2] % 4, "four rows"
    return a @ b + (a.shape[-1] % 8 == 3)

kept = torch.empty(24 * 24)
def one_buffer(a, b):
    return kept[: len(a) * b.shape[1]].view(len(a), -1).copy_(a @ b)
"""
SWEEPS = [{"shapes": ["1x1x1", "24x24x90"], "dtype": "fp32"}]
CPU = "--device", "cpu"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "k.py").write_text(KERNELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(hunting, "_mend", lambda *_: None)  # slow, and not in question
    monkeypatch.setitem(hunting._LEAST_STUDY, "cpu", 1)
    return tmp_path


def config_of(*functions, **more):
    backends = {name: {"function": f"k.py:{name}"} for name in functions}
    return {"backends": backends, "sweeps": SWEEPS, **more}


def hunt(config):
    """The run, and the lines of its conclusion."""
    run = parity.hunt(config, seconds=0.2, out="h", device="cpu")
    blocks = MarkdownIt().parse((run.folder / "summary.md").read_text("utf-8"))
    lines = (block for block in blocks if block.content.startswith("**"))
    return run, ["".join(each.content for each in line.children) for line in lines]


def watched(config, watch):
    options = hunting.Options(seconds=60, device="cpu", out=Path("h"))
    return hunting.hunt(load_config(config), options, watch)


@contextmanager
def hunting_until_a_failure(folder):
    (folder / "c.yaml").write_text(json.dumps(config_of("doubled")))
    words = [
        warm.python("parity"),
        "-m",
        "parity",
        "hunt",
        "c.yaml",
        "--seconds",
        "100",
        "--out",
        "h",
        *CPU,
    ]
    with subprocess.Popen(words, env=environment(), stdout=subprocess.PIPE, text=True) as process:
        try:
            rows = folder / "h/results.csv"
            while not (rows.exists() and "wrong" in rows.read_text()):
                assert process.poll() is None
                time.sleep(0.05)
            yield process
        finally:
            process.kill()


def test_a_terminated_hunt_keeps_its_findings(folder):
    with hunting_until_a_failure(folder) as process:
        process.send_signal(signal.SIGTERM)
        output = process.communicate()[0]
    assert process.returncode == 130 and output.startswith("Unfinished: doubled is wrong on")
    run = parity.read_run("h")
    assert list(run.results["verdict"]) == ["wrong"]
    assert {case.name for case in load_config("h/found.yaml").cases} > set(run.cases)
    assert json.loads((folder / "h/hunt.json").read_text())["interrupted"]


def test_a_killed_hunt_leaves_its_failing_cases(folder):
    with hunting_until_a_failure(folder) as process:
        process.send_signal(signal.SIGKILL)
        process.communicate()
    run = parity.read_run("h")
    assert set(run.results["verdict"]) == {"wrong"} and not run.ok
    assert {case.name for case in load_config("h/found.yaml").cases} >= set(run.cases)
    assert call("report", "h", status=3).startswith("Unfinished: the hunt")
    call("run", "h/found.yaml", "--only", run.cases[0], *CPU, status=1)


def test_the_folder_is_locked_and_cannot_pass_while_nothing_has_failed():
    def watch(hunters, seconds):
        if seconds > 1.1:
            with pytest.raises(ValueError, match="another run is writing"):
                parity.run(config_of("right"), out="h", device="cpu")
            assert not parity.read_run("h").ok
            assert call("report", "h", status=3).startswith("Unfinished: the hunt")
            raise KeyboardInterrupt

    assert watched(config_of("right"), watch).interrupted


def test_each_backends_failures_are_written_as_they_are_met(monkeypatch):
    monkeypatch.setattr("parity.studies.hunt.folder._MOST_ALIKE", 5)
    monkeypatch.setattr(search, "_KEPT_FAILURES", 2)

    def watch(hunters, seconds):
        rows = parity.read_run("h").results
        rows = rows[rows["status"] != "skipped"]
        for hunter in hunters:
            written = rows[rows["backend"] == hunter.name]
            assert {each.case.name for each in hunter.failures} <= set(written["case"])
            assert len(written) <= 5 * len(hunter.groups)
        if len(hunters[1].groups) == 2 and hunters[0].tally.failed > 5:
            raise KeyboardInterrupt

    found = watched(config_of("doubled", "wrong_or_raising"), watch)
    assert sorted(fault.smallest.state for fault in found.faults) == ["error", "wrong", "wrong"]


def test_a_changed_operand_is_found_and_a_right_backend_is_not_blamed():
    run, lines = hunt(config_of("clears_a", "right"))
    rows = run.results.set_index("backend")
    assert rows.loc["clears_a", "detail"] == "operand changed: the call wrote to a"
    assert run.cases == ["matmul/1x1x3/fp32/nn"] and rows["output_hash"].nunique() == 1
    assert not run.ok and "same bits" not in " ".join(lines)


def test_backends_that_are_wrong_alike_give_the_same_bits():
    _, lines = hunt(config_of("doubled", "fp32_only"))
    assert lines[1].endswith("; fp32_only gives the same bits.")


def test_a_batch_tells_which_operands_of_which_calls_changed(device):
    names = (
        "matmul/3x5x7/bf16/nn/a_pad=1",
        "matmul/0x5x7/fp32/nn",
        "addmm/64x64x64/fp32/nn/addend=64",
    )
    batch = Batch([parse_case(name) for name in names], device)
    memory = torch.cat([batch.memory, batch.memory[:3]])
    for index in range(3):
        batch.result(index, memory).zero_()
    assert batch.changed_operands(memory) == {}
    memory[batch.operand_starts(0)["a"] + 7 * 2] = 0  # in the first row's padding
    memory[batch.operand_starts(1)["b"]] = 0
    memory[batch.operand_starts(2)["a"] - 1] = 0  # in a guard band
    memory[batch.result_start(2) - 1] = 0
    assert batch.changed_operands(memory) == {0: ["a"], 1: ["b"], 2: ["a", "c"]}
    empty = Batch([parse_case("matmul/0x0x0/fp32/nn")], device)
    assert empty.changed_operands(empty.memory.clone()) == {}


def test_a_function_that_returns_one_buffer_is_healthy():
    run, lines = hunt(config_of("one_buffer"))
    assert run.ok and lines[0].startswith("one_buffer is right on all")


def test_a_function_that_ran_no_case_does_not_pass():
    run, lines = hunt(config_of("right", "needs_scales"))
    assert re.fullmatch(r"None of .* more were declined; needs_scales ran no case\.", lines[0])
    assert "scale_a" in lines[2] and not run.ok
    assert "needs_scales ran no case" in call("report", "h", status=3)


def test_a_framework_must_run_a_case_only_if_it_was_named(folder):
    config = config_of("right", sweeps=[{"shapes": "8x8x8", "dtype": "bf16"}])
    config["backends"]["paddle"] = {}
    (folder / "c.yaml").write_text(json.dumps(config))
    words = "hunt", "c.yaml", "--seconds", 0.1, *CPU
    assert "paddle ran no case: " in call(*words)
    assert "paddle ran no case: " in call(*words, "--backends", "right,paddle", status=3)


def test_the_first_line_counts_what_is_known_and_what_was_declined():
    known = [{"case": "*", "backend": "fp32_only", "reason": "reported"}]
    sweeps = [SWEEPS[0] | {"dtype": ["fp32", "fp64"]}]
    run, lines = hunt(config_of("fp32_only", known=known, sweeps=sweeps))
    assert re.fullmatch(
        r"fp32_only is wrong on .* cases, all known; it declined .* more\.", lines[0]
    )
    assert run.ok


def test_a_neighbour_with_another_symptom_is_a_fault_of_its_own(monkeypatch):
    draws = search.Guide.draws

    def unlucky_draws(guide, count):
        return [each for each in draws(guide, count) if each.case.m % 4]

    monkeypatch.setattr(search.Guide, "draws", unlucky_draws)
    known = [{"case": "*", "backend": "wrong_or_raising", "finding": "wrong", "reason": "reported"}]
    run, _ = hunt(config_of("wrong_or_raising", known=known))
    assert list(run.results.loc[run.results["known"] == "", "status"]) == ["error"] and not run.ok


def test_a_backends_name_stays_text(folder):
    name = "<b>mine</b> ![x](y.png)"
    hunt({"backends": {name: {"function": "k.py:doubled"}}, "sweeps": SWEEPS})
    page = MarkdownIt().render((folder / "h/summary.md").read_text("utf-8"))
    assert "<h2>&lt;b&gt;mine&lt;/b&gt; ![x](y.png) is wrong on" in page
    assert "<b>" not in page and "<img" not in page


def test_a_released_hunt_still_opens(folder):
    old = shutil.copytree(ROOT / "tests/data/released/hunt", folder / "old")
    run = parity.read_run(old)
    assert list(run.results["label"]) == ["dropped terms", ""] and run.complete and not run.ok
    assert "dropped terms" in call("report", old)
    config = old / "found.yaml"
    config.write_text(config.read_text().replace("/tmp/example/", ""))
    assert parity.run(config, device="cpu").results["label"].equals(run.results["label"])

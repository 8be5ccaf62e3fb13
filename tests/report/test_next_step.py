"""`Next:` names a command that can work on the finding, and never `diff` after a failure."""

from dataclasses import replace
from pathlib import Path

import pytest
from stored_runs import cases, make_info, write_run

from parity.findings.diff import diff_runs
from parity.report.news import summarize_diff
from parity.report.summary import summarize
from parity.store import read_run

CASE = cases(3)[1].name
WRONG = {"verdict": "wrong", "detail": "stale tile: 3 elements"}
CRASH = {"status": "crash", "detail": "signal: SIGSEGV"}
UNSUPPORTED = {"status": "unsupported", "detail": "no kernel"}
REPRO = f"parity explain new {CASE} --repro repro.py"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, *rest, **more: read_run(write_run(Path(name), *rest, **more))


def with_function(**settings):
    info = make_info(("torch", "python"))
    return replace(info, config=info.config | {"backends": {"torch": {}, "python": settings}})


@pytest.mark.parametrize(
    ("info", "edits", "command"),
    [
        (None, {}, "parity diff new LATER_RUN"),
        (None, {(3, "paddle"): WRONG}, "parity explain new"),
        (None, {(3, "paddle"): CRASH}, REPRO),
        (None, {(3, "paddle"): {"status": "timeout"}}, ""),
        (None, {"torch": UNSUPPORTED, "paddle": UNSUPPORTED}, "parity doctor"),
        (make_info(command="trace"), {(3, "paddle"): WRONG}, ""),
        (make_info(("torch", "kernel")), {(3, "kernel"): CRASH}, ""),
        (with_function(function="/f.py:f"), {(3, "python"): CRASH}, REPRO),
        (with_function(function="/f.py:f", arrays="numpy"), {(3, "python"): CRASH}, ""),
        (with_function(function="<in memory>:f"), {(3, "python"): WRONG}, ""),
    ],
)
def test_after_a_run(stored, info, edits, command):
    assert summarize(stored("new", info, edits)).command == command


def test_a_run_that_fails_for_want_of_a_pair_is_no_baseline(stored):
    run = stored("new", edits={"paddle": UNSUPPORTED})
    assert summarize(run).command == "parity diff new LATER_RUN"
    assert summarize(run, fail_on="different").command == ""


@pytest.mark.parametrize(
    ("edit", "command"),
    [
        (WRONG, f"parity explain new {CASE}"),
        ({"output_hash": "h1"}, f"parity explain new {CASE}"),
        (CRASH, REPRO),
        (UNSUPPORTED, ""),
    ],
)
def test_against_a_baseline_it_is_about_the_news(stored, edit, command):
    standing = {(2, "torch"): WRONG}
    new = stored("new", edits={**standing, (3, "paddle"): edit})
    diff = diff_runs(stored("old", edits=standing), new)
    assert diff.exit_status() == 1
    assert summarize(new, diff).command == command
    assert summarize_diff(diff).command == (command or "parity report new")


def test_an_empty_shard_is_not_sent_to_the_doctor(stored):
    assert summarize(stored("new", make_info(count=0, shard=[3, 3]))).command == ""

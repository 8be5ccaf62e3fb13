"""The first line counts what is known to be wrong, and what was not looked at."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from program import ROOT
from stored_runs import cases, make_info, make_run

from parity import read_run
from parity.findings.diff import diff_runs
from parity.findings.marks import exit_status
from parity.report.explain import summarize_explanation
from parity.report.junit import to_junit
from parity.report.news import summarize_diff
from parity.report.summary import summarize
from parity.studies.explain.run import Explanation

WRONG = {"verdict": "wrong", "detail": "large errors"}
SKIPPED = {"status": "skipped", "detail": "past cpu_budget"}
KNOWN = [{"case": "*", "backend": "paddle", "reason": "upstream"}]


def configured(**config):
    info = make_info()
    return replace(info, config=info.config | config)


@pytest.mark.parametrize(
    ("info", "edits", "first"),
    [
        (None, {}, "Nothing is wrong: 6 of 6 results are exact or within rounding."),
        (None, {(2, "torch"): SKIPPED}, "No fault was seen in 5 results; 1 more did not run."),
        (
            make_info(known=KNOWN),
            {"paddle": WRONG, (2, "torch"): SKIPPED},
            "No new fault in 5 results; 3 are known to be wrong, 1 more did not run.",
        ),
        (
            make_info(known=KNOWN),
            {(2, "paddle"): {"status": "crash"}, (3, "paddle"): WRONG, (4, "torch"): WRONG},
            "Of 6 results: 1 wrong; 1 is known to be wrong, 1 is a known fault.",
        ),
        (
            None,
            {"torch": {"output_hash": "partial:h"}},
            "No fault was seen in 6 results; 3 were only sampled.",
        ),
        (
            make_info(left_out=["calls.txt:4: not a matmul"]),
            {},
            "No fault was seen in 6 results; 1 listed call was left out.",
        ),
        (make_info(shard=[2, 4]), {}, "No fault was seen in 6 results; this is only shard 2/4."),
        (
            None,
            {"torch": SKIPPED, "paddle": SKIPPED},
            "Nothing was compared: no backend gave a result; 6 did not run.",
        ),
    ],
)
def test_the_first_line(info, edits, first):
    summary = summarize(make_run(info, edits))
    assert summary.conclusion[0] == first
    assert (summary.tone == "good") == first.startswith("Nothing is wrong")


@pytest.mark.parametrize(
    ("info", "edits", "second"),
    [
        (configured(probe=False), {"torch": {"evidence": "statistical"}}, "probe was off, so 3"),
        (None, {(2, "torch"): {"evidence": "statistical"}}, "could not cover every call, so 1"),
        (None, {(2, "torch"): {"evidence": "weak"}}, "The evidence is weak for 1 result"),
        (None, {"torch": {"evidence": "weak", "output_hash": "partial:h"}}, "raise --cpu-budget"),
        (None, {(2, "torch"): {"detail": "overflow"}}, "In 1 result, NaN or infinity passed"),
        (configured(named=["torch"]), {(2, "torch"): SKIPPED}, "torch ran only 2 of 3 cases."),
        (configured(source_notes=["Shapes were guessed."]), {}, "Shapes were guessed."),
    ],
)
def test_the_line_under_it(info, edits, second):
    lines = summarize(make_run(info, edits)).conclusion
    assert lines[0].startswith("No fault was seen") and second in lines[1]


def test_an_unfinished_run_does_not_pass():
    run = make_run(chosen=cases(1))
    assert exit_status(run, "never") == 3
    assert summarize(run).conclusion[1] == "No fault was seen in 2 results."


def test_the_stored_trace_of_a_program_that_failed_does_not_pass():
    run = make_run(replace(configured(failure="exited with status 1"), command="trace"))
    diff = diff_runs(run, run)
    assert (exit_status(run, "never"), diff.exit_status()) == (3, 3)
    assert summarize(run).conclusion[0] == "No fault was seen in 6 results."
    assert summarize_diff(diff).conclusion[0].startswith("The program exited with status 1. Up to")
    assert "status 1" in ElementTree.fromstring(to_junit(run)).find(".//error").text


def test_junit_fails_when_there_is_no_pair_to_count():
    run = make_run(edits={"paddle": SKIPPED})
    for level, status in (("different", 3), ("wrong", 0)):
        errors = ElementTree.fromstring(to_junit(run, fail_on=level)).findall(".//error")
        assert (exit_status(run, level), len(errors)) == (status, bool(status))


def test_no_news_counts_what_stands():
    run = make_run(edits={(2, "torch"): SKIPPED, (3, "paddle"): WRONG})
    summary = summarize_diff(diff_runs(run, run))
    first = "No news in the 5 results compared; 1 wrong as before, 1 more did not run."
    assert (summary.conclusion, summary.tone) == ([first], "warn")


def test_explain_counts_the_pairs_that_it_could_not_compare():
    explanation = Explanation(make_run(edits={(2, "torch"): SKIPPED}), [], 1)
    everything, one = (summarize_explanation(explanation, glob) for glob in (None, "*/8x8x2/*"))
    assert everything.conclusion == ["No pair differs, of 2 compared; 1 pair did not run."]
    assert one.conclusion[0].startswith("No pair was compared")


def test_compare_on_a_gpu_counts_what_the_frameworks_did_not_both_run():
    run = read_run(ROOT / "reports/sample")
    run.pairs.loc[run.pairs["case"] == run.cases[0], "verdict"] = "not_compared"
    assert "of 71 cases (1 more did not run in both)" in summarize(run).conclusion[0]
    assert exit_status(run, "never") == 0
    run.pairs["verdict"] = "not_compared"
    assert exit_status(run, "never") == 3

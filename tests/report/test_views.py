import io
from contextvars import copy_context
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from stored_runs import (
    APART,
    HOSTILE_DETAIL,
    HOSTILE_NAME,
    cases,
    make_info,
    make_run,
    write_run,
)

from parity.core.verbosity import VERBOSE
from parity.findings.diff import diff_runs
from parity.findings.marks import exit_status
from parity.report import write_views
from parity.report.junit import to_junit
from parity.report.parts import Entry, Section, Summary, printable
from parity.report.terminal import SCREEN, make_console, show_run, show_summary
from parity.store import Run, read_run

WRONG = {"verdict": "wrong", "detail": "stale tile: 3 elements", "output_hash": "h1"}


def shown(show, *arguments, width=80, **options):
    console = make_console()
    console.file, console.width = io.StringIO(), width
    show(*arguments, console, **options)
    return console.file.getvalue()


def verbosely(*arguments, **options):
    context = copy_context()
    context.run(VERBOSE.set, True)
    return context.run(shown, *arguments, **options)


def test_the_conclusion_comes_first_and_the_next_command_last(tmp_path):
    run = read_run(write_run(tmp_path / "my run", edits={(3, "paddle"): WRONG}))
    lines = shown(show_run, run).splitlines()
    assert lines[:2] == ["Of 6 results: 1 wrong.", "Backends differ in their bits on 1 of 3 cases."]
    assert "torch vs paddle fp32 1/3 120,000 3.0e-01 1.5e-07" in map(
        " ".join, map(str.split, lines)
    )
    assert lines[-1] == f"Next: parity explain '{run.folder}'"


def test_nothing_compared_and_unfinished_runs_say_so():
    assert "Nothing was compared" in shown(show_run, Run.from_rows(make_info(), [], []))
    text = shown(show_run, make_run(chosen=cases(1)))
    assert text.startswith("Unfinished: 1 of 3 cases")


@pytest.mark.parametrize("width", [80, 40])
def test_long_names_fold_and_numbers_stay_whole(width):
    names = ["a" * 70, "b" * 70]
    huge = replace(APART, max_ulp=999_999_999, max_abs=1.7e308)
    edits = {names[0]: {**WRONG, "metrics": huge}, (2, names[1]): {"status": "crash"}}
    run = make_run(make_info(names, fidelity="modelled"), edits)
    text = verbosely(show_run, run, width=width)
    assert max(map(len, text.splitlines())) <= 80
    assert "999,999,999  1.7e+308  1.5e-07" in text and "…" not in text


def test_six_backends_fit_one_screen():
    names = [f"{kind}-{size}" for kind in ("kernel", "torch", "paddle") for size in ("8m", "32m")]
    edits = {name: {"output_hash": name} for name in names}
    text = shown(show_run, make_run(make_info(names), edits))
    assert len(text.splitlines()) <= 40
    assert text.index("torch-32m vs paddle-32m") < text.index("kernel-8m vs")


def test_a_long_summary_is_cut_to_one_screen_from_its_minor_parts():
    def section(name, **options):
        return Section(name, [Entry(f"{name}-{i}.") for i in range(30)], brief=30, **options)

    sections = [section("finding"), section("aside", minor=True), replace(section("env"), brief=0)]
    summary = Summary("title", ["first"], "bad", sections=sections, notes=["caveat"], command="go")
    text = shown(show_summary, summary)
    assert len(text.splitlines()) == SCREEN and "--verbose" in text and "caveat" in text
    assert "finding-20." in text and "aside-0." in text and "aside-1." not in text

    text = verbosely(show_summary, summary)
    assert all(f"{name}-29." in text for name in ("finding", "aside", "env"))


def test_later_findings_keep_their_titles_when_the_screen_is_full():
    steps = [Entry(f"step {i}") for i in range(12)]
    sections = [Section(f"fault {i}", steps, len(steps), whole=True) for i in range(6)]
    text = shown(show_summary, Summary("title", ["first"], "bad", sections=sections))
    assert len(text.splitlines()) <= SCREEN and text.count("step 11") == text.count("step 0") == 2
    assert all(f"fault {i}" in text for i in range(6))


def test_caveats_reach_every_view(tmp_path):
    info = make_info(
        {"kernel": "modelled", "torch": "host"},
        known=[{"case": "*", "backend": "torch", "reason": "mended upstream"}],
        notes=["TF32 is off."],
        left_out=[f"lines.txt:{line}: not a matmul" for line in range(500)],
    )
    edits = {"kernel": {"output_hash": "partial:h1"}, (2, "torch"): {"status": "skipped"}}
    run = read_run(write_run(tmp_path, info, edits))
    write_views(run)
    files = [(tmp_path / name).read_text("utf-8") for name in ("summary.md", "report.html")]
    for text in (shown(show_run, run), *files):
        for said in ("TF32 is off.", "500 lines", "lines.txt:2:", "kernel (modelled)", "skipped"):
            assert said in text
        assert "not counted" in text and "only a sample" in text and "mended upstream" in text
        assert "parity explain" not in text and "lines.txt:499" not in text


def test_a_diff_names_the_news_and_the_setting(tmp_path):
    info = make_info()
    info.backends["paddle"]["settings"]["tf32"] = True
    new = read_run(write_run(tmp_path, info, {"paddle": {"output_hash": "h1"}}))
    diff = diff_runs(make_run(), new)
    write_views(new, diff=diff)
    for text in (shown(show_run, new, diff=diff), (tmp_path / "summary.md").read_text("utf-8")):
        assert "News: 3 pairs that stopped being identical." in text[:80]
        assert "paddle tf32: off -" in text
    same = shown(show_run, new, diff=diff_runs(new, new))
    assert same.startswith("No news in the 6 results compared.")


def test_users_text_stays_text(tmp_path):
    info = make_info([HOSTILE_NAME, "torch"], name=HOSTILE_NAME, notes=["# a", "1. b", "- _c_"])
    run = read_run(write_run(tmp_path, info, {HOSTILE_NAME: {**WRONG, "detail": HOSTILE_DETAIL}}))
    write_views(run)
    label, _, particulars = printable(HOSTILE_DETAIL.strip()).partition(": ")

    for diff in (None, diff_runs(make_run(), run)):
        text = shown(show_run, run, width=200, diff=diff)
        assert HOSTILE_NAME in text and ":smile:" in text and "\x1b" not in text

    blocks = (
        MarkdownIt("commonmark").enable("table").parse((tmp_path / "summary.md").read_text("utf-8"))
    )
    inline = [token for block in blocks for token in block.children or ()]
    assert {token.type for token in inline} == {
        "text",
        "strong_open",
        "strong_close",
        "code_inline",
    }
    texts = [token.content for token in inline]
    assert {HOSTILE_NAME, *info.notes, f": {particulars}"} <= set(texts)
    assert any(label in text for text in texts)

    test = ElementTree.parse(tmp_path / "junit.xml").find(".//failure/..")
    assert (test.get("classname"), test.get("name")) == (HOSTILE_NAME, f"wrong: {label}")


def junit_fails(text):
    suite = ElementTree.fromstring(text).find("testsuite")
    return int(suite.get("failures")) + int(suite.get("errors")) > 0


@pytest.mark.parametrize("level", ["wrong", "reduced", "different", "never"])
def test_junit_fails_where_the_exit_status_does(level):
    skipped = {"status": "skipped"}
    known = make_info(known=[{"case": "*", "backend": "paddle", "reason": "upstream"}])
    runs = [
        make_run(known, {"paddle": WRONG}),
        make_run(edits={"torch": skipped, "paddle": skipped}),
    ]
    for edit in ({}, WRONG, {"verdict": "reduced"}, {"output_hash": "h1"}, {"status": "crash"}):
        runs.append(make_run(edits={(3, "paddle"): edit}))
    for run in runs:
        assert junit_fails(to_junit(run, None, level)) == bool(exit_status(run, level))
        diff = diff_runs(runs[3], run)
        assert junit_fails(to_junit(run, diff, level)) == bool(diff.exit_status(level))


def test_views_do_not_write_through_a_link(tmp_path):
    (tmp_path / "precious").write_text("mine")
    folder = write_run(tmp_path / "run")
    (folder / "summary.md").symlink_to(tmp_path / "precious")
    write_views(read_run(folder))
    assert (tmp_path / "precious").read_text() == "mine"

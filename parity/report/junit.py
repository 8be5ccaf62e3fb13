"""junit.xml. It fails where the exit status does.

A test is a backend, a pair or a finding. A test for each row would swamp CI's viewers.
"""

from collections import Counter
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from parity.core.rows import FAULTS
from parity.findings.coverage import NOT_RUN, untested
from parity.findings.diff import Diff
from parity.findings.marks import Finding, failing_kinds, hunted, lacks_pairs, mark, status_of_ranks
from parity.findings.undecided import decided_nothing
from parity.report.conclusion import unfinished
from parity.report.coverage import why_untested
from parity.report.parts import counted, entries_of, name_of, printable
from parity.report.ranks import about_ranks
from parity.store import Run
from parity.store.info import scope


def to_junit(run: Run, diff: Diff | None = None, fail_on: str = "wrong") -> str:
    suite = Element("testsuite", name=printable(run.info.name))
    marked = mark(run)
    ran = marked.results[marked.results["status"] == "ok"]
    identical = marked.pairs[marked.pairs["counted"] & (marked.pairs["verdict"] == "identical")]
    for rows, who, name in (
        (ran[ran["finding"] == ""], ["backend"], "exact or within rounding"),
        (identical, ["a", "b"], "identical"),
    ):
        for names, count in Counter(rows[who].itertuples(index=False, name=None)).items():
            _test(suite, name_of(run.info, names), name, "system-out", counted(count, "case"))

    if checked := hunted(run.info):
        _test(suite, "hunt", "searched", "system-out", counted(checked, "case"))
    if decided_nothing(run):
        _test(suite, "compare", "decided a case", "error", "every case is undecided")
    if status := status_of_ranks(run.info, fail_on):
        said = " ".join(about_ranks(run))
        _test(suite, "ranks", "agree", "failure" if status == 1 else "error", said)
    if not diff and lacks_pairs(marked, fail_on):
        _test(suite, "run", "compared a pair", "error", "--fail-on different had no pair to count")

    # Against a baseline only news fails, so the run's own findings are there to be read.
    failing = () if diff else failing_kinds(fail_on)
    for finding in (*marked.findings(), *marked.not_run()):
        _finding(suite, run, finding, finding.kind in failing)
    if diff:
        _changes(suite, diff, fail_on)
    return _document(
        suite,
        run,
        is_empty=(ran.empty and not hunted(run.info)) or bool(diff and not diff.compared),
    )


def news_to_junit(diff: Diff, fail_on: str = "wrong") -> str:
    """Only what changed since the baseline."""
    suite = Element("testsuite", name=printable(f"{diff.new.info.name} against its baseline"))
    if diff.compared:  # some CI servers reject a file with no test
        _test(suite, "run", "compared", "system-out", counted(diff.compared, "result"))
    _changes(suite, diff, fail_on)
    return _document(suite, diff.new, is_empty=not diff.compared)


def _changes(suite: Element, diff: Diff, fail_on: str) -> None:
    for change in diff.changes:
        _finding(suite, diff.new, change, change.kind in (*diff.failing(fail_on), "incomparable"))


def _document(suite: Element, run: Run, is_empty: bool) -> str:
    reasons = untested(run)
    for name, why in zip(reasons, why_untested(reasons), strict=True):
        _test(suite, name, "ran a case", "error", why)
    if failure := scope(run.info).failure:
        _test(suite, "trace", "reached its end", "error", f"The program {failure}.")
    for problem in (*unfinished(run), *(["Nothing was compared."] if is_empty else [])):
        _test(suite, "run", problem.partition(":")[0], "error", problem)

    totals = {
        "tests": "testcase",
        "failures": "*/failure",
        "errors": "*/error",
        "skipped": "*/skipped",
    }
    counts = {name: str(len(suite.findall(path))) for name, path in totals.items()}
    suite.attrib.update(counts)
    root = Element("testsuites", counts)
    root.append(suite)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _finding(suite: Element, run: Run, finding: Finding, fails: bool) -> None:
    if finding.known or finding.kind in NOT_RUN:
        outcome = "skipped"
    elif fails:
        outcome = "error" if finding.kind in FAULTS else "failure"
    else:
        outcome = "system-out"
    who = name_of(run.info, finding.who)
    [said] = entries_of(run.info, [finding])
    name = f"{finding.kind}: {finding.label[:200]}".removesuffix(": ")
    message = f"{said.text} e.g. {said.example} {said.detail}".rstrip()
    _test(suite, who, name + (" (known)" if finding.known else ""), outcome, message)


def _test(suite: Element, who: str, name: str, outcome: str, message: str) -> None:
    test = SubElement(suite, "testcase", classname=printable(who), name=printable(name))
    child = SubElement(test, outcome)
    child.text = printable(message)
    if outcome != "system-out":
        child.set("message", child.text)

"""The command that is most worth typing after a run or a diff."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from parity.core.config import BackendSpec
from parity.core.rows import RunInfo
from parity.findings.coverage import untested
from parity.findings.diff import Diff
from parity.findings.marks import Finding, exit_status, hunted
from parity.store import Run
from parity.store.info import scope


def after_run(run: Run, findings: Sequence[Finding], fail_on: str) -> str:
    if run.folder is None:
        return ""
    if news := [each for each in findings if not each.known]:
        return _for_findings(run, news)
    if run.complete and not (run.results["status"] == "ok").any() and not hunted(run.info):
        is_explained = untested(run) or findings or run.results.empty
        return "" if is_explained else "parity doctor"
    is_baseline = not exit_status(run, fail_on) and not hunted(run.info)
    return shlex.join(["parity", "diff", str(run.folder), "LATER_RUN"]) if is_baseline else ""


def after_diff(diff: Diff) -> str:
    """It names the case, so that findings that the baseline had too do not come first."""
    results, news = diff.new.results, []
    for change in (each for each in diff.changes if not each.known):
        if change.kind == "new":
            own = (results["case"] == change.example) & (results["backend"] == change.who[0])
            row = results[own].iloc[0]
            news.append(replace(change, kind=row["verdict"] or row["status"]))
        elif change.kind in ("now different", "different"):
            news.append(replace(change, kind="different"))
    return _for_findings(diff.new, news, name_the_case=True)


def _for_findings(run: Run, findings: Sequence[Finding], name_the_case: bool = False) -> str:
    """For the first finding on which `explain` can work. Empty if there is none."""
    if run.folder is None or not run.info.can_be_repeated:
        return ""
    specs = {name: _spec(run.info, name) for name in run.info.backends}
    if any(spec.is_in_memory for spec in specs.values()):
        return ""
    explain = ["parity", "explain", str(run.folder)]
    for each in findings:
        if each.kind in ("wrong", "reduced", "different"):
            return shlex.join([*explain, *[each.example] * name_the_case])
        # A script for a call that hangs would hang too.
        if each.kind != "timeout" and specs[each.who[0]].can_be_scripted:
            return shlex.join([*explain, each.example, "--repro", "repro.py"])
    return ""


def _spec(info: RunInfo, name: str) -> BackendSpec:
    """As far as it decides what `explain` can do."""
    given, kind = scope(info).backends.get(name, {}), info.traits(name).name
    return BackendSpec(name, kind, function=given.get("function"), arrays=given.get("arrays"))

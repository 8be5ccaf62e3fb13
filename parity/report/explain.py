"""What `parity explain` found: observed, reproduced, and fixed by."""

import fnmatch
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from parity.backends import launch
from parity.core.config import BackendSpec
from parity.core.rows import RunInfo
from parity.core.sizes import show_size
from parity.findings.marks import Finding, find, mark, was_compared
from parity.report.causes import cause_in_brief, cause_steps
from parity.report.conclusion import qualified, unfinished
from parity.report.parts import Entry, Section, Summary, counted, entries_of, listed, name_of
from parity.store import Run
from parity.store.columns import to_csv
from parity.store.files import replace_file, writing
from parity.studies.explain.fixes import Change
from parity.studies.explain.grouping import Cause
from parity.studies.explain.plans import Replay
from parity.studies.explain.remedy import Remedy, Way
from parity.studies.explain.repro import Repro
from parity.studies.explain.run import Explanation
from parity.studies.explain.steps import steps_for
from parity.studies.explain.study import Study

TABLE = "explain.csv"
_STEP = len("Reproduced ")
_PLANS_SHOWN = 4
_TONES = {
    "Fixed by": "good",
    "Rewritten": "good",
    "Cause": "good",
    "Unexplained": "warn",
    "Unstable": "warn",
}
_MERGES = {"wide": "in fp32", "narrow": "in the output format", "serial": "in place"}


def summarize_explanation(explanation: Explanation, pattern: str | None = None) -> Summary:
    """`pattern` is the glob that chose the cases."""
    run, causes, repro = explanation.run, explanation.causes, explanation.repro
    tested = sum(len(cause.tested) for cause in causes)
    total = tested + sum(len(cause.alike) for cause in causes)
    fixed = sum(len(c.tested) for c in causes if c.study and c.study.outcome == "fixed")
    others = sum(len(c.tested) for c in causes if c.study and cause_in_brief(c.study))
    compared, apart = _count_pairs(run, pattern)
    conclusion = f"No pair differs, of {compared:,} compared"
    if not compared:
        conclusion = "No pair was compared, so there is no difference to explain"
    if total:
        conclusion = (
            f"{counted(total, 'differing pair')} in {counted(len(causes), 'group')}: "
            f"{tested:,} tested, {fixed:,} with a fix that was run"
            + (f", {others:,} with a cause shown by experiment." if others else ".")
        )
    conclusion = qualified(conclusion, [f"{counted(apart, 'pair')} did not run"] if apart else [])
    wrong = [_wrong_section(run.info, *each) for each in explanation.wrong]
    mended = sum(bool(r and r.ways) for _, r in explanation.wrong)
    lines = [conclusion] if total or not wrong else []
    verdict = explanation.wrong[0][0].kind if wrong else ""  # wrong or reduced, for all of them
    if wrong:
        kinds = f"{counted(len(wrong), 'kind')} of {verdict} result"
        lines.insert(0, f"{kinds}: {mended:,} with a way out that was run.")
    context = [explanation.obstacle] if explanation.obstacle else []
    if tested < total and not explanation.obstacle:
        context.append(f"The budget of {explanation.seconds:g} s ran out. --budget gives more.")
    sections = [*wrong, *(_section(run.info, cause) for cause in causes)]
    shown = ("different", verdict)
    if not total and (findings := [each for each in find(run) if each.kind not in shown]):
        sections.append(Section("Findings in the run", entries_of(run.info, findings)))
    if not total and {"modelled", "host"} <= set(run.results["fidelity"]):
        context.append(
            "Pairs of a modelled and a host backend are expected to differ: not counted."
        )
    if repro:
        sections.append(script_section([repro]))
    is_settled = compared and not (apart or wrong or fixed < total)
    saved = causes and run.folder and (run.folder / TABLE).exists()
    return Summary(
        title=f"{run.info.name}: time budget {explanation.seconds:g} s",
        conclusion=[*unfinished(run), *lines],
        tone="bad" if verdict == "wrong" else "good" if is_settled else "warn",
        context=context,
        sections=sections,
        notes=[f"Each case and its cause: {run.folder}/{TABLE}"] if saved else [],
        command=_next_command(explanation),
    )


def _count_pairs(run: Run, pattern: str | None) -> tuple[int, int]:
    """Those that were compared, and those of which a side gave no result."""
    pairs = mark(run).pairs
    pairs = pairs[pairs["counted"] & pairs["case"].isin(fnmatch.filter(run.cases, pattern or "*"))]
    compared = int(was_compared(pairs).sum())
    return compared, len(pairs) - compared


def script_section(repros: Sequence[Repro]) -> Section:
    """With what the first one printed."""
    verdicts = {True: "it shows the finding", False: "it did NOT show the finding"}
    first, *rest = (
        Entry(f"{x.path} has {x.case.name}. Ran it: {verdicts[x.shown]}.") for x in repros
    )
    printed = [Entry(line, "printed") for line in repros[0].output.split("\n") if line]
    return Section("Scripts" if rest else "Script", [first, *printed, *rest])


def step(tag: str, text: str, tone: str = "plain") -> Entry:
    return Entry(text, tag.ljust(_STEP), tone)


def ways_out(remedy: Remedy) -> list[Entry]:
    if remedy.gone:
        said = f"run again here, it was not {remedy.verdict}. The fault may come and go."
        return [step("Not now", said, "warn")]
    if remedy.ways:
        return [
            step("Avoided by", _way_out(way, remedy), "good")
            if way.mended == len(remedy.cases)
            else step("Rarer with", _way_out(way, remedy), "warn")
            for way in remedy.ways
        ]
    tried = "".join(f"{change.as_config()}; " for change in remedy.tried)
    if remedy.is_rare:
        why = "it was right on other operands, so no change of the call could be tested."
        return [step("No way out", f"tried {tried}{why}" if tried else why, "warn")]
    late = " The time ran out before all were tried." if remedy.out_of_time else ""
    return [step("No way out", f"tried {tried}padding, other layouts and formats.{late}", "warn")]


def _way_out(way: Way, remedy: Remedy) -> str:
    what = way.change if isinstance(way.change, str) else _fix(way.change, remedy.spec)
    share = f" on {way.mended} of {len(remedy.cases)} cases" if len(remedy.cases) > 1 else ""
    return f"{what} (ran it: right{share})."


def _wrong_section(info: RunInfo, finding: Finding, remedy: Remedy | None) -> Section:
    entries = [step("Example", f"{finding.example}: {finding.detail}.")]
    entries += [step("Known", finding.known)] if finding.known else []
    entries += ways_out(remedy) if remedy else [step("Not tested", "no way out was sought.")]
    cases = counted(finding.count, "case")
    title = f"{name_of(info, finding.who)} is {finding.kind} on {cases}: {finding.label}"
    return Section(title, entries, len(entries), whole=True)


def write_table(explanation: Explanation) -> None:
    assert explanation.run.folder is not None
    rows: list[list[object]] = [["case", "a", "b", "group", "tested", "outcome", "fix", "cause"]]
    for number, cause in enumerate(explanation.causes, 1):
        found = cause.study
        fix = "; ".join(f"{c.backend}: {c.as_config()}" for c in found.search.fix) if found else ""
        known = [found.outcome if found else "", fix, cause_in_brief(found) if found else ""]
        rows += [[case, *cause.example.pair, number, "yes", *known] for case in cause.tested]
        rows += [[case, *cause.example.pair, number, "no", "", "", ""] for case in cause.alike]
    path = explanation.run.folder / TABLE
    with writing(path, "Copy the run to a folder that you can write."):
        replace_file(path, to_csv(rows))


def _next_command(explanation: Explanation) -> str:
    run = explanation.run
    if explanation.repro and explanation.repro.shown:
        return f"python {shlex.quote(str(explanation.repro.path))}"
    for finding, remedy in explanation.wrong if run.folder and not explanation.repro else ():
        if remedy and remedy.verdict == "wrong" and remedy.spec.can_be_scripted:
            return (
                f"parity explain {shlex.quote(str(run.folder))} {finding.example} --repro repro.py"
            )
    for cause in explanation.causes if run.folder and not explanation.repro else ():
        if cause.study and all(spec.traits.is_framework for spec in cause.study.sides):
            folder = shlex.quote(str(run.folder))
            return f"parity explain {folder} {cause.example.case.name} --repro repro.py"
    return ""


def _section(info: RunInfo, cause: Cause) -> Section:
    counts = [f"{len(cause.tested):,} tested"] if cause.tested else []
    untested = "that only share a signature" if cause.study else "not tested"
    counts += [f"{len(cause.alike):,} {untested}"] if cause.alike else []
    a, b = cause.example.results
    entries = [Entry(f"{cause.example.case.name}: {_verdicts(a, b)}.", "Example".ljust(_STEP))]
    steps = list(_observed(info, a, b))
    if cause.study:
        steps += _experiments(cause.study, cause.example.has_wrong_side)
    for tag, text in steps:
        entries.append(step(tag, text, _TONES.get(tag, "plain")))
    title = f"{name_of(info, cause.example.pair)}: {listed(counts)}"
    return Section(title, entries, len(entries), whole=True)


def _verdicts(a: dict[str, Any], b: dict[str, Any]) -> str:
    flagged = [
        f"{row['backend']} is {row['verdict']} ({row['label']})"
        for row in (a, b)
        if row["verdict"] in ("reduced", "wrong")
    ]
    return listed(flagged) if flagged else "both are within rounding"


def _observed(info: RunInfo, a: dict[str, Any], b: dict[str, Any]) -> Iterator[tuple[str, str]]:
    # Without a log, only our kernel's slices were seen. Any others come from a search.
    recorded = [
        row for row in (a, b) if row["algorithm"] or info.traits(row["backend"]).follows_plans
    ]
    said = [f"{row['backend']}: {record}" for row in recorded if (record := _record(row))]
    yield "Observed", "; ".join(said) + "." if said else "nothing: there is no cuBLAS log."
    versions = [info.backends[row["backend"]].get("cublas") for row in (a, b)]
    if all(versions) and versions[0] != versions[1]:
        yield "Observed", "they loaded different cuBLAS builds, {} and {}.".format(*versions)


def _record(row: dict[str, Any]) -> str:
    if row["op"] == "attention":
        return f"the {row['algorithm']} kernel" if row["algorithm"] else ""
    parts = [f"cuBLAS algorithm {row['algorithm']}"] if row["algorithm"] else []
    if not pd.isna(row["splits"]):
        parts.append("K whole" if row["splits"] == 1 else f"K in {row['splits']} slices")
    if row["merge"] not in ("", "wide"):
        parts[-1] += f" merged {_MERGES.get(row['merge'], row['merge'])}"
    if "TF32" in row["compute_type"]:
        parts.append("TF32 allowed")
    if parts and not pd.isna(row["workspace_bytes"]):
        parts.append(f"workspace {show_size(row['workspace_bytes'])}")
    return ", ".join(parts)


def _experiments(found: Study, has_wrong_side: bool) -> Iterator[tuple[str, str]]:
    if found.outcome == "gone":
        yield "Not now", "run again here, the two gave the same bits or no result."
    if found.outcome == "malformed":
        yield "No fix", "one side gives no result of the right shape and format to compare."
    if found.unstable:
        yield "Unstable", f"{listed(found.unstable)} gave other bits when run again."
    for spec, replay in zip(found.sides, found.replays, strict=False):
        if not spec.traits.follows_plans or found.sides[0].kind == found.sides[1].kind:
            tag = "Reproduced" if replay.plans else "No replay"
            yield tag, replayed(spec.name, replay, found.elements, 0)
    yield from cause_steps(found)
    specs = {spec.name: spec for spec in found.sides}
    if found.search.fix:
        fixes = [_fix(change, specs[change.backend]) for change in found.search.fix]
        yield "Fixed by", f"{listed(fixes)} (ran it: identical)."
    elif found.outcome in ("unexplained", "reproduced", "order"):
        tried = [f"{change.as_config()} for {change.backend}" for change in found.search.tried]
        text = f"tried {'; '.join(tried)}." if tried else "no setting applies."
        if found.outcome == "unexplained" and has_wrong_side:
            yield "No fix", f"they differ because one side is wrong; {text}"
        elif found.outcome == "unexplained":
            rewrites = " No rewrite of the call fits." if steps_for(found.case) else ""
            yield "Unexplained", text + rewrites
        elif found.outcome == "order":
            yield "No fix", text
        else:
            yield "No fix", f"the plans account for it, but no setting joins them: {text}"


def replayed(name: str, replay: Replay, elements: int, k: int) -> str:
    if not replay.plans:
        return f"no plan of our kernel gives {name}'s bits."
    share = "all" if replay.checked == elements else f"{replay.checked:,} of"
    plans = [
        str(plan) + (f" ({counted(plan.splits(k), 'slice')})" if k and plan.width else "")
        for plan in replay.plans[:_PLANS_SHOWN]
    ]
    more = " and others" if len(replay.plans) > _PLANS_SHOWN else ""
    which = "the plan" if len(plans) == 1 else f"any of {len(replay.plans):,} plans:"
    return (
        f"our kernel gives {name}'s bits, in {share} {elements:,} elements, with {which} "
        f"{', '.join(plans)}{more}."
    )


def _fix(change: Change, spec: BackendSpec) -> str:
    """As it is set outside parity, where that is a variable, and as a config spells it."""
    if change.setting == "plan":
        return f"the plan {change.value} for {change.backend}"
    bare = change.applied_to(BackendSpec(spec.name, spec.kind))
    variables = launch.variables(bare) if spec.traits.in_worker else {}
    outside = " ".join(f"{name}={value}" for name, value in variables.items())
    if not outside or change.setting.startswith("FLAGS_"):
        return f"{outside or change.as_config()} for {change.backend}"
    return f"{outside} ({change.as_config()}) for {change.backend}"

"""What there is to say about a run, once, for every view."""

from collections import Counter

import pandas as pd

from parity.core.config import Known
from parity.core.rows import FAULTS, VERDICTS, RunInfo
from parity.findings.diff import Diff
from parity.findings.marks import Marked, has_kernel, is_sample, mark, was_compared
from parity.report.compare import summarize_compare
from parity.report.conclusion import conclude, unfinished
from parity.report.next_step import after_diff, after_run
from parity.report.parts import (
    Entry,
    Section,
    Summary,
    Table,
    counted,
    entries_of,
    figure,
    formats,
    name_of,
    pair_order,
)
from parity.store import Run
from parity.store.info import scope, show_fact

_FIDELITIES = {
    "measured": "ran on a GPU of the target's architecture",
    "policy": "ran on another GPU, with the target's workspace sizes",
    "host": "ran on the CPU, which says nothing of any GPU",
    "modelled": "computed by the kernel's CPU twin, not measured",
    "replayed": "a recorded choice of cuBLAS, computed by the twin",
    "supplied": "a saved result, computed elsewhere",
}
_MAXIMA = {"max_ulp": "max ULP", "max_abs": "max-abs", "max_rel": "rel-err"}
# A reader expects rounding to cost a few ULP, and takes more than this for a fault.
_ALARMING_ULP = 10
_WHY_LARGE_ULP = "Where a sum nearly cancels, rounding alone makes max ULP and rel-err large."


def summarize(run: Run, diff: Diff | None = None, fail_on: str = "wrong") -> Summary:
    """`diff` and `fail_on` say what fails the run, and so which command helps next."""
    marked = mark(run)
    findings = marked.findings()
    differences = [each for each in findings if each.kind == "different"]
    differences.sort(key=lambda each: has_kernel(run.info, each.who))
    problems = [each for each in findings if each.kind != "different"]
    conclusion, tone = conclude(run, marked)
    tables = [_backend_table(run), _pair_table(run.info, marked.pairs), _error_table(run)]
    sections = [
        Section("Findings", entries_of(run.info, problems), brief=8),
        Section("Differences", entries_of(run.info, differences), brief=2, minor=True),
        Section("Known, but no longer found", [Entry(_stale(each)) for each in marked.stale]),
        Section("Did not run", entries_of(run.info, marked.not_run()), brief=4, minor=True),
        Section(
            f"Left out of the case lists: {counted(len(run.info.left_out), 'line')}",
            [Entry(line) for line in run.info.left_out],
            brief=3,
        ),
        Section("Environment", _environment(run.info), brief=0),
    ]
    summary = Summary(
        title=_title(run),
        conclusion=[*unfinished(run), *conclusion],
        tone=tone,
        tables=[table for table in tables if table.rows],
        sections=[section for section in sections if section.entries],
        notes=_notes(run, marked),
        command=after_diff(diff) if diff else after_run(run, findings, fail_on),
    )
    if run.info.command == "compare":
        return summarize_compare(run, marked, summary, fail_on)
    return summary


def _title(run: Run) -> str:
    info = run.info
    shard = " (shard {}/{})".format(*info.shard) if info.shard[1] > 1 else ""
    place = info.machine.get("gpu", "a GPU") if info.device == "cuda" else "the CPU"
    return f"{info.name}{shard}: {counted(len(run.cases), 'case')} for {info.arch}, on {place}"


def _backend_table(run: Run) -> Table:
    results = run.results
    outcome = results["verdict"].where(results["status"] == "ok", "not run")
    outcome = outcome.mask(results["status"].isin(FAULTS), "fault")
    counts = Counter(zip(results["backend"].tolist(), outcome.tolist(), strict=True))
    seen = {"exact", "rounding", "wrong", *(each for _, each in counts)}
    columns = [each for each in (*VERDICTS, "fault", "not run") if each in seen]
    fidelities = results.groupby("backend")["fidelity"].unique().to_dict()
    rows = [
        [name, "/".join(fidelities[name]), *(figure(counts[name, each]) for each in columns)]
        for name in run.info.backends
        if name in fidelities
    ]
    meanings = [f"{each}: {_FIDELITIES[each]}." for each in results["fidelity"].unique()]
    return Table("Verdicts", ["backend", "fidelity"], columns, rows, "\n".join(meanings), len(rows))


def _error_table(run: Run) -> Table:
    ran = run.results[run.results["status"] == "ok"]
    maxima = ran.groupby([ran["backend"], formats(ran)])[list(_MAXIMA)].max()
    order = list(run.info.backends)
    rows = [
        [name_of(run.info, [name]), spelled, *map(figure, values)]
        for (name, spelled), *values in sorted(
            maxima.itertuples(), key=lambda row: order.index(row[0][0])
        )
    ]
    # Half of this table would say little, and the verdicts above already sum it up.
    brief = len(rows) if len(order) <= 3 else 0
    title = "Against the exact result"
    # Not beside a wrong result, whose large distance must not be explained away.
    healthy = ran.loc[ran["verdict"] == "rounding", "max_ulp"]
    alarming = (healthy > _ALARMING_ULP).any() and not (ran["verdict"] == "wrong").any()
    caption = _WHY_LARGE_ULP * bool(alarming)
    labels = ["backend", "format"]
    return Table(title, labels, [*_MAXIMA.values()], rows, caption, brief, minor=True)


def _pair_table(info: RunInfo, pairs: pd.DataFrame) -> Table:
    pairs = pairs[was_compared(pairs)]
    pairs = pairs.assign(differ=pairs["finding"] != "")
    # A pair that never differs takes one row.
    by_format = pairs.groupby(["a", "b"])["differ"].transform("any")
    totals = pairs.groupby([pairs["a"], pairs["b"], formats(pairs).where(by_format, "all")]).agg(
        differ=("differ", "sum"), cases=("differ", "size"), **{c: (c, "max") for c in _MAXIMA}
    )
    order = pair_order(info)
    rows = [
        [name_of(info, (a, b)), spelled, f"{differ:,}/{cases:,}", *map(figure, maxima)]
        for (a, b, spelled), differ, cases, *maxima in sorted(
            totals.itertuples(), key=lambda row: order.index(row[0][:2])
        )
    ]
    return Table("Pairs", ["pair", "format"], ["differ", *_MAXIMA.values()], rows)


def _stale(known: Known) -> str:
    who = " vs ".join(known.pair) if known.pair else known.backend
    return f"{who}, {known.case}: {known.reason}"


def _environment(info: RunInfo) -> list[Entry]:
    entries = []
    machine = {**info.machine, "seed": info.seed, "created": info.created or None}
    for name, facts in [("machine", machine), *info.backends.items()]:
        settings = facts.get("settings")
        flat = {**facts, **(settings if isinstance(settings, dict) else {}), "settings": None}
        flat["variables"] = facts.get("variables") or None
        said = [
            f"{key} {show_fact(key, value)}" for key, value in flat.items() if value is not None
        ]
        entries.append(Entry(f"{name}: {', '.join(said)}"))
    return entries


def _notes(run: Run, marked: Marked) -> list[str]:
    in_conclusion = scope(run.info).source_notes
    notes = [note for note in run.info.notes if note not in in_conclusion]
    saved = run.results[run.results["fidelity"] == "supplied"]
    if ((saved["evidence"] == "statistical") & (saved["verdict"] != "wrong")).any():
        notes.append("No probe ran: a saved result is judged by statistics alone.")
    if partial := int(is_sample(run.results).sum()):
        notes.append(
            f"In {counted(partial, 'result')}, only a sample of elements was computed. "
            "--cpu-budget gives more."
        )
    if not marked.pairs["counted"].all():
        notes.append("Pairs of a modelled and a host backend are in pairs.csv, but not counted.")
    return notes

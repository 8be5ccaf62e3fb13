"""What there is to say about a run, once, for every view."""

from collections import Counter

import pandas as pd

from parity.core.config import Known
from parity.core.rows import FAULTS, VERDICTS, RunInfo
from parity.findings.coverage import idle, untested
from parity.findings.diff import Diff
from parity.findings.marks import Marked, has_kernel, hunted, mark, was_compared
from parity.report.compare import headline
from parity.report.coverage import why_untested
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
    listed,
    name_of,
    pair_order,
)
from parity.report.replay import replay_sections, replay_tables
from parity.store import Run
from parity.store.info import show_fact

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
    conclusion, tone = _conclusion(run, marked)
    context: list[str] = []
    if run.info.command == "compare":
        answer, *context = headline(run)
        conclusion = [answer, *(conclusion[:1] if tone == "bad" else [])]
        # With no GPU, the answer does not rest on the frameworks, which skip the large cases.
        (conclusion if run.info.device == "cuda" else context).extend(_doubts(run))
    tables = [_backend_table(run), _pair_table(run.info, marked.pairs), _error_table(run)]
    tables = [*replay_tables(run), *tables]
    sections = [
        *replay_sections(run),
        Section("Findings", entries_of(run.info, problems), brief=8),
        Section("Differences", entries_of(run.info, differences), brief=2),
        Section("Known, but no longer found", [Entry(_stale(each)) for each in marked.stale]),
        Section("Did not run", entries_of(run.info, marked.not_run()), brief=4),
        Section(
            f"Left out of the case lists: {counted(len(run.info.left_out), 'line')}",
            [Entry(line) for line in run.info.left_out],
            brief=3,
        ),
        Section("Environment", _environment(run.info), brief=0),
    ]
    return Summary(
        title=_title(run),
        conclusion=[*unfinished(run), *conclusion],
        context=context,
        tone=tone,
        tables=[table for table in tables if table.rows],
        sections=[section for section in sections if section.entries],
        notes=_notes(run, marked),
        command=after_diff(diff) if diff else after_run(run, findings, fail_on),
    )


def _title(run: Run) -> str:
    info = run.info
    shard = " (shard {}/{})".format(*info.shard) if info.shard[1] > 1 else ""
    place = info.machine.get("gpu", "a GPU") if info.device == "cuda" else "the CPU"
    return f"{info.name}{shard}: {counted(len(run.cases), 'case')} for {info.arch}, on {place}"


def unfinished(run: Run) -> list[str]:
    if run.complete:
        return []
    return [
        f"Unfinished: {len(run.cases):,} of {run.info.case_count:,} cases. Go on with --resume."
    ]


def _conclusion(run: Run, marked: Marked) -> tuple[list[str], str]:
    results, pairs = marked.results, marked.pairs
    ran = int((results["status"] == "ok").sum())
    found = results[results["finding"] != ""]
    kinds = Counter(found.loc[found["known"] == "", "finding"].tolist())
    faults = sum(kinds[fault] for fault in FAULTS)
    known = len(found) - kinds.total()
    counts = {
        "wrong": kinds["wrong"],
        "ended in a fault": faults,
        "at reduced precision": kinds["reduced"],
    }
    said = [f"{count:,} {what}" for what, count in counts.items() if count]
    if said:
        lines = [f"Of {counted(ran + found['status'].ne('ok').sum(), 'result')}: {listed(said)}."]
    elif known:
        lines = [f"Nothing is wrong, apart from {counted(known, 'result')} with a known finding."]
    else:
        lines = [f"Nothing is wrong: {ran:,} of {ran:,} results are exact or within rounding."]
    if (checked := hunted(run.info)) and results.empty:
        return [f"No wrong answer in the {counted(checked, 'case')} that the hunt tried."], "good"
    if not ran and not checked:
        return ["Nothing was compared: no backend gave a result.", *(lines if said else [])], "bad"

    doubts = _doubts(run)
    if doubts and not said:  # "nothing is wrong" would claim more than was seen
        lines = [lines[0].replace("Nothing is wrong", "No fault was seen")]
    lines += doubts
    compared = pairs[was_compared(pairs)]
    differing = compared.loc[compared["finding"] != "", "case"].nunique()
    cases = counted(compared["case"].nunique(), "case")
    modelled = results.loc[results["fidelity"].isin(["modelled", "replayed"]), "backend"].unique()
    has_model = compared[["a", "b"]].isin(modelled).any(axis=None)
    caveat = " This counts modelled pairs." if has_model else ""
    if differing:
        lines.append(f"Backends differ in their bits on {differing:,} of {cases}.{caveat}")
    elif len(compared):
        lines.append(f"Every pair compared is bit-identical, on {cases}.{caveat}")
    if kinds["wrong"] or faults:
        return lines, "bad"
    return lines, "warn" if kinds["reduced"] or doubts or not run.complete else "good"


def _doubts(run: Run) -> list[str]:
    """What the run could not have seen."""
    results, lines = run.results, []
    lines += why_untested(asked := untested(run))
    if others := [name for name in idle(run) if name not in asked]:
        lines.append(f"{listed(others)} ran no case.")
    if weak := int((results["evidence"] == "weak").sum()):
        remedy = "The probe settles that: run without --no-probe or `probe: false`."
        if run.info.config.get("probe") is not False:
            remedy = (
                "To settle that, check more outputs or a shorter K, or let `parity run` make the "
                "whole call, which it then probes."
            )
        lines.append(
            f"The evidence is weak for {counted(weak, 'result')}: one term lost from every sum "
            f"would not have shown. {remedy}"
        )
    return lines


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
    return Table(
        title, ["backend", "format"], [*_MAXIMA.values()], rows, brief=brief, caption=caption
    )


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
    notes = list(run.info.notes)
    if partial := int(run.results["output_hash"].str.startswith("partial:").sum()):
        notes.append(f"In {counted(partial, 'result')}, only a sample of elements was computed.")
    if not marked.pairs["counted"].all():
        notes.append("Pairs of a modelled and a host backend are in pairs.csv, but not counted.")
    return notes

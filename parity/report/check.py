"""What `parity check` found. With one case, each result can be shown whole."""

import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pandas as pd

from parity.core.case import Case
from parity.core.rows import Result
from parity.report.explain import replayed, summarize_explanation
from parity.report.parts import Entry, Section, Summary, Table, figure
from parity.report.summary import summarize
from parity.studies.check import Checked
from parity.studies.explain.run import Explanation


def summarize_check(checked: Checked, seconds: float, command: str = "") -> Summary:
    run, case = checked.run, checked.case
    summary = summarize(run)
    ran = run.results[run.results["status"] == "ok"].to_dict("records")
    figures = {"max ULP": "max_ulp", "max-abs": "max_abs", "rel-err": "max_rel"}
    rows = [
        [row["backend"], row["fidelity"], row["verdict"], _bits(row["effective_bits"])]
        + [figure(row[column]) for column in figures.values()]
        for row in ran
    ]
    caption = summary.tables[0].caption
    labels = ["backend", "fidelity", "verdict"]
    results = Table(
        "Against the exact result", labels, ["bits", *figures], rows, caption, len(rows)
    )
    worst = [
        Entry(f"{row.backend}: {_worst_element(row)}{_region(row)}")
        for row in checked.rows[0]
        if row.verdict in ("reduced", "wrong") and row.worst_index
    ]
    elements = math.prod(case.out_shape)
    plans = [
        Entry(replayed(name, each, elements, case.k)) for name, each in checked.replays.items()
    ]
    explanation = Explanation(run, checked.causes, seconds)
    sections = [
        *(section for section in summary.sections if section.title != "Differences"),
        Section("Worst elements", worst, len(worst)),
        Section(f"Replayed with {run.info.arch}'s arithmetic", plans, len(plans)),
        *(summarize_explanation(explanation).sections if checked.causes else []),
    ]
    return replace(
        summary,
        title=_title(case),
        tables=[results, *(table for table in summary.tables if table.title == "Pairs")],
        sections=[section for section in sections if section.entries],
        command=command,
    )


def next_command(checked: Checked, typed: Sequence[str], explained: bool, out: Path | None) -> str:
    """What was typed, with the flag that would say more of this finding."""
    if out:  # a second run could not write there
        return ""
    results, pairs = checked.rows
    verdicts = {row.verdict for row in results} | {pair.verdict for pair in pairs}
    if any(row.error_map for row in results):
        return shlex.join(["parity", *typed, "--out", "reports/check"])
    can_explain = not explained and checked.case.op != "attention"
    if verdicts & {"reduced", "different"} and "wrong" not in verdicts and can_explain:
        return shlex.join(["parity", *typed, "--explain"])
    return ""


def describe_failure(row: Result, allow: str, notes: Sequence[str]) -> str:
    """The message of a failed `assert_matmul`."""
    verdict = row.verdict if row.verdict == "wrong" else f"{row.verdict}, and only {allow} passes"
    facts = {
        "why": str(row.detail),
        "region": row.region,
        "worst element": _worst_element(row) if row.worst_index else "",
        "plan": row.plan,
    }
    lines = [f"{name}: {text}" for name, text in facts.items() if text]
    if row.verdict == "reduced":
        lines.append('If that loss of precision is intended, pass allow="reduced".')
    return "\n  ".join([f"{_title(row.case)} is {verdict}", *lines, *notes])


def describe_weakness(row: Result) -> str:
    return (
        f"{_title(row.case)} passed on weak evidence: a term lost from every sum would not have "
        "shown. Try a larger output or a shorter K, or give the function to parity.run, which "
        "probes it."
    )


def _title(case: Case) -> str:
    return case.name.removesuffix("/operands=supplied")


def _worst_element(row: Result) -> str:
    return f"{row.worst_index} is {row.worst_value!r}, not {row.worst_exact!r}"


def _region(row: Result) -> str:
    return row.region and f". The bad elements: {row.region}."


def _bits(value: float) -> str:
    return "-" if pd.isna(value) else f"{value:.1f}"

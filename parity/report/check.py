"""What `parity check` found. With one case, each result can be shown whole."""

import math
from dataclasses import replace

import pandas as pd

from parity.report.explain import replayed, summarize_explanation
from parity.report.parts import Entry, Section, Summary, Table, figure
from parity.report.summary import summarize
from parity.studies.check import Checked
from parity.studies.explain.run import Explanation


def summarize_check(checked: Checked, seconds: float) -> Summary:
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
        Entry(f"{row['backend']}: {row['worst_index']} is {row['worst_value']!r}, "
              f"not {row['worst_exact']!r}")
        for row in ran
        if row["verdict"] in ("reduced", "wrong") and row["worst_index"]
    ]  # fmt: skip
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
        title=case.name.removesuffix("/operands=supplied"),
        tables=[results, *(table for table in summary.tables if table.title == "Pairs")],
        sections=[section for section in sections if section.entries],
    )


def _bits(value: float) -> str:
    return "-" if pd.isna(value) else f"{value:.1f}"

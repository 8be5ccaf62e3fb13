"""report.html: one file, with its styles, charts and rows inside."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from parity.findings.marks import mark
from parity.report.charts import error_pictures, error_plots, histograms, shape_maps
from parity.report.parts import FILE_LIMIT, Summary, figure, name_of, pair_order, printable, shorten
from parity.store import Run

_FIGURES = ("mismatched", "max_ulp", "max_abs", "max_rel")


def to_html(run: Run, summaries: Sequence[Summary]) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    marked = mark(run)
    results, pairs = marked.results, marked.pairs
    outcome = results["verdict"].where(results["status"] == "ok", results["status"])
    results = results.assign(outcome=outcome)
    names = {pair: name_of(run.info, pair) for pair in pair_order(run.info)}
    pairs = pairs.assign(
        pair=[names[pair] for pair in zip(pairs["a"].tolist(), pairs["b"].tolist(), strict=True)],
        outcome=pairs["verdict"].where(pairs["counted"], pairs["verdict"] + " (not counted)"),
    )
    return environment.get_template("report.html").render(
        name=run.info.name,
        summaries=summaries,
        limit=FILE_LIMIT,
        legend=[name_of(run.info, [name]) for name in run.info.backends],
        pictures=error_pictures(run.info, marked),
        maps=shape_maps(run.info, pairs),
        histograms=histograms(run.info, results),
        plots=error_plots(run.info, results),
        tables={
            "results": _packed(results, "case", "backend", "fidelity", "outcome", "detail"),
            "pairs": _packed(pairs, "case", "pair", "outcome", "cause"),
        },
    )


def _packed(rows: pd.DataFrame, *labels: str) -> list[dict[str, Any]]:
    """Each column as its distinct values and an index for each row: small, and quick to filter."""
    columns = []
    for name in (*labels, *_FIGURES):
        codes, distinct = pd.factorize(rows[name], use_na_sentinel=False)
        values = [
            figure(value) if name in _FIGURES else printable(shorten(value))
            for value in distinct.tolist()
        ]
        merged, shown = pd.factorize(pd.Series(values, dtype=object))  # figures round alike
        packed = {"values": shown.tolist(), "codes": merged[codes].tolist()}
        columns.append({"name": name, "figure": name in _FIGURES, **packed})
    return columns

"""An alignment's report.html: the summary, plots of error against depth, and every row."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from parity.report.parts import FILE_LIMIT, Summary, figure, printable
from parity.tracing.origins import FAULTS

_MOST_POINTS = 600  # of a line; past that, each stands for the largest of several rows
_MOST_ROWS = 5000
_MOST_STEPS = 8  # in a plot, which has as many colours
_MOST_MARKS = 8  # of faults, in a plot


def to_html(calls: pd.DataFrame, layers: pd.DataFrame, summary: Summary) -> str:
    import jinja2

    templates = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=templates, autoescape=True, trim_blocks=True)
    environment.finalize = lambda value: printable(value) if type(value) is str else value
    return environment.get_template("align.html").render(
        summary=summary,
        limit=FILE_LIMIT,
        plots=[each for each in (_of_layers(layers), _of_calls(calls)) if each],
        tables={"layers.csv": _table(layers), "calls.csv": _table(calls)},
    )


def _table(frame: pd.DataFrame) -> dict[str, Any]:
    shown = frame.head(_MOST_ROWS).astype(object).to_numpy()
    rows = [[x if isinstance(x, str) else figure(x) for x in row] for row in shown]
    return {"columns": list(frame.columns), "rows": rows, "more": len(frame) - _MOST_ROWS}


def _of_layers(layers: pd.DataFrame) -> dict[str, Any]:
    pairs = layers[layers["origin"] != "unmatched"]
    pairs = pairs.assign(x=pairs.groupby("step").cumcount())
    faults = pairs[pairs["origin"].isin(("layer", "weights"))]
    steps = list(dict.fromkeys([*faults["step"].head(1), *pairs["step"]]))[:_MOST_STEPS]
    lines = {f"step {n}": pairs[pairs["step"] == n].set_index("x")["added"] for n in sorted(steps)}
    across = "A step's layers, gradients and updates run across. The error that each adds runs up."
    return _plot("Added error against depth", across, lines, faults[faults["step"].isin(steps)])


def _of_calls(calls: pd.DataFrame) -> dict[str, Any]:
    pairs = calls[calls["origin"] != "unmatched"].rename(columns={"call_a": "x"})
    lines = {f"{x} distance": pairs.set_index("x")[f"{x}_distance"] for x in ("operand", "output")}
    across = "The calls of trace A run across. The relative distance from trace B runs up."
    return _plot("Distance against depth", across, lines, pairs[pairs["origin"].isin(FAULTS)])


def _plot(
    title: str, note: str, lines: dict[str, "pd.Series[float]"], faults: pd.DataFrame
) -> dict[str, Any]:
    """Coordinates run from 0 to 1. The scale is logarithmic, with zero on a line of its own."""
    if not sum(map(len, lines.values())):
        return {}
    distances = pd.concat(lines.values())
    smallest = distances[distances > 1e-18].clip(upper=1).min()
    zero = min(math.floor(math.log10(smallest)) if smallest > 0 else -8, -2) - 1
    last = max(int(distances.index.max()), 1)

    def height(distance: float) -> float:
        return min(max(1 - math.log10(distance) / zero, 0), 1.04) if distance else 0

    def points(line: "pd.Series[float]") -> list[tuple[float, float]]:
        groups = np.arange(len(line)) * _MOST_POINTS // max(len(line), _MOST_POINTS)
        largest = line.reset_index().groupby(groups).max().dropna()
        return [(x / last, height(y)) for x, y in largest.itertuples(index=False)]

    return {
        "title": title,
        "note": note,
        "lines": {name: points(line) for name, line in lines.items()},
        "faults": [(row["x"] / last, row) for row in faults.head(_MOST_MARKS).to_dict("records")],
        "x_ticks": {x / last: x for x in range(0, last + 1, last // 10 + 1)},
        "y_ticks": {0: "0"}
        | {height(10.0**y): f"1e{y}" if y else "1" for y in range(0, zero, zero // 10)},
    }

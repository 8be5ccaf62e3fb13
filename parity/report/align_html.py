"""An alignment's report.html: the summary, a plot of distance against depth, and every row."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from parity.report.parts import FILE_LIMIT, Summary, figure, printable
from parity.tracing.origins import FAULTS

_MOST_POINTS = 600  # of a line; past that, each stands for the largest of several rows
_MOST_ROWS = 5000


def to_html(calls: pd.DataFrame, summary: Summary) -> str:
    import jinja2

    templates = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(loader=templates, autoescape=True, trim_blocks=True)
    environment.finalize = lambda value: printable(value) if type(value) is str else value
    return environment.get_template("align.html").render(
        summary=summary,
        limit=FILE_LIMIT,
        plot=_plot(calls[calls["origin"] != "unmatched"]),
        columns=list(calls.columns),
        rows=[
            [x if isinstance(x, str) else figure(x) for x in row]
            for row in calls.head(_MOST_ROWS).astype(object).to_numpy()
        ],
        more=len(calls) - _MOST_ROWS,
    )


def _plot(pairs: pd.DataFrame) -> dict[str, Any]:
    """Coordinates run from 0 to 1. The scale is logarithmic, with zero on a line of its own."""
    if pairs.empty:
        return {}
    distances = pairs[["operand_distance", "output_distance"]]
    smallest = distances[distances > 1e-18].clip(upper=1).min().min()
    zero = min(math.floor(math.log10(smallest)) if smallest > 0 else -8, -2) - 1
    last = max(int(pairs["call_a"].max()), 1)

    def height(distance: float) -> float:
        return min(max(1 - math.log10(distance) / zero, 0), 1.04) if distance else 0

    points = pairs.groupby(np.arange(len(pairs)) * _MOST_POINTS // max(len(pairs), _MOST_POINTS))
    largest = points[["call_a", *distances.columns]].max()
    marked = pairs[pairs["origin"].isin(FAULTS)].head(FILE_LIMIT)
    return {
        "lines": {
            name.replace("_", " "): [
                (call / last, height(distance))
                for call, distance in largest[["call_a", name]].dropna().itertuples(index=False)
            ]
            for name in distances.columns
        },
        "faults": [(row["call_a"] / last, row) for row in marked.to_dict("records")],
        "x_ticks": {x / last: x for x in range(0, last + 1, last // 10 + 1)},
        "y_ticks": {0: "0"}
        | {height(10.0**y): f"1e{y}" if y else "1" for y in range(0, zero, zero // 10)},
    }

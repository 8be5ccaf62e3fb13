"""The data of the HTML report's charts. Rows are binned, so a chart's size does not grow."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from parity.core.error_map import DARKEST, ErrorMap
from parity.core.rows import RunInfo
from parity.findings.marks import Marked, was_compared
from parity.report.parts import formats, name_of, pair_order

MAX_CHARTS = 48  # of each kind
_BINS = ("0", "1", "2+", "4+", "16+", "256+", "64k+")
# The bin of each stored count, which covers 0, 1, 2-3, 4-7, ... ULP.
_BIN_OF = (0, 1, 2, 3, 3, *[4] * 4, *[5] * 8, *[6] * 48)


@dataclass(frozen=True, slots=True)
class ShapeMap:
    title: str
    columns: list[str]  # K
    rows: dict[str, list[tuple[int, int]]]  # by M x N: the cases that differ, and all cases


@dataclass(frozen=True, slots=True)
class Picture:
    """The bad elements of one output. Coordinates count its columns and rows."""

    title: str
    case: str
    region: str
    m: int
    n: int
    cells: list[tuple[int, int, int, int, float]]  # left, top, width, height and share


@dataclass(frozen=True, slots=True)
class Histogram:
    title: str
    shares: dict[str, float]


@dataclass(frozen=True, slots=True)
class Plot:
    """Coordinates run from 0 to 1."""

    title: str
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]
    lines: list[list[tuple[float, float]]]  # one for each backend, in order


def shape_maps(info: RunInfo, pairs: pd.DataFrame) -> list[ShapeMap]:
    pairs = pairs[was_compared(pairs)]
    bins = pairs.assign(
        depth=_level(pairs["k"].astype(float), 2),
        area=_level(pairs["m"].astype(float) * pairs["n"].astype(float), 4),
        differs=pairs["finding"] != "",
    )
    depths, areas = sorted(set(bins["depth"])), sorted(set(bins["area"]), reverse=True)
    maps = []
    groups = dict(list(bins.groupby(["a", "b"])))
    for pair in pair_order(info):
        if pair in groups and (rows := groups[pair])["differs"].any():
            totals = rows.groupby(["area", "depth"])["differs"].agg(["sum", "size"])
            cells = {key: (differ, size) for key, differ, size in totals.itertuples()}
            grid = {
                _power(2 * area): [cells.get((area, depth), (0, 0)) for depth in depths]
                for area in areas
            }
            maps.append(ShapeMap(name_of(info, pair), list(map(_power, depths)), grid))
    return maps[:MAX_CHARTS]


def error_pictures(info: RunInfo, marked: Marked) -> list[Picture]:
    """One for each `wrong` finding: its example's, or that of the next case with a readable map."""
    wrong = marked.results[marked.results["finding"] == "wrong"]
    pictures = []
    for finding in [each for each in marked.findings() if each.kind == "wrong"][:MAX_CHARTS]:
        alike = (wrong["label"] == finding.label) & (wrong["known"] == finding.known)
        rows = wrong[alike & (wrong["backend"] == finding.who[0])]
        rows = pd.concat([rows[rows["case"] == finding.example], rows])
        for case, region, text in rows[["case", "region", "error_map"]].itertuples(index=False):
            if drawn := ErrorMap.parse(text):
                title = f"{name_of(info, finding.who)}: {finding.label}"
                pictures.append(Picture(title, case, region, drawn.m, drawn.n, _cells(drawn)))
                break
    return pictures


def _cells(drawn: ErrorMap) -> list[tuple[int, int, int, int, float]]:
    height, width = drawn.cell_side(drawn.m), drawn.cell_side(drawn.n)
    return [
        (left, top, min(width, drawn.n - left), min(height, drawn.m - top), int(digit) / DARKEST)
        for top, row in zip(range(0, drawn.m, height), drawn.rows, strict=True)
        for left, digit in zip(range(0, drawn.n, width), row, strict=True)
        if digit != "0"
    ]


def histograms(info: RunInfo, results: pd.DataFrame) -> list[Histogram]:
    charts = []
    groups = results.groupby([formats(results), results["backend"]])["ulp_histogram"]
    for (spelled, backend), cells in groups:
        totals = [0.0] * len(_BINS)
        for cell in cells.tolist():
            for index, count in zip(_BIN_OF, cell.split(), strict=False):
                totals[index] += int(count) if count.isdecimal() and len(count) < 20 else 0
        if whole := sum(totals):
            shares = {label: total / whole for label, total in zip(_BINS, totals, strict=True)}
            charts.append(Histogram(f"{spelled}, {name_of(info, [str(backend)])}", shares))
    return charts[:MAX_CHARTS]


def error_plots(info: RunInfo, results: pd.DataFrame) -> list[Plot]:
    """The median over cases of the 99th percentile: max ULP mostly shows cancellation."""
    ran = results.dropna(subset=["p99_ulp", "k"])
    ran = ran[(ran["k"] > 0) & (ran["compared"].fillna(0) > 0)]
    points = ran.assign(x=_level(ran["k"].astype(float), 2), y=ran["p99_ulp"].astype(float))
    plots = []
    for spelled, rows in points.groupby(formats(points)):
        medians = rows.groupby(["backend", "x"])["y"].median().reset_index()
        left, right = int(medians["x"].min()), int(medians["x"].max())
        span = max(right - left, 1)
        top = max(math.ceil(_height(medians["y"].max())), 2)
        lines = [
            [
                ((x - left) / span, _height(y) / top)
                for backend, x, y in medians.itertuples(index=False)
                if backend == name
            ]
            for name in info.backends
        ]
        x_ticks = {(x - left) / span: _power(x) for x in range(left, right + 1, span // 6 + 1)}
        y_ticks = {y / top: _power(y - 1) for y in range(0, top + 1, top // 6 + 1)}
        plots.append(Plot(str(spelled), x_ticks, y_ticks, lines))
    return plots[:MAX_CHARTS]


def _height(ulp: float) -> float:
    """Logarithmic from 1 up, with room for 0 below."""
    return ulp if ulp < 1 else 1 + math.log2(ulp)


def _level(sizes: "pd.Series[float]", base: int) -> list[int]:
    """The power of `base` at or below each size; -1 for 0."""
    exponents = np.frexp(sizes.fillna(0).to_numpy())[1] - 1
    levels: list[int] = (exponents // (base.bit_length() - 1)).tolist()
    return levels


def _power(exponent: int) -> str:
    if exponent < 0:
        return "0"
    thousands, rest = divmod(exponent, 10)
    return f"{2**rest}{' kMGT'[thousands]}".strip() if thousands < 5 else f"2^{exponent}"

"""Where the bad elements of a wrong result lie, in words and as a coarse picture."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from parity.core.error_map import ErrorMap
from parity.numerics.product import Product
from parity.numerics.reference import widen

_MOST_LISTED = 3  # runs of lines, single elements or tiles; more would not fit a line of text
_AT_ONCE = 2**20  # elements, which limits the memory for fp64 copies
_DENSE = 0.25  # bad elements fill an area if they are this share of it: some errors are tiny
_NEARLY_ALL = 0.75  # of the rows or columns
_OVER_BACKGROUND = 8  # times the median error, which is over five standard deviations
_UNDER_WORST = 32  # an error within this factor of the worst is bad, whatever the background
_GROSS = 1 / 8  # and so is one of this share of its sum
_FOR_MEDIAN = 4096  # elements

Lines = NDArray[np.intp]


class Place(NamedTuple):
    region: str = ""  # for people, such as `rows 16-31, columns 32-47`
    error_map: str = ""  # an `ErrorMap`, as text


def find_bad(product: Product, result: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """Marks the elements whose errors stand out from rounding's, and from a loss all over."""
    errors = torch.empty_like(truth, dtype=torch.bfloat16)  # to save memory
    for rows, group in product.by_group():
        _relative_errors(group, result[:, rows], truth[:, rows], errors[:, rows])
    flat, worst = errors.flatten(), errors.max().item()
    step = 2 * product.out_dtype.unit_roundoff
    background = max(flat[:: len(flat) // _FOR_MEDIAN | 1].float().median().item(), step / 2)
    # Rounding errors add up as a random walk. One step of the output is rounding too, unless no
    # error is much larger.
    rounding = product.arithmetic.accumulator.unit_roundoff * (8 + 4 * math.sqrt(product.k))
    rounding += _OVER_BACKGROUND * product.arithmetic.step_unit
    rounding = max(rounding, step if worst > 2 * step else 0)
    bad = errors > max(rounding, min(_OVER_BACKGROUND * background, worst / _UNDER_WORST, _GROSS))
    return bad if bad.any() else errors > 0 if errors.any() else result != truth


def line_norms(product: Product) -> tuple[torch.Tensor, torch.Tensor]:
    """Of A's rows and of B's columns, with their scales."""
    scaled = widen(product) if product.scale_b else product
    rows, columns = (
        torch.linalg.vector_norm(operand, dim=axis, keepdim=True, dtype=torch.float64)
        for operand, axis in ((scaled.a, 2), (scaled.b, 1))
    )
    return rows, columns


def _relative_errors(
    product: Product, result: torch.Tensor, truth: torch.Tensor, errors: torch.Tensor
) -> None:
    """Writes each error, as a share of the usual size of its sum. NaN counts as huge."""
    rows, columns = line_norms(product)
    columns *= abs(product.alpha) / math.sqrt(max(product.k, 1))
    count = max(1, _AT_ONCE // (len(truth) * truth.shape[2]))
    for out, got, right, norms in zip(
        *(each.split(count, 1) for each in (errors, result, truth, rows)), strict=True
    ):
        got, right = got.double(), right.double()
        size = torch.maximum((norms * columns).nan_to_num_(0.0, 0.0), right.abs())
        same = (got == right) | (got.isnan() & right.isnan())
        out.copy_(
            ((got - right).abs_() / size).nan_to_num_(math.inf, math.inf).masked_fill_(same, 0)
        )


def locate(bad: torch.Tensor) -> Place:
    """`bad` marks elements of an output that is batch x M x N."""
    matrices = _hit(bad.flatten(1), 1)
    if not len(matrices):
        return Place()
    plane = bad.any(0)  # the matrices, laid over each other
    parts = [_describe_plane(plane)]
    if len(bad) > 1:
        parts.insert(0, describe_lines(matrices, len(bad), "matrix", "matrices"))
    return Place(", ".join(filter(None, parts)) or "the whole output", str(_draw(plane)))


def _hit(plane: torch.Tensor, along: int) -> Lines:
    return np.flatnonzero(plane.any(along).cpu().numpy())


def _describe_plane(plane: torch.Tensor) -> str:
    """Empty if the bad elements fill it."""
    (m, n), count = plane.shape, int(plane.count_nonzero())
    rows, columns = _hit(plane, 1), _hit(plane, 0)
    if count == m * n:
        return ""
    if count == 1:
        return f"row {rows[0]}, column {columns[0]}"
    if count <= _MOST_LISTED and count < len(rows) * len(columns):
        return "elements " + ", ".join(f"({i}, {j})" for i, j in plane.nonzero().tolist())
    if edges := _describe_edges(plane):
        return edges
    if tiles := _describe_tiles(plane, rows, columns, count):
        return tiles
    lines = (
        describe_lines(rows, m, "row", "rows"),
        describe_lines(columns, n, "column", "columns"),
    )
    where = ", ".join(filter(None, lines))
    if count >= _DENSE * len(rows) * len(columns):
        return where
    if count == len(rows) == len(columns) and np.array_equal(rows, columns):
        return f"{count:,} elements of the diagonal" if plane.diagonal().sum() == count else where
    return f"{count:,} elements, scattered over {where or 'the whole output'}"


def _describe_edges(plane: torch.Tensor) -> str:
    """The last rows together with the last columns, as ragged tiles leave them."""
    (m, n), spans = plane.shape, []
    for along, size in ((1, n), (0, m)):
        thin = np.flatnonzero((plane.sum(along) < _NEARLY_ALL * size).cpu().numpy())
        spans.append(int(thin[-1]) + 1 if len(thin) else 0)
    top, left = spans
    if not (m / 2 <= top < m and n / 2 <= left < n) or plane[:top, :left].any():
        return ""
    return f"{_span(top, m - 1, 'row', 'rows')} and {_span(left, n - 1, 'column', 'columns')}"


def _describe_tiles(plane: torch.Tensor, rows: Lines, columns: Lines, count: int) -> str:
    """A few rectangles that share neither rows nor columns."""
    row_runs, column_runs = _runs(rows), _runs(columns)
    if not all(1 < len(runs) <= _MOST_LISTED for runs in (row_runs, column_runs)):
        return ""
    tiles = [
        f"{_span(top, bottom, 'row', 'rows')}, {_span(left, right, 'column', 'columns')}"
        for top, bottom in row_runs
        for left, right in column_runs
        if plane[top : bottom + 1, left : right + 1].any()
    ]
    few = len(tiles) <= _MOST_LISTED and count >= _DENSE * len(rows) * len(columns) / len(tiles)
    return "; ".join(tiles) if few else ""


def describe_lines(hit: Lines, size: int, one: str, many: str) -> str:
    """Empty if they are all the lines, or nearly all with no pattern."""
    runs = _runs(hit)
    first, last = int(hit[0]), int(hit[-1])
    if len(hit) == size:
        return ""
    if len(runs) == 1:
        return _span(first, last, one, many)
    periods, widths = np.diff([start for start, _ in runs]), {b - a for a, b in runs[:-1]}
    if len(runs) >= _MOST_LISTED and len(set(periods)) == len(widths) == 1:
        return f"{_span(*runs[0], one, many)} and every {periods[0]} on, to {last}"
    if len(runs) <= _MOST_LISTED:
        return f"{many} " + " and ".join(f"{a}-{b}" if a < b else f"{a}" for a, b in runs)
    if len(hit) >= _NEARLY_ALL * size:
        return ""
    if len(hit) >= _NEARLY_ALL * (last - first + 1):
        return _span(first, last, one, many)
    return f"{len(hit):,} of {_span(first, last, one, many)}"


def _runs(hit: Lines) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive lines."""
    breaks = np.flatnonzero(np.diff(hit) > 1)
    return list(
        zip(hit[np.r_[0, breaks + 1]].tolist(), hit[np.r_[breaks, -1]].tolist(), strict=True)
    )


def _span(first: int, last: int, one: str, many: str) -> str:
    return f"{many} {first}-{last}" if first < last else f"{one} {first}"


def _draw(plane: torch.Tensor) -> ErrorMap:
    m, n = plane.shape
    height, width = ErrorMap.cell_side(m), ErrorMap.cell_side(n)
    bands = torch.stack([band.sum(0) for band in plane.split(height)]).cpu().numpy()
    counts = np.add.reduceat(bands, np.arange(0, n, width), axis=1)
    heights, widths = (np.diff([*range(0, a, b), a]) for a, b in ((m, height), (n, width)))
    return ErrorMap.of(m, n, (counts / np.outer(heights, widths)).tolist())

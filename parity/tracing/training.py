"""Judges each gradient by the pass that made it, and each update by its own gradients."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.core.formats import FP32
from parity.tracing.history import FLIPS, GROWTH, growth_through_exp, is_stretched
from parity.tracing.layer_rows import LayerRow, row_of
from parity.tracing.overlays import Overlay
from parity.tracing.sketch import Sketch, distance_without_outliers, line_distances
from parity.tracing.values import Value
from parity.worker.probes import SUM, Array

_KINKED = 0.1  # the share of zeros that shows a ReLU
_MOSTLY_NOISE = 0.5  # a distance past which noise alone may stretch a gradient


class Training:
    def __init__(self) -> None:
        self.has_kinks = False
        self.drift = 0.0  # how far the updates so far have moved the weights apart
        self.excused_drift: dict[int, float] = {}  # by step, without the updates that are blamed
        self._rms: dict[int | None, float] = {}  # of trace A's weights, by parameter
        self._formats: list[dict[int | None, float]] = [{}, {}]  # each weight's unit roundoff
        self._sizes: dict[str, float] = defaultdict(float)  # of each layer's longest parameter
        self._moved: dict[tuple[object, ...], float] = defaultdict(float)
        self._noise: dict[tuple[object, ...], list[Array]] = {}  # in each line of the gradients
        self._excused = 0.0

    def judge(
        self, values: Sequence[Sequence[Value]], pairs: Sequence[Overlay], level: float
    ) -> Iterator[LayerRow]:
        """Of one step. `level` is the largest distance in its forward passes and its calls."""
        for units, side in zip(self._formats, values, strict=True):
            units.update((x.parameter, x.unit_roundoff) for x in side if x.role == "weight")
        for weight in (x for x in values[0] if x.role == "weight"):
            self._rms[weight.parameter] = weight.x.rms
            self._sizes[weight.layer] = max(self._sizes[weight.layer], weight.x.norm)
        gradients = [x for x in pairs if x.a.role == "gradient"]
        rows = list(self._gradients(values, gradients, level)) if gradients else []
        typical = float(np.median([x.distance for x in rows] or [0]))
        yield from rows
        yield from (self._update(x, typical) for x in pairs if x.a.role == "update")

    def _gradients(
        self, values: Sequence[Sequence[Value]], pairs: Sequence[Overlay], level: float
    ) -> Iterator[LayerRow]:
        both = [x for side in values for x in side if x.sketch and x.unit_roundoff]
        outputs = [x.x for x in both if x.role == "output"]
        unit = max(x.unit_roundoff for x in both)
        rounding = unit + min(unit, FP32.unit_roundoff) * GROWTH
        growth = max([GROWTH, *(growth_through_exp(x.x.rms) for x in both if x.is_result)])
        self.has_kinks |= any(map(_is_rectified, outputs))
        largest: dict[str, float] = defaultdict(float)
        for pair in pairs:
            largest[pair.a.layer] = max(largest[pair.a.layer], pair.x.rms)
        median = float(np.median([x.x.rms for x in pairs]))
        for pair in pairs:
            # A gradient whose terms cancel, such as that of K's bias, holds only their rounding.
            own = max(pair.x.rms, pair.y.rms)
            size = max(own, largest[pair.a.layer], median * (own < GROWTH * rounding * median))
            gap = _without_outliers(pair) * (own / size if 0 < pair.distance < math.inf else 1)
            allowed = growth * max(level, rounding)
            allowed = max(allowed, FLIPS * math.sqrt(level) * self.has_kinks)
            is_longer = pair.distance < _MOSTLY_NOISE and is_stretched(pair.x, pair.y, allowed)
            yield (row := row_of(pair, gap, level, allowed, level == 0, is_longer))
            level = level if row.outcome else max(level, gap)
            lines = line_distances(pair.x, pair.y)
            earlier = self._noise.get(pair.layout, lines)
            self._noise[pair.layout] = list(map(np.maximum, lines, earlier))

    def _update(self, pair: Overlay, typical: float) -> LayerRow:
        """`typical` is the gradients' median distance, which clipping passes on to all."""
        a, size = pair.a, max(pair.x.norm, pair.y.norm)
        # An update is the difference of two rounded weights.
        reach = self._rms.get(a.parameter, 0) / (max(pair.x.rms, pair.y.rms) or 1)
        rounding = max(a.unit_roundoff, pair.b.unit_roundoff, *self._units(pair)) * (
            GROWTH + 2 * reach
        )
        noise = self._noise.get(pair.layout)
        carried = max((math.sqrt(each.mean()) for each in noise), default=0) if noise else math.inf
        allowed = FLIPS * carried + GROWTH * typical + rounding
        # Flips are in few lines. Among n elements, the nearest to zero magnifies d by sqrt(n).
        lines = line_distances(pair.x, pair.y)
        length = math.prod(pair.x.shape) / max(min(map(len, lines), default=1), 1)
        usual = FLIPS * carried**2 * math.sqrt(length) + GROWTH * typical + rounding
        if size and min(map(np.median, lines), default=0) > usual:
            allowed = min(allowed, usual)
        row = row_of(pair, _without_outliers(pair), carried, allowed, carried == typical == 0)
        self._sizes[a.layer] = max(self._sizes[a.layer], size)
        self._moved[pair.layout] += pair.distance * size
        drift = self._moved[pair.layout] / (self._sizes[a.layer] or 1)
        self.drift = max(self.drift, drift)
        self._excused = self._excused if row.outcome else max(self._excused, min(drift, 1))
        self.excused_drift[a.step + 1] = self._excused
        return row

    def _units(self, pair: Overlay) -> list[float]:
        return [self._formats[side].get(x.parameter, 0) for side, x in enumerate((pair.a, pair.b))]


def _is_rectified(x: Sketch) -> bool:
    """A masked softmax has many zeros too, but its rows add up to 1."""
    if x.zeros <= _KINKED or x.shape[1] <= x.shape[2] ** 0.5:
        return False
    ends = x.rows.ends if x.rows else None
    return ends is None or not np.allclose(ends[:, SUM], 1, 0.01)


def _without_outliers(pair: Overlay) -> float:
    if not 0 < pair.distance < math.inf:
        return pair.distance
    x, y = pair.x, pair.y
    if x.shape[2] == 1:  # a vector's one column holds every outlier
        x = replace(x, columns=None)
    return min(pair.distance, distance_without_outliers(x, y))

"""The one test of how well a model gives a result.

A model predicts each sum up to noise, and the result allows each sum a range. The *gap* is the
distance between the two. Two numbers come of the gaps:

- whether the model *fits*: no set of elements has gaps too large for the model's noise;
- its *surprise*, minus the logarithm of the result's chance, by which models are compared.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from parity.verdict.epilogue import Reading, read, read_output
from parity.verdict.models import Model
from parity.verdict.rounding import envelope
from parity.verdict.sample import FAR, Array, Indices, Sample

FALSE_ALARMS = 1e-5  # for each result: the chance that a test rejects the model that made it
THRESHOLD = -math.log(FALSE_ALARMS)
_RIDGE = 1e-2  # keeps trends that nearly repeat from adding up to a large bias
_MOST_SAWTOOTH = 0.5  # a step doubles at each power of two, so a bias is not linear in the path
_SIZE_MARGIN = 2.5  # from the mean error of an unknown split to a generous standard deviation
_ITERATIONS = 3
_TIPPED = 1 / 4  # the odds that a replay with a range misses its likeliest value
_TENSOR_CORE = 1 / 32  # of the capacity: what it takes from a sum of random signs
_UNSEEN = 1 / 256  # of the result; smaller errors may come from any order, with no sign of which


@dataclass(frozen=True, eq=False)
class Fit:
    """A result against one model. Its arrays are in units of the scale."""

    test: "Test"
    model: Model
    low: Array  # the range of errors, from the model's sums and bias, that gives the result
    high: Array
    cell: Array  # half the width of that range, had the model predicted a single value
    bias: Array
    blur: Array | float  # the odds against each element within a replay's own range
    possible: bool  # every element has some such range

    @cached_property
    def errors(self) -> Array:
        """Each is a whole number of the output's steps, so that a small bias averages out right."""
        return _in_steps(self.gaps, self.cell)

    @cached_property
    def gaps(self) -> Array:
        return _gaps(self.low, self.high)

    def distances(self, change: Array | float) -> Array:
        """The size of each gap if the sums had this change, and no bias."""
        shift = self.bias - self.test.sample.scaled(change)
        return np.abs(_gaps(self.low + shift, self.high + shift))

    @cached_property
    def excess(self) -> Array:
        """The part of each gap that full-width sums do not make in any order."""
        excess: Array = np.maximum(np.abs(self.gaps) - self.test.tolerance, 0)
        return excess

    @cached_property
    def _noise(self) -> tuple[float, float]:
        summation = self.model.summation
        if summation.size is None:
            return self.as_noise(self.test.spread)
        return self.as_noise(summation.size, (summation.least, 1))

    @property
    def surprise(self) -> float:
        return self._noise[0]

    @cached_property
    def cost(self) -> float:
        """The surprise, with the odds against this model among all that were tried."""
        return self.surprise + self.overhead

    @cached_property
    def cost_as_noise(self) -> float:
        """If the gaps are noise all over: of one size, or in step with the terms or the result."""
        sample = self.test.sample
        shapes = sample.spread, np.abs(sample.truth), np.full(sample.size, sample.scale.max())
        return min(self.as_noise(sample.scaled(shape))[0] for shape in shapes) + self.overhead

    @cached_property
    def cost_as_damage(self) -> float:
        """If the gaps are noise in some elements only. Those may have misled the bias."""
        unbiased = replace(self, low=self.low + self.bias, high=self.high + self.bias)
        surprises = (x.as_noise(self.test.spread, sparse=True)[0] for x in (self, unbiased))
        return min(surprises) + self.overhead

    @cached_property
    def overhead(self) -> float:
        cell = self.cell + self.test.tolerance
        fitted = math.log1p(self.test.sample.rms(self.bias / cell))
        return sum(row.cost for row in self.model) + fitted

    def as_noise(
        self, shape: Array, levels: tuple[float, float] = (0, math.inf), sparse: bool = False
    ) -> tuple[float, float]:
        """The surprise if the gaps are Laplace noise of this shape, and its likeliest level.

        The chance is flat over the range that gives the result, and decays outside it. Sparse
        noise touches only some elements.
        """
        weights, cell = self.test.sample.weights, self.cell + self.test.tolerance
        shape = shape + self.test.envelope.deviation
        total, count = float(weights @ (self.excess / shape)), float(weights.sum())
        moved = float(weights @ (self.excess > 0))
        choice = 0.0
        if sparse and 0 < moved < count:
            share = moved / count
            choice = -count * (share * math.log(share) + (1 - share) * math.log1p(-share))
            shape, count = shape * (self.excess > 0), moved
        level, per_cell = total / count, shape / cell
        for _ in range(_ITERATIONS if total else 0):  # toward a zero of the surprise's derivative
            level = math.sqrt(total / (weights @ (per_cell / (1 + self.blur + level * per_cell))))

        def surprise(level: float) -> float:
            # Full-width errors do not stop dead at their standard deviation.
            decay = self.excess / (level * shape + self.test.envelope.deviation / 2)
            return float(weights @ (np.log1p(self.blur + level * per_cell) + decay))

        return min(
            (choice + surprise(x), x) for x in {levels[0], min(max(level, levels[0]), levels[1])}
        )

    @cached_property
    def fits(self) -> bool:
        """Whether the whole sample, each row and each column pass the test."""
        test, sample, summation = self.test, self.test.sample, self.model.summation
        is_healthy = not (self.model.losses or self.model.fault.detail)
        if not self.possible or (is_healthy and test.beyond_bound):
            return False
        gaps, deviation = self.gaps, test.envelope.deviation
        if summation.size is not None:
            deviation = deviation + _SIZE_MARGIN * self._noise[1] * summation.size
        elif summation.replay is None:
            level = np.median(np.abs(gaps) / test.spread)
            seen = np.minimum(_SIZE_MARGIN * level * test.spread, test.any_order)
            deviation = np.hypot(np.maximum(deviation, seen), test.scatter(self.bias))
            if sample.product.arithmetic.on_tensor_cores or self.model.operands.detail:
                # A GPU may split K in some tiles only, so a sum may lose anything up to its most.
                ends = np.array([-self.bias, 0 * self.bias, test.envelope.in_order - self.bias])
                gaps = _gaps(self.low - ends.max(0), self.high - ends.min(0))
                deviation = np.hypot(deviation, test.unseen)
        # The first deviation is not counted, since sums that are alike may all drift by it.
        deviations = np.maximum(np.abs(gaps) / deviation - 1, 0)
        return within_chance(deviations, sample.lines, sample.population)


def within_chance(
    deviations: Array, lines: Sequence[tuple[Indices, Array]], population: float
) -> bool:
    """`lines` are the ways to group the elements: each one's line, and its weight there."""
    limit = THRESHOLD + math.log(len(lines) * population)
    if not 0 < deviations.max() ** 2 / 2 <= limit + math.log(len(deviations)) + 1:
        return not deviations.any()  # no need to sort them, and NaN does not pass
    return all(_outlying(deviations, *each) <= limit for each in lines)


class Test:
    """Holds what every model's fit to one sample needs."""

    def __init__(self, sample: Sample, plain: Model, beyond_bound: bool) -> None:
        self.beyond_bound = beyond_bound
        self.sample, self.envelope = sample, envelope(sample, sample.accumulator)
        self.spread = sample.scaled(sample.spread)
        # By so much must a model beat one that fits. Luck can explain any single element.
        self.margin = THRESHOLD + math.log(sample.weights.sum())
        self._outputs: dict[object, Reading] = {}
        unseen = sample.scaled(_UNSEEN * float(np.abs(sample.truth).mean()))
        self.unseen = np.minimum(_TENSOR_CORE * self.envelope.capacity * self.spread, unseen)
        # Lanes that fall in step with periodic terms climb toward a share of the magnitude.
        climb = sample.accumulator.unit_roundoff * np.sqrt(sample.terms) * sample.magnitude / 4
        self.any_order = np.minimum(sample.scaled(climb), unseen)
        self._sawtooth = min(3 * float(np.log(sample.scale).std()), _MOST_SAWTOOTH)
        self.tolerance = self.envelope.deviation
        # Sums that climb alike share what the regression leaves of their bias.
        shared = self.scatter(self.fit(plain).bias) * (1 - self.spread) ** 4
        self.tolerance = self.tolerance + shared

    def reading(self, model: Model) -> Reading:
        key = model.output.format, model.output.mode, model.activation.name, model.activation.error
        if key not in self._outputs:
            self._outputs[key] = read_output(self.sample, model)
        return read(self.sample, model, self._outputs[key])

    def fit(self, model: Model) -> Fit:
        sample, summation = self.sample, model.summation
        sums = sample.sums + model.operands.change + model.fault.sums
        low, high = (sample.scaled(end - sums) for end in self.reading(model))
        cell, possible = np.maximum(high - low, 0) / 2, bool((low <= high).all())
        blur: Array | float = 0.0
        if summation.replay:
            least, likeliest, greatest = map(sample.scaled, summation.replay)
            width = (greatest - least) / (2 * (cell + self.tolerance))
            is_hit = np.abs(_gaps(low - likeliest, high - likeliest)) <= self.tolerance
            blur = np.where(is_hit, np.minimum(width, _TIPPED), width / _TIPPED)
            low, high = low - greatest, high - least
        gaps, bias, allowed = _gaps(low, high), np.zeros(sample.size), summation.bias
        if summation.replay is None and summation.size is None:
            allowed = self.envelope.trends, self.envelope.capacity
        if allowed and _may_be_bias(np.abs(gaps), self.envelope.deviation, allowed[1]):
            fitted = self._regress(gaps, cell, *allowed)
            # Under a coarse output, a few tipped elements can suggest far too large a bias.
            if np.abs(_gaps(low - fitted, high - fitted)).sum() < np.abs(gaps).sum():
                bias = fitted
        return Fit(self, model, low - bias, high - bias, cell, bias, blur, possible)

    def _regress(self, gaps: Array, cell: Array, trends: Array, capacity: Array) -> Array:
        gaps = np.clip(gaps, -capacity, capacity)
        level = self.sample.rms(gaps / capacity) * capacity + self.envelope.deviation
        weighted = trends * (self.sample.weights / (level * (level + 2 * cell)))
        gram = weighted @ trends.T
        gram += np.eye(len(trends)) * (min(_RIDGE * gram.trace(), 1) + 1e-12 * gram.trace() + 1e-99)
        bias = np.linalg.solve(gram, weighted @ _in_steps(gaps, cell)) @ trends
        clipped: Array = np.clip(bias, -capacity, capacity)
        return clipped

    def scatter(self, bias: Array) -> Array:
        """What truncation adds beside its bias. A result that shows no bias gets none."""
        share = self.sample.rms(bias / self.envelope.capacity)
        scatter: Array = share * self.envelope.capacity * (self.spread / 2 + self._sawtooth)
        return scatter


def _may_be_bias(sizes: Array, deviation: Array, capacity: Array) -> bool:
    return bool((sizes > deviation).any() and (sizes < 2 * (capacity + deviation)).mean() > 1 / 2)


def _gaps(low: Array, high: Array) -> Array:
    """From zero to each range. An empty one has a gap even around zero."""
    gaps: Array = np.where(low + high > 0, np.maximum(low, 0), np.minimum(high, 0))
    return gaps


def _in_steps(gaps: Array, cell: Array) -> Array:
    step = np.where((cell > 0) & (cell < FAR / 4), 2 * cell, np.abs(gaps) + 1 / FAR)
    errors: Array = np.copysign(np.ceil(np.abs(gaps) / step) * step, gaps)
    return errors


def _outlying(deviations: Array, lines: Indices, weights: Array) -> float:
    """The Berk-Jones statistic of the worst line.

    If k of a line's n elements each have a chance of at most p, the chance of that is at most
    exp(-n KL(k/n, p)). The largest exponent over k finds one bad element, a tile and wide noise.
    """
    order = np.lexsort((-deviations, lines))
    lines, log_p = lines[order], -(deviations[order] ** 2) / 2
    totals = np.bincount(lines, weights[order])
    n = np.maximum(totals[lines], 1)
    k = np.clip(weights[order].cumsum() - (totals.cumsum() - totals)[lines], 1, n)
    rest = np.maximum(n - k, 1 / FAR)
    exponents = k * (np.log(k / n) - log_p) + rest * np.log(rest / n / -np.expm1(log_p - 1 / FAR))
    return float(exponents.max(initial=0, where=np.log(k / n) > log_p))

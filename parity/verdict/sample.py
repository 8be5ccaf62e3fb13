"""A few thousand elements of a result, and whether their errors look like rounding.

docs/verdicts.md gives the method, and where each constant comes from.
"""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from parity.core.formats import FP64, Format
from parity.numerics.product import Product, as_part, spread, take
from parity.numerics.reference import widen
from parity.verdict.scan import growth, term_sizes, underflow

Array = NDArray[np.float64]
_ELEMENTS, _SIDE = 4096, 256
_BLOCKS = 8  # of K, whose sums trace the path of the running sum
_ELEMENTS_PER_FEATURE = 16
_LARGEST_RATIO = 1e30  # squares of it can still be summed
_SHRINK = 2.0**-128
MIN_FOR_STATISTICS = 64
# Orders that take one sign first are noisier than this at long K, but so are 16-bit partial sums.
# By output format, it is as near to their mildest form as that format's rounding lets us see.
_ANY_ORDER_CAP = {"fp64": 8e-5, "fp32": 8e-5, "fp16": 4e-5, "bf16": 3e-4}


def rms(values: Array) -> float:
    return math.sqrt(values @ values / max(len(values), 1))


def round_to(values: Array, format: Format) -> Array:
    """To nearest, as if the format's range had no upper end."""
    exponent = spacing_exponent(values, format)
    rounded: Array = np.ldexp(np.rint(np.ldexp(values, -exponent)), exponent)
    return rounded


def spacing_exponent(values: Array, format: Format) -> NDArray[np.int32]:
    _, exponent = np.frexp(np.maximum(np.abs(values), format.smallest_normal))
    return exponent - format.precision


@dataclass(frozen=True, slots=True)
class Fit:
    """A result against one account of what was computed. Errors are in units of `Sample.scale`."""

    errors: Array  # from that account, correctly rounded
    residuals: Array  # what is left of them after any bias that truncation could cause
    gaps: Array  # the least error before the last rounding
    noise: float  # the root mean square error before the last rounding
    off: NDArray[np.bool_]  # elements that are further out than rounding usually goes
    healthy: bool


class Sample:
    """Holds only the elements that are finite in both the result and the truth."""

    def __init__(
        self, product: Product, result: torch.Tensor, truth: torch.Tensor, worst: tuple[int, ...]
    ) -> None:
        chosen = spread(product.shape, _ELEMENTS, _SIDE)
        chosen = [sorted({*indices, extra}) for indices, extra in zip(chosen, worst, strict=True)]
        part = as_part(chosen, product)
        self.product, shrink = _away_from_overflow(product.select(part))
        self.wide = wide = widen(self.product)
        self.format, self.narrow_output = product.out_dtype, product.narrow_output
        self.estimate = _estimate(wide)

        arrays = [take(result, part).double(), take(truth, part).double()]
        arrays = arrays if shrink == 1 else [each * shrink for each in arrays]
        arrays += [torch.zeros_like(arrays[0]) if wide.c is None else wide.c * wide.beta]
        arrays += [*term_sizes(wide, product.dtype), *_partial_sums(wide)]
        table = torch.stack(arrays).flatten(1).cpu().numpy()
        table[3] = np.minimum(table[3], np.finfo(float).max)
        usable = np.isfinite(table)
        usable[1] |= self.format != FP64  # a narrower reference may overflow where fp64 does not
        self.kept = np.flatnonzero(usable.all(axis=0))
        table = table.take(self.kept, axis=1)
        self.result, rounded, self.addend, self.magnitude, self.spread, ramp, *blocks = table
        prefixes = list(itertools.accumulate(blocks))
        # fp64 sums are nearly exact for narrower results; an fp64 result has only its reference.
        self.truth = rounded if self.format == FP64 else prefixes[-1] + self.addend
        self.size = len(self.kept)
        # Repeated rows and columns repeat their errors, which is no further evidence.
        self.distinct = _count_distinct(ramp)

        accumulator = product.arithmetic.accumulator
        self.unit = accumulator.unit_roundoff
        self.spread = np.maximum(self.spread, np.abs(self.addend))
        reach = np.abs([*prefixes, ramp, self.truth]).max(axis=0)
        least = accumulator.smallest_normal * max(1.0, abs(wide.alpha))
        self.scale = np.maximum(np.maximum(reach, self.spread), least)
        self.limit = 2 * growth(wide, accumulator) + underflow(wide, accumulator) / self.scale
        self.half_step = self.scaled(np.ldexp(0.5, spacing_exponent(self.result, self.format)))
        # Sums of terms with random signs wander, and others climb.
        self.wanders = rms(self.spread / self.scale) > 0.5
        self.usual = self._usual_noise()
        self.second_rounding = self._second_rounding()

        # Truncation pulls a sum toward zero by an amount that is nearly linear in its partial sums.
        features = np.array([self.truth, ramp, self.magnitude, *blocks[1:]])
        self.features = self.scaled(features[: self.distinct // _ELEMENTS_PER_FEATURE])
        gram = self.features @ self.features.T
        # The ridge is for features that repeat or are zero, as at short K.
        self.inverse = np.linalg.inv(gram + np.eye(len(gram)) * 1e-12 * (1 + gram.trace()))

    def scaled(self, values: Array) -> Array:
        bounded: Array = np.fmax(np.fmin(values / self.scale, _LARGEST_RATIO), -_LARGEST_RATIO)
        return bounded

    def bias(self, errors: Array) -> Array:
        """The part of these errors that truncated sums could explain."""
        part: Array = self.inverse @ (self.features @ errors) @ self.features
        return part

    def surely_above(self, values: Array, level: float, sigmas: float) -> bool:
        """Whether their mean is, by this many standard errors."""
        return bool(values.mean() - sigmas * values.std() / math.sqrt(self.distinct) > level)

    def terms(self, elements: NDArray[np.intp]) -> Array:
        """For each of these elements, its K products."""
        matrices, rows, columns = np.unravel_index(self.kept[elements], self.wide.shape)
        return (self.wide.a[matrices, rows] * self.wide.b.mT[matrices, columns]).cpu().numpy()

    def evaluate(self, product: Product) -> Array:
        """Another account of what was computed, on the same elements."""
        # As a change to the truth: an fp64 product errs just as an fp64 result does, and would
        # seem to explain it.
        change = (_estimate(product) - self.estimate).flatten().cpu().numpy()[self.kept]
        values: Array = self.truth + change
        return values

    def fit(self, truth: Array, *, rounded_twice: bool = True) -> Fit:
        rounded = round_to(truth, self.format)
        errors = self.scaled(self.result - rounded)
        distance = np.abs(self.scaled(self.result - truth))
        gaps = np.maximum(distance - self.half_step, 0)
        excess = np.maximum(distance**2 - self.scaled(rounded - truth) ** 2, 0)
        bias = self.bias(errors)

        slack = self.second_rounding * rounded_twice
        healthy = bool((gaps <= self.limit + slack + self._sorted_truncation(bias)).all())
        if healthy and self.distinct >= MIN_FOR_STATISTICS:
            healthy = not self._is_noisier(excess, errors, bias, slack)
        off = gaps > self.usual + slack
        return Fit(errors, errors - bias, gaps, math.sqrt(excess.mean()), off, healthy)

    def _is_noisier(self, excess: Array, errors: Array, bias: Array, slack: Array) -> bool:
        """Than rounding would make these squared errors."""
        by_chance = rms(errors - bias) ** 2 * len(self.features) / self.distinct
        real = 1 - by_chance / rms(bias) ** 2 if rms(bias) ** 2 > by_chance else 0
        # The bias itself, and as much again for its scatter from element to element.
        expected = self.usual**2 + (slack / 2) ** 2 + 2 * real * bias**2
        # A small error shows only where it tips the last rounding, so its square is a noisy count.
        # The last term allows for a single tip.
        tips = 2 * self.half_step * np.sqrt(expected)
        deviation = math.sqrt(np.mean(2 * expected * (expected + tips)) / self.distinct)
        most = expected.mean() + 5 * deviation + 2 * tips.max() / self.distinct
        return excess.mean() > most or self.surely_above(excess, expected.mean(), sigmas=3)

    def _usual_noise(self) -> Array:
        """A generous root mean square for errors that are not a bias."""
        k, spread = self.wide.k, self.spread / self.scale
        walk = self.unit * (2 * math.sqrt(k) + 4)
        any_order = 0.25 * self.unit * math.sqrt(k) * (self.magnitude / self.scale)
        # Where the terms share a sign, sums climb steadily and their errors need not be random.
        climb = 0.5 * self.unit * k * np.maximum(1 - 4 * spread, 0)
        cap = _ANY_ORDER_CAP[self.format.name] * spread
        noise: Array = np.maximum(walk, np.minimum(any_order, cap)) + climb
        return noise

    def _sorted_truncation(self, bias: Array) -> Array:
        """Truncated sums that take one sign first err in proportion to the terms' magnitudes."""
        share, common = self.magnitude / self.scale, self.unit * self.wide.k / 4
        if self.distinct >= MIN_FOR_STATISTICS:  # enough to see whether they did
            common = min(abs(bias @ share) / max(share @ share, 1.0), 4 * common)
        allowed: Array = 2 * common * share
        return allowed

    def _second_rounding(self) -> Array:
        """What rounding the product to 16 bits before alpha or the addend can add."""
        if not self.narrow_output or not self.wide.has_epilogue:
            return np.zeros(self.size)
        parts = 2 * np.abs(self.truth - self.addend) + np.abs(self.addend)
        if self.wide.alpha != 1:
            parts += np.minimum(self.magnitude, 3 * self.spread)
        subnormal = self.format.smallest_subnormal * (1 + abs(self.wide.alpha))
        slack: Array = (self.format.unit_roundoff * parts + subnormal) / self.scale
        return slack


def _away_from_overflow(product: Product) -> tuple[Product, float]:
    """Sums of fp64 terms are examined in fp64, so huge ones are first scaled down, exactly."""
    if product.dtype != FP64 or not product.k:
        return product, 1.0
    a, b = (float(each.nan_to_num(0, 0, 0).abs().max()) for each in (product.a, product.b))
    if a * b * product.k * max(1.0, abs(product.alpha)) < 2.0**1000:
        return product, 1.0
    c = None if product.c is None else product.c * _SHRINK
    return replace(product, a=product.a * _SHRINK, c=c), _SHRINK


def _count_distinct(values: Array) -> int:
    ordered = np.sort(values)
    return 1 + int(np.count_nonzero(np.diff(ordered) > 1e-12 * np.abs(ordered[1:])))


def _estimate(product: Product) -> torch.Tensor:
    wide = widen(product)
    value = torch.bmm(wide.a, wide.b)
    value = value if wide.alpha == 1 else value * wide.alpha
    return value if wide.c is None else value + wide.c * wide.beta


def _partial_sums(wide: Product) -> list[torch.Tensor]:
    """The mean of the running sum over K, and then the sums of consecutive blocks of K."""
    a, b = wide.a, wide.b
    remaining = torch.linspace(1, 0, wide.k, dtype=a.dtype, device=a.device)
    pieces = zip(a.tensor_split(_BLOCKS, 2), b.tensor_split(_BLOCKS, 1), strict=True)
    sums = [torch.bmm(a * remaining, b), *(torch.bmm(*piece) for piece in pieces)]
    return sums if wide.alpha == 1 else [each * wide.alpha for each in sums]

"""Some elements of a result, beside the exact sums that they should hold.

Three sizes describe a sum. Its *magnitude* adds up its terms' absolute values. Its *spread* is the
root of the sum of their squares. Its *scale* is the larger of the spread and the furthest that the
running sum gets from zero. Errors are measured in units of the scale.
"""

import itertools
import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from parity.core.formats import FP64, Format
from parity.numerics.product import Product, as_part, spread, take
from parity.numerics.reference import widen
from parity.verdict.scan import term_sizes

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
_SIDE = 256  # the most rows or columns, since each must be copied
_BLOCKS = 8  # of K, whose sums trace the path of the running sum
_ELEMENTS_PER_FEATURE = 16  # with fewer, a regression would explain much of any error
_MIN_TO_REGRESS = 4  # elements, for one feature
_WORST, _OTHERS = 24, 40  # elements to replay; a fault shows in the first, a loss in both
_LARGEST_RATIO = 1e30  # squares of it can still be summed
_LARGEST_STEP = 1e20  # less, or a huge error would seem to be within its own step
_EXPONENT_BITS = 0x7FF << 52
_SHRINK = 2.0**-128


def rms(values: Array) -> float:
    return math.sqrt(values @ values / max(len(values), 1))


def round_to(values: Array, format: Format) -> Array:
    """To nearest even, as if the format's range had no upper end."""
    if format == FP64:
        return values
    steps = step_of(values, format)
    rounded: Array = np.rint(values / steps) * steps
    return rounded


def step_of(values: Array, format: Format) -> Array:
    """The distance between neighbouring numbers of the format, around each value."""
    powers = (values.view(np.int64) & _EXPONENT_BITS).view(np.float64)
    steps: Array = np.maximum(powers, format.smallest_normal) * (2 * format.unit_roundoff)
    return steps


class Sample:
    """Holds only the elements that are finite in both the result and the truth."""

    @classmethod
    def around(
        cls,
        worst: tuple[int, ...],
        size: int,
        product: Product,
        result: torch.Tensor,
        truth: torch.Tensor,
        *,
        on_host: bool = False,
    ) -> "Sample":
        """About `size` elements in evenly spaced rows and columns, and those of the worst one."""
        if math.prod(product.shape) > size or max(product.shape) > _SIDE:
            spaced = zip(spread(product.shape, size, _SIDE), worst, strict=True)
            part = as_part([sorted({*indices, extra}) for indices, extra in spaced], product)
            product, result, truth = product.select(part), take(result, part), take(truth, part)
        if on_host:
            product, result, truth = product.to("cpu"), result.cpu(), truth.cpu()
        return cls(product, result, truth)

    def __init__(self, product: Product, result: torch.Tensor, reference: torch.Tensor) -> None:
        self.product, shrink = _away_from_overflow(product)
        self.wide = wide = widen(self.product)
        self.output = result
        self.format, self.narrow_output = product.out_dtype, product.narrow_output
        self.accumulator = product.arithmetic.accumulator
        self.unit = self.accumulator.unit_roundoff

        arrays = [result.double(), reference.double()]
        arrays = arrays if shrink == 1 else [each * shrink for each in arrays]
        arrays += [torch.zeros_like(arrays[0]) if wide.c is None else wide.c * wide.beta]
        sizes = term_sizes(wide, product.dtype)
        arrays += [sizes.magnitude, sizes.spread, torch.bmm(sizes.a_live, sizes.b_live)]
        table = torch.stack([*arrays, *_partial_sums(wide)]).flatten(1).cpu().numpy()
        table[3] = np.minimum(table[3], FP64.largest)
        usable = np.isfinite(table)
        usable[1] |= self.format != FP64  # a narrower reference may overflow where fp64 does not
        self.kept = np.flatnonzero(usable.all(axis=0))
        self.size = len(self.kept)
        table = table if self.size == table.shape[1] else table.take(self.kept, axis=1)
        # `terms` counts those that are not zero, and `ramp` is the mean of the running sum.
        self.result, rounded, self.addend, self.magnitude, self.spread, self.terms = table[:6]
        self.ramp, *self.blocks = table[6:]
        prefixes = list(itertools.accumulate(self.blocks))
        # fp64 sums are nearly exact for narrower results; an fp64 result has only its reference.
        self.truth = rounded if self.format == FP64 else prefixes[-1] + self.addend
        # Repeated rows and columns repeat their errors, which is no further evidence.
        self.distinct = _count_distinct(self.ramp)

        self.spread = np.maximum(self.spread, np.abs(self.addend))
        reach = np.abs([*prefixes, self.ramp, self.truth]).max(axis=0)
        least = self.accumulator.smallest_normal * max(1.0, abs(wide.alpha))
        self.scale = np.maximum(np.maximum(reach, self.spread), least)
        self.half_step = np.fmin(step_of(self.result, self.format) / 2 / self.scale, _LARGEST_STEP)
        # Sums of terms with random signs *wander*: they stay near their spread. Others *climb*.
        self.wanders = rms(self.spread / self.scale) > 0.5

    def scaled(self, values: Array) -> Array:
        bounded: Array = np.fmax(np.fmin(values / self.scale, _LARGEST_RATIO), -_LARGEST_RATIO)
        return bounded

    @cached_property
    def features(self) -> Array:
        """Truncation pulls a sum toward zero by an amount that is nearly linear in these."""
        count = max(self.distinct // _ELEMENTS_PER_FEATURE, self.distinct >= _MIN_TO_REGRESS)
        features = np.array([self.truth, self.ramp, self.magnitude, *self.blocks[1:]])
        return self.scaled(features[:count])

    @cached_property
    def _inverse(self) -> Array:
        gram = self.features @ self.features.T
        # The ridge is for features that repeat or are zero, as at short K.
        return np.linalg.inv(gram + np.eye(len(gram)) * 1e-12 * (1 + gram.trace()))

    def bias(self, errors: Array) -> Array:
        """The part of these errors that truncated sums could explain."""
        part: Array = self._inverse @ (self.features @ errors) @ self.features
        return part

    def surely_above(self, values: Array, level: float, sigmas: float) -> bool:
        """Whether their mean is, by this many standard errors."""
        return bool(values.mean() - sigmas * values.std() / math.sqrt(self.distinct) > level)

    def surprise(self, values: Array) -> float:
        """Minus the logarithm of the chance of the result, if it is these values plus noise.

        The noise gets whatever size suits it best. If one set of values has a surprise of 10 less
        than another, then it makes the result e^10 times as likely.
        """
        half_step = np.maximum(self.half_step, self.unit)
        gaps = np.maximum(np.abs(self.scaled(self.result - values)) - half_step, 0)
        if not (moved := np.count_nonzero(gaps)):
            return 0.0
        total = gaps.sum()
        # The chance is flat among the values that round to the result, and decays outside them.
        sizes = total / self.size, total / math.sqrt(moved * self.size), total / moved
        least = min(np.log1p(size / half_step).sum() + total / size for size in sizes)
        return float(least * self.distinct / self.size)

    def evenly(self, count: int) -> Indices:
        """About this many elements, with no repeats of one sum, from all over the sample."""
        _, distinct = np.unique(self.ramp + self.addend, return_index=True)
        # The golden ratio keeps the choice from falling into step with the rows.
        order = np.argsort(distinct * 0.6180339887 % 1)
        chosen: Indices = distinct[order[:count]]
        return chosen

    def telling(self, badness: Array) -> Indices:
        """A few elements to replay: the worst, in order, and then others. None repeats another."""
        elements = np.concatenate([np.argsort(-badness)[:_WORST], self.evenly(_OTHERS)])
        rows = np.array([self.ramp, self.addend, self.result]).T[elements].tolist()
        firsts: dict[tuple[float, ...], int] = {}
        for row, element in zip(rows, elements.tolist(), strict=True):
            firsts.setdefault(tuple(row), element)
        return np.array(list(firsts.values()))

    def terms_of(self, elements: Indices, ks: slice = slice(None)) -> torch.Tensor:
        """For each of these elements, its products at these k, without alpha."""
        places = np.unravel_index(self.kept[elements], self.wide.shape)
        matrices, rows, columns = torch.from_numpy(np.array(places)).to(self.wide.a.device)
        return self.wide.a[matrices, rows, ks].mul_(self.wide.b.mT[matrices, columns, ks])

    def running_sums(self, elements: Indices) -> Array:
        """For each of these elements, the sums of its first 0 to K terms, without alpha."""
        terms = torch.nn.functional.pad(self.terms_of(elements), (1, 0))
        return terms.cumsum_(1).cpu().numpy()

    def sum_over(self, start: int, stop: int) -> Array:
        """What these values of k give to each element, with alpha."""
        wide = self.wide
        return self.pick(torch.bmm(wide.a[:, :, start:stop], wide.b[:, start:stop])) * wide.alpha

    def evaluate(self, product: Product) -> Array:
        """The exact values of another product, on the same elements."""
        if self.format != FP64:
            return self.pick(_estimate(product))
        # As a change to the truth: an fp64 product errs just as an fp64 result does, and would
        # seem to explain it.
        values: Array = self.truth + self.pick(_estimate(product) - self._own_estimate)
        return values

    def pick(self, values: torch.Tensor) -> Array:
        """The sample's elements of a tensor that has its product's shape."""
        return values.flatten().cpu().numpy()[self.kept]

    @cached_property
    def _own_estimate(self) -> torch.Tensor:
        return _estimate(self.wide)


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

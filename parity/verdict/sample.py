"""Some rows and columns of a result, on the host, beside the exact sums that they should hold.

Three sizes describe a sum of terms t. Its *magnitude* is the sum of |t|, and its *spread* the root
of the sum of t^2. Its *scale* is the larger of the spread and its largest partial sum.
"""

import ctypes
import math
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from parity.core.formats import FP64, Format
from parity.native.build import load
from parity.numerics.product import Product, as_part, spread, take
from parity.numerics.reference import reference, widen
from parity.verdict.scan import as_summed, term_sizes

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
BLOCKS = 32  # of K, whose sums trace the path of the running sum
FAR = 1e30  # stands for infinity in units of the scale, so that squares can still be summed
_FEWEST, _MOST_TERMS = 256, 2**23  # elements, and their terms: a long K gets a smaller sample
_FEWEST_TELLING = 8
_SIDE = 256  # the most rows or columns, since each must be copied
_SHRINK = 2.0**-128


def step_of(values: Array, format: Format) -> Array:
    """The distance between neighbouring numbers of the format, around each value."""
    powers = (values.view(np.int64) & 0x7FF << 52).view(np.float64)
    steps: Array = np.maximum(powers, format.smallest_normal) * (2 * format.unit_roundoff)
    return steps


def round_to(values: Array, format: Format) -> Array:
    """To nearest even, as if the format's range had no upper end."""
    steps = step_of(values, format)
    rounded: Array = np.rint(values / steps) * steps
    return rounded


@cache
def library() -> ctypes.CDLL:
    return load("sums", [Path(__file__).parent / "csrc" / "sums.cpp"])


class Sample:
    """Its arrays run over the elements that are finite in both the result and the truth."""

    @classmethod
    def around(
        cls, worst: tuple[int, ...], size: int, product: Product, result: torch.Tensor
    ) -> "Sample":
        """About `size` elements in evenly spaced rows and columns, and those of the worst one."""
        size, population = min(size, max(_MOST_TERMS // max(product.k, 1), _FEWEST)), result.numel()
        if population > size or max(product.shape) > _SIDE:
            spaced = zip(spread(product.shape, size, _SIDE), worst, strict=True)
            part = as_part([sorted({*indices, extra}) for indices, extra in spaced], product)
            product, result = product.select(part), take(result, part)
        return cls(product.to("cpu"), result.cpu(), population)

    def __init__(self, product: Product, result: torch.Tensor, population: int) -> None:
        """The result was chosen from `population` elements."""
        self.product, self.shrink = _away_from_overflow(product)
        self.population, self.k, self.alpha = population, product.k, product.alpha or 1.0
        self.format, self.accumulator = product.out_dtype, product.arithmetic.accumulator
        wide = widen(self.product)
        self.a, self.b = wide.a, wide.b.contiguous()

        sizes = term_sizes(as_summed(self.product, wide), product.dtype)
        blocks = block_sums(self.a, self.b, BLOCKS) * self.alpha
        addend = torch.zeros_like(blocks[0]) if wide.c is None else wide.c * wide.beta
        # fp64 sums are nearly exact for narrower results. An fp64 result has only its reference.
        sums = blocks.sum(0)
        if self.format == FP64:
            sums = reference(replace(self.product, c=None, activation=""))
        table = (
            torch.stack([result.double() * self.shrink, sums, addend, sizes.spread])
            .flatten(1)
            .numpy()
        )
        self.kept = np.flatnonzero(np.isfinite(table).all(0))
        self.size = len(self.kept)
        # `sums` is alpha * a @ b, and `addend` is beta * c.
        self.result, self.sums, self.addend, own_spread = table.take(self.kept, 1)
        self.magnitude = np.minimum(self.pick(sizes.magnitude), FP64.largest)
        self.terms = self.pick(torch.bmm(sizes.a_live, sizes.b_live))  # those that are not zero
        self.blocks = self.pick(blocks)

        least = self.accumulator.smallest_normal * max(1.0, abs(self.alpha))
        self.spread = np.maximum(np.maximum(own_spread, np.abs(self.addend)), least)
        reach = np.abs(self.blocks.cumsum(0)).max(0, initial=0)
        self.scale = np.maximum(np.maximum(reach, np.abs(self.truth)), self.spread)
        matrices, rows, columns = np.unravel_index(self.kept, product.shape)
        self.rows = matrices * product.shape[1] + rows
        self.columns = matrices * product.shape[2] + columns

    @property
    def truth(self) -> Array:
        """Before any activation."""
        truth: Array = self.sums + self.addend
        return truth

    def scaled(self, values: Array | float) -> Array:
        """In units of each element's scale, as all errors are. NaN counts as huge."""
        bounded: Array = np.fmax(np.fmin(values / self.scale, FAR), -FAR)
        return bounded

    @cached_property
    def twins(self) -> Indices:
        """A number that equal sums share. They repeat one error, which is no further evidence."""
        fractions, exponents = np.frexp(np.sqrt(np.arange(2, BLOCKS + 2)) @ (self.blocks / 256))
        keys = np.rint(fractions * 2**32) + exponents * 2.0**34
        twins: Indices = np.unique(keys, return_inverse=True)[1]
        return twins

    @cached_property
    def weights(self) -> Array:
        """They add up to the number of distinct sums."""
        return self._weights_within(np.zeros(self.size, np.intp))

    @cached_property
    def lines(self) -> list[tuple[Indices, Array]]:
        """Each element's line and its weight there: in the whole, by rows, and by columns."""
        by_line = [(each, self._weights_within(each)) for each in (self.rows, self.columns)]
        return [(np.zeros(self.size, np.intp), self.weights), *by_line]

    def _weights_within(self, lines: Indices) -> Array:
        """Equal sums count once, and once more for each other result that the same addend gets."""
        counts, groups = [], lines
        if self.twins.max() == self.size - 1:
            return np.ones(self.size)
        for values in (self.twins, self.addend, self.result):
            keys = groups * self.size + np.unique(values, return_inverse=True)[1]
            _, groups, sizes = np.unique(keys, return_inverse=True, return_counts=True)
            counts.append(sizes[groups])
        weights: Array = counts[1] / counts[0] / counts[2]
        return weights

    def rms(self, values: Array) -> float:
        return math.sqrt(values @ values / self.size)

    def telling(self, badness: Array, worst: int, others: int) -> Indices:
        """The worst elements, in order, and then others from all over. None repeats another."""
        keys = self.twins * self.size + np.unique(self.addend, return_inverse=True)[1]
        firsts = np.unique(keys, return_index=True)[1]
        # The golden ratio keeps the choice from falling into step with the rows.
        spaced = firsts[np.argsort(firsts * 0.6180339887 % 1)[:others]]
        elements = np.concatenate([np.argsort(-badness)[:worst], spaced])
        chosen: Indices = elements[np.sort(np.unique(keys[elements], return_index=True)[1])]
        return chosen[: max(_MOST_TERMS // max(self.k, 1), _FEWEST_TELLING)]

    def pick(self, values: torch.Tensor) -> Array:
        """The sample's elements of a tensor whose last three axes are its product's."""
        every: Array = values.flatten(-3).numpy()
        return every if self.size == every.shape[-1] else every.take(self.kept, -1)

    def change_to(self, a: torch.Tensor, b: torch.Tensor) -> Array:
        """What each sum gains if these are the operands."""
        return self.pick(torch.bmm(a, b) - self._in_fp64) * self.alpha

    @cached_property
    def _in_fp64(self) -> torch.Tensor:
        return torch.bmm(self.a, self.b)

    def terms_of(self, elements: Indices, ks: slice = slice(None)) -> torch.Tensor:
        """For each of these elements, its products at these k, without alpha."""
        a, b = self.a.flatten(0, 1), self.b_lines
        return a[self.rows[elements], ks].mul_(b[self.columns[elements], ks])

    @cached_property
    def b_lines(self) -> torch.Tensor:
        return self.b.mT.contiguous().flatten(0, 1)


def block_sums(a: torch.Tensor, b: torch.Tensor, count: int, dealt: bool = False) -> torch.Tensor:
    """The products over `count` runs of k, or over every `count`th value of k if they are dealt."""
    width = -(-a.shape[2] // count)
    a, b = (torch.nn.functional.pad(x, (0, width * count - a.shape[2])) for x in (a, b.mT))
    sides, place = ((width, count), 3) if dealt else ((count, width), 2)
    a, b = (x.reshape(*x.shape[:2], *sides).movedim(place, 0).contiguous() for x in (a, b))
    return a @ b.mT


def _away_from_overflow(product: Product) -> tuple[Product, float]:
    """Sums of fp64 terms are examined in fp64, so huge ones are first scaled down, exactly."""
    if product.dtype != FP64 or not product.k:
        return product, 1.0
    a, b = (float(each.nan_to_num(0, 0, 0).abs().max()) for each in (product.a, product.b))
    if a * b * product.k * max(1.0, abs(product.alpha)) < 2.0**1000:
        return product, 1.0
    c = None if product.c is None else product.c * _SHRINK
    return replace(product, a=product.a * _SHRINK, c=c), _SHRINK

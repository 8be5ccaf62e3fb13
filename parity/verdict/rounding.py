"""What sums at the accumulator's full width can do to a sample, in any order.

Adding a term t to a partial sum whose step is h leaves the residue t - h round(t / h). A finer step
never leaves more, so the residues at the largest partial sums cover every order. Rounding to
nearest adds them up as a random walk, with a drift where terms are alike. Truncation also pulls
each partial sum toward zero, so it shrinks a term once for each addition that follows it.
"""

import ctypes
import math
from typing import NamedTuple

import numpy as np
import torch

from parity.core.formats import Format
from parity.verdict.sample import Array, Sample, block_sums, library

_LANES = 32  # that share K, in the kernels that deal it out
_TRENDS = 8  # runs of k that truncation may shrink each by its own share
_PRODUCTS = 4  # a tensor core truncates each term, and its sum once for so many or more
_OWN_ROUNDINGS = 2  # unit roundoffs, for the products, the scalars and the addend


class Envelope(NamedTuple):
    """For each element, in units of its scale."""

    deviation: Array  # a generous standard deviation under rounding to nearest
    capacity: Array  # the most that truncation can take
    trends: Array  # truncation's bias is close to a combination of these rows
    in_order: Array  # the largest bias that a tensor core gives one sum, in order of k


def envelope(sample: Sample, accumulator: Format) -> Envelope:
    # BLAS may apply alpha to an operand, which gives the terms other low bits.
    factors = {1.0} if abs(math.frexp(sample.alpha)[0]) == 0.5 else {1.0, sample.alpha}
    least_size = np.maximum(sample.spread / 2, _largest_lanes(sample))
    walks = [_walk(sample, accumulator, factor, least_size) for factor in sorted(factors)]
    variance, drift, capacity = np.max(walks, axis=0)[:3]
    sums_cut, terms_cut = walks[0][3:]
    # Products that underflow are rounded to the least step, whatever their sum.
    least_step = accumulator.smallest_subnormal * max(1.0, abs(sample.alpha)) / sample.scale
    least_step = np.minimum(least_step, 1)
    own = _OWN_ROUNDINGS * accumulator.unit_roundoff + np.sqrt(sample.terms + 1) * least_step / 2
    capacity = capacity + (sample.terms + 1) * least_step + own
    path = sample.blocks.reshape(_TRENDS, -1, sample.size).sum(1) / sample.scale
    trends = np.array([sums_cut, terms_cut, *(path * capacity), path.sum(0) * capacity.mean()])
    in_order = terms_cut + sums_cut / _PRODUCTS
    return Envelope(np.sqrt(variance + drift) + own, capacity, trends, in_order)


def _largest_lanes(sample: Sample) -> Array:
    """Terms that alternate cancel in order of k, but climb in lanes that each take one sign."""
    totals = sample.pick(block_sums(sample.a, sample.b, _LANES, dealt=True))
    sizes = []
    while (lanes := len(totals)) > 1:
        sizes.append(np.abs(totals).sum(0) / lanes)
        totals = totals[: lanes // 2] + totals[lanes // 2 :]
    largest: Array = np.max(sizes, 0) * abs(sample.alpha)
    return largest


def _walk(sample: Sample, accumulator: Format, factor: float, least_size: Array) -> Array:
    """`Walk` in csrc/sums.cpp, over the terms times `factor`: its five results."""
    outer = sample.alpha / factor
    # A power of two changes no residue, and keeps their squares in fp64's range.
    per_scale = np.ldexp(1.0, -np.frexp(sample.scale / abs(outer))[1].clip(-1000, 1000))
    to_walk = per_scale / outer
    table = np.zeros((10, math.prod(sample.product.shape)))
    table[:5, sample.kept] = (
        per_scale,
        sample.sums * to_walk,
        np.abs(least_size * to_walk),
        np.abs(sample.addend * to_walk),
        accumulator.smallest_subnormal * per_scale,
    )
    a: torch.Tensor = sample.a * factor
    library().parity_walk(
        (ctypes.c_int64 * 6)(a.data_ptr(), sample.b.data_ptr(), *sample.product.shape, sample.k),
        (ctypes.c_void_p * len(table))(*(row.ctypes.data for row in table)),
        ctypes.c_double(accumulator.unit_roundoff),
    )
    back = 1 / (to_walk * sample.scale)
    results: Array = table[5:, sample.kept] * np.array([back**2, back**2, np.abs(back), back, back])
    return results

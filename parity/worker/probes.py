"""The fixed numbers behind sketches and hashes. Stored traces depend on them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]
Words = NDArray[np.uint64]

MOST_LINES = 384  # past this, neighbouring rows or columns are merged into bins
PROBES = 6
# What is kept of a line: its product with each probe, its sum, and the sum of its squares.
SUM, SQUARES, KEPT = PROBES, PROBES + 1, PROBES + 2
# Lines get random signs before they are merged, so that equal errors do not pile up. The signs
# repeat with this period, which the widths of real layers are multiples of.
PERIOD = 32
_PROBE_LENGTH = 2**16 + 1  # a longer probe repeats
# The bases of the hash, for an element's place in its line and a line's place in the tensor.
ELEMENT_BASE, LINE_BASE = 0xBF58476D1CE4E5BD, 0x9E3779B97F4A7C15
HASHED_NAN = 3.1415e38  # is hashed in place of any NaN
TALLIES = 1, 7, 61  # the weights of NaN, +inf and -inf: small, so that fp32 sums them exactly
LARGEST = 1e140  # its square can still be summed


@cache
def _random() -> tuple[Array, Array]:
    draw = np.random.RandomState(0)  # NumPy promises never to change this generator's stream
    # Sizes near 1 measure a single element well, and unequal ones never cancel exactly.
    sizes = draw.uniform(0.5, 1.43, (_PROBE_LENGTH, PROBES))
    probes = np.ones((_PROBE_LENGTH, SQUARES))
    probes[:, :PROBES] = sizes * draw.choice([-1, 1], sizes.shape)
    signs = np.ones((PERIOD, KEPT))
    signs[:, :SQUARES] = draw.choice([-1, 1], (PERIOD, SQUARES))
    return probes, signs


def probes(count: int) -> Array:
    """The start of each probe, and a column of ones for the sum."""
    return _random()[0].take(np.arange(count), axis=0, mode="wrap")


def signs(start: int, count: int) -> Array:
    return _random()[1][(start + np.arange(count)) % PERIOD]


def powers(base: int, count: int) -> Words:
    return np.full(count, base, np.uint64).cumprod(dtype=np.uint64)


def bin_widths(shape: Sequence[int], tokens: int) -> list[int]:
    """The lines in each bin of a stack's rows, and of its columns. `tokens` rows stay apart."""
    bins = (max(math.ceil(shape[0] * lines / MOST_LINES), 1) for lines in shape[1:])
    rows, columns = (1 << (each - 1).bit_length() for each in bins)
    return [1 if shape[0] * shape[1] <= tokens else rows, columns]

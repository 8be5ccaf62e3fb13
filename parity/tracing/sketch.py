"""A small summary of a tensor, from which its distance to another can be estimated.

Each row is multiplied by a few fixed random vectors, the probes, and so is each column. That is
linear, and keeps lengths on average, so two sketches are about as far apart as their tensors. A
change to any one element shows. A transpose, or a run of rows or columns, can be read off too.

Sketches are rounded, so they cannot say that two tensors are equal. For that, each line also has a
polynomial hash modulo 2^64. Hashes add up, so a run of lines has an exact hash of its own.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.worker.probes import (
    KEPT,
    LINE_BASE,
    PERIOD,
    PROBES,
    SQUARES,
    SUM,
    Array,
    Words,
    bin_widths,
    powers,
    signs,
)

SKETCH_ROUNDING = 1e-13  # sketches are summed in fp64, and in any order
_MODULUS = 2**64


def _words(data: bytes) -> Words:
    return np.frombuffer(data, "<u8")


@lru_cache(maxsize=16)
def _powers(sign: int, count: int) -> Words:
    """A line's hash is weighted by these, or freed of its weight by their inverses."""
    return powers(pow(LINE_BASE, sign, _MODULUS), count)


def _sums(words: Words, width: int) -> bytes:
    return np.add.reduceat(words, np.arange(0, len(words), width)).astype("<u8").tobytes()


@dataclass(frozen=True, slots=True)
class Lines:
    """What is kept of all the rows, or all the columns, of a stack of matrices."""

    bins: Array  # one row of KEPT values for each
    width: int = 1  # lines in a bin: a power of two
    start: int = 0  # of a run of lines: its place in the whole, which decides the signs
    ends: Array | None = None  # the first line and the last, never merged
    # One 64-bit word for each bin. Older traces have neither, and a finite tensor has no tallies.
    hashes: bytes = b""
    tallies: bytes = b""  # the counts of NaN, +inf and -inf, each with a weight of its own

    @property
    def digest(self) -> int:
        """The same for equal lines, wherever the run starts and however it is binned."""
        return int(_words(self.hashes).sum()) * pow(LINE_BASE, -self.start, _MODULUS) % _MODULUS

    def merged(self, width: int, start: int = 0) -> Array:
        """In wider bins, as if these lines began at `start`."""
        if width == self.width:
            return self.bins
        bins = self.bins
        if self.width == 1:
            bins = bins * signs(start, len(bins))
        return np.add.reduceat(bins, np.arange(0, len(bins), width // self.width))

    def run(self, start: int, count: int, total: int) -> "Lines | None":
        """None if it would cut through a bin."""
        stop = start + count
        if start % self.width or (stop % self.width and stop != total):
            return None
        first, last = start // self.width, -(-stop // self.width)
        hashes, tallies = (each[8 * first : 8 * last] for each in (self.hashes, self.tallies))
        return Lines(self.bins[first:last], self.width, start, None, hashes, tallies)

    def picked(self, places: list[int]) -> "Lines | None":
        """These lines of a whole, as if they lay side by side. None if lines were merged."""
        if self.width > 1:
            return None
        hashes, tallies = (_words(x)[places if x else []] for x in (self.hashes, self.tallies))
        if self.hashes:
            hashes = hashes * _powers(-1, len(self.bins))[places] * _powers(1, len(places))
        return Lines(self.bins[places], 1, 0, None, hashes.tobytes(), tallies.tobytes())

    def fits(self, other: "Lines") -> bool:
        """Lines that were merged with different signs cannot be compared."""
        return 1 in (self.width, other.width) or (self.start - other.start) % PERIOD == 0

    def as_wide_as(self, other: "Lines") -> "Lines":
        """A run of a long tensor has wider bins than the same lines have by themselves."""
        if self.width >= other.width:
            return self
        tallies = self.tallies and _sums(_words(self.tallies), other.width // self.width)
        bins = self.merged(other.width, other.start)
        return Lines(bins, other.width, other.start, self.ends, b"", tallies)

    def beside(self, other: "Lines") -> tuple[Array, Array] | None:
        """Both in the same bins."""
        if not self.fits(other):
            return None
        width, start = max((each.width, each.start) for each in (self, other))
        return self.merged(width, start), other.merged(width, start)


@dataclass(frozen=True, slots=True)
class Sketch:
    """A run of rows has lost its `columns`, and a run of columns its `rows`."""

    shape: tuple[int, int, int]  # matrices, rows and columns
    rows: Lines | None
    columns: Lines | None
    norm: float
    largest: float
    zeros: float  # the share of its elements that are zero
    is_finite: bool  # in the sketch, NaN and infinity count as zero
    parameter: bool

    @property
    def rms(self) -> float:
        return self.norm / math.sqrt(max(math.prod(self.shape), 1))

    @property
    def is_sound(self) -> bool:
        """Whether a whole sketch that was read from a file has the sizes that it should."""
        return all(
            lines is not None
            and lines.width > 0
            and len(lines.bins) == -(-self.shape[0] * count // lines.width)
            and {len(lines.hashes), len(lines.tallies)} <= {0, 8 * len(lines.bins)}
            for lines, count in ((self.rows, self.shape[1]), (self.columns, self.shape[2]))
        )

    def transposed(self) -> "Sketch":
        shape = self.shape[0], self.shape[2], self.shape[1]
        return replace(self, shape=shape, rows=self.columns, columns=self.rows)

    def run(self, axis: int, start: int, count: int, sequences: int = 1) -> "Sketch | None":
        """Some matrices if `axis` is 0. Of a single one, some rows if 1, or some columns if 2.

        Where its lines are those of several sequences, the same run is taken from each.
        """
        if axis == 2:
            rows = self.transposed().run(1, start, count, sequences)
            return rows and rows.transposed()
        batch, height, length = self.shape
        if sequences > 1:
            shape = 1, sequences * count, length
            firsts = range(start, height, height // sequences)
            places = [first + row for first in firsts for row in range(count)]
            kept = [self.rows and self.rows.picked(places), None]
        elif axis == 1:
            shape = 1, count, length
            kept = [self.rows and self.rows.run(start, count, height), None]
        else:
            shape = count, height, length
            sides = (self.rows, height), (self.columns, length)
            kept = [x and x.run(start * n, count * n, batch * n) for x, n in sides]
        if not (lines := kept[0] or kept[1]):
            return None
        norm = math.sqrt(lines.bins[:, SQUARES].sum())
        is_finite = not _words(lines.tallies).any() if lines.hashes else self.is_finite
        return replace(
            self, shape=shape, rows=kept[0], columns=kept[1], norm=norm, is_finite=is_finite
        )

    def plus(self, other: "Sketch | None", scale: float = 1, own_scale: float = 1) -> "Sketch":
        """own_scale * self + scale * other, for two tensors that were sketched alike."""

        def add(own: Lines | None, added: Lines | None) -> Lines | None:
            if own is None or (other and added is None):
                return None
            if added:
                own, added = own.as_wide_as(added), added.as_wide_as(own)
            bins, ends = own.bins * own_scale, None if own.ends is None else own.ends * own_scale
            bins[:, SQUARES] = own.bins[:, SQUARES] * own_scale**2
            if added:
                bins += added.bins * scale
                bins[:, SQUARES] = 0  # a sum's squares are not known
                ends = None if ends is None or added.ends is None else ends + added.ends * scale
            return Lines(bins, own.width, own.start, ends, b"", own.tallies)

        rows = add(self.rows, other.rows if other else None)
        columns = add(self.columns, other.columns if other else None)
        kept = [_length(each.bins) for each in (rows, columns) if each]
        norm = max(kept, default=0.0) if other else self.norm * abs(own_scale)
        return replace(self, rows=rows, columns=columns, norm=norm)


def unpack(
    words: NDArray[Any], shape: tuple[int, int, int], parameter: bool, tokens: int
) -> Sketch:
    """From the 64-bit words that worker/torch_sketch.py gives."""
    sides = []
    for length, width in zip(shape[1:], bin_widths(shape, tokens), strict=True):
        bins = -(-shape[0] * length // width)
        count = (bins + 2) * KEPT if bins else 0
        sums, words = words[:count].view(np.float64).reshape(-1, KEPT), words[count:]
        hashes, tallies, words = words[:bins], words[bins : 2 * bins], words[2 * bins :]
        spoiled = tallies.tobytes() if tallies.any() else b""
        ends = sums[:2] if bins else None
        sides.append(Lines(sums[2:], width, 0, ends, hashes.tobytes(), spoiled))
    (rows, columns), (largest, nonzero) = sides, words.view(np.float64).tolist()
    norm, zeros = math.sqrt(rows.bins[:, SQUARES].sum()), 1 - nonzero / max(math.prod(shape), 1)
    return Sketch(shape, rows, columns, norm, largest, zeros, not rows.tallies, parameter)


def summed(x: Sketch, y: Sketch) -> Sketch:
    """Of two whole tensors. Unless one is all zeros, the sum's squares are only estimated."""
    for kept, other in ((x, y), (y, x)):
        if x.shape != y.shape or not kept.is_finite or (other.is_finite and not other.norm):
            return kept
    total = x.plus(y)
    for lines in filter(None, (total.rows, total.columns)):
        lines.bins[:, SQUARES] = np.square(lines.bins[:, :PROBES]).mean(axis=1)
    return total


def _length(bins: Array) -> float:
    return float(np.linalg.norm(bins[:, :PROBES])) / math.sqrt(PROBES)


def _shared_lines(x: Sketch, y: Sketch) -> list[tuple[Lines, Lines]]:
    both = ((x.rows, y.rows), (x.columns, y.columns))
    return [(left, right) for left, right in both if left and right]


def _paired(x: Sketch, y: Sketch) -> list[tuple[Array, Array]]:
    return [pair for left, right in _shared_lines(x, y) if (pair := left.beside(right))]


def can_compare(x: Sketch, y: Sketch) -> bool:
    return any(left.fits(right) for left, right in _shared_lines(x, y))


def are_identical(x: Sketch, y: Sketch) -> bool | None:
    """Whether they hold exactly the same values, all NaNs being alike. None without hashes."""
    hashed = (pair for pair in _shared_lines(x, y) if all(each.hashes for each in pair))
    return next((left.digest == right.digest for left, right in hashed), None)


def nonfinite_values_differ(x: Sketch, y: Sketch, in_any_order: bool = False) -> bool:
    """Whether NaN, +inf or -inf is in other places. Without tallies, whether only one has any."""
    if x.is_finite or y.is_finite:
        spoiled = y if x.is_finite else x
        lines = [each for each in (spoiled.rows, spoiled.columns) if each]
        # Without tallies, a run may be the finite part of its tensor. Only a whole has `ends`.
        return not spoiled.is_finite and any(e.tallies or e.ends is not None for e in lines)

    def tally(lines: Lines, other: Lines) -> bytes:
        merged = len(lines.bins) if in_any_order else max(other.width // lines.width, 1)
        return _sums(_words(lines.tallies), merged)

    return any(
        left.tallies and right.tallies and tally(left, right) != tally(right, left)
        for left, right in _shared_lines(x, y)
    )


def surely_apart(x: Sketch, y: Sketch, limit: float) -> bool:
    """By their lengths alone, which no order of the elements changes."""
    return abs(x.norm - y.norm) > limit * max(x.norm, y.norm)


def _relative(gaps: list[float], x: Sketch, y: Sketch) -> float:
    if not gaps:
        return math.nan
    gap = math.hypot(*gaps) / math.sqrt(len(gaps))
    return gap and gap / (max(x.norm, y.norm) or gap)


def distance(x: Sketch, y: Sketch) -> float:
    """The root mean square of x - y, over the larger of their own. NaN if it cannot be told."""
    return _relative([_length(left - right) for left, right in _paired(x, y)], x, y)


def stretch(x: Sketch, y: Sketch) -> float:
    """How much longer one is than the other, as a share of it."""
    pairs = _paired(x, y)
    lengths = [math.hypot(*(_length(pair[side]) for pair in pairs)) for side in (0, 1)]
    return 1 - min(lengths) / max(lengths) if max(lengths) else 0.0


def line_distances(x: Sketch, y: Sketch) -> list[Array]:
    """The distance within each bin of rows, and within each bin of columns."""
    found = []
    for left, right in _paired(x, y):
        gap, *sizes = (np.linalg.norm(z[:, :PROBES], axis=1) for z in (left - right, left, right))
        found.append(gap / np.maximum(np.maximum(*sizes), np.finfo(float).tiny))
    return found


def first_other_row(x: Sketch, y: Sketch) -> int | None:
    """The first whose bits differ. None if single rows cannot be told apart."""
    if not (x.rows and y.rows and x.rows.width == y.rows.width == 1):
        return None
    shift = np.uint64(pow(LINE_BASE, y.rows.start - x.rows.start, _MODULUS))
    rows = np.flatnonzero(_words(x.rows.hashes) * shift != _words(y.rows.hashes))
    return int(rows[0]) if len(rows) else None


def distance_without_outliers(x: Sketch, y: Sketch) -> float:
    """The same, without the few rows, or else the few columns, that differ most."""
    gaps = []
    for left, right in _paired(x, y):
        difference = (left - right)[:, :PROBES]
        order = np.argsort(np.abs(difference).sum(axis=1))
        few = 1 + len(order) // 32 if len(order) >= 8 else 0
        gaps.append(_length(difference[order[: len(order) - few]]))
    return _relative([max(gaps)] if gaps else [], x, y)


def distance_in_any_row_order(x: Sketch, y: Sketch) -> float:
    """For rows that go by batch on one side and by token on the other.

    Each column keeps its sum and its length, and the first row and the last keep their places.
    """
    if not (x.columns and y.columns and (pair := x.columns.beside(y.columns))):
        return math.nan
    sums, lengths = [each[:, SUM] for each in pair], [each[:, SQUARES] ** 0.5 for each in pair]
    scale = max(x.norm, y.norm) or 1.0
    gaps = [np.linalg.norm(sums[0] - sums[1]) / max(scale, float(np.linalg.norm(sums[0])))]
    if lengths[0].any() and lengths[1].any():
        gaps.append(np.linalg.norm(lengths[0] - lengths[1]) / scale)
    if x.rows and y.rows and x.rows.ends is not None and y.rows.ends is not None:
        gaps.append(_length(x.rows.ends - y.rows.ends) * math.sqrt(x.shape[1] / 2) / scale)
    return float(max(gaps))


def ratio(x: Sketch, y: Sketch, tolerance: float) -> float | None:
    """The number by which x is multiplied to give y, if there is one."""
    if not (x.norm and y.norm) or math.prod(x.shape) < 2:  # any two numbers have a ratio
        return None
    factors = (sign * y.norm / x.norm for sign in (1, -1))
    return next((f for f in factors if distance(x.plus(None, own_scale=f), y) <= tolerance), None)

"""The rule that replays narrow partial sums, and looks for a replay that gives the result.

A *cut* divides K into slices, and a *merge* says how the slices' sums are rounded and added. A
narrow accumulator is a cut into very short slices. csrc/merges.cpp does the arithmetic.
"""

import ctypes
import math
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from parity.core.formats import BF16, FP16, FP32, Format
from parity.core.labels import Detail, Label
from parity.native.build import load
from parity.verdict.losses import is_wiped_out
from parity.verdict.rounding import Inquiry
from parity.verdict.sample import Array, Sample, round_to

MOST_SLICES = 320  # a little over the most that cuBLAS was seen to use
_FEW_SLICES = 16  # most real merges, and quick to try
_GRAINS = (1, 8, 16, 32, 64, 128)  # libraries end their slices on a multiple of one of these
_ROUND_WIDTH = 64  # small kernels often fix the width, at a multiple of this
_STEPS = (64, 32, 16, 8, 4, 2, 1)  # terms that a narrow accumulator may take between roundings
_TOO_QUIET = 1 / 16  # of the format's unit roundoff; the mildest merge gives about 0.3
_EXPLAINED = 1 / 4  # if a bias or a second rounding leaves this share of the noise, that is all
_LEFT_OVER = 1 / 4  # the largest share of the squared error that a replay may leave
_READ_FROM_GELU = 3  # half steps by which a value may be off, after GELU's own rounding
_ODDS = 7  # e^7 is 1,000 to 1: needed to accuse a result that passes as rounding


class _Style(IntEnum):
    EVEN, LONG_FIRST, IN_PROPORTION, LONG_LAST, DEALT = range(5)


class _Joins(IntEnum):
    AFTERWARDS, FIRST_SLICE, LAST_SLICE = range(3)


class _Merge(NamedTuple):
    rounds_slices: bool
    rounds_running_total: bool
    rounds_last_total: bool = False
    scales_slices: bool = False
    addend: _Joins = _Joins.AFTERWARDS
    rounds_after_scalars: bool = False


class _Sums(ctypes.Structure):
    _fields_ = (
        *(
            (name, ctypes.c_void_p)
            for name in ("running", "result", "half_step", "addend", "scale")
        ),
        *((name, ctypes.c_int64) for name in ("elements", "k")),
        *((name, ctypes.c_double) for name in ("alpha", "unit")),
    )


Cuts = NDArray[np.int64]  # a row for each: style, grain and slices


def replayed_merge(inquiry: Inquiry) -> Detail | None:
    """Rule: some cut and merge, replayed on these operands, gives the result."""
    sample, plain = inquiry.sample, inquiry.plain
    formats = [each for each in _formats(sample) if plain.noise > _TOO_QUIET * each.unit_roundoff]
    if not (formats or (sample.narrow_output and not plain.healthy)) or sample.wide.k < 2:
        return None
    if inquiry.innocent.noise < _EXPLAINED * plain.noise:
        return None
    replayer = _Replayer(inquiry)
    # A result that passes as rounding is not worth a long search.
    stages = _STAGES[: 2 if inquiry.rounded_once else 3 if plain.healthy else None]
    for stage in stages:
        cuts = stage(sample.wide.k)
        for format in formats or [sample.format]:
            for merge in _merges(sample, format):
                slices, evidence = replayer.best(cuts, format, merge)
                if slices and evidence > _odds_needed(inquiry, format, slices, len(cuts)):
                    return _describe(sample.wide.k, slices, format)
    return None


def _odds_needed(inquiry: Inquiry, format: Format, slices: int, tried: int) -> float:
    if inquiry.plain.healthy:
        return math.log(tried) + _ODDS
    # cuBLAS merges in the output format by default, so there any replay that fits is believed.
    usual = format == inquiry.sample.format and slices <= MOST_SLICES
    return 0 if usual or inquiry.probed else math.log(tried)


def _describe(k: int, slices: int, format: Format) -> Detail:
    if slices > MOST_SLICES or slices == k:
        return Detail(Label.NARROW_SUMS, f"the accumulator was rounded to {format}")
    return Detail(Label.NARROW_SUMS, f"{slices} slices of K merged in {format} give this result")


def _formats(sample: Sample) -> list[Format]:
    if sample.narrow_output:
        return [sample.format]
    narrower = (each for each in (FP32, BF16, FP16) if each.precision < sample.format.precision)
    return [each for each in narrower if not is_wiped_out(sample, round_to(sample.truth, each))]


def _merges(sample: Sample, format: Format) -> Iterator[_Merge]:
    wide, own = sample.wide, format == sample.format
    plain = [_Merge(True, False)]
    # A narrow running total gives a narrow result, unless alpha or the addend follows it.
    if own or wide.has_epilogue:
        plain += [_Merge(False, True), _Merge(True, True)]
    yield from plain
    if not (own and wide.has_epilogue):
        return
    stored = _Merge(True, False, rounds_last_total=True)
    yield stored
    if wide.c is not None and (wide.alpha, wide.beta) != (1, 1):  # each may be a call of its own
        yield from (each._replace(rounds_after_scalars=True) for each in (stored, *plain[1:]))
    for joins in _Joins if wide.c is not None else [_Joins.AFTERWARDS]:
        if joins != _Joins.AFTERWARDS or wide.alpha != 1:
            yield from (each._replace(scales_slices=True, addend=joins) for each in plain[:2])


class _Replayer:
    def __init__(self, inquiry: Inquiry) -> None:
        self.sample = sample = inquiry.sample
        elements = sample.telling(inquiry.innocent.excess)
        self.result, self.scale = sample.result[elements], sample.scale[elements]
        self.half_step = sample.half_step[elements] * (_READ_FROM_GELU if inquiry.doubt else 1)
        self.errors = np.abs(inquiry.innocent.errors[elements])
        # Elements that differ only in their addends repeat one sum, and are no further evidence.
        self.weight = len(set(sample.ramp[elements].tolist())) / len(elements)
        self.arrays = (  # held here, since `sums` has only their addresses
            sample.running_sums(elements),
            self.result,
            self.half_step * self.scale,
            sample.addend[elements],
            self.scale,
        )
        addresses = (each.ctypes.data for each in self.arrays)
        self.sums = _Sums(*addresses, len(elements), sample.wide.k, sample.wide.alpha, sample.unit)

    def best(self, cuts: Cuts, format: Format, merge: _Merge) -> tuple[int, float]:
        """The slices of the best cut, or 0, and the logarithm of the odds against luck."""
        kept, totals = np.empty(len(cuts), np.int64), np.empty((len(cuts), len(self.result)))
        found = _library().parity_replay_merges(
            ctypes.byref(self.sums),
            (ctypes.c_int64 * 8)(format.precision, format.min_exponent, *merge),
            cuts.ctypes,
            ctypes.c_int64(len(cuts)),
            kept.ctypes,
            totals.ctypes,
        )
        if not found:
            return 0, 0.0
        left: Array = np.abs(self.result - round_to(totals[:found], self.sample.format))
        left /= self.scale
        floor = np.maximum(self.half_step, self.sample.unit)
        evidence = np.log((self.errors + floor) / (left + floor)).sum(1) * self.weight
        evidence[(left**2).sum(1) > _LEFT_OVER * (self.errors**2).sum()] = -np.inf
        best = int(np.argmax(evidence))
        return int(cuts[kept[best], 2]), float(evidence[best])


@cache
def _library() -> ctypes.CDLL:
    return load("merges", [Path(__file__).parent / "csrc" / "merges.cpp"])


def _even_cuts(k: int, counts: range) -> list[tuple[int, int, int]]:
    """Slices of one width: K over a count, rounded up to a grain, or else a round number."""
    widths = {-(-k // (count * grain)) * grain for count in counts for grain in _GRAINS}
    # A tiny second slice is left out. It can vanish in the merge, just as a lost tail does.
    widths |= {*range(_ROUND_WIDTH, k - k // 8, _ROUND_WIDTH), *_STEPS}
    cuts = ((_Style.EVEN.value, width, -(-k // width)) for width in sorted(widths, reverse=True))
    return [cut for cut in cuts if cut[2] in counts]


def _uneven_cuts(k: int, counts: range) -> list[tuple[int, int, int]]:
    """The other ways to share K among a count of slices."""
    ways = [(style, 1) for style in (_Style.LONG_FIRST, _Style.IN_PROPORTION, _Style.LONG_LAST)]
    ways += [(style, grain) for style in (_Style.LONG_FIRST, _Style.DEALT) for grain in _GRAINS[1:]]
    return [(style, grain, n) for n in counts for style, grain in ways if n < -(-k // grain)]


def _stage(cuts: Callable[[int], list[tuple[int, int, int]]]) -> Callable[[int], Cuts]:
    return lru_cache(64)(lambda k: np.array(cuts(k), np.int64).reshape(-1, 3))


_FEW, _MANY = range(2, _FEW_SLICES + 1), range(_FEW_SLICES + 1, MOST_SLICES + 1)
# The cuts to try for a K, likeliest first.
_STAGES = (
    _stage(lambda k: _even_cuts(k, _FEW) + _uneven_cuts(k, _FEW)),
    _stage(lambda k: [(_Style.EVEN, step, -(-k // step)) for step in _STEPS if step < k]),
    _stage(lambda k: _even_cuts(k, _MANY)),
    _stage(lambda k: _uneven_cuts(k, _MANY)),
)

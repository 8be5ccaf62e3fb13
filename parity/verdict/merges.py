"""The rows for partial sums in a narrow format: replays of a `Plan`, and the size of any other.

A narrow accumulator is a serial merge of very short slices, and rounded products are slices of one.
"""

import ctypes
import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray

from parity.core.formats import BF16, FP16, FP32, Format
from parity.core.labels import Detail, Label
from parity.core.plan import Plan, slice_widths
from parity.verdict.epilogue import narrower_formats, second_rounding
from parity.verdict.fit import THRESHOLD, Fit
from parity.verdict.models import ROUNDED_TWICE, Replay, Scalars, Stores, Summation
from parity.verdict.rounding import envelope
from parity.verdict.sample import BLOCKS, Array, Indices, Sample, block_sums, library, step_of
from parity.verdict.scan import MIN_FOR_STATISTICS

_MOST_SLICES = 320  # a little over the most that cuBLAS was seen to use
_FEW_SLICES = 16  # most real merges, and quick to try
_GRAINS = (1, 8, 16, 32, 64, 128)  # libraries end their slices on a multiple of one of these
_STEPS = (64, 32, 16, 8, 4, 2, 1)  # terms that a narrow accumulator may take between roundings
_LADDER = (2, 8, 48, _MOST_SLICES, 2048, 16_384, 131_072)  # slices; errors grow as their root
_TOO_QUIET = 1 / 16  # of the format's unit roundoff; the mildest merge gives about 0.3
_WORST, _OTHERS = 24, 40  # elements that choose a split; a fault shows in the first, a loss in both
_FINALISTS = 3  # splits that are replayed on every element
_AT_ONCE = 2**19  # terms
_TRANSFORM = 1024  # unit roundoffs: about 100 times the typical error of Winograd's 4x4 tiles

Splits = NDArray[np.int64]  # a row for each: `Split` in csrc/sums.cpp


class _Merge(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_double) for name in ("unit", "least_step", "accumulator_unit", "alpha")),
        *((name, ctypes.c_int64) for name in ("rounds_slices", "rounds_total", "addend")),
    )


def merge_rows(sample: Sample, fit: Fit) -> Iterator[Summation]:
    """`fit` has the operands and the formats that the result is thought to have had."""
    model, product = fit.model, sample.product
    own = [
        x for x in (model.output.format, sample.format) if x and product.arithmetic.narrows_to(x)
    ]
    if product.narrow_output and product.has_epilogue:
        size = second_rounding(sample, sample.format) / 8
        yield Summation(detail=ROUNDED_TWICE, size=size)
    if sample.accumulator != FP32 and model.losses:
        narrow = envelope(sample, FP32)
        detail = Detail(Label.NARROW_SUMS, "the accumulator was fp32")
        most = (4 * narrow.deviation + narrow.capacity / 8) * sample.scale
        yield _within(most, detail)
    if product.is_convolution:
        yield _transformed(sample)
    if product.has_seams and product.narrow_output:
        yield _at_seams(sample)
    noise = sample.rms(fit.errors + fit.bias)
    # A wide sum of narrow slices is coarse, unless an epilogue or too few elements hide that.
    may_be_coarse = product.has_epilogue or sample.weights.sum() < MIN_FOR_STATISTICS
    is_coarse = not product.narrow_output and (may_be_coarse or _coarseness(sample))
    tried = dict.fromkeys(own + (narrower_formats(sample, sample.sums) if is_coarse else []))
    if own == [BF16] and not fit.fits:  # a kernel that was written for fp16 may still merge in it
        tried[FP16] = None
    formats = [x for x in tried if noise > _TOO_QUIET * x.unit_roundoff or not fit.fits]
    if sample.k < 2 or not formats:
        return
    replayer = _Replayer(sample, fit)
    for stage in range(3):
        for format in formats:
            yield from replayer.rows(_splits(sample.k, stage), format, usual=format in own)
    for format in {BF16, FP16}.intersection(formats):
        yield from _of_this_size(sample, format, usual=format in own)


def _transformed(sample: Sample) -> Summation:
    """FFT and Winograd mix the sums of a row, so each errs in step with the largest."""
    largest = np.zeros(sample.rows.max() + 1)
    np.maximum.at(largest, sample.rows, sample.scale)
    most = _TRANSFORM * sample.accumulator.unit_roundoff * largest[sample.rows]
    detail = Detail(Label.FAST_CONVOLUTION, "errors spread between outputs, as by FFT or Winograd")
    return _within(most, detail, is_slight=True)


def _at_seams(sample: Sample) -> Summation:
    """Two tiles may each round their part of a sum, and add it into the output."""
    most = sample.format.unit_roundoff * (sample.scale + 2 * sample.spread)  # the parts may cancel
    detail = Detail(Label.NARROW_SUMS, f"some sums err as if tiles met there in {sample.format}")
    return _within(most, detail, is_slight=True)


def _within(most: Array, detail: Detail, *, is_slight: bool = False) -> Summation:
    """A usual loss of which only a bound is known."""
    replay = Replay(-most, 0 * most, most)
    return Summation(detail=detail, usual=True, replay=replay, is_slight=is_slight)


@lru_cache(64)
def _splits(k: int, stage: int) -> Splits:
    """The likeliest come in the first stage: a few slices, and then an accumulator's steps."""
    if stage == 1:
        return np.array([(step, -(-k // step), 0, 0) for step in _STEPS if step < k], np.int64)
    counts = range(_FEW_SLICES + 1, _MOST_SLICES + 1) if stage else range(2, _FEW_SLICES + 1)
    # Small kernels fix the width. A tiny second slice can vanish just as a lost tail does.
    widths = {*slice_widths(k, counts, _GRAINS), *range(64, k - k // 8, 64)}
    even = [(width, -(-k // width), 0, 0) for width in sorted(widths, reverse=True)]
    shared = [
        (grain, count, 1, balanced)
        for count in counts
        for grain in _GRAINS
        for balanced in (1, 0)
        if count < -(-k // grain) and (balanced or grain > 1)
    ]
    return np.array([x for x in even if x[1] in counts] + shared, np.int64).reshape(-1, 4)


class _Replayer:
    def __init__(self, sample: Sample, fit: Fit) -> None:
        self.sample, self.fit = sample, fit
        a, b = fit.model.operands.factors or (sample.a, sample.b)
        self.lines = a.flatten(0, 1), b.mT.contiguous().flatten(0, 1)
        self.elements = sample.telling(np.abs(fit.gaps), _WORST, _OTHERS)
        self.running = self._running(self.elements)
        bare = fit.model._replace(stores=Stores(), scalars=Scalars())
        self.reading = np.array(fit.test.reading(bare)).T
        alpha = abs(sample.alpha)  # `Sizes` in csrc/sums.cpp
        self.sizes = np.stack([sample.spread / alpha, sample.scale / alpha, sample.terms], 1)

    def rows(self, splits: Splits, format: Format, usual: bool) -> Iterator[Summation]:
        """For each way to merge, the split that comes nearest to the result, if any may give it."""
        sample, elements = self.sample, self.elements
        # Stores in the epilogue are found afterwards, so here they get an allowance.
        slack = self.fit.test.envelope.deviation
        if usual and (sample.product.has_epilogue or sample.product.activation):
            slack = slack + second_rounding(sample, format)
        ends = self.reading[elements] + np.outer((slack * sample.scale)[elements], (-1, 1))
        wanted = np.sort(ends / sample.alpha, 1)
        for merge in self._merges(format, usual) if len(splits) else ():
            alive, totals = self._replay(elements, self.running, wanted, merge, splits)
            if not alive.any():
                continue
            ranks = np.argsort(self._misses(totals[alive], elements))
            finalists = splits[alive][ranks[:_FINALISTS]]
            totals, sums = self._replay_all(merge, finalists)
            best = np.argmin(self._misses(totals, np.arange(sample.size)))
            width, slices, dealt, balanced = finalists[best].tolist()
            changes = np.sort((totals[best] - sums[:, None]) * sample.alpha, 1).T
            kind = "serial" if merge.rounds_total else "narrow"
            plan = Plan(width, kind, dealt=slices * dealt, balanced=bool(balanced))
            yield Summation(
                detail=_describe(plan, sample.k, format),
                usual=usual and slices <= _MOST_SLICES,
                choices=math.log(len(splits)),
                replay=Replay(*changes),
                evidence=_coarseness(sample),
            )

    def _merges(self, format: Format, usual: bool) -> Iterator[_Merge]:
        sample = self.sample
        wide = sample.accumulator if format == FP32 else FP32  # fp64 may reach 16 bits through it
        units = format.unit_roundoff, format.smallest_subnormal, wide.unit_roundoff
        for rounds in ((True, False), (False, True), (True, True)):
            yield _Merge(*units, 1.0, *rounds, 0)
        # A kernel that adds its slices into the output scales each, and one takes the addend.
        for addend in (0, 1, 2) if usual else ():
            if sample.addend.any() if addend else sample.alpha != 1:
                yield _Merge(*units, sample.alpha, False, True, addend)
                yield _Merge(*units, sample.alpha, True, False, addend)

    def _running(self, elements: Indices) -> Array:
        """For each element, the sums of its first 0 to K terms."""
        terms = self.lines[0][self.sample.rows[elements]]
        terms *= self.lines[1][self.sample.columns[elements]]
        return torch.nn.functional.pad(terms, (1, 0)).cumsum_(1).numpy()

    def _replay(
        self, elements: Indices, running: Array, wanted: Array, merge: _Merge, splits: Splits
    ) -> tuple[NDArray[np.bool_], Array]:
        sample, count = self.sample, len(splits)
        alive, totals = np.empty(count, bool), np.empty((count, len(elements), 3))
        library().parity_replay_merges(
            running.ctypes,
            *map(ctypes.c_int64, (len(elements), sample.k)),
            sample.addend[elements].ctypes,
            self.sizes[elements].ctypes,
            np.ascontiguousarray(wanted).ctypes,
            ctypes.byref(merge),
            splits.ctypes,
            ctypes.c_int64(count),
            alive.ctypes,
            totals.ctypes,
        )
        return alive, totals

    def _replay_all(self, merge: _Merge, splits: Splits) -> tuple[Array, Array]:
        """The least, likeliest and greatest totals of every element, and its exact sum."""
        sample, totals, sums = self.sample, [], []
        for elements in np.array_split(range(sample.size), -(-sample.size * sample.k // _AT_ONCE)):
            running, anything = self._running(elements), np.tile([-np.inf, np.inf], len(elements))
            totals.append(self._replay(elements, running, anything, merge, splits)[1])
            sums.append(running[:, -1].copy())
        return np.concatenate(totals, 1), np.concatenate(sums)

    def _misses(self, totals: Array, elements: Indices) -> Array:
        """For each split, how far the result is from its likeliest totals, and from all of them."""
        least, likeliest, greatest = np.sort(totals * self.sample.alpha, 2).transpose(2, 0, 1)
        low, high = self.reading[elements].T
        outside = np.maximum(np.maximum(least - high, low - greatest), 0)
        left = np.abs(likeliest - likeliest.clip(low, high)) + len(elements) * outside
        misses: Array = (left / self.sample.scale[elements]).sum(1)
        return misses


def _describe(plan: Plan, k: int, format: Format) -> Detail:
    is_short = not plan.dealt and plan.width in _STEPS and plan.splits(k) > 2
    if is_short and plan.merge == "serial":
        terms = "term" if plan.width == 1 else f"{plan.width} terms"
        return Detail(Label.NARROW_SUMS, f"the accumulator was {format}, rounded every {terms}")
    if plan.width == 1 and not plan.dealt:
        return Detail(Label.ROUNDED_PRODUCTS, f"each was rounded to {format} before the sum")
    text = f"{plan.splits(k)} slices of K merged in {format} give this result"
    return Detail(Label.NARROW_SUMS, text)


def _of_this_size(sample: Sample, format: Format, usual: bool) -> Iterator[Summation]:
    """For a split that no replay gives. Each rounding adds step^2 / 12 to the variance."""
    if (evidence := _coarseness(sample)) < THRESHOLD and not usual:
        return
    blocks, size = sample.blocks, abs(sample.alpha)
    magnitudes = sample.pick(block_sums(sample.a.abs(), sample.b.abs(), BLOCKS)) * size
    squares = sample.pick(block_sums(sample.a.square(), sample.b.square(), BLOCKS)) * size**2
    terms = np.nan_to_num(magnitudes**2 / squares)  # those of any size, in each block
    done = np.linspace(0, 1, 2 * BLOCKS + 1)[1::2, None]
    in_order = np.sqrt((blocks.cumsum(0) - blocks / 2) ** 2 + squares / 4)
    detail = Detail(Label.NARROW_SUMS, f"the errors are those of partial sums in {format}")

    def variance(sizes: Array, added: Array) -> Array:
        """With a binade's mean step, since a size is only typical. None errs more than it adds."""
        steps = np.maximum(1.5 * format.unit_roundoff * sizes, format.smallest_subnormal)
        least: Array = np.minimum(steps**2 / 12, added**2)
        return least

    for slices in sorted({min(each, sample.k) for each in _LADDER}):
        pooled = max(BLOCKS // slices, 1)  # blocks in a slice
        sums, spreads = (
            np.add.reduceat(x, range(0, BLOCKS, pooled)).repeat(pooled, 0)[:BLOCKS]
            for x in (blocks, squares)
        )
        counts = np.minimum(slices / BLOCKS, 2 * terms)  # slices in a block
        parts = np.sqrt((sums / np.maximum(counts, 1)) ** 2 + spreads / np.maximum(counts, 1))
        # In any order the total heads straight for its end, and strays as far as the slices differ.
        unalike = np.maximum((counts * parts**2).sum(0) - sample.sums**2 / slices, 0)
        any_order = np.sqrt((done * sample.sums) ** 2 + done * (1 - done) * unalike)
        own, least = variance(parts, parts), np.maximum(np.abs(sample.addend), parts)
        serial = [own + variance(np.maximum(path, least), parts) for path in (in_order, any_order)]
        for variances in [own, *serial][slices > _MOST_SLICES :]:
            yield Summation(
                detail=detail,
                usual=slices <= _MOST_SLICES,
                choices=math.log(3 * len(_LADDER)),
                size=np.sqrt((counts * variances).sum(0)) / sample.scale,
                evidence=evidence,
            )


def _coarseness(sample: Sample) -> float:
    """The evidence for narrow slices in the result's last bits, which their sum leaves at zero."""
    # Full-width sums that cancel leave zeros too, and so do coarse terms.
    steps = np.maximum(step_of(sample.result, sample.format), step_of(sample.scale, FP32))
    units = np.abs(np.rint([sample.result / steps, sample.truth / steps])).astype(np.int64)
    zeros, true_zeros = np.log2(np.maximum(units & -units, 1))
    # By chance t zeros come once in 2^(t + 1). From narrow slices, any count is as likely.
    odds = (zeros + 1 - np.maximum(true_zeros - 1, 0)) * math.log(2)
    odds -= math.log(sample.format.precision)
    return max(float(sample.weights @ (odds * (units[0] > 0))), 0)

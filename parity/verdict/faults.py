"""Rules that name a fault: a part of the sum is missing, or was counted twice."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from parity.core.labels import Detail, Label
from parity.verdict import narrower
from parity.verdict.flushing import flushing_fits_better
from parity.verdict.patterns import common_factor
from parity.verdict.rounding import Inquiry
from parity.verdict.sample import Array, Sample, rms
from parity.verdict.scan import MIN_FOR_STATISTICS

_END_ELEMENTS = 64  # on which every tail and head of K is tried
_SHORT_TAIL, _TIPPING_ELEMENTS = 128, 1024  # a tail is usually less than one block of a kernel
_ODDS = 10  # e^10 is over 20,000 to 1, on top of the odds against the best of many runs
_TOO_QUIET = 0.02  # of a typical term; healthy noise this small cannot be a missing one
_MIN_TO_ACCUSE = 8  # elements; in fewer, some run can mimic the bias of healthy sums
_MIN_INEXACT = 4  # of them; some run always explains one or two that were tipped
# What a run must gain in each element if it leaves other errors, which could be mimicking it.
_GAIN_PER_ELEMENT = 0.1
# The least share of a run's sum that is no mere bias. With less, truncation could mimic it.
_OWN_SCATTER = 0.05
_LEFT_BY_CHOICE = 1 / 16  # of the noise; the nearer of two values removes some of any error
_UNRELATED = 1 / 2  # of the scale; leaving out all of K brings any misplaced result this near
_ALIKE = 1 / 500  # sums that differ by a smaller share, as in a ramp, are truncated alike


class _Run(NamedTuple):
    """Consecutive values of k whose terms were lost (`sign` -1) or counted twice (+1)."""

    sign: int
    start: int
    stop: int


def dropped_addend(inquiry: Inquiry) -> Detail | None:
    """Rule: the product alone fits, and the addend is too large to have been rounded away."""
    sample, plain = inquiry.sample, inquiry.plain
    visible = np.abs(sample.scaled(sample.addend)) > 2 * sample.half_step
    if not visible.any():
        return None
    missing = (sample.truth - sample.result)[visible] / sample.addend[visible]
    if np.median(missing) <= 0.5:
        return None
    values = sample.truth - sample.addend
    fit = inquiry.fit(values)
    if not plain.healthy and fit.healthy and fit.noise < plain.noise / 2:
        return Detail(Label.DROPPED_ADDEND, "the result lacks it")
    if _explains_a_part(inquiry, values, _gain(inquiry, values)):
        return Detail(Label.DROPPED_ADDEND, "the result lacks it" + _caveat(inquiry, values))
    return None


def addend_dropped_in_part(inquiry: Inquiry) -> Detail | None:
    """Rule: each element fits either the whole or the product alone, and many only the latter."""
    sample = inquiry.sample
    if not sample.addend.any():
        return None
    alone = sample.truth - sample.addend
    lacks = np.abs(sample.result - alone) < np.abs(sample.result - sample.truth)
    values = np.where(lacks, alone, sample.truth)
    fit = inquiry.fit(values)
    if not fit.healthy or fit.noise >= _LEFT_BY_CHOICE * inquiry.plain.noise:
        return None
    # Flushing too can take a subnormal addend, or leave a zero.
    normal = np.abs(sample.addend) >= sample.format.smallest_normal * max(1, abs(sample.wide.beta))
    telling = lacks & normal & (sample.result != 0)
    if len(np.unique(sample.result[telling])) < _MIN_TO_ACCUSE:
        return None
    return Detail(Label.DROPPED_ADDEND, "part of the result lacks it")


def lost_or_repeated_terms(inquiry: Inquiry) -> Detail | None:
    """Rule: leaving out or doubling one run of k explains the errors far better than chance."""
    sample, plain = inquiry.sample, inquiry.plain
    typical = rms(sample.scaled(sample.magnitude / np.maximum(sample.terms, 1)))
    hopeless = plain.noise < _TOO_QUIET * typical or sample.distinct < _MIN_TO_ACCUSE
    if not sample.wide.k or (plain.healthy and hopeless):
        return None
    tried = {
        run: sample.truth + run.sign * sample.sum_over(run.start, run.stop)
        for run in _likeliest_runs(inquiry)
    }
    gains = {run: _gain(inquiry, tried[run]) - _odds_against(run, sample.wide.k) for run in tried}
    run = max(gains, key=lambda each: gains[each])
    if gains[run] <= _ODDS or not _is_believable(inquiry, tried[run], gains[run]):
        return None
    span = f"from about {run.start} to" if run.stop - run.start > 1 else "at about"
    ks, caveat = f"k {span} {run.stop - 1}", _caveat(inquiry, tried[run])
    if run.sign < 0:
        return Detail(Label.DROPPED_TERMS, f"the sum lacks {ks}{caveat}")
    return Detail(Label.REPEATED_TERMS, f"the sum counts {ks} twice{caveat}")


def _caveat(inquiry: Inquiry, values: Array) -> str:
    return "" if inquiry.fit(values).healthy else ", or so it seems, since other errors remain"


def _is_believable(inquiry: Inquiry, values: Array, gain: float) -> bool:
    sample, plain, fit = inquiry.sample, inquiry.plain, inquiry.fit(values)
    if plain.healthy:  # the result passes without it, so it must be beyond doubt
        if np.count_nonzero(plain.errors) < _MIN_INEXACT:
            return False
        # In a few elements, some run mimics a part of any large bias. It must leave none.
        if sample.distinct < MIN_FOR_STATISTICS and fit.noise > rms(inquiry.walk):
            return False
        # A few elements get a bias only in step with their sums. Where those cancel, it is in step
        # with their paths.
        path = sample.scaled(sample.ramp)
        scatter = plain.errors - path * (path @ plain.errors) / max(float(path @ path), 1e-300)
        if rms(fit.residuals) >= rms(scatter):
            return False
        change = sample.scaled(values - sample.truth)
        if gain * _share_unalike(sample, values) <= _ODDS:
            return False
        own = rms(change - sample.bias(change)) > _OWN_SCATTER * rms(change)
        return own and fit.healthy and rms(fit.residuals) < rms(plain.residuals) / 2
    if fit.healthy and not fit.remainder.is_noisy():
        return True
    if sample.distinct < MIN_FOR_STATISTICS or inquiry.probed:
        return False
    # Losing all of K explains a part of any change of sign.
    return _explains_a_part(inquiry, values, gain) and not common_factor(inquiry)


def _explains_a_part(inquiry: Inquiry, values: Array, gain: float) -> bool:
    """Whether a fault may be named though it leaves other errors.

    Not if a replay of flushing does better, since that too takes whole terms and addends. Nor
    if the result came from a narrower call, in which the fault is then looked for.
    """
    sample = inquiry.sample
    if rms(sample.scaled(sample.result - values)) > _UNRELATED or any(narrower.calls(inquiry)):
        return False
    enough = _ODDS + _GAIN_PER_ELEMENT * sample.distinct
    return gain > enough and not flushing_fits_better(inquiry, values)


def _share_unalike(sample: Sample, values: Array) -> float:
    """The share of elements left, if those alike in their sum and in its change count once."""
    fractions, exponents = np.frexp([sample.truth, values - sample.truth])
    kinds = np.unique(np.vstack([np.round(fractions / _ALIKE), exponents]), axis=1).shape[1]
    return min(1.0, int(kinds) / sample.distinct)


def _gain(inquiry: Inquiry, values: Array) -> float:
    """How much less surprising these values make the result than the truth does.

    Both may have a bias added, since truncation can cause one.
    """
    sample, biased = inquiry.sample, inquiry.biased
    rivals = sample.truth, biased(sample.truth, sample.result), biased(sample.truth, values)
    own = values, biased(values, sample.result)
    return min(map(sample.surprise, rivals)) - min(map(sample.surprise, own))


def _odds_against(run: _Run, k: int) -> float:
    """The logarithm of how many runs as simple as this one could have matched by chance."""
    places = 2 if run.start == 0 or run.stop == k else k
    return math.log(2 * places * (run.stop - run.start))


def _likeliest_runs(inquiry: Inquiry) -> Iterator[_Run]:
    yield from _likeliest_ends(inquiry.sample)
    yield from _likeliest_middles(inquiry)
    if inquiry.sample.narrow_output and not inquiry.sample.wanders:
        yield _likeliest_short_tail(inquiry.sample)


def _likeliest_short_tail(sample: Sample) -> _Run:
    """A tail that is less than the output's step tips only a few elements, so many are needed."""
    elements, k = sample.evenly(_TIPPING_ELEMENTS), sample.wide.k
    last = sample.terms_of(elements, slice(-_SHORT_TAIL, None)).flip(1).cumsum(1).cpu().numpy()
    errors = sample.scaled(sample.result - sample.truth)[elements, None]
    left = errors + last * sample.wide.alpha / sample.scale[elements, None]
    gaps = np.maximum(np.abs(left) - sample.half_step[elements, None], 0)
    return _Run(-1, k - 1 - int(np.argmin(gaps.sum(0))), k)


def _likeliest_ends(sample: Sample) -> Iterator[_Run]:
    """The tail and the head of K that leave the least squared error, when lost and when doubled."""
    elements, k = sample.evenly(_END_ELEMENTS), sample.wide.k
    heads = sample.running_sums(elements)
    heads *= sample.wide.alpha / sample.scale[elements, None]
    errors, whole = sample.scaled(sample.result - sample.truth)[elements], heads[:, -1]
    energy, along_errors, along_whole = (
        np.einsum("ek,ek->k", heads, heads),
        errors @ heads,
        whole @ heads,
    )
    for sign in (-1, 1):
        yield _Run(sign, 0, 1 + int(np.argmin((energy - 2 * sign * along_errors)[1:])))
        # A tail is the whole less a head.
        left = energy + 2 * (sign * along_errors - along_whole)
        yield _Run(sign, int(np.argmin(left[:-1])), k)


def _likeliest_middles(inquiry: Inquiry) -> Iterator[_Run]:
    """Scores each k by the squared error that it would remove, and takes the best run of them."""
    sample, plain, wide = inquiry.sample, inquiry.plain, inquiry.sample.wide
    a, b = wide.a.nan_to_num(0.0, 0.0, 0.0) * wide.alpha, wide.b.nan_to_num(0.0, 0.0, 0.0)
    table = np.zeros((2, math.prod(wide.shape)))
    # A bias is left out, unless it is the terms' own absence that shrinks the sums.
    errors = plain.residuals if plain.healthy else plain.errors
    table[:, sample.kept] = errors / sample.scale, sample.scale**-2.0
    weighted, weights = torch.from_numpy(table).to(a.device).view(2, *wide.shape)
    overlap = (a * torch.bmm(weighted, b.mT)).sum((0, 1)).cpu().numpy()
    energy = (a.square() * torch.bmm(weights, b.square().mT)).sum((0, 1)).cpu().numpy()
    for sign in (-1, 1):
        totals = np.concatenate([[0], np.nan_to_num(2 * sign * overlap - energy).cumsum()])
        stop = 1 + int(np.argmax(totals[1:] - np.minimum.accumulate(totals[:-1])))
        yield _Run(sign, int(np.argmin(totals[:stop])), stop)

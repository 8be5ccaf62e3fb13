"""Rules for FP8 sums. In *fast accumulation*, they stay in the tensor core for too long."""

import math

import numpy as np

from parity.core.labels import NO_DETAIL, Detail, Label
from parity.verdict.one_scale import one_wrong_scale
from parity.verdict.rounding import Inquiry
from parity.verdict.sample import Array, Indices, rms
from parity.verdict.scan import MIN_FOR_STATISTICS
from parity.verdict.steps import Cuts, Steps

_MOST_SLICES = 32  # of K; with more, each is hardly longer than a promoted run
_GRAINS = (32, 64, 128, 256)  # libraries end their slices on a multiple of one of these
_INTERVALS = (256, 512, 1024, 2048, 4096)  # between the promotions of a kernel that makes few
_FIRST_LOOK = 3  # elements; nearly every replay that does not fit is turned down by so many
_ODDS = 7  # e^7 is 1,000 to 1: needed to accuse a result that passes as rounding
_ELEMENTS, _WORST = 256, 16  # on which the size of the errors is compared
_SIZE_RATIO = 1.5  # either way; the runs that are tried differ by less in the size of their errors


def promoted_sums(inquiry: Inquiry) -> Detail | None:
    """Rule: FP8 sums with the usual promotion, replayed, give the result."""
    sample = inquiry.sample
    if inquiry.steps is None or not inquiry.plain.healthy:
        return None
    left = np.abs(sample.scaled(sample.result - sample.truth) - inquiry.promoted.error)
    return NO_DETAIL if (left <= sample.half_step + inquiry.walk).all() else None


def replayed_accumulation(inquiry: Inquiry) -> Detail | None:
    """Rule: runs of k that are longer than promotion allows, replayed, give the result."""
    if inquiry.steps is None:
        return None
    slack = inquiry.sample.half_step + inquiry.walk
    if (found := _replay_runs(inquiry, inquiry.steps, slack)) or not inquiry.second_rounding.any():
        return found
    return _replay_runs(inquiry, inquiry.steps, slack + inquiry.second_rounding)


def _replay_runs(inquiry: Inquiry, steps: Steps, slack: Array) -> Detail | None:
    """`slack` is how far each element may be from a replay that gives it."""
    sample, promoted = inquiry.sample, inquiry.promoted
    errors = sample.scaled(sample.result - sample.truth)
    unexplained = np.minimum(np.abs(errors), np.abs(errors - promoted.error))
    if (np.abs(errors) <= slack).all() or (np.abs(errors - promoted.error) <= slack).all():
        return None

    def left_over(elements: Indices, width: int, promotion: int) -> Array | None:
        left: Array = np.abs(errors[elements] - steps.replay(elements, width, promotion).error)
        return left if (left <= slack[elements]).all() else None

    telling, every = sample.telling(unexplained - slack), np.arange(sample.size)
    widths = _widths(inquiry)
    for width in widths:
        if any(left_over(some, width, width) is None for some in (telling[:_FIRST_LOOK], telling)):
            continue
        if (left := left_over(every, width, width)) is None:
            continue
        if left_over(every, width, sample.product.arithmetic.promotion) is not None:
            return None  # the same slices give it with promotion too
        # An element that only this replay explains would be tipped by chance half of the time.
        ratios = np.maximum((unexplained + slack) / (left + slack), 2)
        odds = np.log(ratios[unexplained > slack]).sum() * sample.distinct / sample.size
        if not inquiry.plain.healthy or odds > math.log(len(widths)) + _ODDS:
            runs = "all of K" if width == sample.wide.k else f"{width:,} values of k at a time"
            return Detail(Label.FAST_ACCUMULATION, f"the tensor core summed {runs}")
    return None


def accumulation_of_this_size(inquiry: Inquiry) -> Detail | None:
    """Rule: the errors are past promotion's, and have the size and the bias of longer runs."""
    sample, steps, plain = inquiry.sample, inquiry.steps, inquiry.plain
    many = sample.distinct >= MIN_FOR_STATISTICS
    if steps is None or not (many or inquiry.probed):
        return None
    allowed = np.hypot(inquiry.usual, inquiry.second_rounding / 2) ** 2
    if plain.healthy and not (many and sample.surely_above(plain.excess, allowed.mean(), sigmas=3)):
        return None
    even = sample.evenly(_ELEMENTS)
    elements = np.concatenate([even, np.argsort(-plain.gaps)[:_WORST]])
    width = sample.wide.k
    while width > sample.product.arithmetic.promotion:
        cuts = steps.replay(elements, width, width)
        if np.array_equal(cuts.error, inquiry.promoted.error[elements]):
            return None  # each run ends where a scale changes, so none can be longer
        most = cuts.most + (inquiry.limit + inquiry.second_rounding)[elements]
        if (plain.gaps[elements] <= most).all() and (not many or _is_alike(inquiry, cuts, even)):
            bits = -math.log2(max(plain.noise, sample.unit))
            text = f"about {bits:.0f} bits were kept, as by sums that are seldom promoted"
            # Under a 16-bit output, one wrong scale can give errors of this size too.
            return one_wrong_scale(inquiry) or Detail(Label.FAST_ACCUMULATION, text)
        width = width // 2 // _GRAINS[0] * _GRAINS[0]
    return None


def _is_alike(inquiry: Inquiry, cuts: Cuts, even: Indices) -> bool:
    """In size, and also without the part that a mere change of scale would give."""
    sample, expected = inquiry.sample, cuts.error[: len(even)]
    sums, errors = sample.truth - sample.addend, sample.scaled(sample.result - sample.truth)
    if np.median(np.abs(errors[even])) < np.median(np.abs(expected)) / _SIZE_RATIO:
        return False  # they lie in a few elements, and longer runs would touch them all
    along = sample.scaled(sums)[even]
    slope, expected_slope = (each @ along / (along @ along) for each in (errors[even], expected))
    pairs = (
        (inquiry.plain.excess, expected),
        (inquiry.fit(sample.truth + slope * sums).excess, expected - expected_slope * along),
    )
    ratios = [math.sqrt(excess[even].mean()) / np.float64(rms(own)) for excess, own in pairs]
    return all(1 / _SIZE_RATIO <= ratio <= _SIZE_RATIO for ratio in ratios)


def _widths(inquiry: Inquiry) -> list[int]:
    """The lengths of run to try, longest first. A slice of K starts from zero, as a run does."""
    k, promotion = inquiry.sample.wide.k, inquiry.sample.product.arithmetic.promotion
    counts = range(2, _MOST_SLICES + 1)
    widths = {-(-(k // count) // grain) * grain for count in counts for grain in _GRAINS}
    return sorted({each for each in (*widths, *_INTERVALS, k) if promotion < each <= k})[::-1]

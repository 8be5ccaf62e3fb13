"""Rules for errors that are small enough for rounding, but have a pattern that no rounding has.

They matter where a sum climbs far from zero, and most of all where it then cancels. Rounding's
worst case can there be larger than the result.
"""

import math

import numpy as np

from parity.core.labels import Detail, Label
from parity.verdict.cancelled import GROSS
from parity.verdict.rounding import CLIMBING, Inquiry, cuts_from, tensor_core_truncation
from parity.verdict.sample import Array, Indices, Sample, step_of
from parity.verdict.scan import MIN_FOR_STATISTICS

_MOST = 0.7  # of the elements; about those within one standard deviation
_STANDS_OUT = 6  # times that, which no normal error in a sample reaches
_REPLAYED = 8  # elements
_WITNESSES = 32  # elements, which show how much of the possible truncation there was
_LEFT_BY_FACTOR = 1 / 3  # of the errors; a factor that fits only by chance leaves nearly all
_SIGMAS = 8  # standard errors; more than normal errors need, since both sizes are medians
# A GPU may split K in only some tiles, and the rest then show all of its truncation. That is at
# most one cut for each term, and one more for every four.
_UNSPLIT = 1.25
_LONE = Detail(Label.LARGE_ERRORS, "a few elements err far more than the rest")


def common_factor(inquiry: Inquiry) -> Detail | None:
    """Rule: every sum is off by one factor, further from 1 than truncation can take it.

    Truncation can take more than is left of a sum that cancels. But its loss follows the running
    sum and the magnitude, and not the small part that is left.
    """
    sample, plain = inquiry.sample, inquiry.plain
    if sample.distinct < MIN_FOR_STATISTICS or not np.median(plain.gaps):
        return None
    errors, product = sample.scaled(sample.result - sample.truth), sample.truth - sample.addend
    trends = sample.scaled(np.array([sample.ramp, sample.magnitude, product]))
    (_, without), ((*_, change), left) = regress(trends[:2], errors), regress(trends, errors)
    if abs(change) <= inquiry.limit.max():
        return None
    # A gross factor may err less than the sums' own noise, and still be sure in so many elements.
    own = regress(trends[:2], trends[2])[1]
    sure = abs(change) > GROSS and abs(change) * own * math.sqrt(sample.distinct) > _SIGMAS * left
    if not (sure or left < _LEFT_BY_FACTOR * without):
        return None
    # Narrow sums can shrink a result too, but they leave other errors.
    if not (plain.healthy or inquiry.fit(sample.truth + change * product).healthy):
        return None
    return Detail(Label.LARGE_ERRORS, f"the product is {1 + change:.3g} times what it should be")


def regress(trends: Array, errors: Array) -> tuple[Array, float]:
    """The slope on each trend, and the median of the errors that are left."""
    slopes = np.linalg.lstsq(trends.T, errors, rcond=1e-9)[0].astype(np.float64)
    return slopes, float(np.median(np.abs(errors - slopes @ trends)))


def lone_errors(inquiry: Inquiry) -> Detail | None:
    """Rule: a few sums that climb err far more than the rest.

    Rounding's worst case is wide for such sums, but only truncation and like terms come near it.
    The first pulls sums and terms toward zero, and a replay shows the second.
    """
    sample, plain = inquiry.sample, inquiry.plain
    if sample.wanders or sample.distinct < MIN_FOR_STATISTICS or not plain.healthy:
        return None
    least, outward = _least_to_stand_out(inquiry), plain.residuals * np.sign(sample.ramp)
    overshoot, shortfall = np.minimum(plain.gaps, outward), np.minimum(plain.gaps, -outward)
    climbs = sample.spread < CLIMBING * sample.scale
    over = np.flatnonzero(climbs & (overshoot > least))
    over = over[np.argsort(-overshoot[over])[:_WITNESSES]]
    over = over[overshoot[over] > least[over] + _pushed_out_by_cut_terms(sample, over)]
    short = np.flatnonzero(climbs & (shortfall > least + tensor_core_truncation(sample)))
    if _is_past_like_terms(sample, over, overshoot) or (
        _is_past_like_terms(sample, short, shortfall) and _is_past_truncation(inquiry, short)
    ):
        return _LONE
    return None


def lone_truncation(inquiry: Inquiry) -> Detail | None:
    """Rule: a few errors need truncated sums to explain them, but the other elements show none."""
    sample, gaps = inquiry.sample, inquiry.plain.gaps
    if sample.distinct < MIN_FOR_STATISTICS or (gaps > inquiry.limit).any():
        return None
    lone = np.flatnonzero(gaps > _least_to_stand_out(inquiry) + tensor_core_truncation(sample))
    if _is_past_like_terms(sample, lone, gaps) and _is_past_truncation(inquiry, lone):
        return _LONE
    return None


def _least_to_stand_out(inquiry: Inquiry) -> Array:
    # What most elements stay under. An error under the output's step may hide in any of them.
    usual = np.quantile(inquiry.plain.gaps, _MOST) + inquiry.sample.half_step
    least: Array = np.maximum(_STANDS_OUT * usual, 2 * inquiry.walk + inquiry.second_rounding)
    return least + inquiry.promoted.most


def _is_past_like_terms(sample: Sample, lone: Indices, errors: Array) -> bool:
    """Whether one of these elements errs far more than sums that are rounded in order of k."""
    if not lone.size:
        return False
    elements = np.concatenate([lone[:_REPLAYED], sample.evenly(_REPLAYED)])
    terms = sample.terms_of(elements).cpu().numpy()
    in_order = np.add.accumulate(terms.astype(sample.accumulator.long_name), 1)[:, -1]
    replayed = np.abs((in_order - terms.sum(1)) * sample.wide.alpha) / sample.scale[elements]
    return bool(errors[lone].max() > _STANDS_OUT * replayed.max())


def _is_past_truncation(inquiry: Inquiry, lone: Indices) -> bool:
    """Whether these elements lost more than their own truncation takes, while most lost little."""
    sample, gaps = inquiry.sample, inquiry.plain.gaps
    worst, others = lone[np.argsort(-gaps[lone])[:_REPLAYED]], sample.evenly(_WITNESSES)
    # Cuts of either sign may cancel. They are taken to do so in the others, but not in the worst.
    shown = (gaps + sample.half_step)[others] / np.abs(_cuts(sample, others).sum(1))
    usual = np.quantile(shown, _MOST, method="higher")
    allowed = max(_STANDS_OUT * usual, _UNSPLIT) * np.abs(_cuts(sample, worst)).sum(1)
    return bool((gaps[worst] > allowed).any())


def _pushed_out_by_cut_terms(sample: Sample, elements: Indices) -> Array:
    """A tensor core cuts each term toward zero, so terms that oppose a sum leave it too large."""
    if not elements.size:
        return np.zeros(0)
    running, terms = sample.running_sums(elements)[:, 1:], sample.terms_of(elements).cpu().numpy()
    lost = np.fmod(terms, step_of(running, sample.accumulator)).sum(1) * sample.wide.alpha
    outward: Array = -lost * np.sign(sample.ramp[elements]) / sample.scale[elements]
    return np.maximum(outward, 0)


def _cuts(sample: Sample, elements: Indices) -> Array:
    """What truncation takes at each term of these sums, in units of the scale."""
    running, terms = sample.running_sums(elements)[:, 1:], sample.terms_of(elements).cpu().numpy()
    cuts = cuts_from(terms, running, sample.accumulator)
    scaled: Array = cuts * sample.wide.alpha / sample.scale[elements, None]
    return scaled

"""What sums at full width can do to a sample, in any order, rounded or truncated."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from parity.core.formats import FP32, FP64, Format
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.verdict.cancelled import Remainder, shows_one_rounding
from parity.verdict.sample import Array, Sample, rms, round_to, step_of
from parity.verdict.scan import MIN_FOR_STATISTICS, last_roundings
from parity.verdict.steps import Cuts, Steps

# Orders that take one sign first are noisier than this at long K, but so are 16-bit partial sums.
# By output format, it is as near to their mildest form as that format's rounding lets us see.
_ANY_ORDER_CAP = {"fp64": 8e-5, "fp32": 8e-5, "fp16": 4e-5, "bf16": 3e-4}
CLIMBING = 0.25  # a sum climbs if its spread is under this share of its scale
CURVED_TO = 6.5  # further from zero, even a rough GELU gives just x or 0
_SIGMAS_BY_MODEL = 5  # passed by chance once in millions, if errors scatter as expected
_SIGMAS_AS_SEEN = 3  # fewer will do by their own scatter, since the expected level is generous
_LEFT_UNMATCHED = 1 / 8  # of the inexact elements; the sums' own errors tip a few
_TERMS_PER_UNIT = 4  # a tensor core's truncation shrinks a sum by at most a unit for so many
# Of an error. That of truncation is a plain bias, which a fault comes near more easily.
_LEFT_BY_ROUNDED, _LEFT_BY_TRUNCATED = 1 / 4, 1 / 16
_SORTED_ELEMENTS = 8  # sorting is slow, and a replay of so many does not match by chance


@dataclass(frozen=True, slots=True)
class Fit:
    """A result against the exact values of one account of what was computed."""

    errors: Array  # from those values, correctly rounded
    residuals: Array  # what is left of them after any bias that truncation could cause
    gaps: Array  # the least error before the last rounding
    excess: Array  # an estimate of its square
    noise: float  # its root mean square
    remainder: Remainder
    healthy: bool  # full-width sums can cause these errors


class Inquiry:
    """What each rule is given."""

    def __init__(
        self, sample: Sample, *, probed: bool, beyond_bound: bool = False, doubt: float = 0.0
    ) -> None:
        """`doubt` is the share by which a value that was read from its GELU may be off."""
        self.sample, self.probed, self._beyond_bound = sample, probed, beyond_bound
        self.doubt = doubt
        # FP8 sums lose a little in every step, even when they are promoted as often as is usual.
        self.steps, self.promoted = None, Cuts(np.zeros(sample.size), np.zeros(sample.size))
        if (promotion := sample.product.arithmetic.promotion) and sample.wide.k:
            self.steps = Steps(sample)
            self.promoted = self.steps.replay(np.arange(sample.size), sample.wide.k, promotion)
        misread = doubt * sample.scaled(np.minimum(np.abs(sample.truth), CURVED_TO))
        self.limit = _worst_case(sample) + self.promoted.most + misread
        # Errors of rounding to nearest add up as a random walk. This is about six of its
        # standard deviations.
        self.walk = sample.unit * (2 * np.sqrt(sample.terms) + 4)
        self.usual = _usual_noise(sample, self.walk) + self.promoted.usual + misread / 4
        self.second_rounding = _second_rounding(sample)
        if self.second_rounding.any() and not doubt and shows_one_rounding(sample):
            self.second_rounding = np.zeros(sample.size)
        self._elsewhere = self.second_rounding + self.promoted.most + misread

    @cached_property
    def plain(self) -> Fit:
        """The result against the product that was asked for."""
        fit = self.fit(self.sample.truth)
        unfit = fit.healthy and (self._beyond_bound or fit.remainder.is_unfit(self.walk))
        return replace(fit, healthy=False) if unfit else fit

    @cached_property
    def rounded_once(self) -> bool:
        """Whether the result is healthy with no allowance for a second rounding."""
        if not self.plain.healthy or not self.second_rounding.any():
            return self.plain.healthy
        return self.fit(self.sample.truth, rounded_twice=False).healthy

    @cached_property
    def innocent(self) -> Fit:
        """The best fit that needs no loss of precision. An accusation must improve on it."""
        if not self.plain.healthy:
            return self.plain
        sample = self.sample
        accounts = sample.truth, self.biased(sample.truth, sample.result), self.in_separate_steps
        best = min(accounts, key=sample.surprise)
        return self.plain if best is sample.truth else self.fit(best)

    @cached_property
    def in_separate_steps(self) -> Array:
        """The likeliest values, if the product was rounded before alpha or the addend."""
        return min(_rounded_twice(self.sample), key=self.mismatches, default=self.sample.truth)

    def mismatches(self, values: Array) -> int:
        return int(np.count_nonzero(round_to(values, self.sample.format) != self.sample.result))

    def biased(self, values: Array, toward: Array) -> Array:
        """These values, moved as near to the others as truncation could move them."""
        sample = self.sample
        bias = sample.bias(sample.scaled(toward - values))
        most = self.limit + sample.unit * sample.terms * sample.magnitude / sample.scale
        moved: Array = values + np.clip(bias, -most, most) * sample.scale
        return moved

    def fit(self, values: Array, *, rounded_twice: bool = True) -> Fit:
        sample = self.sample
        rounded = round_to(values, sample.format)
        errors = sample.scaled(sample.result - rounded)
        distance = np.abs(sample.scaled(sample.result - values))
        gaps = np.maximum(distance - sample.half_step, 0)
        # The squared error beyond the correctly rounded result's estimates that before rounding.
        excess = np.maximum(distance**2 - sample.scaled(rounded - values) ** 2, 0)
        bias = sample.bias(errors)

        slack = self.second_rounding * rounded_twice
        healthy = bool((gaps <= self.limit + slack + _sorted_truncation(sample, errors)).all())
        if healthy and sample.distinct >= MIN_FOR_STATISTICS:
            healthy = not self._is_noisier(excess, errors, bias, slack)
        remainder = Remainder(sample, errors, gaps, self._elsewhere)
        healthy = healthy and not remainder.is_past_truncation()
        noise = math.sqrt(excess.mean())
        return Fit(errors, errors - bias, gaps, excess, noise, remainder, healthy)

    def _is_noisier(self, excess: Array, errors: Array, bias: Array, slack: Array) -> bool:
        """Whether these squared errors are surely larger than rounding would make them."""
        sample = self.sample
        # A regression explains some of any error. Only the rest of the bias is real.
        by_chance = rms(errors - bias) ** 2 * len(sample.features) / sample.distinct
        real = 1 - by_chance / rms(bias) ** 2 if rms(bias) ** 2 > by_chance else 0
        # The bias counts twice: once for itself, and once for its scatter between elements.
        expected = self.usual**2 + (slack / 2) ** 2 + 2 * real * bias**2
        # A small error shows only where it tips the last rounding, so its square is a noisy count.
        tips = 2 * sample.half_step * np.sqrt(expected)
        deviation = math.sqrt(np.mean(2 * expected * (expected + tips)) / sample.distinct)
        one_tip = 2 * tips.max() / sample.distinct
        most = expected.mean() + _SIGMAS_BY_MODEL * deviation + one_tip
        return excess.mean() > most or sample.surely_above(excess, expected.mean(), _SIGMAS_AS_SEEN)


def rounded_twice(inquiry: Inquiry) -> Detail | None:
    """Rule: rounding the product before alpha or the addend gives nearly every bit."""
    if not inquiry.second_rounding.any():
        return None
    left = inquiry.mismatches(inquiry.in_separate_steps)
    explained = left < _LEFT_UNMATCHED * inquiry.mismatches(inquiry.sample.truth)
    return full_width_sums(inquiry) if explained else None


def full_width_sums(inquiry: Inquiry) -> Detail | None:
    """Rule: the errors are no larger than full-width sums make them."""
    if inquiry.rounded_once:
        return NO_DETAIL
    if inquiry.plain.healthy:
        return Detail(Label.ROUNDED_TWICE, "before and after alpha or the addend")
    return None


def sorted_sum(inquiry: Inquiry) -> Detail | None:
    """Rule: a sum in an unusual order gives the result. It can be as noisy as a narrow one."""
    sample, plain = inquiry.sample, inquiry.plain
    most = sample.unit * sample.wide.k * rms(sample.magnitude / sample.scale)
    if most < plain.noise or sample.accumulator == FP64:
        return None
    others = sample.evenly(_SORTED_ELEMENTS)
    elements = np.concatenate([others, np.argsort(plain.gaps)[-_SORTED_ELEMENTS:]])
    worst, rest = slice(len(others), None), slice(len(others))
    terms = sample.terms_of(elements).float().cpu().numpy()
    errors = np.abs(sample.scaled(sample.result - sample.truth))[elements]
    half_step = sample.half_step[elements]
    for order, ordered in _orders(terms):
        for sums, share in _sums_in_order(ordered):
            replayed = round_to(sums * sample.wide.alpha + sample.addend[elements], sample.format)
            left = np.abs(sample.result[elements] - replayed) / sample.scale[elements]
            # The replay must remove most of the large errors and half of the worst, and add none.
            if (
                np.median(left[worst]) < share * np.median(errors[worst])
                and left[-1] < errors[-1] / 2
                and np.median(left[rest]) <= np.median((errors + 2 * half_step)[rest])
            ):
                return Detail(Label.SORTED_SUM, f"the terms were added in order of {order}")
    return None


def _orders(terms: NDArray[np.float32]) -> Iterator[tuple[str, NDArray[np.float32]]]:
    for order, key in (("value", terms), ("size", np.abs(terms))):
        rising = np.take_along_axis(terms, key.argsort(1), 1)
        yield from ((order, rising), (order, rising[:, ::-1]))
    yield "falling k", terms[:, ::-1]


def _sums_in_order(terms: NDArray[np.float32]) -> Iterator[tuple[Array, float]]:
    """Rounded and then truncated, each with the share of an error that its replay may leave."""
    yield np.add.accumulate(terms, 1)[:, -1].astype(float), _LEFT_BY_ROUNDED
    running = terms.cumsum(1, float)
    yield running[:, -1] - cuts_from(terms.astype(float), running, FP32).sum(1), _LEFT_BY_TRUNCATED


def cuts_from(terms: Array, running: Array, accumulator: Format) -> Array:
    """What each term loses if the running sum is truncated after it."""
    signs = np.sign(running)
    cuts: Array = signs * np.mod(signs * terms, step_of(running, accumulator))
    return cuts


def truncated_sums(inquiry: Inquiry) -> Detail | None:
    """Rule: each error is one that truncating that element's own running sum can cause.

    Such errors are usually a plain bias. They are not where a few early terms make most of a sum.
    """
    sample, plain = inquiry.sample, inquiry.plain
    slack = inquiry.walk + inquiry.second_rounding
    if (plain.gaps > inquiry.limit + inquiry.second_rounding).any() or plain.remainder.is_noisy():
        return None
    elements = sample.telling(plain.gaps)
    running = sample.running_sums(elements) * sample.wide.alpha / sample.scale[elements, None]
    # A truncation moves the running sum toward zero, by up to two units of it.
    pulls = -2 * sample.unit * running * (np.diff(running, prepend=0) != 0)
    if plain.remainder.is_gross:  # only a tensor core, which may split K in some tiles, is believed
        pulls /= _TERMS_PER_UNIT
    down, up = np.minimum(pulls, 0).sum(1), np.maximum(pulls, 0).sum(1)
    errors = sample.scaled(sample.result - sample.truth)[elements]
    beyond = np.maximum(down - errors, errors - up)
    return NO_DETAIL if (beyond <= (sample.half_step + slack)[elements]).all() else None


def tensor_core_truncation(sample: Sample) -> Array:
    """The most by which it shrinks each sum, in units of the scale."""
    most: Array = sample.unit * sample.terms / _TERMS_PER_UNIT
    return most


def _worst_case(sample: Sample) -> Array:
    """The largest error of truncated sums whose running sum stays within twice the scale."""
    # A tensor core truncates each product, and the sum once for every four or more.
    roundings = 1.25 * sample.terms + last_roundings(sample.product)
    first_order = 2 * sample.unit * roundings
    underflow = sample.accumulator.smallest_subnormal * max(1.0, abs(sample.wide.alpha))
    limit: Array = 2 * first_order * (1 + first_order) + roundings * underflow / sample.scale
    return limit


def _usual_noise(sample: Sample, walk: Array) -> Array:
    """A generous root mean square for errors that are not a bias."""
    spread, steps = sample.spread / sample.scale, np.sqrt(sample.terms)
    # In an order that takes one sign first, the running sum averages a quarter of the magnitude.
    any_order = sample.unit * steps * (sample.magnitude / sample.scale) / 4
    any_order = np.minimum(any_order, _ANY_ORDER_CAP[sample.format.name] * spread)
    # A sum that climbs by like steps can round the same way every time.
    climb = sample.unit * sample.terms / 2 * np.maximum(1 - spread / CLIMBING, 0)
    noise: Array = np.maximum(walk, any_order) + climb
    return noise


def _sorted_truncation(sample: Sample, errors: Array) -> Array:
    """Truncated sums that take one sign first all err by one share of their magnitude.

    That share is read from the errors, so errors that differ in sign gain little from it.
    """
    magnitude = sample.magnitude / sample.scale
    seen = abs(errors @ magnitude) / max(magnitude @ magnitude, 1.0)
    most = sample.unit * sample.terms / (1 if sample.distinct >= MIN_FOR_STATISTICS else 4)
    allowed: Array = 2 * np.minimum(seen, most) * magnitude
    return allowed


def _rounded_twice(sample: Sample) -> Iterator[Array]:
    """What a framework gets if it scales and adds in separate steps, each in the output format."""
    if not sample.narrow_output or not sample.wide.has_epilogue:
        return
    addends = [sample.addend]
    if sample.wide.beta != 1:
        addends.append(round_to(sample.addend, sample.format))
    for product, addend in itertools.product(stored_products(sample), addends):
        yield product + addend


def stored_products(sample: Sample) -> list[Array]:
    """What the addend may be added to, if the product is stored before or after alpha."""
    alpha, format, scaled = sample.wide.alpha, sample.format, sample.truth - sample.addend
    if alpha in (0, 1):
        return [round_to(scaled, format)]
    rounded_first = alpha * round_to(scaled / alpha, format)
    return [round_to(scaled, format), scaled, rounded_first, round_to(rounded_first, format)]


def _second_rounding(sample: Sample) -> Array:
    """What rounding the product to the output format before alpha or the addend can add."""
    if not sample.narrow_output or not sample.wide.has_epilogue:
        return np.zeros(sample.size)
    # The product may be rounded before and after alpha, and the addend after beta.
    parts = 2 * np.abs(sample.truth - sample.addend) + np.abs(sample.addend)
    if abs(sample.wide.alpha) != 1:  # or alpha scales an operand, and so every term is rounded
        parts += np.minimum(sample.magnitude, 3 * sample.spread)
    subnormal = sample.format.smallest_subnormal * (1 + abs(sample.wide.alpha))
    slack: Array = (sample.format.unit_roundoff * parts + subnormal) / sample.scale
    return slack

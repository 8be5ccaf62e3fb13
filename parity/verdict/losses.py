"""Rules for losses of precision in the operands, the scalars and the output."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from parity.core.formats import BF16, FP16, FP32, Format
from parity.core.labels import Detail, Label
from parity.core.plan import TF32_ROUNDINGS
from parity.numerics.product import Product
from parity.numerics.reference import widen
from parity.numerics.tensors import cut_to_tf32, torch_dtype
from parity.verdict import flushing
from parity.verdict.rounding import Fit, Inquiry
from parity.verdict.sample import Array, Sample, rms, round_to
from parity.verdict.scan import MIN_FOR_STATISTICS

NARROWED = {FP32: Label.FP32_OPERANDS, BF16: Label.BF16_OPERANDS, FP16: Label.FP16_OPERANDS}
_TF32_NOISE = 1e-4, 2e-3  # it is 3e-4 if the operands are rounded, and 8e-4 if truncated
_MIN_TO_MATCH = 8  # elements; so many errors of random sign do not match closely by chance
_MIN_TIPPED = 16  # the same for elements that were tipped one step up or down
_MIN_TO_AVERAGE = 16  # elements; fewer can all be rounded toward zero by chance
_CLOSELY = 1 / 8  # the share of the noise that a close match leaves
_LEFT_OVER = 0.8  # the largest share of the residuals that a better account may leave
_VOTE_SIGMAS = 5  # a dozen accounts are tried on each of millions of results
_ODDS = 9  # e^9 is about 10,000 to 1, and few accounts are put to this test
_UNFELT = 2.0**-10  # of the accumulator's rounding; fp64's errors in a replay are far smaller
# A format whose range wipes out this share of the sums has not merely lost precision.
_WIPED_OUT = 0.25


class Account(NamedTuple):
    """What a backend may have computed in place of the product that it was given."""

    detail: Detail
    values: Array


def may_be_tf32(product: Product, noise: float) -> bool:
    return product.dtype == FP32 and _TF32_NOISE[0] < noise < _TF32_NOISE[1]


def may_hide_narrowed_scalar(product: Product, inexact: int) -> bool:
    """Beside a long sum, a narrowed beta makes almost no noise. It still tips some elements."""
    if inexact < _MIN_TO_MATCH or not product.has_epilogue or not product.narrow_output:
        return False
    scalars = np.array([product.alpha, product.beta], float)
    return not np.array_equal(round_to(scalars, product.out_dtype), scalars)


def plainly_tf32(inquiry: Inquiry) -> Detail | None:
    """Rule: the product of operands cut to TF32 fits clearly better than the true one.

    It is the commonest loss by far, and this much shows on a few hundred elements.
    """
    sample = inquiry.sample
    for detail, product in tf32_products(sample.product):
        fit = inquiry.fit(sample.evaluate(product))
        if fit.healthy and _fits_clearly_better(inquiry, fit):
            return detail
    return None


def changed_operands(inquiry: Inquiry) -> Detail | None:
    """Rule: the product of cut or flushed operands fits clearly better than the true one."""
    for detail, values in _operand_accounts(inquiry):
        fit = inquiry.fit(values)
        if fit.healthy and _fits_clearly_better(inquiry, fit):
            return detail
    return None


def changed_operands_narrowly(inquiry: Inquiry) -> Detail | None:
    """Rule: the errors are just past rounding's, and cut operands bring them within it."""
    plain = inquiry.plain
    if inquiry.sample.distinct >= MIN_FOR_STATISTICS:  # so many would have fitted clearly
        return None
    for detail, values in _operand_accounts(inquiry):
        fit = inquiry.fit(values)
        if fit.healthy and fit.noise < plain.noise:
            return detail
    return None


def narrowed_scalar(inquiry: Inquiry) -> Detail | None:
    """Rule: the result fits an alpha or beta that was rounded to a narrower format."""
    sample, plain = inquiry.sample, inquiry.plain
    # A scalar such as 1.7 puts some elements on ties, which the accumulator's own rounding tips.
    if sample.narrow_output and sample.product.has_epilogue:
        scalars = round_to(np.array(_scalars(sample.product)), sample.accumulator).tolist()
        if not inquiry.mismatches(round_to(_with_scalars(sample, *scalars), sample.accumulator)):
            return None
    for detail, values in _scalar_accounts(sample):
        fit = inquiry.fit(values)
        if not fit.healthy:
            continue
        if not plain.healthy and fit.noise < plain.noise / 2:
            return detail
        if sample.narrow_output and (sample.wanders or not inquiry.rounded_once):
            # A second rounding or truncation errs as much, but would not tip just these elements.
            exact = inquiry.mismatches(values) <= _CLOSELY * inquiry.mismatches(sample.truth)
            if exact and sample.surprise(sample.truth) - sample.surprise(values) > _ODDS:
                return detail
            if (
                sample.wanders
                and not inquiry.rounded_once
                and _wins_vote(sample, fit.errors, plain.errors)
            ):
                return detail
        # Truncation changes the scale too, but never so evenly.
        if _matches_closely(sample, fit, plain):
            return detail
    return None


def truncated_output(inquiry: Inquiry) -> Detail | None:
    """Rule: a 16-bit result lies half a step nearer to zero than the truth, on average."""
    sample = inquiry.sample
    if not sample.narrow_output or sample.distinct < _MIN_TO_AVERAGE:
        return None
    if inquiry.plain.remainder.is_gross:  # one step of the output cannot explain so much
        return None
    errors = sample.scaled(sample.result - sample.truth)
    pull = -np.copysign(sample.half_step, sample.truth)
    # With room for a second rounding, a scale that is slightly too small would pass as well.
    slack = inquiry.limit + inquiry.second_rounding * (sample.product.scale_a is None)
    if (np.abs(errors - pull) > sample.half_step + slack).any():
        return None
    # Truncated sums shrink a result too. Where they could do as much, the difference is that the
    # output's step doubles at each power of two. That shows only in sums of many terms that wander.
    if rms(sample.half_step) < 2 * sample.unit * sample.wide.k + rms(inquiry.promoted.most):
        few_terms_matter = rms(sample.magnitude / sample.spread) ** 2 < sample.wide.k / 4
        if few_terms_matter or not sample.wanders:
            return None
        errors, pull = errors - sample.bias(errors), pull - sample.bias(pull)
    if sample.surely_above(errors**2 - (errors - pull) ** 2, 0, sigmas=4):
        return Detail(Label.TRUNCATED_OUTPUT, "it was rounded toward zero, not to nearest")
    return None


def is_wiped_out(sample: Sample, values: Array) -> bool:
    return not rms(sample.scaled(values - sample.truth)) < _WIPED_OUT


def _fits_clearly_better(inquiry: Inquiry, fit: Fit) -> bool:
    sample, plain = inquiry.sample, inquiry.plain
    if plain.healthy and plain.noise < rms(inquiry.promoted.usual):
        return False  # FP8 steps cut the smallest terms, much as flushing does
    if not plain.healthy and fit.noise < plain.noise / 2:
        # Where sums climb, a lost tail shrinks them just as cut operands do. The scatter differs.
        few = sample.distinct < MIN_FOR_STATISTICS
        if sample.wanders or few or rms(fit.residuals) < _LEFT_OVER * rms(plain.residuals):
            return True
    if _matches_closely(sample, fit, plain):
        return True
    if fit.noise > 2 * plain.noise or rms(fit.residuals) >= _LEFT_OVER * rms(plain.residuals):
        return False
    telling = fit.errors != plain.errors
    return _wins_vote(sample, fit.residuals[telling], plain.residuals[telling])


def _matches_closely(sample: Sample, fit: Fit, plain: Fit) -> bool:
    """Whether nearly all of the errors are gone, where they are enough to rule out chance."""
    if not sample.wanders or fit.noise >= _CLOSELY * plain.noise:
        return False
    # In a narrow output, only the elements that were tipped say anything.
    tipped = int(np.count_nonzero(plain.errors)) * sample.distinct / sample.size
    return tipped >= _MIN_TIPPED if sample.narrow_output else sample.distinct >= _MIN_TO_MATCH


def _wins_vote(sample: Sample, errors: Array, plain_errors: Array) -> bool:
    """A sign test: each element votes for the account that is nearer to it."""
    votes = np.sign(np.abs(plain_errors) - np.abs(errors))
    by_chance = math.sqrt(np.count_nonzero(votes) * sample.size / sample.distinct)
    return bool(votes.sum() > _VOTE_SIGMAS * by_chance)


def _operand_accounts(inquiry: Inquiry) -> Iterator[Account]:
    sample = inquiry.sample
    for detail, product in _cut_products(sample.product, inquiry.plain):
        values = sample.evaluate(product)
        if _changes_sums(sample, values) and not is_wiped_out(sample, values):
            yield Account(detail, values)
    for flushed in flushing.replays(sample):
        if _changes_sums(sample, flushed) and not _truncation_fits_as_well(inquiry, flushed):
            yield Account(flushing.FLUSHED, flushed)


def _truncation_fits_as_well(inquiry: Inquiry, flushed: Array) -> bool:
    """Truncation too shrinks sums that climb, but all alike. Flushing must fit far better."""
    sample = inquiry.sample
    if not inquiry.plain.healthy or sample.wanders:
        return False
    truncated = sample.truth + sample.scaled(flushed - sample.truth).mean() * sample.scale
    return sample.surprise(truncated) - sample.surprise(flushed) <= _ODDS


def _changes_sums(sample: Sample, values: Array) -> bool:
    """If not, an account could fit better only because fp64's own errors tip its ties."""
    return bool((np.abs(sample.scaled(values - sample.truth)) > _UNFELT * sample.unit).any())


def _cut_products(product: Product, plain: Fit) -> Iterator[tuple[Detail, Product]]:
    """The likeliest come first."""
    full_width = not product.arithmetic.narrows_to(product.dtype)
    narrower = [each for each in NARROWED if each.precision < product.dtype.precision]
    if product.scale_a:  # as when operands are scaled first, and then multiplied in 16 bits
        for format in (BF16, FP16):
            cut = _with_factors(widen(product), partial(_narrow, format=format))
            yield Detail(NARROWED[format], f"once scaled, they kept {format.precision} bits"), cut
    if full_width:
        yield from tf32_products(product)
    for format in narrower:
        cut = _with_factors(product, partial(_narrow, format=format))
        yield Detail(NARROWED[format], f"they kept {format.precision} bits"), cut
    if full_width:
        cut = _with_factors(product, _truncate_to_bf16)
        yield Detail(Label.BF16_OPERANDS, "they were truncated to 8 bits"), cut
    if product.dtype == FP32:
        detail = Detail(Label.BF16_PASSES, "three of them stood in for fp32, at about 17 bits")
        for high, low in itertools.product((_round_to_bf16, _truncate_to_bf16), repeat=2):
            yield detail, _three_passes(product, high, low)
    if full_width and not plain.healthy:  # as when the weights alone were kept in 16 bits
        for format in narrower:
            label, kept = NARROWED[format], f"alone kept {format.precision} bits"
            yield Detail(label, f"A {kept}"), replace(product, a=_narrow(product.a, format))
            yield Detail(label, f"B {kept}"), replace(product, b=_narrow(product.b, format))
    yield from _cut_addends(product)


def _cut_addends(product: Product) -> Iterator[tuple[Detail, Product]]:
    """Not where a format's range would wipe the addend out, which is no mere loss of precision."""
    narrower = [each for each in NARROWED if each.precision < product.out_dtype.precision]
    if product.c is None or not narrower:
        return
    largest = float(product.c.nan_to_num(0, 0, 0).abs().max())
    for format in narrower:
        if format.smallest_normal <= largest <= format.largest:
            detail = Detail(NARROWED[format], f"the addend alone kept {format.precision} bits")
            yield detail, replace(product, c=_narrow(product.c, format))


def tf32_products(product: Product) -> Iterator[tuple[Detail, Product]]:
    for rounding in TF32_ROUNDINGS:
        cut = _with_factors(product, partial(_tf32, rounding=rounding))
        yield Detail(Label.TF32, "the operands kept 11 bits"), cut


def _scalar_accounts(sample: Sample) -> Iterator[Account]:
    given = _scalars(sample.product)
    for format in NARROWED:
        if format.precision < sample.accumulator.precision:
            narrow = round_to(np.array(given, float), format).tolist()
            detail = Detail(Label.NARROWED_SCALAR, f"alpha or beta was rounded to {format}")
            choices = dict.fromkeys(itertools.product(*zip(narrow, given, strict=True)))
            for alpha, beta in choices:
                if (alpha, beta) != given:
                    yield Account(detail, _with_scalars(sample, alpha, beta))


def _scalars(product: Product) -> tuple[float, float]:
    return float(product.alpha), 1.0 if product.c is None else float(product.beta)


def _with_scalars(sample: Sample, alpha: float, beta: float) -> Array:
    """The true values, if the call had had this alpha and beta."""
    given = _scalars(sample.product)
    change = (sample.truth - sample.addend) * (alpha - given[0]) / (given[0] or 1)
    values: Array = sample.truth + change + sample.addend * (beta - given[1]) / given[1]
    return values


Cut = Callable[[torch.Tensor], torch.Tensor]


def _with_factors(product: Product, cut: Cut) -> Product:
    return replace(product, a=cut(product.a), b=cut(product.b))


def _three_passes(product: Product, high: Cut, low: Cut) -> Product:
    """Each operand is a high and a low bf16 part, and the product of the low parts is left out."""
    a_high, b_high = high(product.a), high(product.b)
    a_low, b_low = low(product.a - a_high), low(product.b - b_high)
    a, b = torch.cat([a_high, a_low], 2), torch.cat([b_high + b_low, b_high], 1)
    return replace(product, a=a, b=b)


def _tf32(values: torch.Tensor, rounding: str) -> torch.Tensor:
    return cut_to_tf32(values.float(), rounding)


def _narrow(values: torch.Tensor, format: Format) -> torch.Tensor:
    return values.to(torch_dtype(format))


def _round_to_bf16(values: torch.Tensor) -> torch.Tensor:
    return values.bfloat16().float()


def _truncate_to_bf16(values: torch.Tensor) -> torch.Tensor:
    return (values.float().view(torch.int32) & ~0xFFFF).view(torch.float32)

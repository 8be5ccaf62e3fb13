"""Judges results from the operands and the result alone. docs/verdicts.md has the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from parity.core.formats import FP32, FP64
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.core.rows import Metrics
from parity.numerics.metrics import measure
from parity.numerics.product import Product
from parity.numerics.reference import reference
from parity.verdict import losses, sums
from parity.verdict.region import Place
from parity.verdict.sample import Fit, Sample, rms
from parity.verdict.scan import Scan, growth, scan_results

_QUIET_CAP = 4e-5  # a fifth of the mildest named loss
_LEFT_OVER = 0.8  # the most of the error that a better account may leave unexplained
_CHANCE = 1e-3  # the same for an account that was searched for, on a few elements


@dataclass(frozen=True, slots=True)
class Judgement:
    verdict: str
    detail: Detail
    metrics: Metrics
    effective_bits: float
    worst: int | None = None  # a flat index
    worst_value: float | None = None
    worst_exact: float | None = None
    evidence: str = "statistical"
    place: Place = Place()  # noqa: RUF009


def judge(
    product: Product, results: Sequence[torch.Tensor], probed: Sequence[bool] = ()
) -> list[Judgement]:
    """Each result has the product's shape and output format.

    `probed` says, for each result, whether its backend passed the probe. By default none did.
    """
    excused = [_excuse_zero_times_nan(product, result) for result in results]
    read = product.without_ignored_terms()
    truth, scans = scan_results(read, [result for result, _ in excused])
    judgements = []
    for result, (judged, changed), scan in zip(results, excused, scans, strict=True):
        with np.errstate(all="ignore"):
            detail = _decide(read, judged, truth, scan)
        if changed and _verdict(detail) == "rounding":
            detail = Detail(Label.ZERO_TIMES_NAN, "a term with a zero scalar was still read")
        verdict = _verdict(detail) if detail or scan.inexact else "exact"
        noise = math.sqrt(max(scan.excess_by_scale, 0) / max(scan.judged, 1))
        bits = -math.log2(min(max(noise, product.arithmetic.accumulator.unit_roundoff), 1))
        worst: tuple[int, float, float] | tuple[()] = ()
        if scan.worst:
            index = int(np.ravel_multi_index(scan.worst, product.shape))
            worst = index, result[scan.worst].item(), truth[scan.worst].item()
        metrics = measure(result, truth, against_reference=True)
        judgements.append(Judgement(verdict, detail, metrics, round(abs(bits), 1), *worst))
    return judgements


def _decide(product: Product, result: torch.Tensor, truth: torch.Tensor, scan: Scan) -> Detail:
    if not scan.inexact:
        return NO_DETAIL
    if scan.bad_nonfinite:
        return _not_finite(scan.bad_nonfinite)
    detail = NO_DETAIL
    if scan.worst and not _is_quiet(product, scan):
        sample = Sample(product, result, truth, scan.worst)
        if sample.size:
            detail = _look_closely(sample, scan)
        elif scan.beyond_bound:
            detail = _too_far(scan)
    if scan.narrow_overflows and _verdict(detail) == "rounding":
        count = scan.narrow_overflows
        # One bad infinity among results that lost no precision is not a narrow sum.
        if count < max(2, scan.judged / 16) and scan.judged >= 64:
            return _not_finite(count)
        return Detail(
            Label.NARROW_SUMS,
            f"{_elements(count)} overflowed on the way to a finite result",
        )
    if scan.order_overflows and _verdict(detail) == "rounding":
        detail = Detail(
            Label.OVERFLOW,
            f"in {_elements(scan.order_overflows)} it depends on the order of the sum",
        )
    return detail


def _verdict(detail: Detail) -> str:
    return detail.verdict or "rounding"


def _is_quiet(product: Product, scan: Scan) -> bool:
    """Errors this small are rounding, and no named loss can hide among them."""
    accumulator = product.arithmetic.accumulator
    # A random walk, and the drift of a tensor core.
    units = 4 * (math.sqrt(product.k) + 1) + product.k / 8
    level = min(units * accumulator.unit_roundoff, _QUIET_CAP)
    noise = math.sqrt(max(scan.excess_by_spread, 0) / max(scan.judged, 1))
    return (
        noise <= level and scan.worst_rank <= growth(product, accumulator) and not scan.beyond_bound
    )


def _look_closely(sample: Sample, scan: Scan) -> Detail:
    plain = sample.fit(sample.truth)
    if scan.beyond_bound:
        plain = replace(plain, healthy=False)
    if detail := losses.missing_tail(sample, plain):
        return detail
    closest: tuple[losses.Account, Fit] | None = None
    for account in losses.accounts(sample, plain):
        fit = sample.fit(sample.evaluate(account.product))
        if _fits_better(sample, account, fit, plain):
            if fit.healthy:
                return account.detail
            if closest is None or fit.noise < closest[1].noise:
                closest = account, fit

    if losses.fits_truncated_output(sample):
        return Detail(Label.TRUNCATED_OUTPUT, "it was rounded toward zero, not to nearest")
    if plain.healthy:
        twice = not sample.fit(sample.truth, rounded_twice=False).healthy
        note = Detail(Label.ROUNDED_TWICE, "before and after alpha or the addend")
        return note if twice else NO_DETAIL
    if losses.fits_flushing(sample, plain):
        return losses.FLUSHED
    if closest:
        account, fit = closest
        # Operands that were cut may also have been summed in the narrower format.
        fp32_limit = sample.limit * (FP32.unit_roundoff / sample.unit)
        in_fp32 = sample.format == FP64 and (fit.gaps <= fp32_limit).all()
        in_16_bits = sums.fits_16_bits(sample) and sums.narrow_sums(sample, fit)
        if account.detail.verdict == "wrong" or in_fp32 or in_16_bits:
            return account.detail
    elif not scan.beyond_bound and sums.replays_sorted(sample, plain):
        return Detail(Label.SORTED_SUM, "the terms were added in order of value")
    elif detail := sums.narrow_sums(sample, plain):
        return detail
    return _too_far(scan)


def _fits_better(sample: Sample, account: losses.Account, fit: Fit, plain: Fit) -> bool:
    if account.detail.verdict == "wrong" and sample.distinct < losses.MIN_TO_NAME:
        # Among so many runs of k, one matches a few values by chance, unless it is to 24 bits.
        return not plain.healthy and fit.noise < plain.noise * _CHANCE and not sample.narrow_output
    if not plain.healthy and fit.noise < plain.noise / 2:
        return True
    # Errors of random sign do not match by chance, so a few will do if they match closely.
    closely = fit.noise < plain.noise / 8 and not sample.narrow_output
    if closely and sample.wanders and sample.distinct >= losses.MIN_TO_NAME / 2:
        return True
    if fit.noise > 2 * plain.noise or rms(fit.residuals) >= _LEFT_OVER * rms(plain.residuals):
        return False
    # A sign test over the elements that the two accounts round differently, at five sigma.
    telling = fit.errors != plain.errors
    votes = np.sign(np.abs(plain.residuals) - np.abs(fit.residuals))[telling]
    return bool(votes.sum() > 5 * math.sqrt(len(votes) * sample.size / sample.distinct))


def _elements(count: int) -> str:
    return f"{count:,} element{'s' * (count != 1)}"


def _not_finite(count: int) -> Detail:
    return Detail(Label.NOT_FINITE, f"the result and the truth disagree in {_elements(count)}")


def _too_far(scan: Scan) -> Detail:
    if scan.beyond_bound:
        return Detail(
            Label.LARGE_ERRORS, f"past any rounding error in {_elements(scan.beyond_bound)}"
        )
    return Detail(Label.LARGE_ERRORS, "they follow neither rounding nor a known loss of precision")


def _excuse_zero_times_nan(product: Product, result: torch.Tensor) -> tuple[torch.Tensor, bool]:
    """IEEE 754 gives NaN where BLAS skips the term. Such NaNs are replaced by the BLAS answer."""
    ignores_addend = product.beta == 0 and product.c is not None
    if product.alpha != 0 and not ignores_addend:
        return result, False
    spoiled = torch.zeros_like(result, dtype=torch.bool)
    if product.c is not None and ignores_addend:
        spoiled |= ~product.c.isfinite()
    if product.alpha == 0:
        # The product may be NaN or infinite through an operand, or by overflowing.
        a_norms = torch.linalg.vector_norm(product.a, dim=2, keepdim=True, dtype=torch.float64)
        b_norms = torch.linalg.vector_norm(product.b, dim=1, keepdim=True, dtype=torch.float64)
        spoiled |= ~(a_norms * b_norms < product.out_dtype.largest)
    if not (spoiled := spoiled & result.isnan()).any():
        return result, False
    truth = reference(product)
    return torch.where(spoiled, truth, result), bool((spoiled & ~truth.isnan()).any())

"""Judges results from the operands and the result alone. docs/verdicts.md has the method."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from parity.core.labels import NO_DETAIL, Detail, Label
from parity.core.rows import Metrics
from parity.numerics.metrics import measure
from parity.numerics.product import Product
from parity.numerics.reference import reference
from parity.verdict.losses import may_be_tf32, plainly_tf32
from parity.verdict.region import Place, find_bad, locate
from parity.verdict.rounding import Inquiry
from parity.verdict.rules import RULES, elements, first_answer, unexplained
from parity.verdict.sample import Sample
from parity.verdict.scan import MIN_FOR_STATISTICS, Scan, scan_results
from parity.verdict.sums import could_overflow

_GLANCE, _SAMPLE = 256, 4096  # elements, for the commonest loss alone and for every rule
# Sensitive elements are those that a lost term would visibly move. Evidence is weak without:
_SENSITIVE_COUNT = 8  # this many, or half of a smaller output, since any one term may be tiny
_SENSITIVE_SHARE = 1 / 16  # and this share, so that a sample holds some
_BLUR = 0.4  # errors under this share of a typical term; a lost one would make it about 1
_POWER = 60  # or else so many elements, over the share squared, that a search finds the term
_LONE_OVERFLOWS = 1 / 16  # of the elements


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
    unit, (_, m, n) = product.arithmetic.accumulator.unit_roundoff, product.shape
    judgements = []
    passes = itertools.chain(probed, itertools.repeat(False))
    for result, (judged, changed), scan, passed in zip(results, excused, scans, passes):  # noqa: B905
        detail, distinct = _decide(read, judged, truth, scan, passed)
        if changed and _verdict(detail) == "rounding":
            detail = Detail(Label.ZERO_TIMES_NAN, "a term with a zero scalar was still read")
        verdict = _verdict(detail) if detail or scan.inexact else "exact"
        searched = distinct if verdict == "reduced" else 0
        weak = verdict != "wrong" and read.k > 0 and truth.numel() > 0 and _is_weak(scan, searched)
        judgements.append(
            Judgement(
                verdict,
                detail,
                measure(result, truth, against_reference=True),
                round(abs(math.log2(min(max(scan.noise, unit), 1))), 1),
                scan.worst and (scan.worst[0] * m + scan.worst[1]) * n + scan.worst[2],
                scan.worst_value,
                scan.worst_exact,
                "probed" if passed else "weak" if weak else "statistical",
                locate(find_bad(read, judged, truth)) if verdict == "wrong" else Place(),
            )
        )
    return judgements


def _decide(
    product: Product, result: torch.Tensor, truth: torch.Tensor, scan: Scan, probed: bool
) -> tuple[Detail, int]:
    """The finding, and how many distinct elements were sampled for it."""
    if scan.bad_nonfinite:
        return _not_finite(scan.bad_nonfinite), 0
    detail, distinct = NO_DETAIL, 0
    if scan.worst and not scan.quiet:
        with np.errstate(all="ignore"):
            detail, distinct = _look_closely(product, result, truth, scan, probed)
    if scan.narrow_overflows and _verdict(detail) != "wrong":
        detail = _narrow_overflow(product, result, truth, scan, detail)
    if scan.order_overflows and _verdict(detail) == "rounding":
        text = f"in {elements(scan.order_overflows)} it depends on the order of the sum"
        detail = Detail(Label.OVERFLOW, text)
    return detail, distinct


def _look_closely(
    product: Product, result: torch.Tensor, truth: torch.Tensor, scan: Scan, probed: bool
) -> tuple[Detail, int]:
    assert scan.worst
    looks = [(_GLANCE, [plainly_tf32])] if may_be_tf32(product, scan.noise) else []
    for size, rules in (*looks, (_SAMPLE, RULES)):
        sample = Sample.around(scan.worst, size, product, result, truth)
        inquiry = Inquiry(sample, probed=probed, beyond_bound=scan.beyond_bound > 0)
        if sample.size and (found := first_answer(inquiry, rules)) is not None:
            return found, sample.distinct
    if not sample.size and not scan.beyond_bound:
        return NO_DETAIL, 0
    return unexplained(scan.noise, scan.beyond_bound, scan.judged), 0


def _narrow_overflow(
    product: Product, result: torch.Tensor, truth: torch.Tensor, scan: Scan, finite: Detail
) -> Detail:
    """Judges infinities that only narrow sums could cause. `finite` is the finding on the rest."""
    count = scan.narrow_overflows
    # Narrow sums would have cost the other elements some precision too.
    lone = scan.judged >= MIN_FOR_STATISTICS and count < _LONE_OVERFLOWS * scan.judged
    if (lone and _verdict(finite) == "rounding") or not could_overflow(product, result, truth):
        return _not_finite(count)
    if _verdict(finite) == "reduced":
        return finite
    return Detail(Label.NARROW_SUMS, f"{elements(count)} overflowed on the way to a finite result")


def _is_weak(scan: Scan, searched: int) -> bool:
    """Whether one typical term could be missing from every sum without showing.

    `searched` counts the elements in which such a term was looked for among larger errors.
    """
    needed = max(min(_SENSITIVE_COUNT, scan.polled / 2), _SENSITIVE_SHARE * scan.polled)
    if not scan.sensitive or scan.sensitive < needed:
        return True
    blur_squared = scan.excess_by_term / scan.sensitive
    found_anyway = searched >= MIN_FOR_STATISTICS and searched >= _POWER * blur_squared
    return blur_squared > _BLUR**2 and not found_anyway


def _verdict(detail: Detail) -> str:
    return detail.verdict or "rounding"


def _not_finite(count: int) -> Detail:
    return Detail(Label.NOT_FINITE, f"the result and the truth disagree in {elements(count)}")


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

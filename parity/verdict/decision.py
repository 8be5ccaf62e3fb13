"""Judges results from the operands and the result alone. docs/verdicts.md has the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from parity.core.case import Case
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.core.rows import Metrics
from parity.numerics.metrics import measure
from parity.numerics.product import Product
from parity.verdict import losses, nonfinite
from parity.verdict.region import Place, find_bad, locate
from parity.verdict.rounding import Inquiry
from parity.verdict.rules import RULES, first_answer, unexplained
from parity.verdict.sample import Sample
from parity.verdict.scan import MIN_FOR_STATISTICS, Scan, scan_results

_GLANCE, _SAMPLE = 256, 4096  # elements, for the commonest loss alone and for every rule
# An element is *sensitive* if a lost term would visibly move it. Evidence needs this many, since
# the term may be tiny in some, and this share of them, so that a sample holds some.
_SENSITIVE_COUNT, _SENSITIVE_SHARE = 8, 1 / 16
# *Blur* is the noise in those elements, in typical terms. A lost term makes it about 1.
_BLUR = 0.4
_POWER = 60  # elements for each unit of squared blur, in which a search finds a lost term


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


def cannot_judge(case: Case) -> Detail:
    """Why no result of this case can get a verdict, if none can."""
    return NO_DETAIL if case.is_plain else Detail("no verdict on such a product yet")


def judge(
    product: Product, results: Sequence[torch.Tensor], probed: Sequence[bool] = ()
) -> list[Judgement]:
    """Each result has the product's shape and output format.

    `probed` says, for each result, whether its backend passed the probe. By default none did.
    """
    excused = [nonfinite.excuse_zero_times_nan(product, result) for result in results]
    read = product.without_ignored_terms()
    truth, scans = scan_results(read, [result for result, _ in excused])
    passes = probed or [False] * len(results)
    judgements = []
    for result, (judged, changed), scan, passed in zip(
        results, excused, scans, passes, strict=True
    ):
        detail, sampled = _decide(read, judged, truth, scan, passed)
        if changed and _verdict(detail) == "rounding":
            detail = Detail(Label.ZERO_TIMES_NAN, "a term with a zero scalar was still read")
        verdict = _verdict(detail) if detail or scan.inexact else "exact"
        noise = min(max(scan.noise, product.arithmetic.accumulator.unit_roundoff), 1)
        _, m, n = truth.shape
        judgements.append(
            Judgement(
                verdict,
                detail,
                measure(result, truth, against_reference=True),
                round(abs(math.log2(noise)), 1),
                scan.worst and (scan.worst[0] * m + scan.worst[1]) * n + scan.worst[2],
                scan.worst_value,
                scan.worst_exact,
                "probed" if passed else _evidence(read, verdict, scan, sampled),
                locate(find_bad(read, judged, truth)) if verdict == "wrong" else Place(),
            )
        )
    return judgements


def _decide(
    product: Product, result: torch.Tensor, truth: torch.Tensor, scan: Scan, probed: bool
) -> tuple[Detail, int]:
    """The finding, and how many distinct elements were sampled for it."""
    if scan.bad_nonfinite:
        return nonfinite.disagreement(scan.bad_nonfinite), 0
    detail, distinct = NO_DETAIL, 0
    if scan.worst and (not scan.quiet or losses.may_hide_narrowed_scalar(product, scan.inexact)):
        with np.errstate(all="ignore"):
            detail, distinct = _look_closely(product, result, truth, scan, probed)
    if (scan.narrow_overflows or scan.order_overflows) and detail.verdict != "wrong":
        detail = nonfinite.judge_overflows(product, result, truth, scan, detail)
    return detail, distinct


def _look_closely(
    product: Product, result: torch.Tensor, truth: torch.Tensor, scan: Scan, probed: bool
) -> tuple[Detail, int]:
    assert scan.worst
    looks = [(_GLANCE, [losses.plainly_tf32])] if losses.may_be_tf32(product, scan.noise) else []
    for size, rules in (*looks, (_SAMPLE, RULES)):
        sample = Sample.around(scan.worst, size, product, result, truth)
        inquiry = Inquiry(sample, probed=probed, beyond_bound=scan.beyond_bound > 0)
        if sample.size and (found := first_answer(inquiry, rules)) is not None:
            return found, sample.distinct
    if not sample.size and not scan.beyond_bound:
        return NO_DETAIL, 0
    return unexplained(scan.noise, scan.beyond_bound, scan.judged), 0


def _evidence(product: Product, verdict: str, scan: Scan, sampled: int) -> str:
    """`weak` if one typical term could be missing from every sum without showing."""
    if verdict == "wrong" or not product.k or 0 in product.shape:
        return "statistical"
    needed = max(min(_SENSITIVE_COUNT, scan.polled / 2), _SENSITIVE_SHARE * scan.polled)
    if not scan.sensitive or scan.sensitive < needed:
        return "weak"
    blur_squared = scan.excess_by_term / scan.sensitive
    # A named loss may err by more than a term. But in a large sample the term would be found.
    searched = verdict == "reduced" and sampled >= max(MIN_FOR_STATISTICS, _POWER * blur_squared)
    return "statistical" if searched or blur_squared <= _BLUR**2 else "weak"


def _verdict(detail: Detail) -> str:
    return detail.verdict or "rounding"

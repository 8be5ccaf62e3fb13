"""Judges results from the operands and the result alone. docs/verdicts.md has the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from parity.core.formats import FP32
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.core.rows import Metrics
from parity.numerics.metrics import measure
from parity.numerics.product import Product
from parity.numerics.reference import reference
from parity.verdict import activation, cancelled, losses, nonfinite, scaling
from parity.verdict.region import Place, find_bad, locate
from parity.verdict.rounding import Inquiry
from parity.verdict.rules import RULES, elements, first_answer, unexplained
from parity.verdict.sample import Sample
from parity.verdict.scan import MIN_FOR_STATISTICS, Scan, scan_results

_GLANCE, _SAMPLE = 256, 4096  # elements, for the commonest loss alone and for every rule
# Up to this K, a glance is a few dozen steps, each too small to be worth a GPU's launch.
_HOST_DEPTH = 512
# An element is *sensitive* if a lost term would visibly move it. The term may be tiny in some, so
# evidence needs this many, or all of a smaller output. It needs this share, so a sample holds some.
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


class _Finding(NamedTuple):
    detail: Detail
    scan: Scan
    sampled: int = 0  # distinct elements that the rules were given


def judge(
    product: Product, results: Sequence[torch.Tensor], probed: Sequence[bool] = ()
) -> list[Judgement]:
    """Each result has the product's shape and output format.

    `probed` says, for each result, whether its backend passed the probe. By default none did.
    """
    passes = probed or [False] * len(results)
    if product.out_dtype.is_integer:
        truth = reference(product)
        return [
            _judge_integers(product, truth, *each) for each in zip(results, passes, strict=True)
        ]
    excused = [nonfinite.excuse_zero_times_nan(product, result) for result in results]
    read = product.without_ignored_terms()
    examine = _examine_activated if read.activation else _examine
    truth, findings = examine(read, [result for result, _ in excused], passes)
    judgements = []
    for result, (judged, changed), (detail, scan, sampled), passed in zip(
        results, excused, findings, passes, strict=True
    ):
        if changed and _verdict(detail) == "rounding":
            detail = Detail(Label.ZERO_TIMES_NAN, "the product was computed though alpha is 0")
        elif detail.label == Label.NOT_FINITE:
            detail = nonfinite.read_addend(product, judged, truth) or detail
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


def _judge_integers(
    product: Product, truth: torch.Tensor, result: torch.Tensor, passed: bool
) -> Judgement:
    """Every order of summation gives the same integers, so any other result is wrong."""
    metrics, bad = measure(result, truth, against_reference=True), result != truth
    evidence = "probed" if passed else "statistical"
    if not bad.any():
        return Judgement(
            "exact", NO_DETAIL, metrics, product.out_dtype.precision, evidence=evidence
        )
    # bf16 holds every int8, so the rules for floats can look for the fault's name.
    floats = replace(product, a=product.a.bfloat16(), b=product.b.bfloat16(), out_dtype=FP32)
    named = judge(floats, [result.float()], [passed])[0]
    detail = named.detail
    if named.verdict != "wrong" or detail.label == Label.LARGE_ERRORS:
        detail = Detail(Label.LARGE_ERRORS, f"the sums are not exact in {elements(int(bad.sum()))}")
    worst = int((result.long() - truth).abs().argmax())
    value, exact = (float(each.flatten()[worst]) for each in (result, truth))
    bits = named.effective_bits
    return Judgement("wrong", detail, metrics, bits, worst, value, exact, evidence, locate(bad))


def _examine(
    product: Product, results: Sequence[torch.Tensor], passes: Sequence[bool]
) -> tuple[torch.Tensor, list[_Finding]]:
    """The reference, and the finding on each result."""
    truth, scans = scan_results(product, results)
    each = zip(results, scans, passes, strict=True)
    return truth, [_decide(product, result, truth, scan, passed) for result, scan, passed in each]


def _examine_activated(
    product: Product, results: Sequence[torch.Tensor], passes: Sequence[bool]
) -> tuple[torch.Tensor, list[_Finding]]:
    truth, undone = activation.undo(product, results)
    findings = []
    for result, forms, passed in zip(results, undone, passes, strict=True):
        finding = _examine_forms(product, truth, forms, passed)
        if finding.detail.verdict == "wrong" and product.dtype == FP32:
            finding = finding._replace(detail=_passes_as_tf32(product, result) or finding.detail)
        findings.append(finding)
    return truth, findings


def _examine_forms(
    product: Product, truth: torch.Tensor, forms: list[activation.Undone], probed: bool
) -> _Finding:
    """A result is wrong only if it is wrong under every form of the activation."""
    tried = (_examine_undone(product, truth, each, probed) for each in forms)
    if (finding := next(tried)).detail.verdict != "wrong":
        return finding
    return next((each for each in tried if each.detail.verdict != "wrong"), finding)


def _passes_as_tf32(product: Product, result: torch.Tensor) -> Detail | None:
    """Arguments are read toward the truth, which can blur TF32. So read them toward its sums."""
    for tf32, cut in losses.tf32_products(product):
        truth, (forms,) = activation.undo(cut, [result])
        left = _examine_forms(cut, truth, forms, probed=False).detail
        if left.label == Label.APPROXIMATE_GELU:
            return activation.both_losses(tf32, left)
        if not left:
            return tf32
    return None


def _examine_undone(
    product: Product, truth: torch.Tensor, undone: activation.Undone, probed: bool
) -> _Finding:
    bare, result = replace(product, activation=""), undone.result
    arguments, (scan,) = scan_results(bare, [undone.argument])
    # The scan has taken the hidden elements for exact ones. They are no evidence either way.
    hidden = int(undone.hidden.sum())
    scan.judged -= hidden
    scan.sensitive -= round(scan.sensitive * hidden / max(result.numel(), 1))
    detail, _, sampled = _decide(bare, undone.argument, arguments, scan, probed, undone)
    if detail.verdict != "wrong":
        stray, in_sums = undone.stray(detail), detail
        detail = stray or undone.with_form(in_sums)
        if stray or detail.label != in_sums.label:  # the finding is the activation's
            scan.worst = undone.worst(truth, in_sums)
    scan.inexact = int((~torch.isclose(result, truth, 0, 0, equal_nan=True)).sum())
    if scan.worst:
        scan.worst_value, scan.worst_exact = float(result[scan.worst]), float(truth[scan.worst])
    return _Finding(detail, scan, sampled)


def _decide(
    product: Product,
    result: torch.Tensor,
    truth: torch.Tensor,
    scan: Scan,
    probed: bool,
    undone: activation.Undone | None = None,
) -> _Finding:
    if scan.bad_nonfinite:
        tipped = None if undone else _tipped_by_a_loss(product, result, truth, probed)
        return tipped or _Finding(nonfinite.disagreement(scan.bad_nonfinite), scan)
    detail, distinct = NO_DETAIL, 0
    if scan.worst and _needs_a_look(product, truth, scan):
        # A sample leaves out the elements that are not finite.
        shown = result.masked_fill(undone.hidden, math.nan) if undone else result
        doubt = undone.form.doubt if undone else 0.0
        with np.errstate(all="ignore"):
            detail, distinct = _look_closely(product, shown, truth, scan, probed, doubt)
        if product.groups and detail.verdict == "wrong":
            detail = scaling.wrong_group(product, result, scan.worst[1]) or detail
    if (scan.narrow_overflows or scan.order_overflows) and detail.verdict != "wrong":
        detail = nonfinite.judge_overflows(product, result, truth, scan, detail)
    return _Finding(detail, scan, distinct)


def _needs_a_look(product: Product, truth: torch.Tensor, scan: Scan) -> bool:
    return (
        not scan.quiet
        or losses.may_hide_narrowed_scalar(product, scan.inexact)
        or cancelled.may_be_gross(scan, truth)
    )


def _tipped_by_a_loss(
    product: Product, result: torch.Tensor, truth: torch.Tensor, probed: bool
) -> _Finding | None:
    """A loss that the finite elements show may carry a sum just past the largest number."""
    if (finite := nonfinite.pulled_back(product, result, truth)) is None:
        return None
    _, (scan,) = scan_results(product, [finite])
    if scan.bad_nonfinite:
        return None
    finding = _decide(product, finite, truth, scan, probed)
    return finding if finding.detail.verdict == "reduced" else None


def _look_closely(
    product: Product,
    result: torch.Tensor,
    truth: torch.Tensor,
    scan: Scan,
    probed: bool,
    doubt: float,
) -> tuple[Detail, int]:
    """Each group is a product of its own, so the sample comes from that of the worst element."""
    assert scan.worst
    matrix, row, column = scan.worst
    rows, group = next(each for each in product.by_group() if row < each[0].stop)
    worst = matrix, row - rows.start, column
    looks = [(_GLANCE, [losses.plainly_tf32])] if losses.may_be_tf32(product, scan.noise) else []
    for size, rules in (*looks, (_SAMPLE, RULES)):
        on_host = size == _GLANCE and product.k <= _HOST_DEPTH
        sample = Sample.around(worst, size, group, result[:, rows], truth[:, rows], on_host=on_host)
        inquiry = Inquiry(sample, probed=probed, beyond_bound=scan.beyond_bound > 0, doubt=doubt)
        if sample.size and (found := first_answer(inquiry, rules)) is not None:
            return found, sample.distinct
    if not sample.size and not scan.beyond_bound:
        return NO_DETAIL, 0
    return unexplained(scan.noise, scan.beyond_bound, scan.judged), 0


def _evidence(product: Product, verdict: str, scan: Scan, sampled: int) -> str:
    """`weak` if one typical term could be missing from every sum without showing."""
    if verdict == "wrong" or not product.k or 0 in product.shape:
        return "statistical"
    needed = max(min(_SENSITIVE_COUNT, scan.polled), _SENSITIVE_SHARE * scan.polled)
    if not scan.sensitive or scan.sensitive < needed:
        return "weak"
    blur_squared = scan.excess_by_term / scan.sensitive
    # A named loss may err by more than a term. But in a large sample the term would be found.
    searched = verdict == "reduced" and sampled >= max(MIN_FOR_STATISTICS, _POWER * blur_squared)
    return "statistical" if searched or blur_squared <= _BLUR**2 else "weak"


def _verdict(detail: Detail) -> str:
    return detail.verdict or "rounding"

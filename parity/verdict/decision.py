"""Judges results from the operands and the result alone. docs/verdicts.md has the method."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from parity.core.formats import FP8, FP32
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.core.rows import Metrics
from parity.numerics.metrics import measure
from parity.numerics.product import Product
from parity.numerics.reference import reference
from parity.numerics.tensors import same_bits
from parity.verdict import nonfinite
from parity.verdict.activation import unactivated
from parity.verdict.faults import wrong_group
from parity.verdict.fp8_result import unquantised
from parity.verdict.nonfinite import elements
from parity.verdict.region import Place, find_bad, locate
from parity.verdict.sample import Sample, round_to
from parity.verdict.scan import MIN_FOR_STATISTICS, Scan, scan_results
from parity.verdict.search import GROSS, Search

_GLANCE, _SAMPLE = 256, 4096  # elements; the first are enough for a loss that a replay gives
_STANDS_OUT = 8  # times the usual error, which no normal error in any output reaches
_SLIGHT = 2.0**-13  # of the worst element's own value; a gross error would be far larger
_POLLED = 1021  # elements, which are enough for a root mean square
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
    sampled: int = 0  # distinct elements in the sample


Examine = Callable[..., tuple[torch.Tensor, list[_Finding]]]


def judge(
    product: Product, results: Sequence[torch.Tensor], probed: Sequence[bool] = ()
) -> list[Judgement]:
    """Each result has the product's shape and output format.

    `probed` says, for each result, whether its backend passed the probe. By default none did.
    """
    passes = probed or [False] * len(results)
    if product.out_dtype.is_integer or product.out_dtype in FP8:
        truth, one = reference(product), _judge_fp8 if product.out_dtype in FP8 else _judge_integers
        return [one(product, truth, *each) for each in zip(results, passes, strict=True)]
    return _judge_floats(
        product, results, passes, _examine_activated if product.activation else _examine
    )


def _judge_floats(
    product: Product, results: Sequence[torch.Tensor], passes: Sequence[bool], examine: Examine
) -> list[Judgement]:
    excused = [nonfinite.excuse_nan(product, result) for result in results]
    read = product.without_ignored_terms()
    truth, findings = examine(read, [result for result, _ in excused], passes)
    judgements = []
    for result, (judged, excuse), (detail, scan, sampled), passed in zip(
        results, excused, findings, passes, strict=True
    ):
        if excuse and _verdict(detail) == "rounding":
            detail = excuse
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
                "probed" if passed else _evidence(read, result, verdict, scan, sampled),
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
    # bf16 holds every int8, so the search for floats can look for the fault's name.
    floats = replace(product, a=product.a.bfloat16(), b=product.b.bfloat16(), out_dtype=FP32)
    named = judge(floats, [result.float()], [passed])[0]
    detail = named.detail
    if named.verdict != "wrong" or detail.label == Label.LARGE_ERRORS:
        detail = Detail(Label.LARGE_ERRORS, f"the sums are not exact in {elements(int(bad.sum()))}")
    worst = int((result.long() - truth).abs().argmax())
    value, exact = (float(each.flatten()[worst]) for each in (result, truth))
    bits = named.effective_bits
    return Judgement("wrong", detail, metrics, bits, worst, value, exact, evidence, locate(bad))


def _judge_fp8(
    product: Product, truth: torch.Tensor, result: torch.Tensor, passed: bool
) -> Judgement:
    values, stand_in, sensitive = unquantised(product, result)
    examine = partial(_examine, shown=values)
    (found,) = _judge_floats(product.with_fp32_result(), [stand_in], [passed], examine)
    found = replace(found, metrics=measure(result, truth, against_reference=True))
    if found.verdict == "exact" and not same_bits(result.float() + 0, truth.float() + 0).all():
        found = replace(found, verdict="rounding")
    if (
        sensitive < _SENSITIVE_COUNT
        and found.evidence == "statistical"
        and found.verdict != "wrong"
    ):
        found = replace(found, evidence="weak")
    if found.worst is None:
        return found
    value, exact = (float(each.flatten()[found.worst]) for each in (result, truth))
    return replace(found, worst_value=value, worst_exact=exact)


def _examine(
    product: Product,
    results: Sequence[torch.Tensor],
    passes: Sequence[bool],
    shown: torch.Tensor | None = None,
) -> tuple[torch.Tensor, list[_Finding]]:
    """The reference, and the finding on each result. It may be a stand-in for what was `shown`."""
    truth, scans = scan_results(product, results)
    each = zip(results, scans, passes, strict=True)
    return truth, [_decide(product, x, truth, scan, passed, shown) for x, scan, passed in each]


def _examine_activated(
    product: Product, results: Sequence[torch.Tensor], passes: Sequence[bool]
) -> tuple[torch.Tensor, list[_Finding]]:
    bare, findings, truth = replace(product, activation=""), [], reference(product)
    for result, passed in zip(results, passes, strict=True):
        stand_in, flat = unactivated(product, result)
        arguments, (scan,) = scan_results(bare, [stand_in])
        scan.sensitive -= round(scan.sensitive * int(flat.sum()) / max(flat.numel(), 1))
        scan.inexact = int((~torch.isclose(result, truth, 0, 0, equal_nan=True)).sum())
        if scan.inexact and not (scan.bad_nonfinite or scan.beyond_bound):
            scan.worst = _worst_after_activation(result, truth, stand_in)
        shown = result.masked_fill(~stand_in.isfinite(), math.nan)
        finding = _decide(product, stand_in, arguments, scan, passed, shown)
        if scan.worst:
            scan.worst_value, scan.worst_exact = float(result[scan.worst]), float(truth[scan.worst])
        findings.append(finding)
    return truth, findings


def _worst_after_activation(
    result: torch.Tensor, truth: torch.Tensor, stand_in: torch.Tensor
) -> tuple[int, int, int]:
    """An activation's own errors lie where it is small, and the stand-in rounds those away."""
    errors = (result - truth).abs() - truth.abs() * torch.finfo(truth.dtype).eps
    flat = errors.masked_fill_(~(errors.isfinite() & stand_in.isfinite()), -math.inf).argmax()
    matrix, row, column = map(int, torch.unravel_index(flat, truth.shape))
    return matrix, row, column


def _decide(
    product: Product,
    result: torch.Tensor,
    truth: torch.Tensor,
    scan: Scan,
    probed: bool,
    activated: torch.Tensor | None = None,
) -> _Finding:
    """`result` and `truth` come before any activation, and `activated` is the result after it."""
    if scan.bad_nonfinite:
        tipped = None if product.activation else _tipped_by_a_loss(product, result, truth, probed)
        return tipped or _Finding(nonfinite.disagreement(scan.bad_nonfinite), scan)
    detail, distinct = NO_DETAIL, 0
    if scan.worst and _needs_a_look(product, truth, scan):
        shown = result if activated is None else activated
        with np.errstate(all="ignore"):
            detail, distinct = _look_closely(product, shown, scan, probed)
        if product.groups and detail.verdict == "wrong":
            detail = wrong_group(product, shown, scan.worst[1]) or detail
    if (scan.narrow_overflows or scan.order_overflows) and detail.verdict != "wrong":
        detail = nonfinite.judge_overflows(product, result, truth, scan, detail)
    return _Finding(detail, scan, distinct)


def _needs_a_look(product: Product, truth: torch.Tensor, scan: Scan) -> bool:
    """Most results err so little, and so evenly, that no model but the plain one can matter."""
    usual = max(scan.noise, product.arithmetic.accumulator.unit_roundoff * math.sqrt(product.k + 1))
    if product.activation or not scan.quiet or scan.worst_rank > _STANDS_OUT * usual:
        return True
    # Beside a long sum, a narrowed scalar makes almost no noise. It still moves some elements.
    scalars = np.array([product.alpha, product.beta], float)
    may_be_narrowed = not np.array_equal(round_to(scalars, product.out_dtype), scalars)
    if may_be_narrowed and product.narrow_output and scan.inexact >= _SENSITIVE_COUNT:
        return True
    # Where sums cancel, an error that is small beside the terms may be gross beside the result.
    assert scan.worst_value is not None and scan.worst_exact is not None
    error = abs(scan.worst_value - scan.worst_exact)
    if error <= _SLIGHT * abs(scan.worst_exact):  # this spares most results a read from the GPU
        return False
    some = truth.flatten()[:: truth.numel() // _POLLED | 1].cpu().double().nan_to_num(0, 0, 0)
    return error > GROSS * float(some.square().mean().sqrt())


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
    product: Product, result: torch.Tensor, scan: Scan, probed: bool
) -> tuple[Detail, int]:
    """Each group is a product of its own, so the sample comes from that of the worst element."""
    assert scan.worst
    matrix, row, column = scan.worst
    rows, group = next(each for each in product.by_group() if row < each[0].stop)
    worst, result = (matrix, row - rows.start, column), result[:, rows]
    # FP8 sums and second roundings are usually healthy, which only the whole sample can show.
    is_noisy_anyway = product.scale_b or (product.narrow_output and product.has_epilogue)
    may_settle = result.numel() > 4 * _GLANCE and scan.noise < GROSS and not is_noisy_anyway
    for size in (_GLANCE, _SAMPLE) if may_settle else (_SAMPLE,):
        sample = Sample.around(worst, size, group, result)
        if not sample.size:
            return (_unexplained(scan) if scan.beyond_bound else NO_DETAIL), 0
        search = Search(sample, probed=probed, beyond_bound=scan.beyond_bound > 0)
        if size == _GLANCE and search.excuse and search.is_settled and search.excuse.model.losses:
            break
    detail = search.detail()
    is_unnamed = detail.verdict == "wrong" and not detail.text
    return (_unexplained(scan) if is_unnamed else detail), round(sample.weights.sum())


def _unexplained(scan: Scan) -> Detail:
    if 0 < 2 * scan.beyond_bound < scan.judged and scan.noise > 2**-8:
        text = f"past any rounding error in {elements(scan.beyond_bound)}"
        return Detail(Label.LARGE_ERRORS, text)
    bits = round(-math.log2(scan.noise)) if scan.noise else 0
    kept = f"about {bits} bits were kept" if bits > 1 else "hardly a bit was kept"
    return Detail(Label.LARGE_ERRORS, f"{kept}, and no known loss fits")


def _evidence(
    product: Product, result: torch.Tensor, verdict: str, scan: Scan, sampled: int
) -> str:
    """`weak` if every sum could lack one typical term, or be zero or NaN, without showing."""
    if verdict == "wrong" or not product.k or 0 in product.shape:
        return "statistical"
    needed = max(min(_SENSITIVE_COUNT, scan.polled), _SENSITIVE_SHARE * scan.polled)
    if not scan.sensitive or scan.sensitive < needed:
        return "weak"
    if verdict == "reduced" and not result.any():  # a loss may wipe out what little is left
        return "weak"
    blur_squared = scan.excess_by_term / scan.sensitive
    # A named loss may err by more than a term. But in a large sample the term would be found.
    searched = verdict == "reduced" and sampled >= max(MIN_FOR_STATISTICS, _POWER * blur_squared)
    return "statistical" if searched or blur_squared <= _BLUR**2 else "weak"


def _verdict(detail: Detail) -> str:
    return detail.verdict or "rounding"

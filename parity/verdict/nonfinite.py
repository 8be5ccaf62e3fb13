"""Infinities and NaNs that the truth does not have. The scan has counted them by kind."""

import torch

from parity.core.labels import NO_DETAIL, Detail, Label
from parity.numerics.product import Product
from parity.numerics.reference import reference, widen
from parity.verdict.region import line_norms
from parity.verdict.scan import MIN_FOR_STATISTICS, Scan

_REPLAYED = 64  # elements
_LONE = 1 / 16  # of the elements
_PAST_THE_REST = 4  # the sum that overflows is the largest of all, so it may err the most
_TILE = 8  # rows and columns


def elements(count: int) -> str:
    return f"{count:,} element{'s' * (count != 1)}"


def disagreement(count: int) -> Detail:
    return Detail(Label.NOT_FINITE, f"the result and the truth disagree in {elements(count)}")


def pulled_back(product: Product, result: torch.Tensor, truth: torch.Tensor) -> torch.Tensor | None:
    """With the largest finite number in place of each infinity that a small error could cause.

    An error is small if the finite elements have one nearly as large. Else this gives None.
    """
    values, exact, largest = result.double(), truth.double(), product.out_dtype.largest
    small = _PAST_THE_REST * (values - exact).abs().nan_to_num(0, 0).max()
    tipped = values.isinf() & exact.isfinite() & (largest - exact * values.sign() <= small)
    return torch.where(tipped, result.sign() * largest, result) if tipped.any() else None


def judge_overflows(
    product: Product, result: torch.Tensor, truth: torch.Tensor, scan: Scan, finite: Detail
) -> Detail:
    """Some order of summation could cause these. `finite` is the finding on the other elements."""
    lost = ~result.isfinite() & truth.isfinite()
    if _fills_a_tile(product, result, lost):
        return disagreement(int(lost.sum()))
    reduced, count = finite.verdict == "reduced", scan.narrow_overflows
    if count:  # only partial sums in the output format could have overflowed
        # They would have cost the other elements some precision too.
        lone = scan.judged >= MIN_FOR_STATISTICS and count < _LONE * scan.judged and not reduced
        # Half of the range will do, since slices that are dealt blocks of K follow other paths.
        if lone or (_largest_slices(product, lost) < product.out_dtype.largest / 2).any():
            return disagreement(count)
    if reduced:
        return finite
    if count:
        text = f"{elements(count)} overflowed on the way to a finite result"
        return Detail(Label.NARROW_SUMS, text)
    text = f"in {elements(scan.order_overflows)} it depends on the order of the sum"
    return Detail(Label.OVERFLOW, text)


def _fills_a_tile(product: Product, result: torch.Tensor, lost: torch.Tensor) -> bool:
    """Overflow follows the data. A solid tile of it is a fault, unless those sums do overflow."""
    if min(result.shape[1:]) < _TILE:
        return False
    solid = torch.nn.functional.max_pool2d(result.isfinite().float(), _TILE) == 0
    solid = solid.repeat_interleave(_TILE, 1).repeat_interleave(_TILE, 2)
    within = lost[:, : solid.shape[1], : solid.shape[2]] & solid
    in_range = _largest_slices(product, within) < product.out_dtype.largest
    return int(in_range.sum()) >= _TILE


def _largest_slices(product: Product, chosen: torch.Tensor) -> torch.Tensor:
    """For some of the chosen elements, the largest sum of consecutive terms, with the addend."""
    places = chosen.nonzero()
    places = places[:: len(places) // _REPLAYED + 1]
    largest = torch.empty(len(places), dtype=torch.float64, device=chosen.device)
    for index, (i, row, j) in enumerate(places.tolist()):
        one = widen(product.select((slice(i, i + 1), slice(row, row + 1), slice(j, j + 1))))
        running = torch.nn.functional.pad(one.a.flatten() * one.b.flatten(), (1, 0)).cumsum(0)
        addend = 0 if one.c is None else (one.c * one.beta).abs().sum()
        largest[index] = (running.max() - running.min()) * max(1.0, abs(one.alpha)) + addend
    return largest


def excuse_nan(product: Product, result: torch.Tensor) -> tuple[torch.Tensor, Detail]:
    """With the truth in place of each NaN that another form of the expression gives, and why."""
    if product.alpha == 0:
        return _zero_times_nan(product, result)
    if not (product.scale_b and product.scale_b.zeros is not None and result.isnan().any()):
        return result, NO_DETAIL
    truth = reference(product)
    cancelled = result.isnan() & truth.isinf() & ~line_norms(product)[0].isfinite()
    detail = Detail(Label.OVERFLOW, "an infinity in A met B and its zero points apart")
    return torch.where(cancelled, truth, result), detail if cancelled.any() else NO_DETAIL


def _zero_times_nan(product: Product, result: torch.Tensor) -> tuple[torch.Tensor, Detail]:
    """At alpha = 0, IEEE 754 gives NaN where BLAS skips the product. It becomes BLAS's answer.

    There is no such excuse at beta = 0: PyTorch and BLAS promise that the addend is not read.
    """
    # The product may be NaN or infinite through an operand, or by overflowing.
    a_norms, b_norms = line_norms(product)
    spoiled = ~(a_norms * b_norms < product.out_dtype.largest) & result.isnan()
    if not spoiled.any():
        return result, NO_DETAIL
    truth = reference(product)
    detail = Detail(Label.ZERO_TIMES_NAN, "the product was computed though alpha is 0")
    changed = (spoiled & ~truth.isnan()).any()
    return torch.where(spoiled, truth, result), detail if changed else NO_DETAIL


def read_addend(product: Product, result: torch.Tensor, truth: torch.Tensor) -> Detail | None:
    """Whether the result's new NaNs all lie where an addend with beta = 0 is not finite."""
    if product.beta != 0 or product.c is None:
        return None
    lost = ~result.isfinite() & truth.isfinite()
    if not lost.any() or (lost & product.c.isfinite()).any():
        return None
    text = f"the addend was read though beta is 0, which spoiled {elements(int(lost.sum()))}"
    return Detail(Label.NOT_FINITE, text)

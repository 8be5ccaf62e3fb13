"""What a backend gives if it takes subnormal numbers as zero."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from parity.core.formats import FORMATS
from parity.core.labels import Detail, Label
from parity.numerics.product import Product
from parity.numerics.tensors import format_of
from parity.verdict.cancelled import GROSS
from parity.verdict.rounding import Inquiry
from parity.verdict.sample import Array, Sample, rms, round_to

FLUSHED = Detail(
    Label.FLUSHED_SUBNORMALS, "values below the smallest normal number were taken as zero"
)


def flushed_sums(inquiry: Inquiry) -> Detail | None:
    """Rule: each element is within what flushing its products, sums or output would lose."""
    sample, plain = inquiry.sample, inquiry.plain
    lost, accounts = _most_lost(sample), list(replays(sample))
    allowed = inquiry.limit + inquiry.second_rounding + lost
    nearest = _nearest(sample, accounts)
    flushed = inquiry.fit(nearest)
    if not (lost.max() > inquiry.limit.max() or flushed.noise < plain.noise / 2):
        return None
    # Where sums cancel, rounding's allowance can cover gross errors that flushing did not cause.
    if np.median(inquiry.limit * sample.scale) > GROSS * rms(sample.truth):
        left = inquiry.fit(np.where(flushed.gaps <= lost, sample.result, nearest))
        if left.remainder.is_unfit(inquiry.walk):
            return None
    # A kernel may flush the operands of some tiles only. It then gets no account that scales
    # them first, since that can flush every term, and would excuse a tile that was never written.
    in_some_tiles = np.minimum(plain.gaps, inquiry.fit(accounts[0]).gaps)
    return FLUSHED if (flushed.gaps <= allowed).all() or (in_some_tiles <= allowed).all() else None


def flushing_fits_better(inquiry: Inquiry, rival: Array) -> bool:
    """Whether replays leave under half of the rival's misses, and flushing explains those."""
    sample = inquiry.sample
    flushed = list(replays(sample))
    stored = [each * (np.abs(each) >= sample.format.smallest_normal) for each in flushed]
    left, rivals = (
        np.count_nonzero(inquiry.fit(values).gaps > inquiry.limit)
        for values in (_nearest(sample, flushed + stored), rival)
    )
    return bool(2 * left < rivals) and flushed_sums(inquiry) is not None


def replays(sample: Sample) -> Iterator[Array]:
    """The exact values of the product, once its operands are flushed."""
    product, alpha, given = flush(sample.product), abs(sample.product.alpha), sample.product.c
    yield sample.evaluate(product)
    if given is not None and (_to_zero(given) != given).any():
        # The addend may join in a step of its own, which does not flush.
        yield sample.evaluate(replace(product, c=given))
    if 0 < alpha < 1 and product.dtype == sample.accumulator:
        # BLAS may scale an operand by alpha first, which makes more of it subnormal.
        yield sample.evaluate(replace(product, a=_to_zero(product.a, alpha)))
        yield sample.evaluate(replace(product, b=_to_zero(product.b, alpha)))


def flush(product: Product) -> Product:
    c = None if product.c is None else _to_zero(product.c)
    return replace(product, a=_to_zero(product.a), b=_to_zero(product.b), c=c)


def _nearest(sample: Sample, accounts: list[Array]) -> Array:
    """For each element, the value nearest to the result. BLAS treats edge tiles in other ways."""
    nearest: Array = np.choose(np.abs(accounts - sample.result).argmin(0), accounts)
    return nearest


def _to_zero(values: torch.Tensor, factor: float = 1.0) -> torch.Tensor:
    """Without the values that are subnormal when multiplied by the factor."""
    format = format_of(values)
    wide = values if format.name in FORMATS else values.float()  # FP8 has no arithmetic
    return wide.masked_fill(wide.abs() < format.smallest_normal / factor, 0)


def _most_lost(sample: Sample) -> Array:
    """By flushing each element's products, sums and output, in units of the scale."""
    least = sample.format.smallest_normal
    sums = (sample.terms + 1) * sample.accumulator.smallest_normal
    scaled = max(1.0, abs(sample.wide.alpha))  # what was lost before alpha grows with it
    # An addend may join after the product was flushed, and leave a subnormal.
    vanished = (sample.result == 0) | (sample.result == round_to(sample.addend, sample.format))
    # An output that is flushed keeps no subnormal. Beside those, zeros were simply not written.
    kept = ~vanished & (np.abs(sample.result) < least * min(1.0, abs(sample.wide.alpha)))
    flushes_output = not (kept & (sample.addend == 0)).any()
    lost = (sums + flushes_output * vanished * least) * scaled
    lost = np.minimum(lost, sample.magnitude + np.abs(sample.addend))
    if not sample.wide.has_epilogue:
        lost *= vanished | (np.abs(sample.result) >= least)
    return sample.scaled(lost)

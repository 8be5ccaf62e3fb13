"""The rows for scales and for quantised weights."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from parity.core.formats import BF16, FP16, Format
from parity.core.labels import Detail, Label
from parity.numerics.product import Product
from parity.numerics.reference import widen
from parity.numerics.scales import Scale
from parity.numerics.tensors import torch_dtype
from parity.verdict.fit import Fit
from parity.verdict.models import NARROWED, WIPED_OUT, Operands, Replay, Summation
from parity.verdict.sample import Sample, round_to

Factors = tuple[torch.Tensor, torch.Tensor]


def decoding_rows(sample: Sample, fit: Fit) -> Iterator[Operands]:
    """The likeliest come first."""
    for detail, factors in _decodings(sample.product) if sample.product.scale_b else ():
        change = sample.change_to(*factors)
        if 0 < sample.rms(sample.scaled(change)) < WIPED_OUT:
            yield Operands(detail=detail, change=change, factors=factors)


def _decodings(product: Product) -> Iterator[tuple[Detail, Factors]]:
    narrows = product.is_weight_only and product.arithmetic.narrows_to(product.dtype)
    if narrows:
        yield from _weights_in_a_format(product)
    for format in (BF16, FP16):
        detail = Detail(Label.NARROWED_SCALAR, f"the scales were rounded to {format}")
        a, b = (x and _narrowed(x, format) for x in (product.scale_a, product.scale_b))
        for pair in ((a, b), (product.scale_a, b)) if a else ((a, b),):
            wide = widen(replace(product, scale_a=pair[0], scale_b=pair[1]))
            yield detail, (wide.a, wide.b)
            if narrows:
                yield detail, (wide.a, _rounded(wide.b, product.dtype))


def _weights_in_a_format(product: Product) -> Iterator[tuple[Detail, Factors]]:
    assert product.scale_b
    scale, format, wide = product.scale_b, product.dtype, widen(product)
    healthy = Detail(Label.ROUNDED_WEIGHTS, f"they were decoded to {format}")
    yield healthy, (wide.a, _rounded(wide.b, format))
    if scale.zeros is None:
        return
    codes = product.b.double()
    scales, zeros = (scale.per_element(codes.shape, x) for x in (scale.values, scale.zeros))
    yield healthy, (wide.a, _rounded(_rounded(codes - zeros, format) * scales, format))
    # These errors follow the size of the codes, which may be far above that of the weights.
    lossy = Detail(NARROWED[format], "B was rounded before its zero points were taken off")
    offsets = _rounded(zeros.double() * scales, format)
    for scaled in (codes * scales, _rounded(codes * scales, format)):
        yield lossy, (wide.a, _rounded(scaled - offsets, format))


def _narrowed(scale: Scale, format: Format) -> Scale:
    return replace(scale, values=_rounded(scale.values, format))


def _rounded(values: torch.Tensor, format: Format) -> torch.Tensor:
    return values.to(torch_dtype(format)).double()


def unscaled_sum_rows(sample: Sample, fit: Fit) -> Iterator[Summation]:
    """With one scale in each column, a framework multiplies the codes and scales what it stored."""
    product, scale = sample.product, sample.product.scale_b
    if not (scale and product.is_weight_only and product.narrow_output and product.k):
        return
    if scale.values.shape[1] != 1:
        return
    by_column = scale.per_element(product.b.shape)[:, :1].double()
    factors = sample.pick(by_column.expand(product.shape)) * sample.alpha
    envelope = fit.test.envelope
    slack = (envelope.deviation + envelope.capacity / 8) * sample.scale
    stored = (
        round_to((sample.sums + x) / (factors + (factors == 0)), sample.format) * factors
        for x in (-slack, 0, slack)
    )
    detail = Detail(Label.ROUNDED_TWICE, "before and after the scales")
    yield Summation(detail=detail, replay=Replay(*(each - sample.sums for each in stored)))

"""Calls in a narrower format that may have given a result, as under autocast."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from parity.core.formats import FP32, FP64, Format
from parity.core.labels import Detail, Label
from parity.numerics.product import Product
from parity.numerics.tensors import torch_dtype
from parity.verdict.losses import NARROWED
from parity.verdict.rounding import Inquiry
from parity.verdict.sample import Sample, round_to

_SHOWS_FP32 = FP32.unit_roundoff / 16  # most fp32 sums err by more, and no fp64 sum does
_LAST_ROUNDINGS = 4  # of alpha, beta, their products and their sum


class Call(NamedTuple):
    detail: Detail
    product: Product
    output: torch.Tensor


def calls(inquiry: Inquiry) -> Iterator[Call]:
    """Those whose output format the result's last bits agree with."""
    sample = inquiry.sample
    for format in sorted(NARROWED, key=lambda each: each.precision):
        if format.precision >= sample.format.precision:
            continue
        narrow = torch_dtype(format)
        if _came_from(inquiry, format):
            c = None if sample.product.c is None else sample.product.c.to(narrow)
            whole = replace(sample.product, c=c, out_dtype=format)
            yield from _with_operands("the result", whole, sample.output.to(narrow))
        for product, output in _before_the_epilogue(sample, format):
            yield from _with_operands("the product", product, output)


def _with_operands(what: str, product: Product, output: torch.Tensor) -> Iterator[Call]:
    """The call with its operands as they are, and then with them in the output's format too."""
    format = product.out_dtype
    yield Call(Detail(Label.NARROW_SUMS, f"{what} was rounded to {format}"), product, output)
    if format.precision < product.dtype.precision:
        cut = replace(product, a=product.a.to(output.dtype), b=product.b.to(output.dtype))
        detail = Detail(NARROWED[format], f"they and {what} kept {format.precision} bits")
        yield Call(detail, cut, output)


def _came_from(inquiry: Inquiry, format: Format) -> bool:
    sample = inquiry.sample
    if np.array_equal(round_to(sample.result, format), sample.result):
        return True
    # fp32 sums leave no trace in the last bits if alpha or the addend follows in fp64.
    followed = (format, sample.format) == (FP32, FP64) and sample.wide.has_epilogue
    return followed and bool(np.median(inquiry.plain.gaps) > _SHOWS_FP32)


def _before_the_epilogue(sample: Sample, format: Format) -> Iterator[tuple[Product, torch.Tensor]]:
    """Narrow products that give the result, if the addend or alpha then follows at full width."""
    wide, result = sample.wide, sample.output.double()
    if sample.narrow_output or not wide.has_epilogue or not wide.alpha:
        return
    addend = torch.zeros_like(result) if wide.c is None else wide.c * wide.beta
    slack = _LAST_ROUNDINGS * sample.format.unit_roundoff * (result.abs() + addend.abs())
    for outer in dict.fromkeys((wide.alpha, 1.0)):
        stored = ((result - addend) / outer).to(torch_dtype(format))
        if sample.pick((stored.double() * outer + addend - result).abs() <= slack).all():
            alpha = wide.alpha / outer
            yield replace(sample.product, c=None, alpha=alpha, out_dtype=format), stored

"""The rows for operands that were cut before they were multiplied."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from parity.core.formats import BF16, FP16, FP32, Format
from parity.core.labels import Detail, Label
from parity.core.plan import TF32_ROUNDINGS
from parity.numerics.tensors import cut_to_tf32, torch_dtype
from parity.verdict.fit import Fit
from parity.verdict.models import NARROWED, ROUNDED_TWICE, WIPED_OUT, Operands
from parity.verdict.sample import Sample

Cut = Callable[[torch.Tensor], torch.Tensor]
Cutter = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
_TOO_QUIET = 1 / 64  # of a cut's unit roundoff; smaller errors are not worth its product


class _Cuts(NamedTuple):
    """Variants whose sums may differ by less than rounding. The nearest stands for them all."""

    bits: int  # that they keep
    variants: list[tuple[Detail, Cutter]]


def operand_rows(sample: Sample, fit: Fit) -> Iterator[Operands]:
    """The likeliest come first."""
    noise = sample.rms((fit.errors + fit.bias) / fit.test.spread)
    for bits, variants in _table(sample):
        if noise > _TOO_QUIET * 2.0**-bits or not fit.fits:
            rows = [_row(sample, detail, cutter) for detail, cutter in variants]
            row = min(rows, key=lambda each: sample.rms(fit.distances(each.change)))
            if 0 < sample.rms(sample.scaled(row.change)) < WIPED_OUT:
                # Beside a result in a narrower format, 11 bits are more likely fp16's.
                is_odd = row.usual and fit.model.output.format
                yield replace(row, usual=False, choices=1) if is_odd else row


def _row(sample: Sample, detail: Detail, cutter: Cutter) -> Operands:
    a, b = cutter(sample.a, sample.b)
    factors = (a, b) if a.shape == sample.a.shape else None
    usual = detail.label == Label.TF32
    return Operands(detail=detail, usual=usual, change=sample.change_to(a, b), factors=factors)


def _table(sample: Sample) -> Iterator[_Cuts]:
    product = sample.product
    is_wide = not product.arithmetic.narrows_to(product.dtype)
    for rounding in TF32_ROUNDINGS if is_wide else ():
        cut: Cut = partial(_tf32, rounding=rounding)
        yield _Cuts(11, [(Detail(Label.TF32, "the operands kept 11 bits"), _each(cut, cut))])
    narrower = [x for x in NARROWED if x.precision < product.dtype.precision]
    for format in (BF16, FP16) if product.scale_a else narrower:
        cut, bits, label = partial(_narrow, format=format), format.precision, NARROWED[format]
        text = f"{'once scaled, ' * bool(product.scale_a)}they kept {bits} bits"
        yield _Cuts(bits, [(Detail(label, text), _each(cut, cut))])
        for name in "AB":
            alone = Detail(label, f"{name} alone kept {bits} bits"), _one(name, cut, _whole)
            passes = _two_passes(name) if (product.dtype, format) == (FP32, BF16) else ()
            yield _Cuts(bits, [alone, *passes])
    if is_wide:
        detail = Detail(Label.BF16_OPERANDS, "they were truncated to 8 bits")
        yield _Cuts(8, [(detail, _each(_truncate_to_bf16, _truncate_to_bf16))])
    if product.dtype == FP32:
        detail = Detail(Label.BF16_PASSES, "three of them stood in for fp32, at about 17 bits")
        yield _Cuts(17, [(detail, partial(_three_passes, x, y)) for x, y in _bf16_parts()])
    if product.narrow_output and abs(sample.alpha) != 1 and not product.scale_a:
        cut = partial(_scaled_first, alpha=sample.alpha, format=product.dtype)
        root = partial(cut, alpha=math.sqrt(abs(sample.alpha)))  # as PyTorch's attention does
        cutters = _each(cut, _whole), _each(_whole, cut), _each(root, root)
        yield _Cuts(product.dtype.precision, [(ROUNDED_TWICE, each) for each in cutters])


def _each(of_a: Cut, of_b: Cut) -> Cutter:
    return lambda a, b: (of_a(a), of_b(b))


def _one(name: str, own: Cut, other: Cut) -> Cutter:
    return _each(own, other) if name == "A" else _each(other, own)


def _bf16_parts() -> Iterator[tuple[Cut, ...]]:
    """How the high part of a value is cut, and how the low part."""
    cuts: tuple[Cut, ...] = partial(_narrow, format=BF16), _truncate_to_bf16
    return itertools.product(cuts, repeat=2)


def _two_passes(name: str) -> Iterator[tuple[Detail, Cutter]]:
    detail = Detail(Label.BF16_PASSES, f"two of them stood in for fp32, and {name} kept 8 bits")
    for high, low in _bf16_parts():
        yield detail, _one(name, high, partial(_in_two_parts, high, low))


def _whole(values: torch.Tensor) -> torch.Tensor:
    return values


def _narrow(values: torch.Tensor, format: Format) -> torch.Tensor:
    return values.to(torch_dtype(format)).double()


def _tf32(values: torch.Tensor, rounding: str) -> torch.Tensor:
    return cut_to_tf32(values.float(), rounding).double()


def _truncate_to_bf16(values: torch.Tensor) -> torch.Tensor:
    return (values.float().view(torch.int32) & ~0xFFFF).view(torch.float32).double()


def _scaled_first(values: torch.Tensor, alpha: float, format: Format) -> torch.Tensor:
    return _narrow(values.float() * alpha, format) / alpha


def _in_two_parts(high: Cut, low: Cut, values: torch.Tensor) -> torch.Tensor:
    first = high(values)
    return first + low(values - first)


def _three_passes(
    high: Cut, low: Cut, a: torch.Tensor, b: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each operand is a high and a low part, and the product of the low parts is left out."""
    a_high, b_high = high(a), high(b)
    a_low, b_low = low(a - a_high), low(b - b_high)
    return torch.cat([a_high, a_low], 2), torch.cat([b_high + b_low, b_high], 1)

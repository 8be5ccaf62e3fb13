"""One look at every element of each result, block by block beside the reference."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from parity.core.arithmetic import arithmetic_of
from parity.core.formats import FP64, Format
from parity.numerics.passes import address, run_pass
from parity.numerics.product import Product
from parity.numerics.reference import ExactBlock, reference

_COUNTS = (
    *("judged", "inexact", "beyond_bound"),
    *("bad_nonfinite", "order_overflows", "narrow_overflows"),
)
_SUMS = ("excess_by_spread", "excess_by_scale")


class _Yardstick(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("value", "magnitude", "spread", "addend")),
        *((name, ctypes.c_double) for name in ("alpha", "growth", "underflow", "least_scale")),
        ("accumulator_limit", ctypes.c_double),
        ("has_epilogue", ctypes.c_int64),
    )


class _Findings(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in _COUNTS),
        *((name, ctypes.c_double) for name in (*_SUMS, "worst_rank")),
        ("worst_index", ctypes.c_int64),
    )


@dataclass(slots=True)
class Scan:
    """`Findings` in csrc/scan.h, over a whole result."""

    judged: int = 0
    inexact: int = 0
    beyond_bound: int = 0
    bad_nonfinite: int = 0
    order_overflows: int = 0
    narrow_overflows: int = 0
    excess_by_spread: float = 0.0
    excess_by_scale: float = 0.0
    worst_rank: float = -1.0
    worst: tuple[int, ...] | None = None  # matrix, row, column

    def add(self, findings: _Findings, block: ExactBlock) -> None:
        for name in (*_COUNTS, *_SUMS):
            setattr(self, name, getattr(self, name) + getattr(findings, name))
        if findings.worst_rank > self.worst_rank:
            within = np.unravel_index(findings.worst_index, block.value.shape)
            self.worst_rank = findings.worst_rank
            self.worst = tuple(
                int(i) + cut.start for i, cut in zip(within, block.part, strict=True)
            )


def scan_results(
    product: Product, results: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, list[Scan]]:
    """The reference, and what each result looks like beside it."""
    scans = [Scan() for _ in results]

    def scan_block(block: ExactBlock) -> None:
        wide, accumulator = block.wide, product.arithmetic.accumulator
        magnitude, spread = term_sizes(wide, product.dtype)
        addend = None if wide.c is None else wide.c * wide.beta
        stick = _Yardstick(
            *map(address, (block.value, magnitude, spread, addend)),
            wide.alpha,
            growth(wide, accumulator),
            underflow(wide, accumulator),
            accumulator.smallest_normal * max(1.0, abs(wide.alpha)),
            accumulator.largest,
            wide.has_epilogue,
        )
        for result, scan in zip(results, scans, strict=True):
            values, findings = result[block.part].contiguous(), _Findings()
            run_pass("scan", values, stick, values, block.rounded, findings)
            scan.add(findings, block)

    return reference(product, scan_block), scans


def roundings(product: Product) -> float:
    """A tensor core truncates each product, and the sum once for every four or more."""
    return 1.25 * product.k + 3 * product.has_epilogue


def growth(product: Product, accumulator: Format) -> float:
    """The worst error of truncated sums, relative to the largest partial sum."""
    first_order = 2 * accumulator.unit_roundoff * roundings(product)
    return first_order * (1 + first_order)


def underflow(product: Product, accumulator: Format) -> float:
    return accumulator.smallest_subnormal * (roundings(product) * max(1.0, abs(product.alpha)))


def term_sizes(wide: Product, dtype: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """For each output: the sum of |alpha * a * b| over K, and the root of the sum of squares."""
    # A tensor core aligns a subnormal as if it were the smallest normal number, and BLAS may
    # scale an operand by alpha first, which can make it one.
    least = dtype.smallest_normal
    if dtype == arithmetic_of(dtype).accumulator and least < abs(wide.alpha) < 1:
        least /= abs(wide.alpha)

    def sizes(operand: torch.Tensor) -> torch.Tensor:
        size = operand.abs().nan_to_num_(0.0, 0.0)
        return torch.maximum(size, size.sign().mul_(least), out=size)

    a, b = sizes(wide.a), sizes(wide.b)
    magnitude = torch.bmm(a, b)
    if dtype == FP64 and wide.k:
        # Squares would leave fp64's range, so each line is scaled by its largest value. Where
        # they underflow even so, the sum of magnitudes is a safe stand-in.
        a_scale = a.amax(2, keepdim=True).clamp_(min=FP64.smallest_normal)
        b_scale = b.amax(1, keepdim=True).clamp_(min=FP64.smallest_normal)
        root = torch.bmm(a.div_(a_scale).square_(), b.div_(b_scale).square_()).sqrt_()
        scaled = root * torch.minimum(a_scale, b_scale) * torch.maximum(a_scale, b_scale)
        spread = torch.where(root > math.ldexp(1, -450), scaled, magnitude)
    else:
        spread = torch.bmm(a.square_(), b.square_()).sqrt_()
    if wide.alpha != 1:
        magnitude, spread = magnitude.mul_(abs(wide.alpha)), spread.mul_(abs(wide.alpha))
    return magnitude, spread.clamp_(max=FP64.largest) if dtype == FP64 else spread

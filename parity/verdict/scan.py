"""One look at every element of each result, block by block beside the reference."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from parity.core.arithmetic import arithmetic_of
from parity.core.formats import FP32, FP64, Format
from parity.numerics.passes import address, launch, run_pass
from parity.numerics.product import Product
from parity.numerics.reference import ExactBlock, reference

MIN_FOR_STATISTICS = 64  # elements; their noise is then known to about a tenth
_MANY_OUTPUTS = 4000  # past this, the scan saves time by polling only some for a lost term
# Noise under these levels can hide no named loss.
_QUIET = 4e-5  # a fifth of TF32's, or of two slices merged in fp16
_QUIET_IN_FP32 = 2e-6, 3.3e-6  # half and three quarters of that of three bf16 passes
_IN_ORDER = 0.4  # a little over the noise of a sum in order, in unit roundoffs times the root of K

_COUNTS = (
    *("judged", "inexact", "beyond_bound"),
    *("bad_nonfinite", "order_overflows", "narrow_overflows"),
    *("loud", "polled", "sensitive"),
)
_SUMS = ("excess_by_quiet", "excess_by_scale", "excess_by_term")


class _Yardstick(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("value", "magnitude", "spread", "addend")),
        *((name, ctypes.c_void_p) for name in ("row_terms", "column_terms")),
        *((name, ctypes.c_double) for name in ("alpha", "unit", "step_unit", "weight_unit")),
        *((name, ctypes.c_double) for name in ("underflow", "least_scale", "limit")),
        *((name, ctypes.c_double) for name in ("quiet_by_spread", "quiet_by_scale")),
        *((name, ctypes.c_int64) for name in ("rows", "columns", "has_epilogue", "last_roundings")),
        *((name, ctypes.c_int64) for name in ("few_outputs", "many_outputs")),
    )


class _Findings(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int32) for name in (*_COUNTS, "worst_index")),
        *((name, ctypes.c_double) for name in (*_SUMS, "worst_rank", "worst_value", "worst_exact")),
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
    loud: int = 0
    polled: int = 0
    sensitive: int = 0
    excess_by_quiet: float = 0.0
    excess_by_scale: float = 0.0
    excess_by_term: float = 0.0
    worst_rank: float = -1.0
    worst: tuple[int, int, int] | None = None  # matrix, row, column
    worst_value: float | None = None
    worst_exact: float | None = None

    @property
    def quiet(self) -> bool:
        """Whether the errors are so small that they need no closer look."""
        return self.excess_by_quiet <= self.judged and not (self.loud or self.beyond_bound)

    @property
    def noise(self) -> float:
        """The root mean square error before the last rounding, relative to each sum's size."""
        return math.sqrt(max(self.excess_by_scale, 0) / max(self.judged, 1))

    def add(self, findings: _Findings, block: ExactBlock) -> None:
        for name in (*_COUNTS, *_SUMS):
            setattr(self, name, getattr(self, name) + getattr(findings, name))
        if findings.worst_rank > self.worst_rank:
            _, m, n = block.value.shape
            line, column = divmod(findings.worst_index, n)
            matrices, rows, columns = block.part
            self.worst = matrices.start + line // m, rows.start + line % m, columns.start + column
            self.worst_rank = findings.worst_rank
            self.worst_value, self.worst_exact = findings.worst_value, findings.worst_exact


class TermSizes(NamedTuple):
    magnitude: torch.Tensor  # for each output, the sum of |alpha * a * b| over K
    spread: torch.Tensor  # the root of the sum of their squares
    a_live: torch.Tensor  # 1 where `a` is not zero, else 0
    b_live: torch.Tensor


def scan_results(
    product: Product, results: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, list[Scan]]:
    """The reference, and what each result looks like beside it."""
    scans = [Scan() for _ in results]
    dtype, accumulator = product.dtype, product.arithmetic.accumulator
    scaling, shape = max(1.0, abs(product.alpha)), product.shape
    # The higher level is for a K so long that healthy sums would pass the lower one.
    in_order = _IN_ORDER * accumulator.unit_roundoff * math.sqrt(product.k)
    quiet_by_scale = sorted((*_QUIET_IN_FP32, in_order))[1] if dtype == FP32 else math.inf

    def scan_block(block: ExactBlock) -> None:
        wide = block.wide
        magnitude, spread, a_live, b_live = term_sizes(as_summed(block.source, wide), dtype)
        addend = None if wide.c is None else wide.c * wide.beta
        row_terms, column_terms = a_live.sum(2), b_live.sum(1).contiguous()
        stick = _Yardstick(
            *map(address, (block.value, magnitude, spread, addend, row_terms, column_terms)),
            wide.alpha,
            accumulator.unit_roundoff,
            product.arithmetic.step_unit,
            dtype.unit_roundoff * product.is_weight_only,
            accumulator.smallest_subnormal * scaling,
            accumulator.smallest_normal * scaling,
            accumulator.largest,
            _QUIET,
            quiet_by_scale,
            *block.value.shape[1:],
            wide.has_epilogue,
            last_roundings(product),
            math.prod(shape) < MIN_FOR_STATISTICS,
            math.prod(shape) > _MANY_OUTPUTS,
        )
        for result, scan in zip(results, scans, strict=True):
            part = result if block.value.shape == shape else result[block.part]
            values, findings = part.contiguous(), _Findings()
            run_pass("scan", values, stick, values, block.rounded, findings)
            scan.add(findings, block)

    return reference(product, scan_block), scans


def last_roundings(product: Product) -> int:
    """At most three for alpha, beta and the addend, and three more for the scales."""
    return 3 * product.has_epilogue + 3 * bool(product.scale_b)


def as_summed(source: Product, wide: Product) -> Product:
    """For the sizes of its terms. (a @ b - sum(a) * zero_b) * scale_b rounds before it cancels."""
    if not source.scale_b or (zeros := source.scale_b.zeros) is None:
        return wide
    scale = replace(source.scale_b, zeros=-zeros.abs())
    return replace(wide, b=scale.decode(source.b.double().abs().contiguous()))


def term_sizes(wide: Product, dtype: Format) -> TermSizes:
    # A tensor core aligns a subnormal as if it were the smallest normal number, and BLAS may
    # scale an operand by alpha first, which can make it one. Scales have moved the
    # subnormals of their operands elsewhere.
    least = 0.0 if dtype.size == 1 else dtype.smallest_normal
    if least < abs(wide.alpha) < 1 and dtype == arithmetic_of(dtype).accumulator:
        least /= abs(wide.alpha)

    def sizes(operand: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # `widen` leaves no gaps, so all three have their elements in one order.
        size, live = torch.empty_like(operand), torch.empty_like(operand)
        launch("sizes", operand.device, operand.numel(), operand, least, size, live)
        return size, live

    (a, a_live), (b, b_live) = sizes(wide.a), sizes(wide.b)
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
    spread = spread.clamp_(max=FP64.largest) if dtype == FP64 else spread
    return TermSizes(magnitude, spread, a_live, b_live)

"""What an FP8 result says of the values that were quantised to it."""

import math
from typing import NamedTuple

import torch

from parity.core.formats import BF16, Format
from parity.numerics.product import Product
from parity.numerics.reference import ExactBlock, reference
from parity.verdict.scan import term_sizes


class Unquantised(NamedTuple):
    values: torch.Tensor  # in fp64, times the scale
    # In fp32: of all values that give the result, the nearest to the truth. So the scan finds no
    # more error in it than the sums had.
    stand_in: torch.Tensor
    sensitive: float  # the elements in which a lost term is expected to show


def unquantised(product: Product, result: torch.Tensor) -> Unquantised:
    format, scale = product.out_dtype, product.scale_out
    values, stand_in, sensitive = result.double() * scale, result.float(), 0.0
    largest = format.largest * abs(scale)

    def add(block: ExactBlock) -> None:
        nonlocal sensitive
        given, exact = values[block.part], block.value
        # Past the range, some conversions saturate and others give NaN or infinity.
        is_past = ~given.isfinite() & (exact.abs() >= largest * (1 - format.unit_roundoff))
        is_past &= given.isnan() | (given.sign() == exact.sign())
        given.copy_(torch.where(is_past, exact.sign() * largest, given))
        low, high = cell_of(given, scale, format)
        is_number = given.isfinite() & ~exact.isnan()
        stand_in[block.part] = torch.where(is_number, exact.clamp(low, high), given)
        term = term_sizes(block.wide, product.dtype).magnitude / max(product.k, 1)
        shift = term - 2 * BF16.unit_roundoff * given.abs()
        sensitive += float((shift / (high - low)).nan_to_num(0).clamp(0, 1).sum())

    reference(product.with_fp32_result(), add)
    return Unquantised(values, stand_in, sensitive)


def cell_of(values: torch.Tensor, scale: float, format: Format) -> tuple[torch.Tensor, ...]:
    """The range that is quantised to each. It may be held in bf16 before the scale, and after."""

    def upper_end(codes: torch.Tensor) -> torch.Tensor:
        # The step halves below a power of two.
        sizes = codes.nextafter(codes.new_tensor(math.inf)).abs().clamp(min=format.smallest_normal)
        ends = codes + torch.exp2(torch.frexp(sizes).exponent - 1.0) * format.unit_roundoff
        ends += 2 * BF16.unit_roundoff * ends.abs()
        return ends.masked_fill(codes >= format.largest, math.inf) * abs(scale)

    codes = values / abs(scale)
    return -upper_end(-codes), upper_end(codes)

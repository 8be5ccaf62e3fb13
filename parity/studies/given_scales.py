"""The scales, zero points and offsets that a user gives to `check`."""

from itertools import pairwise

import torch

from parity.core.blocks import parse_scales, scales_of
from parity.core.errors import InputError
from parity.core.formats import E4M3, E8M0, FP32, Format
from parity.core.operand import Operand
from parity.store.tensors import RAW_BYTES, fits, from_bits

_NVFP4_BLOCK = 16  # values of k. Its scales are e4m3, where the MX formats have e8m0.


def read_scales(
    a: torch.Tensor, b: torch.Tensor, scale_a: torch.Tensor | None, scale_b: torch.Tensor | None
) -> tuple[str, dict[str, torch.Tensor], list[str]]:
    """`Matmul.scales`, the scales by role, and notes. A scale that is not given is 1."""
    if min(a.ndim, b.ndim) < 2:
        raise InputError("operands with scales are matrices. Save a vector as [1, K] or [K, 1].")
    given = [torch.ones(()) if scale is None else scale for scale in (scale_a, scale_b)]
    is_a_scaled = a.element_size() == 1
    kinds = scales_of(given[0].shape if is_a_scaled else None, given[1].shape, a.shape, b.shape)
    scales, notes = {}, []
    sides = zip("ab", given, (a, b), parse_scales(kinds), strict=True)
    for role, stored, operand, block in list(sides)[not is_a_scaled :]:
        name, in_bytes = f"scale_{role}", E4M3 if block.depth == _NVFP4_BLOCK else E8M0
        scale = from_bits(stored, in_bytes, name)
        shape = Operand(FP32, tuple(operand.shape), scale=block).companions(role)[name].shape
        scales[name] = _in_fp32(scale, name).expand(shape)
        if not is_a_scaled and not scales[name].isfinite().all():
            raise InputError(
                f"{name} holds NaN or infinity. Each scale of a weight must be finite."
            )
        groups, k = shape[-2] if role == "b" and shape else 1, a.shape[-1]
        if not is_a_scaled and groups > 1 and k % groups == 0 and k // groups != block.depth:
            notes.append(
                f"{name} was read as groups of {block.depth:,}, the last one shorter. Groups of "
                f"{k // groups:,} have no verdict, since their size is no power of two."
            )
        if stored.dtype == RAW_BYTES:
            notes.append(f"{name} holds bytes, which were read as {in_bytes}.")
        if not fits(scale, FP32):
            notes.append(f"{name} was rounded to fp32, in which every library takes scales.")
    return kinds, scales, notes


def read_zero_points(stored: torch.Tensor, scale_b: torch.Tensor, format: Format) -> torch.Tensor:
    """As `scale_b` is laid out. One number stands for them all."""
    zeros = stored.double() if stored.dtype == RAW_BYTES else from_bits(stored, format, "zero_b")
    zeros = zeros.double()
    if zeros.numel() != 1 and zeros.shape != scale_b.shape:
        turned = " It looks transposed." * (zeros.shape == scale_b.shape[::-1])
        raise InputError(
            f"zero_b {list(zeros.shape)} does not fit scale_b {list(scale_b.shape)}. There is one "
            f"zero point for each scale.{turned}"
        )
    if not zeros.isfinite().all():
        raise InputError("zero_b holds NaN or infinity. Each zero point must be finite.")
    # A fitted zero point, which is seldom whole, may lie anywhere.
    if format.is_integer and zeros.equal(zeros.round()) and not fits(zeros, format):
        half = format.largest + 1
        raise InputError(
            f"zero_b runs from {zeros.min():g} to {zeros.max():g}, and {format} from {-half:g} to "
            f"{half - 1:g}. If the codes were unsigned, subtract {half:g} from B and from zero_b."
        )
    return _in_fp32(zeros, "zero_b").expand(scale_b.shape)


def read_scale_out(stored: torch.Tensor | None) -> torch.Tensor:
    scale = torch.ones(()) if stored is None else from_bits(stored, None, "scale_out")
    if scale.numel() != 1 or not 0 < scale.double().abs() < torch.inf:
        raise InputError("scale_out must be one finite number other than 0. It divides the result.")
    return _in_fp32(scale, "scale_out")


def _in_fp32(scale: torch.Tensor, role: str) -> torch.Tensor:
    wide, narrow = scale.double(), scale.float()
    lost = (narrow - wide).abs() > wide.abs() * FP32.unit_roundoff
    if lost.any():
        raise InputError(f"{role} has values outside fp32's range, such as {wide[lost][0]:g}.")
    return narrow.reshape(()) if narrow.numel() == 1 else narrow


def read_groups(offsets: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    """The rows of each group, from the row at which each ends."""
    if (a.ndim, b.ndim) != (2, 3):
        raise InputError(
            f"with offsets, A is M x K and B is G x K x N, with one matrix for each group. These "
            f"are {list(a.shape)} and {list(b.shape)}."
        )
    if offsets.is_floating_point() or offsets.ndim != 1:
        raise InputError("offsets must be a list of integers: the row at which each group ends.")
    ends, rows = offsets.tolist(), a.shape[0]
    if len(ends) != len(b) or not ends:
        has_start = len(ends) == len(b) + 1 and ends[0] == 0
        raise InputError(
            f"there are {len(ends):,} offsets, and B has {len(b):,} matrices. Give one for each "
            f"group: the row at which it ends.{' Drop the leading 0.' * has_start}"
        )
    hint = " These look like sizes: give their running sum." * (sum(ends) == rows)
    for place, (start, end) in enumerate(pairwise([0, *ends])):
        if end < start:
            raise InputError(f"offsets must not fall, but [{place}] is {end} after {start}.{hint}")
    if ends[-1] > rows:
        raise InputError(f"offsets overrun A: the last is {ends[-1]:,}, and A has {rows:,} rows.")
    if ends[-1] < rows:
        raise InputError(
            f"offsets end at row {ends[-1]:,}, and A has {rows:,}."
            + (hint or " Rows in no group have no right answer: cut them from A and the results.")
        )
    return tuple(end - start for start, end in pairwise([0, *ends]))

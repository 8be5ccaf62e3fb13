"""The values of a case's operands."""

import hashlib
from collections.abc import Sequence

import torch

from parity.core.case import Case
from parity.core.choices import ALL_FAMILIES
from parity.core.formats import FP16, FP32, INT4, INT8, Format
from parity.numerics.passes import run_pass
from parity.numerics.tensors import bits, torch_dtype

Operands = dict[str, torch.Tensor]  # by role, in the shapes of `Case.roles`
# `Role` in csrc/generate.h
_ROLES = {"a": 0, "g": 0, "b": 1, "c": 2, "scale_a": 3, "scale_b": 3, "scale_out": 3, "zero_b": 1}
_ROLES |= dict.fromkeys(("q", "k", "v", "mask"), 0)


def make_operands(case: Case, seed: int, device: str) -> Operands:
    return {role: make_operand(case, seed, device, role) for role in case.roles}


def make_operand(case: Case, seed: int, device: str, role: str) -> torch.Tensor:
    if isinstance(values := case.own_operand(seed, device, role), torch.Tensor):
        return values
    shape, own = case.roles[role].shape, case.roles[role].distinct_shape
    length, stride = case.summed_axis(role)
    return generate(case, seed, role, own, device, stride, length).expand(shape)


def generate(
    case: Case,
    seed: int,
    role: str,
    shape: Sequence[int],
    device: str,
    lines: int,
    length: int,
    line_ids: torch.Tensor | None = None,
) -> torch.Tensor:
    """The arguments are those of `Generate` in csrc/generate.h."""
    digest = hashlib.blake2b(f"{seed} {case.name} {role}".encode(), digest_size=8).digest()
    key = int.from_bytes(digest, "little")

    def drawn(held: Format, family: str, within: Format) -> torch.Tensor:
        out = torch.empty(shape, dtype=torch_dtype(held), device=device)
        kind = ALL_FAMILIES.index(family), _ROLES[role], within.max_exponent
        run_pass("generate", out, out, line_ids, lines, length, key, *kind)
        return out

    if role == "zero_b":  # over all of the range
        zeros = drawn(INT8, "single", INT8 if case.roles["b"].format == INT8 else INT4).float()
        return zeros + (zeros % 3 == 0) / 2 if _has_half_zero_points(case) else zeros
    format = case.roles[role].format
    values = drawn(format, case.inputs, format if role == "b" else case.dtype)
    return _fitted_scales(case, role, values) if role.startswith("scale") else values


def _has_half_zero_points(case: Case) -> bool:
    """Fitted ones are seldom whole. In int8, a code less a half would not fit bf16."""
    weights = case.roles["b"]
    return case.inputs == "single" and weights.zero_points and weights.format == INT4


def _fitted_scales(case: Case, role: str, scales: torch.Tensor) -> torch.Tensor:
    """As a quantiser would choose them. Each step is exact."""
    if role == "scale_out":  # the usual sum is about the root of K
        return scales * 2.0 ** (case.k.bit_length() // 2 - 3)
    operand = case.roles[role[-1]]
    if operand.format == INT8:
        scales = scales / 32
    if case.roles["a"].scale:
        return scales
    # Beside an unscaled A they are numbers of its format, and so is a scale times a zero point.
    is_negative = (bits(scales) & 1).bool() & (case.inputs == "single")  # as GGUF's may be
    if case.dtype == FP16:
        scales = scales.clamp(2**-12, 2**6)
    scales = scales.where(~is_negative, -scales)
    kept = case.dtype.precision - INT4.precision * operand.zero_points - _has_half_zero_points(case)
    return (bits(scales) & -(1 << FP32.precision - kept)).view(torch.float32)

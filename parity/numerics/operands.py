"""The values of a case's operands."""

import hashlib
from collections.abc import Sequence

import torch

from parity.core.case import Case
from parity.core.choices import ALL_FAMILIES
from parity.numerics.passes import run_pass
from parity.numerics.tensors import torch_dtype

Operands = dict[str, torch.Tensor]  # by role, in the shapes of `Case.roles`
_ROLES = {"a": 0, "g": 0, "b": 1, "c": 2, "scale_a": 3, "scale_b": 3}  # `Role` in csrc/generate.h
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
    out = torch.empty(shape, dtype=torch_dtype(case.roles[role].format), device=device)
    format = case.roles[role].format if role == "b" else case.dtype
    kind = ALL_FAMILIES.index(case.inputs), _ROLES[role], format.max_exponent
    run_pass("generate", out, out, line_ids, lines, length, key, *kind)
    return out

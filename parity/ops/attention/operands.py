"""The values of an attention's operands, and its masks."""

from collections.abc import Callable
from dataclasses import replace

import torch

from parity.numerics.operands import generate
from parity.ops.attention.case import Attention

# The roles to which a family applies, where that is not all. Scores of a wide range would leave no
# softmax to judge, and a key that is not finite would leave no query.
_ONLY_IN = {"wide": "", "subnormal": "", "single": "", "nonfinite": "q", "outliers": "qk"}
_SHARPNESS = 32  # of a `single` query, which is this multiple of a key
_HEADROOM = 16  # binades above V, since a kernel sums before it divides
_ALLOWED = -26  # and above: 60% of the values of int8


def make_operand(case: Attention, seed: int, device: str, role: str) -> torch.Tensor:
    def drawn(role: str, family: str = "normal") -> torch.Tensor:
        shape = case.roles[role].shape
        return generate(replace(case, inputs=family), seed, role, shape, device, 1, shape[-1])

    if role == "mask":
        if not case.roles[role].format.is_integer:
            return drawn(role)
        return allowed_keys(case, drawn(role, "uniform")).view(torch.int8)
    if role == "q" and case.inputs == "single":  # one key takes nearly all of a query's weight
        keys = drawn("k")[:, :, torch.arange(case.m, device=device) * 7 % case.n]
        return _SHARPNESS * keys.repeat_interleave(case.group, 1)
    values = drawn(role, case.inputs if role in _ONLY_IN.get(case.inputs, role) else "normal")
    if role == "g":  # or dK and dV would have no one right answer
        values[:, :, : case.keyless] = 0
    if role == "v" and (exponent := _exponents(case)):
        powers = [2.0 ** exponent(column) for column in range(values.shape[-1])]
        values = (values.double() * values.new_tensor(powers, dtype=torch.float64)).to(values.dtype)
    return values


def _exponents(case: Attention) -> Callable[[int], int] | None:
    """Of the power of two by which each column of V is scaled."""
    if case.inputs == "subnormal":
        return lambda column: case.dtype.min_exponent
    most = 3 if case.grad else max(case.dtype.max_exponent - _HEADROOM, 12)
    is_wide = case.inputs in ("wide", "single")
    return (lambda column: most - column * 37 % (2 * most + 1)) if is_wide else None


def allowed_keys(case: Attention, noise: torch.Tensor) -> torch.Tensor:
    """A mask of the case's kind, from uniform int8 of its shape. Each query is allowed some key."""
    keys = torch.arange(noise.shape[-1], device=noise.device)
    chosen = (noise[..., :1].long() + 128) * len(keys) // 256
    if case.mask == "padding":  # on the right, or on the left
        return torch.where(noise[..., -1:] > 0, keys <= chosen, keys >= chosen)
    return (noise >= _ALLOWED) | (keys == chosen)

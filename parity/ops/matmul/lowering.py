"""The product that a matmul, or one of its gradients, asks of its operands."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from parity.core.formats import E2M1
from parity.numerics.operands import Operands, generate, make_operand
from parity.numerics.product import Product
from parity.numerics.scales import Scale
from parity.numerics.tensors import torch_dtype
from parity.ops.matmul.case import Matmul


def make_part(case: Matmul, seed: int, part: Sequence[Sequence[int]]) -> Product:
    """Some matrices, rows and columns of a product, made on a CPU without the rest.

    The case has no addend, gradient or stored operands.
    """
    matrices, rows, columns = map(torch.tensor, part)

    def lines_of(role: str, chosen: torch.Tensor, side: int) -> torch.Tensor:
        batch = case.roles[role].distinct_shape[:-2]
        owners = torch.arange(math.prod(batch)).view(batch)
        if role == "a" or not case.groups:
            owners = owners.expand(case.batch).flatten()[matrices]
        shape = [len(owners), case.k, case.k]
        shape[1 if role == "a" else 2] = len(chosen)
        ids = owners[:, None] * side + chosen
        return generate(case, seed, role, shape, "cpu", len(chosen), case.k, ids)

    a, b = lines_of("a", rows, case.m), lines_of("b", columns, case.n)
    if case.is_plain:
        return Product(a, b, case.out_dtype)
    # Scales and groups are selected from a product whose operands take no memory.
    operands = {
        role: torch.empty((), dtype=torch_dtype(each.format)).expand(each.shape)
        if role in ("a", "b")
        else make_operand(case, seed, "cpu", role)
        for role, each in case.roles.items()
    }
    whole = lower(case, operands)
    groups, owners = whole.groups_among(rows) if case.groups else ((), slice(None))
    return replace(
        whole,
        a=a,
        b=b[owners],
        scale_a=whole.scale_a and whole.scale_a.select(matrices, rows, case.m),
        scale_b=whole.scale_b
        and whole.scale_b.select(owners if case.groups else matrices, columns, case.n),
        groups=groups,
    )


def lower(case: Matmul, operands: Operands) -> Product:
    a = operands["a"].reshape(*case.a_batch, case.m, case.k)
    b = operands["b"] if case.groups else operands["b"].reshape(*case.b_batch, case.k, case.n)
    out_shape = (*case.batch, case.m, case.n)
    if not case.grad:
        c = operands["c"].expand(case.out_shape).reshape(out_shape) if "c" in operands else None
        b_batch = (len(case.groups),) if case.groups else case.batch
        return Product(
            _stack(a, case.batch),
            _stack(b, b_batch),
            case.out_dtype,
            None if c is None else _stack(c, case.batch),
            case.alpha,
            case.beta,
            _scale(case, operands, "a", case.batch),
            _scale(case, operands, "b", b_batch),
            case.groups,
            case.activation,
            case.fast_accum,
            unpacked=E2M1 if case.roles["a"].format == case.roles["b"].format == E2M1 else None,
            scale_out=float(operands.get("scale_out", 1)),
        )

    g = operands["g"].reshape(out_shape)
    if case.grad == "c":
        g = _gather_repeats(operands["g"][..., None, None], case.result_shape)
        ones = g.new_ones(1, 1, g.shape[1])
        return Product(ones, g[:, :, 0].T[None], case.dtype, alpha=case.beta)
    left, right, batch = (g, b.mT, case.a_batch) if case.grad == "a" else (a.mT, g, case.b_batch)
    # A broadcast operand's gradient also sums over the batch, which therefore joins K.
    left = _gather_repeats(left.mT.expand(*case.batch, -1, -1), batch).mT
    right = _gather_repeats(right.expand(*case.batch, -1, -1), batch)
    return Product(left, right, case.dtype, alpha=case.alpha)


def _scale(case: Matmul, operands: Operands, role: str, batch: tuple[int, ...]) -> Scale | None:
    if (block := case.roles[role].scale) is None:
        return None
    values, *zeros = (
        _stack(torch.atleast_2d(operands[name]), batch)
        for name in case.roles[role].companions(role)
    )
    return Scale.of(values, block, role, *zeros)


def _stack(matrices: torch.Tensor, batch: tuple[int, ...]) -> torch.Tensor:
    return matrices.expand(*batch, -1, -1).reshape(math.prod(batch), *matrices.shape[-2:])


def _gather_repeats(matrices: torch.Tensor, own: tuple[int, ...]) -> torch.Tensor:
    """For each index of the shape `own`, the matrices that it is broadcast to, stacked."""
    *batch, rows, columns = matrices.shape
    padded = [1] * (len(batch) - len(own)) + list(own)
    repeated = [axis for axis, size in enumerate(batch) if padded[axis] != size]
    kept = [axis for axis in range(len(batch)) if axis not in repeated]
    repeats = math.prod(batch[axis] for axis in repeated)
    ordered = matrices.permute(*kept, *repeated, len(batch), len(batch) + 1)
    return ordered.reshape(math.prod(own), repeats * rows, columns)

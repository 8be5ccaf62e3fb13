"""A product and its plan as the `Gemm` of csrc/gemm.h, for the twin and the GPU alike."""

import struct
from dataclasses import replace
from pathlib import Path

import torch

from parity.core.formats import FP32
from parity.core.plan import MERGES, Plan
from parity.numerics.product import Product
from parity.numerics.tensors import cut_to_tf32, torch_dtype

SOURCES = Path(__file__).parent / "csrc"
_GEMM = struct.Struct("P3q P3q P3q 2P 7q 2d 3i 2h")


def prepare(product: Product, plan: Plan, device_type: str) -> tuple[Product, Plan, torch.Tensor]:
    """The operands and the plan as the native code takes them, and an empty output.

    Raises ValueError for tensors that native code could not read safely.
    """
    a, b, c = product.a, product.b, product.c
    out_dtype, device = torch_dtype(product.out_dtype), a.device
    accumulator = product.arithmetic.accumulator
    if a.ndim != 3 or b.ndim != 3 or b.shape[:2] != (a.shape[0], a.shape[2]):
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} as batches")
    if b.dtype != a.dtype or product.out_dtype not in (product.dtype, accumulator):
        raise ValueError(f"{a.dtype} times {b.dtype} cannot give {out_dtype}")
    shape = product.shape
    if c is not None and (c.shape != shape or c.dtype != out_dtype):
        raise ValueError(f"c must be {shape} in {out_dtype}, not {tuple(c.shape)} in {c.dtype}")
    if device.type != device_type or b.device != device or (c is not None and c.device != device):
        raise ValueError(f"the operands must be on one {device_type} device")
    if not plan.is_valid:
        raise ValueError(f"a plan's counts must be 0 or more, and within their limits, not {plan}")
    if uses_tf32(product, plan):
        product = replace(product, a=cut_to_tf32(a, plan.tf32), b=cut_to_tf32(b, plan.tf32))
    if plan.dealt:
        product, plan = _deal(product, plan)
    return product, plan, torch.empty(shape, dtype=out_dtype, device=device)


def _deal(product: Product, plan: Plan) -> tuple[Product, Plan]:
    """Reorders K, padded with zeros, so that each slice's blocks lie together."""
    k, slices = product.k, plan.splits(product.k)
    if slices == 1:
        return product, replace(plan, width=0, dealt=0)
    turns = -(-k // (slices * plan.width))

    def reorder(lines: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(lines, (0, turns * slices * plan.width - k))
        return torch.unflatten(padded, 2, (turns, slices, plan.width)).transpose(2, 3).flatten(2)

    dealt = replace(product, a=reorder(product.a), b=reorder(product.b.mT).mT)
    return dealt, replace(plan, width=turns * plan.width, dealt=0)


def uses_tf32(product: Product, plan: Plan) -> bool:
    return bool(plan.tf32) and product.dtype == FP32


def describe(product: Product, plan: Plan, out: torch.Tensor, partials: int = 0) -> bytes:
    """Holds raw addresses, so the tensors must outlive it."""
    a, b, c, k = product.a, product.b, product.c, product.k
    b_batch, b_depth, b_column = b.stride()
    return _GEMM.pack(
        *(a.data_ptr(), *a.stride()),
        *(b.data_ptr(), b_batch, b_column, b_depth),
        *((0, 0, 0, 0) if c is None or product.beta == 0 else (c.data_ptr(), *c.stride())),
        *(out.data_ptr(), partials),
        *(*out.shape, k),
        *(min(plan.width or k, k), plan.splits(k), plan.lead if plan.lead < k else 0),
        *(product.alpha, product.beta),
        *(product.dtype.code, product.out_dtype.code, MERGES.index(plan.merge)),
        *(plan.half_step, uses_tf32(product, plan)),
    )

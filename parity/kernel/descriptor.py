"""A product and its plan as the `Gemm` of csrc/gemm.h, for the twin and the GPU alike."""

import struct
from dataclasses import replace
from pathlib import Path

import torch

from parity.core.choices import ACTIVATIONS
from parity.core.formats import FP8, FP32
from parity.core.plan import MERGES, SCALINGS, Plan
from parity.numerics.product import Product
from parity.numerics.scales import Scale
from parity.numerics.tensors import cut_to_tf32, torch_dtype

SOURCES = Path(__file__).parent / "csrc"
_GEMM = struct.Struct("P3q P3q P3q 2P 7q 2d 3i 2h P3q2i P3q2i q i 2h")
_WHOLE = 62  # `Scale::whole`
_NO_SCALE = (0, 0, 0, 0, _WHOLE, _WHOLE)
_ACTIVATIONS = ("", *ACTIVATIONS)


def prepare(product: Product, plan: Plan, device_type: str) -> tuple[Product, Plan, torch.Tensor]:
    """The operands and the plan as the native code takes them, and an empty output.

    Raises ValueError for tensors that native code could not read safely.
    """
    _check_operands(product)
    _check_epilogue(product)
    a, b, device = product.a, product.b, product.a.device
    scales = _checked_scales(product) if product.scale_a or product.scale_b else ()
    others = (b, product.c, *scales)
    if device.type != device_type or any(x is not None and x.device != device for x in others):
        raise ValueError(f"the operands must be on one {device_type} device")
    if not plan.is_valid:
        raise ValueError(f"a plan's counts must be 0 or more, and within their limits, not {plan}")
    if not applies(plan, product):
        raise ValueError(f"{product.dtype} is neither dealt nor summed in lanes, as in {plan}")
    if uses_tf32(product, plan):
        product = replace(product, a=cut_to_tf32(a, plan.tf32), b=cut_to_tf32(b, plan.tf32))
    if plan.dealt:
        product, plan = _deal(product, plan)
    out = torch.empty(product.shape, dtype=torch_dtype(product.out_dtype), device=device)
    return product, plan, out


def applies(plan: Plan, product: Product) -> bool:
    """Dealt slices and lanes replay kernels of cuBLAS that take no 8-bit operands."""
    return not ((plan.dealt or plan.lanes) and product.dtype.size == 1)


def _check_operands(product: Product) -> None:
    a, b, groups, dtype = product.a, product.b, product.groups, product.dtype
    if a.ndim != 3 or b.ndim != 3 or b.shape[:2] != (len(groups) or a.shape[0], a.shape[2]):
        raise ValueError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)} as batches")
    if groups and (a.shape[:2] != (1, sum(groups)) or min(groups) < 0):
        raise ValueError(f"groups of {groups} rows do not make up {tuple(a.shape)}")
    alike = b.dtype == a.dtype or (dtype in FP8 and product.b_dtype in FP8)
    stored = product.out_dtype in product.arithmetic.outputs and product.out_dtype not in FP8
    if not alike or product.unpacked or not stored:
        raise ValueError(f"{dtype} times {product.b_dtype} cannot give {product.out_dtype}")


def _check_epilogue(product: Product) -> None:
    c, shape, out_dtype = product.c, product.shape, torch_dtype(product.out_dtype)
    if c is not None and (c.shape != shape or c.dtype != out_dtype):
        raise ValueError(f"c must be {shape} in {out_dtype}, not {tuple(c.shape)} in {c.dtype}")
    if product.activation not in _ACTIVATIONS:
        raise ValueError(f"there is no activation {product.activation!r}")
    if product.out_dtype.is_integer and (product.has_epilogue or product.activation):
        raise ValueError("a product of integers takes no alpha, c or activation")


def _checked_scales(product: Product) -> tuple[torch.Tensor, torch.Tensor]:
    if not (product.scale_a and product.scale_b and product.dtype in FP8):
        raise ValueError("scales come in pairs, and only with FP8 operands")
    for scale, lines in (product.scale_a, product.a), (product.scale_b, product.b.mT):
        values, sides = _along_k(scale), (scale.block.lines, scale.block.depth)
        blocks = [
            -(-n // side) if side else 1 for n, side in zip(lines.shape[1:], sides, strict=True)
        ]
        needed = (lines.shape[0], *blocks)
        covered = all(have >= need for have, need in zip(values.shape, needed, strict=True))
        if values.dtype != torch.float32 or not covered or any(n & n - 1 for n in sides):
            raise ValueError(
                f"{tuple(scale.values.shape)} in {values.dtype} are not the fp32 scales of "
                f"{scale.role}, in blocks of {scale.block} whose sides are powers of two"
            )
    return product.scale_a.values, product.scale_b.values


def _along_k(scale: Scale) -> torch.Tensor:
    return scale.values if scale.role == "a" else scale.values.mT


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


def describe(
    product: Product, plan: Plan, out: torch.Tensor | None = None, partials: int = 0
) -> bytes:
    """Holds raw addresses, so the tensors must outlive it."""
    a, b, c, k = product.a, product.b, product.c, product.k
    b_batch, b_depth, b_column = b.stride()
    dtype = product.dtype
    lead, half_step = (plan.lead, plan.half_step) if dtype.size > 1 else (0, False)
    return _GEMM.pack(
        *(a.data_ptr(), *a.stride()),
        *(b.data_ptr(), b_batch, b_column, b_depth),
        *((0, 0, 0, 0) if c is None or product.beta == 0 else (c.data_ptr(), *c.stride())),
        *(0 if out is None else out.data_ptr(), partials),
        *(*product.shape, k),
        *(min(plan.width or k, k), plan.splits(k), lead if lead < k else 0),
        *(product.alpha, product.beta),
        *(dtype.code, product.out_dtype.code, MERGES.index(plan.merge)),
        *(half_step, uses_tf32(product, plan)),
        *_describe_scale(product.scale_a),
        *_describe_scale(product.scale_b),
        *(plan.promote if dtype in FP8 else 0, product.b_dtype.code),
        *(SCALINGS.index(plan.scaling), _ACTIVATIONS.index(product.activation)),
    )


def _describe_scale(scale: Scale | None) -> tuple[int, ...]:
    if scale is None:
        return _NO_SCALE
    values, sides = _along_k(scale), (scale.block.lines, scale.block.depth)
    shifts = (min(side.bit_length() - 1, _WHOLE) if side else _WHOLE for side in sides)
    return values.data_ptr(), *values.stride(), *shifts

"""The CUDA kernel's bits, computed on a CPU from a model of the tensor core."""

import ctypes
import functools
import struct
from dataclasses import replace

import torch

from parity.core.arch import TensorCore
from parity.core.formats import FP8
from parity.core.plan import FOLDS, Plan
from parity.kernel.descriptor import SOURCES, describe, prepare
from parity.native import build
from parity.numerics.product import Product
from parity.numerics.tensors import torch_dtype

_LANES = struct.Struct("4q")  # `Lanes` in csrc/lanes.cpp
_TENSOR_CORE = struct.Struct("4i")  # in csrc/tensor_core.h


@functools.cache
def library() -> ctypes.CDLL:
    twin = build.load("twin", [SOURCES / "twin.cpp", SOURCES / "lanes.cpp"])
    number = ctypes.c_int
    twin.twin_gemm.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p, number]
    twin.twin_gemm.restype = None
    twin.twin_lanes.argtypes = [ctypes.c_char_p, ctypes.c_char_p, number]
    twin.twin_lanes.restype = None
    return twin


def gemm(
    product: Product, plan: Plan, tensor_core: TensorCore, *, start: torch.Tensor | None = None
) -> torch.Tensor:
    """A contiguous batch x M x N result.

    The first slice's sums begin at +0, or at `start`, which lets a captured step be replayed.
    """
    product, plan, out = prepare(product, plan, "cpu")
    core = tensor_core.fp8 if product.dtype in FP8 else tensor_core
    if core is None:
        raise ValueError(f"this tensor core does not take {product.dtype}")
    if start is not None:
        accumulator = torch_dtype(product.arithmetic.accumulator)
        start = start.to("cpu", accumulator).expand(out.shape).contiguous()
    for rows, group in product.by_group():
        own = out[:, rows] if product.groups else out
        if plan.lanes:
            _sum_in_lanes(group, plan, own)
            continue
        library().twin_gemm(
            describe(group, plan, own),
            _TENSOR_CORE.pack(
                core.products, core.fraction_bits, core.exponent_floor, core.precision
            ),
            None if start is None else start[:, rows].data_ptr(),
            torch.get_num_threads(),
        )
    return out


def _sum_in_lanes(product: Product, plan: Plan, out: torch.Tensor) -> None:
    # Widening is exact, and the lanes read along K.
    accumulator = torch_dtype(product.arithmetic.accumulator)
    a, b = (lines.to(accumulator).contiguous() for lines in (product.a, product.b.mT))
    lanes = _LANES.pack(plan.lanes, plan.run, plan.chunk, FOLDS.index(plan.fold))
    widened = replace(product, a=a, b=b.mT)
    library().twin_lanes(describe(widened, plan, out), lanes, torch.get_num_threads())

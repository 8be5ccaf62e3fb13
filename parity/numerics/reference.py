"""The true product, rounded once to the output format."""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from parity.core.formats import FP32, FP64
from parity.numerics.passes import address, run_pass
from parity.numerics.product import Product
from parity.numerics.tensors import torch_dtype

# The most elements in a block's output, and in each of its operands (one line may be longer).
BLOCK_LIMITS = {"cpu": (2**20, 2**23), "cuda": (2**24, 2**26)}
# The strips (see csrc/block.h) that keep a device busy, and the longest that suits its caches.
STRIP_LIMITS = {"cpu": (1, 8), "cuda": (2**18, 64)}


class _Block(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("a", "b", "c", "a_norms", "b_norms", "value")),
        ("open", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("strips", "strips_per_column", "strip_length")),
        *((name, ctypes.c_int64) for name in ("m", "n", "k", "b_k_stride", "b_n_stride")),
        *((name, ctypes.c_double) for name in ("alpha", "beta")),
    )


@dataclass(frozen=True, slots=True)
class ExactBlock:
    part: tuple[slice, slice, slice]
    wide: Product  # this part's operands in fp64
    value: torch.Tensor  # the true result, to nearly fp64's precision
    rounded: torch.Tensor


def reference(
    product: Product, inspect: Callable[[ExactBlock], None] = lambda block: None
) -> torch.Tensor:
    """`inspect` sees each block while its fp64 values are still held."""
    product = product.without_ignored_terms()
    batch, m, n = product.shape
    outputs, operands = BLOCK_LIMITS[product.a.device.type]
    if 0 < batch * m * n <= outputs and batch * max(m, n) * product.k <= operands:
        block = _round_exactly((slice(0, batch), slice(0, m), slice(0, n)), widen(product))
        inspect(block)
        return block.rounded
    rounded = product.a.new_empty(product.shape, dtype=torch_dtype(product.out_dtype))
    for part in _parts(product, outputs, operands):
        block = _round_exactly(part, widen(product.select(part)))
        inspect(block)
        rounded[part] = block.rounded
    return rounded


def widen(product: Product) -> Product:
    def to_fp64(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(torch.float64, memory_format=torch.contiguous_format).contiguous()

    # Sums that the estimate leaves open walk down one column. On a GPU that is frequent only for
    # fp32; for fp64 every sum is open, and threads read neighbouring columns.
    by_columns = not product.b.is_cuda or product.out_dtype == FP32
    b = to_fp64(product.b.mT).mT if by_columns else to_fp64(product.b)
    c = None if product.c is None else to_fp64(product.c)
    return Product(to_fp64(product.a), b, product.out_dtype, c, product.alpha, product.beta)


def _parts(product: Product, outputs: int, operands: int) -> Iterator[tuple[slice, slice, slice]]:
    batch, m, n = product.shape
    if not batch * m * n:
        return
    lines = max(1, operands // max(product.k, 1))
    rows = min(m, lines, max(int(outputs**0.5), outputs // n))
    columns = min(n, lines, outputs // rows)
    matrices = max(1, min(outputs // (rows * columns), lines // max(rows, columns)))
    starts = range(0, batch, matrices), range(0, m, rows), range(0, n, columns)
    for i, row, column in itertools.product(*starts):
        yield slice(i, i + matrices), slice(row, row + rows), slice(column, column + columns)


def _round_exactly(part: tuple[slice, slice, slice], wide: Product) -> ExactBlock:
    a, b = wide.a, wide.b
    estimated = wide.out_dtype != FP64  # no fp64 estimate can decide an fp64 result
    value = torch.bmm(a, b) if estimated else a.new_empty(wide.shape)
    batch, m, n = value.shape
    enough, longest = STRIP_LIMITS[a.device.type]
    length = min(math.ceil(batch * m * n / enough), longest) if estimated else 1
    per_column = math.ceil(m / length)
    strips = batch * n * per_column
    a_norms = b_norms = undecided = None
    if estimated:
        a_norms = torch.linalg.vector_norm(a, dim=2)
        b_norms = torch.linalg.vector_norm(b, dim=1).contiguous()
        undecided = a.new_empty(strips, dtype=torch.int64)
    rounded = torch.empty_like(value, dtype=torch_dtype(wide.out_dtype))
    pointers = map(address, (a, b, wide.c, a_norms, b_norms, value, undecided))
    sizes = strips, per_column, length, m, n, wide.k, *b.stride()[1:]
    run_pass("round_exactly", rounded, _Block(*pointers, *sizes, wide.alpha, wide.beta), rounded)
    return ExactBlock(part, wide, value, rounded)

"""The true product, rounded once to the output format."""

import ctypes
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from parity.core.formats import FP8, FP32, FP64
from parity.numerics.activations import activate
from parity.numerics.passes import address, run_pass
from parity.numerics.product import Product
from parity.numerics.rounding import quantise, round_once
from parity.numerics.scales import Scale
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
        ("exact_terms", ctypes.c_int64),
    )


@dataclass(frozen=True, slots=True)
class ExactBlock:
    part: tuple[slice, slice, slice]  # it lies within one group
    source: Product  # this part's operands
    wide: Product  # the same, as `widen` gives them
    argument: torch.Tensor  # of the activation; without one, it is `value`
    value: torch.Tensor  # the true result, to nearly fp64's precision
    rounded: torch.Tensor


def reference(
    product: Product, inspect: Callable[[ExactBlock], None] = lambda block: None
) -> torch.Tensor:
    """`inspect` sees each block while its fp64 values are still held."""
    product = product.without_ignored_terms()
    batch, m, n = product.shape
    outputs, operands = BLOCK_LIMITS[product.a.device.type]
    is_small = 0 < batch * m * n <= outputs and batch * max(m, n) * product.k <= operands
    if is_small and not product.groups:
        block = _exact_block((slice(0, batch), slice(0, m), slice(0, n)), product)
        inspect(block)
        return block.rounded
    rounded = product.a.new_empty(product.shape, dtype=torch_dtype(product.out_dtype))
    for part in _parts(product, outputs, operands):
        block = _exact_block(part, product.select(part))
        inspect(block)
        rounded[part] = block.rounded
    return rounded


def widen(product: Product) -> Product:
    """In fp64, with the scales multiplied in. That is exact, since only one-byte codes have any."""

    def to_fp64(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(torch.float64, memory_format=torch.contiguous_format).contiguous()

    def scaled(wide: torch.Tensor, scale: Scale | None) -> torch.Tensor:
        return scale.decode(wide) if scale else wide

    # Sums that the estimate leaves open walk down one column. On a GPU that is frequent only for
    # fp32; for fp64 every sum is open, and threads read neighbouring columns.
    by_columns = not product.b.is_cuda or product.out_dtype == FP32
    b = to_fp64(product.b.mT).mT if by_columns else to_fp64(product.b)
    c = None if product.c is None else to_fp64(product.c)
    return Product(
        scaled(to_fp64(product.a), product.scale_a),
        scaled(b, product.scale_b),
        product.out_dtype,
        c,
        product.alpha,
        product.beta,
        groups=product.groups,
        activation=product.activation,
    )


def _parts(product: Product, outputs: int, operands: int) -> Iterator[tuple[slice, slice, slice]]:
    batch, m, n = product.shape
    if not batch * m * n:
        return
    lines = max(1, operands // max(product.k, 1))
    rows = min(m, lines, max(int(outputs**0.5), outputs // n))
    columns = min(n, lines, outputs // rows)
    matrices = max(1, min(outputs // (rows * columns), lines // max(rows, columns)))
    cuts = sorted({*range(0, m, rows), *itertools.accumulate(product.groups), m})
    bands = itertools.starmap(slice, itertools.pairwise(cuts))
    for i, band, j in itertools.product(range(0, batch, matrices), bands, range(0, n, columns)):
        yield slice(i, i + matrices), band, slice(j, j + columns)


def _exact_block(part: tuple[slice, slice, slice], source: Product) -> ExactBlock:
    wide = widen(source)
    if wide.out_dtype.is_integer:
        # fp64 adds these integers exactly. The result wraps, as the hardware's does.
        argument = torch.bmm(wide.a, wide.b)
        rounded = argument.long().to(torch_dtype(wide.out_dtype))
    elif wide.out_dtype in FP8:
        argument, _ = _round_exactly(replace(wide, out_dtype=FP32), exact_terms=False)
        rounded = quantise(argument, source.scale_out, wide.out_dtype)
    else:
        argument, rounded = _round_exactly(wide, exact_terms=source.scale_b is None)
    value = activate(wide.activation, argument)
    if wide.activation == "relu":  # it commutes with rounding, so it stays exact
        rounded = torch.where(rounded <= 0, 0, rounded)
    elif wide.activation:
        rounded = round_once(value, wide.out_dtype)
    return ExactBlock(part, source, wide, argument, value, rounded)


def _round_exactly(wide: Product, *, exact_terms: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The value before any activation: to nearly fp64's precision, and rounded once."""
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
    block = _Block(*pointers, *sizes, wide.alpha, wide.beta, exact_terms)
    run_pass("round_exactly", rounded, block, rounded)
    return value, rounded

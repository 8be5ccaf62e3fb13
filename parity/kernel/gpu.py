"""Runs the CUDA kernel on PyTorch's current stream, without waiting for it."""

import ctypes
import functools
import struct
from dataclasses import replace

import torch

from parity.core.arithmetic import arithmetic_of
from parity.core.formats import FP8, FP64
from parity.core.plan import Plan
from parity.kernel.descriptor import SOURCES, describe, prepare
from parity.kernel.planner import scale_depth, workspace_needed
from parity.kernel.tiles import PATHS, WIDEST, Tile, choose_tile
from parity.native import build
from parity.numerics.passes import stream_of
from parity.numerics.product import Product
from parity.numerics.tensors import torch_dtype

_SHARED_FILES = ("fma.cu", "mma.cu", "merge.cu", "dispatch.cpp", "tensor_maps.cpp")
_FP8_STAGE = 128  # values of k in one stage of wgmma's pipeline
_FP8_RUN_COLUMNS = 128  # `widest_run` in csrc/wgmma_fp8.cu
_TILE = struct.Struct("5i")  # `Tile` in csrc/launch.h


@functools.cache
def library(*, fp8: bool) -> ctypes.CDLL:
    """FP8's kernels take the longest to compile and few runs need them, so they are built apart."""
    name, own = ("kernel-fp8", "wgmma_fp8.cu") if fp8 else ("kernel", "wgmma.cu")
    kernel = build.load(name, [SOURCES / file for file in (own, *_SHARED_FILES)])
    kernel.gpu_suits_wgmma.argtypes = [ctypes.c_char_p]
    kernel.gpu_gemm.argtypes = [*[ctypes.c_char_p] * 2, *[ctypes.c_int] * 5, ctypes.c_void_p]
    kernel.gpu_gemm.restype = ctypes.c_char_p
    return kernel


def follows(plan: Plan, product: Product) -> bool:
    """Whether the CUDA kernel can. The twin follows every plan."""
    if product.dtype not in FP8:
        return not plan.lanes
    # The kernel promotes after every stage or never, and reads one scale a line for each stage.
    depth = scale_depth(product)
    whole_stages = plan.splits(product.k) == 1 or plan.width % _FP8_STAGE == 0
    if plan.promote == _FP8_STAGE:
        return whole_stages and depth % _FP8_STAGE == 0
    return whole_stages and plan.promote == 0 and depth in (0, _FP8_STAGE)


def gemm(
    product: Product,
    plan: Plan,
    workspace: torch.Tensor,
    *,
    tile: Tile | None = None,
    overlap: bool = True,
) -> torch.Tensor:
    """A contiguous batch x M x N result. Partial sums go through `workspace`, which holds bytes.

    The keywords change the speed and never a bit. `tile` forces one of `tiles.TILES`, and with it
    a path. `overlap` lets each kernel set itself up while the one before it is still running.
    """
    product, plan, out = prepare(product, plan, "cuda")
    if not follows(plan, product):
        raise ValueError(f"only the twin follows the plan {plan} for this product")
    if needed := workspace_needed(product.shape, product.k, product.dtype, plan):
        _check_workspace(workspace, needed, out.device)
    if not out.numel():
        return out
    if product.dtype.size == 1:
        product = replace(product, a=_along_k(product.a), b=_along_k(product.b.mT).mT)
    partials = workspace if needed else None
    groups = list(product.by_group())
    paths = (tile.path if tile else _path_for(group, plan) for _, group in groups)
    if product.activation and not needed and set(paths) != {"wgmma"}:
        # The merge kernel applies it, to whole sums.
        partials = torch.empty_like(out, dtype=torch_dtype(product.arithmetic.accumulator))
    # Groups that share no partial sums run side by side, so nothing may be launched between them.
    together = len(groups) if overlap and partials is None else 1
    address = 0 if partials is None else partials.data_ptr()
    kernel = library(fp8=product.dtype in FP8)
    for index, (rows, group) in enumerate(groups):
        descriptor = describe(group, plan, out[:, rows] if product.groups else out, address)
        chosen = tile or tile_for(group, plan, together)
        beside = 0 < index < together
        if error := _launch(kernel, descriptor, chosen, out.device, overlap, beside=beside):
            raise RuntimeError(f"the kernel ({chosen}, {plan}) did not launch: {error.decode()}")
    return out


def _along_k(lines: torch.Tensor) -> torch.Tensor:
    """Tensor cores read 8-bit operands only along K, in aligned runs of 16. Others are copied."""
    batch, count, k = lines.shape
    between_matrices, between_lines, step = lines.stride()
    aligned = not (lines.data_ptr() % 16 or between_lines % 16 or between_matrices % 16)
    apart = between_lines >= k and not 0 < between_matrices < k
    if step == 1 and aligned and apart:
        return lines
    distinct = lines if between_matrices else lines[:1]
    copy = lines.new_empty(len(distinct), count, -(-k // 16) * 16)[:, :, :k]
    return copy.copy_(distinct).expand(batch, -1, -1)


def tile_for(product: Product, plan: Plan, together: int = 1) -> Tile:
    """`together` such products share the GPU."""
    (batch, m, n), k, dtype = product.shape, product.k, product.dtype
    path, (_, sm_count) = _path_for(product, plan), _hardware(product.a.device.index)
    batch *= together if path == "wgmma" else 1
    return choose_tile(
        path, (batch, m, n), k, dtype, plan.splits(k), sm_count, widest_tile(product, plan)
    )


def _path_for(product: Product, plan: Plan) -> str:
    dtype, is_hopper = product.dtype, _hardware(product.a.device.index)[0] == 90
    if not arithmetic_of(dtype, tf32=bool(plan.tf32)).on_tensor_cores:
        return "mma" if dtype == FP64 and is_hopper else "fma"
    if dtype in FP8:
        return "wgmma"
    suits = is_hopper and library(fp8=False).gpu_suits_wgmma(describe(product, plan))
    return "wgmma" if suits else "mma"


def widest_tile(product: Product, plan: Plan) -> int:
    """Where each column of a run has a factor of its own, those take a wide tile's registers."""
    if not (product.scale_b and scale_depth(product)):
        return WIDEST
    shared = plan.scaling == "joint" and product.scale_b.block.lines % _FP8_RUN_COLUMNS == 0
    return WIDEST if shared else _FP8_RUN_COLUMNS


def _launch(
    kernel: ctypes.CDLL,
    descriptor: bytes,
    tile: Tile,
    device: torch.device,
    overlap: bool,
    *,
    beside: bool,
) -> bytes | None:
    """What went wrong, if anything did."""
    with torch.cuda.device(device.index):
        error: bytes | None = kernel.gpu_gemm(
            descriptor,
            _TILE.pack(PATHS.index(tile.path), tile.m, tile.n, tile.stages, tile.paired),
            device.index,
            *_hardware(device.index),
            overlap,
            beside,
            stream_of(device),
        )
    return error


@functools.cache
def _hardware(index: int) -> tuple[int, int]:
    properties = torch.cuda.get_device_properties(index)
    return 10 * properties.major + properties.minor, properties.multi_processor_count


def _check_workspace(workspace: torch.Tensor, needed: int, device: torch.device) -> None:
    if workspace.nbytes < needed:
        raise ValueError(f"the plan needs a workspace of {needed} bytes, not {workspace.nbytes}")
    if workspace.device != device or not workspace.is_contiguous() or workspace.data_ptr() % 16:
        raise ValueError(f"the workspace must be contiguous, aligned to 16 bytes and on {device}")

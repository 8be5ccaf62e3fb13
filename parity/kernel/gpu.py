"""Runs the CUDA kernel on PyTorch's current stream, without waiting for it."""

import ctypes
import functools
import struct

import torch

from parity.core.arithmetic import arithmetic_of
from parity.core.plan import Plan
from parity.kernel.descriptor import SOURCES, describe, prepare
from parity.kernel.planner import workspace_needed
from parity.kernel.tiles import PATHS, Tile, choose_tile
from parity.native import build
from parity.numerics.product import Product

_FILES = ("wgmma.cu", "fma.cu", "mma.cu", "merge.cu", "dispatch.cpp", "tensor_maps.cpp")
_TILE = struct.Struct("5i")  # `Tile` in csrc/launch.h


@functools.cache
def library() -> ctypes.CDLL:
    kernel = build.load("kernel", [SOURCES / name for name in _FILES])
    kernel.gpu_suits_wgmma.argtypes = [ctypes.c_char_p]
    kernel.gpu_gemm.argtypes = [*[ctypes.c_char_p] * 2, *[ctypes.c_int] * 4, ctypes.c_void_p]
    kernel.gpu_gemm.restype = ctypes.c_char_p
    return kernel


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
    if plan.lanes:
        raise ValueError(f"only the twin follows a plan with lanes, such as {plan}")
    product, plan, out = prepare(product, plan, "cuda")
    shape, k, dtype, device = product.shape, product.k, product.dtype, out.device
    if needed := workspace_needed(shape, k, dtype, plan):
        _check_workspace(workspace, needed, device)
    if not out.numel():
        return out
    descriptor = describe(product, plan, out, workspace.data_ptr())
    capability, sm_count = _hardware(device.index)
    if tile is None:
        if not arithmetic_of(dtype, tf32=bool(plan.tf32)).on_tensor_cores:
            path = "fma"
        else:
            path = "wgmma" if capability == 90 and library().gpu_suits_wgmma(descriptor) else "mma"
        tile = choose_tile(path, shape, k, dtype, plan.splits(k), sm_count)
    with torch.cuda.device(device.index):
        error = library().gpu_gemm(
            descriptor,
            _TILE.pack(PATHS.index(tile.path), tile.m, tile.n, tile.stages, tile.paired),
            device.index,
            capability,
            sm_count,
            overlap,
            torch.cuda.current_stream(device.index).cuda_stream,
        )
    if error:
        raise RuntimeError(f"the kernel ({tile}, {plan}) did not launch: {error.decode()}")
    return out


@functools.cache
def _hardware(index: int) -> tuple[int, int]:
    properties = torch.cuda.get_device_properties(index)
    return 10 * properties.major + properties.minor, properties.multi_processor_count


def _check_workspace(workspace: torch.Tensor, needed: int, device: torch.device) -> None:
    if workspace.nbytes < needed:
        raise ValueError(f"the plan needs a workspace of {needed} bytes, not {workspace.nbytes}")
    if workspace.device != device or not workspace.is_contiguous() or workspace.data_ptr() % 16:
        raise ValueError(f"the workspace must be contiguous, aligned to 16 bytes and on {device}")

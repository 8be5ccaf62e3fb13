"""Compiles and launches sketch.cu. PyTorch's own ops take some fifty launches for a sketch."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from . import driver
from .probes import HASHED_NAN, KEPT, LARGEST, TALLIES

_ELEMENTS = {
    torch.float64: "double",
    torch.float32: "float",
    torch.float16: "Float16",
    torch.bfloat16: "Bfloat16",
}
_THREADS, _SEGMENT, _PARTIAL = 128, 256, KEPT + 4
_JOB = struct.Struct("<29q")
_WORD = 8  # bytes


def compile_sketch(nvrtc: ctypes.CDLL, dtype: torch.dtype, arch: str) -> bytes:
    names = {"ELEMENT": _ELEMENTS[dtype], "THREADS": _THREADS, "SEGMENT": _SEGMENT}
    names |= {"KEPT": KEPT, "PARTIAL": _PARTIAL, "HASHED_NAN": HASHED_NAN, "LARGEST": LARGEST}
    names |= zip(("NAN_TALLY", "PLUS_TALLY", "MINUS_TALLY"), TALLIES)  # noqa: B905
    flags = [f"-arch={arch}", *(f"-D{name}={value}" for name, value in names.items())]
    options = (ctypes.c_char_p * len(flags))(*map(str.encode, flags))
    source = Path(__file__).with_name("sketch.cu").read_bytes()
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"sketch.cu", 0, None, None)
    try:
        if nvrtc.nvrtcCompileProgram(program, len(flags), options):
            raise OSError(f"NVRTC cannot compile sketch.cu for {arch}")
        nvrtc.nvrtcGetCUBINSize(program, ctypes.byref(size))
        nvrtc.nvrtcGetCUBIN(program, cubin := ctypes.create_string_buffer(size.value))
        return cubin.raw
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@cache
def kernels(dtype: torch.dtype, device: int) -> driver.Module | None:
    """None if this PyTorch has no NVRTC that knows the GPU."""
    try:
        nvrtc = ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        cubin = compile_sketch(nvrtc, dtype, arch)
        return driver.Module(cubin, device, ("sum_segments", "merge_bins"))
    except (OSError, driver.DriverError):
        return None


def launch_sketch(
    module: driver.Module,
    stack: torch.Tensor,
    tables: Sequence[torch.Tensor],
    widths: Sequence[int],
) -> torch.Tensor:
    """On the program's current stream. `widths` has the lines in a bin of rows, and of columns."""
    (batch, *shape), (matrix_stride, *strides) = stack.shape, stack.stride()
    sides, all_blocks, all_bins, scratch_size, size = [], 0, 0, 0, 0
    for axis, width in enumerate(widths):
        lines, length = batch * shape[axis], shape[1 - axis]
        segments, bins = -(-length // _SEGMENT), -(-lines // width)
        blocks = -(-lines // _THREADS) * segments
        form = lines, shape[axis], length, strides[axis], strides[1 - axis]
        sides.append(((*form, segments, blocks, width, bins), scratch_size, size))
        all_blocks, all_bins = all_blocks + blocks, all_bins + 2 + bins
        scratch_size += lines * segments * _PARTIAL
        size += (2 + bins) * KEPT + 2 * bins
    scratch, packed = (stack.new_empty(n, dtype=torch.int64) for n in (scratch_size, size + 2))
    fields = [stack.data_ptr(), matrix_stride, *(x.data_ptr() for x in tables)]
    fields.append(packed.data_ptr() + _WORD * size)
    for side, partials, start in sides:
        fields += *side, scratch.data_ptr() + _WORD * partials, packed.data_ptr() + _WORD * start
    stream = torch._C._cuda_getCurrentRawStream(stack.get_device())
    module.launch((all_blocks, all_bins), _THREADS, stream, _JOB.pack(*fields))
    return packed

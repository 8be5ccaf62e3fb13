"""Compiles and launches sketch.cu. PyTorch's own ops take some fifty launches for a sketch."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import NamedTuple

import torch

from . import driver
from .probes import HASHED_NAN, KEPT, LARGEST, TALLIES, bin_widths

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


class _Plan(NamedTuple):
    sides: Sequence[tuple[Sequence[int], int, int]]  # sizes; where partial and packed sums start
    blocks: tuple[int, int]  # of each kernel
    scratch: int  # words
    packed: int


@lru_cache(maxsize=1024)
def _plan(shape: tuple[int, ...], strides: tuple[int, ...], tokens: int) -> _Plan:
    sides, all_blocks, all_bins, scratch, packed = [], 0, 0, 0, 0
    for axis, width in enumerate(bin_widths(shape, tokens), 1):
        lines, length = shape[0] * shape[axis], shape[3 - axis]
        segments, bins = -(-length // _SEGMENT), -(-lines // width)
        blocks = -(-lines // _THREADS) * segments
        form = lines, shape[axis], length, strides[axis], strides[3 - axis]
        sides.append(((*form, segments, blocks, width, bins), _WORD * scratch, _WORD * packed))
        all_blocks, all_bins = all_blocks + blocks, all_bins + 2 + bins
        scratch += lines * segments * _PARTIAL
        packed += (2 + bins) * KEPT + 2 * bins
    return _Plan(sides, (all_blocks, all_bins), scratch, packed)


def launch_sketch(
    module: driver.Module, stack: torch.Tensor, tables: Sequence[torch.Tensor], tokens: int
) -> torch.Tensor:
    """On the program's current stream."""
    plan = _plan(stack.shape, strides := stack.stride(), tokens)
    scratch = stack.new_empty(plan.scratch, dtype=torch.int64)
    packed = scratch.new_empty(plan.packed + 2)
    partials, sums = scratch.data_ptr(), packed.data_ptr()
    fields = [stack.data_ptr(), strides[0], *map(torch.Tensor.data_ptr, tables)]
    fields.append(sums + _WORD * plan.packed)
    for sizes, in_partials, in_sums in plan.sides:
        fields += *sizes, partials + in_partials, sums + in_sums
    stream = torch._C._cuda_getCurrentRawStream(stack.get_device())
    module.launch(plan.blocks, _THREADS, stream, _JOB.pack(*fields))
    return packed

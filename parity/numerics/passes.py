"""Calls the fused element-wise passes in csrc/, on the device where the data is."""

import ctypes
from functools import cache
from pathlib import Path

import torch

from parity.native.build import load
from parity.numerics.tensors import format_of

_SOURCES = {"cpu": "cpu.cpp", "cuda": "gpu.cu"}
_BY_REFERENCE = ctypes.Structure, ctypes.c_uint64


class _Context(ctypes.Structure):
    _fields_ = (
        ("threads", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
        ("error", ctypes.c_char_p),
    )


@cache
def library(device: str) -> ctypes.CDLL:
    return load(f"numerics-{device}", [Path(__file__).parent / "csrc" / _SOURCES[device]])


def run_pass(name: str, over: torch.Tensor, *arguments: object) -> None:
    """Visits as many elements as `over` has, in its format. Tensors must be contiguous."""
    launch(name, over.device, format_of(over).code, over.numel(), *arguments)


def launch(name: str, device: torch.device, *arguments: object) -> None:
    """Calls `parity_<name>` in csrc/entry_points.h."""
    context = _Context(
        torch.get_num_threads(), stream_of(device) if device.type == "cuda" else None
    )
    getattr(library(device.type), f"parity_{name}")(*map(_to_c, (context, *arguments)))
    if context.error:
        raise RuntimeError(f"CUDA error in the {name} pass: {context.error.decode()}")


def stream_of(device: torch.device) -> int:
    # torch.cuda.current_stream takes longer than the launch itself. Triton asks in this way too.
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch._C._cuda_getCurrentRawStream(index)


def address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _to_c(value: object) -> object:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    if isinstance(value, _BY_REFERENCE):
        return ctypes.byref(value)
    if isinstance(value, float):
        return ctypes.c_double(value)
    return value

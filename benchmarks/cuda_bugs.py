"""A CUDA kernel that is healthy, writes one element past `out`, or runs on the wrong stream.

parity hunt --function benchmarks/cuda_bugs.py:wrong_stream --dtype fp32 --seconds 10
"""

import ctypes
from pathlib import Path

import torch

from parity.native.build import load

LIBRARY = load("cuda-bugs", [Path(__file__).with_suffix(".cu")])


class Matrix(ctypes.Structure):
    _fields_ = (("values", ctypes.c_void_p), ("strides", 2 * ctypes.c_int64))


def launch(a, b, out, *, spills=False, stream=None):
    if a.ndim != 2 or b.ndim != 2 or a.dtype != torch.float32:
        raise NotImplementedError
    out = a.new_empty(len(a), b.shape[1]) if out is None else out
    LIBRARY.launch(
        *(Matrix(x.data_ptr(), x.stride()) for x in (a, b, out)),
        *map(ctypes.c_int64, (*out.shape, len(b))),
        ctypes.c_bool(spills),
        ctypes.c_void_p(torch.cuda.current_stream().cuda_stream if stream is None else stream),
    )
    return out


def healthy(a, b, out=None):
    return launch(a, b, out)


def writes_past_out(a, b, out=None):
    return launch(a, b, out, spills=out is not None)


def wrong_stream(a, b, out=None):
    return launch(a, b, out, stream=0)

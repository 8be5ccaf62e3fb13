"""The tensor hash, and how far apart two tensors are."""

import ctypes
import hashlib

import numpy as np
import torch
from numpy.typing import NDArray

from parity.core.rows import Metrics
from parity.numerics.passes import run_pass
from parity.numerics.tensors import format_of

_WINDOW_BITS = 10
_WINDOW = 2**_WINDOW_BITS


class _Distance(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("mismatched", "nonfinite", "finite")),
        ("max_ulp", ctypes.c_uint64),
        *((name, ctypes.c_double) for name in ("max_abs", "max_rel")),
    )


def tensor_hash(*tensors: torch.Tensor) -> str:
    """Covers formats, shapes and bits, all NaNs being alike. Stored runs depend on it."""
    digest = hashlib.blake2b(digest_size=8)
    for tensor in tensors:
        total = ctypes.c_uint64()
        run_pass("hash", tensor, tensor.contiguous(), total)
        digest.update(f"{format_of(tensor)} {list(tensor.shape)} {total.value};".encode())
    # The letter keeps spreadsheets from reading a hash as a number.
    return f"h{digest.hexdigest()}"


def measure(values: torch.Tensor, others: torch.Tensor, *, against_reference: bool) -> Metrics:
    """The tensors have one format and as many elements."""
    values, others = values.contiguous(), others.contiguous()

    def count(start: int, shift: int) -> tuple[_Distance, NDArray[np.int64], NDArray[np.int64]]:
        distance, bins = _Distance(), (ctypes.c_int64 * (_WINDOW + 65))()
        run_pass("compare", values, values, others, against_reference, start, shift, distance, bins)
        counts = np.frombuffer(bins, np.int64)
        return distance, counts[:_WINDOW], counts[_WINDOW:]

    distance, window, by_length = count(0, 0)
    window[0] = by_length[0] = distance.finite - by_length.sum()

    # The percentile is the nearest rank, found exactly by narrowing the window around it.
    rank = -(-99 * distance.finite // 100)
    if rank <= window.sum():
        p99, _ = _locate(window, rank)
    else:
        length, rank = _locate(by_length, rank)
        p99, shift = 2 ** (length - 1), length - 1
        while shift:
            shift = max(0, shift - _WINDOW_BITS)
            place, rank = _locate(count(p99, shift)[1], rank)
            p99 += place << shift

    return Metrics(
        compared=values.numel(),
        mismatched=distance.mismatched,
        nonfinite=distance.nonfinite,
        max_ulp=distance.max_ulp,
        p99_ulp=p99,
        max_abs=distance.max_abs,
        max_rel=distance.max_rel,
        ulp_histogram=" ".join(map(str, by_length[: distance.max_ulp.bit_length() + 1].tolist())),
    )


def _locate(counts: NDArray[np.int64], rank: int) -> tuple[int, int]:
    """The bin that holds this rank, and the rank within that bin."""
    place = int(counts.cumsum().searchsorted(rank))
    return place, rank - int(counts[:place].sum())

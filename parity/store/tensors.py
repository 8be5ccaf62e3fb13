"""The user's own tensors, from files or from memory, with their bits unchanged.

Where a library lacks a 16-bit format, people store its bits as integers. Such a tensor of "raw
bits" is held as int16 until `from_bits` is told which format it is.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from parity.core.errors import InputError
from parity.core.formats import BF16, FORMATS, FP16, Format
from parity.numerics.tensors import torch_dtype
from parity.store.readers import read_file, split_source

RAW_BITS = torch.int16


def read_tensor(source: str, bits_of: Format | None = None) -> torch.Tensor:
    """From `FILE[:key]`. Raw bits are read as `from_bits` reads them."""
    return from_bits(read_as_stored(source), bits_of)


def read_as_stored(source: str) -> torch.Tensor:
    return as_tensor(read_file(*split_source(source)), source)


def from_bits(tensor: torch.Tensor, format: Format | None) -> torch.Tensor:
    """Raw bits are fp16 where that is the format expected, and otherwise bf16."""
    if tensor.dtype != RAW_BITS:
        return tensor
    return tensor.view(torch_dtype(FP16 if format == FP16 else BF16))


def as_tensor(value: object, name: str) -> torch.Tensor:
    """From any library's tensor or array. One that is on an NVIDIA GPU stays there."""
    if isinstance(value, str | Path):
        raise InputError(f"{name} must be an array or a tensor, not a path. Load it first.")
    try:
        held = _held_by_torch_or_numpy(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not one tensor with values: {error}") from None
    tensor = held if isinstance(held, torch.Tensor) else _from_numpy(held, name)
    if tensor.dtype in (torch.uint16, RAW_BITS):
        return tensor.view(RAW_BITS)
    if tensor.dtype not in map(torch_dtype, FORMATS.values()):
        raise _not_a_format(name, tensor.dtype)
    return tensor


def _held_by_torch_or_numpy(value: Any) -> torch.Tensor | np.ndarray:
    if hasattr(value, "__dlpack__") and not isinstance(value, torch.Tensor | np.ndarray):
        # PyTorch ends the process on a negative stride, which CuPy allows.
        if min(getattr(value, "strides", ()), default=0) < 0:
            value = value.copy()
        if hasattr(value, "detach"):  # Paddle exports no tensor that needs a gradient
            value = value.detach()
        # DLPack refuses an array that is spread over devices, and a CPU build of PyTorch one that
        # is on a GPU. NumPy can still copy those.
        with suppress(BufferError, RuntimeError, AssertionError):
            value = from_dlpack(value)
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.detach().to_dense().resolve_neg()
    return tensor if tensor.is_cuda else tensor.cpu()


def _from_numpy(array: np.ndarray, name: str) -> torch.Tensor:
    # NumPy has no bf16 of its own, and saves that of ml_dtypes as two bytes with no type.
    is_bf16 = array.dtype.name in ("bfloat16", "void16")
    is_float = array.dtype.kind == "f" and array.itemsize <= 8
    if not (is_bf16 or is_float or array.dtype.name in ("int16", "uint16")):
        raise _not_a_format(name, array.dtype)
    native = array.astype(array.dtype.newbyteorder("="), order="K")
    if is_bf16:
        return torch.from_numpy(native.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(native)


def _not_a_format(name: str, dtype: object) -> InputError:
    held = str(dtype).removeprefix("torch.")
    return InputError(f"{name} holds {held} values. Only {', '.join(FORMATS)} can be audited.")


def in_format(tensor: torch.Tensor, format: Format, name: str, flag: str) -> torch.Tensor:
    """The same values in the format that they really have. Nothing is ever rounded."""
    if not fits(tensor, format):
        changed = _changed_by_rounding(tensor, format)
        index = changed.nonzero()[0].tolist()
        raise InputError(
            f"{name}: {int(changed.sum()):,} values do not fit {flag} {format}, such as "
            f"{tensor[tuple(index)].item()!r} at {index}. Name the format that was really used."
        )
    return tensor.to(torch_dtype(format))


def fits(tensor: torch.Tensor, format: Format) -> bool:
    return tensor.dtype == torch_dtype(format) or not _changed_by_rounding(tensor, format).any()


def _changed_by_rounding(tensor: torch.Tensor, format: Format) -> torch.Tensor:
    return (tensor.to(torch_dtype(format)).to(tensor.dtype) != tensor) & ~tensor.isnan()

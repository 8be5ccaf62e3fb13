"""The user's own tensors, from files or from memory, with their bits unchanged.

Where a library lacks a format, people store its bits as integers. Such a tensor of "raw bits" is
held as int16 or uint8 until `from_bits` is told which format it is.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import from_dlpack

from parity.core.errors import InputError
from parity.core.formats import (
    ALL_FORMATS,
    BF16,
    E2M1,
    E8M0,
    FP8,
    FP16,
    HELD_FORMATS,
    INT32,
    Format,
)
from parity.numerics.tensors import torch_dtype
from parity.store.readers import read_file
from parity.sweep.files import split_source

RAW_BITS, RAW_BYTES = torch.int16, torch.uint8
_WIDE_INTEGERS = ("int64", "uint32", "uint64")  # offsets and sums often come in these
_E2M1_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)  # by code; the next eight codes are their negatives


def read_tensor(source: str, bits_of: Format | None = None) -> torch.Tensor:
    """From `FILE[:key]`. Raw bits are read as `from_bits` reads them."""
    return from_bits(read_as_stored(source), bits_of, source)


def read_as_stored(source: str) -> torch.Tensor:
    return as_tensor(read_file(*split_source(source)), source)


def read_list_or_file(text: str) -> torch.Tensor:
    """Integers typed as `16,40,64`, or a tensor file."""
    if re.fullmatch(r"\[?\s*-?\d{1,18}([,\s]+-?\d{1,18})*[,\s]*\]?", text.strip()):
        return torch.tensor([int(each) for each in re.findall(r"-?\d+", text)])
    if "," in text and not split_source(text)[0].exists():
        raise InputError(f"{text} is neither a file nor a list of integers, such as 16,40,64")
    return read_as_stored(text)


def read_number_or_file(source: str) -> torch.Tensor:
    try:
        return torch.tensor(float(source), dtype=torch.float64)
    except ValueError:
        return read_as_stored(source)


def from_bits(tensor: torch.Tensor, format: Format | None, name: str) -> torch.Tensor:
    """Raw 16 bits are fp16 where that is the format expected, and otherwise bf16."""
    if tensor.dtype == RAW_BYTES:
        return _from_bytes(tensor, format, name)
    if tensor.dtype != RAW_BITS:
        return tensor
    if format and format.is_integer:
        return tensor.int()
    return tensor.view(torch_dtype(FP16 if format == FP16 else BF16))


def _from_bytes(raw: torch.Tensor, format: Format | None, name: str) -> torch.Tensor:
    if format == E8M0:  # not every PyTorch has this type, and fp32 holds its values
        return torch.where(raw == 255, torch.nan, 2.0 ** (raw.double() - 127)).float()
    if format == E2M1:
        if (raw > 15).any():
            raise InputError(f"{name} looks packed. Unpack it to one e2m1 value in each element.")
        sizes = torch.tensor(_E2M1_SIZES, device=raw.device)
        return torch.cat([sizes, -sizes])[raw.long()].to(torch_dtype(E2M1))
    if format and format.is_integer:
        return raw.int()
    if format is None or format not in FP8:
        raise InputError(
            f"{name} holds uint8 values, or bytes with no type. If they are an operand's bits, "
            "say with --dtype whether it is e4m3, e5m2 or e2m1."
        )
    return raw.view(torch_dtype(format))


def read_mask(source: str) -> torch.Tensor:
    return as_mask(read_file(*split_source(source)), source)


def as_mask(value: object, name: str) -> torch.Tensor:
    """As `as_tensor`, but it may be boolean."""
    if str(getattr(value, "dtype", "")).lower().endswith("bool"):
        held = _held_by_torch_or_numpy(value)
        return held if isinstance(held, torch.Tensor) else torch.from_numpy(held.copy())
    return as_tensor(value, name)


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
    if (held_as := str(tensor.dtype).removeprefix("torch.")) in _WIDE_INTEGERS:
        if not fits(tensor, INT32):
            raise InputError(f"{name} holds {held_as} values past int32, which no matmul has.")
        return tensor.int()
    if tensor.dtype != RAW_BYTES and held_as not in HELD_FORMATS:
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
    # NumPy lacks the narrow formats, and saves those of ml_dtypes as bytes with no type.
    held = {"void16": "bfloat16", "void8": "uint8"}.get(array.dtype.name, array.dtype.name)
    if held == "float4_e2m1fn":
        return torch.from_numpy(array.astype(np.float32)).to(torch_dtype(E2M1))
    if held not in (*HELD_FORMATS, "uint8", "int16", "uint16", *_WIDE_INTEGERS):
        raise _not_a_format(name, array.dtype)
    native = array.astype(array.dtype.newbyteorder("="), order="K")
    raw = torch.from_numpy(native.view(f"i{array.itemsize}"))
    if held == E8M0.long_name:
        return _from_bytes(raw.view(RAW_BYTES), E8M0, name)
    return raw.view(getattr(torch, held))


def _not_a_format(name: str, dtype: object) -> InputError:
    held = str(dtype).removeprefix("torch.")
    if held == "float4_e2m1fn_x2":
        return InputError(f"{name} is packed. Unpack it to one e2m1 value in each element.")
    return InputError(f"{name} holds {held} values. Only {', '.join(ALL_FORMATS)} can be audited.")


def in_format(tensor: torch.Tensor, format: Format, name: str, flag: str) -> torch.Tensor:
    """The same values in the format that they really have. Nothing is ever rounded."""
    if not fits(tensor, format):
        changed = _changed_by_rounding(tensor, format)
        index = changed.nonzero()[0].tolist()
        raise InputError(
            f"{name}: some values do not fit {flag} {format} ({int(changed.sum()):,} of "
            f"{tensor.numel():,}), such as {tensor[tuple(index)].item()!r} at {index}. "
            "Name the format that was really used."
        )
    return tensor.to(torch_dtype(format))


def fits(tensor: torch.Tensor, format: Format) -> bool:
    is_held = tensor.dtype == torch_dtype(format) and format == format.held
    return is_held or not _changed_by_rounding(tensor, format).any()


def _changed_by_rounding(tensor: torch.Tensor, format: Format) -> torch.Tensor:
    if tensor.element_size() == 1 or not tensor.is_floating_point():
        tensor = tensor.double()
    if format == E2M1:
        return ~torch.isin(tensor.abs(), tensor.new_tensor(_E2M1_SIZES))
    if format.is_integer:
        wide = tensor.double()
        return wide != wide.round().clamp(-format.largest - 1, format.largest)
    return (tensor.to(torch_dtype(format)).to(tensor.dtype) != tensor) & ~tensor.isnan()

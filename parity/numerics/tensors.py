"""Between formats and torch tensors."""

import torch

from parity.core.formats import HELD_FORMATS, Format

_FORMATS = {
    getattr(torch, name): each for name, each in HELD_FORMATS.items() if hasattr(torch, name)
}
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes


def torch_dtype(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, format.long_name)
    return dtype


def format_of(tensor: torch.Tensor) -> Format:
    return _FORMATS[tensor.dtype]


def bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(INTEGERS[tensor.element_size()])


def same_bits(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """For each element. All NaNs are alike."""
    return (bits(one) == bits(other)) | (one.isnan() & other.isnan())


def cut_to_tf32(tensor: torch.Tensor, rounding: str) -> torch.Tensor:
    """fp32 values with 11 significant bits. `rounding` is one of TF32_ROUNDINGS."""
    raw = bits(tensor)
    half = 0xFFF + (raw >> 13 & 1) if rounding == "even" else {"away": 0x1000, "zero": 0}[rounding]
    return torch.where(tensor.isnan(), torch.nan, (raw + half & ~0x1FFF).view(torch.float32))

"""Puts an operand's values into a flat buffer, in the memory form that its case asks for."""

import math

import torch

from parity.core.operand import Operand


def view(operand: Operand, flat: torch.Tensor) -> torch.Tensor:
    return flat.as_strided(operand.shape, operand.strides, flat.storage_offset() + operand.offset)


def store(operand: Operand, values: torch.Tensor) -> torch.Tensor:
    """A buffer that holds these values, and NaN between them so that a stray read shows.

    Integers have no NaN, and get their largest value.
    """
    length = operand.buffer_length
    if length == values.numel() and values.stride() == operand.strides:
        return values.as_strided([length], [1])
    flat = values.new_full(
        [length], operand.format.largest if operand.format.is_integer else math.nan
    )
    once = tuple(slice(None if stride else 1) for stride in operand.strides)
    view(operand, flat)[once] = values[once]
    return flat

"""Where an operand's elements lie in memory: layout, padding, steps and alignment."""

import math
from dataclasses import dataclass

import torch

from parity.core.case import Case
from parity.numerics.operands import distinct_shape


@dataclass(frozen=True, slots=True)
class Form:
    """A view into a flat, aligned buffer of `size` elements."""

    size: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    transposed: bool

    def view(self, flat: torch.Tensor) -> torch.Tensor:
        return flat.as_strided(self.shape, self.strides, flat.storage_offset() + self.offset)

    def store(self, values: torch.Tensor) -> torch.Tensor:
        """A buffer that holds these values, and NaN between them so that a stray read shows."""
        if self.size == values.numel() and values.stride() == self.strides:
            return values.as_strided([self.size], [1])
        flat = values.new_full([self.size], math.nan)
        once = tuple(slice(None if stride else 1) for stride in self.strides)
        self.view(flat)[once] = values[once]
        return flat


def form_of(case: Case, role: str) -> Form:
    shape, stored = case.shapes[role], list(distinct_shape(case, role))
    is_factor = role in ("a", "b")
    transposed = is_factor and case.layout["ab".index(role)] == "t"
    pad, step = (case.pad, case.step) if is_factor else (0, 1)
    offset = case.offset if is_factor else case.addend_offset if role == "c" else 0

    axes = list(reversed(range(len(shape))))  # innermost first
    if transposed:
        axes[:2] = axes[1], axes[0]
    strides, extent = [0] * len(shape), step
    for axis in axes:
        strides[axis] = extent if stored[axis] == shape[axis] else 0
        extent = extent * max(stored[axis], 1) + (pad if axis == axes[0] else 0)
    size = offset + (extent if all(shape) else 0)
    return Form(size, shape, tuple(strides), offset, transposed)

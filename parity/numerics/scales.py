"""The scales and zero points of an operand."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from parity.core.blocks import Block

Index = slice | torch.Tensor


@dataclass(frozen=True, slots=True)
class Scale:
    values: torch.Tensor  # fp32: batch x blocks x blocks, oriented as its operand is
    block: Block
    kind: Block  # the call's own block, where `select` has cut `block` into single lines
    role: str  # a or b
    zeros: torch.Tensor | None = None  # the zero points, laid out as `values`

    @staticmethod
    def of(
        values: torch.Tensor, block: Block, role: str, zeros: torch.Tensor | None = None
    ) -> "Scale":
        return Scale(values, block, block, role, zeros)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        """In place, so `codes` is a copy of the operand in a wide format."""
        if not codes.numel():
            return codes
        if self.zeros is not None:
            codes.sub_(self.per_element(codes.shape, self.zeros))
        return codes.mul_(self.per_element(codes.shape))

    def per_element(self, shape: torch.Size, values: torch.Tensor | None = None) -> torch.Tensor:
        """The scales, or other values like them, so that they broadcast against an operand."""
        values = self.values if values is None else values
        for axis, side in zip((1, 2), self.block.sides(self.role), strict=True):
            if side > 1:
                owners = torch.arange(shape[axis], device=values.device) // side
                values = values.index_select(axis, owners)
        return values

    def select(self, matrices: Index, lines: Index, line_count: int) -> "Scale":
        """The scales of some lines of an operand that has `line_count` of them."""
        block, owners = self.block, lines
        if not block.lines or (isinstance(lines, slice) and lines == slice(None)):
            owners = slice(None)
        elif block.lines > 1:
            owners = torch.arange(line_count, device=self.values.device)[lines] // block.lines
            block = Block(1, block.depth)
        index = (slice(None), owners) if self.role == "a" else (slice(None), slice(None), owners)
        return replace(self._each(lambda x: x[matrices][index]), block=block)

    def to(self, device: str | torch.device) -> "Scale":
        return self._each(lambda x: x.to(device))

    def _each(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Scale":
        zeros = None if self.zeros is None else change(self.zeros)
        return replace(self, values=change(self.values), zeros=zeros)

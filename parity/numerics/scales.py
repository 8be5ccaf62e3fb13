"""The scales of an operand."""

from collections.abc import Sequence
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

    @staticmethod
    def of(values: torch.Tensor, block: Block, role: str) -> "Scale":
        return Scale(values, block, block, role)

    def per_element(self, shape: Sequence[int]) -> torch.Tensor:
        """It broadcasts against an operand of this shape."""
        values = self.values
        for axis, side in zip((1, 2), self.block.sides(self.role), strict=True):
            if side > 1:
                owners = torch.arange(shape[axis], device=values.device) // side
                values = values.index_select(axis, owners)
        return values

    def select(self, matrices: Index, lines: Index, line_count: int) -> "Scale":
        """The scales of some lines of an operand that has `line_count` of them."""
        values, block = self.values[matrices], self.block
        if block.lines == 1 and isinstance(lines, slice):
            values = values[:, lines] if self.role == "a" else values[:, :, lines]
        elif block.lines and not (isinstance(lines, slice) and lines == slice(None)):
            owners = torch.arange(line_count, device=values.device)[lines] // block.lines
            values = values.index_select(1 if self.role == "a" else 2, owners)
            block = Block(1, block.depth)
        return replace(self, values=values, block=block)

    def to(self, device: str | torch.device) -> "Scale":
        return replace(self, values=self.values.to(device))

"""The scales of an operand, and the block that a tensor of scales stands for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from parity.core.blocks import ROW, TENSOR, Block, spell_scales
from parity.core.errors import InputError

Index = slice | torch.Tensor
_USUAL_SIDE = 128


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


def block_of(scale: Sequence[int], operand: Sequence[int], role: str) -> Block:
    """From the two shapes. Raises InputError if no block gives such a scale."""
    if math.prod(scale) == 1 and len(scale) <= len(operand):
        return TENSOR
    name, shapes = f"scale_{role}", f"{list(scale)} does not fit {role.upper()} {list(operand)}"
    if len(scale) != len(operand) or len(operand) < 2:
        line = f"[{operand[-2]}, 1]" if role == "a" and len(operand) > 1 else f"[1, {operand[-1]}]"
        raise InputError(
            f"{name} {shapes}. A scale is one number, or has its operand's rank. With one for each "
            f"{'row' if role == 'a' else 'column'}, its last sizes are {line}."
        )
    if any(own not in (1, size) for own, size in zip(scale[:-2], operand[:-2], strict=True)):
        raise InputError(f"{name} {shapes}. Before the last two, each size is the operand's, or 1.")
    down, across = map(_side, scale[-2:], operand[-2:])
    if down is None or across is None:
        turned = None not in map(_side, reversed(scale[-2:]), operand[-2:])
        hint = (
            "It looks transposed: turn it as its operand is." if turned else _usual(operand, role)
        )
        raise InputError(
            f"{name} {shapes}. Along each side it has one entry, or one for each block of a "
            f"power-of-two size. {hint}"
        )
    lines, depth = (down, across) if role == "a" else (across, down)
    line_count = operand[-2 if role == "a" else -1]
    if depth and not lines and line_count <= _USUAL_SIDE:  # one block holds all the lines
        lines = 1 if line_count == 1 else _USUAL_SIDE
    return Block(lines, depth)


def scales_of(
    scale_a: Sequence[int], scale_b: Sequence[int], a: Sequence[int], b: Sequence[int]
) -> str:
    """`Case.scales` for tensors of these shapes."""
    left, right = block_of(scale_a, a, "a"), block_of(scale_b, b, "b")
    # A single line has a single scale, which libraries take to be of the other operand's kind.
    if (left, right) == (TENSOR, ROW) and tuple(a[-2:-1]) == (1,):
        left = ROW
    if (left, right) == (ROW, TENSOR) and b[-1] == 1:
        right = ROW
    return spell_scales(left, right)


def _usual(operand: Sequence[int], role: str) -> str:
    blocks = ROW, Block(1, _USUAL_SIDE), Block(_USUAL_SIDE, _USUAL_SIDE)
    shapes = (f"{list(block.counts(role, *operand[-2:]))} for {block} scales" for block in blocks)
    return f"Its last sizes are usually {', '.join(shapes)}."


def _side(count: int, size: int) -> int | None:
    """The side of the block that cuts `size` into `count` parts, if there is one."""
    if count == 1:
        return 0
    side = 1 << max(-(-size // max(count, 1)) - 1, 0).bit_length()
    return side if -(-size // side) == count else None

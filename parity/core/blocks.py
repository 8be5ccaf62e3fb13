"""Which elements of an operand share one scale."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from parity.core.errors import InputError


class Block(NamedTuple):
    """A line is a row of A or a column of B, so one block means the same for both operands.

    Each side is a power of two, or 0 for the operand's whole side. The last block may be short.
    """

    lines: int
    depth: int  # values of k

    def __str__(self) -> str:
        return _NAMES.get(self) or "x".join(str(side or "all") for side in self)

    def sides(self, role: str) -> tuple[int, int]:
        """Along the rows and the columns of the operand `a` or `b`."""
        return (self.lines, self.depth) if role == "a" else (self.depth, self.lines)

    def counts(self, role: str, rows: int, columns: int) -> tuple[int, int]:
        """The shape of the scales of one matrix."""
        down, across = self.sides(role)
        return -(-rows // down) if down else 1, -(-columns // across) if across else 1


TENSOR, ROW = Block(0, 0), Block(1, 0)
_NAMES = {TENSOR: "tensor", ROW: "row"}
_USUAL_SIDE = 128


@lru_cache(maxsize=256)
def parse_scales(text: str) -> tuple[Block, Block]:
    """A's block and B's, from `row`, or from `1x128:128x128` where they differ."""
    first, colon, second = text.partition(":")
    return _parse_block(first, text), _parse_block(second if colon else first, text)


def spell_scales(a: Block, b: Block) -> str:
    return str(a) if a == b else f"{a}:{b}"


def _parse_block(part: str, text: str) -> Block:
    if named := [block for block, name in _NAMES.items() if name == part]:
        return named[0]
    if sides := re.fullmatch(r"([1-9]\d{0,17}|all)x([1-9]\d{0,17}|all)", part):
        block = Block(*(0 if side == "all" else int(side) for side in sides.groups()))
        if not any(side & (side - 1) for side in block):
            return block
    raise InputError(
        f"{text[:80]!r} is no kind of scales. Write tensor, row, or a block whose sides are powers "
        "of two, like 1x128. Where A's and B's differ, write both: 1x128:128x128."
    )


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
    scale_a: Sequence[int] | None, scale_b: Sequence[int], a: Sequence[int], b: Sequence[int]
) -> str:
    """`Matmul.scales` for tensors of these shapes."""
    if scale_a is None:
        right = block_of(scale_b, b, "b")
        return str(ROW if right == TENSOR and b[-1] == 1 else right)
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
    """The side of the block that divides `size` into `count` parts, if there is one."""
    if count == 1:
        return 0
    side = 1 << max(-(-size // max(count, 1)) - 1, 0).bit_length()
    return side if -(-size // side) == count else None

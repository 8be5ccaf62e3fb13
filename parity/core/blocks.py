"""Which elements of an operand share one scale."""

import re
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

"""A coarse picture of where an output is bad, small enough for one cell of a CSV file.

Its text is like `map 8x3 000/090/...`: the output's size, and then a digit for each cell, row by
row. 0 is a cell with no bad element, and 1 to 9 are ninths of its elements, rounded up.
"""

import math
import re
from dataclasses import dataclass

_MOST_CELLS = 16  # along each side
DARKEST = 9
_TEXT = re.compile(r"map ([1-9][0-9]{0,11})x([1-9][0-9]{0,11}) ([0-9/]+)")


@dataclass(frozen=True, slots=True)
class ErrorMap:
    m: int
    n: int
    rows: tuple[str, ...]

    @staticmethod
    def cell_side(size: int) -> int:
        """A power of two, so that cells line up with a kernel's tiles."""
        return 1 << ((size - 1) // _MOST_CELLS).bit_length()

    @classmethod
    def of(cls, m: int, n: int, shares: list[list[float]]) -> "ErrorMap":
        rows = ("".join(str(math.ceil(DARKEST * share)) for share in row) for row in shares)
        return cls(m, n, tuple(rows))

    @classmethod
    def parse(cls, text: str) -> "ErrorMap | None":
        """None if the text is empty or was damaged."""
        if not (match := _TEXT.fullmatch(text.strip())):
            return None
        m, n, rows = int(match[1]), int(match[2]), tuple(match[3].split("/"))
        down, across = (-(-size // cls.cell_side(size)) for size in (m, n))
        return cls(m, n, rows) if list(map(len, rows)) == [across] * down else None

    def __str__(self) -> str:
        return f"map {self.m}x{self.n} {'/'.join(self.rows)}"

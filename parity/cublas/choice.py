"""What cuBLAS chose for a product, read quickly enough for thousands of log lines a second."""

import re
from typing import NamedTuple

_FIELDS = re.compile(
    r"(algoId|tile|numSplitsK|reductionScheme)=(?:MATMUL_TILE_|REDUCTION_SCHEME_)?([\w-]+)"
)


class Choice(NamedTuple):
    algorithm: str
    tile: str
    slices: int  # as cuBLAS asked for them, empty ones included
    merge: str


def read_choice(log: str) -> Choice | None:
    """Of the last product in the log."""
    if not (fields := dict(_FIELDS.findall(log, max(log.rfind("algo=["), 0)))):
        return None
    slices, merge = int(fields.get("numSplitsK", 1)), fields.get("reductionScheme", "none")
    return Choice(fields.get("algoId", ""), fields.get("tile", ""), slices, merge.lower())

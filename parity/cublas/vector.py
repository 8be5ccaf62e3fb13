"""The orders of cuBLAS's vector kernels, which use no tensor core. docs/kernel.md has them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from parity.core.arithmetic import arithmetic_of
from parity.core.formats import FP64, Format
from parity.core.plan import Plan

ALGORITHMS = ("11", "13", "14", "16")
_DOT_THREADS = 128
# The counts of slices that cuBLAS was seen to use on an H100, most of them shares of its 132 SMs.
_SEEN_SLICES = (*range(1, 17), 31, 32, 33, 62, 64, 66, 114, 124, 128, 132, 224, 228, 248, 256, 264)
_SEEN_DOT_SLICES = (*_SEEN_SLICES, 496, 528)


@dataclass(frozen=True, slots=True)
class _Order:
    """The fields of `Plan` with these names."""

    lanes: int
    # "share": a lane's whole share of the slice. "cached": the same, up to 256 bytes of sums.
    run: int | Literal["share", "cached"] = 1
    chunk: int = 0
    fold: str = "chain"

    def plan(self, k: int, slices: int, dtype: Format) -> Plan:
        width = -(-k // slices)
        run = share = max(1, -(-width // self.lanes))
        if self.run == "cached":
            run = min(share, 256 // arithmetic_of(dtype).accumulator.size)
        elif self.run != "share":
            run = self.run
        cut = width if width < k else 0
        return Plan(cut, lanes=self.lanes, run=run, chunk=self.chunk, fold=self.fold)


def _shares(lanes: int) -> _Order:
    return _Order(lanes, "share", chunk=512 // lanes)


# Most of algorithm 13's options come in pairs, an even one and the next, with one count of lanes.
_PAIRS = {
    2: (48, 56, 62, 94, 102),
    4: (40, 50, 58, 64, 68, 86, 96, 110, 114),
    8: (42, 52, 60, 66, 88, 98, 106, 112),
    16: (34, 44, 54, 72, 80, 90, 100),
    32: (36, 46, 74, 82, 92),
}
_PAIRED = {
    ("13", even + odd): _Order(lanes, 1 if odd else "cached", fold="tree")
    for lanes, evens in _PAIRS.items()
    for even in evens
    for odd in (0, 1)
}
# By the log's `algoId` and `customOption`.
_ORDERS = {
    ("11", 0): _shares(2),
    ("11", 1): _shares(4),
    **{("13", option): _shares(2**option) for option in range(6)},
    ("13", 6): _Order(1),
    ("13", 7): _Order(1, chunk=256),
    ("13", 8): _Order(1, chunk=256),
    ("13", 10): _Order(32, 4, fold="tree"),
    ("13", 11): _Order(16, chunk=32),
    **{("13", option): _Order(16, chunk=16) for option in (12, 13, 14)},
    ("13", 84): _Order(1),
    ("16", 0): _Order(1),
    **_PAIRED,
}
# Option 10 sometimes takes fewer lanes, and the log does not say so.
_UNLOGGED = [_Order(lanes, 4, fold="tree") for lanes in range(4, 32, 2)]


def logged_plan(fields: Mapping[str, str], k: int, slices: int, dtype: Format) -> Plan | None:
    """None for an option whose order is not known."""
    algorithm = fields["algoId"]
    if algorithm == "11":  # it never splits, whatever the log says
        slices = 1
        if "transa" in fields:
            return _Order(16, chunk=16).plan(k, slices, dtype)
    if slices < 1:
        return None
    if algorithm == "14":
        # A thread loads two values at once if both operands run along K, unless they are fp64.
        along_k = ("transa" in fields or fields["ld"] == "1") and "transb" not in fields
        return _dot(2 if along_k and dtype != FP64 else 1, slices)
    order = _ORDERS.get((algorithm, int(fields.get("customOption", 0))))
    return order.plan(k, slices, dtype) if order else None


def whole_plans(k: int, dtype: Format) -> Iterator[Plan]:
    """For a search that has no log: every order above, with K whole."""
    return (order.plan(k, 1, dtype) for order in dict.fromkeys([*_ORDERS.values(), *_UNLOGGED]))


def split_plans(k: int, dtype: Format) -> Iterator[Plan]:
    """The same for the orders that split K, which need M or N to be 1."""
    for order in dict.fromkeys([*_PAIRED.values(), _ORDERS["13", 11]]):
        yield from (order.plan(k, slices, dtype) for slices in _SEEN_SLICES)
    yield from (_dot(loaded, slices) for slices in _SEEN_DOT_SLICES for loaded in (1, 2))


def _dot(loaded: int, slices: int) -> Plan:
    lanes = loaded * _DOT_THREADS
    return Plan(lanes, dealt=slices, lanes=lanes, fold="dot")

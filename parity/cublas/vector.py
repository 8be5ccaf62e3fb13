"""The orders of cuBLAS's vector kernels, which use no tensor core. docs/kernel.md has them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from parity.core.plan import Plan

ALGORITHMS = ("11", "13", "14", "16")
_WHOLE = 2**40  # a run that gives each lane one piece of its slice


@dataclass(frozen=True, slots=True)
class _Order:
    """The fields of `Plan` with these names. A run is shortened until every lane has work."""

    lanes: int
    run: int = 1
    chunk: int = 0
    fold: str = "chain"

    def plan(self, k: int, slices: int) -> Plan:
        width = -(-k // slices)
        run = max(1, min(self.run, -(-width // self.lanes))) if self.run > 4 else self.run
        cut = width if width < k else 0
        return Plan(cut, lanes=self.lanes, run=run, chunk=self.chunk, fold=self.fold)


# Most of algorithm 13's options come in pairs, listed here by their number of lanes. The even
# option gives a lane runs of 64, and the odd one after it gives single values.
_PAIRS = {
    2: (48, 56, 62, 94, 102),
    4: (40, 50, 58, 64, 68, 86, 96, 110),
    8: (42, 52, 60, 66, 88, 98, 106),
    16: (34, 44, 54, 72, 80, 90, 100),
    32: (36, 46, 74, 82, 92),
}
# By the log's `algoId` and `customOption`.
_ORDERS = {
    ("11", 0): _Order(2, _WHOLE, 256),
    ("11", 1): _Order(4, _WHOLE, 128),
    ("13", 0): _Order(1, chunk=512),
    ("13", 5): _Order(32, _WHOLE, 16),
    ("13", 6): _Order(1),
    ("13", 7): _Order(1, chunk=256),
    ("13", 8): _Order(1, chunk=256),
    ("13", 10): _Order(32, 4, fold="tree"),
    ("13", 11): _Order(16, chunk=32),
    ("13", 12): _Order(16, chunk=16),
    ("13", 13): _Order(16, chunk=16),
    ("13", 14): _Order(16, chunk=16),
    ("13", 84): _Order(1),
    ("16", 0): _Order(1),
    **{
        ("13", even + odd): _Order(lanes, 1 if odd else 64, fold="tree")
        for lanes, evens in _PAIRS.items()
        for even in evens
        for odd in (0, 1)
    },
}


def logged_plan(fields: Mapping[str, str], k: int, slices: int) -> Plan | None:
    """None for an option whose order is not known."""
    if slices < 1:
        return None
    if fields["algoId"] == "14":
        # A thread loads two values at once if both operands run along K, unless they are fp64.
        a_runs = "transa" in fields or fields["ld"] == "1"
        paired = a_runs and "transb" not in fields and fields["type"] != "R_64F"
        return _dot(256 if paired else 128, slices)
    order = _ORDERS.get((fields["algoId"], int(fields.get("customOption", 0))))
    return order.plan(k, slices) if order else None


def known_plans(k: int, most_slices: int) -> Iterator[Plan]:
    """Every order above, for a search that has no log."""
    for slices in range(1, most_slices + 1):
        yield from (order.plan(k, slices) for order in dict.fromkeys(_ORDERS.values()))
        yield from (_dot(lanes, slices) for lanes in (128, 256))


def _dot(lanes: int, slices: int) -> Plan:
    return Plan(lanes, dealt=slices, lanes=lanes, fold="dot")

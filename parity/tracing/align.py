"""Two traces side by side: their matched calls, and where they part."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from parity.findings.marks import exit_status, failing_kinds
from parity.tracing.calls import Trace, read_trace
from parity.tracing.hindsight import settle
from parity.tracing.matching import match
from parity.tracing.origins import FAULTS, Ruling, rule
from parity.tracing.unmatched import Unmatched, find_unmatched

_COLUMNS = {
    **dict.fromkeys(("call_a", "call_b"), "Int64"),
    **dict.fromkeys(("layer_a", "layer_b"), "str"),
    **dict.fromkeys(("operand_distance", "output_distance"), "float64"),
    **dict.fromkeys(("origin", "detail", "hint"), "str"),
}


@dataclass(frozen=True, repr=False)
class Alignment:
    a: Trace
    b: Trace
    rulings: list[Ruling]  # one for each matched pair of calls, in the order of trace A
    unmatched: list[Unmatched]

    @cached_property
    def ordered(self) -> list[Ruling | Unmatched]:
        """The rows of `calls`. A call that only trace B makes follows the last that both do."""
        partners = {x.pairing.b.place: x.pairing.a.place for x in self.rulings}
        after = [-1]
        for call in self.b.calls:
            after.append(partners.get(call.place, after[-1]))

        def order(row: Ruling | Unmatched) -> tuple[int, int, int]:
            if isinstance(row, Ruling):
                return row.pairing.a.place, 0, row.pairing.b.place
            place = row.call.place
            return (after[place + 1], 2, place) if row.side else (place, 1, 0)

        unmatched = (x for x in self.unmatched if x.outcome != "extra")
        return sorted([*self.rulings, *unmatched], key=order)

    @cached_property
    def calls(self) -> pd.DataFrame:
        """calls.csv. A fused call has a row for each of the calls that it stands for."""
        return pd.DataFrame(map(_cells, self.ordered), columns=list(_COLUMNS)).astype(_COLUMNS)

    @cached_property
    def matched(self) -> tuple[set[int], set[int]]:
        pairings = [each.pairing for each in self.rulings]
        return {each.a.place for each in pairings}, {each.b.place for each in pairings}

    @property
    def faults(self) -> list[Ruling]:
        return [each for each in self.rulings if each.origin in FAULTS]

    @property
    def failing(self) -> list[Ruling | Unmatched]:
        """The rows that exit 1. Between unrelated traces, a missing partner says nothing."""
        are_related = self.are_related
        return [
            x
            for x in self.ordered
            if (
                x.origin in FAULTS
                if isinstance(x, Ruling)
                else are_related and x.outcome == "fault"
            )
        ]

    @property
    def doubts(self) -> list[Ruling | Unmatched]:
        """The rows that may hide a fault, which the traces can neither show nor rule out."""
        return [
            x
            for x in self.ordered
            if (x.argument is not None if isinstance(x, Ruling) else x.outcome == "doubt")
        ]

    @property
    def are_related(self) -> bool:
        """Most of one trace has partners, and a fair share of them have an operand in common.

        That holds after a fault too, since the weights still agree.
        """
        sides = zip(self.matched, (self.a, self.b), strict=True)
        pairings = [each.pairing for each in self.rulings]
        forward = [each for each in pairings if not each.a.backward] or pairings
        shared = sum(x.alike > 0 or x.has_same_bits("out") is True for x in forward)
        mostly_matched = any(2 * len(matched) > len(trace.calls) for matched, trace in sides)
        return mostly_matched and 4 * shared >= len(forward)

    @property
    def is_complete(self) -> bool:
        """Whether both programs reached their ends."""
        return self.a.has_ended and self.b.has_ended

    def exit_status(self, fail_on: str = "wrong") -> int:
        failing = failing_kinds(fail_on)
        if 1 in (exit_status(x.run, fail_on) for x in (self.a, self.b)):
            return 1
        differs = self.rulings and self.calls["origin"].isin(("call", "unmatched")).any()
        if (failing and self.failing) or ("different" in failing and differs):
            return 1
        return 0 if self.are_related and self.is_complete and not self.doubts else 3

    @property
    def ok(self) -> bool:
        """Whether `parity align` would exit 0."""
        return self.exit_status() == 0

    def __repr__(self) -> str:
        return f"<Alignment: {len(self.rulings)} pairs of calls, {len(self.failing)} at fault>"


def _cells(row: Ruling | Unmatched) -> tuple[object, ...]:
    if isinstance(row, Ruling):
        a, b = row.pairing.a, row.pairing.b
        distances = row.operand_distance, row.output_distance
        return a.place, b.place, a.layer, b.layer, *distances, row.origin, row.what, row.hint
    place, layer = row.call.place, row.call.layer
    where = (None, place, "", layer) if row.side else (place, None, layer, "")
    return *where, math.nan, math.nan, "unmatched", row.why, ""


def align_traces(folder_a: Path, folder_b: Path) -> Alignment:
    a, b = read_trace(folder_a), read_trace(folder_b)
    rulings = list(rule(match(a.calls, b.calls), a.calls, b.calls))
    return Alignment(a, b, settle(rulings, a.calls, b.calls), find_unmatched((a, b), rulings))

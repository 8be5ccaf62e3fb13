"""Two traces side by side: their matched calls, and where they part."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from parity.findings.marks import exit_status, failing_kinds
from parity.tracing.calls import Trace, read_trace
from parity.tracing.matching import match
from parity.tracing.origins import FAULTS, Ruling, rule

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

    @cached_property
    def calls(self) -> pd.DataFrame:
        """calls.csv. A fused call has a row for each of the calls that it stands for."""
        rows: list[tuple[tuple[int, int, int], tuple[object, ...]]] = []
        places_in_a = {}
        for x in self.rulings:
            a, b = x.pairing.a, x.pairing.b
            cells = a.layer, b.layer, x.operand_distance, x.output_distance
            rows.append(
                ((a.place, 0, b.place), (a.place, b.place, *cells, x.origin, x.what, x.hint))
            )
            places_in_a[b.place] = a.place
        rest = math.nan, math.nan, "unmatched", "", ""
        for call in self.a.calls:
            if call.place not in self.matched[0]:
                rows.append(((call.place, 0, 0), (call.place, None, call.layer, "", *rest)))
        after = -1  # the partner of the last call of B that had one
        for call in self.b.calls:
            after = places_in_a.get(call.place, after)
            if call.place not in places_in_a:
                rows.append(((after, 1, call.place), (None, call.place, "", call.layer, *rest)))
        ordered = [cells for _, cells in sorted(rows, key=lambda row: row[0])]
        return pd.DataFrame(ordered, columns=list(_COLUMNS)).astype(_COLUMNS)

    @cached_property
    def matched(self) -> tuple[set[int], set[int]]:
        pairings = [each.pairing for each in self.rulings]
        return {each.a.place for each in pairings}, {each.b.place for each in pairings}

    @property
    def faults(self) -> list[Ruling]:
        return [each for each in self.rulings if each.origin in FAULTS]

    @property
    def are_related(self) -> bool:
        """Most of one trace has partners, and a fair share of them have an operand in common.

        That holds after a fault too, since the weights still agree.
        """
        sides = zip(self.matched, (self.a, self.b), strict=True)
        pairings = [each.pairing for each in self.rulings]
        forward = [each for each in pairings if not each.a.backward] or pairings
        shared = sum(each.alike > 0 for each in forward)
        mostly_matched = any(2 * len(matched) > len(trace.calls) for matched, trace in sides)
        return mostly_matched and 4 * shared >= len(forward)

    @property
    def is_complete(self) -> bool:
        """Whether both programs reached their ends."""
        return not any(trace.run.info.config.get("failure") for trace in (self.a, self.b))

    def exit_status(self, fail_on: str = "wrong") -> int:
        failing = failing_kinds(fail_on)
        origins = {*FAULTS, *(("call", "unmatched") if "different" in failing else ())}
        if 1 in (exit_status(x.run, fail_on) for x in (self.a, self.b)):
            return 1
        if failing and self.rulings and self.calls["origin"].isin(origins).any():
            return 1
        return 0 if self.are_related and self.is_complete else 3

    @property
    def ok(self) -> bool:
        """Whether `parity align` would exit 0."""
        return self.exit_status() == 0

    def __repr__(self) -> str:
        return f"<Alignment: {len(self.rulings)} pairs of calls, {len(self.faults)} at fault>"


def align_traces(folder_a: Path, folder_b: Path) -> Alignment:
    a, b = read_trace(folder_a), read_trace(folder_b)
    return Alignment(a, b, list(rule(match(a.calls, b.calls), a.calls, b.calls)))

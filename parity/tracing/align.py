"""Two traces side by side: their matched calls, and where they part."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from parity.findings.marks import exit_status, failing_kinds
from parity.tracing.calls import Trace, read_trace, was_judged
from parity.tracing.hindsight import settle
from parity.tracing.history import History
from parity.tracing.layer_rows import LayerRow
from parity.tracing.layers import Layers, compare_layers
from parity.tracing.long_passes import has_lost_tokens, in_doubt, is_sure
from parity.tracing.matching import match
from parity.tracing.origins import FAULTS, Ruling, rule
from parity.tracing.pairing import ALIKE
from parity.tracing.unmatched import Unmatched, find_unmatched
from parity.worker.following import ATTENTION

_WHEN = {"step": "int64", "phase": "str"}
_LAYERS = dict.fromkeys(("layer_a", "layer_b"), "str")
_WORDS = dict.fromkeys(("origin", "detail", "hint"), "str")
_CALL_COLUMNS = {
    **dict.fromkeys(("call_a", "call_b"), "Int64"),
    **_LAYERS,
    **dict.fromkeys(("operand_distance", "output_distance"), "float64"),
    **_WORDS,
    **_WHEN,
}
_LAYER_COLUMNS = {
    **_WHEN,
    **_LAYERS,
    **dict.fromkeys(("distance", "added"), "float64"),
    **_WORDS,
    "value": "str",
    "allowed": "float64",
}
_Cells = tuple[object, ...]
Row = Ruling | Unmatched | LayerRow


@dataclass(frozen=True, repr=False)
class Alignment:
    a: Trace
    b: Trace
    rulings: list[Ruling]  # one for each matched pair of calls, in the order of trace A
    unmatched: list[Unmatched]
    followed: Layers

    @cached_property
    def rows(self) -> list[Row]:
        """In the order of trace A. What only trace B makes follows the last that both do."""
        partners = {x.pairing.b.place: x.pairing.a.place for x in self.rulings}
        after = [-1]
        for call in self.b.calls:
            after.append(partners.get(call.place, after[-1]))

        def order(row: Row) -> tuple[int, ...]:
            if isinstance(row, Ruling):
                return row.pairing.a.place, 0, row.pairing.b.place
            if isinstance(row, Unmatched):
                place = row.call.place
                return (after[place + 1], 2, place) if row.side else (place, 1, 0)
            if row.a:
                return row.a.calls_before - 1, 3, row.a.place, row.b.place if row.b else 0
            return after[min(row.value.calls_before, len(after) - 1)], 4, row.value.place

        unmatched = (x for x in self.unmatched if x.outcome != "extra")
        return sorted([*self.rulings, *unmatched, *self.followed.rows], key=order)

    @cached_property
    def layer_rows(self) -> list[LayerRow]:
        return [x for x in self.rows if isinstance(x, LayerRow)]

    @cached_property
    def calls(self) -> pd.DataFrame:
        """calls.csv. A fused call has a row for each of the calls that it stands for."""
        attentions = set(map(id, self.followed.attentions))
        rows = (x for x in self.rows if id(x) in attentions or not isinstance(x, LayerRow))
        return _frame([cells for x in rows for cells in _call_cells(x)], _CALL_COLUMNS)

    @cached_property
    def layers(self) -> pd.DataFrame:
        """layers.csv. It is empty unless both traces recorded layers."""
        return _frame(map(_layer_cells, self.layer_rows), _LAYER_COLUMNS)

    @property
    def first(self) -> "pd.Series[Any] | None":
        """The earliest row that fails, of `layers` or of `calls`."""
        if not (failing := self.failing):
            return None
        if isinstance(row := failing[0], LayerRow):
            return _frame([_layer_cells(row)], _LAYER_COLUMNS).iloc[0]
        return _frame(_call_cells(row), _CALL_COLUMNS).iloc[0]

    @cached_property
    def matched(self) -> tuple[set[int], set[int]]:
        """The numbers of each trace's calls that have a partner."""
        pairings, (a, b) = [each.pairing for each in self.rulings], self.followed.attention_calls
        return a | {x.a.number for x in pairings}, b | {x.b.number for x in pairings}

    @property
    def lone_attentions(self) -> int:
        """Those without a partner, and the gradients that no matched call follows."""
        count, pairings = 0, [each.pairing for each in self.rulings]
        for side, trace in enumerate((self.a, self.b)):
            last = max(((x.a, x.b)[side].number for x in pairings), default=-1)
            for number, grad in trace.attentions[["call", "grad"]].itertuples(index=False):
                count += number > last if grad else number not in self.matched[side]
        return count

    @cached_property
    def failing(self) -> list[Row]:
        """The rows that exit 1. Between unrelated traces, a missing partner says nothing."""
        are_related = self.are_related
        return [
            x
            for x in self.rows
            if (
                x.origin in FAULTS
                if isinstance(x, Ruling)
                else are_related and x.outcome == "fault"
            )
        ]

    @property
    def doubts(self) -> list[Row]:
        """The rows that may hide a fault, which the traces can neither show nor rule out."""
        return [
            x
            for x in self.rows
            if (x.argument is not None if isinstance(x, Ruling) else x.outcome == "doubt")
        ]

    @property
    def are_related(self) -> bool:
        """Most of one trace has partners, and a fair share of them have an operand in common.

        That holds after a fault too, since the weights still agree. Where a trace has few calls
        or none, the layers decide.
        """
        has_calls = self.a.calls and self.b.calls
        agreeing = (x.value for x in self.followed.rows if x.distance <= ALIKE)
        if any(x.is_result or not has_calls for x in agreeing):
            return True
        sides = zip(self.matched, (self.a, self.b), strict=True)
        pairings = [each.pairing for each in self.rulings]
        forward = [each for each in pairings if not each.a.backward] or pairings
        shared = sum(x.alike > 0 or x.has_same_bits("out") is True for x in forward)
        mostly_matched = any(2 * len(matched) > len(trace.calls) for matched, trace in sides)
        return mostly_matched and 4 * shared >= len(forward)

    @property
    def is_judged(self) -> bool:
        return was_judged(self.a.run) and was_judged(self.b.run)

    @property
    def unexplained(self) -> list[Ruling]:
        """Calls that differ by more than rounding, where no verdict says whether one is wrong."""
        odd = (x for x in self.rulings if x.origin == "call" and not x.is_rounding)
        return (
            [] if self.is_judged else [x for x in odd if x.pairing.a.formats == x.pairing.b.formats]
        )

    @property
    def is_complete(self) -> bool:
        """Whether both programs reached their ends."""
        return self.a.has_ended and self.b.has_ended

    def exit_status(self, fail_on: str = "wrong") -> int:
        failing = failing_kinds(fail_on)
        if 1 in (exit_status(x.run, fail_on) for x in (self.a, self.b)):
            return 1
        differs = self.calls["origin"].isin(("call", "unmatched")).any() and bool(self.rulings)
        differs |= any(x.origin == "call" for x in self.followed.rows)
        if (failing and self.failing) or ("different" in failing and differs):
            return 1
        is_open = self.doubts or self.unexplained
        return 0 if self.are_related and self.is_complete and not is_open else 3

    @property
    def ok(self) -> bool:
        """Whether `parity align` would exit 0."""
        return self.exit_status() == 0

    def __repr__(self) -> str:
        return f"<Alignment: {len(self.rulings)} pairs of calls, {len(self.failing)} at fault>"


def _frame(rows: Iterable[_Cells], columns: dict[str, str]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=list(columns)).astype(columns).assign(rank=0)


def _layer_cells(row: LayerRow) -> _Cells:
    value, layers = row.value, (x.layer if x else "" for x in (row.a, row.b))
    found = row.distance, row.added, row.origin, row.what, row.hint
    name = f"{value.role} {value.slot}".strip()
    return value.step, value.phase, *layers, *found, name, row.allowed


def _call_cells(row: Row) -> list[_Cells]:
    """A layer's row is an attention's output."""
    if isinstance(row, LayerRow):
        assert row.a and row.b
        found = math.nan, row.distance, row.origin, row.what, row.hint, row.a.step, "forward"
        layers = [x.layer.removesuffix(f"({ATTENTION})").rstrip(".") for x in (row.a, row.b)]
        return [(a, b, *layers, *found) for a in row.a.calls for b in row.b.calls]
    if isinstance(row, Ruling):
        a, b = row.pairing.a, row.pairing.b
        gaps, words = (row.operand_distance, row.output_distance), (row.origin, row.what, row.hint)
        return [(a.number, b.number, a.layer, b.layer, *gaps, *words, max(a.step, b.step), a.phase)]
    call, number, layer = row.call, row.call.number, row.call.layer
    where = (None, number, "", layer) if row.side else (number, None, layer, "")
    return [(*where, math.nan, math.nan, "unmatched", row.why, "", call.step, call.phase)]


def align_traces(folder_a: Path, folder_b: Path) -> Alignment:
    a, b = read_trace(folder_a), read_trace(folder_b)
    pairings = match(a.calls, b.calls)
    if is_lost := has_lost_tokens((a, b), pairings):
        pairings = list(filter(is_sure, pairings))
    layers = compare_layers((a, b), pairings)
    past = History(pairings, (a.calls, b.calls), layers.drift, layers.has_kinks)
    rulings = list(rule(pairings, past))
    unmatched = find_unmatched((a, b), rulings, layers.attention_calls)
    if is_lost:
        unmatched = list(map(in_doubt, unmatched))
    shown = [layers.outputs_after(side) for side in (0, 1)]
    settled = settle(rulings, a.calls, b.calls, shown[0])
    return Alignment(a, b, settled, [x.given(shown[x.side]) for x in unmatched], layers)

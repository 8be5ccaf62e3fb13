"""The traces of two jobs, aligned rank by rank."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from parity.core.errors import InputError
from parity.ranks.folders import traces_in
from parity.tracing.align import Alignment, align_traces
from parity.tracing.origins import Ruling


@dataclass(frozen=True, repr=False)
class JobAlignment:
    ranks: list[Alignment]

    @cached_property
    def calls(self) -> pd.DataFrame:
        frames = [each.calls.assign(rank=rank) for rank, each in enumerate(self.ranks)]
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def layers(self) -> pd.DataFrame:
        frames = [each.layers.assign(rank=rank) for rank, each in enumerate(self.ranks)]
        return pd.concat(frames, ignore_index=True)

    @property
    def first(self) -> "pd.Series[Any] | None":
        if (rank := self.earliest) is None or (row := self.ranks[rank].first) is None:
            return None
        return row.mask(row.index == "rank", rank)

    @property
    def earliest(self) -> int | None:
        """The rank that fails first. Once gradients are shared, the others follow it."""
        place, rank = min((_first_fault(each), rank) for rank, each in enumerate(self.ranks))
        return rank if place < math.inf else None

    def exit_status(self, fail_on: str = "wrong") -> int:
        statuses = [each.exit_status(fail_on) for each in self.ranks]
        return 1 if 1 in statuses else max(statuses)

    @property
    def ok(self) -> bool:
        """Whether `parity align` would exit 0."""
        return self.exit_status() == 0


def align_any(folder_a: Path, folder_b: Path) -> Alignment | JobAlignment:
    """Of two traces, or of two parent folders."""
    a, b = traces_in(folder_a), traces_in(folder_b)
    if not a and not b:
        return align_traces(folder_a, folder_b)
    if len(a) != len(b):
        held = [f"{len(x):,} rank{'s' * (len(x) > 1)}" if x else "no ranks" for x in (a, b)]
        first = a[0] if a else folder_a, b[0] if b else folder_b
        raise InputError(
            f"{folder_a} holds {held[0]} and {folder_b} {held[1]}, so they do not pair up. Trace "
            f"both on as many ranks, or name one of each: parity align {first[0]} {first[1]}"
        )
    return JobAlignment(list(map(align_traces, a, b)))


def _first_fault(alignment: Alignment) -> float:
    """As a count of the rows before it."""
    failing, rows = set(map(id, alignment.failing)), alignment.rows
    places = [place for place, row in enumerate(rows) if id(row) in failing]
    for side, trace in enumerate((alignment.a, alignment.b)):
        wrong = set(trace.run.results.query("verdict == 'wrong'")["call"])
        paired = {x.pairing.places[side]: n for n, x in enumerate(rows) if isinstance(x, Ruling)}
        places += [paired.get(call, len(rows)) for call in wrong]
    return min(places, default=math.inf)

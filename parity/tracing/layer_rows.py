"""One row of layers.csv: a pair of values with its origin, or a value that has no partner."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from parity.tracing.hints import how_far, relation
from parity.tracing.overlays import Overlay
from parity.tracing.pairing import Part
from parity.tracing.sketch import first_other_row
from parity.tracing.values import Value


@dataclass(frozen=True, slots=True)
class LayerRow:
    """Its values have lost their sketches."""

    a: Value | None
    b: Value | None
    origin: str
    what: str = ""
    hint: str = ""
    outcome: Literal["", "fault", "doubt", "uncompared"] = ""
    distance: float = math.nan
    added: float = math.nan  # the part of it that the inputs do not account for
    allowed: float = math.nan
    has_same_bits: bool | None = None
    has_same_inputs: bool = False  # by their bits
    part: Part | None = None
    other_row: int | None = None  # the first whose bits differ

    @property
    def value(self) -> Value:
        value = self.a or self.b
        assert value
        return value


def row_of(
    pair: Overlay,
    gap: float,
    carried: float,
    allowed: float,
    same: bool,
    is_stretched: bool = False,
) -> LayerRow:
    """`gap` is the pair's distance, less any that is known to be noise."""
    a, b = (replace(each, sketch=None) for each in (pair.a, pair.b))
    added = math.sqrt(gap**2 - carried**2) if gap > carried else 0.0
    bits = pair.has_same_bits
    row = LayerRow(
        a, b, "upstream", "", "", "", pair.distance, added, allowed, bits, same, pair.part
    )
    if gap > allowed or is_stretched:
        what = how_far(a.name, pair.x, pair.y, pair.distance, None if same else allowed or None)
        hint = relation(a.name, pair.x, pair.y, allowed, not pair.part) if gap < math.inf else ""
        origin = "weights" if a.role == "weight" else "layer"
        return replace(row, origin=origin, what=what, hint=hint, outcome="fault")
    if bits:
        return replace(row, origin="none")
    if bits is False and pair.part and a.parameter is None:
        row = replace(row, other_row=first_other_row(pair.x, pair.y))
    if a.dtype != b.dtype:
        what = f"{a.name} is {a.dtype} in trace A, and {b.dtype} in trace B"
        return replace(row, origin="call", what=what)
    if bits is False and same:
        return replace(row, origin="call", what=f"identical inputs gave {a.name} other bits")
    return row


def alone(
    side: int, value: Value, outcome: Literal["", "fault", "doubt", "uncompared"], why: str
) -> LayerRow:
    bare = replace(value, sketch=None)
    return LayerRow(None if side else bare, bare if side else None, "unmatched", why, "", outcome)

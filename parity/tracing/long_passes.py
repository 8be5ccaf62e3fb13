"""Finds a pass that one trace makes in pieces, and whose tokens the other's sketches have merged.

A piece that then differs may only hold other tokens, as a step of decoding a batch does.
"""

from collections.abc import Sequence
from dataclasses import replace

from parity.tracing.calls import Call, Trace
from parity.tracing.pairing import ALIKE, Pairing
from parity.tracing.sketch import Sketch, distance, surely_apart
from parity.tracing.unmatched import Unmatched
from parity.worker.recorder import MOST_TOKENS

TOO_LONG = (
    f"single tokens are kept apart only in a trace's first passes, of up to {MOST_TOKENS:,} tokens "
    "each. Trace fewer"
)


def has_lost_tokens(traces: Sequence[Trace], pairings: Sequence[Pairing]) -> bool:
    """Whether a piece of the first such call was not found in it. No fault can precede that."""
    for side in (0, 1):
        whole = {x.places[side] for x in pairings if not x.part or x.part.side != side}
        merged = (x for x in _by_tokens(traces[side]) if x.place not in whole and _is_merged(x))
        if first := next(merged, None):
            found = {x.places[1 - side] for x in pairings if x.alike == 2}
            pieces = (x for x in _by_tokens(traces[1 - side]) if x.place not in found)
            if any(_is_piece(each, first) for each in pieces):
                return True
    return False


def _by_tokens(trace: Trace) -> list[Call]:
    """The forward calls with one weight, each turned to have its tokens in rows."""
    calls = (x for x in trace.calls if len(x.weights) == 1 and not x.backward)
    return [x if x.weights == ["b"] else x.transposed() for x in calls]


def _is_merged(call: Call) -> bool:
    rows = call.tensors["a"].rows
    return rows is not None and rows.width > 1


def _is_piece(piece: Call, whole: Call) -> bool:
    is_shorter = piece.step == whole.step and piece.sizes["m"] < whole.sizes["m"]
    return is_shorter and _are_alike(piece.tensors["b"], whole.tensors["b"])


def _are_alike(x: Sketch, y: Sketch) -> bool:
    return x.shape == y.shape and not surely_apart(x, y, ALIKE) and distance(x, y) <= ALIKE


def is_sure(pairing: Pairing) -> bool:
    """A piece that was matched by its weight alone is not."""
    return not pairing.part or pairing.a.backward or pairing.alike == 2


def in_doubt(each: Unmatched) -> Unmatched:
    is_open = each.outcome in ("fault", "doubt") and not each.call.backward
    return replace(each, outcome="doubt", why=TOO_LONG) if is_open else each

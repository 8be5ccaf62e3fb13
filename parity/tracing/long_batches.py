"""Finds a batch that one trace decodes, and whose prefill is too long to pick tokens out of.

Its sketches merge neighbouring rows, and a step of decoding takes one row from each sequence.
"""

from collections.abc import Sequence
from dataclasses import replace

from parity.tracing.calls import Trace
from parity.tracing.pairing import Pairing
from parity.tracing.unmatched import Unmatched
from parity.tracing.values import read_steps
from parity.worker.probes import MOST_LINES

TOO_LONG = f"a batch's tokens cannot be picked out of more than {MOST_LINES}. Trace fewer"


def long_batches(a: Trace, b: Trace) -> set[int]:
    """The rows of each."""
    shapes = _shapes(a), _shapes(b)
    return {
        whole[0] * whole[1]
        for own, other in (shapes, shapes[::-1])
        for whole in own
        if whole[0] > 1 and whole[0] * whole[1] > MOST_LINES
        if all(x[:2] != whole[:2] for x in other)
        if any(x[::2] == whole[::2] and x[1] < whole[1] for x in other)
    }


def _shapes(trace: Trace) -> set[tuple[int, ...]]:
    values = next(read_steps(trace.folder, trace.value_count), []) if trace.value_count else []
    return {x.shape for x in values if x.role == "output" and len(x.shape) == 3}


def without_other_tokens(pairings: Sequence[Pairing], batches: set[int]) -> list[Pairing]:
    """A run of such a batch's rows is matched by its weight alone."""
    return [x for x in pairings if not (x.part and x.part.total in batches and x.alike < 2)]


def in_doubt(each: Unmatched) -> Unmatched:
    is_open = each.outcome in ("fault", "doubt") and not each.call.backward
    return replace(each, outcome="doubt", why=TOO_LONG) if is_open else each

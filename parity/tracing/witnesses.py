"""Finds the later pair of calls that shows whether something on one side made a difference.

A trace does not record which call fed which. But an operand that the trace has already met cannot
have come from a later call, and nor can a parameter.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from parity.tracing.calls import Call
from parity.tracing.history import in_any_view
from parity.tracing.origins import FAULTS, Ruling
from parity.tracing.sketch import SKETCH_ROUNDING, Sketch, distance


class Witness(NamedTuple):
    number: int  # among the rulings
    distance: float  # of the operands that could have been fed
    agrees: bool
    may_be_given: bool  # a gradient that both programs may have been handed, as in y.backward(g)


class Witnesses:
    """For the calls of one trace."""

    def __init__(self, side: int, calls: Sequence[Call], rulings: Sequence[Ruling]) -> None:
        self._side, self._calls, self._rulings = side, calls, rulings
        self._order = sorted((x.pairing.places[side], n) for n, x in enumerate(rulings))
        # For each call and role: only the calls before this place can have fed that operand.
        self._horizons: list[dict[str, int]] = []
        met: dict[object, int] = {}
        for call in calls:
            operands = {r: x for r, x in call.tensors.items() if r != "out" and not x.parameter}
            self._horizons.append(
                {role: met.setdefault(in_any_view(x), call.place) for role, x in operands.items()}
            )
            met.setdefault(in_any_view(call.tensors["out"]), call.place + 1)

    def first_after(self, call: Call, partner: int = -1) -> Witness | None:
        """`partner` is the call's place in the other trace, which the pair must follow too."""
        start = bisect_right(self._order, (call.place, math.inf))
        for place, number in map(self._order.__getitem__, range(start, len(self._order))):
            later, ruling = self._calls[place], self._rulings[number]
            if ruling.pairing.places[1 - self._side] <= partner or call.backward > later.backward:
                continue
            if later.backward > call.backward and any(_is_flat(later.tensors[r]) for r in "ab"):
                return None  # the gradient of a sum or a mean is the same for any output
            fed = [
                role
                for role, horizon in self._horizons[place].items()
                if horizon > call.place and not _is_flat(later.tensors[role])
            ]
            if self._side and ruling.pairing.transposed:
                fed = [{"a": "b", "b": "a"}.get(role, role) for role in fed]
            fed = [role for role in fed if role in ruling.pairing.operands]
            agrees = not any(role in ruling.parted for role in fed)
            # An operand that parts and is not blamed has its scale elsewhere, and shows nothing.
            if fed and (agrees or ruling.origin in FAULTS):
                gap = max(ruling.pairing.distances[role] for role in fed)
                may_be_given = (
                    later.backward > call.backward
                    and gap <= SKETCH_ROUNDING
                    and not any(_follows(later.tensors[r], call.tensors["out"]) for r in "ab")
                )
                return Witness(number, gap, agrees, may_be_given)
        return None


def _follows(gradient: Sketch, output: Sketch) -> bool:
    """Whether their cosine is above 1/2, as under a squared error."""
    return any(
        x.shape == output.shape
        and x.norm > 0
        and distance(x.plus(None, own_scale=output.norm / x.norm), output) < 1
        for x in (gradient, gradient.transposed())
    )


def _is_flat(x: Sketch) -> bool:
    """Whether all of its many elements have one size."""
    return math.prod(x.shape) > 1 and math.isclose(x.rms, x.largest)

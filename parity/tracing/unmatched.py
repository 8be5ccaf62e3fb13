"""Decides whether each call that has no partner is a fault."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from parity.ops.conv import CONV
from parity.tracing.calls import FUSED, Call, Trace
from parity.tracing.hints import SIDES
from parity.tracing.origins import Ruling
from parity.tracing.pairing import ALIKE, Part
from parity.tracing.witnesses import Witnesses

# `extra` is a call that holds more sequences or tokens than its partners.
Outcome = Literal["fault", "doubt", "excused", "extra"]


@dataclass(frozen=True, slots=True)
class Unmatched:
    """A call, or the rest of a fused one, that the other trace does not make."""

    side: int
    call: Call
    outcome: Outcome
    why: str

    def given(self, outputs: Mapping[int, float]) -> "Unmatched":
        """No doubt is left if its layer's output, whose distance is in `outputs`, agrees."""
        is_shown = not self.call.backward and outputs.get(self.call.place, 1) <= ALIKE
        if self.outcome == "doubt" and is_shown:
            return replace(self, outcome="excused", why="the output of its layer agrees")
        return self


def find_unmatched(
    traces: tuple[Trace, Trace], rulings: Sequence[Ruling], attentions: Sequence[Container[int]]
) -> list[Unmatched]:
    """`attentions` has, for each trace, the numbers of the calls that make up the matched ones."""
    sides = [_Side(side, trace, rulings, attentions[side]) for side, trace in enumerate(traces)]
    return [*sides[0].unmatched(sides[1]), *sides[1].unmatched(sides[0])]


class _Side:
    def __init__(
        self, side: int, trace: Trace, rulings: Sequence[Ruling], attention: Container[int]
    ) -> None:
        self.side, self.trace = side, trace
        self.witnesses = Witnesses(side, trace.calls, rulings)
        self.matched = {x.pairing.places[side] for x in rulings}
        self.in_order = sorted(self.matched)
        parts: dict[int, list[Part]] = defaultdict(list)
        for pairing in (x.pairing for x in rulings):
            if pairing.part and pairing.part.side == side:
                parts[pairing.places[side]].append(pairing.part)
        # The fused calls that their partners do not make up, each with the axis that is cut.
        self.partial = {
            place: found[0].axis
            for place, found in parts.items()
            if sum(x.stop - x.start for x in found) < found[0].total
        }
        self.open = [
            x for x in trace.calls if x.place not in self.matched or x.place in self.partial
        ]
        self.open_work = {_work(x) for x in self.open if not (x.backward or x.weights)}
        self.attention_work = {_work(x) for x in self.open if x.number in attention}
        self.open = [x for x in self.open if x.number not in attention]
        self.first_forward: dict[tuple[str, str], int] = {}  # by the output
        for call in trace.calls:
            if not call.backward:
                self.first_forward.setdefault(call.hashes, call.place)

    def unmatched(self, other: "_Side") -> Iterator[Unmatched]:
        excused: dict[tuple[str, str], bool] = {}  # a repeated step meets nothing new
        for call in self.open:
            axis = self.partial.get(call.place)
            if axis and _holds_tokens(call, axis):
                yield Unmatched(self.side, call, "extra", "")
                continue
            is_gradient = self._is_lone_gradient(call)
            if not is_gradient and call.hashes not in excused:
                witness = self.witnesses.first_after(call)
                excused[call.hashes] = witness is not None and witness.agrees
            outcome: Outcome
            if self._is_recomputed(call):
                outcome, why = "excused", "it repeats a forward call for the backward pass"
            elif not is_gradient and excused[call.hashes]:
                if call.backward and _work(call) in self.attention_work:
                    continue  # like a fused attention's gradients, it is compared where it is used
                outcome, why = "excused", "a later pair that it could have fed agrees"
            elif call.backward and self._is_convolution(call) and other.trace.predates_convolutions:
                outcome, why = "excused", f"an older parity left it out of {SIDES[other.side]}"
            elif why := self._doubt(call, other):
                outcome = "doubt"
            elif is_gradient:
                outcome, why = "fault", f"{SIDES[other.side]} does not compute this gradient"
            else:
                outcome, why = "fault", "no later pair that it could have fed agrees"
            part = f"only a part of it along {axis.upper()} has a partner; " if axis else ""
            yield Unmatched(self.side, call, outcome, part + why)

    def _is_convolution(self, call: Call) -> bool:
        return bool(self.trace.run.results["op"].iloc[call.number] == CONV.name)

    def _is_lone_gradient(self, call: Call) -> bool:
        """Written-out attention has gradients of its own, but they only feed those of others."""
        is_repeat = self.first_forward.get(call.hashes, call.place) < call.place
        is_inner = not call.weights and _work(call) in self.open_work
        return call.backward and not (is_repeat or is_inner)

    def _is_recomputed(self, call: Call) -> bool:
        """As gradient checkpointing does, before the gradients that need it."""
        first = self.first_forward.get(call.hashes)
        if first not in self.matched or first in self.partial:
            return False
        following = self._next_matched(call)
        return following is not None and following.backward

    def _next_matched(self, call: Call) -> Call | None:
        after = bisect_right(self.in_order, call.place)
        return self.trace.calls[self.in_order[after]] if after < len(self.in_order) else None

    def _doubt(self, call: Call, other: "_Side") -> str:
        """Why the other program may have made it after all."""
        name = SIDES[other.side]
        if not other.trace.has_ended and not self._next_matched(call):
            return f"{name} stopped early"
        has_weights = call.weights or self._is_lone_gradient(call)
        for kind in sorted(_hidden_kinds(other.trace) - _hidden_kinds(self.trace)):
            if not (has_weights and kind.startswith(FUSED)):
                return f"{name} may have made it in a call that shows no matmul: {kind}"
        return ""


def _hidden_kinds(trace: Trace) -> set[str]:
    """Each reason ends with the op's name in brackets, which differs between frameworks."""
    kinds = {x.split(" (")[0] for x in trace.unrecorded if not x.startswith(FUSED)}
    return kinds | {FUSED} if trace.has_attention else kinds


def _work(call: Call) -> int:
    """The same for a call and for its gradients, however their batches are folded."""
    return math.prod(call.sizes.values())


def _holds_tokens(call: Call, axis: str) -> bool:
    """Whether that axis runs over sequences or tokens, and not over a weight's rows."""
    if call.weights:
        return axis == ("m" if "b" in call.weights else "n")
    return axis in ("batch", "m") and not call.backward

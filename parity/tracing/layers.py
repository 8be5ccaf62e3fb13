"""Compares the layers, gradients and updates of two traces, one step at a time."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, zip_longest

from parity.tracing.calls import Trace
from parity.tracing.forward import Forward
from parity.tracing.hints import SIDES
from parity.tracing.history import identity
from parity.tracing.layer_rows import LayerRow, alone
from parity.tracing.overlays import Known, Overlay, match_values
from parity.tracing.pairing import ALIKE, Pairing
from parity.tracing.sketch import summed, surely_apart
from parity.tracing.training import Training
from parity.tracing.values import Value, read_steps
from parity.tracing.written_out import find_written_out, with_attentions
from parity.worker.following import ATTENTION


@dataclass(frozen=True, slots=True)
class Layers:
    rows: list[LayerRow]
    drift: dict[int, float] = field(default_factory=dict)  # that healthy updates have left, by step
    unread: int = 0  # tensors that a trace could not read
    has_kinks: bool = False  # as a ReLU has

    @property
    def attentions(self) -> list[LayerRow]:
        """The outputs of the matched ones."""
        pairs = (x for x in self.rows if x.a and x.b)
        return [x for x in pairs if (x.value.kind, x.value.role) == (ATTENTION, "output")]

    @property
    def attention_calls(self) -> list[set[int]]:
        """For each trace, the numbers of the calls that make those up."""
        sides = ([(x.a, x.b)[side] for x in self.attentions] for side in (0, 1))
        return [{number for x in values if x for number in x.calls} for values in sides]

    def outputs_after(self, side: int) -> dict[int, float]:
        """By a call's place: the distance of the outputs of the innermost layer that made it."""
        found: dict[int, float] = {}
        layers: dict[tuple[int, int], float] = {}
        for row in self.rows:
            value = (row.a, row.b)[side]
            if value and value.role in ("output", "mark") and value.format:
                span, gap = (value.first_call, value.calls_before), row.distance
                is_sound = row.origin != "unmatched" and not row.outcome
                layers[span] = max(layers.get(span, 0), gap if is_sound else math.inf)
        for span, gap in sorted(layers.items(), key=lambda each: each[0][0] - each[0][1]):
            found.update(dict.fromkeys(range(*span), gap))
        return found


def compare_layers(traces: tuple[Trace, Trace], pairings: Sequence[Pairing]) -> Layers:
    streams = [_steps(traces, side, pairings) for side in (0, 1)]
    if not all(streams):
        return Layers([])
    if not all(each.update_count for each in traces):  # the steps of one cannot be told apart
        streams = [iter([list(chain.from_iterable(each))]) for each in streams]
    lone, known, training = _Lone(traces, pairings), Known(), Training()
    levels: dict[int, float] = defaultdict(float)  # of the calls with a weight, by step
    for each in (x for x in pairings if x.a.weights or x.b.weights):
        gaps = each.distances.values()
        levels[each.a.step] = max(levels[each.a.step], *gaps, math.inf if each.nonfinite else 0)
    rows: list[LayerRow] = []
    forward, unread = None, 0
    for both in zip_longest(*streams, fillvalue=list[Value]()):
        values = [_with_sums(each) for each in both]
        unread += sum(x.sketch is None for each in both for x in each)
        pairs = match_values(values[0], values[1], known)
        if not forward:  # decoding leads, since each of its passes has inputs of its own
            side = int(
                len({x.forward_pass for x in both[1]}) > len({x.forward_pass for x in both[0]})
            )
            forward = Forward(side, pairings)
        found = list(forward.judge(values, pairs, training.drift))
        level = max(
            [training.drift, *(x.distance for x in found if x.value.unit_roundoff)]
            + [levels[step] for step in {x.step for x in both[0]}]
        )
        found += training.judge(values, pairs, level)
        rows += [*found, *lone.rows(values, pairs)]
    return Layers(rows, training.excused_drift, unread, training.has_kinks)


def _steps(
    traces: tuple[Trace, Trace], side: int, pairings: Sequence[Pairing]
) -> Iterable[list[Value]]:
    """Empty if it has no values. Its attention is given some if the other's may be fused."""
    own, other = traces[side], traces[1 - side]
    steps = read_steps(own.folder, own.value_count) if own.value_count else []
    if (own.has_attention or other.has_attention) and own.has_layers:
        found = find_written_out(own.calls, {x.places[side] for x in pairings})
        return with_attentions(steps or [[]], found) if found else steps
    return steps


def _with_sums(values: Sequence[Value]) -> list[Value]:
    """Each parameter has one gradient and one update a step, however many passes add to them."""
    kept: dict[object, Value] = {}
    for value in (x for x in values if x.sketch):
        key = (value.role, value.parameter) if value.parameter is not None else value.place
        earlier = kept.pop(key, None)
        kept[key] = replace(value, sketch=summed(earlier.x, value.x)) if earlier else value
    return list(kept.values())


class _Lone:
    """Decides on values without a partner. Most need none, since module trees may differ."""

    def __init__(self, traces: tuple[Trace, Trace], pairings: Sequence[Pairing]) -> None:
        self._traces = traces
        self._last_calls = [max((x.places[n] for x in pairings), default=-1) for n in (0, 1)]
        self._outputs = {identity(x.tensors["out"], "out") for each in traces for x in each.calls}
        self._partnered: list[set[int | None]] = [set(), set()]  # parameters
        # A program that goes on to a second step may update its weights without an optimizer.
        self._keeps_up = any(
            x.a.step + x.b.step and not x.a.backward and x.a.weights for x in pairings
        )

    def rows(
        self, values: Sequence[Sequence[Value]], pairs: Sequence[Overlay]
    ) -> Iterator[LayerRow]:
        sides = [[x.a for x in pairs], [x.b for x in pairs]]
        origins = [{x.origin for x in each} for each in sides]
        left = [[x for x in values[n] if x.origin not in origins[n]] for n in (0, 1)]
        for side, matched in enumerate(sides):
            self._partnered[side] |= {x.parameter for x in matched}
            last = max((x.origin for x in matched), default=-1)
            for value in left[side]:
                if value.role in ("gradient", "update"):
                    yield self._of_parameter(side, value, left[1 - side])
                elif value.role == "mark":
                    why = f"{SIDES[1 - side]} marks no tensor of this name and size here"
                    yield alone(side, value, "doubt", why)
                elif value.is_result and value.origin > last and self._is_unseen(side, value):
                    why = f"no layer of {SIDES[1 - side]} gives this last output"
                    yield alone(side, value, "doubt" if matched else "uncompared", why)

    def _is_unseen(self, side: int, value: Value) -> bool:
        """Whether no matched call gave it or follows it. A loss is often computed outside."""
        is_last = value.calls_before > self._last_calls[side] and math.prod(value.x.shape) > 1
        return is_last and identity(value.x, "out") not in self._outputs

    def _of_parameter(self, side: int, value: Value, others: Sequence[Value]) -> LayerRow:
        other, name = self._traces[1 - side], SIDES[1 - side]
        if not value.x.norm and value.x.is_finite:
            return alone(side, value, "", "it is all zeros")
        if any(
            (x.role, math.prod(x.x.shape)) == (value.role, math.prod(value.x.shape))
            and not surely_apart(x.x, value.x, ALIKE)
            for x in others
        ):
            return alone(side, value, "uncompared", f"{name} has it in another shape")
        if not other.has_ended:
            return alone(side, value, "doubt", f"{name} stopped early")
        if value.role == "update" and not other.update_count and self._keeps_up:
            return alone(side, value, "uncompared", f"{name} uses no optimizer")
        if value.parameter in self._partnered[side] or other.update_count:
            return alone(side, value, "fault", f"{name} does not compute {value.name}")
        return alone(side, value, "uncompared", f"no layer of {name} holds this parameter")

"""Judges each value of a forward pass by what it adds to the distance of its own inputs.

A trace does not record the flow of data. But what a layer's own code makes can only come from that
layer's inputs and weights, and from the outputs of the layers and matmuls that it has called.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np

from parity.core.formats import FP32
from parity.tracing.hints import are_rearranged
from parity.tracing.history import (
    GROWTH,
    change_of_format,
    growth_through_exp,
    identity,
    in_any_view,
)
from parity.tracing.layer_rows import LayerRow, row_of
from parity.tracing.overlays import Overlay, have_same_name
from parity.tracing.pairing import ALIKE, Pairing
from parity.tracing.sketch import line_distances
from parity.tracing.values import Value
from parity.worker.following import ATTENTION

_LEAF_GROWTH = 5.0  # as GROWTH, for one layer that calls no other
_CLOSER = 4.0  # how much closer a later pair must be, to show that a difference was made up for
_SHORTEST_SUM = 4096  # any layer may add up this many terms, each with a rounding of its own
_FEW = 8  # elements. So few are sums, such as a loss, whose terms may cancel.


@dataclass(slots=True)
class _Scope:
    """What the code of one running layer has had at hand so far."""

    values: float = 0.0  # the largest distance
    calls: float = 0.0
    size: float = 0.0  # the RMS of the last value
    is_identical: bool = True
    scores: float = 1.0  # of an attention: the RMS of Q times that of K
    inputs_agree: bool = True  # of an attention


class Forward:
    """It follows the layers of the trace that `side` names. The other's may nest otherwise."""

    def __init__(self, side: int, pairings: Sequence[Pairing]) -> None:
        self._side, self._called = side, 0
        self._calls: dict[int, list[Pairing]] = defaultdict(list)
        for each in (x for x in pairings if not x.a.backward):
            self._calls[each.places[side]].append(each)
        # The calls' rules have decided on these.
        self._matmul_weights = {
            identity(x, role)
            for each in pairings
            for call in (each.a, each.b)
            for role, x in call.tensors.items()
            if x.parameter
        }
        self._weights: dict[str, float] = defaultdict(float)  # the largest distance, by layer

    def judge(
        self, values: Sequence[Sequence[Value]], pairs: Sequence[Overlay], drift: float
    ) -> Iterator[LayerRow]:
        """Of one step. `drift` is how far earlier updates have moved the weights apart."""
        self._values = [x for x in values[self._side] if x.sketch and not x.backward]
        self._pairs: dict[int, list[Overlay]] = defaultdict(list)
        for each in pairs:
            self._pairs[each.places[self._side]].append(each)
        self._firsts: dict[object, int] = {}  # the number of each tensor, in whatever view
        for number, value in enumerate(self._values):
            self._firsts.setdefault(in_any_view(value.x), number)
        self._gradients = [x.distance for x in pairs if x.a.role == "gradient"]
        self._units = list(map(_coarsest_units, values))
        self._parents = [{x.runs[-2] for x in each if len(x.runs) > 1} for each in values]
        scopes: dict[int | None, _Scope] = {}
        carried: dict[int, float] = {}  # by a tensor's first place
        identical: dict[int, bool] = {}
        for number, value in enumerate(self._values):
            scope = scopes.setdefault(value.scope, _Scope())
            for call in range(self._called, value.calls_before):
                self._absorb(scope, call)
            self._called = value.calls_before
            own = self._weights[value.layer] if value.role == "output" else 0
            scope.values = max(scope.values, own, drift, carried.get(value.origin, 0))
            rows = [(x, self._judge(number, x, scope)) for x in self._pairs[value.place]]
            gaps = [_carried(x) for x, row in rows if row and _accounts(x, row)]
            if (
                not gaps and value.format and value.role != "weight"
            ):  # it follows from what came before
                gaps = [math.hypot(max(scope.values, scope.calls), value.unit_roundoff)]
            if value.same_as is None or rows:
                carried[value.origin] = max(gaps, default=0)
            if value.role == "weight":
                self._weights[value.layer] = max(self._weights[value.layer], *gaps, 0)
            yield from (row for _, row in rows if row)
            if value.kind == ATTENTION and value.role == "input":
                inner = scopes.setdefault(value.runs[-1], _Scope())
                inner.inputs_agree &= any(row and not row.outcome for _, row in rows)
                if value.slot != "v":
                    inner.scores *= max([value.x.rms, *(x.b.x.rms for x, _ in rows)])
            if rows or value.role == "weight":
                identical[value.origin] = all(x.has_same_bits for x, _ in rows)
            is_identical = identical.get(value.origin, False)
            # An input reaches the layer that takes it, and an output the layer that called it.
            for run in (None, *value.runs)[-1 if value.role in ("weight", "mark") else -2 :]:
                reached = scopes.setdefault(run, _Scope())
                reached.is_identical &= is_identical
                if value.role != "weight":
                    reached.values = max(reached.values, carried.get(value.origin, 0))
                    reached.size = value.x.rms if value.unit_roundoff else reached.size

    def _absorb(self, scope: _Scope, call: int) -> None:
        for each in self._calls.get(call, ()):
            gap = math.inf if "out" in each.nonfinite else max(each.distances.values())
            scope.calls = max(scope.calls, gap)

    def _judge(self, number: int, pair: Overlay, scope: _Scope) -> LayerRow | None:
        """None if the two turn out not to be partners, or if a call has them as its operands."""
        a, b = pair.a, pair.b
        if a.role == "weight":
            keys = {identity(x, role) for x in (pair.x, pair.y, a.x, b.x) for role in "bc"}
            formats = {x.format for x in (a, b) if x.format}
            room = change_of_format(formats, max(pair.x.rms, pair.y.rms))
            row = row_of(pair, pair.distance, 0, room, True)
            if row.outcome and keys & self._matmul_weights:
                return None
        else:
            allowed = self._allowed(pair, scope)
            row = row_of(pair, pair.distance, scope.values, allowed, scope.is_identical)
        if row.outcome and (a.kind, a.role) == (ATTENTION, "output"):
            hint = "Q, K and V agree, so look at the mask and the scale" * scope.inputs_agree
            return replace(row, hint=row.hint or hint)
        is_sure = a.role == "mark" or (have_same_name(a, b) and a.role != "input")
        if not row.outcome or (is_sure and not self._is_rearranged(pair, scope)):
            return row
        later = self._first_fed(number, scope)
        room = GROWTH * max(scope.values, scope.calls, self._unit(pair)) + _sums(pair)
        return None if later <= min(room, pair.distance / _CLOSER) else row

    def _unit(self, pair: Overlay) -> float:
        """The unit roundoff of the coarsest format in the code that made the two."""
        own = zip(self._units, (pair.a, pair.b), strict=True)
        return max(max(units[x.scope], x.unit_roundoff) for units, x in own)

    def _allowed(self, pair: Overlay, scope: _Scope) -> float:
        a, b, level = pair.a, pair.b, max(scope.values, scope.calls)
        if not a.unit_roundoff:  # an index, such as a router's, may turn on the last bit
            return math.inf if level else 0
        is_leaf = a.role == b.role == "output" and a.kind.lower() == b.kind.lower()
        is_leaf &= (
            a.kind != ATTENTION
            and a.scope not in self._parents[0]
            and b.scope not in self._parents[1]
        )
        growth = _LEAF_GROWTH if is_leaf else GROWTH
        growth = max(growth, growth_through_exp(scope.size, pair.x, pair.y))
        if (a.kind, a.role) == (ATTENTION, "output"):
            growth = max(growth, growth_through_exp(scope.scores))
        if a.role == "mark" or math.prod(a.x.shape) < _FEW:
            growth *= max(scope.size / (max(pair.x.rms, pair.y.rms) or 1), 1)
        return growth * max(level, self._unit(pair)) + _sums(pair)

    def _is_rearranged(self, pair: Overlay, scope: _Scope) -> bool:
        """As in another layout, which the code that follows may well expect."""
        room = max(scope.values, self._unit(pair)) + _sums(pair)
        return ALIKE < pair.distance < math.inf and are_rearranged(pair.x, pair.y, room)

    def _first_fed(self, number: int, scope: _Scope) -> float:
        """The distance of the first pair that this value could have fed."""
        value = self._values[number]
        reached = {None, *value.runs}
        for later in islice(self._values, number + 1, None):
            if later.forward_pass != value.forward_pass:
                break
            first = self._firsts[in_any_view(later.x)]
            if later.origin == value.origin or first == number:
                reached.update(later.runs)
            is_sibling = (later.runs, later.role) == (value.runs, value.role)
            is_new = later.same_as is None and first >= number
            is_new &= self._values[first].scope in reached  # a view is as old as its tensor
            if is_new and later.role != "weight" and not is_sibling:
                for pair in self._pairs[later.place] if later.scope in reached else ():
                    if later.unit_roundoff and not self._is_rearranged(pair, scope):
                        return pair.distance
        return float(np.median(self._gradients)) if self._gradients else math.inf


def _sums(pair: Overlay) -> float:
    """The rounding of a layer's own sums, which may be as long as its tensor."""
    unit = min(max(pair.a.unit_roundoff, pair.b.unit_roundoff), FP32.unit_roundoff)
    return unit * math.sqrt(max(math.prod(pair.x.shape), _SHORTEST_SUM))


def _coarsest_units(values: Sequence[Value]) -> Mapping[int | None, float]:
    units: dict[int | None, float] = defaultdict(float)
    for value in (x for x in values if not x.backward):
        for run in (None, *value.runs):
            units[run] = max(units[run], value.unit_roundoff)
    return units


def _accounts(pair: Overlay, row: LayerRow) -> bool:
    """An index that differs unblamed must show in what it selects."""
    return bool(pair.a.unit_roundoff or row.outcome)


def _carried(pair: Overlay) -> float:
    """A normalisation gives each token the same weight, however large a few of them are."""
    rows = line_distances(pair.x, pair.y)[:1] if pair.x.rows and pair.x.shape[2] > 1 else []
    if not rows or not 0 < pair.distance < math.inf or pair.has_same_bits is None:
        return pair.distance
    return max(pair.distance, math.sqrt(np.square(rows[0]).mean()))

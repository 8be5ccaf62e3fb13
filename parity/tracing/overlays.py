"""Matches the values of two traces' layers, step by step. Their module trees may differ."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from parity.tracing.matching import Matcher
from parity.tracing.pairing import ALIKE, REORDERING_GAIN, Part, free_starts
from parity.tracing.sketch import (
    Sketch,
    are_identical,
    can_compare,
    distance,
    distance_in_any_row_order,
    nonfinite_values_differ,
    surely_apart,
)
from parity.tracing.values import Value
from parity.worker.following import ATTENTION


@dataclass(frozen=True)
class Overlay:
    """`x` and `y` are as they are compared: `y` may be transposed, and one cut to its `part`."""

    a: Value
    b: Value
    x: Sketch
    y: Sketch
    transposed: bool = False
    part: Part | None = None

    @property
    def places(self) -> tuple[int, int]:
        return self.a.place, self.b.place

    @property
    def layout(self) -> tuple[object, ...]:
        """How two parameters lie over each other."""
        return self.a.parameter, self.b.parameter, self.transposed, self.part

    @property
    def is_run_of_tokens(self) -> bool:
        """A few tokens of a tensor that goes by heads lie apart, and are no run of its rows."""
        if not self.part or self.part.axis != "m":
            return False
        if self.part.sequences > 1:
            return True
        piece, whole = (self.a.shape, self.b.shape)[:: 1 if self.part.side else -1]
        if len(piece) != len(whole):
            return max(len(piece), len(whole)) <= 3
        cut = [axis for axis, size in enumerate(piece) if size != whole[axis]]
        return math.prod(piece[: max(cut, default=0)]) == 1

    @property
    def has_same_bits(self) -> bool | None:
        same = are_identical(self.x, self.y)
        return None if not same and self._measured[1] else same

    @property
    def distance(self) -> float:
        return self._measured[0]

    @cached_property
    def _measured(self) -> tuple[float, bool]:
        """With whether the tokens come in another order."""
        x, y, gap = self.x, self.y, distance(self.x, self.y)
        has_one_order = self.a.parameter is not None or self.a.kind == self.b.kind == ATTENTION
        if is_reordered := gap > 1e-3 and not has_one_order and min(x.shape[1:]) > 1:
            closer = distance_in_any_row_order(x, y)
            if is_reordered := closer < gap / REORDERING_GAIN:
                gap = closer
        if nonfinite_values_differ(x, y, is_reordered):
            return math.inf, False
        return (0.0, False) if are_identical(x, y) else (gap, is_reordered)

    def is_within(self, limit: float) -> bool:
        """Integers, such as tokens, are equal or not."""
        limit = limit if self.a.unit_roundoff else 0
        return not surely_apart(self.x, self.y, limit + 1e-9) and self.distance <= limit


Test = Callable[[Overlay], bool]
Choice = Callable[[Value, Value], bool]  # of the values that a round tries, which is far quicker


def have_same_name(a: Value, b: Value) -> bool:
    return (a.layer, a.slot, a.role, a.kind) == (b.layer, b.slot, b.role, b.kind)


def _are_new(a: Value, b: Value) -> bool:
    """Each tensor is tried once, though several layers may take it."""
    return a.same_as is None and b.same_as is None


def _within(limit: float) -> Test:
    return lambda pair: pair.is_within(limit)


@dataclass
class Known:
    """What has been matched so far, and holds for later steps."""

    layers: set[tuple[str, str]] = field(default_factory=set)
    layouts: dict[str, set[tuple[object, ...]]] = field(default_factory=lambda: defaultdict(set))


class _ValueMatcher(Matcher[Value, Overlay]):
    nearby = 48

    def __init__(self, a: Sequence[Value], b: Sequence[Value], known: Known) -> None:
        super().__init__(a, b)
        self.known = known
        self._choice: Choice = _are_new
        # For each side, by a forward pass: those on the other side that it has met.
        self.passes: list[dict[int, set[int]]] = [defaultdict(set), defaultdict(set)]
        self.spans: dict[tuple[int, ...], int] = {}  # where a pass's tokens start in a longer one
        self.tensors: set[tuple[int, int]] = set()
        self.runs: set[tuple[int, int]] = set()  # calls of layers that share an input
        self.tried: dict[tuple[int, int], list[Overlay]] = {}

    def learn(self, pair: Overlay) -> None:
        a, b = pair.a, pair.b
        if a.parameter is not None:
            self.known.layouts[a.role].add(pair.layout)
            if pair.x.largest > pair.x.rms * (1 + 1e-9):  # all zeros or all ones prove nothing
                self.known.layers.add((a.layer, b.layer))
            return
        self.passes[0][a.forward_pass].add(b.forward_pass)
        self.passes[1][b.forward_pass].add(a.forward_pass)
        self.tensors.add((a.origin, b.origin))
        if pair.part and pair.is_run_of_tokens:
            self.spans.setdefault(_span(a, b), pair.part.start)

    def best(self, a: Value, b: Value, test: Test, in_parts: bool) -> Overlay | None:
        if not self._choice(a, b):
            return None
        if a.role != b.role and not {a.role, b.role} <= {"input", "output"}:
            return None
        if ATTENTION in (a.kind, b.kind) and (a.kind, a.slot) != (b.kind, b.slot):
            return None
        if bool(a.unit_roundoff) != bool(b.unit_roundoff):
            return None
        if a.role == "mark" and a.layer != b.layer:
            return None
        taken = self.taken[0][a.place], self.taken[1][b.place]
        if in_parts:
            found = list(self._in_parts(a, b, taken))
        elif any(taken) or sorted(a.x.shape) != sorted(b.x.shape):
            return None
        else:
            found = self.tried.get((a.place, b.place)) or list(_whole(a, b))
            self.tried[a.place, b.place] = found
        return min(filter(test, found), key=lambda x: min(x.distance, ALIKE), default=None)

    def _in_parts(self, a: Value, b: Value, taken: Sequence[list[Part]]) -> Iterator[Overlay]:
        for transposed, y in _orientations(b):
            unequal = [axis for axis in (1, 2) if a.x.shape[axis] != y.shape[axis]]
            if len(unequal) != 1:
                continue
            [axis] = unequal
            side = int(y.shape[axis] > a.x.shape[axis])
            count, total = sorted((a.x.shape[axis], y.shape[axis]))
            if taken[1 - side] or not count:
                continue
            name, sequences = "mn"[(axis == 2) != (transposed and side == 1)], _sequences(a, b)
            count, total = count // sequences, total // sequences
            part = Part(side, name, 0, count, total, sequences)
            start = self.spans.get(_span(a, b)) if a.parameter is None and axis == 1 else None
            if start is None:
                starts = free_starts(part, taken[side])
            else:
                is_free = all(start >= x.stop or start + count <= x.start for x in taken[side])
                starts = [start] * is_free
            for start in starts:
                both = [a.x, y]
                cut = both[side].run(axis, start, count, sequences)
                if cut and can_compare(cut, both[1 - side]):
                    both[side], placed = cut, replace(part, start=start, stop=start + count)
                    yield Overlay(a, b, both[0], both[1], transposed, placed)

    def is_placed(self, pair: Overlay) -> bool:
        """Whether the two hold the same tokens, as far as other pairs show."""
        a, b = pair.a, pair.b
        if pair.part and not (pair.is_run_of_tokens and _span(a, b) in self.spans):
            return False
        met = self.passes[0][a.forward_pass], self.passes[1][b.forward_pass]
        return a.role == "mark" or b.forward_pass in met[0] or not any(met)

    def play_one_part(self, a: Value, b: Value) -> bool:
        """For tensors that differ and have other names."""
        if a.role != b.role or None not in (a.same_as, b.same_as):
            return False
        if a.kind == b.kind == ATTENTION:
            return True
        if a.is_result and b.is_result:
            passes = self.passes[0][a.forward_pass], self.passes[1][b.forward_pass]
            return _span(a, b) in self.spans or list(map(len, passes)) == [1, 1]
        if a.role == "mark" or not (_are_new(a, b) or a.kind == b.kind):
            return False
        shares_input = a.role == "output" and (a.runs[-1], b.runs[-1]) in self.runs
        return shares_input or (a.layer, b.layer) in self.known.layers

    def find_shared_inputs(self) -> None:
        takers: list[dict[int, list[int]]] = [defaultdict(list), defaultdict(list)]
        for side, values in enumerate(self.items):
            for value in (x for x in values.values() if x.role == "input"):
                takers[side][value.origin].append(value.runs[-1])
        self.runs = {(x, y) for a, b in self.tensors for x in takers[0][a] for y in takers[1][b]}

    def play_all(self, *rounds: tuple[Choice, Test]) -> None:
        for choice, test in rounds:
            self._choice = choice
            for in_parts in (False, True):
                self.play(test, in_parts, may_search=True)


def _sequences(a: Value, b: Value) -> int:
    """How many both hold, if they go by sequence and then by token, and differ only in tokens."""
    x, y = a.shape, b.shape
    is_batch = a.parameter is None and len(x) > 2 and (x[:1], x[2:]) == (y[:1], y[2:])
    return max(x[0], 1) if is_batch and x != y else 1


def _span(a: Value, b: Value) -> tuple[int, ...]:
    """By the rows of one sequence, since a whole batch may share one tensor of positions."""
    return a.forward_pass, b.forward_pass, *(x.x.shape[1] // _sequences(a, b) for x in (a, b))


def _orientations(b: Value) -> list[tuple[bool, Sketch]]:
    return [(False, b.x), (True, b.x.transposed())] if b.parameter is not None else [(False, b.x)]


def _whole(a: Value, b: Value) -> Iterator[Overlay]:
    """Attention's scale may have been put into Q or K, so its output alone shows another."""
    is_scored = a.kind == ATTENTION and a.slot in ("q", "k")
    if is_scored and a.x.norm and b.x.norm and surely_apart(a.x, b.x, ALIKE / 4):
        b = replace(b, sketch=b.x.plus(None, own_scale=a.x.norm / b.x.norm))
    return (Overlay(a, b, a.x, y, turned) for turned, y in _orientations(b) if y.shape == a.x.shape)


def match_values(a: Sequence[Value], b: Sequence[Value], known: Known) -> list[Overlay]:
    """Those of one step. A block changes its input but little, so the closest are matched first."""

    def matcher(*roles: str) -> _ValueMatcher:
        chosen = ([x for x in side if x.role in roles and x.sketch] for side in (a, b))
        return _ValueMatcher(next(chosen), next(chosen), known)

    def as_in(role: str) -> tuple[Choice, Test]:
        layouts = known.layouts[role]
        parameters = {each[:2] for each in layouts}
        return lambda a, b: (a.parameter, b.parameter) in parameters, lambda x: x.layout in layouts

    def of_matched_layers(a: Value, b: Value) -> bool:
        return (a.layer, b.layer) in known.layers

    def is_whole(pair: Overlay) -> bool:
        return not pair.part

    close = [
        (have_same_name, _within(1e-4)),
        (_are_new, _within(1e-4)),
        (have_same_name, _within(ALIKE)),
        (_are_new, _within(1e-2)),
    ]
    alike = _are_new, _within(ALIKE)
    weights, forward = matcher("weight"), matcher("input", "output", "mark")
    weights.play_all(*close, (of_matched_layers, lambda _: True), (have_same_name, is_whole))
    forward.play_all(*close, (have_same_name, forward.is_placed), alike)
    for _ in range(2):  # the inputs that the first round finds lead to their layers' outputs
        forward.find_shared_inputs()
        forward.play_all((forward.play_one_part, forward.is_placed))
    outputs = (x for x in forward.pairs if x.a.role == x.b.role == "output")
    known.layers |= {(x.a.layer, x.b.layer) for x in outputs}
    weights.play_all((of_matched_layers, is_whole))

    gradients, updates = matcher("gradient"), matcher("update")
    of_matched_weights, lies_as_weights = as_in("weight")
    gradients.play_all(
        as_in("gradient"),
        (of_matched_weights, lambda x: lies_as_weights(x) and x.is_within(ALIKE)),
        alike,
        (of_matched_layers, lies_as_weights),
        (of_matched_layers, lambda _: True),
        as_in("weight"),
    )
    updates.play_all(as_in("gradient"), as_in("weight"), alike)
    return [x for each in (weights, forward, gradients, updates) for x in each.pairs]

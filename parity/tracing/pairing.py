"""Two calls, one of each trace, laid over each other so that their tensors can be compared."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from parity.tracing.calls import AXES, Call
from parity.tracing.sketch import (
    Sketch,
    are_identical,
    can_compare,
    distance,
    distance_in_any_row_order,
    nonfinite_values_differ,
    surely_apart,
)
from parity.worker.recorder import MOST_TOKENS

# Tensors this close are taken for the same one. Unrelated tensors are about 1.4 apart.
ALIKE = 0.1
_MOST_PARTS = 128  # a single head of K, beside all the heads of Q, can be this small a part
_MOST_SEQUENCES = 64  # of a batch, in which a single one is looked for everywhere
REORDERING_GAIN = 16  # how much closer the tensors must come, for their order to be blamed


@dataclass(frozen=True, slots=True)
class Part:
    """A stretch of a fused call, which the other side makes as a call of its own."""

    side: int  # of the fused call: 0 for trace A, 1 for trace B
    axis: str  # batch, m, n or k, as the fused call has it
    start: int
    stop: int
    total: int
    sequences: int = 1  # that each give this stretch, as in decoding. `total` is the length of one.


@dataclass(frozen=True)
class Pairing:
    """`a` and `b` are as they are compared: one may be transposed, and one cut to its `part`."""

    a: Call
    b: Call
    transposed: bool = False  # b is
    part: Part | None = None

    @property
    def places(self) -> tuple[int, int]:
        return self.a.place, self.b.place

    def tensors(self, role: str) -> tuple[Sketch, Sketch]:
        return self.a.tensors[role], self.b.tensors[role]

    @property
    def is_summand(self) -> bool:
        """The fused call's output is then the sum of the other side's."""
        return self.part is not None and self.part.axis == "k"

    @property
    def has_same_parameters(self) -> bool:
        return all(x.parameter == y.parameter for x, y in map(self.tensors, "ab"))

    @property
    def has_same_epilogue(self) -> bool:
        a, b = ((x.alpha, "c" in x.tensors and x.beta, x.activation) for x in (self.a, self.b))
        return a == b

    def is_parameter(self, role: str) -> bool:
        return any(role in x.tensors and x.tensors[role].parameter for x in (self.a, self.b))

    @property
    def outputs(self) -> tuple[Sketch, Sketch] | None:
        """What one side does inside the call, the other may do after it. So it is done here."""
        a, b = self.a, self.b
        x, y = self.tensors("out")
        if bool(a.activation) != bool(b.activation):  # it cannot be applied to a sketch
            return None
        if ("c" in a.tensors) == ("c" in b.tensors):
            rescales = a.alpha != b.alpha and "c" not in a.tensors
            return (
                (x.plus(None, own_scale=b.alpha), y.plus(None, own_scale=a.alpha))
                if rescales
                else (x, y)
            )
        fused, bare = (a, b) if "c" in a.tensors else (b, a)
        if not (x.is_finite and y.is_finite and bare.alpha):
            return None
        added = bare.tensors["out"].plus(fused.tensors["c"], fused.beta, fused.alpha / bare.alpha)
        return (x, added) if fused is a else (added, y)

    @property
    def operands(self) -> list[str]:
        """The roles that both calls have."""
        return [role for role in "abc" if role in self.a.tensors and role in self.b.tensors]

    @property
    def distances(self) -> dict[str, float]:
        """By role, for the tensors that both calls have. NaN and infinity count as zero."""
        return self._measured[0]

    @property
    def reordered(self) -> list[str]:
        """The roles of the tensors whose tokens come in another order."""
        return self._measured[1]

    @cached_property
    def _measured(self) -> tuple[dict[str, float], list[str]]:
        pairs = {role: self.tensors(role) for role in self.operands}
        if not self.is_summand and (outputs := self.outputs):
            pairs["out"] = outputs
        plain = {role: distance(*pair) for role, pair in pairs.items()}
        for axis in "mnk" if self.a.batch == 1 and max(plain["a"], plain["b"]) > 1e-3 else "":
            along = [role for role in pairs if axis in AXES[role]]
            if any(self.is_parameter(role) for role in along if role != "c"):
                continue  # only tokens come in another order, never a weight's rows
            reordered = {role: _in_any_order(*pairs[role], AXES[role][0] == axis) for role in along}
            closer = max(plain[role] for role in along) / REORDERING_GAIN
            if all(each < closer for each in reordered.values()):
                nearest = {role: min(plain[role], reordered[role]) for role in along}
                return plain | nearest, [role for role in AXES if axis in AXES[role]]
        return plain, []

    def has_same_bits(self, role: str) -> bool | None:
        """By exact hashes. None if there are none, or if the two are not meant to be equal."""
        same = are_identical(*self.tensors(role))
        if role == "out":
            if self.a.hashes[0][:1] == self.b.hashes[0][:1] != "":
                same = self.a.hashes[0] == self.b.hashes[0]
            elif self.a.out_dtype != self.b.out_dtype:
                same = False
            if self.is_summand or not (same or self.has_same_epilogue):
                return None
        return None if not same and role in self.reordered else same

    @cached_property
    def nonfinite(self) -> list[str]:
        """The roles of the tensors that differ in where they hold NaN or infinity."""
        calls = self.a, self.b
        is_masked = any(not x.tensors["c"].is_finite for x in calls if "c" in x.tensors)
        is_alike = self.a.activation == self.b.activation and self.a.alpha * self.b.alpha > 0
        has_output = is_alike and not self.is_summand and ("c" in self.operands or not is_masked)
        return [
            role
            for role in [*self.operands, *["out"] * has_output]
            if nonfinite_values_differ(*self.tensors(role), role in self.reordered)
        ]

    @property
    def alike(self) -> int:
        """How many of the two operands are."""
        return sum(self.distances[role] <= ALIKE for role in "ab")

    @property
    def may_be_alike(self) -> int:
        """No fewer than `alike`, and far quicker to count."""
        return sum(not surely_apart(*self.tensors(role), ALIKE) for role in "ab")


def _in_any_order(x: Sketch, y: Sketch, of_rows: bool) -> float:
    return distance_in_any_row_order(*((x, y) if of_rows else (x.transposed(), y.transposed())))


def whole_pairings(a: Call, b: Call) -> Iterator[Pairing]:
    sizes, other = a.sizes, b.sizes
    if (a.batch, len(a.groups), sizes["k"]) == (b.batch, len(b.groups), other["k"]):
        if (sizes["m"], sizes["n"]) == (other["m"], other["n"]):
            yield Pairing(a, b)
        if (sizes["m"], sizes["n"]) == (other["n"], other["m"]) and not a.groups:
            yield Pairing(a, b.transposed(), transposed=True)


def part_pairings(a: Call, b: Call, taken: tuple[list[Part], list[Part]]) -> Iterator[Pairing]:
    """Those in which one call is a part of the other. `taken` has each one's earlier parts."""
    if a.groups or b.groups:
        return
    for transposed in (False, True):
        own = {"m": "n", "n": "m"} if transposed else {}  # b's axis, for each of a's
        sizes = a.sizes, {axis: b.sizes[own.get(axis, axis)] for axis in b.sizes}
        unequal = [axis for axis in sizes[0] if sizes[0][axis] != sizes[1][axis]]
        if len(unequal) != 1 or (a.batch == b.batch != 1):
            continue
        [axis] = unequal
        side = int(sizes[1][axis] > sizes[0][axis])
        total, count = sizes[side][axis], sizes[1 - side][axis]
        if taken[1 - side] or total > max(count * _MOST_PARTS, MOST_TOKENS):
            continue
        whole = a, b.transposed() if transposed else b
        name = own.get(axis, axis) if side else axis
        for sequences in _sequence_counts(*whole, axis):
            part = Part(side, name, 0, count // sequences, total // sequences, sequences)
            for start in free_starts(part, taken[side]):
                calls = list(whole)
                if cut := calls[side].part(axis, start, part.stop, sequences):
                    calls[side] = cut
                    placed = replace(part, start=start, stop=start + part.stop)
                    pairing = Pairing(calls[0], calls[1], transposed, placed)
                    if all(can_compare(*pairing.tensors(role)) for role in "ab"):
                        yield pairing


def _sequence_counts(a: Call, b: Call, axis: str) -> list[int]:
    """A call does not say how many sequences its tokens come from, so each count is tried."""
    sizes = a.sizes[axis], b.sizes[axis]
    if axis not in ("m", "n") or a.backward or b.backward or max(sizes) > MOST_TOKENS:
        return [1]
    tokens, weight = ("a", "b") if axis == "m" else ("b", "a")
    x, y = a.tensors[weight], b.tensors[weight]
    if tokens in a.weights + b.weights or surely_apart(x, y, ALIKE) or distance(x, y) > ALIKE:
        return [1]
    shared = math.gcd(*sizes)
    return [count for count in range(1, shared + 1) if shared % count == 0]


def free_starts(part: Part, taken: list[Part]) -> list[int]:
    """Beside an end or an earlier part, or up to two more parts of its size away from one.

    Where rows repeat, as a token's do, the first of these wins. So the next in order leads.
    """
    if any((each.axis, each.sequences) != (part.axis, part.sequences) for each in taken):
        return []
    count, following = part.stop, taken[-1].stop if taken else 0
    starts = {edge + i * count for edge in (0, *(x.stop for x in taken)) for i in range(3)}
    starts |= {edge - i * count for edge in (part.total, *(x.start for x in taken)) for i in (1, 2)}
    if not taken and part.axis in ("batch", "m") and part.total <= count * _MOST_SEQUENCES:
        starts.update(range(0, part.total * (part.total % count == 0), count))
    return [
        start
        for start in sorted(starts, key=lambda start: (start - following) % part.total)
        if 0 <= start <= part.total - count
        and all(start >= each.stop or start + count <= each.start for each in taken)
    ]

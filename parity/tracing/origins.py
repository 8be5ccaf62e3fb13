"""Says where each difference between two traces comes from. docs/trace.md lists the origins."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from parity.tracing.calls import Call
from parity.tracing.hints import hint, name_of
from parity.tracing.pairing import ALIKE, Pairing
from parity.tracing.sketch import Sketch, distance, distance_without_outliers, ratio

ORIGINS = ("unmatched", "weights", "between", "none", "call", "upstream")
FAULTS = ("weights", "between")

# The code between two matmuls may magnify the largest earlier difference this many times.
# benchmarks/trace.py shows how far healthy ports stay below it, and faults above.
GROWTH = 16.0
# exp turns an absolute error into a relative one. So after a softmax or a loss, a difference grows
# with the size of the values that went in: by up to this much for each unit of their RMS.
_GROWTH_THROUGH_EXP = 4.0
_SQUASHED = 2.0  # the largest value that a softmax or a tanh can give, after dropout's rescaling
_ESTIMATE = 4.0  # room for the error of a sketch, and of the estimate that it is held against
_SKETCH_ROUNDING = 1e-13  # sketches are summed in fp64, and in any order


@dataclass(frozen=True, slots=True)
class Ruling:
    pairing: Pairing
    origin: str
    operand_distance: float  # the largest of the operands'
    output_distance: float
    allowed: float  # the operand distance that earlier differences account for
    what: str = ""  # differs, in words
    hint: str = ""
    is_rounding: bool = False  # a `call` that another order of summation can account for


class _Outputs(NamedTuple):
    distance: float  # NaN if they cannot be compared
    operands: float = 0.0  # the distance of other calls' operands that went into them
    is_due: bool = True  # all those calls have been ruled on, so it may account for later ones


@dataclass
class _History:
    """What the calls so far can account for."""

    level: float = 0.0  # the largest distance, or the coarsest format's rounding
    sizes: list[float] = field(default_factory=list)  # of the outputs that may feed the next call
    was_backward: bool = False
    blamed: set[tuple[str, ...]] = field(default_factory=set)  # parameters
    first_values: dict[tuple[object, ...], set[str]] = field(default_factory=dict)
    has_gradients: bool = False

    def allowed(self, pairing: Pairing, role: str) -> float:
        squashed = max(x.largest for x in pairing.tensors(role)) <= _SQUASHED
        after_loss = pairing.a.backward and not self.was_backward
        size = max(self.sizes, default=0) if squashed or after_loss else 0
        return self.level * max(GROWTH, _GROWTH_THROUGH_EXP * size)

    def was_trained(self, pairing: Pairing, role: str) -> bool:
        """Whether an optimizer has changed this parameter, so that it follows from gradients."""
        x = pairing.a.tensors[role]
        place = pairing.a.layer, role == "c", x.shape[2] if role == "c" else math.prod(x.shape)
        if not self.has_gradients or place not in self.first_values:
            self.first_values.setdefault(place, set()).add(_identity(x, role))
        return _identity(x, role) not in self.first_values[place]


def _identity(x: Sketch, role: str) -> str:
    """The same for a parameter's transpose, and for a bias that is repeated over more rows."""
    return f"{x.rms if role == 'c' else x.norm:.11e}"


def rule(pairings: Sequence[Pairing], a: Sequence[Call], b: Sequence[Call]) -> Iterator[Ruling]:
    history, sums = _History(), _summed_outputs(pairings)
    matched = {x.a.place for x in pairings}, {x.b.place for x in pairings}
    for number, pairing in enumerate(pairings):
        formats = (*pairing.a.formats, *pairing.b.formats)
        history.level = max(history.level, *(each.unit_roundoff for each in formats))
        history.sizes = [
            _size(call)
            for calls, own, places in zip((a, b), (pairing.a, pairing.b), matched, strict=True)
            for call in _feeding(calls, own.place, places)
        ]
        outputs = sums.get(id(pairing)) or _Outputs(pairing.distances.get("out", math.nan))
        ruling = _rule_on(pairing, outputs, history, pairings[number + 1 : number + 4])
        history.was_backward = pairing.a.backward
        history.has_gradients |= pairing.a.backward
        yield ruling


def _feeding(calls: Sequence[Call], place: int, matched: set[int]) -> Iterator[Call]:
    """The last two matched calls before this one, and those without a partner among them."""
    count = 0
    for call in reversed(calls[max(place - 8, 0) : place]):
        yield call
        if (count := count + (call.place in matched)) == 2:
            return


def _size(call: Call) -> float:
    """The RMS of its output, not counting a mask's huge values."""
    a, b, out = (call.tensors[role] for role in ("a", "b", "out"))
    return min(out.rms, abs(call.alpha) * a.rms * b.rms * call.sizes["k"])


def _summed_outputs(pairings: Sequence[Pairing]) -> dict[int, _Outputs]:
    """For calls that are split along K, the sum of their outputs is held against the fused one."""
    groups: dict[tuple[int, int, int], list[Pairing]] = {}
    for x in pairings:
        if x.part and x.is_summand:
            key = x.part.side, (x.a, x.b)[x.part.side].place, x.part.total
            groups.setdefault(key, []).append(x)
    outputs = {}
    for (side, _, total), group in groups.items():
        fused, pieces = (group[0].a, group[0].b)[side], [(x.b, x.a)[side] for x in group]
        if sum(piece.sizes["k"] for piece in pieces) == total:
            summed = distance(_bare(fused), reduce(Sketch.plus, map(_bare, pieces)))
            operands = max(x.distances[role] for x in group for role in "ab")
            for x in group:
                outputs[id(x)] = _Outputs(summed, operands, is_due=x is group[-1])
    return outputs


def _bare(call: Call) -> Sketch:
    return call.tensors["out"].plus(call.tensors.get("c"), -call.beta)


def _rule_on(
    pairing: Pairing, outputs: _Outputs, past: _History, later: Sequence[Pairing]
) -> Ruling:
    output = outputs.distance
    distances = {role: x for role, x in pairing.distances.items() if role != "out" and x >= 0}
    operands = max(distances.values())
    trained = {r for r in distances if pairing.is_parameter(r) and past.was_trained(pairing, r)}
    if "c" in trained:  # a bias that starts at zero may hold nothing but its gradient's rounding
        distances["c"] *= min(pairing.a.tensors["c"].norm / (pairing.a.tensors["out"].norm or 1), 1)
    allowed = {role: past.allowed(pairing, role) for role in distances}
    limit = max(allowed[role] for role in "ab" if not pairing.is_parameter(role) or role == "a")

    def ruling(origin: str, what: str = "", advice: str = "", rounding: bool = False) -> Ruling:
        past.level = max(
            past.level, *distances.values(), output if outputs.is_due and output > 0 else 0
        )
        return Ruling(pairing, origin, operands, output, limit, what, advice, rounding)

    for role in distances:
        if pairing.is_parameter(role):
            identity = tuple(_identity(x, role) for x in pairing.tensors(role))
            room = _change_of_format(pairing, role) + (allowed[role] if role in trained else 0)
            if distances[role] > room and identity not in past.blamed:
                past.blamed.add(identity)
                what = f"{name_of(pairing, role)} differs by {distances[role]:.1e}"
                return ruling("weights", what, hint(pairing, role, room))
    if side := _last_bias_is_missing(pairing, later):
        return ruling("weights", f"the layer has no bias in trace {side}")

    parted = [
        role
        for role in distances
        if not pairing.is_parameter(role) and _new_distance(pairing, role) > allowed[role]
    ]
    if parted and _scale_has_moved(pairing, parted, past, later):
        return Ruling(pairing, "upstream", operands, output, limit, "a scale is applied elsewhere")
    if parted:
        role = max(parted, key=distances.__getitem__)
        what = (
            f"{name_of(pairing, role)} differs by {distances[role]:.1e}, where earlier "
            f"differences account for {allowed[role]:.1e} at most"
        )
        return ruling("between", what, hint(pairing, role, allowed[role]))

    if pairing.a.hashes[0] and pairing.a.hashes[0] == pairing.b.hashes[0]:
        return ruling("none")
    if pairing.a.formats != pairing.b.formats:
        return ruling("call", f"it runs in {_formats(pairing.a)} and in {_formats(pairing.b)}")
    if scalars := _unequal_scalars(pairing):
        # It accounts for nothing later: if the program does not make up for it, that must show.
        return Ruling(pairing, "call", operands, output, limit, scalars)
    has_equal_operands = operands == 0 and not pairing.part and pairing.has_same_epilogue
    carried = _carried(pairing, max(operands, outputs.operands))
    if has_equal_operands or output > _ESTIMATE * carried + _SKETCH_ROUNDING:
        unit = pairing.a.formats[1].unit_roundoff
        what = f"the outputs differ by {output:.1e}, and the operands by {operands:.1e}"
        return ruling("call", what, rounding=output <= GROWTH * unit * _cancellation(pairing))
    return ruling("upstream")


def _formats(call: Call) -> str:
    return ":".join(dict.fromkeys((call.dtype, call.out_dtype)))


def _unequal_scalars(pairing: Pairing) -> str:
    """Of two calls with addends. Elsewhere the outputs are compared as if they were equal."""
    a, b = pairing.a, pairing.b
    if "c" in a.tensors and "c" in b.tensors:
        for name, x, y in (("alpha", a.alpha, b.alpha), ("beta", a.beta, b.beta)):
            if not math.isclose(x, y, rel_tol=a.formats[0].unit_roundoff):
                return f"{name} is {x:g} and {y:g}"
    return ""


def _change_of_format(pairing: Pairing, role: str) -> float:
    """The most by which a parameter changes when it is rounded to the other side's format."""
    formats = {call.formats[role == "c"] for call in (pairing.a, pairing.b)}
    x, y = pairing.tensors(role)
    if len(formats) == 1 and x.parameter == y.parameter:
        return _SKETCH_ROUNDING
    size = max(x.rms, y.rms) or 1.0
    return 1.5 * max(each.unit_roundoff + each.smallest_subnormal / size for each in formats)


def _new_distance(pairing: Pairing, role: str) -> float:
    """Rounding may put a value on the other side of a ReLU's kink, and switch its gradient off."""
    whole = pairing.distances[role]
    if pairing.a.backward:
        return min(whole, distance_without_outliers(*pairing.tensors(role)))
    return whole


def _last_bias_is_missing(pairing: Pairing, later: Sequence[Pairing]) -> str:
    """The side that lacks it. At any other call, the next one shows whether it was added."""
    if pairing.a.backward or (later and not later[0].a.backward) or not pairing.is_parameter("c"):
        return ""
    for side, own, other in (("A", pairing.a, pairing.b), ("B", pairing.b, pairing.a)):
        if "c" not in own.tensors and own.lacks_bias and other.tensors["c"].norm:
            return side
    return ""


def _scale_has_moved(
    pairing: Pairing, parted: Sequence[str], past: _History, later: Sequence[Pairing]
) -> bool:
    """Attention's scale may be applied to Q, to K or to the scores.

    The operands are then multiples of the other side's, and the next call that is not agrees.
    """

    def is_scaled(each: Pairing) -> bool:
        tolerance = GROWTH * past.level
        return not any(map(each.is_parameter, "ab")) and all(
            ratio(*each.tensors(role), tolerance) for role in "ab"
        )

    def agrees(each: Pairing, size: float = 0) -> bool:
        room = past.level * max(GROWTH, _GROWTH_THROUGH_EXP * size)
        return all(each.distances[role] <= min(room, ALIKE) for role in "ab")

    if "c" in parted or not is_scaled(pairing):
        return False
    size = min(_size(pairing.a), _size(pairing.b))
    following = next((x for x in later if agrees(x, size) or not is_scaled(x)), None)
    # A weight's gradient feeds no later call, so nothing could vouch for it.
    feeds_on = pairing.a.batch > 1 or not pairing.a.backward
    return feeds_on and following is not None and agrees(following, size)


def _cancellation(pairing: Pairing) -> float:
    """How much smaller the output is than sums of random signs would be: at least 1."""
    call = pairing.a
    a, b, out = (call.tensors[role] for role in ("a", "b", "out"))
    expected = abs(call.alpha) * a.rms * b.rms * math.sqrt(call.sizes["k"])
    return max(expected / (out.rms or expected or 1), 1)


def _carried(pairing: Pairing, operands: float) -> float:
    """The distance between the outputs that this one between the operands accounts for."""
    carried = operands * _cancellation(pairing)
    # A change of less than a unit in the last place moves some outputs by a whole one.
    return carried + math.sqrt(carried * pairing.a.formats[1].unit_roundoff)

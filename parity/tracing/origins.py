"""Says where each difference between two traces comes from. docs/trace.md lists the origins."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from parity.core.arithmetic import arithmetic_of
from parity.tracing.arguments import (
    Argument,
    are_masks,
    differing_argument,
    rescaled,
    scalars_cancel,
)
from parity.tracing.calls import Call
from parity.tracing.hints import difference, hint
from parity.tracing.history import GROWTH, History, change_of_format, identity, output_size
from parity.tracing.pairing import ALIKE, Pairing
from parity.tracing.sketch import (
    SKETCH_ROUNDING,
    Sketch,
    distance,
    distance_without_outliers,
    ratio,
)

FAULTS = ("weights", "between", "arguments", "nonfinite")
ORIGINS = ("unmatched", *FAULTS, "layer", "none", "call", "upstream")

_ESTIMATE = 4.0  # room for the error of a sketch, and of the estimate that it is held against
_LOOK_AHEAD = 3  # both of a call's gradients, and the call that takes them in
_MOVED = "a scale is applied elsewhere"
NOISY = "the bias differs, but was trained on rounding noise, and no update was recorded"


class _Answer(NamedTuple):
    origin: str
    what: str = ""  # differs, in words
    hint: str = ""
    is_rounding: bool = False  # a `call` that another order of summation can account for
    # Whether this difference accounts for later ones. One that the program may yet make up for
    # does not, so that it shows at the next call if the program never does.
    accounts: bool = True


@dataclass(frozen=True, slots=True)
class Ruling:
    pairing: Pairing
    operand_distance: float  # the largest of the operands'
    output_distance: float
    allowed: float  # the operand distance that earlier differences account for
    origin: str
    what: str
    hint: str
    is_rounding: bool
    has_same_bits: bool | None  # None if they cannot be compared
    parted: tuple[str, ...]  # the roles of the operands that are past their allowance
    argument: Argument | None  # one that differs, and that no later call has yet decided on


class _Outputs(NamedTuple):
    distance: float  # NaN if they cannot be compared
    operands: float = 0.0  # the distance of other calls' operands that went into them
    is_due: bool = True  # those calls have all been ruled on, so it may account for later ones
    is_complete: bool = False  # the other side's calls together give the fused one's whole output


class _Question:
    """One pairing, with what the rules need to know of it."""

    def __init__(
        self, pairing: Pairing, outputs: _Outputs, past: History, later: Sequence[Pairing]
    ) -> None:
        self.pairing, self.outputs, self.past, self.later = pairing, outputs, past, later
        self.distances = {r: x for r in pairing.operands if (x := _distance(pairing, r)) >= 0}
        if outputs.is_complete:
            self.distances.pop("c", None)  # a piece's may be the sum of the pieces before
        self.parameters = [role for role in self.distances if pairing.is_parameter(role)]
        self.trained = [role for role in self.parameters if past.was_trained(pairing, role)]
        if "c" in self.trained and "c" not in pairing.nonfinite:
            # A bias that starts at zero may hold nothing but its gradient's rounding errors, so
            # it is measured against the output that it joins.
            bias, output = (pairing.a.tensors[role].norm for role in ("c", "out"))
            self.distances["c"] *= min(bias / (output or 1), 1)
        self.allowed = {role: past.allowed(pairing, role) for role in self.distances}
        is_apart = "c" in self.trained and self.allowed["c"] < self.distances["c"] <= ALIKE
        self.is_noisy = is_apart and past.has_noisy_bias(pairing)
        self.operands = max(self.distances.values())
        self.rescaled = rescaled(pairing, past.measured)
        self.parted = [
            role
            for role in self.distances
            if role not in (*self.parameters, *self.rescaled)
            and (self._new_distance(role) > self.allowed[role] or past.is_stretched(pairing, role))
        ]
        self.argument = None
        if not outputs.is_complete:
            self.argument = differing_argument(pairing, self.rescaled, "c" in self.parted)

    def _new_distance(self, role: str) -> float:
        """Rounding may put a value on the other side of a ReLU's kink, and stop its gradient."""
        whole = self.distances[role]
        if self.pairing.a.backward and whole < math.inf:
            return min(whole, distance_without_outliers(*self.pairing.tensors(role)))
        return whole


def _scalars_have_moved(q: _Question) -> _Answer | None:
    """What one side passes as alpha, beta or a scale, the other has put into an operand."""
    if q.argument and not q.pairing.nonfinite and scalars_cancel(q.pairing, q.past.level):
        return _Answer("upstream", _MOVED, accounts=False)
    return None


def _parameter_differs(q: _Question) -> _Answer | None:
    """Each parameter is blamed once, though the backward pass uses it again."""
    answers = []
    for role in (each for each in q.parameters if each != "c" or not q.is_noisy):
        x, y = q.pairing.tensors(role)
        is_computed = role in q.trained or x.parameter != y.parameter
        formats = {call.formats[role == "c"] for call in (q.pairing.a, q.pairing.b)}
        room = change_of_format(formats, max(x.rms, y.rms))
        room += q.allowed[role] if is_computed else 0
        both = identity(x, role), identity(y, role)
        if q.distances[role] > room and both not in q.past.blamed and role not in q.rescaled:
            q.past.blamed.add(both)
            what = difference(q.pairing, role, q.distances[role])
            answers.append(_Answer("weights", what, hint(q.pairing, role, room)))
    return answers[0] if answers else None


def _scale_has_moved(q: _Question) -> _Answer | None:
    """Attention's scale may be applied to Q, to K or to the scores.

    The operands are then multiples of the other side's, and the next call that is not agrees.
    """

    def is_scaled(each: Pairing) -> bool:
        return not any(map(each.is_parameter, "ab")) and all(
            ratio(*each.tensors(role), GROWTH * q.past.level) for role in "ab"
        )

    def agrees(each: Pairing) -> bool:
        room = min(q.past.after_exp(min(map(output_size, (a, b)))), ALIKE)
        return all(each.distances[role] <= room for role in "ab")

    a, b = q.pairing.a, q.pairing.b
    # A weight's gradient feeds no later call, so none could vouch for it.
    may_feed = a.batch > 1 or not a.backward
    is_possible = q.parted and "c" not in q.parted and not q.pairing.nonfinite
    if not (is_possible and may_feed and is_scaled(q.pairing)):
        return None
    following = next((each for each in q.later if agrees(each) or not is_scaled(each)), None)
    if following and agrees(following):
        return _Answer("upstream", _MOVED, accounts=False)
    return None


def _operand_differs(q: _Question) -> _Answer | None:
    """Two masks may hide the same scores with other numbers, so a later call decides on those."""
    parted = [role for role in q.parted if role != "c" or not are_masks(q.pairing)]
    if not parted:
        return None
    role = max(parted, key=lambda each: (each != "c", q.distances[each]))
    what = difference(q.pairing, role, q.distances[role], q.allowed[role])
    origin = "arguments" if role == "c" else "between"
    return _Answer(origin, what, hint(q.pairing, role, q.allowed[role]))


def _groups_differ(q: _Question) -> _Answer | None:
    """Where the rows themselves differ, whatever changed them has changed their groups too."""
    if q.pairing.a.groups != q.pairing.b.groups and q.distances["a"] <= ALIKE:
        return _Answer("between", "the same rows are cut into other groups")
    return None


def _bias_is_noisy(q: _Question) -> _Answer | None:
    return _Answer("upstream", NOISY) if q.is_noisy else None


def _outputs_are_identical(q: _Question) -> _Answer | None:
    return _Answer("none", accounts=not q.parted) if q.pairing.has_same_bits("out") else None


def _outputs_cannot_be_compared(q: _Question) -> _Answer | None:
    """With one addend or none, they are compared as if the arguments were the same."""
    if q.argument and q.argument.is_on_both_sides:
        return _Answer("upstream", accounts=False)
    return None


def _only_one_output_is_finite(q: _Question) -> _Answer | None:
    """As when one side overflows, which is no mere rounding."""
    if q.outputs.distance == math.inf and math.inf not in (q.past.level, q.outputs.operands):
        return _Answer("nonfinite", difference(q.pairing, "out", math.inf))
    return None


def _formats_differ(q: _Question) -> _Answer | None:
    a, b = (":".join(dict.fromkeys(map(str, x.formats))) for x in (q.pairing.a, q.pairing.b))
    return _Answer("call", f"it runs in {a} in trace A, and in {b} in trace B") if a != b else None


def _outputs_outgrow_operands(q: _Question) -> _Answer | None:
    pairing, output = q.pairing, q.outputs.distance
    unit, cancellation = pairing.a.formats[1].unit_roundoff, _cancellation(pairing.a)
    carried = max(q.operands, q.outputs.operands) * cancellation
    # A change of less than a unit in the last place moves some outputs by a whole one.
    carried += math.sqrt(carried * unit)
    is_the_same_call = q.operands == 0 and pairing.has_same_bits("out") is False
    if not (is_the_same_call or output > _ESTIMATE * carried + SKETCH_ROUNDING):
        return None
    what = f"the outputs differ by {output:.1e}, and the operands by {q.operands:.1e}"
    # The sums' errors grow as a random walk, and then the output is rounded.
    sums = arithmetic_of(pairing.a.formats[0]).accumulator.unit_roundoff
    rounding = cancellation * sums * math.sqrt(pairing.a.sizes["k"]) + unit
    return _Answer("call", what, is_rounding=output <= _ESTIMATE * rounding)


def _cancellation(call: Call) -> float:
    """How much smaller the output is than sums of random signs would be: at least 1."""
    a, b, out = (call.tensors[role] for role in ("a", "b", "out"))
    expected = abs(call.alpha) * a.rms * b.rms * math.sqrt(call.sizes["k"])
    return max(expected / (out.rms or expected or 1), 1)


# The first that answers decides. If none does, the origin is `upstream`.
_RULES: tuple[Callable[[_Question], _Answer | None], ...] = (
    _scalars_have_moved,
    _parameter_differs,
    _scale_has_moved,
    _operand_differs,
    _groups_differ,
    _outputs_are_identical,
    _outputs_cannot_be_compared,
    _only_one_output_is_finite,
    _bias_is_noisy,
    _formats_differ,
    _outputs_outgrow_operands,
)


def rule(pairings: Sequence[Pairing], past: History) -> Iterator[Ruling]:
    """Each pair by what came before it. `hindsight.py` then settles what later calls show."""
    sums = _summed_outputs(pairings)
    for number, pairing in enumerate(pairings, 1):
        past.move_to(pairing)
        outputs = sums.get(id(pairing)) or _Outputs(_distance(pairing, "out"))
        q = _Question(pairing, outputs, past, pairings[number : number + _LOOK_AHEAD])
        answer = next(filter(None, (each(q) for each in _RULES)), _Answer("upstream"))
        if answer.accounts:
            due = outputs.distance if outputs.is_due and outputs.distance > 0 else 0
            past.add(max(q.operands, due))
        is_open = answer.origin not in (*FAULTS, "none") and answer.what != _MOVED
        yield Ruling(
            pairing,
            q.operands,
            outputs.distance,
            max(q.allowed[r] for r in "ab" if r == "a" or r not in q.parameters),
            *answer[:4],
            has_same_bits=_has_same_bits(pairing, is_meant_to=answer.accounts),
            parted=tuple(q.parted),
            argument=q.argument if is_open else None,
        )


def _distance(pairing: Pairing, role: str) -> float:
    if role in pairing.nonfinite:
        return math.inf
    return 0.0 if pairing.has_same_bits(role) else pairing.distances.get(role, math.nan)


def _has_same_bits(pairing: Pairing, is_meant_to: bool) -> bool | None:
    """The outputs decide. Where they cannot be compared, an operand may still differ."""
    same = pairing.has_same_bits("out")
    if not (same or is_meant_to):
        return None
    if same is None and False in map(pairing.has_same_bits, "ab"):
        return False
    return same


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
        if sum(piece.sizes["k"] for piece in pieces) == total and not fused.activation:
            summed = distance(_bare(fused), reduce(Sketch.plus, map(_bare, pieces)))
            operands = max(_distance(x, role) for x in group for role in "ab")
            whole, partial = fused.tensors["out"], [piece.tensors["out"] for piece in pieces]
            if whole.is_finite and not all(each.is_finite for each in partial):
                summed = math.inf
            elif not whole.is_finite:  # an infinite term hides the finite ones beside it
                summed = math.nan
            # One piece may add the bias, or each may add to the one before.
            gap = min(distance(whole, each) for each in (reduce(Sketch.plus, partial), *partial))
            is_complete = gap <= _ESTIMATE * (summed + fused.formats[1].unit_roundoff)
            for x in group:
                outputs[id(x)] = _Outputs(summed, operands, x is group[-1], is_complete)
    return outputs


def _bare(call: Call) -> Sketch:
    """The product alone."""
    scale = 1 / (call.alpha or 1)
    return call.tensors["out"].plus(call.tensors.get("c"), -call.beta * scale, scale)

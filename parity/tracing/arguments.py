"""How two calls differ in what they are asked to do besides multiply."""

import math
from dataclasses import dataclass

from parity.core.formats import FORMATS
from parity.tracing.calls import Call
from parity.tracing.hints import SIDES, difference, name_of
from parity.tracing.history import GROWTH
from parity.tracing.pairing import Pairing
from parity.tracing.sketch import distance, ratio

_MASKING = 1e3  # exp(-x) is zero in every format from here on
_FP32_UNIT = FORMATS["fp32"].unit_roundoff  # scales are fp32, and so are most calls' scalars


@dataclass(frozen=True, slots=True)
class Argument:
    what: str  # differs, in words
    effect: float  # the distance that it makes between the outputs
    # The side that leaves it out, and could well apply it after its call. None if both pass it.
    bare_side: int | None = None
    lacks_bias: bool = False  # that side's layer has no parameter to add

    @property
    def is_on_both_sides(self) -> bool:
        return self.bare_side is None


def differing_argument(
    pairing: Pairing, rescaled_roles: list[str], addends_differ: bool
) -> Argument | None:
    calls = a, b = pairing.a, pairing.b
    found: list[tuple[str, int | None]] = []
    if rescaled_roles:
        found.append((f"the scales of {name_of(pairing, rescaled_roles[0])} differ", None))
    if addends_differ:
        found.append((difference(pairing, "c", pairing.distances["c"]), None))
    adds = [_adds(call) for call in calls]
    bare_side = adds.index(False) if adds[0] != adds[1] else None
    if bare_side is not None:
        found.append((f"{SIDES[1 - bare_side]} alone adds {name_of(pairing, 'c')}", bare_side))
    found += _scalars(a, b, has_addends=all(adds) and not are_masks(pairing))
    if a.activation and b.activation and a.activation != b.activation:
        found.append((_values("the activation", a.activation, b.activation), None))
    elif a.activation != b.activation:
        side = int(bool(b.activation))
        found.append((f"{SIDES[side]} alone applies {calls[side].activation}", 1 - side))
    if not found:
        return None

    x, y = pairing.tensors("out")
    # A mask's huge values would hide what happens to the scores.
    effect = max(distance(x, y), abs(a.alpha - b.alpha) / (max(abs(a.alpha), abs(b.alpha)) or 1))
    if addends_differ or x.is_finite != y.is_finite:
        effect = 1.0
    what, sides = zip(*found, strict=True)
    lacks_bias = bare_side is not None and pairing.is_parameter("c") and calls[bare_side].lacks_bias
    return Argument("; ".join(what), effect, None if None in sides else sides[0], lacks_bias)


def _adds(call: Call) -> bool:
    addend = call.tensors.get("c")
    return addend is not None and (addend.norm > 0 or not addend.is_finite)


def _scalars(a: Call, b: Call, has_addends: bool) -> list[tuple[str, int | None]]:
    """A side whose alpha is 1 may scale afterwards, but that would scale its addend too."""

    def are_close(x: float, y: float) -> bool:
        return math.isclose(x, y, rel_tol=max(2 * _FP32_UNIT, a.formats[0].unit_roundoff))

    scalars = {"alpha": (a.alpha, b.alpha)} | ({"beta": (a.beta, b.beta)} if has_addends else {})
    is_scalable = not has_addends or are_close(a.alpha * b.beta, b.alpha * a.beta)
    side = (a.alpha, b.alpha).index(1) if is_scalable and 1 in (a.alpha, b.alpha) else None
    return [
        (_values(name, f"{x:.7g}", f"{y:.7g}"), side)
        for name, (x, y) in scalars.items()
        if not are_close(x, y)
    ]


def _values(name: str, a: str, b: str) -> str:
    return f"{name} is {a} in trace A and {b} in trace B"


def are_masks(pairing: Pairing) -> bool:
    """Whether both addends hold values that a softmax would turn into zeros."""
    return not pairing.is_parameter("c") and all(
        x.zeros and (x.largest >= _MASKING or not x.is_finite) for x in pairing.tensors("c")
    )


def rescaled(pairing: Pairing, earlier: float) -> list[str]:
    """The operands whose stored values are the same, and whose scales are not.

    A scale may follow from the values before they were quantised, which were `earlier` apart.
    """
    own, other = pairing.a.unscaled, pairing.b.unscaled
    return [
        role
        for role in own
        if own[role] == other.get(role)
        and pairing.distances[role] > GROWTH * max(earlier, _FP32_UNIT)
    ]


def scalars_cancel(pairing: Pairing, rounding: float) -> bool:
    """Whether each operand is a multiple of the other side's, and alpha and beta undo that."""
    a, b = pairing.a, pairing.b
    if a.activation != b.activation or a.tensors.keys() != b.tensors.keys():
        return False
    factors = {
        role: ratio(*pairing.tensors(role), GROWTH * rounding) or math.nan
        for role in pairing.operands
    }
    terms = [(a.alpha, b.alpha * factors["a"] * factors["b"])]
    if "c" in factors and any(x.norm for x in pairing.tensors("c")):
        terms.append((a.beta, b.beta * factors["c"]))
    has_moved = any(abs(each - 1) > 4 * rounding for each in factors.values())
    return has_moved and all(math.isclose(*each, rel_tol=4 * rounding) for each in terms)

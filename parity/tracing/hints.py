"""Words for an operand that differs, and for a simple relation that its sketches prove."""

import math

from parity.tracing.pairing import ALIKE, Pairing
from parity.tracing.sketch import Sketch, distance, ratio, surely_apart

SIDES = "trace A", "trace B"
_SHARP = 1e-4  # a tolerance within which chance does not make two lengths equal
_SOME_ZEROS = 0.01  # a share that chance does not give


def name_of(pairing: Pairing, role: str) -> str:
    """By what it is for. Left and right are as trace A's call has them."""
    if role == "out":
        return "the output"
    if pairing.is_parameter(role):
        return "the bias" if role == "c" else "the weight"
    if role == "c":
        return "the addend"
    if any(map(pairing.is_parameter, "ab")):
        return "the incoming gradient" if pairing.a.backward else "the input"
    return "the left operand" if role == "a" else "the right operand"


def difference(pairing: Pairing, role: str, size: float, allowed: float | None = None) -> str:
    size = math.inf if role in pairing.nonfinite else size
    return how_far(name_of(pairing, role), *pairing.tensors(role), size, allowed)


def how_far(name: str, x: Sketch, y: Sketch, size: float, allowed: float | None = None) -> str:
    if size == math.inf:
        if x.is_finite or y.is_finite:
            return f"{name} holds NaN or infinity in {SIDES[x.is_finite]} only"
        return f"{name} holds NaN or infinity in both traces, but of other kinds or in other places"
    if allowed is not None and size <= allowed:
        return f"{name} differs by {size:.1e}, and in length by more than rounding accounts for"
    limit = "" if allowed is None else f", where earlier differences allow {allowed:.1e}"
    return f"{name} differs by {size:.1e}{limit}"


def hint(pairing: Pairing, role: str, tolerance: float) -> str:
    if role in pairing.nonfinite:
        return ""
    return relation(name_of(pairing, role), *pairing.tensors(role), tolerance, not pairing.part)


def relation(name: str, x: Sketch, y: Sketch, tolerance: float, is_whole: bool) -> str:
    """Empty unless the relation leaves no more of the difference than `tolerance` allows."""
    tolerance = min(tolerance, distance(x, y) / 8, ALIKE)
    if not (x.norm and y.norm):
        return f"{name} is all zeros in {SIDES[bool(x.norm)]}"
    if x.shape[1] == x.shape[2] and distance(x, y.transposed()) <= tolerance:
        return f"{name} in trace B is the transpose of that in trace A"
    if factor := ratio(x, y, tolerance):
        return f"{name} is {factor:.6g} times as large in trace B"
    if is_whole and abs(x.zeros - y.zeros) > _SOME_ZEROS:
        return f"{name} is {x.zeros:.0%} zeros in trace A and {y.zeros:.0%} in trace B"
    is_sharp = tolerance < _SHARP and distance(x, y) > ALIKE and x.largest > 2 * x.rms
    if is_whole and is_sharp and are_rearranged(x, y, tolerance):
        return f"{name} has the same length and largest element, as if its order differed"
    return ""


def are_rearranged(x: Sketch, y: Sketch, tolerance: float) -> bool:
    is_as_large = math.isclose(x.largest, y.largest, rel_tol=4 * tolerance)
    return is_as_large and not surely_apart(x, y, tolerance)

"""Words for an operand that differs, and for a simple relation that its sketches prove."""

from parity.tracing.pairing import ALIKE, Pairing
from parity.tracing.sketch import distance, ratio

_NAMES = {"a": "A", "b": "B", "c": "the addend"}
_SOME_ZEROS = 0.01  # a share that chance does not give


def name_of(pairing: Pairing, role: str) -> str:
    """As trace A's call has it."""
    if pairing.is_parameter(role):
        return "the bias" if role == "c" else f"the weight ({_NAMES[role]})"
    return _NAMES[role] if role == "c" else f"operand {_NAMES[role]}"


def hint(pairing: Pairing, role: str, tolerance: float) -> str:
    """Empty unless the relation leaves no more of the difference than `tolerance` allows."""
    (x, y), name = pairing.tensors(role), _NAMES[role]
    tolerance = min(tolerance, pairing.distances[role] / 8, ALIKE)
    if x.is_finite != y.is_finite:
        return f"{name} holds NaN or infinity in trace {'B' if x.is_finite else 'A'} only"
    if not (x.norm and y.norm):
        return f"{name} is all zeros in trace {'B' if x.norm else 'A'}"
    if x.shape[1] == x.shape[2] and distance(x, y.transposed()) <= tolerance:
        return f"{name} is the other side's transpose"
    if factor := ratio(x, y, tolerance):
        return f"{name} is {factor:.6g} times as large in the second trace"
    if not pairing.part and abs(x.zeros - y.zeros) > _SOME_ZEROS:
        return f"{name} is {x.zeros:.0%} zeros in the first trace and {y.zeros:.0%} in the second"
    return ""

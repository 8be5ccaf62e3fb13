"""What a case puts to the test: a kernel's shapes, values, memory, state or precision."""

import math

from parity.audit.rounds import Sighting
from parity.core.case import Case
from parity.core.labels import Label
from parity.studies.hunt.values import has_own_values

ASPECTS = ("shapes", "values", "memory", "state", "precision")


def aspects_of(case: Case) -> list[str]:
    """The most particular comes last."""
    is_strided = any(x.buffer_length != math.prod(x.shape) for x in case.roles.values())
    return [
        *["shapes"] * (not has_own_values(case)),
        *["memory"] * (is_strided or bool(case.out)),
        *["state"] * case.reuse,
        *["precision", "values"] * has_own_values(case),
    ]


def aspect_to_blame(smallest: Sighting, *, is_unstable: bool) -> str:
    """Shrinking has taken from the case all that the fault does not need."""
    if smallest.state == "reduced":
        return "precision"
    if smallest.detail.label in (Label.OPERAND_CHANGED, Label.OUT_OF_BOUNDS):
        return "memory"
    return "state" if is_unstable else aspects_of(smallest.case)[-1]

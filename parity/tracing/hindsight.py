"""Settles the pairs whose arguments differ, by what later calls show.

What one side does inside a call, the other may do after it. Then the next operand agrees.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from parity.tracing.arguments import Argument
from parity.tracing.calls import Call
from parity.tracing.history import GROWTH
from parity.tracing.origins import Ruling
from parity.tracing.witnesses import Witness, Witnesses

# To excuse a difference that is hard to make up for, the next operand must be this much closer
# than the outputs were. Its allowance alone would hide a few percent in a 16-bit format.
_CLOSER = 4.0


def settle(rulings: Sequence[Ruling], a: Sequence[Call], b: Sequence[Call]) -> list[Ruling]:
    """A ruling keeps its `argument` only where no later call tells."""
    settled, witnesses = list(rulings), Witnesses(0, a, rulings)
    left_out = Counter(x.argument.bare_side for x in rulings if x.argument)
    alphas = {call.alpha for call in (*a, *b) if not call.backward}
    found: dict[tuple[object, ...], Witness | None] = {}  # a repeated step meets nothing new
    for number, ruling in enumerate(rulings):
        if not (argument := ruling.argument):
            continue
        pairing = ruling.pairing
        own, other = a[pairing.a.place], b[pairing.b.place]
        if (key := (own.hashes, other.hashes)) not in found:
            found[key] = witnesses.first_after(own, other.place)
        witness, plain = found[key], replace(settled[number], argument=None)
        if (
            own.backward
            and _has_only_alpha(own, other)
            and {own.alpha, other.alpha} <= {1, *alphas}
        ):
            settled[number] = plain  # frameworks apply a forward call's alpha in or after these
        elif _is_at_fault(argument, witness, is_habit=left_out[argument.bare_side] > 1):
            hint = "its layer has no parameter that it could add" * argument.lacks_bias
            settled[number] = replace(plain, origin="arguments", what=argument.what, hint=hint)
            if witness and settled[witness.number].origin == "between" and not witness.agrees:
                follower = settled[witness.number]
                settled[witness.number] = replace(follower, origin="upstream", hint="")
        elif witness and not (argument.lacks_bias and _is_too_far(argument, witness)):
            outcome = "agrees" if witness.agrees else "differs"
            what = f"{argument.what}, and the next operand {outcome}"
            settled[number] = replace(plain, what=plain.what or what)
        else:
            what = f"{argument.what}, and no later call shows whether that is made up for"
            settled[number] = replace(settled[number], what=what)
    return settled


def _has_only_alpha(a: Call, b: Call) -> bool:
    return not any("c" in x.tensors or x.activation or x.unscaled for x in (a, b))


def _is_too_far(argument: Argument, witness: Witness) -> bool:
    return not witness.agrees or witness.distance > argument.effect / _CLOSER


def _is_at_fault(argument: Argument, witness: Witness | None, is_habit: bool) -> bool:
    if argument.is_on_both_sides:
        return witness is None or _is_too_far(argument, witness)
    if witness is None or witness.agrees:
        return False
    # A program that leaves it out of many calls applies it after them. And a far smaller
    # difference than this one would make has another cause. Both are left as `between`.
    return argument.lacks_bias or (not is_habit and witness.distance * GROWTH >= argument.effect)

"""Settles the pairs whose arguments differ, by what later calls show.

What one side does inside a call, the other may do after it. Then the next operand agrees.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from parity.tracing.arguments import Argument
from parity.tracing.calls import Call
from parity.tracing.hints import SIDES
from parity.tracing.history import GROWTH
from parity.tracing.origins import Ruling
from parity.tracing.witnesses import Witness, Witnesses

# To excuse a difference that is hard to make up for, the next operand must be this much closer
# than the outputs were. Its allowance alone would hide a few percent in a 16-bit format.
_CLOSER = 4.0


def settle(
    rulings: Sequence[Ruling], a: Sequence[Call], b: Sequence[Call], outputs: Mapping[int, float]
) -> list[Ruling]:
    """A ruling keeps its `argument` only where nothing later tells.

    `outputs` has the distance of the output of each call's layer, by the call's place in trace A.
    """
    settled, witnesses = list(rulings), Witnesses(0, a, rulings)
    alphas = {1.0, *(call.alpha for call in (*a, *b) if not call.backward)}
    # A program that leaves an argument out of several layers' calls applies it after them.
    left_out = {(x.argument.bare_side, _layer(x)) for x in rulings if x.argument}
    habits = Counter(side for side, _ in left_out if side is not None)
    found: dict[tuple[object, ...], Witness | None] = {}  # a repeated step meets nothing new
    for number, ruling in enumerate(rulings):
        if not (argument := ruling.argument):
            continue
        own, other = a[ruling.pairing.a.place], b[ruling.pairing.b.place]
        if (key := (own.hashes, other.hashes)) not in found:
            found[key] = witnesses.first_after(own, other.place)
        witness = found[key]
        is_habit = argument.bare_side is not None and habits[argument.bare_side] > 1
        if witness and witness.may_be_given and (argument.lacks_bias or not is_habit):
            witness = None

        plain = replace(settled[number], argument=None)
        if _is_alpha_of_gradient(own, other, alphas):
            settled[number] = plain
        elif _is_at_fault(argument, witness, is_habit):
            hint = "the other layer has no parameter that it could add" * argument.lacks_bias
            settled[number] = replace(plain, origin="arguments", what=argument.what, hint=hint)
            if witness and not witness.agrees and settled[witness.number].origin == "between":
                follower = settled[witness.number]
                settled[witness.number] = replace(follower, origin="upstream", hint="")
        elif witness and not (argument.lacks_bias and _is_too_far(argument, witness)):
            outcome = "agrees" if witness.agrees else "differs"
            what = f"{argument.what}, and the next operand {outcome}"
            settled[number] = replace(plain, what=plain.what or what)
        elif outputs.get(own.place, math.inf) < argument.effect / _CLOSER:
            settled[number] = replace(plain, what=f"{argument.what}, and the layer's output agrees")
        else:
            bare = SIDES[argument.bare_side or 0]
            what = f"{argument.what}, and no later call shows whether {bare} makes up for it"
            settled[number] = replace(settled[number], what=what)
    return settled


def _layer(ruling: Ruling) -> tuple[object, ...]:
    """By its name, or else by its weight."""
    call = ruling.pairing.a
    return call.layer or ruling.pairing.b.layer or call.tensors["b"].norm, call.backward


def _is_alpha_of_gradient(a: Call, b: Call, forward_alphas: set[float]) -> bool:
    """One framework applies a forward call's alpha inside its gradients, and another after them."""
    has_more = any("c" in x.tensors or x.activation or x.unscaled for x in (a, b))
    return a.backward and not has_more and {a.alpha, b.alpha} <= forward_alphas


def _is_too_far(argument: Argument, witness: Witness) -> bool:
    return not witness.agrees or witness.distance > argument.effect / _CLOSER


def _is_at_fault(argument: Argument, witness: Witness | None, is_habit: bool) -> bool:
    if argument.is_on_both_sides:
        return witness is None or _is_too_far(argument, witness)
    if witness is None or witness.agrees:
        return False
    # A far smaller difference than this argument would make has another cause, and stays `between`.
    return argument.lacks_bias or (not is_habit and witness.distance * GROWTH >= argument.effect)

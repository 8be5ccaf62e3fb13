"""Matmul in all its forms: batched, with an addend, scaled, grouped and with an activation."""

from parity.ops.matmul import changes, draws, paddle_source, seen, sweep, torch_source
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.validation import FUNCTIONS
from parity.ops.op import Op, deferred

MATMUL = Op(
    name="matmul",
    case=Matmul,
    functions=tuple(FUNCTIONS),
    keys=sweep.KEYS,
    size_keys=(),
    make_cases=sweep.make_cases,
    sweep_of=sweep.sweep_of,
    sources={
        "torch": torch_source.in_torch,
        "paddle": paddle_source.in_paddle,
        "python": torch_source.in_function,
    },
    signature=("ab", torch_source.KEYWORDS),
    case_of=seen.case_of,
    lower=deferred("matmul.lowering", "lower"),
    probe=deferred("matmul.probe", "Sums"),
    menu=draws.menu,
    draw=draws.draw,
    features=changes.features,
    variants=changes.variants,
    simpler=changes.simpler,
    gives_same_answer=changes.gives_same_answer,
    with_any_scalars=draws.with_any_scalars,
    giants=draws.giants,
    in_numpy=torch_source.in_numpy,
)

"""Convolution in one to three dimensions, and its gradients. It lowers to a `Product`."""

from parity.ops.conv import hunt, source, sweep
from parity.ops.conv.case import Conv, case_of
from parity.ops.op import Op, deferred

CONV = Op(
    name="conv",
    case=Conv,
    functions=("conv",),
    keys=sweep.KEYS,
    size_keys=("input", "weight"),
    make_cases=sweep.make_cases,
    sweep_of=sweep.sweep_of,
    sources={"torch": source.in_torch, "paddle": source.in_paddle, "python": source.in_function},
    signature=("ab", ("c", "stride", "padding", "dilation", "groups")),
    case_of=case_of,
    lower=deferred("conv.lowering", "lower"),
    probe=deferred("conv.probe", "ConvProbe"),
    menu=hunt.menu,
    draw=hunt.draw,
    features=hunt.features,
    variants=hunt.variants,
    simpler=hunt.simpler,
    gives_same_answer=hunt.gives_same_answer,
)

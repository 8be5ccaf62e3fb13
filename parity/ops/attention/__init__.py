"""Scaled dot-product attention, and its gradients. It has its own reference and models."""

from parity.ops.attention import hunt, source, sweep
from parity.ops.attention.case import Attention, case_of
from parity.ops.op import Op, deferred

ATTENTION = Op(
    name="attention",
    case=Attention,
    functions=("attention",),
    keys=sweep.KEYS,
    size_keys=("queries", "keys", "head_dim"),
    make_cases=sweep.make_cases,
    sweep_of=sweep.sweep_of,
    sources={"torch": source.in_torch, "paddle": source.in_paddle, "python": source.in_function},
    signature=("qkv", ("attn_mask", "is_causal", "scale", "enable_gqa")),
    case_of=case_of,
    lower=deferred("attention.problem", "pose"),
    probe=deferred("attention.probe", "AttentionProbe"),
    menu=hunt.menu,
    draw=hunt.draw,
    features=hunt.features,
    variants=hunt.variants,
    simpler=hunt.simpler,
    gives_same_answer=hunt.gives_same_answer,
    with_any_scalars=hunt.with_any_scale,
    giants=hunt.giants,
    sides=lambda case: {"head_dim": case.k, "queries": case.m, "keys": case.n},
    same_kernel=hunt.same_kernel,
    backends=hunt.backends,
    padded=hunt.padded,
    instanced=("head_dim",),
    copies_before_padding=True,
)

"""What a matmul has, and the same call without each part, for experiments on a finding."""

from operator import attrgetter
from random import Random
from typing import Any

from parity.core.operand import Shape
from parity.ops.matmul.case import DENSE_ADDEND, DENSE_OUT, Matmul
from parity.ops.op import Changes


def features(case: Matmul) -> dict[str, Any]:
    m, n = {"a": (case.m, case.k), "b": (case.k, case.n)}.get(case.grad, (case.m, case.n))
    found: dict[str, Any] = {
        "M": m,
        "N": n,
        "M > N": m > n,
        "M < N": m < n,
        "vector": case.vector or "none",
        "alpha": f"{case.alpha:g}",
        "beta": f"{case.beta:g}",
        "alpha is whole": case.alpha % 1 == 0,
        "beta is whole": case.beta % 1 == 0,
        "the activation": case.activation or "none",
        "the formats are mixed": case.b_dtype is not None,
        "B's format": case.roles["b"].format.name,
        "B has zero points": case.zero_points,
        "accumulation is fast": case.fast_accum,
        "a group is empty": 0 in case.groups,
        "there is a batch": bool(case.batch),
        "the batches are broadcast": case.a_batch != case.b_batch,
        "the batches differ in rank": len(case.a_batch) != len(case.b_batch),
        "there is an addend": case.addend is not None,
        "the addend is broadcast": case.addend not in (None, case.out_shape),
        "the call has out=": bool(case.out),
        "the tensors are reused": case.reuse,
        "out is the addend": case.out == "addend",
        "out is dense": not (output := case.output) or (output.is_dense and not output.order),
        "out is contiguous": not output or output.is_contiguous,
        "out is transposed": case.out_layout == "t",
        "the addend is transposed": case.addend_layout == "t",
        "the batch has gaps": case.batch_gap > 0,
        "a size is 0": case.multiply_adds == 0,
    }
    for role, name in ("aA", "bB"):
        operand = case.roles[role]
        depth = operand.scale.depth if operand.scale else 0
        found |= {
            f"{name} is transposed": bool(operand.order),
            f"{name}'s address % 16": operand.offset * operand.format.size % 16,
            f"{name}'s offset": operand.offset,
            f"{name}'s pad": operand.pad,
            f"{name}'s step": operand.step,
            f"{name}'s row stride % 8": max(operand.strides[-2:]) % 8,
            f"{name}'s batch has stride 0": operand.expanded,
            f"{name}'s kind of scales": str(operand.scale or "none"),
            # Four fp32 scales are 16 bytes.
            f"{name}'s count of scales along K % 4": depth and -(-case.k // depth) % 4,
        }
    gaps = case.a_pad or case.b_pad or case.a_step > 1 or case.b_step > 1
    misaligned = found["A's address % 16"] or found["B's address % 16"]
    return found | {
        "A or B is off 16-byte alignment": bool(misaligned),
        "A or B has an offset": bool(case.a_offset or case.b_offset),
        "A or B has gaps": bool(gaps),
        "the addend's offset": case.addend_offset,
        "the addend's pad": case.addend_pad,
        "out's offset": case.out_offset,
        "out's pad": case.out_pad,
    }


def variants(case: Matmul, random: Random) -> list[Matmul | None]:
    roles = ("a", "b", "out") if case.out is True else ("a", "b")
    form = f"{random.choice(roles)}_{random.choice(('pad', 'offset'))}"
    return [case.changed(**{form: random.randint(0, 8)})]


def simpler(case: Matmul) -> Changes:
    no_addend = {"addend": None, **DENSE_ADDEND, "alpha": 1.0, "beta": 1.0, "activation": ""}
    no_addend["out"] = bool(case.out)
    no_batch = {"a_batch": (), "b_batch": (), "expand": "", "batch_gap": 0}
    unbatched = {"op": "addmm", "addend": (case.addend or ())[-2:]} if case.op == "baddbmm" else {}
    batches = [f"{role}_batch" for role in "ab" if getattr(case, f"{role}_batch")]
    batch_of_two: dict[str, Shape] = dict.fromkeys(batches, (2,))
    if case.addend and len(case.addend) > 2:  # Paddle refuses an addend that lost its batch
        batch_of_two["addend"] = (min(max(case.addend[:-2]), 2), *case.addend[-2:])
    return [
        *((f"a dense, aligned copy of {role.upper()}", _dense(role)) for role in "ab"),
        ("dense, aligned copies of A and B", _dense("a") | _dense("b")),
        ("an aligned copy of the addend", {"addend_offset": 0}),
        ("a dense copy of the addend", dict(DENSE_ADDEND)),
        ("new tensors for each call", {"reuse": False}),
        ("a batch without gaps", {"batch_gap": 0}),
        ("a batch that is written out", {"expand": ""}),
        ("A stored by rows", {"layout": "n" + case.layout[1]}),
        ("B stored by rows", {"layout": case.layout[0] + "n"}),
        ("the backend's own way to transpose", {"transpose": ""}),
        ("a call without out=", {"out": False, **DENSE_OUT}),
        ("a dense out of its own", {"out": bool(case.out), **DENSE_OUT}),
        ("matrices in place of vectors", {"vector": ""}),
        ("alpha of 1", {"alpha": 1.0}),
        ("beta of 1", {"beta": 1.0}),
        ("no activation", {"activation": ""}),
        ("no fast accumulation", {"fast_accum": False}),
        ("B in A's format", {"b_dtype": None}),
        ("no zero points", {"zero_points": False}),
        ("one scale for each operand", {"scales": case.scales and "tensor"}),
        ("no empty groups", {"groups": tuple(filter(None, case.groups))}),
        (
            "a plain matmul",
            {"op": "scaled_mm" if case.scales else "matmul", "groups": (), **no_addend},
        ),
        (
            "one call for each matrix",
            {"op": "matmul" if case.op == "bmm" else case.op, **no_batch, **unbatched},
        ),
        ("a batch of 2", batch_of_two),
    ]


def _dense(role: str) -> dict[str, Any]:
    return {f"{role}_pad": 0, f"{role}_step": 1, f"{role}_offset": 0}


def gives_same_answer(case: Matmul, other: Matmul) -> bool:
    """At once, or in one call for each matrix. Stored operands cannot change their shapes."""
    terms = attrgetter("alpha", "beta", "b_dtype", "scales", "zero_points", "activation")
    same_terms = terms(case) == terms(other) and (case.addend is None) == (other.addend is None)
    same_terms &= bool(case.groups) == bool(other.groups)
    if case.operands:
        return same_terms and (case.a_shape, case.b_shape) == (other.a_shape, other.b_shape)
    return same_terms and other.batch in (case.batch, ())

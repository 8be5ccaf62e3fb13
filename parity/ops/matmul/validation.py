"""Matmul's functions. Refuses a call that none can make, and says what to change."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from parity.core.choices import ACTIVATIONS
from parity.core.errors import InputError, bad_choice
from parity.core.formats import ACTIVATION_FORMATS, E2M1, FP8, INT8, SCALED_FORMATS, WEIGHT_FORMATS
from parity.core.operand import broadcast, spell_shape

if TYPE_CHECKING:
    from parity.ops.matmul.case import Matmul

MAX_ELEMENTS = 2**62
MAX_GROUPS = 4096


@dataclass(frozen=True, slots=True)
class Function:
    """Which parts of `alpha * a @ b + beta * c` a call takes."""

    a_batch_rank: int | None  # None: any
    b_batch_rank: int | None
    addend: str = "never"  # never, optional or always
    scalars: bool = False
    vectors: tuple[str, ...] = ()
    scales: str = "never"  # as `addend`
    grouped: bool = False


FUNCTIONS = {
    "matmul": Function(None, None, vectors=("a", "b", "ab")),
    "bmm": Function(1, 1),
    "addmm": Function(0, 0, addend="always", scalars=True),
    "baddbmm": Function(1, 1, addend="always", scalars=True),
    "linear": Function(None, 0, addend="optional", vectors=("a",)),
    "scaled_mm": Function(None, None, addend="optional", scalars=True, scales="always"),
    "grouped_mm": Function(0, 0, scales="optional", grouped=True),
}


def validate(case: "Matmul") -> None:
    _check_choices(case)
    _check_sizes(case)
    if not case.is_plain or case.b_dtype or case.fast_accum or case.zero_points:
        _check_encodings(case)
        _check_formats(case)
        _check_groups(case)
    _check_op(case)
    _check_forms(case)


def _check_choices(case: "Matmul") -> None:
    for what, given, choices in (
        ("op", case.op, FUNCTIONS),
        ("grad", case.grad or "a", ("a", "b", "c")),
        ("vector", case.vector or "a", ("a", "b", "ab")),
        ("addend_layout", case.addend_layout, ("n", "t")),
        ("out_layout", case.out_layout, ("n", "t")),
        ("expand", case.expand or "a", ("a", "b", "ab")),
    ):
        if given not in choices:
            raise bad_choice(what, given, choices)
    if case.activation and case.activation not in ACTIVATIONS:
        raise bad_choice("activation", case.activation, ACTIVATIONS)
    if not (math.isfinite(case.alpha) and math.isfinite(case.beta)):
        raise InputError("alpha and beta must be finite.")


def _check_sizes(case: "Matmul") -> None:
    sizes = (case.m, case.n, case.k, *case.a_batch, *case.b_batch, *(case.addend or ()))
    gaps = case.a_pad, case.b_pad, case.a_offset, case.b_offset, case.addend_offset
    more = case.addend_pad, case.out_pad, case.out_offset, case.batch_gap
    if min(*sizes, *gaps, *more, case.a_step - 1, case.b_step - 1) < 0:
        raise InputError("sizes, pad and offsets must be 0 or more, and step 1 or more.")
    if max(sizes) ** len(sizes) <= MAX_ELEMENTS and case.a_batch == case.b_batch:
        return
    for shape in (case.a_shape, case.b_shape, case.out_shape):
        if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
            raise InputError(f"a tensor of {spell_shape(shape)} is past 2^62 elements. Shrink it.")


def _check_op(case: "Matmul") -> None:
    op = FUNCTIONS[case.op]
    for role, batch, rank, side, order in (
        ("a", case.a_batch, op.a_batch_rank, case.m, case.layout[0]),
        ("b", case.b_batch, op.b_batch_rank, case.n, case.layout[1]),
    ):
        if rank not in (None, len(batch)):
            wanted = "one batch dimension: add `batch: 8`" if rank else "no batch: remove it"
            raise InputError(f"{case.op}'s operand {role} takes {wanted}.")
        if role in case.vector and (batch or side != 1 or order == "t"):
            raise InputError(
                f"as a vector, {role} has no batch and no `t` layout, and "
                f"{'M' if role == 'a' else 'N'} must be 1."
            )
        if role in case.expand and not batch:
            raise InputError(f"expand needs a batch on {role}. Add `batch: 8`.")
    if op.a_batch_rank == 1 and case.a_batch != case.b_batch:
        raise InputError(f"{case.op} needs equal batches. Use matmul to broadcast.")
    if case.vector and case.vector not in op.vectors:
        raise InputError(f"{case.op} does not take `vector: {case.vector}`. Use matmul.")
    if not op.scalars and (case.alpha, case.beta) != (1, 1):
        raise InputError(f"{case.op} takes no alpha or beta. Use addmm or baddbmm.")
    if op.scales == ("never" if case.scales else "always"):
        fix = f"takes no scales, which {case.b_dtype or case.dtype} operands need. Use scaled_mm"
        fix = fix if case.scales else "needs scales, such as `row`"
        raise InputError(f"{case.op} {fix}.")
    if op.grouped != bool(case.groups):
        fix = "takes no groups. Use grouped_mm" if case.groups else "needs groups, like 16+0+48"
        raise InputError(f"{case.op} {fix}.")
    if case.grad and not case.is_plain:
        raise InputError("no gradient is audited with int8, scales, groups or an activation.")
    if case.grad and (case.out or case.out_dtype != case.dtype):
        raise InputError("autograd works with neither out= nor out_dtype. Remove one.")
    if case.addend is None:
        if op.addend == "always" or case.grad == "c" or case.addend_offset:
            raise InputError(f"this {case.op} case needs an addend.")
        if case.activation:
            raise InputError("an activation follows an addend. Use linear with `bias: true`.")
    elif op.addend == "never":
        raise InputError(f"{case.op} takes no addend. Use addmm, baddbmm or linear.")
    elif broadcast(case.addend, case.out_shape) != case.out_shape:
        raise InputError(
            f"an addend of {spell_shape(case.addend)} is larger than the output, "
            f"{spell_shape(case.out_shape)}."
        )


def _check_forms(case: "Matmul") -> None:
    if (case.addend_pad or case.addend_layout == "t") and len(case.addend or ()) < 2:
        raise InputError("addend_pad and addend_layout need an addend with rows and columns.")
    if case.out == "addend" and case.addend != case.out_shape:
        raise InputError("`out: addend` needs an addend of the output's shape. Use addmm.")
    if (case.out_pad or case.out_offset or case.out_layout == "t") and case.out is not True:
        raise InputError("out_pad, out_offset and out_layout need `out: true`.")
    if (case.out_pad or case.out_layout == "t") and case.vector:
        raise InputError("out_pad and out_layout are for products of matrices. Remove `vector`.")
    if case.reuse and (case.grad or case.expand):
        raise InputError("reuse writes to the operands, which grad and expand forbid. Remove one.")
    if case.batch_gap and not (case.a_batch or case.b_batch):
        raise InputError("batch_gap needs a batch. Add `batch: 8`.")


def _check_encodings(case: "Matmul") -> None:
    a, b = case.dtype, case.b_dtype or case.dtype
    has_weights = a in ACTIVATION_FORMATS and b in WEIGHT_FORMATS
    if a != b and not (has_weights or {a, b} <= set(SCALED_FORMATS)):
        raise InputError(
            f"{a} cannot be multiplied by {b}. FP8 and FP4 mix, and bf16, fp16 and fp32 take "
            f"weights in {', '.join(map(str, WEIGHT_FORMATS))}."
        )
    if case.scales and b not in WEIGHT_FORMATS:
        raise InputError(f"{a} operands take no scales. Use e4m3 or int8, or give B a b_dtype.")
    if not case.scales and (has_weights or a in SCALED_FORMATS):
        raise InputError(f"{b} operands need scales. Use scaled_mm, with `scales`.")
    if has_weights and ":" in case.scales:
        raise InputError(f"a {a} A has no scales. Give B's alone, such as `scales: 1x128`.")
    if case.zero_points and not (case.scales and (has_weights or a == INT8)):
        raise InputError("zero points are for quantised weights, and for int8 with scales.")
    if E2M1 in (a, b) and not (has_weights or case.operands):
        raise InputError("e2m1 is generated only as weights. Give your own to `parity check`.")


def _check_formats(case: "Matmul") -> None:
    if case.out_dtype in FP8 and (case.activation or case.out == "addend"):
        raise InputError(f"an {case.out_dtype} result takes no activation, and is not its addend.")
    if case.fast_accum and case.dtype not in FP8:
        raise InputError(f"fast_accum is for e4m3 and e5m2, not for {case.dtype}.")
    if case.out_dtype.is_integer and case.addend is not None:
        raise InputError("int8 operands take no addend, alpha or activation without scales.")
    if case.dtype.is_integer and case.inputs in ("subnormal", "nonfinite"):
        raise InputError(f"int8 has no {case.inputs} values. Choose other inputs.")


def _check_groups(case: "Matmul") -> None:
    if len(case.groups) > MAX_GROUPS:
        raise InputError(f"{len(case.groups):,} groups are past the limit of {MAX_GROUPS:,}.")
    if case.groups and (min(case.groups) < 0 or sum(case.groups) != case.m):
        raise InputError(
            f"the groups have {sum(case.groups):,} rows, and M is {case.m:,}. "
            "Each group has 0 rows or more, and together they have all of A's."
        )

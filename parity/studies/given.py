"""The tensors that a user gives to `check`, and the case that they amount to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from parity.core.arithmetic import arithmetic_of
from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.formats import (
    ACTIVATION_FORMATS,
    BF16,
    E4M3,
    FP8,
    FP16,
    FP32,
    INT4,
    INT32,
    OPERAND_FORMATS,
    SCALED_FORMATS,
    WEIGHT_FORMATS,
    Format,
)
from parity.numerics.operands import Operands
from parity.numerics.tensors import format_of, torch_dtype
from parity.ops.matmul.case import Matmul, addend_format
from parity.ops.matmul.seen import case_of
from parity.ops.op import Settings, Tensor
from parity.store.tensors import RAW_BITS, fits, from_bits, in_format
from parity.studies.given_scales import read_groups, read_scale_out, read_scales, read_zero_points

Results = Mapping[str, torch.Tensor]


@dataclass(frozen=True, slots=True)
class Given:
    """Each result claims to be the `Product` of these."""

    a: torch.Tensor
    b: torch.Tensor
    results: Results  # with none, the backends compute them
    dtype: Format | None = None
    out_dtype: Format | None = None
    addend: torch.Tensor | None = None
    alpha: float = 1.0
    beta: float = 1.0
    b_dtype: Format | None = None
    scale_a: torch.Tensor | None = None
    scale_b: torch.Tensor | None = None
    zero_b: torch.Tensor | None = None
    scale_out: torch.Tensor | None = None
    offsets: torch.Tensor | None = None  # where the groups of A's rows end
    activation: str = ""

    @property
    def has_scales(self) -> bool:
        return self.scale_a is not None or self.scale_b is not None

    @property
    def tensors(self) -> list[torch.Tensor]:
        addends = [] if self.addend is None else [self.addend]
        return [*self.results.values(), self.a, self.b, *addends]


@dataclass(frozen=True, slots=True)
class Interpretation:
    case: Case
    operands: Operands
    results: Results
    # `a @ b` alone, in the user's shapes. Those of `case` differ where no op takes the user's.
    plain: Case
    notes: list[str]


def interpret(stored: Given) -> Interpretation:
    given = _without_raw_bits(stored)
    dtype, b_dtype = _operand_formats(given)
    out_dtype = given.out_dtype or _usual_out_dtype(given, dtype)
    a = in_format(given.a, dtype, "A", "--dtype")
    if b_dtype == INT4 and given.b.numel() and given.b.double().min() >= 0 < given.b.max() - 7:
        raise InputError("int4 is -8 to 7, one in each element. Unpack B, or subtract 8 from it.")
    b = in_format(given.b, b_dtype, "B", "--b-dtype" if given.b_dtype else "--dtype")
    results = dict(given.results)
    for name, result in results.items():
        if (given.dtype or given.out_dtype) and _is_wider(result, out_dtype):
            results[name] = in_format(result, out_dtype, name, "--out-dtype")

    _check_shapes(a, b)
    fields: dict[str, Any] = {"dtype": dtype, "b_dtype": b_dtype, "out_dtype": out_dtype}
    fields |= {"layout": _order(a) + _order(b), "operands": "supplied"}
    kinds, scales, rounded = _scales(given, a, b, (dtype, b_dtype, out_dtype))
    notes = _raw_bits_note(stored, dtype) + rounded
    if kinds:
        fields |= {"op": "scaled_mm", "scales": kinds, "zero_points": "zero_b" in scales}
    if given.offsets is not None:
        fields |= {"op": "grouped_mm", "groups": read_groups(given.offsets, a, b)}
    plain = _case_of({"a": a, "b": b}, fields)
    operands, epilogue = _with_epilogue(plain, a, b, given)
    case = _case_of(operands, {**fields, **epilogue})
    if not given.out_dtype:
        notes += _hints(results, plain.arithmetic.outputs[0])
    return Interpretation(case, operands | scales, results, plain, notes)


def _scales(
    given: Given, a: torch.Tensor, b: torch.Tensor, formats: tuple[Format, Format, Format]
) -> tuple[str, Operands, list[str]]:
    """As `read_scales`, with any zero points and the result's scale."""
    dtype, b_dtype, out_dtype = formats
    if given.scale_out is not None and out_dtype not in FP8:
        raise InputError(f"scale_out goes with e4m3 and e5m2 results, and these are {out_dtype}.")
    if given.has_scales and b_dtype not in WEIGHT_FORMATS:
        raise InputError(
            f"scales go with e4m3, e5m2, e2m1, int8 and int4 operands, and these are {dtype}. If "
            "they were widened, say with --dtype or --b-dtype what they really are."
        )
    if given.scale_a is not None and dtype.size > 1:
        raise InputError(f"A is {dtype}, which has no scales. Give one factor as alpha.")
    if given.scale_b is None and given.zero_b is not None:
        raise InputError("zero_b needs scale_b, and has its shape. Give both.")
    if given.scale_b is None and dtype in ACTIVATION_FORMATS and b_dtype in WEIGHT_FORMATS:
        raise InputError(f"A is {dtype} and B is {b_dtype}. Give the weights' scales, as scale_b.")
    if not (given.has_scales or dtype in SCALED_FORMATS):
        return "", {}, []
    kinds, scales, notes = read_scales(a, b, given.scale_a, given.scale_b)
    if given.zero_b is not None:
        scales["zero_b"] = read_zero_points(given.zero_b, scales["scale_b"], b_dtype)
    if out_dtype in FP8:
        scales["scale_out"] = read_scale_out(given.scale_out)
    return kinds, scales, notes


def _operand_formats(given: Given) -> tuple[Format, Format]:
    held, b_held = format_of(given.a), format_of(given.b)
    dtype = given.dtype or held
    mixed = held != b_held and b_held in FP8 and dtype in SCALED_FORMATS
    mixed |= b_held in WEIGHT_FORMATS and dtype in ACTIVATION_FORMATS and given.has_scales
    if held != b_held and not (given.dtype or given.b_dtype or mixed):
        weights = ", or give B's scales if it is quantised" * (b_held in WEIGHT_FORMATS)
        raise InputError(
            f"A is {held} and B is {b_held}. Say with --dtype which they really are{weights}."
        )
    if not given.dtype and held.name not in OPERAND_FORMATS:
        raise InputError(
            f"A holds {held} values or wider, which no matmul takes. If they were widened, say "
            "with --dtype what they really are, such as int8."
        )
    return dtype, given.b_dtype or (b_held if mixed else dtype)


def _without_raw_bits(given: Given) -> Given:
    a = from_bits(given.a, given.dtype, "A")
    b = from_bits(given.b, given.b_dtype or given.dtype, "B")
    # A 16-bit result or addend can only be in the operands' format, unless theirs is narrower.
    dtype = given.dtype or format_of(a)
    if dtype in SCALED_FORMATS or (dtype.is_integer and given.has_scales):
        dtype = given.out_dtype or BF16
    results = {name: from_bits(result, dtype, name) for name, result in given.results.items()}
    addend = None if given.addend is None else from_bits(given.addend, dtype, "the addend")
    return replace(given, a=a, b=b, results=results, addend=addend)


def _raw_bits_note(stored: Given, dtype: Format) -> list[str]:
    if stored.dtype or RAW_BITS not in (stored.a.dtype, stored.b.dtype):
        return []
    return [f"16-bit integers were read as the bits of {dtype}. For fp16, add --dtype fp16."]


def _usual_out_dtype(given: Given, dtype: Format) -> Format:
    """As the operands, unless 16-bit operands come with results that can only be fp32."""
    results = given.results.values()
    formats = {format_of(result) for result in results}
    if dtype.is_integer and not given.has_scales:
        return INT32
    if dtype.size == 1:
        return _scaled_out_dtype(given, formats)
    narrows = arithmetic_of(dtype).narrows_to
    if narrows(dtype) and {dtype, FP32} <= formats and not given.dtype:
        raise InputError(
            f"some results are {dtype} and some are fp32, and one check has one output format. "
            f"Check them separately, or add --out-dtype {dtype} if the fp32 ones were widened."
        )
    if not narrows(dtype) or not formats or any(map(narrows, formats)):
        return dtype
    if not given.dtype:
        return FP32
    # Zeros fit any format, and say nothing.
    fitting = {fits(result, dtype) for result in results if result.any()}
    if len(fitting) > 1:
        raise InputError(
            f"some results fit {dtype} and some do not. Say with --out-dtype which they should be."
        )
    return FP32 if False in fitting else dtype


def _scaled_out_dtype(given: Given, formats: set[Format]) -> Format:
    if len(formats) > 1:
        raise InputError(
            f"the results are {' and '.join(sorted(map(str, formats)))}, and one check has one "
            "output format. Check them separately, or say with --out-dtype which they really are."
        )
    if not formats and given.scale_out is not None:
        return E4M3
    if not formats:
        return FP16 if given.addend is not None and format_of(given.addend) == FP16 else BF16
    if (held := formats.pop()).is_integer:
        raise InputError(f"{held} results cannot be audited: a product with scales gives floats.")
    if held in (BF16, FP16, *FP8):
        return held
    # Operands that were stored wider suggest that the results were too. Zeros say nothing.
    telling = [result for result in given.results.values() if result.any()] if given.dtype else []
    narrow = (each for each in (BF16, FP16) if telling and all(fits(x, each) for x in telling))
    return next(narrow, FP32)


def _hints(results: Results, dtype: Format) -> list[str]:
    return [
        f"Every value of {name} fits {dtype}. If it was widened, add --out-dtype {dtype}."
        for name, result in results.items()
        if _is_wider(result, dtype) and fits(result, dtype)
    ]


def _is_wider(tensor: torch.Tensor, format: Format) -> bool:
    """Whether the tensor's format holds every value of this one, and more."""
    own = format_of(tensor)
    if own.is_integer or format.is_integer:  # a sum of integers is often computed in floats
        return not own.is_integer and format.is_integer
    return own.precision > format.precision and own.max_exponent >= format.max_exponent


def _case_of(operands: Operands, fields: Settings) -> Matmul:
    tensors = {role: Tensor(tuple(x.shape), format_of(x).name) for role, x in operands.items()}
    return case_of(tensors, fields)[0]


def _check_shapes(a: torch.Tensor, b: torch.Tensor) -> None:
    k = a.shape[-1] if a.ndim else None
    if k is None or not b.ndim or k != b.shape[-2 if b.ndim > 1 else 0]:
        transposed = b.ndim > 1 and k == b.shape[-1]
        fix = (
            "B looks like [N, K]: save it transposed." if transposed else "A is M x K, B is K x N."
        )
        raise InputError(f"cannot multiply A {list(a.shape)} by B {list(b.shape)}. {fix}")


def _order(tensor: torch.Tensor) -> str:
    stored_transposed = tensor.ndim > 1 and tensor.mT.is_contiguous() and not tensor.is_contiguous()
    return "t" if stored_transposed else "n"


def _with_epilogue(
    plain: Matmul, a: torch.Tensor, b: torch.Tensor, given: Given
) -> tuple[Operands, Settings]:
    """The operands and the fields of the call that a framework's user would make."""
    alpha, beta, held = given.alpha, given.beta, torch_dtype(addend_format(plain.out_dtype))
    has_epilogue = given.addend is not None or alpha != 1 or given.activation
    if has_epilogue and (plain.groups or plain.out_dtype.is_integer):
        what = "groups" if plain.groups else "int8"
        raise InputError(f"a product with {what} takes no addend, alpha or activation. Drop it.")
    if given.addend is not None:
        c = _checked_addend(given.addend, plain)
    elif beta not in (0, 1):
        raise InputError("beta multiplies the addend, and there is none. Give it with --addend.")
    elif not has_epilogue:
        return {"a": a, "b": b}, {}
    elif given.activation:  # it follows a bias
        c, beta = a.new_zeros(plain.out_shape[-1:], dtype=held), 1.0
    else:  # every op that takes alpha needs an addend, which it does not read when beta is 0
        c, beta = a.new_zeros([1] * len(plain.out_shape), dtype=held), 0.0

    operands = {"a": a, "b": b, "c": c}
    if plain.scales:
        call: Settings = {"op": plain.op}
    elif a.ndim == b.ndim == 2:
        call = {"op": "addmm"}
    elif a.ndim == b.ndim == 3 and plain.a_batch == plain.b_batch:
        call = {"op": "baddbmm"}
    elif b.ndim == 2 and c.shape == (plain.n,) and alpha == beta == 1:
        call = {"op": "linear"}
    else:
        operands, call = _as_matrices(plain, a, b, c)
    return operands, {**call, "alpha": alpha, "beta": beta, "activation": given.activation}


def _checked_addend(addend: torch.Tensor, plain: Matmul) -> torch.Tensor:
    shape, out_shape = list(addend.shape), list(plain.out_shape)
    sizes = zip(reversed(shape), reversed(out_shape), strict=False)
    if len(shape) > len(out_shape) or any(own not in (1, wanted) for own, wanted in sizes):
        per_row = shape == [plain.m] and not plain.vector
        fix = f"For one value in each row, save it as [{plain.m}, 1]." if per_row else ""
        raise InputError(
            f"the addend {shape} does not broadcast to the product {out_shape}. "
            + (fix or "Counting from the last, each of its sizes must be the product's, or 1.")
        )
    if not fits(addend, format := addend_format(plain.out_dtype)):
        raise InputError(
            f"the addend is {format_of(addend)}, and has values that do not fit {format}. It must "
            f"be in the results' format, or bf16 beside FP8: round it to {format} before the call."
        )
    return addend.to(torch_dtype(format))


def _as_matrices(
    plain: Matmul, a: torch.Tensor, b: torch.Tensor, c: torch.Tensor
) -> tuple[Operands, Settings]:
    """For shapes that no op with an addend takes: vectors become matrices, and batches one axis."""
    batch = (math.prod(plain.batch),) if plain.batch else ()

    def stacked(tensor: torch.Tensor, *shape: int) -> torch.Tensor:
        return tensor.reshape(shape).expand(*plain.batch, -1, -1).reshape(*batch, *shape[-2:])

    operands = {
        "a": stacked(a, *plain.a_batch, plain.m, plain.k),
        "b": stacked(b, *plain.b_batch, plain.k, plain.n),
        "c": stacked(c.expand(plain.out_shape), *plain.batch, plain.m, plain.n),
    }
    # One matrix that serves the whole batch is not copied for each.
    shared = [role for role in "ab" if batch and not operands[role].stride(0)]
    return operands, {"op": "baddbmm" if batch else "addmm", "expand": "".join(shared)}

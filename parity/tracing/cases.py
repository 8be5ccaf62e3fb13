"""The case of a call that a program made, and its tensors as that case's operands."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from parity.core.case import Case
from parity.core.errors import InputError
from parity.core.formats import FORMATS, HELD_FORMATS, OPERAND_FORMATS, Format
from parity.numerics.operands import Operands
from parity.numerics.scales import scales_of
from parity.sweep.axes import make_cases
from parity.sweep.calls import Tensor, describe_shapes, is_contiguous, memory_form, order_of

_SETTINGS = ("alpha", "beta", "out", "grad", "activation", "fast_accum")


def case_of(call: Mapping[str, Any], forms: Mapping[str, Any]) -> tuple[Case, bool]:
    """The case of a call as worker/ describes it, and whether its memory form was simplified.

    Raises InputError with the reason, if no case can hold it.
    """
    seen = {
        role: Tensor(tuple(form["shape"]), form["dtype"], tuple(form["strides"]))
        for role, form in forms.items()
    }
    a, b, c = seen["a"], seen["b"], seen.get("c")
    form = memory_form(a, b)
    try:
        settings = _formats(a, b, c, call.get("out_dtype", a.dtype))
        settings |= describe_shapes(call["op"], a, b, c)
        settings |= {key: call[key] for key in _SETTINGS if key in call}
        if "groups" in call:
            settings |= {"groups": tuple(call["groups"]), "b_batch": ()}
        if "scale_a" in seen:
            shapes = (seen[role].shape for role in ("scale_a", "scale_b", "a", "b"))
            settings["scales"] = scales_of(*shapes)
        [case] = make_cases(settings | (form or {"layout": order_of(a) + order_of(b)}))
    except InputError as error:
        raise InputError(str(error).partition(". ")[0].rstrip(".")) from None  # the fix is for YAML
    shifts: dict[str, Any] = {f"{role}_offset": forms[role]["offset"] for role in "ab"}
    simplified = form is None or bool(c and not is_contiguous(c))
    return replace(case, **shifts, addend_offset=forms["c"]["offset"] if c else 0), simplified


def _formats(a: Tensor, b: Tensor, c: Tensor | None, out_dtype: str) -> dict[str, Any]:
    dtype, b_dtype = _operand_format(a.dtype), _operand_format(b.dtype)
    if out_dtype not in HELD_FORMATS:
        raise InputError(f"dtype {out_dtype} is not audited")
    addend = a.dtype if dtype.name in FORMATS else out_dtype
    if c and c.dtype != addend:
        raise InputError(f"the operands mix {addend} and {c.dtype}")
    return {"dtype": dtype, "b_dtype": b_dtype, "out_dtype": HELD_FORMATS[out_dtype]}


def _operand_format(name: str) -> Format:
    if HELD_FORMATS.get(name) not in OPERAND_FORMATS.values():
        raise InputError(f"dtype {name} is not audited")
    return HELD_FORMATS[name]


def with_whole_scales(case: Case, tensors: Operands) -> Operands:
    """A call may give one scale where its case has one for each line or matrix."""
    return {
        role: x.expand(case.roles[role].shape) if role.startswith("scale") else x
        for role, x in tensors.items()
    }

"""The keys of a matmul's sweep, and the case that one combination of their values stands for."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from parity.core.arithmetic import arithmetic_of
from parity.core.blocks import parse_scales, spell_scales
from parity.core.choices import ACTIVATIONS, ALL_FAMILIES, LAYOUTS, TRANSPOSES
from parity.core.errors import InputError, bad_choice
from parity.core.formats import (
    E2M1,
    E4M3,
    FP32,
    SCALED_FORMATS,
    WEIGHT_FORMATS,
    Format,
    parse_format,
)
from parity.core.operand import Shape, broadcast
from parity.core.values import (
    choice,
    optional,
    parse_count,
    parse_number,
    parse_positive,
    parse_sizes,
    parse_switch,
    plain_characters,
)
from parity.ops.matmul.case import DENSE_ADDEND, DENSE_OUT, Matmul, split_forms
from parity.ops.matmul.validation import FUNCTIONS, MAX_GROUPS
from parity.ops.op import Settings

_BATCH_KEYS = {"batch", "a_batch", "b_batch"}
_ADDENDS = ("whole", "row", "column", "scalar", "none")


def _parse_other_dtype(text: str) -> Format | None:
    return None if text.lower() == "same" else parse_format(text)


def _parse_scales(text: str) -> str:
    spelling = text.lower().replace(" ", "").replace("×", "x")
    return "" if spelling == "none" else spell_scales(*parse_scales(spelling))


def _parse_batch(text: str) -> Shape:
    return () if text.lower() == "none" else parse_sizes(text)


def _parse_addend(text: str) -> str | Shape:
    if text[:1].isdigit():
        return parse_sizes(text)
    if text.lower() not in _ADDENDS:
        raise bad_choice("addend", text, (*_ADDENDS, "or a shape like 1x64"))
    return text.lower()


@lru_cache(4096)  # aliases can repeat a long list of groups many times
def _parse_groups(text: str) -> tuple[int, ...]:
    """Reads the rows of each group: `16+0+184+56`, or `8x32` for 8 groups of 32 rows."""
    groups: list[int] = []
    spelling = plain_characters(text).lower()
    for part in () if spelling == "none" else spelling.split("+"):
        try:
            *repeats, rows = parse_sizes(part)
        except InputError:
            raise InputError(
                f"{text[:80]!r} is no list of groups. Write the rows of each, like 16+0+48."
            ) from None
        if len(groups) + math.prod(repeats) > MAX_GROUPS:
            raise InputError(f"{text[:80]!r} has too many groups. Use at most {MAX_GROUPS:,}.")
        groups += [rows] * math.prod(repeats)
    return tuple(groups)


KEYS: dict[str, Callable[[str], Any]] = {
    "op": choice("op", FUNCTIONS),
    "dtype": parse_format,
    "b_dtype": _parse_other_dtype,
    "out_dtype": _parse_other_dtype,
    "layout": choice("layout", LAYOUTS),
    "inputs": choice("input family", ALL_FAMILIES),
    "batch": _parse_batch,
    "a_batch": _parse_batch,
    "b_batch": _parse_batch,
    "vector": optional("vector", ("a", "b", "ab")),
    "addend": _parse_addend,
    "bias": parse_switch,
    "alpha": parse_number,
    "beta": parse_number,
    "out": lambda text: "addend" if text.lower() == "addend" else parse_switch(text),
    "transpose": optional("transpose", TRANSPOSES, absent="default"),
    **dict.fromkeys(("pad", "a_pad", "b_pad"), parse_count),
    **dict.fromkeys(("step", "a_step", "b_step"), parse_positive),
    **dict.fromkeys(("offset", "a_offset", "b_offset"), parse_count),
    **dict.fromkeys(("addend_offset", "addend_pad", "out_offset", "out_pad"), parse_count),
    **dict.fromkeys(("addend_layout", "out_layout"), choice("layout", ("n", "t"))),
    "batch_gap": parse_count,
    "reuse": parse_switch,
    "expand": optional("expand", ("a", "b", "ab")),
    "grad": optional("grad", ("a", "b", "c", "all")),
    "scales": _parse_scales,
    "zero_points": parse_switch,
    "fast_accum": parse_switch,
    "groups": _parse_groups,
    "activation": optional("activation", ACTIVATIONS),
}


def make_cases(settings: Settings) -> list[Matmul]:
    """One case, or one for each input under `grad: all`.

    A setting that would change nothing in this combination is dropped, so that equal calls get
    equal names. Matmul refuses what is left, if it is impossible.
    """
    fields = split_forms(dict(settings))
    dtype = fields.setdefault("dtype", E4M3 if fields.get("op") == "scaled_mm" else FP32)
    if dtype in SCALED_FORMATS:
        if E2M1 in (dtype, fields.get("b_dtype")):
            raise InputError("no backend multiplies e2m1. Give a saved result to `parity check`.")
        fields.setdefault("scales", "tensor")
    elif dtype.size > 1 and fields.get("b_dtype") in WEIGHT_FORMATS:
        fields.setdefault("scales", "row")
    if is_scaled := bool(fields.get("scales")) or dtype in SCALED_FORMATS:
        fields.setdefault("layout", "nt")  # Hopper's FP8 instructions take no other
    usual_out = arithmetic_of(dtype, scaled=is_scaled).outputs[0]
    fields["out_dtype"] = fields.get("out_dtype") or usual_out
    usual_op = "grouped_mm" if fields.get("groups") else "scaled_mm" if is_scaled else "matmul"
    if is_scaled and fields.get("op") == "linear":  # as a model's layers are
        del fields["op"]
    op = fields.setdefault("op", usual_op)
    vector = fields.get("vector", "")

    batch = fields.pop("batch", ())
    fields.setdefault("a_batch", () if vector == "a" else batch)
    fields.setdefault("b_batch", () if vector == "b" or op == "linear" else batch)
    if "expand" in fields and settings.keys() & _BATCH_KEYS:
        fields["expand"] = "".join(role for role in fields["expand"] if fields[f"{role}_batch"])

    if vector:
        orders = zip("ab", fields.get("layout", "nn"), strict=True)
        fields["layout"] = "".join("n" if role in vector else order for role, order in orders)
    if "t" not in fields.get("layout", "nn"):
        fields.pop("transpose", None)

    if fields.pop("bias", False):
        if FUNCTIONS[op].addend != "optional":
            raise InputError(f"{op} takes no bias. Use linear, or addmm with `addend: row`.")
        fields["addend"] = "row"
    fields["addend"] = _addend_shape(fields)
    if fields["addend"] is None:
        fields |= DENSE_ADDEND
    elif len(fields["addend"]) < 2:
        fields |= {"addend_pad": 0, "addend_layout": "n"}
    if "out" in fields and fields["out"] is not True:
        fields |= DENSE_OUT
    if settings.keys() & _BATCH_KEYS and not (fields["a_batch"] or fields["b_batch"]):
        fields["batch_gap"] = 0

    grads = [fields.pop("grad", "")]
    if grads == ["all"]:
        grads = ["a", "b"] if fields["addend"] is None else ["a", "b", "c"]
    cases = [Matmul(**fields, grad=grad) for grad in grads]
    cases[0].check_size()
    return cases


def _addend_shape(fields: Settings) -> Shape | None:
    addend: str | Shape = fields.get(
        "addend", "whole" if FUNCTIONS[fields["op"]].addend == "always" else "none"
    )
    if isinstance(addend, tuple):
        return addend
    m, n = fields["m"], fields["n"]
    if addend == "whole":
        rows = () if "a" in fields.get("vector", "") else (m,)
        return (*broadcast(fields["a_batch"], fields["b_batch"]), *rows, n)
    return {"row": (n,), "column": (m, 1), "scalar": (), "none": None}[addend]


def sweep_of(case: Matmul) -> dict[str, Any]:
    sweep: dict[str, Any] = {"shapes": f"{case.m}x{case.n}x{case.k}", "dtype": case.dtype.name}
    if case.out_dtype != case.dtype or case.dtype.size == 1:
        sweep["out_dtype"] = case.out_dtype.name
    if case.op != "matmul":
        sweep["op"] = case.op
    if case.layout != "nn" or case.scales:  # FP8's usual layout is another
        sweep["layout"] = case.layout
    return sweep | case.options

"""The keys of a convolution's sweep, and the cases that one value of each stands for."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from parity.core.arithmetic import arithmetic_of
from parity.core.errors import InputError
from parity.core.formats import FP32
from parity.core.operand import Shape
from parity.core.values import parse_count, parse_positive, parse_sizes, parse_switch
from parity.ops.conv.case import STEPS, Conv
from parity.ops.matmul import MATMUL
from parity.ops.op import Settings


def _parse_tensor(text: str) -> Shape:
    with suppress(InputError):
        if len(sizes := parse_sizes(text)) > 1:
            return sizes
    raise InputError(
        f"{text[:80]!r} is not a shape. Join its sizes with x, like 2x64x9x11. A list gives one "
        "case for each item."
    )


def _parse_steps(text: str) -> Shape:
    try:
        return parse_sizes(text)
    except InputError:
        raise InputError(
            f"cannot read {text[:80]!r}. Give one whole number, or one for each axis, like 2x1."
        ) from None


KEYS: dict[str, Callable[[str], Any]] = {
    "op": str.lower,
    **dict.fromkeys(("input", "weight"), _parse_tensor),
    **dict.fromkeys(STEPS, _parse_steps),
    "groups": parse_positive,
    **dict.fromkeys(("bias", "channels_last"), parse_switch),
    **{key: MATMUL.keys[key] for key in ("dtype", "layout", "inputs", "transpose", "grad")},
    **dict.fromkeys(("a_offset", "b_offset"), parse_count),
}


def make_cases(settings: Settings) -> list[Conv]:
    fields = {"dtype": FP32, **settings, "op": "conv"}
    if fields.pop("channels_last", False):
        if "layout" in fields:
            raise InputError("`channels_last` is `layout: tt`. Keep one of the two.")
        fields["layout"] = "tt"
    if "t" not in fields.get("layout", "nn"):  # equal calls must get equal names
        fields.pop("transpose", None)
    grad = fields.pop("grad", "")
    grads = "abc"[: 2 + fields.get("bias", False)] if grad == "all" else [grad]
    out_dtype = arithmetic_of(fields["dtype"]).outputs[0]
    cases = [Conv(**fields, out_dtype=out_dtype, grad=each) for each in grads]
    cases[0].check_size()
    return cases


def sweep_of(case: Conv) -> dict[str, Any]:
    layout = {} if case.layout == "nn" else {"layout": case.layout}
    return {"op": case.op, "input": case.input, **case.options, "dtype": case.dtype, **layout}

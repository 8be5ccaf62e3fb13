"""The keys of an attention's sweep, and the cases that one value of each stands for."""

from collections.abc import Callable
from typing import Any

from parity.core.formats import FP32
from parity.core.values import (
    optional,
    parse_count,
    parse_number,
    parse_positive,
    parse_sizes,
    plain_characters,
)
from parity.ops.attention.case import FORMS, Attention, group_of
from parity.ops.matmul import MATMUL
from parity.ops.op import Settings


def _parse_mask(text: str) -> str:
    """The case refuses one that it does not know."""
    mask = "".join(plain_characters(text).lower().split())
    return "" if mask == "none" else mask


KEYS: dict[str, Callable[[str], Any]] = {
    "op": str.lower,
    **dict.fromkeys(("batch", "heads", "kv_heads", "queries", "keys"), parse_positive),
    **dict.fromkeys(("head_dim", "v_dim"), parse_positive),
    "mask": _parse_mask,
    "mask_shape": parse_sizes,
    "scale": parse_number,
    "form": optional("form", FORMS, "dense"),
    "offset": parse_count,
    "grad": optional("grad", (*"qkv", "all")),
    **{key: MATMUL.keys[key] for key in ("dtype", "layout", "inputs", "transpose")},
}


def make_cases(settings: Settings) -> list[Attention]:
    fields = {"dtype": FP32, "heads": 1, **settings, "op": "attention"}
    m, n, k = (fields.pop(key) for key in ("queries", "keys", "head_dim"))
    form, heads, grad = fields.get("form"), fields["heads"], fields.pop("grad", "")
    fields["group"] = group_of(heads, fields.pop("kv_heads", 1 if form == "expanded" else heads))
    fields |= {"samples": fields.pop("batch", 1), "out_dtype": fields["dtype"]}
    if "t" not in fields.setdefault("layout", "tt" if form == "fused" else "nn"):
        fields.pop("transpose", None)  # equal calls must get equal names
    cases = [Attention(m, n, k, **fields, grad=x) for x in ("qkv" if grad == "all" else [grad])]
    cases[0].check_size()
    return cases


def sweep_of(case: Attention) -> dict[str, Any]:
    sweep = {"op": case.op, "batch": case.samples, "heads": case.heads, **case.options}
    if sweep.pop("group", 0):
        sweep["kv_heads"] = case.kv_heads
    sweep |= {"queries": case.m, "keys": case.n, "head_dim": case.k, "dtype": case.dtype}
    return sweep if case.layout == "nn" else sweep | {"layout": case.layout}

"""Paddle's ops that are matmuls, as worker/paddle_recorder.py reads them."""

from __future__ import annotations

from functools import partial
from typing import Any

_FLAGS = {"a": "transpose_x", "b": "transpose_y"}


def _read(op: str, given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, list[int]]]:
    orders = {}
    for role, flag in _FLAGS.items():
        if given.get(flag) and (rank := given[role].ndim) > 1:
            orders[role] = [*range(rank - 2), rank - 1, rank - 2]
    scalars: dict[str, Any] = {key: float(given[key]) for key in ("alpha", "beta") if key in given}
    return {"op": op, **scalars}, orders


# Each one's function here, and its leading arguments.
_FUNCTIONS = {
    "matmul": ("matmul", "a b transpose_x transpose_y"),
    **dict.fromkeys(("mv", "dot", "mm_out_dtype", "__matmul__"), ("matmul", "a b")),
    "__rmatmul__": ("matmul", "b a"),
    **dict.fromkeys(("bmm", "bmm_out_dtype"), ("bmm", "a b")),
    **dict.fromkeys(("addmm", "addmm_", "addmm_out_dtype"), ("addmm", "c a b beta alpha")),
    **dict.fromkeys(("baddbmm", "baddbmm_", "baddbmm_out_dtype"), ("baddbmm", "c a b beta alpha")),
    **dict.fromkeys(("linear", "linear_v2"), ("linear", "a b c transpose_y")),
    "einsum": ("bmm", "operands equation"),
}
READERS = {name: (leading, partial(_read, op)) for name, (op, leading) in _FUNCTIONS.items()}

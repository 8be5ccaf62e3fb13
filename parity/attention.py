"""`parity.assert_attention`"""

import warnings
from collections.abc import Sequence

from parity.api import _number
from parity.core.errors import InputError, bad_choice
from parity.core.labels import Label
from parity.core.rows import VERDICTS
from parity.report.check import describe_failure, describe_weakness
from parity.store.tensors import as_mask, as_tensor
from parity.studies import check as audit
from parity.studies.given_attention import GivenAttention


def assert_attention(
    result: object,
    q: object,
    k: object,
    v: object,
    attn_mask: object = None,
    is_causal: bool = False,
    scale: float | None = None,
    allow: str = "rounding",
    grad_output: object = None,
    grads: Sequence[object] | None = None,
) -> None:
    """Raises AssertionError unless `result` is PyTorch's `scaled_dot_product_attention` of these.

    `grads` are dQ, dK and dV for `grad_output`; one that is None is not judged. `allow` is the
    worst verdict that passes. A pass on weak evidence, or of only some rows, gives a warning.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if allow not in VERDICTS:
        raise bad_choice("verdict to allow", str(allow), VERDICTS)
    if (grads is None) != (grad_output is None):
        raise InputError("grads and grad_output go together. Give both, or neither.")
    if grads is not None and not (isinstance(grads, Sequence) and len(grads) == 3):
        raise InputError("grads is (dq, dk, dv). Put None for one that is not to be judged.")
    operands = {role: as_tensor(x, role) for role, x in zip("qkv", (q, k, v), strict=True)}
    if attn_mask is not None:
        operands["mask"] = as_mask(attn_mask, "attn_mask")
    factor = None if scale is None else _number(scale, "scale")
    for grad, claimed in zip(("", *"qkv"), (result, *(grads or ())), strict=False):
        if grad and claimed is None:
            continue
        name = f"d{grad}" if grad else "result"
        flowing = {"g": as_tensor(grad_output, "grad_output")} if grad else {}
        results = {name: as_tensor(claimed, name)}
        given = GivenAttention(operands | flowing, results, bool(is_causal), factor, grad)
        checked = audit.check(audit.Request(given))
        (row,), _ = checked.rows
        if VERDICTS.index(row.verdict) > VERDICTS.index(allow):
            raise AssertionError(describe_failure(row, allow, checked.info.notes))
        if row.evidence == "weak":
            warnings.warn(describe_weakness(row), stacklevel=2)
        elif row.detail.label == Label.PARTLY_JUDGED:
            warnings.warn(f"{name} passed, but {row.detail.text}.", stacklevel=2)

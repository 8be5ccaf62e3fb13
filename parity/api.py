"""The Python functions. Bad input is a ValueError; a broken set-up, a RuntimeError."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.audit.loop import Options, run_config
from parity.core.arch import parse_arch
from parity.core.errors import InputError, bad_choice
from parity.core.formats import E2M1, FP64, Format, parse_format
from parity.core.labels import NOTHING_JUDGED, Label
from parity.core.rows import VERDICTS
from parity.ops import op_named
from parity.report import write_views
from parity.report.check import describe_failure, describe_weakness
from parity.report.hunt import write_hunt_views
from parity.runs import Run
from parity.store.tensors import as_mask, as_tensor
from parity.studies import check as audit
from parity.studies.given import Given
from parity.studies.given_attention import GivenAttention
from parity.studies.hunt import run as hunting
from parity.sweep import load_config
from parity.sweep.functions import name_of
from parity.sweep.selection import with_backends


def run(
    config: str | Path | Mapping[str, Any], out: str | Path | None = None, *, device: str = "auto"
) -> Run:
    """Audits a config: a path, a shipped name or a mapping. Nothing is written without `out`."""
    options = Options(device=device, save=out is not None, out=None if out is None else Path(out))
    finished = run_config(load_config(config), options)
    if finished.folder:
        write_views(finished)
    return Run.of(finished)


def hunt(
    subject: Callable[..., Any] | str | Path | Mapping[str, Any] | None = None,
    seconds: float = 60,
    seed: int | None = None,
    out: str | Path | None = None,
    *,
    device: str = "auto",
    op: str | Sequence[str] = (),
) -> Run:
    """Searches for wrong answers of a function, or of a config's backends.

    The run holds the smallest case of each fault. Nothing is written without `out`.
    """
    if callable(subject):
        subject = {"name": "hunt", "backends": {name_of(subject): subject}}
    config = with_backends(
        load_config({"name": "hunt"} if subject is None else subject, needs_cases=False)
    )
    config = config if seed is None else replace(config, seed=seed)
    folder = None if out is None else Path(out)
    ops = [op_named(name) for name in ([op] if isinstance(op, str) else op)]
    options = hunting.Options(seconds, (), device, folder is not None, folder, ops=ops)
    found = hunting.hunt(config, options)
    if folder:
        write_hunt_views(found)
    if found.interrupted and not found.faults:  # a run with no rows would read as a pass
        raise KeyboardInterrupt
    return Run.of(found.run)


def check(
    a: object,
    b: object,
    results: Mapping[str, object] | None = None,
    dtype: object = None,
    out_dtype: object = None,
    arch: str | None = None,
    explain: bool = False,
    *,
    addend: object = None,
    alpha: float = 1,
    beta: float = 1,
    b_dtype: object = None,
    scale_a: object = None,
    scale_b: object = None,
    zero_b: object = None,
    scale_out: object = None,
    offsets: object = None,
    activation: str | None = None,
) -> Run:
    """Audits arrays or tensors that should be `alpha * a @ b + beta * addend`.

    A quantised `b` stands for `(b - zero_b) * scale_b`, and a quantised `a` for `a * scale_a`.
    `activation` comes last, and an FP8 result is divided by `scale_out`. With `offsets`, each
    matrix of `b` multiplies one group of `a`'s rows.

    With no `results`, the usual backends compute it.
    """
    if not isinstance(results, Mapping | None):
        raise InputError('results maps names to arrays, as in results={"mine": c}.')
    given = _given(a, b, results or {}, dtype, b_dtype, out_dtype, alpha, beta, activation)
    tensors = _tensors(addend=addend, scale_a=scale_a, scale_b=scale_b, offsets=offsets)
    tensors |= _tensors(zero_b=zero_b, scale_out=scale_out)
    return Run.of(_check(replace(given, **tensors), arch, explain).run)


def assert_matmul(
    result: object,
    a: object,
    b: object,
    allow: str = "rounding",
    *,
    dtype: object = None,
    out_dtype: object = None,
    arch: str | None = None,
    explain: bool = False,
    addend: object = None,
    alpha: float = 1,
    beta: float = 1,
    b_dtype: object = None,
    scale_a: object = None,
    scale_b: object = None,
    zero_b: object = None,
    scale_out: object = None,
    offsets: object = None,
    activation: str | None = None,
) -> None:
    """Raises AssertionError unless `result` is the product that `check` describes.

    `allow` is the worst verdict that passes. A pass on weak evidence gives a warning.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    given = _given(a, b, {"result": result}, dtype, b_dtype, out_dtype, alpha, beta, activation)
    tensors = _tensors(addend=addend, scale_a=scale_a, scale_b=scale_b, offsets=offsets)
    tensors |= _tensors(zero_b=zero_b, scale_out=scale_out)
    _require(replace(given, **tensors), allow, arch, explain)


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
    *,
    dropout_p: float = 0.0,
    enable_gqa: bool = False,
) -> None:
    """Raises AssertionError unless `result` is PyTorch's `scaled_dot_product_attention` of these.

    `grads` are dQ, dK and dV for `grad_output`; one that is None is not judged. `allow` is the
    worst verdict that passes. A pass on weak evidence, or of only some rows, gives a warning.
    The last two are there so that a call's keywords can be pasted: the shapes tell the groups.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    if _number(dropout_p, "dropout_p"):
        raise InputError("dropout is random, so it cannot be judged. Call both with dropout_p=0.")
    if isinstance(is_causal, float) or isinstance(scale, bool):
        raise InputError("here dropout_p does not follow attn_mask. Name is_causal= and scale=.")
    if (grads is None) != (grad_output is None):
        raise InputError("grads and grad_output go together. Give both, or neither.")
    if grads is not None and not (isinstance(grads, Sequence) and len(grads) == 3):
        raise InputError("grads is (dq, dk, dv). Put None for one that is not to be judged.")
    if grads is not None and all(each is None for each in grads):
        raise InputError("all three grads are None. Call backward first, or leave grads out.")
    operands = {role: as_tensor(x, role) for role, x in zip("qkv", (q, k, v), strict=True)}
    if attn_mask is not None:
        operands["mask"] = as_mask(attn_mask, "attn_mask")
    factor, output = None if scale is None else _number(scale, "scale"), as_tensor(result, "result")
    forward = GivenAttention(operands, {"result": output}, bool(is_causal), factor)
    _require(forward, allow)
    operands = operands | ({"g": as_tensor(grad_output, "grad_output")} if grads else {})
    for role, operand, claimed in zip("qkv", (q, k, v), grads or (), strict=False):
        if claimed is not None:
            results = {f"d{role}": as_tensor(claimed, f"d{role}")}
            given = replace(forward, operands=operands, results=results, grad=role, output=output)
            _require(given, allow)
        elif getattr(operand, "requires_grad", False):
            warnings.warn(f"{role} requires a gradient, but d{role} is None.", stacklevel=2)


def _require(
    given: Given | GivenAttention, allow: str, arch: str | None = None, explain: bool = False
) -> None:
    __tracebackhide__ = True
    if allow not in VERDICTS:
        raise bad_choice("verdict to allow", str(allow), VERDICTS)
    checked = _check(given, arch, explain)
    (row,), _ = checked.rows
    if row.detail.label == NOTHING_JUDGED:
        raise InputError(
            f"nothing in {row.backend} can be judged: {row.detail.text}. Give each query an "
            "allowed key, or for dK and dV a zero row of grad_output."
        )
    if VERDICTS.index(row.verdict) > VERDICTS.index(allow):
        raise AssertionError(describe_failure(row, allow, checked.info.notes))
    if row.evidence == "weak":
        warnings.warn(describe_weakness(row), stacklevel=3)
    if row.detail.label == Label.PARTLY_JUDGED:
        warnings.warn(f"{row.backend} passed, but {row.detail.text}.", stacklevel=3)


def _check(given: Given | GivenAttention, arch: str | None, explain: bool) -> audit.Checked:
    return audit.check(audit.Request(given, parse_arch(str(arch)) if arch else None, explain))


def _given(
    a: object,
    b: object,
    results: Mapping[str, object],
    dtype: object,
    b_dtype: object,
    out_dtype: object,
    alpha: float,
    beta: float,
    activation: str | None,
) -> Given:
    saved = {str(name): as_tensor(value, str(name)) for name, value in results.items()}
    if len(saved) != len(results):
        raise InputError("two results have the same name. Rename one.")
    return Given(
        as_tensor(a, "a"),
        as_tensor(b, "b"),
        saved,
        dtype=_format(dtype) or _fp4_of(a),
        b_dtype=_format(b_dtype) or _fp4_of(b),
        out_dtype=_format(out_dtype),
        alpha=_number(alpha, "alpha"),
        beta=_number(beta, "beta"),
        activation=str(activation or "").lower(),
    )


def _tensors(**values: object) -> dict[str, Any]:
    return {name: as_tensor(value, name) for name, value in values.items() if value is not None}


def _fp4_of(array: object) -> Format | None:
    """PyTorch has no type for it, so its tensor would not tell."""
    return E2M1 if str(getattr(array, "dtype", "")) == "float4_e2m1fn" else None


def _number(value: float, name: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be one number, not {str(value)[:80]!r}.") from None


def _format(dtype: object) -> Format | None:
    """From a name, or from NumPy's, PyTorch's or Paddle's own type."""
    if dtype is float:
        return FP64
    return None if dtype is None else parse_format(getattr(dtype, "__name__", str(dtype)))

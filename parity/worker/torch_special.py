"""PyTorch's calls for int8, scales, groups and activations."""

from __future__ import annotations

from .spelling import Message, Special, kind_of_feature

# PyTorch's own checks say which sizes, layouts and formats each function takes on each device. An
# error with one of these phrases is such a check. Any other is a failure.
REFUSALS = {
    "sizes or strides": (
        "divisible by 16",
        "needs to be greater than",
        "multiple of 16",
        "aligned to 16 bytes",
        "Invalid strides/sizes",
    ),
    "this layout": ("row-major and column-major", "row_major", "col_major", "transposed"),
    "these formats": (
        "two Float8_e5m2",
        "Bias is not supported",
        "output types are supported",
        "to be Float32, BFloat16 or Float16",
        "to be Float8_e4m3",
        "output dtype must match",
        "not implemented for",
    ),
    "these scales": ("Invalid scaling configuration", "only supports per-tensor"),
    "fast_accum with these scales": ("doesn't support fast accum",),
    "this device": ("only supported on CUDA devices", "only supported in CUDA for SM90"),
    "this call in cuBLAS": ("CUBLAS_STATUS_NOT_SUPPORTED",),
}


def special_for(call: Message) -> Special:
    return _SPECIALS[kind_of_feature(call)]


def misaligned_groups(call: Message) -> str:
    """PyTorch checks this inside its GPU kernel, where a refusal would cost the CUDA context."""
    starts, a = call["features"]["offsets"][:-1], call["operands"]["a"]
    if call["dtype"] == "bfloat16" and a["transposed"] and any(start % 8 for start in starts):
        return "_grouped_mm takes a transposed A only in groups of multiples of 16 bytes"
    return ""


def _assigned(call: Message, function: str, *arguments: str) -> str:
    listed = ", ".join(filter(None, arguments))
    return f"{function}({listed}, out=out)" if call["out"] else f"result = {function}({listed})"


def _fp8_options(call: Message) -> list[str]:
    fast = "use_fast_accum=True" if call["features"]["fast_accum"] else ""
    return [f"out_dtype=torch.{call['out_dtype']}", fast]


def _scaled(call: Message, function: str) -> list[str]:
    blocks = call["features"]["scales"].split(":")
    # cuBLAS reads 1x128 scales with the lines adjacent, and 128x128 scales with k adjacent.
    by_columns = {"scale_a": blocks[0] == "1x128", "scale_b": blocks[-1] == "128x128"}
    steps = [f"{name} = {name}.T.contiguous().T" for name, yes in by_columns.items() if yes]
    bias = "bias=c" if "c" in call["operands"] else ""
    return [*steps, _assigned(call, function, "a, b, scale_a, scale_b", bias, *_fp8_options(call))]


def _scaled_groups(call: Message, function: str) -> list[str]:
    operands = "a, b, scale_a[:, 0], scale_b[:, 0], offs=offsets"
    return [_assigned(call, function, operands, *_fp8_options(call))]


def _activated(call: Message, function: str) -> list[str]:
    # It has one GELU: the tanh form on a GPU, and the erf form on a CPU.
    gelu = "" if call["features"]["activation"] == "relu" else "use_gelu=True"
    scalars = [f"{name}={value!r}" for name, value in call["scalars"].items()]
    return [_assigned(call, function, "c, a, b", *scalars, gelu)]


_SPECIALS = {
    "int8": Special(
        "_int_mm", ("out_dtype", "out="), lambda call, name: [_assigned(call, name, "a, b")]
    ),
    "scales": Special(
        "_scaled_mm",
        ("bias", "fast_accum", "out_dtype", "out="),
        _scaled,
        ("tensor", "row", "1x128", "1x128:128x128", "128x128:1x128"),
    ),
    "groups": Special(
        "_grouped_mm", (), lambda call, name: [_assigned(call, name, "a, b, offs=offsets")]
    ),
    "scaled groups": Special(
        "_scaled_grouped_mm", ("fast_accum", "out_dtype"), _scaled_groups, ("row",)
    ),
    "activation": Special(
        "_addmm_activation",
        ("bias", "addend other than a bias", "alpha or beta", "activation", "out="),
        _activated,
    ),
}

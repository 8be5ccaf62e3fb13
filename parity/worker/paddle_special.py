"""Paddle's calls for int8, scales, groups and activations. All need a GPU build.

Each starts from a and b as they are stored, and takes their transposes as flags.
"""

from __future__ import annotations

from .spelling import Message, Special, kind_of_feature

_FUSED = "incubate.nn.functional"


def special_for(call: Message) -> Special | None:
    kind = kind_of_feature(call)
    is_blockwise = kind == "scales" and "x" in call["features"]["scales"]
    return _SPECIALS.get("blocks" if is_blockwise else kind)


def lacks(call: Message) -> str:
    """What no build can do of this call, if anything."""
    special, operands, features = special_for(call), call["operands"], call["features"]
    if special is None:
        return "Paddle has no call for scaled groups"
    if lack := special.lacks(call):
        return lack
    if call["transpose"] not in (None, "", "flag"):
        return "this call takes transposes as flags only"
    if features["scales"] and _layout(call) != [False, True]:
        return "Paddle's FP8 calls take the layout nt only"
    if features["scales"] == "tensor" and call["out_dtype"] == "float32":
        return "fp8_fp8_half_gemm_fused gives 16 bits only"
    if "128x128" in features["scales"] and -(-operands["a"]["shape"][1] // 128) % 4:
        return "128x128 scales would need padding, unless K has a multiple of 4 blocks"
    if features["offsets"] and _layout(call)[0]:
        return "batched_gemm takes no transposed A"
    return ""


def _layout(call: Message) -> list[bool]:
    return [call["operands"][role]["transposed"] for role in "ab"]


def _int8(call: Message, function: str) -> list[str]:
    return ["result = {}(a, b, transpose_x={}, transpose_y={})".format(function, *_layout(call))]


def _per_tensor(call: Message, function: str) -> list[str]:
    options = "bias=c, " if "c" in call["operands"] else ""
    options += f"scale=scale_a.item() * scale_b.item(), output_dtype={call['out_dtype']!r}"
    return [f"result = {function}(a, b, transpose_y=True, {options})"]


def _per_block(call: Message, function: str) -> list[str]:
    blocks = call["features"]["scales"].split(":")
    a_lines, b_lines = blocks[0] == "1x128", blocks[-1] == "1x128"
    # cuBLAS reads 1x128 scales with the lines adjacent, and 128x128 scales with k adjacent.
    turned = {"scale_a": a_lines, "scale_b": not b_lines}
    steps = [f"{name} = {name}.T.contiguous()" for name, yes in turned.items() if yes]
    options = f"is_a_1d_scaled={a_lines}, is_b_1d_scaled={b_lines}"
    options += f", use_split_accumulator={not call['features']['fast_accum']}"
    operands = f"a, scale_a, b, scale_b, paddle.{call['out_dtype']}"
    return [*steps, f"result = {function}({operands}, {options})"]


def _grouped(call: Message, function: str) -> list[str]:
    ends = call["features"]["offsets"]
    sizes = [end - start for start, end in zip([0, *ends], ends)]  # noqa: B905 (Python 3.9)
    return [f"result = {function}(a, b, {sizes}, trans_rhs={_layout(call)[1]})"]


def _activated(call: Message, function: str) -> list[str]:
    # It has one GELU, which is cuBLAS's: the tanh form.
    name = "relu" if call["features"]["activation"] == "relu" else "gelu"
    flags = "trans_x={}, trans_y={}".format(*_layout(call))
    return [f"result = {function}(a, b, c, {flags}, activation={name!r})"]


_SPECIALS = {
    "int8": Special("matmul", ("batch or vector", "out_dtype"), _int8),
    "scales": Special(
        "linalg.fp8_fp8_half_gemm_fused", ("bias", "out_dtype"), _per_tensor, ("tensor",)
    ),
    "blocks": Special(
        f"{_FUSED}.fp8_gemm_blockwise",
        ("fast_accum", "out_dtype"),
        _per_block,
        ("1x128", "1x128:128x128", "128x128:1x128"),
    ),
    "groups": Special(f"{_FUSED}.batched_gemm", (), _grouped),
    "activation": Special(f"{_FUSED}.fused_linear_activation", ("bias", "activation"), _activated),
}

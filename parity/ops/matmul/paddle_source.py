"""Matmuls as Paddle's users write them."""

from parity.core.blocks import parse_scales
from parity.core.config import BackendSpec
from parity.core.formats import FP32, INT4
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.spelling import (
    UNFIT_SCALES,
    Special,
    function_name,
    has_matrices,
    invocation,
    kind_of_feature,
    widens,
)
from parity.ops.spelling import no_paddle_kernel, paddle_source, transposition, undo
from parity.worker.source import Refusal, Source

_FLAGS = {"a": "transpose_x=True", "b": "transpose_y=True"}
_FUSED = "incubate.nn.functional"
# In the errors of the checks that Paddle makes before it computes.
_CHECKS = ("(InvalidArgument)", "(Unimplemented)", "CUBLAS_STATUS_NOT_SUPPORTED", UNFIT_SCALES)
_REFUSED = Refusal("Paddle refuses this call", (), _CHECKS, quoted=True)
_OUT_DTYPE_REFUSED = Refusal("out_dtype refused", ("TypeError", "ValueError"), quoted=True)
# Not for a plain call, which every GPU must take. Error 15 is CUBLAS_STATUS_NOT_SUPPORTED.
_NO_GEMM = Refusal(
    "Paddle refuses these formats or sizes",
    phrases=("cuBLAS error: 15", "Unable to find suitable cuBLAS GEMM", "Unsupported data type"),
    quoted=True,
)


def takes_flags(case: Matmul) -> bool:
    return case.op == "matmul" and not widens(case)


def in_paddle(case: Matmul, spec: BackendSpec, device: str) -> Source:
    if case.reuse:
        return Source(declined="tensors are reused only in PyTorch and in functions")
    if not case.is_plain:
        return _special(case, spec, device)
    usual = "flag" if takes_flags(case) else "view"
    ways = {role: way for role in "ab" if (way := transposition(case, spec, role, usual))}
    flags = [_FLAGS[role] for role, way in ways.items() if way == "flag"]
    if flags and not takes_flags(case):
        return Source(declined="no transpose flag on this call")
    if widens(case) and case.op == "matmul" and not has_matrices(case):
        return Source(declined="out_dtype is for matrices only")
    views = [
        f"{role} = paddle.transpose({role}, {undo(case.roles[role].order)})"
        + (".contiguous()" if way == "copy" else "")
        for role, way in ways.items()
        if way != "flag"
    ]
    for name, tensor in (("c", case.roles.get("c")), ("out", case.out is True and case.output)):
        if tensor and tensor.order:
            views.append(f"{name} = paddle.transpose({name}, {undo(tensor.order)})")
    views += ["out = c"] * (case.out == "addend")
    return paddle_source(
        case,
        views,
        [invocation(case, "paddle", flags=flags)],
        function=function_name(case),
        keywords=["out"] * bool(case.out) + ["out_dtype"] * widens(case),
        own_kernel=_needs_own_kernel(case, bool(views)) if device == "cuda" else "",
        refusals=[
            no_paddle_kernel(case, device),
            *[_OUT_DTYPE_REFUSED, _NO_GEMM] * widens(case),
        ],
    )


def _needs_own_kernel(case: Matmul, has_views: bool) -> str:
    a, b = case.a_batch, case.b_batch
    needs = {
        "an addend": case.addend is not None,
        "an empty operand": 0 in (case.m, case.n, case.k, *a, *b),
        "a transposed view": has_views,
        "a strided operand": not _is_dense(case),
        "a partly broadcast batch": a and b and a != b,
        "a broadcast gradient": case.grad and (a != b or case.vector),
    }
    return next((need for need, applies in needs.items() if applies), "")


def _is_dense(case: Matmul) -> bool:
    return all(each.is_dense for each in (*case.roles.values(), case.output) if each)


def _special(case: Matmul, spec: BackendSpec, device: str) -> Source:
    """These functions need a GPU build. They take a and b as stored, and transposes as flags."""
    kind = kind_of_feature(case)
    if not (
        special := _SPECIALS.get("blocks" if kind == "scales" and "x" in case.scales else kind)
    ):
        return Source(declined=f"Paddle has no call for {kind}")
    if lack := special.lacks(case) or _lacks(case, spec, device):
        return Source(declined=lack)
    return Source(
        call=special.lines(case, f"paddle.{special.name}"),
        function=special.name,
        # Only cuBLAS has a part in a fused activation on dense operands.
        own_kernel="" if case.activation and _is_dense(case) else "this call",
        refusals=[no_paddle_kernel(case, device), _REFUSED, _NO_GEMM],
    )


def _falls_back_to_fp32(case: Matmul) -> bool:
    """Paddle's int8 GEMM needs K and the rows of both stored operands in multiples of 4."""
    rows = case.m if case.layout[0] == "t" else case.k, case.k if case.layout[1] == "t" else case.n
    return kind_of_feature(case) == "int8" and any(size % 4 for size in (case.k, *rows))


def _lacks(case: Matmul, spec: BackendSpec, device: str) -> str:
    if device == "cuda" and _falls_back_to_fp32(case):
        return "Paddle's int8 matmul falls back to fp32 unless sizes are multiples of 4"
    if (case.transpose or spec.transpose or "flag") != "flag":
        return "this call takes transposes as flags only"
    if case.scales and case.layout != "nt":
        return "Paddle's calls with scales take the layout nt only"
    if case.is_weight_only and (case.dtype == FP32 or case.k % 64 or case.n % 32):
        return "weight_only_linear takes 16 bits, K in multiples of 64, and N in multiples of 32"
    if case.scales == "tensor" and case.out_dtype == FP32:
        return "fp8_fp8_half_gemm_fused gives 16 bits only"
    if "128x128" in case.scales and -(-case.k // 128) % 4:
        return "128x128 scales would need padding, unless K has a multiple of 4 blocks"
    if case.groups and case.layout[0] == "t":
        return "batched_gemm takes no transposed A"
    return "" if device == "cuda" else "no scales, int8, groups or fused activation on cpu"


def _layout(case: Matmul) -> list[bool]:
    return [order == "t" for order in case.layout]


def _int8(case: Matmul, function: str) -> list[str]:
    return ["result = {}(a, b, transpose_x={}, transpose_y={})".format(function, *_layout(case))]


def _per_tensor(case: Matmul, function: str) -> list[str]:
    options = "bias=c, " if case.addend is not None else ""
    options += f"scale=scale_a.item() * scale_b.item(), output_dtype={case.out_dtype.long_name!r}"
    return [f"result = {function}(a, b, transpose_y=True, {options})"]


def _per_block(case: Matmul, function: str) -> list[str]:
    blocks = case.scales.split(":")
    a_lines, b_lines = blocks[0] == "1x128", blocks[-1] == "1x128"
    # cuBLAS reads 1x128 scales with the lines adjacent, and 128x128 scales with k adjacent.
    turned = {"scale_a": a_lines, "scale_b": not b_lines}
    steps = [f"{name} = {name}.T.contiguous()" for name, yes in turned.items() if yes]
    options = f"is_a_1d_scaled={a_lines}, is_b_1d_scaled={b_lines}"
    options += ", use_split_accumulator=True"
    operands = f"a, scale_a, b, scale_b, paddle.{case.out_dtype.long_name}"
    return [*steps, f"result = {function}({operands}, {options})"]


def packed_weights(case: Matmul) -> list[str]:
    """As `weight_quantize` lays out its codes for sm80 and later, which it cannot be given."""
    n, k, per_byte = case.n, case.k, 2 if case.b_dtype == INT4 else 1
    tiles = n // (2 * per_byte), 2 * per_byte, k // 64, 4 // per_byte, 2 * per_byte, 8
    return [
        f"codes = b.numpy().astype('int16') + {8 if case.b_dtype == INT4 else 128}",
        f"codes = codes.reshape{tiles}.transpose(0, 2, 1, 3, 5, 4).ravel()",
        *["codes = codes[::2] | codes[1::2] << 4"] * (case.b_dtype == INT4),
        f"weight = paddle.to_tensor(codes.astype('int8').reshape({n // per_byte}, {k}))",
    ]


def _weight_only(case: Matmul, function: str) -> list[str]:
    depth = parse_scales(case.scales)[1].depth
    check = [
        "if not paddle.equal_all(scales.astype('float32'), scale_b):",
        f"    raise ValueError({UNFIT_SCALES!r})",
    ]
    options = "bias=c, " * (case.addend is not None) + f"weight_scale=scales{'[0]' * (not depth)}"
    options += f", weight_dtype='{case.b_dtype}', group_size={depth or -1}"
    return [
        *packed_weights(case),
        "scales = scale_b.astype(a.dtype)",
        *check * bool(case.operands),
        f"result = {function}(a, weight, {options})",
    ]


def _grouped(case: Matmul, function: str) -> list[str]:
    return [f"result = {function}(a, b, {list(case.groups)}, trans_rhs={_layout(case)[1]})"]


def _activated(case: Matmul, function: str) -> list[str]:
    # It has one GELU, which is cuBLAS's: the tanh form.
    name = "relu" if case.activation == "relu" else "gelu"
    flags = "trans_x={}, trans_y={}".format(*_layout(case))
    return [f"result = {function}(a, b, c, {flags}, activation={name!r})"]


_SPECIALS = {
    "int8": Special("matmul", ("batch or vector", "out_dtype"), _int8),
    "scales": Special(
        "linalg.fp8_fp8_half_gemm_fused", ("bias", "out_dtype"), _per_tensor, ("tensor",)
    ),
    "blocks": Special(
        f"{_FUSED}.fp8_gemm_blockwise",
        ("out_dtype",),  # it has a flag for fast_accum, and ignores it
        _per_block,
        ("1x128", "1x128:128x128", "128x128:1x128"),
    ),
    **dict.fromkeys(
        ("int8 weights", "int4 weights"),
        Special("nn.quant.weight_only_linear", ("bias",), _weight_only, ("row", "1x64", "1x128")),
    ),
    "groups": Special(f"{_FUSED}.batched_gemm", (), _grouped),
    "activation": Special(f"{_FUSED}.fused_linear_activation", ("bias", "activation"), _activated),
}

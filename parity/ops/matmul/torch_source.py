"""Matmuls as PyTorch's users write them, and as a user's function is called."""

from parity.core.blocks import parse_scales
from parity.core.config import BackendSpec
from parity.core.formats import BF16, INT4
from parity.core.operand import is_companion
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.spelling import (
    UNFIT_SCALES,
    Special,
    assigned,
    invocation,
    kind_of_feature,
    scalars,
    widens,
)
from parity.ops.spelling import function_source, no_kernel, torch_source, transposition
from parity.worker.source import Refusal, Source

KEYWORDS = (
    *("c", "alpha", "beta", "out_dtype", "out"),
    *("scale_a", "scale_b", "zero_b", "scale_out", "offsets", "activation", "fast_accum"),
)
# PyTorch's own checks say which sizes, layouts and formats each function takes on each device. An
# error with one of these phrases is such a check. Any other is a failure.
_REFUSALS = {
    "sizes or strides": (
        "divisible by 16",
        "needs to be greater than",
        "multiple of 16",
        "aligned to 16 bytes",
        "Invalid strides/sizes",
        "to be divisible by qGroupSize",
        "to be dividable by",
        "isEvenDivisor",
        " be contiguous",
        "is_contiguous()",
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
        "A.dtype() == at::kBFloat16",
    ),
    "these scales": ("Invalid scaling configuration", "only supports per-tensor", UNFIT_SCALES),
    "fast_accum with these scales": ("doesn't support fast accum",),
    "this device": ("only supported on CUDA devices", "only supported in CUDA for SM90"),
    "this call in cuBLAS": ("CUBLAS_STATUS_NOT_SUPPORTED",),
}


def in_torch(case: Matmul, spec: BackendSpec, device: str) -> Source:
    if case.is_plain:
        # PyTorch's linear takes its weight as [N, K].
        call = [invocation(case, "torch", "b.T" if case.op == "linear" else "b")]
        lacking = no_kernel(case.dtype.long_name, device)
        if widens(case):
            lacking = no_kernel("out_dtype", device, "TypeError")
        return torch_source(case, _before(case, spec), call, refusals=[lacking])
    kind = kind_of_feature(case)
    if not (special := _SPECIALS.get(f"{kind} on {device}") or _SPECIALS.get(kind)):
        return Source(declined=f"PyTorch has no call for {kind}")
    refusals = [
        Refusal(f"{special.name} refuses {what}", (), phrases, quoted=True)
        for what, phrases in _REFUSALS.items()
    ]
    if "scale_out" in case.roles and case.scales != "tensor":
        label = "cuBLAS has no FP8 result with these scales"
        refusals.append(Refusal(label, (), ("CUBLAS_STATUS_INVALID_VALUE",)))
    return torch_source(
        case,
        _before(case, spec),
        special.lines(case, f"torch.{special.name}"),
        declined=special.lacks(case) or _unchecked(case, device),
        function=special.name,
        refusals=[*refusals, no_kernel(special.name, device)],
    )


def in_function(case: Matmul, spec: BackendSpec, device: str) -> Source:
    keywords = {
        "alpha": case.alpha != 1 and repr(case.alpha),
        "beta": case.beta != 1 and repr(case.beta),
        **{role: role for role in case.roles if role == "c" or is_companion(role)},
        "offsets": case.groups and "offsets",
        "activation": case.activation and repr(case.activation),
        "fast_accum": case.fast_accum,
        "out_dtype": widens(case) and f"torch.{case.out_dtype.long_name}",
        "out": case.out and "out",
    }
    return function_source(case, _before(case, spec), "ab", keywords)


def in_numpy(case: Matmul) -> str:
    if case.grad or not case.is_plain:
        return ""
    addend = "" if case.addend is None else f' + {case.beta} * given["c"]'
    return f'{case.alpha} * (given["a"] @ given["b"]){addend}'


def _before(case: Matmul, spec: BackendSpec) -> list[str]:
    # PyTorch has no flag of its own: it turns a view into cuBLAS's flag.
    steps = [
        f"{role} = {role}.mT" + (".contiguous()" if way == "copy" else "")
        for role in "ab"
        if (way := transposition(case, spec, role))
    ]
    steps += ["c = c.mT"] * (case.addend_layout == "t")
    steps += ["out = out.mT"] * (case.out_layout == "t") + ["out = c"] * (case.out == "addend")
    if case.groups:
        steps.append(f"offsets = torch.tensor({case.offsets}, dtype=torch.int32, device=a.device)")
    return steps


def _unchecked(case: Matmul, device: str) -> str:
    """What PyTorch cannot take, and cannot refuse before it computes."""
    if device != "cuda":
        return ""
    # Packing pads N, so the call cannot know it.
    if case.b_dtype == INT4 and (case.n % 8 or case.k % 32):
        return "_weight_int4pack_mm takes N in multiples of 8, and K in multiples of 32"
    # This is checked inside the kernel, where a refusal would cost the CUDA context.
    if case.dtype == BF16 and case.layout[0] == "t" and any(x % 8 for x in case.offsets[:-1]):
        return "_grouped_mm takes a transposed A only in groups of multiples of 16 bytes"
    return ""


def _fp8_options(case: Matmul) -> list[str]:
    fast = "use_fast_accum=True" if case.fast_accum else ""
    return [f"out_dtype=torch.{case.out_dtype.long_name}", fast]


def _scaled(case: Matmul, function: str) -> list[str]:
    blocks = case.scales.split(":")
    # cuBLAS reads 1x128 scales with the lines adjacent, and 128x128 scales with k adjacent.
    by_columns = {"scale_a": blocks[0] == "1x128", "scale_b": blocks[-1] == "128x128"}
    steps = [f"{name} = {name}.T.contiguous().T" for name, yes in by_columns.items() if yes]
    bias = "bias=c" if case.addend is not None else ""
    options = bias, "scale_result=scale_out" * ("scale_out" in case.roles), *_fp8_options(case)
    return [*steps, assigned(case, function, "a, b, scale_a, scale_b", *options)]


def _narrowed_scales(case: Matmul, wanted: str) -> list[str]:
    """Generated scales fit A's format. Stored ones are never rounded to make them fit."""
    check = [
        f"if not torch.allclose(scales.float(), {wanted}, 2**-22, 0, equal_nan=True):",
        f"    raise ValueError({UNFIT_SCALES!r})",
    ]
    return [f"scales = {wanted}.to(a.dtype)", *check * bool(case.operands)]


def _int8_weights(case: Matmul, function: str) -> list[str]:
    return [*_narrowed_scales(case, "scale_b[0]"), assigned(case, function, "a, b.T, scales")]


def _int4_weights(case: Matmul, function: str) -> list[str]:
    """It takes codes from 0 to 15, packed, and decodes them as (code - 8) * scale + offset."""
    offsets = "-zero_b * scale_b" if case.zero_points else "0 * scale_b"
    if function.endswith("cpu"):
        packed = "torch._convert_weight_to_int4pack_for_cpu(codes.int(), 2)"
    else:
        tiles = next((each for each in (8, 4) if case.k % (16 * each) == 0), 2)
        pairs = "codes[:, ::2] << 4 | codes[:, 1::2]"
        packed = f"torch._convert_weight_to_int4pack({pairs}, {tiles})"
    return [
        "codes = (b.T + 8).to(torch.uint8).contiguous()",
        *_narrowed_scales(case, f"torch.stack([scale_b, {offsets}], 2)"),
        assigned(case, function, "a", packed, f"{parse_scales(case.scales)[1].depth}, scales"),
    ]


def _scaled_groups(case: Matmul, function: str) -> list[str]:
    operands = "a, b, scale_a[:, 0], scale_b[:, 0], offs=offsets"
    return [assigned(case, function, operands, *_fp8_options(case))]


def _activated(case: Matmul, function: str) -> list[str]:
    # It has one GELU: the tanh form on a GPU, and the erf form on a CPU.
    gelu = "" if case.activation == "relu" else "use_gelu=True"
    return [assigned(case, function, "c, a, b", *scalars(case), gelu)]


_SPECIALS = {
    "int8": Special(
        "_int_mm", ("out_dtype", "out="), lambda case, name: [assigned(case, name, "a, b")]
    ),
    "scales": Special(
        "_scaled_mm",
        ("bias", "fast_accum", "out_dtype", "out=", "FP8 result"),
        _scaled,
        ("tensor", "row", "1x128", "1x128:128x128", "128x128:1x128"),
    ),
    "int8 weights": Special("_weight_int8pack_mm", (), _int8_weights, ("row",)),
    **{
        f"int4 weights on {device}": Special(
            name, ("zero points",), _int4_weights, ("1x32", "1x64", "1x128", "1x256")
        )
        for device, name in (
            ("cpu", "_weight_int4pack_mm_for_cpu"),
            ("cuda", "_weight_int4pack_mm"),
        )
    },
    "groups": Special(
        "_grouped_mm", (), lambda case, name: [assigned(case, name, "a, b, offs=offsets")]
    ),
    "groups of scaled FP8": Special(
        "_scaled_grouped_mm", ("fast_accum", "out_dtype"), _scaled_groups, ("row",)
    ),
    "activation": Special(
        "_addmm_activation",
        ("bias", "addend other than a bias", "alpha or beta", "activation", "out="),
        _activated,
    ),
}

"""PyTorch's ops that multiply matrices, and what their arguments mean."""

from __future__ import annotations

import re
from functools import partial
from typing import Any, NamedTuple

import torch

from .recorder import ALIGNMENT, Unrecordable
from .source import Message

Tensors = dict[str, torch.Tensor]

# What linear, matmul, einsum and their gradients come down to: each one's op here, and the roles
# of its leading arguments.
RECORDED = {
    **dict.fromkeys(("mm", "mv", "dot", "vdot", "_int_mm"), ("matmul", "ab")),
    "bmm": ("bmm", "ab"),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), ("addmm", "cab")),
    **dict.fromkeys(("baddbmm", "baddbmm_"), ("baddbmm", "cab")),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), ("scaled_mm", "ab")),
    **dict.fromkeys(
        ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), ("grouped_mm", "ab")
    ),
}
_RECORDED_OVERLOADS = ("", "out", "dtype", "dtype_out")
# The other products are known by the words in `library.op`, so that a new one is counted too.
_PRODUCT = re.compile(
    r"\..*(attention|attn|sdpa|fmha|transformer|rnn|lstm|gru(_|$)|conv(?!ert)|matmul|gemm|gemv"
    r"|linear|((?<!co)(?<!sy)mm|mv|dot)(_|\d|$))"
)
_NO_PRODUCT = re.compile(
    r"prepack$|prepack_|pack_(gemm|quantized)|_unpack(_|$)|quantize_weight|reorder|flatten_weight"
    r"|_search$|upsample|_thnn_fused"
)
# Why no case describes one. The first that fits applies.
_REASONS = {
    "fused attention": "attention|attn|sdpa|fmha|transformer",
    "a fused recurrent layer": "rnn|lstm|gru",
    "packed weights": r"quant|pack|^(onednn|sparse|mkl)\.|_linear_pointwise|mixed_dtypes|fbgemm",
    "a sparse or nested tensor": "sparse|spmm|spaddmm",
    "another op": "",
}
# These call other ops on some paths, as any op of an extension may.
_COMPOSED = re.compile(
    r"^(?!(aten|_?quantized|onednn|sparse|mkl\w*)\.)"
    r"|^aten\.(linear|_trilinear|_foreach_mm|(linear|matmul)_backward|quantized_(lstm|gru)"
    r"|_native_multi_head_attention|_transformer_encoder_layer_fwd)$"
)
# PyTorch lists these as made of other ops, but they call a library themselves.
_FALSE_COMPOSITES = re.compile(r"aten\.fbgemm_linear")
_USUAL_OUTPUTS = {
    "_int_mm": torch.int32,
    "_scaled_grouped_mm": torch.bfloat16,
    "_scaled_grouped_mm_v2": torch.bfloat16,
}
_TENSOR_AND_ROW_RECIPES = ([0], [1])  # as torch.nn.functional.ScalingType numbers them


class Op(NamedTuple):
    """One overload of an op that multiplies matrices."""

    name: str
    overload: Any
    reason: str  # why it is not recorded, if it is not
    shows_parts: bool  # it is counted only if it makes no call that is seen
    is_implicit: bool  # it runs in autograd's place, and gets no further


def op_named(qualified: str) -> Op | None:
    """From the dispatcher's `library::op.overload`. None if there is nothing to hook."""
    home, _, rest = qualified.partition("::")
    name, _, variant = rest.partition(".")
    full = f"{home}.{name}"
    if not _PRODUCT.search(full) or _NO_PRODUCT.search(full):
        return None
    overload = getattr(getattr(getattr(torch.ops, home), name, None), variant or "default", None)
    if overload is None or not any("Tensor" in str(x.type) for x in overload._schema.arguments):
        return None
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, qualified)
    is_implicit = has_kernel("CompositeImplicitAutograd")
    if has_kernel("BackendSelect") or (is_implicit and not _FALSE_COMPOSITES.match(full)):
        return None
    if home == "aten" and name in RECORDED and variant in _RECORDED_OVERLOADS:
        return Op(name, overload, "", False, False)
    reason = next(text for text, words in _REASONS.items() if re.search(words, full))
    return Op(name, overload, f"{reason} ({full})", bool(_COMPOSED.search(full)), is_implicit)


def read_call(name: str, given: dict[str, Any]) -> tuple[Message, Tensors]:
    """Its settings, and all that it reads, by role. Scales are turned as their operands are."""
    tensors = dict(zip(RECORDED[name][1], given.values()))  # noqa: B905
    a = tensors["a"]
    out_dtype = given.get("out_dtype") or _USUAL_OUTPUTS.get(name, a.dtype)
    if given.get("out") is not None and name.startswith("_scaled"):
        out_dtype = given["out"].dtype
    settings = {"op": RECORDED[name][0], "out": "out" in given, "out_dtype": _name(out_dtype)}
    settings.update({key: float(given[key].real) for key in ("alpha", "beta") if key in given})
    if name == "_addmm_activation":
        gelu = "gelu_tanh" if a.is_cuda else "gelu"
        settings["activation"] = gelu if given.get("use_gelu") else "relu"
    if given.get("bias") is not None:
        tensors["c"] = given["bias"].reshape(-1)
    if "scale_a" in given:
        tensors.update({f"scale_{role}": _scale(given, role, tensors[role]) for role in "ab"})
        settings["fast_accum"] = bool(given.get("use_fast_accum"))
    if settings["op"] == "grouped_mm":
        _read_groups(given.get("offs"), settings, tensors)
    return settings, tensors


def _scale(given: dict[str, Any], role: str, operand: torch.Tensor) -> torch.Tensor:
    scale, recipe = given[f"scale_{role}"], given.get(f"recipe_{role}")
    if given.get("scale_result") is not None or given.get("contraction_dim"):
        raise Unrecordable("scale_result or contraction_dim")
    if recipe is not None and list(recipe) in _TENSOR_AND_ROW_RECIPES:
        [scale] = scale
    # Block recipes, and scales of one byte, are padded and reordered for the hardware.
    if not isinstance(scale, torch.Tensor) or scale.dtype != torch.float32:
        raise Unrecordable("scales in the hardware's own order")
    if scale.numel() == 1:
        return scale.reshape(())
    return scale.unsqueeze(-1 if role == "a" else -2) if scale.ndim < operand.ndim else scale


def _read_groups(offsets: torch.Tensor | None, settings: Message, tensors: Tensors) -> None:
    if offsets is None:
        settings["op"] = "scaled_mm" if "scale_a" in tensors else "bmm"
        return
    if (tensors["a"].ndim, tensors["b"].ndim) != (2, 3):
        raise Unrecordable("groups along K or N")
    if offsets.is_meta:
        raise Unrecordable("offsets that cannot be read yet")
    check_readable(offsets)
    ends = offsets.tolist()
    settings["groups"] = [end - start for start, end in zip([0, *ends], ends)]  # noqa: B905
    for role in tensors.keys() & {"a", "scale_a"}:
        tensors[role] = in_groups(tensors[role], settings)


def check_readable(tensor: torch.Tensor) -> None:
    """A copy to the host would end a CUDA graph's capture with an error."""
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise Unrecordable("a CUDA graph")


def in_groups(rows: torch.Tensor, settings: Message) -> torch.Tensor:
    """Without the rows past the last group, which the call neither reads nor writes."""
    return rows[: sum(settings["groups"])] if "groups" in settings and rows.ndim else rows


def form_of(tensor: torch.Tensor) -> Message:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unrecordable("a sparse or nested tensor")
    return {
        "shape": list(tensor.shape),
        "dtype": _name(tensor.dtype),
        "strides": list(tensor.stride()),
        "offset": int(tensor.storage_offset()) % (ALIGNMENT // tensor.element_size()),
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

"""PyTorch's ops that multiply matrices, and what their arguments mean."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from .recorder import ALIGNMENT, Unrecordable
from .spelling import Message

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
_ATTENTION = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
# Ops that multiply matrices in a way that no case describes.
UNRECORDED = {
    **{name + way: "fused attention" for name in _ATTENTION for way in ("", "_backward")},
    **{
        f"_{kernel}_attention_{way}": "fused attention"
        for kernel in ("flash", "efficient", "cudnn")
        for way in ("forward", "backward")
    },
    **{
        name + way: "a fused recurrent layer"
        for name in ("mkldnn_rnn_layer", "_cudnn_rnn")
        for way in ("", "_backward")
    },
    **dict.fromkeys(
        ("_weight_int8pack_mm", "_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"),
        "packed weights",
    ),
    **dict.fromkeys(("_dyn_quant_matmul_4bit", "_mixed_dtypes_linear"), "packed weights"),
    **dict.fromkeys(("mkl._mkl_linear", "mkldnn._linear_pointwise"), "packed weights"),
    **{
        f"quantized.linear{fused}{way}": "packed weights"
        for fused in ("", "_relu")
        for way in ("", "_dynamic", "_dynamic_fp16")
    },
    **dict.fromkeys(("_sparse_addmm", "_cslt_sparse_mm"), "a sparse or nested tensor"),
    **dict.fromkeys(("addmv", "addmv_", "addbmm", "addbmm_", "mkldnn_linear"), "another op"),
    **dict.fromkeys(("convolution", "convolution_backward"), "another op"),
}
_USUAL_OUTPUTS = {
    "_int_mm": torch.int32,
    "_scaled_grouped_mm": torch.bfloat16,
    "_scaled_grouped_mm_v2": torch.bfloat16,
}
_TENSOR_AND_ROW_RECIPES = ([0], [1])  # as torch.nn.functional.ScalingType numbers them


def full_name(name: str) -> str:
    """With its library, which the tables leave out where it is ATen."""
    return name if "." in name else f"aten.{name}"


def operands_of(name: str, given: dict[str, Any]) -> Tensors:
    """By role. None are given while torch.compile traces on fake tensors: the real call follows."""
    tensors = dict(zip(RECORDED[name][1], given.values()))  # noqa: B905
    return {} if any(map(is_fake, tensors.values())) else tensors


def read_call(name: str, given: dict[str, Any]) -> tuple[Message, Tensors]:
    """Its settings, and all that it reads, by role. Scales are turned as their operands are."""
    tensors = operands_of(name, given)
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
    if offsets.is_meta or (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        raise Unrecordable("offsets that cannot be read yet")
    ends = offsets.tolist()
    settings["groups"] = [end - start for start, end in zip([0, *ends], ends)]  # noqa: B905
    for role in tensors.keys() & {"a", "scale_a"}:
        tensors[role] = in_groups(tensors[role], settings)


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

"""PyTorch's ops that are matmuls, as worker/torch_ops.py reads them."""

from __future__ import annotations

from typing import Any

import torch

Message = dict[str, Any]
Tensors = dict[str, torch.Tensor]

# What linear, matmul, einsum and their gradients come down to: each one's op here, and the roles
# of its leading arguments.
_FUNCTIONS = {
    **dict.fromkeys(("mm", "mv", "dot", "vdot", "_int_mm"), ("matmul", "ab")),
    "bmm": ("bmm", "ab"),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), ("addmm", "cab")),
    **dict.fromkeys(("baddbmm", "baddbmm_"), ("baddbmm", "cab")),
    **dict.fromkeys(("_scaled_mm", "_scaled_mm_v2"), ("scaled_mm", "ab")),
    **dict.fromkeys(
        ("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), ("grouped_mm", "ab")
    ),
}
_USUAL_OUTPUTS = {
    "_int_mm": torch.int32,
    "_scaled_grouped_mm": torch.bfloat16,
    "_scaled_grouped_mm_v2": torch.bfloat16,
}
_TENSOR_AND_ROW_RECIPES = ([0], [1])  # as torch.nn.functional.ScalingType numbers them


def _read(name: str, given: dict[str, Any]) -> list[tuple[Message, Tensors, Any]]:
    """Scales are turned as their operands are."""
    tensors = dict(zip(_FUNCTIONS[name][1], given.values()))  # noqa: B905
    a = tensors["a"]
    out_dtype = given.get("out_dtype") or _USUAL_OUTPUTS.get(name, a.dtype)
    if given.get("out") is not None and name.startswith("_scaled"):
        out_dtype = given["out"].dtype
    settings = {
        "op": _FUNCTIONS[name][0],
        "out": "out" in given,
        "out_dtype": str(out_dtype).split(".")[1],
    }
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
    return [(settings, tensors, lambda result: _in_groups(result, settings))]


def _scale(given: dict[str, Any], role: str, operand: torch.Tensor) -> torch.Tensor:
    scale, recipe = given[f"scale_{role}"], given.get(f"recipe_{role}")
    if given.get("scale_result") is not None or given.get("contraction_dim"):
        raise NotImplementedError("scale_result or contraction_dim")
    if recipe is not None and list(recipe) in _TENSOR_AND_ROW_RECIPES:
        [scale] = scale
    # Block recipes, and scales of one byte, are padded and reordered for the hardware.
    if not isinstance(scale, torch.Tensor) or scale.dtype != torch.float32:
        raise NotImplementedError("scales in the hardware's own order")
    if scale.numel() == 1:
        return scale.reshape(())
    return scale.unsqueeze(-1 if role == "a" else -2) if scale.ndim < operand.ndim else scale


def _read_groups(offsets: torch.Tensor | None, settings: Message, tensors: Tensors) -> None:
    if offsets is None:
        settings["op"] = "scaled_mm" if "scale_a" in tensors else "bmm"
        return
    if (tensors["a"].ndim, tensors["b"].ndim) != (2, 3):
        raise NotImplementedError("groups along K or N")
    if offsets.is_meta:
        raise NotImplementedError("offsets that cannot be read yet")
    if offsets.is_cuda and torch.cuda.is_current_stream_capturing():  # a copy would end that
        raise NotImplementedError("a CUDA graph")
    ends = offsets.tolist()
    settings["groups"] = [end - start for start, end in zip([0, *ends], ends)]  # noqa: B905
    for role in tensors.keys() & {"a", "scale_a"}:
        tensors[role] = _in_groups(tensors[role], settings)


def _in_groups(rows: torch.Tensor, settings: Message) -> torch.Tensor:
    """Without the rows past the last group, which the call neither reads nor writes."""
    return rows[: sum(settings["groups"])] if "groups" in settings and rows.ndim else rows


READERS = dict.fromkeys(_FUNCTIONS, _read)

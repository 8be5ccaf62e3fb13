"""PyTorch's ops that are matmuls, as worker/torch_ops.py reads them."""

from __future__ import annotations

from functools import lru_cache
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
        tensors.update(_scale_out(given, out_dtype))
        settings["fast_accum"] = bool(given.get("use_fast_accum"))
    if settings["op"] == "grouped_mm":
        _read_groups(given.get("offs"), settings, tensors)
    return [(settings, tensors, lambda result: _in_groups(result, settings))]


def _scale(given: dict[str, Any], role: str, operand: torch.Tensor) -> torch.Tensor:
    scale, recipe = given[f"scale_{role}"], given.get(f"recipe_{role}")
    if given.get("contraction_dim"):
        raise NotImplementedError("contraction_dim")
    if recipe is not None and list(recipe) in _TENSOR_AND_ROW_RECIPES:
        [scale] = scale
    # Block recipes, and scales of one byte, are padded and reordered for the hardware.
    if not isinstance(scale, torch.Tensor) or scale.dtype != torch.float32:
        raise NotImplementedError("scales in the hardware's own order")
    if scale.numel() == 1:
        return scale.reshape(())
    return scale.unsqueeze(-1 if role == "a" else -2) if scale.ndim < operand.ndim else scale


def _scale_out(given: dict[str, Any], out_dtype: torch.dtype) -> Tensors:
    scale = given.get("scale_result")
    if out_dtype.itemsize > 1:
        if scale is not None:
            raise NotImplementedError("scale_result beside a result that is not FP8")
        return {}
    return {"scale_out": torch.ones(()) if scale is None else scale.reshape(())}


def _read_int8_weights(name: str, given: dict[str, Any]) -> list[tuple[Message, Tensors, Any]]:
    a, weight, scales = given.values()
    tensors = {"a": a, "b": weight.T, "scale_b": scales.float()[None]}
    return [({"op": "scaled_mm"}, tensors, lambda result: result)]


def _read_int4_weights(name: str, given: dict[str, Any]) -> list[tuple[Message, Tensors, Any]]:
    """PyTorch decodes a code from 0 to 15 as (code - 8) * scale + offset."""
    a, packed, _, table = given.values()
    scales, offsets = table.float().unbind(2)
    n, k = table.shape[1], a.shape[1]
    if ((scales == 0) & (offsets != 0)).any():
        raise NotImplementedError("an offset beside a scale of 0")
    if 2 * packed.numel() * packed.element_size() != n * k:
        raise NotImplementedError("padded weights")
    codes = torch.empty(n * k, dtype=torch.int8, device=a.device)
    codes[_packing_order(n, k, 2 * packed.shape[-1], a.device)] = _nibbles(packed).char() - 8
    tensors = {"a": a, "b": codes.view(n, k).T, "scale_b": scales}
    if offsets.any():
        tensors["zero_b"] = (-offsets / scales).nan_to_num(0)
    return [({"op": "scaled_mm", "b_dtype": "int4"}, tensors, lambda result: result)]


@lru_cache(maxsize=4)
def _packing_order(n: int, k: int, tiles: int, device: torch.device) -> torch.Tensor:
    """The element in each packed place. It varies with the processor, so PyTorch packs indices."""
    indices = torch.arange(n * k, dtype=torch.int32, device=device).view(n, k)
    order = torch.zeros_like(indices).flatten()
    for shift in range(0, (n * k).bit_length(), 4):
        digits = indices >> shift & 15
        if device.type == "cpu":
            packed = torch._convert_weight_to_int4pack_for_cpu(digits, 2)
        else:
            pairs = (digits[:, ::2] << 4 | digits[:, 1::2]).byte()
            packed = torch._convert_weight_to_int4pack(pairs, tiles)
        order |= _nibbles(packed).int() << shift
    return order


def _nibbles(packed: torch.Tensor) -> torch.Tensor:
    pairs = packed.flatten().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], 1).flatten()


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


READERS = {
    **dict.fromkeys(_FUNCTIONS, _read),
    "_weight_int8pack_mm": _read_int8_weights,
    **dict.fromkeys(("_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"), _read_int4_weights),
}

"""PyTorch's ops that are attentions, as worker/torch_ops.py reads them."""

from __future__ import annotations

from operator import itemgetter
from typing import Any

import torch

# The kernels behind scaled_dot_product_attention, by the names that a backend's `attention:` takes.
# Its math kernel is made of matmuls, which are recorded as such.
_KERNELS = {
    "_scaled_dot_product_flash_attention": "flash",
    "_scaled_dot_product_flash_attention_for_cpu": "flash",
    "_scaled_dot_product_efficient_attention": "efficient",
    "_scaled_dot_product_cudnn_attention": "cudnn",
}


def _read(name: str, given: dict[str, Any]) -> list[tuple[dict[str, Any], dict[str, Any], Any]]:
    forward = name.removesuffix("_backward")
    tensors = {"q": given["query"], "k": given["key"], "v": given["value"]}
    if tensors["q"].is_nested:
        raise NotImplementedError("fused attention of nested tensors")
    call = {"op": "attention", "kernel": _KERNELS[forward], "scale": given.get("scale")}
    if given.get("dropout_p"):
        call["unjudged"] = "fused attention with dropout"
    elif tensors["q"].dtype == torch.float64:
        call["unjudged"] = "fused attention in fp64"
    if given.get("is_causal"):
        # FlashAttention's own mask ends at the bottom right.
        is_at_end = forward.endswith("flash_attention") and given["query"].size(2) != given[
            "key"
        ].size(2)
        call["mask"] = "causal_end" if is_at_end else "causal"
    if (mask := given.get("attn_bias", given.get("attn_mask"))) is not None:
        once = (slice(None if stride else 1) for stride in mask.stride())
        tensors["mask"] = mask[(*[None] * (4 - mask.ndim), *once)]
    if name == forward:
        return [(call, tensors, itemgetter(0))]
    tensors["g"] = next(iter(given.values()))
    wanted = given.get("grad_input_mask", [True] * 3)
    return [
        ({**call, "grad": role}, tensors, itemgetter(place))
        for place, role in enumerate("qkv")
        if wanted[place]
    ]


READERS = {f"{name}{way}": _read for name in _KERNELS for way in ("", "_backward")}

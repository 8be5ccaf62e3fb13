"""Paddle's functions that are attentions, as worker/paddle_attention.py reads them.

They choose a kernel or write the attention out, and take the length before the heads.
"""

from __future__ import annotations

from typing import Any


def _read(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`given` has all the function's arguments by name. This gives the settings and the tensors."""
    tensors = {"q": given["query"], "k": given["key"], "v": given["value"]}
    call = {"op": "attention", "scale": given.get("scale", given.get("softmax_scale"))}
    if given.get("is_causal", given.get("causal")):
        call["mask"] = "causal"
    if (mask := given.get("attn_mask")) is not None:
        tensors["mask"] = mask

    # Paddle's kernels differ on a 3-D mask, and on a causal one that is oblong or has another.
    # The newer function, which has `scale`, always starts a causal mask at the top left.
    is_oblong = tensors["q"].shape[1] != tensors["k"].shape[1] and "scale" not in given
    is_unclear = (
        (is_oblong or mask is not None) if "mask" in call else getattr(mask, "ndim", 0) == 3
    )
    drops = given.get("dropout_p", given.get("dropout")) and given.get("training", True)
    if is_unclear or drops or tensors["q"].element_size() == 8:
        call["unjudged"] = True
    return call, tensors


# By their paths in `paddle.nn.functional`.
READERS = {
    "scaled_dot_product_attention": ("", _read),
    "flash_attention.flash_attention": ("", _read),
}

"""PyTorch's ops that are convolutions, as worker/torch_ops.py reads them."""

from __future__ import annotations

from operator import itemgetter
from typing import Any


def _read(name: str, given: dict[str, Any]) -> list[tuple[dict[str, Any], dict[str, Any], Any]]:
    if given["transposed"]:
        raise NotImplementedError("a transposed convolution")
    settings = {key: list(map(int, given[key])) for key in ("stride", "padding", "dilation")}
    tensors = {"a": given["input"], "b": given["weight"]}
    call = {"op": "conv", "groups": given["groups"], "bias_length": len(tensors["b"]), **settings}
    if name != "convolution_backward":
        bias = {} if given["bias"] is None else {"c": given["bias"]}
        return [(call, {**tensors, **bias}, lambda result: result)]
    # The bias's gradient is a sum with no products, as it is for a linear layer.
    return [
        ({**call, "grad": role}, {**tensors, "g": given["grad_output"]}, itemgetter(place))
        for place, role in enumerate("ab")
        if given["output_mask"][place]
    ]


READERS = dict.fromkeys(("convolution", "_convolution", "convolution_backward"), _read)

"""Paddle's ops that are convolutions, as worker/paddle_recorder.py reads them.

Its conv1d calls conv2d with a height of 1, and a bias is added after the call.
"""

from __future__ import annotations

from typing import Any


def _read(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, list[int]]]:
    a, kernel = given["a"], given["b"].shape[2:]
    rank, is_last = len(kernel), given["data_format"].endswith("C")
    stride, padding, dilation = (list(given[key]) for key in ("stride", "padding", "dilation"))
    if given["algorithm"] == "VALID":
        padding = [0] * rank
    elif given["algorithm"] == "SAME":  # it ignores the dilation
        padding, dilation = [], [1]
        for length, taps, step in zip(a.shape[2 - is_last :], kernel, stride):  # noqa: B905
            total = max((length - 1) // step * step + taps - length, 0)
            padding += total // 2, total - total // 2
    if len(padding) == 2 * rank:  # before and after each axis
        if padding[::2] != padding[1::2]:
            raise NotImplementedError("a convolution with uneven padding")
        padding = padding[::2]
    call = {"op": "conv", "stride": stride, "padding": padding, "dilation": dilation}
    call.update(groups=given["groups"], bias_length=given["b"].shape[0])
    return call, {role: [0, rank + 1, *range(1, rank + 1)] for role in "ag" if is_last}


_LEADING = "a b stride padding algorithm {} data_format"
READERS = {
    "conv2d": (_LEADING.format("dilation groups"), _read),
    **dict.fromkeys(("conv3d", "depthwise_conv2d"), (_LEADING.format("groups dilation"), _read)),
}

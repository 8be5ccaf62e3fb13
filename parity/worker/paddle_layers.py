"""Follows Paddle's layers and optimizers in dynamic graph."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import numpy as np
import paddle

from .following import Follower
from .layers import Layers
from .recorder import Recorder, Seen, Unrecordable


class PaddleFollower(Follower):
    def __init__(self, recorder: Recorder, layers: Layers) -> None:
        super().__init__(recorder, layers, paddle.Tensor)

    def see(self, tensor: Any, shape: tuple[int, int], tokens: int) -> Seen:
        is_captured = tensor.place.is_gpu_place() and paddle.base.core.is_cuda_graph_capturing()
        if is_captured or not _is_plain(tensor):
            raise Unrecordable
        form = {"shape": [1, *shape], "dtype": str(tensor.dtype).rpartition(".")[2]}
        return Seen(
            {**form, "tokens": tokens}, np.ascontiguousarray(tensor.numpy()).reshape(1, *shape)
        )

    def parameters_of(self, module: Any) -> Iterable[tuple[str, Any]]:
        return [(name, x) for name, x in module._parameters.items() if _is_plain(x)]

    def add_hook(self, parameter: Any, hook: Callable[[Any], None]) -> Any:
        return None if parameter.stop_gradient else parameter.register_hook(hook)

    def widened(self, tensor: Any) -> Any:
        is_wide = tensor.element_size() >= 4
        return tensor.detach().clone() if is_wide else tensor.detach().astype("float32")

    def is_recomputing(self) -> bool:
        frame: Any = sys._getframe()
        while frame and frame.f_code.co_name != "backward":
            frame = frame.f_back
        return bool(frame) and frame.f_globals["__name__"].startswith("paddle.")


def _is_plain(tensor: Any) -> bool:
    return (
        isinstance(tensor, paddle.Tensor)
        and tensor._is_initialized()
        and tensor.is_dense()
        and not (tensor.is_dist() or tensor.is_complex())
    )


@contextmanager
def following(follower: PaddleFollower) -> Iterator[None]:
    def call(original: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        outer, outputs = (
            follower.attempt(follower.enter, module, {**dict(enumerate(args)), **kwargs}),
            None,
        )
        try:
            outputs = original(module, *args, **kwargs)
        finally:
            if outer is not None:
                follower.attempt(follower.leave, outer, module, outputs)
        return outputs

    def update(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        pairs = kwargs["params_grads"] if "params_grads" in kwargs else args[3]
        pairs = pairs["params"] if isinstance(pairs, dict) else pairs
        follower.attempt(follower.before_update, (x for x, _ in pairs if _is_plain(x)))
        result = original(*args, **kwargs)
        follower.attempt(follower.after_update)
        return result

    wrappers = {
        (paddle.nn.Layer, "__call__"): call,
        (paddle.optimizer.Optimizer, "_apply_optimize"): update,
    }
    with ExitStack() as stack:
        stack.callback(follower.close)
        stack.enter_context(follower.recorder.marking(follower.mark))
        for (owner, name), wrapper in wrappers.items():
            stack.enter_context(patch.object(owner, name, _around(getattr(owner, name), wrapper)))
        yield


def _around(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if paddle.in_dynamic_mode():
            return wrapper(original, *args, **kwargs)
        return original(*args, **kwargs)

    return wrapped

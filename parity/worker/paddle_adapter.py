"""PaddlePaddle in the worker. What a build can do is detected, never read from its version."""

from __future__ import annotations

import inspect
import os
from functools import cache, reduce

import paddle

from .adapter import Tensor
from .setups import paddle_setup
from .source import Message, Source, Unsupported, execute

_COMPATIBILITY_FLAGS = (
    "FLAGS_use_accuracy_compatible_kernel",
    "FLAGS_use_legacy_gemm",
    "FLAGS_use_legacy_linear",
)


class PaddleAdapter:
    leading_guard = 0  # not every build can view memory from an offset

    def __init__(self, device: str, settings: Message) -> None:
        if device == "cuda" and not paddle.is_compiled_with_cuda():
            raise RuntimeError(f"Paddle {paddle.__version__} is a CPU build")
        execute(paddle_setup(settings, device), {})
        self.device = device
        known = set(paddle.base.core.globals().keys())
        if unknown := sorted(set(settings["flags"]) - known):
            raise RuntimeError(f"Paddle {paddle.__version__} has no {unknown[0]}")
        self.flags = sorted({*_COMPATIBILITY_FLAGS, *settings["flags"]} & known)
        self.has_kernels = _launches_own_kernels()

    def describe(self) -> Message:
        settings = paddle.get_flags(self.flags) if self.flags else {}
        if self.device == "cuda":
            settings["own_kernels"] = self.has_kernels
        else:
            settings["threads"] = int(os.environ.get("OMP_NUM_THREADS", "1"))
        return {"version": paddle.__version__, "settings": settings}

    def empty(self, shape: list[int], dtype: str) -> Tensor:
        # A call in a format that the build lacks is refused later, when it has its own reply.
        return paddle.empty(shape, dtype if hasattr(paddle, dtype) else "uint8")

    def compute(self, call: Message, buffers: dict[str, Tensor]) -> Tensor:
        source = Source.of(call)
        if lack := _lacks(source.function, *source.keywords):
            raise Unsupported(lack)
        if source.own_kernel and not self.has_kernels:
            why = f"{source.own_kernel} needs one"
            raise Unsupported("this build has no kernels for this GPU", why)
        names = {role: _as_stored(buffers[role], form) for role, form in call["operands"].items()}
        names["paddle"] = paddle
        source.run(names)
        result = names["result"]
        return result if result.is_contiguous() else result.contiguous()

    def release_memory(self) -> None:
        if self.device == "cuda":
            paddle.device.cuda.empty_cache()


@cache
def _lacks(path: str, *keywords: str) -> str:
    """What this build lacks of the function at `path` and of these keywords, if anything."""
    name = path.rpartition(".")[2]
    try:
        function = reduce(getattr, path.split("."), paddle)
    except AttributeError:
        return f"this build has no {name}"
    for keyword in keywords:
        if keyword not in inspect.signature(function).parameters:
            return f"this build's {name} has no {keyword}"
    return ""


def _as_stored(flat: Tensor, form: Message) -> Tensor:
    shape, strides = list(form["shape"]), list(form["strides"])
    if 0 in shape:
        return paddle.empty(shape, flat.dtype)
    offset = form["offset"] * flat.element_size()  # Paddle counts it in bytes
    view = paddle.as_strided(flat, shape, strides, offset)
    if view.data_ptr() != flat.data_ptr() + offset:
        raise Unsupported("this build cannot view memory this way")
    return view.detach()


def _launches_own_kernels() -> bool:
    """A wheel built for other GPUs still calls cuBLAS, but its own kernels silently do nothing."""
    values = paddle.to_tensor([1.5, -2.25, 3.0], "float32")
    try:
        return bool((values + values).numpy().tolist() == [3.0, -4.5, 6.0])
    except (OSError, RuntimeError):
        return False


create = PaddleAdapter

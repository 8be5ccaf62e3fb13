"""PaddlePaddle in the worker. What a build can do is detected, never read from its version."""

from __future__ import annotations

import inspect
import math
import os
from functools import cache, reduce

import paddle

from . import paddle_call, paddle_special
from .adapter import Tensor, Unsupported
from .spelling import (
    CallFailed,
    Message,
    execute,
    execute_call,
    function_name,
    has_matrices,
    stored_geometry,
    widens,
)

_COMPATIBILITY_FLAGS = (
    "FLAGS_use_accuracy_compatible_kernel",
    "FLAGS_use_legacy_gemm",
    "FLAGS_use_legacy_linear",
)
# In the errors of the checks that Paddle makes before it computes.
_REFUSALS = ("(InvalidArgument)", "(Unimplemented)", "CUBLAS_STATUS_NOT_SUPPORTED")


class PaddleAdapter:
    def __init__(self, device: str, settings: Message) -> None:
        if device == "cuda" and not paddle.is_compiled_with_cuda():
            raise RuntimeError(f"Paddle {paddle.__version__} is a CPU build")
        execute(paddle_call.setup(settings, device), {})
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
        (self._check_special if call["features"] else self._check_supported)(call)
        names = {role: _as_stored(buffers[role], form) for role, form in call["operands"].items()}
        names.update(paddle=paddle, out=buffers.get("out"))
        try:
            execute_call(paddle_call.lines(call), names)
        except CallFailed as failure:
            error = failure.error
            if isinstance(error, NotImplementedError) or "is not registered" in str(error):
                raise Unsupported(f"no {call['dtype']} for this call on {self.device}") from None
            if call["features"]:
                if any(phrase in str(error) for phrase in _REFUSALS):
                    raise Unsupported("Paddle refuses this call", error) from None
            elif widens(call) and isinstance(error, (TypeError, ValueError)):
                raise Unsupported("out_dtype refused", error) from None
            raise
        result = names["result"]
        return result if result.is_contiguous() else result.contiguous()

    def _check_supported(self, call: Message) -> None:
        ways = paddle_call.transpositions(call)
        if "flag" in ways.values() and not paddle_call.takes_flags(call):
            raise Unsupported("no transpose flag on this call")
        if widens(call) and call["op"] == "matmul" and not has_matrices(call):
            raise Unsupported("out_dtype is for matrices only")
        if lack := _lacks(function_name(call), call["out"], widens(call)):
            raise Unsupported(lack)
        if not self.has_kernels and (need := _needs_own_kernels(call, ways)):
            raise Unsupported("this build has no kernels for this GPU", f"{need} needs one")

    def _check_special(self, call: Message) -> None:
        special = paddle_special.special_for(call)
        if lack := paddle_special.lacks(call):
            raise Unsupported(lack)
        assert special is not None
        if lack := _lacks(special.name, False, False):
            raise Unsupported(lack)
        if self.device != "cuda":
            raise Unsupported("no FP8, int8, groups or fused activation on cpu")
        # Only cuBLAS has a part in a fused activation on dense operands.
        is_dense = all(map(_is_dense, call["operands"].values()))
        if not self.has_kernels and not (call["features"]["activation"] and is_dense):
            raise Unsupported("this build has no kernels for this GPU", "this call needs one")

    def release_memory(self) -> None:
        if self.device == "cuda":
            paddle.device.cuda.empty_cache()


@cache
def _lacks(path: str, out: bool, out_dtype: bool) -> str:
    """What this build lacks of the function at `path` and of these keywords, if anything."""
    name = path.rpartition(".")[2]
    try:
        function = reduce(getattr, path.split("."), paddle)
    except AttributeError:
        return f"this build has no {name}"
    for keyword, needed in (("out", out), ("out_dtype", out_dtype)):
        if needed and keyword not in inspect.signature(function).parameters:
            return f"this build's {name} has no {keyword}"
    return ""


def _is_dense(form: Message) -> bool:
    shape, strides = stored_geometry(form)
    return bool(strides == [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _as_stored(flat: Tensor, form: Message) -> Tensor:
    shape, strides = stored_geometry(form)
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


def _needs_own_kernels(call: Message, ways: dict[str, str]) -> str:
    forms = call["operands"]
    a, b = forms["a"]["shape"], forms["b"]["shape"]
    needs = {
        "an addend": "c" in forms,
        "an empty operand": 0 in a + b,
        "a transposed view": {"view", "copy"} & set(ways.values()),
        "a strided operand": not all(map(_is_dense, forms.values())),
        "a partly broadcast batch": len(a) > 2 and len(b) > 2 and a[:-2] != b[:-2],
        "a broadcast gradient": call["grad"] and (a[:-2] != b[:-2] or 1 in (len(a), len(b))),
    }
    return next((need for need, applies in needs.items() if applies), "")


create = PaddleAdapter

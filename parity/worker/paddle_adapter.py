"""PaddlePaddle's own calls, as its users write them. Features are detected, never versions."""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable

import paddle

from .adapter import Message, Tensor, Unsupported, transposition

_OPS: dict[str, Callable[..., Tensor]] = {
    "matmul": lambda a, b, c, **options: paddle.matmul(a, b, **options),
    "bmm": lambda a, b, c, **options: paddle.bmm(a, b, **options),
    "addmm": lambda a, b, c, **options: paddle.addmm(c, a, b, **options),
    "baddbmm": lambda a, b, c, **options: paddle.baddbmm(c, a, b, **options),
    "linear": lambda a, b, c, **options: paddle.nn.functional.linear(a, b, c, **options),
}
_TRANSPOSE_FLAGS = {"a": "transpose_x", "b": "transpose_y"}
_COMPATIBILITY_FLAGS = (
    "FLAGS_use_accuracy_compatible_kernel",
    "FLAGS_use_legacy_gemm",
    "FLAGS_use_legacy_linear",
)


class PaddleAdapter:
    def __init__(self, device: str, settings: Message) -> None:
        if device == "cuda" and not paddle.is_compiled_with_cuda():
            raise RuntimeError(f"Paddle {paddle.__version__} is a CPU build")
        paddle.set_device("gpu:0" if device == "cuda" else "cpu")
        self.device = device
        known = set(paddle.base.core.globals().keys())
        if unknown := sorted(set(settings["flags"]) - known):
            raise RuntimeError(f"Paddle {paddle.__version__} has no {unknown[0]}")
        self.flags = sorted({*_COMPATIBILITY_FLAGS, *settings["flags"]} & known)
        if settings["tf32"]:
            os.environ.pop("NVIDIA_TF32_OVERRIDE", None)  # one release sets it to 0 on import
            paddle.base.core.set_cublas_switch(True)
            paddle.set_flags(dict.fromkeys({"FLAGS_cublas_allow_tf32"} & known, True))
        if settings["threads"]:
            paddle.base.core.set_num_threads(settings["threads"])
        self.has_kernels = _launches_own_kernels()

    def describe(self) -> Message:
        settings = paddle.get_flags(self.flags) if self.flags else {}
        if self.device == "cuda":
            settings["own_kernels"] = self.has_kernels
        else:
            settings["threads"] = int(os.environ.get("OMP_NUM_THREADS", "1"))
        return {"version": paddle.__version__, "settings": settings}

    def empty(self, shape: list[int], dtype: str) -> Tensor:
        return paddle.empty(shape, dtype)

    def compute(self, request: Message, buffers: dict[str, Tensor]) -> Tensor:
        widens = request["out_dtype"] != request["dtype"]
        has_flags = request["op"] == "matmul" and not widens
        ways = {
            role: transposition(request, role, "flag" if has_flags else "view")
            for role in request["operands"]
        }
        if "flag" in ways.values() and not has_flags:
            raise Unsupported("no transpose flag on this call")
        options = dict(request["scalars"])
        options.update({_TRANSPOSE_FLAGS[role]: True for role in ways if ways[role] == "flag"})
        if "out" in buffers:
            options["out"] = buffers["out"]
        if widens:
            options["out_dtype"] = getattr(paddle, request["out_dtype"])
        function = _function(request, options)
        if not self.has_kernels and (need := _needs_own_kernels(request, ways)):
            raise Unsupported(f"this build has no kernels for this GPU: {need} needs one")

        forms = request["operands"]
        stored = {role: _as_stored(buffers[role], form) for role, form in forms.items()}
        if grad := request["grad"]:
            stored[grad].stop_gradient = False
        try:
            given = {role: _as_given(stored[role], ways[role]) for role in stored}
            result = function(given["a"], given["b"], given.get("c"), **options)
            if grad:
                (result,) = paddle.grad([result], [stored[grad]], [given["g"]])
        except Exception as error:
            if isinstance(error, NotImplementedError) or "is not registered" in str(error):
                raise Unsupported(f"no {request['dtype']} for this call on {self.device}") from None
            if widens and isinstance(error, (TypeError, ValueError)):
                raise Unsupported(f"out_dtype refused: {error}") from None
            raise
        if grad and ways[grad]:  # it comes back as its operand is stored
            return paddle.to_tensor(result.numpy().swapaxes(-1, -2).copy())
        return _contiguous(buffers.get("out", result))

    def release_memory(self) -> None:
        if self.device == "cuda":
            paddle.device.cuda.empty_cache()


def _function(request: Message, options: Message) -> Callable[..., Tensor]:
    op, function = request["op"], _OPS[request["op"]]
    owner = paddle.nn.functional if op == "linear" else paddle
    if "out_dtype" in options and op == "matmul":
        if any(len(request["operands"][role]["shape"]) != 2 for role in "ab"):
            raise Unsupported("out_dtype is for matrices only")
        op, function = "mm", lambda a, b, c, **options: paddle.mm(a, b, **options)
    if not hasattr(owner, op):
        raise Unsupported(f"this build has no {op}")
    for keyword in options.keys() & {"out", "out_dtype"}:
        if keyword not in inspect.signature(getattr(owner, op)).parameters:
            raise Unsupported(f"this build's {op} has no {keyword}")
    return function


def _stored_geometry(form: Message) -> tuple[list[int], list[int]]:
    shape, strides = form["shape"], form["strides"]
    return (_swap(shape), _swap(strides)) if form["transposed"] else (shape, strides)


def _swap(axes: list[int]) -> list[int]:
    return [*axes[:-2], axes[-1], axes[-2]]


def _is_dense(form: Message) -> bool:
    shape, strides = _stored_geometry(form)
    return bool(strides == [math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def _as_stored(flat: Tensor, form: Message) -> Tensor:
    shape, strides = _stored_geometry(form)
    if 0 in shape:
        return paddle.empty(shape, flat.dtype)
    offset = form["offset"] * flat.element_size()  # Paddle counts it in bytes
    view = paddle.as_strided(flat, shape, strides, offset)
    if view.data_ptr() != flat.data_ptr() + offset:
        raise Unsupported("this build cannot view memory this way")
    return view.detach()


def _as_given(stored: Tensor, way: str) -> Tensor:
    if way in ("", "flag"):
        return stored
    view = paddle.transpose(stored, _swap(list(range(stored.ndim))))
    return _contiguous(view) if way == "copy" else view


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() else tensor.contiguous()


def _launches_own_kernels() -> bool:
    """A wheel built for other GPUs still calls cuBLAS, but its own kernels silently do nothing."""
    values = paddle.to_tensor([1.5, -2.25, 3.0], "float32")
    try:
        return bool((values + values).numpy().tolist() == [3.0, -4.5, 6.0])
    except (OSError, RuntimeError):
        return False


def _needs_own_kernels(request: Message, ways: dict[str, str]) -> str:
    forms = request["operands"]
    a, b = forms["a"]["shape"], forms["b"]["shape"]
    needs = {
        "an addend": "c" in forms,
        "an empty operand": 0 in a + b,
        "a transposed view": {"view", "copy"} & set(ways.values()),
        "a strided operand": not all(map(_is_dense, forms.values())),
        "a broadcast gradient": request["grad"] and (a[:-2] != b[:-2] or 1 in (len(a), len(b))),
    }
    return next((need for need, applies in needs.items() if applies), "")


create = PaddleAdapter

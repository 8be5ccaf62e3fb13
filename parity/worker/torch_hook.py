"""Sees every matmul that PyTorch makes, in any thread, and describes it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .recorder import ALIGNMENT, Unrecordable
from .spelling import Message

# The ATen ops that linear, matmul, einsum and their gradients come down to: each one's op here,
# and the roles of its leading arguments.
_RECORDED = {
    **dict.fromkeys(("mm", "mv", "dot"), ("matmul", "ab")),
    "bmm": ("bmm", "ab"),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), ("addmm", "cab")),
    **dict.fromkeys(("baddbmm", "baddbmm_"), ("baddbmm", "cab")),
}
_ATTENTION = (
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
)
# Ops that multiply matrices in a way that no case describes.
UNRECORDED = {
    **{name + way: "fused attention" for name in _ATTENTION for way in ("", "_backward")},
    **{
        name + way: "a fused recurrent layer"
        for name in ("mkldnn_rnn_layer", "_cudnn_rnn")
        for way in ("", "_backward")
    },
    **dict.fromkeys(("_int_mm", "_scaled_mm"), "a quantised matmul"),
    **dict.fromkeys(("addmv", "addmv_", "addbmm", "addbmm_", "_grouped_mm"), "another op"),
    **dict.fromkeys(("convolution", "convolution_backward"), "another op"),
}


@contextmanager
def intercept(record: Callable[..., Any]) -> Iterator[None]:
    """Calls `record(name, args, kwargs, call)` in place of each op. `call()` gives its result.

    It hooks the dispatcher just above the device's kernels, below autograd and autocast. A
    function mode would turn off attention's fast path, and so change the model's bits. A dispatch
    mode would miss other threads, and the matmuls inside fused layers.
    """
    key = torch._C.DispatchKey.BackendSelect
    thread = threading.local()

    def kernel(name: str, overload: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(overload.redispatch, keys.remove(key), *args, **kwargs)
        if getattr(thread, "inside", False):  # one kernel made of others is still one call
            return call()
        thread.inside = True
        try:
            return record(name, args, kwargs, call)
        finally:
            thread.inside = False

    untraced = torch.compiler.disable(kernel)
    library = torch.library.Library("aten", "IMPL")
    try:
        for name in (*_RECORDED, *UNRECORDED):
            for variant in ("default", "out", "dtype", "dtype_out"):
                # Not every release has every op.
                if overload := getattr(getattr(torch.ops.aten, name, None), variant, None):
                    hook = partial(untraced, name, overload)
                    library.impl(overload, hook, key.name, with_keyset=True)
        yield
    finally:
        library._destroy()


def operands_of(name: str, args: Any) -> dict[str, torch.Tensor]:
    """By role. None are given while torch.compile traces on fake tensors: the real call follows."""
    tensors = {role: args[place] for place, role in enumerate(_RECORDED[name][1])}
    is_real = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors.values())
    return tensors if is_real else {}


def settings_of(name: str, args: Any, kwargs: Any) -> Message:
    op, roles = _RECORDED[name]
    settings = {"op": op, "out": "out" in kwargs}
    settings.update({key: float(kwargs[key].real) for key in ("alpha", "beta") if key in kwargs})
    if len(args) > len(roles):
        settings["out_dtype"] = _name(args[len(roles)])
    return settings


def form_of(tensor: torch.Tensor) -> Message:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise Unrecordable("a sparse or nested tensor")
    return {
        "shape": list(tensor.shape),
        "dtype": _name(tensor.dtype),
        "strides": list(tensor.stride()),
        "offset": int(tensor.storage_offset()) % (ALIGNMENT // tensor.element_size()),
    }


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")

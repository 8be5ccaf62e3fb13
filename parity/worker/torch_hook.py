"""Sees every matmul that PyTorch makes, in any thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from .torch_ops import RECORDED, UNRECORDED, full_name


@contextmanager
def intercept(record: Callable[..., Any]) -> Iterator[None]:
    """Calls `record(name, given, call)` in place of each op.

    `given` has the op's arguments by name, and `call()` gives its result.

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
            names = (each.name for each in overload._schema.arguments)
            return record(name, {**dict(zip(names, args)), **kwargs}, call)  # noqa: B905
        finally:
            thread.inside = False

    untraced = torch.compiler.disable(kernel)
    libraries: dict[str, Any] = {}
    try:
        for name in (*RECORDED, *UNRECORDED):
            home, _, op = full_name(name).partition(".")
            if home not in libraries:
                libraries[home] = torch.library.Library(home, "IMPL")
            for variant in ("default", "out", "dtype", "dtype_out"):
                # Not every release has every op.
                if overload := getattr(getattr(getattr(torch.ops, home), op, None), variant, None):
                    hook = partial(untraced, name, overload)
                    libraries[home].impl(overload, hook, key.name, with_keyset=True)
        yield
    finally:
        for library in libraries.values():
            library._destroy()

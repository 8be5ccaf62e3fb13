"""Sees every matmul that PyTorch makes, in any thread."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake

from .patching import once_imported
from .recorder import Watcher
from .torch_ops import Op, op_named

_ABOVE_KERNELS = torch._C.DispatchKey.BackendSelect
_AUTOGRAD = torch._C.DispatchKey.AutogradCPU


@contextmanager
def intercept(watcher: Watcher, record: Callable[..., Any]) -> Iterator[None]:
    """Calls `record(name, given, call)` in place of each recorded op. Other products are counted.

    `given` has the op's arguments by name, and `call()` gives its result.

    It hooks the dispatcher just above the device's kernels, below autograd and autocast. A
    function mode would turn off attention's fast path, and so change the model's bits. A dispatch
    mode would miss other threads, and the matmuls inside fused layers.
    """
    hooks = _Hooks(watcher, record)
    try:
        with once_imported("torch._dynamo", hooks.hide_from_dynamo):
            hooks.cover_new_ops()
            yield
    finally:
        hooks.remove()


@contextmanager
def unobserved() -> Iterator[None]:
    """Keeps the reading of a tensor from the program's modes and transforms, and from the hooks."""
    was_inside, _thread.inside = _thread.inside, True
    try:
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # noqa: SIM117
            with torch._C._DisableFuncTorch():
                yield
    finally:
        _thread.inside = was_inside


class _Thread(threading.local):
    inside = False  # one kernel made of others is still one call
    calls = 0


_thread = _Thread()


class _Hooks:
    def __init__(self, watcher: Watcher, record: Callable[..., Any]) -> None:
        self._watcher, self._record = watcher, record
        self._lock = threading.RLock()
        self._libraries: dict[str, Any] = {}
        self._known: set[str] = set()
        self._modules = 0
        self._is_open = True
        self._run: Callable[..., Any] = self._observe

    def cover_new_ops(self) -> None:
        """An extension adds its ops as it is imported."""
        with self._lock:
            if not self._is_open or self._modules == len(sys.modules):
                return
            self._modules = len(sys.modules)
            new = set(torch._C._dispatch_get_all_op_names()) - self._known
            self._known |= new
            for op in filter(None, map(op_named, sorted(new))):
                home = op.overload.namespace
                if home not in self._libraries:
                    self._libraries[home] = torch.library.Library(home, "IMPL")
                for key in (_ABOVE_KERNELS, _AUTOGRAD) if op.is_implicit else (_ABOVE_KERNELS,):
                    hook = partial(self._kernel, op, key)
                    self._libraries[home].impl(op.overload, hook, key.name, with_keyset=True)

    def remove(self) -> None:
        with self._lock:
            self._is_open = False
            for library in self._libraries.values():
                library._destroy()

    def hide_from_dynamo(self, dynamo: Any) -> AbstractContextManager[None]:
        """Or torch.compile would compile the recorder along with the program."""
        dynamo.eval_frame.skip_code(self._kernel.__code__)
        self._run = _disable_dynamo(partial(self._observe))  # it sets an attribute
        return nullcontext()

    def _kernel(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def _observe(self, op: Op, key: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(op.overload.redispatch, keys.remove(key), *args, **kwargs)
        thread = _thread
        if thread.inside or not self._watcher.is_watching or is_rehearsal(args):
            return call()
        self.cover_new_ops()
        thread.calls = calls = thread.calls + 1
        thread.inside = not op.shows_parts
        try:
            if not op.reason:
                names = (each.name for each in op.overload._schema.arguments)
                return self._record(op.name, {**dict(zip(names, args)), **kwargs}, call)  # noqa: B905
            result = call()
            if thread.calls == calls:
                self._watcher.leave_out(op.reason)
            return result
        finally:
            thread.inside = False


def is_rehearsal(arguments: tuple[Any, ...]) -> bool:
    """Whether a compiler makes the call, to learn its shape or to time it. The real one follows."""
    with torch._C.DisableTorchFunction():
        return TracingContext.try_get() is not None or any(map(is_fake, arguments))

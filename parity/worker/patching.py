"""Changes a module once the program has imported it, and takes the change back."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any
from unittest.mock import patch

Change = Callable[[ModuleType], AbstractContextManager[Any]]
Function = Callable[..., Any]


class _Importer:
    def __init__(self, name: str, imported: Callable[[ModuleType], None]) -> None:
        self._name, self._imported = name, imported
        self._is_finding = False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            loader, execute = spec.loader, spec.loader.exec_module

            def execute_and_tell(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve a whole archive
                    self._imported(module)

            loader.exec_module = execute_and_tell  # type: ignore[method-assign]
        return spec


@contextmanager
def once_imported(name: str, change: Change) -> Iterator[None]:
    """Waits for the program's own import, since it may first set variables for the module."""
    with ExitStack() as stack:
        if module := sys.modules.get(name):
            stack.enter_context(change(module))
        else:
            importer = _Importer(name, lambda module: stack.enter_context(change(module)))
            sys.meta_path.insert(0, importer)
            stack.callback(_withdraw, importer)
        yield


def _withdraw(importer: _Importer) -> None:
    # The program may have put back an earlier list, and at exit there is none.
    if importer in (sys.meta_path or ()):
        sys.meta_path.remove(importer)


@contextmanager
def announcing(listeners: Mapping[str, Function]) -> Iterator[None]:
    """Before each function, named as `module:Class.function`, its listener gets its arguments."""
    with ExitStack() as stack:
        for target, listener in listeners.items():
            module, _, path = target.partition(":")
            stack.enter_context(once_imported(module, partial(_announce, path, listener)))
        yield


def _announce(path: str, listener: Function, module: ModuleType) -> AbstractContextManager[Any]:
    group, _, name = path.rpartition(".")
    owner = getattr(module, group, None) if group else module
    if owner is None or (function := getattr(owner, name, None)) is None:
        return nullcontext()  # not every release has it

    @wraps(function)
    def announced(*args: Any, **kwargs: Any) -> Any:
        listener(*args, **kwargs)
        return function(*args, **kwargs)

    return patch.object(owner, name, announced)

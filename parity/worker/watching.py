"""Attaches the recorders to the frameworks that a program imports, and runs a script under them."""

from __future__ import annotations

import importlib
import importlib.util
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .recorder import Recorder

_FRAMEWORKS = ("torch", "paddle")  # each has a <name>_recorder.py


class _Importer:
    """Waits for the program's own imports, since it may set variables that they read."""

    def __init__(self, attach: Callable[[str], None]) -> None:
        self._attach = attach
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        if name not in _FRAMEWORKS or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_attach(module: ModuleType) -> None:
                execute(module)
                self._attach(name)

            spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


@contextmanager
def watching(recorder: Callable[[], Recorder]) -> Iterator[None]:
    with ExitStack() as stack:

        def attach(framework: str) -> None:
            module = importlib.import_module(f".{framework}_recorder", __package__)
            stack.enter_context(module.watch(recorder()))

        for framework in _FRAMEWORKS:
            if framework in sys.modules:
                attach(framework)
        importer = _Importer(attach)
        sys.meta_path.insert(0, importer)
        stack.callback(sys.meta_path.remove, importer)
        yield


_until_exit = ExitStack()  # a script's threads may outlive its last line


def run_script(descriptor: str, *arguments: str) -> None:
    """As `python SCRIPT ARG...` does."""
    channel = socket.socket(fileno=int(descriptor))
    # The trace ends when the socket closes, so no child may keep it open.
    channel.set_inheritable(False)
    os.register_at_fork(after_in_child=channel.close)

    @cache
    def recorder() -> Recorder:
        from .recorder import Recorder  # not before the script, for it imports NumPy

        return Recorder(channel)

    _until_exit.enter_context(watching(recorder))

    script = Path(arguments[0]).absolute()
    sys.argv[:] = arguments
    sys.path.insert(0, str(script.resolve().parent))
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__, main.__loader__ = str(script), SourceFileLoader("__main__", str(script))
    try:
        exec(compile(script.read_bytes(), script, "exec", dont_inherit=True), vars(main))
    except Exception as error:
        own = error.__traceback__ and error.__traceback__.tb_next  # without this frame
        sys.excepthook(type(error), error.with_traceback(own), own)
        sys.exit(1)

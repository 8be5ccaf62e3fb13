"""Attaches the recorders to the frameworks that a program imports, and runs a script under them."""

from __future__ import annotations

import atexit
import fcntl
import importlib
import os
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib.machinery import SourceFileLoader
from pathlib import Path
from select import POLLIN, poll
from types import ModuleType

from .patching import once_imported
from .recorder import Recorder
from .unseen import counting_unseen

_FRAMEWORKS = ("torch", "paddle")  # each has a <name>_recorder.py
_F_SETSIG = 10  # Linux's; Python names it from 3.11


@contextmanager
def watching(recorder: Recorder) -> Iterator[None]:
    def attach(framework: ModuleType) -> AbstractContextManager[None]:
        module = importlib.import_module(f".{framework.__name__}_recorder", __package__)
        return module.watch(recorder)  # type: ignore[no-any-return]

    with ExitStack() as stack:
        stack.enter_context(counting_unseen(recorder))
        for framework in _FRAMEWORKS:
            stack.enter_context(once_imported(framework, attach))
        yield


def _end_with(lifeline: int) -> None:
    """The kernel kills this process once the pipe's other end closes, however `parity` ends.

    A signal at the parent's death would not do: `--python` may name a wrapper, which is the parent.
    """
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(lifeline, _F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    pipe = poll()
    pipe.register(lifeline, POLLIN)
    if pipe.poll(0):
        sys.exit(1)  # it has closed already


_until_exit = ExitStack()  # a script's threads may outlive its last line


def run_script(descriptor: str, lifeline: str, judges: str, *arguments: str) -> None:
    """As `python SCRIPT ARG...` does."""
    _end_with(int(lifeline))
    channel = socket.socket(fileno=int(descriptor))
    # The trace ends when the socket closes, so no child may keep it open.
    channel.set_inheritable(False)
    os.register_at_fork(after_in_child=channel.close)
    recorder = Recorder(channel, judges == "True")
    _until_exit.enter_context(watching(recorder))
    atexit.register(recorder.flush)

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

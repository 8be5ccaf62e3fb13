"""Counts the work that passes by the recorders: compiled code and child processes."""

from __future__ import annotations

import multiprocessing
import re
import sys
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

from .patching import announcing
from .recorder import Watcher

CHILD, COMPILED = "a child process", "compiled code"
UNJUDGED = "parity failed to judge it"
# Any run of these may multiply matrices without an op. A compiler leaves no sign of whether it
# does: Inductor turns a small bmm into a loop.
_RUNNERS = {
    "torch._inductor.output_code:CompiledFxGraph.__call__": f"{COMPILED} (torch.compile)",
    "torch.export.pt2_archive._package:AOTICompiledModel.__call__": f"{COMPILED} (AOTInductor)",
    "triton.runtime.jit:JITFunction.run": f"{COMPILED} (Triton)",
    "torch.cuda.graphs:CUDAGraph.replay": "a CUDA graph (replay)",
    "paddle.device.cuda.graphs:CUDAGraph.replay": "a CUDA graph (replay)",
    "paddle.base.executor:Executor.run": "a static graph (paddle Executor)",
    "paddle.inference:Predictor.run": "a static graph (paddle Predictor)",
    "paddle.inference:Predictor.zero_copy_run": "a static graph (paddle Predictor)",
}
# Modules that start compilers and ask about the machine. Their processes are not the program's.
_TOOLS = re.compile(
    r"(platform|ctypes|uuid|cpuinfo|setuptools|numpy|triton|parity|torch|paddle)\b"
    r"(?!\.(distributed|multiprocessing|utils\.data|io)\b)"
)
_STARTERS = ("os", "subprocess", "multiprocessing", "concurrent")


def counting_unseen(watcher: Watcher) -> AbstractContextManager[None]:
    def count(reason: str, /, *_: Any, **__: Any) -> None:
        watcher.leave_out(reason)

    def count_child(name: str, is_primitive: bool = False) -> None:
        callers = _callers()
        # The modules that are built on `os` have had their process counted already.
        if is_primitive and callers[0].partition(".")[0] in _STARTERS[1:]:
            return
        if not _TOOLS.match(next((x for x in callers if x.split(".")[0] not in _STARTERS), "")):
            watcher.leave_out(f"{CHILD} ({name})")

    def primitive(name: str, /, *_: Any, **__: Any) -> None:
        count_child(name, is_primitive=True)

    for _ in multiprocessing.active_children():  # such as a pool that the block will use
        watcher.leave_out(f"{CHILD} (multiprocessing)")
    primitives = "fork", "forkpty", "system", "posix_spawn", "posix_spawnp", "execv", "execve"
    return announcing(
        {
            **{target: partial(count, reason) for target, reason in _RUNNERS.items()},
            **{f"os:{name}": partial(primitive, f"os.{name}") for name in primitives},
            "multiprocessing.process:BaseProcess.start": lambda _: count_child("multiprocessing"),
            "subprocess:Popen._execute_child": lambda _, args, *__: count_child(_program(args)),
        }
    )


def _callers() -> list[str]:
    """The names of the running modules, innermost first."""
    frame: Any = sys._getframe()
    names = []
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            names.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    return names or [""]


def _program(command: Any) -> str:
    """Without its arguments, which may hold secrets."""
    first = command[0] if isinstance(command, (list, tuple)) and command else command
    word = re.match(r"[\w./+-]+(?=\s|$)", str(first))
    return Path(word[0]).name if word else "subprocess"

"""Run one matmul through several backends: do they differ, is one wrong, and why?"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from parity.core.version import __version__

if TYPE_CHECKING:
    from parity.api import assert_attention, assert_matmul, check, hunt, run
    from parity.runs import Run, read_run
    from parity.traces import align, trace
    from parity.tracing.capture import capture

__all__ = [
    "Run",
    "__version__",
    "align",
    "assert_attention",
    "assert_matmul",
    "capture",
    "check",
    "hunt",
    "mark",
    "read_run",
    "run",
    "trace",
]
# Imported on first use, so that the command line starts without torch or pandas.
_HOMES = {
    "run": "api",
    "check": "api",
    "hunt": "api",
    "assert_matmul": "api",
    "assert_attention": "api",
    "trace": "traces",
    "align": "traces",
    "capture": "tracing.capture",
    "Run": "runs",
    "read_run": "runs",
}


def mark(name: str, tensor: object) -> None:
    """A trace records this PyTorch or Paddle tensor as a layer. Outside a trace it does nothing."""
    marks = getattr(sys, "_parity_marks", ())
    if marks and all(each(str(name), tensor) is False for each in marks):
        raise TypeError(f"parity.mark takes a PyTorch or Paddle tensor, not {type(tensor)}")


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'parity' has no attribute {name!r}")
    return getattr(import_module(f"parity.{_HOMES[name]}"), name)

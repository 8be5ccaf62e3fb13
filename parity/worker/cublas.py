"""The cuBLASLt that this process loaded, and its log."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_TRACE, _API = 2, 5
_PUNCH_HOLE = 3  # and keep the size, so that the offsets stay right
_LIBC = ctypes.CDLL(None)


def start_log() -> int:
    """Call before the framework is imported. The log lives in memory, and ends with the process."""
    descriptor = os.memfd_create("cublas-log")
    os.environ.pop("CUBLASLT_LOG_MASK", None)
    os.environ["CUBLASLT_LOG_LEVEL"] = str(_TRACE)
    os.environ["CUBLASLT_LOG_FILE"] = f"/proc/self/fd/{descriptor}"
    return descriptor


def read_log(descriptor: int) -> str:
    """What was added since the last call. The memory of what has been read is given back."""
    _LIBC.fflush(None)
    added = b"".join(iter(lambda: os.read(descriptor, 2**16), b""))
    end = ctypes.c_int64(os.lseek(descriptor, 0, os.SEEK_CUR))
    _LIBC.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(0), end)
    return added.decode(errors="replace")


def _loaded_path() -> str | None:
    lines = Path("/proc/self/maps").read_text().splitlines()
    return next((line.split(maxsplit=5)[-1] for line in lines if "/libcublasLt.so" in line), None)


def loaded_version() -> str | None:
    if not (path := _loaded_path()):
        return None
    number = ctypes.CDLL(path).cublasLtGetVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


@contextmanager
def logging_every_call() -> Iterator[None]:
    """Only this level shows the workspace limit that the framework passed on."""
    path = _loaded_path()
    set_level = ctypes.CDLL(path).cublasLtLoggerSetLevel if path else lambda level: None
    set_level(_API)
    try:
        yield
    finally:
        set_level(_TRACE)

"""The worker's side of the buffer that it shares with the main process."""

from __future__ import annotations

import ctypes
import mmap
from typing import Any

from . import driver

NAN_BYTE = 0xFF  # repeated, it is a NaN in every format
GUARD = 256  # bytes on each side of a tensor; so many leave its alignment as it is


class HostMemory:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.address = 0

    def open(self, shared: dict[str, Any]) -> None:
        self._map = mmap.mmap(self._descriptor, shared["size"])
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._map))

    def copy(self, to: int, source: int, size: int) -> None:
        ctypes.memmove(to, source, size)

    def fill_with_nan(self, address: int, size: int) -> None:
        ctypes.memset(address, NAN_BYTE, size)

    def synchronize(self) -> None:
        """Nothing runs ahead on a CPU."""


class DeviceMemory:
    def __init__(self) -> None:
        driver.attach()
        self.address = 0

    def open(self, shared: dict[str, Any]) -> None:
        if self.address:
            driver.close_exported(self.address)
        self.address = driver.open_exported(shared["handle"])

    def copy(self, to: int, source: int, size: int) -> None:
        if size:
            driver.copy(to, source, size)

    def fill_with_nan(self, address: int, size: int) -> None:
        if size:
            driver.fill(address, NAN_BYTE, size)

    def synchronize(self) -> None:
        """Waits for every stream: a framework's own need not wait for these copies."""
        driver.synchronize()

"""The buffer that one worker shares with the main process: CUDA IPC, or a file in memory."""

import mmap
import os
import tempfile
from types import SimpleNamespace
from typing import Any

import torch

from parity.worker import driver

_SMALLEST, _KEPT = 2**22, 2**30


class Mailbox:
    def __init__(self, device: str) -> None:
        self.device = device
        self.bytes = torch.empty(0, dtype=torch.uint8)
        self.shared: dict[str, Any] = {}  # what the worker needs to open it
        self._allocations: list[int] = []
        # The file has no name, so it ends with the last process, however that ends.
        if hasattr(os, "memfd_create"):
            self.file = os.memfd_create("parity-mailbox")
        else:
            with tempfile.TemporaryFile() as file:
                self.file = os.dup(file.fileno())

    @torch.inference_mode(False)  # the buffer outlives the caller, and others write to it
    def reserve(self, size: int) -> None:
        capacity = len(self.bytes)
        if capacity and size <= capacity <= max(2 * size, _KEPT):
            return
        size = max((size + size // 8 + 255) // 256 * 256, _SMALLEST)  # any format can view it
        if self.device == "cpu":
            os.ftruncate(self.file, size)
            self.bytes = torch.frombuffer(mmap.mmap(self.file, size), dtype=torch.uint8)
            self.shared = {"size": size}
            return
        # From the driver, because not every PyTorch allocator's memory can be exported.
        driver.attach()
        torch.cuda.empty_cache()
        address = driver.allocate(size)
        self._allocations.append(address)
        layout = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
        self.bytes = torch.as_tensor(
            SimpleNamespace(__cuda_array_interface__=layout), device="cuda"
        )
        self.shared = {"size": size, "handle": driver.export(address)}

    def slot(self, at: int, size: int, dtype: torch.dtype) -> torch.Tensor:
        return self.bytes[at : at + size].view(dtype)

    def free_outgrown(self) -> None:
        """Call once the worker has let go of earlier buffers."""
        while len(self._allocations) > 1:
            driver.free(self._allocations.pop(0))

    def close(self) -> None:
        while self._allocations:
            driver.free(self._allocations.pop())
        self.bytes = torch.empty(0, dtype=torch.uint8)
        os.close(self.file)

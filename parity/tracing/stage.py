"""Reads a program's tensors: from its socket, or from a batch that it offers on the GPU."""

import math
import os
from io import BufferedReader
from typing import Any

import torch

from parity.worker import driver


class Stage:
    def __init__(self) -> None:
        self._batch = torch.empty(0, device="cpu")
        self._opened: dict[str, int] = {}  # the program's buffer, by its handle

    def take(self, offer: dict[str, Any]) -> bool:
        """Copies the batch, so that the program can fill its buffer again meanwhile."""
        self._batch = torch.empty(0, device="cpu")
        try:
            self._batch = _on_gpu(offer["size"])
            torch.cuda.synchronize()  # which also makes its context this thread's
            is_own = offer["process"] == os.getpid()  # a process cannot open its own handle
            if not (is_own or offer["handle"] in self._opened):
                self._opened[offer["handle"]] = driver.open_exported(offer["handle"])
            source = offer["address"] if is_own else self._opened[offer["handle"]]
            driver.copy(self._batch.data_ptr(), source, offer["size"])
            torch.cuda.synchronize()
        except (AssertionError, OSError, RuntimeError):  # no CUDA build, no driver or no memory
            return False
        return True

    def read(self, stream: BufferedReader, form: dict[str, Any]) -> torch.Tensor:
        shape, dtype = form["shape"], getattr(torch, form["dtype"])
        if "words" in form:  # it was sketched where it was made
            shape, dtype = [form["words"]], torch.int64
        size = math.prod(shape) * dtype.itemsize
        if "at" in form:
            raw = self._batch[form["at"] :][:size]
        else:
            raw = torch.empty(size, dtype=torch.uint8, device="cpu")
            if stream.readinto(raw.numpy()) != size:  # type: ignore[arg-type]
                raise EOFError
        flat = raw.view(dtype) if size else raw.to(dtype)
        if form["sent"] == "t":
            return flat.view(*shape[:-2], *shape[:-3:-1]).mT
        return flat.view(shape)


def _on_gpu(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")

"""Reads a program's tensors: from its socket, or from a batch that it offers on the GPU."""

import math
import os
from io import BufferedReader
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from parity.worker import driver


class Stage:
    def __init__(self) -> None:
        self._batch = torch.empty(0, device="cpu")
        self._words = np.empty(0, np.int64)  # the batch's sketches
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

    def read(self, stream: BufferedReader, form: dict[str, Any]) -> Any:
        """A tensor, or the words of one that was sketched where it was made."""
        if size := form.get("fetched"):
            if len(self._words) < size:
                self._words = np.empty(size, np.int64)
            _filled(self._words[:size], stream)
        if "words" in form and "at" in form:
            return self._words[form["at"] :][: form["words"]]
        if "words" in form:
            return _filled(np.empty(form["words"], np.int64), stream)
        shape, dtype = form["shape"], getattr(torch, form["dtype"])
        size = math.prod(shape) * dtype.itemsize
        if "at" in form:
            raw = self._batch[form["at"] :][:size]
        else:
            raw = torch.empty(size, dtype=torch.uint8, device="cpu")
            _filled(raw.numpy(), stream)
        flat = raw.view(dtype) if size else raw.to(dtype)
        if form["sent"] == "t":
            return flat.view(*shape[:-2], *shape[:-3:-1]).mT
        return flat.view(shape)


def _filled(array: NDArray[Any], stream: BufferedReader) -> NDArray[Any]:
    if stream.readinto(array.data) != array.nbytes:
        raise EOFError
    return array


def _on_gpu(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cuda")

"""Hands PyTorch's GPU tensors to the judge in batches, so that the program seldom waits.

Sketches are fetched together. Whole tensors stay on the GPU, in a buffer that the judge opens.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from . import driver
from .recorder import Courier, Seen
from .source import Message
from .torch_hook import unobserved
from .torch_sketch import packed_sketch

_STAGE = 2**30  # bytes. A batch that is larger, by one huge call, goes through the host.
_ALIGNMENT = 256


def is_held(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda


def sketched(stack: torch.Tensor, tokens: int = 0) -> Seen:
    words = packed_sketch(stack, tokens)
    form: Message = {"shape": list(stack.shape), "dtype": str(stack.dtype).removeprefix("torch.")}
    form |= {"words": words.numel(), "tokens": tokens, "sent": "n"}
    return Seen(form, words if is_held(words) else words.numpy())


def held_copy(form: Message, tensor: torch.Tensor) -> Seen:
    """The program may overwrite the tensor before the batch is sent."""
    by_columns = tensor.ndim > 1 and tensor.stride(-2) < tensor.stride(-1)
    stored = (tensor.mT if by_columns else tensor).detach().resolve_neg()
    copy = stored.clone(memory_format=torch.contiguous_format).view(-1)
    return Seen({**form, "sent": "t" if by_columns else "n"}, copy.view(torch.uint8))


def _fetched(sketches: list[tuple[Message, Any]]) -> Any:
    """One array, which is sent with the first. Each form gets its place in it."""
    size, device = 0, sketches[0][1].device
    for form, _ in sketches:
        form["at"], size = size, size + form["words"]
    sketches[0][0]["fetched"] = size
    # Page-locked memory is copied faster, and PyTorch reuses it.
    on_host = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda")
    return on_host.copy_(torch.cat([x.to(device) for _, x in sketches])).numpy()


class TorchCourier(Courier):
    def __init__(self) -> None:
        self._stage: Message = {}
        self._is_refused = False

    def deliver(
        self, held: list[tuple[Message, Any]], offer: Callable[[Message], bool]
    ) -> list[Any]:
        with unobserved():
            for device in {tensor.device for _, tensor in held}:
                torch.cuda.synchronize(device)
            sketches = [(form, x) for form, x in held if "words" in form]
            arrays = {id(sketches[0][1]): _fetched(sketches)} if sketches else {}
            whole = [(form, x) for form, x in held if "words" not in form]
            if not (whole and self._share(whole, offer)):
                arrays.update((id(x), x.cpu().numpy()) for _, x in whole)
            return [arrays.get(id(x)) for _, x in held]

    def _share(self, whole: list[tuple[Message, Any]], offer: Callable[[Message], bool]) -> bool:
        """Whether the judge has taken them from the GPU. Each form then has its place."""
        sizes = [-(-len(x) // _ALIGNMENT) * _ALIGNMENT for _, x in whole]
        *starts, size = np.cumsum([0, *sizes]).tolist()
        device = whole[0][1].device
        is_elsewhere = any(
            x.device.index != self._stage.get("device", device.index) for _, x in whole
        )
        if self._is_refused or size > _STAGE or is_elsewhere:
            return False
        self._is_refused = True
        with suppress(driver.DriverError, OSError), torch.cuda.device(device):
            torch.cuda.synchronize()  # which also makes its context this thread's
            if not self._stage:
                self._stage = {"address": driver.allocate(_STAGE), "device": device.index}
                self._stage |= {
                    "process": os.getpid(),
                    "handle": driver.export(self._stage["address"]),
                }
            for start, (_, tensor) in zip(starts, whole):  # noqa: B905
                if len(tensor):
                    driver.copy(self._stage["address"] + start, tensor.data_ptr(), len(tensor))
            torch.cuda.synchronize()
            self._is_refused = not offer({**self._stage, "size": size})
        for start, (form, _) in zip(starts, [] if self._is_refused else whole):  # noqa: B905
            form["at"] = start
        return not self._is_refused

    def close(self) -> None:
        if self._stage:
            with suppress(driver.DriverError):
                driver.free(self._stage.pop("address"))

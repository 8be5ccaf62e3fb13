"""PyTorch in the worker: its tensors, its settings, and what it cannot do."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch

from .memory import GUARD
from .setups import torch_setup
from .source import Message, Source, Unsupported, execute


class TorchAdapter:
    leading_guard = GUARD

    def __init__(self, device: str, settings: Message) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU")
        self.device = device
        execute(torch_setup(settings, device), {})

    @cached_property
    def stream(self) -> torch.cuda.Stream | None:
        """For calls on reused tensors. There is only one, since each gets a cuBLAS workspace."""
        return torch.cuda.Stream() if self.device == "cuda" else None

    def describe(self) -> Message:
        settings: Message = {"threads": torch.get_num_threads()}
        if self.device == "cuda":
            matmul, lt = torch.backends.cuda.matmul, os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
            settings = {
                "reduced_reduction": bool(matmul.allow_bf16_reduced_precision_reduction),
                "blas": str(torch.backends.cuda.preferred_blas_library()).split(".")[-1].lower(),
                "lt_workspace": int(lt) * 1024 if lt.isdecimal() else None,
            }
        described = {"version": str(torch.__version__), "settings": settings}
        with suppress(RuntimeError):  # a cuDNN that does not match the build
            if self.device == "cuda" and (number := torch.backends.cudnn.version()):
                major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
                described["cudnn"] = f"{major}.{rest // 100}.{rest % 100}"
        return described

    def empty(self, shape: list[int], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def compute(self, call: Message, buffers: dict[str, torch.Tensor]) -> torch.Tensor:
        names: dict[str, Any] = {"torch": torch, "stream": call["reuse"] and self.stream}
        for role, form in call["operands"].items():
            offset = buffers[role].storage_offset() + form["offset"]
            names[role] = buffers[role].as_strided(form["shape"], form["strides"], offset)
        self.run(call, names)
        result: torch.Tensor = names["result"]
        if result.is_cuda and not result.numel():
            # A launch of no blocks leaves an error, which would be blamed on the next call.
            result.new_ones(1)
        return result.contiguous()

    def run(self, call: Message, names: dict[str, Any]) -> None:
        source = Source.of(call)
        if source.function and not hasattr(torch, source.function):
            raise Unsupported(f"this build has no {source.function}")
        source.run(names)
        if source.kernel:
            execute([f"kernel = {source.kernel}"], names)
            call["kernel"] = names["kernel"]

    def release_memory(self) -> None:
        torch.cuda.empty_cache()


create = TorchAdapter

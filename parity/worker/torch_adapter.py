"""PyTorch in the worker: its tensors, its settings, and what it cannot do."""

from __future__ import annotations

import os
from typing import Any

import torch

from . import torch_call
from .adapter import Unsupported
from .spelling import CallFailed, Message, execute, execute_call, stored_geometry, widens
from .torch_special import REFUSALS, misaligned_groups, special_for


class TorchAdapter:
    def __init__(self, device: str, settings: Message) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU")
        self.device = device
        execute(torch_call.setup(settings, device), {})

    def describe(self) -> Message:
        settings: Message = {"threads": torch.get_num_threads()}
        if self.device == "cuda":
            matmul, lt = torch.backends.cuda.matmul, os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
            settings = {
                "reduced_reduction": bool(matmul.allow_bf16_reduced_precision_reduction),
                "blas": str(torch.backends.cuda.preferred_blas_library()).split(".")[-1].lower(),
                "lt_workspace": int(lt) * 1024 if lt.isdecimal() else None,
            }
        return {"version": str(torch.__version__), "settings": settings}

    def empty(self, shape: list[int], dtype: str) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)

    def compute(self, call: Message, buffers: dict[str, torch.Tensor]) -> torch.Tensor:
        names: dict[str, Any] = {"torch": torch, "out": buffers.get("out")}
        for role, form in call["operands"].items():
            names[role] = buffers[role].as_strided(*stored_geometry(form), form["offset"])
        self.multiply(call, names)
        result: torch.Tensor = names["result"]
        return result.contiguous()

    def multiply(self, call: Message, names: dict[str, Any]) -> None:
        if call["features"]:
            return self._multiply_specially(call, names)
        try:
            execute_call(torch_call.lines(call), names)
        except CallFailed as failure:
            lacking = (NotImplementedError, TypeError) if widens(call) else NotImplementedError
            if not isinstance(failure.error, lacking):
                raise
            what = "out_dtype" if widens(call) else call["dtype"]
            raise Unsupported(f"no {what} for this call on {self.device}") from None

    def _multiply_specially(self, call: Message, names: dict[str, Any]) -> None:
        special = special_for(call)
        if not hasattr(torch, special.name):
            raise Unsupported(f"this build has no {special.name}")
        if lack := special.lacks(call) or (self.device == "cuda" and misaligned_groups(call)):
            raise Unsupported(lack)
        try:
            execute_call(torch_call.lines(call), names)
        except CallFailed as failure:
            error = failure.error
            for what, phrases in REFUSALS.items():
                if any(phrase in str(error) for phrase in phrases):
                    raise Unsupported(f"{special.name} refuses {what}", error) from None
            if isinstance(error, NotImplementedError):
                raise Unsupported(f"no {special.name} for this call on {self.device}") from None
            raise

    def release_memory(self) -> None:
        torch.cuda.empty_cache()


create = TorchAdapter

"""PyTorch's own calls, as its users write them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from .adapter import Message, Unsupported, transposition

Function = Callable[..., torch.Tensor]
_OPS: dict[str, Function] = {
    "matmul": lambda a, b, c, **options: torch.matmul(a, b, **options),
    "bmm": lambda a, b, c, **options: torch.bmm(a, b, **options),
    "addmm": lambda a, b, c, **options: torch.addmm(c, a, b, **options),
    "baddbmm": lambda a, b, c, **options: torch.baddbmm(c, a, b, **options),
    "linear": lambda a, b, c, **options: torch.nn.functional.linear(a, b.T, c, **options),
}


class TorchAdapter:
    def __init__(self, device: str, settings: Message) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError(f"PyTorch {torch.__version__} sees no GPU")
        self.device = device
        matmul = torch.backends.cuda.matmul
        if settings["tf32"] is not None:
            matmul.allow_tf32 = settings["tf32"]
        if settings["reduced_reduction"] is not None:
            matmul.allow_fp16_reduced_precision_reduction = settings["reduced_reduction"]
            matmul.allow_bf16_reduced_precision_reduction = settings["reduced_reduction"]
        if settings["blas"] and device == "cuda":
            torch.backends.cuda.preferred_blas_library(settings["blas"])
        if settings["threads"]:
            torch.set_num_threads(settings["threads"])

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

    def compute(self, request: Message, buffers: dict[str, torch.Tensor]) -> torch.Tensor:
        tensors = {}
        for role, form in request["operands"].items():
            view = buffers[role].as_strided(form["shape"], form["strides"], form["offset"])
            # PyTorch has no flag of its own: it turns a view into cuBLAS's flag.
            copied = transposition(request, role, "view") == "copy"
            tensors[role] = (view.contiguous() if copied else view).detach()
        if grad := request["grad"]:
            tensors[grad].requires_grad_()
        result = self.call(request, tensors, buffers.get("out"))
        if grad:
            (result,) = torch.autograd.grad(result, tensors[grad], tensors["g"])
        return result.contiguous()

    def call(
        self, request: Message, tensors: dict[str, torch.Tensor], out: torch.Tensor | None
    ) -> torch.Tensor:
        a, b, c = tensors["a"], tensors["b"], tensors.get("c")
        options: dict[str, Any] = dict(request["scalars"])
        if out is not None:
            options["out"] = out
        widens = request["out_dtype"] != request["dtype"]
        if widens:
            options["out_dtype"] = getattr(torch, request["out_dtype"])
        try:
            if widens and request["op"] == "matmul" and a.ndim == b.ndim == 2:
                result = torch.mm(a, b, **options)
            else:
                result = _OPS[request["op"]](a, b, c, **options)
        except (NotImplementedError, TypeError) as error:
            if not widens and isinstance(error, TypeError):
                raise
            what = "out_dtype" if widens else request["dtype"]
            raise Unsupported(f"no {what} for this call on {self.device}") from None
        return result if out is None else out

    def release_memory(self) -> None:
        torch.cuda.empty_cache()


create = TorchAdapter

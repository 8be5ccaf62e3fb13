"""The user's own function: torch tensors in, one out."""

from __future__ import annotations

import importlib.util
import inspect
import sys
from pathlib import Path
from typing import Any

import torch

from . import torch_call
from .adapter import ChangedOperand, Unsupported
from .spelling import Message, execute, widens
from .torch_adapter import TorchAdapter


class PythonAdapter(TorchAdapter):
    def __init__(self, device: str, settings: Message) -> None:
        super().__init__(device, settings)
        file, _, name = settings["function"].rpartition(":")
        sys.path.insert(0, str(Path(file).parent))
        spec = importlib.util.spec_from_file_location("user_backend", file)
        if spec is None or spec.loader is None:
            raise ImportError(f"{file} is not a Python file")
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        if not callable(function := getattr(module, name, None)):
            raise ImportError(f"{file} has no function named {name}")
        self.function, self.signature = function, inspect.signature(function)

    def multiply(self, call: Message, names: dict[str, Any]) -> None:
        execute(torch_call.before(call), names)
        tensors = {role: names[role] for role in call["operands"]}
        result = self._call_function(call, tensors, names["out"])
        names["result"] = names["out"] = result
        execute(torch_call.after(call), names)

    def _call_function(
        self, call: Message, tensors: dict[str, torch.Tensor], out: torch.Tensor | None
    ) -> torch.Tensor:
        options = {name: value for name, value in call["scalars"].items() if value != 1}
        if "c" in tensors:
            options["c"] = tensors["c"]
        if widens(call):
            options["out_dtype"] = getattr(torch, call["out_dtype"])
        if out is not None:
            options["out"] = out
        try:
            self.signature.bind(tensors["a"], tensors["b"], **options)
        except TypeError as error:
            raise Unsupported("the function does not take these arguments", error) from None
        before = {role: (each.shape, each.stride()) for role, each in tensors.items()}
        try:
            returned = self.function(tensors["a"], tensors["b"], **options)
        except NotImplementedError as error:
            raise Unsupported("the function declined", error) from None
        for role, each in tensors.items():
            if (each.shape, each.stride()) != before[role]:
                raise ChangedOperand(role)
        result = returned if out is None else out
        if not isinstance(result, torch.Tensor):
            raise TypeError(f"the function returned {type(result).__name__}, not a tensor")
        if result.device.type != self.device:
            raise TypeError(f"the function returned a tensor on {result.device}, not {self.device}")
        if call["grad"] and not result.requires_grad:
            raise Unsupported("the function has no gradient")
        return result.resolve_neg()


create = PythonAdapter

"""The user's own function: two tensors or arrays in, one out."""

from __future__ import annotations

import inspect
import pickle
import sys
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from typing import Any

import numpy as np
import torch

from . import python_call, torch_call
from .adapter import ChangedOperand, Unsupported
from .spelling import Message, execute
from .torch_adapter import TorchAdapter

Function = Callable[..., Any]


class PythonAdapter(TorchAdapter):
    def __init__(self, device: str, settings: Message) -> None:
        super().__init__(device, settings)
        self.function = _load(settings)
        self.signature = _signature(self.function)
        self.takes_numpy = settings["arrays"] == "numpy"
        if self.takes_numpy:
            self.function = partial(_through_numpy, self.function)

    def multiply(self, call: Message, names: dict[str, Any]) -> None:
        if why := python_call.why_unfit(self.signature, call):
            raise Unsupported("the function does not take these arguments", why)
        if call["grad"] and self.takes_numpy:
            raise Unsupported("the function has no gradient")
        execute(torch_call.before(call), names)
        before = {role: (names[role].shape, names[role].stride()) for role in call["operands"]}
        names["function"] = self.function
        try:
            execute([python_call.invocation(call)], names)
        except NotImplementedError as error:
            raise Unsupported("the function declined", error) from None
        for role, geometry in before.items():
            if (names[role].shape, names[role].stride()) != geometry:
                raise ChangedOperand(role)
        result = names["out" if call["out"] else "result"]
        if not isinstance(result, torch.Tensor):
            hint = "; for NumPy, set `arrays: numpy`" if isinstance(result, np.ndarray) else ""
            raise TypeError(f"the function returned {type(result).__name__}, not a tensor{hint}")
        if result.device.type != self.device:
            raise TypeError(f"the function returned a tensor on {result.device}, not {self.device}")
        if call["grad"] and not result.requires_grad:
            raise Unsupported("the function has no gradient")
        names["result"] = result.resolve_neg()
        execute(torch_call.after(call), names)


def _load(settings: Message) -> Function:
    names: dict[str, Any] = {}
    if "pickled" in settings:  # it comes from the main process, never from a file
        sys.path += [entry for entry in settings["path"] if entry not in sys.path]
        names["function"] = pickle.loads(bytes.fromhex(settings["pickled"]))
    else:
        *imports, lookup = python_call.loading(settings["function"])
        execute(imports, names)
        try:
            execute([lookup], names)
        except AttributeError:
            names["function"] = None
    function: Function | None = names["function"]
    if not callable(function):
        home, _, name = settings["function"].rpartition(":")
        offered = dir(names.get("module") or sys.modules[home])
        hint = "".join(f". Did you mean {each}?" for each in get_close_matches(name, offered, 1))
        raise ImportError(f"{home} has no function named {name}{hint}")
    return function


def _signature(function: Function) -> inspect.Signature:
    """Raises TypeError if no case could ever call the function."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a compiled function, which does not list its keywords
        return inspect.signature(lambda a, b: None)
    later = list(signature.parameters.values())[2:]
    needed = [each.name for each in later if each.default is each.empty]
    try:
        signature.bind("a", "b", **{name: None for name in needed if name in python_call.KEYWORDS})
    except TypeError as error:
        keywords = ", ".join(python_call.KEYWORDS)
        raise TypeError(
            f"the function is called as f(a, b), with the keywords {keywords} "
            f"where a case has them, but it takes {signature} ({error})"
        ) from None
    return signature


def _through_numpy(function: Function, *operands: torch.Tensor, **options: Any) -> torch.Tensor:
    """The arrays keep their strides and alignment. On a GPU they are copies on the host."""
    storages = []

    def to_numpy(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return _numpy_dtype(value)
        if not isinstance(value, torch.Tensor):
            return value
        whole = torch.empty(0, dtype=torch.uint8, device=value.device).set_(value.untyped_storage())
        storages.append((whole, whole.cpu()))
        size, dtype = value.element_size(), _numpy_dtype(value.dtype)
        strides = [stride * size for stride in value.stride()]
        if not value.numel():
            return np.empty(value.shape, dtype)
        memory = storages[-1][1].numpy()
        return np.ndarray(value.shape, dtype, memory, value.storage_offset() * size, strides)

    result = function(*map(to_numpy, operands), **{k: to_numpy(v) for k, v in options.items()})
    for whole, on_host in storages:  # `out`, and any operand that the function changed
        whole.copy_(on_host)
    if "out" in options:
        return operands[0]
    if not isinstance(result, (np.ndarray, np.generic)):
        raise TypeError(f"the function returned {type(result).__name__}, not a NumPy array")
    if (
        operands[0].dtype == torch.bfloat16
        and result.dtype == np.float32
        and "out_dtype" not in options
    ):
        # NumPy has no bf16 arithmetic, so its own functions widen. That is no fault of theirs.
        raise Unsupported("the function answers bf16 in another format", result.dtype)
    tensor = torch.empty(result.shape, dtype=getattr(torch, result.dtype.name))
    tensor.view(-1).view(torch.uint8).numpy()[:] = np.ravel(result).view(np.uint8)
    return tensor.to(operands[0].device)


def _numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).rpartition(".")[2]
    if name == "bfloat16" or name.startswith("float8"):
        import ml_dtypes

        extended: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return extended
    return np.dtype(name)


create = PythonAdapter

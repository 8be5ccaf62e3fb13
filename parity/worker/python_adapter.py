"""The user's own function: tensors or arrays in, one out."""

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

from .adapter import ChangedOperand
from .setups import loading
from .source import Message, Source, Unsupported, execute
from .torch_adapter import TorchAdapter

Function = Callable[..., Any]


class PythonAdapter(TorchAdapter):
    def __init__(self, device: str, settings: Message) -> None:
        super().__init__(device, settings)
        self.function = _load(settings)
        self.signature = _signature(self.function, settings["signatures"])
        self.takes_numpy = settings["arrays"] == "numpy"
        if self.takes_numpy:
            self.function = partial(_through_numpy, self.function)

    def run(self, call: Message, names: dict[str, Any]) -> None:
        source = Source.of(call)
        if why := _why_unfit(self.signature, source):
            raise Unsupported("the function does not take these arguments", why)
        if call["grad"] and self.takes_numpy:
            raise Unsupported("the function has no gradient")
        execute(source.before, names)
        before = {role: (names[role].shape, names[role].stride()) for role in call["operands"]}
        names["function"] = self.function
        try:
            execute(source.call, names)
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
        execute(source.after, names)


def _load(settings: Message) -> Function:
    names: dict[str, Any] = {}
    if "pickled" in settings:  # it comes from the main process, never from a file
        sys.path += [entry for entry in settings["path"] if entry not in sys.path]
        names["function"] = pickle.loads(bytes.fromhex(settings["pickled"]))
    else:
        *imports, lookup = loading(settings["function"])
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


def _signature(function: Function, ways: list[list[list[str]]]) -> inspect.Signature:
    """Raises TypeError if no op could call it. Each of `ways` is arguments, and keywords."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # a compiled function, which does not list its keywords
        if function is torch.nn.functional.scaled_dot_product_attention:
            return inspect.signature(lambda q, k, v, **keywords: None)
        return inspect.signature(lambda a, b, third=None, /: None)
    needed = [name for name, each in signature.parameters.items() if each.default is each.empty]
    errors = []
    for arguments, keywords in ways:
        later = needed[len(arguments) :]
        try:
            signature.bind(*arguments, **{name: None for name in later if name in keywords})
            return signature
        except TypeError as error:
            errors.append(error)
    calls = [f"f({', '.join(each)}), with the keywords {', '.join(words)}" for each, words in ways]
    raise TypeError(
        f"the function is called as {', or as '.join(calls)} where a case has them, "
        f"but it takes {signature} ({errors[0]})"
    )


def _why_unfit(signature: inspect.Signature, source: Source) -> str:
    """Why a function with this signature cannot take the call, or "" if it can."""
    try:
        signature.bind(*range(source.arguments), **dict.fromkeys(source.keywords))
    except TypeError as error:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        lacking = [x for x in source.keywords if not takes_any and x not in signature.parameters]
        if not lacking:
            return str(error)
        return f"it lacks the keyword{'s' * (len(lacking) > 1)} {', '.join(map(repr, lacking))}"
    return ""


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

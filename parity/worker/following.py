"""Follows a program's layers, gradients and updates. A subclass speaks for each framework."""

from __future__ import annotations

import itertools
import math
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from .layers import Layers
from .recorder import Recorder, Seen

ATTENTION = "attention"  # the kind of a fused attention, which is followed as a layer
_DEPTH = 3  # of the containers in which tensors are looked for
_runs = itertools.count()


class _Layer(NamedTuple):
    path: str = ""
    kind: str = ""
    runs: tuple[int, ...] = ()  # the numbers of the running layers' calls, outermost first


class _Thread(threading.local):
    layer = _Layer()


@dataclass
class _Parameter:
    tensor: weakref.ref[Any]
    layer: _Layer
    name: str
    number: int
    has_weight: bool = False  # its value has been recorded
    hook: Any = None
    gradient_step: int = -1  # of its last gradient
    before: Any = None  # a copy, while an optimizer changes it


class Follower(ABC):
    def __init__(self, recorder: Recorder, layers: Layers, tensor: type) -> None:
        self.recorder, self._layers, self._tensor = recorder, layers, tensor
        self._thread = _Thread()
        self._parameters: dict[int, _Parameter] = {}
        self._updates = 0

    @abstractmethod
    def see(self, tensor: Any, shape: tuple[int, int], tokens: int) -> Seen:
        """As a matrix. It raises if the tensor cannot be read."""

    @abstractmethod
    def parameters_of(self, module: Any) -> Iterable[tuple[str, Any]]:
        """Its own, by name."""

    @abstractmethod
    def add_hook(self, parameter: Any, hook: Callable[[Any], None]) -> Any:
        """For its gradient. None if it takes none."""

    @abstractmethod
    def widened(self, tensor: Any) -> Any:
        """A copy in at least fp32."""

    @abstractmethod
    def is_recomputing(self) -> bool:
        """Whether a backward pass is running, in which checkpointing repeats layers."""

    def attempt(self, step: Callable[..., Any], *arguments: Any) -> Any:
        """A failure is counted, and never stops the program."""
        return self.recorder.attempt("a layer", partial(step, *arguments))

    def enter(self, module: Any, inputs: Any) -> _Layer | None:
        """Returns what `leave` needs."""
        if not self.recorder.is_watching or self.is_recomputing():
            return None
        is_compiled = type(module).__name__ == "OptimizedModule"
        kind = type(module._orig_mod if is_compiled else module).__name__
        path, caller = self._layers.path(module), self._thread.layer.path
        outer = self._begin(path or (caller and f"{caller}.({kind})"), kind, inputs)
        for parameter in self._follow(module, self._thread.layer):
            self._keep_weight(parameter, self._thread.layer)
        return outer

    def leave(self, outer: _Layer, module: Any, outputs: Any) -> None:
        layer, self._thread.layer = self._thread.layer, outer
        self._keep_all("output", layer, outputs)
        if not outer.runs and module is not None:  # some layers are used without being called
            for _, each in self._layers.named(module):
                self._follow(each, _Layer(self._layers.path(each), type(each).__name__))

    def attend(self, operands: Iterable[Any], output: Any) -> None:
        """Each is batch x heads x length x width, and is kept as written-out attention has it."""

        def by_heads(x: Any) -> Any:
            (batch, heads, *matrix), total = x.shape, output.shape[1]
            repeated = x[:, :, None].expand([batch, heads, total // heads, *matrix])
            return repeated.reshape([batch * total, *matrix])

        if self.recorder.is_watching and not self.is_recomputing():
            path = f"{self._thread.layer.path}.({ATTENTION})".lstrip(".")
            inputs = dict(zip("qkv", map(by_heads, operands)))  # noqa: B905
            self.leave(self._begin(path, ATTENTION, inputs), None, by_heads(output))

    def mark(self, name: str, tensor: Any) -> bool:
        """Whether the tensor is this framework's."""
        if is_ours := isinstance(tensor, self._tensor):
            self._keep("mark", _Layer(name, "", self._thread.layer.runs), "", tensor)
        return is_ours

    def before_update(self, tensors: Iterable[Any]) -> None:
        for tensor in tensors if self.recorder.is_watching else ():
            parameter = self._parameter(tensor, _Layer(), "")
            if parameter.before is None:
                self._keep_weight(parameter, parameter.layer, "update")
                if parameter.hook is None and tensor.grad is not None:  # it is in no module
                    self._keep_parameter("gradient", parameter, tensor.grad)
                parameter.before = self.widened(tensor)

    def after_update(self) -> None:
        for parameter in list(self._parameters.values()):
            before, parameter.before = parameter.before, None
            if before is not None and (tensor := parameter.tensor()) is not None:
                self._keep_parameter("update", parameter, self.widened(tensor) - before)
        self._updates += 1
        self.recorder.token_rows = 0  # inference cannot have these weights

    def close(self) -> None:
        for parameter in self._parameters.values():
            if parameter.hook is not None:
                parameter.hook.remove()

    def _begin(self, path: str, kind: str, inputs: Any) -> _Layer:
        outer = self._thread.layer
        self._thread.layer = _Layer(path, kind, (*outer.runs, next(_runs)))
        self._keep_all("input", self._thread.layer, inputs)
        return outer

    def _parameter(self, tensor: Any, layer: _Layer, name: str) -> _Parameter:
        known = self._parameters.get(id(tensor))
        if not known or known.tensor() is not tensor:
            known = _Parameter(weakref.ref(tensor), layer._replace(runs=()), name, next(_runs))
            self._parameters[id(tensor)] = known
        return known

    def _follow(self, module: Any, layer: _Layer) -> list[_Parameter]:
        found = [self._parameter(x, layer, name) for name, x in self.parameters_of(module)]
        for each in found:
            if each.hook is None:
                each.hook = self.add_hook(each.tensor(), partial(self._keep_gradient, each))
        return found

    def _keep_weight(self, parameter: _Parameter, layer: _Layer, phase: str = "forward") -> None:
        if not parameter.has_weight:
            parameter.has_weight = True
            more = {"phase": phase, "parameter": parameter.number}
            self._keep("weight", layer, parameter.name, parameter.tensor(), **more)

    def _keep_gradient(self, parameter: _Parameter, gradient: Any) -> None:
        """One pass's share. A step's first also gets what earlier steps have left uncleared."""
        if self.recorder.is_watching and gradient is not None:
            tensor: Any = parameter.tensor()
            if -1 < parameter.gradient_step < self._updates and tensor.grad is not None:
                self._keep_parameter("gradient", parameter, tensor.grad)
            parameter.gradient_step = self._updates
            self._keep_parameter("gradient", parameter, gradient)

    def _keep_parameter(self, role: str, parameter: _Parameter, tensor: Any) -> None:
        phase = "backward" if role == "gradient" else role
        more = {"phase": phase, "parameter": parameter.number}
        self._keep(role, parameter.layer, parameter.name, tensor, **more)

    def _keep_all(self, role: str, layer: _Layer, values: Any) -> None:
        for slot, tensor in self._tensors(values, "", _DEPTH):
            self._keep(role, layer, slot, tensor)

    def _tensors(self, value: Any, slot: str, depth: int) -> Iterator[tuple[str, Any]]:
        if issubclass(type(value), self._tensor):  # isinstance would wake lazy proxies
            yield slot, value
        elif depth and issubclass(type(value), (tuple, list, dict)):
            for key, each in value.items() if isinstance(value, Mapping) else enumerate(value):
                yield from self._tensors(each, f"{slot}.{key}".lstrip("."), depth - 1)

    def _keep(self, role: str, layer: _Layer, slot: str, tensor: Any, **more: Any) -> None:
        if not self.recorder.is_watching:
            return
        value = {"role": role, "layer": layer.path, "kind": layer.kind, "slot": slot}
        try:
            shape = _as_matrix(tensor, role, "parameter" in more)
            is_cached = layer.kind == ATTENTION and slot in ("k", "v")  # it recurs for each token
            tokens = 0 if is_cached or "parameter" in more else self.recorder.keep_apart(shape[0])
            seen = {"x": self.see(tensor, shape, tokens)}
            more["shape"] = list(map(int, tensor.shape))
        except Exception:  # `align` counts it, and the program goes on
            seen = {}
        self.recorder.record({"is": "value", **value, "runs": layer.runs, **more}, seen)


def _as_matrix(tensor: Any, role: str, is_parameter: bool) -> tuple[int, int]:
    """A row for each token, or for each slice along a parameter's first axis."""
    shape, count = list(tensor.shape), math.prod(tensor.shape)
    if is_parameter:
        first, *rest = [size for size in shape if size != 1] or [1]
        return first, math.prod(rest)
    if len(shape) < 2 or (len(shape) == 2 and (role == "mark" or "int" in str(tensor.dtype))):
        return count, 1
    return math.prod(shape[:-1]), shape[-1]

"""Finds the module that is making a call, from the Python stack.

Hooks on the modules would do it too, but they turn off fast paths, and so change the bits.
"""

from __future__ import annotations

import math
import re
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple

_COMPILED = re.compile(r"^_orig_mod(\.|$)|\._orig_mod\b")  # what torch.compile adds to a path


class Maker(NamedTuple):
    """The module that made a call."""

    path: str = ""
    parameters: tuple[Any, ...] = ()  # its own, and those of the modules below it
    nearby: tuple[Any, ...] = ()  # its own, and those of the modules that called it

    def owns(self, address: int) -> bool:
        return any(
            0 <= address - each.data_ptr() < math.prod(each.shape) * each.element_size()
            for each in self.parameters
        )

    def lacks_bias(self, columns: int) -> bool:
        """Whether it has weights, and no parameter is at hand to be added after the call."""
        return bool(self.parameters) and all(math.prod(x.shape) != columns for x in self.nearby)


class Layers:
    def __init__(
        self,
        base: type,
        named: Callable[[Any], Iterable[tuple[str, Any]]],
        parameters: Callable[[Any, bool], Iterable[Any]],
    ) -> None:
        """`named` lists a module and all below it. `parameters` takes a module and `recurse`."""
        self._base, self.named, self._parameters = base, named, parameters
        self._paths: dict[int, tuple[weakref.ref[Any], str]] = {}

    def maker(self, up_to: str = "") -> Maker | None:
        """The innermost running module. The search ends at a function named `up_to`."""
        running: dict[int, Any] = {}
        for frame in _frames():
            if frame.f_code.co_name == up_to:
                break
            if frame.f_code.co_varnames[:1] == ("self",):
                owner = frame.f_locals.get("self")
                # A module under construction cannot list its parts yet.
                if self._is_module(owner) and frame.f_code.co_name != "__init__":
                    running[id(owner)] = owner
        if not running:
            return None
        module = next(iter(running.values()))
        nearby = [x for each in running.values() for x in self._parameters(each, False)]
        return Maker(self.path(module), tuple(self._parameters(module, True)), tuple(nearby))

    def _is_module(self, value: object) -> bool:
        return issubclass(type(value), self._base)  # isinstance would wake lazy proxies

    def path(self, module: Any) -> str:
        known = self._paths.get(id(module))
        if not known or known[0]() is not module:
            self._paths = {key: each for key, each in self._paths.items() if each[0]() is not None}
            for path, each in self._whole_model(module):
                self._paths[id(each)] = weakref.ref(each), _COMPILED.sub("", path)
        return self._paths[id(module)][1]

    def _whole_model(self, module: Any) -> list[tuple[str, Any]]:
        """The largest model in any caller's variables that holds the module.

        It need not be running: a script may call `model.encoder` by itself.
        """
        scopes = {id(x): x for frame in _frames() for x in (frame.f_locals, frame.f_globals)}
        models = {id(x): x for each in scopes.values() for x in list(each.values())}
        trees = [
            list(self.named(each))
            for each in models.values()
            if self._is_module(each) and "_parameters" in vars(each)  # it has been constructed
        ]
        holding = (tree for tree in trees if any(x is module for _, x in tree))
        return max(holding, key=len, default=list(self.named(module)))


def _frames() -> Iterator[FrameType]:
    """The program's, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__package__") != __package__:
            yield frame
        frame = frame.f_back

"""What a framework must provide. To add one, write `<kind>_adapter.py` with a `create`."""

from __future__ import annotations

from typing import Any, Protocol

from .source import Message

Tensor = Any  # the framework's own; it has `shape`, `dtype` and `data_ptr()`


class ChangedOperand(Exception):
    """The call changed the shape or strides of the operand that the text names."""


class Adapter(Protocol):
    leading_guard: int  # bytes of guard band before each tensor: GUARD, or 0

    def describe(self) -> Message:
        """`version`, and the `settings` in effect."""

    def empty(self, shape: list[int], dtype: str) -> Tensor: ...

    def compute(self, call: Message, buffers: dict[str, Tensor]) -> Tensor:
        """Runs the call's source on views of these flat buffers. The result is contiguous."""

    def release_memory(self) -> None: ...

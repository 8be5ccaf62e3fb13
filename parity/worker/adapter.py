"""What a framework must provide. To add one, write `<kind>_adapter.py` with a `create`."""

from __future__ import annotations

from typing import Any, Protocol

Tensor = Any  # the framework's own; it has `shape`, `dtype` and `data_ptr()`
Message = dict[str, Any]


class Unsupported(Exception):
    """This build lacks the capability. The text is `label: particulars`."""


class ChangedOperand(Exception):
    """The call changed the shape or strides of the operand that the text names."""


class Adapter(Protocol):
    def describe(self) -> Message:
        """`version`, and the `settings` in effect."""

    def empty(self, shape: list[int], dtype: str) -> Tensor: ...

    def compute(self, request: Message, buffers: dict[str, Tensor]) -> Tensor:
        """Makes the call on the requested views of these flat buffers; returns it contiguous."""

    def release_memory(self) -> None: ...


def transposition(request: Message, role: str, usual: str) -> str:
    """How this operand's transpose reaches the call: flag, view, copy, or not at all."""
    return (request["transpose"] or usual) if request["operands"][role]["transposed"] else ""

"""A call as Python source, which a worker runs and a repro script prints."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

Message = dict[str, Any]
CONTEXT_LOST = "CUDA context lost"


class Unsupported(Exception):
    """This build lacks the capability. The arguments are a label, and perhaps particulars."""


class Refusal(NamedTuple):
    """An error by which a framework declines a call. Any other is a failure."""

    label: str
    types: Sequence[str] = ()  # the error is of one of these,
    phrases: Sequence[str] = ()  # or has one of these in its text
    quoted: bool = False  # that text is worth keeping


class Source(NamedTuple):
    """Its lines start from the operands as they are stored, and leave their answer in `result`."""

    before: Sequence[str] = ()
    call: Sequence[str] = ()
    after: Sequence[str] = ()
    declined: str = ""  # why no build can make the call
    function: str = ""  # that the build must have, within the framework's module
    arguments: int = 0  # a user's function must take so many,
    keywords: Sequence[str] = ()  # and any function these
    own_kernel: str = ""  # the part of the call that cuBLAS alone cannot do
    refusals: Sequence[Refusal] = ()
    kernel: str = ""  # an expression, after the call, for the name of the kernel that ran

    @staticmethod
    def of(call: Message) -> Source:
        """Raises Unsupported if the call is declined."""
        source = Source(*call["source"])
        if source.declined:
            raise Unsupported(source.declined)
        return source

    @property
    def lines(self) -> list[str]:
        return [*self.before, *self.call, *self.after]

    def run(self, names: dict[str, Any]) -> None:
        """Raises Unsupported or CallFailed."""
        try:
            execute(self.lines, names)
        except (NameError, SyntaxError):  # these come from our spelling
            raise
        except Exception as error:
            kinds = {each.__name__ for each in type(error).__mro__}
            for label, types, phrases, quoted in self.refusals:
                if kinds.intersection(types) or any(each in str(error) for each in phrases):
                    raise Unsupported(label, *[error] * quoted) from None
            raise CallFailed(error) from None


class CallFailed(Exception):
    """The framework's own call raised, as opposed to our code around it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def execute(lines: Sequence[str], names: dict[str, Any]) -> None:
    if lines:
        exec(_compiled("\n".join(lines)), names)


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<framework call>", "exec")

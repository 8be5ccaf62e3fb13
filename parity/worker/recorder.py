"""Hands each matmul of a running program, with its tensors, to whoever judges it.

A message is a line of JSON. A call's is followed by the raw bytes of its tensors. The sender waits
while the socket is full, so no more than one call is ever on its way.
"""

from __future__ import annotations

import json
import os
import socket
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from .source import Message

if TYPE_CHECKING:  # a script must be the first to import NumPy, which reads its variables then
    from numpy.typing import NDArray

ALIGNMENT = 16  # bytes, as vector loads need


class Unrecordable(Exception):
    """Says why a call cannot be recorded."""


class Seen(NamedTuple):
    """A tensor of a call, in its logical shape."""

    form: Message  # shape, dtype, strides and offset
    values: NDArray[Any] | None  # on the host, in any type of the right size; None if not read
    parameter: bool = False

    def permuted(self, order: list[int]) -> Seen:
        form = {key: [self.form[key][axis] for axis in order] for key in ("shape", "strides")}
        values = None if self.values is None else self.values.transpose(order)
        return Seen({**self.form, **form}, values, self.parameter)


class Watcher(ABC):
    """Takes note of a program's calls, in the process that made it."""

    def __init__(self, ignored_thread: int | None = None) -> None:
        self._process = os.getpid()
        self._ignored_thread = ignored_thread  # the judge's, where it shares the process
        self._is_open = True

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._process

    @property
    def is_watching(self) -> bool:
        """A forked child is not: what it wrote would get mixed into its parent's."""
        is_ignored = self.is_forked or threading.get_ident() == self._ignored_thread
        return self._is_open and not is_ignored

    @abstractmethod
    def _count(self, reason: str) -> None: ...

    def leave_out(self, reason: str) -> None:
        if self.is_watching:
            self._count(reason)

    def attempt(self, op: str, step: Callable[[], Any]) -> Any:
        """Runs a step of the recording. Its failure is counted, and never stops the program."""
        try:
            return step()
        except Unrecordable as reason:
            self.leave_out(f"{reason} ({op})")
        except Exception as error:
            self.leave_out(f"its tensors could not be read: {type(error).__name__} ({op})")
        return None


class Recorder(Watcher):
    def __init__(self, channel: socket.socket, ignored_thread: int | None = None) -> None:
        super().__init__(ignored_thread)
        channel.setblocking(True)  # whatever default timeout the program has set
        self._channel = channel
        self._lock = threading.RLock()
        self._unsent: deque[list[Any]] = deque()

    def introduce(self, framework: str, facts: Message) -> None:
        self._send({"is": "framework", "framework": framework, **facts})

    def _count(self, reason: str) -> None:
        self._send({"is": "left out", "reason": reason})

    def record(self, call: Message, tensors: dict[str, Seen]) -> None:
        """`tensors` holds the operands by role, and the `result`."""
        forms, arrays = {}, []
        for role, (form, values, parameter) in tensors.items():
            forms[role] = {**form, "parameter": parameter, "sent": ""}
            if values is not None:
                # Transposing is slow, so a matrix that is stored by columns is sent by columns.
                by_columns = values.ndim > 1 and values.strides[-2] < values.strides[-1]
                forms[role]["sent"] = "t" if by_columns else "n"
                arrays.append(
                    (values.swapaxes(-1, -2) if by_columns else values).ravel().view("u1")
                )
        self._send({"is": "call", **call, "tensors": forms}, arrays)

    def wait(self) -> None:
        """Until every call so far has been judged."""
        if self.is_watching:
            with self._lock, suppress(OSError):
                self._send({"is": "waiting"})
                if not self._unsent:
                    self._channel.recv(1)

    def close(self) -> None:
        self._is_open = False  # Paddle's gradient hooks cannot be taken back
        with self._lock, self._channel, suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)  # forked children may hold it open too

    def _send(self, message: Message, arrays: Any = ()) -> None:
        with self._lock:
            self._unsent.append([json.dumps(message).encode() + b"\n", *arrays])
            if len(self._unsent) > 1:  # a signal handler has come between two parts of a message
                return
            try:
                while self._unsent:
                    for part in self._unsent[0]:
                        self._channel.sendall(part)
                    self._unsent.popleft()
            except BaseException as error:
                # After half a message, such as Ctrl-C leaves, nothing more could be understood.
                self._is_open = False
                self._unsent.clear()
                with self._channel, suppress(OSError):
                    self._channel.send(b" ")  # so that even a cut between two messages shows
                    self._channel.shutdown(socket.SHUT_WR)
                # The judge reports its own end. Any other error is a signal handler's.
                if not (isinstance(error, OSError) and error.errno):
                    raise

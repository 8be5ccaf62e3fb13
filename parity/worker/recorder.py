"""Hands each matmul of a running program, with its tensors, to whoever judges it.

A message is a line of JSON. A call's is followed by the raw bytes of its tensors. The sender waits
while the socket is full, so no more than one call is ever on its way.
"""

from __future__ import annotations

import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from numpy import ascontiguousarray
from numpy.typing import NDArray

from .spelling import Message

ALIGNMENT = 16  # bytes, as vector loads need


class Unrecordable(Exception):
    """Says why a call cannot be recorded."""


class Seen(NamedTuple):
    """A tensor of a call, in its logical shape."""

    form: Message  # shape, dtype, strides and offset
    values: NDArray[Any] | None  # on the host, in any type of the right size; None if not read
    parameter: bool = False

    def transposed(self) -> Seen:
        if len(self.form["shape"]) < 2:
            return self
        form = {
            key: [*self.form[key][:-2], *self.form[key][:-3:-1]] for key in ("shape", "strides")
        }
        values = None if self.values is None else self.values.swapaxes(-1, -2)
        return Seen({**self.form, **form}, values, self.parameter)


class Recorder:
    def __init__(self, channel: socket.socket, ignored_thread: int | None = None) -> None:
        self._channel = channel
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._ignored_thread = ignored_thread  # the judge's, where it shares the process

    @property
    def is_watching(self) -> bool:
        """A forked child is not: its messages would get mixed into its parent's."""
        return os.getpid() == self._process and threading.get_ident() != self._ignored_thread

    def introduce(self, framework: str, facts: Message) -> None:
        self._send({"is": "framework", "framework": framework, **facts})

    def leave_out(self, reason: str) -> None:
        self._send({"is": "left out", "reason": reason})

    def attempt(self, op: str, step: Callable[[], Any]) -> Any:
        """Runs a step of the recording. Its failure is counted, and never stops the program."""
        try:
            return step()
        except Unrecordable as reason:
            self.leave_out(f"{reason} ({op})")
        except Exception as error:
            self.leave_out(f"its tensors could not be read: {type(error).__name__} ({op})")
        return None

    def record(self, call: Message, tensors: dict[str, Seen]) -> None:
        """`tensors` holds the operands by role, and the `result`."""
        forms, arrays = {}, []
        for role, (form, values, parameter) in tensors.items():
            forms[role] = {**form, "parameter": parameter, "sent": ""}
            if values is not None:
                # Transposing is slow, so a matrix that is stored by columns is sent by columns.
                by_columns = values.ndim > 1 and values.strides[-2] < values.strides[-1]
                forms[role]["sent"] = "t" if by_columns else "n"
                arrays.append(ascontiguousarray(values.swapaxes(-1, -2) if by_columns else values))
        self._send({"is": "call", **call, "tensors": forms}, arrays)

    def close(self) -> None:
        self._process = 0  # Paddle's gradient hooks cannot be taken back
        with self._lock, self._channel, suppress(OSError):
            self._channel.shutdown(socket.SHUT_WR)  # forked children may hold it open too

    def _send(self, message: Message, arrays: Any = ()) -> None:
        with self._lock:
            try:
                self._channel.sendall(json.dumps(message).encode() + b"\n")
                for array in arrays:
                    self._channel.sendall(array.reshape(-1).view("u1"))
            except BaseException as error:
                # After half a message, such as Ctrl-C leaves, nothing more could be understood.
                self._channel.close()
                if not isinstance(error, OSError):  # the judge reports its own end
                    raise

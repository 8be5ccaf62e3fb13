"""Hands each matmul of a running program, with its tensors, to whoever judges it.

A message is a line of JSON. A call's is followed by the raw bytes of its tensors. The sender waits
while the socket is full. A message with tensors on a
GPU is held back, with all that follow it, until a batch is full. The program runs on while that
batch is judged.
"""

from __future__ import annotations

import json
import os
import socket
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from .source import Message

ALIGNMENT = 16  # bytes, as vector loads need
YES, NO = b"y", b"n"  # the judge's answers
_BATCH_BYTES, _BATCH_MESSAGES = 2**29, 512
_SOCKET_BYTES = 2**20  # or as many as the system allows
MOST_TOKENS = 2**13  # of a pass, for single ones to be picked out
_TOKEN_ROWS = 2**24  # that one trace keeps apart, at 72 bytes each


class Unrecordable(Exception):
    """Says why a call cannot be recorded."""


class Seen(NamedTuple):
    """A tensor of a call, in its logical shape."""

    form: Message  # shape, dtype, strides and offset
    # An array in any type of the right size, or a courier's flat tensor. None if it was not read.
    values: Any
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


class Courier(ABC):
    """Brings a framework's tensors from the GPU."""

    @abstractmethod
    def deliver(
        self, held: list[tuple[Message, Any]], offer: Callable[[Message], bool]
    ) -> list[Any]:
        """An array for each form and tensor, or None if its form says where else it is."""


class Recorder(Watcher):
    def __init__(
        self, channel: socket.socket, judges: bool = True, ignored_thread: int | None = None
    ) -> None:
        super().__init__(ignored_thread)
        channel.setblocking(True)  # whatever default timeout the program has set
        channel.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
        self._channel = channel
        self._lock = threading.RLock()
        self._unsent: deque[list[Any]] = deque()
        self.judges = judges  # if not, a call's sketches are enough
        self.courier: Courier | None = None
        self._held: list[tuple[Message, list[tuple[Message, Any]]]] = []
        self._held_bytes = 0
        self.token_rows = _TOKEN_ROWS  # that are left

    def keep_apart(self, rows: int) -> int:
        """A forward tensor's rows, or 0 if they are merged. Another trace may decode them."""
        rows *= rows <= min(self.token_rows, MOST_TOKENS)
        self.token_rows -= rows
        return rows

    def introduce(self, framework: str, facts: Message) -> None:
        self._post({"is": "framework", "framework": framework, **facts})

    @contextmanager
    def marking(self, mark: Callable[[str, Any], Any]) -> Iterator[None]:
        """`parity.mark` looks in `sys`, since this package may be loaded under another name."""
        marks = vars(sys).setdefault("_parity_marks", [])
        marks.append(mark)
        try:
            yield
        finally:
            marks.remove(mark)

    def _count(self, reason: str) -> None:
        self._post({"is": "left out", "reason": reason})

    def record(self, call: Message, tensors: dict[str, Seen]) -> None:
        """`tensors` holds the operands by role, and the `result`."""
        forms, parts = {}, []
        for role, (form, values, parameter) in tensors.items():
            forms[role] = {"sent": "", **form, "parameter": parameter}
            if values is not None and "sent" not in form:
                # Transposing is slow, so a matrix that is stored by columns is sent by columns.
                by_columns = values.ndim > 1 and values.strides[-2] < values.strides[-1]
                forms[role]["sent"] = "t" if by_columns else "n"
                values = (values.swapaxes(-1, -2) if by_columns else values).ravel().view("u1")
            if values is not None:
                parts.append((forms[role], values))
        self._post({"is": "call", **call, "tensors": forms}, parts)

    def _post(self, message: Message, parts: Any = ()) -> None:
        with self._lock:
            is_on_gpu = any(not _is_array(x) for _, x in parts)
            if not (self._held or is_on_gpu):
                self._send(message, [x for _, x in parts])
                return
            if not self._held:
                self._send({"is": "holding"})  # so that a sudden end shows as a gap
            self._held.append((message, [(f, x.copy() if _is_array(x) else x) for f, x in parts]))
            self._held_bytes += sum(x.nbytes for _, x in parts)
            if parts and (self._held_bytes > _BATCH_BYTES or len(self._held) > _BATCH_MESSAGES):
                self.flush()

    def flush(self) -> None:
        with self._lock:
            held, self._held, self._held_bytes = self._held, [], 0
            if not (held and self.courier and self.is_watching):
                return
            waiting = [each for _, parts in held for each in parts if not _is_array(each[1])]
            try:
                fetched = iter(
                    self.courier.deliver(waiting, lambda x: self._ask({"is": "stage", **x}))
                )
            except Exception:  # such as a GPU that the program has crashed; the gap is known
                self._is_open = False
                return
            arrays = [x if _is_array(x) else next(fetched) for _, parts in held for _, x in parts]
            batch = {"is": "batch", "messages": [message for message, _ in held]}
            self._send(batch, [x for x in arrays if x is not None])

    def wait(self) -> None:
        """Until every call so far has been judged."""
        if self.is_watching:
            self.flush()
            self._ask({"is": "waiting"})

    def _ask(self, message: Message) -> bool:
        with self._lock, suppress(OSError):
            self._send(message)
            return not self._unsent and self._channel.recv(1) == YES
        return False

    def close(self) -> None:
        self.flush()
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


def _is_array(values: Any) -> bool:
    """NumPy is not imported here: a script must be the first to, since it reads variables then."""
    return type(values).__name__ == "ndarray"

"""The worker's loop: a JSON request in, its framework calls, a JSON reply out."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import json
import math
import os
import platform
import signal
import sys
import time
from multiprocessing.connection import Connection

from . import cublas, driver
from .adapter import Adapter, ChangedOperand, Tensor
from .memory import GUARD, DeviceMemory, HostMemory
from .source import CONTEXT_LOST, CallFailed, Message, Unsupported
from .sources import sources_of

_PR_SET_PDEATHSIG = 1
# After a call past either, the framework's cache is handed back to the others.
_LARGE_BYTES, _LARGE_WORK = 2**29, 2**38

Buffers = dict[str, Tensor]  # flat, by role


class Worker:
    def __init__(self, hello: Message, shared_file: int, progress_file: int) -> None:
        on_gpu = hello["device"] == "cuda"
        self.pid, self.progress_file = os.getpid(), progress_file
        self.log = cublas.start_log() if on_gpu else None
        gc.disable()  # collections would take a quarter of the framework's import
        module = importlib.import_module(f".{hello['kind']}_adapter", __package__)
        gc.freeze()
        gc.enable()
        earlier = set(sys.modules)
        self.adapter: Adapter = module.create(hello["device"], hello["settings"])
        self.function, self.loaded = hello["settings"]["function"], set(sys.modules) - earlier
        self.memory = DeviceMemory() if on_gpu else HostMemory(shared_file)

    def describe(self, _: Message) -> Message:
        loaded = None if self.log is None else cublas.loaded_version()
        return {**self.adapter.describe(), "python": platform.python_version(), "cublas": loaded}

    def sources(self, _: Message) -> Message:
        return {"sources": sources_of(self.function, self.loaded)}

    def compute(self, request: Message) -> Message:
        """Each call has its own part of the shared memory, which begins at its `start`."""
        if "shared" in request:
            self.memory.open(request["shared"])
        verbose = cublas.logging_every_call if request["verbose"] else contextlib.nullcontext
        self._read_log()
        try:
            with verbose():
                return {"replies": self._compute(request)}
        finally:
            if any(_is_large(call) for call in request["calls"]):
                self.adapter.release_memory()

    def _compute(self, request: Message) -> list[Message]:
        # All copies in, all calls, all copies out: the GPU is not waited for between calls.
        # Every result is kept to the end, so that no later call is handed its memory.
        calls, made = request["calls"], []
        # A user's function may return the same buffer each time, as a CUDA graph does.
        one_by_one = request["one_by_one"] or self.function
        inputs = [self._copy_in(call) for call in calls]
        self.memory.synchronize()
        seconds = request["seconds"]  # JSON has no infinity, and holds null in its place
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        for number, (call, buffers) in enumerate(zip(calls, inputs)):  # noqa: B905 (Python 3.9)
            os.pwrite(self.progress_file, number.to_bytes(4, "little"), 0)
            made.append(self._call(call, buffers))
            if one_by_one:
                self._copy_out([call], made[-1:])
            if request["marks"]:  # in the GPU's own time, so that a fault there stops them
                self.memory.fill_with_nan(self.memory.address + request["marks"] + number, 1)
            if time.monotonic() > deadline:
                break
        if not one_by_one:
            self._copy_out(calls, made)
        for number, (result, _) in enumerate(made):
            if result is not None:  # its operands show whether the call changed them
                self._return_operands(calls[number], inputs[number])
        self.memory.synchronize()
        return [reply for _, reply in made]

    def _copy_in(self, call: Message) -> Buffers:
        """Each buffer lies between its guard bands, in one allocation."""
        buffers, start, lead = {}, self.memory.address + call["start"], self.adapter.leading_guard
        for role, slot in call["operands"].items():
            skipped = slot["guard"] if lead else 0
            whole = self.adapter.empty([skipped + slot["size"] + slot["guard"]], slot["dtype"])
            size = lead + slot["bytes"] + GUARD
            self.memory.copy(whole.data_ptr(), start + slot["at"] - lead, size)
            buffers[role] = whole[skipped:] if lead else whole
        if not call["out"]:
            wanted = call["result"]
            buffers["out"] = self.adapter.empty(wanted["shape"], wanted["dtype"])
            self.memory.fill_with_nan(buffers["out"].data_ptr(), wanted["bytes"])
        return buffers

    def _call(self, call: Message, buffers: Buffers) -> tuple[Tensor | None, Message]:
        # Unless it is the `out=` tensor, the one full of NaN is freed just before the call. The
        # allocator then hands the call memory in which an element left unwritten shows.
        if not call["out"]:
            del buffers["out"]
        reply: Message
        result, began = None, time.monotonic()
        try:
            result = self.adapter.compute(call, buffers)
            reply = {"status": "ok", "kernel": call.get("kernel", "")}
        except Unsupported as error:
            reply = _reply("unsupported", *error.args)
        except ChangedOperand as role:
            reply = {"status": "ok", "reshaped": str(role)}
        except CallFailed as failure:
            reply = dict(_failure(failure.error), refused=True)
        except Exception as error:
            reply = _failure(error)
        finally:
            if os.getpid() != self.pid:  # the call forked, and its child must not answer too
                os._exit(0)
        return result, dict(reply, log=self._read_log(), seconds=time.monotonic() - began)

    def _copy_out(self, calls: list[Message], made: list[tuple[Tensor | None, Message]]) -> None:
        self.memory.synchronize()
        for call, (result, reply) in zip(calls, made):  # noqa: B905 (time may have run out)
            if result is None:
                continue
            shape, wanted = list(result.shape), call["result"]
            if math.prod(shape) * result.element_size() == wanted["bytes"]:
                slot = self.memory.address + call["start"] + wanted["at"]
                self.memory.copy(slot, result.data_ptr(), wanted["bytes"])
            reply.update(shape=shape, dtype=str(result.dtype).rpartition(".")[2])
        self.memory.synchronize()

    def _return_operands(self, call: Message, buffers: Buffers) -> None:
        start, lead = self.memory.address + call["start"], self.adapter.leading_guard
        for role, slot in call["operands"].items():
            size = lead + slot["bytes"] + GUARD
            self.memory.copy(start + slot["at"] - lead, buffers[role].data_ptr() - lead, size)

    def _read_log(self) -> str:
        return "" if self.log is None else cublas.read_log(self.log)

    def answer(self, request: Message) -> Message:
        try:
            return {"status": "ok", **getattr(self, request["do"])(request)}
        except Exception as error:
            try:
                self.memory.synchronize()
            except driver.DriverError as fault:  # every later call in this context would fail too
                return _reply("crash", CONTEXT_LOST, fault)
            return _failure(error)


def _is_large(call: Message) -> bool:
    return bool(call["bytes"] > _LARGE_BYTES or call["multiply_adds"] > _LARGE_WORK)


def _reply(status: str, label: str, particulars: object = "") -> Message:
    return {"status": status, "detail": [label, " ".join(str(particulars)[:5000].split())[:400]]}


def _failure(error: BaseException) -> Message:
    return _reply("error", type(error).__name__, error)


def main(socket: int, shared_file: int, progress_file: int) -> None:
    if sys.platform == "linux":  # a hung call cannot notice that the socket has closed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with Connection(socket) as connection, contextlib.suppress(EOFError, ConnectionError):

        def send(reply: Message, request: Message) -> None:
            connection.send_bytes(json.dumps({**reply, "answers": request["number"]}).encode())

        hello = json.loads(connection.recv_bytes())
        try:
            worker = Worker(hello, shared_file, progress_file)
        except Exception as error:
            return send(_failure(error), hello)
        gc.freeze()  # so that collections do not walk the framework's millions of objects
        send({"status": "ok"}, hello)
        while True:
            request = json.loads(connection.recv_bytes())
            send(worker.answer(request), request)

"""The worker's loop: a JSON request in, one framework call, a JSON reply out."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import json
import math
import platform
import signal
import sys
from multiprocessing.connection import Connection

from . import cublas, driver
from .adapter import Adapter, ChangedOperand, Tensor, Unsupported
from .memory import DeviceMemory, HostMemory
from .spelling import Message

_PR_SET_PDEATHSIG = 1
_LARGE_CASE = 2**29  # bytes; after one, the framework's cache is handed back to the others


class Worker:
    def __init__(self, hello: Message, shared_file: int) -> None:
        on_gpu = hello["device"] == "cuda"
        self.log = cublas.start_log() if on_gpu else None
        module = importlib.import_module(f".{hello['kind']}_adapter", __package__)
        self.adapter: Adapter = module.create(hello["device"], hello["settings"])
        self.memory = DeviceMemory() if on_gpu else HostMemory(shared_file)

    def describe(self, _: Message) -> Message:
        loaded = None if self.log is None else cublas.loaded_version()
        return {**self.adapter.describe(), "python": platform.python_version(), "cublas": loaded}

    def compute(self, request: Message) -> Message:
        if "shared" in request:
            self.memory.open(request["shared"])
        verbose = cublas.logging_every_call if request["verbose"] else contextlib.nullcontext
        self._read_log()
        try:
            with verbose():
                reply = self._compute(request)
        finally:
            if request["result"]["at"] + request["result"]["bytes"] > _LARGE_CASE:
                self.adapter.release_memory()
        return {**reply, "log": self._read_log()}

    def _read_log(self) -> str:
        return "" if self.log is None else cublas.read_log(self.log)

    def _compute(self, request: Message) -> Message:
        memory, slots, wanted = self.memory, request["operands"], request["result"]
        buffers = {role: self.adapter.empty([s["size"]], s["dtype"]) for role, s in slots.items()}
        for role, slot in slots.items():
            memory.copy(buffers[role].data_ptr(), memory.address + slot["at"], slot["bytes"])
        # Unless it is the `out=` tensor, this is freed at once, so that the allocator hands the
        # call memory in which an element left unwritten shows.
        buffers["out"] = self._tensor_of_nans(wanted)
        if not request["out"]:
            del buffers["out"]
        memory.synchronize()

        result = self.adapter.compute(request, buffers)
        memory.synchronize()

        shape, dtype = list(result.shape), str(result.dtype).rpartition(".")[2]
        if math.prod(shape) * result.element_size() == wanted["bytes"]:
            memory.copy(memory.address + wanted["at"], result.data_ptr(), wanted["bytes"])
        # The operands go back too: they show what went in, and whether the call changed it.
        for role, slot in slots.items():
            memory.copy(memory.address + slot["at"], buffers[role].data_ptr(), slot["bytes"])
        memory.synchronize()
        return {"shape": shape, "dtype": dtype}

    def _tensor_of_nans(self, slot: Message) -> Tensor:
        tensor = self.adapter.empty(slot["shape"], slot["dtype"])
        self.memory.fill_with_nan(tensor.data_ptr(), slot["bytes"])
        return tensor

    def answer(self, request: Message) -> Message:
        try:
            return {"status": "ok", **getattr(self, request["do"])(request)}
        except Unsupported as error:
            return _reply("unsupported", *error.args)
        except ChangedOperand as role:
            return {"status": "ok", "reshaped": str(role)}
        except Exception as error:
            try:
                self.memory.synchronize()
            except driver.DriverError as fault:  # every later call in this context would fail too
                return _reply("crash", "CUDA context lost", fault)
            return _failure(error)


def _reply(status: str, label: str, particulars: object = "") -> Message:
    return {"status": status, "detail": [label, " ".join(str(particulars)[:5000].split())[:400]]}


def _failure(error: BaseException) -> Message:
    return _reply("error", type(error).__name__, error)


def main(socket: int, shared_file: int) -> None:
    if sys.platform == "linux":  # a hung call cannot notice that the socket has closed
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with Connection(socket) as connection, contextlib.suppress(EOFError, ConnectionError):
        hello = json.loads(connection.recv_bytes())
        try:
            worker = Worker(hello, shared_file)
        except Exception as error:
            connection.send_bytes(json.dumps(_failure(error)).encode())
            return
        reply: Message = {"status": "ok"}
        while True:
            connection.send_bytes(json.dumps(reply).encode())
            reply = worker.answer(json.loads(connection.recv_bytes()))

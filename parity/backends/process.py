"""One worker process: its messages, its output and its end."""

import contextlib
import json
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import msgspec

import parity.worker

Message = dict[str, Any]
_START = Path(parity.worker.__file__).with_name("start.py")
_KEPT_OUTPUT = 4096


class WorkerProcess:
    def __init__(self, python: str, env: dict[str, str], shared_file: int) -> None:
        self._connection, theirs = Pipe()
        self._progress = tempfile.TemporaryFile()  # noqa: SIM115 (`kill` closes it)
        self._requests = self._awaited = 0
        with theirs:
            descriptors = theirs.fileno(), shared_file, self._progress.fileno()
            self._process = subprocess.Popen(
                [python, _START, *map(str, descriptors)],
                env=env,
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                bufsize=0,
                start_new_session=True,  # Ctrl-C is ours to handle, and its children end with it
            )
        self._output = b""
        self._reader = threading.Thread(target=self._keep_end_of_output, daemon=True)
        self._reader.start()

    def _keep_end_of_output(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as stream:
            while chunk := stream.read(2**16):
                self._output = (self._output + chunk)[-_KEPT_OUTPUT:]

    def send(self, message: Message) -> None:
        self._sent, self._output = time.monotonic(), b""
        self._requests += 1
        os.pwrite(self._progress.fileno(), bytes(4), 0)
        message = {**message, "number": self._requests}
        # msgspec is far faster on a hunt's many calls, but refuses paths that are not UTF-8.
        data = msgspec.json.encode(message) if "calls" in message else json.dumps(message).encode()
        with contextlib.suppress(ConnectionError):  # `receive` reports the death
            self._connection.send_bytes(data)

    @property
    def is_busy(self) -> bool:
        return self._awaited < self._requests and not self._connection.poll()

    def receive(self, timeout: float) -> Message:
        """The reply to the last message, or a `crash` or `timeout` in its place.

        Each call in the message has `timeout` seconds. `reached` is the one that had begun last.
        """
        self._awaited = self._requests
        reached, deadline = 0, self._sent + timeout
        with contextlib.suppress(EOFError, ConnectionError):
            # In steps, because a dead worker's children may hold the socket open.
            while not self._connection.poll(max(0, min(deadline - time.monotonic(), 0.2))):
                if self._process.poll() is not None:
                    raise EOFError
                if self._reached() != reached:
                    reached, deadline = self._reached(), time.monotonic() + timeout
                if time.monotonic() >= deadline:
                    return self._failure("timeout", "no answer", f"waited {timeout:g} s")
            reply: Message = json.loads(self._connection.recv_bytes())
            if reply.pop("answers", None) != self._requests:
                return self._failure("crash", "replies out of step", "one answers another request")
            return reply if reply["status"] == "ok" else {**reply, "reached": self._reached()}
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        reached = self._reached()
        self.kill()
        return {"status": "crash", "detail": self._obituary(), "reached": reached}

    def _reached(self) -> int:
        return int.from_bytes(os.pread(self._progress.fileno(), 4, 0), "little")

    def _failure(self, status: str, *detail: str) -> Message:
        return {"status": status, "detail": detail, "reached": self._reached()}

    def _obituary(self) -> list[str]:
        code = self._process.returncode
        how = f"exited with status {code}" if code >= 0 else f"{signal.strsignal(-code)}"
        self._reader.join(1)
        # Crash dumps hold addresses and process numbers, which would make equal runs differ.
        lines = re.findall(r"[^\x00-\x1f]+", self._output.decode(errors="replace").strip())
        lines = [line for line in lines[-1:] if "0x" not in line]
        return [f"worker died ({how})", lines[-1][-300:] if lines else ""]

    def kill(self) -> None:
        if not self._connection.closed:
            self._connection.close()
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._progress.close()

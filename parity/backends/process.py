"""One worker process: its messages, its output and its end."""

import contextlib
import json
import os
import re
import signal
import subprocess
import threading
import time
from multiprocessing import Pipe
from pathlib import Path
from typing import Any

import parity.worker

Message = dict[str, Any]
_START = Path(parity.worker.__file__).with_name("start.py")
_KEPT_OUTPUT = 4096


class WorkerProcess:
    def __init__(self, python: str, env: dict[str, str], shared_file: int) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            descriptors = theirs.fileno(), shared_file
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
        with contextlib.suppress(ConnectionError):  # `receive` reports the death
            self._connection.send_bytes(json.dumps(message).encode())

    def receive(self, timeout: float) -> Message:
        """The reply to the last message, or a `crash` or `timeout` in its place."""
        deadline = self._sent + timeout
        with contextlib.suppress(EOFError, ConnectionError):
            # In steps, because a dead worker's children may hold the socket open.
            while not self._connection.poll(max(0, min(deadline - time.monotonic(), 1))):
                if self._process.poll() is not None:
                    raise EOFError
                if time.monotonic() >= deadline:
                    return {"status": "timeout", "detail": ["no answer", f"waited {timeout:g} s"]}
            reply: Message = json.loads(self._connection.recv_bytes())
            return reply
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
        self.kill()
        return {"status": "crash", "detail": self._obituary()}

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

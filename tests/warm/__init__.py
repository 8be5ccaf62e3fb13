"""Python processes that start at once, because they are forked from one that has done the imports.

Importing torch, pandas and Paddle costs seconds, and the tests start hundreds of processes. So each
name in `IMPORTS` has a server, and a small launcher that is run in place of `python`. What
runs is still the real program with the real frameworks.

Processes start in the ordinary way on a GPU, where cuBLAS reads its settings as it loads, and
wherever a variable that an import may read differs from the server's.
"""

import contextlib
import marshal
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

HERE = Path(__file__).parent
FOLDER_VARIABLE = "PARITY_TEST_SERVERS"
# What each server imports. A worker's has only its framework, as a real worker does.
IMPORTS = {
    "torch": ["torch", "multiprocessing.connection"],
    "paddle": ["paddle", "multiprocessing.connection"],
    "parity": ["parity.cli", "parity.api", "jinja2"],
}


@contextlib.contextmanager
def serving(**variables):
    """Sets these variables and starts the servers. Each imports nothing until it is first used."""
    # Every server, and all that it forked, ends when this pipe closes.
    lifeline, held = os.pipe()
    with (
        tempfile.TemporaryDirectory(prefix="warm-") as folder,
        mock.patch.dict(os.environ, {**variables, FOLDER_VARIABLE: folder}),
        os.fdopen(held, "wb"),
    ):
        Path(folder, "environment").write_bytes(marshal.dumps(dict(os.environ)))
        for name in IMPORTS:
            launcher = Path(folder, name)
            launcher.write_text(
                f'#!/bin/sh\nexec "{sys.executable}" -IS "{HERE / "launcher.py"}" "$0" "$@"\n'
            )
            launcher.chmod(0o755)
            with socket.socket(socket.AF_UNIX) as listener:
                listener.bind(f"{launcher}.socket")
                listener.listen()
                descriptors = listener.fileno(), lifeline
                command = [sys.executable, "-m", "warm.server", name, *map(str, descriptors)]
                # In the background, so that a test can check that it leaves no child process.
                background = ["sh", "-c", '"$@" >/dev/null 2>&1 &', "sh", *command]
                subprocess.run(background, pass_fds=descriptors, cwd=HERE.parent, check=True)
        os.close(lifeline)
        yield


def python(name):
    """An interpreter that has already imported `IMPORTS[name]`."""
    import torch

    if torch.cuda.is_available():
        return sys.executable
    return str(Path(os.environ[FOLDER_VARIABLE], name))


def share_work():
    """From now on this process forks its workers."""
    from parity.backends import framework, launch

    def interpreter(spec):
        if spec.python or launch.interpreter(spec) != sys.executable:
            return launch.interpreter(spec)
        return python("paddle" if spec.kind == "paddle" else "torch")

    # Only where workers start: a repro script must still name the real interpreter.
    framework.launch = SimpleNamespace(**vars(launch) | {"interpreter": interpreter})

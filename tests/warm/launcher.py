"""Runs in place of `python`: hands arguments and files to a server, and ends as its fork does."""

import contextlib
import marshal
import os
import signal
import socket
import sys

# No import reads a variable that begins like this, so a fork can take a new value.
READ_LATE = (
    *("PARITY_", "PYTEST_", "CUDA_VISIBLE_DEVICES", "CXX", "TORCH_PYTHON", "PADDLE_PYTHON"),
    "TORCHINDUCTOR_CACHE_DIR",  # a capture sets it, by importing torch's compiler
    *("RANK", "WORLD_SIZE", "LOCAL_", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "TORCH_NCCL_"),
    "GLOO_SOCKET_IFNAME",
    *("COLUMNS", "LINES", "NO_COLOR", "PWD", "OLDPWD", "SHLVL", "_"),
)


def read_early(environment):
    return {name: value for name, value in environment.items() if not name.startswith(READ_LATE)}


def open_descriptors():
    for name in os.listdir("/dev/fd"):  # noqa: PTH208 (pathlib is slow to import)
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            os.fstat(int(name))
            yield int(name)


def main(launcher, *arguments):
    with open(f"{launcher.rpartition('/')[0]}/environment", "rb") as file:  # noqa: PTH123
        served = marshal.load(file)
    # The server's PYTHONPATH only says where `parity` is, so a process may do without it.
    if read_early(served) != read_early({"PYTHONPATH": served["PYTHONPATH"], **os.environ}):
        os.execv(sys.executable, [sys.executable, *arguments])
    descriptors = list(open_descriptors())
    late = {name: value for name, value in os.environ.items() if name.startswith(READ_LATE)}
    server = socket.socket(socket.AF_UNIX)
    server.connect(f"{launcher}.socket")
    request = marshal.dumps((arguments, os.getcwd(), late, descriptors))  # noqa: PTH109
    socket.send_fds(server, [request], descriptors)
    replies = server.makefile()
    fork = int(replies.readline())
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda number, _: os.kill(fork, number))
    status = int(replies.readline())
    if status < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])

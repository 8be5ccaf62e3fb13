"""Prints the build of PyTorch and Paddle that fits this machine: `cpu`, or one like `cu130`.

Where none fits, it prints the reason instead. `make setup` runs it before anything is installed,
so it needs only the standard library.
"""

from __future__ import annotations

import ctypes
import os
import platform
from typing import NamedTuple

Version = tuple[int, int]


class Build(NamedTuple):
    cuda: Version
    oldest_gpu: Version  # as compute capabilities; both frameworks have kernels for this range
    newest_gpu: Version


# Oldest first. CUDA 12.6 has no Blackwell kernels, and the later wheels have none for Volta.
BUILDS = {
    "cu126": Build((12, 6), (7, 0), (9, 0)),
    "cu129": Build((12, 9), (7, 5), (12, 1)),
    "cu130": Build((13, 0), (7, 5), (12, 1)),
}

# What cuInit answers where there is no GPU. A toolkit's stub library stands in at link time only.
_STUB_LIBRARY, _NO_DEVICE = 34, 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Machine(NamedTuple):
    driver: Version  # the newest CUDA that the driver supports
    gpu: Version  # the compute capability of the first visible GPU, which is the one parity uses


class NoBuild(Exception):
    pass


def ask_driver() -> Machine | None:
    """None where there is no GPU. A driver that is there but fails is not taken for that."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        check(getattr(cuda, function)(ctypes.byref(answer), *arguments))
        return answer.value

    def check(status: int) -> None:
        if status:
            text = ctypes.c_char_p()
            cuda.cuGetErrorString(status, ctypes.byref(text))
            why = text.value.decode() if text.value else f"error {status}"
            raise NoBuild(f"The NVIDIA driver fails: {why}. Check nvidia-smi.")

    status = cuda.cuInit(0)
    if status in (_STUB_LIBRARY, _NO_DEVICE):
        return None
    check(status)
    version, device = ask("cuDriverGetVersion"), ask("cuDeviceGet", 0)
    major = ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
    minor = ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
    return Machine((version // 1000, version % 1000 // 10), (major, minor))


def choose(machine: Machine | None, processor: str = "x86_64", has_paddle: bool = False) -> str:
    if machine is None:
        return "cpu"
    gpu, driver = "sm{}{}".format(*machine.gpu), "{}.{}".format(*machine.driver)
    for_gpu = [name for name, b in BUILDS.items() if b.oldest_gpu <= machine.gpu <= b.newest_gpu]
    if not for_gpu:
        raise NoBuild(
            f"No known build of PyTorch and Paddle has kernels for this GPU, {gpu}. "
            "If there is another GPU, name it in CUDA_VISIBLE_DEVICES."
        )
    # A driver runs builds for any CUDA of its own major version, and for all earlier ones.
    runnable = [name for name in for_gpu if BUILDS[name].cuda[0] <= machine.driver[0]]
    if not runnable:
        needed = "{}.{}".format(*BUILDS[for_gpu[0]].cuda)
        raise NoBuild(
            f"The driver supports CUDA {driver}, and the oldest build for {gpu} is for CUDA "
            f"{needed}. Update the driver."
        )
    if processor != "x86_64" and not has_paddle:
        raise NoBuild(
            f"Paddle's GPU builds are for x86_64, and this is {processor}. Build Paddle, and "
            "point PARITY_PADDLE_PYTHON at its interpreter."
        )
    # A build newer than the driver cannot have its PTX compiled, so it is the last choice.
    not_newer = [name for name in runnable if BUILDS[name].cuda <= machine.driver]
    return not_newer[-1] if not_newer else runnable[0]


if __name__ == "__main__":
    try:
        has_paddle = bool(os.environ.get("PARITY_PADDLE_PYTHON"))
        print(choose(ask_driver(), platform.machine(), has_paddle))
    except NoBuild as reason:
        print(reason)

"""The architecture that a run asks about, and the device that it really has."""

import platform
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from parity.core.arch import DEFAULT_ARCH, Arch, arch_of_gpu
from parity.core.config import BackendSpec
from parity.core.errors import SetupError, bad_choice
from parity.core.rows import DEVICES
from parity.core.version import __version__
from parity.worker import driver


@dataclass(frozen=True, slots=True)
class Target:
    arch: Arch
    gpu: Arch | None  # the attached one; None on a CPU

    @property
    def device(self) -> str:
        return "cuda" if self.gpu else "cpu"

    def fidelity(self, spec: BackendSpec) -> str:
        if self.gpu and spec.arrays != "numpy":
            return "measured" if self.gpu == self.arch else "policy"
        return spec.traits.cpu_fidelity

    def memory_budget(self) -> int:
        """A share of all memory, not of what is free, so that every run skips the same cases."""
        if self.gpu:
            return int(torch.cuda.get_device_properties(0).total_memory * 0.85)
        return psutil.virtual_memory().total // 2

    def free_memory(self) -> int:
        return torch.cuda.mem_get_info()[0] if self.gpu else psutil.virtual_memory().available

    def machine(self) -> dict[str, Any]:
        cpu = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        machine: dict[str, Any] = {"parity": __version__, "cpu": cpu}
        if self.gpu:
            gpu = torch.cuda.get_device_properties(0)
            machine |= {"gpu": gpu.name, "gpu_arch": self.gpu.name}
            machine |= {"sm_count": gpu.multi_processor_count, "driver": driver.version()}
        return machine


def find_target(arch: Arch | None, device: str = "auto") -> Target:
    if device not in (choices := ("auto", *DEVICES)):
        raise bad_choice("device", device, choices)
    if device == "cpu" or (device == "auto" and not torch.cuda.is_available()):
        return Target(arch or DEFAULT_ARCH, None)
    if not torch.cuda.is_available():
        raise SetupError(f"--device cuda: {why_no_gpu()} Or pass --device cpu.")
    gpu = arch_of_gpu("sm{}{}".format(*torch.cuda.get_device_capability(0)))
    return Target(arch or gpu, gpu)


def why_no_gpu() -> str:
    if torch.version.cuda is None:
        return f"PyTorch {torch.__version__} is a CPU build. With a GPU, install a CUDA build."
    return "PyTorch sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."

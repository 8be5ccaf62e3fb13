"""cuBLAS as a backend on any machine: a profile's recorded choices, computed by the twin."""

import shlex
from pathlib import Path
from typing import Any

import torch

from parity.backends.base import Job, Outcome, Partial
from parity.backends.own_kernel import lacks, replay, replay_on_cpu
from parity.backends.target import Target, find_target
from parity.core.config import BackendSpec
from parity.core.labels import Detail
from parity.core.sizes import show_size
from parity.cublas.profile import (
    NOT_RECORDED,
    Source,
    file_to_extend,
    read_profile,
    recorded_as,
)
from parity.kernel import twin
from parity.kernel.planner import simplest
from parity.ops.matmul.case import is_plain_matmul
from parity.worker import cublas


class RecordedBackend:
    def __init__(self, spec: BackendSpec, target: Target) -> None:
        assert spec.profile is not None
        self.target, self.profile = target, read_profile(spec.profile)
        source = self.profile.source
        workspace = self.profile.arch.workspace if spec.workspace is None else spec.workspace
        self.workspace = workspace
        self._file = file_to_extend(spec.profile)
        self.info: dict[str, Any] = {
            "kind": spec.kind,
            "fidelity": spec.traits.cpu_fidelity,
            "version": source.cublas,
            "cublas": source.cublas,
            "settings": {"workspace": workspace, "tf32": False},
            "gpu": source.gpu,
            "profile": spec.profile,
            "arch": source.arch,
            "notes": self._notes(Path(spec.profile).name),
        }

    def wait_until_ready(self) -> None:
        twin.library()

    def submit(self, job: Job | Partial) -> None:
        self._job = job

    def collect(self) -> Outcome:
        job, case = self._job, recorded_as(self._job.case)
        del self._job
        if self.workspace not in (sizes := self.profile.sizes):
            choices = f"choose {' or '.join(map(show_size, sizes))}"
            return Outcome("unsupported", Detail("the profile lacks this workspace size", choices))
        if not is_plain_matmul(case):
            return Outcome("unsupported", Detail("a profile cannot hold this kind of call"))
        if case.name not in self.profile.cases:
            command = shlex.join(["parity", "profile", "--case", case.name, "--out", self._file])
            return Outcome("unsupported", Detail(NOT_RECORDED, f"on its GPU, run `{command}`"))
        choice = self.profile.cases[case.name][sizes.index(self.workspace)]
        product = job.product
        plan, seen = choice.check.plan, choice.observed(case)
        if plan is None:
            return Outcome("unsupported", choice.check.why_not, observed=seen)
        # A GPU with the same tensor core gives the twin's bits, and far sooner.
        core, gpu = self.profile.arch.tensor_core, self.target.gpu
        if gpu and gpu.tensor_core == core and not lacks(self.target, product.arithmetic):
            output = replay(product, plan, self.target)
        else:
            output = replay_on_cpu(product, plan, core)
        return Outcome("ok", output=output, plans=(simplest(plan, product),), observed=seen)

    def close(self) -> None:
        """There is nothing to stop."""

    def _notes(self, name: str) -> list[str]:
        source = self.profile.source
        if self.target.gpu and not source.is_like(here := this_source()):
            return [f"The profile {name} speaks for {source}, not for this {here}."]
        if self.profile.arch != self.target.arch:
            return [f"The profile {name} speaks for {source}, not for {self.target.arch}."]
        return []


def this_source() -> Source:
    """The attached GPU, and the cuBLAS that PyTorch loaded."""
    target = find_target(None, "cuda")
    machine, version = target.machine(), cublas.loaded_version() or "unknown"
    gpu, arch, sm_count = (machine[key] for key in ("gpu", "gpu_arch", "sm_count"))
    return Source(gpu, arch, sm_count, version, str(torch.__version__))

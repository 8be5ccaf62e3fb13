"""The backends of one run, started side by side and closed together."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from operator import attrgetter

import torch

from parity.backends import trust
from parity.backends.base import Backend, Job, Outcome
from parity.backends.framework import FrameworkBackend
from parity.backends.own_kernel import KernelBackend
from parity.backends.target import Target
from parity.core.config import BackendSpec
from parity.core.errors import SetupError
from parity.numerics import passes
from parity.worker.driver import DriverError


class Pool:
    """A context manager."""

    def __init__(self, target: Target, timeout: float) -> None:
        self.target, self.timeout = target, timeout
        self.backends: dict[str, Backend] = {}

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for name in list(self.backends):
            self.stop(name)
        if isinstance(error, torch.OutOfMemoryError | DriverError):
            why = str(error).partition(". ")[0]
            raise SetupError(f"the GPU failed: {why}. Check nvidia-smi for other programs.")
        if isinstance(error, OSError | MemoryError):
            raise SetupError(f"the system refused a resource: {error!r}. Check memory and ulimit.")

    def start(
        self, specs: Iterable[BackendSpec], key: Callable[[BackendSpec], str] = attrgetter("name")
    ) -> None:
        started = []
        for spec in specs:
            trust.remember(spec)
            started.append(self._create(spec))
            self.backends[key(spec)] = started[-1]
        # On a first run two libraries are compiled, while the workers import their frameworks.
        with ThreadPoolExecutor(1) as builder:
            numerics = builder.submit(passes.library, self.target.device)
            for backend in sorted(started, key=lambda each: not isinstance(each, KernelBackend)):
                backend.wait_until_ready()
            numerics.result()

    def compute(self, job: Job, names: Iterable[str] | None = None) -> dict[str, Outcome]:
        return self.submit(job, names)()

    def submit(
        self, job: Job, names: Iterable[str] | None = None
    ) -> Callable[[], dict[str, Outcome]]:
        """Returns the call that waits for the outcomes."""
        chosen = list(self.backends if names is None else names)
        for name in chosen:
            self.backends[name].submit(job)
        return lambda: {name: self.backends[name].collect() for name in chosen}

    def stop(self, name: str) -> None:
        self.backends.pop(name).close()

    def _create(self, spec: BackendSpec) -> Backend:
        if spec.kind == "kernel":
            return KernelBackend(spec, self.target)
        chosen = spec.workspace is not None or "CUBLAS_WORKSPACE_CONFIG" in spec.env
        if self.target.fidelity(spec.kind) == "policy" and not chosen:
            spec = replace(spec, workspace=self.target.arch.workspace)
        return FrameworkBackend(spec, self.target, self.timeout)

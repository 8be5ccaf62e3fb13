"""The backends of one run, started side by side and closed together."""

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from operator import attrgetter

import torch

from parity.backends import trust
from parity.backends.base import Backend, Job, Outcome, Partial
from parity.backends.batch import Answers, Batch
from parity.backends.framework import FrameworkBackend, with_observed
from parity.backends.own_kernel import KernelBackend
from parity.backends.recorded import RecordedBackend
from parity.backends.supplied import SuppliedBackend
from parity.backends.target import Target
from parity.core.config import BackendSpec
from parity.core.errors import SetupError
from parity.core.labels import STRAY_WRITES
from parity.numerics import passes
from parity.worker.driver import DriverError

Key = Callable[[BackendSpec], str]


class Pool:
    def __init__(
        self, target: Target, timeout: float, saved: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        """`saved` holds the result of each supplied backend, by its name."""
        self.target, self.timeout, self.saved = target, timeout, saved or {}
        self.backends: dict[str, Backend] = {}
        self.specs: dict[str, BackendSpec] = {}
        self.before_waiting: Callable[[str], None] | None = None  # for that backend
        self._launched: list[str] = []  # and not yet known to be ready
        self._early: dict[str, Backend] = {}

    def __enter__(self) -> "Pool":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for name in list(self.backends):
            self.stop(name)
        while self._early:
            self._early.popitem()[1].close()
        if isinstance(error, torch.OutOfMemoryError | DriverError):
            why = str(error).partition(". ")[0]
            raise SetupError(f"the GPU failed: {why}. Check nvidia-smi for other programs.")
        if isinstance(error, OSError | MemoryError):
            raise SetupError(f"the system refused a resource: {error!r}. Check memory and ulimit.")

    def launch_early(self, specs: Iterable[BackendSpec]) -> None:
        """Their workers start now, and they join the pool when they are launched."""
        for spec in specs:
            self._early[spec.name] = self._create(spec, spec.name)

    def launch(self, specs: Iterable[BackendSpec], key: Key = attrgetter("name")) -> None:
        """Returns at once. The next `start` waits for them."""
        for spec in specs:
            trust.remember(spec)
            self._launched.append(name := key(spec))
            backend = self._early.pop(name) if name in self._early else self._create(spec, name)
            self.backends[name], self.specs[name] = backend, spec

    def start(self, specs: Iterable[BackendSpec], key: Key = attrgetter("name")) -> None:
        self.launch(specs, key)
        started, self._launched = [name for name in self._launched if name in self.backends], []
        if not started:
            return
        # On a first run two libraries are compiled, while the workers import their frameworks.
        with ThreadPoolExecutor(1) as builder:
            numerics = builder.submit(passes.library, self.target.device)
            for name in sorted(started, key=lambda name: self.specs[name].traits.in_worker):
                self.backends[name].wait_until_ready()
            numerics.result()

    def compute(self, job: Job | Partial, names: Iterable[str] | None = None) -> dict[str, Outcome]:
        return self.submit(job, names)()

    def submit(
        self, job: Job | Partial, names: Iterable[str] | None = None
    ) -> Callable[[], dict[str, Outcome]]:
        """Returns the call that waits for the outcomes."""
        chosen = list(self.backends if names is None else names)
        skipped = {}
        for name in chosen:
            if isinstance(job, Partial) and not self.specs[name].traits.computes_parts:
                skipped[name] = Outcome("skipped", job.why)
            else:
                self.backends[name].submit(job)
        return lambda: {name: skipped.get(name) or self.backends[name].collect() for name in chosen}

    def submit_many(self, jobs: Sequence[Job]) -> Callable[[], list[dict[str, Outcome]]]:
        """One round trip for them all. The call that it returns gives outcomes that can be kept."""
        if len(jobs) == 1:
            collect = self.submit(jobs[0])
            return lambda: [{name: each.kept() for name, each in collect().items()}]
        remote = [name for name, spec in self.specs.items() if spec.traits.in_worker]
        batch = Batch.of(jobs if remote else [], self.target.device)
        waits = {name: self.submit_batch(batch, name) for name in remote}

        def wait() -> list[dict[str, Outcome]]:
            known = {name: _with_outputs(batch, jobs, each()) for name, each in waits.items()}
            return [
                {
                    name: known.get(name, {}).get(index) or self.compute(job, [name])[name].kept()
                    for name in self.backends
                }
                for index, job in enumerate(jobs)
            ]

        return wait

    def submit_batch(self, batch: Batch, name: str) -> Callable[[], Answers]:
        """Returns the call that waits for the answers."""
        backend = self.backends[name]
        if isinstance(backend, FrameworkBackend):
            backend.submit_batch(batch)

        def wait() -> Answers:
            self._give_way(name)
            if isinstance(backend, FrameworkBackend):
                return backend.collect_batch(batch)
            return _one_at_a_time(backend, batch)

        return wait

    def is_busy(self, name: str) -> bool:
        """Whether its worker has yet to answer."""
        backend = self.backends[name]
        return isinstance(backend, FrameworkBackend) and backend.is_busy

    def restart_seconds(self, name: str) -> float:
        backend = self.backends[name]
        return backend.restart_seconds if isinstance(backend, FrameworkBackend) else 0

    def stop(self, name: str) -> None:
        del self.specs[name]
        self.backends.pop(name).close()

    def _give_way(self, name: str) -> None:
        if self.before_waiting:
            self.before_waiting(name)

    def _create(self, spec: BackendSpec, name: str) -> Backend:
        if spec.traits.follows_plans:
            return KernelBackend(spec, self.target)
        if spec.traits.replays_profile:
            return RecordedBackend(spec, self.target)
        if not spec.traits.in_worker:
            return SuppliedBackend(self.saved[spec.name])
        chosen = spec.workspace is not None or "CUBLAS_WORKSPACE_CONFIG" in spec.env
        if self.target.fidelity(spec) == "policy" and not chosen:
            spec = replace(spec, workspace=self.target.arch.workspace)
        return FrameworkBackend(spec, self.target, self.timeout, partial(self._give_way, name))


def _with_outputs(batch: Batch, jobs: Sequence[Job], answers: Answers) -> dict[int, Outcome]:
    """By the job's index. Those that are missing must be run alone."""
    if any(each.defect.label in STRAY_WRITES for each in answers.outcomes.values()):
        return {}
    memory = answers.memory[: len(batch.memory)].clone()
    outcomes = {}
    for index, outcome in answers.outcomes.items():
        if outcome.status == "ok" and not outcome.defect:
            outcome = replace(outcome, output=batch.result(index, memory).view(jobs[index].whole))
        outcomes[index] = with_observed(jobs[index].case, outcome)
    return outcomes


def _one_at_a_time(backend: Backend, batch: Batch) -> Answers:
    """For a backend in this process, where a call costs no round trip."""
    answers, start = Answers({}, torch.empty_like(batch.memory)), time.monotonic()
    for index in range(len(batch.calls)):
        began = time.monotonic()
        if index and began - start > batch.seconds:
            break
        backend.submit(batch.job(index))
        outcome = backend.collect()
        if outcome.output is not None:
            batch.result(index, answers.memory).copy_(outcome.output.flatten())
        answers.outcomes[index] = replace(outcome, output=None, seconds=time.monotonic() - began)
    return answers

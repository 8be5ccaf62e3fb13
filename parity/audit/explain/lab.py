"""Runs a case again under other settings, each in a fresh worker of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch

from parity.audit import budget
from parity.audit.inputs import operands_of
from parity.audit.partial import Partial, make_partial
from parity.backends import Job, Outcome, Pool
from parity.backends.own_kernel import KernelBackend
from parity.core.case import Case
from parity.core.config import BackendSpec, Config
from parity.core.errors import InputError
from parity.numerics.metrics import tensor_hash

_WORKER_BYTES = 2**31  # set aside for each worker, on the host and on the GPU
_MOST_WORKERS = 24


class Trial:
    """One case's operands. What each spec gave is remembered."""

    def __init__(self, case: Case, given: Job | Partial) -> None:
        self.case, self.given = case, given
        self.hashes: dict[str, str | None] = {}  # None where the backend gave no output


class Lab:
    def __init__(self, config: Config, pool: Pool) -> None:
        self.config, self.pool, self.target = config, pool, pool.target
        free = psutil.virtual_memory().available
        if self.target.gpu:
            free = min(free, torch.cuda.mem_get_info()[0] // 2)
        self.capacity = max(2, min(_MOST_WORKERS, free // _WORKER_BYTES))

    def trial(self, case: Case) -> Trial:
        if self.target.gpu or not budget.past_cpu_work(case, self.config.cpu_budget):
            return Trial(case, Job.of(case, operands_of(case, self.config, self.target.device)))
        if part := make_partial(case, self.config):
            return Trial(case, part)
        raise InputError(f"{case.name} is past the run's cpu_budget.")

    def start(self, specs: Sequence[BackendSpec]) -> None:
        """Side by side. The workers that were used longest ago make room."""
        wanted = {_key(spec): spec for spec in specs if spec.kind != "kernel"}
        running = self.pool.backends
        for key in wanted.keys() & running.keys():
            running[key] = running.pop(key)
        missing = [spec for key, spec in wanted.items() if key not in running]
        spare = [key for key in running if key not in wanted]
        for key in spare[: max(0, len(running) + len(missing) - self.capacity)]:
            self.pool.stop(key)
        if missing:
            self.pool.start(missing, _key)

    def info(self, spec: BackendSpec) -> dict[str, Any]:
        if spec.kind == "kernel":
            return KernelBackend(spec, self.target).info
        self.start([spec])
        return self.pool.backends[_key(spec)].info

    def run(self, trial: Trial, spec: BackendSpec) -> Outcome:
        """Its output is valid until this spec runs again."""
        given = trial.given
        if spec.kind == "kernel":
            whole = given.whole if isinstance(given, Partial) else given.product.shape
            return KernelBackend(spec, self.target).compute(given.product, whole)
        if isinstance(given, Partial):
            return Outcome("skipped", "past cpu_budget")
        self.start([spec])
        return self.pool.compute(given, [_key(spec)])[_key(spec)]

    def hash(self, trial: Trial, spec: BackendSpec) -> str | None:
        if _key(spec) not in trial.hashes:
            trial.hashes[_key(spec)] = hash_of(self.run(trial, spec))
        return trial.hashes[_key(spec)]


def hash_of(outcome: Outcome) -> str | None:
    return None if outcome.output is None else tensor_hash(outcome.output)


def _key(spec: BackendSpec) -> str:
    """The same for backends that are set up alike, whatever they are called."""
    return repr(replace(spec, name=""))

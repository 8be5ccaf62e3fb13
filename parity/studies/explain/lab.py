"""Runs a case again under other settings, each in a fresh worker of its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import psutil
import torch

from parity.audit.auditor import Auditor
from parity.backends import Job, Outcome, Partial, Pool
from parity.core.case import Case
from parity.core.config import BackendSpec, Config
from parity.core.errors import InputError
from parity.core.labels import Detail
from parity.core.rows import Result
from parity.numerics.metrics import tensor_hash
from parity.numerics.operands import make_operands
from parity.ops.matmul.case import Matmul

_WORKER_BYTES = 2**31  # set aside for each worker, on the host and on the GPU
_MOST_WORKERS = 24


class NoOutput(Exception):
    """A call that an experiment needs cannot be made, or gave no result."""


class OutOfTime(Exception):
    """The budget ran out in the middle of an experiment."""


class Trial:
    """One case's operands. What each spec gave is remembered."""

    def __init__(self, given: Job | Partial) -> None:
        self.case, self.given = given.case, given
        self.hashes: dict[str, str | None] = {}  # None where the backend gave no output


class Lab:
    def __init__(self, config: Config, pool: Pool) -> None:
        self.config, self.pool, self.target = config, pool, pool.target
        self.auditor = Auditor(replace(config, pairs=()), pool)
        free = psutil.virtual_memory().available
        if self.target.gpu:
            free = min(free, torch.cuda.mem_get_info()[0] // 2)
        self.capacity = max(2, min(_MOST_WORKERS, free // _WORKER_BYTES))

    def trial(self, case: Case) -> Trial:
        if isinstance(job := self.auditor.prepare(case), Detail):
            raise InputError(f"{case.name} is {job}.")
        return Trial(job)

    def start(self, specs: Sequence[BackendSpec]) -> None:
        """Side by side. The workers that were used longest ago are stopped to make room."""
        wanted, running = {_key(spec): spec for spec in specs}, self.pool.backends
        for key in wanted.keys() & running.keys():
            running[key] = running.pop(key)
        missing = [spec for key, spec in wanted.items() if key not in running]
        workers = [key for key in running if self.pool.specs[key].traits.in_worker]
        needed = len(workers) + sum(spec.traits.in_worker for spec in missing)
        for key in [key for key in workers if key not in wanted][: max(0, needed - self.capacity)]:
            self.pool.stop(key)
        self.pool.start(missing, _key)

    def launch(self, specs: Sequence[BackendSpec]) -> None:
        """As many as there is room for start in the background, to be ready when they are used."""
        self.pool.launch(list({_key(x): x for x in specs}.values())[: self.capacity], _key)

    def info(self, spec: BackendSpec) -> dict[str, Any]:
        self.start([spec])
        return self.pool.backends[_key(spec)].info

    def settings(self, spec: BackendSpec, case: Case) -> dict[str, Any]:
        """Those in effect. TF32 is measured on a matmul, and cuDNN has a switch of its own."""
        settings: dict[str, Any] = self.info(spec)["settings"]
        is_measured = isinstance(case, Matmul) or not spec.traits.in_worker
        return settings if is_measured else settings | {"tf32": spec.tf32}

    def run(self, trial: Trial, spec: BackendSpec) -> Outcome:
        """Its output is valid until this spec runs again."""
        self.start([spec])
        return self.pool.compute(trial.given, [_key(spec)])[_key(spec)]

    def output(self, job: Job, spec: BackendSpec) -> torch.Tensor:
        """A copy, which outlives the spec's next call. Raises NoOutput."""
        output = self.run(Trial(job), spec).output
        if output is None:
            raise NoOutput
        return output.clone(memory_format=torch.contiguous_format)

    def fresh_jobs(self, case: Case, family: str, count: int) -> Iterator[Job]:
        """The same call on other operands, with which a fit is told from chance."""
        for seed in range(self.config.seed + 1, self.config.seed + 1 + count):
            operands = make_operands(replace(case, inputs=family), seed, self.target.device)
            yield Job.of(case, operands)

    def row(self, trial: Trial, spec: BackendSpec) -> Result:
        """The row that a run would give this backend."""
        (row,), _ = self.auditor.rows(trial.given, {_key(spec): self.run(trial, spec)})
        return replace(row, backend=spec.name)

    def passes_probe(self, trial: Trial, spec: BackendSpec) -> bool | None:
        """If not, its rows show the fault, whatever their own operands are. None: unknown."""
        if not (self.config.probe and isinstance(trial.given, Job)):
            return None
        self.start([spec])
        return self.auditor.prober.is_right(trial.case, _key(spec))

    def hash(self, trial: Trial, spec: BackendSpec) -> str | None:
        if _key(spec) not in trial.hashes:
            trial.hashes[_key(spec)] = hash_of(self.run(trial, spec))
        return trial.hashes[_key(spec)]


def hash_of(outcome: Outcome) -> str | None:
    return None if outcome.output is None else tensor_hash(outcome.output)


def _key(spec: BackendSpec) -> str:
    """The same for backends that are set up alike, whatever they are called."""
    return repr(replace(spec, name=""))

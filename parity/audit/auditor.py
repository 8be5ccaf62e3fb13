"""One case through every backend, and into rows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from parity.audit import budget
from parity.audit.causes import observed_cause
from parity.audit.inputs import operands_of
from parity.audit.partial import Partial, make_partial
from parity.backends import Job, Outcome, Pool
from parity.backends.own_kernel import KernelBackend
from parity.core.case import Case
from parity.core.config import FRAMEWORKS, Config
from parity.core.rows import Metrics, Pair, Result
from parity.numerics.metrics import measure, tensor_hash
from parity.numerics.verdict import Judgement, judge
from parity.worker.driver import DriverError

Rows = tuple[list[Result], list[Pair]]
Outcomes = dict[str, Outcome]
_SMALL = 2**27  # bytes; two such cases are held at once


class Auditor:
    def __init__(self, config: Config, pool: Pool) -> None:
        assert config.pairs is not None
        self.config, self.pairs = config, config.pairs
        self.pool, self.backends, self.target = pool, pool.backends, pool.target
        self.memory_budget = config.memory_budget or self.target.memory_budget()

    def audit_each(self, cases: Iterable[Case]) -> Iterator[Rows]:
        """While the workers compute a small case, the one before it is judged."""
        unjudged: list[tuple[Job, Outcomes]] = []
        for case in cases:
            job = self._job(case) if self._is_small(case) else None
            collect = self.pool.submit(job) if job else None
            if unjudged:
                yield self.rows(*unjudged.pop())
            if job and collect:
                unjudged.append((job, {name: each.kept() for name, each in collect().items()}))
            else:
                yield self.audit(case)
        if unjudged:
            yield self.rows(*unjudged.pop())

    def audit(self, case: Case) -> Rows:
        if not self.target.gpu and (why := budget.past_cpu_work(case, self.config.cpu_budget)):
            return self._audit_partly(case, why)
        if why := budget.past_memory(case, len(self.backends), self.memory_budget):
            return self._skip(case, why)
        try:
            job = self._job(case)
            return self.rows(job, self.pool.compute(job))
        except (torch.OutOfMemoryError, DriverError) as error:
            if "out of memory" not in str(error):
                raise
            return self._skip(case, "past the free memory: another program may be using the GPU")

    def rows(self, job: Job, outcomes: Outcomes) -> Rows:
        hashed = tensor_hash(*job.buffers.values())
        return self._rows(job.case, job, self._mark_refusal(outcomes), hashed)

    def _job(self, case: Case) -> Job:
        return Job.of(case, operands_of(case, self.config, self.target.device))

    def _is_small(self, case: Case) -> bool:
        fits = budget.memory_needed(case, len(self.backends)) <= min(self.memory_budget, _SMALL)
        return fits and budget.cpu_work(case) <= self.config.cpu_budget

    def _audit_partly(self, case: Case, why: str) -> Rows:
        """Only the twin can compute some rows and columns as it would within the whole."""
        twins = {name: b for name, b in self.backends.items() if isinstance(b, KernelBackend)}
        if not twins or not (part := make_partial(case, self.config)):
            return self._skip(case, why)
        outcomes = dict.fromkeys(self.backends, Outcome("skipped", why))
        outcomes |= {name: twin.compute(part.product, part.whole) for name, twin in twins.items()}
        hashed = "partial:" + tensor_hash(part.product.a, part.product.b)
        return self._rows(case, part, outcomes, hashed)

    def _skip(self, case: Case, why: str) -> Rows:
        results = [self._row(case, name, Outcome("skipped", why)) for name in self.backends]
        return results, [Pair(case, a, b, "not_compared") for a, b in self.pairs]

    def _mark_refusal(self, outcomes: Outcomes) -> Outcomes:
        """A call that both frameworks refuse is impossible, not a fault of either."""
        kinds = {name: self.backends[name].info["kind"] for name in outcomes}
        frameworks = {name: outcomes[name] for name in kinds if kinds[name] in FRAMEWORKS}
        refused = all(
            each.status == "error"
            and not any(word in each.detail.lower() for word in ("cuda", "cublas", "memory"))
            for each in frameworks.values()
        )
        if not refused or len({kinds[name] for name in frameworks}) < 2:
            return outcomes
        return outcomes | {
            name: Outcome("unsupported", f"both frameworks refuse this call: {each.detail}")
            for name, each in frameworks.items()
        }

    def _rows(self, case: Case, given: Job | Partial, outcomes: Outcomes, hashed: str) -> Rows:
        outputs = {name: each.output for name, each in outcomes.items() if each.output is not None}
        prefix = "partial:" if isinstance(given, Partial) else ""
        hashes = {name: prefix + tensor_hash(output) for name, output in outputs.items()}
        distinct = {hashes[name]: output for name, output in outputs.items()}
        verdicts = judge(given.product, list(distinct.values())) if distinct else []
        judgements = dict(zip(distinct, verdicts, strict=True))

        results = {}
        for name, outcome in outcomes.items():
            row = self._row(case, name, outcome, hashed, given.product.k)
            if name in outputs:
                row = _judged(row, judgements[hashes[name]], hashes[name], given)
            results[name] = row

        @cache
        def distance(a_hash: str, b_hash: str) -> Metrics:
            return measure(distinct[a_hash], distinct[b_hash], against_reference=False)

        pairs = [_pair(results[a], results[b], distance) for a, b in self.pairs]
        return list(results.values()), pairs

    def _row(self, case: Case, name: str, outcome: Outcome, hashed: str = "", k: int = 0) -> Result:
        info, seen = self.backends[name].info, outcome.observed
        counts = {plan.splits(k) for plan in outcome.plans}
        return Result(
            case,
            name,
            outcome.status,
            self.target.device,
            info["fidelity"],
            verdict="wrong" if outcome.status == "ok" and outcome.detail else "",
            detail=outcome.detail,
            workspace_bytes=info["settings"].get("workspace"),
            splits=seen.splits if seen else counts.pop() if len(counts) == 1 else None,
            plan=" | ".join(map(str, outcome.plans)),
            algorithm=seen.algorithm if seen else "",
            tile=seen.tile if seen else "",
            merge=seen.merge if seen else "",
            compute_type=seen.compute_type if seen else "",
            workspace_used=seen.workspace_used if seen else None,
            input_hash=hashed if outcome.status != "skipped" else "",
        )


def _judged(row: Result, judgement: Judgement, output_hash: str, given: Job | Partial) -> Result:
    worst_index = ""
    if (flat := judgement.worst) is not None:
        flat = given.index_in_whole(flat) if isinstance(given, Partial) else flat
        worst_index = str([int(i) for i in np.unravel_index(flat, row.case.result_shape)])
    return replace(
        row,
        verdict=row.verdict or judgement.verdict,
        detail=row.detail or judgement.detail,
        metrics=judgement.metrics,
        effective_bits=judgement.effective_bits,
        worst_index=worst_index,
        worst_value=judgement.worst_value,
        worst_exact=judgement.worst_exact,
        output_hash=output_hash,
    )


def _pair(a: Result, b: Result, distance: Callable[[str, str], Metrics]) -> Pair:
    who = a.case, a.backend, b.backend
    if a.status != "ok" or b.status != "ok":
        return Pair(*who, "not_compared")
    if not (a.output_hash and b.output_hash):
        return Pair(*who, "different", "another shape or format")
    metrics = distance(a.output_hash, b.output_hash)
    if metrics.mismatched:
        return Pair(*who, "different", observed_cause(a, b), metrics)
    return Pair(*who, "identical", metrics=metrics)

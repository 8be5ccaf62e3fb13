"""One case through every backend, and into rows. Every command gets its rows from here."""

import gc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch

from parity.audit import budget
from parity.audit.jobs import make_job, make_partial
from parity.audit.probing import Probed, Prober
from parity.audit.rows import Outcomes, Rows, make_rows, rows_without_output
from parity.backends import Job, Outcome, Partial, Pool, Target
from parity.core.case import Case
from parity.core.config import KNOWN_FINDINGS, BackendSpec, Config
from parity.core.errors import InputError
from parity.core.formats import FP8
from parity.core.labels import Detail
from parity.core.rows import Result
from parity.findings.known import Setup, reason_for
from parity.kernel import gpu
from parity.verdict import sample
from parity.worker.driver import DriverError

_SMALL, _GROUP = 2**27, 32  # the most bytes and cases in a group; two groups are held at once
_SETTLED = Detail("the profile has decided it", "--cpu-budget computes more")
_NO_ROOM = Detail("past the free memory", "another program may be using the GPU")


class Auditor:
    def __init__(self, config: Config, pool: Pool) -> None:
        self.config, self.pool, self.target = config, pool, pool.target
        self.pairs = config.pairs or ()
        self.prober = Prober(pool, config.seed)
        self.memory_budget = config.memory_budget or self.target.memory_budget()

    def audit_each(self, cases: Iterable[Case]) -> Iterator[Rows]:
        """While the workers compute some small cases, those before them are judged."""
        unjudged: list[tuple[Job, Outcomes, dict[str, Probed]]] = []
        for group in self._groups(cases):
            small = self._is_small(group[0])
            jobs = [make_job(case, self.config, self.target.device) for case in group if small]
            collect = self.pool.submit_many(jobs) if jobs else list
            yield from (self._rows(*each) for each in unjudged)
            computed = list(zip(jobs, collect(), strict=True))
            if self.config.probe:
                self.prober.probe_together((job.case, _that_ran(each)) for job, each in computed)
            unjudged = [
                (job, *self._probed(job, outcomes, kept=True)) for job, outcomes in computed
            ]
            if not small:
                yield self.audit(group[0])
        yield from (self._rows(*each) for each in unjudged)

    def _groups(self, cases: Iterable[Case]) -> Iterator[list[Case]]:
        """Small cases that follow each other, or one case that is not small."""
        # A user's kernel may write out of bounds, which in a group would spoil other cases.
        most = 1 if any(spec.function for spec in self.config.backends) else _GROUP
        return budget.batched(
            cases,
            lambda case: self._memory(case) if self._is_small(case) else _SMALL + 1,
            min(self.memory_budget, _SMALL),
            most,
        )

    def audit(self, case: Case) -> Rows:
        try:
            job = self.prepare(case)
            if isinstance(job, Job) and self.config.probe and self._is_huge(case):
                # Probing afterwards would need room for a copy of each result.
                self.prober.probe(case, self.pool.backends)
            if not isinstance(job, Detail):
                return self.rows(job, self.pool.compute(job))
        except (torch.OutOfMemoryError, DriverError) as error:
            if "out of memory" not in str(error):
                raise
            job = _NO_ROOM
        return rows_without_output(self.pool, case, Outcome("skipped", job), self.pairs)

    def prepare(self, case: Case) -> Job | Partial | Detail:
        """As much of the case as the budgets allow, or why none of it can run."""
        try:
            case.check_size()  # a stored run can hold a case that no config may ask for
        except InputError as error:
            return Detail("too large", str(error))
        if not self.target.gpu and (why := self._why_sampled(case)):
            has_twin = any(spec.traits.computes_parts for spec in self.config.backends)
            return (has_twin and make_partial(case, self.config, why)) or why
        why = budget.past_memory(case, len(self.config.backends), self.memory_budget)
        return why or make_job(case, self.config, self.target.device)

    def rows(self, job: Job | Partial, outcomes: Outcomes) -> Rows:
        """The backends must be idle, because they are probed here."""
        return self._rows(job, *self._probed(job, outcomes))

    def _rows(self, job: Job | Partial, outcomes: Outcomes, probes: dict[str, Probed]) -> Rows:
        results, pairs = make_rows(self.pool, job, outcomes, probes, self.pairs)
        if not self.config.known:
            return results, pairs
        return list(map(self.with_known, results)), [
            replace(
                pair, known=self.reason_for(job.case, (pair.a, pair.b), pair.verdict, pair.cause)
            )
            for pair in pairs
        ]

    def with_known(self, row: Result) -> Result:
        finding = row.verdict or row.status
        return replace(row, known=self.reason_for(row.case, [row.backend], finding, row.detail))

    def reason_for(self, case: Case, who: Sequence[str], finding: str, detail: Detail) -> str:
        """Why the config accepts this finding of a backend or a pair, if it does."""
        if finding not in KNOWN_FINDINGS:
            return ""
        setup = Setup(self.target.device, {name: self.pool.backends[name].info for name in who})
        return reason_for(self.config.known, setup, case.name, who, finding, str(detail.label))

    def _probed(
        self, job: Job | Partial, outcomes: Outcomes, *, kept: bool = False
    ) -> tuple[Outcomes, dict[str, Probed]]:
        outcomes = self._mark_refusal(outcomes)
        if not self.config.probe or isinstance(job, Partial):
            return outcomes, {}
        ran = _that_ran(outcomes)
        if not kept and not self.prober.has_done(job.case, ran):
            outcomes = _kept(outcomes)
        probes = self.prober.probe(job.case, ran)
        return outcomes | {name: each.fault for name, each in probes.items() if each.fault}, probes

    def _why_sampled(self, case: Case) -> Detail:
        if case in self.config.settled:
            return _SETTLED
        return budget.past_cpu_work(case, self.config.cpu_budget)

    def _memory(self, case: Case) -> int:
        return budget.memory_needed(case, len(self.config.backends))

    def _is_huge(self, case: Case) -> bool:
        return self._memory(case) > self.memory_budget // 4

    def _is_small(self, case: Case) -> bool:
        fits = self._memory(case) <= min(self.memory_budget, _SMALL)
        return fits and not self._why_sampled(case)

    def _mark_refusal(self, outcomes: Outcomes) -> Outcomes:
        """A call that both frameworks refuse is impossible, not a fault of either."""
        specs = self.pool.specs
        frameworks = {name: outcomes[name] for name in outcomes if specs[name].traits.is_framework}
        refused = all(
            each.refused
            and not any(word in str(each.detail).lower() for word in ("cuda", "cublas", "memory"))
            for each in frameworks.values()
        )
        if not refused or len({specs[name].kind for name in frameworks}) < 2:
            return outcomes
        label = "both frameworks refuse this call"
        details = {name: Detail(label, str(each.detail)) for name, each in frameworks.items()}
        return outcomes | {name: Outcome("unsupported", why) for name, why in details.items()}


def _that_ran(outcomes: Outcomes) -> list[str]:
    return [name for name, each in outcomes.items() if each.output is not None]


def _kept(outcomes: Outcomes) -> Outcomes:
    return {name: each.kept() for name, each in outcomes.items()}


def _later_libraries(config: Config, target: Target) -> Iterator[Callable[[], object]]:
    """Those that cases will need. On a first run they are built while the backends start."""
    yield sample.library
    may_meet_fp8 = not config.cases or any(case.dtype in FP8 for case in config.cases)
    if target.gpu and may_meet_fp8 and any(x.traits.follows_plans for x in config.backends):
        yield partial(gpu.library, fp8=True)


@contextmanager
def auditing(
    config: Config,
    target: Target,
    saved: Mapping[str, torch.Tensor] | None = None,
    later: Iterable[BackendSpec] = (),
) -> Iterator[Auditor]:
    """An auditor whose backends are running. `saved` holds the results of supplied ones.

    The workers of those that will join the pool `later` start beside theirs.
    """
    with Pool(target, config.timeout, saved) as pool:
        pool.launch_early(later)
        with ThreadPoolExecutor() as builder:
            builds = list(map(builder.submit, _later_libraries(config, target)))
            pool.start(config.backends)
        for build in builds:
            build.result()
        gc.freeze()  # so that collections do not walk PyTorch's many objects
        try:
            yield Auditor(config, pool)
        finally:
            gc.unfreeze()

"""Does a row's result depend on the rows that come with it, its position, the call or the run?"""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch

from parity.audit.auditor import auditing
from parity.audit.budget import past_memory
from parity.backends import Job, Outcome, Pool, Target
from parity.core.arch import Arch
from parity.core.case import Case
from parity.core.config import BackendSpec, Config
from parity.core.errors import InputError
from parity.core.labels import Detail
from parity.kernel import gpu
from parity.kernel.planner import choose_plan
from parity.numerics import forms
from parity.numerics.metrics import tensor_hash
from parity.numerics.operands import make_operands
from parity.numerics.tensors import bits
from parity.ops.matmul.case import Matmul

Track = Callable[[Sequence[int]], Iterable[int]]
CALLS = {"mm": "matmul", "bmm": "bmm", "linear": "linear"}
UNSPLIT = BackendSpec("kernel-0", "kernel", workspace=0)
_MOST_ROWS = 4096
_MOST_WORK = {"cpu": 2**29, "cuda": 2**40}  # multiply-adds in the largest product
_EVERY_M_UP_TO = {"cpu": 16, "cuda": 128}
_TIMED_ROWS = (1, 16, 128, 1024)
BLANK = "blank results: only zeros, NaN or infinity"


@dataclass(frozen=True, slots=True)
class Reading:
    """One backend, one call and one M. Every row of the input is the same row."""

    backend: str
    call: str
    m: int
    status: str
    detail: str = ""
    row_hash: str = ""  # of the first row of the output
    same_in_every_position: bool | None = None
    same_when_repeated: bool | None = None


@dataclass(frozen=True, slots=True)
class Invariance:
    case: Case
    target: Target
    fidelities: dict[str, str]  # by backend
    readings: list[Reading]
    cost: dict[int, float]  # see `Experiment.cost_of_not_splitting`; empty on a CPU
    asked_about: list[str]  # the backends that must each give a result
    main_call: str = "mm"

    def results(self, backend: str) -> list[Reading]:
        """None if all are blank, since those agree whatever the order of the sum."""
        ran = [each for each in self.readings if each.backend == backend and each.status == "ok"]
        return [] if all(each.detail == BLANK for each in ran) else ran

    @property
    def untested(self) -> dict[str, Detail]:
        """Those that gave none, with the first reason. With no result at all, every backend."""
        ran = set(filter(self.results, self.fidelities)) - {UNSPLIT.name}
        required = self.asked_about if ran else self.fidelities.keys() - {UNSPLIT.name}
        reasons: dict[str, Detail] = {}
        for each in self.readings:
            if each.backend in required and each.backend not in ran:
                reasons.setdefault(each.backend, Detail(*each.detail.split(": ", 1)))
        return reasons

    def sizes(self, backend: str) -> list[int]:
        """Each M at which it gave a result for the main call."""
        return [each.m for each in self.results(backend) if each.call == self.main_call]

    @property
    def unanswered(self) -> list[str]:
        """The untested backends, and those asked about that leave no two M to compare."""
        too_few = (name for name in self.asked_about if len(self.sizes(name)) < 2)
        return list(dict.fromkeys([*self.untested, *too_few]))


def study_invariance(config: Config, target: Target, track: Track) -> Invariance:
    """The config has one case, which gives N, K, the format and the layout."""
    (case,) = config.cases
    assert isinstance(case, Matmul)
    if why := past_memory(case, len(config.backends), target.memory_budget()):
        raise InputError(f"a weight of {case.n} x {case.k} is {why}. Choose a smaller one.")
    with auditing(replace(config, backends=(UNSPLIT, *config.backends)), target) as auditor:
        experiment = Experiment(case, auditor.pool)
        readings = experiment.run(track)
        fidelities = {name: each.info["fidelity"] for name, each in auditor.pool.backends.items()}
    cost = experiment.cost_of_not_splitting(target.arch) if target.gpu else {}
    return Invariance(case, target, fidelities, readings, cost, config.asked_about)


class Experiment:
    def __init__(self, case: Matmul, pool: Pool) -> None:
        self.case, self.pool, self.device = case, pool, pool.target.device
        # Sums that nearly cancel show a change of order even in a 16-bit result.
        operands = make_operands(replace(case, m=1, inputs="cancelling"), 0, self.device)
        b = case.roles["b"]
        self.row, self.weight = operands["a"], forms.view(b, forms.store(b, operands["b"]))

    def run(self, track: Track) -> list[Reading]:
        most = max(2, min(_MOST_ROWS, _MOST_WORK[self.device] // max(self.case.n * self.case.k, 1)))
        steps = [size << shift for shift in range(12) for size in (2, 3)]
        sizes = sorted({m for m in (*range(1, _EVERY_M_UP_TO[self.device]), *steps) if m <= most})
        by_size, others = {}, []
        for m in track(sizes):
            by_size[m] = self._read("mm", m)
            if m.bit_count() == 1:
                others += [*self._read("bmm", m), *self._read("linear", m)]
        # Each boundary between ranges is then found by halving.
        gaps = list(pairwise(sizes))
        while gaps:
            low, high = gaps.pop()
            hashes = [[each.row_hash for each in by_size[m]] for m in (low, high)]
            if high - low > 1 and hashes[0] != hashes[1]:
                middle = (low + high) // 2
                by_size[middle] = self._read("mm", middle)
                gaps += [(low, middle), (middle, high)]
        return [each for m in sorted(by_size) for each in by_size[m]] + others

    def _job(self, call: str, m: int) -> Job:
        batch = (1,) if call == "bmm" else ()
        case = replace(self.case, op=CALLS[call], m=m, a_batch=batch, b_batch=batch)
        a, b = self.row.expand(case.a_shape), self.weight.expand(case.b_shape)
        return Job.of(case, {"a": a, "b": b})

    def _read(self, call: str, m: int) -> list[Reading]:
        job = self._job(call, m)
        first = {name: each.kept() for name, each in self.pool.compute(job).items()}
        again = self.pool.compute(job)
        return [reading_of(name, call, m, first[name], again[name]) for name in first]

    def cost_of_not_splitting(self, arch: Arch) -> dict[int, float]:
        """By M: our kernel's GPU time with workspace 0, over its time with the usual one."""
        workspace = torch.empty(arch.workspace, dtype=torch.uint8, device="cuda")

        def milliseconds(m: int, size: int) -> float:
            product = self._job("mm", m).product
            plan = choose_plan(product.shape, product.k, product.dtype, arch, size)
            return _time_on_gpu(lambda: gpu.gemm(product, plan, workspace))

        return {m: milliseconds(m, 0) / milliseconds(m, arch.workspace) for m in _TIMED_ROWS}


def reading_of(name: str, call: str, m: int, first: Outcome, again: Outcome) -> Reading:
    if first.output is None or again.output is None:
        failed = first if first.output is None else again
        why = str(failed.defect or failed.detail)
        return Reading(name, call, m, failed.status.replace("ok", "error"), why)
    rows = bits(first.output[0])
    return Reading(
        *(name, call, m, "ok"),
        detail="" if first.output[0, 0].double().nan_to_num(0, 0, 0).any() else BLANK,
        row_hash=tensor_hash(first.output[0, 0]),
        same_in_every_position=bool((rows == rows[0]).all()),
        same_when_repeated=torch.equal(rows, bits(again.output[0])),
    )


def _time_on_gpu(launch: Callable[[], object]) -> float:
    """In a graph, because launching from Python takes longer than the kernel."""
    launch()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(10):
            launch()
    times = []
    for _ in range(15):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)))
    return statistics.median(times)

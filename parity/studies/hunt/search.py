"""The search: batches of drawn cases through every backend, until the time is up."""

import gc
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from parity.audit import budget
from parity.audit.auditor import Auditor
from parity.audit.rounds import Sighting, Volley, Witness, in_batches, probe_of
from parity.backends import Answers
from parity.core.case import Case
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.cublas.choice import Choice
from parity.findings.known import Setup, is_about
from parity.numerics import passes
from parity.ops import op_of
from parity.ops.op import Op
from parity.ops.probe import Round
from parity.studies.hunt.aspects import aspects_of
from parity.studies.hunt.guide import Draw, Guide
from parity.studies.hunt.rules import Sample
from parity.studies.hunt.space import Space
from parity.studies.hunt.trials import Bench
from parity.studies.hunt.values import has_own_values

_ROUNDS = 2  # for a case whose output is too small to make every k live in one
_BATCH_SECONDS = 0.5  # a slow backend hands back the rest, so that it does not hold up the others
# Each worker loads each of cuBLAS's kernels at its first use. In one long first batch they all do
# so at the same time, where in short ones the search would wait for each of them in turn.
_FIRST_BATCH_SECONDS = 4
_BATCH_BYTES = {"cpu": 2**25, "cuda": 7 * 2**27}
_LARGEST_BATCH = 300  # cases
_CRASH_WEIGHT = 50  # declined draws that steer as much as one crash or hang
_OBJECTS_PER_COLLECTION = 200_000
_KEPT_FAILURES = 20_000  # in each group, so that a common fault leaves room for a rare one
_KEPT_SIGHTINGS = 8000  # against which rules are checked
_KEPT_WITNESSES, _WITNESS_BYTES = 32, 2**24
_SHOWN_REFUSALS = 3
_MOST_CPU_WORK = 2**30
_VALUES_SHARE, _VALUES_AT_ONCE = 0.3, 32  # of the time, which comes last; and cases
_VALUES_SHARE_WITH_SHAPES = 0.7  # signs then have only the memory forms to try

Watch = Callable[[Sequence["Hunter"], float], None]  # told of the hunters and the seconds so far


@dataclass(slots=True, eq=False)
class _Pending:
    draws: dict[int, Draw]  # by the id of each one's probe
    volley: Volley
    worker: str = ""
    wait: Callable[[], Answers] | None = None


@dataclass(slots=True)
class Tally:
    right: int = 0
    failed: int = 0
    reduced: int = 0
    partly: int = 0  # of the right ones: those with elements that could not be judged
    families: Counter[str] = field(default_factory=Counter)  # of the cases with their own values
    aspects: Counter[str] = field(default_factory=Counter)  # the cases that ran, by what they test
    refusals: Counter[Detail] = field(default_factory=Counter)
    largest: dict[str, int] = field(default_factory=dict)  # of each side and tensor that ran
    # Now and then: the seconds, the distinct choices and the cases so far.
    choices: list[tuple[float, int, int]] = field(default_factory=list)

    @property
    def checked(self) -> int:
        return self.right + self.failed + self.reduced

    def count(self, failures: Sequence[Sighting], step: int = 1) -> None:
        reduced = sum(each.state == "reduced" for each in failures)
        self.reduced += step * reduced
        self.failed += step * (len(failures) - reduced)

    @property
    def declined(self) -> Counter[str]:
        """By the reason's label."""
        counts: Counter[str] = Counter()
        for why, count in self.refusals.items():
            counts[str(why.label)] += count
        return counts

    @property
    def usual_refusal(self) -> Detail:
        """The commonest label, with its commonest texts: each may name another keyword."""
        if not self.refusals:
            return NO_DETAIL
        label = self.declined.most_common(1)[0][0]
        texts = [why.text for why, _ in self.refusals.most_common() if why.label == label]
        return Detail(label, "; ".join(filter(None, texts[:_SHOWN_REFUSALS])))


class Hunter:
    """One backend's search. While its workers compute some batches, the next one is drawn."""

    def __init__(self, auditor: Auditor, name: str, space: Space) -> None:
        self.pool, self.config, self.name = auditor.pool, auditor.config, name
        self._memory_budget = auditor.memory_budget
        self.random = Random(f"hunt {self.config.seed}")
        self.guide, self.tally = Guide(space, self.random), Tally()
        self.failures: list[Sighting] = []
        self.groups: Counter[Hashable] = Counter()  # of all its failures, by `group_of`
        self._latest: deque[Sighting] = deque(maxlen=_KEPT_SIGHTINGS)  # right or wrong
        self._samples: dict[Op[Any], Sample] = {}
        # Told after each batch of its new failures, if any.
        self.report: Callable[[Hunter, Sequence[Sighting]], None] = lambda hunter, failures: None
        # What some wrong rounds really gave, by their keys: a fault may never show itself again.
        self.witnesses: dict[int, Witness] = {}
        self._size, self._long_batches = 8, 0
        self.compiles = self.pool.specs[name].compiles_each_shape
        self.workers = [name]  # in the pool, all set up alike
        self._running: deque[_Pending] = deque()
        self._drawn: dict[int, Draw] = {}
        self._waiting: list[Round] = []

    @property
    def choices(self) -> list[Choice]:
        return [kind for kind in self.guide.kinds if isinstance(kind, Choice)]

    @property
    def unkept(self) -> int:
        """Failures that were only counted, since their groups were full."""
        return sum(max(count - _KEPT_FAILURES, 0) for count in self.groups.values())

    @property
    def must_wait(self) -> bool:
        """Only for a backend that compiles. The others answer too soon for that to matter."""
        is_full = self.compiles and len(self._running) == len(self.workers)
        return is_full and all(self.pool.is_busy(each.worker) for each in self._running)

    def step(self) -> None:
        following = self._prepare()
        seen = self._collect() if len(self._running) == len(self.workers) else []
        if following:
            busy = [each.worker for each in self._running]
            following.worker = next(each for each in self.workers if each not in busy)
            following.wait = self.pool.submit_batch(following.volley.batch, following.worker)
            self._running.append(following)
        self._note(seen)

    def lengthen_batches(self) -> None:
        if len(self.workers) > 1 and not self.compiles:
            self._size, self._long_batches = _LARGEST_BATCH, len(self.workers)

    def finish(self) -> None:
        while self._running:
            self._note(self._collect())

    def dismiss_workers(self) -> None:
        """All but the first."""
        while len(self.workers) > 1:
            if (name := self.workers.pop()) in self.pool.backends:
                self.pool.stop(name)

    def try_values(self, deadline: float) -> None:
        """The workers must be idle."""
        drawn = self.guide.with_values(_VALUES_AT_ONCE)
        if not (cases := [case for case in drawn if self._can_judge(case)]):
            self.step()
            self.finish()
            return
        failures: list[Sighting] = []
        bench = Bench(self.pool, self.name, self.random, deadline, seed=self.config.seed)
        bench.on_failure, bench.is_familiar = failures.append, self.is_familiar
        for each in bench.try_cases(cases):
            self.tally.right += each.state == "right"
            self.tally.partly += each.detail.label == Label.PARTLY_JUDGED
            if each.state != "declined":
                self.tally.families[each.case.inputs] += 1
                self.tally.aspects.update(aspects_of(each.case))
            elif each.detail:
                self.tally.refusals[each.detail] += 1
        self.add_failures(failures)

    def try_giants(self, memory: int, hunters: int) -> None:
        """Each takes as long as a thousand other cases, so they are tried once, at the end."""
        bench = Bench(self.pool, self.name, self.random)
        for case in self.guide.space.giants(memory, hunters):
            seen = bench.run(probe_of(case).covering_rounds(self.random, 1)[:1])
            self._note([(Draw(case, {}), each) for each in seen], steer=False)

    def sample_like(self, case: Case) -> Sample:
        """Once the search is over: its last cases of this op, if they say something of this one."""
        if has_own_values(case):
            return Sample(())
        if (op := op_of(case)) not in self._samples:
            self._samples[op] = Sample([x for x in self._latest if op_of(x.case) is op])
        return self._samples[op]

    def maybe_known(self, case: Case, state: str = "") -> tuple[bool, ...]:
        """For each `known` entry, whether it is about this backend, case and any state."""
        setup = Setup(self.pool.target.device, {self.name: self.pool.backends[self.name].info})
        return tuple(
            (not state or known.finding in (None, state))
            and is_about(known, setup, case.name, [self.name])
            for known in self.config.known
        )

    def group_of(self, failure: Sighting) -> Hashable:
        """A known finding must not hide another that merely looks like it."""
        case = failure.case
        about = self.maybe_known(case, failure.state)
        return failure.symptom, op_of(case), has_own_values(case), about

    def is_familiar(self, failure: Sighting) -> bool:
        return self.group_of(failure) in self.groups

    def add_failures(self, failures: Sequence[Sighting]) -> None:
        self.tally.count(failures)
        for each in failures:
            self.groups[group := self.group_of(each)] += 1
            if self.groups[group] <= _KEPT_FAILURES:
                self.failures.append(each)
        self.report(self, failures)

    def _can_judge(self, case: Case) -> bool:
        """The exact product takes more time and memory than the signs do."""
        is_quick = bool(self.pool.target.gpu) or budget.cpu_work(case) <= _MOST_CPU_WORK
        return is_quick and budget.memory_needed(case, 1) <= self._memory_budget // 2

    def _prepare(self) -> _Pending | None:
        if len(self._waiting) < self._size:
            fresh = self.guide.draws(self._size)
            for draw in _with_same_kernels(fresh) if self.compiles else fresh:
                probe = probe_of(draw.case)
                self._drawn[id(probe)] = draw
                self._waiting += probe.covering_rounds(self.random, _ROUNDS)
        device = self.pool.target.device
        if not (rounds := next(in_batches(self._waiting, _BATCH_BYTES[device]), None)):
            return None
        # A case's rounds stay together.
        while (
            len(rounds) < len(self._waiting)
            and self._waiting[len(rounds)].probe is rounds[-1].probe
        ):
            rounds.append(self._waiting[len(rounds)])
        del self._waiting[: len(rounds)]
        draws = {
            key: self._drawn.pop(key) for key in dict.fromkeys(id(each.probe) for each in rounds)
        }
        is_long = self._long_batches > 0 or self.compiles
        seconds = _FIRST_BATCH_SECONDS if is_long else _BATCH_SECONDS
        self._long_batches -= 1
        return _Pending(draws, Volley(rounds, device, seconds))

    def _collect(self) -> list[tuple[Draw, Sighting]]:
        done = (x for x in self._running if self.compiles and not self.pool.is_busy(x.worker))
        self._running.remove(pending := next(done, self._running[0]))
        assert pending.wait is not None
        answers = pending.wait()
        by_case: dict[int, Sighting] = {}
        for each in pending.volley.sightings(answers, self._wants_witness).values():
            if each.failed or id(each.round.probe) not in by_case:
                by_case[id(each.round.probe)] = each
            if each.witness and len(self.witnesses) < _KEPT_WITNESSES:
                self.witnesses[each.round.key] = each.witness
            each.witness = None
        if any(each.is_costly for each in by_case.values()):  # the others were lost with the worker
            lost = {key: draw for key, draw in pending.draws.items() if key not in by_case}
            self._drawn |= lost
            self._waiting += [each for each in pending.volley.rounds if id(each.probe) in lost]
        whole = len(answers.outcomes) == len(pending.volley.rounds)
        self._size = min(2 * self._size, _LARGEST_BATCH) if whole else max(len(by_case), 4)
        return [(pending.draws[key], each) for key, each in by_case.items()]

    def _wants_witness(self, sighting: Sighting) -> bool:
        has_room = sighting.state == "wrong" and len(self.witnesses) < _KEPT_WITNESSES
        return has_room and sighting.round.probe.bytes < _WITNESS_BYTES

    def _note(self, seen: list[tuple[Draw, Sighting]], *, steer: bool = True) -> None:
        tally = self.tally
        for draw, each in seen:
            # Drawing a crash or an error again would teach nothing, so those count as not run.
            if steer:
                ran, weight = (
                    each.state in ("right", "wrong"),
                    _CRASH_WEIGHT if each.is_costly else 1,
                )
                self.guide.note(draw, ran, each.seconds, each.choice, weight)
            if each.state == "declined":
                tally.refusals[each.detail] += 1
            tally.right += each.state == "right"
            tally.partly += each.state == "right" and not each.round.probe.judges_all
        self.add_failures([each for _, each in seen if each.failed])
        judged = [each for _, each in seen if each.state in ("right", "wrong")]
        self._latest.extend(judged * steer)
        timed = [(each.case, each.seconds) for each in judged]
        self.guide.pace(timed)
        tally.aspects.update(aspect for case, _ in timed for aspect in aspects_of(case))
        for _, each in seen:  # a backend that declines everything still has each key, at 0
            case, ran = each.case, each.state in ("right", "wrong")
            elements = max(case.m * case.n, case.k * max(case.m, case.n))
            for name, size in (*op_of(case).sides(case).items(), ("elements", elements)):
                tally.largest[name] = max(tally.largest.get(name, 0), size * ran)


def _with_same_kernels(draws: Sequence[Draw]) -> Iterator[Draw]:
    for draw in draws:
        yield draw
        yield from (Draw(case, draw.traits) for case in op_of(draw.case).same_kernel(draw.case))


def warm_up(hunters: Sequence[Hunter]) -> None:
    """A worker's first calls load libraries or compile, for seconds. That is not searching."""
    passes.library("cpu")  # values are judged there
    for hunter in hunters:
        for _ in hunter.workers:
            hunter.step()
    for hunter in hunters:
        hunter.finish()
        hunter.lengthen_batches()


def search(hunters: Sequence[Hunter], seconds: float, watch: Watch) -> None:
    # Each case makes many small objects, and looking among them for cycles would take a quarter of
    # the time.
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        _search(hunters, seconds, watch)
    finally:
        gc.set_threshold(*thresholds)


def _search(hunters: Sequence[Hunter], seconds: float, watch: Watch) -> None:
    start = time.monotonic()
    # A backend in this process takes its time from the others, so each gets an equal share.
    spent = dict.fromkeys(hunters, 0.0)
    share = _VALUES_SHARE_WITH_SHAPES if hunters[0].guide.space.shapes else _VALUES_SHARE
    while (now := time.monotonic()) - start < seconds * (1 - share):
        hunter = min(spent, key=lambda each: (each.must_wait, spent[each]))
        hunter.step()
        spent[hunter] += time.monotonic() - now
        count, curve = len(hunter.choices), hunter.tally.choices
        if count and (not curve or now - start - curve[-1][0] >= 0.5):
            curve.append((round(time.monotonic() - start, 2), count, hunter.tally.checked))
        watch(hunters, now - start)
    for hunter in hunters:
        hunter.finish()
    # Each backend gets one turn at least, however long its last signs took.
    spent = dict.fromkeys(hunters, 0.0)
    while (now := time.monotonic()) - start < seconds or not all(spent.values()):
        hunter = min(spent, key=spent.__getitem__)
        hunter.try_values(now + 2 * _BATCH_SECONDS)
        spent[hunter] += time.monotonic() - now
        watch(hunters, now - start)

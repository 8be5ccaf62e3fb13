"""`parity hunt` on many ranks.

Each searches by itself. Rank 0 takes over the failures that it has too, and studies them once. A
rank studies the rest where they occur. Then every rank tries the smallest case of every fault.
"""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random

from parity.audit.auditor import Auditor
from parity.audit.record import describe_run
from parity.audit.rounds import Sighting
from parity.audit.sources import backend_digests
from parity.core.config import Config
from parity.core.errors import SetupError
from parity.core.labels import Detail
from parity.core.rows import Rank, Result
from parity.ops import parse_case
from parity.ops.probe import Round
from parity.ranks.alike import Start, grouped
from parity.ranks.folders import rank_folder
from parity.ranks.job import Member
from parity.store.files import refuse_overwriting
from parity.store.info import scope
from parity.studies.hunt.faults import Fault, audit_faults
from parity.studies.hunt.narrowing import TestedRule
from parity.studies.hunt.run import Hunt, Options, Team, hunt
from parity.studies.hunt.search import Hunter
from parity.studies.hunt.trials import Bench
from parity.studies.hunt.values import hunted_probe

_MOST_TRIES = 400  # of an unstable fault, on each rank


@dataclass(frozen=True, slots=True)
class Failure:
    """A `Sighting` as it travels. Any rank can make the very same call from it."""

    backend: str
    case: str
    round: tuple[str, int, int]
    state: str
    detail: tuple[str, str]

    @staticmethod
    def of(backend: str, seen: Sighting, row: Result | None = None) -> "Failure":
        why = row.detail if row else seen.detail
        return Failure(backend, seen.case.name, seen.round[1:], seen.state, (why.label, why.text))

    def sighting(self) -> Sighting:
        made = Round(hunted_probe(parse_case(self.case)), *self.round)
        return Sighting(made, self.state, detail=Detail(*self.detail))


@dataclass(frozen=True, slots=True)
class Studied:
    smallest: Failure
    members: list[Failure]
    rule: TestedRule | None
    repeats: tuple[int, int] | None


@dataclass(frozen=True, slots=True)
class Searched:
    faults: list[Studied]
    # Right, failed, partly judged, and refusals
    tallies: dict[str, tuple[int, int, int, list[tuple[str, str, int]]]]


@dataclass(frozen=True, slots=True)
class Tried:
    """One fault on one rank."""

    ran: bool
    failed: bool
    known: bool  # an entry of `known` may hold only for some ranks' libraries


class RankTeam(Team):
    def __init__(self, member: Member, options: Options) -> None:
        super().__init__()
        self._job, self._rank, self._sharing = member.job, member.rank, member.sharing
        self._options = options
        self._job.advice = "Each rank's failures so far are in its folder, on its own machine."

    def help(self, config: Config) -> None:
        """The hunt of a rank other than 0. Its folder stays only if the job does not finish."""
        out = self._options.out and rank_folder(self._options.out, self._job.rank)
        if out:
            refuse_overwriting(out.parent, [out.name])
        run = hunt(config, replace(self._options, out=out, repro=None), team=self).run
        assert run.folder is not None
        if scope(run.info).cut_short:
            raise SetupError(f"its hunt ended early, in {run.folder}. {' '.join(run.info.notes)}")
        self._job.scatter([], bool)  # rank 0 has stored its findings
        shutil.rmtree(run.folder)

    def end(self, found: Hunt) -> None:
        """For rank 0, once its folder is written."""
        if scope(found.run.info).cut_short:
            self._job.fail(self._job.failure or f"the hunt of {self._job.who} ended early.")
        else:
            self._job.scatter([True] * self._job.size, bool)

    def begin(self, auditor: Auditor, hunters: Sequence[Hunter]) -> None:
        job, info = self._job, describe_run("hunt", auditor.config, auditor.pool)
        options = self._options
        asked = {"seconds": options.seconds, "dtype": [each.name for each in options.dtypes]}
        asked["op"] = [each.name for each in options.ops]
        asked["shape"] = [list(each) for each in options.shapes]
        job.patience = max(job.patience, 2 * auditor.config.timeout)
        info = replace(info, config=info.config | asked, sources=backend_digests(auditor.pool))
        starts = job.gather(Start(self._rank, info), Start)
        self.ranks = grouped(starts) if starts else []
        job.scatter([True] * job.size, bool)  # no rank searches if one has another job
        auditor.memory_budget //= self._sharing
        for hunter in () if job.leads else hunters:
            hunter.random.seed(f"hunt {info.seed} on rank {job.rank}")

    def pool_failures(self, auditor: Auditor, hunters: Sequence[Hunter], seconds: float) -> None:
        job = self._job
        for hunter in hunters:
            # Where `known` may apply, rank 0's failure could excuse another one.
            offered = [
                Failure.of(hunter.name, each)
                for each in ([] if job.leads else hunter.failures)
                if not any(hunter.maybe_known(each.case))
            ]
            offers = job.gather(offered, list[Failure])
            bench = Bench(auditor.pool, hunter.name, hunter.random)
            shares = [_take_over(hunter, bench.for_at_most(seconds / job.size), x) for x in offers]
            taken = job.scatter(shares, set[int])
            kept = [each for each in hunter.failures if each.round.key not in taken]
            hunter.tally.count([x for x in hunter.failures if x.round.key in taken], -1)
            hunter.failures = kept

    def merge(
        self, auditor: Auditor, hunters: Sequence[Hunter], faults: list[Fault], seconds: float
    ) -> None:
        job = self._job
        searches = job.gather(_searched(auditor, hunters, [] if job.leads else faults), Searched)
        for fault in faults:
            fault.ranks = {job.rank: True}
        for rank, searched in enumerate(searches[1:], 1):
            for studied in searched.faults:
                _add_fault(faults, studied, rank)
            for hunter in hunters:
                right, failed, partly, refusals = searched.tallies[hunter.name]
                hunter.tally.right += right
                hunter.tally.failed += failed
                hunter.tally.partly += partly
                hunter.tally.refusals.update({Detail(*why): count for *why, count in refusals})

        audit_faults(auditor, hunters, faults if job.leads else [])
        asked = [(Failure.of(x.backend, x.smallest, x.row), bool(x.repeats)) for x in faults]
        asked = job.scatter([asked] * job.size, list[tuple[Failure, bool]])
        tried = [_try(auditor, *each, seconds / len(asked)) for each in asked]
        if tries := job.gather(tried, list[Tried]):
            news = [_news(fault, [x[i] for x in tries]) for i, fault in enumerate(faults)]
            self.ranks = [_blamed(x, searches[x.rank], hunters, news) for x in self.ranks]
        else:
            faults.clear()


def _take_over(hunter: Hunter, bench: Bench, offered: Sequence[Failure]) -> set[int]:
    """The keys of the rounds that fail here in the same way. They join this rank's failures."""
    seen = {each.round[2]: each.sighting() for each in offered}
    again = bench.run([each.round for each in seen.values()])
    same = [x for x in again if x.failed and x.symptom == seen[x.round.key].symptom]
    hunter.add_failures(same)
    return {each.round.key for each in same}


def _searched(auditor: Auditor, hunters: Sequence[Hunter], faults: Sequence[Fault]) -> Searched:
    audit_faults(auditor, hunters, faults)  # only this rank can say what is wrong with them
    studied = [
        Studied(
            Failure.of(x.backend, x.smallest, None if x.repeats else x.row),
            [Failure.of(x.backend, each) for each in x.members],
            x.rule,
            x.repeats,
        )
        for x in faults
    ]
    tallies = {
        x.name: (
            x.tally.right + x.tally.reduced,
            x.tally.failed,
            x.tally.partly,
            [(why.label, why.text, count) for why, count in x.tally.refusals.items()],
        )
        for x in hunters
    }
    return Searched(studied, tallies)


def _add_fault(faults: list[Fault], studied: Studied, rank: int) -> None:
    """Ranks with one library may each have studied its fault, and shrunk it to the same case."""
    backend, smallest = studied.smallest.backend, studied.smallest.sighting()
    for fault in faults:
        known_as = fault.backend, fault.smallest.case, fault.smallest.state
        if known_as == (backend, smallest.case, smallest.state):
            break
    else:
        faults.append(fault := Fault(backend, smallest, [], studied.rule, studied.repeats))
    fault.members = [*fault.members, *(each.sighting() for each in studied.members)]
    fault.ranks[rank] = True


def _try(auditor: Auditor, failure: Failure, unstable: bool, seconds: float) -> Tried:
    bench, first = Bench(auditor.pool, failure.backend, Random(0)), failure.sighting()
    seen = bench.run([first.round])
    if unstable:
        seen += bench.for_at_most(seconds).run([first.round] * _MOST_TRIES, until_failure=True)
    return Tried(
        ran=any(each.state != "declined" for each in seen),
        failed=any(each.failed for each in seen),
        known=bool(auditor.reason_for(first.case, [failure.backend], first.state, first.detail)),
    )


def _news(fault: Fault, tries: Sequence[Tried]) -> tuple[str, list[int]]:
    """Fills `fault.ranks`. Gives its case, and the ranks on which it is new, unless that is all."""
    for rank, tried in enumerate(tries):
        if tried.ran:
            fault.ranks.setdefault(rank, tried.failed)  # its finder has seen it fail
    new = [rank for rank, fails in fault.ranks.items() if fails and not tries[rank].known]
    new = [] if fault.is_loss else new
    return fault.smallest.case.name, new if len(new) < len(tries) else []


def _blamed(
    rank: Rank, own: Searched, hunters: Sequence[Hunter], news: Sequence[tuple[str, list[int]]]
) -> Rank:
    idle = [x.name for x in hunters if x.tally.checked and not any(own.tallies[x.name][:2])]
    cases = [case for case, ranks in news if rank.rank in ranks]
    return replace(rank, counts={"failed": len(cases)}, example=next(iter(cases), ""), idle=idle)

"""Sorts one backend's failures into kinds, and gives each its smallest case and its audited row."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from parity.audit.auditor import Auditor
from parity.audit.probing import rounds_to_name_terms
from parity.audit.rounds import Sighting, Witness
from parity.audit.rows import Rows
from parity.core.case import Case
from parity.core.labels import Detail, Label
from parity.core.rows import FAULTS, Result
from parity.studies.explain.remedy import Remedy
from parity.studies.hunt.aspects import aspect_to_blame
from parity.studies.hunt.narrowing import TestedRule, generalise
from parity.studies.hunt.rules import inside
from parity.studies.hunt.search import Hunter
from parity.studies.hunt.shrinking import shrink, size_of
from parity.studies.hunt.trials import Bench
from parity.studies.hunt.values import has_own_values
from parity.verdict.problems import diagnose

_RETRIED, _RETRIES = 60, 3  # the smallest failures are each run again this often
_MOST_REPEATS = 400  # to measure how often an unstable one fails
_LOSS_SECONDS = 4  # to study all kinds of lost precision, which passes by default
_GIANT = 64  # times the usual work; experiments on such a failure would take all the time
_GRACE = 20  # seconds, for a few new workers
_MOST_KINDS = 12  # of one backend that are studied; the rest are lumped by their symptom


@dataclass(slots=True, eq=False)
class Fault:
    """One kind of failure in one backend."""

    backend: str
    smallest: Sighting
    members: list[Sighting]  # the search's failures of this kind
    rule: TestedRule | None = None
    repeats: tuple[int, int] | None = None  # for an unstable one: its failures, of how many runs
    row: Result | None = None
    same_bits: list[str] = field(default_factory=list)  # other backends, on the smallest case
    also: list[Result] = field(default_factory=list)  # their failures there, which no fault holds
    remedy: Remedy | None = None
    ranks: dict[int, bool] = field(default_factory=dict)  # under torchrun: does it fail there?

    @property
    def aspect(self) -> str:
        return aspect_to_blame(self.smallest, is_unstable=bool(self.repeats))

    @property
    def is_loss(self) -> bool:
        """Of precision only, which passes by default."""
        return self.smallest.state == "reduced"


def by_size(failure: Sighting) -> int:
    return size_of(failure.case)


def sort_failures(
    auditor: Auditor, hunter: Hunter, seconds: float, *, check_labels: bool = True
) -> Iterator[Fault]:
    """Each kind is given before it is studied, so that Ctrl-C loses none."""
    groups: dict[object, list[Sighting]] = {}
    for each in sorted(hunter.failures, key=by_size):
        groups.setdefault(hunter.group_of(each), []).append(each)
    queue = sorted(groups.values(), key=lambda group: group[0].state != "wrong")

    def queue_if_new(failure: Sighting) -> None:
        """The study of one fault may meet another, which the search missed."""
        if not hunter.is_familiar(failure):
            hunter.add_failures([failure])
            queue.append([failure])

    for kinds in itertools.count():
        if not queue:
            return
        queue.sort(key=lambda group: group[0].state == "reduced")
        group = queue.pop(0)
        fault = Fault(hunter.name, group[0], group)
        yield fault
        rivals = sum(each[0].state != "reduced" for each in queue)
        began, share = time.monotonic(), seconds / min(rivals + 2, 4) * (kinds < _MOST_KINDS)
        if group[0].state == "reduced":  # these come last
            seconds = min(seconds, _LOSS_SECONDS)
            share = seconds / min(len(queue) + 1, 2) * (kinds < _MOST_KINDS)
        bench = Bench(auditor.pool, hunter.name, hunter.random, on_failure=queue_if_new)
        bench.seed, bench.is_familiar = auditor.config.seed, hunter.is_familiar
        bench.workers = hunter.workers
        # The verdict has labelled each failure that has its own values.
        has_labels = check_labels and group[0].state == "wrong"
        has_labels &= not has_own_values(group[0].case)
        if has_labels and _is_known_by_label(hunter, fault):
            if stray := _study_by_label(fault, bench, share, hunter, auditor):
                hunter.add_failures([stray])
                group = [*group, stray]
            seconds -= min(share, time.monotonic() - began)  # checking labels takes from no other
        elif share > 0:
            _study(fault, bench.for_at_most(share), hunter)
            if has_labels and not (fault.repeats or (fault.rule and fault.rule.is_of_one_fault)):
                _split_by_label(fault, bench, share / 2, hunter, auditor)
            seconds -= time.monotonic() - began
        kept = set(map(id, fault.members))
        rest = [each for each in group if id(each) not in kept]
        if len(rest) == 1 and check_labels and _is_its_stray(auditor, fault, rest[0]):
            fault.members = [*fault.members, *rest]
        elif rest:
            queue.append(sorted(rest, key=by_size))


def _is_its_stray(auditor: Auditor, fault: Fault, failure: Sighting) -> bool:
    """A lone failure just outside a rule that holds. No rule of its own could be fitted to it."""
    if not (fault.rule and fault.rule.holds and failure.symptom == fault.smallest.symptom):
        return False
    if failure.detail:
        return True
    mine, its = (label_of(auditor, fault.backend, x) for x in (failure, fault.smallest))
    return mine == its != Label.LARGE_ERRORS


def _is_known_by_label(hunter: Hunter, fault: Fault) -> bool:
    about = hunter.maybe_known(fault.smallest.case, "wrong")
    return any(known.label for known in itertools.compress(hunter.config.known, about))


def _study_by_label(
    fault: Fault, bench: Bench, seconds: float, hunter: Hunter, auditor: Auditor
) -> Sighting | None:
    """An entry would accept all members by the smallest case's label, so each one is checked.

    The study may meet a fault that the search missed. Its smallest failure is returned.
    """
    name, first = fault.backend, fault.smallest
    strays: list[Sighting] = []
    _keep_alike(fault, auditor, math.inf)
    if seconds > 0:
        bench.relabel = _setting_apart(auditor, name, first, strays)
        _study(fault, bench.for_at_most(seconds), hunter)
    if not fault.repeats and label_of(auditor, name, fault.smallest) != label_of(
        auditor, name, first
    ):
        fault.smallest = first
    strays.sort(key=by_size)
    new = (x for x in strays if not _is_known(auditor, name, x, label_of(auditor, name, x)))
    return next(new, None)


def _is_known(auditor: Auditor, name: str, sighting: Sighting, label: str) -> bool:
    return bool(auditor.reason_for(sighting.case, [name], "wrong", Detail(label)))


def label_of(auditor: Auditor, name: str, sighting: Sighting) -> str:
    return auditor.prober.probe(sighting.case, [name])[name].defect.label


def _split_by_label(
    fault: Fault, bench: Bench, seconds: float, hunter: Hunter, auditor: Auditor
) -> None:
    """If the members are of several kinds, shrinking may have slipped from one into another."""
    name, first, count = fault.backend, fault.members[0], len(fault.members)
    _keep_alike(fault, auditor, time.monotonic() + seconds / 2)
    if len(fault.members) == count:
        return
    if label_of(auditor, name, fault.smallest) != label_of(auditor, name, first):
        bench.relabel = _setting_apart(auditor, name, first, [])
        fault.smallest = shrink(bench.for_at_most(seconds / 2), first, (), _staying(hunter, first))


def _keep_alike(fault: Fault, auditor: Auditor, deadline: float) -> None:
    """Leaves out the members to which the probe gives another label than to the first."""
    name, (first, *rest) = fault.backend, fault.members
    label = label_of(auditor, name, first)

    def is_alike(sighting: Sighting) -> bool:
        # One round mostly shows it, and is far quicker than the whole probe.
        glance = auditor.prober.glance(sighting.round, name)
        return glance.label == label or label_of(auditor, name, sighting) == label

    fault.members = [first, *(x for x in rest if time.monotonic() > deadline or is_alike(x))]


def _setting_apart(
    auditor: Auditor, name: str, first: Sighting, strays: list[Sighting]
) -> Callable[[Sighting], Sighting]:
    """Keeps failures with another label out of this fault's rule, and out of its shrinking.

    Those met beside a known fault are added to `strays`.
    """
    label = label_of(auditor, name, first)
    is_known = _is_known(auditor, name, first, label)

    def relabel(sighting: Sighting) -> Sighting:
        if sighting.state != "wrong" or sighting.detail:
            return sighting
        if (seen := auditor.prober.glance(sighting.round, name)).label == label:
            return sighting
        # A new fault may cover a known one. But where the known one shows, the new one is absent.
        if not is_known:
            return replace(sighting, state="right")
        strays.append(sighting)
        return replace(sighting, detail=seen)

    return relabel


def _staying(hunter: Hunter, seed: Sighting) -> Callable[[Case], bool]:
    """Whether a case is one of the hunt's, and under the same `known` entries as the seed."""
    coverage = hunter.maybe_known(seed.case, seed.state)

    def stays(case: Case) -> bool:
        return hunter.maybe_known(case, seed.state) == coverage and hunter.guide.space.takes(case)

    return stays


def _study(fault: Fault, bench: Bench, hunter: Hunter) -> None:
    seed, group, stays = fault.smallest, fault.members, _staying(hunter, fault.smallest)
    if seed.is_costly:
        again = Bench(bench.pool, bench.name, bench.random).run([seed.round])
        if not again[0].failed:
            fault.repeats = _rate(bench, seed)
        elif seed.state == "crash":
            fault.smallest = shrink(bench, seed, (), stays)
        return
    # A fault that reads out of bounds also crashes at times, which must not cost it its rule.
    bench = replace(bench, grace=_GRACE)
    quarter = bench.seconds_left / 4  # each step has its part of the time
    most_work = _GIANT * max(hunter.guide.work(seed.case), hunter.guide.space.limits.work)
    quick = [each for each in group if hunter.guide.work(each.case) <= most_work]
    steady, unsteady = _by_steadiness(bench.for_at_most(quarter), quick)
    if any(each is seed for each in unsteady):
        fault.members = [each for each in group if not any(each is other for other in steady)]
        # A rate is of single calls, where those fail too.
        fault.smallest = min(
            unsteady, key=lambda each: (each.case.reuse, each.round.key not in hunter.witnesses)
        )
        fault.repeats = _rate(bench, fault.smallest)
        return
    others = steady[1:]
    if hunter.compiles and not unsteady:  # each failure was dear, so none is left unused
        others = quick[1:]
    fitting = bench.lasting(max(bench.seconds_left - quarter, 2 * quarter))
    fault.rule = generalise(fitting, hunter.guide, seed, others, hunter.sample_like(seed.case))
    is_on_signs = not has_own_values(seed.case)
    if is_on_signs and fault.rule.inside and not fault.rule.rule:  # but the search met right ones
        fault.rule = replace(fault.rule, inside=fault.rule.inside + hunter.tally.right)
    rule = fault.rule.rule if fault.rule.holds else ()
    # Even a rule that is half right sets other faults apart, which are then studied in their turn.
    if fault.rule.hit_rate > 0.5 and (fault.rule.holds or is_on_signs):
        covered = inside(fault.rule.rule, group)
        fault.members = [
            each for each, yes in zip(group, covered, strict=True) if yes or each is seed
        ]
    fault.smallest = shrink(bench.lasting(max(bench.seconds_left, quarter)), seed, rule, stays)


def _by_steadiness(
    bench: Bench, group: Sequence[Sighting]
) -> tuple[list[Sighting], list[Sighting]]:
    """Of the smallest failures: those that fail whenever they are run again, and the others."""
    if group[0].state == "reduced":  # it is common, slow to judge, and has come back already
        return list(group), []
    is_slow = has_own_values(group[0].case) or bench.compiles
    retried = group[: _RETRIED // 6 if is_slow else _RETRIED]
    rounds = [retried[0].round] * (4 * _RETRIES) + [
        each.round for each in retried[1:] for _ in range(_RETRIES)
    ]
    passed = {again.round.key for again in bench.run(rounds) if not again.failed}
    steady = [each for each in retried if each.round.key not in passed]
    return steady, [each for each in retried if each.round.key in passed]


def _rate(bench: Bench, sighting: Sighting) -> tuple[int, int]:
    """With the run in which it was found."""
    seen = bench.run([sighting.round] * (_MOST_REPEATS - 1))
    return 1 + sum(each.failed for each in seen), 1 + len(seen)


def audit_faults(auditor: Auditor, hunters: Sequence[Hunter], faults: Sequence[Fault]) -> Rows:
    """Each smallest case in every backend. Fills each fault's `row`, `same_bits` and `also`."""
    witnesses = {hunter.name: hunter.witnesses for hunter in hunters}
    results: list[Result] = []
    pairs = []
    for case in dict.fromkeys(fault.smallest.case for fault in faults):
        rows, new_pairs = auditor.audit(case)
        by_name = {row.backend: row for row in rows}
        here = [fault for fault in faults if fault.smallest.case == case]
        owners = {fault.backend for fault in here}
        here[0].also = [row for row in rows if row.failed and row.backend not in owners]
        for fault in here:
            row = by_name[fault.backend]
            shows = row.failed or row.verdict == fault.smallest.state
            if fault.smallest.is_costly:  # a wrong value, which may be known, is another finding
                shows = row.status == fault.smallest.state
            if fault.repeats or not shows:
                detail = _as_witnessed(fault.smallest, witnesses[fault.backend])
                row = auditor.with_known(as_seen(row, fault.smallest.state, detail, fault.repeats))
            fault.row = by_name[fault.backend] = row
            fault.same_bits = [other.backend for other in rows if _is_wrong_alike(row, other)]
        results += by_name.values()
        pairs += new_pairs
    return results, pairs


def _as_witnessed(failure: Sighting, witnesses: Mapping[int, Witness]) -> Detail:
    """From the one round in which it was seen, if that is enough to go by."""
    if not (witness := witnesses.get(failure.round.key)):
        return failure.detail
    detail = diagnose([witness])[0]
    names_terms = detail.label in (Label.DROPPED_TERMS, Label.REPEATED_TERMS)
    return failure.detail if names_terms and rounds_to_name_terms(failure.wrong) > 1 else detail


def _is_wrong_alike(row: Result, other: Result) -> bool:
    """A right backend may have the same hash: a fault need not show in the case's own output."""
    same_finding = (
        other.verdict == row.verdict == "wrong" and other.detail.label == row.detail.label
    )
    return (
        other.backend != row.backend and same_finding and other.output_hash == row.output_hash != ""
    )


def as_seen(
    row: Result, state: str, detail: Detail, repeats: tuple[int, int] | None = None
) -> Result:
    """The row with the failure that the search saw, whether or not the audit saw it too."""
    detail = detail or Detail(Label.LARGE_ERRORS, "the probe got an exact sum wrong")
    if repeats:
        rate = "it failed in {} of {} runs".format(*repeats)
        detail = Detail(Label.UNSTABLE, f"{rate}, as {detail}")
    if state in FAULTS:
        return replace(row, status=state, verdict="", detail=detail, evidence="")
    evidence = "statistical" if state == "reduced" else "probed"
    return replace(row, status="ok", verdict=state, detail=detail, evidence=evidence)

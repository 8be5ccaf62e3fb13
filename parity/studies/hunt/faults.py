"""Sorts one backend's failures into kinds, and gives each its smallest case and its audited row."""

import itertools
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from parity.audit.auditor import Auditor
from parity.audit.rows import Rows
from parity.core.case import Case
from parity.core.labels import Detail, Label
from parity.core.rows import FAULTS, Result
from parity.findings.known import is_about
from parity.studies.explain.remedy import Remedy
from parity.studies.hunt.narrowing import TestedRule, generalise, shrink, size_of
from parity.studies.hunt.rules import inside
from parity.studies.hunt.search import Hunter
from parity.studies.hunt.trials import Bench, Sighting
from parity.verdict.terms import diagnose

_RETRIED, _RETRIES = 60, 3  # the smallest failures are each run again this often
_MOST_REPEATS = 400  # to measure how often an unstable one fails
_MOST_KINDS = 12  # of one backend that are studied; the rest are lumped by their symptom


@dataclass(slots=True)
class Fault:
    """One kind of failure in one backend."""

    backend: str
    smallest: Sighting
    members: list[Sighting]  # the search's failures of this kind
    rule: TestedRule | None = None
    repeats: tuple[int, int] | None = None  # for an unstable one: its failures, of how many runs
    row: Result | None = None
    same_bits: list[str] = field(default_factory=list)  # other backends, on the smallest case
    remedy: Remedy | None = None


def sort_failures(
    auditor: Auditor, hunter: Hunter, seconds: float, *, check_labels: bool = True
) -> Iterator[Fault]:
    """Each kind is given before it is studied, so that Ctrl-C loses none."""
    deadline = time.monotonic() + seconds
    groups: dict[object, list[Sighting]] = {}
    for each in sorted(hunter.failures, key=lambda each: size_of(each.case)):
        # A known finding must not hide another that merely looks like it.
        known = _maybe_known(auditor, hunter.name, each.case)
        groups.setdefault((each.symptom, known), []).append(each)
    queue = sorted(groups.values(), key=lambda group: group[0].state != "wrong")
    for kinds in itertools.count():
        if not queue:
            return
        group = queue.pop(0)
        share = time.monotonic() + (deadline - time.monotonic()) / min(len(queue) + 2, 4)
        bench = Bench(auditor.pool, hunter.name, hunter.random, share)
        fault = Fault(hunter.name, group[0], group)
        yield fault
        if kinds < _MOST_KINDS and bench.has_time:
            _study(fault, bench, hunter, auditor)
        if fault.smallest.state == "wrong" and not fault.repeats and check_labels:
            _keep_alike(fault, auditor, deadline)
        kept = set(map(id, fault.members))
        if rest := [each for each in group if id(each) not in kept]:
            queue.append(rest)


def _keep_alike(fault: Fault, auditor: Auditor, deadline: float) -> None:
    """Leaves out the members to which the probe gives another label than to the smallest case.

    A rule that holds is reason enough to keep them together, unless a `known` entry might then
    accept them all by that one label.
    """
    name, first = fault.backend, fault.members[0]
    about = itertools.compress(auditor.config.known, _maybe_known(auditor, name, first.case))
    if any(known.label for known in about):
        deadline = math.inf
    elif (fault.rule and fault.rule.holds) or time.monotonic() > deadline:
        return

    def label_of(sighting: Sighting) -> str:
        return auditor.prober.probe(sighting.case, [name])[name].defect.label

    def is_alike(sighting: Sighting) -> bool:
        # One round mostly shows it, and is far quicker than the whole probe.
        glance = auditor.prober.glance(sighting.round, name)
        return glance.label == label or label_of(sighting) == label

    label = label_of(first)
    if label_of(fault.smallest) != label:
        fault.smallest = first
    rest = (each for each in fault.members[1:] if time.monotonic() > deadline or is_alike(each))
    fault.members = [first, *rest]


def _maybe_known(auditor: Auditor, name: str, case: Case) -> tuple[bool, ...]:
    infos = {name: auditor.pool.backends[name].info}
    return tuple(is_about(known, infos, case.name, [name]) for known in auditor.config.known)


def _study(fault: Fault, bench: Bench, hunter: Hunter, auditor: Auditor) -> None:
    seed, group = fault.smallest, fault.members
    coverage = _maybe_known(auditor, fault.backend, seed.case)

    def stays(case: Case) -> bool:
        return _maybe_known(auditor, fault.backend, case) == coverage

    if seed.is_costly:
        again = Bench(bench.pool, bench.name, bench.random).run([seed.round])
        if not again[0].failed:
            fault.repeats = _rate(bench, seed)
        elif seed.state == "crash":
            fault.smallest = shrink(bench, seed, (), stays)
        return
    steady, unsteady = _by_steadiness(bench, group)
    if any(each is seed for each in unsteady):
        fault.members = [each for each in group if not any(each is other for other in steady)]
        witnessed = (each for each in unsteady if each.round.key in hunter.witnesses)
        fault.smallest = next(witnessed, seed)
        fault.repeats = _rate(bench, fault.smallest)
        return
    # A quarter of the time is kept for shrinking.
    deadline, now = bench.deadline, time.monotonic()
    bench.deadline = now + (deadline - now) * 0.75
    fault.rule = generalise(bench, hunter.guide, seed, steady[1:])
    bench.deadline = max(deadline, time.monotonic() + (deadline - now) * 0.25)
    rule = fault.rule.rule if fault.rule.holds else ()
    # Even a rule that is half right sets other faults apart, which are then studied in their turn.
    if fault.rule.hit_rate > 0.5:
        covered = inside(fault.rule.rule, group)
        fault.members = [
            each for each, yes in zip(group, covered, strict=True) if yes or each is seed
        ]
    fault.smallest = shrink(bench, seed, rule, stays)


def _by_steadiness(
    bench: Bench, group: Sequence[Sighting]
) -> tuple[list[Sighting], list[Sighting]]:
    """Of the smallest failures: those that fail whenever they are run again, and the others."""
    retried = group[:_RETRIED]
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
    """Each smallest case in every backend. Fills each fault's `row` and `same_bits`."""
    witnesses = {hunter.name: hunter.witnesses for hunter in hunters}
    results: list[Result] = []
    pairs = []
    for case in dict.fromkeys(fault.smallest.case for fault in faults):
        rows, new_pairs = auditor.audit(case)
        by_name = {row.backend: row for row in rows}
        for fault in faults:
            if fault.smallest.case != case:
                continue
            row = by_name[fault.backend]
            if fault.repeats or (row.verdict != "wrong" and row.status not in FAULTS):
                seen = witnesses[fault.backend].get(fault.smallest.round.key)
                detail = diagnose([seen])[0] if seen else fault.smallest.detail
                row = auditor.with_known(_as_seen(row, fault, detail))
            fault.row = by_name[fault.backend] = row
            others = (each for each in rows if each.backend != row.backend and not fault.repeats)
            fault.same_bits = [o.backend for o in others if o.output_hash == row.output_hash != ""]
        results += by_name.values()
        pairs += new_pairs
    return results, pairs


def _as_seen(row: Result, fault: Fault, detail: Detail) -> Result:
    """The row with the failure that the search saw, whether or not the audit saw it too."""
    detail = detail or Detail(Label.LARGE_ERRORS, "the probe got an exact sum wrong")
    if fault.repeats:
        rate = "it failed in {} of {} runs".format(*fault.repeats)
        detail = Detail(Label.UNSTABLE, f"{rate}, as {detail}")
    if fault.smallest.state in FAULTS:
        return replace(row, status=fault.smallest.state, verdict="", detail=detail, evidence="")
    return replace(row, status="ok", verdict="wrong", detail=detail, evidence="probed")

"""A whole hunt: the search, then what it found, sorted, audited and stored."""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, islice
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch

from parity.audit.auditor import Auditor, auditing
from parity.audit.record import describe_run
from parity.backends import Pool, find_target
from parity.core.config import DEFAULT_BACKENDS, BackendSpec, Config
from parity.core.errors import InputError
from parity.core.formats import Format
from parity.core.rows import Rank
from parity.ops.op import Op
from parity.store import Run
from parity.store.files import INFO, refuse_overwriting
from parity.store.info import scope, with_ranks
from parity.studies.explain.lab import Lab
from parity.studies.explain.remedy import find_remedy, settings_to_try
from parity.studies.explain.repro import Repro, Running, check_place, start_repro
from parity.studies.hunt.faults import Fault, audit_faults, sort_failures
from parity.studies.hunt.folder import hunt_folder
from parity.studies.hunt.joining import join_alike, join_unstable
from parity.studies.hunt.record import CONFIG, RECORD, hunt_record, with_tallies
from parity.studies.hunt.search import Hunter, Watch, search, warm_up
from parity.studies.hunt.space import Space
from parity.studies.hunt.turns import take_turns
from parity.studies.hunt.values import has_own_values
from parity.studies.hunt.workers import employing, further_workers
from parity.sweep.selection import with_backends
from parity.worker.driver import DriverError

_LEAST_TIMEOUT = 10  # seconds for one call, which may have a kernel to compile first
# Seconds for sorting the failures, and as many for the ways out. A GPU's cases are larger.
_LEAST_STUDY = {"cpu": 15, "cuda": 20}
_MOST_SCRIPTS = 3  # for each backend
_STUDY_CASES = 12_000  # in which a few faults each get a rule of several parts
_SLOW_STUDY = 4  # times as long at most, for a backend that needs it to run so many
_REMEDY_CASES = 12  # of a kind, on all of which a way out must work
_SAMPLED = 50  # failures, since the settings to try depend on the case


@dataclass(frozen=True, slots=True)
class Options:
    seconds: float = 60
    dtypes: Sequence[Format] = ()
    device: str = "auto"
    save: bool = True
    out: Path | None = None  # None: a fresh folder under reports/
    repro: Path | None = None
    ops: Sequence[Op[Any]] = ()  # with none: those of the config's cases, or matmul
    shapes: Sequence[tuple[int, int, int]] = ()  # with none: any
    b_dtypes: Sequence[Format] = ()  # with none: A's format


@dataclass(slots=True)
class Hunt:
    run: Run
    hunters: list[Hunter]
    faults: list[Fault] = field(default_factory=list)
    seconds: float = 0  # that the search took
    interrupted: bool = False
    repros: list[Repro] = field(default_factory=list)


class Team:
    """Where the hunts of several ranks meet. A hunt by itself does nothing there."""

    def __init__(self) -> None:
        self.ranks: list[Rank] = []

    def begin(self, auditor: Auditor, hunters: Sequence[Hunter]) -> None:
        """Before the search."""

    def pool_failures(self, auditor: Auditor, hunters: Sequence[Hunter], seconds: float) -> None:
        """Leaves each hunter the failures that it is to study."""

    def merge(
        self, auditor: Auditor, hunters: Sequence[Hunter], faults: list[Fault], seconds: float
    ) -> None:
        """Leaves the faults that this hunt is to report."""


def hunt(
    config: Config,
    options: Options,
    watch: Watch = lambda hunters, seconds: None,
    announce: Callable[[str], None] = lambda stage: None,
    team: Team | None = None,
) -> Hunt:
    """The config's cases, if it has any, narrow the search."""
    _check(config, options)
    team = team or Team()
    target = find_target(config.arch, options.device)
    config, ops = _with_own_backends(config, options.ops, target.device)
    spaces = {
        spec.name: Space(
            config.cases,
            options.dtypes,
            target.device,
            every_call=not spec.function,
            ops=ops[spec.name],
            shapes=options.shapes,
            b_dtypes=options.b_dtypes,
            takes_out=spec.traits.in_worker,
        )
        for spec in config.backends
    }
    # A hang must not take the whole hunt, and a case that the search ran must not be skipped.
    timeout = min(config.timeout, max(_LEAST_TIMEOUT, options.seconds / 6))
    config = replace(config, probe=True, timeout=timeout, cpu_budget=max(config.cpu_budget, 2**33))
    seconds = _usual_study(target.device, options.seconds)
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(len(config.backends)))
        lab = Lab(replace(config, known=()), stack.enter_context(Pool(target, config.timeout)))
        further = further_workers(config.backends, target)
        with auditing(config, target, later=chain(*further.values())) as auditor:
            hunters = [Hunter(auditor, name, space) for name, space in spaces.items()]
            team.begin(auditor, hunters)
            folder = None
            if options.save:
                folder = stack.enter_context(hunt_folder(options.out, auditor, hunters))
            study = partial(_study, auditor, lab, threads, options.seconds, announce)
            found = _find(
                auditor, hunters, further, options.seconds, seconds, watch, announce, team, study
            )
        found.run = replace(found.run, info=with_ranks(found.run.info, team.ranks))
        cut_short = scope(found.run.info).cut_short
        if folder:
            found.run = folder.finish(found.run, found.faults, cut_short=cut_short)
            folder.write_record(_record(found))
            stack.callback(lambda: folder.write_record(_record(found)))  # with the ways out
        try:
            if not all(fault.is_loss for fault in found.faults) and not cut_short:
                announce("Looking for a way out")
                _mend(found, lab, seconds, options.repro)
        except KeyboardInterrupt:
            found.interrupted = True
    return found


def _with_own_backends(
    config: Config, ops: Sequence[Op[Any]], device: str
) -> tuple[Config, dict[str, Sequence[Op[Any]]]]:
    """Unless backends were chosen, an op that has its own is hunted on those. Also their ops."""
    by_name = {spec.name: ops for spec in config.backends}
    if config.backends != DEFAULT_BACKENDS or config.named or not any(op.backends for op in ops):
        return config, by_name
    usual = [op for op in ops if not op.backends]
    specs = list(config.backends if usual else ())
    by_name = {spec.name: usual for spec in specs}
    for op in ops:
        specs += (own := op.backends(device) if op.backends else [])
        by_name |= {spec.name: [op] for spec in own}
    return with_backends(replace(config, backends=tuple(specs), pairs=None)), by_name


def _find(
    auditor: Auditor,
    hunters: list[Hunter],
    further: Mapping[str, Sequence[BackendSpec]],
    search_seconds: float,
    study_seconds: float,
    watch: Watch,
    announce: Callable[[str], None],
    team: Team,
    study: Callable[[list[Hunter], list[Fault]], None],
) -> Hunt:
    """Searches, then sorts the failures into faults, and audits those."""
    faults: list[Fault] = []
    start, taken, notes = time.monotonic(), 0.0, []
    try:
        with employing(further, auditor.pool, hunters):
            warm_up(hunters)
            start = time.monotonic()
            search(hunters, search_seconds, watch)
            taken = time.monotonic() - start
            for hunter in (each for each in hunters if not (each.compiles and each.failures)):
                hunter.dismiss_workers()
            for hunter in hunters:
                memory = min(auditor.memory_budget, auditor.target.free_memory())
                hunter.try_giants(memory, len(hunters))
            team.pool_failures(auditor, hunters, study_seconds)
            if failing := [hunter for hunter in hunters if hunter.failures]:
                study(failing, faults)
        team.merge(auditor, hunters, faults, study_seconds)
        return Hunt(_as_run(auditor, hunters, faults, [], cut_short=False), hunters, faults, taken)
    except KeyboardInterrupt:
        pass
    except (torch.OutOfMemoryError, DriverError) as error:
        if not any(hunter.failures for hunter in hunters):
            raise
        notes.append(f"The GPU failed, so the hunt ended early: {str(error).split('. ')[0]}.")
    taken = taken or time.monotonic() - start
    announce("Stopped. Saving what was found")
    faults += _unsorted(auditor, hunters, faults)
    run = _as_run(auditor, hunters, faults, notes, cut_short=True)
    return Hunt(run, hunters, faults, taken, interrupted=not notes)


def _usual_study(device: str, search_seconds: float) -> float:
    return max(_LEAST_STUDY[device], search_seconds / 3)


def _seconds_to_study(hunter: Hunter, search_seconds: float) -> float:
    usual = _usual_study(hunter.pool.target.device, search_seconds)
    if hunter.compiles:  # unlike the search's, nearly all of a study's cases have new shapes
        return _SLOW_STUDY * usual
    needed = _STUDY_CASES * search_seconds / max(hunter.tally.checked, 1)
    return max(usual, min(needed, _SLOW_STUDY * search_seconds / 3))


def _study(
    auditor: Auditor,
    lab: Lab,
    threads: Executor,
    search_seconds: float,
    announce: Callable[[str], None],
    hunters: list[Hunter],
    faults: list[Fault],
) -> None:
    """Adds to `faults` one by one, so that Ctrl-C keeps those so far."""

    def study(hunter: Hunter) -> None:
        for fault in sort_failures(auditor, hunter, _seconds_to_study(hunter, search_seconds)):
            faults.append(fault)
        join_unstable(hunter, faults)
        join_alike(auditor, hunter.name, faults)

    names = [hunter.name for hunter in hunters]
    announce(f"Shrinking what {' and '.join(names)} got wrong")
    if auditor.target.gpu:  # its workers take many seconds to start, and cores are to spare
        lab.launch([spec for hunter in hunters for spec in _specs_to_try(lab, hunter)])
    take_turns([partial(study, hunter) for hunter in hunters], auditor.pool, threads)
    faults.sort(
        key=lambda x: (names.index(x.backend), x.smallest.state != "wrong", -len(x.members))
    )


def _specs_to_try(lab: Lab, hunter: Hunter) -> list[BackendSpec]:
    """Those with which a way out is likely to be sought."""
    if not (wrong := [each.case for each in hunter.failures if each.state == "wrong"]):
        return []
    spec = next(each for each in lab.config.backends if each.name == hunter.name)
    own = hunter.pool.backends[hunter.name].info["settings"]
    changes = (x for case in wrong[:_SAMPLED] for x in settings_to_try(lab, spec, case, own))
    return [spec, *(change.applied_to(spec) for change in changes)]


def _record(found: Hunt) -> dict[str, Any]:
    record = hunt_record(found.hunters, found.faults, found.run.info.seed, found.seconds)
    return record | {"interrupted": found.interrupted}


def _check(config: Config, options: Options) -> None:
    if not 0 < options.seconds < 10**6:
        raise InputError(f"cannot hunt for {options.seconds:g} seconds. Give a number like 60.")
    for spec in config.backends:
        if not (spec.traits.in_worker or spec.traits.follows_plans):
            raise InputError(f"backend {spec.name!r} computes nothing new, so it cannot be hunted.")
    if options.out:
        refuse_overwriting(options.out, (INFO, RECORD, CONFIG))
    if options.repro:
        check_place(options.repro)


def _unsorted(auditor: Auditor, hunters: Sequence[Hunter], faults: Sequence[Fault]) -> list[Fault]:
    """After an early end: the failures that no fault holds yet. The workers may be in mid-call."""
    specs = list(auditor.pool.specs.values())
    for spec in specs:
        auditor.pool.stop(spec.name)
    auditor.pool.start(specs)
    held = {id(each) for fault in faults for each in fault.members}
    rest = []
    for hunter in hunters:
        hunter.failures = [each for each in hunter.failures if id(each) not in held]
        rest += list(sort_failures(auditor, hunter, seconds=-1, check_labels=False))
    return rest


def _as_run(
    auditor: Auditor,
    hunters: Sequence[Hunter],
    faults: Sequence[Fault],
    notes: list[str],
    *,
    cut_short: bool,
) -> Run:
    results, pairs = audit_faults(auditor, hunters, faults)
    audited = replace(auditor.config, cases=tuple(dict.fromkeys(row.case for row in results)))
    info = describe_run("hunt", audited, auditor.pool)
    info = with_tallies(replace(info, notes=[*info.notes, *notes]), hunters, cut_short=cut_short)
    return Run.from_rows(info, results, pairs)


def _mend(found: Hunt, lab: Lab, seconds: float, repro: Path | None) -> None:
    spent: dict[str, float] = defaultdict(float)  # each backend has the seconds to itself
    specs: dict[str, BackendSpec] = {spec.name: spec for spec in lab.config.backends}
    steady = [
        fault for fault in found.faults if not fault.repeats and fault.ranks.get(0, not fault.ranks)
    ]
    steady.sort(
        key=lambda fault: (fault.smallest.state != "wrong", bool(fault.row and fault.row.known))
    )
    # Each script takes seconds to import its framework, so spare cores run them meanwhile.
    scripts = _scripts(lab, steady, specs, repro) if repro else iter(())
    running = list(islice(scripts, len(os.sched_getaffinity(0)) // 2))
    for fault in steady:
        if fault.smallest.state == "wrong" and (left := seconds - spent[fault.backend]) > 0:
            # Spread over the smaller half, because the large ones are slow to audit.
            members = fault.members[: len(fault.members) // 2 + 1]
            others = [each.case for each in members[:: len(members) // _REMEDY_CASES + 1]]
            cases = list(dict.fromkeys([fault.smallest.case, *others]))
            began = time.monotonic()
            fault.remedy = find_remedy(lab, specs[fault.backend], cases, began + left)
            spent[fault.backend] += time.monotonic() - began
    for finish in chain(running, scripts):
        found.repros.append(finish())


def _scripts(
    lab: Lab, faults: Sequence[Fault], specs: Mapping[str, BackendSpec], first: Path
) -> Iterator[Running]:
    scriptable = [x for x in faults if specs[x.backend].can_be_scripted and not x.is_loss]
    for number, fault in enumerate(_to_script(scriptable), 1):
        path = first.with_stem(f"{first.stem}-{number}") if number > 1 else first
        if number == 1 or not (path.exists() or path.with_suffix(".npz").exists()):
            yield start_repro(lab, fault.smallest.case, [specs[fault.backend]], path)


def _to_script(faults: Sequence[Fault]) -> list[Fault]:
    """A few of each backend, since each takes seconds to run. One of each kind comes first."""
    met: Counter[Hashable] = Counter()
    ranked: dict[str, list[tuple[int, Fault]]] = defaultdict(list)
    for fault in (each for each in faults if each.smallest.state != "timeout"):
        first, label = fault.smallest, fault.row and fault.row.detail.label
        met[kind := (fault.backend, first.symptom, label, has_own_values(first.case))] += 1
        ranked[fault.backend].append((met[kind], fault))
    chosen = (sorted(own, key=itemgetter(0))[:_MOST_SCRIPTS] for own in ranked.values())
    return [fault for own in chosen for _, fault in own]

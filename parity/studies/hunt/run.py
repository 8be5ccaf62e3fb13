"""A whole hunt: the search, then what it found, sorted, audited and stored."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from parity.audit.auditor import Auditor, auditing
from parity.audit.record import describe_run
from parity.backends import Pool, find_target
from parity.core.config import BackendSpec, Config
from parity.core.errors import InputError
from parity.core.formats import Format
from parity.store import Run, save_run
from parity.store.files import INFO, refuse_overwriting, replace_file, writing
from parity.studies.explain.lab import Lab
from parity.studies.explain.remedy import find_remedy
from parity.studies.explain.repro import Repro, check_place, write_repro
from parity.studies.hunt.faults import Fault, audit_faults, sort_failures
from parity.studies.hunt.record import CONFIG, RECORD, found_config, hunt_record
from parity.studies.hunt.search import Hunter, Watch, more_workers, search
from parity.studies.hunt.space import Space
from parity.worker.driver import DriverError

_LEAST_TIMEOUT = 10  # seconds for one call, which may have a kernel to compile first
# Seconds for sorting a backend's failures, and as many for the ways out. A GPU's cases are larger.
_LEAST_STUDY = {"cpu": 15, "cuda": 30}
_REMEDY_CASES = 12  # of a kind, on all of which a way out must work


@dataclass(frozen=True, slots=True)
class Options:
    seconds: float = 60
    dtypes: Sequence[Format] = ()
    device: str = "auto"
    save: bool = True
    out: Path | None = None  # None: a fresh folder under reports/
    repro: Path | None = None


@dataclass(slots=True)
class Hunt:
    run: Run
    hunters: list[Hunter]
    faults: list[Fault] = field(default_factory=list)
    seconds: float = 0  # that the search took
    interrupted: bool = False
    repro: Repro | None = None


def hunt(
    config: Config,
    options: Options,
    watch: Watch = lambda hunters, seconds: None,
    announce: Callable[[str], None] = lambda stage: None,
) -> Hunt:
    """The config's cases, if it has any, narrow the search."""
    _check(config, options)
    target = find_target(config.arch, options.device)
    spaces = {
        spec.name: Space(config.cases, options.dtypes, target.device, every_call=not spec.function)
        for spec in config.backends
    }
    # A hang must not take the whole hunt, and a case that the search ran must not be skipped.
    timeout = min(config.timeout, max(_LEAST_TIMEOUT, options.seconds / 6))
    config = replace(config, probe=True, timeout=timeout, cpu_budget=max(config.cpu_budget, 2**33))
    seconds = max(_LEAST_STUDY[target.device], options.seconds / 3)
    faults: list[Fault] = []
    with auditing(config, target) as auditor:
        hunters = [Hunter(auditor.pool, name, space, config.seed) for name, space in spaces.items()]
        start, taken, interrupted, notes = time.monotonic(), 0.0, False, []
        try:
            with more_workers(auditor.pool, hunters):
                for hunter in hunters:
                    hunter.warm_up()
                start = time.monotonic()
                search(hunters, options.seconds, watch)
                taken = time.monotonic() - start
            for hunter in hunters:
                hunter.try_giants(min(auditor.memory_budget, target.free_memory()) // len(hunters))
            for hunter in (hunter for hunter in hunters if hunter.failures):
                announce(f"Shrinking what {hunter.name} got wrong")
                for fault in sort_failures(auditor, hunter, seconds):
                    faults.append(fault)  # one by one, so that Ctrl-C keeps those so far
        except KeyboardInterrupt:
            interrupted = True
        except (torch.OutOfMemoryError, DriverError) as error:
            if not any(hunter.failures for hunter in hunters):
                raise
            notes.append(f"The GPU failed, so the hunt ended early: {str(error).split('. ')[0]}.")
        if cut_short := interrupted or bool(notes):
            announce("Stopped. Saving what was found")
            faults += _unsorted(auditor, hunters, faults)
        run = _as_run(auditor, hunters, faults, notes, cut_short=cut_short)
    if options.save:
        run = save_run(run, options.out)
    found = Hunt(run, hunters, faults, taken or time.monotonic() - start, interrupted)
    try:
        if faults and not cut_short:
            announce("Looking for a way out")
            with Pool(target, config.timeout) as pool:
                _mend(found, Lab(replace(config, known=()), pool), seconds, options.repro)
    except KeyboardInterrupt:
        found.interrupted = True
    finally:
        _write_beside(found, config)
    return found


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
    scope = {"hunted": sum(hunter.tally.checked for hunter in hunters), "cut_short": cut_short}
    info = replace(info, config=info.config | scope, notes=[*info.notes, *notes])
    return Run.from_rows(info, results, pairs)


def _mend(found: Hunt, lab: Lab, seconds: float, repro: Path | None) -> None:
    spent: dict[str, float] = defaultdict(float)  # each backend has the seconds to itself
    specs: dict[str, BackendSpec] = {spec.name: spec for spec in lab.config.backends}
    steady = [fault for fault in found.faults if not fault.repeats]
    steady.sort(
        key=lambda fault: (fault.smallest.state != "wrong", bool(fault.row and fault.row.known))
    )
    for fault in steady:
        if fault.smallest.state == "wrong" and (left := seconds - spent[fault.backend]) > 0:
            # Spread over the smaller half, because the large ones are slow to audit.
            members = fault.members[: len(fault.members) // 2 + 1]
            others = [each.case for each in members[:: len(members) // _REMEDY_CASES + 1]]
            cases = list(dict.fromkeys([fault.smallest.case, *others]))
            began = time.monotonic()
            fault.remedy = find_remedy(lab, specs[fault.backend], cases, began + left)
            spent[fault.backend] += time.monotonic() - began
    scriptable = [fault for fault in steady if specs[fault.backend].can_be_scripted]
    if repro and scriptable:
        first = next((each for each in scriptable if each.smallest.state != "timeout"), None)
        if first:
            found.repro = write_repro(lab, first.smallest.case, [specs[first.backend]], repro)


def _write_beside(found: Hunt, config: Config) -> None:
    if folder := found.run.folder:
        record = hunt_record(found.hunters, found.faults, config.seed, found.seconds)
        record["interrupted"] = found.interrupted
        with writing(folder):
            replace_file(folder / RECORD, (json.dumps(record, indent=2) + "\n").encode())
            replace_file(folder / CONFIG, found_config(config, found.faults).encode())

"""The audit of the user's own operands, and of results that were computed elsewhere."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import torch

from parity.audit.auditor import auditing
from parity.audit.budget import past_memory
from parity.audit.record import describe_run
from parity.audit.rows import Outcomes, Rows
from parity.backends import Job, Outcome, Pool, Target, find_target
from parity.backends.base import misfit
from parity.core.arch import Arch
from parity.core.case import Case
from parity.core.config import DEFAULT_BACKENDS, BackendSpec, Config
from parity.core.errors import InputError, SetupError, in_callers_terms
from parity.core.formats import E2M1
from parity.core.kinds import SUPPLIED
from parity.core.rows import Result, RunInfo
from parity.numerics import passes
from parity.numerics.tensors import format_of
from parity.store import Run
from parity.studies.explain.grouping import Cause, differences, find_causes
from parity.studies.explain.lab import Lab, Trial
from parity.studies.explain.plans import Replay, reproduce
from parity.studies.given import Given, Interpretation, interpret
from parity.studies.given_attention import GivenAttention
from parity.sweep.files import split_source
from parity.sweep.selection import with_backends


@dataclass(frozen=True, slots=True)
class Request:
    given: Given | GivenAttention
    arch: Arch | None = None
    explain: bool = False
    device: str = "auto"
    backends: Sequence[str] | None = None
    seconds: float = 120


@dataclass(frozen=True)
class Checked:
    case: Case
    info: RunInfo
    rows: Rows
    replays: dict[str, Replay] = field(default_factory=dict)
    causes: list[Cause] = field(default_factory=list)

    @cached_property
    def run(self) -> Run:
        return Run.from_rows(self.info, *self.rows)


def check(request: Request) -> Checked:
    given = request.given
    if given.results and request.backends:
        raise InputError("--backends chooses who multiplies when no RESULT is given. Drop one.")
    if not given.results:
        return _audit(request, find_target(request.arch, request.device), [])
    holder = next((each for each in given.tensors if each.is_cuda), given.tensors[0])
    with torch.cuda.device_of(holder):
        return _audit(request, *_where_to_judge(request, holder.is_cuda))


def _where_to_judge(request: Request, held_on_gpu: bool) -> tuple[Target, list[str]]:
    """Saved results get the same verdict on any device, so they are judged where they are."""
    target = find_target(request.arch, request.device)
    on_cpu = Target(target.arch, None)
    # A replay needs the target's arithmetic, which only the twin has.
    if request.explain or not target.gpu or not (held_on_gpu or request.device == target.device):
        return on_cpu, []
    try:
        passes.library(target.device)
    except SetupError as error:
        return on_cpu, [f"Judged on the CPU, which is slower: {error}"]
    return target, []


def _audit(request: Request, target: Target, notes: list[str]) -> Checked:
    given = request.given
    read = interpret(given) if isinstance(given, Given) else given.interpret()
    case, device = read.case, target.device
    has_fp4 = any(each.format == E2M1 for each in case.roles.values()) and case.dtype.size == 1
    if has_fp4 and (request.explain or not read.results):
        raise InputError("no backend multiplies or replays e2m1. Give a RESULT, and no --explain.")
    supplied = tuple(BackendSpec(name, SUPPLIED.name) for name in read.results)
    config = with_backends(Config("check", (case,), supplied or DEFAULT_BACKENDS), request.backends)
    # Small operands can have a huge product. The budget is half of a CPU's memory.
    why = past_memory(case, len(config.backends), 2 * target.memory_budget())
    if why and not supplied:
        raise InputError(f"{case.name} is too large to multiply: {why.text}. Check the shapes.")
    job = Job.of(case, {role: tensor.to(device) for role, tensor in read.operands.items()})
    misfits = _misfits(read)
    saved = {
        name: result if name in misfits else result.to(device).reshape(case.result_shape)
        for name, result in read.results.items()
    }

    replays = {}
    with auditing(config, target, saved) as auditor:
        outcomes = auditor.pool.compute(job) | misfits
        for name, outcome in outcomes.items():
            if request.explain and outcome.output is not None and not outcome.plans:
                logged = outcome.observed.plan if outcome.observed else None
                replays[name] = reproduce(job.product, outcome.output, target, logged)
                outcomes[name] = replace(outcome, plans=replays[name].plans)
        results, pairs = auditor.rows(job, outcomes)
        info = describe_run("check", config, auditor.pool)
    info = replace(info, notes=[*info.notes, *map(in_callers_terms, read.notes), *notes])
    results = [_indexed_as_given(row, read.plain) for row in results]
    checked = Checked(case, info, (results, pairs), replays)
    if read.results or not request.explain:
        return checked
    with Pool(target, config.timeout) as pool:
        trial = Trial(job)
        causes = find_causes(
            Lab(config, pool), differences(checked.run), request.seconds, iter, lambda _: trial
        )
    return replace(checked, causes=causes)


def _misfits(read: Interpretation) -> Outcomes:
    """A result is held to the shape that the user's own operands give."""
    defects = {
        name: misfit(read.plain, list(result.shape), format_of(result).long_name)
        for name, result in read.results.items()
    }
    return {name: Outcome("ok", defect=defect) for name, defect in defects.items() if defect}


def _indexed_as_given(row: Result, plain: Case) -> Result:
    if not row.worst_index or row.case.out_shape == plain.out_shape:
        return row
    flat = np.ravel_multi_index(json.loads(row.worst_index), row.case.out_shape)
    return replace(row, worst_index=str([int(i) for i in np.unravel_index(flat, plain.out_shape)]))


def named_sources(arguments: Sequence[str]) -> dict[str, str]:
    """From arguments like `[NAME=]FILE[:key]`, each result's name and `FILE[:key]`.

    The usual name is the file's stem. Where names would clash it gains the key, or is the path.
    """
    split = [_split_name(argument) for argument in arguments]
    sources = [source for _, source in split]
    parts = [split_source(source) for source in sources]
    for usual in (
        [path.stem for path, _ in parts],
        [f"{path.stem}:{key}" if key else path.stem for path, key in parts],
        sources,
    ):
        names = [name or default for (name, _), default in zip(split, usual, strict=True)]
        if len(set(names)) == len(names):
            return dict(zip(names, sources, strict=True))
    raise InputError("a result is named twice. Give each once, under a name of its own.")


def _split_name(argument: str) -> tuple[str, str]:
    name, equals, source = argument.partition("=")
    # A path may hold `=` too, as in lr=0.1/c.npy.
    if not equals or "/" in name or os.path.lexists(split_source(argument)[0]):
        return "", argument
    if not (name.strip() and source):
        raise InputError(f"{argument[:200]!r} lacks a name or a file. Write NAME=FILE[:key].")
    return name.strip(), source

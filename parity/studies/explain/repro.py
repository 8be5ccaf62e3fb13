"""A short script that shows a finding with the frameworks alone."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from random import Random
from subprocess import PIPE, Popen
from typing import Any

import jinja2
import numpy as np

from parity.audit.rounds import Volley
from parity.backends import Job, launch
from parity.backends.calls import describe_tensors, source_of
from parity.core.case import Case
from parity.core.config import BackendSpec
from parity.core.errors import InputError
from parity.numerics.product import Product
from parity.numerics.reference import reference
from parity.numerics.tensors import bits
from parity.ops import op_of
from parity.ops.probe import Round
from parity.ops.problem import Problem
from parity.store.files import refuse_overwriting, writing
from parity.studies.explain.lab import Lab, Trial
from parity.worker.setups import SETUPS

_SHRINK_SECONDS = 30
_DEVIATIONS = 4  # of a healthy kernel, which its errors do not reach
_TEMPLATE = Path(__file__).with_name("repro.py.jinja")


@dataclass(frozen=True, slots=True)
class Repro:
    path: Path
    case: Case
    shown: bool  # the script was run, and exited as it does when the finding is there
    output: str


Running = Callable[[], Repro]  # waits for a script to end


def shrink(case: Case, still_shows: Callable[[Case], bool]) -> Case:
    deadline = time.monotonic() + _SHRINK_SECONDS
    while not case.operands and time.monotonic() < deadline:
        smaller = next(filter(still_shows, _smaller_cases(case)), None)
        if smaller is None:
            break
        case = smaller
    return case


def _smaller_cases(case: Case) -> Iterator[Case]:
    *others, summed = case.sizes
    for divisor in (8, 2):
        for side in (summed, *others):
            # A few elements must stay, so that the finding does not hang on one lucky rounding.
            size = case.sizes[side] // divisor
            if size >= (1 if side == summed else 4):
                yield from filter(None, [case.changed(**{side: size})])


def check_place(path: Path) -> None:
    if not path.name or not path.parent.is_dir():
        raise InputError(f"--repro {path}: name a file in a folder that exists.")
    refuse_overwriting(path.parent, (path.name, path.with_suffix(".npz").name))


def write_repro(lab: Lab, case: Case, specs: Sequence[BackendSpec], path: Path) -> Repro:
    """Two backends differ, or one fails or is wrong."""
    return start_repro(lab, case, specs, path)()


def start_repro(lab: Lab, case: Case, specs: Sequence[BackendSpec], path: Path) -> Running:
    """The first attempt runs in the background, until the call that is returned waits for it."""
    attempts = _attempts(lab, case, specs, path)
    first = next(attempts)

    def finish() -> Repro:
        repro = first()
        while not repro.shown and (following := next(attempts, None)):
            repro = following()
        return repro

    return finish


def _attempts(lab: Lab, case: Case, specs: Sequence[BackendSpec], path: Path) -> Iterator[Running]:
    """The script makes its own operands if it can, and else reads them from a file."""
    job = lab.trial(case).given
    assert isinstance(job, Job)
    write = partial(_write_and_start, specs=specs, path=path, device=lab.target.device)
    expected: dict[str, Any] = {}
    if len(specs) == 1 and lab.run(Trial(job), specs[0]).status == "ok":
        if op_of(case).in_numpy(case):
            yield write(case.without_values(), source="signs")
        job, expected = _wrong_answer(lab, job, specs[0])
    elif (
        case.inputs == "normal"
        and not case.operands
        # NumPy cannot draw the one-byte formats.
        and all(each.format.size > 1 for each in case.roles.values())
    ):
        yield write(case, source="normal")
    data = path.with_suffix(".npz")
    with writing(data, "Name another --repro."):
        stored = {role: bits(buffer).cpu().numpy() for role, buffer in job.buffers.items()}
        np.savez_compressed(data, allow_pickle=False, **stored, **expected)
    yield write(job.case, source="file", judged=bool(expected))


def _wrong_answer(lab: Lab, job: Job, spec: BackendSpec) -> tuple[Job, dict[str, Any]]:
    """Operands that this backend gets wrong, their exact product, and the error that shows it."""
    rounds, _ = lab.auditor.prober.rounds(job.case, Random(0))
    if not isinstance(job.problem, Product):
        return _wrong_by_own_answer(lab, job, spec, rounds)
    for round in [*rounds, None]:
        tried = Volley([round], lab.target.device).batch.job(0) if round else job
        exact = reference(tried.product).double()
        output = lab.run(Trial(tried), spec).output
        error = (
            math.inf
            if output is None
            else float((output.double() - exact).abs().nan_to_num(math.inf).max())
        )
        if round is None or error >= 0.5:
            break
    # On the case's own operands, half of the error that was seen is far beyond rounding.
    limit = 0.5 if round else min(error / 2, float(exact.nan_to_num(0, 0, 0).abs().max()))
    return tried, {"exact": exact.reshape(job.case.result_shape).cpu().numpy(), "limit": limit}


def _wrong_by_own_answer(
    lab: Lab, job: Job, spec: BackendSpec, rounds: Sequence[Round]
) -> tuple[Job, dict[str, Any]]:
    """As `_wrong_answer`, for an op that has its own limit for each element."""
    for round in [*rounds, None]:
        tried = Volley([round], lab.target.device).batch.job(0) if round else job
        problem = tried.problem
        assert isinstance(problem, Problem)
        output = lab.run(Trial(tried), spec).output
        if round is None:
            exact, deviation = problem.expect()
            limit = _DEVIATIONS * deviation
        elif output is None or problem.off_limits(output).any():
            exact, limit = problem.answer()
            break
    arrays = (each.reshape(job.case.result_shape).cpu().numpy() for each in (exact, limit))
    return tried, dict(zip(("exact", "limit"), arrays, strict=True))


def _write_and_start(
    case: Case,
    *,
    specs: Sequence[BackendSpec],
    path: Path,
    device: str,
    source: str,
    judged: bool = False,
) -> Running:
    """`source` is normal, signs or file. A `judged` result is held against the exact one."""
    sides = [
        {
            "spec": spec,
            "function": f"side_{number}",
            "module": spec.kind if spec.traits.is_framework else "torch",
            "python": launch.interpreter(spec),
            "own_python": launch.interpreter(spec) != sys.executable,
            "env": launch.numeric_variables(spec) | launch.variables(spec),
            "setup": SETUPS[spec.kind](asdict(spec), device),
            "lines": source_of(case, spec, device).lines,
        }
        for number, spec in enumerate(specs, 1)
    ]
    templates = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    templates.filters["literal"] = ascii
    script = templates.from_string(_TEMPLATE.read_text()).render(
        case=case,
        forms=describe_tensors(case)["operands"],
        in_numpy=op_of(case).in_numpy(case),
        has_gaps=case.out is True and case.output and not case.output.is_dense,
        sides=sides,
        data=path.with_suffix(".npz").name,
        source=source,
        judged=judged or source == "signs",
        device=device,
    )
    with writing(path, "Name another --repro."):
        path.write_text(script)
    env = dict(os.environ)
    if not any(spec.function for spec in specs):  # a user's function may need it
        env.pop("PYTHONPATH", None)
    process = Popen([sys.executable, path], env=env, stdout=PIPE, stderr=PIPE, text=True)

    def wait() -> Repro:
        printed, errors = process.communicate()
        shown = process.returncode == 1 and "Shown" in printed
        why = errors.splitlines()[-1:] if process.returncode and not shown else []
        return Repro(path, case, shown, "\n".join([*printed.strip().splitlines(), *why]))

    return wait

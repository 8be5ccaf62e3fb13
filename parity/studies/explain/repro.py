"""A short script that shows a finding with the frameworks alone."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

import jinja2
import numpy as np

from parity.backends import Job, launch
from parity.backends.calls import describe_call
from parity.core.case import Case
from parity.core.config import BackendSpec
from parity.core.errors import InputError
from parity.numerics.tensors import bits
from parity.store.files import refuse_overwriting, writing
from parity.studies.explain.lab import Lab
from parity.worker.spelling import stored_geometry

_SHRINK_SECONDS = 30
_TEMPLATE = Path(__file__).with_name("repro.py.jinja")


@dataclass(frozen=True, slots=True)
class Repro:
    path: Path
    case: Case
    shown: bool  # the script was run, and exited as it does when the finding is there
    output: str


def shrink(case: Case, still_shows: Callable[[Case], bool]) -> Case:
    deadline = time.monotonic() + _SHRINK_SECONDS
    while not case.operands and time.monotonic() < deadline:
        smaller = next(filter(still_shows, _smaller_cases(case)), None)
        if smaller is None:
            break
        case = smaller
    return case


def _smaller_cases(case: Case) -> Iterator[Case]:
    for divisor in (8, 2):
        for side in ("k", "m", "n"):
            # A few elements must stay, so that the finding does not hang on one lucky rounding.
            size = getattr(case, side) // divisor
            if size >= (1 if side == "k" else 4):
                m, n = size if side == "m" else case.m, size if side == "n" else case.n
                yield _resized(case, m, n, size if side == "k" else case.k)


def _resized(case: Case, m: int, n: int, k: int) -> Case:
    addend = case.addend
    if addend:
        ends = zip(reversed(addend), (n, m), strict=False)
        tail = tuple(new if old > 1 else old for old, new in ends)[::-1]
        addend = (*addend[: -len(tail)], *tail)
    return replace(case, m=m, n=n, k=k, addend=addend)


def check_place(path: Path) -> None:
    if not path.name or not path.parent.is_dir():
        raise InputError(f"--repro {path}: name a file in a folder that exists.")
    refuse_overwriting(path.parent, (path.name, path.with_suffix(".npz").name))


def write_repro(lab: Lab, case: Case, specs: Sequence[BackendSpec], path: Path) -> Repro:
    """Operands come from NumPy's generator if that shows the finding, else from a file."""
    data = path.with_suffix(".npz")
    if case.inputs == "normal" and not case.operands:
        repro = _write_and_run(case, specs, path, lab.target.device, None)
        if repro.shown:
            return repro
    job = lab.trial(case).given
    assert isinstance(job, Job)
    with writing(data, "Name another --repro."):
        stored = {role: bits(buffer).cpu().numpy() for role, buffer in job.buffers.items()}
        np.savez_compressed(data, allow_pickle=False, **stored)
    return _write_and_run(case, specs, path, lab.target.device, data.name)


def _write_and_run(
    case: Case, specs: Sequence[BackendSpec], path: Path, device: str, data: str | None
) -> Repro:
    sides = [
        {
            "spec": spec,
            "function": f"side_{number}",
            "python": launch.interpreter(spec),
            "own_python": launch.interpreter(spec) != sys.executable,
            "env": launch.numeric_variables(spec) | launch.variables(spec),
            "setup": _spelling(spec).setup(asdict(spec), device),
            "lines": _spelling(spec).lines(describe_call(case, spec.transpose)),
        }
        for number, spec in enumerate(specs, 1)
    ]
    templates = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    templates.filters["literal"] = ascii
    templates.filters["geometry"] = stored_geometry
    forms = describe_call(case, None)["operands"]
    script = templates.from_string(_TEMPLATE.read_text()).render(
        case=case, forms=forms, sides=sides, data=data, device=device
    )
    with writing(path, "Name another --repro."):
        path.write_text(script)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ran = subprocess.run([sys.executable, path], env=env, capture_output=True, text=True)
    return Repro(path, case, ran.returncode == 1 and "Shown" in ran.stdout, ran.stdout.strip())


def _spelling(spec: BackendSpec) -> ModuleType:
    return import_module(f"parity.worker.{spec.kind}_call")

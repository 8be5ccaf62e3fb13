"""`parity explain` on a stored run."""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from parity.audit.record import recorded_config
from parity.backends import Pool, find_target, trust
from parity.backends.launch import NUMERIC_VARIABLES
from parity.core.case import Case
from parity.core.config import BackendSpec, Config
from parity.core.errors import InputError
from parity.findings.marks import Finding, group, mark
from parity.ops import parse_case
from parity.store import Run
from parity.studies.explain.fixes import is_identical, with_fix
from parity.studies.explain.grouping import (
    Cause,
    Difference,
    differences,
    find_causes,
    signatures_only,
)
from parity.studies.explain.lab import Lab
from parity.studies.explain.remedy import Remedy, find_remedy
from parity.studies.explain.repro import Repro, check_place, shrink, write_repro
from parity.sweep.selection import matching

_REMEDY_CASES = 6  # of a finding, on all of which a way out must work


@dataclass(frozen=True, slots=True)
class Explanation:
    run: Run
    causes: list[Cause]
    seconds: float  # the budget
    obstacle: str = ""  # why no experiment could run
    repro: Repro | None = None
    wrong: Sequence[tuple[Finding, Remedy | None]] = ()  # None where no experiment ran


def explain_run(
    run: Run,
    pattern: str | None,
    seconds: float,
    repro_path: Path | None = None,
    track: Callable[[Sequence[Difference]], Iterable[Difference]] = iter,
) -> Explanation:
    if run.info.command == "check":
        raise InputError("this run does not hold its operands. Use `parity check A B --explain`.")
    if run.info.command == "trace":
        raise InputError("a trace does not hold its operands. Save them with `parity.capture`.")
    if repro_path:
        check_place(repro_path)
    cases = None if pattern is None else matching(pattern, run.cases)
    queue, config = differences(run, cases), _as_it_ran(run)
    wrong = _flagged(run, cases, "wrong")
    if not (queue or wrong):  # else the fix of a pair is what undoes a loss of precision
        wrong = _flagged(run, cases, "reduced")
    if not (queue or wrong or repro_path):
        return Explanation(run, [], seconds)
    target = find_target(config.arch, "auto" if run.info.device == "cuda" else "cpu")
    if target.device != run.info.device:
        obstacle = "The run was made on a GPU, and there is none here, so nothing was tested."
        return Explanation(
            run,
            signatures_only(queue),
            seconds,
            obstacle,
            wrong=[(each, None) for each, _ in wrong],
        )
    for spec in config.backends:
        if spec.is_in_memory:
            raise InputError(
                f"backend {spec.name!r} was a function given from Python, which a run does not "
                "keep. Put it in a file, name it like gemm.py:matmul, and run again."
            )
        if not trust.is_trusted(spec):
            raise InputError(
                f"backend {spec.name!r} names an interpreter, function or variable that no config "
                "has started on this machine, and a run folder never runs code. Run its config "
                "here once (--only one case will do), then explain again."
            )
    with Pool(target, config.timeout) as pool:
        lab = Lab(config, pool)
        specs, deadline = {spec.name: spec for spec in config.backends}, time.monotonic() + seconds
        remedies = [
            (
                finding,
                find_remedy(lab, specs[finding.who[0]], examples, deadline, finding.kind)
                if time.monotonic() < deadline
                else None,
            )
            for finding, examples in wrong
        ]
        causes = find_causes(lab, queue, deadline - time.monotonic(), track)
        repro = _repro(lab, run, cases, causes, remedies, repro_path) if repro_path else None
    return Explanation(run, causes, seconds, repro=repro, wrong=remedies)


def _flagged(run: Run, cases: list[str] | None, verdict: str) -> list[tuple[Finding, list[Case]]]:
    """Each finding with this verdict, and its smallest cases."""
    rows = mark(run).results
    rows = rows[(rows["finding"] == verdict) & rows["case"].isin(cases or run.cases)]
    found = []
    for finding in sorted(group(rows, "finding"), key=lambda each: bool(each.known)):
        own = (rows["backend"] == finding.who[0]) & (rows["label"] == finding.label)
        names = rows.loc[own & (rows["known"] == finding.known), "case"]
        alike = sorted(
            map(parse_case, names), key=lambda case: (case.name != finding.example, case.cost)
        )
        found.append((finding, alike[:_REMEDY_CASES]))
    return found


def _as_it_ran(run: Run) -> Config:
    """With the variables that each backend inherited then."""
    config = recorded_config(run.info)

    def restored(spec: BackendSpec) -> BackendSpec:
        then = run.info.backends.get(spec.name, {}).get("variables")
        then = then if isinstance(then, dict) else {}
        inherited = {name: str(then[name]) for name in NUMERIC_VARIABLES if name in then}
        return replace(spec, env=inherited | spec.env)

    return replace(config, backends=tuple(map(restored, config.backends)))


def _repro(
    lab: Lab,
    run: Run,
    cases: list[str] | None,
    causes: list[Cause],
    remedies: Sequence[tuple[Finding, Remedy | None]],
    path: Path,
) -> Repro:
    """For a wrong result if there is one, else for a failed call, else for the first cause."""
    for _, remedy in remedies:
        if remedy and remedy.verdict == "wrong" and not remedy.gone and remedy.spec.can_be_scripted:
            return write_repro(lab, _smallest_wrong(lab, remedy), [remedy.spec], path)
    usable = [
        cause
        for cause in causes
        if cause.study
        and cause.study.outcome != "gone"
        and all(spec.traits.is_framework for spec in cause.study.sides)
    ]
    specs = {spec.name: spec for spec in lab.config.backends if spec.can_be_scripted}
    rows = run.results[run.results["status"].isin(["error", "crash"])]
    rows = rows[rows["backend"].isin(specs) & rows["case"].isin(cases or run.cases)]
    if len(rows):
        spec, case = specs[rows["backend"].iloc[0]], parse_case(rows["case"].iloc[0])
        status = rows["status"].iloc[0]
        case = shrink(case, lambda smaller: lab.run(lab.trial(smaller), spec).status == status)
        return write_repro(lab, case, [spec], path)
    if not usable:
        raise InputError(
            "--repro needs a wrong result, a call that failed, or a difference between two "
            "frameworks. The tested cases have none. Name another CASE, or raise --budget."
        )
    found = usable[0].study
    assert found is not None

    def verdicts(case: Case) -> list[str]:
        trial = lab.trial(case)
        return [lab.row(trial, spec).verdict.replace("exact", "rounding") for spec in found.sides]

    def still_shows(case: Case) -> bool:
        trial = lab.trial(case)
        fixed = with_fix(found.sides, found.search.fix)
        return (
            not is_identical(lab, trial, found.sides)
            and (not found.search.fix or is_identical(lab, trial, fixed))
            and verdicts(case) == original
        )

    original = verdicts(found.case)
    return write_repro(lab, shrink(found.case, still_shows), found.sides, path)


def _smallest_wrong(lab: Lab, remedy: Remedy) -> Case:
    def finding(case: Case) -> tuple[str, str]:
        row = lab.row(lab.trial(case), remedy.spec)
        return row.verdict, row.detail.label

    original = finding(remedy.cases[0])
    return shrink(remedy.cases[0], lambda case: finding(case) == original)

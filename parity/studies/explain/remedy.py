"""A way out of a wrong result: the smallest change of settings, and of the call, that mends it."""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple

from parity.backends import Job
from parity.core.arch import LARGE_WORKSPACE, SMALL_WORKSPACE
from parity.core.case import Case
from parity.core.choices import LAYOUTS
from parity.core.config import BackendSpec
from parity.core.errors import InputError
from parity.core.formats import FP32, FP64
from parity.ops import op_of
from parity.studies.explain.fixes import Change, uses_lt
from parity.studies.explain.lab import Lab, Trial

_MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_LEAST_FOR_RESHAPING = 5  # seconds, since starting the settings' workers may take all the time
# A changed call has other operands, which may miss a fault that needs certain values. It is run on
# so many that it passes them all by luck with at most this chance.
_LUCK = 1e-3
_ENOUGH_FAILURES, _MOST_DRAWS = 4, 32  # to measure how often such a fault shows
# A change, and whether each case is right with it. A case is run only when it is asked about.
_Experiment = tuple[Change | str, Iterator[bool]]


class Way(NamedTuple):
    """A way out that was run. It mends the first case, and `mended` of them in all."""

    change: Change | str  # of a setting, or of the call, in words
    mended: int


@dataclass(slots=True)
class Remedy:
    spec: BackendSpec
    cases: Sequence[Case]
    verdict: str  # theirs: wrong or reduced
    gone: bool = False  # run again as it is, the first case did not fail
    setting: Way | None = None
    reshaping: Way | None = None
    tried: list[Change] = field(default_factory=list)
    out_of_time: bool = False
    is_rare: bool = False  # other operands did not show it, so no change of the call can be tested

    @property
    def ways(self) -> list[Way]:
        return [way for way in (self.setting, self.reshaping) if way]


def find_remedy(
    lab: Lab, spec: BackendSpec, cases: Sequence[Case], deadline: float, verdict: str = "wrong"
) -> Remedy:
    """The `cases` fail in one way. A change that merely moves the fault mends only some of them."""
    remedy = Remedy(spec, cases, verdict)
    is_right = partial(_is_right, lab, ("wrong", verdict))
    if is_right(spec, cases[0]):
        remedy.gone = True
        return remedy

    fails_probe = cache(partial(_fails_probe, lab, spec))

    def mends(spec: BackendSpec, case: Case, changed: Case | None) -> bool:
        """The first case gets the whole verdict, which can take seconds on a long sum."""
        quick = case is not cases[0] and fails_probe(case)
        return changed is not None and is_right(spec, changed, probe_suffices=quick)

    def has_time() -> bool:
        late = time.monotonic() > deadline
        remedy.out_of_time |= late
        return not late

    def settings() -> Iterator[_Experiment]:
        own = lab.settings(spec, cases[0])
        changes, room = list(settings_to_try(lab, spec, cases[0], own)), lab.capacity - 1
        for start in range(0, len(changes), room):
            if not has_time():
                return
            lab.start([change.applied_to(spec) for change in changes[start : start + room]])
            for change in changes[start : start + room]:
                remedy.tried.append(change)
                yield change, (mends(change.applied_to(spec), case, case) for case in cases)

    def outcomes(first: Case, others: Sequence[Case | None], draws: int) -> Iterator[bool]:
        again = _right_on_other_operands(lab, spec, first, draws)
        yield is_right(spec, first) and all(right and has_time() for right in again)
        yield from (mends(spec, *each) for each in zip(cases[1:], others, strict=True))

    def reshapings() -> Iterator[_Experiment]:
        rate = _rate_of_showing(lab, spec, cases[0]) if verdict == "wrong" else 1
        remedy.is_rare = not rate
        draws = math.ceil(math.log(_LUCK, 1 - rate)) if 0 < rate < 1 else 0
        variants = [dict(_reshapings(case)) for case in cases]
        for phrase, first in variants[0].items() if rate else ():
            if first != cases[0] and has_time():
                yield phrase, outcomes(first, [each.get(phrase) for each in variants[1:]], draws)

    # Settings come first, since they are few. A change of the call must then do as well.
    remedy.setting = _best(settings(), len(cases), len(cases) // 2 + 1)
    deadline = max(deadline, time.monotonic() + _LEAST_FOR_RESHAPING)
    least = remedy.setting.mended if remedy.setting else len(cases) // 2 + 1
    remedy.reshaping = _best(reshapings(), len(cases), least)
    return remedy


def _best(experiments: Iterable[_Experiment], cases: int, least: int) -> Way | None:
    """The first of those that mend the most cases: the first case, and `least` or more in all."""
    best = None
    for change, outcomes in experiments:
        misses = 0
        for index, right in enumerate(outcomes):
            misses += not right
            if cases - misses < least or (misses and not index):
                break
        else:
            best, least = Way(change, cases - misses), cases - misses + 1
        if least > cases:
            break
    return best


def _is_right(
    lab: Lab, flagged: Sequence[str], spec: BackendSpec, case: Case, *, probe_suffices: bool = False
) -> bool:
    try:
        trial = lab.trial(case)
    except InputError:  # past a budget
        return False
    passes = lab.passes_probe(trial, spec)
    if passes is False or (passes and probe_suffices):
        return passes
    row = lab.row(trial, spec)
    return row.status == "ok" and row.verdict not in flagged and row.evidence != "weak"


def _fails_probe(lab: Lab, spec: BackendSpec, case: Case) -> bool:
    try:
        return lab.passes_probe(lab.trial(case), spec) is False
    except InputError:
        return False


def _rate_of_showing(lab: Lab, spec: BackendSpec, case: Case) -> float:
    """The share of operands on which a wrong case is wrong, halved since few are tried."""
    can_be_drawn = not case.operands and isinstance(lab.auditor.prepare(case), Job)
    if not can_be_drawn or _fails_probe(lab, spec, case):
        return 1
    failed = runs = 0
    for right in _right_on_other_operands(lab, spec, case, _MOST_DRAWS):
        failed, runs = failed + (not right), runs + 1
        if failed == _ENOUGH_FAILURES:
            break
    return failed / (2 * runs)


def _right_on_other_operands(lab: Lab, spec: BackendSpec, case: Case, count: int) -> Iterator[bool]:
    for job in lab.fresh_jobs(case, case.inputs, count):
        row = lab.row(Trial(job), spec)
        yield row.status == "ok" and row.verdict != "wrong"


def settings_to_try(
    lab: Lab, spec: BackendSpec, case: Case, own: dict[str, Any]
) -> Iterator[Change]:
    """Those that cost the least speed come first. `own` are those in effect."""
    options: list[tuple[str, object]] = [("threads", 1)]
    if lab.target.gpu or spec.traits.follows_plans:  # our kernel's twin has a GPU's settings
        options = [
            *[("tf32", False)] * (case.dtype == FP32),
            *[("reduced_reduction", False)] * case.arithmetic.narrows_to(case.dtype),
            *(("blas", library) for library in ("cublas", "cublaslt")),
            *[("lt_workspace", 0)] * uses_lt(case),
            *(("workspace", size) for size in (LARGE_WORKSPACE, SMALL_WORKSPACE, 0)),
        ]
    if kernels := op_of(case).backends:  # cuBLAS's settings do not reach them
        options = [("attention", x.attention) for x in kernels(lab.target.device)]
        own = own | {"attention": spec.attention}
    if "t" in case.layout and not case.transpose and not spec.transpose:
        options.append(("transpose", "copy"))
    for setting, value in options:
        if setting in spec.traits.settings and own.get(setting) != value:
            yield Change(spec.name, setting, value)
    for flag, value in own.items():
        if flag.startswith("FLAGS_") and isinstance(value, bool):
            yield Change(spec.name, flag, not value)


def _reshapings(case: Case) -> Iterator[tuple[str, Case]]:
    """Calls from which the same answer can be had, the cheapest change first."""
    options: list[tuple[str, Case | None]] = []
    op, sizes = op_of(case), case.sizes
    *others, summed = sizes
    for multiple in _MULTIPLES if not case.operands else ():
        for side in (summed, *others):
            size = max(-(-sizes[side] // multiple), 1) * multiple
            name = side.upper() if len(side) == 1 else f"the {side}"
            filler, other = op.padded(case, side, size)
            options.append((f"padding {name} with {filler} to a multiple of {multiple}", other))
    copies = [each for each in op.simplifications(case) if op.gives_same_answer(case, each[1])]
    options = [*copies, *options] if op.copies_before_padding else [*options, *copies]
    options += [(f"the layout {layout}", case.changed(layout=layout)) for layout in LAYOUTS]
    for wide in (FP32, FP64) if not case.operands else ():
        # An integer result must be exact, so the wider format has to hold all of it.
        if wide.precision > (case.out_dtype if case.dtype.is_integer else case.dtype).precision:
            options.append((f"computing in {wide}", case.changed(dtype=wide, out_dtype=wide)))
    return ((phrase, other) for phrase, other in options if other)

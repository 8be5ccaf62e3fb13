"""The smallest change of settings that makes two backends give the same bits."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from parity.backends import launch
from parity.core.arch import LARGE_WORKSPACE
from parity.core.case import Case
from parity.core.config import BackendSpec
from parity.core.formats import FP32
from parity.core.plan import Plan
from parity.core.sizes import show_size
from parity.ops import op_of
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.paddle_source import takes_flags
from parity.studies.explain.lab import Lab, Trial

Sides = tuple[BackendSpec, BackendSpec]
_ROOM_FOR_ANY_PLAN = 2**33


@dataclass(frozen=True, slots=True)
class Change:
    backend: str
    setting: str  # a field of BackendSpec, or one of Paddle's FLAGS_*
    value: Any
    flags: tuple[str, ...] = ()  # those that must be on for this build to obey the setting

    def applied_to(self, spec: BackendSpec) -> BackendSpec:
        if spec.name != self.backend:
            return spec
        spec = replace(spec, flags=spec.flags | dict.fromkeys(self.flags, "1"))
        if self.setting.startswith("FLAGS_"):
            return replace(spec, flags={**spec.flags, self.setting: str(int(self.value))})
        if self.setting == "plan":
            return replace(spec, plan=self.value, tf32=None, workspace=_ROOM_FOR_ANY_PLAN)
        return replace(spec, **{self.setting: self.value})

    def as_config(self) -> str:
        """As a config spells it."""
        if self.setting == "plan":
            return "plan: the other side's"
        if self.setting.endswith("workspace"):
            flags = "".join(f", {flag}: true" for flag in self.flags)
            return f"{self.setting}: {show_size(self.value).replace(' ', '')}{flags}"
        return f"{self.setting}: {str(self.value).lower()}"


Fix = tuple[Change, ...]


@dataclass(slots=True)
class Search:
    fix: Fix = ()
    tried: list[Change] = field(default_factory=list)
    out_of_time: bool = False


def with_fix(sides: Sides, fix: Fix) -> Sides:
    a, b = sides
    for change in fix:
        a, b = change.applied_to(a), change.applied_to(b)
    return a, b


def is_identical(lab: Lab, trial: Trial, sides: Sides) -> bool:
    a, b = (lab.hash(trial, spec) for spec in sides)
    return a is not None and a == b


def find_fix(lab: Lab, trial: Trial, sides: Sides, deadline: float, plan: Plan | None) -> Search:
    """`plan` reproduces the other side, for the first side that is our kernel."""
    search = Search()
    for stage in _stages(lab, trial, sides, plan):
        for start in range(0, len(stage), lab.capacity // 2):
            if time.monotonic() > deadline:
                search.out_of_time = True
                return search
            batch = stage[start : start + lab.capacity // 2]
            lab.start([spec for fix in batch for spec in with_fix(sides, fix)])
            for fix in batch:
                search.tried += [change for change in fix if change not in search.tried]
                if is_identical(lab, trial, with_fix(sides, fix)):
                    search.fix = _without_needless_changes(lab, trial, sides, fix)
                    return search
    return search


def _without_needless_changes(lab: Lab, trial: Trial, sides: Sides, fix: Fix) -> Fix:
    for change in fix:
        fewer = tuple(other for other in fix if other != change)
        if fewer and is_identical(lab, trial, with_fix(sides, fewer)):
            fix = fewer
    return fix


def _stages(lab: Lab, trial: Trial, sides: Sides, plan: Plan | None) -> Iterator[list[Fix]]:
    """Likely and small changes first. Each stage's workers start side by side."""
    if op_of(trial.case).backends:  # cuBLAS's settings do not reach these kernels
        yield [
            (Change(own.name, "attention", other.attention or "auto"),)
            for own, other in (sides[::-1], sides)
            if "attention" in own.traits.settings and own.attention != other.attention
        ]
        return
    settings = [lab.settings(spec, trial.case) for spec in sides]
    views = [(sides[i], settings[i], settings[1 - i]) for i in (1, 0)]
    kernels = [spec for spec in sides if spec.traits.follows_plans]
    replays: list[Fix] = [(Change(kernels[0].name, "plan", plan),)] if kernels and plan else []
    if len(kernels) == 1:  # no setting of a framework makes it follow our planner
        yield replays
        return
    wanted = [change for view in views for change in _evident(*view, trial)]
    evident = tuple(_obeyed(lab, sides, wanted, or_the_other_side=True))
    yield [(change,) for change in evident] + ([evident] if len(evident) > 1 else [])

    others = [change for view in views for change in _others(*view, trial, bool(lab.target.gpu))]
    others = [c for c in _obeyed(lab, sides, list(dict.fromkeys(others))) if c not in evident]
    yield [(change,) for change in others]
    if evident:
        yield [(*evident, change) for change in others]
    # Changes on different sides need no further worker.
    yield [
        (*evident, one, other)
        for one, other in itertools.combinations(others, 2)
        if one.backend != other.backend
    ]
    yield replays


def _obeyed(
    lab: Lab, sides: Sides, changes: list[Change], or_the_other_side: bool = False
) -> Iterator[Change]:
    """Replaces a workspace that a build ignores by a change that is seen to take effect, if any."""
    specs = {spec.name: spec for spec in sides}

    def takes_effect(change: Change) -> bool:
        settings = lab.info(change.applied_to(specs[change.backend]))["settings"]
        return settings.get("workspace") in (None, change.value)

    sizes = [change for change in changes if change.setting == "workspace"]
    lab.start([change.applied_to(specs[change.backend]) for change in sizes[: lab.capacity]])
    for change in changes:
        if change not in sizes or takes_effect(change):
            yield change
            continue
        own = lab.info(specs[change.backend])["settings"]
        others = [name for name in specs if or_the_other_side and name != change.backend]
        instead = [Change(name, "workspace", own["workspace"]) for name in others]
        if flags := launch.workspace_flags(own):
            instead.append(replace(change, flags=tuple(flags)))
        yield from itertools.islice(filter(takes_effect, instead), 1)


def _evident(
    spec: BackendSpec, own: dict[str, Any], other: dict[str, Any], trial: Trial
) -> Iterator[Change]:
    """Where the settings in effect differ, one side moves to the other's safer or usual value."""
    wanted: dict[str, Any] = {}
    if None not in (own.get("workspace"), other.get("workspace")):
        wanted["workspace"] = max(own["workspace"], other["workspace"])
    if own.get("tf32") and other.get("tf32") is False and trial.case.dtype == FP32:
        wanted["tf32"] = False
    if own.get("reduced_reduction") and other.get("reduced_reduction") is False:
        wanted["reduced_reduction"] = False
    if own.get("reduced_reduction") is False and "reduced_reduction" not in other:
        wanted["reduced_reduction"] = True  # Paddle has no such switch, and always allows it
    if own.get("blas") == "cublaslt" and other.get("blas") != "cublaslt":
        wanted["blas"] = "cublas"
    if own.get("lt_workspace") is not None and other.get("lt_workspace") is not None:
        wanted["lt_workspace"] = max(own["lt_workspace"], other["lt_workspace"])
    if own.get("transpose") == "copy" != other.get("transpose") and _free_to_transpose(trial):
        wanted["transpose"] = "flag" if _takes_flags(spec, trial.case) else "view"
    if own.get("threads", 0) > other.get("threads", 2**30):
        wanted["threads"] = other["threads"]
    for setting, value in wanted.items():
        if setting in spec.traits.settings and own.get(setting) != value:
            yield Change(spec.name, setting, value)


def _others(
    spec: BackendSpec, own: dict[str, Any], other: dict[str, Any], trial: Trial, on_gpu: bool
) -> Iterator[Change]:
    options: dict[str, Sequence[Any]] = {"workspace": [other.get("workspace")]}
    if _free_to_transpose(trial):
        flag = _takes_flags(spec, trial.case)
        usual = spec.transpose or ("flag" if flag else "view")
        ways = ["flag", "view", "copy"] if flag else ["view", "copy"]
        options["transpose"] = [way for way in ways if way != usual]
    if on_gpu:
        options["workspace"] = [other.get("workspace"), LARGE_WORKSPACE]
        options["tf32"] = [False] if trial.case.dtype == FP32 else []
        options["reduced_reduction"] = (
            [True, False] if trial.case.arithmetic.narrows_to(trial.case.dtype) else []
        )
        options["blas"] = ["cublas", "cublaslt"]
        if uses_lt(trial.case) or "cublaslt" in (own.get("blas"), other.get("blas")):
            options["lt_workspace"] = [2**20, other.get("lt_workspace"), other.get("workspace")]
    else:
        options["threads"] = [1, other.get("threads")]
    for setting, values in options.items():
        for value in values if setting in spec.traits.settings else ():
            if value not in (None, own.get(setting)):
                yield Change(spec.name, setting, value)
    for flag_name, value in own.items():
        if flag_name.startswith("FLAGS_") and isinstance(value, bool):
            yield Change(spec.name, flag_name, not value)


def uses_lt(case: Case) -> bool:
    """Whether PyTorch may call cuBLASLt, whichever library it is told to prefer."""
    return isinstance(case, Matmul) and (case.addend is not None or not case.is_plain)


def _free_to_transpose(trial: Trial) -> bool:
    return "t" in trial.case.layout and not trial.case.transpose


def _takes_flags(spec: BackendSpec, case: Case) -> bool:
    return spec.traits.has_transpose_flags and isinstance(case, Matmul) and takes_flags(case)

"""Causes that lie in the call: one side's call, written another way, gives the other's bits."""

import itertools
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch

from parity.backends import Job
from parity.core.config import BackendSpec
from parity.numerics.tensors import same_bits
from parity.studies.explain.fixes import Sides
from parity.studies.explain.lab import Lab, NoOutput, OutOfTime, Trial
from parity.studies.explain.steps import (
    ALPHA,
    BIAS,
    FUSED,
    STEP_KINDS,
    WIDENED,
    Call,
    Compute,
    Step,
    has_bias,
    steps_for,
)

# A rewrite must be right in this many elements in which the two sides differ. Even if each were a
# coin toss, a wrong rewrite would pass once in four billion tries.
_DIFFERENCES_NEEDED = 32
_DRAWS_OF_A_FAMILY = 32  # of fresh operands, to gather those elements
_ELEMENTS_OF_A_FAMILY = 512  # a tiny output gets more draws, to make this many


@dataclass(frozen=True, slots=True)
class Rewrite:
    backend: str  # whose call is rewritten
    steps: tuple[Step, ...]
    draws: int  # sets of operands on which it gave the other side's bits, the case's own included

    @property
    def phrases(self) -> tuple[str, ...]:
        return tuple(step.phrase for step in self.steps)


def find_rewrites(lab: Lab, trial: Trial, sides: Sides, deadline: float) -> tuple[Rewrite, ...]:
    """Of either side, all those with the fewest steps. Raises OutOfTime."""
    usable = steps_for(trial.case)
    if not usable or not isinstance(trial.given, Job):
        return ()
    bench = _Bench(lab, trial.given, sides, deadline)
    choices = itertools.product(*([None, *(s for s in kind if s in usable)] for kind in STEP_KINDS))
    recipes = sorted((tuple(filter(None, choice)) for choice in choices), key=len)[1:]
    # Widening removes every early rounding at once, so it does not say which one there was.
    # Rewrites without it come first, even if they take more steps.
    precise = _shortest(bench, [steps for steps in recipes if WIDENED not in steps])
    most = len(precise[0].steps) if precise else len(STEP_KINDS)
    widened = [steps for steps in recipes if WIDENED in steps and len(steps) <= most]
    return (*precise, *_shortest(bench, widened))


def _shortest(bench: "_Bench", recipes: list[tuple[Step, ...]]) -> list[Rewrite]:
    for _, alike in itertools.groupby(recipes, key=len):
        found = [
            Rewrite(bench.sides[side].name, bench.named(side, steps), draws)
            for steps, side in itertools.product(alike, (0, 1))
            if (draws := bench.draws_matched(side, steps))
        ]
        if found:
            return found
    return []


class _Bench:
    """Tries rewrites on the case's operands, and then on fresh ones."""

    def __init__(self, lab: Lab, job: Job, sides: Sides, deadline: float) -> None:
        self.lab, self.job, self.sides, self.deadline = lab, job, sides, deadline
        self.case = Call.of(job).case
        self.outputs = [lab.output(job, spec) for spec in sides]

    def draws_matched(self, side: int, steps: tuple[Step, ...]) -> int:
        """0 if the rewrite misses a bit, or if the sides differ too rarely to rule out chance."""
        differences = 0
        try:
            for draws, (job, outputs) in enumerate(self._draws(), 1):
                if _differing(self._rewritten(side, steps, job), outputs[1 - side]):
                    break
                differences += _differing(*outputs)
                if draws > 1 and differences >= _DIFFERENCES_NEEDED:
                    return draws
        except NoOutput:
            pass
        return 0

    def named(self, side: int, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        if steps[-1] != WIDENED or steps[0] in BIAS or not has_bias(self.case):
            return steps
        # If moving the bias out of the call changes no bit, the side never had it fused.
        for probe in itertools.product(BIAS, [None, ALPHA[-1]]):
            try:
                moved = self._rewritten(side, tuple(filter(None, probe)), self.job)
            except NoOutput:
                continue
            if not _differing(moved, self.outputs[side]):
                return (*steps[:-1], FUSED)
        return steps

    def _draws(self) -> Iterator[tuple[Job, list[torch.Tensor]]]:
        yield self.job, self.outputs
        # Sums that nearly cancel show a difference that a 16-bit output usually rounds away.
        count = max(_DRAWS_OF_A_FAMILY, _ELEMENTS_OF_A_FAMILY // max(self.outputs[0].numel(), 1))
        for family in (self.case.inputs, "cancelling"):
            for job in self.lab.fresh_jobs(self.case, family, count):
                yield job, [self.lab.output(job, spec) for spec in self.sides]

    def _rewritten(self, side: int, steps: tuple[Step, ...], job: Job) -> torch.Tensor:
        compute: Compute = partial(self._compute, self.sides[side])
        for step in reversed(steps):
            compute = partial(step.make, compute)
        return compute(Call.of(job))

    def _compute(self, spec: BackendSpec, call: Call) -> torch.Tensor:
        if time.monotonic() > self.deadline:
            raise OutOfTime
        try:
            return self.lab.output(call.as_job(), spec).view(call.shape)
        except NoOutput:
            if call.c is not None or self.case.addend is None:
                raise
        # A function may insist on its addend. One of zeros changes no value.
        zeros = call.a.new_zeros(call.shape[-1], dtype=call.out_dtype)
        return self._compute(spec, replace(call, c=zeros))


def _differing(one: torch.Tensor, other: torch.Tensor) -> int:
    return int((~same_bits(one.flatten(), other.flatten())).sum())

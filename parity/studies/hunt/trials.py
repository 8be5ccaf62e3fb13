"""Runs many cases through the probe on one backend, and says which of them failed."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random

from parity.audit.probing import BATCH_BYTES, in_batches, make_batch, wrong_rounds
from parity.backends import Answers, Batch, Outcome, Pool
from parity.core.case import Case
from parity.core.labels import NO_DETAIL, Detail
from parity.core.rows import FAULTS
from parity.cublas.choice import Choice, read_choice
from parity.verdict.probe import Round, Sums, all_rounds, probe_case

_MOST_COVERING_ROUNDS = 12  # a case that needs more is tried at the end of K and at random places


@dataclass(slots=True)
class Sighting:
    """What one round, or all rounds of one case, came to."""

    round: Round
    state: str  # right, wrong, declined, or one of FAULTS
    choice: Choice | None = None
    detail: Detail = NO_DETAIL  # of a wrong value there is none until it is diagnosed
    seconds: float = 0.0

    @property
    def case(self) -> Case:
        return self.round.sums.case

    @property
    def failed(self) -> bool:
        return self.state not in ("right", "declined")

    @property
    def is_costly(self) -> bool:
        """Such a failure takes a new worker."""
        return self.state in ("crash", "timeout")

    @property
    def symptom(self) -> tuple[str, str]:
        """Failures with different symptoms are different faults."""
        return self.state, "" if self.is_costly else str(self.detail.label)


def sightings(batch: Batch, rounds: Sequence[Round], answers: Answers) -> dict[int, Sighting]:
    """By the round's index, for those that were answered."""
    wrong = set(wrong_rounds(batch, rounds, answers))
    return {
        index: Sighting(
            rounds[index],
            "wrong" if index in wrong else _state(outcome),
            read_choice(outcome.log) if outcome.log else None,
            outcome.defect or outcome.detail,
            outcome.seconds,
        )
        for index, outcome in answers.outcomes.items()
    }


def _state(outcome: Outcome) -> str:
    if outcome.status == "ok":
        return "wrong" if outcome.defect else "right"
    return outcome.status if outcome.status in FAULTS else "declined"


@dataclass(slots=True)
class Bench:
    """Experiments on one backend. No batch starts after `deadline`."""

    pool: Pool
    name: str
    random: Random
    deadline: float = math.inf
    relabel: Callable[[Sighting], Sighting] | None = None  # sees each failure of `try_cases`
    on_failure: Callable[[Sighting], None] = lambda failure: None  # so does this, before it

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def for_at_most(self, seconds: float) -> "Bench":
        return replace(self, deadline=min(self.deadline, time.monotonic() + seconds))

    def run(self, rounds: Sequence[Round], *, until_failure: bool = False) -> list[Sighting]:
        """Rounds that were lost with a worker are run again. Those past the time are missing."""
        device = self.pool.target.device
        seen: list[Sighting] = []
        queue = list(in_batches(rounds, BATCH_BYTES[device]))
        while queue and self.has_time:
            some = queue.pop(0)
            batch = make_batch(some, device, self.deadline - time.monotonic())
            answered = sightings(batch, some, self.pool.submit_batch(batch, self.name)())
            seen += answered.values()
            if until_failure and any(each.failed for each in answered.values()):
                break
            if rest := [round for index, round in enumerate(some) if index not in answered]:
                queue.insert(0, rest)
        return seen

    def try_cases(self, cases: Iterable[Case], *, until_failure: bool = False) -> list[Sighting]:
        """One sighting for each case that failed, or that got through all its rounds."""
        planned = [
            all_rounds(Sums(case), self.random, _MOST_COVERING_ROUNDS)
            for case in dict.fromkeys(map(probe_case, cases))
        ]
        by_case: dict[int, list[Sighting]] = {id(rounds[0].sums): [] for rounds in planned}
        every = [round for rounds in planned for round in rounds]
        for each in self.run(every, until_failure=until_failure):
            by_case[id(each.round.sums)].append(each)
        found = []
        for rounds, seen in zip(planned, by_case.values(), strict=True):
            if failure := next((each for each in seen if each.failed), None):
                self.on_failure(failure)
                found.append(self.relabel(failure) if self.relabel else failure)
            elif len(seen) == len(rounds):
                found.append(seen[0])
        return found

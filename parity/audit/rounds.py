"""Runs rounds of the probe on backends, and says what each came to. Audits and hunts share it."""

import math
import re
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from parity.audit.budget import batched
from parity.backends import Answers, Batch, Job, Outcome, Pool
from parity.core.case import Case
from parity.core.labels import NO_DETAIL, Detail
from parity.core.rows import FAULTS
from parity.cublas.choice import Choice, read_choice
from parity.ops import op_of
from parity.ops.probe import MOST_ROUNDS, Probe, Round, fractions
from parity.verdict.problems import AnyProblem

Witness = tuple[AnyProblem, torch.Tensor]  # a round's operands, and the result that a backend gave
_BATCH_BYTES = {"cpu": 2**25, "cuda": 2**28}
_LOOKED_AT = 2**20  # elements of a result, for its fractions


@dataclass(slots=True)
class Sighting:
    """What one round, or all rounds of one case, came to."""

    round: Round
    state: str  # right, wrong, reduced, declined, or one of FAULTS
    choice: Choice | None = None
    detail: Detail = NO_DETAIL  # of a wrong value there is none until it is diagnosed
    seconds: float = 0.0
    witness: Witness | None = None  # only where it was asked for
    wrong: int = 0  # elements of the probe's result
    fraction: float = 0.0  # the most that an element is off a whole number, where it was asked for

    @property
    def case(self) -> Case:
        return self.round.probe.case

    @property
    def failed(self) -> bool:
        return self.state not in ("right", "declined")

    @property
    def has_values(self) -> bool:
        """Whether the call gave a result that could be checked."""
        return self.state in ("right", "wrong") and not self.detail

    @property
    def is_costly(self) -> bool:
        """Such a failure takes a new worker."""
        return self.state in ("crash", "timeout")

    @property
    def symptom(self) -> tuple[str, ...]:
        """Failures with different symptoms are different faults."""
        if self.state == "error":  # a framework raises one type for everything
            return self.state, self.detail.label, *re.findall(r"[A-Za-z_]+", self.detail.text)[:3]
        return self.state, "" if self.is_costly else str(self.detail.label)


Test = Callable[[Sighting], bool]


def never(_: Sighting) -> bool:
    return False


def probe_of(case: Case) -> Probe:
    return op_of(case).probe(case.without_values())


class Volley:
    """Some rounds with their operands, which a backend is given in one request."""

    def __init__(self, rounds: Sequence[Round], device: str, seconds: float = math.inf) -> None:
        """A backend begins no further round after `seconds`."""
        self.rounds = rounds
        self.batch = batch = Batch([round.probe.case for round in rounds], device, seconds)
        for kind, indices in self._by_op(range(len(rounds))):
            kind.fill(batch.memory, [(rounds[i], batch.operand_starts(i)) for i in indices])

    def sightings(
        self, answers: Answers, keep: Test = never, *, choices: bool = True
    ) -> dict[int, Sighting]:
        """By the round's index, for those that were answered. Those to `keep` get a witness."""
        seen = {
            index: Sighting(
                self.rounds[index],
                state_of(outcome),
                read_choice(outcome.log) if choices and outcome.log else None,
                outcome.defect or outcome.detail,
                outcome.seconds,
            )
            for index, outcome in answers.outcomes.items()
        }
        for kind, indices in self._by_op([i for i, x in seen.items() if x.state == "right"]):
            results = [
                (self.rounds[i], self.batch.result_start(i), self.batch.operand_starts(i))
                for i in indices
            ]
            for index, wrong in zip(
                indices, kind.count_wrong(answers.memory, results), strict=True
            ):
                seen[index].state, seen[index].wrong = "wrong" if wrong else "right", wrong
                if keep(seen[index]):
                    seen[index].witness = self._witness(index, answers)
        return seen

    @torch.inference_mode()
    def measure_fractions(self, answers: Answers, seen: Mapping[int, Sighting]) -> None:
        """With one wait for the GPU."""
        most = []
        for index in seen:
            result = self.batch.result(index, answers.memory)
            some = result[:: len(result) // _LOOKED_AT | 1]
            most.append(fractions(some).amax())
        for sighting, fraction in zip(seen.values(), torch.stack(most).tolist(), strict=True):
            sighting.fraction = fraction

    def _by_op(self, indices: Iterable[int]) -> Iterable[tuple[type[Probe], list[int]]]:
        groups = defaultdict(list)
        for index in indices:
            groups[type(self.rounds[index].probe)].append(index)
        return groups.items()

    def _witness(self, index: int, answers: Answers) -> Witness:
        """Copies, which neither keep the whole batch in memory nor change with the next."""
        job = self.batch.job(index)
        if len(self.rounds) > 1:
            job = Job.in_buffers(job.case, {role: x.clone() for role, x in job.buffers.items()})
        return job.problem, self.batch.result(index, answers.memory).clone().view(job.whole)


def run_rounds(
    pool: Pool,
    names: Sequence[str],
    rounds: Sequence[Round],
    *,
    deadline: float = math.inf,
    until: Test = never,
    keep: Test = never,
    measure: Test = never,
    choices: bool = False,
) -> dict[str, list[Sighting]]:
    """The backends work side by side, each up to the batch in which it meets `until`.

    Rounds that were lost with a worker are run again. Those past the deadline are missing.
    """
    device = pool.target.device
    # Backends in this process work while they are waited for, so they come first.
    going = sorted(names, key=lambda name: pool.specs[name].traits.in_worker)
    seen: dict[str, list[Sighting]] = {name: [] for name in names}
    queue = deque((some, names) for some in in_batches(rounds, _BATCH_BYTES[device]))
    while queue and going and (left := deadline - time.monotonic()) > 0:
        some, owing = queue.popleft()
        volley = Volley(some, device, left)
        waits = {name: pool.submit_batch(volley.batch, name) for name in going if name in owing}
        for name, wait in waits.items():
            answers = wait()
            answered = volley.sightings(answers, keep, choices=choices)
            if wanted := {index: each for index, each in answered.items() if measure(each)}:
                volley.measure_fractions(answers, wanted)
            seen[name] += answered.values()
            if any(map(until, answered.values())):
                going.remove(name)
            elif rest := [round for index, round in enumerate(some) if index not in answered]:
                queue.appendleft((rest, [name]))
    return seen


def in_batches(rounds: Sequence[Round], most_bytes: int) -> Iterator[list[Round]]:
    return batched(rounds, lambda round: round.probe.bytes, most_bytes, MOST_ROUNDS)


def state_of(outcome: Outcome) -> str:
    """Before its values are checked."""
    if outcome.status == "ok":
        return "wrong" if outcome.defect else "right"
    return outcome.status if outcome.status in FAULTS else "declined"

"""Cases that a hunt runs on their own operands, through the whole verdict.

Signs are blind to conversions, clamps, special values and lost precision. Small cases are made
and judged on the CPU, so that a GPU is waited for only once in a batch.
"""

import time
from collections.abc import Mapping, Sequence
from random import Random

import torch

from parity.audit.rounds import Sighting, Test, probe_of, state_of
from parity.backends import Batch, Job, Pool
from parity.core.case import Case
from parity.core.labels import Label
from parity.cublas.choice import read_choice
from parity.numerics.operands import make_operands
from parity.ops.probe import Answered, Probe, Round
from parity.verdict.problems import judge

SMALL_BATCH = 2**19  # bytes
_NEW_OPERANDS = 3  # a statistical finding must come back on one of so many


class OwnValues(Probe):
    """Stands where a case's probe would. Its one round has the run's seed as its `shift`."""

    def __init__(self, case: Case) -> None:
        signs = probe_of(case)
        super().__init__(case, signs.terms, signs.lines, max(signs.terms, 1))

    def round(self, seed: int, random: Random) -> Round:
        return Round(self, "", seed, random.getrandbits(60))

    @staticmethod
    def fill(memory: torch.Tensor, rounds: Sequence[tuple[Round, Mapping[str, int]]]) -> None:
        raise TypeError("these rounds are for `run_values`")

    @staticmethod
    def count_wrong(memory: torch.Tensor, rounds: Sequence[Answered]) -> list[int]:
        raise TypeError("these rounds are for `run_values`")


def has_own_values(case: Case) -> bool:
    """In a hunt, the usual family stands for the probe's signs."""
    return case.inputs != "normal"


def hunted_probe(case: Case) -> Probe:
    return OwnValues(case) if has_own_values(case) else probe_of(case)


def run_values(
    pool: Pool, name: str, rounds: Sequence[Round], deadline: float, is_familiar: Test
) -> list[Sighting]:
    """Rounds that are past the deadline, or were lost with a worker, are missing.

    A finding of a kind that `is_familiar` has come back before, and need not again.
    """
    seen = _judged(pool, name, rounds, deadline)
    for each in (x for x in seen if _may_be_chance(x) and not is_familiar(x)):
        seeds = range(each.round.shift + 1, each.round.shift + 1 + _NEW_OPERANDS)
        again = (_judged(pool, name, [each.round._replace(shift=x)], deadline) for x in seeds)
        if not any(other.state == each.state for some in again for other in some):
            each.state = "right"
    return seen


def _may_be_chance(seen: Sighting) -> bool:
    is_certain = seen.detail.label == Label.NOT_FINITE or seen.case.dtype.is_integer
    return seen.state in ("wrong", "reduced") and not is_certain


@torch.inference_mode()
def _judged(pool: Pool, name: str, rounds: Sequence[Round], deadline: float) -> list[Sighting]:
    place = "cpu" if rounds[0].probe.bytes <= SMALL_BATCH else pool.target.device
    jobs = [Job.of(x.probe.case, make_operands(x.probe.case, x.shift, place)) for x in rounds]
    batch = Batch.of(jobs, place)
    batch.memory = batch.memory.to(pool.target.device)
    batch.seconds = max(deadline - time.monotonic(), 0)
    answers = pool.submit_batch(batch, name)()
    memory = answers.memory[: len(batch.memory)].to(place)
    seen: list[Sighting] = []
    for index, outcome in answers.outcomes.items():
        if outcome.status == "ok" and seen and time.monotonic() > deadline:
            continue  # judging may take far longer than the call did
        state, detail = state_of(outcome), outcome.defect or outcome.detail
        if state == "right":
            result = batch.result(index, memory).view(jobs[index].whole)
            (found,) = judge(jobs[index].problem, [result], [True])  # `Bench` asks the probe
            if found.verdict in ("wrong", "reduced"):
                state, detail = found.verdict, found.detail
            elif found.detail.label == Label.PARTLY_JUDGED:
                detail = found.detail
        choice = read_choice(outcome.log) if outcome.log else None
        seen.append(Sighting(rounds[index], state, choice, detail, outcome.seconds))
    return seen

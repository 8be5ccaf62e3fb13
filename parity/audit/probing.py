"""Puts the probe to backends: the case's own call, on operands that have one right answer."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random

import torch

from parity.backends import Answers, Batch, Job, Outcome, Pool
from parity.core.case import Case
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.core.rows import FAULTS
from parity.numerics.product import Product
from parity.verdict import probe
from parity.verdict.probe import Round, Sums
from parity.verdict.region import Place
from parity.verdict.terms import diagnose

BATCH_BYTES = {"cpu": 2**25, "cuda": 2**28}
# The most bytes in all covering rounds of a case. Only a tiny output with K past a million needs
# more, and its row then does not say `probed`.
_COVERING_BYTES = {"cpu": 2**30, "cuda": 2**35}
_DIAGNOSIS_BYTES = {"cpu": 2**26, "cuda": 2**29}  # it holds them again in fp64
_SIGHTINGS = 32  # of each term in a diagnosis; fewer leave it unclear which terms were lost
_UNDIAGNOSED = Detail(Label.LARGE_ERRORS, "the probe failed, on a case too large to diagnose")
_REMEMBERED = 4096  # probes. Cases that share one are neighbours in a sweep.


@dataclass(frozen=True, slots=True)
class Probed:
    """How one backend fared. With no field set, the probe showed nothing either way."""

    passed: bool = False
    defect: Detail = NO_DETAIL
    place: Place = Place()  # noqa: RUF009 (it is a tuple)
    fault: Outcome | None = None  # an error, a crash or a time-out


class Prober:
    def __init__(self, pool: Pool, seed: int) -> None:
        self.pool, self.seed, self.device = pool, seed, pool.target.device
        self._known: dict[tuple[Case, str], Probed] = {}

    def probe(self, case: Case, names: Iterable[str]) -> dict[str, Probed]:
        if not (names := [name for name in names if self._computes(name)]):
            return {}
        case = probe.probe_case(case)
        if new := [name for name in names if (case, name) not in self._known]:
            self._known |= {(case, name): each for name, each in self._run(case, new).items()}
        found = {name: self._known[case, name] for name in names}
        while len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
        return found

    def glance(self, round: Round, name: str) -> Detail:
        """What this one round shows the backend to get wrong, if anything."""
        if round.sums.bytes > _DIAGNOSIS_BYTES[self.device]:
            return NO_DETAIL
        batch = make_batch([round], self.device)
        answers = self.pool.submit_batch(batch, name)()
        wrong = wrong_rounds(batch, [round], answers)
        return diagnose([kept_result(batch, answers, 0)])[0] if wrong else NO_DETAIL

    def has_done(self, case: Case, names: Iterable[str]) -> bool:
        """Whether `probe` would answer without using any backend."""
        computing = filter(self._computes, names)
        return all((probe.probe_case(case), name) in self._known for name in computing)

    def rounds(self, case: Case, random: Random) -> tuple[list[Round], bool]:
        """The rounds for a probe's case, and whether they make every term live."""
        sums = Sums(case)
        most = max(2, _COVERING_BYTES[self.device] // sums.bytes)
        return probe.all_rounds(sums, random, most), sums.rounds_to_cover <= most

    def _computes(self, name: str) -> bool:
        traits = self.pool.specs[name].traits
        return traits.in_worker or traits.follows_plans

    def _run(self, case: Case, names: list[str]) -> dict[str, Probed]:
        random = Random(f"{self.seed} {case.name}")
        rounds, covered = self.rounds(case, random)
        found: dict[str, Probed] = {}
        for some in in_batches(rounds, BATCH_BYTES[self.device]):
            batch = make_batch(some, self.device)
            waits = {
                name: self.pool.submit_batch(batch, name) for name in names if name not in found
            }
            # Backends in this process work while they are waited for, so they come first.
            for name in sorted(waits, key=lambda name: self.pool.specs[name].traits.in_worker):
                answers = waits[name]()
                if stopped := _stopped(answers):
                    found[name] = stopped
                elif failed := wrong_rounds(batch, some, answers):
                    found[name] = Probed(defect=_UNDIAGNOSED)
                    if some[0].sums.bytes <= 4 * _DIAGNOSIS_BYTES[self.device]:
                        seen = kept_result(batch, answers, failed[0])
                        found[name] = self._diagnose(name, some[failed[0]], seen, random)
            if len(found) == len(names):
                break
        return {name: found.get(name, Probed(passed=covered)) for name in names}

    def _diagnose(
        self, name: str, failed: Round, seen: tuple[Product, torch.Tensor], random: Random
    ) -> Probed:
        """Further rounds tell apart the terms that could each have caused the errors."""
        sums, limit = failed.sums, _DIAGNOSIS_BYTES[self.device]
        most = min(probe.MOST_ROUNDS, limit // sums.bytes)
        sightings = math.prod(sums.case.result_shape) * sums.rounds_to_cover / sums.stride
        rounds: list[Round] = []
        for _ in range(math.ceil(_SIGHTINGS / sightings) if most else 0):
            rounds += probe.covering_rounds(sums, random, most)
        # A fault in a few elements is seen only by rounds in which those very lines are live.
        repeats = [failed._replace(key=random.getrandbits(60)) for _ in range(_SIGHTINGS // 2)]
        rounds = [*repeats[: most // 4], *rounds][:most]
        evidence = [seen]
        if rounds:
            batch = make_batch(rounds, self.device)
            answers = self.pool.submit_batch(batch, name)()
            evidence += [kept_result(batch, answers, index) for index in _with_results(answers)]
        defect, place = diagnose(evidence)
        return Probed(defect=defect, place=place)


def in_batches(rounds: Sequence[Round], most_bytes: int) -> Iterator[list[Round]]:
    batch: list[Round] = []
    total = 0
    for round in rounds:
        size = round.sums.bytes
        if batch and (total + size > most_bytes or len(batch) == probe.MOST_ROUNDS):
            yield batch
            batch, total = [], 0
        batch.append(round)
        total += size
    if batch:
        yield batch


def make_batch(rounds: Sequence[Round], device: str, seconds: float = math.inf) -> Batch:
    batch = Batch([round.sums.case for round in rounds], device, seconds)
    probe.fill(batch.memory, ((each, batch.operand_starts(i)) for i, each in enumerate(rounds)))
    return batch


def wrong_rounds(batch: Batch, rounds: Sequence[Round], answers: Answers) -> list[int]:
    """The indices of the rounds whose results have a wrong element."""
    ran = _with_results(answers)
    counts = probe.count_wrong(answers.memory, [(rounds[i], batch.result_start(i)) for i in ran])
    return [index for index, count in zip(ran, counts, strict=True) if count]


def _with_results(answers: Answers) -> list[int]:
    return [i for i, each in answers.outcomes.items() if each.status == "ok" and not each.defect]


def kept_result(
    batch: Batch, answers: Answers, index: int, *, copy: bool = False
) -> tuple[Product, torch.Tensor]:
    """With `copy`, the product does not keep the whole batch in memory."""
    job = batch.job(index)
    if copy:
        job = Job.in_buffers(job.case, {role: each.clone() for role, each in job.buffers.items()})
    product = job.product
    return product, batch.result(index, answers.memory).clone().view(product.shape)


def _stopped(answers: Answers) -> Probed | None:
    """How the probe ended, if one of its calls gave no result to check."""
    for outcome in answers.outcomes.values():
        if outcome.status in FAULTS:
            return Probed(fault=replace(outcome, detail=_in_probe(outcome.detail), refused=False))
        if outcome.defect:
            return Probed(defect=_in_probe(outcome.defect))
        if outcome.status != "ok":
            return Probed()
    return None


def _in_probe(detail: Detail) -> Detail:
    return Detail(detail.label, f"in the probe, {detail.text}" if detail.text else "in the probe")

"""Puts the probe to backends: the case's own call, on operands that have one right answer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from random import Random

from parity.audit.rounds import Sighting, Witness, probe_of, run_rounds
from parity.backends import Outcome, Pool
from parity.core.case import Case
from parity.core.formats import FP8
from parity.core.labels import NO_DETAIL, STRAY_WRITES, Detail, Label
from parity.ops.probe import FRACTION, MOST_ROUNDS, Round
from parity.verdict.problems import diagnose
from parity.verdict.region import Place

# The most bytes in all covering rounds of a case. Only a tiny output with K past a million needs
# more, and its row then does not say `probed`.
_COVERING_BYTES = {"cpu": 2**30, "cuda": 2**35}
_DIAGNOSIS_BYTES = {"cpu": 2**26, "cuda": 2**29}  # it holds them again in fp64
_SIGHTINGS = 32  # of each term in a diagnosis; fewer leave it unclear which terms were lost
_SIGNS_TO_FIT = 24  # any error of 1 fits some lost term where only a few signs must agree with it
_UNDIAGNOSED = Detail(Label.LARGE_ERRORS, "the probe failed, on a case too large to diagnose")
_MOST_MEASURED = 16
_REMEMBERED = 4096  # probes. Cases that share one are neighbours in a sweep.


@dataclass(frozen=True, slots=True)
class Probed:
    """How one backend fared. With no field set, the probe showed nothing either way."""

    passed: bool = False
    # Its answers were near, but no whole numbers. That neither fails it nor vouches for it.
    fraction: float = 0.0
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
        case = case.without_values()
        if new := self._unknown(case, names):
            self._run([case], new)
        found = {name: self._known[case, name] for name in names}
        while len(self._known) > _REMEMBERED:
            del self._known[next(iter(self._known))]
        return found

    def probe_together(self, wanted: Iterable[tuple[Case, Iterable[str]]]) -> None:
        """Small cases share their round trips. `probe` then has most of its answers at hand."""
        groups: dict[tuple[str, ...], dict[Case, None]] = defaultdict(dict)
        for case, names in wanted:
            if new := self._unknown(case.without_values(), names):
                groups[new][case.without_values()] = None
        for names, cases in groups.items():
            self._run(list(cases), names)

    def is_right(self, case: Case, name: str) -> bool | None:
        """On the rounds of `probe`, or None if they cannot tell. It is quick: it names no fault."""
        if not self._computes(name):
            return None
        case = case.without_values()
        rounds, covered = self.rounds(case, random := self._random(case))
        seen = self._sightings([rounds], [name])[name]
        if any(each.state == "wrong" for each in seen):
            return False
        return self._conclude(name, seen, covered, random).passed or None

    def glance(self, round: Round, name: str) -> Detail:
        """What this round shows to be wrong, if anything. It is repeated only where it must be."""
        if not (most := _DIAGNOSIS_BYTES[self.device] // round.probe.bytes):
            return NO_DETAIL
        (seen,) = run_rounds(self.pool, [name], [round], keep=lambda each: each.failed)[name]
        if not seen.witness:
            return NO_DETAIL
        repeats = round.repeats(min(rounds_to_name_terms(seen.wrong), most) - 1, Random(round.key))
        return diagnose([seen.witness, *self._witnesses(name, repeats)])[0]

    def has_done(self, case: Case, names: Iterable[str]) -> bool:
        """Whether `probe` would answer without using any backend."""
        names = list(filter(self._computes, names))  # stored e2m1 has no case without values
        return not (names and self._unknown(case.without_values(), names))

    def rounds(self, case: Case, random: Random) -> tuple[list[Round], bool]:
        """The rounds for a case, and whether they make every term live."""
        probe = probe_of(case)
        most = max(2, _COVERING_BYTES[self.device] // probe.bytes)
        return probe.all_rounds(random, most), probe.rounds_to_cover <= most

    def _random(self, case: Case) -> Random:
        return Random(f"{self.seed} {case.name}")

    def _computes(self, name: str) -> bool:
        traits = self.pool.specs[name].traits
        return traits.in_worker or traits.follows_plans

    def _unknown(self, case: Case, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(x for x in names if self._computes(x) and (case, x) not in self._known)

    def _run(self, cases: Sequence[Case], names: Sequence[str]) -> None:
        """Among several cases, those that a crash cut short stay unknown."""
        alone = len(cases) == 1
        randoms = {case: self._random(case) for case in cases}
        planned = {case: self.rounds(case, random) for case, random in randoms.items()}
        seen = self._sightings([rounds for rounds, _ in planned.values()], names)
        for name, sightings in seen.items():
            by_case = defaultdict(list)
            for each in sightings:
                by_case[each.case].append(each)
            # A stray write may have spoilt any case in its batch.
            has_strayed = any(each.detail.label in STRAY_WRITES for each in sightings)
            for case, (rounds, covered) in planned.items():
                if alone or (len(by_case[case]) == len(rounds) and not has_strayed):
                    probed = self._conclude(name, by_case[case], covered, randoms[case])
                    self._known[case, name] = self._with_cause(case, name, probed)

    def _sightings(
        self, by_case: Sequence[Sequence[Round]], names: Sequence[str]
    ) -> dict[str, list[Sighting]]:
        measured = {each for rounds in by_case for each in _to_measure(rounds)}
        return run_rounds(
            self.pool,
            names,
            [round for rounds in by_case for round in rounds],
            until=lambda each: each.state != "right" if len(by_case) == 1 else each.is_costly,
            keep=lambda x: x.failed and x.round.probe.bytes <= 4 * _DIAGNOSIS_BYTES[self.device],
            measure=lambda each: each.round in measured and each.state == "right",
        )

    def _conclude(self, name: str, seen: list[Sighting], covered: bool, random: Random) -> Probed:
        if stop := next((each for each in seen if not each.has_values), None):
            return _stopped(stop)
        if not (wrong := next((each for each in seen if each.failed), None)):
            fraction = max((each.fraction for each in seen), default=0)
            return Probed(fraction=fraction) if fraction > FRACTION else Probed(passed=covered)
        if not wrong.witness:
            return Probed(defect=_UNDIAGNOSED)
        return self._diagnose(name, wrong.round, wrong.witness, random)

    def _with_cause(self, case: Case, name: str, probed: Probed) -> Probed:
        """A fault of state is named if the same call is right without that state."""
        defect = probed.defect
        if not defect or defect.label in STRAY_WRITES:
            return probed
        if case.reuse and self._passes(case.changed(reuse=False), name):
            where = ", on a stream that is not the default one" * (self.device == "cuda")
            text = f"it is right once, but not on tensors that were changed in place{where}"
            return replace(probed, defect=Detail(Label.KEPT_STATE, text))
        held_nan = case.out is True and defect.label == Label.NOT_FINITE
        if held_nan and self._passes(case.changed(out=False), name):
            text = f"{defect.text}; out held NaN before the call, and without out it is right"
            return replace(probed, defect=Detail(defect.label, text))
        return probed

    def _passes(self, case: Case | None, name: str) -> bool:
        probed = self.probe(case, [name])[name] if case else Probed()
        return probed.passed or bool(probed.fraction)

    def _diagnose(self, name: str, failed: Round, witness: Witness, random: Random) -> Probed:
        """Further rounds tell apart the terms that could each have caused the errors."""
        probe = failed.probe
        most = min(MOST_ROUNDS, _DIAGNOSIS_BYTES[self.device] // probe.bytes)
        sightings = math.prod(probe.case.result_shape) * probe.rounds_to_cover / probe.stride
        rounds: list[Round] = []
        for _ in range(math.ceil(_SIGHTINGS / sightings) if most else 0):
            rounds += probe.covering_rounds(random, most)
        # A fault in a few elements is seen only by rounds in which those very lines are live.
        repeats = failed.repeats(_SIGHTINGS // 2, random)
        rounds = [*repeats[: most // 4], *rounds][:most]
        defect, place = diagnose([witness, *self._witnesses(name, rounds)])
        return Probed(defect=defect, place=place)

    def _witnesses(self, name: str, rounds: Sequence[Round]) -> list[Witness]:
        seen = run_rounds(
            self.pool, [name], rounds, until=lambda each: each.is_costly, keep=lambda each: True
        )
        return [each.witness for each in seen[name] if each.witness]


def rounds_to_name_terms(wrong: int) -> int:
    """How many rounds, each with so many wrong elements, it takes to rule out chance.

    A term has one sign for each row and column, of which there are the fewest in a square.
    """
    return math.ceil(_SIGNS_TO_FIT / (2 * math.sqrt(max(wrong, 1)) - 1))


def _to_measure(rounds: Sequence[Round]) -> Sequence[Round]:
    """Those that are looked at for fractions: the covering ones, unless they are many."""
    if not rounds or not (probe := rounds[0].probe).has_whole_answers:
        return ()
    case = probe.case
    if case.out_dtype in FP8 or case.out_dtype.is_integer or 0 in case.result_shape:
        return ()
    return rounds[: min(probe.rounds_to_cover, _MOST_MEASURED)]


def _stopped(sighting: Sighting) -> Probed:
    """How the probe ends with a call that gave no result to check."""
    if sighting.state == "declined":
        return Probed()
    detail = _in_probe(sighting.detail)
    return (
        Probed(defect=detail)
        if sighting.state == "wrong"
        else Probed(fault=Outcome(sighting.state, detail))
    )


def _in_probe(detail: Detail) -> Detail:
    return Detail(detail.label, f"in the probe, {detail.text}" if detail.text else "in the probe")

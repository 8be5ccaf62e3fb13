"""Runs many cases through the probe on one backend, and says which of them failed."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from random import Random

from parity.audit.rounds import Sighting, Test, Volley, in_batches, never, probe_of, run_rounds
from parity.backends import Answers, Pool
from parity.core.case import Case
from parity.core.labels import Label
from parity.ops.probe import Round
from parity.studies.hunt.values import SMALL_BATCH, OwnValues, has_own_values, run_values

_SPREAD_BYTES = 2**27  # of a round; the workers have no room for larger ones at once
_MOST_COVERING_ROUNDS = 12  # a case that needs more is tried at the end of K and at random places


@dataclass(slots=True)
class Bench:
    """Experiments on one backend. No batch starts after it is `due`."""

    pool: Pool
    name: str
    random: Random
    deadline: float = math.inf
    relabel: Callable[[Sighting], Sighting] | None = None  # sees each failure of `try_cases`
    on_failure: Callable[[Sighting], None] = lambda failure: None  # so does this, before it
    seed: int = 0  # of the cases that have their own values
    is_familiar: Test = never
    workers: Sequence[str] = ()  # if there are several, the probe's cases are dealt out to them
    grace: float = 0  # the most seconds by which replacing lost workers puts off the deadline
    restarted_before: float = 0  # the seconds that this had taken when the deadline was set

    @property
    def compiles(self) -> bool:
        return self.pool.specs[self.name].compiles_each_shape

    @property
    def due(self) -> float:
        restarted = self.pool.restart_seconds(self.name) - self.restarted_before
        return self.deadline + min(restarted, self.grace)

    @property
    def seconds_left(self) -> float:
        return self.due - time.monotonic()

    @property
    def has_time(self) -> bool:
        return self.seconds_left > 0

    def for_at_most(self, seconds: float) -> "Bench":
        return self.lasting(min(self.seconds_left, seconds))

    def lasting(self, seconds: float) -> "Bench":
        """Even past the deadline."""
        restarted = self.pool.restart_seconds(self.name)
        return replace(self, deadline=time.monotonic() + seconds, restarted_before=restarted)

    def run(self, rounds: Sequence[Round], *, until_failure: bool = False) -> list[Sighting]:
        own = [each for each in rounds if isinstance(each.probe, OwnValues)]
        seen = self._run_signs(
            [x for x in rounds if not isinstance(x.probe, OwnValues)], until_failure
        )
        for some in in_batches(own, SMALL_BATCH):
            if not self.has_time or (until_failure and any(each.failed for each in seen)):
                break
            seen += run_values(self.pool, self.name, some, self.due, self.is_familiar)
        return seen

    def _run_signs(self, rounds: Sequence[Round], until_failure: bool) -> list[Sighting]:
        spread = []
        if len(self.workers) > 1:
            small = [each for each in rounds if each.probe.bytes < _SPREAD_BYTES]
            rounds = [each for each in rounds if each.probe.bytes >= _SPREAD_BYTES]
            spread = self._run_spread(small, until_failure)
        if not rounds or (until_failure and any(each.failed for each in spread)):
            return spread
        seen = run_rounds(
            self.pool,
            [self.name],
            rounds,
            deadline=self.due,
            until=lambda each: until_failure and each.failed,
            choices=True,
        )
        return spread + seen[self.name]

    def _run_spread(self, rounds: Sequence[Round], until_failure: bool) -> list[Sighting]:
        """Each worker takes the next case when it is free. The sightings keep the cases' order."""
        cases = enumerate(list(own) for _, own in groupby(rounds, lambda each: each.probe))
        running: dict[str, tuple[int, Volley, Callable[[], Answers]]] = {}
        seen: dict[int, list[Sighting]] = {}
        while True:
            is_over = until_failure and any(x.failed for each in seen.values() for x in each)
            for name in (x for x in self.workers if x not in running):
                if self.has_time and not is_over and (case := next(cases, None)):
                    volley = Volley(case[1], self.pool.target.device)
                    running[name] = case[0], volley, self.pool.submit_batch(volley.batch, name)
            if not running:
                return [each for place in sorted(seen) for each in seen[place]]
            place, volley, wait = running.pop(min(running, key=self.pool.is_busy))
            seen[place] = list(volley.sightings(wait()).values())

    def try_cases(self, cases: Iterable[Case], *, until_failure: bool = False) -> list[Sighting]:
        """One sighting for each case that failed, or that got through all its rounds."""
        planned = [
            [OwnValues(case).round(self.seed, self.random)]
            if has_own_values(case)
            else probe_of(case).all_rounds(self.random, _MOST_COVERING_ROUNDS)
            for case in dict.fromkeys(x if has_own_values(x) else x.without_values() for x in cases)
        ]
        by_case: dict[int, list[Sighting]] = {id(rounds[0].probe): [] for rounds in planned}
        every = [round for rounds in planned for round in rounds]
        for each in self.run(every, until_failure=until_failure):
            by_case[id(each.round.probe)].append(each)
        found = []
        for rounds, seen in zip(planned, by_case.values(), strict=True):
            if failure := next((each for each in seen if each.failed), None):
                if has_own_values(failure.case) and self._fails_more_plainly(failure):
                    found.append(Sighting(failure.round, "declined"))
                    continue
                self.on_failure(failure)
                found.append(self.relabel(failure) if self.relabel else failure)
            elif len(seen) == len(rounds):
                found.append(seen[0])
        return found

    def _fails_more_plainly(self, failure: Sighting) -> bool:
        """Then these values are not to blame, and the plainer failure is reported in their place.

        In a small output a slight fault can pass for narrow sums, but not in sums of one term.
        """
        case, patient = failure.case, replace(self, deadline=math.inf, relabel=None)
        if any(each.failed for each in patient.try_cases([case.without_values()])):
            return True
        if failure.detail.label != Label.NARROW_SUMS or self.is_familiar(failure):
            return False
        single = case.changed(inputs="single")
        seen = patient.try_cases([single]) if single and single != case else []
        return any(each.state == "wrong" for each in seen)

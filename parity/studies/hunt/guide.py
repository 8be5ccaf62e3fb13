"""Steers one backend's draws: toward what has not been seen, and away from what it cannot run."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

from parity.core.case import Case
from parity.core.choices import ALL_FAMILIES
from parity.core.formats import Format
from parity.cublas.choice import Choice
from parity.ops import op_of
from parity.ops.op import Traits
from parity.studies.hunt.space import Space

RESIDUES = 64  # K is followed modulo this, the usual depth of a tile
_VARIED = 0.6  # the share of draws that vary an earlier case; the rest are fresh
_LEAST_RATE = 0.01  # a trait that never ran is still tried this often, in case others were to blame
_SOUGHT, _PATIENCE = 0.5, 1000  # the share and the count of draws for weights that have not yet run
_SLOW = 0.004  # seconds; a call that takes longer counts for less
_LARGE_SHARE, _LARGE_FACTOR = 0.03, 16  # a few draws are this much larger than the others
# The families that are run through the whole verdict. The two that see the most come twice.
VALUES = (*ALL_FAMILIES[1:], "single", "nonfinite")
JUDGED_WORK, _HALVINGS = 2**14, 40
_BY_TURNS, _INSTANCES = 0.5, 24  # this share of them goes round the commonest instances
_KEPT = 8  # cases of each kind


@dataclass(frozen=True, slots=True)
class Draw:
    case: Case
    traits: Traits


@dataclass(slots=True)
class Kind:
    """Cases with one choice of cuBLAS or, where there is no log, with the same features."""

    draws: list[Draw] = field(default_factory=list)
    residues: set[int] = field(default_factory=set)
    variations: int = 0  # made of its cases so far


@dataclass(slots=True)
class Score:
    """How the draws with one value of one trait have fared."""

    tried: int = 0
    ran: int = 0
    use: float = 0.0  # as `ran`, but a slow call counts for less


class Guide:
    def __init__(self, space: Space, random: Random) -> None:
        self.space, self.random, self.most_work = space, random, space.limits.work
        self.kinds: dict[Hashable, Kind] = {}
        self._instances: dict[str, Counter[int]] = defaultdict(Counter)  # that ran, by the side
        self._turns = itertools.count()
        self.scores = {
            trait: {value: Score() for value in values} for trait, values in space.priors.items()
        }

    def draws(self, count: int) -> list[Draw]:
        """Up to `count` of them, since some combinations of traits make no call."""
        return self._draws(count, list(self.kinds.values()))

    def _draws(self, count: int, kinds: list[Kind]) -> list[Draw]:
        random = self.random
        values = {trait: self._values(trait, count) for trait in self.space.priors}
        # The kinds that have been varied least, new ones above all, are the likeliest parents.
        parents = (
            random.choices(kinds, [(1 + each.variations) ** -2 for each in kinds], k=count)
            if kinds
            else []
        )
        weights = self.scores.get("b_dtype", {})
        unrun = [x for x, score in weights.items() if not score.ran and score.tried < _PATIENCE]
        drawn = []
        for index in range(count):
            traits = {trait: each[index] for trait, each in values.items()}
            if unrun and random.random() < _SOUGHT:
                traits = self._seeking(random.choice(unrun))
                case = self.space.case(traits, random, self.most_work)
            elif parents and random.random() < _VARIED:
                case, traits = self._vary(parents[index], traits)
            else:
                large = random.random() < _LARGE_SHARE
                case = self.space.case(
                    traits, random, self.most_work * (_LARGE_FACTOR if large else 1)
                )
            if case and self.space.takes(case):
                drawn.append(Draw(case, traits))
        return drawn

    def _seeking(self, b_dtype: Format) -> Traits:
        """By the priors alone: what was learnt from one kind of weights may shut out another."""
        priors = self.space.priors.items()
        traits = {x: self.random.choices([*odds], [*odds.values()])[0] for x, odds in priors}
        return traits | {"b_dtype": b_dtype}

    def fresh(self, count: int) -> list[Draw]:
        """Up to `count` draws that vary no earlier case."""
        return self._draws(count, [])

    def with_values(self, count: int) -> list[Case]:
        """Up to `count` small cases like those that ran, each with a family of inputs."""
        random, cases = self.random, []
        kinds = list(self.kinds.values())
        for kind in random.choices(kinds, k=count) if kinds else ():
            case = random.choice(kind.draws).case.changed(inputs=random.choice(VALUES))
            if case and random.random() < _BY_TURNS:
                case = self._at_next_instance(case)
            if case and not self.space.examples:  # a config's own scalars stay
                case = op_of(case).with_any_scalars(case, random)
            if case:
                cases.append(self._quick_to_judge(case))
        return cases

    def _at_next_instance(self, case: Case) -> Case:
        """These cases are few, so by chance alone some instance of a kernel would get none."""
        for side in op_of(case).instanced:
            sizes = sorted(size for size, _ in self._instances[side].most_common(_INSTANCES))
            case = case.changed(**{side: sizes[next(self._turns) % len(sizes)]}) or case
        return case

    def _quick_to_judge(self, case: Case) -> Case:
        """Sides are halved as far as the space allows. They keep their alignment."""
        depth = max(x.scale.depth if x.scale else 0 for x in case.roles.values())
        sides = [side for side in case.sizes if side not in op_of(case).instanced]
        for _ in range(_HALVINGS):
            if self.work(case) <= JUDGED_WORK or self.space.shapes:
                break
            size = case.sizes[side := self.random.choice(sides)]
            grain = max(16, depth * (side == "k"))
            if (half := size // (2 * grain) * grain + size % grain) and self.space.allows(
                side, half
            ):
                case = case.changed(**{side: half}) or case
        return case

    def note(
        self, draw: Draw, ran: bool, seconds: float, choice: Choice | None, weight: int = 1
    ) -> None:
        use = min(1.0, _SLOW / max(seconds, 1e-9)) if ran else 0.0
        unused = self.space.unused_traits(draw.case)
        for trait, value in draw.traits.items():
            if trait in unused:
                continue
            score = self.scores[trait][value]
            score.tried += weight
            score.ran += ran
            score.use += use
        if not ran:
            return
        case = draw.case
        for side in op_of(case).instanced:
            self._instances[side][case.sizes[side]] += 1
        traits = ("form", "formats", "b_dtype", "option") if "option" in draw.traits else ("form",)
        features = case.op, case.dtype.name, case.layout, case.grad, *map(draw.traits.get, traits)
        if (kind := self.kinds.get(choice or features)) is None:
            kind = self.kinds[choice or features] = Kind()
        *_, terms = op_of(case).sides(case).values()
        kind.residues.add(terms % RESIDUES)
        if len(kind.draws) < _KEPT:
            kind.draws.append(draw)
        elif seconds < _SLOW:
            kind.draws[self.random.randrange(_KEPT)] = draw

    def pace(self, timed: Sequence[tuple[Case, float]]) -> None:
        """Draws get smaller while the large ones are slow, and grow back when they are not."""
        by_work = [seconds for _, seconds in sorted(timed, key=lambda each: self.work(each[0]))]
        if len(by_work) < 2:
            return
        small, large = by_work[: len(by_work) // 2], by_work[len(by_work) // 2 :]
        if statistics.fmean(large) > max(2 * _SLOW, 3 * statistics.median(small)):
            self.most_work = max(self.most_work // 2, self.space.limits.work // 256)
        else:
            self.most_work = min(self.most_work * 5 // 4, self.space.limits.work)

    def work(self, case: Case) -> int:
        return self.space.work(case.m, case.n, case.k, math.prod(case.batch))

    def _values(self, trait: str, count: int) -> list[Any]:
        priors = self.space.priors[trait]
        rates = [(each.use + 1) / (each.tried + 1) for each in self.scores[trait].values()]
        weights = (
            prior * max(rate / max(rates), _LEAST_RATE)
            for prior, rate in zip(priors.values(), rates, strict=True)
        )
        return self.random.choices(
            list(priors), cum_weights=list(itertools.accumulate(weights)), k=count
        )

    def _vary(self, kind: Kind, fresh: Traits) -> tuple[Case | None, Traits]:
        """A case of this kind with one side moved, or with one of the fresh traits."""
        random, parent = self.random, self.random.choice(kind.draws)
        kind.variations += 1
        case, traits, sizes = parent.case, parent.traits, parent.case.sizes
        side = random.choice([*sizes, next(reversed(sizes))])  # the summed one twice as often
        size, move = sizes[side], random.random()
        grain = traits[side] if isinstance(traits[side], int) else 1
        if move < 0.2 or self.space.shapes:
            trait = random.choice(list(fresh))
            traits = {**traits, trait: fresh[trait]}
            return self.space.case(traits, random, self.most_work), traits
        if move < 0.4:
            size, traits = self.space.size(side, fresh[side], random), {**traits, side: fresh[side]}
        elif move < 0.6 and side == "k":  # a residue that this kind lacks, at the same alignment
            step = min(size & -size, 16 if case.dtype.size == 1 else 8) or 1
            unseen = [r for r in range(0, RESIDUES, step) if r not in kind.residues]
            size += random.choice(unseen or [0, step]) - size % RESIDUES
        else:  # a neighbour, which is often past the border to another choice
            size = int(size * 2 ** random.uniform(-1.2, 1.2)) // 8 * 8 + size % 8
            size = -(-size // grain) * grain
        if size < 1 or not self.space.allows(side, size) or size > 2 * self.space.bounds[side][1]:
            return None, traits
        other = case.changed(**{side: size})
        # A large case may have neighbours, but they must not grow from one to the next.
        most = max(self.most_work, self.work(case))
        return (other if other and self.work(other) <= most else None), traits

"""From one failure to the rule that it follows, which is tested on new cases."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from itertools import chain, compress
from random import Random

import numpy as np

from parity.audit.rounds import Sighting
from parity.core.case import Case
from parity.core.choices import LAYOUTS
from parity.ops import op_of
from parity.studies.hunt.guide import JUDGED_WORK, VALUES, Guide
from parity.studies.hunt.rules import Rule, Sample, fit_rules, inside
from parity.studies.hunt.trials import Bench
from parity.studies.hunt.values import has_own_values

_CASES_PER_FIT, _MOST_FITS = {"cpu": 200, "cuda": 300}, 8
_COMPILED_PER_FIT = 80  # where each new shape takes a second
_DRAWS_PER_CASE = 4  # many neighbours are no call, or were tried before
_CHECKS = 4  # of each fit, against the cases of the search
_SIMPLIFIED = 5  # failures, for each fit, that are tried without each of their parts
_HOLDS = 0.9  # a rule is reported only if it is right about this share on either side
_NEARLY_ALWAYS = 0.97
_FITS_FOR_ALL = 2  # if no rule holds by then, the failures are taken to have several causes
_FEWEST_INSIDE = 5
_CONVINCING = 150  # failures in one test, which then needs no second
_BY_VALUES = 0.3  # of the steps from a case that has its own values
_BY_SLICES = 0.25  # of the neighbours of a split product; other steps seldom keep its remainder
_BY_MODULUS = 0.25  # of the others; half or twice a rule's modulus may be the true one


@dataclass(frozen=True, slots=True)
class TestedRule:
    """The counts are of cases that the rule was not fitted to."""

    rule: Rule
    failed_inside: int
    inside: int
    failed_outside: int
    outside: int
    elsewhere: int = 0  # further failures outside it, which follow a second rule

    def plus(self, other: "TestedRule") -> "TestedRule":
        """Two tests of the same rule."""
        counts = zip(astuple(self)[1:], astuple(other)[1:], strict=True)
        return TestedRule(self.rule, *map(sum, counts))

    @property
    def hit_rate(self) -> float:
        return self.failed_inside / max(self.inside, 1)

    @property
    def holds(self) -> bool:
        strays = self.failed_outside > (1 - _HOLDS) * (self.failed_inside + self.failed_outside) + 1
        enough = self.inside >= _FEWEST_INSIDE
        return enough and self.hit_rate >= _HOLDS and not strays

    @property
    def misjudged(self) -> int:
        return self.inside - self.failed_inside + self.failed_outside

    @property
    def is_of_one_fault(self) -> bool:
        """With a choice between two things, a rule can cover two."""
        return self.holds and not any(each.or_else for each in self.rule)


def generalise(
    bench: Bench, guide: Guide, seed: Sighting, others: Sequence[Sighting], searched: Sample
) -> TestedRule:
    """`others` are failures with the same symptom, which may or may not have the same cause.

    They are first taken for one fault, because a rule that grew from one failure can keep an
    accident of it, such as its number of slices. If no rule fits them all, the seed is taken alone.
    """
    patience = _FITS_FOR_ALL if others else _MOST_FITS
    wide = _Fitting(bench, guide, [seed, *others], (), searched).refine(patience)
    if not others or not bench.has_time or (wide.holds and wide.hit_rate >= _NEARLY_ALWAYS):
        return wide
    narrow = _Fitting(bench, guide, [seed], others, searched).refine(_MOST_FITS)
    return wide if wide.holds and not narrow.holds else narrow


class _Fitting:
    """What has been tried around one fault. `own` marks the failures that are taken to be its."""

    def __init__(
        self,
        bench: Bench,
        guide: Guide,
        sure: Sequence[Sighting],
        doubtful: Sequence[Sighting],
        searched: Sample,
    ) -> None:
        self.searched = searched
        self.bench, self.guide, self.symptom = bench, guide, sure[0].symptom
        self.seen, self.own = [*sure, *doubtful], [True] * len(sure) + [False] * len(doubtful)
        self.tried = {each.case for each in self.seen}
        # Slow cases must leave time for a rule to be fitted, and then tested.
        self.seconds_per_fit = bench.seconds_left / 3
        self.cases_per_fit = _CASES_PER_FIT[bench.pool.target.device]
        if bench.compiles:
            self.seconds_per_fit, self.cases_per_fit = self.seconds_per_fit / 2, _COMPILED_PER_FIT

    def refine(self, patience: int) -> TestedRule:
        """Tries neighbours of the failures and fits a rule, until new cases agree with it.

        It gives up if the rule does not hold after `patience` fits. However late it is, one rule
        is fitted and tested.
        """
        rule: Rule = ()
        second: Rule | None = None
        parents = list(compress(self.seen, self.own))
        tested, agreed = TestedRule(rule, 0, 0, 0, 0), 0
        for fit in range(_MOST_FITS):
            if not (new := self._try_neighbours(parents, rule, must_run=fit < 2)):
                break
            test = _test(rule, second, new)
            # A test that the time cut short does not displace a rule that holds.
            is_better = test.hit_rate > tested.hit_rate and not tested.holds
            if fit and (
                rule == tested.rule or self.bench.has_time or is_better or not tested.inside
            ):
                tested = tested.plus(test) if rule == tested.rule else test
            self._learn(new)
            gives_up = fit >= patience and not tested.holds
            if gives_up or (fit and not self.bench.has_time):
                break
            if not fit or test.misjudged:
                rule, second = self._fit()
            is_close = test.misjudged <= (1 - _NEARLY_ALWAYS) * test.failed_inside
            agreed = agreed + 1 if fit and is_close and rule == test.rule else 0
            if agreed == 2 or (agreed and test.failed_inside >= _CONVINCING):
                break
            # The other failures are varied too, once a rule that holds has taken them in.
            failures = [
                each
                for each, mine in zip(self.seen, self.own, strict=True)
                if mine or (each.failed and tested.holds)
            ]
            parents = list(compress(failures, inside(rule, failures)))
        return tested

    def _learn(self, new: Sequence[Sighting]) -> None:
        self.seen += new
        self.own += [each.failed for each in new]

    def _fit(self) -> tuple[Rule, Rule | None]:
        """A rule reaches far past the neighbours. There the search may have met exceptions."""
        for checks_left in reversed(range(_CHECKS + 1)):
            failed = np.array([each.failed for each in self.seen])
            rule, second = fit_rules(self.seen, failed, np.array(self.own))
            if not (checks_left and (exceptions := self._exceptions(rule))):
                break
            self._learn(exceptions)
        return rule, second

    def _exceptions(self, rule: Rule) -> list[Sighting]:
        """They are run again, since the search's few rounds can miss a fault.

        The failures among which they lay come with them, or size alone would tell them apart.
        """
        within = self.searched.inside(rule)
        some = self.bench.random.sample(within, min(len(within), sum(self.own)))
        some = [each for each in some if each.case not in self.tried]
        self.tried.update(each.case for each in some)
        bench = self.bench.for_at_most(self.seconds_per_fit / 2)
        passes = [
            x for x in bench.try_cases(x.case for x in some if not x.failed) if x.state == "right"
        ]
        return passes and [*passes, *(x for x in some if x.symptom == self.symptom)]

    def _try_neighbours(
        self, parents: Sequence[Sighting], rule: Rule, *, must_run: bool
    ) -> list[Sighting]:
        random, cases = self.bench.random, []
        # Steps at random seldom take away the one thing that every failure has.
        most = 0 if self.guide.space.examples else _SIMPLIFIED  # a config's calls stay as they are
        some = random.sample(parents, min(len(parents), most))
        plainer = (case for x in some for _, case in op_of(x.case).simplifications(x.case))
        near = (
            _neighbour(random.choice(parents), rule, self.guide, random)
            for _ in range(_DRAWS_PER_CASE * self.cases_per_fit)
        )
        for case in chain(plainer, near):
            if case and case not in self.tried and self.guide.space.takes(case):
                self.tried.add(case)
                cases.append(case)
            if len(cases) == self.cases_per_fit:
                break
        bench = (self.bench.lasting if must_run else self.bench.for_at_most)(self.seconds_per_fit)
        # A case with another symptom says nothing about this one. The bench reports it.
        return [
            x for x in bench.try_cases(cases) if x.state == "right" or x.symptom == self.symptom
        ]


def _test(rule: Rule, second: Rule | None, new: Sequence[Sighting]) -> TestedRule:
    failed, within = np.array([each.failed for each in new]), inside(rule, new)
    elsewhere = failed & ~within & (second is not None and inside(second, new))
    outside = ~within & ~elsewhere
    masks = failed & within, within, failed & outside, outside, elsewhere
    return TestedRule(rule, *(int(each.sum()) for each in masks))


def _neighbour(parent: Sighting, rule: Rule, guide: Guide, random: Random) -> Case | None:
    """Its case with one or two things changed, within what the hunt may draw."""
    most_work = max(2 * guide.work(parent.case), guide.most_work // 4)
    if has_own_values(parent.case):
        most_work = max(guide.work(parent.case), JUDGED_WORK)
    other: Case | None = parent.case
    slices = parent.choice.slices if parent.choice and "k" in parent.case.sizes else 1
    residues = _residues(rule, parent.case)
    if slices > 1 and random.random() < _BY_SLICES:
        other = _with_other_slices(parent.case, slices, guide, random)
    elif residues and random.random() < _BY_MODULUS:
        other = _by_a_modulus(parent.case, *random.choice(residues), guide, random)
    else:
        for _ in range(random.choice((1, 1, 2))):
            other = other and _step(other, guide, random)
    return other if other and guide.work(other) <= most_work else None


def _residues(rule: Rule, case: Case) -> list[tuple[str, int]]:
    """The sides of which the rule takes a residue, each with its modulus."""
    parts = (each.feature.lower().partition(" % ") for each in rule)
    return [(side, int(by)) for side, _, by in parts if side in case.sizes and by.isdigit()]


def _by_a_modulus(case: Case, side: str, modulus: int, guide: Guide, random: Random) -> Case | None:
    """The side moves by an odd multiple of the modulus, or of half of it."""
    size = case.sizes[side] + random.choice((-3, -1, 1, 3)) * random.choice((modulus, modulus // 2))
    return _resized(case, side, size, guide)


def _with_other_slices(case: Case, slices: int, guide: Guide, random: Random) -> Case | None:
    """Each slice gets longer or shorter by the same amount, and the remainder may go."""
    k = case.k + slices * random.choice((8, 16, 32, 64, 128)) * random.choice((-3, -1, 0, 1, 2))
    k -= k % slices * (random.random() < 0.3)
    return _resized(case, "k", k, guide)


def _step(case: Case, guide: Guide, random: Random) -> Case | None:
    space, op, sizes = guide.space, op_of(case), case.sizes
    (side, size), move = random.choice(list(sizes.items())), random.random()
    if has_own_values(case) and random.random() < _BY_VALUES:
        other = case.changed(inputs=random.choice(VALUES))
        return (
            other if space.examples else random.choice([other, op.with_any_scalars(case, random)])
        )
    if move < 0.35:  # another call of the same size
        donors = guide.fresh(1)
        if not donors or op_of(donors[0].case) is not op:
            return None
        donor = donors[0].case.changed(inputs=case.inputs) or case
        if space.examples or move < 0.1:
            return donor.changed(**{each: sizes[each] for each in donor.sizes if each in sizes})
        options = [
            case.changed(dtype=donor.dtype, out_dtype=donor.out_dtype),
            case.changed(layout=random.choice(LAYOUTS)),
            *op.variants(case, random),
            random.choice([other for _, other in op.simplifications(case)] or [None]),
        ]
        return random.choice(options)
    if move < 0.5:
        size = space.size(side, random.choice(("any", 8, "edge")), random)
    elif move < 0.8:  # the same residues
        size += random.choice((8, 16, 32, 64, 128, 256)) * random.choice((-4, -2, -1, 1, 2, 3, 8))
    elif move < 0.9:
        size += random.choice((-1, 1)) * random.choice((1, 1, 2, 3, 4, 8))
    else:
        size = int(size * 2 ** random.uniform(-1, 1)) // 64 * 64 + size % 64
    return _resized(case, side, size, guide)


def _resized(case: Case, side: str, size: int, guide: Guide) -> Case | None:
    return case.changed(**{side: size}) if size > 0 and guide.space.allows(side, size) else None

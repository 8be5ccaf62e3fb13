"""Finds a condition on the case and on cuBLAS's choice that tells failures from the rest."""

import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations, compress, groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.audit.rounds import Sighting
from parity.cublas.choice import Choice
from parity.ops import op_of

Mask = NDArray[np.bool_]
Table = dict[str, NDArray[Any]]  # by feature: its value in each sighting

_BLOCKS = (8, 16, 32, 64, 128, 256)
_MODULI = (*range(2, 14), 16, 24, 32, 48, 64, 96, 100, 128, 192, 256, 512, 1024)
_SIZES = (
    *("K", "M", "N", "batch", "M * N", "M * K", "K * N", "M * N * K"),
    *("batch * M * N", "batch * M * K", "batch * K * N"),
)
_NO_CHOICE = Choice("none", "none", 1, "none")
_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    **dict.fromkeys(("is", "="), operator.eq),
    **dict.fromkeys(("is not", "!="), operator.ne),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_FAILURE_WEIGHT = 12  # at first, leaving out a failure costs as much as taking in this many passes

# Failures that may be of another kind count as this many cases in all. That decides between rules
# that fit equally well, and is too little to stretch one rule over two faults.
_DOUBTFUL_WEIGHT = 6
_FEW = 0.03  # of the failures. A rule that misjudges no more cases needs no second.
_STRICT = 4  # where two rules share the failures, taking in a pass costs as much as so many


@dataclass(frozen=True, slots=True)
class Condition:
    feature: str
    relation: str
    value: Any  # for a feature that is a number, a string here names another feature
    # Cases that it must set right to earn its place. Limits read off the data cost the most.
    cost: float = 1.5
    or_else: "Condition | None" = None  # if this one holds, that is enough too

    def __str__(self) -> str:
        if other := self.or_else:
            if self.value is other.value is False:
                return f"not ({self.feature} and {other.feature})"
            return f"({replace(self, or_else=None)} or {other})"
        if isinstance(self.value, bool):
            return self.feature if self.value else f"not ({self.feature})"
        value = f"{self.value:,}" if isinstance(self.value, int) else self.value
        return f"{self.feature} {self.relation} {value}"

    def holds(self, table: Table) -> Mask:
        names_feature = isinstance(self.value, str) and table[self.feature].dtype.kind == "i"
        value = table[self.value] if names_feature else self.value
        mask: Mask = _RELATIONS[self.relation](table[self.feature], value)
        return mask | self.or_else.holds(table) if self.or_else else mask


Rule = tuple[Condition, ...]  # all of them hold; with none, every case fails


def show_rule(rule: Rule) -> str:
    parts = []
    for (_, relation), alike in groupby(rule, lambda each: (each.feature, each.relation)):
        first, *rest = alike
        if relation == "is not" and rest:
            values = ", ".join(each.value for each in (first, *rest))
            parts.append(f"{first.feature} is none of {{{values}}}")
        else:
            parts += map(str, (first, *rest))
    return " and ".join(parts) or "every case"


class Sample:
    """Sightings of one op, to which several rules are put."""

    def __init__(self, sightings: Sequence[Sighting]) -> None:
        self.sightings = sightings

    @cached_property
    def _table(self) -> Table:
        return tabulate(self.sightings)

    def mask(self, rule: Rule) -> Mask:
        mask = np.ones(len(self.sightings), bool)
        for condition in rule if self.sightings else ():
            mask &= condition.holds(self._table)
        return mask

    def inside(self, rule: Rule) -> list[Sighting]:
        return list(compress(self.sightings, self.mask(rule)))


def inside(rule: Rule, sightings: Sequence[Sighting]) -> Mask:
    return Sample(sightings).mask(rule)


def tabulate(sightings: Sequence[Sighting]) -> Table:
    rows = [_features(each) for each in sightings]
    table = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    for name in _SIZES:
        table[name] = math.prod((table[side] for side in name.split(" * ")), start=np.array(1))
    for side in "KMN":
        table |= {f"{side} % {modulus}": table[side] % modulus for modulus in _MODULI}
    slices = np.maximum(table["slices"], 1)
    table["K % slices"] = table["K"] % slices
    for block in _BLOCKS:  # whether a slice is whole blocks, and whether blocks share out evenly
        table[f"K // slices % {block}"] = table["K"] // slices % block
        table[f"K // {block} % slices"] = table["K"] // block % slices
    return table


def _features(sighting: Sighting) -> dict[str, Any]:
    """The plainest first."""
    case, choice = sighting.case, sighting.choice or _NO_CHOICE
    # A gradient is a product too. M, N and K are that product's: K is the length of its sums.
    return {
        "M": case.m,
        "N": case.n,
        "K": sighting.round.probe.terms,
        "batch": math.prod(case.batch),
        "algorithm": choice.algorithm,
        "slices": choice.slices,
        "dtype": case.dtype.name,
        "out_dtype": case.out_dtype.name,
        "inputs": case.inputs,
        "layout": case.layout,
        "op": case.op,
        "gradient": case.grad or "none",
        "tile": choice.tile,
        "merge": choice.merge,
        "the format has 16 bits": case.dtype.size == 2,
        **op_of(case).features(case),
    }


def _conditions(table: Table, own: Mask, sides: Collection[str]) -> Iterator[Condition]:
    """Candidates, the plainest first. `own` marks the failures that are surely of this kind."""
    has_choice = table["algorithm"][0] != _NO_CHOICE.algorithm
    for name, column in table.items():
        first = column[0].item()
        if not has_choice and (name in Choice._fields or "slices" in name):
            continue  # a call that raised has no choice because it failed, not the reverse
        if column.dtype.kind == "b":
            yield Condition(name, "=", first)
        elif column.dtype.kind == "U":
            yield Condition(name, "is", first)
            yield from (Condition(name, "is not", str(x), 2) for x in np.unique(column[~own]))
        else:
            # A modulus is picked from many, so it fits by accident more easily.
            cost = 1.75 if any(map(str.isdigit, name)) else 1.5
            yield from (Condition(name, "=", first, cost), Condition(name, "!=", 0, cost))
            low, high = int(column[own].min()), int(column[own].max())
            yield from (Condition(name, ">=", low, 3.5), Condition(name, "<=", high, 3.5))
            if has_choice and name.startswith("K % ") and name != "K % slices":
                yield from (Condition(name, sign, "slices") for sign in ("<", ">="))
            if name in (*_SIZES, "slices", *sides):
                for power in range(int(column.max()).bit_length() + 1):
                    yield from (
                        Condition(name, sign, 2**power, 2) for sign in (">", ">=", "<=", "<")
                    )
    # A fault may need either of two things. There are many pairs, so they cost as much as limits.
    flags = [
        Condition(name, "=", value)
        for name, column in table.items()
        for value in (True, False)
        if column.dtype.kind == "b" and column.any() and not column.all()
    ]
    yield from (replace(one, cost=3.5, or_else=other) for one, other in combinations(flags, 2))


def fit_rules(sightings: Sequence[Sighting], failed: Mask, own: Mask) -> tuple[Rule, Rule | None]:
    """The rule for the first sighting, and a second for the other failures if one cannot fit all.

    Two faults with one symptom may lie side by side. One rule over both is true of neither.
    """
    sample = Sample(sightings)

    def misjudged(*rules: Rule) -> int:
        within = np.logical_or.reduce([sample.mask(rule) for rule in rules])
        return int(np.where(within, ~failed, own).sum())

    def price(*rules: Rule) -> float:
        return misjudged(*rules) + sum(each.cost for rule in rules for each in rule)

    def beside(rule: Rule) -> Rule | None:
        """The rule of the failures that this one leaves."""
        left = list(compress(sightings, failed & ~sample.mask(rule)))
        rest = [*left, *compress(sightings, ~failed)]
        mask = np.arange(len(rest)) < len(left)
        return fit_rule(rest, mask, mask, _STRICT) if left else None

    single = fit_rule(sightings, failed, own)
    if misjudged(single) <= _FEW * own.sum():
        return single, None
    # With no choices in it, by which it could take in a part of the other fault.
    core = fit_rule(sightings, failed, own, _STRICT, with_choices=False)
    one = beside(core)
    other = None if one is None else beside(one)
    if one is None or other is None or price(one, other) >= price(single):
        return single, None
    if misjudged(one, other) > _FEW * own.sum():  # then one fault would merely be cut in two
        return single, None
    if sample.mask(one)[0]:
        return one, other
    return (other, one) if sample.mask(other)[0] else (single, None)


def fit_rule(
    sightings: Sequence[Sighting],
    failed: Mask,
    own: Mask,
    pass_weight: int = 1,
    *,
    with_choices: bool = True,
) -> Rule:
    """The rule with the fewest misjudged cases, among those that hold for the first sighting."""
    table = tabulate(sightings)
    candidates = _conditions(table, own, sightings[0].case.sizes)
    masks = {each: each.holds(table) for each in candidates if with_choices or not each.or_else}
    conditions = [each for each, mask in masks.items() if mask[0] and not mask.all()]
    if not conditions:
        return ()
    holds = np.array([masks[each] for each in conditions], np.float32)
    # Of conditions that fit equally well the widest wins, since the next cases will put it to the
    # test. After that the plainest does.
    ties = (1 - holds.mean(axis=1)) * 1e-2 + np.arange(len(conditions)) * 1e-7
    costs = np.array([each.cost for each in conditions]) + ties
    # First without failures that may be of another kind, and with few of this kind left out.
    chosen = _improve([], holds, costs, np.where(failed, own * _FAILURE_WEIGHT, -1))
    doubtful = min(1.0, _DOUBTFUL_WEIGHT / max(int((failed & ~own).sum()), 1))
    # By steps, since a wide rule that is suddenly judged strictly collapses onto the first case.
    for weight in range(1, pass_weight + 1):
        gains = np.where(own, 1, np.where(failed, doubtful, -weight))
        chosen = _best_near(chosen, holds, costs, gains)
    return tuple(conditions[index] for index in sorted(chosen))


def _best_near(
    chosen: list[int], holds: NDArray[np.float32], costs: NDArray[np.float64], gains: NDArray[Any]
) -> list[int]:
    """A better rule may be two swaps away, so each condition is ruled out in turn."""
    rules = [_improve(chosen, holds, costs, gains)]
    for banned in rules[0]:
        rest = [each for each in rules[0] if each != banned]
        without = np.where(np.arange(len(costs)) == banned, np.inf, costs)
        rules.append(_improve(rest, holds, without, gains))
    return max(rules, key=lambda rule: holds[rule].prod(axis=0) @ gains - costs[rule].sum())


def _improve(
    chosen: list[int], holds: NDArray[np.float32], costs: NDArray[np.float64], gains: NDArray[Any]
) -> list[int]:
    """Adds, drops or swaps one condition at a time, while that raises the total gain inside."""

    def gains_inside(rule: list[int]) -> NDArray[np.float32]:
        within: NDArray[np.float32] = holds[rule].prod(axis=0) * gains.astype(np.float32)
        return within

    def score(rule: list[int]) -> float:
        return float(gains_inside(rule).sum() - costs[rule].sum())

    while True:
        bases = [chosen, *([each for each in chosen if each != gone] for gone in chosen)]
        options = bases + [
            [*base, int(np.argmax(holds @ gains_inside(base) - costs))] for base in bases
        ]
        if score(best := max(options, key=score)) <= score(chosen) + 1e-9:
            return chosen
        chosen = best

"""Decides which call of one trace stands for which of the other, whatever their names and order.

The surest matches are made first. Each later round asks for less, and chooses among the calls that
are left, the nearest first. After a fault only the weights still agree, or only the shapes.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Generic, Protocol, TypeVar

from parity.tracing.calls import Call
from parity.tracing.pairing import ALIKE, Pairing, Part, part_pairings, whole_pairings

Test = Callable[[Pairing], bool]
_SEARCHES = 24  # of the whole trace, that may come to nothing


def _both_operands_agree(pairing: Pairing) -> bool:
    return pairing.may_be_alike == 2 and pairing.alike == 2


def _one_operand_agrees(pairing: Pairing) -> bool:
    return pairing.may_be_alike > 0 and pairing.alike > 0


def _a_weight_agrees(pairing: Pairing) -> bool:
    is_possible = pairing.a.weights and _same_kind(pairing) and pairing.may_be_alike
    return bool(is_possible) and any(pairing.distances[x] <= ALIKE for x in pairing.a.weights)


def _same_kind(pairing: Pairing) -> bool:
    return pairing.has_same_parameters


class _Item(Protocol):
    @property
    def place(self) -> int: ...


class _Pair(Protocol):
    @property
    def places(self) -> tuple[int, int]: ...
    @property
    def part(self) -> Part | None: ...


Item = TypeVar("Item", bound=_Item)
Pair = TypeVar("Pair", bound=_Pair)


class Matcher(ABC, Generic[Item, Pair]):
    """Of calls, or of layers' values."""

    nearby = 16  # items that are tried, on either side of the expected one

    def __init__(self, a: Sequence[Item], b: Sequence[Item]) -> None:
        self.items = [{x.place: x for x in each} for each in (a, b)]
        # For each side, by an item's place: its pairs so far.
        self.found: list[dict[int, list[Pair]]] = [{x: [] for x in each} for each in self.items]
        # The same for a fused item's parts, with neighbours joined and the latest last.
        self.taken: list[dict[int, list[Part]]] = [defaultdict(list), defaultdict(list)]

    @abstractmethod
    def best(self, a: Item, b: Item, test: Callable[[Pair], bool], in_parts: bool) -> Pair | None:
        """The closest way to lay them over each other that passes the test."""

    @abstractmethod
    def learn(self, pair: Pair) -> None: ...

    @property
    def pairs(self) -> list[Pair]:
        """In the order of trace A."""
        return sorted(
            (x for found in self.found[0].values() for x in found), key=lambda x: x.places
        )

    def is_open(self, side: int, place: int) -> bool:
        """It has no partner yet, or it is fused and some part of it has none."""
        if parts := self.taken[side].get(place):
            return sum(part.stop - part.start for part in parts) < parts[0].total
        return not self.found[side][place]

    def play(self, test: Callable[[Pair], bool], in_parts: bool, may_search: bool = False) -> None:
        open_b = [place for place in self.items[1] if self.is_open(1, place)]
        misses, before = 0, [-1]  # the partners of the last item that had any
        searches = _SEARCHES * may_search
        for a in self.items[0].values():
            while open_b and self.is_open(0, a.place):
                # One side may make a long run of calls that the other does not. So now and then,
                # while nothing is found nearby, a sure match is looked for everywhere.
                everywhere = searches > 0 and misses.bit_count() <= 1
                nearest = _outwards(open_b, self.expected(a, before))
                places = islice(nearest, None if everywhere else 2 * self.nearby)
                choices = (self.best(a, self.items[1][place], test, in_parts) for place in places)
                if not (pair := next(filter(None, choices), None)):
                    misses, searches = misses + 1, searches - everywhere
                    break
                self.add(pair)
                if not self.is_open(1, pair.places[1]):
                    open_b.remove(pair.places[1])
                misses = 0
            before = [each.places[1] for each in self.found[0][a.place]] or before

    def add(self, pair: Pair) -> None:
        for found, place in zip(self.found, pair.places, strict=True):
            found[place].append(pair)
        if part := pair.part:
            _join(self.taken[part.side][pair.places[part.side]], part)
        self.learn(pair)

    def expected(self, a: Item, before: list[int]) -> int:
        """The place of its next partner. Decoding spreads an item's parts over many passes."""
        found = self.found[0][a.place]
        return 1 + (before[len(found)] if len(found) < len(before) else found[-1].places[1])


class _CallMatcher(Matcher[Call, Pairing]):
    def __init__(self, a: Sequence[Call], b: Sequence[Call]) -> None:
        super().__init__(a, b)
        self.layers: set[tuple[str, str]] = set()  # the pairs of layers that have been matched
        self.fused: dict[tuple[object, ...], int] = {}  # the call of B that these weights are in

    def of_matched_layers(self, pairing: Pairing) -> bool:
        """A layer's gradients belong with those of the layer that its forward call was given."""
        return _same_kind(pairing) and (pairing.a.layer, pairing.b.layer) in self.layers

    def learn(self, pair: Pairing) -> None:
        self.layers.add((pair.a.layer, pair.b.layer))
        if pair.part and pair.part.side:
            self.fused[_weights(pair.a)] = pair.b.place

    def expected(self, a: Call, before: list[int]) -> int:
        fused = self.fused.get(_weights(a))
        if a.weights and fused is not None and self.is_open(1, fused):
            return fused
        return super().expected(a, before)

    def best(self, a: Call, b: Call, test: Test, in_parts: bool) -> Pairing | None:
        if a.backward != b.backward and test is not _both_operands_agree:
            return None
        taken = self.taken[0][a.place], self.taken[1][b.place]
        if in_parts:
            pairings = part_pairings(a, b, taken)
        else:
            pairings = iter(()) if any(taken) else whole_pairings(a, b)
        # Among tensors that are not alike, a smaller distance is chance, and the first will do.
        return min(
            filter(test, pairings),
            key=lambda each: sum(min(each.distances[role], ALIKE) for role in "ab"),
            default=None,
        )

    def drop_doubtful_parts(self) -> None:
        """Unless the parts make up the whole, only those that agree in full are kept."""
        doubtful = [
            pairing
            for side, places in enumerate(self.items)
            for place in places
            if self.is_open(side, place)
            for pairing in self.found[side][place]
            if pairing.alike < 2
        ]
        for pairing in doubtful:
            for side, call in enumerate((pairing.a, pairing.b)):
                found = self.found[side][call.place]
                found[:] = [each for each in found if each is not pairing]
                if not found:
                    self.taken[side][call.place] = []


def _join(taken: list[Part], part: Part) -> None:
    follows = taken and taken[-1].stop == part.start
    taken.append(replace(part, start=taken.pop().start) if follows else part)


def _weights(call: Call) -> tuple[object, ...]:
    return call.backward, *(call.tensors[role].norm for role in call.weights)


def _outwards(places: list[int], centre: int) -> Iterator[int]:
    """The sorted `places`, by their distance from `centre`."""
    after = bisect_left(places, centre)
    before = after - 1
    while before >= 0 or after < len(places):
        if before < 0 or (after < len(places) and places[after] - centre < centre - places[before]):
            yield places[after]
            after += 1
        else:
            yield places[before]
            before -= 1


def match(a: Sequence[Call], b: Sequence[Call]) -> list[Pairing]:
    """In the order of trace A."""
    matcher = _CallMatcher(a, b)
    rounds: tuple[Test, ...] = (
        _both_operands_agree,
        _a_weight_agrees,  # before the input, which the layer after a missing one gets too
        lambda pairing: matcher.of_matched_layers(pairing) and _one_operand_agrees(pairing),
        lambda pairing: _same_kind(pairing) and _one_operand_agrees(pairing),
        lambda pairing: not _same_kind(pairing) and _one_operand_agrees(pairing),
        matcher.of_matched_layers,
        _same_kind,
    )
    for test in rounds:
        for in_parts in (False, True):
            matcher.play(test, in_parts, may_search=test is _both_operands_agree)
    matcher.drop_doubtful_parts()
    matcher.play(lambda pairing: True, in_parts=False)
    return matcher.pairs

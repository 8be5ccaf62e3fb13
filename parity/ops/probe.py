"""Operands on which every order of summation, and every named loss, gives the same integers.

One factor is dense: each element is 1 or -1. The other is sparse: each of its lines is 1 or -1 at
no more than 128 values of k, and 0 elsewhere. So bf16 holds every partial sum. docs/verdicts.md has
the method.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from random import Random
from typing import NamedTuple

import torch

from parity.core.case import Case

MOST_ROUNDS = 1024  # in one call of `count_wrong`
LIVE_TERMS = 128  # even when each is counted twice, their sum is an integer that bf16 holds
FRACTION = 2.0**-8  # more than a fast convolution or an approximate GELU moves an answer in fp32
# Two lost terms cancel in half of the sums. With this many sums, they do not cancel in all.
_ENOUGH_SUMS = 32


class Round(NamedTuple):
    """One call of the probe."""

    probe: "Probe"
    sparse: str  # a role
    shift: int  # sparse line i is live where k % stride = (i + shift) % stride
    key: int  # decides the signs

    def repeats(self, count: int, random: Random) -> list["Round"]:
        """The same lines are live in each, with other signs."""
        return [self._replace(key=random.getrandbits(60)) for _ in range(count)]


Answered = tuple[Round, int, Mapping[str, int]]  # the bytes at which its result and operands start


def fractions(values: torch.Tensor) -> torch.Tensor:
    """How far each is from a whole number."""
    return values.round().sub_(values).abs_()


class Probe(ABC):
    """The rounds for one case. Each op makes their operands, and checks their results."""

    judges_all = True  # every element of the result has one right answer
    has_whole_answers = True

    def __init__(self, case: Case, terms: int, lines: dict[str, int], live: int) -> None:
        """A sum has `terms`, of which at most `live` are not zero.

        `lines` counts those in one matrix of each factor that may be sparse, the most first.
        """
        self.case, self.terms, self.lines = case, terms, lines
        self.stride = max(1, -(-terms // live))
        # After this many rounds, each k has been live in some line of every matrix.
        self.rounds_to_cover = -(-self.stride // max(lines.values()))
        # Roughly what one round takes in memory.
        self.bytes = 1024 + math.prod(case.result_shape) * case.out_dtype.size
        self.bytes += sum([each.buffer_length * each.format.size for each in case.roles.values()])

    def covering_rounds(self, random: Random, most: int) -> list[Round]:
        """They start at the end of K, where most faults are, and go back from there."""
        (sparse, lines), count = next(iter(self.lines.items())), self.rounds_to_cover
        steps = range(count) if count <= most else [0, *random.sample(range(1, count), most - 1)]
        shifts = ((self.terms - (step + 1) * lines) % self.stride for step in steps)
        return [Round(self, sparse, shift, random.getrandbits(60)) for shift in shifts]

    def all_rounds(self, random: Random, most: int) -> list[Round]:
        """The covering rounds, then more with new signs and with each factor sparse in turn."""
        rounds = self.covering_rounds(random, most)
        outputs = math.prod(self.case.result_shape)
        for turn in range(1, 1 + -(-_ENOUGH_SUMS // outputs) if outputs else 0):
            sparse, lines = list(self.lines.items())[turn % len(self.lines)]
            shift = (self.terms - lines) % self.stride
            rounds.append(Round(self, sparse, shift, random.getrandbits(60)))
        return rounds

    # These two take all of an op's rounds in a batch, so that one launch can serve them.

    @staticmethod
    @abstractmethod
    def fill(memory: torch.Tensor, rounds: Sequence[tuple[Round, Mapping[str, int]]]) -> None:
        """Writes each round's operands into these bytes, at the start given for each role."""

    @staticmethod
    @abstractmethod
    def count_wrong(memory: torch.Tensor, rounds: Sequence[Answered]) -> list[int]:
        """For each round, how many elements of its result are off."""

"""Operands on which every order of summation, and every named loss, gives the same integers.

One factor is dense: each element is 1 or -1. The other is sparse: each of its lines is 1 or -1 at
no more than 128 values of k, and 0 elsewhere. So bf16 holds every partial sum. docs/probe.md has
the method, and numerics/csrc/probe.h makes the values and counts the wrong answers.
"""

import ctypes
import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import NamedTuple

import torch

from parity.core.case import Case
from parity.numerics.passes import launch

MOST_ROUNDS = 1024  # in one call of `count_wrong`
_LIVE_TERMS = 128  # even when each is counted twice, their sum is an integer that bf16 holds
# Two lost terms cancel in half of the sums. With this many sums, they do not cancel in all.
_ENOUGH_SUMS = 32
_RUN_LENGTHS = {"cpu": 512, "cuda": 16}  # elements that one visit takes
_SPARSE, _DENSE, _ADDEND = range(3)  # `ProbeRole` in probe.h
_FACTORS = {"": "ab", "a": "gb", "b": "ag", "c": "g"}  # by the gradient that is asked for
_M, _N, _K = -3, -2, -1  # these axes follow the batch's

Weights = dict[int, int]  # by axis: how much one step along it adds to an index


def probe_case(case: Case) -> Case:
    """The same call without its values. Cases that differ only in those have the same one."""
    if (case.inputs, case.operands, case.alpha, case.beta) == ("normal", "", 1, 1):
        return case
    alpha, beta = _stand_in(case.alpha, 2), _stand_in(case.beta, 4)
    return replace(case, inputs="normal", operands="", alpha=alpha, beta=beta)


def _stand_in(scalar: float, power: int) -> float:
    """0 and 1 stay, because libraries branch on them."""
    return scalar if scalar in (0, 1) else math.copysign(power, scalar)


class Sums:
    """The sums that a case's result is made of, whether it is an output or a gradient."""

    def __init__(self, case: Case) -> None:
        self.case, self.factors = case, _FACTORS[case.grad]
        self.sizes = sizes = (*case.batch, case.m, case.n, case.k)
        batch = range(-len(sizes), _M)
        rows, columns = [_M] * ("a" not in case.vector), [_N] * ("b" not in case.vector)
        out = [*batch, *rows, *columns]
        axes = {"a": [*batch, *rows, _K], "b": [*batch, _K, *columns], "c": out, "g": out}
        # Shapes are matched from the right, as in broadcasting. Axes of size 1 play no part.
        self.spans = {
            role: _long_axes(axes[role], operand.distinct_shape, operand.strides)
            for role, operand in case.roles.items()
        }
        shape = case.result_shape
        self.result = list(_long_axes(axes[case.grad or "g"], shape, shape))
        every = out if case.grad == "c" else range(-len(sizes), 0)
        summed = [axis for axis in reversed(every) if axis not in self.result and sizes[axis] != 1]
        self.k_weights = self.weights(summed)
        self.terms = math.prod([sizes[axis] for axis in summed])
        self.stride = max(1, -(-self.terms // _LIVE_TERMS))
        self.line_weights = {
            role: self.weights(axis for axis in spans if role == "c" or axis not in summed)
            for role, spans in self.spans.items()
        }
        # Roughly what one round takes in memory.
        self.bytes = 1024 + math.prod(shape) * case.out_dtype.size
        self.bytes += sum([each.buffer_length * each.format.size for each in case.roles.values()])
        # A factor that repeats along the sum cannot be sparse in it.
        whole = [role for role in self.factors if self.spans[role].keys() >= set(summed)]
        self.may_be_sparse = sorted(whole or self.factors, key=self.lines, reverse=True)

    def weights(self, innermost_first: Iterable[int]) -> Weights:
        weights, weight = {}, 1
        for axis in innermost_first:
            weights[axis], weight = weight, weight * self.sizes[axis]
        return weights

    def lines(self, role: str) -> int:
        """In one matrix of this factor."""
        inner = [self.sizes[axis] for axis in self.line_weights[role] if axis >= _M]
        return max(1, math.prod(inner))

    @property
    def rounds_to_cover(self) -> int:
        """After this many rounds, each k has been live in some line of every matrix."""
        return -(-self.stride // self.lines(self.may_be_sparse[0]))


def _long_axes(axes: Sequence[int], shape: Sequence[int], values: Sequence[int]) -> dict[int, int]:
    """The value for each axis whose size is not 1, last axis first."""
    matched = zip(reversed(axes), reversed(shape), reversed(values), strict=False)
    return {axis: value for axis, size, value in matched if size != 1}


class Round(NamedTuple):
    """One call of the probe."""

    sums: Sums
    sparse: str  # a role
    shift: int  # decides at which values of k each sparse line is live
    key: int  # decides the signs


def covering_rounds(sums: Sums, random: Random, most: int) -> list[Round]:
    """They start at the end of K, where most faults are, and go back from there."""
    sparse = sums.may_be_sparse[0]
    lines, count = sums.lines(sparse), sums.rounds_to_cover
    steps = range(count) if count <= most else [0, *random.sample(range(1, count), most - 1)]
    shifts = ((sums.terms - (step + 1) * lines) % sums.stride for step in steps)
    return [Round(sums, sparse, shift, random.getrandbits(60)) for shift in shifts]


def all_rounds(sums: Sums, random: Random, most: int) -> list[Round]:
    """The covering rounds, then more with new signs and with each factor sparse in turn."""
    rounds = covering_rounds(sums, random, most)
    outputs = math.prod(sums.case.result_shape)
    for turn in range(1, 1 + -(-_ENOUGH_SUMS // outputs) if outputs else 0):
        sparse = sums.may_be_sparse[turn % len(sums.may_be_sparse)]
        shift = (sums.terms - sums.lines(sparse)) % sums.stride
        rounds.append(Round(sums, sparse, shift, random.getrandbits(60)))
    return rounds


def fill(memory: torch.Tensor, rounds: Iterable[tuple[Round, Mapping[str, int]]]) -> None:
    """Writes each round's operands into these bytes, at the start that is given for each role."""
    records = []
    for round, starts in rounds:
        sums = round.sums
        for role, operand in sums.case.roles.items():
            lines, ks = sums.line_weights[role], sums.k_weights
            axes = [
                (sums.sizes[axis], stride, lines.get(axis, 0), ks.get(axis, 0), 0)
                for axis, stride in sorted(sums.spans[role].items(), key=lambda item: item[1])
            ]
            kind = _ADDEND if role == "c" else _SPARSE if role == round.sparse else _DENSE
            at = starts[role] + operand.offset * operand.format.size
            records.append(_record(round, at, operand.format.code, axes, (kind, 0, 0, 0, 0)))
    _run("fill_probe", memory, records)


def count_wrong(memory: torch.Tensor, rounds: Sequence[tuple[Round, int]]) -> list[int]:
    """For each round, how many elements are off in the result that starts at the given byte."""
    assert len(rounds) <= MOST_ROUNDS
    records = []
    for round, at in rounds:
        sums, case = round.sums, round.sums.case
        dense = sums.factors.replace(round.sparse, "")
        weights = [sums.line_weights.get(role, {}) for role in (round.sparse, dense, "c")]
        axes = [
            (sums.sizes[axis], stride, *[each.get(axis, 0) for each in weights])
            for axis, stride in sums.weights(sums.result).items()
        ]
        along_k = [sums.sizes[axis] for axis in sums.k_weights if axis in sums.spans.get(dense, ())]
        period = math.prod(along_k) if dense else 0
        alpha = case.beta if case.grad == "c" else case.alpha
        beta = case.beta if case.addend is not None and not case.grad else 0
        answer = 0, sums.terms, period, int(alpha), int(beta)
        records.append(_record(round, at, case.out_dtype.code, axes, answer))
    wrong = (ctypes.c_int64 * MOST_ROUNDS)()
    _run("check_probe", memory, records, wrong)
    return list(wrong[: len(rounds)])


class _Record(NamedTuple):
    numbers: list[int]
    innermost: int  # the size of that axis
    others: int  # the product of the other sizes


def _record(
    round: Round, at: int, format: int, axes: Sequence[tuple[int, ...]], rest: tuple[int, ...]
) -> _Record:
    axes = axes or [(1, 0, 0, 0, 0)]
    numbers = [at, format, len(axes), round.sums.stride, round.shift, round.key, *rest]
    for axis in axes:
        numbers += axis
    return _Record(numbers, axes[0][0], math.prod([axis[0] for axis in axes[1:]]))


def _run(name: str, memory: torch.Tensor, records: Sequence[_Record], *more: object) -> None:
    run_length = _RUN_LENGTHS[memory.device.type]
    first_runs, starts, body, runs = [], [], array("q"), 0
    for record in records:
        first_runs.append(runs)
        starts.append(2 * len(records) + len(body))
        body.extend(record.numbers)
        runs += -(-record.innermost // run_length) * record.others
    if runs:
        table = torch.frombuffer(array("q", first_runs + starts) + body, dtype=torch.int64)
        table = table.to(memory.device)
        launch(name, memory.device, runs, table, len(records), run_length, memory, *more)

"""The probe of a matmul. numerics/csrc/probe.h makes the values, and counts the wrong answers."""

import ctypes
import math
from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple, cast

import torch

from parity.numerics.passes import launch
from parity.ops.matmul.case import FACTORS, Matmul
from parity.ops.probe import LIVE_TERMS, MOST_ROUNDS, Answered, Probe, Round

_LARGEST_SCALING = 4  # each scale is 1 or 2, so a scaled sum gets fewer live terms
# With this added to the addend, and a sum of at most half as much, an activation changes nothing.
_LIFT = 64
_WHOLE_SIDE = 2**62
_RUN_LENGTHS = {"cpu": 512, "cuda": 16}  # elements that one visit takes
_SPARSE, _DENSE, _ADDEND = range(3)  # `ProbeRole` in probe.h
_COMPANIONS = {"scale_a": 3, "scale_b": 4, "scale_out": 5, "zero_b": 6}  # the same
_M, _N, _K = -3, -2, -1  # these axes follow the batch's

Flags = tuple[bool, ...]
Weights = dict[int, int]  # by axis: how much one step along it adds to an index


class _Axes(NamedTuple):
    """Which axes play which part. All lists have the innermost first, and no axis of size 1."""

    spans: dict[str, list[tuple[int, int]]]  # by role: each axis, and its place in the shape
    result: list[int]
    summed: list[int]
    lines: dict[str, list[int]]  # by role: the axes that tell its lines apart
    may_be_sparse: list[str]


@lru_cache(maxsize=4096)
def _axes(
    long: Flags,
    vector: str,
    grad: str,
    result: Flags,
    roles: tuple[tuple[str, Flags], ...],
    grouped: bool,
) -> _Axes:
    """The flags say which sizes are not 1: of all axes, of the result and of each operand."""
    batch = range(-len(long), _M)
    rows, columns = [_M] * ("a" not in vector), [_N] * ("b" not in vector)
    out = [*batch, *rows, *columns]
    order = {"a": [*batch, *rows, _K], "b": [*batch, _K, *columns], "c": out, "g": out}

    def spanned(role: str, flags: Flags) -> list[tuple[int, int]]:
        # Shapes are matched from the right, as in broadcasting.
        return [(order[role][i], i) for i in range(-1, -len(flags) - 1, -1) if flags[i]]

    spans = {role: spanned(role, flags) for role, flags in roles}
    kept = [axis for axis, _ in spanned(grad or "g", result)]
    # Groups are a batch that only B has, and that nothing sums over.
    every = out if grad == "c" else [_K] if grouped else range(-len(long), 0)
    summed = [axis for axis in reversed(every) if axis not in kept and long[axis]]
    lines = {
        role: [axis for axis, _ in own if role == "c" or axis not in summed]
        for role, own in spans.items()
    }
    # A factor that repeats along the sum cannot be sparse in it.
    whole = [role for role in FACTORS[grad] if dict(spans[role]).keys() >= set(summed)]
    return _Axes(spans, kept, summed, lines, whole or list(FACTORS[grad]))


class Sums(Probe):
    """The sums that a case's result is made of, whether it is an output or a gradient."""

    case: Matmul

    def __init__(self, case: Matmul) -> None:
        shape, roles = case.result_shape, case.roles
        grouped = bool(case.groups)
        batch = (len(case.groups),) if grouped else case.batch
        self.sizes = sizes = (*batch, case.m, case.n, case.k)
        operands = [
            (x, _flags(each.distinct_shape)) for x, each in roles.items() if x not in _COMPANIONS
        ]
        self.axes = axes = _axes(
            _flags(sizes), case.vector, case.grad, _flags(shape), tuple(operands), grouped
        )
        self.k_weights = self.weights(axes.summed)
        self.line_weights = {role: self.weights(own) for role, own in axes.lines.items()}
        counts = [
            (max(1, math.prod([sizes[axis] for axis in axes.lines[role] if axis >= _M])), role)
            for role in axes.may_be_sparse
        ]
        if grouped:  # each group is a matrix of its own
            counts = [(min(filter(None, case.groups), default=1), "a"), (max(case.n, 1), "b")]
        terms = math.prod([sizes[axis] for axis in axes.summed])
        live = _LIFT // 2 if case.activation else LIVE_TERMS
        lines = {role: count for count, role in sorted(counts, reverse=True)}
        super().__init__(case, terms, lines, live // _LARGEST_SCALING if case.scales else live)

    def weights(self, innermost_first: Iterable[int]) -> Weights:
        weights, weight = {}, 1
        for axis in innermost_first:
            weights[axis], weight = weight, weight * self.sizes[axis]
        return weights

    @staticmethod
    def fill(memory: torch.Tensor, rounds: Sequence[tuple[Round, Mapping[str, int]]]) -> None:
        records = []
        for round, starts in rounds:
            sums = cast(Sums, round.probe)
            for role, operand in sums.case.roles.items():
                if role in _COMPANIONS:
                    period = _scale_grid(sums.case, role[-1])[-1] if operand.shape else 1
                    rest = _COMPANIONS[role], 0, period, 0, 0, 0
                    axes = [(operand.buffer_length, 1, 1, 0, 0)]
                    records.append(_record(round, starts[role], operand.format.code, axes, rest))
                    continue
                lines, ks, strides = sums.line_weights[role], sums.k_weights, operand.strides
                axes = [
                    (sums.sizes[axis], strides[place], lines.get(axis, 0), ks.get(axis, 0), 0)
                    for axis, place in sums.axes.spans[role]
                ]
                axes.sort(key=itemgetter(1))  # so that each run is written to consecutive memory
                kind = _ADDEND if role == "c" else _SPARSE if role == round.sparse else _DENSE
                at = starts[role] + operand.offset * operand.format.size
                rest = kind, _LIFT if sums.case.activation else 0, 0, 0, 0, operand.zero_points
                records.append(_record(round, at, operand.format.held.code, axes, rest))
                if operand.zero_points:
                    records[-1].numbers.extend(_features(sums.case, round))
        _run("fill_probe", memory, records)

    @staticmethod
    def count_wrong(memory: torch.Tensor, rounds: Sequence[Answered]) -> list[int]:
        assert len(rounds) <= MOST_ROUNDS
        records = []
        for round, at, _ in rounds:
            sums = cast(Sums, round.probe)
            case = sums.case
            dense = case.factors.replace(round.sparse, "")
            weights = [sums.line_weights.get(role, {}) for role in (round.sparse, dense, "c")]
            axes = [
                (sums.sizes[axis], stride, *[each.get(axis, 0) for each in weights])
                for axis, stride in sums.weights(sums.axes.result).items()
            ]
            spans = sums.axes.spans.get(dense, ())
            along_k = [sums.sizes[axis] for axis, _ in spans if axis in sums.k_weights]
            period = math.prod(along_k) if dense else 0
            alpha = case.beta if case.grad == "c" else case.alpha
            beta = case.beta if case.addend is not None and not case.grad else 0
            answer = 0, sums.terms, period, int(alpha), int(beta), not case.is_plain
            records.append(_record(round, at, case.out_dtype.code, axes, answer))
            if not case.is_plain:
                records[-1].numbers.extend(_features(case, round))
        wrong = (ctypes.c_int64 * MOST_ROUNDS)()
        _run("check_probe", memory, records, wrong)
        return list(wrong[: len(rounds)])


def _flags(shape: Sequence[int]) -> Flags:
    return tuple([size != 1 for size in shape])


def _features(case: Matmul, round: Round) -> list[int]:
    """`Features` in probe.h."""
    numbers = [
        case.m,
        case.n,
        _LIFT * bool(case.activation),
        round.sparse == "b",
        bool(case.scales),
    ]
    return [
        *numbers,
        *_scale_grid(case, "a"),
        *_scale_grid(case, "b"),
        len(case.groups),
        *case.offsets,
    ]


def _scale_grid(case: Matmul, role: str) -> tuple[int, ...]:
    """`ScaleGrid` in probe.h."""
    operand = case.roles[role]
    if operand.scale is None:
        return _WHOLE_SIDE, _WHOLE_SIDE, 0, 0, 0, 0
    rows, columns = operand.scale.counts(role, *operand.shape[-2:])
    strides = (columns, 1) if role == "a" else (1, columns)
    # In a broadcast batch all matrices get the same scales, since the check cannot tell them apart.
    matrices = math.prod(operand.shape[:-2]) if case.a_batch == case.b_batch else 1
    sides = (side or _WHOLE_SIDE for side in operand.scale)
    return *sides, *strides, rows * columns, max(matrices * rows * columns, 1)


class _Record(NamedTuple):
    numbers: list[int]
    innermost: int  # the size of that axis
    others: int  # the product of the other sizes


def _record(
    round: Round, at: int, format: int, axes: Sequence[tuple[int, ...]], rest: tuple[int, ...]
) -> _Record:
    axes = axes or [(1, 0, 0, 0, 0)]
    numbers = [at, format, len(axes), round.probe.stride, round.shift, round.key, *rest]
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

"""Operands on which an attention has one right answer, whatever its tiles, exp or roundings.

Q and K are signs, scaled so that unequal scores lie far apart. Softmax is then the mean over a
query's best allowed keys. Keys come in equal groups, or dQ and dK would be zero, and a key that
is counted twice would not show. docs/attention.md has the method.
"""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from random import Random
from typing import cast

import numpy as np
import torch
from torch import Tensor

from parity.core.operand import Operand
from parity.numerics.tensors import torch_dtype
from parity.ops.attention.block import Block, result_of
from parity.ops.attention.case import Attention
from parity.ops.attention.operands import allowed_keys
from parity.ops.probe import Answered, Probe, Round

_STEP = 12  # at least, of a score for each sign. Unequal scores differ by two steps or more.
_CODE_COLUMNS = 96  # at most; with the low column, bf16 still tells all scores apart
_LOW = 128  # steps by which one column lowers every score, so that a key of zeros would win
_BIAS = -(2.0**14)  # past all scores, so it hides a key
_LARGEST_GROUP = 16
_GRADIENT = 2.0**-4  # keeps dK inside fp16
# Twice the worst rounding of P and of a mean of signs to bf16. A lost key moves it by 1/16 or more.
OUTPUT_LIMIT = 2.0**-6
_GRADIENT_LIMIT, _FLOOR = 2.0**-4, 2.0**-12  # of the root sum of squares of its terms; and in it
_POOLED = 2**23  # signs that are drawn once, since a hunt has no time to draw each operand


class AttentionProbe(Probe):
    """Key j is in the group j % groups. Half of the queries copy each group in turn.

    The others copy a key at an edge of their mask, or are random, so that every column counts.
    """

    case: Attention

    def __init__(self, case: Attention) -> None:
        self.queries = case.samples * case.heads * case.m
        size = min(max(2 * case.n // self.queries, 2), _LARGEST_GROUP)
        self.groups = -(-case.n // size)
        super().__init__(case, case.n, {"q": -(-self.queries // 2)}, size)
        self.bytes += case.copied_elements

    def covering_rounds(self, random: Random, most: int) -> list[Round]:
        """In a hunt's few rounds, scores are mostly low. In more, they are low by turns."""
        rounds, first = super().covering_rounds(random, most), random.random() < 0.25
        return [x._replace(sparse="q" if (i + first) % 2 else "low") for i, x in enumerate(rounds)]

    def all_rounds(self, random: Random, most: int) -> list[Round]:
        rounds = super().all_rounds(random, most)
        return [*rounds, Round(self, "low", rounds[0].shift, random.getrandbits(60))]

    def write(self, round: Round, into: Mapping[str, Tensor]) -> None:
        case, random, (q, k, v) = self.case, np.random.default_rng(round.key), map(into.get, "qkv")
        assert q is not None and k is not None and v is not None

        def signs(shape: Sequence[int]) -> Tensor:
            return _signs(shape, int(random.integers(_POOLED)), q.dtype, q.device)

        # A quarter of the columns are zero in Q. There the keys of a group differ, which dQ shows.
        columns = np.zeros((3, case.k), np.float32)
        order, is_low = random.permutation(case.k), round.sparse == "low" and case.k > 1
        code = order[is_low:][: min(max(3 * case.k // 4, 1), _CODE_COLUMNS)]
        columns[0, code], columns[1, order[0]] = query_size(case), is_low * query_size(case)
        columns[2, order[is_low + len(code) :]] = 1
        weights, low, is_free = _sent(torch.from_numpy(columns).to(q.dtype), q.device)

        # Past the groups lie codes that no key has.
        codes = signs((case.samples, case.kv_heads, 2 * self.groups, case.k))
        targets = np.concatenate([np.arange(case.n) % self.groups, self._targets(round, random)])
        index = _sent(torch.from_numpy(targets), q.device)
        torch.where(is_free > 0, signs(k.shape), codes.index_select(2, index[: case.n]), out=k)
        if is_low:
            k[..., int(order[0])] = -_LOW
        copied = codes.view(-1, case.k).index_select(0, index[case.n :])
        torch.addcmul(low, copied.view(q.shape), weights, out=q)
        v.copy_(signs(v.shape))
        if (g := into.get("g")) is not None:
            torch.mul(signs(g.shape), _GRADIENT, out=g)
            if (case.diagonal or 0) < 0:  # these queries have no key
                g[:, :, : case.m - case.n] = 0
        if (mask := into.get("mask")) is not None:
            noise = _signs(mask.shape, int(random.integers(_POOLED)), torch.int8, q.device)
            allowed = allowed_keys(case, noise)
            mask.copy_(~allowed * _BIAS if mask.is_floating_point() else allowed)

    def _targets(self, round: Round, random: np.random.Generator) -> np.ndarray:
        """For each query, the row of the codes that it copies."""
        case, rows = self.case, np.arange(self.queries)
        last = case.n - 1 if case.diagonal is None else rows % case.m + case.diagonal
        edges = np.array([0, 1, 0, 1, -case.window, 1 - case.window])
        kinds = random.integers(len(edges) + 2, size=len(rows))
        at_edge = (last + edges[kinds % len(edges)]) % self.groups
        others = np.where(kinds < len(edges), at_edge, self.groups + rows % self.groups)
        covers = (rows + (round.key & 1) * (len(rows) % 2 == 0)) % 2 == 0
        targets = np.where(covers, (rows // 2 + round.shift) % self.groups, others)
        return targets + rows // (case.group * case.m) * (2 * self.groups)

    @staticmethod
    def fill(memory: Tensor, rounds: Sequence[tuple[Round, Mapping[str, int]]]) -> None:
        for round, starts in rounds:
            probe = cast(AttentionProbe, round.probe)
            probe.write(round, _views(memory, probe.case.roles, starts))

    @staticmethod
    def count_wrong(memory: Tensor, rounds: Sequence[Answered]) -> list[int]:
        counts = []
        for round, start, starts in rounds:
            case = cast(Attention, round.probe.case)
            roles = {**case.roles, "result": Operand(case.dtype, case.result_shape)}
            given = _views(memory, roles, {**starts, "result": start})
            result = given.pop("result")
            right, limit = answer(Block(case, **given))
            counts.append((right.sub_(result).abs_().nan_to_num_(math.inf) > limit).sum())
        return torch.stack(counts).tolist()


def query_size(case: Attention) -> float:
    """The power of two that makes a score of at least `_STEP` from one sign."""
    exponent = math.ceil(math.log2(_STEP / abs(case.factor))) if case.factor else 0
    return 2.0 ** min(max(exponent, case.dtype.min_exponent), case.dtype.max_exponent - 8)


def answer(block: Block) -> tuple[Tensor, Tensor]:
    """The right result, and the limit of its errors, which is infinite where none is judged."""
    case, has_empty_rows = block.case, (block.case.diagonal or 0) < 0

    def compute(part: Block) -> tuple[Tensor, ...]:
        # These sums of signs are exact in fp32.
        given = {role: part.folded(role, torch.float32) for role in case.factors}
        weights = part.masked(given["q"].bmm(given["k"].mT).mul_(case.factor)).softmax(-1)
        weights = weights.nan_to_num_(0) if has_empty_rows else weights
        right = result_of(case, weights, given)
        return (right, weights.square_().sum(1 if part.by_keys else 2)) if case.grad else (right,)

    right, *squares = block.in_blocks(compute)
    if case.grad:
        term = _GRADIENT * _GRADIENT_LIMIT
        if case.grad != "v":
            term *= abs(case.factor) * math.sqrt(block.v.shape[3])
        limit = squares[0].add_(_FLOOR).sqrt_().mul_(term * query_size(case) ** (case.grad == "k"))
        limit = limit * block.k[:, :1, :1].abs() if case.grad == "q" else limit
        limit = torch.add(limit, right.abs(), alpha=OUTPUT_LIMIT)
    else:
        limit = right.new_full([1], OUTPUT_LIMIT)
    if has_empty_rows and not block.by_keys:
        limit = limit.masked_fill(block.queries[:, None] < case.m - case.n, math.inf)
    elif has_empty_rows:  # their NaN, in a kernel that makes one, reaches every key
        limit = limit.fill_(math.inf)
    return right, limit


def _views(
    memory: Tensor, roles: Mapping[str, Operand], starts: Mapping[str, int]
) -> dict[str, Tensor]:
    views = {}
    for role, each in roles.items():
        typed = memory[: len(memory) // 4 * 4].view(torch_dtype(each.format))
        offset = typed.storage_offset() + starts[role] // each.format.size + each.offset
        views[role] = typed.as_strided(each.shape, each.strides, offset)
    return views


def _sent(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=True)


def _signs(shape: Sequence[int], start: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Of int8, any values. The caller must not change them."""
    count, pool = math.prod(shape), _pool(dtype, device)
    if count > _POOLED:  # an odd period, which no wrapped index meets again
        return pool[start:][: _POOLED - 1].repeat(count // (_POOLED - 1) + 1)[:count].view(*shape)
    return pool[start : start + count].view(*shape)


@cache
def _pool(dtype: torch.dtype, device: torch.device) -> Tensor:
    noise = torch.frombuffer(bytearray(Random(0).randbytes(2 * _POOLED)), dtype=torch.int8)
    noise = noise.to(device)
    return noise if dtype == torch.int8 else (noise >> 7 | 1).to(dtype)

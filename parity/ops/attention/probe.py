"""Operands on which an attention has one right answer, whatever its tiles, exp or roundings.

Q and K are signs, scaled so that unequal scores lie far apart. Softmax is then the mean over a
query's best allowed keys. Keys come in equal groups, or dQ and dK would be zero, and a key that
is counted twice would not show. docs/ops.md has the method.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from random import Random
from typing import NamedTuple, cast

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
_LEVEL = 4  # but one query in so many has a best score of 0, with which such a key would tie
_BIAS = -(2.0**14)  # past all scores, so it hides a key
_LARGEST_GROUP, _COLUMN_CHOICES = 16, 8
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
    has_whole_answers = False

    def __init__(self, case: Attention) -> None:
        self.queries = case.samples * case.heads * case.m
        size = min(max(2 * case.n // self.queries, 2), _LARGEST_GROUP)
        self.groups = -(-case.n // size)
        super().__init__(case, case.n, {"q": -(-self.queries // 2)}, size)
        self.bytes += case.copied_elements
        self.judges_all = not case.keyless or case.grad in ("k", "v")

    def covering_rounds(self, random: Random, most: int) -> list[Round]:
        """In a hunt's few rounds, scores are mostly low. In more, they are low by turns."""
        rounds, first = super().covering_rounds(random, most), random.random() < 0.25
        return [x._replace(sparse="q" if (i + first) % 2 else "low") for i, x in enumerate(rounds)]

    def all_rounds(self, random: Random, most: int) -> list[Round]:
        """In the last, the first query's scores are surely low."""
        rounds = super().all_rounds(random, most)
        return [*rounds, Round(self, "low", rounds[0].shift, random.getrandbits(60) | 2)]

    def write(self, round: Round, into: Mapping[str, Tensor]) -> None:
        """In few steps, since their launches are most of a hunt's time."""
        case, random, (q, k, v) = self.case, Random(round.key), (into[role] for role in "qkv")
        device, is_low = q.device, round.sparse == "low" and case.k > 1

        def signs(shape: Sequence[int], dtype: torch.dtype = q.dtype) -> Tensor:
            return _signs(shape, random.randrange(_POOLED), dtype, device)

        choice = random.randrange(_COLUMN_CHOICES)
        columns = _columns(case.k, query_size(case), is_low, choice, q.dtype, device)
        # Past the groups lie codes that no key has.
        codes = signs((case.samples, case.kv_heads, 2 * self.groups, case.k))
        by_group = codes.index_select(2, torch.arange(case.n, device=device) % self.groups)
        own = torch.addcmul(columns.low_in_k, signs(k.shape), columns.free)
        torch.addcmul(own, by_group, columns.coded, out=k)
        targets = torch.from_numpy(self._targets(round, random)).to(device, non_blocking=True)
        copied = codes.view(-1, case.k).index_select(0, targets).view(q.shape)
        torch.addcmul(columns.low_in_q, copied, columns.weights, out=q)
        if is_low:
            q[:, :, (round.key >> 1) % _LEVEL :: _LEVEL].add_(columns.to_level)
        v.copy_(signs(v.shape))
        if (g := into.get("g")) is not None:
            torch.mul(signs(g.shape), _GRADIENT, out=g)
            if case.keyless:  # they then add nothing, whichever keys they are taken to see
                g[:, :, : case.keyless] = 0
        if (mask := into.get("mask")) is not None:
            allowed = allowed_keys(case, signs(mask.shape, torch.int8))
            mask.copy_(~allowed * _BIAS if mask.is_floating_point() else allowed)

    def _targets(self, round: Round, random: Random) -> np.ndarray:
        """For each query, the row of the codes that it copies."""
        case, rows = self.case, np.arange(self.queries)
        targets = (rows >> 1) + round.shift
        other_half = slice(round.key & 1 if len(rows) % 2 == 0 else 1, None, 2)
        others = rows[other_half]
        kinds = np.frombuffer(random.randbytes(len(others)), np.uint8) & 7
        edges = np.array([0, 1, 0, 1, -case.window, 1 - case.window, 0, 0])[kinds]
        last = case.n - 1 if case.diagonal is None else others % case.m + case.diagonal
        is_random = kinds >= 6
        targets[other_half] = np.where(is_random, others, last + edges)
        targets %= self.groups
        targets[other_half] += is_random * self.groups
        return targets + rows // (case.group * case.m) * (2 * self.groups)

    @staticmethod
    @torch.inference_mode()
    def fill(memory: Tensor, rounds: Sequence[tuple[Round, Mapping[str, int]]]) -> None:
        view = _viewer(memory)
        for round, starts in rounds:
            probe = cast(AttentionProbe, round.probe)
            probe.write(
                round, {role: view(x, starts[role]) for role, x in probe.case.roles.items()}
            )

    @staticmethod
    @torch.inference_mode()
    def count_wrong(memory: Tensor, rounds: Sequence[Answered]) -> list[int]:
        counts, view = [], _viewer(memory)
        for round, start, starts in rounds:
            case = cast(Attention, round.probe.case)
            given = {role: view(each, starts[role]) for role, each in case.roles.items()}
            result = view(Operand(case.dtype, case.result_shape), start)
            counts.append(off_limits(Block(case, **given), result).count_nonzero())
        return torch.stack(counts).tolist()


class _Columns(NamedTuple):
    """For each column of Q and K, its part in one round."""

    coded: Tensor  # 1 where the keys of a group are equal
    free: Tensor  # 1 where they differ, which dQ shows. There Q is zero.
    weights: Tensor  # of Q's signs
    low_in_q: Tensor
    low_in_k: Tensor
    to_level: Tensor  # added to a query, it raises the score of the key that it copies to 0


@lru_cache(maxsize=4096)
def _columns(
    width: int, size: float, is_low: bool, choice: int, dtype: torch.dtype, device: torch.device
) -> _Columns:
    order = Random(choice).sample(range(width), width)
    coded = order[is_low:][: min(max(3 * width // 4, 1), _CODE_COLUMNS)]
    rows = np.zeros((len(_Columns._fields), width))
    rows[0, coded], rows[1, order[is_low + len(coded) :]], rows[2, coded] = 1, 1, size
    if is_low:
        rows[3:, order[0]] = size, -_LOW, size * (len(coded) / _LOW - 1)
    return _Columns(*torch.from_numpy(rows).to(dtype).to(device, non_blocking=True))


def query_size(case: Attention) -> float:
    """The power of two that makes a score of at least `_STEP` from one sign."""
    exponent = math.ceil(math.log2(_STEP / abs(case.factor))) if case.factor else 0
    return 2.0 ** min(max(exponent, case.dtype.min_exponent), case.dtype.max_exponent - 8)


def answer(block: Block) -> tuple[Tensor, Tensor]:
    """The right result, and the limit of its errors, which is infinite where none is judged."""
    case = block.case

    def compute(part: Block) -> tuple[Tensor, ...]:
        # These sums of signs are exact in fp32.
        given = {role: part.folded(role, torch.float32) for role in case.factors}
        weights = part.masked(given["q"].bmm(given["k"].mT).mul_(case.factor)).softmax(-1)
        weights = weights.nan_to_num_(0) if case.keyless else weights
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
    if case.keyless and not block.by_keys:
        limit = limit.masked_fill(block.keyless(), math.inf)
    return right, limit


def off_limits(block: Block, result: Tensor) -> Tensor:
    right, limit = answer(block)
    return right.sub_(result).abs_().nan_to_num_(math.inf) > limit


def _viewer(memory: Tensor) -> Callable[[Operand, int], Tensor]:
    """Gives an operand that starts at some byte."""
    typed = cache(lambda format: memory[: len(memory) // 4 * 4].view(torch_dtype(format)))

    def view(operand: Operand, start: int) -> Tensor:
        offset = (memory.storage_offset() + start) // operand.format.size + operand.offset
        return typed(operand.format).as_strided(operand.shape, operand.strides, int(offset))

    return view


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

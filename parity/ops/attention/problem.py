"""An attention as the verdict asks about it."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from parity.core.labels import Detail
from parity.numerics.operands import Operands
from parity.ops.attention import diagnosis, models, probe, reference
from parity.ops.attention.block import HEADS, QUERIES, SAMPLES, Block
from parity.ops.attention.case import Attention
from parity.ops.attention.models import HEALTHY, Model
from parity.ops.problem import Expected, Problem

MOST_WORK = {"cpu": 2**33, "cuda": 2**41}  # multiply-adds; past them a sample is judged
_RIVAL_WORK = {"cpu": 2**24, "cuda": 2**30}
_FEWEST_ROWS, _RIVAL_ROWS = 128, 1024
_SUSPECTS = 16
_VARIED = 0.1  # the least standard deviation of scores whose weights are rounded independently


@dataclass(frozen=True, eq=False)
class Attending(Block, Problem[Model]):
    @property
    def shape(self) -> tuple[int, int, int]:
        samples, heads, rows, width = self.result_shape
        return samples * heads, rows, width

    @property
    def rows(self) -> Tensor:
        if self.places is None:
            return torch.arange(math.prod(self.shape[:2]), device=self.q.device)
        return self.places.flatten()

    @property
    def independence(self) -> float:
        """Each query's errors reach all keys."""
        return min(1, self.case.m * self.case.group / self.case.n) if self.by_keys else 1

    def affordable(self, suspects: Tensor) -> "Attending":
        share = MOST_WORK[self.q.device.type] / self.case.multiply_adds
        return self if share >= 1 else self._sample(share, suspects[-_SUSPECTS:].tolist())

    def around(self, row: int) -> "Attending":
        rows, work = len(self.rows), self.q.shape[:3].numel() * self.case.n * self.case.k
        share = max(_RIVAL_WORK[self.q.device.type] / work, _FEWEST_ROWS / rows)
        return self._sample(min(share, _RIVAL_ROWS / rows), [row], ends=False)

    def _sample(self, share: float, rows: list[int], *, ends: bool = True) -> "Attending":
        """About this share, with these rows. The gradient of a key needs all of the queries."""
        if share >= 1:
            return self
        part = replace(self, places=self.rows.view(self.result_shape[:3]))
        _, heads, length, _ = self.result_shape
        group = 1 if self.by_keys else self.case.group
        wanted = [(x // length // heads, x // length % heads // group, x % length) for x in rows]
        # A sample that is to be judged keeps every head if it can. One for rivals keeps few.
        axes = (QUERIES, SAMPLES, HEADS) if ends else (SAMPLES, HEADS, QUERIES)
        for axis in axes:
            size = part.extents[axis]
            count = max(int(size * share), 1 + ends)
            if count < size and not (self.by_keys and axis == QUERIES):
                spaced = {i * (size - 1) // max(count - 1, 1) for i in range(count - (not ends))}
                chosen = sorted(spaced | {each[axis] for each in wanted})
                part = part.select(axis, torch.tensor(chosen, device=self.q.device))
                share *= size / count
        return part

    def expect(self, rival: Model | None = None) -> Expected:
        return reference.expect(self, rival or HEALTHY)

    def predict(self, rival: Model) -> Tensor:
        return reference.predict(self, rival)

    def rivals(self) -> list[Model]:
        q, k = (self.folded(role, torch.float64)[:, :_FEWEST_ROWS] for role in "qk")
        spread = (q.bmm(k.mT) * self.case.factor).std(-1, correction=0).nanmedian()
        return models.rivals(self.case, bool(spread > _VARIED))

    def axes(self) -> list[tuple[int, str, str]]:
        samples, heads, rows, _ = self.result_shape
        names = ("key", "keys") if self.by_keys else ("query", "queries")
        return [(samples, "batch", "batches"), (heads, "head", "heads"), (rows, *names)]

    def answer(self) -> tuple[Tensor, Tensor]:
        right, limit = probe.answer(self)
        return right.view(self.shape), limit.expand_as(right).reshape(self.shape)

    def off_limits(self, result: Tensor) -> Tensor:
        return probe.off_limits(self, result.reshape(self.result_shape)).view(self.shape)

    def causes(self, row: int, values: Tensor) -> dict[Detail, list[int]]:
        return diagnosis.causes(self, row, values)


def pose(case: Attention, operands: Operands) -> Attending:
    """A boolean mask may be bool or int8, and may lack leading sizes."""
    given = {role: operands[role] for role in case.roles}
    if "mask" in given:
        given["mask"] = given["mask"][(None,) * (4 - given["mask"].dim())]
    return Attending(case, **given)

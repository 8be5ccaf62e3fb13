"""An attention's operands, or those of some samples, heads and queries, and the algebra on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from parity.ops.attention.case import Attention

SAMPLES, HEADS, QUERIES = range(3)  # the axes along which a block is split
_MOST_ELEMENTS = {"cpu": 2**20, "cuda": 2**26}  # of the scores, K and V that are held at once
_FEWEST_QUERIES = 16  # or K and V would be widened for each
B = TypeVar("B", bound="Block")


@dataclass(frozen=True, eq=False)
class Block:
    """The tensors are samples x heads x length x width.

    The methods work on *folded* ones, in which the heads that share K and V are one matrix.
    """

    case: Attention
    q: Tensor
    k: Tensor
    v: Tensor
    g: Tensor | None = None
    mask: Tensor | None = None
    positions: Tensor | None = None  # of its queries, if they are not all
    places: Tensor | None = None  # of its result's rows in the whole, if they are not all

    @property
    def by_keys(self) -> bool:
        """Whether its result has a row for each key, which is a sum over the queries."""
        return self.case.grad in ("k", "v")

    @property
    def result_shape(self) -> tuple[int, ...]:
        like = getattr(self, self.case.grad or "q")
        return *like.shape[:3], self.case.result_shape[3]

    @property
    def extents(self) -> tuple[int, int, int]:
        """Along the three axes. The heads are those of K and V."""
        return len(self.q), self.k.shape[HEADS], self.q.shape[QUERIES]

    @property
    def queries(self) -> Tensor:
        whole = self.positions is None
        return torch.arange(self.case.m, device=self.q.device) if whole else self.positions  # type: ignore[return-value]

    def select(self: B, axis: int, chosen: Tensor | slice) -> B:
        def take(tensor: Tensor | None, group: int = 1) -> Tensor | None:
            if tensor is None or tensor.shape[axis] == 1:
                return tensor
            grouped: Tensor = tensor.unflatten(axis, (-1, group))
            return grouped[(*[slice(None)] * axis, chosen)].flatten(axis, axis + 1)

        group = self.case.group if axis == HEADS else 1
        if self.extents[axis] == 1:
            return self
        parts = {role: take(getattr(self, role), group) for role in ("q", "g", "mask")}
        if axis == QUERIES:
            parts["positions"] = self.queries[chosen]
        else:
            parts |= {"k": take(self.k), "v": take(self.v)}
        if not (self.by_keys and axis == QUERIES):
            parts["places"] = take(self.places, 1 if self.by_keys else group)
        return replace(self, **parts)  # type: ignore[arg-type]

    def in_blocks(self: B, compute: Callable[[B], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """Joins what each block gives for its folded result, so memory grows with the length."""
        (samples, heads, queries), keys = self.extents, self.k.shape[2]
        size = samples * heads * keys * (self.case.group * queries + self.case.k)
        least = (1, 1, _FEWEST_QUERIES)
        axis = next((i for i, extent in enumerate(self.extents) if extent > least[i]), None)
        if axis is None or size <= _MOST_ELEMENTS[self.q.device.type]:
            return tuple(x.view(*self.result_shape[:3], -1) for x in compute(self))
        half = self.extents[axis] // 2
        halves = (self.select(axis, x).in_blocks(compute) for x in (slice(half), slice(half, None)))
        pairs = zip(*halves, strict=True)
        is_summed = self.by_keys and axis == QUERIES
        return tuple(x + y if is_summed else torch.cat((x, y), axis) for x, y in pairs)

    def folded(self, role: str, dtype: torch.dtype) -> Tensor:
        tensor = getattr(self, role).to(dtype, memory_format=torch.contiguous_format)
        folded: Tensor = tensor.reshape(len(self.k) * self.k.shape[HEADS], -1, tensor.shape[3])
        return folded

    def hidden(self) -> Tensor | None:
        """The keys that a query may not see. It broadcasts to unfolded scores."""
        if (mask := self.mask) is not None:
            # Models write the format's lowest number for minus infinity.
            return (
                mask <= torch.finfo(mask.dtype).min / 2 if mask.is_floating_point() else mask == 0
            )
        if (diagonal := self.case.diagonal) is None:
            return None
        keys = torch.arange(-diagonal, self.case.n - diagonal, device=self.q.device)
        queries = self.queries[:, None]
        if window := self.case.window:
            return (keys > queries) | (keys <= queries - window)
        return keys > queries

    def keyless(self) -> Tensor:
        """The queries that may see no key. It broadcasts to the output."""
        if self.mask is not None and (hidden := self.hidden()) is not None:
            return hidden.all(-1, keepdim=True)
        return self.queries[:, None] < self.case.keyless

    def unfolded(self, scores: Tensor) -> Tensor:
        return scores.view(*self.q.shape[:3], -1)

    def masked(self, scores: Tensor) -> Tensor:
        """In place."""
        if self.mask is not None and self.mask.is_floating_point():
            self.unfolded(scores).add_(self.mask)
        if (hidden := self.hidden()) is not None:
            self.unfolded(scores).masked_fill_(hidden, -math.inf)
        return scores


def score_gradient(weights: Tensor, weight_gradient: Tensor) -> Tensor:
    """dS = P * (dP - rowsum(P * dP))"""
    terms = weights * weight_gradient
    return terms.addcmul_(weights, terms.sum(-1, keepdim=True), value=-1)


def result_of(case: Attention, weights: Tensor, given: dict[str, Tensor]) -> Tensor:
    """The output or the case's gradient, from the softmax P and the folded operands."""
    if not case.grad:
        return weights.bmm(given["v"])
    if case.grad == "v":
        return weights.mT.bmm(given["g"])
    slopes = score_gradient(weights, given["g"].bmm(given["v"].mT))
    summed = slopes.bmm(given["k"]) if case.grad == "q" else slopes.mT.bmm(given["q"])
    return summed.mul_(case.factor)

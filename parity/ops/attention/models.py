"""The ways, other than a fused kernel's usual one, in which an attention may have been computed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from parity.core.formats import BF16, FP16, FP32, Format
from parity.core.labels import Detail, Label
from parity.numerics.tensors import cut_to_tf32, torch_dtype
from parity.ops.attention.block import Block
from parity.ops.attention.case import Attention
from parity.ops.problem import Rival

_LOG2_E = math.log2(math.e)
_MOST_STRETCH = 30  # percent; past it, the change is far from linear
_TF32_UNIT = 2.0**-10  # a truncation's
_UNBIASED_ROWS = 16  # in fewer, rounding errors may all lean one way by chance


@dataclass(frozen=True)
class Model(Rival):
    # Where a value is rounded to the operands' format: `q` or `qk` once scaled, and the `product`
    # Q K^T or the `scores`. With `base2`, the scale includes log2(e).
    rounded: tuple[str, ...] = ()
    narrowed: Format | None = None  # the operands are rounded to it
    tf32: str = ""  # or to TF32, in this way
    spares: str = ""  # the roles that are not, since cuBLAS decides for each product
    sum_steps: int = 0  # terms after which an accumulator is rounded to 16 bits
    shrink: float = 0.0  # the result loses this share
    padding: int = 0  # keys and values of zeros that count
    stretch: float = 0.0  # the scale is larger by this share
    flushes: bool = False  # a subnormal result becomes zero

    def format(self, case: Attention) -> Format:
        return self.narrowed or case.dtype

    def unit(self, case: Attention) -> float:
        """The roundoff of P, of dS and of the result."""
        return _TF32_UNIT if self.tf32 else self.format(case).unit_roundoff + 2 * self.shrink

    def cut(self, values: Tensor, role: str = "") -> Tensor:
        if role and role in self.spares:
            return values
        if self.tf32:
            return cut_to_tf32(values.float(), self.tf32).double()
        return _round(values, self.narrowed) if self.narrowed else values

    def scores(self, block: Block, q: Tensor, k: Tensor) -> Tensor:
        def stored(place: str, values: Tensor) -> Tensor:
            if place not in self.rounded:
                return values
            return self.cut(values, "q") if self.tf32 else _round(values, self.format(block.case))

        scale = block.case.factor * (1 + self.stretch)
        q = q if {"q", "qk"} & set(self.rounded) else self.cut(q, "q")
        k = k if "qk" in self.rounded else self.cut(k, "k")
        if "qk" in self.rounded:
            root = math.sqrt(abs(scale))
            q, k, scale = stored("qk", q * root), stored("qk", k * root), math.copysign(1, scale)
        elif "q" in self.rounded:
            base = _LOG2_E if "base2" in self.rounded else 1
            q, scale = stored("q", q * (scale * base)), 1 / base
        scores = stored("scores", stored("product", q.bmm(k.mT)).mul_(scale))
        return stored("scores", block.masked(scores))


HEALTHY = Model(Detail())


def _round(values: Tensor, format: Format) -> Tensor:
    """By way of fp32, as a kernel does."""
    return values.float().to(torch_dtype(format)).double()


def rivals(case: Attention, has_varied_weights: bool) -> list[Model]:
    """Equal weights are all rounded alike, which moves a healthy result as the patterns do."""
    unit = case.dtype.unit_roundoff
    models = _narrow_operands() if case.dtype == FP32 else _narrow_scores(case.dtype)
    narrow_sums = Detail(Label.NARROW_SUMS, "the errors are those of a 16-bit accumulator")
    if case.dtype != FP32:
        models.append(Model(narrow_sums, is_replayed=False, sum_steps=16))
    if case.dtype != FP16:  # whose subnormals are normal numbers in an accumulator
        flushed = Detail(Label.FLUSHED_SUBNORMALS, "results below the smallest normal number are 0")
        models.append(Model(flushed, flushes=True))
    if not has_varied_weights:
        return models
    # A scale that was itself rounded to bf16 is off by less than this pattern's least amount.
    scale = Detail(Label.MISAPPLIED_SCALE, "the scale is off by about {:+.2g}%")
    models.append(
        Model(scale, (100 * BF16.unit_roundoff, _MOST_STRETCH), is_signed=True, stretch=0.01)
    )
    if not case.grad:
        padding = Detail(Label.PADDING_KEY, "the result fits about {:.0f} more, all of zeros")
        models.append(Model(padding, (0.7, math.inf), padding=1))
    if case.dtype != FP32:
        truncated = Detail(Label.TRUNCATED_OUTPUT, "P or the result is rounded toward zero")
        models.append(Model(truncated, (0.6, 3), shrink=0.7 * unit))
    elif case.samples * case.kv_heads * min(case.m, case.n) >= _UNBIASED_ROWS:
        # Or it would pass for TF32 by its size, though even truncation biases far less.
        factor = Detail(Label.MISAPPLIED_SCALE, "the result is off by about {:+.2g}%")
        models.append(Model(factor, (100 * BF16.unit_roundoff, 100), is_signed=True, shrink=-0.01))
    return models


def _narrow_scores(format: Format) -> list[Model]:
    ways = {
        ("product", "scores"): "Q K^T was rounded to {} before and after the scale",
        ("scores",): "the scores were rounded to {}",
        ("q", "scores"): "the scaled Q and the scores were rounded to {}",
        ("qk", "scores"): "the scaled Q and K and the scores were rounded to {}",
        ("product",): "Q K^T was rounded to {}",
        ("q",): "the scaled Q was rounded to {}",
        ("q", "base2"): "Q, scaled for exp2, was rounded to {}",
    }
    return [
        Model(Detail(Label.NARROW_SCORES, text.format(format)), rounded=places)
        for places, text in ways.items()
    ]


def _narrow_operands() -> list[Model]:
    """Kernels scale before they multiply, or after."""
    models = [
        Model(Detail(Label.TF32, f"the operands were {how} to 11 bits"), rounded=places, tf32=way)
        for way, how in (("even", "rounded"), ("zero", "truncated"))
        for places in ((), ("q",), ("qk",))
    ]
    in_part = Detail(Label.TF32, "the operands of some products were rounded to 11 bits")
    models += [Model(in_part, rounded=("qk",), tf32="even", spares=x) for x in ("qk", "pvg")]
    by_size = Detail(Label.TF32, "the errors have its size, though no replay gives them")
    models.append(Model(by_size, is_replayed=False, tf32="even", spares="qkpvg"))
    for format, label in ((BF16, Label.BF16_OPERANDS), (FP16, Label.FP16_OPERANDS)):
        for places, also in (((), ""), (("product", "scores"), ", and so were the scores")):
            detail = Detail(label, f"the operands were rounded to {format}{also}")
            models.append(Model(detail, rounded=places, narrowed=format))
    return models


def softmax(scores: Tensor, padding: int = 0) -> tuple[Tensor, Tensor]:
    """P, which is 0 for a query with no key, and each query's largest score."""
    top = scores.amax(-1, keepdim=True)
    weights = scores.sub_(top.clamp(min=torch.finfo(top.dtype).min)).exp_()
    total = weights.sum(-1, keepdim=True).clamp_(min=1)
    return weights.div_(total + padding * (-top).exp() if padding else total), top

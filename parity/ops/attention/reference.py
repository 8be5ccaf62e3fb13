"""Attention in fp64, and the size of the errors that a model's roundings make.

A fused kernel keeps its scores and sums in fp32. It rounds P, dS and its results to the operands'
format, and takes D = rowsum(dO * O) from the rounded output. Independent errors add up as a
*variance*. Those that many terms may share add up as a *drift*.
"""

import math
from functools import partial

import torch
from torch import Tensor

from parity.core.formats import FP16, FP32
from parity.ops.attention.block import Block, result_of
from parity.ops.attention.models import Model, softmax
from parity.ops.problem import Expected

_SCORE_UNIT = 2.0**-22  # of |q| |k| + |score|: fp32 sums, three TF32 passes, and a fast exp
_TRUNCATION = FP32.unit_roundoff / 4  # of a sum, which a tensor core may lose for each term
_UNCANCELLED = 1 / 4  # of the largest score's truncation; the scores near it share the rest
_LEAST_WEIGHT = 2.0**-64  # Paddle's softmax gives a masked key e^-64, which is this one's error
_SHARED = 1 / 8  # of dS's errors at least, which repeated keys may have in common


def predict(block: Block, model: Model) -> Tensor:
    (values,) = block.in_blocks(lambda part: (_Pass(part, model).values,))
    return values.flatten(0, 2)


def expect(block: Block, model: Model) -> Expected:
    case = block.case
    values, variance, drift = (x.flatten(0, 2) for x in block.in_blocks(partial(_errors, model)))
    unit = math.hypot(model.unit(case), _sum_unit(block, model))
    floor = _underflow(block, model) * (case.group if block.by_keys else 1)
    deviation = (variance + drift**2 + (unit * values.nan_to_num(0)) ** 2).sqrt_() + floor
    return Expected(values, deviation.nan_to_num_(math.inf, math.inf))


class _Pass:
    """The softmax of one block, with zeros for the values that are not finite."""

    def __init__(self, block: Block, model: Model) -> None:
        self.given = {role: block.folded(role, torch.float64) for role in block.case.factors}
        finite = {role: each.nan_to_num(0, 0, 0) for role, each in self.given.items()}
        scores = model.scores(block, finite["q"], finite["k"])
        self.weights, self.top = softmax(scores, model.padding)
        self.cut = {role: model.cut(each, role) for role, each in finite.items()}
        weights = model.cut(self.weights, "p")
        self.values = result_of(block.case, weights, self.cut) * (1 - model.shrink)
        if model.flushes:
            self.values.masked_fill_(self.values.abs() < FP32.smallest_normal, 0)


def _errors(model: Model, block: Block) -> tuple[Tensor, Tensor, Tensor]:
    case, computed = block.case, _Pass(block, model)
    weights, given, values = computed.weights.add_(_LEAST_WEIGHT), computed.cut, computed.values
    unit, tiny = model.unit(case), _underflow(block, model)
    squares = weights * weights
    # For each query: the error of a score, which is a relative error of its weight.
    top = computed.top.nan_to_num(0, 0, 0).abs()
    reach = _norms(given["q"]) * weights.bmm(_norms(given["k"])) * abs(case.factor)
    in_scores = _SCORE_UNIT * (reach + top + 1)
    if model.rounded or model.tf32:  # a replay misses where an fp32 error tips a rounding
        in_scores += unit * (top + 1) / 2
    in_terms = unit**2 / 3 + _sum_unit(block, model) ** 2 + 2 * in_scores**2  # squared
    if case.dtype == FP32:  # in 16 bits, the rounding of P is far larger
        sizes = _UNCANCELLED * top - weights.log()
        in_terms = in_terms + 2 * _in_own_scores(block, given, sizes) ** 2

    if case.grad == "v":
        g = given["g"]
        variance = squares.mul_(in_terms).mT.bmm(g**2) + _underflown(weights.mT, g, tiny)
        variance += unit**2 * _squares_by_head(block, weights, g)
        drift = weights.mT.bmm((in_scores + unit * _coherence(g) / 2) * g)
        return _set_aside(block, computed, values, variance, drift)

    v = given["v"]
    output = weights.bmm(v) if case.grad else values
    variance = squares.mul_(in_terms).bmm(v**2) + _underflown(weights, v, tiny)
    # Equal keys share a rounding error, and what they sum to may cancel in some columns.
    typical = (output**2).mean(-1, keepdim=True).sqrt()
    drift = (unit / 2 + in_scores) * torch.minimum(weights.bmm(v.abs()), typical)
    drift += in_scores * output.abs()
    if not case.grad:
        return _set_aside(block, computed, values, variance, drift)

    g, scale = given["g"], abs(case.factor)
    by_weight, total = g.bmm(v.mT), (g * output).sum(-1, keepdim=True)  # dP and D
    in_output = variance + drift**2 + (unit * output) ** 2 + tiny**2
    in_total = ((g**2 * in_output).sum(-1, keepdim=True) + (unit * total) ** 2).sqrt()
    slopes = by_weight - total
    underflown = weights.clamp(max=tiny).mul_(slopes).abs_()  # dS may come from the rounded P
    slopes.mul_(weights)
    by_head = _squares_by_head(block, slopes, given["q"]) if case.grad == "k" else 0
    slopes.abs_()
    overflows = slopes.amax(-1, keepdim=True) * max(scale, 1) > model.format(case).largest
    # Autograd rounds dP too. A kernel may round dS before the scale, or after it.
    noise = (in_terms.sqrt() * slopes).add_(slopes.clamp_(max=tiny / min(scale or 1, 1)))
    noise += underflown
    in_product = unit / 2 + _TRUNCATION * v.shape[-1]
    noise += weights * (in_product * by_weight.abs_() + _SCORE_UNIT * _norms(g) * _norms(v).mT)
    if case.grad == "q":
        k = given["k"]
        variance = (noise**2).bmm(k**2) + (_coherence(v).clamp(min=_SHARED) * noise.bmm(k)) ** 2
        drift = 2 * in_total * weights.bmm(k)  # a whole row shares it, so its tail counts
    else:
        q = given["q"]
        noise.addcmul_(weights, in_total, value=2)
        variance, drift = (noise**2).mT.bmm(q**2), noise.mT.bmm(q) * _coherence(g) / 2
        variance += unit**2 * by_head
    return _set_aside(block, computed, values, scale**2 * variance, scale * drift, overflows)


def _in_own_scores(block: Block, given: dict[str, Tensor], sizes: Tensor) -> Tensor:
    """The errors of scores of these sizes. A result may consist of tiny weights alone.

    That is so for an unlikely key's gradient, and where the likely keys' values are zero.
    """
    reach = _norms(given["q"]) * (_SCORE_UNIT * abs(block.case.factor)) * _norms(given["k"]).mT
    return reach.add_(sizes, alpha=_SCORE_UNIT + _TRUNCATION * block.case.k)


def _set_aside(
    block: Block,
    computed: _Pass,
    values: Tensor,
    variance: Tensor,
    drift: Tensor,
    overflows: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives an infinite variance to what healthy kernels differ on, and NaN to what must be so."""
    given, unjudged = computed.given, ~computed.top.isfinite()
    if block.by_keys:  # a query with no gradient adds nothing, whichever keys it is taken to see
        unjudged &= given["g"].any(-1, keepdim=True)
    if overflows is not None:
        unjudged |= overflows
    if not sum(each.sum() for each in given.values()).isfinite():  # type: ignore[union-attr]
        odd = {role: ~each.isfinite().all(-1, keepdim=True) for role, each in given.items()}
        in_keys = (odd["k"] | odd["v"]).mT
        if block.case.grad:
            unjudged |= odd["q"] | odd["g"] | in_keys.any(-1, keepdim=True)
        else:
            seen = block.masked(torch.zeros_like(computed.weights)).isfinite()
            infinite_keys = given["k"].isinf().any(-1)[:, None]
            unjudged |= (in_keys & ~seen | infinite_keys).any(-1, keepdim=True)
            unjudged |= given["q"].isinf().any(-1, keepdim=True)
            spoilt = seen.double().bmm((odd["k"] | ~given["v"].isfinite()).double()) > 0
            values = values.masked_fill(spoilt | odd["q"], math.nan)
    unjudged = unjudged.any(1, keepdim=True) if block.by_keys else unjudged
    return values, variance.masked_fill_(unjudged, math.inf), drift


def _sum_unit(block: Block, model: Model) -> float:
    """The error of the result's long sum, as a share of its size."""
    case = block.case
    terms = case.m * case.group if block.by_keys else case.n
    if model.sum_steps:
        return model.unit(case) * math.sqrt(terms / model.sum_steps) / 2
    return _TRUNCATION * (terms + 16)


def _underflow(block: Block, model: Model) -> float:
    """The error of a value near zero. Below fp32's normal range, a kernel may flush."""
    format = model.format(block.case)
    return format.smallest_subnormal / 2 if format == FP16 else format.smallest_normal


def _underflown(weights: Tensor, values: Tensor, tiny: float) -> Tensor:
    """The variance that the underflow of weights may add to their product with these values."""
    lost = weights.clamp(max=tiny).sum(-1, keepdim=True)
    squares, mean = (values**2).mean(1, keepdim=True), values.mean(1, keepdim=True)
    return lost * tiny * squares + (lost * mean) ** 2


def _squares_by_head(block: Block, left: Tensor, right: Tensor) -> Tensor | int:
    """Of the terms of left^T right that the heads of a group add. Each may be rounded first."""
    if (group := block.case.group) == 1:
        return 0
    by_head = left.unflatten(1, (group, -1)).mT @ right.unflatten(1, (group, -1))
    squares: Tensor = by_head.square_().sum(1)
    return squares


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return norms


def _coherence(rows: Tensor) -> Tensor:
    """Near 0 for independent rows, and 1 for equal ones, whose errors are equal too."""
    size = (rows**2).sum(-1, keepdim=True).mean(1, keepdim=True).sqrt()
    return (_norms(rows.mean(1, keepdim=True)) / size).nan_to_num(0)

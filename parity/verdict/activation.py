"""Takes the activation off a result, so that the rules can judge the sums beneath it.

An activation's input is its *argument*. Where the activation is steep, the result tells what the
argument was. Where it is flat, the element is *hidden*, and is only checked against a range.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from parity.core.formats import FP32, FP64, Format
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.numerics.activations import activate
from parity.numerics.product import Product
from parity.numerics.reference import ExactBlock, reference, widen
from parity.numerics.rounding import round_once
from parity.verdict.flushing import flush
from parity.verdict.rounding import CURVED_TO
from parity.verdict.rules import elements
from parity.verdict.scan import term_sizes

_STEEP_FROM = {"relu": 0.0, "gelu": -0.3, "gelu_tanh": -0.3}
_LEAST_SLOPE = 1 / 4  # from there on
_LOWEST_AT = -0.752  # the argument for which GELU is least, in both forms
_STRAIGHT_FROM = 9.0  # GELU then changes nothing, even in fp64
_CAREFUL = 8  # unit roundoffs of the argument, by which a careful GELU may err
# The bits that a rough one keeps, by accumulator. cuBLAS's keeps 18 in fp32, and 32 in fp64.
_ROUGH_BITS = {FP32: 17, FP64: 31}
_NEWTON_STEPS = 8
_ODDS = 10  # e^10 is over 20,000 to 1: needed to prefer a form that was not asked for
_FEW = 2**14  # elements; in more, enough lie where the two forms of GELU differ for a cheaper test
_NOISE_LEVELS = 24  # each is twice the last, from that of healthy sums up to a sum's whole size
_FLAT = 2.0**-12  # a smaller slope counts as this, since the curve bends within the sum's error
_LOOSE = 1 / 8  # of a sum's size; no named loss errs by more
_MIN_TO_SHOW_LOSS = 16  # elements
_FAR = 1e300  # stands for infinity, whose GELU may be NaN
_OTHER_GELU = {"gelu": ("gelu_tanh", "tanh", "erf"), "gelu_tanh": ("gelu", "erf", "tanh")}


class Form(NamedTuple):
    """A function that a backend may have applied, and the loss that it would be."""

    name: str
    error: float = 0.0  # the most by which it is evaluated wrongly, as a share of the argument
    detail: Detail = NO_DETAIL

    @property
    def doubt(self) -> float:
        """What that does to an argument that is read from the result."""
        return self.error / _LEAST_SLOPE


def _forms_of(product: Product) -> list[Form]:
    """The one that was asked for comes first."""
    name, accumulator = product.activation, product.arithmetic.accumulator
    if name not in _OTHER_GELU:
        return [Form(name)]
    other, used, asked = _OTHER_GELU[name]
    rough = 2.0 ** -_ROUGH_BITS[accumulator]
    text = f"the {used} form was used in place of the {asked} form"
    in_other = Form(other, rough, Detail(Label.OTHER_GELU, text))
    if product.narrow_output:  # it keeps fewer bits than a rough GELU does
        return [Form(name, rough), in_other]
    text = f"it was evaluated to only {_ROUGH_BITS[accumulator]} bits or a few more"
    roughly = Form(name, rough, Detail(Label.APPROXIMATE_GELU, text))
    return [Form(name, _CAREFUL * accumulator.unit_roundoff), roughly, in_other]


@dataclass(slots=True)
class Undone:
    """One result, if this form was applied to it. `add` fills it in, block by block."""

    form: Form
    result: torch.Tensor
    argument: torch.Tensor  # in the output format; a hidden element has the true one
    hidden: torch.Tensor
    past_rounding: torch.Tensor  # hidden elements that full-width sums cannot give
    past_any_loss: torch.Tensor
    surprise: float = 0.0  # minus the logarithm of the result's chance, up to a constant
    surprise_by_noise: torch.Tensor | float = 0.0  # the same, for each level of noise in the sums

    @staticmethod
    def of(form: Form, result: torch.Tensor) -> "Undone":
        hidden, past_rounding, past_any_loss = result.new_empty(3, *result.shape, dtype=torch.bool)
        return Undone(form, result, torch.empty_like(result), hidden, past_rounding, past_any_loss)

    def add(self, block: ExactBlock, doubts: tuple[torch.Tensor, torch.Tensor]) -> None:
        name, format, truth = self.form.name, block.source.out_dtype, block.argument
        result, expected = self.result[block.part].double(), activate(name, truth)
        finite = result.isfinite() & truth.isfinite()
        edge = truth.new_tensor(_STEEP_FROM[name])
        steep = (truth > edge) & (result > activate(name, edge))
        hidden = finite & ~steep
        slack = _slack(result, truth, self.form.error, block.source)

        argument = result
        if name != "relu":
            distance, curved = (result - expected).abs(), result < _STRAIGHT_FROM
            argument = torch.where(curved, truth, result)
            moved = finite & steep & curved & (distance > slack)
            argument[moved] = _argument_of(name, result[moved], truth[moved], format)
            # A GELU may flush. What only that excuses would seem exact, and refute a real loss.
            flushable = block.source.arithmetic.accumulator.smallest_normal
            hidden |= finite & (distance <= slack) & (distance > slack - flushable)
            # The argument may have been stored in the output format first.
            unfused = activate(name, round_once(truth, format).double())
            nearer = torch.fmin(distance, (result - unfused).abs())
            widest = _slack(result, truth, _forms_of(block.source)[-1].error, block.source)
            self.surprise += float((nearer / widest)[finite].clamp_(min=1).log().sum())
            if self.result.numel() <= _FEW:
                self.surprise_by_noise += _surprise_by_noise(name, block, result, widest)
        # Infinities and NaN pass through for the scan to judge, unless they are as they should be.
        right = round_once(expected, format).double()
        same = (result == right) | (result.isnan() & right.isnan())
        argument = torch.where(finite, argument, result)
        if name != "relu":  # a sum that overflowed downwards has NaN for its GELU
            argument.masked_fill_(result.isnan() & truth.isfinite(), -math.inf)
        self.argument[block.part] = round_once(
            torch.where(hidden | (same & ~finite), truth, argument), format
        )
        self.hidden[block.part] = hidden
        for marks, doubt in zip((self.past_rounding, self.past_any_loss), doubts, strict=True):
            lowest, highest = _range_of(name, truth, doubt)
            outside = (result < lowest - slack) | (result > highest + slack)
            marks[block.part] = (hidden & outside) | (result == -math.inf) & ~same

    def lead_over(self, other: "Undone") -> float:
        """How much less surprising the result is under this form, by the keener of two tests."""
        own, rival = (float(torch.as_tensor(x.surprise_by_noise).min()) for x in (self, other))
        return max(other.surprise - self.surprise, rival - own)

    def with_form(self, beneath: Detail) -> Detail:
        """The finding on the sums, together with the loss that this form is."""
        own = self.form.detail
        if own and beneath.verdict == "reduced":
            return both_losses(beneath, own)
        return own or beneath

    def stray(self, beneath: Detail) -> Detail | None:
        """The fault in the hidden elements, if any. `beneath` is the finding on the others."""
        if count := int(self._strays(beneath).sum()):
            return Detail(Label.LARGE_ERRORS, f"the activation is off in {elements(count)}")
        return None

    def worst(self, truth: torch.Tensor, beneath: Detail) -> tuple[int, int, int]:
        """The element that best shows a stray, or else the form: large sums would drown both."""
        strays = self._strays(beneath)
        telling = strays if strays.any() else truth < CURVED_TO
        rounding = truth.abs() * torch.finfo(truth.dtype).eps
        errors = ((self.result - truth).abs() - rounding).nan_to_num(0)
        flat = errors.masked_fill_(~telling, -math.inf).argmax()
        matrix, row, column = map(int, torch.unravel_index(flat, truth.shape))
        return matrix, row, column

    def _strays(self, beneath: Detail) -> torch.Tensor:
        # With too few others, a named loss could not have been recognised.
        lossy = beneath.verdict == "reduced" or int((~self.hidden).sum()) < _MIN_TO_SHOW_LOSS
        return self.past_any_loss if lossy else self.past_rounding


def both_losses(in_sums: Detail, in_activation: Detail) -> Detail:
    return Detail(in_sums.label, f"{in_sums.text}; also {in_activation}")


def undo(
    product: Product, results: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, list[list[Undone]]]:
    """The reference, and each result under each form that it may have had, the likeliest first."""
    undone = [[Undone.of(form, each) for form in _forms_of(product)] for each in results]

    def add(block: ExactBlock) -> None:
        doubts = _doubts_of(block)
        for each in itertools.chain(*undone):
            each.add(block, doubts)

    truth = reference(product, add)
    for forms in undone:
        if forms[-1].lead_over(forms[0]) > _ODDS:
            forms.insert(0, forms.pop())
    return truth, undone


def _surprise_by_noise(
    name: str, block: ExactBlock, result: torch.Tensor, slack: torch.Tensor
) -> torch.Tensor:
    """As `Sample.surprise`, but the noise is in the arguments, and has each size in turn.

    The steep elements show how small that noise is. One element in GELU's tail that needs far
    more of it is then enough to tell the two forms apart.
    """
    product, truth = block.source, block.argument
    slope = _slope(truth.clamp(-_STRAIGHT_FROM, _STRAIGHT_FROM)).abs().clamp_(min=_FLAT)

    def needed(argument: torch.Tensor) -> torch.Tensor:
        return ((result - activate(name, argument)).abs() - slack).clamp_(min=0) / slope

    # The argument may have been stored in the output format first, on either side of the truth.
    gaps, half_step = needed(truth), _half_step(truth, product.out_dtype)
    below = (truth / (2 * half_step)).floor() * (2 * half_step)
    for stored in (below, below + 2 * half_step):
        gaps = torch.fmin(gaps, ((truth - stored).abs() - half_step).clamp_(min=0) + needed(stored))
    size = torch.maximum(term_sizes(block.wide, product.dtype).spread, truth.abs())
    usable = gaps.isfinite() & (size > 0)
    healthy = product.arithmetic.accumulator.unit_roundoff * math.sqrt(product.k + 1)
    levels = healthy * 2.0 ** torch.arange(_NOISE_LEVELS).to(size)
    noise = levels[:, None] * size[usable]
    each = (noise * (slope / slack)[usable]).log1p() + gaps[usable] / noise
    # Repeated rows and columns repeat their errors, which is no further evidence.
    _, owners, repeats = truth[usable].unique(return_inverse=True, return_counts=True)
    surprises: torch.Tensor = (each / repeats[owners]).sum(1)
    return surprises


def _doubts_of(block: ExactBlock) -> tuple[torch.Tensor, torch.Tensor]:
    """How far from the truth each argument may be: by rounding, and by any named loss."""
    product, wide, size = block.source, block.wide, block.argument.abs()
    arithmetic, format = product.arithmetic, product.out_dtype
    magnitude, spread, _, _ = term_sizes(wide, product.dtype)
    addend = torch.zeros_like(size) if wide.c is None else wide.c * wide.beta
    sums, magnitude = (block.argument - addend).abs(), magnitude + addend.abs()
    # As in the scan: a random walk, a tensor core's drift, and the cuts in FP8 steps.
    walk, drift = (2 * math.sqrt(wide.k) + 8) * magnitude, wide.k / 2 * sums
    rounding = arithmetic.accumulator.unit_roundoff * (walk + drift)
    rounding += arithmetic.step_unit * (8 * spread + 64 * sums) + format.smallest_normal
    if product.narrow_output:  # the product, the addend and their sum may each have been stored
        rounding += format.unit_roundoff * (
            2 * sums + addend.abs() + size + 3 * spread * (wide.alpha != 1)
        )
    may_overflow = (magnitude >= arithmetic.accumulator.largest) | (sums >= format.largest)
    rounding.masked_fill_(may_overflow, math.inf)
    flushed = magnitude - term_sizes(widen(flush(product)), product.dtype).magnitude - addend.abs()
    flushed += wide.k * arithmetic.accumulator.smallest_normal + 2 * format.smallest_normal
    merged = 4 * format.unit_roundoff * magnitude  # a slice may be far larger than its sum
    return rounding, rounding + flushed + merged + _LOOSE * torch.maximum(spread, sums)


def _half_step(values: torch.Tensor, format: Format) -> torch.Tensor:
    powers = (values.view(torch.int64) & (0x7FF << 52)).view(torch.float64)
    return powers.clamp_(min=format.smallest_normal) * format.unit_roundoff


def _slack(
    result: torch.Tensor, argument: torch.Tensor, error: float, product: Product
) -> torch.Tensor:
    """How far a result may be from the activation of the true argument."""
    half_step, accumulator = _half_step(result, product.out_dtype), product.arithmetic.accumulator
    if not error:
        return half_step
    size = argument.abs()
    careful = _CAREFUL * accumulator.unit_roundoff * size + accumulator.smallest_normal
    return half_step + torch.maximum(careful, error * size * (size < CURVED_TO))


def _argument_of(
    name: str, result: torch.Tensor, truth: torch.Tensor, format: Format
) -> torch.Tensor:
    """Many arguments give one result. If one of them rounds as the truth does, it is the truth."""
    half_step = _half_step(result, format)
    nearest = _invert(name, activate(name, truth).clamp(result - half_step, result + half_step))
    is_true = round_once(nearest, format) == round_once(truth, format)
    return torch.where(is_true, truth, _invert(name, result))


def _invert(name: str, target: torch.Tensor) -> torch.Tensor:
    """By Newton's method, on the steep side of GELU."""
    argument = torch.minimum(2 * target, target + 0.17)  # GELU is x / 2 near 0, and then nearly x
    for _ in range(_NEWTON_STEPS):
        argument = argument - (activate(name, argument) - target) / _slope(argument)
    return argument


def _slope(argument: torch.Tensor) -> torch.Tensor:
    """Of GELU. Its two forms have nearly the same."""
    density = torch.exp(argument.square() / -2) / math.sqrt(2 * math.pi)
    slope: torch.Tensor = torch.special.ndtr(argument) + argument * density
    return slope


def _range_of(
    name: str, argument: torch.Tensor, doubt: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The least and the greatest result for any argument this near."""
    low, high = (argument - doubt).clamp_(min=-_FAR), (argument + doubt).clamp_(max=_FAR)
    lowest = activate(name, torch.full_like(argument, _LOWEST_AT).clamp_(low, high))
    return lowest, torch.maximum(activate(name, low), activate(name, high))

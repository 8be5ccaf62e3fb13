"""The forms of an activation, and the arguments that give a result under each."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from parity.core.formats import FP32, FP64
from parity.core.labels import Detail, Label
from parity.numerics.activations import activate
from parity.numerics.product import Product
from parity.numerics.reference import ExactBlock, reference
from parity.numerics.rounding import round_once
from parity.verdict.models import Activation
from parity.verdict.sample import Array, Sample
from parity.verdict.scan import term_sizes

_STEEP_FROM = {"relu": 0.0, "gelu": -0.3, "gelu_tanh": -0.3}  # below, a lost term may not show
_LOWEST_AT = -0.752  # the argument for which GELU is least, in both forms
_CURVED_TO = 6.5  # further from zero, even a rough GELU gives just x or 0
_STRAIGHT_FROM = 9.0  # and from here the true one does, even in fp64
_CAREFUL = 8  # unit roundoffs of the argument, by which a careful GELU may err
# The bits that a rough one keeps, by accumulator. cuBLAS's keeps 18 in fp32, and 32 in fp64.
_ROUGH_BITS = {FP32: 17, FP64: 31}
_ROUNDINGS = 2.25  # unit roundoffs, for a stored argument and for the result
_OTHER_GELU = {"gelu": ("gelu_tanh", "tanh", "erf"), "gelu_tanh": ("gelu", "erf", "tanh")}


def asked_form(sample: Sample) -> Activation:
    """A 16-bit output keeps fewer bits than a rough GELU does, so there it is no loss."""
    rough = 2.0 ** -_ROUGH_BITS[sample.accumulator]
    return Activation(name=sample.product.activation, error=rough * sample.product.narrow_output)


def activation_rows(sample: Sample, tolerance: Array) -> Iterator[Activation]:
    if (name := sample.product.activation) not in _OTHER_GELU:
        return
    bits = _ROUGH_BITS[sample.accumulator]
    rough, charge = 2.0**-bits, 0.0
    if not sample.product.narrow_output:
        # A wider allowance spreads the result's chance over more values.
        wide, narrow = (sample.scaled(_slack(sample, each)) + tolerance for each in (rough, 0))
        charge = float(sample.weights @ np.log(wide / narrow))
        detail = Detail(Label.APPROXIMATE_GELU, f"it kept only {bits} bits or a few more")
        yield Activation(detail=detail, usual=True, choices=charge, name=name, error=rough)
    other, used, asked = _OTHER_GELU[name]
    detail = Detail(Label.OTHER_GELU, f"the {used} form was used in place of the {asked} form")
    yield Activation(detail=detail, usual=True, name=other)
    yield Activation(detail=detail, usual=True, choices=charge, name=other, error=rough)


def _slack(sample: Sample, error: float) -> Array:
    size, accumulator = np.abs(sample.truth), sample.accumulator
    careful = _CAREFUL * accumulator.unit_roundoff * size + accumulator.smallest_normal
    slack: Array = np.maximum(careful, error * size * (size < _CURVED_TO * sample.shrink))
    return slack


def arguments_of(sample: Sample, form: Activation, low: Array, high: Array) -> tuple[Array, Array]:
    """The range of arguments whose activation lies in this range, on the truth's side of a dip."""
    if form.name == "relu":
        # No argument gives a negative result, so its range comes out empty.
        return np.where(high < 0, -high, np.where(low <= 0, -np.inf, low)), high
    slack = _slack(sample, form.error) * (low <= high)
    low, high = low - slack, high + slack
    curved = np.flatnonzero(low < _STRAIGHT_FROM * sample.shrink)
    table = np.array([low, high, sample.truth])[:, curved] / sample.shrink
    targets, truth = table[:2], table[2]
    rising = np.where(targets < _STRAIGHT_FROM, _invert(form.name, targets, 1), targets)
    falling = np.where(targets < 0, _invert(form.name, targets, -1), -np.inf)[::-1]
    lowest = float(activate(form.name, torch.tensor(_LOWEST_AT, dtype=torch.float64)))
    in_dip = targets[0] <= lowest
    on_left = (targets[0] < 0) & (truth - falling[1] < rising[0] - truth)
    below_dip = np.maximum(lowest - targets[1], 0)
    low[curved] = np.where(on_left | in_dip, falling[0], rising[0]) + below_dip
    high[curved] = np.where(on_left & ~in_dip, falling[1], rising[1]) - below_dip
    low[curved] *= sample.shrink
    high[curved] *= sample.shrink
    return low, high


def _invert(name: str, targets: Array, side: int) -> Array:
    """By bisection of the bits, to the right of GELU's dip (1) or to its left (-1)."""
    goal, ends = torch.from_numpy(targets), (_LOWEST_AT, side * _STRAIGHT_FROM)
    near, far = (_in_order(torch.full_like(goal, x).view(torch.int64)) for x in ends)
    for _ in range(64):
        middle = near // 2 + far // 2 + (near & far & 1)
        is_past = activate(name, _in_order(middle).view(torch.float64)) > goal
        near, far = torch.where(is_past, near, middle), torch.where(is_past, middle, far)
    return _in_order(near).view(torch.float64).numpy()


def _in_order(bits: torch.Tensor) -> torch.Tensor:
    """Between fp64's bits and integers that rise as the numbers do. It is its own inverse."""
    return bits ^ (bits >> 63 & 2**63 - 1)


def unactivated(product: Product, result: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """A stand-in for the result before its activation, and where that is flat.

    The stand-in is the true argument plus the result's error, less its own roundings. No slope is
    much over 1, so the scan finds no more error in it than the sums had.
    """
    stand_in, flat = torch.empty_like(result), torch.empty_like(result, dtype=torch.bool)

    accumulator = product.arithmetic.accumulator
    share = _ROUNDINGS * product.out_dtype.unit_roundoff
    share += _CAREFUL * accumulator.unit_roundoff * (product.activation != "relu")

    def add(block: ExactBlock) -> None:
        given, right, argument = result[block.part].double(), block.rounded.double(), block.argument
        errors, roundings = given - block.value, share * argument.abs()
        values = argument + errors - errors.clamp(-roundings, roundings)
        # NaN and infinity pass through for the scan to judge, unless they are as they should be.
        values = torch.where(values.isfinite(), values, given)
        if product.activation != "relu":  # a sum that overflowed downwards has NaN for its GELU
            values.masked_fill_(given.isnan() & argument.isfinite(), -math.inf)
        else:  # and 0 for its ReLU
            magnitude = term_sizes(block.wide, product.dtype).magnitude
            may_overflow = magnitude - argument >= 2 * accumulator.largest
            values.masked_fill_(may_overflow & (given == 0), -math.inf)
        is_right = (given == right) | (given.isnan() & right.isnan())
        stand_in[block.part] = round_once(
            torch.where(is_right, argument, values), product.out_dtype
        )
        flat[block.part] = argument <= _STEEP_FROM[product.activation]

    reference(product, add)
    return stand_in, flat

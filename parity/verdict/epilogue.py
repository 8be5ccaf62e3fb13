"""The rows for all that follows the sum, and the reading of a result backwards through them."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from parity.core.formats import FP32, Format
from parity.core.labels import Detail, Label
from parity.numerics.activations import activate
from parity.verdict.activation import arguments_of
from parity.verdict.fp8_result import cell_of
from parity.verdict.models import (
    FLUSHED,
    NARROWED,
    ROUNDED_TWICE,
    WIPED_OUT,
    Model,
    Output,
    Scalars,
    Stores,
)
from parity.verdict.sample import Array, Sample, round_to, step_of

_WIDE_ROUNDINGS = 6  # unit roundoffs by which an epilogue, and its reading, may err at full width


class Reading(NamedTuple):
    """For each element, the values of alpha * a @ b that give the result."""

    low: Array
    high: Array  # below `low` where there are none


def read(sample: Sample, model: Model, activated: Reading) -> Reading:
    """`activated` is the reading of the model's output and activation."""
    stores, (low, high) = model.stores, activated
    alpha = model.scalars.alpha or sample.alpha
    addend = sample.addend if model.scalars.addend is None else model.scalars.addend
    addend = addend + model.fault.addend

    def unstored(place: str, low: Array, high: Array, other: Array | float = 0.0) -> Reading:
        if not stores.format or place not in stores.after:
            return Reading(low, high)
        size = np.minimum(np.abs(low), np.abs(high)) + np.abs(other)
        slack = np.nan_to_num(_WIDE_ROUNDINGS * sample.accumulator.unit_roundoff * size, posinf=0)
        return _before_rounding(low - slack, high + slack, stores.format)

    low, high = unstored("addend", low, high)
    low, high = unstored("alpha", low - addend, high - addend, addend)
    low, high = unstored("sum", *_times(low, high, 1 / alpha), addend / alpha)
    return _times(low, high, sample.alpha)


def read_output(sample: Sample, model: Model) -> Reading:
    format, mode, result = model.output.format or sample.format, model.output.mode, sample.result
    if fp8 := sample.product.quantised_to:
        cell = cell_of(torch.from_numpy(result), sample.product.scale_out, fp8)
        return Reading(*(end.numpy() for end in cell))
    low, high = _before_rounding(result, result, format)
    if mode == "stochastic":
        low, high = 2 * low - result, 2 * high - result
    elif mode == "truncated":
        low = np.where(result > 0, result, 2 * low - result)
        high = np.where(result < 0, result, 2 * high - result)
    elif mode == "flushed":
        # The range of a subnormal result comes out empty.
        edge = np.where(result == 0, format.smallest_normal, -format.smallest_normal)
        small = np.abs(result) < format.smallest_normal
        low, high = np.where(small, -edge, low), np.where(small, edge, high)
    if model.activation.name:
        low, high = arguments_of(sample, model.activation, low, high)
    return Reading(low, high)


def _times(low: Array, high: Array, factor: float) -> Reading:
    ends = low * factor, high * factor
    return Reading(*(ends if factor > 0 else ends[::-1]))


def _before_rounding(low: Array, high: Array, format: Format) -> Reading:
    """The values that round to a number of the format in this range."""

    def lowest(bound: Array) -> Array:
        steps = step_of(bound, format)
        first = np.ceil(bound / steps) * steps
        below = step_of(np.nextafter(first, -np.inf), format)  # it halves at a power of two
        return np.where(np.isfinite(bound), first - below / 2, bound)

    least, most = lowest(low), -lowest(-high)
    # With no number in the range, the two ends meet at the tie between its neighbours.
    missed = np.where(least < most, 0, step_of(low, format) / 2) * (format.precision < 53)
    return Reading(least + missed, most - missed)


def narrower_formats(sample: Sample, values: Array) -> list[Format]:
    """Those with fewer bits than the result has, whose range holds these values."""

    def holds(format: Format) -> bool:
        lost = sample.rms(sample.scaled(round_to(values, format) - values))
        return lost <= WIPED_OUT * sample.rms(sample.scaled(values))

    return [x for x in NARROWED if x.precision < sample.format.precision and holds(x)]


def output_rows(sample: Sample, _: object) -> Iterator[Output]:
    for format in narrower_formats(sample, sample.truth):
        detail = Detail(Label.NARROW_SUMS, f"the result was rounded to {format}")
        if np.array_equal(round_to(sample.result, format), sample.result):
            yield Output(detail=detail, usual=True, format=format)
    if sample.truth[np.abs(sample.truth) < sample.format.smallest_normal].any():
        yield Output(detail=FLUSHED, usual=True, mode="flushed")
    if sample.product.narrow_output:
        detail = Detail(Label.TRUNCATED_OUTPUT, "it was rounded toward zero, not to nearest")
        yield Output(detail=detail, mode="truncated")
        detail = Detail(Label.STOCHASTIC_ROUNDING, "the output was rounded up or down at random")
        truth = activate(sample.product.activation, torch.from_numpy(sample.truth)).numpy()
        chances = 1 - np.abs(sample.result - truth) / step_of(truth, sample.format)
        choices = -sample.weights @ np.log(chances.clip(sample.format.unit_roundoff))
        yield Output(detail=detail, mode="stochastic", choices=choices)


def store_rows(sample: Sample, _: object) -> Iterator[Stores]:
    """A framework may scale, add and activate in calls of their own, each with a narrow output."""
    has_addend = sample.product.c is not None
    present = sample.alpha != 1, has_addend, bool(sample.product.activation)
    places = list(itertools.compress(("sum", "alpha", "addend"), present))
    subsets = [x for size in (1, 2, 3) for x in itertools.combinations(places, size)]
    if sample.product.narrow_output:
        yield from (Stores(detail=ROUNDED_TWICE, format=sample.format, after=x) for x in subsets)
        return
    for format in narrower_formats(sample, sample.sums) if subsets else ():
        detail = Detail(Label.NARROW_SUMS, f"the product was rounded to {format}")
        yield from (Stores(detail=detail, usual=True, format=format, after=x) for x in subsets)


def scalar_rows(sample: Sample, _: object) -> Iterator[Scalars]:
    alpha, beta = sample.alpha, sample.product.beta if sample.product.c is not None else 1.0
    c = sample.addend / beta
    if sample.product.narrow_output and beta != 1:
        scaled = c.astype(np.float32) * np.float32(beta)  # its own rounding decides many ties
        yield Scalars(detail=ROUNDED_TWICE, addend=round_to(scaled.astype(float), sample.format))
    for format in (x for x in NARROWED if x.precision < sample.accumulator.precision):
        detail = Detail(Label.NARROWED_SCALAR, f"alpha or beta was rounded to {format}")
        narrow = round_to(np.array([alpha, beta], float), format).tolist()
        for pair in dict.fromkeys(itertools.product(*zip(narrow, (alpha, beta), strict=True))):
            if pair != (alpha, beta) and all(pair):
                yield Scalars(detail=detail, alpha=pair[0], addend=c * pair[1])
    for format in narrower_formats(sample, sample.addend) if c.any() else ():
        detail = Detail(NARROWED[format], f"the addend kept {format.precision} bits")
        yield Scalars(detail=detail, addend=round_to(round_to(c, FP32), format) * beta)


def second_rounding(sample: Sample, format: Format) -> Array:
    """The most that stores in this format can add to each sum, in units of its scale."""
    parts = 2 * np.abs(sample.sums) + np.abs(sample.addend)
    if abs(sample.alpha) != 1:  # or alpha scales an operand, and so every term is rounded
        parts += np.minimum(sample.magnitude, 3 * sample.spread)
    subnormal = format.smallest_subnormal * (1 + abs(sample.alpha))
    return sample.scaled(format.unit_roundoff * parts + subnormal)

"""Rules for narrow partial sums that no replay gives bit for bit, as when the cut is unknown.

The running sums of each element say how large an error a merge makes in that element. The result's
errors must have that size, and must vary from element to element as it does.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from parity.core.formats import BF16, FP16, Format
from parity.core.labels import Detail, Label
from parity.verdict.merges import MOST_SLICES
from parity.verdict.rounding import Inquiry, tensor_core_truncation
from parity.verdict.sample import Array, Indices, Sample, rms, round_to, step_of
from parity.verdict.scan import MIN_FOR_STATISTICS

_TERMS = 2**23  # the most that are held at once
_FEWEST_ELEMENTS, _MOST_ELEMENTS, _WORST = 128, 512, 16
_POINTS = 512  # along K; the running sum changes little between them
_SLICE_RATIO = 1.5  # from one count of slices to the next; errors grow as its root
_OUTLIER = 6  # standard deviations; passed once in 500 million elements
_LEAST_SHARE, _MOST_SHARE = 0.3, 2.0  # of the predicted squared error
_MILD_SLICES = 8  # their errors are about one step of the output, so they excuse little
_SPARE_BITS = 4  # that the sum of a few narrow slices has, beyond the format's own
_EXACT_MARGIN = 0.2  # how much larger the share of exact elements may be than predicted
_RESULTS_PER_SUM = 8  # tiles may cut K in a few ways, and each gives equal sums one result
_SIGMAS = 5
_IN_STEP = 0.1  # the share of the squared error that may follow the sums themselves
_SWAMPED = 0.25  # errors this large beside the truth would hide any other result as well
_GROSS = 1 / 40  # of the truth; a merge errs so much only in sums that cancel
_PATHS_DIFFER = 0.05  # of the scale, between the quartiles; for normal terms it is 0.3
_RIVAL_ODDS = 8  # e^8 is 3,000 to 1


class _Model(NamedTuple):
    """The errors that one kind of merge makes in each element, in units of its scale."""

    slices: int
    variance: Array
    worst: Array  # if every rounding errs the same way
    follows_path: bool  # the running total is rounded, so errors grow where it is far from zero


def merge_of_this_size(inquiry: Inquiry) -> Detail | None:
    """Rule: the errors have the size and the pattern of some merge of these sums."""
    sample, plain = inquiry.sample, inquiry.plain
    formats = [sample.format] if sample.narrow_output else _coarse_formats(sample)
    if sample.wide.k < 2 or not formats or not (inquiry.probed or _looks_random(inquiry)):
        return None
    if _scatters_in_one_place(inquiry) or _needs_a_replay(inquiry):
        return None
    even = sample.evenly(min(max(_TERMS // sample.wide.k, _FEWEST_ELEMENTS), _MOST_ELEMENTS))
    elements = np.concatenate([even, np.argsort(-plain.gaps)[:_WORST]])
    running = sample.running_sums(elements)
    for format in formats:
        if (plain.gaps[elements] > _most_by_terms(inquiry, elements, running, format)).any():
            continue
        for model in _models(inquiry, elements, running, format):
            if _has_size(inquiry, model, elements, even) and _has_pattern(inquiry, model, even):
                bits = -math.log2(max(plain.noise, sample.unit))
                text = f"about {bits:.0f} bits were kept, as by partial sums in {format}"
                return Detail(Label.NARROW_SUMS, text)
    return None


def _scatters_in_one_place(inquiry: Inquiry) -> bool:
    """Equal sums get many results only from additions in any order, which leave few exact."""
    sample = inquiry.sample
    sums = len(np.unique(sample.ramp + sample.addend))
    many = len(np.unique(sample.result)) > _RESULTS_PER_SUM * sums
    return many and bool(np.median(inquiry.plain.gaps) <= sample.unit)


def _needs_a_replay(inquiry: Inquiry) -> bool:
    """Sums that all follow one path show no pattern, and size alone excuses no gross error."""
    sample = inquiry.sample
    if inquiry.probed or not inquiry.plain.remainder.is_gross:
        return False
    low, high = np.quantile(np.abs(sample.scaled(sample.ramp)), (0.25, 0.75))
    return bool(high - low < _PATHS_DIFFER) or sample.distinct < MIN_FOR_STATISTICS


def _coarse_formats(sample: Sample) -> list[Format]:
    """A wide sum of a few narrow slices has few more bits than they do."""

    def is_coarse(format: Format) -> bool:
        finer = replace(format, precision=format.precision + _SPARE_BITS)
        return bool(np.mean(round_to(sample.result, finer) == sample.result) > 0.5)

    return list(filter(is_coarse, (FP16, BF16)))


def _most_by_terms(inquiry: Inquiry, elements: Indices, running: Array, format: Format) -> Array:
    """Each term can cause one step of error, and a tiny one no more than twice its own size.

    So a sum that has only a few terms of any size errs little, however it is cut.
    """
    sample = inquiry.sample
    step = step_of(sample.magnitude + np.abs(sample.addend), format)[elements]
    sizes = np.abs(np.diff(running) * sample.wide.alpha)
    most = (np.minimum(2 * sizes, step[:, None]).sum(1) + step) / sample.scale[elements]
    allowed: Array = most + (inquiry.limit + inquiry.second_rounding)[elements]
    return allowed


def _models(
    inquiry: Inquiry, elements: Indices, running: Array, format: Format
) -> Iterator[_Model]:
    sample, k = inquiry.sample, inquiry.sample.wide.k
    scale, spread = sample.scale[elements, None], sample.spread[elements, None]
    addend = sample.addend[elements, None]
    ladder = range(math.ceil(math.log(k / 2, _SLICE_RATIO)) + 1)
    for slices in sorted({min(round(2 * _SLICE_RATIO**rung), k) for rung in ladder}):
        points = min(slices, _POINTS)
        each = slices / points  # slices that one point stands for
        totals = running[:, np.arange(points + 1) * k // points] * sample.wide.alpha
        # The cut is unknown, so a slice is taken to be no smaller than is usual for it.
        usual = spread / math.sqrt(slices)
        parts = np.maximum(np.abs(np.diff(totals)) / each, usual)
        if slices <= MOST_SLICES:
            steps = step_of(parts, format) / scale
            yield _Model(slices, (steps**2).sum(1) / 12, steps.sum(1) / 2, False)
        if format != sample.format:
            continue
        # The last total is left out: its rounding is the output's own.
        paths = [totals[:, 1:-1]]
        if slices <= MOST_SLICES:
            # Atomic additions take the slices in any order. The total then heads straight for its
            # end, and strays from that line by as much as the slices differ.
            done = np.arange(1, slices) / slices
            straying = done * (1 - done) * slices * np.diff(totals).var(1, keepdims=True)
            paths.append(np.sqrt((done * totals[:, -1:]) ** 2 + straying))
        for path in paths:
            sizes = np.maximum(np.maximum(np.abs(path), np.abs(path + addend)), usual)
            # A total cannot move further than the slice that is added to it.
            steps, added = (
                step_of(sizes, format) / scale,
                np.maximum(parts[:, 1:], parts[:, :-1]) / scale,
            )
            variance = np.minimum(steps**2 / 12, added**2).sum(1) * each
            yield _Model(slices, variance, np.minimum(steps / 2, added).sum(1) * each, True)


def _has_size(inquiry: Inquiry, model: _Model, elements: Indices, even: Indices) -> bool:
    sample, plain = inquiry.sample, inquiry.plain
    # What the sums may add without any merge: a second rounding and truncation, each usually a
    # quarter of its most.
    others = inquiry.second_rounding**2 + tensor_core_truncation(sample) ** 2
    variance = model.variance + others[elements] / 4**2
    if inquiry.probed and not sample.wanders:  # like slices are all rounded the same way
        variance = np.maximum(variance, (model.worst / 3) ** 2)
    if (plain.gaps[elements] > _OUTLIER * np.sqrt(variance)).any():
        return False
    if sample.distinct < MIN_FOR_STATISTICS and inquiry.probed:
        return True
    variance, luck = variance[: len(even)], 1 + _SIGMAS / math.sqrt(len(even))
    share = np.mean(plain.excess[even] / variance)
    least = _LEAST_SHARE * np.mean(model.variance[: len(even)] / variance)
    if not least / luck <= share <= _MOST_SHARE * luck:
        return False
    # A merge moves elements all over the output. A fault in one place leaves the rest exact.
    deviations = np.sqrt(2 * share * variance)
    stay = torch.from_numpy(sample.half_step[even] / deviations).erf().mean().item()
    exact = np.mean(plain.gaps[even] <= sample.unit)
    return bool(exact <= stay + _EXACT_MARGIN + 1 / math.sqrt(len(even)))


def _has_pattern(inquiry: Inquiry, model: _Model, even: Indices) -> bool:
    """Whether the errors are large in the elements where this merge would make them large."""
    sample = inquiry.sample
    mild = model.slices <= _MILD_SLICES or not model.follows_path
    if sample.distinct < MIN_FOR_STATISTICS:
        return inquiry.probed or mild
    errors = sample.scaled(sample.result - sample.truth)[even]
    last_rounding = sample.half_step[even] ** 2 / 3 + sample.unit**2

    def surprise(shape: Array) -> float:
        variance = shape * np.mean(errors**2) / np.mean(shape) + last_rounding
        return float(np.log(variance).sum() + len(even) * np.log(np.mean(errors**2 / variance))) / 2

    # The rivals are noise of one level, and noise in proportion to each element's value.
    rivals = (sample.scaled(each)[even] ** 2 for each in (sample.spread, sample.truth))
    lead = min(map(surprise, rivals)) - surprise(model.variance[: len(even)])
    if not inquiry.probed and _share_of_truth(inquiry) > _GROSS:
        return lead > _RIVAL_ODDS  # plain noise has this size too, and would spoil the result
    if model.slices <= MOST_SLICES and (mild or inquiry.probed):
        return lead > -_RIVAL_ODDS  # it is enough that no rival fits clearly better
    # A narrow accumulator's errors are as large as a fault's, and sums that climb all follow much
    # the same path. Either way, this pattern must fit clearly best.
    return lead > (_RIVAL_ODDS if model.slices > MOST_SLICES or not sample.wanders else 0)


def _share_of_truth(inquiry: Inquiry) -> float:
    """The size of the errors, beside that of the true values."""
    size = rms(inquiry.sample.scaled(inquiry.sample.truth))
    return inquiry.plain.noise / size if size else math.inf


def _looks_random(inquiry: Inquiry) -> bool:
    """A result that was scaled, misplaced or cut short errs in step with the sums themselves."""
    sample = inquiry.sample
    errors = sample.scaled(sample.result - sample.truth)
    if _share_of_truth(inquiry) > _SWAMPED:
        return False
    # Sums that climb all end close together, so what counts is how each differs from the rest.
    middle = np.median(sample.truth)
    trends = np.array([*sample.features, *sample.scaled(np.array([sample.truth - middle]))]).T
    followed = trends @ np.linalg.lstsq(trends, errors, rcond=1e-9)[0]
    by_chance = (math.sqrt(trends.shape[1]) + _SIGMAS) ** 2 / sample.distinct
    share = math.sqrt(max(_IN_STEP, by_chance))
    return rms(followed) <= share * rms(errors) + rms(tensor_core_truncation(sample))

"""The rule for one wrong scale among many.

Such a scale may move its sums by less than FP8's own errors. But a replay gives those errors, and
what is left then lies only in the elements that the scale reaches, in step with its block's sum.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from parity.core.labels import Detail, Label
from parity.numerics.scales import Scale
from parity.verdict.rounding import Inquiry, tensor_core_truncation
from parity.verdict.sample import Array, Indices, Sample, rms

_ODDS = 10  # e^10 is over 20,000 to 1, on top of the odds against the best of many scales
_SEARCHED = 256  # elements, on which every block of K is tried
_MIN_TO_ACCUSE = 8  # elements; fewer would fit some factor by chance
_MIN_MOVED = 2  # of them; some factor always explains one


class _Suspect(NamedTuple):
    """The scale whose change would explain the most."""

    scale: Scale  # the tensor of scales that holds it
    factor: float
    change: Array  # to each element of the sample
    elements: Indices  # some of those that it reaches
    ks: range
    weight: float  # the spread of those k, as a share of that of all K
    surprise: float  # of the result after the change, with the odds against this choice


def one_wrong_scale(inquiry: Inquiry) -> Detail | None:
    """Rule: changing a single scale explains the errors far better than chance."""
    sample, product = inquiry.sample, inquiry.sample.product
    if not (product.scale_a and product.scale_b and product.k) or sample.distinct < _MIN_TO_ACCUSE:
        return None
    accounts = list(_innocent_accounts(inquiry))
    innocent = min(accounts, key=sample.surprise)
    if (surprise := sample.surprise(innocent)) <= _ODDS:
        return None
    suspect = min(
        (_suspect(sample, scale, innocent) for scale in (product.scale_a, product.scale_b)),
        key=lambda each: each.surprise,
    )
    # The wrong scale's own errors may have made another account look best.
    better = min(accounts, key=lambda each: sample.surprise(each + suspect.change))
    if better is not innocent:
        innocent, suspect = better, _suspect(sample, suspect.scale, better)
    if surprise - suspect.surprise <= _ODDS:
        return None
    stands_out = _is_past_any_cuts(inquiry, suspect) or _completes_replay(
        inquiry, suspect, innocent
    )
    if not stands_out or not inquiry.fit(sample.truth + suspect.change).healthy:
        return None
    ks, name = suspect.ks, suspect.scale.role.upper()
    where = f", for k = {ks[0]} to {ks[-1]}," if len(ks) < product.k else ""
    text = f"as if one of {name}'s{where} were {suspect.factor:.4g} times what it should be"
    return Detail(Label.MISAPPLIED_SCALE, text)


def _is_past_any_cuts(inquiry: Inquiry, suspect: _Suspect) -> bool:
    """Whether the change is more than any FP8 sums could make, even with no promotion."""
    sample, elements = inquiry.sample, suspect.elements
    most = (inquiry.walk + inquiry.second_rounding + tensor_core_truncation(sample))[elements]
    if inquiry.steps:
        most += inquiry.steps.replay(elements, sample.wide.k, sample.wide.k).most
    return rms(sample.scaled(suspect.change)[elements]) > rms(most)


def _completes_replay(inquiry: Inquiry, suspect: _Suspect, innocent: Array) -> bool:
    """Whether the change gives every element, and is more than its block's own cuts could make."""
    sample, cuts = inquiry.sample, inquiry.promoted.most
    errors, change = sample.scaled(sample.result - innocent), sample.scaled(suspect.change)
    slack = sample.half_step + inquiry.walk
    if np.count_nonzero(np.abs(errors) > slack) < _MIN_MOVED:
        return False
    # The wrong factor also multiplies what was cut from its block.
    slack += abs(suspect.factor - 1) * cuts * (change != 0)
    own_cuts = suspect.weight * rms((cuts + tensor_core_truncation(sample))[suspect.elements])
    return (
        bool((np.abs(errors - change) <= slack).all()) and rms(change[suspect.elements]) > own_cuts
    )


def _innocent_accounts(inquiry: Inquiry) -> Iterator[Array]:
    """Sums at full width, and FP8 sums that are promoted as often as is usual or more often."""
    sample, arithmetic = inquiry.sample, inquiry.sample.product.arithmetic
    yield sample.truth
    yield inquiry.in_separate_steps
    if inquiry.steps is None:
        return
    yield sample.truth + inquiry.promoted.error * sample.scale
    promotion = arithmetic.promotion
    while (promotion := promotion // 2) >= arithmetic.step:
        cuts = inquiry.steps.replay(np.arange(sample.size), sample.wide.k, promotion)
        yield sample.truth + cuts.error * sample.scale


def _suspect(sample: Sample, scale: Scale, innocent: Array) -> _Suspect:
    """Takes the lines that err most, and then the block of K that best explains their errors."""
    k, owners = sample.wide.k, _owners(sample, scale)
    errors = sample.scaled(sample.result - innocent)
    gaps = np.maximum(np.abs(errors) - sample.half_step, 0)
    reached = owners == np.argmax(np.bincount(owners, gaps))
    elements = np.flatnonzero(reached)[:: -(-np.count_nonzero(reached) // _SEARCHED)]
    starts = range(0, k, scale.block.depth or k)
    terms = sample.terms_of(elements).cpu().numpy().T * sample.wide.alpha / sample.scale[elements]
    parts = np.add.reduceat(terms, starts)
    shares, left = _best_shares(parts, errors[elements], sample.half_step[elements])
    block = int(np.argmin(left))
    ks = range(starts[block], min(starts[block] + starts.step, k))
    change = np.where(reached, shares[block] * sample.sum_over(ks.start, ks.stop), 0)
    weight = np.linalg.norm(terms[ks.start : ks.stop]) / np.linalg.norm(terms)
    rivals = len(starts) * len(np.unique(owners))
    surprise = sample.surprise(innocent + change) + math.log(rivals)
    return _Suspect(scale, 1 + shares[block], change, elements, ks, float(weight), surprise)


def _owners(sample: Sample, scale: Scale) -> Indices:
    """For each element, a number that it shares with those that meet the same scales."""
    _, m, n = shape = sample.product.shape
    matrices, rows, columns = np.unravel_index(sample.kept, shape)
    lines: Indices = matrices * m + rows if scale.role == "a" else matrices * n + columns
    if scale.kind.lines == 1:
        return lines
    # A sample does not know which block each of its lines came from, but their scales tell.
    operand = sample.product.a if scale.role == "a" else sample.product.b
    values = scale.per_element(operand.shape).expand(operand.shape)
    values = (values if scale.role == "a" else values.mT)[
        ..., :: scale.block.depth or sample.wide.k
    ]
    _, blocks = np.unique(values.flatten(0, 1).cpu().numpy(), axis=0, return_inverse=True)
    owners: Indices = blocks.ravel()[lines]
    return owners


def _best_shares(parts: Array, errors: Array, half_steps: Array) -> tuple[Array, Array]:
    """For each row of `parts`, the multiple that leaves the least error, and the error it leaves.

    Only error beyond the output's rounding counts. Its sum is least at a weighted median of the
    multiples that put some element on the edge of its rounding.
    """
    both = np.tile(parts, 2)
    edges = np.nan_to_num(np.concatenate([errors - half_steps, errors + half_steps]) / both)
    order = np.argsort(edges, 1)
    weights = np.take_along_axis(np.abs(both), order, 1).cumsum(1)
    middle = np.argmax(weights >= weights[:, -1:] / 2, 1)
    blocks = np.arange(len(parts))
    shares = edges[blocks, order[blocks, middle]]
    return shares, np.maximum(np.abs(errors - shares[:, None] * parts) - half_steps, 0).sum(1)

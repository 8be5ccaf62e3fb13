"""The table of fault patterns, and the one regression that fits them to a model's errors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from parity.core.labels import Detail, Label
from parity.numerics.product import Product, spread
from parity.numerics.reference import reference, widen
from parity.verdict.fit import Fit
from parity.verdict.models import Fault, Stores
from parity.verdict.sample import FAR, Array, Indices, Sample

_END_ELEMENTS = 64  # on which every tail and head of K is tried
_SHORT_TAIL = 128  # a lost tail is usually less than one block of a kernel
# Where the addend is most of a result, roundings and activations err in step with it, by less.
_FAINT = 2.0**-14
_POWERS = {0: "left out", 2: "applied twice", -1: "inverted"}
_COLUMNS, _NEIGHBOURS = 32, 8  # of the row that is tried with the matrices of nearby groups
_CLOSELY = 1 / 16  # the share of that row's errors that another group may leave


class _Errors(NamedTuple):
    """What a model leaves unexplained, in units of the scale."""

    sample: Sample
    values: Array  # the middle of each range that gives the result
    cell: Array
    weights: Array  # the inverse of each value's variance
    trends: Array  # those of a bias that is no fault
    shrinkage: float  # the largest change of scale that is such a bias

    def left(self, change: Array | float) -> Array:
        """Of each error after this change, beyond the output's rounding."""
        left: Array = np.maximum(np.abs(self.values - self.sample.scaled(change)) - self.cell, 0)
        return left

    def slopes(self, pattern: Array, lines: Indices) -> Array:
        """For each line, by least squares."""
        pattern = self.sample.scaled(pattern)
        overlap, energy = (
            np.bincount(lines, self.weights * pattern * x) for x in (self.values, pattern)
        )
        return np.nan_to_num(overlap / energy)

    def refined(self, pattern: Array) -> float:
        """The slope that leaves the least.

        That is a weighted median of the slopes that put some element on the edge of its range.
        """
        pattern = np.tile(self.sample.scaled(pattern), 2)
        edges = np.concatenate([self.values - self.cell, self.values + self.cell]) / pattern
        order = np.argsort(edges)
        weights = (np.abs(pattern) * np.tile(self.sample.weights, 2))[order].cumsum()
        middle = np.searchsorted(weights, weights[-1] * np.array([0.5 - 1e-9, 0.5 + 1e-9]))
        return float(np.nan_to_num(edges[order[middle]].mean(), posinf=0, neginf=0))

    def factors(self, pattern: Array) -> tuple[float, float]:
        """One slope for all elements: alone, and with the trends of a bias fitted too."""
        table = np.array([self.sample.scaled(pattern), *self.trends]) * np.sqrt(self.weights)
        norms = np.linalg.norm(table, axis=1) + 1 / FAR
        solution = np.linalg.lstsq(table.T / norms, self.values * np.sqrt(self.weights), 1e-9)[0]
        return self.refined(pattern), float(solution[0] / norms[0])

    def freedom(self, change: Array) -> float:
        """The cost of one fitted number: it can always explain one element."""
        return math.log1p(float((np.abs(self.sample.scaled(change)) / self.cell).max()))


def fault_rows(sample: Sample, fit: Fit) -> Iterator[Fault]:
    bare = fit.test.fit(fit.model._replace(fault=Fault(), stores=Stores()))
    is_open = bare.cell > FAR / 4  # as where an activation is flat
    values = np.where(is_open, bare.gaps, (bare.low + bare.high) / 2) + bare.bias
    cell = np.where(is_open & bare.gaps.astype(bool), 0, bare.cell) + fit.test.tolerance
    noise = np.median(bare.excess / fit.test.spread) * fit.test.spread
    weights = sample.weights / (cell**2 / 3 + noise**2)
    roundings = 0 if fit.model.summation.replay else sample.terms.max()
    shrinkage = 2 * sample.accumulator.unit_roundoff * roundings
    # The whole path would add up to the sums themselves, and hide any change of scale.
    ramp = sample.scaled(sample.blocks.cumsum(0).mean(0))
    trends = np.array([*fit.test.envelope.trends[:2], ramp, sample.scaled(sample.magnitude)])
    errors = _Errors(sample, values, cell, weights, trends, shrinkage)
    for pattern in _PATTERNS:
        yield from pattern(sample, errors)


def _lost_or_repeated_terms(sample: Sample, errors: _Errors) -> Iterator[Fault]:
    if not sample.k:
        return
    for sign, start, stop in {*_likeliest_ends(errors), *_likeliest_middles(errors)}:
        ks = f"k {f'from about {start} to' if stop - start > 1 else 'at about'} {stop - 1}"
        detail = Detail(Label.DROPPED_TERMS, f"the sum lacks {ks}")
        if sign > 0:
            detail = Detail(Label.REPEATED_TERMS, f"the sum counts {ks} twice")
        places = 2 if start == 0 or stop == sample.k else sample.k
        choices = math.log(2 * places * (stop - start))
        yield Fault(detail=detail, choices=choices, sums=sign * _sum_over(sample, start, stop))


def _likeliest_ends(errors: _Errors) -> Iterator[tuple[int, int, int]]:
    """The head and the tail of K that leave the least error, when lost (-1) and when doubled."""
    sample, k = errors.sample, errors.sample.k
    elements = sample.telling(-errors.cell, _END_ELEMENTS // 2, _END_ELEMENTS // 2)
    roots = np.sqrt(errors.weights[elements])
    terms = sample.terms_of(elements).numpy() * (sample.alpha / sample.scale[elements])[:, None]
    for is_tail in (False, True):
        runs = (terms[:, ::-1] if is_tail else terms).cumsum(1) * roots[:, None]
        energy, overlap = np.einsum("ek,ek->k", runs, runs), errors.values[elements] * roots @ runs
        for sign in (-1, 1):
            length = 1 + int(np.argmin(energy - 2 * sign * overlap))
            yield (sign, k - length, k) if is_tail else (sign, 0, length)
    # A tail that is less than the output's step moves few elements, so all are needed.
    last = sample.terms_of(np.arange(sample.size), slice(-_SHORT_TAIL, None)).flip(1).cumsum(1)
    yield -1, k - 1 - int(np.argmin(errors.left(-sample.alpha * last.numpy().T).sum(1))), k


def _likeliest_middles(errors: _Errors) -> Iterator[tuple[int, int, int]]:
    """Scores each k by the squared error that it would remove, and takes the best run of them."""
    sample = errors.sample
    a, b = sample.a.nan_to_num(0, 0, 0) * sample.alpha, sample.b.nan_to_num(0, 0, 0)
    # The least bias is left out too, since it would hide a lost term among terms of one sign.
    trends = (errors.trends * np.sqrt(errors.weights)).T
    trends = trends / (np.linalg.norm(trends, axis=0) + 1 / FAR)
    whitened = errors.values * np.sqrt(errors.weights)
    unbiased = whitened - trends @ np.linalg.lstsq(trends, whitened, 1e-9)[0]
    table = np.zeros((3, math.prod(sample.product.shape)))
    per_scale = np.sqrt(errors.weights) / sample.scale
    table[:, sample.kept] = per_scale**2, whitened * per_scale, unbiased * per_scale
    weights, *weighted = torch.from_numpy(table).view(3, *sample.product.shape)
    energy = (a.square() * torch.bmm(weights, b.square().mT)).sum((0, 1)).numpy()
    overlap, own = ((a * torch.bmm(each, b.mT)).sum((0, 1)).numpy() for each in weighted)
    for sign in (-1, 1):
        yield sign, *best_run(np.nan_to_num(2 * sign * overlap - energy))
        k = int(np.argmax(np.nan_to_num(sign * own / np.sqrt(energy))))
        yield sign, k, k + 1


def best_run(gains: Array) -> tuple[int, int]:
    """The start and the stop of the consecutive values of k whose gains add up to the most."""
    totals = np.concatenate([[0], gains.cumsum()])
    stop = 1 + int(np.argmax(totals[1:] - np.minimum.accumulate(totals[:-1])))
    return int(np.argmin(totals[:stop])), stop


def _another_addend(sample: Sample, errors: _Errors) -> Iterator[Fault]:
    if not sample.addend.any():
        return
    yield Fault(detail=Detail(Label.DROPPED_ADDEND, "the result lacks it"), addend=-sample.addend)
    for slope in errors.factors(sample.addend):
        text = f"the addend is {_factor(slope)} times what it should be"
        detail = Detail(Label.LARGE_ERRORS, text)
        change = slope * sample.addend
        if abs(slope) > _FAINT:
            yield Fault(detail=detail, choices=errors.freedom(change), addend=change)
    for line, owners in (("row", sample.rows), ("column", sample.columns)):
        lacks = errors.slopes(sample.addend, owners) < -1 / 2
        detail = Detail(Label.DROPPED_ADDEND, f"at least one {line} lacks it")
        choices = float(lacks.sum()) * math.log(math.e * len(lacks) / max(lacks.sum(), 1))
        if lacks.any():
            yield Fault(detail=detail, choices=1 + choices, addend=-sample.addend * lacks[owners])


def _stray_bias(sample: Sample, errors: _Errors) -> Iterator[Fault]:
    places = {"the sums": np.zeros(sample.size, np.intp)}
    # Sums that climb may be so alike along a line that any loss shifts them alike.
    if sample.rms(sample.scaled(sample.spread)) > 1 / 2:
        places |= {"each row": sample.rows, "each column": sample.columns}
    for where, lines in places.items():
        shifts = errors.slopes(np.full(sample.size, sample.scale.max()), lines) * sample.scale.max()
        detail = Detail(Label.LARGE_ERRORS, f"a constant was added to {where}")
        if sample.rms(sample.scaled(shifts[lines])) > max(errors.shrinkage, _FAINT):
            choices = len(shifts) * errors.freedom(shifts[lines])
            yield Fault(detail=detail, choices=choices, addend=shifts[lines])


def _another_scale(sample: Sample, errors: _Errors) -> Iterator[Fault]:
    """Beside a far larger truth, any tiny sums are near any tiny result. So they must be alike."""
    seen = sample.result - sample.addend
    for fault in _scalings(sample, errors):
        left = sample.rms(sample.scaled(seen - sample.sums - fault.sums))
        if left <= sample.rms(sample.scaled(seen)) / 2 or sample.product.activation:
            yield fault


def _scalings(sample: Sample, errors: _Errors) -> Iterator[Fault]:
    product = sample.product
    label = Label.MISAPPLIED_SCALE if product.scale_b else Label.LARGE_ERRORS
    for slope in errors.factors(sample.sums):
        detail = Detail(label, f"the product is {_factor(slope)} times what it should be")
        if abs(slope) > errors.shrinkage:
            change = slope * sample.sums
            yield Fault(detail=detail, choices=errors.freedom(change), sums=change)
    if not product.scale_b:
        return
    yield Fault(detail=Detail(label, "the product is zero"), sums=-sample.sums)
    for power, fate in _POWERS.items():
        a, b = (
            x and replace(x, values=x.values**power) for x in (product.scale_a, product.scale_b)
        )
        changes = {"B's was": (product.scale_a, b)}
        if a:
            changes = {"A's was": (a, product.scale_b), **changes, "both were": (a, b)}
        for whose, scales in changes.items():
            wide = widen(replace(product, scale_a=scales[0], scale_b=scales[1]))
            detail = Detail(label, f"{whose} {fate}")
            yield Fault(detail=detail, choices=2, sums=sample.change_to(wide.a, wide.b))
    for line, owners in (("row", sample.rows), ("column", sample.columns)):
        slopes = errors.slopes(sample.sums, owners)
        change = slopes[owners] * sample.sums
        detail = Detail(label, f"some or all {line}s are off by a factor of their own")
        if (slopes > -1).all():  # a line of zeros was more likely never written
            yield Fault(detail=detail, choices=len(slopes) * errors.freedom(change), sums=change)


def _one_wrong_scale(sample: Sample, errors: _Errors) -> Iterator[Fault]:
    """It reaches one run of k, in one line or in all those of a sample."""
    product, whole = sample.product, np.zeros(sample.size, np.intp)
    for scale, lines in ((product.scale_a, sample.rows), (product.scale_b, sample.columns)):
        if scale is None or not sample.k or scale.values.numel() == 1:
            continue
        depth, owners = scale.block.depth or sample.k, lines if scale.kind.lines == 1 else whole
        worst, starts = np.bincount(owners, errors.left(0.0)).argmax(), range(0, sample.k, depth)
        runs = [_sum_over(sample, start, start + depth) * (owners == worst) for start in starts]
        fits = [(errors.refined(run), run, start) for run, start in zip(runs, starts, strict=True)]
        slope, reached, start = min(fits, key=lambda x: errors.left(x[0] * x[1]).sum())
        where = f", for k = {start} to {min(start + depth, sample.k) - 1}," * (depth < sample.k)
        text = f"as if one of {scale.role.upper()}'s{where} were {_factor(slope)} times as large"
        change = slope * reached
        choices = errors.freedom(change) + math.log((owners.max() + 1) * len(starts))
        yield Fault(detail=Detail(Label.MISAPPLIED_SCALE, text), choices=choices, sums=change)


def _sum_over(sample: Sample, start: int, stop: int) -> Array:
    return (
        sample.pick(torch.bmm(sample.a[:, :, start:stop], sample.b[:, start:stop])) * sample.alpha
    )


def _factor(slope: float) -> str:
    """With enough digits to show two of its distance from 1."""
    digits = 1 - math.floor(math.log10(abs(slope))) if 0 < abs(slope) < 1 else 1
    return f"{round(1 + slope, digits) + 0:.{digits + 2}g}"


_PATTERNS: tuple[Callable[[Sample, _Errors], Iterator[Fault]], ...] = (
    _lost_or_repeated_terms,
    _another_addend,
    _stray_bias,
    _another_scale,
    _one_wrong_scale,
)


def wrong_group(product: Product, result: torch.Tensor, row: int) -> Detail | None:
    """Whether this row of a wrong result is its product with another group's matrix."""
    columns = torch.tensor(spread((1, 1, product.shape[2]), _COLUMNS, _COLUMNS)[2])
    part = slice(None), slice(row, row + 1), columns.to(result.device)
    own, count = product.groups_among(part[1])[1].start, len(product.groups)

    def distance(group: int) -> float:
        groups = tuple(product.shape[1] * (each == group) for each in range(count))
        values = reference(replace(product, groups=groups).select(part))
        return float((result[part].double() - values.double()).abs().nansum())

    nearby = range(max(own - _NEIGHBOURS, 0), min(own + _NEIGHBOURS + 1, count))
    best = min(nearby, key=distance)
    if len(columns) < _NEIGHBOURS or not distance(best) < _CLOSELY * distance(own):
        return None
    return Detail(Label.WRONG_GROUP, f"row {row}, of group {own}, met the matrix of group {best}")

"""Faults that only a product with scales or groups can have."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from parity.core.labels import Detail, Label
from parity.numerics.product import Product, spread
from parity.numerics.reference import reference
from parity.verdict.rounding import Inquiry
from parity.verdict.sample import Array, Sample, rms

_POWERS = {0: "left out", 2: "applied twice", -1: "inverted"}
_CLOSELY = 1 / 16  # the share of the errors that an account must leave, to name the fault
_MOSTLY = 1 / 3  # this will do where sums wander, since no loss then errs in step with them
_MIN_TO_FIT = 8  # elements for each factor; fewer would fit some factor by chance
_ODDS = 10  # e^10 is over 20,000 to 1
_TERMS_PER_UNIT = 8  # truncation to fp32 shrinks an FP8 sum by at most a unit for so many
_REPLAYED = 64  # elements
_COLUMNS, _NEIGHBOURS = 32, 8  # of the row that is tried with the matrices of nearby groups


def misapplied_scale(inquiry: Inquiry) -> Detail | None:
    """Rule: the result fits other scales far better than those that were given."""
    sample, plain = inquiry.sample, inquiry.plain
    if not sample.product.scale_a or sample.distinct < _MIN_TO_FIT:
        return None
    # Beside a far larger truth, any tiny account is near any tiny result. So an account must also
    # be near for the result's own size.
    size = rms(sample.scaled(sample.result - sample.addend))
    if not plain.healthy:
        accounts = *_other_powers(sample), *_fitted_factors(sample)
        noises = {text: inquiry.fit(values).noise for text, values in accounts}
        least = min(noises.values())
        if least < min((_MOSTLY if sample.wanders else _CLOSELY) * plain.noise, _MOSTLY * size):
            # They come simplest first, and more free factors always fit a little better.
            enough = 2 * least + rms(inquiry.usual) * min(size, 1)
            text = next(text for text, noise in noises.items() if noise <= enough)
            return Detail(Label.MISAPPLIED_SCALE, text)
    # A factor near 1 can pass as the bias of truncated sums, of which promoted ones have little.
    text, values = next(_fitted_factors(sample))
    innocent = rms(inquiry.usual) + sample.unit * sample.wide.k / _TERMS_PER_UNIT
    fit, change = inquiry.fit(values), rms(sample.scaled(values - sample.truth))
    if change <= innocent or not fit.healthy or change <= innocent + 2 * _even_loss(inquiry):
        return None
    sure = sample.surprise(sample.truth) - sample.surprise(values) > _ODDS
    near = fit.noise < plain.noise / 2 and fit.noise <= _MOSTLY * size
    return Detail(Label.MISAPPLIED_SCALE, text) if sure and near else None


def _even_loss(inquiry: Inquiry) -> float:
    """The error of fast accumulation, if it is mostly a change of scale, as where sums climb."""
    sample = inquiry.sample
    if inquiry.steps is None:
        return 0.0
    elements = sample.evenly(_REPLAYED)
    errors = inquiry.steps.replay(elements, sample.wide.k, sample.wide.k).error
    along = sample.scaled(sample.truth - sample.addend)[elements]
    uneven = errors - errors @ along / (along @ along) * along
    return rms(errors) if rms(uneven) < rms(errors) / 2 else 0.0


def _other_powers(sample: Sample) -> Iterator[tuple[str, Array]]:
    product = sample.product
    assert product.scale_a and product.scale_b
    for power, fate in _POWERS.items():
        a, b = (replace(x, values=x.values**power) for x in (product.scale_a, product.scale_b))
        yield f"A's was {fate}", sample.evaluate(replace(product, scale_a=a))
        yield f"B's was {fate}", sample.evaluate(replace(product, scale_b=b))
        yield f"both were {fate}", sample.evaluate(replace(product, scale_a=a, scale_b=b))


def _fitted_factors(sample: Sample) -> Iterator[tuple[str, Array]]:
    """The best factor for the whole product, then one for each row, then one for each column."""
    sums, seen = (sample.scaled(each - sample.addend) for each in (sample.truth, sample.result))

    def fitted(owners: np.ndarray) -> tuple[Array, Array]:
        factors = np.nan_to_num(np.bincount(owners, sums * seen) / np.bincount(owners, sums**2))
        return factors, (sample.truth - sample.addend) * factors[owners] + sample.addend

    factors, values = fitted(np.zeros(sample.size, np.intp))
    if factors[0]:
        yield f"the product is {factors[0]:.5g} times what it should be", values
    else:
        yield "the product is zero", values
    _, m, n = sample.product.shape
    matrices, rows, columns = np.unravel_index(sample.kept, sample.product.shape)
    for line, owners in (("row", matrices * m + rows), ("column", matrices * n + columns)):
        factors, values = fitted(owners)
        # A line of zeros was more likely never written.
        if sample.distinct >= _MIN_TO_FIT * len(factors) and factors.all():
            yield f"some or all {line}s are off by a factor of their own", values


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
    if len(columns) < _MIN_TO_FIT or not distance(best) < _CLOSELY * distance(own):
        return None
    return Detail(Label.WRONG_GROUP, f"row {row}, of group {own}, met the matrix of group {best}")

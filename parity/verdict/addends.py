"""Rules for a wrong addend beside a long sum.

In 16 bits its errors can have the size of a second rounding or a mild merge, so only the bits show
it. In a wider output they can have the size of truncation, but they follow the addend.
"""

import math
from collections.abc import Iterator

import numpy as np

from parity.core.formats import BF16
from parity.core.labels import Detail, Label
from parity.verdict.faults import dropped_addend
from parity.verdict.patterns import regress
from parity.verdict.rounding import Inquiry, stored_products
from parity.verdict.sample import Array, Indices, Sample, rms, step_of
from parity.verdict.scan import MIN_FOR_STATISTICS

_OWN_PATTERN = 1 / 4  # of the addend; with less that is unlike the sums, a bias could pass for it
_LEFT_BY_BETA = 1 / 4  # of the elements that the right beta does not give
_LEAST_MOVED = 16  # elements; so many are not put right by chance
_LEAST_IN_LINE = 12  # the same for the distinct elements of one line
_LEFT_BY_SHIFT = 1 / 8  # of those; the sums' own errors tip a few
_USUAL_MOVED = 1 / 16  # of a line; full-width sums tip fewer, and a merge moves more in most lines
_PAST_A_TIE = 17 / 32  # steps of the output; a shift that is only estimated may break ties wrongly
_NARROWED = 4 * BF16.unit_roundoff  # twice what truncating beta or the addend to bf16 changes
_SIGMAS = 6  # standard errors, counting each value of the addend once
_ABSORBED = 8  # unit roundoffs; a healthy sum may round a smaller addend away
_OF_A_WALK = 1 / 4  # about one and a half standard deviations of the sums' own errors


def wrong_beta(inquiry: Inquiry) -> Detail | None:
    """Rule: another beta gives most of the bits that the right one does not, however it is rounded.

    Beside a long sum in 16 bits, a second rounding may err by more than the whole addend.
    """
    sample = inquiry.sample
    if not _can_tell(sample):
        return None
    unmatched = min(map(inquiry.mismatches, (sample.truth, inquiry.in_separate_steps)))
    if unmatched * sample.distinct < _LEAST_MOVED * sample.size:
        return None
    steps = _steps(inquiry)
    pull = np.copysign(steps, sample.truth)  # a truncated output follows this
    trends, addend = np.array([sample.truth, pull]) / steps, sample.addend / steps
    own = addend - regress(trends, addend)[0] @ trends
    if not rms(own) > _OWN_PATTERN * rms(addend):
        return None
    for sums in (sample.truth - sample.addend, *stored_products(sample)):
        factor = own @ ((sample.result - sums) / steps) / (own @ own)
        left = inquiry.mismatches(sums + factor * sample.addend)
        if abs(factor - 1) > _NARROWED and left < _LEFT_BY_BETA * unmatched:
            is_absent = abs(factor) < _NARROWED
            return (is_absent and dropped_addend(inquiry)) or _off_by(factor)
    return None


def addend_in_the_errors(inquiry: Inquiry) -> Detail | None:
    """Rule: in a wide output, the errors follow the addend, which those of no sum do."""
    sample = inquiry.sample
    if sample.narrow_output or sample.distinct < MIN_FOR_STATISTICS:
        return None
    if (values := len(np.unique(sample.addend))) < _LEAST_IN_LINE:
        return None
    paths = sample.scaled(np.array([sample.truth - sample.addend, sample.ramp, sample.magnitude]))
    own, errors = (
        each - regress(paths, each)[0] @ paths
        for each in (sample.scaled(sample.addend), inquiry.plain.errors)
    )
    change = float(own @ errors / (own @ own))
    part, left = abs(change) * rms(own), rms(errors - change * own)
    least = _ABSORBED * sample.unit + rms(_OF_A_WALK * inquiry.walk + inquiry.promoted.most)
    if not (abs(change) > _NARROWED and part > max(least, _SIGMAS * left / math.sqrt(values))):
        return None
    if inquiry.fit(sample.truth + change * sample.addend).healthy and left < _LEFT_BY_BETA * part:
        if abs(1 + change) < _NARROWED:
            return Detail(Label.DROPPED_ADDEND, "the result lacks it")
        return _off_by(1 + change)
    # Larger errors are left to later rules, since a narrow format too can round the addend away.
    return Detail(Label.LARGE_ERRORS, "they follow the addend") if inquiry.plain.healthy else None


def wrong_addend_in_a_line(inquiry: Inquiry) -> Detail | None:
    """Rule: most lines have the right bits, and another addend gives those of one that has not.

    This happens at the edge of a tile. A second rounding or a merge would touch every line.
    """
    sample = inquiry.sample
    if not _can_tell(sample):
        return None
    if not sample.wanders:  # sums that climb are alike, so a merge may shift a whole line
        return None
    accounts = sample.truth, inquiry.in_separate_steps
    moved = np.all([_misses(sample, slice(None), each) for each in accounts], axis=0)
    for kind, line in _lone_lines(sample, moved):
        most_left = _LEFT_BY_SHIFT * moved[line].sum()
        if _misses(sample, line, (sample.truth - sample.addend)[line]).sum() <= most_left:
            return Detail(Label.DROPPED_ADDEND, f"at least one {kind} lacks it")
        if any(_misses(sample, line, x).sum() <= most_left for x in _shifted(inquiry, line)):
            return Detail(Label.LARGE_ERRORS, f"at least one {kind} has another addend")
    return None


def _off_by(factor: float) -> Detail:
    return Detail(Label.LARGE_ERRORS, f"the addend is {factor:.2g} times what it should be")


def _can_tell(sample: Sample) -> bool:
    many = sample.distinct >= MIN_FOR_STATISTICS
    return sample.narrow_output and many and bool(sample.addend.any())


def _steps(inquiry: Inquiry) -> Array:
    """The unit of each error. Small elements then count most, since their rounding hides least."""
    sample = inquiry.sample
    steps: Array = step_of(sample.result, sample.format) + inquiry.walk * sample.scale
    return steps


def _lone_lines(sample: Sample, moved: Array) -> Iterator[tuple[str, Indices]]:
    """The column and the row with the most moved elements, if the usual one has few."""
    matrices, rows, columns = np.unravel_index(sample.kept, sample.wide.shape)
    for kind, places in (("column", columns), ("row", rows)):
        _, lines = np.unique(matrices * sample.size + places, return_inverse=True)
        counts = np.bincount(lines, moved)
        line = np.flatnonzero(lines == counts.argmax())
        is_lone = np.median(counts / np.bincount(lines)) < _USUAL_MOVED
        elements = line[np.flatnonzero(moved[line])]
        # Equal sums err alike in any merge, which looks like a shift.
        distinct = min(len(np.unique(each[elements])) for each in (sample.ramp, sample.result))
        if is_lone and distinct >= _LEAST_IN_LINE:
            yield kind, line


def _shifted(inquiry: Inquiry, line: Indices) -> Iterator[Array]:
    """The line's values with the constant, or the multiple of the addend, that fits best."""
    sample = inquiry.sample
    result, addend = sample.result[line], sample.addend[line]
    weights = _steps(inquiry)[line] ** -2
    for values in (sample.truth[line], inquiry.in_separate_steps[line]):
        for pattern in (np.ones(len(line)), addend):
            shift = pattern * ((weights * pattern) @ (result - values) / (weights @ pattern**2))
            if np.abs(shift).max() > _NARROWED * np.abs(addend).max():
                yield values + shift


def _misses(sample: Sample, elements: Indices | slice, values: Array) -> Array:
    result = sample.result[elements]
    misses: Array = np.abs(result - values) > _PAST_A_TIE * step_of(result, sample.format)
    return misses

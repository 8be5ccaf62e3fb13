"""A rule for an addend that is wrong in only a few rows or columns, as at the edge of a tile.

Beside a long sum in 16 bits, such errors have the size of a second rounding or a mild merge. But
those would touch every line.
"""

from collections.abc import Iterator

import numpy as np

from parity.core.formats import BF16
from parity.core.labels import Detail, Label
from parity.verdict.rounding import Inquiry
from parity.verdict.sample import Array, Indices, Sample, step_of
from parity.verdict.scan import MIN_FOR_STATISTICS

_LEAST_MOVED = 12  # distinct elements of a line; so many are not put right by chance
_LEFT_BY_SHIFT = 1 / 8  # of those; the sums' own errors tip a few
_USUAL_MOVED = 1 / 16  # of a line; full-width sums tip fewer, and a merge moves more in most lines
_PAST_A_TIE = 17 / 32  # steps of the output; a shift that is only estimated may break ties wrongly
_NARROWED = 4 * BF16.unit_roundoff  # twice what truncating the addend to bf16 can change it by


def wrong_addend_in_a_line(inquiry: Inquiry) -> Detail | None:
    """Rule: most lines have the right bits, and another addend gives those of one that has not."""
    sample = inquiry.sample
    if not sample.narrow_output or sample.distinct < MIN_FOR_STATISTICS or not sample.addend.any():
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
        if is_lone and distinct >= _LEAST_MOVED:
            yield kind, line


def _shifted(inquiry: Inquiry, line: Indices) -> Iterator[Array]:
    """The line's values with the constant, or the multiple of the addend, that fits best."""
    sample = inquiry.sample
    result, addend = sample.result[line], sample.addend[line]
    # The small elements count most, since their rounding hides least.
    weights = (step_of(result, sample.format) + (inquiry.walk * sample.scale)[line]) ** -2
    for values in (sample.truth[line], inquiry.in_separate_steps[line]):
        for pattern in (np.ones(len(line)), addend):
            shift = pattern * ((weights * pattern) @ (result - values) / (weights @ pattern**2))
            if np.abs(shift).max() > _NARROWED * np.abs(addend).max():
                yield values + shift


def _misses(sample: Sample, elements: Indices | slice, values: Array) -> Array:
    result = sample.result[elements]
    misses: Array = np.abs(result - values) > _PAST_A_TIE * step_of(result, sample.format)
    return misses

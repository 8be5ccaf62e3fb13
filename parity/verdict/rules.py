"""The rules that judge a sample, in order. The first that answers decides."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from parity.core.labels import Detail, Label
from parity.verdict import (
    accumulation,
    addends,
    faults,
    flushing,
    losses,
    merges,
    narrower,
    one_scale,
    patterns,
    rounding,
    scaling,
    sums,
)
from parity.verdict.rounding import Inquiry
from parity.verdict.sample import Sample
from parity.verdict.scan import MIN_FOR_STATISTICS

Rule = Callable[[Inquiry], Detail | None]


def narrower_call(inquiry: Inquiry) -> Detail | None:
    """Rule: the result passes as that of the same call in a narrower format, as under autocast."""
    sample = inquiry.sample
    if losses.is_wiped_out(sample, sample.result):
        return None
    for detail, product, output in narrower.calls(inquiry):
        narrow = Sample(product, output, output)
        if not np.array_equal(narrow.kept, sample.kept):  # something overflowed
            continue
        found = first_answer(Inquiry(narrow, probed=inquiry.probed), _RULES_IN_NARROWER_CALL)
        if found is None:
            continue
        if found.verdict not in ("reduced", "wrong"):  # healthy, for a call in that format
            return detail
        if found.label != Label.NARROW_SUMS or product.dtype == sample.product.dtype:
            return found
        # Two losses in turn have so many outcomes that one of them fits any few sums.
        if sample.distinct >= MIN_FOR_STATISTICS or not inquiry.plain.remainder.is_gross:
            return detail
    return None


RULES: Sequence[Rule] = (
    accumulation.promoted_sums,
    addends.wrong_addend_in_a_line,
    rounding.rounded_twice,
    # A named loss or fault can be smaller than rounding's worst case, so these come before it.
    accumulation.replayed_accumulation,
    losses.changed_operands,
    addends.wrong_beta,
    losses.narrowed_scalar,
    losses.truncated_output,
    merges.replayed_merge,
    accumulation.accumulation_of_this_size,
    scaling.misapplied_scale,
    addends.addend_in_the_errors,
    faults.dropped_addend,
    faults.lost_or_repeated_terms,
    one_scale.one_wrong_scale,
    patterns.common_factor,
    patterns.lone_errors,
    rounding.full_width_sums,
    # From here on the errors are too large for rounding, and only evidence can excuse them.
    faults.addend_dropped_in_part,
    flushing.flushed_sums,
    losses.changed_operands_narrowly,
    rounding.sorted_sum,
    narrower_call,
    sums.merge_of_this_size,
    patterns.lone_truncation,
    rounding.truncated_sums,
)
_RULES_IN_NARROWER_CALL: Sequence[Rule] = (
    rounding.rounded_twice,
    accumulation.replayed_accumulation,
    losses.changed_operands,
    merges.replayed_merge,
    faults.dropped_addend,
    faults.lost_or_repeated_terms,
    rounding.full_width_sums,
    sums.merge_of_this_size,
)


def first_answer(inquiry: Inquiry, rules: Sequence[Rule]) -> Detail | None:
    for rule in rules:
        if (detail := rule(inquiry)) is not None:
            return detail
    return None


def unexplained(noise: float, beyond_bound: int, judged: int) -> Detail:
    """What is left when no rule answers."""
    if 0 < 2 * beyond_bound < judged and noise > 2**-8:
        return Detail(Label.LARGE_ERRORS, f"past any rounding error in {elements(beyond_bound)}")
    bits = max(0.0, -math.log2(noise)) if noise else 0
    return Detail(Label.LARGE_ERRORS, f"about {bits:.0f} bits were kept, and no known loss fits")


def elements(count: int) -> str:
    return f"{count:,} element{'s' * (count != 1)}"

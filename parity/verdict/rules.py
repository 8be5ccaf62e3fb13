"""The rules that judge a sample, in order. The first that answers decides."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from parity.core.formats import FP32, FP64, Format
from parity.core.labels import Detail, Label
from parity.numerics.product import Product
from parity.numerics.tensors import torch_dtype
from parity.verdict import (
    accumulation,
    addends,
    faults,
    flushing,
    losses,
    merges,
    one_scale,
    patterns,
    rounding,
    scaling,
    sums,
)
from parity.verdict.rounding import Inquiry
from parity.verdict.sample import Sample, round_to
from parity.verdict.scan import MIN_FOR_STATISTICS

Rule = Callable[[Inquiry], Detail | None]
_SHOWS_FP32 = FP32.unit_roundoff / 16  # most fp32 sums err by more, and no fp64 sum does


def narrower_call(inquiry: Inquiry) -> Detail | None:
    """Rule: the result passes as that of the same call in a narrower format, as under autocast."""
    sample = inquiry.sample
    for detail, product in _narrower_calls(inquiry):
        output = sample.output.to(torch_dtype(product.out_dtype))
        narrow = Sample(product, output, output)
        if not np.array_equal(narrow.kept, sample.kept):  # something overflowed
            continue
        if losses.is_wiped_out(sample, round_to(narrow.truth, product.out_dtype)):
            continue
        found = first_answer(Inquiry(narrow, probed=inquiry.probed), _RULES_IN_NARROWER_CALL)
        if found is None:
            continue
        if found.label != Label.NARROW_SUMS or product.dtype == sample.product.dtype:
            return found or detail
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
    accumulation.replayed_accumulation,
    losses.changed_operands,
    merges.replayed_merge,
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


def _narrower_calls(inquiry: Inquiry) -> Iterator[tuple[Detail, Product]]:
    product = inquiry.sample.product
    for format in sorted(losses.NARROWED, key=lambda each: each.precision):
        label = losses.NARROWED[format]
        if format.precision < product.out_dtype.precision and _came_from(inquiry, format):
            narrow = torch_dtype(format)
            c = None if product.c is None else product.c.to(narrow)
            stored = replace(product, c=c, out_dtype=format)
            yield Detail(Label.NARROW_SUMS, f"the result was rounded to {format}"), stored
            if format.precision < product.dtype.precision:
                cut = replace(stored, a=product.a.to(narrow), b=product.b.to(narrow))
                yield Detail(label, f"they and the result kept {format.precision} bits"), cut


def _came_from(inquiry: Inquiry, format: Format) -> bool:
    sample = inquiry.sample
    if np.array_equal(round_to(sample.result, format), sample.result):
        return True
    # fp32 sums leave no trace in the last bits if alpha or the addend follows in fp64.
    followed = (format, sample.format) == (FP32, FP64) and sample.wide.has_epilogue
    return followed and bool(np.median(inquiry.plain.gaps) > _SHOWS_FP32)

"""What a case costs, and whether this machine should try it."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from parity.core.case import Case
from parity.core.labels import NO_DETAIL, Detail
from parity.core.sizes import show_size

T = TypeVar("T")

_ELEMENT_WORK = 16  # making, moving and judging an element, in multiply-adds
SAMPLE_SIDE = 64  # the most rows or columns in a sample, which has a quarter of their outputs
_LEAST_SAMPLE_WORK = 2**28  # a smaller budget would save little, and weaken the verdict


def cpu_work(case: Case) -> int:
    return max(case.multiply_adds, _ELEMENT_WORK * (operand_elements(case) + outputs(case)))


def outputs(case: Case) -> int:
    return math.prod(case.out_shape)


def operand_elements(case: Case) -> int:
    """With the padding and gaps of the case's memory form."""
    total = 0
    for operand in case.roles.values():
        rows = math.prod(operand.shape[:-2]) * max(operand.shape[-2:], default=1)
        dense = math.prod(operand.shape) * operand.step + rows * operand.pad + operand.offset
        total += max(dense, operand.buffer_length)
    if case.out is True and (output := case.output):
        total += max(output.buffer_length - outputs(case), 0)
    return total


def sample_size(k: int, budget: int) -> tuple[int, int]:
    """The outputs in the twin's sample of a case, and the most rows or columns that they span."""
    lines = max(budget, _LEAST_SAMPLE_WORK) // (_ELEMENT_WORK * max(k, 1))
    side = min(max(lines, 4), SAMPLE_SIDE)
    return side**2 // 4, side


def memory_needed(case: Case, backends: int) -> int:
    """Each backend holds the operands and the result twice: in its mailbox, and as its own."""
    # An addend is in the output's format. An FP8 operand beside it is counted as if it were too.
    operands = operand_elements(case) * case.out_dtype.size
    results = (outputs(case) + bool(case.grad) * math.prod(case.result_shape)) * case.out_dtype.size
    # The reference never splits a line of K into blocks.
    reference = case.copied_elements * case.dtype.size + 64 * case.k
    return (operands + results) * (2 * backends + 1) + reference


def past_memory(case: Case, backends: int, budget: int) -> Detail:
    needed = memory_needed(case, backends)
    if needed <= budget:
        return NO_DETAIL
    sizes = f"it needs {show_size(needed)}, and has {show_size(budget)}"
    return Detail("past memory_budget", sizes)


def past_cpu_work(case: Case, budget: int) -> Detail:
    work = cpu_work(case)
    if work <= budget:
        return NO_DETAIL
    return Detail("past cpu_budget", f"it costs as much as {work:,} multiply-adds, of {budget:,}")


def batched(
    items: Iterable[T], bytes_of: Callable[[T], int], most_bytes: int, most_items: int
) -> Iterator[list[T]]:
    """Runs of items, in order. One that is past `most_bytes` stands alone."""
    batch: list[T] = []
    total = 0
    for item in items:
        size = bytes_of(item)
        if batch and (total + size > most_bytes or len(batch) == most_items):
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch

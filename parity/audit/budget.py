"""What a case costs, and whether this machine should try it."""

import math

from parity.core.case import Case
from parity.core.sizes import show_size

_ELEMENT_WORK = 16  # making, moving and judging an element, in multiply-adds


def cpu_work(case: Case) -> int:
    return max(case.multiply_adds, _ELEMENT_WORK * (operand_elements(case) + outputs(case)))


def outputs(case: Case) -> int:
    return math.prod(case.out_shape)


def operand_elements(case: Case) -> int:
    """With the padding and gaps of the case's memory form."""
    plain = sum(map(math.prod, case.shapes.values()))
    rows = math.prod(case.a_batch) * max(case.m, case.k) + math.prod(case.b_batch) * max(
        case.k, case.n
    )
    return plain * case.step + rows * case.pad + 2 * case.offset + case.addend_offset


def memory_needed(case: Case, backends: int) -> int:
    """Each backend holds the operands and the result twice: in its mailbox, and as its own."""
    operands = operand_elements(case) * case.out_dtype.size
    results = (outputs(case) + bool(case.grad) * math.prod(case.result_shape)) * case.out_dtype.size
    # A broadcast batch is written out for the reference, and a line of K is never cut into blocks.
    repeated = math.prod(case.batch) * (case.m + case.n) * case.k * (case.a_batch != case.b_batch)
    return (operands + results) * (2 * backends + 1) + repeated * case.dtype.size + 64 * case.k


def past_memory(case: Case, backends: int, budget: int) -> str:
    needed = memory_needed(case, backends)
    if needed <= budget:
        return ""
    return f"past memory_budget: it needs {show_size(needed)}, and has {show_size(budget)}"


def past_cpu_work(case: Case, budget: int) -> str:
    work = cpu_work(case)
    if work <= budget:
        return ""
    return f"past cpu_budget: it costs as much as {work:,} multiply-adds, of {budget:,}"

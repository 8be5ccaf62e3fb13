"""The largest case that a user may ask for. Stored runs and traces may name larger ones."""

import math

from parity.core.case import Case
from parity.core.errors import InputError

# As powers of two. A cube of 262,144 fills 384 GiB in bf16, and a tensor of 2^40 at least 1 TiB.
_MULTIPLY_ADDS, _ELEMENTS, _WEIGHT = 54, 40, 36


def check_shape(m: int, n: int, k: int, batch: int = 1) -> None:
    if (work := batch * m * n * k) > 2**_MULTIPLY_ADDS:
        what = f"{m}x{n}x{k}" + (f" in a batch of {batch:,}" if batch > 1 else "")
        raise InputError(
            f"{what} takes {work:.1e} multiply-adds, past the limit of 2^{_MULTIPLY_ADDS}, "
            "which is a cube of 262,144. Shrink the case."
        )
    m, n, k = max(m, 1), max(n, 1), max(k, 1)
    _check_elements(max(m * k, k * n, max(batch, 1) * m * n))


def check_size(case: Case) -> None:
    check_shape(case.m, case.n, case.k, math.prod(max(size, 1) for size in case.batch))
    # Without `case.roles`, which would double the time to read a long sweep.
    for shape, order, pad, step, offset in (
        (case.a_shape, case.layout[0], case.a_pad, case.a_step, case.a_offset),
        (case.b_shape, case.layout[1], case.b_pad, case.b_step, case.b_offset),
    ):
        row = shape[-2 if order == "t" else -1]
        elements = math.prod(shape)
        _check_elements(elements * step + elements // max(row, 1) * pad + offset)
    _check_elements(case.addend_offset)


def check_weight(n: int, k: int) -> None:
    """For `invariance`, which always multiplies the whole of it."""
    if n * k > 2**_WEIGHT:
        raise InputError(
            f"a weight of {n} x {k} is past the limit of 2^{_WEIGHT} elements. Shrink it."
        )


def _check_elements(elements: int) -> None:
    if elements > 2**_ELEMENTS:
        raise InputError(
            f"a tensor spans {elements:.1e} elements, past the limit of 2^{_ELEMENTS}. "
            "Shrink the case, or its pad, step or offset."
        )

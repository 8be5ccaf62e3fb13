"""The largest case that a user may ask for. Stored runs and traces may name larger ones."""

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
    check_elements(max(m * k, k * n, max(batch, 1) * m * n))


def check_weight(n: int, k: int) -> None:
    """For `invariance`, which always multiplies the whole of it."""
    if n * k > 2**_WEIGHT:
        raise InputError(
            f"a weight of {n} x {k} is past the limit of 2^{_WEIGHT} elements. Shrink it."
        )


def check_elements(elements: int) -> None:
    if elements > 2**_ELEMENTS:
        raise InputError(
            f"a tensor spans {elements:.1e} elements, past the limit of 2^{_ELEMENTS}. "
            "Shrink the case, or its pad, step or offset."
        )

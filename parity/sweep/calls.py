"""Describes a call that someone made, given its tensors' shapes and strides, as sweep settings."""

from collections.abc import Iterator
from itertools import product
from typing import Any, NamedTuple

from parity.core.choices import LAYOUTS
from parity.core.errors import InputError
from parity.core.formats import FORMATS, FP32, Format
from parity.core.operand import Operand, Shape

_FORMATS = {each.long_name: each for each in FORMATS.values()}


class Tensor(NamedTuple):
    shape: Shape
    dtype: str  # like float32
    strides: Shape | None = None  # None: contiguous

    def transposed(self) -> "Tensor":
        """The shape that a transpose flag makes of it. Strides are dropped."""
        return Tensor((*self.shape[:-2], *self.shape[:-3:-1]), self.dtype)


def named_format(name: str) -> Format:
    if name not in _FORMATS:
        raise InputError(f"dtype {name[:40]} is not audited")
    return _FORMATS[name]


def describe(op: str, a: Tensor, b: Tensor, c: Tensor | None = None) -> dict[str, Any]:
    """All but the memory form. Raises InputError with the reason, if no case can hold it."""
    dtype = named_format(a.dtype)
    for other in (b, c):
        if other and other.dtype != a.dtype:
            raise InputError(f"the operands mix {a.dtype} and {other.dtype}")
    return {"dtype": dtype, **describe_shapes(op, a, b, c)}


def describe_shapes(op: str, a: Tensor, b: Tensor, c: Tensor | None) -> dict[str, Any]:
    if not (a.shape and b.shape):
        raise InputError("cannot multiply: an operand has no dimensions")
    vector = "a" * (len(a.shape) == 1) + "b" * (len(b.shape) == 1)
    m, k = (1, *a.shape)[-2:]
    b_k, n = (*b.shape, 1) if "b" in vector else b.shape[-2:]
    if k != b_k:
        raise InputError(f"cannot multiply: K is {k} in one operand and {b_k} in the other")
    return {
        "op": op,
        "m": m,
        "n": n,
        "k": k,
        "a_batch": a.shape[:-2],
        "b_batch": b.shape[:-2],
        "vector": vector,
        "addend": c.shape if c else "none",
    }


def is_contiguous(tensor: Tensor) -> bool:
    return _fits(tensor, "n", step=1, pad=0) and not _is_expanded(tensor)


def order_of(tensor: Tensor) -> str:
    """`t` if its columns lie closer together than its rows, whatever else its strides do."""
    if tensor.strides is None or len(tensor.shape) < 2 or min(tensor.shape[-2:]) < 2:
        return "n"
    return "t" if 0 < tensor.strides[-2] < tensor.strides[-1] else "n"


def memory_form(a: Tensor, b: Tensor) -> dict[str, Any] | None:
    """The layout, pad, step and expand that give the operands their strides, if any do."""
    if a.strides is None and b.strides is None:
        return {}
    expand = "a" * _is_expanded(a) + "b" * _is_expanded(b)
    # One form for both is tried first, because it gives the case its shorter name.
    for (step, pad), layout in product(_gaps(a, b), LAYOUTS):
        if _fits(a, layout[0], step, pad) and _fits(b, layout[1], step, pad):
            return {"layout": layout, "pad": pad, "step": step, "expand": expand}
    form: dict[str, Any] = {"layout": "", "expand": expand}
    for role, tensor in (("a", a), ("b", b)):
        options = ((order, *gaps) for gaps, order in product(_gaps(tensor), "nt"))
        if not (found := next((each for each in options if _fits(tensor, *each)), None)):
            return None
        order, form[f"{role}_step"], form[f"{role}_pad"] = found
        form["layout"] += order
    return form


def _gaps(*tensors: Tensor) -> Iterator[tuple[int, int]]:
    """Each step and pad that could have led to these tensors' strides, the smallest first."""
    strides = {stride for x in tensors for stride in (x.strides or ())[-2:] if stride > 0}
    sizes = {size for x in tensors for size in x.shape[-2:]}
    for step in sorted({1, *strides}):
        pads = {max(stride - size * step, 0) for stride in strides for size in sizes}
        yield from ((step, pad) for pad in sorted({0, *pads}))


def _is_expanded(tensor: Tensor) -> bool:
    batch = zip(tensor.shape[:-2], tensor.strides or (), strict=False)
    return {stride for size, stride in batch if size > 1} == {0}


def _fits(tensor: Tensor, order: str, step: int, pad: int) -> bool:
    if order == "t" and len(tensor.shape) < 2:
        return False
    dense = Operand(FP32, tensor.shape)  # strides count elements, so any format will do
    actual = tensor.strides or dense.strides
    wanted = Operand(FP32, tensor.shape, order == "t", pad, step, 0, _is_expanded(tensor)).strides
    # A stride that is never taken can be anything.
    return 0 in tensor.shape or all(
        size == 1 or x == y for size, x, y in zip(tensor.shape, actual, wanted, strict=True)
    )

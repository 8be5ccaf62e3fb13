"""The case of a matmul that someone made, from its tensors' shapes and strides."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from parity.core.blocks import scales_of
from parity.core.choices import LAYOUTS
from parity.core.errors import InputError
from parity.core.formats import FP32
from parity.core.operand import Operand, by_columns
from parity.ops.matmul.case import Matmul, addend_format, split_forms
from parity.ops.op import Settings, Tensor, named_format


def case_of(tensors: Mapping[str, Tensor], settings: Settings) -> tuple[Matmul, bool]:
    a, b, c = tensors["a"], tensors["b"], tensors.get("c")
    form = memory_form(a, b)
    fields = {"dtype": a.format, "b_dtype": b.format, "out_dtype": a.format, **shapes(a, b, c)}
    fields |= split_forms(form or {"layout": _order_of(a) + _order_of(b)})
    fields |= {"a_offset": a.offset, "b_offset": b.offset, "addend_offset": c.offset if c else 0}
    if scale_b := tensors.get("scale_b"):
        scale_a = tensors["scale_a"].shape if "scale_a" in tensors else None
        fields["scales"] = scales_of(scale_a, scale_b.shape, a.shape, b.shape)
        fields["zero_points"] = "zero_b" in tensors
    fields |= settings
    if isinstance(fields["b_dtype"], str):  # a recorder names what its tensor holds unpacked
        fields["b_dtype"] = named_format(fields["b_dtype"])
    if fields.get("groups"):  # B's first axis counts them, and is no batch
        fields |= {"groups": tuple(fields["groups"]), "b_batch": (), "expand": ""}
    if (
        c
        and c.format != addend_format(fields["out_dtype"])
        and (c.format != a.format or a.format.size == 1)
    ):
        raise InputError(f"the operands mix {fields['out_dtype'].long_name} and {c.dtype}")
    return Matmul(**fields), form is None or bool(c and not is_contiguous(c))


def shapes(a: Tensor, b: Tensor, c: Tensor | None) -> dict[str, Any]:
    """As fields of a case."""
    if not (a.shape and b.shape):
        raise InputError("cannot multiply: an operand has no dimensions")
    vector = "a" * (len(a.shape) == 1) + "b" * (len(b.shape) == 1)
    m, k = (1, *a.shape)[-2:]
    b_k, n = (*b.shape, 1) if "b" in vector else b.shape[-2:]
    if k != b_k:
        raise InputError(f"cannot multiply: K is {k} in one operand and {b_k} in the other")
    return {
        "m": m,
        "n": n,
        "k": k,
        "a_batch": a.shape[:-2],
        "b_batch": b.shape[:-2],
        "vector": vector,
        "addend": c.shape if c else None,
    }


def is_contiguous(tensor: Tensor) -> bool:
    return _fits(tensor, "n", step=1, pad=0) and not _is_expanded(tensor)


def _order_of(tensor: Tensor) -> str:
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
    axes = by_columns(len(tensor.shape)) if order == "t" else ()
    # Strides count elements, so any format will do.
    return tensor.lies_as(Operand(FP32, tensor.shape, axes, pad, step, 0, _is_expanded(tensor)))

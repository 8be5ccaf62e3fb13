"""The case of an attention: softmax(scale * Q K^T + mask) V. Dropout is out of scope."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from parity.core.case import Case, Extent, Sizes
from parity.core.choices import ALL_FAMILIES
from parity.core.errors import InputError, bad_choice
from parity.core.formats import BF16, FP16, FP32, INT8
from parity.core.operand import Operand, Shape, read_shape, spell_shape
from parity.ops.op import Settings, Tensor, deferred

DTYPES = (BF16, FP16, FP32)
# These masks are operands. A boolean one is held as int8, and `boolean` is any that a user gave.
HELD_MASKS = ("padding", "random", "boolean", "bias", "bias_fp32")
MASKS = ("causal", "causal_end", "window=N", *HELD_MASKS)
FORMS = ("fused", "cache", "expanded")
FAMILIES = tuple(each for each in ALL_FAMILIES if each not in ("cancelling", "huge"))
_LENGTH_FIRST = (0, 2, 1, 3)
_UNUSED_CACHE = 67  # rows; a prime, so that no tile ends where the cache does
_SIDES = {"queries": "m", "keys": "n", "head_dim": "k"}
_make_operand = deferred("attention.operands", "make_operand")


@dataclass(frozen=True, slots=True)
class Attention(Case):
    """Each sample and head has M queries, N keys and a width of K.

    A `t` in the layout stores Q, or K and V, with the length before the heads.
    """

    OPTIONS: ClassVar[dict[str, Callable[[str], Any]]] = {
        **dict.fromkeys(("group", "v_dim"), int),
        "mask": str,
        "mask_shape": read_shape,
        "scale": float,
        **dict.fromkeys(("form", "inputs", "grad", "transpose"), str),
        "offset": int,
        "operands": str,
        "call": int,
    }

    op: str = "attention"
    _: KW_ONLY
    samples: int = 1
    heads: int = 1
    group: int = 1  # heads of Q for each of K and V
    v_dim: int = 0  # 0: as wide as Q and K
    mask: str = ""
    mask_shape: Shape = ()  # of a held mask, with four sizes; empty for its kind's usual one
    scale: float | None = None  # None: 1 / sqrt(K)
    # `fused`: slices of one QKV. `cache`: K and V have unused rows. `expanded`: their one head is
    # passed with stride 0.
    form: str = ""
    offset: int = 0  # elements by which Q, K and V are off alignment

    def _settle(self) -> None:
        _check_sizes(self)
        _check_call(self)
        if self.v_dim == self.k:
            object.__setattr__(self, "v_dim", 0)
        if self.mask_shape == self._usual_mask_shape:
            object.__setattr__(self, "mask_shape", ())

    @property
    def named_shape(self) -> Shape:
        return self.samples, self.heads, self.m, self.n, self.k

    @classmethod
    def named_fields(cls, shape: Shape, options: dict[str, Any]) -> dict[str, Any]:
        return options | dict(zip(("samples", "heads", *"mnk"), shape, strict=True))

    @property
    def kv_heads(self) -> int:
        return self.heads // self.group

    @property
    def factor(self) -> float:
        """Of the scores."""
        return 1 / math.sqrt(self.k) if self.scale is None else self.scale

    @property
    def window(self) -> int:
        return int(self.mask.partition("=")[2] or 0)

    @property
    def diagonal(self) -> int | None:
        """If the mask goes by position: query i may see no key past i + diagonal."""
        if self.mask == "causal_end" or self.window:
            return self.n - self.m
        return 0 if self.mask == "causal" else None

    @property
    def keyless(self) -> int:
        """How many of the first queries such a mask leaves with no key."""
        return max(-(self.diagonal or 0), 0)

    @property
    def _usual_mask_shape(self) -> Shape:
        if self.mask.startswith("bias"):
            return 1, self.heads, self.m, self.n
        return self.samples, 1, 1 if self.mask == "padding" else self.m, self.n

    def _describe_roles(self) -> dict[str, Operand]:
        roles, heads = {}, (self.heads, self.kv_heads, self.kv_heads)
        shapes = (self.m, self.k), (self.n, self.k), (self.n, self.v_dim or self.k)
        for index, role in enumerate("qkv"):
            order = _LENGTH_FIRST if self.layout[role != "q"] == "t" else ()
            offset, gap = self.offset, _UNUSED_CACHE * (self.form == "cache" and role != "q")
            if self.form == "fused":
                offset, gap = offset + sum(heads[:index]) * self.k, sum(heads) - heads[index]
            shape = self.samples, heads[index], *shapes[index]
            roles[role] = Operand(self.dtype, shape, order, offset=offset, gap=gap)
        if self.mask in HELD_MASKS:
            format = {"bias": self.dtype, "bias_fp32": FP32}.get(self.mask, INT8)
            roles["mask"] = Operand(format, self.mask_shape or self._usual_mask_shape)
        if self.grad:
            roles["g"] = Operand(self.dtype, self.out_shape, roles["q"].order)
        return roles

    def own_operand(self, seed: int, device: str, role: str) -> Any:
        return _make_operand(self, seed, device, role)

    @property
    def out_shape(self) -> Shape:
        return self.samples, self.heads, self.m, self.v_dim or self.k

    @property
    def factors(self) -> str:
        return "qkvg" if self.grad else "qkv"

    def summed_axis(self, role: str) -> tuple[int, int]:
        return self.roles[role].shape[-1], 1

    @property
    def batch(self) -> Shape:
        return self.samples, self.heads

    @property
    def multiply_adds(self) -> int:
        return self.samples * self.heads * self.m * self.n * (self.k + (self.v_dim or self.k))

    @property
    def copied_elements(self) -> int:
        """A mask that the call's own lines build."""
        return self.m * self.n if self.mask == "causal_end" or self.window else 0

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {"samples": self.samples, "kv_heads": self.kv_heads, "head_dim": self.k}
        return sizes | {"queries": self.m, "keys": self.n}

    def extent(self, sizes: Sizes) -> Extent:
        batch = sizes["samples"] * sizes["kv_heads"] * self.group
        return Extent(sizes["queries"], sizes["keys"], sizes["head_dim"], batch)

    def _as_fields(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The heads follow `kv_heads` and the group, and a mask's shape follows the sizes."""
        fields = {_SIDES.get(key, key): value for key, value in changes.items()}
        fields["heads"] = fields.pop("kv_heads", self.kv_heads) * fields.get("group", self.group)
        if self.mask_shape:
            sizes = (fields.get(key, getattr(self, key)) for key in ("samples", "heads", *"mn"))
            shape = tuple(
                x if old > 1 else 1 for x, old in zip(sizes, self.mask_shape, strict=True)
            )
            fields.setdefault("mask_shape", () if "mask" in fields else shape)
        return fields


def case_of(tensors: Mapping[str, Tensor], settings: Settings) -> tuple[Attention, bool]:
    """The roles are q, k, v and perhaps mask, whose dtype may be `bool`.

    `settings` are fields, such as `scale`, `grad`, or `mask` for a mask that goes by position.
    """
    q, k, v = (tensors[role] for role in "qkv")
    _check_tensors(q, k, v)
    fields = dict(settings)
    if mask := tensors.get("mask"):
        if fields.get("mask"):
            raise InputError("there is both a mask and is_causal. Fold the two into the mask.")
        fields["mask"] = _kind_of_mask(mask, q)
        fields["mask_shape"] = (1,) * (4 - len(mask.shape)) + tuple(mask.shape)
    sizes = q.shape[2], k.shape[2], q.shape[3]
    fields |= {"samples": q.shape[0], "heads": q.shape[1], "v_dim": v.shape[3]}
    fields |= {"group": group_of(q.shape[1], k.shape[1]), "offset": q.offset}
    plain = Attention(*sizes, q.format, q.format, **fields)
    for form in ("", "fused"):
        for layout in ("nn", "tt", "tn", "nt"):
            case = plain.changed(layout=layout, form=form)
            if case and all(tensors[role].lies_as(case.roles[role]) for role in "qkv"):
                return case, not q.offset == k.offset == v.offset
    return plain, True


def group_of(heads: int, kv_heads: int) -> int:
    if not (heads and kv_heads) or heads % kv_heads:
        raise InputError(
            f"{kv_heads} heads of K and V do not divide {heads} heads of Q. Make Q's a multiple of "
            "theirs. The order is batch x heads x length x width."
        )
    return heads // kv_heads


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    problem = ""
    if {len(each.shape) for each in (q, k, v)} != {4}:
        problem = "each needs four sizes"
    elif k.shape[:3] != v.shape[:3]:
        problem = "K and V differ in more than their width"
    elif (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        problem = f"Q and K differ in their {'width' if q.shape[0] == k.shape[0] else 'batch'}"
    elif not v.shape[3]:
        problem = "V is empty"
    if problem:
        shapes = "Q is {}, K is {} and V is {}".format(*(spell_shape(x.shape) for x in (q, k, v)))
        raise InputError(f"{shapes}: {problem}. The order is batch x heads x length x width.")
    if others := [each.dtype for each in (k, v) if each.format != q.format]:
        raise InputError(f"the operands mix {q.dtype} and {others[0]}. Give all in one format.")


def _kind_of_mask(mask: Tensor, q: Tensor) -> str:
    if mask.dtype == "bool":
        return "boolean"
    if mask.format not in (q.format, FP32):
        raise InputError(f"the mask is {mask.dtype}. Make it boolean, fp32 or of Q's format.")
    return "bias" if mask.format == q.format else "bias_fp32"


def _check_sizes(case: Attention) -> None:
    if min(*case.named_shape, case.group) < 1 or min(case.v_dim, case.offset) < 0:
        raise InputError("the batch, heads, queries, keys and widths must each be 1 or more.")
    if case.heads % case.group:
        raise InputError(f"{case.heads} heads do not divide into groups of {case.group}.")
    shape, scores = case.mask_shape, case.named_shape[:4]
    fits = len(shape) == 4 and all(x in (1, y) for x, y in zip(shape, scores, strict=True))
    if shape and not (fits and case.mask in HELD_MASKS):
        raise InputError(
            f"a mask of {spell_shape(shape)} does not fit scores of {spell_shape(scores)}. Each "
            "of its sizes is 1, or that of batch x heads x queries x keys."
        )


def _check_call(case: Attention) -> None:
    if case.dtype not in DTYPES or case.out_dtype != case.dtype or case.out or case.reuse:
        raise InputError("an attention is all in one of bf16, fp16 and fp32. Change the dtype.")
    if case.mask == "window=N" or (
        case.mask not in ("", *MASKS) and not re.fullmatch(r"window=[1-9][0-9]{0,11}", case.mask)
    ):
        raise bad_choice("mask", case.mask, ("none", *MASKS))
    for what, given, choices in (
        ("grad", case.grad, tuple("qkv")),
        ("form", case.form, FORMS),
        ("input family of an attention", case.inputs, FAMILIES),
    ):
        if given and given not in choices:
            raise bad_choice(what, given, choices)
    if case.scale is not None and not math.isfinite(case.scale):
        raise InputError("the scale must be finite.")
    if case.form == "fused" and (case.layout != "tt" or case.v_dim not in (0, case.k)):
        raise InputError("a fused QKV has the layout tt, and a V as wide as Q. Change those.")
    if case.form == "cache" and case.layout[1] == "t":
        raise InputError("a cache has its heads before its length. Use the layout nn or tn.")
    if case.form == "expanded" and (case.kv_heads > 1 or case.heads == 1):
        raise InputError("`expanded` repeats one head of K and V. Set kv_heads: 1, and more heads.")

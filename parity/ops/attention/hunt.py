"""The attentions that a hunt can draw, what a rule may say of one, and how to simplify it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from random import Random
from typing import Any

from parity.core.config import ATTENTION_BACKENDS, BackendSpec
from parity.core.errors import InputError
from parity.core.formats import Format
from parity.ops.attention.case import DTYPES, FORMS, HELD_MASKS, Attention
from parity.ops.op import Changes, DrawSizes, Menu, Traits

_BOUNDS = {"samples": (1, 8), "kv_heads": (1, 8), "head_dim": (12, 256)}
_BOUNDS |= {"queries": (1, 4096), "keys": (2, 8192)}
_MASKS = {"": 30, "causal": 30, "causal_end": 6, "window": 7, "padding": 9, "random": 9, "bias": 9}
_WINDOWS = (1, 2, 7, 16, 32, 33, 64, 100, 128, 256)
_GROUPS = (2, 2, 3, 4, 4, 7, 8)
_WIDTHS = (16, 32, 40, 64, 96, 128, 192)
_SCALES = (1.0, 0.5, 0.3, 0.125, 0.02)
_OFFSET = 8  # less would not be 16 bytes, which kernels need, and each crash costs a worker
_KEYLESS = 0.4  # of the masks that end at the bottom right may leave the first queries no key
_LAYOUTS = {"fused": ("tt",), "cache": ("nn", "tn")}


def menu(dtypes: Sequence[Format], every_call: bool) -> Menu:
    """Gradients are always drawn: an attention is mostly written with its backward pass."""
    if not set(dtypes) & set(DTYPES):
        raise InputError("an attention is in bf16, fp16 or fp32. Change --dtype.")
    few = {"any": 600, "overflow": 0}
    priors: dict[str, Mapping[Any, float]] = {
        "call": {"self-attention": 35, "cross-attention": 50, "decoding": 15},
        "layout": {"nn": 3, "tt": 3, "tn": 1, "nt": 1},
        "storage": {"": 55, **dict.fromkeys(FORMS, 14), "offset": 3},
        "mask": _MASKS,
        "gradient": {"": 45, "q": 21, "k": 17, "v": 17},
        "group": {"": 2, "group": 1},
        "v_dim": {"": 7, "v_dim": 1},
        "scale": {"": 4, "scale": 1},
        "samples": few,
        "kv_heads": few,
        # Kernels have an instance for each of a few widths, and tiles of 32 to 128 keys.
        "head_dim": {"any": 5, "edge": 1, "one": 0, "overflow": 0, 16: 15, 32: 20, 64: 25, 128: 2},
        "queries": {"edge": 30, 32: 8, 64: 10, "overflow": 1},
        "keys": {"edge": 25, 8: 12, 32: 12, 64: 22, "one": 1, "overflow": 1},
    }
    return Menu(_BOUNDS, priors)


def draw(traits: Traits, random: Random, draw_sizes: DrawSizes) -> Attention | None:
    (dtype, out_dtype), storage = traits["formats"], traits["storage"]
    if dtype not in DTYPES or out_dtype != dtype:
        return None
    form = storage if storage in FORMS else ""
    layouts = _LAYOUTS.get(form, [traits["layout"]])
    group = random.choice(_GROUPS) if traits["group"] or form == "expanded" else 1
    kind = Attention(
        *(1, 1, 1, dtype, dtype),
        layout=traits["layout"] if traits["layout"] in layouts else layouts[0],
        heads=group,
        group=group,
        v_dim=random.choice(_WIDTHS) if traits["v_dim"] and form != "fused" else 0,
        mask=_mask(traits["mask"], random),
        scale=random.choice(_SCALES) if traits["scale"] else None,
        form=form,
        offset=_OFFSET * (storage == "offset"),
        grad=traits["gradient"],
    )
    fixed = {"kv_heads": 1} if form == "expanded" else {}
    fixed |= {"queries": 1} if traits["call"] == "decoding" else {}
    is_square = traits["call"] == "self-attention"

    def complete(sizes: Mapping[str, int]) -> dict[str, int]:
        return {"queries": sizes["keys"], **sizes, **fixed}

    sides = [x for x in kind.sizes if x not in fixed and not (is_square and x == "queries")]
    if not (drawn := draw_sizes(sides, lambda sizes: kind.extent(complete(sizes)))):
        return None
    sizes = complete(drawn)
    if kind.copied_elements and random.random() > _KEYLESS:
        sizes["queries"], sizes["keys"] = sorted((sizes["queries"], sizes["keys"]))
    return kind.changed(**sizes)


def _mask(kind: str, random: Random) -> str:
    return f"window={random.choice(_WINDOWS)}" if kind == "window" else kind


def giants(dtype: Format) -> list[Attention]:
    """A mask past 2^32 elements, and K and V past 2^31."""
    if dtype not in DTYPES:
        return []
    length = 2**16 + 2**10
    return [
        Attention(length, length, 64, dtype, dtype, mask="causal_end"),
        Attention(16, 2**15 + 2**10, 128, dtype, dtype, samples=16, heads=32),
    ]


def backends(device: str) -> list[BackendSpec]:
    return [x for x in ATTENTION_BACKENDS if device == "cuda" or x.name in ("flash", "math")]


def same_kernel(case: Attention) -> list[Attention]:
    """One backward pass gives all three gradients."""
    return [replace(case, grad=each) for each in "qkv" if case.grad not in ("", each)]


def features(case: Attention) -> dict[str, Any]:
    """M, N and K stand aside for the op's own words."""
    lengths = {"queries": case.m, "keys": case.n}
    return {
        **dict.fromkeys("MNK", 0),
        "there is a mask": bool(case.mask),
        "there is an attn_mask": case.mask not in ("", "causal"),
        "is_causal is set": case.mask == "causal",
        "the mask goes by position": case.diagonal is not None,
        "mask": case.mask.partition("=")[0] or "none",
        "form": case.form or "dense",
        "there is a gradient": bool(case.grad),
        "the gradient is of Q or K": case.grad in ("q", "k"),
        "the gradient is of K or V": case.grad in ("k", "v"),
        "heads are grouped": case.group > 1,
        "V has another width": bool(case.v_dim),
        "there is a scale": case.scale is not None,
        "there is an offset": bool(case.offset),
        "Q has its length first": case.layout[0] == "t",
        "K and V have their length first": case.layout[1] == "t",
        "there is one query": case.m == 1,
        "queries = keys": case.m == case.n,
        "queries > keys": case.m > case.n,
        "queries < keys": case.m < case.n,
        "some query has no key": bool(case.keyless),
        "keys > window": case.n > case.window > 0,
        **case.sizes,
        "heads": case.heads,
        "window": case.window,
        "queries * keys": case.m * case.n,
        **{f"{side} % {2**i}": x % 2**i for side, x in lengths.items() for i in range(1, 9)},
        **{f"head_dim % {x}": case.k % x for x in (2, 4, 8, 16, 32, 64)},
    }


def variants(case: Attention, random: Random) -> list[Attention | None]:
    form, group = random.choice(FORMS), random.choice(_GROUPS)
    needs = {"group": group, "kv_heads": 1} if form == "expanded" else {}
    return [
        *(case.changed(mask=_mask(kind, random)) for kind in random.sample(list(_MASKS), 2)),
        case.changed(form=form, layout=_LAYOUTS.get(form, [case.layout])[0], **needs),
        case.changed(form=""),
        *(case.changed(grad=grad) for grad in random.sample(("", *"qkv"), 2)),
        case.changed(group=random.choice((1, group))),
        case.changed(v_dim=random.choice(_WIDTHS)),
        case.changed(scale=random.choice(_SCALES)),
        case.changed(queries=case.n),
        case.changed(**{random.choice(("samples", "kv_heads", "queries")): 1}),
    ]


def with_any_scale(case: Attention, random: Random) -> Attention | None:
    return case if case.scale is None else case.changed(scale=2 ** random.uniform(-5, 1))


def simpler(case: Attention) -> Changes:
    return [
        ("a dense copy of Q, K and V", {"form": "", "offset": 0}),
        ("the heads before the length", {"layout": "nn", "form": "", "transpose": ""}),
        ("K and V repeated for each head", {"group": 1, "kv_heads": case.heads, "form": ""}),
        ("no groups", {"group": 1}),
        ("groups of two", {"group": min(case.group, 2)}),
        ("no mask", {"mask": ""}),
        ("is_causal", {"mask": "causal" if case.mask else ""}),
        ("a mask of padding", {"mask": "padding" if case.mask in HELD_MASKS else case.mask}),
        ("a V as wide as Q", {"v_dim": 0}),
        ("the usual scale", {"scale": None}),
        ("the output", {"grad": ""}),
    ]


def padded(case: Attention, side: str, size: int) -> tuple[str, Attention | None]:
    if side == "keys":
        needs_mask = not case.mask or (case.mask == "causal" and case.m > case.n)
        mask = ("random" if case.mask else "padding") if needs_mask else case.mask
        return "masked ones", case.changed(keys=size, mask=mask) if size > case.n else case
    if side == "head_dim" and size > case.k:
        return "zeros, passing the old scale,", case.changed(head_dim=size, scale=case.factor)
    return "zeros", case.changed(queries=size) if side == "queries" else None


def gives_same_answer(case: Attention, other: Attention) -> bool:
    """Stored operands cannot change their shapes."""
    terms = attrgetter("named_shape", "v_dim", "scale", "grad")
    is_square_causal = case.m == case.n and (case.mask, other.mask) == ("causal_end", "causal")
    same_mask = case.mask == other.mask or is_square_causal
    same_shapes = case.group == other.group or not case.operands
    return terms(case) == terms(other) and same_mask and same_shapes

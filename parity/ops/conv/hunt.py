"""The convolutions that a hunt can draw, what a rule may say of one, and how to simplify it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from operator import attrgetter
from random import Random
from typing import Any

from parity.core.errors import InputError
from parity.core.formats import FORMATS, Format
from parity.ops.conv.case import AXES, STEPS, Conv
from parity.ops.op import Changes, DrawSizes, Menu, Traits

_RANKS = {"conv1d": 1, "conv2d": 2, "conv3d": 3}
_BOUNDS = {"samples": (1, 8), "filters": (1, 512), "channels": (1, 1024)}
_BOUNDS |= {"depth": (1, 16), "height": (1, 64), "width": (1, 256)}
_TAPS = (1, 1, 2, 3, 3, 3, 3, 4, 5, 7)
_STEPS = {"stride": (2, 2, 2, 3, 4), "padding": (1, 1, 1, 2, 3), "dilation": (2, 2, 3)}
_GROUPS = (2, 2, 3, 4, 8, 32)
_ROOMY = 64  # a length that every window fits


def menu(dtypes: Sequence[Format], every_call: bool) -> Menu:
    if not set(dtypes) & set(FORMATS.values()):
        raise InputError(f"a convolution is in one of {', '.join(FORMATS)}. Change --dtype.")
    priors: dict[str, Mapping[Any, float]] = {
        "call": {"conv1d": 20, "conv2d": 60, "conv3d": 20},
        "layout": {"nn": 3, "tt": 3, "tn": 1, "nt": 1},
        "form": {"dense": 76, "offset": 10},
        "extra": {"": 90, "gradient": 60} if every_call else {"": 1},
        **{key: {"": 2, key: 1} for key in ("stride", "dilation", "bias")},
        "padding": {"": 1, "padding": 1},
        "groups": {"": 6, "groups": 2, "depthwise": 1},
        # Unlike channels, these seldom lie on a tile's edge.
        **{side: {"any": 600} for side in ("samples", *AXES)},
    }
    return Menu(_BOUNDS, priors)


def draw(traits: Traits, random: Random, draw_sizes: DrawSizes) -> Conv | None:
    (dtype, out_dtype), rank = traits["formats"], _RANKS[traits["call"]]
    if traits["form"] not in ("dense", "offset") or traits["extra"] not in ("", "gradient"):
        return None
    groups = random.choice(_GROUPS) if traits["groups"] else 1
    fields: dict[str, Any] = {
        key: _per_axis(_STEPS[key], rank, random) for key in STEPS if traits[key]
    }
    fields |= {"layout": traits["layout"], "groups": groups, "bias": bool(traits["bias"])}
    if traits["form"] == "offset":
        fields[f"{random.choice('ab')}_offset"] = random.choice((1, 2, 4))
    if traits["extra"]:
        fields["grad"] = random.choice("aabbc" if traits["bias"] else "ab")
    shapes = (1, groups, *[_ROOMY] * rank), (groups, 1, *_per_axis(_TAPS, rank, random))
    try:
        kind = Conv(dtype, out_dtype, input=shapes[0], weight=shapes[1], **fields)
    except InputError:
        return None
    fixed = (
        {"channels": 1, "filters": random.choice((1, 1, 2))}
        if traits["groups"] == "depthwise"
        else {}
    )
    sides = [side for side in kind.sizes if side not in fixed]
    # An input's gradient has a sum for each input position, whatever the stride.
    extent = replace(kind, stride=(1,)).extent if kind.grad == "a" else kind.extent
    if not (sizes := draw_sizes(sides, lambda drawn: extent({**drawn, **fixed}))):
        return None
    for axis, window in zip(AXES[-rank:], kind.windows, strict=True):
        sizes[axis] = max(sizes[axis], window.span - 2 * window.padding)
    return kind.changed(**sizes, **fixed)


def _per_axis(choices: Sequence[int], rank: int, random: Random) -> tuple[int, ...]:
    """Mostly the same for all axes."""
    if random.random() < 0.75:
        return (random.choice(choices),) * rank
    return tuple(random.choices(choices, k=rank))


def features(case: Conv) -> dict[str, Any]:
    sizes, windows = dict.fromkeys(AXES, 1) | case.sizes, case.windows
    lowered = {"a": (case.weight[1], math.prod(case.input[2:])), "b": (case.m, case.k)}
    m, n = lowered.get(case.grad, (case.m, case.n))
    left_over = (
        (x + 2 * w.padding - w.span) % w.stride
        for x, w in zip(case.input[2:], windows, strict=True)
    )
    return {
        "M": m,
        "N": n,
        "there is a bias": case.bias,
        "there are groups": case.groups > 1,
        "it is depthwise": case.groups > 1 and case.weight[1] == 1,
        **{f"there is {key}": max(getattr(case, key)) > least for key, least in STEPS.items()},
        **{f"the {key} differs by axis": len(getattr(case, key)) > 1 for key in STEPS},
        "the stride leaves a remainder": any(left_over),
        "the kernel's sides differ": len(set(case.kernel)) > 1,
        "the input has its channels last": case.layout[0] == "t",
        "the weight has its channels last": case.layout[1] == "t",
        "the input has an offset": bool(case.a_offset),
        "the weight has an offset": bool(case.b_offset),
        "axes": len(windows),
        "groups": case.groups,
        "the kernel's longest side": max(case.kernel),
        **{f"the largest {key}": max(getattr(case, key)) for key in STEPS},
        **sizes,
        **{f"{side} % {x}": size % x for side, size in sizes.items() for x in (2, 4, 8, 16, 32)},
    }


def variants(case: Conv, random: Random) -> list[Conv | None]:
    rank = len(case.kernel)
    return [
        *(
            case.changed(**{key: _per_axis((STEPS[key], *_STEPS[key]), rank, random)})
            for key in STEPS
        ),
        case.changed(kernel=_per_axis(_TAPS, rank, random)),
        case.changed(groups=random.choice((1, *_GROUPS))),
        case.changed(bias=not case.bias),
        case.changed(**{f"{random.choice('ab')}_offset": random.randint(0, 4)}),
    ]


def simpler(case: Conv) -> Changes:
    fewer_axes = {key: getattr(case, key)[1:] or getattr(case, key) for key in STEPS}
    return [
        ("an aligned copy of the input", {"a_offset": 0}),
        ("an aligned copy of the weight", {"b_offset": 0}),
        ("the input with its channels first", {"layout": "n" + case.layout[1]}),
        ("the weight with its channels first", {"layout": case.layout[0] + "n"}),
        ("the backend's own way to reorder", {"transpose": ""}),
        ("no bias", {"bias": False}),
        ("one call for each group", {"groups": 1}),
        ("two groups", {"groups": min(case.groups, 2)}),
        *((f"no {key}", {key: (least,)}) for key, least in STEPS.items()),
        *((f"less {key}", {key: _less(getattr(case, key), least)}) for key, least in STEPS.items()),
        ("one axis less", {"kernel": case.kernel[1:] or case.kernel, **fewer_axes}),
        ("a smaller kernel", {"kernel": _less(case.kernel, 1)}),
    ]


def _less(sizes: Sequence[int], least: int) -> tuple[int, ...]:
    return tuple(max(size - 1, least) for size in sizes)


def gives_same_answer(case: Conv, other: Conv) -> bool:
    """At once, or in one call for each group. Stored operands cannot change their shapes."""
    terms = attrgetter("sizes", "windows", "bias")
    groups = (case.groups,) if case.operands else (case.groups, 1)
    return terms(case) == terms(other) and other.groups in groups

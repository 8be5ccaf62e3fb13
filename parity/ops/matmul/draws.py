"""The matmuls that a hunt can draw, with weight where kernels tend to break."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from random import Random
from typing import Any

from parity.core.case import Extent
from parity.core.choices import ACTIVATIONS, LAYOUTS
from parity.core.errors import InputError
from parity.core.formats import FP8, Format
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.validation import FUNCTIONS
from parity.ops.op import OVERFLOWS, DrawSizes, Menu, Traits

_CALLS = {"matmul": 58, "batched matmul": 6, "bmm": 8, "addmm": 12, "baddbmm": 5, "linear": 11}
_CALLS |= {"grouped_mm": 2, "activation": 2}
_INT8_CALLS = {call: _CALLS[call] for call in ("matmul", "batched matmul", "grouped_mm")}
_FP8_CALLS = {"tensor scales": 40, "row scales": 24, "1x128:128x128 scales": 16, "1x128 scales": 8}
_FP8_CALLS |= {"128x128:1x128 scales": 4, "scaled groups": 4}
_INT8_CALLS |= {"tensor scales": 16, "row scales": 40, "1x128:128x128 scales": 8}
_WEIGHT_CALLS = {"row scales": 30, "1x128 scales": 20, "1x64 scales": 8, "1x32 scales": 20}
_WEIGHT_CALLS |= {"1x16 scales": 4, "tensor scales": 4, "128x128 scales": 4, "scaled groups": 2}
_UNBATCHED = dict.fromkeys(_FP8_CALLS | _WEIGHT_CALLS, "scaled_mm")  # ops that get no batch
_UNBATCHED |= {"scaled groups": "grouped_mm", "grouped_mm": "grouped_mm", "activation": "linear"}
_FP8_OPTIONS = {"": 12, "fast_accum": 3, "mixed formats": 2, "scales and a bias": 2}
_WEIGHT_OPTIONS = {"": 12, "zero points": 8, "scales and a bias": 2}
_FORMS = {"dense": 76, "pad": 7, "offset": 10, "step": 2, "expand": 2, "out": 2}
_FORMS |= {"strided out": 3, "out as addend": 5, "strided addend": 5, "batch gap": 8, "reuse": 2}
# The forms that only some calls can have. Their weights make up for that.
_CALLS_WITH = {
    "out as addend": ("addmm", "baddbmm"),
    "strided addend": ("addmm", "baddbmm"),
    "batch gap": ("batched matmul", "bmm", "baddbmm"),
}
# For FP8 and int8, which libraries take in one layout and in multiples of 16.
_BYTE_LAYOUTS, _BYTE_PLACES = (1, 30, 1, 1), {16: 150, 32: 20, 64: 15, 128: 20}
_GIANT = 46_400  # its square is just past 2^31
_USUAL_BOUNDS = {"m": (1, 2048), "n": (1, 2048), "k": (1, 65536)}
_SCALARS = ((1.0, 1.0), (1.0, 1.0), (2.0, 4.0), (-2.0, 1.0), (1.0, 0.0), (2.0, -4.0), (0.0, 4.0))
_ANY_SCALARS = (1.0, 0.5, -0.75, 1.5, 0.1, -1.3, 0.015625)


def menu(dtypes: Sequence[Format], every_call: bool, b_dtypes: Sequence[Format] = ()) -> Menu:
    """With `b_dtypes`, B has one of them in every draw."""
    bounds = dict(_USUAL_BOUNDS)
    pairs = [(a, b) for a in dtypes for b in b_dtypes or [a]]
    priors: dict[str, Mapping[Any, float]] = {
        "call": {call: x for pair in pairs for call, x in _calls_in(*pair).items()},
        "layout": dict(zip(LAYOUTS, (3, 3, 2, 1), strict=True)),
        "form": _FORMS,
        "extra": {"": 90, "gradient": 6, "vector": 3, "empty": 1} if every_call else {"": 1},
    }
    if b_dtypes:
        priors["b_dtype"] = dict.fromkeys(b_dtypes, 1)
    if options := {name: x for pair in pairs for name, x in _options_in(*pair).items() if name}:
        priors["option"] = {"": _FP8_OPTIONS[""], **options}
    if all(b.size == 1 for _, b in pairs):
        bounds["k"] = 1, 2 * bounds["k"][1]  # lines of as many bytes as in 16 bits
        priors |= dict.fromkeys("nk", _BYTE_PLACES)
        priors["layout"] = dict(zip(LAYOUTS, _BYTE_LAYOUTS, strict=True))
    return Menu(bounds, priors)


def draw(traits: Traits, random: Random, draw_sizes: DrawSizes) -> Matmul | None:
    dtype, call, option = traits["formats"][0], traits["call"], traits.get("option", "")
    b_dtype = traits.get("b_dtype", dtype)
    if call not in _calls_in(dtype, b_dtype) or option not in _options_in(dtype, b_dtype):
        return None
    if call not in _CALLS_WITH.get(traits["form"], (call,)):
        return None
    fields = _batches(call, random)
    batch = max(math.prod(fields["a_batch"]), math.prod(fields["b_batch"]))
    if not (sizes := draw_sizes("mnk", lambda x: Extent(x["m"], x["n"], x["k"], batch))):
        return None
    fields |= sizes
    fields["dtype"], fields["out_dtype"] = traits["formats"]
    fields["layout"], fields["b_dtype"] = traits["layout"], b_dtype
    if traits["extra"] == "empty":
        fields[random.choice("mnk")] = 0
    elif traits["extra"] == "vector":
        role, side = random.choice(("am", "bn"))
        fields |= {"vector": role, side: 1, f"{role}_batch": (), "layout": "nn"}
    if option and "scale" not in call:
        return None
    fields |= _scaling(call, option, fields) if "scale" in call else _epilogue(fields, random)
    if fields["op"] == "grouped_mm":
        fields["groups"] = _groups(fields["m"], random)
    elif call == "activation":
        fields |= {"addend": (fields["n"],), "activation": random.choice(ACTIVATIONS)}
    fields |= _form(traits["form"], fields, random)
    if traits["extra"] == "gradient":
        fields["grad"] = random.choice("ab" if fields.get("addend") is None else "abc")
    try:
        return Matmul(**fields)
    except InputError:
        return None


def with_any_scalars(case: Matmul, random: Random) -> Matmul | None:
    """Beside an addend with NaN in it beta is often 0, at which the addend must not be read."""
    if not FUNCTIONS[case.op].scalars or case.scales:
        return case
    alpha, beta = (random.choice((x, *_ANY_SCALARS)) for x in (case.alpha, case.beta))
    if case.inputs == "nonfinite" and random.random() < 2 / 3:
        beta = 0.0
    return case.changed(alpha=alpha, beta=beta)


def giants(dtype: Format) -> list[Matmul]:
    shapes = (_GIANT, _GIANT, 8), (_GIANT, 8, _GIANT), (8, _GIANT, _GIANT)
    return [Matmul(*shape, dtype, dtype) for shape in shapes]


def _calls_in(a: Format, b: Format) -> dict[str, int]:
    if a.size > 1:
        return _CALLS if a == b else _WEIGHT_CALLS
    return _INT8_CALLS if a.is_integer else _FP8_CALLS


def _options_in(a: Format, b: Format) -> dict[str, int]:
    if a in FP8:
        return {name: x for name, x in _FP8_OPTIONS.items() if a == b or name != "mixed formats"}
    return _WEIGHT_OPTIONS if b.size == 1 else {"": 1}


def _batches(call: str, random: Random) -> dict[str, Any]:
    if call in _UNBATCHED:
        return {"op": _UNBATCHED[call], "a_batch": (), "b_batch": ()}
    op, batch = call.removeprefix("batched "), (random.choice((1, 2, 2, 3, 4, 5, 8, 17)),)
    if call in ("matmul", "addmm") or (op == "linear" and random.random() < 0.7):
        return {"op": op, "a_batch": (), "b_batch": ()}
    if random.random() < 0.02:
        batch = (random.choice(OVERFLOWS) + 1,)
    if op == "linear":
        return {"op": op, "a_batch": batch, "b_batch": ()}
    pairs = [(batch, batch), (batch, ()), ((), batch), ((2, *batch), batch), ((2, 1), batch)]
    a_batch, b_batch = random.choice(pairs) if op == "matmul" else pairs[0]
    return {"op": op, "a_batch": a_batch, "b_batch": b_batch}


def _epilogue(fields: dict[str, Any], random: Random) -> dict[str, Any]:
    op, m, n = FUNCTIONS[fields["op"]], fields["m"], fields["n"]
    if op.addend == "optional":
        return {"addend": random.choice([(n,), (n,), None])}
    if op.addend == "never":
        return {}
    alpha, beta = random.choice(_SCALARS)
    addend = (*fields["a_batch"], m, n) if fields["a_batch"] or random.random() < 0.6 else (n,)
    return {"addend": addend, "alpha": alpha, "beta": beta}


def _scaling(call: str, option: str, fields: dict[str, Any]) -> dict[str, Any]:
    if option == "mixed formats":
        fields["b_dtype"] = FP8[1 - FP8.index(fields["dtype"])]
    return {
        "scales": "row" if call == "scaled groups" else call.removesuffix(" scales"),
        "fast_accum": option == "fast_accum",
        "zero_points": option == "zero points",
        "addend": (fields["n"],) if option == "scales and a bias" else None,
    }


def _groups(m: int, random: Random) -> tuple[int, ...]:
    ends = sorted(random.randint(0, m) for _ in range(random.choice((1, 3, 7))))
    return tuple(end - start for start, end in pairwise([0, *ends, m]))


def _strided(name: str, random: Random) -> dict[str, Any]:
    amount = random.choice((1, 2, 3, 8))
    parts = random.sample([("pad", amount), ("offset", amount), ("layout", "t")], 2)
    return {f"{name}_{key}": value for key, value in parts[: random.choice((1, 1, 2))]}


def _form(form: str, fields: dict[str, Any], random: Random) -> dict[str, Any]:
    if form == "dense":
        return {}
    roles = random.choice(("a", "b", "ab"))
    if form == "out":
        return {"out": True}
    if form == "reuse":
        return {"reuse": True, "out": random.random() < 0.3}
    if form == "batch gap":
        return {"batch_gap": random.choice((1, 3, 8)), "out": random.random() < 0.2}
    if form == "strided out":
        return {"out": True, **_strided("out", random)}
    if form in ("out as addend", "strided addend"):
        whole = {"addend": (*fields["a_batch"], fields["m"], fields["n"])}
        if form == "strided addend":
            return whole | _strided("addend", random) | {"out": random.random() < 0.4}
        return {**whole, "out": "addend", **random.choice([{}, _strided("addend", random)])}
    if form == "expand":
        return {"expand": "".join(role for role in roles if fields[f"{role}_batch"])}
    if form == "offset" and fields.get("addend") and random.random() < 0.3:
        return {"addend_offset": random.choice((1, 2, 4))}
    amount = 2 if form == "step" else random.choice((1, 1, 2, 3, 4, 8))
    if form != "step" and fields["b_dtype"].size == 1:  # libraries take only multiples of 16 bytes
        amount *= random.choice((1, 16))
    return {f"{role}_{form}": amount for role in roles}

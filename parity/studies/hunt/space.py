"""The cases that a hunt can draw, with weight where kernels tend to break."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from random import Random
from typing import Any

from parity.core.arithmetic import arithmetic_of
from parity.core.case import Case
from parity.core.choices import ACTIVATIONS, LAYOUTS, OPS
from parity.core.errors import InputError
from parity.core.formats import E2M1, FORMATS, FP8, Format
from parity.studies.resizing import changed

Traits = dict[str, Any]  # one value of each trait; a case is drawn from these

_CALLS = {"matmul": 58, "batched matmul": 6, "bmm": 8, "addmm": 12, "baddbmm": 5, "linear": 11}
_CALLS |= {"grouped_mm": 2, "activation": 2}
_INT8_CALLS = {call: _CALLS[call] for call in ("matmul", "batched matmul", "grouped_mm")}
_FP8_CALLS = {"tensor scales": 40, "row scales": 24, "1x128:128x128 scales": 16, "1x128 scales": 8}
_FP8_CALLS |= {"128x128:1x128 scales": 4, "scaled groups": 4}
_UNBATCHED = dict.fromkeys(_FP8_CALLS, "scaled_mm")  # the ops of calls that take no batch
_UNBATCHED |= {"scaled groups": "grouped_mm", "grouped_mm": "grouped_mm", "activation": "linear"}
_FP8_OPTIONS = {"": 12, "fast_accum": 3, "mixed formats": 2, "scales and a bias": 2}
_FORMS = {"dense": 76, "pad": 7, "offset": 10, "step": 2, "expand": 2, "out": 3}
# How a side is placed: anywhere, on a multiple of that number, next to a tile's edge, on a power of
# two, at 1, or where an index passes a power of two.
_PLACES: dict[Any, float] = {"any": 20, 8: 24, 16: 7, 32: 5, 64: 7, 128: 5, "edge": 18, "power": 6}
_PLACES |= {"one": 6, "overflow": 2}
# For FP8 and int8, which libraries take in one layout and in multiples of 16.
_BYTE_LAYOUTS, _BYTE_PLACES = (1, 30, 1, 1), {16: 150, 32: 20, 64: 15, 128: 20}
_TILES = (8, 16, 32, 64, 128, 256)
_OVERFLOWS = (2**15, 2**16)  # of an index into one side, a matrix or a batch
_GIANT = 46_400  # its square is just past 2^31
_USUAL_BOUNDS = {"m": (1, 2048), "n": (1, 2048), "k": (1, 65536)}
_SCALARS = ((1.0, 1.0), (1.0, 1.0), (2.0, 4.0), (-2.0, 1.0), (1.0, 0.0), (2.0, -4.0), (0.0, 4.0))


@dataclass(frozen=True, slots=True)
class Limits:
    """What keeps draws quick on a device. Work is counted in elements of operands and outputs."""

    work: int
    multiply_adds_per_element: int
    has_giants: bool = False


LIMITS = {"cpu": Limits(2**18, 48), "cuda": Limits(2**22, 1024, has_giants=True)}


def work_of(m: int, n: int, k: int, batch: int, limits: Limits) -> int:
    return batch * ((m + n) * k + m * n + m * n * k // limits.multiply_adds_per_element)


class Space:
    """With `examples`, a draw is one of them at another size, within the sizes that they span."""

    def __init__(
        self, examples: Sequence[Case], dtypes: Sequence[Format], device: str, *, every_call: bool
    ) -> None:
        """`every_call` adds gradients, vectors and empty operands, which kernels seldom take."""
        self.limits, self.bounds = LIMITS[device], dict(_USUAL_BOUNDS)
        self.plain_calls_only = not (every_call or examples)
        self.examples = [case for case in examples if not dtypes or case.dtype in dtypes]
        if examples and not self.examples:
            raise InputError("no case of the config has that --dtype. Drop one of the two.")
        self.priors: dict[str, dict[Any, float]] = {side: dict(_PLACES) for side in "mnk"}
        if self.examples:
            sizes = {side: [getattr(case, side) for case in self.examples] for side in "mnk"}
            self.bounds = {side: (min(each), max(each)) for side, each in sizes.items()}
            # Examples that differ only in size are one kind of call.
            kinds = {_kind_of(case): case for case in self.examples}
            self.priors["example"] = dict.fromkeys(kinds.values(), 1)
            return
        if E2M1 in dtypes:
            raise InputError("no backend multiplies e2m1, so it cannot be hunted. Use e4m3.")
        formats: dict[Any, float] = {}
        for dtype in dtypes or FORMATS.values():
            arithmetic = arithmetic_of(dtype)
            usual, *others = arithmetic.outputs
            formats[dtype, usual] = 3 if arithmetic.on_tensor_cores or device == "cpu" else 1
            formats |= {(dtype, other): 0.5 for other in others}
        self.priors |= {
            "formats": formats,
            "call": {call: x for dtype, _ in formats for call, x in _calls_in(dtype).items()},
            "layout": dict(zip(LAYOUTS, (3, 3, 2, 1), strict=True)),
            "form": dict(_FORMS),
            "extra": {"": 90, "gradient": 6, "vector": 3, "empty": 1} if every_call else {"": 1},
        }
        if set(dtypes) & set(FP8):
            self.priors["option"] = dict(_FP8_OPTIONS)
        if all(dtype.size == 1 for dtype, _ in formats):
            self.bounds["k"] = 1, 2 * self.bounds["k"][1]  # lines of as many bytes as in 16 bits
            self.priors |= dict.fromkeys("nk", _PLACES | _BYTE_PLACES)
            self.priors["layout"] = dict(zip(LAYOUTS, _BYTE_LAYOUTS, strict=True))

    def case(self, traits: Traits, random: Random, most_work: int) -> Case | None:
        """None if these traits make no call."""
        if example := traits.get("example"):
            sizes = self._sizes(traits, math.prod(example.batch), random, most_work)
            vectors = {side: 1 for side, role in ("ma", "nb") if role in example.vector}
            return changed(example, **sizes | vectors)
        dtype, call, option = traits["formats"][0], traits["call"], traits.get("option", "")
        if call not in _calls_in(dtype) or (option and dtype not in FP8):
            return None
        fields = _batches(call, random)
        batch = max(math.prod(fields["a_batch"]), math.prod(fields["b_batch"]))
        fields |= self._sizes(traits, batch, random, most_work)
        if work_of(fields["m"], fields["n"], fields["k"], batch, self.limits) > 4 * most_work:
            return None
        fields["dtype"], fields["out_dtype"] = traits["formats"]
        fields["layout"] = traits["layout"]
        if traits["extra"] == "empty":
            fields[random.choice("mnk")] = 0
        elif traits["extra"] == "vector":
            role, side = random.choice(("am", "bn"))
            fields |= {"vector": role, side: 1, f"{role}_batch": (), "layout": "nn"}
        fields |= _scaling(call, option, fields) if dtype in FP8 else _epilogue(fields, random)
        if fields["op"] == "grouped_mm":
            fields["groups"] = _groups(fields["m"], random)
        elif call == "activation":
            fields |= {"addend": (fields["n"],), "activation": random.choice(ACTIVATIONS)}
        fields |= _form(traits["form"], fields, random)
        if traits["extra"] == "gradient":
            fields["grad"] = random.choice("ab" if fields.get("addend") is None else "abc")
        try:
            return Case(**fields)
        except InputError:
            return None

    def giants(self, memory: int) -> list[Case]:
        """A case for each tensor in which it has more than 2^31 elements, if memory allows."""
        formats = [pair for pair in self.priors.get("formats", ()) if pair[0] == pair[1]]
        shapes = (_GIANT, _GIANT, 8), (_GIANT, 8, _GIANT), (8, _GIANT, _GIANT)
        smallest = min(formats, key=lambda pair: pair[0].size, default=None)
        if not (self.limits.has_giants and smallest) or 4 * _GIANT**2 * smallest[0].size > memory:
            return []
        return [Case(*shape, *smallest) for shape in shapes]

    def allows(self, side: str, size: int) -> bool:
        low, high = self.bounds[side]
        return low <= size <= high or not self.examples

    def size(self, side: str, place: Any, random: Random, highest: int | None = None) -> int:
        low, high = self.bounds[side]
        top = high if highest is None else max(low, min(high, highest))
        # Even in the logarithm, or nearly every size would be large.
        size = int(math.exp(random.uniform(math.log(low + 1), math.log(top + 2)))) - 1
        if isinstance(place, int):
            placed = -(-size // place) * place
        elif place == "edge":
            tile = random.choice(_TILES)
            placed = max(size // tile, 1) * tile + random.choice((-1, 1))
        else:
            placed = {"power": 1 << max(size, 1).bit_length() - 1, "one": 1}.get(place, size)
        return placed if self.allows(side, placed) and placed else max(low, min(size, high))

    def _sizes(self, traits: Traits, batch: int, random: Random, most_work: int) -> dict[str, int]:
        sizes = {side: self.size(side, traits[side], random) for side in "mnk"}
        free = [side for side in "mnk" if traits[side] != "overflow"]
        for side in "mnk" if len(free) < 3 else ():
            if side not in free:
                # Just past the limit: alone, or as a factor of one of its matrices' sizes.
                other = random.choice([1, *(sizes[each] for each in "mnk" if each != side)])
                size = random.choice(_OVERFLOWS) // max(other, 1) + random.randint(1, 9)
                sizes[side] = size if self.allows(side, size) else sizes[side]
        for _ in range(20):
            if work_of(sizes["m"], sizes["n"], sizes["k"], batch, self.limits) <= most_work:
                break
            side = random.choice(free or "mnk")
            sizes[side] = self.size(side, traits[side], random, highest=sizes[side] // 2)
        return sizes


def _kind_of(case: Case) -> tuple[object, ...]:
    addend = case.addend and tuple(size == 1 for size in case.addend)
    options = {**case.options, "addend": addend, "inputs": "", "operands": ""}
    return case.op, case.dtype, case.out_dtype, case.layout, frozenset(options.items())


def _calls_in(dtype: Format) -> dict[str, int]:
    return _FP8_CALLS if dtype in FP8 else _INT8_CALLS if dtype.is_integer else _CALLS


def _batches(call: str, random: Random) -> dict[str, Any]:
    if call in _UNBATCHED:
        return {"op": _UNBATCHED[call], "a_batch": (), "b_batch": ()}
    op, batch = call.removeprefix("batched "), (random.choice((1, 2, 2, 3, 4, 5, 8, 17)),)
    if call in ("matmul", "addmm") or (op == "linear" and random.random() < 0.7):
        return {"op": op, "a_batch": (), "b_batch": ()}
    if random.random() < 0.02:
        batch = (random.choice(_OVERFLOWS) + 1,)
    if op == "linear":
        return {"op": op, "a_batch": batch, "b_batch": ()}
    pairs = [(batch, batch), (batch, ()), ((), batch), ((2, *batch), batch), ((2, 1), batch)]
    a_batch, b_batch = random.choice(pairs) if op == "matmul" else pairs[0]
    return {"op": op, "a_batch": a_batch, "b_batch": b_batch}


def _epilogue(fields: dict[str, Any], random: Random) -> dict[str, Any]:
    op, m, n = OPS[fields["op"]], fields["m"], fields["n"]
    if op.addend == "optional":
        return {"addend": random.choice([(n,), (n,), None])}
    if op.addend == "never":
        return {}
    alpha, beta = random.choice(_SCALARS)
    addend = (*fields["a_batch"], m, n) if fields["a_batch"] or random.random() < 0.6 else (n,)
    return {"addend": addend, "alpha": alpha, "beta": beta}


def _scaling(call: str, option: str, fields: dict[str, Any]) -> dict[str, Any]:
    return {
        "scales": "row" if call == "scaled groups" else call.removesuffix(" scales"),
        "fast_accum": option == "fast_accum",
        "b_dtype": FP8[1 - FP8.index(fields["dtype"])] if option == "mixed formats" else None,
        "addend": (fields["n"],) if option == "scales and a bias" else None,
    }


def _groups(m: int, random: Random) -> tuple[int, ...]:
    ends = sorted(random.randint(0, m) for _ in range(random.choice((1, 3, 7))))
    return tuple(end - start for start, end in pairwise([0, *ends, m]))


def _form(form: str, fields: dict[str, Any], random: Random) -> dict[str, Any]:
    if form == "dense":
        return {}
    roles = random.choice(("a", "b", "ab"))
    if form == "out":
        return {"out": True}
    if form == "expand":
        return {"expand": "".join(role for role in roles if fields[f"{role}_batch"])}
    if form == "offset" and fields.get("addend") and random.random() < 0.3:
        return {"addend_offset": random.choice((1, 2, 4))}
    amount = 2 if form == "step" else random.choice((1, 1, 2, 3, 4, 8))
    if form != "step" and fields["dtype"].size == 1:  # libraries take only multiples of 16 bytes
        amount *= random.choice((1, 16))
    return {f"{role}_{form}": amount for role in roles}

"""The cases that a hunt can draw, with weight where kernels tend to break."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from random import Random
from typing import Any

from parity.audit.budget import operand_elements, outputs
from parity.core.arithmetic import arithmetic_of
from parity.core.case import Case, Extent, Sizes
from parity.core.errors import InputError
from parity.core.formats import ACTIVATION_FORMATS, E2M1, FORMATS, FP8, WEIGHT_FORMATS, Format
from parity.ops import op_of
from parity.ops.matmul import MATMUL, draws
from parity.ops.op import OVERFLOWS, Menu, Op, Traits

# How a side is placed: anywhere, on a multiple of that number, next to a tile's edge, on a power of
# two, at 1, or where an index passes a power of two.
_PLACES: dict[Any, float] = {"any": 20, 8: 24, 16: 7, 32: 5, 64: 7, 128: 5, "edge": 18, "power": 6}
_PLACES |= {"one": 6, "overflow": 2}
_TILES = (8, 16, 32, 64, 128, 256)
_DENSE_WITH_SHAPES = 4  # times rarer, since with fixed sizes the other forms are what is left
_BATCH_WITH_SHAPES = 4  # matrices in a batch, where one is all the work that a draw may take
_REUSED = 0.03  # the share of a config's draws
_GIANT_COPIES = 4  # of its largest tensor, that trying a giant takes


@dataclass(frozen=True, slots=True)
class Limits:
    """What keeps draws quick on a device. Work is counted in elements of operands and outputs."""

    work: int
    multiply_adds_per_element: int
    has_giants: bool = False


LIMITS = {"cpu": Limits(2**18, 48), "cuda": Limits(2**22, 1024, has_giants=True)}


class Space:
    """With `examples`, a draw is one of them at another size, within the sizes that they span."""

    def __init__(
        self,
        examples: Sequence[Case],
        dtypes: Sequence[Format],
        device: str,
        *,
        every_call: bool,
        ops: Sequence[Op[Any]] = (),
        shapes: Sequence[tuple[int, int, int]] = (),
        b_dtypes: Sequence[Format] = (),
        takes_out: bool = True,
    ) -> None:
        """`every_call` adds gradients, vectors and empty operands, which kernels seldom take.

        With `shapes`, every draw has one of them as its M, N and K.
        """
        self.shapes, self.takes_out = shapes, takes_out
        self.limits, self.plain_calls_only = LIMITS[device], not (every_call or examples)
        self.bounds: dict[str, tuple[int, int]] = {}
        self.priors: dict[str, dict[Any, float]] = {}
        self._ops: dict[str, Op[Any]] = {}  # by the trait `call`
        self._unused: dict[Op[Any], set[str]] = {}  # the traits that only other ops have
        self.examples = [
            case
            for case in examples
            if (not dtypes or case.dtype in dtypes) and (not ops or op_of(case) in ops)
            if not b_dtypes or case.roles["b"].format in b_dtypes
        ]
        if self.examples:
            self._follow_examples()
        elif examples:
            chosen = {"--dtype": dtypes, "--b-dtype": b_dtypes, "--op": ops}
            flags = " and ".join(flag for flag, values in chosen.items() if values)
            raise InputError(f"no case of the config has that {flags}. Drop one of the two.")
        elif E2M1 in dtypes:
            raise InputError("no backend multiplies e2m1, but as a weight. Use --b-dtype e2m1.")
        elif b_dtypes:
            dtypes = dtypes or ACTIVATION_FORMATS
            _check_weights(dtypes, b_dtypes, ops)
            self._follow_menus({MATMUL: draws.menu(dtypes, every_call, b_dtypes)}, dtypes, device)
        else:
            dtypes = dtypes or [*FORMATS.values()]
            menus = {op: op.menu(dtypes, every_call) for op in ops or [MATMUL]}
            self._follow_menus(menus, dtypes, device)
        self.plain_calls_only &= "extra" in self.priors  # an op may draw its gradients anyway
        if shapes and self.bounds.keys() - set("mnk"):
            raise InputError("--shape is for matmuls. Fix another op's sizes in a config.")
        if shapes and "form" in self.priors:
            self.priors["form"]["dense"] /= _DENSE_WITH_SHAPES

    def _follow_examples(self) -> None:
        for case in self.examples:
            for side, size in case.sizes.items():
                low, high = self.bounds.get(side, (size, size))
                self.bounds[side] = min(low, size), max(high, size)
        self.priors = {side: dict(_PLACES) for side in self.bounds}
        # Examples that differ only in size are one kind of call.
        kinds = {_kind_of(case): case for case in self.examples}
        self.priors["example"] = dict.fromkeys(kinds.values(), 1)

    def _follow_menus(
        self, menus: dict[Op[Any], Menu], dtypes: Sequence[Format], device: str
    ) -> None:
        self.bounds = {side: ends for each in menus.values() for side, ends in each.bounds.items()}
        self.priors = {side: dict(_PLACES) for side in self.bounds}
        formats = self.priors["formats"] = {}
        for dtype in dtypes:
            arithmetic = arithmetic_of(dtype)
            usual, *others = arithmetic.outputs
            formats[dtype, usual] = 3 if arithmetic.on_tensor_cores or device == "cpu" else 1
            others += arithmetic_of(dtype, scaled=True).outputs if dtype.is_integer else ()
            formats |= {(dtype, other): 0.5 for other in others}
        for op, menu in menus.items():
            self._ops |= dict.fromkeys(menu.priors["call"], op)
            for trait, weights in menu.priors.items():
                self.priors.setdefault(trait, {}).update(weights)
        for op, menu in menus.items():
            self._unused[op] = self.priors.keys() - {"formats", *menu.bounds, *menu.priors}

    def case(self, traits: Traits, random: Random, most_work: int) -> Case | None:
        """None if these traits make no call."""
        draw_sizes = partial(self._sizes, traits, random, most_work)
        example: Case | None = traits.get("example")
        if example is None:
            drawn: Case | None = self._ops[traits["call"]].draw(traits, random, draw_sizes)
            return drawn
        sizes = draw_sizes(list(example.sizes), example.extent)
        case = example.changed(**sizes, inputs="normal", operands="") if sizes else None
        if case and "reuse" in case.OPTIONS and random.random() < _REUSED:
            return case.changed(reuse=True) or case
        return case

    def takes(self, case: Case) -> bool:
        has_shape = not self.shapes or (case.m, case.n, case.k) in self.shapes
        return has_shape and (self.takes_out or not case.out)

    def unused_traits(self, case: Case) -> Collection[str]:
        return self._unused.get(op_of(case), ())

    def work(self, m: int, n: int, k: int, batch: int) -> int:
        return batch * ((m + n) * k + m * n + m * n * k // self.limits.multiply_adds_per_element)

    def giants(self, memory: int, hunters: int) -> list[Case]:
        """A case for each tensor in which it has more than 2^31 elements, if memory allows.

        Each of the hunters keeps the room that its operands took.
        """
        formats = [x for x, out in self.priors.get("formats", ()) if x == out and x.size > 1]
        if not (self.limits.has_giants and formats) or self.shapes or "b_dtype" in self.priors:
            return []
        dtype = min(formats, key=lambda each: each.size)

        def needs(case: Case) -> int:
            held = operand_elements(case) + outputs(case)
            return _GIANT_COPIES * int(held * dtype.size * hunters + case.copied_elements)

        return [case for op in self._unused for case in op.giants(dtype) if needs(case) <= memory]

    def allows(self, side: str, size: int) -> bool:
        return not self.examples or self.bounds[side][0] <= size <= self.bounds[side][1]

    def size(self, side: str, place: Any, random: Random, highest: int | None = None) -> int:
        low, high = self.bounds[side]
        top = high if highest is None or highest > high else max(low, highest)
        # Even in the logarithm, or nearly every size would be large.
        size = int((low + 1) * ((top + 2) / (low + 1)) ** random.random()) - 1
        if isinstance(place, int):
            placed = -(-size // place) * place
        elif place == "edge":
            tile = random.choice(_TILES)
            placed = max(size // tile, 1) * tile + random.choice((-1, 1))
        else:
            placed = {"power": 1 << max(size, 1).bit_length() - 1, "one": 1}.get(place, size)
        return placed if placed and self.allows(side, placed) else max(low, min(size, high))

    def _sizes(
        self,
        traits: Traits,
        random: Random,
        most_work: int,
        sides: Sequence[str],
        extent: Callable[[Sizes], Extent],
    ) -> dict[str, int] | None:
        if self.shapes:
            sizes = dict(zip("mnk", shape := random.choice(self.shapes), strict=True))
            most = _BATCH_WITH_SHAPES * max(most_work, self.work(*shape, 1))
            return sizes if self.work(*extent(sizes)) <= most else None
        sizes = {side: self.size(side, traits[side], random) for side in sides}
        free = [side for side in sides if traits[side] != "overflow"]
        for side in sides if len(free) < len(sides) else ():
            if side not in free:
                # Just past the limit: alone, or as a factor of one of its matrices' sizes.
                other = random.choice([1, *(sizes[each] for each in sides if each != side)])
                size = random.choice(OVERFLOWS) // max(other, 1) + random.randint(1, 9)
                sizes[side] = size if self.allows(side, size) else sizes[side]
        for _ in range(7 * len(sides)):
            if self.work(*extent(sizes)) <= most_work:
                return sizes
            side = random.choice(free or sides)
            sizes[side] = self.size(side, traits[side], random, highest=sizes[side] // 2)
        # A config's own sizes are hunted however large they are.
        return sizes if self.examples or self.work(*extent(sizes)) <= 4 * most_work else None


def _check_weights(
    dtypes: Sequence[Format], b_dtypes: Sequence[Format], ops: Sequence[Op[Any]]
) -> None:
    if set(ops) - {MATMUL}:
        raise InputError("--b-dtype is for matmuls. Drop it, or --op.")
    for a, b in product(dtypes, b_dtypes):
        if not ((a in ACTIVATION_FORMATS and b in WEIGHT_FORMATS) or a == b or {a, b} == {*FP8}):
            raise InputError(
                f"{a} cannot be multiplied by {b}. With --dtype bf16, fp16 or fp32, --b-dtype is "
                f"one of {', '.join(map(str, WEIGHT_FORMATS))}."
            )


def _kind_of(case: Case) -> tuple[object, ...]:
    addend = "c" in case.roles and tuple(size == 1 for size in case.roles["c"].shape)
    options = {**case.options, "addend": addend, "inputs": "", "operands": ""}
    return case.op, case.dtype, case.out_dtype, case.layout, frozenset(options.items())

"""The case of a convolution. `a` is its input, `b` its weight and `c` its bias."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, NamedTuple

from parity.core.case import Case, Extent, Sizes
from parity.core.errors import InputError, bad_choice
from parity.core.formats import FORMATS
from parity.core.operand import Operand, Shape, read_shape, spell_shape
from parity.ops.op import Settings, Tensor

AXES = ("depth", "height", "width")  # a convolution has the last one, two or three
STEPS = {"stride": 1, "padding": 0, "dilation": 1}  # each at its default, which is its least value


class Window(NamedTuple):
    """How the kernel moves along one axis."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def span(self) -> int:
        return self.dilation * (self.taps - 1) + 1

    def positions(self, length: int) -> int:
        return (length + 2 * self.padding - self.span) // self.stride + 1


@dataclass(frozen=True, slots=True)
class Conv(Case):
    """Each sample and group is one product: M filters by N positions, over K channels and taps.

    A `t` in the layout stores that operand with its channels last.
    """

    OPTIONS: ClassVar[dict[str, Callable[[str], Any]]] = {
        **dict.fromkeys(("weight", *STEPS), read_shape),
        "groups": int,
        "bias": bool,
        **dict.fromkeys(("inputs", "grad", "transpose"), str),
        **dict.fromkeys(("a_offset", "b_offset"), int),
        "operands": str,
        "call": int,
    }

    m: int = field(init=False)
    n: int = field(init=False)
    k: int = field(init=False)
    op: str = "conv"
    _: KW_ONLY
    input: Shape  # samples x channels x each axis
    weight: Shape  # filters x channels of one group x each axis
    # One number for all axes, or one for each.
    stride: Shape = (1,)
    padding: Shape = (0,)  # zeros at both ends
    dilation: Shape = (1,)
    groups: int = 1
    bias: bool = False
    a_offset: int = 0
    b_offset: int = 0

    def _settle(self) -> None:
        _check_shapes(self)
        for key in STEPS:
            if len(set(steps := getattr(self, key))) == 1:
                object.__setattr__(self, key, steps[:1])
        _check_call(self)
        for side, size in zip("mnk", self.extent(self.sizes), strict=False):
            object.__setattr__(self, side, size)

    @property
    def named_shape(self) -> Shape:
        return self.input

    @classmethod
    def named_fields(cls, shape: Shape, options: dict[str, Any]) -> dict[str, Any]:
        return {**options, "input": shape, "weight": options["weight"]}

    @property
    def kernel(self) -> Shape:
        return self.weight[2:]

    @property
    def windows(self) -> list[Window]:
        rank = len(self.kernel)
        steps = (each * (rank // len(each)) for each in (self.stride, self.padding, self.dilation))
        return list(map(Window, self.kernel, *steps))

    @property
    def multiplies_zeros(self) -> bool:
        """Whether its product has zeros that are in no operand, which a library may well skip."""
        if self.grad == "a":
            return max(*self.kernel, *self.stride) > 1 or any(self.padding)
        return self.grad != "c" and any(self.padding)

    def _describe_roles(self) -> dict[str, Operand]:
        a, b = (channels_last(len(self.input)) if x == "t" else () for x in self.layout)
        roles = {
            "a": Operand(self.dtype, self.input, a, offset=self.a_offset),
            "b": Operand(self.dtype, self.weight, b, offset=self.b_offset),
        }
        if self.bias:
            roles["c"] = Operand(self.dtype, self.weight[:1])
        if self.grad:
            roles["g"] = Operand(self.dtype, self.out_shape)
        return roles

    @property
    def out_shape(self) -> Shape:
        return self.input[0], self.weight[0], *map(Window.positions, self.windows, self.input[2:])

    @property
    def factors(self) -> str:
        return {"": "ba", "a": "bg", "b": "ga", "c": "g"}[self.grad]

    def summed_axis(self, role: str) -> tuple[int, int]:
        return math.prod(self.roles[role].shape[role != "c" :]), 1

    @property
    def batch(self) -> Shape:
        return self.input[0], self.groups

    @property
    def copied_elements(self) -> int:
        """The patches, and the weight for each sample."""
        if self.grad == "a":
            lines, k = self.weight[1] + math.prod(self.input[2:]), self.m * math.prod(self.kernel)
            return math.prod(self.batch) * lines * k
        return math.prod(self.batch) * (self.m + self.n) * self.k

    @property
    def sizes(self) -> dict[str, int]:
        """Filters and channels are those of one group."""
        lengths = dict(zip(AXES[-len(self.kernel) :], self.input[2:], strict=True))
        filters, channels = self.weight[0] // self.groups, self.weight[1]
        return {"samples": self.input[0], "filters": filters, **lengths, "channels": channels}

    def extent(self, sizes: Sizes) -> Extent:
        lengths = (sizes[axis] for axis in AXES[-len(self.kernel) :])
        n = math.prod(max(count, 1) for count in map(Window.positions, self.windows, lengths))
        k = sizes["channels"] * math.prod(self.kernel)
        return Extent(sizes["filters"], n, k, sizes["samples"] * self.groups)

    def _as_fields(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The two shapes follow the sizes, the groups and a `kernel`."""
        sizes = {side: changes.pop(side, size) for side, size in self.sizes.items()}
        groups, kernel = changes.get("groups", self.groups), changes.pop("kernel", self.kernel)
        lengths = (sizes[axis] for axis in AXES[-len(kernel) :])
        changes["input"] = sizes["samples"], groups * sizes["channels"], *lengths
        changes["weight"] = groups * sizes["filters"], sizes["channels"], *kernel
        return changes


def channels_last(rank: int) -> Shape:
    return 0, *range(2, rank), 1


def case_of(tensors: Mapping[str, Tensor], settings: Settings) -> tuple[Conv, bool]:
    a, b = tensors["a"], tensors["b"]
    if others := [each.dtype for each in tensors.values() if each.format != a.format]:
        raise InputError(f"the operands mix {a.dtype} and {others[0]}")
    orders = [_order_of(a), _order_of(b)]
    case = Conv(
        **{"out_dtype": a.format, **settings, **{key: tuple(settings[key]) for key in STEPS}},
        dtype=a.format,
        layout="".join(order or "n" for order in orders),
        input=a.shape,
        weight=b.shape,
        bias="c" in tensors,
        a_offset=a.offset,
        b_offset=b.offset,
    )
    return case, not all(orders)


def _order_of(tensor: Tensor) -> str:
    """Empty if it is dense in neither order."""
    for letter, order in (("n", ()), ("t", channels_last(len(tensor.shape)))):
        if tensor.lies_as(Operand(tensor.format, tensor.shape, order)):
            return letter
    return ""


def _check_shapes(case: Conv) -> None:
    input, weight, rank = spell_shape(case.input), spell_shape(case.weight), len(case.kernel)
    if len(case.input) != len(case.weight) or not 1 <= rank <= len(AXES):
        raise InputError(
            f"an input of {input} and a weight of {weight} make no convolution. Both have 3, 4 or "
            "5 sizes: samples or filters, channels, and the axes, like 2x64x9x11 and 8x64x3x3."
        )
    if min(*case.input[1:], *case.weight, case.groups) < 1 or case.input[0] < 0:
        raise InputError("groups and sizes must be 1 or more. Only the samples may be 0.")
    if case.input[1] != case.groups * case.weight[1]:
        raise InputError(
            f"the input has {case.input[1]} channels, and {case.groups} group"
            f"{'s' * (case.groups > 1)} of {case.weight[1]} cannot take them. The weight's second "
            "size is the input's, divided by `groups`."
        )
    if case.weight[0] % case.groups:
        raise InputError(
            f"{case.weight[0]} filters do not divide into {case.groups} groups. Make the weight's "
            "first size a multiple of `groups`."
        )
    for key, least in STEPS.items():
        if len(steps := getattr(case, key)) not in (1, rank) or min(steps) < least:
            raise InputError(
                f"a {key} of {spell_shape(steps)} does not fit. Give one number of {least} or "
                f"more, or one for each of the {rank} axes."
            )


def _check_call(case: Conv) -> None:
    for axis, window, length in zip(AXES[::-1], case.windows[::-1], case.input[::-1], strict=False):
        if window.positions(length) < 1:
            raise InputError(
                f"the kernel spans {window.span} of a padded {axis} of "
                f"{length + 2 * window.padding}. Enlarge the input or the padding."
            )
    if case.dtype.name not in FORMATS or case.out_dtype != case.dtype or case.out:
        raise InputError(f"a convolution is all in one of {', '.join(FORMATS)}. Change the dtype.")
    if case.grad not in ("", *"abc"):
        raise bad_choice("grad", case.grad, tuple("abc"))
    if case.grad == "c" and not case.bias:
        raise InputError("`grad: c` is the bias's gradient. Add `bias: true`.")
    if min(case.a_offset, case.b_offset) < 0:
        raise InputError("offsets must be 0 or more.")
    if case.inputs == "nonfinite" and case.multiplies_zeros:
        raise InputError(
            "infinity times a padding zero has no one right answer. Choose other inputs, or drop "
            "the padding and the input's gradient."
        )

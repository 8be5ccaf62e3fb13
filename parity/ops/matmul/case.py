"""The case of a matmul: `activation(alpha * a @ b + beta * c)`, with any scales and groups."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, TypeGuard

from parity.core.arithmetic import Arithmetic, arithmetic_of
from parity.core.blocks import parse_scales, spell_scales
from parity.core.case import Case, Extent, Sizes
from parity.core.formats import BF16, FP8, FP32, Format, parse_format
from parity.core.operand import Operand, Shape, broadcast, by_columns, read_shape
from parity.ops.matmul.validation import validate

# The parts of a memory form that a and b each have. `pad` stands for `a_pad` and `b_pad` together.
FORM_KEYS = ("pad", "step", "offset")
# The usual memory forms of the addend and of `out`.
DENSE_ADDEND = {"addend_offset": 0, "addend_pad": 0, "addend_layout": "n"}
DENSE_OUT = {"out_offset": 0, "out_pad": 0, "out_layout": "n"}
FACTORS = {"": "ab", "a": "gb", "b": "ag", "c": "g"}  # by the gradient that is asked for


@dataclass(frozen=True, slots=True)
class Matmul(Case):
    """Shapes are logical: `a` is M x K and `b` is K x N, however they are stored."""

    OPTIONS: ClassVar[dict[str, Callable[[str], Any]]] = {
        "inputs": str,
        "a_batch": read_shape,
        "b_batch": read_shape,
        "vector": str,
        "addend": read_shape,
        "alpha": float,
        "beta": float,
        "grad": str,
        "out": lambda text: text if text == "addend" else True,
        "transpose": str,
        **{prefix + key: int for key in FORM_KEYS for prefix in ("", "a_", "b_")},
        "addend_offset": int,
        "addend_pad": int,
        "addend_layout": str,
        "out_pad": int,
        "out_offset": int,
        "out_layout": str,
        "batch_gap": int,
        "reuse": bool,
        "expand": str,
        "b_dtype": parse_format,
        "scales": str,
        "zero_points": bool,
        "fast_accum": bool,
        "groups": lambda text: tuple(map(int, text.split("+"))),
        "activation": str,
        "operands": str,
        "call": int,
    }

    op: str = "matmul"
    _: KW_ONLY
    a_batch: Shape = ()
    b_batch: Shape = ()
    vector: str = ""  # the operands that are 1-D: a (M is 1), b (N is 1) or ab
    addend: Shape | None = None  # the shape of c, which broadcasts to the output
    alpha: float = 1.0
    beta: float = 1.0
    # The memory forms of a and b. `Operand` says what each part means.
    a_pad: int = 0
    b_pad: int = 0
    a_step: int = 1
    b_step: int = 1
    a_offset: int = 0
    b_offset: int = 0
    addend_offset: int = 0
    addend_pad: int = 0
    addend_layout: str = "n"
    out_pad: int = 0
    out_offset: int = 0
    out_layout: str = "n"
    batch_gap: int = 0  # of every tensor that has a batch
    expand: str = ""  # the operands whose batch has stride 0: a, b or ab
    # How a name spells the encodings of a and b, which `roles` hold.
    b_dtype: Format | None = None  # where it is not `dtype`
    scales: str = ""  # A's block and B's, as `parse_scales` reads them; or B's alone
    zero_points: bool = False  # of B
    fast_accum: bool = False  # FP8 sums may stay in the tensor core for all of K
    groups: tuple[int, ...] = ()  # the rows of A that each matrix of B multiplies
    activation: str = ""  # applied last

    def _settle(self) -> None:
        if self.b_dtype is not None and self.b_dtype == self.dtype:
            object.__setattr__(self, "b_dtype", None)
        if self.scales:
            object.__setattr__(self, "scales", spell_scales(*parse_scales(self.scales)))
        validate(self)

    @property
    def named_shape(self) -> Shape:
        return self.m, self.n, self.k

    @classmethod
    def named_fields(cls, shape: Shape, options: dict[str, Any]) -> dict[str, Any]:
        return dict(zip("mnk", shape, strict=True)) | split_forms(options)

    @property
    def options(self) -> dict[str, Any]:
        """What A's and B's memory forms share is said once."""
        given = super(Matmul, self).options
        for key in FORM_KEYS:
            if f"a_{key}" in given and given[f"a_{key}"] == given.get(f"b_{key}"):
                del given[f"b_{key}"]
                given = {key if old == f"a_{key}" else old: x for old, x in given.items()}
        return given

    @property
    def is_plain(self) -> bool:
        """Whether it is `alpha * a @ b + beta * c` alone, in one of `FORMATS`."""
        return self.dtype.size > 1 and not (self.scales or self.groups or self.activation)

    @property
    def is_weight_only(self) -> bool:
        """Whether B is quantised, and A is not."""
        return bool(self.scales) and self.dtype.size > 1

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.dtype, scaled=bool(self.scales))

    @property
    def offsets(self) -> list[int]:
        """The row of A at which each group ends."""
        return list(accumulate(self.groups))

    @property
    def batch(self) -> Shape:
        return broadcast(self.a_batch, self.b_batch)

    @property
    def a_shape(self) -> Shape:
        return (self.k,) if "a" in self.vector else (*self.a_batch, self.m, self.k)

    @property
    def b_shape(self) -> Shape:
        if self.groups:
            return len(self.groups), self.k, self.n
        return (self.k,) if "b" in self.vector else (*self.b_batch, self.k, self.n)

    @property
    def out_shape(self) -> Shape:
        if not self.vector:
            return *self.batch, self.m, self.n
        rows = () if "a" in self.vector else (self.m,)
        columns = () if "b" in self.vector else (self.n,)
        return (*self.batch, *rows, *columns)

    @property
    def factors(self) -> str:
        return FACTORS[self.grad]

    def summed_axis(self, role: str) -> tuple[int, int]:
        shape = self.roles[role].distinct_shape
        return (self.k, self.n) if role == "b" else (shape[-1] if shape else 1, 1)

    def _describe_roles(self) -> dict[str, Operand]:
        a, b = self.a_shape, self.b_shape
        a_order = by_columns(len(a)) if self.layout[0] == "t" else ()
        b_order = by_columns(len(b)) if self.layout[1] == "t" else ()
        a_form = self.a_pad, self.a_step, self.a_offset, "a" in self.expand, self.batch_gap
        b_form = self.b_pad, self.b_step, self.b_offset, "b" in self.expand, self.batch_gap
        a_block, b_block = parse_scales(self.scales) if self.scales else (None, None)
        roles = {
            "a": Operand(self.dtype, a, a_order, *a_form, None if self.is_weight_only else a_block),
            "b": Operand(
                self.b_dtype or self.dtype, b, b_order, *b_form, b_block, self.zero_points
            ),
        }
        if self.scales:
            roles |= roles["a"].companions("a") | roles["b"].companions("b")
        if self.out_dtype in FP8:
            roles["scale_out"] = Operand(FP32, ())
        if self.addend is not None:
            form = self.addend_layout, self.addend_pad, self.addend_offset
            roles["c"] = self._like_the_result(addend_format(self.out_dtype), self.addend, *form)
        if self.grad:
            roles["g"] = Operand(self.dtype, self.out_shape)
        return roles

    @property
    def output(self) -> Operand | None:
        if self.out is not True:
            return self.roles["c"] if self.out else None
        form = self.out_layout, self.out_pad, self.out_offset
        return self._like_the_result(self.out_dtype, self.out_shape, *form)

    def _like_the_result(
        self, format: Format, shape: Shape, layout: str, pad: int, offset: int
    ) -> Operand:
        order = by_columns(len(shape)) if layout == "t" else ()
        return Operand(format, shape, order, pad, offset=offset, gap=self.batch_gap)

    @property
    def copied_elements(self) -> int:
        return math.prod(self.batch) * (self.m + self.n) * self.k * (self.a_batch != self.b_batch)

    # These two do without the roles, which would double the time to read a long sweep.

    def _dense_elements(self) -> int:
        shapes = [self.a_shape, self.b_shape, *[self.out_shape] * bool(self.grad)]
        return sum(map(math.prod, shapes if self.addend is None else [*shapes, self.addend]))

    def _longest_buffer(self) -> int:
        if self.out or self.addend_pad or self.batch_gap:
            tensors = [*self._describe_roles().values(), self.output]
            return max(each.buffer_length for each in tensors if each)
        longest = self.addend_offset
        for shape, order, pad, step, offset in (
            (self.a_shape, self.layout[0], self.a_pad, self.a_step, self.a_offset),
            (self.b_shape, self.layout[1], self.b_pad, self.b_step, self.b_offset),
        ):
            row, elements = shape[-2 if order == "t" else -1], math.prod(shape)
            longest = max(longest, elements * step + elements // max(row, 1) * pad + offset)
        return longest

    @property
    def sizes(self) -> dict[str, int]:
        sizes = {"m": self.m, "n": self.n, "k": self.k}
        for role in self.vector:
            del sizes["m" if role == "a" else "n"]
        return sizes

    def extent(self, sizes: Sizes) -> Extent:
        return Extent(sizes.get("m", 1), sizes.get("n", 1), sizes["k"], math.prod(self.batch))

    def _as_fields(self, changes: dict[str, Any]) -> dict[str, Any]:
        """An addend and groups follow the sizes that they span."""
        if self.groups and "groups" not in changes:
            changes["groups"] = refit_groups(self.groups, changes.get("m", self.m))
        if self.addend and "addend" not in changes:
            tail = [
                changes.get(side, size) if size == getattr(self, side) else size
                for size, side in zip(reversed(self.addend), "nm", strict=False)
            ]
            changes["addend"] = (*self.addend[: -len(tail)], *reversed(tail))
        return changes

    def without_values(self) -> "Matmul":
        if (self.inputs, self.operands, self.alpha, self.beta) == ("normal", "", 1, 1):
            return self
        alpha, beta = _stand_in(self.alpha, 2), _stand_in(self.beta, 4)
        if self.activation:  # other scalars could take its input below zero
            alpha = beta = 1.0
        return replace(self, inputs="normal", operands="", alpha=alpha, beta=beta)


def is_plain_matmul(case: Case) -> TypeGuard[Matmul]:
    """Profiles of cuBLAS, and explain's rewrites and orders, are for these alone."""
    return isinstance(case, Matmul) and case.is_plain


def addend_format(out_dtype: Format) -> Format:
    """The result's, but cuBLAS adds a bf16 bias before it quantises a result."""
    return BF16 if out_dtype in FP8 else out_dtype


def _stand_in(scalar: float, power: int) -> float:
    """0 and 1 stay, because libraries branch on them."""
    return scalar if scalar in (0, 1) else math.copysign(power, scalar)


def refit_groups(groups: tuple[int, ...], m: int) -> tuple[int, ...]:
    """As many groups, with the same shares of `m` rows."""
    if not groups:
        return ()
    ends = [end * m // max(sum(groups), 1) for end in accumulate(groups[:-1])]
    return tuple(end - start for start, end in pairwise([0, *ends, m]))


def split_forms(settings: dict[str, Any]) -> dict[str, Any]:
    """Turns a `pad` for both operands into `a_pad` and `b_pad`, and the same for the other keys."""
    shared = {
        f"{role}_{key}": settings[key] for key in FORM_KEYS if key in settings for role in "ab"
    }
    return shared | {key: value for key, value in settings.items() if key not in FORM_KEYS}

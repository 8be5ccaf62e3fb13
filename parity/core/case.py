"""One call to audit: its op, shapes, formats, inputs and memory form."""

import math
import re
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields
from functools import cached_property
from itertools import accumulate, pairwise, zip_longest
from typing import Any

from parity.core.arithmetic import Arithmetic, arithmetic_of
from parity.core.blocks import parse_scales, spell_scales
from parity.core.errors import InputError, bad_choice
from parity.core.formats import E2M1, FP8, FP32, SCALED_FORMATS, Format, parse_format
from parity.core.operand import Operand, Shape


@dataclass(frozen=True, slots=True)
class Op:
    """Which parts of `alpha * a @ b + beta * c` a call takes."""

    a_batch_rank: int | None  # None: any
    b_batch_rank: int | None
    addend: str = "never"  # never, optional or always
    scalars: bool = False
    vectors: tuple[str, ...] = ()
    scales: str = "never"  # as `addend`
    grouped: bool = False


OPS = {
    "matmul": Op(None, None, vectors=("a", "b", "ab")),
    "bmm": Op(1, 1),
    "addmm": Op(0, 0, addend="always", scalars=True),
    "baddbmm": Op(1, 1, addend="always", scalars=True),
    "linear": Op(None, 0, addend="optional", vectors=("a",)),
    "scaled_mm": Op(None, None, addend="optional", scalars=True, scales="always"),
    "grouped_mm": Op(0, 0, scales="optional", grouped=True),
}
ACTIVATIONS = ("relu", "gelu", "gelu_tanh")
LAYOUTS = ("nn", "nt", "tn", "tt")
TRANSPOSES = ("flag", "view", "copy")
# In the order of `Family` in numerics/csrc/generate.h.
FAMILIES = (
    "normal",
    "uniform",
    "positive",
    "integers",
    "cancelling",
    "wide",
    "outliers",
    "subnormal",
    "huge",
    "nonfinite",
)
MAX_ELEMENTS = 2**62
MAX_GROUPS = 4096
# The parts of a memory form that a and b each have. `pad` stands for `a_pad` and `b_pad` together.
FORM_KEYS = ("pad", "step", "offset")


@dataclass(frozen=True)
class Case:
    """Shapes are logical: `a` is M x K and `b` is K x N, however they are stored.

    Raises InputError for a call that cannot be made.
    """

    m: int
    n: int
    k: int
    dtype: Format
    out_dtype: Format
    op: str = "matmul"
    layout: str = "nn"
    inputs: str = "normal"
    a_batch: Shape = ()
    b_batch: Shape = ()
    vector: str = ""  # the operands that are 1-D: a (M is 1), b (N is 1) or ab
    addend: Shape | None = None  # the shape of c, which broadcasts to the output
    alpha: float = 1.0
    beta: float = 1.0
    grad: str = ""  # audit the gradient of a, b or c instead of the output
    out: bool = False  # the call writes into a tensor that it is given
    transpose: str = ""  # how a `t` operand reaches the call; empty for the backend's own way
    # The memory forms of a and b. `Operand` says what each part means.
    a_pad: int = 0
    b_pad: int = 0
    a_step: int = 1
    b_step: int = 1
    a_offset: int = 0
    b_offset: int = 0
    addend_offset: int = 0
    expand: str = ""  # the operands whose batch has stride 0: a, b or ab
    operands: str = ""  # names stored operands, which replace generated ones
    call: int | None = None  # in a trace: the call's place, from 0
    b_dtype: Format | None = None  # where it is not `dtype`
    scales: str = ""  # A's block and B's, as `parse_scales` reads them
    fast_accum: bool = False  # FP8 sums may stay in the tensor core for all of K
    groups: tuple[int, ...] = ()  # the rows of A that each matrix of B multiplies
    activation: str = ""  # applied last

    def __post_init__(self) -> None:
        # Equal calls must get equal names.
        if self.b_dtype is not None and self.b_dtype == self.dtype:
            object.__setattr__(self, "b_dtype", None)
        if self.scales:
            object.__setattr__(self, "scales", spell_scales(*parse_scales(self.scales)))
        self._check_choices()
        self._check_sizes()
        self._check_op()
        if not self.is_plain or self.b_dtype or self.fast_accum:
            self._check_formats()
            self._check_groups()

    @cached_property
    def name(self) -> str:
        """It never changes, and is safe in a shell: `addmm/8x8x8/fp64/nn/addend=8/alpha=0.1`."""
        formats = self.dtype.name + (f":{self.out_dtype}" if self.out_dtype != self.dtype else "")
        options = [f"{key}={spell_option(key, value)}" for key, value in self.options.items()]
        return "/".join([self.op, f"{self.m}x{self.n}x{self.k}", formats, self.layout, *options])

    @property
    def options(self) -> dict[str, Any]:
        """The settings that a name lists after its layout: those that are not at their default."""
        given = {key: v for key, usual in _DEFAULTS.items() if (v := getattr(self, key)) != usual}
        for key in FORM_KEYS:
            if f"a_{key}" in given and given[f"a_{key}"] == given.get(f"b_{key}"):
                given[key] = given.pop(f"a_{key}")
                del given[f"b_{key}"]
        return {key: given[key] for key in _OPTIONS if key in given}

    @staticmethod
    def from_name(name: str) -> "Case":
        try:
            op, shape, formats, layout, *options = name.split("/")
            m, n, k = _read_shape(shape)
            dtype, _, out_dtype = formats.partition(":")
            given = dict(option.split("=", 1) for option in options)
            values = split_forms({key: _OPTIONS[key](value) for key, value in given.items()})
        except (ValueError, KeyError):
            raise InputError(
                f"{name[:200]!r} is not a case name such as matmul/64x64x64/bf16/nn."
            ) from None
        formats_in_out = parse_format(dtype), parse_format(out_dtype or dtype)
        return Case(m, n, k, *formats_in_out, op, layout, **values)

    @property
    def is_plain(self) -> bool:
        """Whether it is `alpha * a @ b + beta * c` alone, in one of `FORMATS`."""
        return self.dtype.size > 1 and not (self.scales or self.groups or self.activation)

    @property
    def b_format(self) -> Format:
        return self.b_dtype or self.dtype

    @property
    def offsets(self) -> list[int]:
        """The row of A at which each group ends."""
        return list(accumulate(self.groups))

    @cached_property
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
        rows = () if "a" in self.vector else (self.m,)
        columns = () if "b" in self.vector else (self.n,)
        return (*self.batch, *rows, *columns)

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.dtype)

    @cached_property
    def roles(self) -> dict[str, Operand]:
        """The tensors that go in. `g` is the gradient that flows into the output."""
        a_form, b_form = (
            (self.a_pad, self.a_step, self.a_offset),
            (self.b_pad, self.b_step, self.b_offset),
        )
        roles = {
            "a": Operand(
                self.dtype, self.a_shape, self.layout[0] == "t", *a_form, "a" in self.expand
            ),
            "b": Operand(
                self.b_format, self.b_shape, self.layout[1] == "t", *b_form, "b" in self.expand
            ),
        }
        if self.scales:
            for role, block in zip("ab", parse_scales(self.scales), strict=True):
                roles[role].scale = block
                roles[f"scale_{role}"] = Operand(FP32, roles[role].scale_shape(role))
        if self.addend is not None:
            roles["c"] = Operand(self.out_dtype, self.addend, offset=self.addend_offset)
        if self.grad:
            roles["g"] = Operand(self.dtype, self.out_shape)
        return roles

    @property
    def result_shape(self) -> Shape:
        return self.roles[self.grad].shape if self.grad else self.out_shape

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.batch) * self.m * self.n * self.k

    @property
    def cost(self) -> int:
        """Rough work in multiply-adds, the same on every machine. It balances shards."""
        shapes = [self.a_shape, self.b_shape, *[self.out_shape] * (2 if self.grad else 1)]
        shapes += [] if self.addend is None else [self.addend]
        elements = sum(map(math.prod, shapes))
        return self.multiply_adds * (2 if self.grad else 1) + 1000 * elements + 10**8

    def _check_choices(self) -> None:
        for what, given, choices in (
            ("op", self.op, OPS),
            ("layout", self.layout, LAYOUTS),
            ("input family", self.inputs, FAMILIES),
            ("transpose", self.transpose or "flag", TRANSPOSES),
            ("grad", self.grad or "a", ("a", "b", "c")),
            ("vector", self.vector or "a", ("a", "b", "ab")),
            ("expand", self.expand or "a", ("a", "b", "ab")),
        ):
            if given not in choices:
                raise bad_choice(what, given, choices)
        if self.out_dtype not in (outputs := self.arithmetic.outputs):
            raise InputError(
                f"{self.dtype} operands cannot give {self.out_dtype} results. "
                f"Their out_dtype is {' or '.join(map(str, outputs))}."
            )
        if self.activation and self.activation not in ACTIVATIONS:
            raise bad_choice("activation", self.activation, ACTIVATIONS)
        if self.operands and not re.fullmatch(r"[\w.-]*", self.operands):
            raise InputError("stored operands are named with letters, digits, `.`, `_` and `-`.")
        if not (math.isfinite(self.alpha) and math.isfinite(self.beta)):
            raise InputError("alpha and beta must be finite.")

    def _check_sizes(self) -> None:
        sizes = (self.m, self.n, self.k, *self.a_batch, *self.b_batch, *(self.addend or ()))
        gaps = self.a_pad, self.b_pad, self.a_offset, self.b_offset, self.addend_offset
        if min(*sizes, *gaps, self.a_step - 1, self.b_step - 1) < 0:
            raise InputError("sizes, pad and offsets must be 0 or more, and step 1 or more.")
        if max(sizes) ** len(sizes) <= MAX_ELEMENTS and self.a_batch == self.b_batch:
            return
        for shape in (self.a_shape, self.b_shape, self.out_shape):
            if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
                raise InputError(f"a tensor of {_spell(shape)} is past 2^62 elements. Shrink it.")

    def _check_op(self) -> None:
        op = OPS[self.op]
        for role, batch, rank, side, order in (
            ("a", self.a_batch, op.a_batch_rank, self.m, self.layout[0]),
            ("b", self.b_batch, op.b_batch_rank, self.n, self.layout[1]),
        ):
            if rank not in (None, len(batch)):
                wanted = "one batch dimension: add `batch: 8`" if rank else "no batch: remove it"
                raise InputError(f"{self.op}'s operand {role} takes {wanted}.")
            if role in self.vector and (batch or side != 1 or order == "t"):
                raise InputError(
                    f"as a vector, {role} has no batch and no `t` layout, and "
                    f"{'M' if role == 'a' else 'N'} must be 1."
                )
            if role in self.expand and not batch:
                raise InputError(f"expand needs a batch on {role}. Add `batch: 8`.")
        if op.a_batch_rank == 1 and self.a_batch != self.b_batch:
            raise InputError(f"{self.op} needs equal batches. Use matmul to broadcast.")
        if self.vector and self.vector not in op.vectors:
            raise InputError(f"{self.op} does not take `vector: {self.vector}`. Use matmul.")
        if not op.scalars and (self.alpha, self.beta) != (1, 1):
            raise InputError(f"{self.op} takes no alpha or beta. Use addmm or baddbmm.")
        if op.scales == ("never" if self.scales else "always"):
            fix = "takes no scales. Use scaled_mm" if self.scales else "needs scales, such as `row`"
            raise InputError(f"{self.op} {fix}.")
        if op.grouped != bool(self.groups):
            fix = "takes no groups. Use grouped_mm" if self.groups else "needs groups, like 16+0+48"
            raise InputError(f"{self.op} {fix}.")
        if self.grad and not self.is_plain:
            raise InputError("no gradient is audited with int8, scales, groups or an activation.")
        if self.grad and (self.out or self.out_dtype != self.dtype):
            raise InputError("autograd works with neither out= nor out_dtype. Remove one.")
        if self.addend is None:
            if op.addend == "always" or self.grad == "c" or self.addend_offset:
                raise InputError(f"this {self.op} case needs an addend.")
            if self.activation:
                raise InputError("an activation follows an addend. Use linear with `bias: true`.")
        elif op.addend == "never":
            raise InputError(f"{self.op} takes no addend. Use addmm, baddbmm or linear.")
        elif broadcast(self.addend, self.out_shape) != self.out_shape:
            raise InputError(
                f"an addend of {_spell(self.addend)} is larger than the output, "
                f"{_spell(self.out_shape)}."
            )

    def _check_formats(self) -> None:
        if self.b_dtype and not {self.dtype, self.b_dtype} <= set(SCALED_FORMATS):
            raise InputError(
                f"{self.dtype} cannot be multiplied by {self.b_dtype}. Only FP8 and FP4 mix."
            )
        if self.dtype in SCALED_FORMATS and not self.scales:
            raise InputError(f"{self.dtype} operands need scales. Use scaled_mm, with `scales`.")
        if self.scales and self.dtype not in SCALED_FORMATS:
            raise InputError(f"{self.dtype} operands take no scales. Use e4m3 or e5m2.")
        if E2M1 in (self.dtype, self.b_dtype) and not self.operands:
            raise InputError("e2m1 operands are never generated. Give your own to `parity check`.")
        if self.fast_accum and self.dtype not in FP8:
            raise InputError(f"fast_accum is for e4m3 and e5m2, not for {self.dtype}.")
        if self.dtype.is_integer and self.addend is not None:
            raise InputError("int8 operands take no addend, alpha or activation. Use matmul.")
        if self.dtype.is_integer and self.inputs in ("subnormal", "nonfinite"):
            raise InputError(f"int8 has no {self.inputs} values. Choose other inputs.")

    def _check_groups(self) -> None:
        if len(self.groups) > MAX_GROUPS:
            raise InputError(f"{len(self.groups):,} groups are past the limit of {MAX_GROUPS:,}.")
        if self.groups and (min(self.groups) < 0 or sum(self.groups) != self.m):
            raise InputError(
                f"the groups have {sum(self.groups):,} rows, and M is {self.m:,}. "
                "Each group has 0 rows or more, and together they have all of A's."
            )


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


def broadcast(left: Shape, right: Shape) -> Shape:
    if left == right:
        return left
    pairs = list(zip_longest(reversed(left), reversed(right), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise InputError(
            f"{_spell(left)} and {_spell(right)} do not broadcast. "
            "Each pair of sizes must be equal, or one of them 1."
        )
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def spell_option(key: str, value: Any) -> str:
    return "+".join(map(str, value)) if key == "groups" else _spell(value)


def _spell(value: object) -> str:
    if isinstance(value, tuple):
        return "x".join(map(str, value)) or "scalar"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "yes" if value is True else str(value)


def _read_shape(text: str) -> Shape:
    return () if text == "scalar" else tuple(map(int, text.split("x")))


# The parts of a name after the layout, and how to read each. Names are stored in runs and seed
# the operands, so this order never changes.
_OPTIONS: dict[str, Callable[[str], Any]] = {
    "inputs": str,
    "a_batch": _read_shape,
    "b_batch": _read_shape,
    "vector": str,
    "addend": _read_shape,
    "alpha": float,
    "beta": float,
    "grad": str,
    "out": bool,
    "transpose": str,
    **{prefix + key: int for key in FORM_KEYS for prefix in ("", "a_", "b_")},
    "addend_offset": int,
    "expand": str,
    "b_dtype": parse_format,
    "scales": str,
    "fast_accum": bool,
    "groups": lambda text: tuple(map(int, text.split("+"))),
    "activation": str,
    "operands": str,
    "call": int,
}
_DEFAULTS = {field.name: field.default for field in fields(Case) if field.default is not MISSING}

"""One call to audit: its op, shapes, formats, inputs and memory form."""

import math
from collections.abc import Callable
from dataclasses import MISSING, dataclass, field, fields
from itertools import accumulate, pairwise
from typing import Any

from parity.core.arithmetic import Arithmetic, arithmetic_of
from parity.core.blocks import parse_scales, spell_scales
from parity.core.errors import InputError
from parity.core.formats import FP32, Format, parse_format
from parity.core.operand import Operand, Shape, broadcast, spell_shape
from parity.core.validation import validate

# The parts of a memory form that a and b each have. `pad` stands for `a_pad` and `b_pad` together.
FORM_KEYS = ("pad", "step", "offset")


@dataclass(frozen=True, slots=True)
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
    # Caches. A run holds all of its cases, so these are slots and not a dictionary for each.
    _name: str = field(default="", init=False, repr=False, compare=False)
    _roles: dict[str, Operand] | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        # Equal calls must get equal names.
        if self.b_dtype is not None and self.b_dtype == self.dtype:
            object.__setattr__(self, "b_dtype", None)
        if self.scales:
            object.__setattr__(self, "scales", spell_scales(*parse_scales(self.scales)))
        validate(self)

    def drop_cache(self) -> None:
        object.__setattr__(self, "_name", "")
        object.__setattr__(self, "_roles", None)

    @property
    def name(self) -> str:
        """It never changes, and is safe in a shell: `addmm/8x8x8/fp64/nn/addend=8/alpha=0.1`."""
        if not self._name:
            object.__setattr__(self, "_name", self.spell_name())
        return self._name

    def spell_name(self) -> str:
        """As `name`, but nothing is cached."""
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
        rows = () if "a" in self.vector else (self.m,)
        columns = () if "b" in self.vector else (self.n,)
        return (*self.batch, *rows, *columns)

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.dtype)

    @property
    def roles(self) -> dict[str, Operand]:
        """The tensors that go in. `g` is the gradient that flows into the output."""
        roles = self._roles or self._describe_roles()
        object.__setattr__(self, "_roles", roles)
        return roles

    def _describe_roles(self) -> dict[str, Operand]:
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


def spell_option(key: str, value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(map(str, value)) if key == "groups" else spell_shape(value)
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
_DEFAULTS = {each.name: each.default for each in fields(Case) if each.default is not MISSING}

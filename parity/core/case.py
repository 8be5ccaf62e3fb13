"""One call to audit: an op, its sizes, its operands and its options."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cache
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

from parity.core.arithmetic import Arithmetic, arithmetic_of
from parity.core.choices import ALL_FAMILIES, LAYOUTS, TRANSPOSES
from parity.core.errors import InputError, bad_choice
from parity.core.formats import Format
from parity.core.limits import check_elements, check_shape
from parity.core.operand import Operand, Shape, spell_shape

C = TypeVar("C", bound="Case")
Sizes = Mapping[str, int]


class Extent(NamedTuple):
    """The size of a batch of products."""

    m: int
    n: int
    k: int
    batch: int


@dataclass(frozen=True, slots=True)
class Case(ABC):
    """What the calls of all ops have. Each op's subclass, in ops/, adds its own sizes and options.

    Raises InputError for a call that cannot be made.
    """

    # The parts of a name after the layout, and how to read each. Names are stored in runs and seed
    # the operands, so their order never changes.
    OPTIONS: ClassVar[dict[str, Callable[[str], Any]]]

    m: int
    n: int
    k: int
    dtype: Format
    out_dtype: Format
    op: str  # the function that is called, such as addmm
    layout: str = "nn"  # for each of the first two operands, `t` if its axes are stored reordered
    _: KW_ONLY
    inputs: str = "normal"
    grad: str = ""  # the role whose gradient is audited, in place of the output
    out: bool | str = False  # the call writes into a tensor that it is given, or into its `addend`
    reuse: bool = False  # the call is the last of several on tensors that are changed in place
    transpose: str = ""  # how a `t` operand reaches the call; empty for the backend's own way
    operands: str = ""  # names stored operands, which replace generated ones
    call: int | None = None  # in a trace: the call's place, from 0
    # Caches. A run holds all of its cases, so these are slots and not a dictionary for each.
    _name: str = field(default="", init=False, repr=False, compare=False)
    _roles: dict[str, Operand] | None = field(default=None, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for what, given, choices in (
            ("layout", self.layout, LAYOUTS),
            ("input family", self.inputs, ALL_FAMILIES),
            ("transpose", self.transpose or "flag", TRANSPOSES),
        ):
            if given not in choices:
                raise bad_choice(what, given, choices)
        if self.out_dtype not in (outputs := self.arithmetic.outputs):
            raise InputError(
                f"{self.dtype} operands cannot give {self.out_dtype} results. "
                f"Their out_dtype is {' or '.join(map(str, outputs))}."
            )
        if self.operands and not all(x.isalnum() or x in "._-" for x in self.operands):
            raise InputError("stored operands are named with letters, digits, `.`, `_` and `-`.")
        self._settle()

    @abstractmethod
    def _settle(self) -> None:
        """Gives equal calls equal fields, and refuses an impossible call."""

    # The name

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
        return "/".join([self.op, spell_shape(self.named_shape), formats, self.layout, *options])

    def drop_cache(self) -> None:
        object.__setattr__(self, "_name", "")
        object.__setattr__(self, "_roles", None)

    @property
    @abstractmethod
    def named_shape(self) -> Shape:
        """The second part of the name."""

    @classmethod
    @abstractmethod
    def named_fields(cls, shape: Shape, options: dict[str, Any]) -> dict[str, Any]:
        """The fields that have this `named_shape` and these `options`. Raises ValueError."""

    @property
    def options(self) -> dict[str, Any]:
        """The settings that a name lists after its layout: those that are not at their default."""
        defaults = _option_defaults(type(self))
        return {key: value for key, usual in defaults if (value := getattr(self, key)) != usual}

    # The tensors

    @property
    def roles(self) -> dict[str, Operand]:
        """The tensors that go in. `g` is the gradient that flows into the output."""
        if (roles := self._roles) is None:
            object.__setattr__(self, "_roles", roles := self._describe_roles())
        return roles

    @abstractmethod
    def _describe_roles(self) -> dict[str, Operand]: ...

    def own_operand(self, seed: int, device: str, role: str) -> Any:
        """Its values, if the op does not draw them as a product's."""
        return None

    @property
    @abstractmethod
    def out_shape(self) -> Shape: ...

    @property
    def output(self) -> Operand | None:
        """The tensor that the call is given to write into."""
        return Operand(self.out_dtype, self.out_shape) if self.out else None

    @property
    def out_role(self) -> str:
        """The name of that tensor among those that the call is given."""
        return "c" if self.out == "addend" else "out" if self.out else ""

    @property
    def result_shape(self) -> Shape:
        return self.roles[self.grad].shape if self.grad else self.out_shape

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.dtype)

    @property
    @abstractmethod
    def factors(self) -> str:
        """The roles that are multiplied to give the result, the left one first."""

    @abstractmethod
    def summed_axis(self, role: str) -> tuple[int, int]:
        """Its length and stride, with the operand dense. Input families are laid along it."""

    # The size

    @property
    @abstractmethod
    def batch(self) -> Shape:
        """Of the M x N x K products that give the output."""

    @property
    def multiply_adds(self) -> int:
        return math.prod(self.batch) * self.m * self.n * self.k

    @property
    @abstractmethod
    def copied_elements(self) -> int:
        """Those that the reference writes out because an operand repeats in the products."""

    @property
    def cost(self) -> int:
        """Rough work in multiply-adds, the same on every machine. It balances shards."""
        elements = math.prod(self.out_shape) + self._dense_elements()
        return self.multiply_adds * (2 if self.grad else 1) + 1000 * elements + 10**8

    def _dense_elements(self) -> int:
        return sum(math.prod(each.shape) for each in self._describe_roles().values())

    def check_size(self) -> None:
        """Refuses what no user may ask for. Stored runs and traces may name larger cases."""
        check_shape(self.m, self.n, self.k, math.prod(max(size, 1) for size in self.batch))
        check_elements(self._longest_buffer())

    def _longest_buffer(self) -> int:
        return max(each.buffer_length for each in self._describe_roles().values())

    # Other cases like it

    @property
    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Those that an experiment may change, by name. The last one is summed over."""

    @abstractmethod
    def extent(self, sizes: Sizes) -> Extent:
        """What it would be with these `sizes`."""

    def changed(self: C, **changes: Any) -> C | None:
        """With other fields or `sizes`. None if no such call can be made."""
        names, values = _init_fields(type(self))
        try:
            # As dataclasses.replace does, but faster: a hunt does this thousands of times a second.
            given = dict(zip(names, values(self), strict=True), **self._as_fields(changes))
            return type(self)(**given)
        except InputError:
            return None

    @abstractmethod
    def _as_fields(self, changes: dict[str, Any]) -> dict[str, Any]:
        """The changes, with those that must follow from them."""

    def without_values(self: C) -> C:
        """The call that the probe makes. Cases that differ only in their values share it."""
        is_usual = self.inputs == "normal" and not self.operands
        return self if is_usual else replace(self, inputs="normal", operands="")


def spell_option(key: str, value: Any) -> str:
    if isinstance(value, tuple):
        return "+".join(map(str, value)) if key == "groups" else spell_shape(value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return "yes" if value is True else str(value)


@cache
def _option_defaults(kind: type[Case]) -> list[tuple[str, Any]]:
    defaults = {each.name: each.default for each in fields(kind)}
    return [(key, defaults[key]) for key in kind.OPTIONS if key in defaults]


@cache
def _init_fields(kind: type[Case]) -> tuple[list[str], Callable[[Case], tuple[Any, ...]]]:
    names = [each.name for each in fields(kind) if each.init]
    return names, attrgetter(*names)

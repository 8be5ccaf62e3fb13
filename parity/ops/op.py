"""The record that describes an op. The rest of the program asks it, and knows no op itself."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from random import Random
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from parity.core.case import C, Extent, Sizes
from parity.core.config import BackendSpec
from parity.core.errors import InputError
from parity.core.formats import ALL_FORMATS, HELD_FORMATS, Format
from parity.core.operand import Operand, Shape
from parity.worker.source import Source

if TYPE_CHECKING:
    from parity.numerics.operands import Operands
    from parity.numerics.product import Product
    from parity.ops.probe import Probe
    from parity.ops.problem import Problem

Settings = Mapping[str, Any]
Traits = dict[str, Any]  # one value of each trait of a hunt; a case is drawn from these
# Draws the named sizes, given the work that they would make. None if that stays too large.
DrawSizes = Callable[[Sequence[str], Callable[[Sizes], Extent]], dict[str, int] | None]
Changes = list[tuple[str, dict[str, Any]]]  # each in words, and as `Case.changed` takes it
OVERFLOWS = (2**15, 2**16)  # of an index into one side, a matrix or a batch


class Tensor(NamedTuple):
    """A tensor of a call that someone made, without its values."""

    shape: Shape
    dtype: str  # like float32 or fp32
    strides: Shape | None = None  # None: contiguous
    offset: int = 0  # elements by which its pointer is off alignment

    @property
    def format(self) -> Format:
        return named_format(self.dtype)

    def lies_as(self, operand: Operand) -> bool:
        """Whether it has that operand's strides. One that is never taken can be anything."""
        own = self.strides or Operand(operand.format, self.shape).strides
        axes = zip(self.shape, own, operand.strides, strict=True)
        return 0 in self.shape or all(size == 1 or x == y for size, x, y in axes)


def named_format(name: str) -> Format:
    if not (found := HELD_FORMATS.get(name) or ALL_FORMATS.get(name)):
        raise InputError(f"dtype {name[:40]} is not audited")
    return found


class Menu(NamedTuple):
    """What a hunt may draw of an op."""

    bounds: dict[str, tuple[int, int]]  # of each of `Case.sizes`
    # For each trait, the weight of each value. `call` is one, and no two ops share a value of it.
    priors: dict[str, Mapping[Any, float]]


@dataclass(frozen=True, eq=False)
class Op(Generic[C]):
    """Reading a config must not import torch, so the parts that need it are `deferred`."""

    name: str  # as `--op` spells it
    case: type[C]  # its roles, sizes and options, and the grammar of its names
    functions: tuple[str, ...]  # the values of `Case.op`

    # Configs
    keys: Mapping[str, Callable[[str], Any]]  # of a sweep, and how to read a value of each
    size_keys: tuple[str, ...]  # a sweep must have these; none if a case source gives the sizes
    make_cases: Callable[[Settings], list[C]]  # from one value of each key
    sweep_of: Callable[[C], dict[str, Any]]  # the reverse

    # Calls
    sources: Mapping[str, Callable[[C, BackendSpec, str], Source]]  # by kind of backend
    signature: tuple[Sequence[str], Sequence[str]]  # of a user's function: arguments and keywords
    # The case of a call that was made, from its tensors by role and the fields that they do not
    # show. Also whether it had a memory form that no case has. Raises InputError.
    case_of: Callable[[Mapping[str, Tensor], Settings], tuple[C, bool]]

    # The right answer
    # Its result is in `result_shape`'s element order. A `Problem` has its own reference and models.
    lower: Callable[[C, "Operands"], "Product | Problem[Any]"]
    probe: Callable[[C], "Probe"]

    # Hunts and other experiments
    menu: Callable[[Sequence[Format], bool], Menu]  # in these formats; with the rarer calls too?
    draw: Callable[[Traits, Random, DrawSizes], C | None]
    features: Callable[[C], dict[str, Any]]  # that a rule may speak of, and a gradient's M and N
    variants: Callable[[C, Random], list[C | None]]  # of the same size, each with one thing changed
    simpler: Callable[[C], Changes]  # each takes one feature away
    gives_same_answer: Callable[[C, C], bool]  # whether a simplification can stand in for the case
    # The case with any values of its own options, such as a fractional alpha.
    with_any_scalars: Callable[[C, Random], C | None] = lambda case, random: case
    giants: Callable[[Format], list[C]] = lambda dtype: []  # with a tensor past 2^31 elements
    # The sides by which a hunt tells what it covered. The last is the length of the sums.
    sides: Callable[[C], dict[str, int]] = lambda case: {"M": case.m, "N": case.n, "K": case.k}
    # Other calls that a backend which compiles for each shape makes with the same kernel.
    same_kernel: Callable[[C], list[C]] = lambda case: []
    backends: Callable[[str], Sequence[BackendSpec]] | None = None  # to hunt on a device by default
    # With one side made longer, so that the answer is in its result: the filler, and the case.
    padded: Callable[[C, str, int], tuple[str, C | None]] = lambda case, side, size: (
        "zeros",
        case.changed(**{side: size}),
    )
    instanced: tuple[str, ...] = ()  # sides for each size of which a kernel has code of its own
    copies_before_padding: bool = False  # as a way out, where that is the cheaper of the two
    # A NumPy expression for the result over `given`, if it has one whose sums run along the last
    # axis of `a`. A repro script then needs no file of operands.
    in_numpy: Callable[[C], str] = lambda case: ""

    def simplifications(self, case: C) -> Iterator[tuple[str, C]]:
        for phrase, changes in self.simpler(case):
            if (other := case.changed(**changes)) and other != case:
                yield phrase, other


def deferred(module: str, name: str) -> Callable[..., Any]:
    """A function of a module of ops/ that is imported at the first call."""

    @cache
    def function() -> Any:
        return getattr(import_module(f"parity.ops.{module}"), name)

    return lambda *arguments: function()(*arguments)

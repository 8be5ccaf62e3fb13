"""A model of what a backend computed: one row for each stage of the product.

The first two stages predict the sums. The last four are read backwards, from the result to the
range in which each sum must have lain. A row's label says whether it is `rounding` or `reduced`.
The rows that are made for a sample are in operands.py, merges.py, promotion.py and epilogue.py.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch

from parity.core.formats import BF16, FP16, FP32, Format
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.verdict.sample import Array

NARROWED = {BF16: Label.BF16_OPERANDS, FP16: Label.FP16_OPERANDS, FP32: Label.FP32_OPERANDS}
ROUNDED_TWICE = Detail(Label.ROUNDED_TWICE, "before and after alpha or the addend")
FLUSHED = Detail(
    Label.FLUSHED_SUBNORMALS, "values below the smallest normal number were taken as zero"
)
WIPED_OUT = 0.25  # a format that changes values by this share has lost more than bits
_RARE = math.log(100)  # the odds against a loss that no library makes by default


@dataclass(frozen=True, eq=False, kw_only=True)
class Row:
    detail: Detail = NO_DETAIL
    usual: bool = False  # some library does this by default, or under autocast
    # The logarithm of the number of variants from which it was chosen to suit the result.
    choices: float = 0.0

    @property
    def cost(self) -> float:
        is_rare = self.detail.verdict == "reduced" and not self.usual
        return self.choices + (_RARE if is_rare else bool(self.detail))


@dataclass(frozen=True, eq=False, kw_only=True)
class Operands(Row):
    """How they were cut before they were multiplied."""

    change: Array | float = 0.0  # to each sum
    factors: tuple[torch.Tensor, torch.Tensor] | None = None  # as cut, if a merge may follow


class Replay(NamedTuple):
    """The change to each sum. It has a range where full-width errors may tip a narrow rounding."""

    least: Array
    likeliest: Array
    greatest: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class Summation(Row):
    """How the products were added: at full width, by a replay, or known by the errors' size."""

    replay: Replay | None = None
    is_slight: bool = False  # the replay's range is too narrow to hold a gross error
    size: Array | None = None  # the largest standard deviation of each error, in units of scale
    least: float = 0.3  # the share of that size below which this row is not the cause
    evidence: float = 0.0  # for it in the result's last bits, as a logarithm of odds
    # A bias that is a combination of the first array's rows, and no larger than the second.
    bias: tuple[Array, Array] | None = None

    @property
    def is_chosen_replay(self) -> bool:
        """Of one split among many, and not of a mere bound."""
        return bool(self.replay and self.choices)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scalars(Row):
    """What stood in for alpha, and for beta times the addend."""

    alpha: float | None = None
    addend: Array | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Stores(Row):
    """The places in the epilogue at which a value was rounded to a narrow format."""

    format: Format | None = None
    after: tuple[str, ...] = ()  # of "sum", "alpha" and "addend"


@dataclass(frozen=True, eq=False, kw_only=True)
class Activation(Row):
    name: str = ""
    error: float = 0.0  # the most by which it is evaluated wrongly, as a share of its argument


@dataclass(frozen=True, eq=False, kw_only=True)
class Output(Row):
    """The last rounding."""

    format: Format | None = None  # if it is narrower than the result's own
    mode: str = "nearest"  # or "truncated", "stochastic" or "flushed"

    @property
    def is_loose(self) -> bool:
        return self.mode in ("truncated", "stochastic")


@dataclass(frozen=True, eq=False, kw_only=True)
class Fault(Row):
    """What a fault added to each sum and each addend. faults.py finds these."""

    sums: Array | float = 0.0
    addend: Array | float = 0.0


class Model(NamedTuple):
    """Where several rows lose precision, the first gives the label."""

    fault: Fault = Fault()
    operands: Operands = Operands()
    summation: Summation = Summation()
    scalars: Scalars = Scalars()
    stores: Stores = Stores()
    output: Output = Output()
    activation: Activation = Activation()

    @property
    def losses(self) -> list[Row]:
        return [row for row in self if row.detail.verdict == "reduced"]

    @property
    def detail(self) -> Detail:
        if self.fault.detail or not self.losses:
            return next((row.detail for row in self if row.detail), NO_DETAIL)
        first, *others = dict.fromkeys(row.detail for row in self.losses)
        return Detail(first.label, "; also ".join([first.text, *map(str, others)]))

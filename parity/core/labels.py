"""What a row says beside its status and verdict."""

from enum import Enum
from typing import NamedTuple


class Label(str, Enum):
    """A kind of finding in a result, and the verdict that follows from it."""

    verdict: str

    def __new__(cls, text: str, verdict: str) -> "Label":
        label = str.__new__(cls, text)
        label._value_, label.verdict = text, verdict
        return label

    def __str__(self) -> str:
        return str(self.value)

    OVERFLOW = "overflow", "rounding"
    ROUNDED_TWICE = "rounded twice", "rounding"
    ROUNDED_WEIGHTS = "rounded weights", "rounding"
    ZERO_TIMES_NAN = "zero times NaN", "rounding"
    PARTLY_JUDGED = "partly judged", "rounding"

    TF32 = "TF32", "reduced"
    FP32_OPERANDS = "fp32 operands", "reduced"
    FP16_OPERANDS = "fp16 operands", "reduced"
    BF16_OPERANDS = "bf16 operands", "reduced"
    BF16_PASSES = "bf16 passes", "reduced"
    NARROW_SUMS = "narrow sums", "reduced"
    NARROW_SCORES = "narrow scores", "reduced"
    ROUNDED_PRODUCTS = "rounded products", "reduced"
    NARROWED_SCALAR = "narrowed scalar", "reduced"
    FLUSHED_SUBNORMALS = "flushed subnormals", "reduced"
    TRUNCATED_OUTPUT = "truncated output", "reduced"
    STOCHASTIC_ROUNDING = "stochastic rounding", "reduced"
    FAST_ACCUMULATION = "fast accumulation", "reduced"
    FAST_CONVOLUTION = "fast convolution", "reduced"
    APPROXIMATE_GELU = "approximate GELU", "reduced"
    OTHER_GELU = "other GELU", "reduced"

    DROPPED_TERMS = "dropped terms", "wrong"
    REPEATED_TERMS = "repeated terms", "wrong"
    DROPPED_ADDEND = "dropped addend", "wrong"
    MISAPPLIED_SCALE = "misapplied scale", "wrong"
    WRONG_GROUP = "wrong group", "wrong"
    LOST_KEYS = "lost keys", "wrong"
    REPEATED_KEYS = "repeated keys", "wrong"
    LEAKED_KEYS = "leaked keys", "wrong"
    PADDING_KEY = "padding key", "wrong"
    LOW_SCORES = "low scores", "wrong"
    WRONG_HEAD = "wrong head", "wrong"
    NOT_FINITE = "NaN or infinity", "wrong"
    LARGE_ERRORS = "large errors", "wrong"
    ANOTHER_SHAPE = "another shape", "wrong"
    ANOTHER_FORMAT = "another format", "wrong"
    OPERAND_CHANGED = "operand changed", "wrong"
    OUT_OF_BOUNDS = "write out of bounds", "wrong"
    KEPT_STATE = "state between calls", "wrong"
    UNSTABLE = "unstable", "wrong"


class Detail(NamedTuple):
    """Rows are grouped by `label`, and `text` holds what is particular to one row.

    Beside a verdict the label is a `Label`. Elsewhere it is any short heading, such as the name of
    an exception.
    """

    label: str = ""
    text: str = ""

    def __str__(self) -> str:
        return f"{self.label}: {self.text}" if self.text else str(self.label)

    @property
    def verdict(self) -> str:
        return self.label.verdict if isinstance(self.label, Label) else ""

    def __bool__(self) -> bool:
        return bool(self.label)


NO_DETAIL = Detail()
NOTHING_JUDGED = "no element has one right answer"  # the label of such a `skipped` row
STRAY_WRITES = Label.OPERAND_CHANGED, Label.OUT_OF_BOUNDS

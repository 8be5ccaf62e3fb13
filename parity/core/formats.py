"""The binary floating-point formats of operands and results."""

import math
from dataclasses import dataclass

from parity.core.errors import bad_choice


@dataclass(frozen=True, slots=True)
class Format:
    name: str
    long_name: str  # as NumPy, PyTorch and Paddle spell it
    code: int  # `Format` in native/include/formats.h
    size: int  # bytes
    precision: int  # significant bits, the hidden one included
    max_exponent: int

    def __hash__(self) -> int:
        return self.code

    def __str__(self) -> str:
        return self.name

    @property
    def min_exponent(self) -> int:
        return 1 - self.max_exponent

    @property
    def unit_roundoff(self) -> float:
        return math.ldexp(1.0, -self.precision)

    @property
    def largest(self) -> float:
        return math.ldexp(2.0 - 2.0 * self.unit_roundoff, self.max_exponent)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1.0, self.min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        return math.ldexp(1.0, self.min_exponent - self.precision + 1)


FP64 = Format("fp64", "float64", 0, 8, 53, 1023)
FP32 = Format("fp32", "float32", 1, 4, 24, 127)
FP16 = Format("fp16", "float16", 2, 2, 11, 15)
BF16 = Format("bf16", "bfloat16", 3, 2, 8, 127)
FORMATS = {each.name: each for each in (FP64, FP32, FP16, BF16)}

_SPELLINGS = {
    **FORMATS,
    **{each.long_name: each for each in FORMATS.values()},
    "f64": FP64,
    "double": FP64,
    "f32": FP32,
    "float": FP32,
    "single": FP32,
    "f16": FP16,
    "half": FP16,
}


def parse_format(text: str) -> Format:
    """Reads `bf16`, `BF16`, `bfloat16`, `torch.bfloat16` and the like."""
    spelling = text.strip().lower().rpartition(".")[2]
    if spelling not in _SPELLINGS:
        raise bad_choice("dtype", text, FORMATS)
    return _SPELLINGS[spelling]

"""The number formats of operands, scales and results."""

import math
from dataclasses import dataclass

from parity.core.errors import bad_choice


@dataclass(frozen=True, slots=True, eq=False)
class Format:
    name: str
    long_name: str  # of the type that holds it, as the frameworks spell it
    code: int  # `Format` in native/include/formats.h
    size: int  # bytes
    precision: int  # significant bits, the hidden one included
    min_exponent: int
    max_exponent: int
    largest: float
    is_integer: bool = False

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Format) and self.code == other.code

    def __hash__(self) -> int:
        return self.code

    def __str__(self) -> str:
        return self.name

    @property
    def held(self) -> "Format":
        """The format of the tensors that hold its values, one in each element."""
        return HELD_FORMATS[self.long_name]

    @property
    def unit_roundoff(self) -> float:
        return math.ldexp(1.0, -self.precision)

    @property
    def smallest_normal(self) -> float:
        return math.ldexp(1.0, self.min_exponent)

    @property
    def smallest_subnormal(self) -> float:
        return math.ldexp(1.0, self.min_exponent - self.precision + 1)


def _ieee(name: str, long_name: str, code: int, size: int, precision: int, top: int) -> Format:
    largest = math.ldexp(2 - 2.0 ** (1 - precision), top)
    return Format(name, long_name, code, size, precision, 1 - top, top, largest)


def _integer(name: str, code: int, size: int) -> Format:
    """Its values below the largest are the subnormals of a format whose step is 1."""
    bits = 8 * size - 1
    return Format(name, name, code, size, bits, bits - 1, bits - 1, 2**bits - 1, is_integer=True)


FP64 = _ieee("fp64", "float64", 0, 8, 53, 1023)
FP32 = _ieee("fp32", "float32", 1, 4, 24, 127)
FP16 = _ieee("fp16", "float16", 2, 2, 11, 15)
BF16 = _ieee("bf16", "bfloat16", 3, 2, 8, 127)
E4M3 = Format("e4m3", "float8_e4m3fn", 4, 1, 4, -6, 8, 448.0)  # it has a NaN, and no infinity
E5M2 = _ieee("e5m2", "float8_e5m2", 5, 1, 3, 15)
INT8 = _integer("int8", 6, 1)
INT32 = _integer("int32", 7, 4)
# Unpacked FP4. PyTorch has no type for it, so its values are held as e4m3.
E2M1 = Format("e2m1", "float8_e4m3fn", 8, 1, 2, 0, 2, 6.0)
INT4 = Format("int4", "int8", 10, 1, 3, 2, 2, 7, is_integer=True)  # unpacked too
E8M0 = Format("e8m0", "float8_e8m0fnu", 9, 1, 1, -127, 127, 2.0**127)  # of scales: powers of two

FP8 = (E4M3, E5M2)
SCALED_FORMATS = (*FP8, E2M1)  # their operands always come with scales
WEIGHT_FORMATS = (INT8, INT4, *SCALED_FORMATS)  # of a quantised B,
ACTIVATION_FORMATS = (BF16, FP16, FP32)  # beside an A in one of these
# These four are the formats of both operands and results.
FORMATS = {each.name: each for each in (FP64, FP32, FP16, BF16)}
OPERAND_FORMATS = FORMATS | {each.name: each for each in (*FP8, INT8, E2M1)}
ALL_FORMATS = OPERAND_FORMATS | {each.name: each for each in (INT4, INT32, E8M0)}
# By the name of a tensor's type.
HELD_FORMATS = {each.long_name: each for each in ALL_FORMATS.values() if each not in (E2M1, INT4)}

_SPELLINGS = {
    **ALL_FORMATS,
    **HELD_FORMATS,
    "f64": FP64,
    "double": FP64,
    "f32": FP32,
    "float": FP32,
    "single": FP32,
    "f16": FP16,
    "half": FP16,
    "fp8": E4M3,
    "e4m3fn": E4M3,
    "fp8_e4m3": E4M3,
    "fp8_e5m2": E5M2,
    "fp4": E2M1,
    "float4_e2m1fn": E2M1,
}


def parse_format(text: str) -> Format:
    """Reads `bf16`, `BF16`, `bfloat16`, `torch.bfloat16` and the like."""
    spelling = text.strip().lower().rpartition(".")[2]
    if spelling not in _SPELLINGS:
        raise bad_choice("dtype", text, ALL_FORMATS)
    return _SPELLINGS[spelling]

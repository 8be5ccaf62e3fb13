"""How a full-precision GEMM sums the products of each operand format."""

from dataclasses import dataclass

from parity.core.errors import InputError
from parity.core.formats import BF16, FP8, FP16, FP32, FP64, INT32, OPERAND_FORMATS, Format


@dataclass(frozen=True, slots=True)
class Arithmetic:
    name: str  # as `TensorCore.formats` lists it
    accumulator: Format
    outputs: tuple[Format, ...]  # the formats of its results, the usual one first
    step: int = 0  # values of k in one tensor-core instruction; 0 means fused multiply-add
    # A tensor core may keep only `step_precision` bits of an FP8 sum. A full-precision GEMM then
    # moves that sum into the accumulator at least every `promotion` values of k.
    promotion: int = 0
    step_precision: int = 0

    @property
    def on_tensor_cores(self) -> bool:
        return self.step > 0

    @property
    def step_unit(self) -> float:
        """The most that an FP8 step cuts from one term, as a share of the largest. Else 0."""
        return 2.0 ** (1 - self.step_precision) if self.promotion else 0.0

    def narrows_to(self, format: Format) -> bool:
        """Whether a sum loses bits when it is stored in this format."""
        return format.precision < self.accumulator.precision


_AFTER_SCALES = (BF16, FP16, FP32)
_ARITHMETICS = {
    each.name: each
    for each in (
        Arithmetic("fp64", FP64, (FP64,)),
        Arithmetic("fp32", FP32, (FP32,)),
        Arithmetic("tf32", FP32, (FP32,), step=8),
        Arithmetic("fp16", FP32, (FP16, FP32), step=16),
        Arithmetic("bf16", FP32, (BF16, FP32), step=16),
        Arithmetic("e4m3", FP32, (*_AFTER_SCALES, *FP8), step=32, promotion=128, step_precision=14),
        Arithmetic("e5m2", FP32, (*_AFTER_SCALES, *FP8), step=32, promotion=128, step_precision=14),
        Arithmetic("e2m1", FP32, (*_AFTER_SCALES, *FP8), step=64),
        Arithmetic("int8", INT32, (INT32,), step=32),
    )
}
_SCALED_INT8 = Arithmetic("int8", FP32, _AFTER_SCALES, step=32)


def arithmetic_of(dtype: Format, *, tf32: bool = False, scaled: bool = False) -> Arithmetic:
    """Allowing TF32 changes the arithmetic of fp32 operands only, and scales that of int8."""
    if dtype.name not in _ARITHMETICS:
        fix = f"Use: {', '.join(OPERAND_FORMATS)}. Weights in int4 are a b_dtype."
        raise InputError(f"{dtype} is no format of operands. {fix}")
    if scaled and dtype.is_integer:
        return _SCALED_INT8
    return _ARITHMETICS["tf32" if tf32 and dtype == FP32 else dtype.name]

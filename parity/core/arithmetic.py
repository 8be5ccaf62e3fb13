"""How a full-precision GEMM sums the products of each operand format."""

from dataclasses import dataclass

from parity.core.formats import FP32, FP64, Format


@dataclass(frozen=True, slots=True)
class Arithmetic:
    name: str  # as `TensorCore.formats` lists it
    accumulator: Format
    step: int = 0  # values of k in one tensor-core instruction; 0 means fused multiply-add

    @property
    def on_tensor_cores(self) -> bool:
        return self.step > 0

    def narrows_to(self, format: Format) -> bool:
        """Whether a sum loses bits when it is stored in this format."""
        return format.precision < self.accumulator.precision


_ARITHMETICS = {
    each.name: each
    for each in (
        Arithmetic("fp64", FP64),
        Arithmetic("fp32", FP32),
        Arithmetic("tf32", FP32, step=8),
        Arithmetic("fp16", FP32, step=16),
        Arithmetic("bf16", FP32, step=16),
    )
}


def arithmetic_of(dtype: Format, *, tf32: bool = False) -> Arithmetic:
    """Allowing TF32 changes the arithmetic of fp32 operands only."""
    return _ARITHMETICS["tf32" if tf32 and dtype == FP32 else dtype.name]

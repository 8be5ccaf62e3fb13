"""A case as the message that a worker reads."""

import math

from parity.core.case import Case
from parity.core.choices import OPS
from parity.worker.spelling import Message

ALIGNMENT = 256  # bytes; each tensor starts at a multiple of it in the shared buffer


def describe_call(case: Case, transpose: str | None = None) -> Message:
    """Its tensors lie in a block of `bytes` bytes, which begins at `start` in the shared buffer.

    `transpose` is the backend's own way, for cases that do not name one.
    """
    operands, at = {}, 0
    for role, operand in case.roles.items():
        size = operand.buffer_length * operand.format.size
        operands[role] = {
            "shape": operand.shape,
            "strides": operand.strides,
            "offset": operand.offset,
            "transposed": operand.transposed,
            "size": operand.buffer_length,
            "dtype": operand.format.long_name,
            "at": at,
            "bytes": size,
        }
        at += _aligned(size)
    shape, out_dtype = case.result_shape, case.out_dtype
    size = math.prod(shape) * out_dtype.size
    return {
        "features": {} if case.is_plain else _features(case),
        "start": 0,
        "bytes": at + _aligned(size),
        "op": case.op,
        "dtype": case.dtype.long_name,
        "out_dtype": out_dtype.long_name,
        "scalars": {"alpha": case.alpha, "beta": case.beta} if OPS[case.op].scalars else {},
        "grad": case.grad,
        "out": case.out,
        "transpose": case.transpose or transpose,
        "operands": operands,
        "result": {"shape": shape, "dtype": out_dtype.long_name, "at": at, "bytes": size},
    }


def _features(case: Case) -> Message:
    return {
        "scales": case.scales,
        "fast_accum": case.fast_accum,
        "offsets": case.offsets,
        "activation": case.activation,
    }


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT

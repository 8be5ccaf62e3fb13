"""A case as the message that a worker reads."""

import math

from parity.core.case import OPS, Case
from parity.worker.spelling import Message

_ALIGNMENT = 256  # bytes; each tensor starts at a multiple of it in the shared buffer


def describe_call(case: Case, transpose: str | None) -> Message:
    """`transpose` is the backend's own way, for cases that do not name one."""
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
        at += -(-size // _ALIGNMENT) * _ALIGNMENT
    shape, out_dtype = case.result_shape, case.out_dtype
    size = math.prod(shape) * out_dtype.size
    return {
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

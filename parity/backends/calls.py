"""A case as the message that a worker reads."""

import math

from parity.core.case import Case
from parity.core.config import BackendSpec
from parity.ops import op_of
from parity.worker.memory import GUARD
from parity.worker.source import Message, Source

ALIGNMENT = 256  # bytes; each tensor starts at a multiple of it in the shared buffer


def source_of(case: Case, spec: BackendSpec, device: str) -> Source:
    return op_of(case).sources[spec.kind](case, spec, device)


def describe_call(case: Case, spec: BackendSpec, device: str) -> Message:
    return describe_tensors(case) | {"source": source_of(case, spec, device)}


def describe_tensors(case: Case) -> Message:
    """They lie in a block of `bytes` bytes, which begins at `start` in the shared buffer."""
    operands, at, tensors = {}, 0, case.roles
    if case.out is True and (output := case.output):
        tensors = {**tensors, "out": output}
    for role, operand in tensors.items():
        size = operand.buffer_length * operand.format.size
        shape, strides = operand.stored
        operands[role] = {
            "shape": shape,
            "strides": strides,
            "offset": operand.offset,
            "size": operand.buffer_length,
            "dtype": operand.format.long_name,
            "guard": GUARD // operand.format.size,  # elements, in a band on each side
            "at": at + GUARD,
            "bytes": size,
        }
        at += _aligned(size) + 2 * GUARD
    shape, out_dtype = case.result_shape, case.out_dtype
    size = math.prod(shape) * out_dtype.size
    return {
        "start": 0,
        "bytes": at + _aligned(size),
        "multiply_adds": case.multiply_adds,
        "grad": case.grad,
        "out": case.out,
        "reuse": case.reuse,
        "operands": operands,
        "result": {"shape": shape, "dtype": out_dtype.long_name, "at": at, "bytes": size},
    }


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT

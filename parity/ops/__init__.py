"""The ops. To add one, write its folder and list its record here."""

from typing import TYPE_CHECKING, Any, cast

from parity.core.case import Case
from parity.core.errors import InputError, bad_choice
from parity.core.formats import parse_format
from parity.core.operand import read_shape
from parity.ops.attention import ATTENTION
from parity.ops.conv import CONV
from parity.ops.matmul import MATMUL
from parity.ops.op import Op

if TYPE_CHECKING:
    from parity.numerics.operands import Operands
    from parity.numerics.product import Product
    from parity.ops.problem import Problem

_ALL: tuple[Op[Any], ...] = (MATMUL, CONV, ATTENTION)
OPS = {op.name: op for op in _ALL}
FUNCTIONS = {function: op for op in _ALL for function in op.functions}


def op_named(name: str) -> Op[Any]:
    if not (op := OPS.get(str(name).strip().lower())):
        raise bad_choice("op", str(name), OPS)
    return op


def op_of(case: Case) -> Op[Case]:
    return FUNCTIONS[case.op]


def to_problem(case: Case, operands: "Operands") -> "Product | Problem[Any]":
    return op_of(case).lower(case, operands)


def to_product(case: Case, operands: "Operands") -> "Product":
    """For an op that lowers to one."""
    return cast("Product", to_problem(case, operands))


def parse_case(name: str) -> Case:
    """The reverse of `Case.name`."""
    function, *parts = name.split("/")
    kind: type[Case] = FUNCTIONS.get(function, MATMUL).case
    try:
        shape, formats, layout, *options = parts
        given = dict(option.split("=", 1) for option in options)
        values = {key: kind.OPTIONS[key](value) for key, value in given.items()}
        fields = kind.named_fields(read_shape(shape), values)
    except (ValueError, KeyError):
        raise InputError(
            f"{name[:200]!r} is not a case name such as matmul/64x64x64/bf16/nn."
        ) from None
    if function not in FUNCTIONS:
        raise bad_choice("op", function, FUNCTIONS)
    dtype, _, out_dtype = formats.partition(":")
    fields |= {"dtype": parse_format(dtype), "out_dtype": parse_format(out_dtype or dtype)}
    return kind(op=function, layout=layout, **fields)

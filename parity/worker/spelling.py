"""Framework calls as Python source, which the worker runs and a repro script prints.

Each `<kind>_call.py` has `setup` and `lines`, and imports no framework. Its lines start from the
tensors a, b, c, g, scale_a, scale_b and out as they are stored, and leave their answer in `result`.
A call with `features` has int8, scales, groups or an activation, and a function of its own.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

Message = dict[str, Any]

# Each op's function within either framework, and its positional arguments.
_FUNCTIONS = {
    "matmul": ("matmul", "ab"),
    "bmm": ("bmm", "ab"),
    "addmm": ("addmm", "cab"),
    "baddbmm": ("baddbmm", "cab"),
    "linear": ("nn.functional.linear", "abc"),
}


class CallFailed(Exception):
    """The framework's own call raised, as opposed to our code around it."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def widens(call: Message) -> bool:
    return bool(call["out_dtype"] != call["dtype"])


def function_name(call: Message) -> str:
    # Both frameworks give `out_dtype` to mm, and not to matmul.
    if call["op"] == "matmul" and widens(call) and has_matrices(call):
        return "mm"
    return _FUNCTIONS[call["op"]][0]


def has_matrices(call: Message) -> bool:
    return all(len(call["operands"][role]["shape"]) == 2 for role in "ab")


def kind_of_feature(call: Message) -> str:
    """Which of a framework's special functions the call needs."""
    features = call["features"]
    if features["offsets"]:
        return "scaled groups" if features["scales"] else "groups"
    return "scales" if features["scales"] else "activation" if features["activation"] else "int8"


def extras_of(call: Message) -> set[str]:
    """The parts of a call that a special function may not take."""
    operands, features = call["operands"], call["features"]
    ranks = [len(operands[role]["shape"]) for role in "ab"]
    columns = list(operands["b"]["shape"][-1:])
    bias = "c" in operands and list(operands["c"]["shape"]) == columns
    present = {
        "batch or vector": ranks != [2, 3 if features["offsets"] else 2],
        "bias": bias,
        "addend other than a bias": "c" in operands and not bias,
        "alpha or beta": any(value != 1 for value in call["scalars"].values()),
        "activation": features["activation"],
        "fast_accum": features["fast_accum"],
        "out_dtype": widens(call),
        "out=": call["out"],
    }
    return {name for name, there in present.items() if there}


class Special(NamedTuple):
    """A framework's function for one kind of feature."""

    name: str  # within the framework's module
    takes: tuple[str, ...]  # of `extras_of`
    lines: Callable[[Message, str], list[str]]  # of the call, given the function's whole name
    scales: tuple[str, ...] = ("",)

    def lacks(self, call: Message) -> str:
        """What it cannot take of this call, if anything."""
        short, scales = self.name.rpartition(".")[2], call["features"]["scales"]
        if scales not in self.scales:
            return f"{short} takes no {scales} scales"
        refused = sorted(extras_of(call) - set(self.takes))
        return f"{short} takes no {refused[0]}" if refused else ""


def invocation(call: Message, module: str, b: str = "b", flags: tuple[str, ...] = ()) -> str:
    roles = [role for role in _FUNCTIONS[call["op"]][1] if role in call["operands"]]
    arguments = [b if role == "b" else role for role in roles]
    arguments += [f"{name}={value!r}" for name, value in call["scalars"].items()]
    arguments += [f"{flag}=True" for flag in flags]
    if widens(call):
        arguments.append(f"out_dtype={module}.{call['out_dtype']}")
    if call["out"]:
        arguments.append("out=out")
    target = "" if call["out"] else "result = "
    return f"{target}{module}.{function_name(call)}({', '.join(arguments)})"


def transposition(call: Message, role: str, usual: str) -> str:
    """How this operand's transpose reaches the call: flag, view, copy, or "" if it has none."""
    return (call["transpose"] or usual) if call["operands"][role]["transposed"] else ""


def stored_geometry(form: Message) -> tuple[list[int], list[int]]:
    """The shape and strides of an operand before it is transposed."""
    shape, strides = list(form["shape"]), list(form["strides"])
    return (swapped(shape), swapped(strides)) if form["transposed"] else (shape, strides)


def swapped(axes: list[int]) -> list[int]:
    return [*axes[:-2], axes[-1], axes[-2]]


def execute(lines: list[str], names: dict[str, Any]) -> None:
    if lines:
        exec(_compiled("\n".join(lines)), names)


def execute_call(lines: list[str], names: dict[str, Any]) -> None:
    try:
        execute(lines, names)
    except (NameError, SyntaxError):  # these come from our spelling
        raise
    except Exception as error:
        raise CallFailed(error) from None


@lru_cache(maxsize=1024)
def _compiled(source: str) -> CodeType:
    return compile(source, "<framework call>", "exec")

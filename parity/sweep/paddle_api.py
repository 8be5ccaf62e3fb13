"""Reads PaddleAPITest's case lists: one call a line, matched by patterns and never evaluated.

The lines only look like Python (`place=Place(gpu:0)`), and nothing in them nests, so `ast` would
be both too strict and too slow.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parity.core.errors import InputError
from parity.core.formats import FORMATS, Format
from parity.core.values import MAX_RANK, parse_number
from parity.ops.matmul.seen import is_contiguous, memory_form, shapes
from parity.ops.op import Settings, Tensor
from parity.sweep.files import read_bytes

MAX_BYTES = 256 * 2**20
MAX_LINES = 2_000_000
MAX_LINE_LENGTH = 2000

# Each function's op, and its parameters in order. Tensors go by their roles in Case.
_FUNCTIONS = {
    "matmul": ("matmul", ("a", "b", "transpose_x", "transpose_y", "name")),
    "__matmul__": ("matmul", ("a", "b")),
    "__rmatmul__": ("matmul", ("b", "a")),
    "mm": ("matmul", ("a", "b", "name")),
    "bmm": ("bmm", ("a", "b", "name")),
    "addmm": ("addmm", ("c", "a", "b", "beta", "alpha", "name")),
    "baddbmm": ("baddbmm", ("c", "a", "b", "beta", "alpha", "name")),
    "linear": ("linear", ("a", "b", "c", "name")),
}
_ROLES = {
    **dict.fromkeys(("x", "mat1", "batch1"), "a"),
    **dict.fromkeys(("y", "mat2", "batch2", "other", "weight"), "b"),
    "bias": "c",
}
_TORCH_STYLE = "compat.nn.functional."  # its linear takes [out, in]
_MODULES = ("", "Tensor.", "tensor.", "linalg.", "_C_ops.", "nn.functional.", _TORCH_STYLE)

_CALL = re.compile(r"paddle\.((?:\w+\.)*)(\w+) ?\(")
_ARGUMENT = re.compile(
    r"""\ ?(?:(?P<key>\w+)\ ?=\ ?)?
    (?: Tensor\(\ ?(?P<wrapped>paddle\.Size\()?\[(?P<shape>[^\]]*)\](?(wrapped)\))
            \ ?,\ ?["'](?P<dtype>\w+)["'](?P<extras>(?:[^()]|\([^()]*\))*)\)
      | (?P<word>"[^"]*"|'[^']*'|[\w.+-]+(?:\(\w+\))?)
    )\ ?(?:,|$)""",
    re.VERBOSE | re.ASCII,
)
_EXTRA = re.compile(r" ?, ?(\w+) ?= ?(\[[^\]]*\]|[^,]*)")
_SIZES = re.compile(r" ?(?:\d{1,18} ?(?:, ?|$))*", re.ASCII)
_DTYPE = re.compile(r"""(?:["']|paddle\.|\w+\()?(b?float\d+)["')]?""")

_Arguments = dict[str, Tensor | str]


def read_case_list(path: Path) -> Iterator[tuple[int, Settings | str]]:
    """Each line's number, and its settings or why it has none. Blanks and comments are skipped."""
    data = read_bytes(path, MAX_BYTES)
    if data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n") >= MAX_LINES:
        raise InputError(f"{path} is past the limit of {MAX_LINES:,} lines. Split it.")
    lines = re.split(r"\r\n?|\n", data.decode("utf-8-sig", errors="replace"))
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.lstrip().startswith("#"):
            try:
                yield number, parse_line(line)
            except InputError as error:
                yield number, str(error)


def parse_line(line: str) -> Settings:
    if "\0" in line or "\N{REPLACEMENT CHARACTER}" in line:
        raise InputError("cannot be read: not UTF-8 text")
    line = " ".join(line.split())
    if not (call := _CALL.match(line[:MAX_LINE_LENGTH])):
        raise InputError("cannot be read: not a call such as paddle.matmul(...)")
    module, function = call.groups()
    if function not in _FUNCTIONS or module not in _MODULES:
        raise InputError(f"another op: paddle.{(module + function)[:80]}")
    if len(line) > MAX_LINE_LENGTH:
        raise InputError(f"cannot be read: longer than {MAX_LINE_LENGTH} characters")
    if not line.endswith(")"):
        raise InputError("cannot be read: the line does not end with the call's `)`")
    op, parameters = _FUNCTIONS[function]
    arguments = _bind(line[call.end() : -1].rstrip(), parameters)
    if module == _TORCH_STYLE:
        arguments["transpose_y"] = "True"
    return _settings(op, arguments)


def _bind(text: str, parameters: tuple[str, ...]) -> _Arguments:
    arguments: _Arguments = {}
    position = 0
    while position < len(text):
        if not (match := _ARGUMENT.match(text, position)):
            raise InputError(f"cannot be read from {text[position:].strip()[:40]!r} on")
        position = match.end()
        if key := match["key"]:
            name = parameters[0] if key in ("input", "self") else _ROLES.get(key, key)
            if name not in parameters and name not in ("out", "out_dtype"):
                raise InputError(f"cannot be read: unknown argument {key[:40]}")
        elif len(arguments) < len(parameters):
            name = parameters[len(arguments)]
            if name == "name" and _DTYPE.fullmatch(match["word"] or ""):
                name = "out_dtype"  # where PyTorch's signatures have it
        else:
            raise InputError("cannot be read: too many arguments")
        if name in arguments:
            raise InputError(f"cannot be read: {key or 'an argument'} is given twice")
        arguments[name] = match["word"] or _tensor(match)
    return {name: value for name, value in arguments.items() if value != "None"}


def _tensor(match: re.Match[str]) -> Tensor:
    shape = _sizes(match["shape"])
    dtype = "bfloat16" if match["dtype"] == "uint16" else match["dtype"]  # as Paddle reads it
    if not match["extras"]:
        return Tensor(shape, dtype)
    extras = {key: value.strip() for key, value in _EXTRA.findall(match["extras"])}
    unknown = extras.keys() - {"is_contiguous", "strides", "place"}
    if unknown or _EXTRA.sub("", match["extras"]).strip(", "):
        raise InputError(f"cannot be read: {match['extras'][:40]!r} in a Tensor")
    if extras.get("strides", "None") == "None":
        if extras.get("is_contiguous", "True") != "True":
            raise InputError("a tensor is not contiguous, and its strides are not given")
        return Tensor(shape, dtype)
    strides = _sizes(extras["strides"].strip("[]"))
    if len(strides) != len(shape):
        raise InputError(f"cannot be read: {len(strides)} strides for {len(shape)} dimensions")
    return Tensor(shape, dtype, strides)


def _sizes(text: str) -> tuple[int, ...]:
    if not _SIZES.fullmatch(text):
        raise InputError(f"cannot be read: {text[:40]!r} is not a list of sizes")
    sizes = tuple(map(int, text.replace(",", " ").split()))
    if len(sizes) > MAX_RANK + 2:
        raise InputError(f"a tensor has more than {MAX_RANK + 2} dimensions")
    return sizes


def _settings(op: str, arguments: _Arguments) -> Settings:
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    words = {name: x for name, x in arguments.items() if isinstance(x, str)}
    if not {"a", "b"} <= tensors.keys() <= {"a", "b", "c", "out"} or words.keys() & {"c", "out"}:
        raise InputError("cannot be read: a tensor is missing or out of place")
    a, b, c = tensors["a"], tensors["b"], tensors.get("c")
    flag_a, flag_b = _flag(words, "transpose_x", a), _flag(words, "transpose_y", b)
    settings: dict[str, Any] = {"op": op, "dtype": _format(a.dtype)}
    if others := [x.dtype for x in (b, c) if x and x.dtype != a.dtype]:
        raise InputError(f"the operands mix {a.dtype} and {others[0]}")
    settings |= shapes(_transposed(a) if flag_a else a, _transposed(b) if flag_b else b, c)
    settings["addend"] = c.shape if c else "none"
    settings |= _form(a, b, layout="nt"[flag_a] + "nt"[flag_b])
    if any(x and x.strides and not is_contiguous(x) for x in (c, tensors.get("out"))):
        raise InputError("no case has a strided addend or output")
    settings |= {name: parse_number(words[name]) for name in ("alpha", "beta") if name in words}
    if "out" in tensors:
        settings["out"] = True
    if "out_dtype" in words:
        match = _DTYPE.fullmatch(words["out_dtype"])
        settings["out_dtype"] = _format(match[1] if match else ascii(words["out_dtype"]))
    return settings


def _format(name: str) -> Format:
    for each in FORMATS.values():
        if each.long_name == name:
            return each
    raise InputError(f"dtype {name[:40]} is not audited")


def _transposed(tensor: Tensor) -> Tensor:
    return Tensor((*tensor.shape[:-2], *tensor.shape[:-3:-1]), tensor.dtype)


def _flag(words: dict[str, str], name: str, tensor: Tensor) -> bool:
    word = words.get(name, "False")
    if word not in ("True", "False", "1", "0"):
        raise InputError(f"cannot be read: {name} is {word[:40]!r}, not True or False")
    return word in ("True", "1") and len(tensor.shape) > 1  # Paddle ignores it on a vector


def _form(a: Tensor, b: Tensor, layout: str) -> dict[str, Any]:
    form = memory_form(a, b)
    if form is None:
        raise InputError("no layout, pad and step give an operand these strides")
    if "t" not in form.get("layout", ""):
        return form | {"layout": layout}
    if "t" in layout:
        raise InputError("no case has both a transpose flag and a transposed view")
    return form | {"transpose": "view"}

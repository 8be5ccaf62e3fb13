"""Expands sweeps into cases: each base that a source gives, times every axis."""

import hashlib
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, product
from pathlib import Path
from typing import Any, NamedTuple

from parity.core.case import Case, spell_option
from parity.core.config import LayerUse
from parity.core.errors import InputError
from parity.core.limits import check_shape
from parity.core.values import choice, parse_count, parse_positive, parse_shape
from parity.ops import FUNCTIONS
from parity.ops.matmul import MATMUL
from parity.ops.matmul.case import FORM_KEYS
from parity.ops.op import Op, Settings
from parity.sweep.files import existing_file, locate, refuse_inflated
from parity.sweep.model import Model, shipped_model
from parity.sweep.node import Node
from parity.sweep.paddle_api import read_case_list
from parity.sweep.random_shapes import draw_shapes

MAX_CASES = 1_000_000
MAX_TOKENS = 2**26
MAX_AXIS = 4096  # values of one key, other than the shapes

_FOR_ANY_CALL = ("inputs", "grad", "transpose", "offset", "a_offset", "b_offset", "addend_offset")
_FOR_SCALES = ("b_dtype", "scales", "zero_points", "fast_accum")
# Each source of matmuls, and the other keys that may stand beside it.
_SOURCES = {
    "shapes": (*MATMUL.keys, "operands"),
    "random": tuple(MATMUL.keys),
    "model": (
        "tokens",
        "dtype",
        "out_dtype",
        "layout",
        "bias",
        "pad",
        *_FOR_SCALES,
        *_FOR_ANY_CALL,
    ),
    "paddle_api": ("dtype", *_FOR_ANY_CALL),
}
_KEYS = tuple(dict.fromkeys(chain(_SOURCES, *_SOURCES.values())))
_RIVALS = (
    *((key, f"{role}_{key}") for key in ("batch", *FORM_KEYS) for role in "ab"),
    ("bias", "addend"),
    ("inputs", "operands"),
)


class _Line(NamedTuple):
    """A line of a case list. One that gives no case is left out, and the rest run."""

    place: str
    base: Settings | str  # or why it has none


class _Layer(NamedTuple):
    """A model's layer at one number of tokens."""

    name: str
    tokens: int
    base: Settings


@dataclass(frozen=True, slots=True)
class _Sweep:
    node: Node
    # Lazy, so that a huge sweep is refused before it is made.
    bases: Iterable[Settings | _Line | _Layer]
    base_count: int
    axes: dict[str, list[Any]]
    op: Op[Any] = MATMUL

    @property
    def count(self) -> int:
        """At least as many as it will give."""
        grads = sum(3 if grad == "all" else 1 for grad in self.axes.get("grad", [""]))
        others = math.prod(len(values) for key, values in self.axes.items() if key != "grad")
        return self.base_count * others * grads

    def combinations(self, base: Settings) -> Iterator[Settings]:
        for values in product(*self.axes.values()):
            yield {**base, **dict(zip(self.axes, values, strict=True))}


class Sweeps:
    def __init__(self, folder: Path, seed: int) -> None:
        self.folder = folder
        self.seed = seed
        self.operand_files: dict[str, Path] = {}
        self.left_out: dict[str, None] = {}  # a set that keeps its order
        self.notes: dict[str, None] = {}
        self.layers: dict[Case, list[LayerUse]] = {}
        self._lists: dict[str, tuple[list[_Line], int]] = {}

    def expand(self, node: Node) -> tuple[Case, ...]:
        sweeps, total = [], 0
        for item in node.items():
            sweeps.append(self._read(item))
            total += sweeps[-1].count
            if total > MAX_CASES:
                raise _too_many(item, total)
        cases = tuple(dict.fromkeys(chain.from_iterable(map(self._cases, sweeps))))
        if not cases:
            first = next(iter(self.left_out), "the list is empty")
            raise node.error(f"no line gives a case ({first}). Add a call such as paddle.matmul.")
        return cases

    def _read(self, node: Node) -> _Sweep:
        if (op := _op_of(node)).size_keys:
            given = node.fields((*op.keys, "operands"), required=op.size_keys)
            _refuse_rivals(given)
            return _Sweep(node, [{}], 1, self._axes(op, given), op)
        given = node.fields(_KEYS)
        source, axes = _source(node, given), self._axes(op, given)
        batches = (each for key in ("batch", "a_batch", "b_batch") for each in axes.get(key, ()))
        batch = max(map(math.prod, batches), default=1)
        if source == "random":
            return _Sweep(node, *_random(given[source], self.seed, batch), axes)
        if source == "model":
            return self._model(node, given, axes)
        if source == "paddle_api":
            lists, counts = zip(*given[source].axis(self._lines), strict=True)
            return _Sweep(node, chain.from_iterable(lists), sum(counts), axes)
        return _Sweep(node, *_shapes(given[source], batch), axes)

    def _axes(self, op: Op[Any], given: dict[str, Node]) -> dict[str, list[Any]]:
        for key in given.keys() & op.keys.keys():
            if isinstance(values := given[key].value, list) and len(values) > MAX_AXIS:
                raise given[key].error(f"this is past the limit of {MAX_AXIS:,} values. Split it.")
        parsers = {**op.keys, "operands": self._operand_label}
        return {key: given[key].axis(parse) for key, parse in parsers.items() if key in given}

    def _model(self, node: Node, given: dict[str, Node], axes: dict[str, list[Any]]) -> _Sweep:
        if "tokens" not in given:
            raise node.error("a model needs token counts. Add `tokens: [1, 2048]`.")
        tokens = given["tokens"].axis(parse_positive)
        if max(tokens) > MAX_TOKENS:
            raise given["tokens"].error(f"this is past the limit of {MAX_TOKENS:,}. Lower it.")
        layers, items = [], list(given["model"].items())
        for item in items:
            source = item.read(self._model_source)
            with item.blamed():
                model = Model(source)
                formats = {} if "dtype" in axes else {"dtype": model.dtype()}
                found, notes = model.layers()
            owner = f"{item.value}: " if len(items) > 1 else ""
            layers += [(replace(layer, name=owner + layer.name), formats) for layer in found]
            self.notes |= dict.fromkeys(notes)
        dtypes = axes.get("dtype") or [formats["dtype"] for _, formats in layers]
        # Autograd works with neither out_dtype nor the one-byte formats.
        if "out_dtype" not in axes and all(dtype.size > 1 for dtype in dtypes):
            axes.setdefault("grad", ["", "all"])
        bases = (
            _Layer(layer.name, m, {**layer.settings(m), **formats})
            for m in tokens
            for layer, formats in layers
        )
        return _Sweep(node, bases, len(tokens) * len(layers), axes)

    def _lines(self, text: str) -> tuple[list[_Line], int]:
        """And how many are calls. A list is read once, however often it is named."""
        if text not in self._lists:
            path = existing_file(text, self.folder)
            lines = [_Line(f"{text}:{number}", base) for number, base in read_case_list(path)]
            self._lists[text] = lines, sum(not isinstance(x.base, str) for x in lines)
        return self._lists[text]

    def _cases(self, sweep: _Sweep) -> Iterator[Case]:
        for base in sweep.bases:
            if isinstance(base, _Line):
                yield from self._line_cases(base, sweep)
            elif isinstance(base, _Layer):
                for case in _cases_of(base.base, sweep):
                    use = LayerUse(base.name, base.tokens, case.grad)
                    self.layers.setdefault(case, []).append(use)
                    yield case
            else:
                yield from _cases_of(base, sweep)

    def _line_cases(self, line: _Line, sweep: _Sweep) -> Iterator[Case]:
        if isinstance(line.base, str):
            self.left_out[f"{line.place}: {line.base}"] = None
            return
        for settings in sweep.combinations(line.base):
            try:
                yield from sweep.op.make_cases(settings)
            except InputError as error:
                problem = str(error).partition(". ")[0].rstrip(".")  # the fix is for YAML
                self.left_out[f"{line.place}: impossible call: {problem}"] = None

    def _model_source(self, text: str) -> Path | str:
        path = locate(text, self.folder)
        if not os.path.lexists(path) and (name := shipped_model(text)):
            return name
        is_folder = os.path.isdir(path)  # noqa: PTH112 (it never raises)
        return existing_file(f"{text}/config.json" if is_folder else text, self.folder)

    def _operand_label(self, text: str) -> str:
        """It is part of the case's name, so it depends on nothing outside the config."""
        path = existing_file(text, self.folder).absolute()
        refuse_inflated(path)
        label = re.sub(r"[^A-Za-z0-9_.-]", "_", path.stem)[:40]
        if self.operand_files.setdefault(label, path) != path:
            label += "-" + hashlib.sha256(ascii(text).encode()).hexdigest()[:8]
            self.operand_files[label] = path
        return label


def _cases_of(base: Settings, sweep: _Sweep) -> Iterator[Case]:
    for settings in sweep.combinations(base):
        try:
            yield from sweep.op.make_cases(settings)
        except InputError as error:
            raise sweep.node.error(f"at {_describe(settings, sweep)}: {error}") from None


def _too_many(node: Node, count: int) -> InputError:
    return node.error(
        f"this brings the config to {count:,} cases, past the limit of {MAX_CASES:,}. "
        "Shorten an axis, or split the config."
    )


def _op_of(node: Node) -> Op[Any]:
    if not (given := node.entries().get("op")):
        return MATMUL
    first, *others = dict.fromkeys(FUNCTIONS[x] for x in given.axis(choice("op", FUNCTIONS)))
    if others:
        raise given.error(f"{first.name} and {others[0].name} need a sweep each. Split it.")
    return first


def _source(node: Node, given: dict[str, Node]) -> str:
    sources = [key for key in _SOURCES if key in given]
    if len(sources) != 1:
        raise node.error(
            f"a sweep takes exactly one of {', '.join(_SOURCES)}. "
            + ("Make a sweep for each." if sources else "Add one, like `shapes: 64x64x64`.")
        )
    source = sources[0]
    for key, each in given.items():
        if key != source and key not in _SOURCES[source]:
            raise each.error(f"this cannot go with `{source}`. Use: {', '.join(_SOURCES[source])}.")
    _refuse_rivals(given)
    return source


def _refuse_rivals(given: dict[str, Node]) -> None:
    for first, second in _RIVALS:
        if first in given and second in given:
            raise given[second].error(f"`{first}` says this already. Keep one of the two.")


def _shapes(node: Node, batch: int) -> tuple[Iterator[Settings], int]:
    grids: list[list[list[int]]] = []
    for item in node.items():
        if isinstance(item.value, dict):
            sides = item.fields(("m", "n", "k"), required=("m", "n", "k"))
            lengths = (len(x.value) for x in sides.values() if isinstance(x.value, list))
            if (count := math.prod(lengths)) > MAX_CASES:
                raise _too_many(item, count)
            grids.append([sides[side].axis(parse_count) for side in "mnk"])
        elif isinstance(item.value, list) and len(item.value) == 3:
            grids.append([[size] for size in item.axis(parse_count)])
        else:
            grids.append([[size] for size in item.read(parse_shape)])
        with item.blamed():  # now, and not after a million smaller cases
            m, n, k = map(max, grids[-1])
            check_shape(m, n, k, batch)
    bases = ({"m": m, "n": n, "k": k} for grid in grids for m, n, k in product(*grid))
    return bases, sum(math.prod(map(len, grid)) for grid in grids)


def _random(node: Node, seed: int, batch: int) -> tuple[Iterator[Settings], int]:
    given = node.fields(("count", "m", "n", "k", "seed"), required=("count", "m", "n", "k"))
    count = given["count"].read(parse_positive)
    bounds = []
    for side in "mnk":
        ends = given[side].axis(parse_count)
        if len(ends) > 2 or ends[0] > ends[-1]:
            raise given[side].error("these are not bounds. Write [least, greatest], or one size.")
        bounds.append((ends[0], ends[-1]))
    with node.blamed():
        (_, m), (_, n), (_, k) = bounds
        check_shape(m, n, k, batch)
    if "seed" in given:
        seed = given["seed"].read(parse_count)
    return ({"m": m, "n": n, "k": k} for m, n, k in draw_shapes(count, bounds, seed)), count


def _describe(settings: Settings, sweep: _Sweep) -> str:
    """Tells this combination from the sweep's others."""
    varying = [key for key, values in sweep.axes.items() if len(values) > 1]
    parts = [] if sweep.op.size_keys else ["{m}x{n}x{k}".format_map(settings)]
    for key in dict.fromkeys([*sweep.op.size_keys, *varying]):
        value = settings[key]
        if isinstance(value, tuple) and value:
            value = spell_option(key, value)
        parts.append(f"{key} {'none' if value in ('', None, ()) else value}")
    return ", ".join(parts)

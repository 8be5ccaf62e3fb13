"""What a trace keeps of its layers, gradients and updates, and the file that holds it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any, BinaryIO, Literal

import msgspec

from parity.core.formats import HELD_FORMATS, Format
from parity.tracing.records import Records, damaged, encode, left_in_file
from parity.tracing.sketch import Sketch
from parity.worker.following import ATTENTION

VALUES = "layers.bin"


@dataclass(frozen=True, slots=True)
class Value:
    """One tensor, as one matrix."""

    place: int
    step: int
    calls_before: int
    role: Literal["input", "output", "mark", "weight", "gradient", "update"]
    layer: str
    kind: str  # the layer's class
    slot: str  # the tensor's name or number in its layer
    runs: tuple[int, ...]  # the numbers of the running layers' calls, outermost first
    forward_pass: int  # the number of the last outermost call
    first_call: int  # the first that its layer made
    phase: Literal["forward", "backward", "update"] = "forward"
    parameter: int | None = None  # a number that its weight, gradients and updates share
    dtype: str = ""
    shape: tuple[int, ...] = ()  # as the program has it
    sketch: Sketch | None = None  # None if the tensor could not be read
    same_as: int | None = None  # the first value of this pass that has its bits, and its sketch
    calls: tuple[int, ...] = ()  # of an attention's output: the numbers of the rows that made it

    @property
    def x(self) -> Sketch:
        assert self.sketch
        return self.sketch

    @property
    def backward(self) -> bool:
        return self.phase != "forward"

    @property
    def origin(self) -> int:
        return self.place if self.same_as is None else self.same_as

    @property
    def scope(self) -> int | None:
        """The running layer whose own code made it."""
        return (None, None, *self.runs)[-2 if self.role == "input" else -1]

    @property
    def is_result(self) -> bool:
        """Nothing later in the trace need depend on it."""
        return self.role == "mark" or (self.role == "output" and len(self.runs) == 1)

    @property
    def format(self) -> Format | None:
        """None for integers and truth values."""
        held = HELD_FORMATS.get(self.dtype)
        return None if held and held.is_integer else held

    @property
    def unit_roundoff(self) -> float:
        return self.format.unit_roundoff if self.format else 0.0

    @property
    def name(self) -> str:
        if self.role == "mark":
            return "the marked tensor"
        if self.parameter is not None:
            own = f"`{self.slot}`" if self.slot else "a parameter"
            return f"the {'value' if self.role == 'weight' else self.role} of {own}"
        slot = f" {self.slot}" if self.slot.isdigit() else f" `{self.slot}`"
        return f"the {self.role}" if self.slot in ("", "0") else f"{self.role}{slot}"


class ValueWriter:
    """It counts the steps too: each ends with the updates of one or more optimizers."""

    def __init__(self, file: BinaryIO) -> None:
        self.counts = {"values": 0, "updates": 0}
        self._file = file
        self._step, self._has_ended = 0, False
        self._pass = -1
        self._starts: dict[int, int] = {}  # the count of calls when each running layer began
        self._met: dict[object, int] = {}

    def next_step(self) -> int:
        """The step of whatever is not an update."""
        self._step, self._has_ended = self._step + self._has_ended, False
        return self._step

    def write(self, message: Mapping[str, Any], sketch: Sketch | None, calls_before: int) -> None:
        step = self._step if message.get("phase") == "update" else self.next_step()
        known = {"place": self.counts["values"], "step": step, "calls_before": calls_before}
        if message["runs"] and message["runs"][0] != self._pass:
            self._pass, self._met = message["runs"][0], {}
        self._starts = {
            run: self._starts.get(run, calls_before) for run in message["runs"]
        } or self._starts
        known |= {
            "forward_pass": self._pass,
            "first_call": self._starts.get(message["runs"][-1], 0) if message["runs"] else 0,
        }
        dtype = message["tensors"]["x"]["dtype"] if sketch else ""
        value = replace(msgspec.convert({**message, **known}, Value), dtype=dtype, sketch=sketch)
        if sketch and sketch.rows and value.role in ("input", "output") and value.kind != ATTENTION:
            first = self._met.setdefault(
                (step, dtype, sketch.shape, sketch.rows.digest), value.place
            )
            if first != value.place:
                value = replace(value, sketch=None, same_as=first)
        self._file.write(encode(value))
        self._has_ended |= value.role == "update"
        self.counts["values"] += 1
        self.counts["updates"] += value.role == "update"


def read_steps(folder: Path, count: int) -> Iterator[list[Value]]:
    records = Records(folder / VALUES, Value).first(count)
    for _, group in groupby(records, lambda each: each[0].step):
        step: dict[int, Value] = {}
        for value, read in group:
            first = value if value.same_as is None else step.get(value.same_as)
            if not first or (value.sketch and not value.sketch.is_sound):
                raise damaged(folder / VALUES)
            own = value.sketch and left_in_file(value.sketch, read, attrgetter("x"))
            step[value.place] = replace(value, sketch=own or first.sketch)
        yield list(step.values())

"""Finds attention that a program writes out, so that it can be matched with a fused one.

It is two calls in a row: Q K^T, and then weights of that shape times V. They are given the values
that a trace keeps of a fused attention, and from there on are compared as one layer.
"""

from collections import deque
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from parity.core.formats import HELD_FORMATS
from parity.tracing.calls import Call
from parity.tracing.sketch import Sketch
from parity.tracing.values import Value
from parity.worker.following import ATTENTION

WrittenOut = tuple[Call, Call]


def find_written_out(calls: Sequence[Call], matched: Container[int]) -> list[WrittenOut]:
    found: list[WrittenOut] = []
    for scores, mixing in pairwise(calls):
        is_free = not any(x.backward or x.weights or x.place in matched for x in (scores, mixing))
        is_new = not found or found[-1][1] is not scores
        if is_free and is_new and mixing.tensors["a"].shape == scores.tensors["out"].shape:
            found.append((scores, mixing))
    return found


def with_attentions(steps: Iterable[list[Value]], found: list[WrittenOut]) -> Iterator[list[Value]]:
    """Each step's values, numbered afresh."""
    waiting, count = deque(found), 0
    own = {mixing.place + 1: (scores, mixing) for scores, mixing in found}
    for values in steps:
        merged: list[Value] = []
        for value in values:
            while waiting and waiting[0][1].place < value.calls_before:
                written = waiting.popleft()
                if not _is_inside(written, value):
                    merged += _values(written, merged[-1] if merged else None)
            merged.append(value)
        while waiting and (not values or waiting[0][1].step <= values[0].step):
            merged += _values(waiting.popleft(), merged[-1] if merged else None)
        places = {x.place: count + n for n, x in enumerate(merged)}
        yield [_placed(x, count + n, places, own) for n, x in enumerate(merged)]
        count += len(merged)


def _is_inside(written: WrittenOut, value: Value) -> bool:
    """Whether this is the Q of a function that wrote it out, and that has values already."""
    is_next = value.kind == ATTENTION and value.calls_before == written[1].place + 1
    return is_next and value.shape == written[0].tensors["a"].shape


def _placed(value: Value, place: int, places: dict[int, int], own: dict[int, WrittenOut]) -> Value:
    same_as = None if value.same_as is None else places[value.same_as]
    written = own.get(value.calls_before) if value.kind == ATTENTION else None
    if written and value.role == "output" and value.shape == written[1].tensors["out"].shape:
        numbers = (*value.calls, *(x.number for x in written))
        value = replace(value, calls=numbers, first_call=written[0].place)
    return replace(value, place=place, same_as=same_as)


def _values(written: WrittenOut, before: Value | None) -> list[Value]:
    scores, mixing = written
    around = before.runs[: -1 if before.role == "output" else None] if before else ()
    runs = (*around, -2 - scores.place)  # a number that no recorded layer has
    tensors = {"q": scores.tensors["a"], "k": scores.tensors["b"].transposed()}
    tensors |= {"v": mixing.tensors["b"], "": mixing.tensors["out"]}
    return [
        Value(
            place=-1,
            step=scores.step,
            calls_before=mixing.place + 1,
            role="input" if slot else "output",
            layer=f"{scores.layer}.({ATTENTION})".lstrip("."),
            kind=ATTENTION,
            slot=slot,
            runs=runs,
            forward_pass=runs[0],
            first_call=scores.place,
            dtype=_dtype(scores if slot in ("q", "k") else mixing),
            shape=x.shape,
            sketch=_as_matrix(x),
        )
        for slot, x in tensors.items()
    ]


def _dtype(call: Call) -> str:
    return next(name for name, x in HELD_FORMATS.items() if x == call.formats[0])


def _as_matrix(stack: Sketch) -> Sketch:
    batch, height, length = stack.shape
    return replace(stack, shape=(1, batch * height, length), columns=None)

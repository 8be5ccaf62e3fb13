"""What a call wrote where it must not: into an operand, a guard band or the gaps of `out`."""

import math
from collections.abc import Mapping, Sequence

import torch

from parity.core.case import Case
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.numerics import forms
from parity.numerics.tensors import INTEGERS, bits
from parity.worker.memory import GUARD, NAN_BYTE
from parity.worker.source import Message

Buffers = Mapping[str, torch.Tensor]  # flat, by role, as they were sent
# Repeated, it is finite in every format: some libraries read past a tensor, and multiply by zero.
GUARD_BYTE = 0x5A
_NAN = -1  # NAN_BYTE, repeated


def blank(calls: Sequence[Message], memory: torch.Tensor) -> None:
    """Guard bands around each tensor, and NaN in each `out` and in any tensor with gaps."""
    memory[: calls[-1]["start"] + calls[-1]["result"]["at"] if calls else 0].fill_(GUARD_BYTE)
    for call in calls:
        for role, slot in call["operands"].items():
            is_dense = slot["size"] == math.prod(slot["shape"]) and all(slot["strides"])
            if role == "out" or not is_dense:
                start = call["start"] + slot["at"]
                memory[start : start + slot["bytes"]].fill_(NAN_BYTE)


def lay_out(call: Message, memory: torch.Tensor, sent: Buffers) -> None:
    blank([call], memory)
    for role, buffer in sent.items():
        _parts(call, role, memory)[1].copy_(bits(buffer))


def undo_output(case: Case, call: Message, memory: torch.Tensor, sent: Buffers) -> None:
    """Takes back the writes that the call was meant to make, so that any other shows."""
    if output := case.output:
        written = forms.view(output, _parts(call, case.out_role, memory)[1])
        if case.out_role in sent:
            written.copy_(forms.view(output, bits(sent[case.out_role])))
        else:
            written.fill_(_NAN)


def damage(case: Case, call: Message, memory: torch.Tensor, sent: Buffers) -> Detail:
    """After `undo_output`."""
    changed, strays = [], {}
    for role in call["operands"]:
        before, buffer, after = _parts(call, role, memory)
        was = bits(sent[role]) if role in sent else _NAN
        name = "out" if role == case.out_role else role
        if role == case.out_role:
            strays["in the gaps of out"] = buffer != was
        elif not torch.equal(buffer, bits(sent[role])):
            changed.append(role)
        strays[f"past the end of {name}"] = after != _untouched(after)
        strays[f"before the start of {name}"] = before != _untouched(before)
    if changed:
        return Detail(Label.OPERAND_CHANGED, f"the call wrote to {' and '.join(changed)}")
    if not torch.cat(list(strays.values())).any():
        return NO_DETAIL
    counts = {place: int(each.sum()) for place, each in strays.items()}
    places = [f"{x:,} element{'s' * (x > 1)} {place}" for place, x in counts.items() if x]
    return Detail(Label.OUT_OF_BOUNDS, f"the call wrote {' and '.join(places)}")


def _untouched(band: torch.Tensor) -> int:
    return int.from_bytes([GUARD_BYTE] * band.element_size(), "little")


def _parts(call: Message, role: str, memory: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The bits of the band before a tensor's buffer, of that buffer and of the band after it."""
    slot = call["operands"][role]
    start, guard = call["start"] + slot["at"], slot["guard"]
    whole = memory[start - GUARD : start + slot["bytes"] + GUARD].view(INTEGERS[GUARD // guard])
    return whole[:guard], whole[guard:-guard], whole[-guard:]

"""Many calls that a backend makes in one go, with their tensors in one block of bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from parity.backends import guards
from parity.backends.base import Job, Outcome
from parity.backends.calls import ALIGNMENT, describe_tensors
from parity.core.case import Case
from parity.core.labels import Detail
from parity.numerics.tensors import torch_dtype
from parity.worker.memory import GUARD
from parity.worker.source import Message

_WORDS = ALIGNMENT // torch.int64.itemsize  # in a block, which no two tensors share


class Batch:
    """The caller writes the operands into its memory. Their gaps and `out` start as NaN."""

    def __init__(self, cases: Sequence[Case], device: str, seconds: float = math.inf) -> None:
        """A backend begins no further call after `seconds`."""
        self.cases, self.seconds = cases, seconds
        self.calls: list[Message] = []
        size = 0
        for index, case in enumerate(cases):
            repeats = index and case is cases[index - 1]
            self.calls.append(
                {**(self.calls[-1] if repeats else describe_tensors(case)), "start": size}
            )
            size += self.calls[-1]["bytes"]
        self.memory = torch.empty(size, dtype=torch.uint8, device=device)
        guards.blank(self.calls, self.memory)

    @staticmethod
    def of(jobs: Sequence[Job], device: str) -> "Batch":
        """With these jobs' operands."""
        batch = Batch([job.case for job in jobs], device)
        for index, job in enumerate(jobs):
            for role, buffer in batch._buffers(index).items():
                buffer.copy_(job.buffers[role])
        return batch

    def damage(self, memory: torch.Tensor) -> dict[int, Detail]:
        """By the call's index, what it wrote out of place. Each `out` in `memory` is spoilt."""
        for index, case in enumerate(self.cases):
            if case.out:
                guards.undo_output(case, self.calls[index], memory, self._buffers(index))
        return {
            index: guards.damage(self.cases[index], self.calls[index], memory, self._buffers(index))
            for index in self.changed_operands(memory)
        }

    def changed_operands(self, memory: torch.Tensor) -> dict[int, list[str]]:
        """By the call's index, the roles whose bytes or guard bands differ in `memory`.

        One pass covers the whole batch, so that a GPU is not waited for after each call.
        """
        if not len(self.memory):
            return {}
        before, after = (x[: len(self.memory)].view(torch.int64) for x in (self.memory, memory))
        # On a CPU, NumPy compares three times as fast, and `any` is quicker on eight flags at once.
        words = torch.as_tensor(
            before != after if after.is_cuda else before.numpy() != after.numpy()
        )
        differs = words.view(-1, _WORDS).view(torch.int64).any(1)
        so_far = torch.nn.functional.pad(differs.cumsum(0), (1, 0))
        owners: list[tuple[int, str]] = []
        edges: list[int] = []
        for index, call in enumerate(self.calls):
            for role, slot in call["operands"].items():
                start = call["start"] + slot["at"] - GUARD
                end = start + slot["bytes"] + 2 * GUARD
                owners.append((index, role))
                edges += start // ALIGNMENT, -(-end // ALIGNMENT)
        counts = so_far[torch.tensor(edges, dtype=torch.int64, device=memory.device)].tolist()
        changed: dict[int, list[str]] = {}
        for (index, role), first, last in zip(owners, counts[::2], counts[1::2], strict=True):
            if last > first:
                changed.setdefault(index, []).append(role)
        return changed

    def operand_starts(self, index: int) -> dict[str, int]:
        call = self.calls[index]
        return {role: call["start"] + slot["at"] for role, slot in call["operands"].items()}

    def result_start(self, index: int) -> int:
        return int(self.calls[index]["start"] + self.calls[index]["result"]["at"])

    def job(self, index: int) -> Job:
        return Job.in_buffers(self.cases[index], self._buffers(index))

    def _buffers(self, index: int) -> dict[str, torch.Tensor]:
        case, starts = self.cases[index], self.operand_starts(index)
        return {
            role: self.memory[starts[role] :].view(torch_dtype(each.format))[: each.buffer_length]
            for role, each in case.roles.items()
        }

    def result(self, index: int, memory: torch.Tensor) -> torch.Tensor:
        """Flat, from `Answers.memory`."""
        start, size = self.result_start(index), self.calls[index]["result"]["bytes"]
        return memory[start : start + size].view(torch_dtype(self.cases[index].out_dtype))


@dataclass(frozen=True, slots=True)
class Answers:
    """What one backend gave for a batch. The backend's next job may overwrite its memory."""

    # By the call's index, and without their outputs. A call is missing if the time ran out, or if
    # it was lost with a worker that another call killed.
    outcomes: dict[int, Outcome]
    memory: torch.Tensor  # laid out as the batch's, with the results in it

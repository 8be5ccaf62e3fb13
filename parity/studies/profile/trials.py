"""The operands on which a case is recorded, and the sample of its output that the twin must give.

Profiles keep a hash of that sample, so a change here needs a new profile format.
"""

from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from parity.audit.budget import operand_elements
from parity.backends import Job
from parity.core.case import Case
from parity.numerics import forms
from parity.numerics.operands import make_operands
from parity.numerics.product import Part, Product, spread, take
from parity.numerics.tensors import torch_dtype
from parity.ops import to_product
from parity.ops.matmul.case import Matmul

_ELEMENTS, _SIDE = 256, 64  # the most in a sample, and along one of its sides
_SEED = 0
_SMALL = 2**22  # elements of operands that a CPU makes in a moment


@dataclass(frozen=True, slots=True)
class Trial:
    buffers: dict[str, torch.Tensor]  # flat, by role
    shape: tuple[int, int, int]  # of the whole product

    def sample(self, result: torch.Tensor) -> torch.Tensor:
        return take(result.view(self.shape), _part(self.shape, result.device.type))


@dataclass(frozen=True, slots=True)
class Sampled:
    """The products whose outputs a case's samples hold. Many cases share one."""

    case: Case
    is_lines: bool

    @staticmethod
    def of(case: Case) -> "Sampled":
        return Sampled(_lines_of(case), True) if is_plain(case) else Sampled(case, False)

    def products(self, device: str) -> list[Product]:
        """On the CPU. Large operands are made on `device`."""
        if self.is_lines:
            return [_make_lines(self.case, "cpu")]
        return [
            job.product.select(_part(job.whole, job.product.a.device.type)).to("cpu")
            for job in _whole_jobs(self.case, device)
        ]


def is_plain(case: Case) -> bool:
    return case.op == "matmul" and not case.options and case.multiply_adds > 0


def has_large_operands(case: Case) -> bool:
    """Whether they are generated on the GPU, which takes nvcc."""
    return not is_plain(case) and operand_elements(case) > _SMALL


def trials(case: Case, device: str) -> list[Trial]:
    if is_plain(case):
        return [_among_zeros(case, device)]
    return [
        Trial({role: flat.to(device) for role, flat in job.buffers.items()}, job.whole)
        for job in _whole_jobs(case, device)
    ]


def _whole_jobs(case: Case, device: str) -> list[Job]:
    device = device if has_large_operands(case) else "cpu"
    # Cancelling sums show the order even in a 16-bit output. The others show how it is rounded.
    variants = case, replace(case, inputs="cancelling")
    return [Job.of(each, make_operands(each, _SEED, device)) for each in variants]


def _among_zeros(case: Case, device: str) -> Trial:
    """Only the sampled rows and columns are filled. Thousands of shapes then share their operands,
    and the twin's work."""
    shape, lines = (1, case.m, case.n), _make_lines(_lines_of(case), device)
    _, rows, columns = _part(shape, device)
    buffers = {
        role: torch.zeros(operand.buffer_length, dtype=torch_dtype(operand.format), device=device)
        for role, operand in case.roles.items()
    }
    forms.view(case.roles["a"], buffers["a"])[rows] = lines.a[0]
    forms.view(case.roles["b"], buffers["b"])[:, columns] = lines.b[0]
    return Trial(buffers, shape)


def _lines_of(case: Case) -> Case:
    _, rows, columns = spread((1, case.m, case.n), _ELEMENTS, _SIDE)
    return Matmul(len(rows), len(columns), case.k, case.dtype, case.out_dtype, inputs="cancelling")


@lru_cache(maxsize=512)
def _make_lines(lines: Case, device: str) -> Product:
    if device != "cpu":
        return _make_lines(lines, "cpu").to(device)
    return to_product(lines, make_operands(lines, _SEED, device))


@lru_cache(maxsize=4096)
def _part(shape: tuple[int, int, int], device: str) -> Part:
    # Unlike `as_part`, this does not wait for the calls that the GPU has queued.
    matrices, rows, columns = (
        slice(None) if len(chosen) == size else torch.tensor(chosen).to(device, non_blocking=True)
        for chosen, size in zip(spread(shape, _ELEMENTS, _SIDE), shape, strict=True)
    )
    return matrices, rows, columns

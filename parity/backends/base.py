"""What goes into a backend, and what comes out."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch

from parity.core.case import Case
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.core.plan import Plan
from parity.cublas.log import Observed
from parity.numerics import forms
from parity.numerics.operands import Operands
from parity.numerics.product import Product
from parity.ops import to_problem
from parity.ops.problem import Problem


@dataclass(frozen=True, slots=True)
class Job:
    """A case, with its operands laid out in memory as it asks."""

    case: Case
    buffers: dict[str, torch.Tensor]  # flat, by role
    problem: Product | Problem[Any]

    @staticmethod
    def of(case: Case, values: Operands) -> "Job":
        buffers = {role: forms.store(each, values[role]) for role, each in case.roles.items()}
        return Job.in_buffers(case, buffers)

    @staticmethod
    def in_buffers(case: Case, buffers: dict[str, torch.Tensor]) -> "Job":
        views = {role: forms.view(each, buffers[role]) for role, each in case.roles.items()}
        return Job(case, buffers, to_problem(case, views))

    @property
    def product(self) -> Product:
        assert isinstance(self.problem, Product)
        return self.problem

    @property
    def whole(self) -> tuple[int, int, int]:
        return self.problem.shape


@dataclass(frozen=True, slots=True)
class Partial:
    """Some rows and columns of a case that is too large. Only our kernel can compute these."""

    case: Case
    product: Product
    whole: tuple[int, int, int]  # the shape of the whole output, which decides the plan
    chosen: list[list[int]]  # matrices, rows and columns
    why: Detail  # the whole is not computed

    @property
    def problem(self) -> Product:
        return self.product

    def index_in_whole(self, flat: int) -> int:
        within = np.unravel_index(flat, self.product.shape)
        place = [indices[i] for indices, i in zip(self.chosen, within, strict=True)]
        return int(np.ravel_multi_index(place, self.whole))


@dataclass(frozen=True, slots=True)
class Outcome:
    status: str
    detail: Detail = NO_DETAIL  # why the call did not run
    # In the product's shape. The backend's next job may overwrite it.
    output: torch.Tensor | None = None
    plans: tuple[Plan, ...] = ()  # our kernel's own, or those that reproduce the output
    observed: Observed | None = None
    defect: Detail = NO_DETAIL  # why a call that ran is wrong, whatever its values
    log: str = ""  # cuBLAS's, which `observed` sums up; a batch leaves it unread
    kernel: str = ""  # the one that ran, where the framework names it
    refused: bool = False  # the error came from the framework's call, not from our code around it
    seconds: float = 0.0  # that the call took on the host

    def kept(self) -> "Outcome":
        """With an output that outlives the backend's next job."""
        return self if self.output is None else replace(self, output=self.output.clone())


class Backend(Protocol):
    info: dict[str, Any]  # for run.json; complete once `wait_until_ready` returns

    def wait_until_ready(self) -> None:
        """Raises SetupError if the backend cannot start."""

    def submit(self, job: Job | Partial) -> None:
        """Returns at once, so that backends work side by side."""

    def collect(self) -> Outcome: ...

    def close(self) -> None: ...


def misfit(case: Case, shape: list[int], dtype: str) -> Detail:
    """The defect of an output that has this shape and type, if it has one."""
    if tuple(shape) != case.result_shape:
        return Detail(Label.ANOTHER_SHAPE, f"{shape}, not {list(case.result_shape)}")
    wanted = case.out_dtype.long_name
    return NO_DETAIL if dtype == wanted else Detail(Label.ANOTHER_FORMAT, f"{dtype}, not {wanted}")

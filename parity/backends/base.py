"""What goes into a backend, and what comes out."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from parity.backends.cublas_log import Observed
from parity.core.case import Case
from parity.core.plan import Plan
from parity.numerics.forms import Form, form_of
from parity.numerics.operands import Operands, to_product
from parity.numerics.product import Product


@dataclass(frozen=True, slots=True)
class Job:
    """A case, with its operands laid out in memory as it asks."""

    case: Case
    forms: dict[str, Form]
    buffers: dict[str, torch.Tensor]
    operands: Operands  # views of the buffers
    product: Product

    @staticmethod
    def of(case: Case, values: Operands) -> "Job":
        forms = {role: form_of(case, role) for role in case.shapes}
        buffers = {role: form.store(values[role]) for role, form in forms.items()}
        operands = {role: form.view(buffers[role]) for role, form in forms.items()}
        return Job(case, forms, buffers, operands, to_product(case, operands))


@dataclass(frozen=True, slots=True)
class Outcome:
    status: str
    detail: str = ""  # with the status `ok`, it says why the result is wrong whatever its values
    # In the product's shape. It may be overwritten by the backend's next job.
    output: torch.Tensor | None = None
    plans: tuple[Plan, ...] = ()  # our kernel's own, or those that reproduce the output
    observed: Observed | None = None

    def kept(self) -> "Outcome":
        """With an output that outlives the backend's next job."""
        return self if self.output is None else replace(self, output=self.output.clone())


class Backend(Protocol):
    info: dict[str, Any]  # for run.json; whole once `wait_until_ready` returns

    def wait_until_ready(self) -> None:
        """Raises SetupError if the backend cannot start."""

    def submit(self, job: Job) -> None:
        """Returns at once, so that backends work side by side."""

    def collect(self) -> Outcome: ...

    def close(self) -> None: ...


def misfit(case: Case, shape: list[int], dtype: str) -> str:
    """Why an output of this shape and type is wrong whatever its values, if it is."""
    if tuple(shape) != case.result_shape:
        return f"another shape: {shape}, not {list(case.result_shape)}"
    wanted = case.out_dtype.long_name
    return "" if dtype == wanted else f"another format: {dtype}, not {wanted}"

"""A result that the user saved, standing where a backend would."""

from typing import Any

import torch

from parity.backends.base import Job, Outcome, Partial, misfit


class SuppliedBackend:
    def __init__(self, result: torch.Tensor) -> None:
        self.result = result
        self.info: dict[str, Any] = {"kind": "supplied", "fidelity": "supplied", "settings": {}}

    def wait_until_ready(self) -> None:
        """There is nothing to start."""

    def submit(self, job: Job | Partial) -> None:
        self._job = job

    def collect(self) -> Outcome:
        dtype = str(self.result.dtype).removeprefix("torch.")
        if why := misfit(self._job.case, list(self.result.shape), dtype):
            return Outcome("ok", defect=why)
        return Outcome("ok", output=self.result.reshape(self._job.problem.shape))

    def close(self) -> None:
        """There is nothing to stop."""

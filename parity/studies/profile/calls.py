"""Makes the real calls, in a process that has one workspace size.

A backend's worker would copy every operand twice and wait for each call. This queues a batch of
calls on the GPU and waits once, which is what makes tens of thousands of shapes a minute's work.
"""

import os
import warnings
from collections.abc import Sequence
from dataclasses import asdict

import torch

from parity.audit.budget import operand_elements, outputs
from parity.backends import launch
from parity.backends.calls import describe_call
from parity.core.arch import Arch
from parity.core.case import Case
from parity.core.config import BackendSpec
from parity.core.errors import SetupError
from parity.core.sizes import show_size
from parity.cublas.log import last_gemm, read_gemms, read_workspace_limit
from parity.cublas.profile import Choice
from parity.studies.profile.checks import check_samples
from parity.studies.profile.trials import trials
from parity.worker import cublas
from parity.worker.source import CallFailed, Unsupported
from parity.worker.torch_adapter import TorchAdapter


def start(workspace: int, log: int) -> None:
    """Call before the process first uses cuBLAS. `log` is what `start_log` returned."""
    for name in launch.NUMERIC_VARIABLES:
        os.environ.pop(name, None)
    os.environ.update(launch.variables(BackendSpec("torch", "torch", workspace=workspace)))
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # from autograd's own thread
    torch.set_num_threads(1)  # several of these processes share the cores
    a = torch.ones(256, 256, device="cuda")
    a @ a  # the first call may be what loads cuBLAS
    with cublas.logging_every_call():
        a @ a
    if (limit := read_workspace_limit(cublas.read_log(log))) != workspace:
        shown = "none" if limit is None else show_size(limit)
        raise SetupError(
            f"cuBLAS was given a workspace of {show_size(workspace)}, but its log shows {shown}. "
            "A profile needs that log: try a PyTorch that is built for CUDA 12 or later."
        )


def record(cases: Sequence[Case], arch: Arch, log: int) -> dict[str, Choice]:
    """By name. A case that the GPU has no memory for is left out."""
    adapter = TorchAdapter("cuda", asdict(BackendSpec("torch", "torch", tf32=False)))
    choices, calls = {}, {}
    # The largest go first, so that the others reuse their memory.
    for case in sorted(cases, key=lambda x: operand_elements(x) + outputs(x), reverse=True):
        try:
            calls[case] = _call(case, adapter, log)
        except (Unsupported, CallFailed, torch.OutOfMemoryError) as failure:
            error = failure.error if isinstance(failure, CallFailed) else failure
            torch.cuda.synchronize()  # a lost context raises here, and is not this case's answer
            if not ran_out_of_memory(error):
                choices[case.name] = Choice.failed("recorded as refused by PyTorch", str(error))
    torch.cuda.synchronize()
    for case, (line, samples) in calls.items():
        seen = next(iter(read_gemms(line)), None)
        choices[case.name] = Choice.of(line, case, check_samples(case, seen, samples, arch, "cuda"))
    adapter.release_memory()
    return choices


def ran_out_of_memory(error: Exception) -> bool:
    return "out of memory" in str(error) or "ALLOC_FAILED" in str(error)


def _call(case: Case, adapter: TorchAdapter, log: int) -> tuple[str, list[torch.Tensor]]:
    """The log's line, and samples that reach the host once the GPU has been waited for."""
    call, samples = describe_call(case, BackendSpec("torch", "torch"), "cuda"), []
    for trial in trials(case, "cuda"):
        buffers = dict(trial.buffers)
        if case.out:
            buffers["out"] = adapter.empty(list(case.out_shape), case.out_dtype.long_name)
        cublas.read_log(log)
        samples.append(trial.sample(adapter.compute(call, buffers)).to("cpu", non_blocking=True))
    return last_gemm(cublas.read_log(log), gradient=bool(case.grad)), samples

"""Our GEMM as a backend: the CUDA kernel on a GPU, and its twin on a CPU."""

from dataclasses import replace
from typing import Any

import torch

from parity.backends.base import Job, Outcome, Partial
from parity.backends.target import Target
from parity.core.arch import TensorCore
from parity.core.arithmetic import Arithmetic, arithmetic_of
from parity.core.config import BackendSpec
from parity.core.formats import FP32
from parity.core.labels import NO_DETAIL, Detail
from parity.core.plan import Plan
from parity.core.sizes import show_size
from parity.core.version import __version__
from parity.kernel import gpu, twin
from parity.kernel.planner import choose_plan, workspace_needed
from parity.numerics.product import Product


class KernelBackend:
    def __init__(self, spec: BackendSpec, target: Target) -> None:
        self.spec, self.target = spec, target
        self.workspace = target.arch.workspace if spec.workspace is None else spec.workspace
        tf32 = bool(spec.tf32 or (spec.plan and spec.plan.tf32))
        self.info: dict[str, Any] = {
            "kind": spec.kind,
            "fidelity": target.fidelity(spec),
            "version": __version__,
            "cublas": None,
            "settings": {"workspace": self.workspace, "tf32": tf32},
        }

    def wait_until_ready(self) -> None:
        (gpu if self.target.gpu else twin).library()

    def submit(self, job: Job | Partial) -> None:
        self._job = job

    def collect(self) -> Outcome:
        product, whole = self._job.product, self._job.whole
        del self._job
        if not product.is_plain:
            return Outcome("unsupported", Detail("no FP8, int8, groups or activations yet"))
        dtype, arch = product.dtype, self.target.arch
        plan = self.spec.plan or choose_plan(whole, product.k, dtype, arch, self.workspace)
        tf32 = (plan.tf32 or ("even" if self.spec.tf32 else "")) if dtype == FP32 else ""
        plan = replace(plan, tf32=tf32)
        if plan.lanes and self.target.gpu:
            return Outcome("unsupported", Detail("only the twin has lanes", "pass --device cpu"))
        if lack := lacks(self.target, arithmetic_of(dtype, tf32=bool(tf32))):
            return Outcome("unsupported", lack)
        if (needed := workspace_needed(whole, product.k, dtype, plan)) > self.workspace:
            sizes = f"it needs {show_size(needed)}, and has {show_size(self.workspace)}"
            return Outcome("skipped", Detail("the forced plan is past the workspace", sizes))
        return Outcome("ok", output=replay(product, plan, self.target), plans=(plan,))

    def close(self) -> None:
        """There is nothing to free: each product allocates its own workspace."""


def lacks(target: Target, arithmetic: Arithmetic) -> Detail:
    """Why our kernel cannot use this arithmetic here, if it cannot."""
    if not arithmetic.on_tensor_cores:
        return NO_DETAIL
    if arithmetic.name not in target.arch.tensor_core.formats:
        return Detail(f"no {arithmetic.name} tensor cores on {target.arch}")
    if target.gpu and target.gpu.capability < (8, 0):
        label = "the CUDA kernel's tensor-core paths need sm80"
        return Detail(label, "--device cpu models this GPU")
    return NO_DETAIL


def replay(product: Product, plan: Plan, target: Target) -> torch.Tensor:
    """The product under this plan, on the device where its operands are."""
    if plan.lanes or not product.a.is_cuda:
        return replay_on_cpu(product, plan, (target.gpu or target.arch).tensor_core)
    size = workspace_needed(product.shape, product.k, product.dtype, plan)
    return gpu.gemm(product, plan, torch.empty(size, dtype=torch.uint8, device="cuda"))


def replay_on_cpu(product: Product, plan: Plan, tensor_core: TensorCore) -> torch.Tensor:
    """The twin's result, on the device where the operands are."""
    return twin.gemm(moved(product, "cpu"), plan, tensor_core).to(product.a.device)


def moved(product: Product, device: str) -> Product:
    c = None if product.c is None else product.c.to(device)
    return replace(product, a=product.a.to(device), b=product.b.to(device), c=c)

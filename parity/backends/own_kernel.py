"""Our GEMM as a backend: the CUDA kernel on a GPU, and its twin on a CPU."""

from dataclasses import replace
from typing import Any

import torch

from parity.backends.base import Job, Outcome, Partial
from parity.backends.target import Target
from parity.core.arch import TensorCore
from parity.core.arithmetic import Arithmetic, arithmetic_of
from parity.core.config import BackendSpec
from parity.core.formats import FP8, FP32
from parity.core.labels import NO_DETAIL, Detail
from parity.core.plan import Plan
from parity.core.sizes import show_size
from parity.core.version import __version__
from parity.kernel import gpu, twin
from parity.kernel.descriptor import applies
from parity.kernel.planner import plan_for, workspace_needed
from parity.numerics.product import Product
from parity.numerics.rounding import quantise, round_once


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
        is_on_gpu = self.target.gpu and self.target.gpu.listed
        gpu.library(fp8=False) if is_on_gpu else twin.library()

    def submit(self, job: Job | Partial) -> None:
        self._job = job

    def collect(self) -> Outcome:
        case, given, whole = self._job.case, self._job.problem, self._job.whole
        del self._job
        if not isinstance(given, Product):
            return Outcome("unsupported", Detail(f"our kernel has no {case.op}"))
        if case.reuse:
            return Outcome("unsupported", Detail("our kernel is called once on its tensors"))
        if (out := case.output) and (
            case.out is not True or out.offset or out.order or not out.is_dense
        ):
            return Outcome("unsupported", Detail("our kernel writes a dense output of its own"))
        product = _decoded(given)
        dtype, arch = product.dtype, self.target.arch
        plan = self.spec.plan or plan_for(product, whole, arch, self.workspace)
        tf32 = (plan.tf32 or ("even" if self.spec.tf32 else "")) if dtype == FP32 else ""
        plan = replace(plan, tf32=tf32)
        if not applies(plan, product):
            return Outcome("unsupported", Detail("8-bit operands have no dealt slices or lanes"))
        if self.target.gpu and not gpu.follows(plan, product):
            what = "lanes" if plan.lanes else "FP8 runs of other than 128 values of k"
            return Outcome("unsupported", Detail(f"only the twin has {what}", "pass --device cpu"))
        if lack := lacks(self.target, arithmetic_of(dtype, tf32=bool(tf32))):
            return Outcome("unsupported", lack)
        if (needed := workspace_needed(whole, product.k, dtype, plan)) > self.workspace:
            sizes = f"it needs {show_size(needed)}, and has {show_size(self.workspace)}"
            return Outcome("skipped", Detail("the forced plan is past the workspace", sizes))
        output = replay(product, plan, self.target)
        if given.out_dtype in FP8:
            output = quantise(output, given.scale_out, given.out_dtype)
        elif given.out_dtype != product.out_dtype:
            output = round_once(output, given.out_dtype)
        return Outcome("ok", output=output, plans=(plan,))

    def close(self) -> None:
        """There is nothing to free: each product allocates its own workspace."""


def is_direct(product: Product) -> bool:
    """Whether the GEMM takes it as it is, with no step before or after."""
    return product.out_dtype not in FP8 and (not product.scale_b or product.dtype in FP8)


def _decoded(product: Product) -> Product:
    """Weights are rounded to A's format. Scaled int8 and FP8 results go through fp32."""
    if is_direct(product):
        return product
    assert product.scale_b
    if product.is_weight_only:
        weights = product.scale_b.decode(product.b.double())
        return replace(product, b=round_once(weights, product.dtype), scale_b=None)
    wide = product.with_fp32_result()
    if product.dtype in FP8:
        return wide
    assert product.scale_a
    a, b = product.scale_a.decode(product.a.float()), product.scale_b.decode(product.b.float())
    return replace(wide, a=a, b=b, scale_a=None, scale_b=None)


def lacks(target: Target, arithmetic: Arithmetic) -> Detail:
    """Why our kernel cannot use this arithmetic here, if it cannot."""
    if target.gpu and not target.gpu.listed:
        return Detail(f"our kernel has no row for {target.gpu}", "add one to parity/core/arch.py")
    if not arithmetic.on_tensor_cores:
        return NO_DETAIL
    if not target.arch.tensor_core.takes(arithmetic.name):
        return Detail(f"no {arithmetic.name} tensor cores on {target.arch}")
    if target.gpu and target.gpu.capability < (8, 0):
        label = "the CUDA kernel's tensor-core paths need sm80"
        return Detail(label, "--device cpu models this GPU")
    if target.gpu and target.gpu.capability != (9, 0) and arithmetic in map(arithmetic_of, FP8):
        return Detail("the CUDA kernel's FP8 path needs sm90", "--device cpu models this GPU")
    return NO_DETAIL


def replay(product: Product, plan: Plan, target: Target) -> torch.Tensor:
    """The product under this plan, on the device where its operands are."""
    if not (
        product.a.is_cuda and (target.gpu or target.arch).listed and gpu.follows(plan, product)
    ):
        return replay_on_cpu(product, plan, (target.gpu or target.arch).tensor_core)
    size = workspace_needed(product.shape, product.k, product.dtype, plan)
    return gpu.gemm(product, plan, torch.empty(size, dtype=torch.uint8, device="cuda"))


def replay_on_cpu(product: Product, plan: Plan, tensor_core: TensorCore) -> torch.Tensor:
    """The twin's result, on the device where the operands are."""
    return twin.gemm(product.to("cpu"), plan, tensor_core).to(product.a.device)

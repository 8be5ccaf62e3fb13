"""The interpreter and environment that a backend's settings ask for."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parity.core.config import BackendSpec

# They change bits, and cannot make a process load code or write a file.
NUMERIC_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "CUBLAS_EMULATE_SINGLE_PRECISION",
    "CUBLAS_EMULATE_DOUBLE_PRECISION",
    "CUBLAS_EMULATION_STRATEGY",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
    "TORCH_CUBLASLT_UNIFIED_WORKSPACE",
    "DISABLE_ADDMM_CUDA_LT",
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "ATEN_CPU_CAPABILITY",
    "ONEDNN_MAX_CPU_ISA",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_MAX_CPU_ISA",
    "DNNL_DEFAULT_FPMATH_MODE",
    "FLAGS_gemm_use_half_precision_compute_type",
    "FLAGS_cuda_core_int8_gemm",
    "FLAGS_cudnn_deterministic",
    "FLAGS_cudnn_exhaustive_search",
    "FLAGS_conv_workspace_size_limit",
    "FLAGS_cublas_allow_tf32",
    "FLAGS_use_accuracy_compatible_kernel",
    "FLAGS_use_legacy_gemm",
    "FLAGS_use_legacy_linear",
)

# Paddle builds that size cuBLAS's workspace themselves read CUBLAS_WORKSPACE_CONFIG only under
# these flags. The flags change how Paddle calls cuBLAS too, so `workspace` never turns them on.
_WORKSPACE_FLAGS = ("FLAGS_use_legacy_gemm",)


def interpreter(spec: BackendSpec) -> str:
    if spec.python or not spec.traits.python_variable:
        return spec.python or sys.executable
    if named := os.environ.get(spec.traits.python_variable):
        return named
    # `make setup` puts such a framework's environment inside ours.
    beside_ours = [Path(root, spec.kind, "bin/python").absolute() for root in (".venv", sys.prefix)]
    return next((str(path) for path in beside_ours if path.exists()), sys.executable)


def variables(spec: BackendSpec) -> dict[str, str]:
    """The settings that are read once, as the process starts."""
    env = {**spec.env, **spec.flags}
    if spec.workspace is not None:
        env |= workspace_variable(spec.workspace)
    if spec.lt_workspace is not None:
        env["CUBLASLT_WORKSPACE_SIZE"] = str(spec.lt_workspace // 1024)
    if spec.tf32 is False:
        env |= spec.traits.without_tf32
    if spec.threads:
        env["OMP_NUM_THREADS"] = env["MKL_NUM_THREADS"] = str(spec.threads)
    return env


def workspace_variable(size: int) -> dict[str, str]:
    # One buffer: PyTorch sums the pairs, but cuBLAS reads them as separate buffers.
    return {"CUBLAS_WORKSPACE_CONFIG": f":{size // 1024}:1"}


def workspace_flags(settings: Mapping[str, Any]) -> dict[str, str]:
    """What to try where a backend with these measured settings ignores the workspace variable.

    Having such a flag does not show that a build needs it. Only a measurement does.
    """
    return {flag: "1" for flag in _WORKSPACE_FLAGS if settings.get(flag) is False}


def environment(spec: BackendSpec) -> dict[str, str]:
    # Idle threads sleep instead of spinning against the other backends'. No bit depends on it.
    env = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    env |= variables(spec)
    if spec.tf32:
        env.pop("NVIDIA_TF32_OVERRIDE", None)
    return env


def numeric_variables(spec: BackendSpec) -> dict[str, str]:
    """Inherited ones included, so that a later experiment starts from the same place."""
    env = environment(spec)
    return {name: env[name] for name in NUMERIC_VARIABLES if name in env}

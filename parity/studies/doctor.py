"""Checks this machine: the GPU, the compilers, and each backend on a small product."""

import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.audit.auditor import auditing
from parity.backends import Target
from parity.backends.target import why_no_gpu
from parity.core.case import Case
from parity.core.config import DEFAULT_BACKENDS, BackendSpec, Config
from parity.core.errors import SetupError
from parity.core.formats import FP32
from parity.core.rows import FAULTS
from parity.core.sizes import show_size
from parity.core.version import __version__
from parity.native import toolchain

_PRODUCT = Case(96, 80, 512, FP32, FP32)


@dataclass(frozen=True, slots=True)
class Check:
    state: str  # ok, warning or broken
    subject: str
    text: str


def examine(target: Target) -> list[Check]:
    checks = [Check("ok", "parity", f"{__version__}, Python {platform.python_version()}")]
    checks += [_gpu(target), _compiler("C++", toolchain.host_compiler, ".cpp")]
    if target.gpu:
        checks.append(_compiler("nvcc", toolchain.nvcc, ".cu", target.gpu.min_cuda))
    infos: dict[str, dict[str, Any]] = {}
    for spec in DEFAULT_BACKENDS:
        try:
            check, infos[spec.name] = _backend(spec, target)
            checks.append(check)
        except SetupError as error:
            checks.append(Check("broken", spec.name, str(error).replace("\n", " ")))
    if {"torch", "paddle"} <= infos.keys():
        checks += _disagreements(infos["torch"], infos["paddle"])
    return checks


def _gpu(target: Target) -> Check:
    if target.gpu:
        machine = target.machine()
        text = "{gpu} ({gpu_arch}), {sm_count} SMs, driver for {driver}".format(**machine)
        return Check("ok", "GPU", text)
    on_cpu = "The twin models one, and the frameworks run on the CPU."
    if shutil.which("nvidia-smi"):
        return Check("warning", "GPU", f"not used. {why_no_gpu()} {on_cpu}")
    return Check("ok", "GPU", f"none. {on_cpu}")


def _compiler(subject: str, find: Callable[[], Path], suffix: str, least: str = "0") -> Check:
    try:
        path = find()
        printed = subprocess.run([path, "--version"], capture_output=True, text=True, timeout=60)
        standard = toolchain.language_standard(path, suffix).removeprefix("-std=c")
    except (SetupError, OSError, subprocess.TimeoutExpired) as error:
        return Check("broken", subject, str(error))
    versions = re.findall(r"\d+\.\d+\.\d+", printed.stdout)
    if not versions:
        return Check("broken", subject, f"{path} gives no version. Set CXX or CUDA_HOME.")
    if [*map(int, versions[0].split("."))] < [*map(int, least.split("."))]:
        return Check("broken", subject, f"{versions[0]} is too old. Install CUDA {least} or later.")
    return Check("ok", subject, f"{path} {versions[0]}, builds as C{standard}")


def _backend(spec: BackendSpec, target: Target) -> tuple[Check, dict[str, Any]]:
    config = Config("doctor", (_PRODUCT,), (spec,), pairs=())
    with auditing(config, target) as auditor:
        (row,), _ = auditor.audit(_PRODUCT)
        info = auditor.pool.backends[spec.name].info
    settings = info["settings"]
    parts = [f"{info['version']} ({row.fidelity})"]
    parts += [f"cuBLAS {info['cublas']}"] if info["cublas"] else []
    if settings.get("workspace") is not None:
        parts.append(f"workspace {show_size(settings['workspace'])}")
    if "tf32" in settings:
        parts.append(f"TF32 {'on' if settings['tf32'] else 'off'}")
    detail = f" ({row.detail})" if row.detail else ""
    text = f"{', '.join(parts)}. A small fp32 product: {row.verdict or row.status}{detail}."
    if row.verdict == "wrong" or row.status in FAULTS:
        return Check("broken", spec.name, f"{text} Install a build made for this machine."), info
    return Check("ok", spec.name, text), info


def _disagreements(torch: dict[str, Any], paddle: dict[str, Any]) -> Iterator[Check]:
    ours, theirs = torch["settings"], paddle["settings"]
    if theirs.get("own_kernels") is False:
        yield Check(
            "warning",
            "paddle",
            "this build has no kernels for this GPU, so only plain products run. Install 3.x from "
            "https://www.paddlepaddle.org.cn/packages/stable/ (`make setup` does).",
        )
    sizes = ours.get("workspace"), theirs.get("workspace")
    if None not in sizes and sizes[0] != sizes[1]:
        fix = f"CUBLAS_WORKSPACE_CONFIG=:{max(sizes) // 1024}:1"
        yield Check("warning", "workspace", f"PyTorch and Paddle disagree. Set {fix} for both.")
    if ours.get("tf32") != theirs.get("tf32"):
        fix = "NVIDIA_TF32_OVERRIDE=0"
        yield Check("warning", "TF32", f"PyTorch and Paddle disagree. {fix} turns it off in both.")
    if torch["cublas"] != paddle["cublas"]:
        yield Check("warning", "cuBLAS", "they load different builds, which may sum differently.")

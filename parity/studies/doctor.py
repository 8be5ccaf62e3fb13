"""Checks this machine: the GPU, the compilers, and each backend on a small product."""

import platform
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from parity.audit.auditor import auditing
from parity.backends import Pool, Target, launch
from parity.backends.framework import START_SECONDS
from parity.backends.target import why_no_gpu
from parity.core.config import DEFAULT_BACKENDS, BackendSpec, Config
from parity.core.errors import SetupError
from parity.core.formats import FP32
from parity.core.kinds import KINDS
from parity.core.sizes import show_size
from parity.core.version import __version__
from parity.native import toolchain
from parity.ops.matmul.case import Matmul

_PRODUCT = Matmul(96, 80, 512, FP32, FP32)
_FRAMEWORKS = ("torch", "paddle")
Settings = dict[str, Any]  # as a worker measured them
Variables = dict[str, str]
Measure = Callable[[Variables], list[Settings]]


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
    if set(_FRAMEWORKS) <= infos.keys():
        checks += _disagreements(infos["torch"], infos["paddle"], target)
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
    if spec.traits.follows_plans and target.gpu and not target.gpu.listed:
        return Check("warning", spec.name, f"{row.detail}."), info
    if row.failed:
        return Check("broken", spec.name, f"{text} Install a build made for this machine."), info
    return Check("ok" if row.status == "ok" else "broken", spec.name, text), info


def settings_under(target: Target, variables: Variables) -> list[Settings]:
    """What takes effect in each framework, in fresh workers that have these variables."""
    with Pool(target, START_SECONDS) as pool:
        pool.start(BackendSpec(kind, kind, env=variables) for kind in _FRAMEWORKS)
        return [pool.backends[kind].info["settings"] for kind in _FRAMEWORKS]


def _disagreements(
    torch: dict[str, Any], paddle: dict[str, Any], target: Target
) -> Iterator[Check]:
    if paddle["settings"].get("own_kernels") is False:
        yield Check(
            "warning",
            "paddle",
            "this build has no kernels for this GPU, so only plain products run. Install 3.x from "
            "https://www.paddlepaddle.org.cn/packages/stable/ (`make setup` does).",
        )
    if torch["cublas"] != paddle["cublas"]:
        doubt = "they load different builds, so equal settings need not give equal bits."
        yield Check("warning", "cuBLAS", doubt)
    yield from advise(torch["settings"], paddle["settings"], partial(settings_under, target))


def advise(torch: Settings, paddle: Settings, measure: Measure) -> Iterator[Check]:
    """For each setting on which the two disagree, the first remedy that was seen to work."""
    for subject, key, show, remedies in (
        ("workspace", "workspace", show_size, _workspace_remedies),
        ("workspace of linear with a bias", "bias_workspace", show_size, _bias_remedies),
        ("TF32", "tf32", _on_or_off, _tf32_remedies),
    ):
        values = torch.get(key), paddle.get(key)
        if None not in values and values[0] != values[1]:
            found = f"PyTorch has {show(torch[key])} and Paddle {show(paddle[key])}."
            advice = _first_that_works(remedies(torch, paddle), key, show, measure)
            yield Check("warning", subject, f"{found} {advice}")


def _workspace_remedies(torch: Settings, paddle: Settings) -> list[Variables]:
    """The larger size first. A flag comes last, since it changes more than the workspace."""
    sizes = sorted((torch["workspace"], paddle["workspace"]), reverse=True)
    remedies = [launch.workspace_variable(size) for size in sizes]
    if flags := launch.workspace_flags(paddle):
        remedies.append(remedies[0] | flags)
    return remedies


def _bias_remedies(_: Settings, paddle: Settings) -> list[Variables]:
    """Only PyTorch's can be set."""
    return [launch.variables(BackendSpec("", "torch", lt_workspace=paddle["bias_workspace"]))]


def _tf32_remedies(*_: Settings) -> list[Variables]:
    return [KINDS["paddle"].without_tf32]


def _first_that_works(
    remedies: list[Variables], key: str, show: Callable[[Any], str], measure: Measure
) -> str:
    tried = []
    for variables in remedies:
        tried.append(" ".join(f"{name}={value}" for name, value in variables.items()))
        try:
            ours, theirs = (settings.get(key) for settings in measure(variables))
        except SetupError:  # a framework cannot start this way
            continue
        if ours == theirs is not None:
            return f"Set {tried[-1]} for both (ran it: both have {show(ours)})."
    return f"Nothing that was tried makes them agree: {'; '.join(tried)}."


def _on_or_off(tf32: bool) -> str:
    return "it on" if tf32 else "it off"

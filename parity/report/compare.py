"""The headline of `parity compare`, worked out from the stored run alone."""

import json
from pathlib import Path

from parity.core.arch import SMALL_WORKSPACE, Arch, parse_arch
from parity.core.kinds import KINDS
from parity.core.sizes import show_size
from parity.cublas.defaults import default_workspace
from parity.store import Run
from parity.studies.compare import sized_name

# `measurement` of the run in reports/sample. A test keeps the two alike.
HOPPER_MEASUREMENT = Path(__file__).with_name("hopper.json")
_NAMES = {kind.name: kind.title for kind in KINDS.values() if kind.is_framework}


def headline(run: Run) -> list[str]:
    """The conclusion first, then what qualifies it."""
    arch = parse_arch(run.info.arch)
    lines = _on_gpu(run, arch) if run.info.device == "cuda" else _on_cpu(run, arch)
    if arch.workspace == SMALL_WORKSPACE:
        lines.append(f"Both sizes are {show_size(arch.workspace)} on {arch}: compared once.")
    lines += _defaults(run, arch)
    if run.info.device == "cpu":
        lines.append(_shipped_measurement())
    return lines


def measurement(run: Run) -> dict[str, str | int]:
    large = parse_arch(run.info.arch).workspace
    torch, paddle = (sized_name(kind, large) for kind in _NAMES)
    at_small, cases = _count(run, torch, sized_name("paddle", SMALL_WORKSPACE))
    backends = run.info.backends
    return {
        "gpu": run.info.machine["gpu"],
        "torch": backends[torch]["version"],
        "paddle": backends[paddle]["version"],
        "cublas": backends[paddle]["cublas"],
        "cases": cases,
        "differ_at_small": at_small,
        "differ_at_large": _count(run, torch, paddle)[0],
    }


def _count(run: Run, a: str, b: str) -> tuple[int, int]:
    """The cases that differ, and the cases compared."""
    verdicts = run.pairs.loc[(run.pairs["a"] == a) & (run.pairs["b"] == b), "verdict"]
    return int((verdicts == "different").sum()), int((verdicts != "not_compared").sum())


def _on_gpu(run: Run, arch: Arch) -> list[str]:
    sizes = sorted({SMALL_WORKSPACE, arch.workspace})
    had = run.results.groupby("backend")["workspace_bytes"].max().dropna()
    answer = _against(run, arch, "paddle", "Paddle", sizes)
    if any(had.get(sized_name("paddle", size), size) != size for size in sizes):
        itself = _against(run, arch, "torch", "itself", sizes[:-1])
        answer = f"This Paddle build ignores the workspace setting. {itself}"
    elif not answer:
        itself = _against(run, arch, "torch", "itself", sizes[:-1])
        answer = f"No case ran in both PyTorch and Paddle. {itself}"
    machine = run.info.machine
    gpu = f"{machine.get('gpu')} ({machine.get('gpu_arch')})"
    if machine.get("gpu_arch") == arch.name:
        return [answer.strip(), f"Measured on {gpu}, with TF32 off."]
    policy = f"Not measured on {arch}: this is {gpu} with {arch}'s workspace sizes and TF32 off."
    return [f"On {gpu}: {answer.strip()}", policy]


def _against(run: Run, arch: Arch, kind: str, called: str, sizes: list[int]) -> str:
    """PyTorch at the target's size against this kind at each size; empty if they never met."""
    parts = []
    for size in sizes:
        differ, cases = _count(run, sized_name("torch", arch.workspace), sized_name(kind, size))
        if cases:
            parts.append(f"from {called} at {show_size(size)} on {differ} of {cases} cases")
    return (
        f"PyTorch at {show_size(arch.workspace)} differs {', and '.join(parts)}." if parts else ""
    )


def _on_cpu(run: Run, arch: Arch) -> list[str]:
    lines = [f"No GPU, so no cuBLAS: whether the frameworks agree on {arch} is not measured."]
    kernels = (sized_name("kernel", size) for size in (arch.workspace, SMALL_WORKSPACE))
    differ, cases = _count(run, *kernels)
    if cases:
        lines.append(
            f"Modelled, with TF32 off: our kernel's bits change on {differ} of {cases} cases "
            f"between {show_size(SMALL_WORKSPACE)} and {show_size(arch.workspace)}. That is our "
            "planner's choice, not cuBLAS's."
        )
    return lines


def _defaults(run: Run, arch: Arch) -> list[str]:
    versions = {each.get("kind"): str(each.get("version")) for each in run.info.backends.values()}
    parts, sizes = [], []
    for kind in [kind for kind in _NAMES if kind in versions]:
        default = default_workspace(kind, versions[kind], arch)
        caveat = f" ({default.caveat})" if default.caveat else ""
        parts.append(f"{_NAMES[kind]} {versions[kind]} has {show_size(default.workspace)}{caveat}")
        sizes.append(default.workspace)
    verdict = "" if len(sizes) < 2 else " agree" if sizes[0] == sizes[1] else " disagree"
    return [f"Defaults on {arch}{verdict}: {', '.join(parts)}."] if parts else []


def _shipped_measurement() -> str:
    seen = json.loads(HOPPER_MEASUREMENT.read_text())
    return (
        "Not from this run, but measured on Hopper ({gpu}, PyTorch {torch}, Paddle {paddle}, "
        "cuBLAS {cublas}): of {cases} cases, {differ_at_small} differ with Paddle at 8.125 MiB "
        "and {differ_at_large} at 32 MiB."
    ).format(**seen)

"""The headline of `parity compare`, worked out from the stored run alone."""

import json
import shlex
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from parity.core.arch import SMALL_WORKSPACE, Arch, parse_arch
from parity.core.kinds import KINDS
from parity.core.sizes import show_size
from parity.cublas.defaults import default_workspace, paddle_allows_tf32
from parity.cublas.profile import NOT_RECORDED, file_to_extend
from parity.report.parts import counted
from parity.report.replay import SIZES, Replay, read_replay
from parity.store import Run
from parity.studies.compare import sized_name

# `measurement` of the run in reports/sample. A test keeps the two alike.
HOPPER_MEASUREMENT = Path(__file__).with_name("hopper.json")
_NAMES = {kind.name: kind.title for kind in KINDS.values() if kind.is_framework}


def headline(run: Run) -> list[str]:
    """The conclusion first, then what qualifies it."""
    arch = parse_arch(run.info.arch)
    once = f"Both sizes are {show_size(arch.workspace)} on {arch}: compared once."
    sizes = [once] if arch.workspace == SMALL_WORKSPACE else []
    if run.info.device == "cuda":
        return [*_on_gpu(run, arch), *sizes, *_defaults(run, arch)]
    replay = read_replay(run)
    if replay and replay.arch == arch.name:
        return [*_replayed(replay), *_defaults(run, arch), _shipped_measurement()]
    defaults = _defaults(run, arch, f" (0 of {counted(len(run.cases), 'case')} measured)")
    unmeasured = f"No GPU and no profile of {arch}, so nothing is measured on it."
    if not replay and arch.workspace != SMALL_WORKSPACE:  # it would have had a profile
        unmeasured = "No GPU, and --backends leaves out cublas, so no case is decided."
    guide = _judging_by(replay) if replay else sizes
    return [*defaults, unmeasured, *guide, _shipped_measurement()]


def next_command(run: Run, flags: Sequence[str], config: str | None) -> str:
    """What to run on the missing GPU, if anything. `flags` are those that chose the cases."""
    if run.info.device == "cuda":
        return ""
    replay, arch = read_replay(run), run.info.arch
    if not replay or replay.arch != arch:
        return f"parity compare {shlex.join(['--arch', arch, *flags])}  # on an {arch} GPU"
    if not replay.unrecorded:
        return ""
    named = [word for name in run.cases for word in ("--case", name)] if flags else []
    words = [*([config] if config else named), "--out", file_to_extend(replay.profile)]
    return f"parity profile {shlex.join(words)}  # on an {replay.gpu}"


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
            rest = len(run.cases) - cases
            apart = f" ({rest} more did not run in both)" if rest else ""
            parts.append(f"from {called} at {show_size(size)} on {differ} of {cases} cases{apart}")
    return (
        f"PyTorch at {show_size(arch.workspace)} differs {', and '.join(parts)}." if parts else ""
    )


def _replayed(replay: Replay) -> list[str]:
    name = Path(replay.profile).name
    origin = f"There is no GPU here: this replays the profile {name}, with TF32 off."
    if not replay.decided:
        cases = counted(len(replay.undecided), "case")
        reasons = Counter(replay.undecided.values()).most_common(1)
        why = [f"{counted(count, 'case')}: {_remedied(reason)}." for reason, count in reasons]
        return [f"No answer: 0 of {cases} decided for {replay.source}.", *why, origin]
    return [f"On {replay.source}, the workspace changes the bits of {_counts(replay)}.", origin]


def _remedied(reason: str) -> str:
    remedy = ". Record what is missing with `parity profile`, and give its file as --profile"
    return reason + remedy * (reason == NOT_RECORDED)


def _judging_by(replay: Replay) -> list[str]:
    lines = [f"At risk, judging by {replay.source} ({replay.arch}): {_counts(replay)}."]
    lines = lines if replay.decided else []
    if replay.unrecorded:
        lines.append(
            "For cases that are not recorded, a rule of thumb from Hopper: most fp32 cases change, "
            "and so do some 16-bit ones with unaligned sides, or with M x N from 2^16 to 2^22 and "
            "K from 4,096."
        )
    return lines


def _counts(replay: Replay) -> str:
    undecided = f"; {len(replay.undecided):,} more undecided" if replay.undecided else ""
    return f"{len(replay.changed):,} of {counted(replay.decided, 'case')} ({SIZES}){undecided}"


def _defaults(run: Run, arch: Arch, scope: str = "") -> list[str]:
    """Whether the installed releases agree, and the setting that makes them."""
    versions = {each.get("kind"): str(each.get("version")) for each in run.info.backends.values()}
    parts, sizes = [], {}
    for kind in [kind for kind in _NAMES if kind in versions]:
        default = default_workspace(kind, versions[kind], arch)
        caveat = f" ({default.caveat})" if default.caveat else ""
        parts.append(f"{_NAMES[kind]} {versions[kind]} has {show_size(default.workspace)}{caveat}")
        sizes[kind] = default.workspace
    if len(sizes) < 2:
        return [f"Defaults on {arch}{scope}: {part}." for part in parts]
    # PyTorch is the one to move: Paddle ignores the variable from 3.3.1.
    setting = f"CUBLAS_WORKSPACE_CONFIG=:{sizes['paddle'] // 1024}:1"
    if sizes["torch"] == sizes["paddle"]:
        verdict, fix = "agree", f"No setting is needed. {setting} keeps them alike."
    else:
        verdict, fix = "disagree", f"Fix: export {setting}, which moves PyTorch to Paddle's size."
    if paddle_allows_tf32(versions["paddle"]):
        fix += " For fp32, this Paddle also needs NVIDIA_TF32_OVERRIDE=0."
    return [f"Defaults on {arch} {verdict}{scope}: {', '.join(parts)}.", fix]


def _shipped_measurement() -> str:
    seen = json.loads(HOPPER_MEASUREMENT.read_text())
    return (
        "Not from this run, but measured on Hopper ({gpu}, PyTorch {torch}, Paddle {paddle}, "
        "cuBLAS {cublas}): of {cases} cases, {differ_at_small} differ with Paddle at 8.125 MiB "
        "and {differ_at_large} at 32 MiB."
    ).format(**seen)

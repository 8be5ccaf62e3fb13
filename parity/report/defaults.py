"""Whether the installed frameworks give cuBLAS one workspace, and what would make them."""

from collections import defaultdict

from parity.core.arch import Arch
from parity.core.kinds import KINDS
from parity.core.rows import RunInfo
from parity.core.sizes import show_size
from parity.cublas.defaults import default_workspace, paddle_allows_tf32, paddle_bias_workspace

FRAMEWORKS = {kind.name: kind.title for kind in KINDS.values() if kind.is_framework}


def about_builds(info: RunInfo) -> list[str]:
    """To be said before any agreement or fix, which hold only for one build of cuBLAS."""
    builds = {kind: facts.get("cublas") for kind, facts in _frameworks(info).items()}
    doubt = "equal workspaces need not give equal bits"
    if len(builds) < len(FRAMEWORKS) or (builds["torch"] and builds["torch"] == builds["paddle"]):
        return []
    if all(builds.values()):
        return [
            "PyTorch loads cuBLAS {torch} and Paddle {paddle}".format(**builds) + f", so {doubt}."
        ]
    return [
        "On a GPU, `make setup` is likely to give the frameworks different cuBLAS builds, and "
        f"then {doubt}."
    ]


def about_defaults(info: RunInfo, arch: Arch) -> list[str]:
    versions = {kind: str(facts.get("version")) for kind, facts in _frameworks(info).items()}
    parts, sizes = [], {}
    for kind, version in versions.items():
        default = default_workspace(kind, version, arch)
        caveat = f" ({default.caveat})" if default.caveat else ""
        parts.append(f"{FRAMEWORKS[kind]} {version} has {show_size(default.workspace)}{caveat}")
        sizes[kind] = default.workspace
    if len(sizes) < len(FRAMEWORKS):
        return [f"Defaults on {arch}: {part}." for part in parts]
    bias = _about_bias(info, versions["paddle"])
    # A setting must move PyTorch: Paddle ignores the variable from 3.3.1.
    setting = f"CUBLAS_WORKSPACE_CONFIG=:{sizes['paddle'] // 1024}:1"
    verdict = "agree" if sizes["torch"] == sizes["paddle"] else "disagree"
    if verdict == "agree":
        fix = f"No setting is needed{' without a bias' * bool(bias)}. {setting} keeps them alike."
    else:
        fix = f"export {setting}, which moves PyTorch to Paddle's size."
        if sizes["torch"] == arch.workspace:
            fix = (
                f"a Paddle that has PR 79373, which gives it {show_size(arch.workspace)}, or {fix}"
            )
        fix = f"Fix: {fix}"
    if paddle_allows_tf32(versions["paddle"]):
        fix += " For fp32, this Paddle also needs NVIDIA_TF32_OVERRIDE=0."
    return [f"Defaults on {arch} {verdict}: {', '.join(parts)}.", fix, *bias]


def _about_bias(info: RunInfo, paddle_version: str) -> list[str]:
    """`linear` with a bias calls cuBLASLt, which has a workspace of its own."""
    # As measured, over each kind's backends.
    sizes: dict[object, set[int | None]] = defaultdict(set)
    for facts in info.backends.values():
        sizes[facts.get("kind")].add(facts.get("settings", {}).get("bias_workspace"))
    paddle = sizes["paddle"]
    if paddle == sizes["torch"] != {None}:
        return []
    if paddle == {None}:
        size, basis = paddle_bias_workspace(paddle_version), "by its source"
    else:  # a size that follows the setting needs no advice
        size, basis = paddle.pop() if len(paddle) == 1 else None, "measured"
    if not isinstance(size, int):
        return []
    return [
        f"No setting reaches Paddle's linear with a bias, which has {show_size(size)} ({basis}). "
        f"CUBLASLT_WORKSPACE_SIZE={size // 1024} gives PyTorch's the same."
    ]


def _frameworks(info: RunInfo) -> dict[str, dict[str, object]]:
    by_kind = {facts.get("kind"): facts for facts in info.backends.values()}
    return {kind: by_kind[kind] for kind in FRAMEWORKS if kind in by_kind}

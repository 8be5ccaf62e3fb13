"""The config behind `parity compare`: do the frameworks agree once both have one workspace?"""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from parity.core.arch import LARGE_WORKSPACE, SMALL_WORKSPACE, Arch
from parity.core.case import Case
from parity.core.config import DEFAULT_BACKENDS, BackendSpec, Config, LayerUse
from parity.core.errors import InputError, bad_choice
from parity.core.formats import BF16, FP16, FP32, Format
from parity.cublas.profile import (
    NOT_REPRODUCED,
    Choice,
    read_profile,
    recorded_as,
    shipped_profiles,
)
from parity.ops.matmul.case import Matmul
from parity.sweep import load_config
from parity.sweep.files import read_bytes
from parity.sweep.model import MAX_BYTES, shipped_model

_Lineup = tuple[list[BackendSpec], list[tuple[str, str]]]  # backends, and the pairs among them
_KINDS = (*(spec.kind for spec in DEFAULT_BACKENDS), "cublas")
MODEL_TOKENS = (1, 16, 256, 4096, 32768)  # from decode to a training step
# Small and unaligned products, decode, prefill, and the long sums that cuBLAS splits.
SHAPES = (
    (64, 64, 64),
    (16, 16, 1024),
    (100, 100, 1000),
    (32, 768, 768),
    (1, 4096, 4096),
    (16, 4096, 14336),
    (4096, 4096, 4096),
    (128, 768, 32768),
    (256, 1024, 16384),
    (512, 512, 65536),
    (768, 768, 32768),
    (1024, 1024, 32768),
)


def sized_name(kind: str, workspace: int) -> str:
    return f"{kind}-{workspace // 2**20}m"


def compare_cases(
    shapes: Sequence[tuple[int, int, int]], dtypes: Sequence[Format], out_dtype: Format | None
) -> tuple[Case, ...]:
    """Given shapes are taken as they are; the built-in ones also with `b` transposed."""
    narrow_output = [out_dtype] if out_dtype and out_dtype != FP32 else []
    cases = (
        Matmul(*shape, dtype, out_dtype or dtype, layout=layout)
        for dtype in dtypes or narrow_output or (FP32, BF16, FP16)
        for shape in shapes or SHAPES
        for layout in (("nn",) if shapes else ("nn", "nt"))
    )
    return tuple(dict.fromkeys(cases))


def read_cases(source: str, dtypes: Sequence[Format] = ()) -> Config:
    """A config, or a model, whose layers become the products that cuBLAS is given."""
    if not is_model(source):
        return load_config(source)
    sweep: dict[str, Any] = {"model": source, "tokens": list(MODEL_TOKENS)}
    sweep |= {"dtype": [dtype.name for dtype in dtypes]} if dtypes else {}
    config = load_config({"sweeps": [sweep]})
    layers: dict[Case, list[LayerUse]] = {}
    for case, uses in config.layers.items():
        if case.grad != "c":  # a bias's gradient is a plain sum, which cuBLAS never sees
            layers.setdefault(recorded_as(case), []).extend(uses)
    return replace(config, cases=tuple(layers), layers=layers)


def is_model(source: str) -> bool:
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on `~typo`)
    if not os.path.lexists(path):
        return bool(shipped_model(source))
    if os.path.isdir(path):  # noqa: PTH112 (it never raises)
        return (path / "config.json").exists() and not (path / "config.yaml").exists()
    if path.suffix.lower() != ".json" or not os.path.isfile(path):  # noqa: PTH113
        return False
    # A config of ours may be JSON too. Without its zeros, UTF-16 reads as ASCII.
    return b'"sweeps"' not in read_bytes(path, MAX_BYTES).replace(b"\0", b"")


def usual_profile(arch: Arch, asked: str, cases: Sequence[Case]) -> str | None:
    """The shipped profile of the GPU that was asked for by name, else the first that holds the most
    cases. Hopper is the best guide to any architecture with two sizes, and is labelled as such."""
    if (name := asked.strip().lower()) in shipped_profiles():
        return name
    if arch.workspace == SMALL_WORKSPACE:
        return None
    names = {recorded_as(case).name for case in cases}
    return max(shipped_profiles(), key=lambda name: len(names & read_profile(name).cases.keys()))


def compare_config(
    base: Config, arch: Arch, kinds: Sequence[str] | None, profile: str | None, *, on_gpu: bool
) -> Config:
    """`base` gives the cases, their operands and the budgets."""
    for kind in kinds or ():
        if kind not in _KINDS:
            raise InputError(f"--backends: {bad_choice('backend', kind, _KINDS)}")
    if kinds and "cublas" in kinds and not profile:
        raise InputError("--backends: cublas replays a profile. Name one with --profile.")
    backends, pairs = _measured(arch) if on_gpu else _modelled(arch)
    if profile:
        both = SMALL_WORKSPACE, LARGE_WORKSPACE
        replays = [
            BackendSpec(sized_name("cublas", size), "cublas", workspace=size, profile=profile)
            for size in both
        ]
        backends = [*replays, *backends]
        own = [(replays[1].name, replays[0].name)]
        real = [(sized_name("torch", size), sized_name("cublas", size)) for size in both]
        pairs = [*pairs, *real, *own] if on_gpu else [*own, *pairs]
    backends = [spec for spec in backends if spec.kind in (kinds or _KINDS)]
    pairs = [pair for pair in pairs if set(pair) <= {spec.name for spec in backends}]
    return replace(
        base,
        name=f"compare-{arch}",
        backends=tuple(backends),
        pairs=tuple(pairs),
        arch=arch,
        known=(),  # they name the config's own backends
    )


def changed_on_gpu(cases: Sequence[Case], profile: str | None) -> dict[Case, bool]:
    """Whether the workspace changed the profile's sample of the real output, where that decides."""
    if not profile or (held := read_profile(profile)).sizes != (SMALL_WORKSPACE, LARGE_WORKSPACE):
        return {}
    recorded = {case: held.cases.get(recorded_as(case).name) for case in cases}
    answers = {case: _changes(*choices) for case, choices in recorded.items() if choices}
    return {case: answer for case, answer in answers.items() if answer is not None}


def _changes(small: Choice, large: Choice) -> bool | None:
    checks = small.check, large.check
    if not all(check.plan or check.why_not.label == NOT_REPRODUCED for check in checks):
        return None  # a wrong result or a failure must stay in view
    if small.check.sample_hash != large.check.sample_hash:
        return True
    # Another order that left the sample as it was may still change other elements.
    is_one_order = small.check.plan == large.check.plan if small.check.plan else small == large
    return False if is_one_order and (small.check.plan or small.log) else None


def hastened(config: Config, changed: dict[Case, bool]) -> Config:
    """For a model with no GPU: the time goes to the layers that change, and none to our kernel."""
    backends = tuple(spec for spec in config.backends if not spec.traits.follows_plans)
    pairs = [x for x in config.pairs or () if set(x) <= {spec.name for spec in backends}]
    settled = frozenset(case for case in config.layers if changed.get(case) is False)
    return replace(config, backends=backends, pairs=tuple(pairs), settled=settled)


def scope_of(config: Config, changed: dict[Case, bool]) -> dict[str, Any]:
    """What the reports need beyond the rows."""
    return {
        "layers": {case.name: [asdict(x) for x in uses] for case, uses in config.layers.items()},
        "changed_on_gpu": {case.name: each for case, each in changed.items()},
    }


def _measured(arch: Arch) -> _Lineup:
    sizes = sorted({SMALL_WORKSPACE, arch.workspace})
    kernels, kernel_pairs = _at_each_size("kernel", arch)
    torches, torch_pairs = _at_each_size("torch", arch)
    paddles, _ = _at_each_size("paddle", arch)
    torch = torches[-1].name
    pairs = [(torch, sized_name("paddle", size)) for size in sizes]
    pairs += [*torch_pairs, (kernels[-1].name, torch), *kernel_pairs]
    return [*kernels, *torches, *paddles], pairs


def _modelled(arch: Arch) -> _Lineup:
    """With no cuBLAS, a workspace means nothing to the frameworks."""
    kernels, pairs = _at_each_size("kernel", arch)
    frameworks = [BackendSpec(kind, kind) for kind in ("torch", "paddle")]
    return [*kernels, *frameworks], [("torch", "paddle"), *pairs]


def _at_each_size(kind: str, arch: Arch) -> _Lineup:
    """At the small size and the target's, and their pair if these are two sizes."""
    specs = [
        BackendSpec(sized_name(kind, size), kind, workspace=size, tf32=False)
        for size in sorted({SMALL_WORKSPACE, arch.workspace})
    ]
    return specs, [(specs[-1].name, small.name) for small in specs[:-1]]

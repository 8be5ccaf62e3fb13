"""The config behind `parity compare`: do the frameworks agree once both have one workspace?"""

from collections.abc import Sequence

from parity.core.arch import SMALL_WORKSPACE, Arch
from parity.core.case import Case
from parity.core.config import DEFAULT_BACKENDS, BackendSpec, Config
from parity.core.errors import InputError, bad_choice
from parity.core.formats import BF16, FP16, FP32, Format

_KINDS = tuple(spec.kind for spec in DEFAULT_BACKENDS)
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
        Case(*shape, dtype, out_dtype or dtype, layout=layout)
        for dtype in dtypes or narrow_output or (FP32, BF16, FP16)
        for shape in shapes or SHAPES
        for layout in (("nn",) if shapes else ("nn", "nt"))
    )
    return tuple(dict.fromkeys(cases))


def compare_config(
    arch: Arch, cases: tuple[Case, ...], kinds: Sequence[str] | None, *, on_gpu: bool
) -> Config:
    sizes = sorted({SMALL_WORKSPACE, arch.workspace})
    sized = _KINDS if on_gpu else ("kernel",)
    backends = [
        BackendSpec(sized_name(kind, size), kind, workspace=size, tf32=False)
        for kind in sized
        for size in sizes
    ]
    kernel, torch = sized_name("kernel", arch.workspace), sized_name("torch", arch.workspace)
    if on_gpu:
        pairs = [(torch, sized_name("paddle", size)) for size in sizes]
        pairs += [(torch, sized_name("torch", size)) for size in sizes[:-1]] + [(kernel, torch)]
    else:  # with no cuBLAS, a workspace means nothing to the frameworks
        backends += [BackendSpec(kind, kind) for kind in ("torch", "paddle")]
        pairs = [("torch", "paddle")]
    pairs += [(kernel, sized_name("kernel", size)) for size in sizes[:-1]]
    for kind in kinds or ():
        if kind not in _KINDS:
            raise InputError(f"--backends: {bad_choice('backend', kind, _KINDS)}")
    backends = [spec for spec in backends if spec.kind in (kinds or _KINDS)]
    pairs = [pair for pair in pairs if set(pair) <= {spec.name for spec in backends}]
    return Config(f"compare-{arch}", cases, tuple(backends), tuple(pairs), arch)

"""GPU architectures. To add one, add a row."""

import re
from dataclasses import dataclass, replace

from parity.core.errors import bad_choice

SMALL_WORKSPACE = 8320 * 1024
LARGE_WORKSPACE = 32 * 1024 * 1024


@dataclass(frozen=True, slots=True)
class TensorCore:
    """One step adds several exact products and the accumulator, aligned to the largest term."""

    products: int  # per step; TF32 takes half as many as 16-bit operands
    fraction_bits: int  # kept below the largest term's exponent; the rest is truncated
    exponent_floor: int
    formats: tuple[str, ...] = ("fp16", "bf16", "tf32", "int8")
    precision: int = 24  # significant bits to which the sum is truncated
    fp8: "TensorCore | None" = None  # FP8 operands have a step of their own

    def takes(self, format: str) -> bool:
        return format in self.formats or bool(self.fp8 and self.fp8.takes(format))


@dataclass(frozen=True, slots=True)
class Arch:
    name: str
    sm_count: int  # of the flagship part: the planner must not look at the attached device
    min_cuda: str  # the oldest toolkit that can build our kernel for it
    tensor_core: TensorCore
    aliases: tuple[str, ...]
    assumed: bool = False  # no captured hardware vectors confirm `tensor_core`
    listed: bool = True  # False for a GPU that has no row, on which our kernel does not run

    def __str__(self) -> str:
        return self.name

    @property
    def capability(self) -> tuple[int, int]:
        return divmod(int(self.name[2:]), 10)

    @property
    def workspace(self) -> int:
        """The cuBLAS workspace that Paddle's PR 79373 gives this architecture."""
        return LARGE_WORKSPACE if self.capability[0] in (9, 10) else SMALL_WORKSPACE


_VOLTA = TensorCore(4, 23, -132, ("fp16",))
_TURING = TensorCore(8, 24, -132, ("fp16", "int8"))
_AMPERE = TensorCore(8, 24, -132)
_FP8 = ("e4m3", "e5m2")
_ADA = TensorCore(8, 24, -132, fp8=TensorCore(16, 13, -132, _FP8, precision=14))
_HOPPER = TensorCore(16, 25, -133, fp8=TensorCore(32, 13, -133, _FP8, precision=14))
# This FP8 step is the published one of `tcgen05`. No capture confirms it.
_BLACKWELL = TensorCore(16, 25, -133, fp8=TensorCore(32, 25, -133, _FP8))

ARCHS = {
    arch.name: arch
    for arch in (
        Arch("sm70", 80, "11.8", _VOLTA, ("volta", "v100")),
        Arch("sm75", 40, "11.8", _TURING, ("turing", "t4"), assumed=True),
        Arch("sm80", 108, "11.8", _AMPERE, ("ampere", "a100", "a800", "a30")),
        Arch("sm86", 84, "11.8", _AMPERE, ("a10", "a40", "rtx3090")),
        Arch("sm87", 16, "11.8", _AMPERE, ("orin",), assumed=True),
        Arch("sm89", 142, "11.8", _ADA, ("ada", "l4", "l40", "l40s", "rtx4090")),
        Arch("sm90", 132, "12.0", _HOPPER, ("hopper", "h100", "h200", "h800", "h20", "gh200")),
        Arch("sm100", 148, "12.8", _BLACKWELL, ("blackwell", "b100", "b200", "gb200")),
        Arch("sm103", 160, "12.9", _BLACKWELL, ("b300", "gb300"), assumed=True),
        Arch("sm110", 20, "13.0", _BLACKWELL, ("thor",), assumed=True),
        Arch("sm120", 170, "12.8", _BLACKWELL, ("rtx5090",), assumed=True),
        Arch("sm121", 48, "12.9", _BLACKWELL, ("gb10",), assumed=True),
    )
}
DEFAULT_ARCH = ARCHS["sm90"]


def arch_of_gpu(name: str) -> Arch:
    """Of a real GPU, or of a stored run. One that has no row borrows the nearest older one."""
    if name in ARCHS or not re.fullmatch(r"sm\d{2,3}", name):
        return parse_arch(name)
    return replace(nearest_row(int(name[2:])), name=name, aliases=(), assumed=True, listed=False)


def nearest_row(number: int) -> Arch:
    older = [arch for arch in ARCHS.values() if int(arch.name[2:]) <= number]
    return older[-1] if older else next(iter(ARCHS.values()))


def parse_arch(text: str) -> Arch:
    """Reads `sm90`, `SM_90`, `sm_90a`, `90`, `9.0`, `H100` and `hopper`."""
    spelling = re.sub(r"[\s_-]", "", text.lower())
    if number := re.fullmatch(r"(?:sm|compute)?(\d+)\.?(\d)[af]?", spelling):
        spelling = f"sm{number[1]}{number[2]}"
    for arch in ARCHS.values():
        if spelling == arch.name or spelling in arch.aliases:
            return arch
    raise bad_choice("architecture", text, ARCHS)

"""Chooses how K is cut. It never looks at the attached device, so the twin can share its plan."""

import functools
import math

from parity.core.arch import Arch
from parity.core.arithmetic import arithmetic_of
from parity.core.formats import Format
from parity.core.plan import Plan
from parity.kernel.tiles import BLOCK_K, estimate, tile_count, tiles_for

MIN_WIDTH = 256


@functools.lru_cache(maxsize=4096)
def choose_plan(
    shape: tuple[int, int, int], k: int, dtype: Format, arch: Arch, workspace: int
) -> Plan:
    """Splits K where the output alone would leave SMs idle, as far as the workspace allows.

    `shape` is the output's: batch, M and N.
    """
    slice_bytes = _slice_bytes(shape, dtype)
    most = min(k // MIN_WIDTH, workspace // slice_bytes) if slice_bytes else 1
    if most < 2:
        return Plan()
    _, splits = min(
        (estimate(tile, shape, k, dtype, splits, arch.sm_count), splits)
        for tile in tiles_for(usual_path(dtype, arch), dtype)
        for filling in [arch.sm_count * tile.resident // tile_count(tile, shape)]
        for splits in {1, max(1, min(most, filling))}
    )
    return even_plan(k, splits)


def usual_path(dtype: Format, arch: Arch) -> str:
    """The path that aligned operands take when TF32 is off."""
    if not arithmetic_of(dtype).on_tensor_cores:
        return "fma"
    return "wgmma" if arch.capability == (9, 0) else "mma"


def even_plan(k: int, splits: int) -> Plan:
    """At most `splits` slices, each of whole blocks but the last."""
    width = -(-k // (splits * BLOCK_K)) * BLOCK_K
    return Plan(width) if width < k else Plan()


def workspace_needed(shape: tuple[int, int, int], k: int, dtype: Format, plan: Plan) -> int:
    """Bytes. Partial sums are stored in the accumulator's format, however they are merged."""
    splits = plan.splits(k)
    return splits * _slice_bytes(shape, dtype) if splits > 1 else 0


def _slice_bytes(shape: tuple[int, int, int], dtype: Format) -> int:
    return math.prod(shape) * arithmetic_of(dtype).accumulator.size

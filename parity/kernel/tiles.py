"""The tiles that the CUDA kernels are built for, and a model of how long each one takes."""

import functools
from dataclasses import dataclass

from parity.core.arithmetic import arithmetic_of
from parity.core.formats import BF16, FP8, FP16, FP32, FP64, INT8, Format

# In the order of `Path` in csrc/launch.h.
PATHS = ("wgmma", "mma", "fma")
BLOCK_K = 64  # the model counts K in blocks of this many, and slices are whole blocks

# Times are in microseconds, on an H100.
_MEMORY_RATE = 2.6e6  # bytes of operands and output
_SM_RATE = 90e3  # bytes that one SM can load
_PARTIALS_RATE = 1.5e6  # bytes of partial sums that are merged
_MERGE_START = 2.0


@dataclass(frozen=True, slots=True)
class Tile:
    """The part of the output that one thread block computes. It never changes a bit."""

    path: str
    formats: tuple[Format, ...]  # of the operands that it takes
    m: int
    n: int
    block_time: float  # for one block of K
    tile_time: float  # to fill the pipeline and store the result
    stages: int = 0  # of the wgmma pipeline
    paired: bool = False  # two tiles, one above the other, share their loads of B
    resident: int = 1  # tiles that one SM works on at a time

    def __str__(self) -> str:
        stages = f"s{self.stages}" if self.stages else ""
        return f"{self.path}-{self.m}x{self.n}{stages}{'-paired' if self.paired else ''}"


_HALVES = (FP16, BF16)
TILES = (
    Tile("wgmma", _HALVES, 128, 256, 0.645, 2.0, stages=4, paired=True),
    Tile("wgmma", _HALVES, 128, 256, 0.665, 1.7, stages=3, paired=True),
    Tile("wgmma", _HALVES, 128, 256, 0.69, 2.0, stages=4),
    Tile("wgmma", _HALVES, 128, 192, 0.50, 1.6, stages=4, paired=True),
    Tile("wgmma", _HALVES, 128, 192, 0.54, 1.6, stages=4),
    Tile("wgmma", _HALVES, 128, 128, 0.36, 1.1, stages=6, paired=True),
    Tile("wgmma", _HALVES, 128, 128, 0.39, 1.0, stages=6),
    Tile("wgmma", _HALVES, 128, 64, 0.24, 0.8, stages=8, paired=True),
    Tile("wgmma", _HALVES, 128, 64, 0.24, 0.7, stages=8),
    Tile("wgmma", _HALVES, 64, 256, 0.36, 1.3, stages=5),
    Tile("wgmma", _HALVES, 64, 128, 0.20, 0.8, stages=8),
    Tile("wgmma", _HALVES, 64, 64, 0.14, 0.6, stages=12),
    Tile("wgmma", FP8, 128, 256, 0.34, 2.4, stages=4, paired=True),
    Tile("wgmma", FP8, 128, 256, 0.37, 2.4, stages=4),
    Tile("wgmma", FP8, 128, 128, 0.19, 1.2, stages=5, paired=True),
    Tile("wgmma", FP8, 128, 128, 0.20, 1.1, stages=5),
    Tile("wgmma", FP8, 64, 128, 0.14, 0.9, stages=8, paired=True),
    Tile("wgmma", FP8, 64, 128, 0.14, 0.8, stages=8),
    Tile("wgmma", FP8, 64, 64, 0.09, 0.7, stages=12, paired=True),
    Tile("wgmma", FP8, 64, 64, 0.09, 0.6, stages=12),
    Tile("wgmma", (INT8,), 128, 256, 0.33, 3.0, stages=4, paired=True),
    Tile("wgmma", (INT8,), 128, 256, 0.35, 3.0, stages=4),
    Tile("wgmma", (INT8,), 128, 128, 0.20, 1.5, stages=6),
    Tile("wgmma", (INT8,), 64, 64, 0.08, 0.7, stages=12),
    Tile("mma", (*_HALVES, FP32, INT8), 128, 128, 1.8, 5.0, resident=2),
    Tile("mma", (*_HALVES, FP32, INT8), 64, 64, 1.4, 3.0, resident=4),
    Tile("mma", (FP64,), 128, 128, 6.1, 6.0),
    Tile("mma", (FP64,), 64, 64, 7.3, 3.0, resident=4),
    Tile("fma", (FP32,), 128, 256, 11.8, 8.0),
    Tile("fma", (FP32,), 128, 128, 12.6, 8.0, resident=2),
    Tile("fma", (FP32,), 64, 64, 4.8, 2.0, resident=2),
    Tile("fma", (FP64,), 128, 128, 11.5, 6.0),
    Tile("fma", (FP64,), 64, 64, 7.5, 2.0, resident=2),
)
WIDEST = max(tile.n for tile in TILES)


@functools.cache
def tiles_for(path: str, dtype: Format) -> tuple[Tile, ...]:
    return tuple(tile for tile in TILES if tile.path == path and dtype in tile.formats)


def tile_count(tile: Tile, shape: tuple[int, int, int]) -> int:
    batch, m, n = shape
    down = -(-m // tile.m)
    return batch * (down + down % 2 if tile.paired else down) * -(-n // tile.n)


def estimate(
    tile: Tile, shape: tuple[int, int, int], k: int, dtype: Format, splits: int, sm_count: int
) -> float:
    """Microseconds: the slower of the busiest SM and of memory, then the merge."""
    batch, m, n = shape
    waves = -(-tile_count(tile, shape) * splits // (sm_count * tile.resident))
    blocks = -(-k // (splits * BLOCK_K))
    lines = min(m, tile.m) + min(n, tile.n) / (2 if tile.paired else 1)
    block_time = max(tile.block_time, lines * BLOCK_K * dtype.size / _SM_RATE)
    memory_time = batch * ((m + n) * k + m * n) * dtype.size / _MEMORY_RATE
    sm_time = waves * (blocks * block_time + tile.tile_time)
    # The two never overlap perfectly, which also breaks ties in favour of busy SMs.
    time = max(sm_time, memory_time) + 0.1 * min(sm_time, memory_time)
    if splits > 1:
        sum_bytes = arithmetic_of(dtype).accumulator.size
        time += _MERGE_START + splits * batch * m * n * sum_bytes / _PARTIALS_RATE
    return time


@functools.lru_cache(maxsize=4096)
def choose_tile(
    path: str,
    shape: tuple[int, int, int],
    k: int,
    dtype: Format,
    splits: int,
    sm_count: int,
    widest: int = WIDEST,
) -> Tile:
    tiles = [tile for tile in tiles_for(path, dtype) if tile.n <= widest]
    return min(tiles, key=lambda tile: estimate(tile, shape, k, dtype, splits, sm_count))

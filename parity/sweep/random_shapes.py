"""Seeded shapes, drawn toward the sizes at which kernels change path."""

import hashlib
import math
from collections.abc import Iterator, Sequence

Bounds = tuple[int, int]  # both ends count
_TILES = (8, 16, 32, 64, 128, 256)
_DRAWS_PER_SHAPE = 20  # narrow bounds hold few shapes, so the search for new ones must end


def draw_shapes(count: int, bounds: Sequence[Bounds], seed: int) -> Iterator[tuple[int, ...]]:
    """Up to `count` distinct shapes. A larger count keeps the earlier ones."""
    room = math.prod(high - low + 1 for low, high in bounds)
    seen: set[tuple[int, ...]] = set()
    for draw in range(count * _DRAWS_PER_SHAPE):
        shape = tuple(_size(*ends, f"{seed}/{draw}/{side}") for side, ends in enumerate(bounds))
        if shape not in seen:
            seen.add(shape)
            yield shape
            if len(seen) == min(count, room):
                return


def _size(low: int, high: int, key: str) -> int:
    # A hash and integer arithmetic only: `random` and libm may change between Python versions.
    entropy = int.from_bytes(hashlib.sha256(key.encode()).digest(), "big")

    def below(limit: int) -> int:
        nonlocal entropy
        entropy, value = divmod(entropy, limit)
        return value

    # Each bit length is as likely as any other, or nearly all sizes would be large.
    bits = low.bit_length() + below(high.bit_length() - low.bit_length() + 1)
    least, greatest = max(low, 2**bits // 2), min(high, 2**bits - 1)
    size = least + below(greatest - least + 1)
    tile = _TILES[below(len(_TILES))]
    bound = (low, high)[below(2)]
    power = 2**bits >> below(2)
    edge = size // tile * tile or size
    target = ([bound] * 2 + [power] * 3 + [edge] * 3 + [size] * 2)[below(10)]
    nearby = target + below(3) - 1
    return next(each for each in (nearby, target, size) if low <= each <= high)

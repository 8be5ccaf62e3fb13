"""One tensor of a call: its encoding, its shape and where its elements lie in memory."""

import math
from dataclasses import dataclass, field
from itertools import zip_longest
from operator import itemgetter

from parity.core.blocks import TENSOR, Block
from parity.core.errors import InputError
from parity.core.formats import FP32, Format

Shape = tuple[int, ...]


@dataclass(slots=True)
class Operand:
    """A view into a flat, aligned buffer. The shape is logical, however it is stored.

    Its encoding is `format`, `scale` and `zero_points`: x stands for (x - zero point) * scale.
    """

    format: Format
    shape: Shape
    order: Shape = ()  # its axes as they are stored, outermost first; empty for their own order
    pad: int = 0  # unused elements after each stored row
    step: int = 1  # it takes every step-th element of a stored row
    offset: int = 0  # elements by which its pointer is off alignment
    expanded: bool = False  # its batch has stride 0
    gap: int = 0  # unused rows after each stored matrix of a batch
    scale: Block | None = None  # the elements that share one scale
    zero_points: bool = False  # one beside each scale

    distinct_shape: Shape = field(init=False)  # without the repeats of an expanded batch
    strides: Shape = field(init=False)
    buffer_length: int = field(init=False)  # in elements, with the offset and the gaps

    def __post_init__(self) -> None:
        shape = stored = self.shape
        if self.expanded:
            stored = (*[min(size, 1) for size in shape[:-2]], *shape[-2:])
        axes = self.order or range(len(shape))
        strides, extent, pad = [0] * len(shape), self.step, self.pad
        for depth, axis in enumerate(reversed(axes)):
            if stored[axis] == shape[axis]:
                strides[axis] = extent
            gap = self.gap if depth == 1 and len(shape) > 2 else 0
            extent, pad = extent * ((stored[axis] or 1) + gap) + pad, 0
        self.distinct_shape, self.strides = stored, tuple(strides)
        self.buffer_length = self.offset + (extent if all(shape) else 0)

    @property
    def stored(self) -> tuple[Shape, Shape]:
        """Its shape and strides, with the axes in their stored order."""
        if not self.order:
            return self.shape, self.strides
        reordered = itemgetter(*self.order)
        return reordered(self.shape), reordered(self.strides)

    @property
    def is_dense(self) -> bool:
        shape, strides = self.stored
        return all(stride == math.prod(shape[axis + 1 :]) for axis, stride in enumerate(strides))

    @property
    def is_contiguous(self) -> bool:
        """As kernels ask it: by rows, and whatever the stride of a side of 1."""
        return all(
            size == 1 or stride == math.prod(self.shape[axis + 1 :])
            for axis, (size, stride) in enumerate(zip(self.shape, self.strides, strict=True))
        )

    def companions(self, role: str) -> dict[str, "Operand"]:
        """The tensors of its scales and zero points, by their roles. Each matrix has its own."""
        if self.scale is None:
            return {}
        *batch, rows, columns = self.shape
        is_scalar = self.scale == TENSOR and not batch
        shape = () if is_scalar else (*batch, *self.scale.counts(role, rows, columns))
        kinds = ("scale", "zero") if self.zero_points else ("scale",)
        return {f"{kind}_{role}": Operand(FP32, shape) for kind in kinds}


def is_companion(role: str) -> bool:
    """Whether it holds scales or zero points, of an operand or of the result."""
    return role.startswith(("scale_", "zero_"))


def by_columns(rank: int) -> Shape:
    """The order of transposed matrices."""
    return *range(rank - 2), rank - 1, rank - 2


def broadcast(left: Shape, right: Shape) -> Shape:
    if left == right:
        return left
    pairs = list(zip_longest(reversed(left), reversed(right), fillvalue=1))
    if any(x != y and 1 not in (x, y) for x, y in pairs):
        raise InputError(
            f"{spell_shape(left)} and {spell_shape(right)} do not broadcast. "
            "Each pair of sizes must be equal, or one of them 1."
        )
    return tuple(y if x == 1 else x for x, y in reversed(pairs))


def spell_shape(shape: Shape) -> str:
    return "x".join(map(str, shape)) or "scalar"


def read_shape(text: str) -> Shape:
    return () if text == "scalar" else tuple(map(int, text.split("x")))

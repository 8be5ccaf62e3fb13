"""One tensor that goes into a call: its format, its shape and where its elements lie in memory."""

from dataclasses import dataclass, field

from parity.core.blocks import TENSOR, Block
from parity.core.formats import Format

Shape = tuple[int, ...]


@dataclass(slots=True)
class Operand:
    """A view into a flat, aligned buffer. The shape is logical, however it is stored."""

    format: Format
    shape: Shape
    transposed: bool = False  # its last two axes are stored swapped
    pad: int = 0  # unused elements after each stored row
    step: int = 1  # it takes every step-th element of a stored row
    offset: int = 0  # elements by which its pointer is off alignment
    expanded: bool = False  # its batch has stride 0
    scale: Block | None = None  # the elements that share one scale

    distinct_shape: Shape = field(init=False)  # without the repeats of an expanded batch
    strides: Shape = field(init=False)
    buffer_length: int = field(init=False)  # in elements, with the offset and the gaps

    def __post_init__(self) -> None:
        shape = stored = self.shape
        if self.expanded:
            stored = (*[min(size, 1) for size in shape[:-2]], *shape[-2:])
        axes = list(range(len(shape) - 1, -1, -1))  # innermost first
        if self.transposed:
            axes[:2] = axes[1], axes[0]
        strides, extent, pad = [0] * len(shape), self.step, self.pad
        for axis in axes:
            if stored[axis] == shape[axis]:
                strides[axis] = extent
            extent, pad = extent * (stored[axis] or 1) + pad, 0
        self.distinct_shape, self.strides = stored, tuple(strides)
        self.buffer_length = self.offset + (extent if all(shape) else 0)

    def scale_shape(self, role: str) -> Shape:
        """Each matrix has scales of its own. One scale for a lone matrix is a scalar."""
        assert self.scale is not None
        *batch, rows, columns = self.shape
        if self.scale == TENSOR and not batch:
            return ()
        return (*batch, *self.scale.counts(role, rows, columns))

"""One tensor that goes into a call: its format, its shape and where its elements lie in memory."""

from dataclasses import dataclass
from functools import cached_property

from parity.core.formats import Format

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operand:
    """A view into a flat, aligned buffer. The shape is logical, however it is stored."""

    format: Format
    shape: Shape
    transposed: bool = False  # its last two axes are stored swapped
    pad: int = 0  # unused elements after each stored row
    step: int = 1  # it takes every step-th element of a stored row
    offset: int = 0  # elements by which its pointer is off alignment
    expanded: bool = False  # its batch has stride 0

    @property
    def distinct_shape(self) -> Shape:
        """The shape without the repeats of an expanded batch."""
        if not self.expanded:
            return self.shape
        return (*[min(size, 1) for size in self.shape[:-2]], *self.shape[-2:])

    @property
    def strides(self) -> Shape:
        return self._layout[0]

    @property
    def buffer_length(self) -> int:
        """In elements, with the offset and the gaps."""
        return self.offset + (self._layout[1] if all(self.shape) else 0)

    @cached_property
    def _layout(self) -> tuple[Shape, int]:
        shape, stored = self.shape, self.distinct_shape
        axes = list(reversed(range(len(shape))))  # innermost first
        if self.transposed:
            axes[:2] = axes[1], axes[0]
        strides, extent = [0] * len(shape), self.step
        for axis in axes:
            strides[axis] = extent if stored[axis] == shape[axis] else 0
            extent = extent * max(stored[axis], 1) + (self.pad if axis == axes[0] else 0)
        return tuple(strides), extent

"""The one expression to which every op and gradient reduces."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from parity.core.arithmetic import Arithmetic, arithmetic_of
from parity.core.formats import FORMATS, FP8, FP32, Format
from parity.numerics.scales import Index, Scale
from parity.numerics.tensors import format_of


@dataclass(frozen=True, slots=True)
class Product:
    """activation(alpha * scale_a.decode(a) @ scale_b.decode(b) + beta * c) / scale_out.

    The tensors are on one device, and may have any strides.
    """

    a: torch.Tensor  # batch x M x K
    b: torch.Tensor  # batch x K x N
    out_dtype: Format
    c: torch.Tensor | None = None  # batch x M x N, in out_dtype unless that is FP8
    alpha: float = 1.0
    beta: float = 1.0
    scale_a: Scale | None = None  # only where B has scales too
    scale_b: Scale | None = None
    # With groups, `a` is one matrix, and each matrix of `b` multiplies so many of its rows in turn.
    groups: tuple[int, ...] = ()
    activation: str = ""
    fast_accum: bool = False  # the call allowed it, which changes no true value
    unpacked: Format | None = None  # of both operands' values, if tensors of another hold them
    is_convolution: bool = False  # a library may then compute it through a transform
    has_seams: bool = False  # or from tiles that overlap in the output, as in an input's gradient
    scale_out: float = 1.0  # of an FP8 result
    quantised_to: Format | None = None  # that FP8 format, where `out_dtype` stands in for it

    @property
    def dtype(self) -> Format:
        return self.unpacked or format_of(self.a)

    @property
    def b_dtype(self) -> Format:
        return self.unpacked or format_of(self.b)

    @property
    def is_plain(self) -> bool:
        """Whether it is `alpha * a @ b + beta * c` alone, in one of `FORMATS`."""
        has_extras = self.scale_b or self.groups or self.activation
        return format_of(self.a).name in FORMATS and not has_extras

    @property
    def is_weight_only(self) -> bool:
        return bool(self.scale_b and not self.scale_a)

    @property
    def arithmetic(self) -> Arithmetic:
        return arithmetic_of(self.dtype, scaled=bool(self.scale_b))

    @property
    def narrow_output(self) -> bool:
        """Whether the output has fewer bits than the sums, so that storing it rounds again."""
        return self.arithmetic.narrows_to(self.out_dtype)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the output: batch, M and N."""
        return self.a.shape[0], self.a.shape[1], self.b.shape[2]

    @property
    def k(self) -> int:
        return self.a.shape[2]

    @property
    def has_epilogue(self) -> bool:
        return self.alpha != 1 or self.c is not None

    def without_ignored_terms(self) -> "Product":
        """As in BLAS, a term whose scalar is zero is not read, so its NaNs do not spread."""
        kept = replace(self, c=None) if self.beta == 0 else self
        return replace(kept, a=self.a[:, :, :0], b=self.b[:, :0]) if self.alpha == 0 else kept

    def with_fp32_result(self) -> "Product":
        """Before its result is narrowed or quantised."""
        c = None if self.c is None else self.c.float()
        quantised_to = self.out_dtype if self.out_dtype in FP8 else None
        return replace(self, c=c, out_dtype=FP32, quantised_to=quantised_to)

    def select(self, part: "Part") -> "Product":
        """The rows must rise. If they all lie in one group, the result has no groups."""
        batches, rows, columns = part
        groups, b_batches = self.groups_among(rows) if self.groups else ((), batches)
        return replace(
            self,
            a=take(self.a, (batches, rows, slice(None))),
            b=take(self.b, (b_batches, slice(None), columns)),
            c=None if self.c is None else take(self.c, part),
            scale_a=self.scale_a and self.scale_a.select(batches, rows, self.a.shape[1]),
            scale_b=self.scale_b and self.scale_b.select(b_batches, columns, self.b.shape[2]),
            groups=groups,
        )

    def by_group(self) -> Iterator[tuple[slice, "Product"]]:
        """The rows of each group that has any, and its product, which has no groups."""
        if not self.groups:
            yield slice(0, self.shape[1]), self
        for size, end in zip(self.groups, accumulate(self.groups), strict=True):
            if size:
                rows = slice(end - size, end)
                yield rows, self.select((slice(None), rows, slice(None)))

    def to(self, device: str | torch.device) -> "Product":
        return replace(
            self,
            a=self.a.to(device),
            b=self.b.to(device),
            c=None if self.c is None else self.c.to(device),
            scale_a=self.scale_a and self.scale_a.to(device),
            scale_b=self.scale_b and self.scale_b.to(device),
        )

    def groups_among(self, rows: Index) -> tuple[tuple[int, ...], slice]:
        """The groups that these rows form, and the matrices of `b` that go with them."""
        chosen = range(self.shape[1])[rows] if isinstance(rows, slice) else rows.tolist()
        ends = [bisect_right(chosen, end - 1) for end in accumulate(self.groups)]
        sizes = tuple(end - start for start, end in zip([0, *ends], ends, strict=False))
        if len(chosen) in sizes:
            only = sizes.index(len(chosen))
            return (), slice(only, only + 1)
        return sizes, slice(None)


Part = tuple[Index, Index, Index]  # some matrices of an output, and some rows and columns of each


def as_part(chosen: list[list[int]], product: Product) -> Part:
    """Rising indices on each axis. One that is whole needs no gathering."""
    matrices, rows, columns = (
        slice(None) if len(indices) == size else torch.tensor(indices, device=product.a.device)
        for indices, size in zip(chosen, product.shape, strict=True)
    )
    return matrices, rows, columns


def take(tensor: torch.Tensor, part: Part) -> torch.Tensor:
    # The axis that shrinks most goes first, so that no large copy is made.
    def share(axis: int) -> float:
        index = part[axis]
        return 0 if isinstance(index, slice) else len(index) / max(tensor.shape[axis], 1)

    for axis in sorted(range(3), key=share):
        index = part[axis]
        if isinstance(index, torch.Tensor):
            tensor = tensor.index_select(axis, index)
        elif index != slice(None):
            tensor = tensor[(*[slice(None)] * axis, index)]
    return tensor


def spread(shape: tuple[int, int, int], elements: int, side: int) -> list[list[int]]:
    """Evenly spaced matrices, rows and columns, the first and last among them.

    They cover about `elements` outputs, with at most `side` rows or columns.
    """
    batch, m, n = (max(size, 1) for size in shape)
    ends = min(batch, 2)
    rows = min(m, side, max(math.isqrt(elements // ends), elements // ends // n, 2))
    columns = min(n, side, max(elements // ends // rows, 2))
    matrices = min(batch, side, max(elements // (rows * columns), 2))
    return [
        [i * (size - 1) // max(count - 1, 1) for i in range(min(count, size))]
        for size, count in zip(shape, (matrices, rows, columns), strict=True)
    ]

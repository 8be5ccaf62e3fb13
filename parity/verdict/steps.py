"""What a tensor core that keeps few bits of an FP8 sum does to a sample.

It cuts each term to a unit that the largest term, or the sum so far, sets. To *promote* is to move
that sum into an fp32 total and start again from zero. csrc/steps.cpp does the arithmetic.
"""

import ctypes
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from parity.native.build import load
from parity.numerics.scales import Scale
from parity.numerics.tensors import format_of
from parity.verdict.sample import Array, Indices, Sample

_EXPONENT_OF_ZERO = -1000  # so that a zero term never sets the unit
_OUTLIER = 6  # standard deviations; passed once in 500 million elements
_MARGIN = 1.3  # for a tensor core that takes fewer terms in a step, and so cuts its sum more often


class _Terms(ctypes.Structure):
    _fields_ = (
        ("lines", ctypes.c_void_p * 6),
        *((name, ctypes.c_int64) for name in ("k", "depth", "step", "precision")),
    )


class Cuts(NamedTuple):
    """For each element, in units of its scale."""

    error: Array
    scatter: Array  # the root of the sum of the squares of all that was cut

    @property
    def most(self) -> Array:
        """The largest error if the same sums were cut at other places."""
        most: Array = 2 * np.abs(self.error) + _OUTLIER * self.scatter
        return most

    @property
    def usual(self) -> Array:
        usual: Array = _MARGIN * np.maximum(np.abs(self.error), self.scatter)
        return usual


class Steps:
    def __init__(self, sample: Sample) -> None:
        product, self.sample = sample.product, sample
        assert product.scale_a and product.scale_b
        depth = min(each.block.depth or product.k for each in (product.scale_a, product.scale_b))
        # Held here, since `terms` has only their addresses.
        self.arrays = (
            *_lines(product.a, product.scale_a, depth),
            *_lines(product.b, product.scale_b, depth),
        )
        addresses = tuple(each.data_ptr() for each in self.arrays)
        arithmetic = product.arithmetic
        self.terms = _Terms(addresses, product.k, depth, arithmetic.step, arithmetic.step_precision)
        _, m, n = product.shape
        matrices, rows, columns = np.unravel_index(sample.kept, product.shape)
        self.rows, self.columns = matrices * m + rows, matrices * n + columns

    def replay(self, elements: Indices, width: int, promotion: int) -> Cuts:
        """In slices of `width` values of k, each promoted after every `promotion` of them."""
        sample, (sums, squares) = self.sample, np.empty((2, len(elements)))
        _library().parity_replay_steps(
            ctypes.byref(self.terms),
            ctypes.c_int64(width),
            ctypes.c_int64(promotion),
            self.rows[elements].ctypes,
            self.columns[elements].ctypes,
            ctypes.c_int64(len(elements)),
            sums.ctypes,
            squares.ctypes,
        )
        alpha, scale = sample.wide.alpha, sample.scale[elements]
        error = alpha * sums - (sample.truth - sample.addend)[elements]
        return Cuts(error / scale, abs(alpha) * np.sqrt(squares) / scale)


def _lines(operand: torch.Tensor, scale: Scale, depth: int) -> list[torch.Tensor]:
    """`Lines` in steps.cpp."""
    values, scales = operand.float(), scale.per_element(operand.shape).expand(operand.shape)
    if scale.role == "b":
        values, scales = values.mT, scales.mT
    exponents = (torch.frexp(values).exponent - 1).clamp_(min=format_of(operand).min_exponent)
    exponents.masked_fill_(values == 0, _EXPONENT_OF_ZERO)
    return [each.contiguous().cpu() for each in (values, exponents, scales[:, :, ::depth].double())]


@cache
def _library() -> ctypes.CDLL:
    return load("steps", [Path(__file__).parent / "csrc" / "steps.cpp"])

"""The rows for a backend that takes subnormal numbers as zero."""

import math
from collections.abc import Iterator

import numpy as np
import torch

from parity.numerics.tensors import format_of
from parity.verdict.fit import Fit
from parity.verdict.models import FLUSHED, Operands, Replay, Scalars, Summation
from parity.verdict.sample import Sample


def flushed_operand_rows(sample: Sample, fit: Fit) -> Iterator[Operands]:
    factors, usual = _flushed(sample), not sample.product.scale_a
    if not (change := sample.change_to(*factors)).any():
        return
    yield Operands(detail=FLUSHED, usual=usual, change=change, factors=factors)
    # A library may treat the tiles at an edge in another way, so each sum takes the nearer of two.
    others, alpha = [np.zeros(sample.size)], abs(sample.alpha)
    if alpha < 1:  # BLAS may scale an operand by alpha first, which makes more of it subnormal
        others += [sample.change_to(*_flushed(sample, *each)) for each in ((alpha, 1), (1, alpha))]
    for other in others:
        nearer = np.where(fit.distances(change) <= fit.distances(other), change, other)
        choices = math.log(2) * float(sample.weights @ (change != other))
        yield Operands(detail=FLUSHED, usual=usual, choices=choices, change=nearer)


def flushed_addend_rows(sample: Sample, fit: Fit) -> Iterator[Scalars]:
    """A backend that keeps subnormal operands has no excuse for losing a subnormal addend."""
    least, beta = sample.format.smallest_normal, abs(sample.product.beta)
    if not sample.addend[np.abs(sample.addend) < least * max(beta, 1)].any():
        return
    if fit.model.operands.detail == FLUSHED or not sample.change_to(*_flushed(sample)).any():
        for limit in {least * beta, least * max(beta, 1)}:  # before beta, or after it too
            yield Scalars(detail=FLUSHED, addend=sample.addend * (np.abs(sample.addend) >= limit))


def flushed_sum_rows(sample: Sample, fit: Fit) -> Iterator[Summation]:
    """Each product and partial sum may lose up to the smallest normal number."""
    least = sample.accumulator.smallest_normal * max(1.0, abs(sample.alpha))
    lost = np.minimum((sample.terms + 1) * least, sample.magnitude + np.abs(sample.addend))
    if (sample.scaled(lost) / 2 > fit.test.envelope.deviation).any():
        yield Summation(detail=FLUSHED, usual=True, replay=Replay(-lost, 0 * lost, lost))


def _flushed(sample: Sample, *factors: float) -> tuple[torch.Tensor, torch.Tensor]:
    """A and B, without the values that are subnormal when multiplied by their factor."""
    operands = (sample.a, sample.product.a), (sample.b, sample.product.b)
    a, b = (
        wide.masked_fill(_is_subnormal(given, factor), 0)
        for (wide, given), factor in zip(operands, factors or (1, 1), strict=True)
    )
    return a, b


def _is_subnormal(operand: torch.Tensor, factor: float) -> torch.Tensor:
    """A code of 0 is not, since a zero point may make it any weight."""
    sizes, format = operand.double().abs(), format_of(operand)
    return (sizes > 0) & (sizes < format.smallest_normal / factor * (not format.is_integer))

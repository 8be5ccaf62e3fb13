"""Errors that are small beside a sum's scale, but large beside what is left when the sum cancels.

Rounding's allowances cover every order and every path, so there they can exceed the result itself.
These checks hold such errors to what the path of each element's own sum can cause.
"""

import math
from functools import cached_property

import numpy as np
import torch

from parity.core.formats import FP64
from parity.verdict.sample import Array, Indices, Sample, rms, round_to, step_of
from parity.verdict.scan import MIN_FOR_STATISTICS, Scan

GROSS = 1 / 32  # of the result's root mean square; a user would see one such error
_CANCELLED = 1 / 256  # of their scale; sums that end under it are near rounding's allowances
_MOST_ZEROS, _MIN_ZEROS = 1 / 4, 16  # a share and a count; by chance, under 1 in 30 ends there
_BIAS_SCATTER = 1 / 2  # of a bias; a truncation doubles wherever the sum passes a power of two
_SCATTER_OF_A_CLIMB = 1 / 16  # between neighbours, which pass the same powers and share their cut
_FAINT = 1e-3  # of a path; its parts also add up to the truth, but only in a mix that is fainter
# A sum that climbs and comes back has a known path, and healthy ones err by under 1/7 of `walk`.
_WALK_OF_A_CLIMB = 1 / 3
_PAST_REPLAY = 3  # times the errors of a sum in order; other orders and truncation scatter more
_MEDIAN_DIFFERENCE = 0.954  # of two normal values, in standard deviations
_LUCK = 8  # over the root of a count: six standard errors of a median
_STANDS_OUT = 8  # standard deviations; an element's own can be a third above the usual one
_OWN_ROUNDINGS = 4  # of a term or a scalar, which no step of the running sum shows
_SLIGHT = 2.0**-13  # of the worst element's own value; a gross error would be far larger
_POLLED = 1021  # elements, which are enough for a root mean square
_SCATTERED = 4  # results for each distinct sum; so many show noise, however few the sums are
_OFF_GRID = 1 / 4  # of the elements; ties put a few there even after two roundings


def may_be_gross(scan: Scan, truth: torch.Tensor) -> bool:
    """Whether the worst error is large beside the result, however small it is beside the terms."""
    if scan.worst_value is None or scan.worst_exact is None:
        return False
    error = abs(scan.worst_value - scan.worst_exact)
    if error <= _SLIGHT * abs(scan.worst_exact):  # this spares most results a read from the GPU
        return False
    some = truth.flatten()[:: truth.numel() // _POLLED | 1].cpu().double().nan_to_num(0, 0, 0)
    return error > GROSS * float(some.square().mean().sqrt())


def shows_one_rounding(sample: Sample) -> bool:
    """Whether the errors are gross, and cannot come from rounding the product before the addend.

    Where the addend cancels the product, a result that was rounded twice lacks the low bits.
    """
    product = sample.product
    exact_scalars = all(abs(math.frexp(each)[0]) == 0.5 for each in (product.alpha, product.beta))
    if sample.size < MIN_FOR_STATISTICS or not exact_scalars or product.scale_a:
        return False
    if np.abs(sample.result - sample.truth).max() <= GROSS * rms(sample.truth):
        return False
    stored = round_to(sample.result - sample.addend, sample.format)
    off_grid = round_to(stored + sample.addend, sample.format) != sample.result
    return bool(off_grid.mean() > _OFF_GRID)


class Remainder:
    """A result's errors, beside what is left of its sums. All are in units of the scale."""

    def __init__(self, sample: Sample, errors: Array, gaps: Array, elsewhere: Array) -> None:
        """`elsewhere` is the most error that arises outside the full-width sums."""
        self._sample, self._errors, self._elsewhere = sample, errors, elsewhere
        self._gaps = gaps
        self._in_sums = gaps - elsewhere
        # A small output may have only values near zero, and fp64 sums have no replay.
        judged = sample.size >= MIN_FOR_STATISTICS and sample.accumulator != FP64
        self._has_pattern = judged and sample.distinct >= MIN_FOR_STATISTICS
        self.is_gross = judged and (self._in_sums * sample.scale).max() > GROSS * rms(sample.truth)

    def is_unfit(self, walk: Array) -> bool:
        """Whether errors that are within rounding's allowances still do not look like its work."""
        return (
            self._has_vanished(walk)
            or self._is_swamped(walk)
            or self.is_noisy()
            or self._has_outlier()
        )

    def is_past_truncation(self) -> bool:
        """Whether a gross error exceeds all that truncating its own sum could take."""
        if not self.is_gross:
            return False
        sample, gaps = self._sample, self._in_sums
        if self._has_pattern:
            # Sums that take one sign first lose more, but all lose one share of their magnitude.
            magnitude = sample.magnitude / sample.scale
            share = abs(self._errors @ magnitude) / max(magnitude @ magnitude, 1.0)
            gaps = gaps - 2 * share * magnitude
        elements = sample.telling(gaps)
        running = sample.running_sums(elements) * sample.wide.alpha
        by_steps = _steps_along(sample, elements, running).sum(1)
        most = np.minimum(by_steps, _of_fine_terms(sample, elements, running))
        return bool((gaps[elements] > most + _OWN_ROUNDINGS * sample.unit).any())

    def is_noisy(self) -> bool:
        """Whether gross errors differ between neighbours by more than sums in order make them."""
        sample = self._sample
        if not self.is_gross:
            return False
        if not self._has_pattern and len(np.unique(sample.result)) < _SCATTERED * sample.distinct:
            return False
        seen = np.median(np.abs(np.diff(self._errors - self._bias))) / _MEDIAN_DIFFERENCE
        scatter = _BIAS_SCATTER if sample.wanders else _SCATTER_OF_A_CLIMB
        allowed = rms(self._elsewhere + sample.half_step) + scatter * rms(self._bias)
        return bool(seen > allowed + self._noise * (1 + _LUCK / math.sqrt(sample.distinct)))

    def _has_outlier(self) -> bool:
        """Whether a gross error stands far out from the bias and the noise of the others."""
        if not (self.is_gross and self._has_pattern):
            return False
        allowed = self._elsewhere + self._sample.half_step + np.abs(self._bias)
        return bool((self._left > allowed + _STANDS_OUT * self._noise).any())

    def _is_swamped(self, walk: Array) -> bool:
        """Whether sums that cancel err far more than a replay does, grossly or not."""
        sample = self._sample
        if not self._has_pattern or rms(sample.scaled(sample.truth)) > _CANCELLED:
            return False
        allowed = rms(self._elsewhere + sample.half_step) + _BIAS_SCATTER * rms(self._bias)
        beyond = rms(self._left) - allowed
        if beyond <= rms(walk) * (1 if sample.wanders else _WALK_OF_A_CLIMB):
            return False
        return beyond > _PAST_REPLAY * _errors_in_order(sample, sample.telling(self._left))

    def _has_vanished(self, walk: Array) -> bool:
        """Sums that cancel can err by more than is left of them, but seldom end at exactly zero."""
        sample = self._sample
        size = np.abs(sample.truth)
        zeros = (sample.result == 0) & (size > (walk + self._elsewhere) * sample.scale)
        share = np.mean(zeros & (size > sample.format.smallest_normal))
        return bool(share > _MOST_ZEROS and share * sample.distinct >= _MIN_ZEROS)

    @cached_property
    def _bias(self) -> Array:
        path = self._sample.features[1:].T  # the first is the truth, which no bias may follow
        bias: Array = path @ np.linalg.lstsq(path, self._errors, rcond=_FAINT)[0]
        return bias

    @cached_property
    def _left(self) -> Array:
        left: Array = np.minimum(np.abs(self._errors - self._bias), self._gaps)
        return left

    @cached_property
    def _noise(self) -> float:
        """That of rounding after each term. Like terms can add to it, as only a replay shows."""
        sample = self._sample
        elements = sample.telling(self._left)
        running = sample.running_sums(elements) * sample.wide.alpha
        # Another order's path may stray further than this one, if this one happens to stay low.
        steps = _steps_along(sample, elements, running, least=sample.spread[elements, None] / 2)
        by_chance = math.sqrt((steps**2).sum(1).mean() / 12 + (_OWN_ROUNDINGS * sample.unit) ** 2)
        return max(by_chance, _errors_in_order(sample, elements))


def _steps_along(
    sample: Sample, elements: Indices, running: Array, least: Array | float = 0.0
) -> Array:
    """The accumulator's step at each term that is not zero, in order of k."""
    sizes = np.maximum(np.abs(running[:, 1:]) + np.abs(sample.addend[elements, None]), least)
    steps = step_of(sizes, sample.accumulator) * (np.diff(running) != 0)
    scaled: Array = steps / sample.scale[elements, None]
    return scaled


def _of_fine_terms(sample: Sample, elements: Indices, running: Array) -> Array:
    """A step for each term with bits below it. Coarser ones, as of a row sum, add up exactly."""
    step = step_of(2 * (np.abs(running).max(1) + sample.spread[elements]), sample.accumulator)
    fine = np.count_nonzero(np.fmod(np.diff(running), step[:, None]), axis=1)
    most: Array = fine * step / sample.scale[elements]
    return most


def _errors_in_order(sample: Sample, elements: Indices) -> float:
    terms = sample.terms_of(elements).cpu().numpy()
    in_order = np.add.accumulate(terms.astype(np.float32), 1)[:, -1] - terms.sum(1)
    return rms(in_order * sample.wide.alpha / sample.scale[elements])

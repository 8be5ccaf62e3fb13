"""Errors that no change to the operands explains: were the sums kept in too few bits?"""

import math

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from parity.core.formats import BF16, FP16, FP32, FP64
from parity.core.labels import Detail, Label
from parity.verdict.sample import MIN_FOR_STATISTICS, Array, Fit, Sample, rms, round_to

_REPLAYED = 8  # elements
_STEPS = (1, 2, 4, 8, 16, 32, 64)  # terms that a 16-bit accumulator may take between roundings
_WIDESPREAD = 1 / 16  # of the elements
_OUTLIER = 12  # times the typical error
_MOST_SLICES = 64
_FLATTENED = 16  # roundings of the output
# Past these shares of a result's size, an error is too large to be called a loss of precision.
_LARGEST_LOSS, _LARGEST_LOSS_OF_FEW = 0.6, 0.1


def narrow_sums(sample: Sample, fit: Fit) -> Detail | None:
    """Names the loss if the errors are those of sums kept in too few bits, in some order."""
    k = sample.wide.k
    if not k:
        return None
    if _is_scattered(sample, fit) and not _is_unrelated(sample):
        level = max(fit.noise, rms(fit.gaps[fit.off]))
        if any(level <= most for most in _narrow_levels(sample, fit)):
            bits = -math.log2(max(level, sample.unit))
            return Detail(Label.NARROW_SUMS, f"about {bits:.0f} bits were kept")
    if _replays_in_16_bits(sample, fit):
        return Detail(Label.NARROW_SUMS, "the accumulator was rounded to 16 bits")
    return None


def fits_16_bits(sample: Sample) -> bool:
    return any(np.array_equal(round_to(sample.result, f), sample.result) for f in (FP16, BF16))


def replays_sorted(sample: Sample, fit: Fit) -> bool:
    """At long K, a full-width sum of the terms in order of value is as noisy as a narrow one."""
    if sample.unit * sample.wide.k < fit.noise or sample.format == FP64:
        return False
    elements = np.argsort(fit.gaps)[-_REPLAYED:]
    terms = np.sort(sample.terms(elements).astype(np.float32))
    replays = (np.add.accumulate(order, 1)[:, -1] for order in (terms, terms[:, ::-1]))
    return any(_matches(sample, elements, sums) for sums in replays)


def _is_scattered(sample: Sample, fit: Fit) -> bool:
    """Narrow sums touch many elements, and none far more than the rest."""
    worst = fit.gaps.max()
    if fit.off.mean() >= _WIDESPREAD:
        return bool(worst <= _OUTLIER * max(rms(fit.gaps[fit.off]), fit.noise))
    # They touch few where most partial sums fit anyway, as integers do, or where only a few errors
    # tip the last rounding. Then they move none by more than a step or two.
    return bool(worst <= max(4 * sample.format.unit_roundoff, _OUTLIER / 2 * fit.noise))


def _is_unrelated(sample: Sample) -> bool:
    """Sums that climb all end close together, so a misplaced one is only a little off.

    But a narrow sum still rises and falls with the truth, if that varies by more than the steps
    of many merges can flatten.
    """
    if sample.wanders or sample.distinct < MIN_FOR_STATISTICS:
        return False
    size = np.median(sample.scale)
    truth, result = (each / size - np.mean(each / size) for each in (sample.truth, sample.result))
    if rms(truth) < _FLATTENED * sample.format.unit_roundoff:
        return False
    return sample.surely_above(truth * (truth / 2 - result), 0, sigmas=4)


def _narrow_levels(sample: Sample, fit: Fit) -> list[float]:
    """The most noise that each narrower format could cause, given how the errors look."""
    k, enough = sample.wide.k, sample.distinct >= MIN_FOR_STATISTICS
    # A result that was scaled, or lacks a part, errs in step with its partial sums.
    patterned = enough and rms(fit.residuals) < 0.6 * rms(fit.errors)
    levels = []
    if sample.format == FP64:
        levels.append(FP32.unit_roundoff * (4 + math.sqrt(k)))
    for format in (FP16, BF16):
        # Partial sums are rounded once each. A running total is rounded at every step, and then
        # the result fits its format.
        running = np.array_equal(round_to(sample.result, format), sample.result)
        units = 1 + 0.6 * math.sqrt(k if running else 1)
        if running and not sample.wanders:  # like steps are rounded alike, which makes a pattern
            units = min(k, _MOST_SLICES) / 4 + (0 if patterned else units)
        elif patterned:
            continue
        if format == sample.format:  # subnormals keep fewer bits
            units *= rms(np.maximum(format.smallest_normal / sample.scale[fit.gaps > 0], 1))
        levels.append(
            min(units * format.unit_roundoff, _LARGEST_LOSS if enough else _LARGEST_LOSS_OF_FEW)
        )
    return levels


def _replays_in_16_bits(sample: Sample, fit: Fit) -> bool:
    """Such a sum stalls once its terms are under half a step, and can end up far too low."""
    elements = np.argsort(fit.gaps)[-_REPLAYED:]
    terms = sample.terms(elements)
    for step in _STEPS:
        steps = np.add.reduceat(terms, np.arange(0, sample.wide.k, step), axis=1)
        for narrow in (np.float16, ml_dtypes.bfloat16):
            if _matches(sample, elements, np.add.accumulate(steps.astype(narrow), 1)[:, -1]):
                return True
    return False


def _matches(sample: Sample, elements: NDArray[np.intp], sums: Array) -> bool:
    """Whether these sums leave little of those elements' errors, the worst one's included."""
    replayed = sums.astype(float) * sample.wide.alpha + sample.addend[elements]
    result, scale = sample.result[elements], sample.scale[elements]
    left = np.abs(result - round_to(replayed, sample.format)) / scale
    errors = np.abs(result - sample.truth[elements]) / scale
    return bool(np.median(left) < np.median(errors) / 4 and left[-1] < errors[-1] / 2)

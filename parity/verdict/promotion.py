"""The rows for FP8 sums, replayed by our kernel's twin.

A tensor core may keep only 14 bits of an FP8 sum. To *promote* is to move that sum into an fp32
total and start again from zero. In *fast accumulation* it is promoted seldom or never.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.core.arch import ARCHS, TensorCore
from parity.core.formats import FP32
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.core.plan import Plan, slice_widths
from parity.kernel import twin
from parity.numerics.product import Product
from parity.verdict.fit import Fit
from parity.verdict.models import Replay, Summation
from parity.verdict.sample import Array, Sample

_CORES = ARCHS["sm90"].tensor_core, ARCHS["sm89"].tensor_core  # those that keep 14 bits
_SLICES, _GRAINS = range(2, 33), (32, 64, 128, 256)  # a slice starts from zero, as a run does
_INTERVALS = (256, 512, 1024, 2048, 4096)  # between the promotions of a kernel that makes few
_SEARCHED = 64  # elements, which choose among the lengths of run


def promotion_rows(sample: Sample, fit: Fit) -> Iterator[Summation]:
    usual = sample.product.arithmetic.promotion
    if not (usual and sample.k):
        return
    promoted = _errors(sample, usual, _CORES[0])
    yield Summation(replay=Replay(*[promoted] * 3))
    for core, run in ((_CORES[0], usual // 2), (_CORES[0], usual // 4), (_CORES[1], usual)):
        errors = _errors(sample, run, core)
        yield Summation(choices=1, replay=Replay(*[errors] * 3))
    yield _of_this_size(sample, promoted, NO_DETAIL)

    longer = {*slice_widths(sample.k, _SLICES, _GRAINS), *_INTERVALS, sample.k}
    runs = sorted(each for each in longer if usual < each <= sample.k)
    if not runs or np.array_equal(fast := _errors(sample, sample.k, _CORES[0]), promoted):
        return  # each run ends where a scale changes, so none can be longer
    for core in _CORES:
        run = _nearest_run(sample, fit, runs[::-1], core)
        errors = _errors(sample, run, core)
        summed = "all of K" if run == sample.k else f"{run:,} values of k at a time"
        detail = Detail(Label.FAST_ACCUMULATION, f"the tensor core summed {summed}")
        choices = math.log(len(runs)) * (run < sample.k)
        yield Summation(detail=detail, usual=True, choices=choices, replay=Replay(*[errors] * 3))
    detail = Detail(
        Label.FAST_ACCUMULATION, "the errors are those of sums that are seldom promoted"
    )
    run = sample.k
    while run > usual:
        yield _of_this_size(
            sample, fast if run == sample.k else _errors(sample, run, _CORES[0]), detail
        )
        run = run // 3 // _GRAINS[0] * _GRAINS[0]


def _replayed(product: Product, run: int, core: TensorCore) -> np.ndarray:
    bare = replace(product, c=None, activation="", out_dtype=FP32)
    return twin.gemm(bare, Plan(promote=run), core).double().flatten().numpy()


def _errors(sample: Sample, run: int, core: TensorCore) -> Array:
    errors: Array = _replayed(sample.product, run, core)[sample.kept] - sample.sums
    return errors


def _nearest_run(sample: Sample, fit: Fit, runs: list[int], core: TensorCore) -> int:
    _, m, n = sample.product.shape
    matrix, row = divmod(int(sample.rows[np.argmax(np.abs(fit.gaps))]), m)
    count = -(-_SEARCHED // n)
    row = max(min(row, m - count), 0)
    rows = slice(row, row + count)
    few = sample.product.select((slice(matrix, matrix + 1), rows, slice(None)))
    places = sample.kept - (matrix * m + row) * n
    chosen = (places >= 0) & (places < math.prod(few.shape))
    low, high = (end[chosen] for end in fit.test.reading(fit.model))

    def distance(run: int) -> float:
        sums = _replayed(few, run, core)[places[chosen]]
        return float(np.abs((sums - sums.clip(low, high)) / sample.scale[chosen]).sum())

    return min(runs, key=distance)


def _of_this_size(sample: Sample, replayed: Array, detail: Detail) -> Summation:
    """For runs that end at other places. They shrink the sums as much, and scatter as much."""
    errors, sums, spread = map(sample.scaled, (replayed, sample.sums, sample.spread))
    shrunk = sums * float(errors @ sums) / (float(sums @ sums) or 1)
    scatter = sample.rms((errors - shrunk) / spread) + sample.product.arithmetic.step_unit / 2
    size = 1.5 * scatter * spread
    bias = np.array([errors, shrunk]), 2 * np.maximum(np.abs(errors), np.abs(shrunk)) + size
    return Summation(detail=detail, usual=True, choices=2, size=size, least=0.1, bias=bias)

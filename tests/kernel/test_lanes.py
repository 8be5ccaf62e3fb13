"""The twin's lanes against a plain spelling of docs/kernel.md, in exact arithmetic."""

import math
from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
import torch

from parity.core.arch import ARCHS
from parity.core.formats import BF16, FP16, FP32
from parity.core.plan import Plan
from parity.kernel import twin
from parity.kernel.planner import simplest
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.lowering import make_part

CORE = ARCHS["sm90"].tensor_core
ZERO = np.float32(0)


def fused(a, b, c):
    exact = Fraction(a) * Fraction(b) + Fraction(float(c))
    near = np.float32(float(exact))
    around = [near, np.nextafter(near, np.float32(np.inf)), np.nextafter(near, np.float32(-np.inf))]
    return min(around, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.uint32) & 1))


def chain(sums):
    return sum(sums, ZERO)


def halved(sums, kept=1):
    while len(sums) > kept:
        half = 2 ** math.ceil(math.log2(len(sums))) // 2
        sums = [chain(sums[i::half]) for i in range(half)]
    return sums


def pieces(items, size):
    return [items[i : i + size] for i in range(0, len(items), size)] if size else [items]


def dealt(items, size, hands):
    return [[x for piece in pieces(items, size)[i::hands] for x in piece] for i in range(hands)]


def slice_sum(terms, plan):
    sums = [
        chain(reduce(lambda c, ab: fused(*ab, c), part, ZERO) for part in pieces(own, plan.chunk))
        for own in dealt(terms, plan.run, plan.lanes)
    ]
    if plan.fold == "dot":
        sums = [chain(own) for own in pieces(sums, plan.lanes // 128)]
    return chain(sums) if plan.fold in ("chain", "paired") else halved(sums)[0]


def whole_sum(terms, plan):
    slices = dealt(terms, plan.width, plan.dealt) if plan.dealt else pieces(terms, plan.width)
    sums = [slice_sum(each, plan) for each in slices]
    if plan.fold == "dot":
        warp = halved([chain(sums[i::128]) for i in range(128)], 32)
        sums = [chain(warp[i::4]) for i in range(4)]
    if plan.fold == "paired":
        half = math.ceil(len(sums) / 2)
        sums = [sums[-1], *(chain(sums[i:-1:half]) for i in range(half))]
    return chain(sums)


@pytest.mark.parametrize(
    ("plan", "k", "dtype"),
    [
        (Plan(lanes=1), 70, BF16),
        (Plan(lanes=8, fold="tree"), 203, FP32),
        (Plan(101, lanes=4, run=26, fold="tree"), 301, FP32),
        (Plan(lanes=4, run=64, fold="tree"), 601, FP16),
        (Plan(lanes=24, run=4, fold="tree"), 171, FP32),
        (Plan(8, dealt=7, lanes=1, fold="paired"), 259, FP32),
        (Plan(lanes=16, chunk=16), 700, FP32),
        (Plan(lanes=2, run=150, chunk=64), 299, FP32),
        (Plan(lanes=32, run=64, chunk=300, fold="tree"), 20, FP32),
        (Plan(128, dealt=5, lanes=128, fold="dot"), 1500, FP32),
        (Plan(256, dealt=2, lanes=256, fold="dot"), 1100, FP32),
        (Plan(4, dealt=150, lanes=128, fold="dot"), 700, FP32),
    ],
    ids=str,
)
def test_lanes_sum_in_the_documented_order(plan, k, dtype):
    product = make_part(Matmul(2, 2, k, dtype, FP32, inputs="wide"), 0, [[0], [0, 1], [0, 1]])
    rows, columns = product.a[0].tolist(), product.b[0].T.tolist()
    expected = [[whole_sum(list(zip(a, b, strict=True)), plan) for b in columns] for a in rows]
    for each in (plan, simplest(plan, product)):
        assert torch.equal(twin.gemm(product, each, CORE)[0], torch.tensor(expected))


@pytest.mark.parametrize("plan", [Plan(lanes=2, run=0), Plan(lanes=2**20), Plan(lanes=2, fold="x")])
def test_a_plan_that_native_code_cannot_follow_is_refused(plan):
    with pytest.raises(ValueError, match="limits"):
        twin.gemm(make_part(Matmul(1, 1, 8, FP32, FP32), 0, [[0], [0], [0]]), plan, CORE)

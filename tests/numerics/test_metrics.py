import math
from fractions import Fraction
from random import Random

import pytest
import torch
from exact import as_tensor, awkward, round_once

from parity.core.formats import BF16, FORMATS, FP16, FP32, FP64
from parity.numerics.metrics import measure, tensor_hash
from parity.numerics.tensors import bits

formats = pytest.mark.parametrize("format", FORMATS.values(), ids=str)


def place(value, format):
    """How many steps of the format a value lies from zero."""
    exponent = math.frexp(max(abs(value), format.smallest_normal))[1] - 1
    steps = abs(Fraction(value)) / Fraction(2) ** (exponent - format.precision + 1)
    steps += (exponent - format.min_exponent) << format.precision - 1
    return int(steps) * (-1 if value < 0 else 1)


def check(xs, ys, format, device):
    pairs = list(zip(xs.tolist(), ys.tolist(), strict=True))
    finite = [pair for pair in pairs if all(map(math.isfinite, pair))]
    differing = [(x, y) for x, y in pairs if repr(x) != repr(y)]
    ulps = sorted(abs(place(x, format) - place(y, format)) for x, y in finite) or [0]
    lengths = [ulp.bit_length() for ulp in ulps] if finite else []
    exact = [(Fraction(x), Fraction(y)) for x, y in finite]
    for against_reference in (True, False):
        got = measure(xs.to(device), ys.to(device), against_reference=against_reference)
        assert (got.compared, got.mismatched) == (len(pairs), len(differing))
        assert got.nonfinite == sum(not all(map(math.isfinite, pair)) for pair in differing)
        assert got.max_ulp == ulps[-1]
        assert got.p99_ulp == ulps[math.ceil(Fraction(99, 100) * len(ulps)) - 1]
        histogram = [lengths.count(n) for n in range(ulps[-1].bit_length() + 1)]
        assert got.ulp_histogram == " ".join(map(str, histogram))
        assert got.max_abs == round_once(max((abs(x - y) for x, y in exact), default=0), FP64)
        scales = [abs(y) if against_reference else max(abs(x), abs(y)) for x, y in exact]
        ratios = [abs(x - y) / scale for (x, y), scale in zip(exact, scales, strict=True) if scale]
        # The difference and the quotient are each rounded to fp64.
        expected = round_once(max(ratios, default=0), FP64)
        assert got.max_rel == pytest.approx(expected, rel=2**-51, abs=0)


@formats
@pytest.mark.parametrize("size", [0, 1, 2, 99, 100, 101, 400])
def test_unrelated_values(device, format, size):
    random = Random(size)
    least = format.min_exponent - format.precision
    for exponents in ([0], range(least, least + 4), range(least, format.max_exponent + 1)):
        xs, ys = (awkward(random, [size], format, exponents, specials=0.2) for _ in "xy")
        check(xs, ys, format, device)


@formats
@pytest.mark.parametrize("reach", [1, 3, 1023, 1040, 2**11, 2**21, 2**45])
def test_near_values(device, format, reach):
    random = Random(reach)
    ys = awkward(random, [300], format, range(-3, 3))
    reach = min(reach, 2 ** (format.precision + 2))
    steps = torch.tensor([random.randint(-reach, reach) for _ in ys], dtype=bits(ys).dtype)
    check((bits(ys) + steps).view(ys.dtype), ys, format, device)


@formats
def test_the_ends_of_the_range(device, format):
    ends = [0.0, format.smallest_subnormal, format.largest, math.inf, math.nan]
    ends += [-value for value in ends]
    for x in ends:
        for y in ends:
            check(as_tensor([x], format), as_tensor([y], format), format, device)


def test_the_percentile_is_exact_across_many_tasks(device):
    ulps = torch.randperm(200_000, generator=torch.Generator().manual_seed(0)).int() * 37
    ones = torch.ones(len(ulps))
    moved = (bits(ones) + ulps).view(torch.float32)
    got = measure(moved.to(device), ones.to(device), against_reference=True)
    assert (got.mismatched, got.p99_ulp, got.max_ulp) == (199_999, 197_999 * 37, 199_999 * 37)


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        (FP64, "h1c4ae9c01c78af06"),
        (FP32, "h08d4af97c855318a"),
        (FP16, "h9e6b8acae55ecedc"),
        (BF16, "hca78c617a476c72b"),
    ],
    ids=str,
)
def test_the_hash_is_pinned(device, format, expected):
    values = as_tensor([0.0, -0.0, 1.5, -math.inf, math.nan, 2**-20] * 20_000, format)
    assert tensor_hash(values.view(3, -1).to(device)) == expected


@formats
def test_the_hash_sees_bits_order_and_shape(device, format):
    values = as_tensor([0.0, 1.0, 2.0, 3.0], format).to(device)
    signed, nudged = values.clone(), values.clone()
    signed[0] = -0.0
    bits(nudged)[3] += 1
    others = [values, signed, nudged, values.flip(0), values.view(2, 2), values[:0], values[:1]]
    assert len({tensor_hash(each) for each in others}) == len(others)
    assert tensor_hash(values, signed) != tensor_hash(signed, values)


@formats
def test_the_hash_ignores_strides_and_kinds_of_nan(device, format):
    values = as_tensor([[1.0, math.nan], [3.0, 4.0]], format).to(device)
    other = values.T.contiguous().T
    bits(other)[0, 1] = -1
    assert tensor_hash(other) == tensor_hash(values)

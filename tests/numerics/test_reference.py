import math
from dataclasses import replace
from random import Random

import pytest
import torch
from exact import as_tensor, awkward, exact_product, same_bits
from torch.nn.functional import pad

from parity.core.choices import FAMILIES
from parity.core.formats import BF16, FP16, FP32, FP64
from parity.numerics import reference as module
from parity.numerics.operands import make_operands
from parity.numerics.product import Product
from parity.numerics.reference import reference
from parity.ops import to_product
from parity.ops.matmul.case import Matmul

PAIRS = [(FP64, FP64), (FP32, FP32), (FP16, FP16), (BF16, BF16), (FP16, FP32), (BF16, FP32)]
formats = pytest.mark.parametrize(("dtype", "out"), PAIRS, ids=str)
SCALARS = [1.0, 1.0, -1.0, 0.0, 0.5, 0.1, -1 / 3, 1 + 2**-52, 1e-300, 1e300, 5e-324, 2.0**-140]


def on(device, product):
    c = None if product.c is None else product.c.to(device)
    return replace(product, a=product.a.to(device), b=product.b.to(device), c=c)


def random_product(random, dtype, out, kind):
    batch, m, n, k = (random.randint(1, most) for most in (2, 4, 4, 9))
    low, high, p = dtype.min_exponent - dtype.precision, dtype.max_exponent, out.precision
    exponents = {
        "ties": [0, 0, -p // 2, -(p // 2), -min(p, -low - 1), low + 1],
        "underflow": range(low // 2 - 2, low // 2 + dtype.precision),
        "subnormal": [0, 1, -1, *range(low, low + 6)],
        "overflow": [high // 2, high // 2 + 1, high // 2 - 1],
    }.get(kind, range(low, high + 1))
    specials = 0.1 * (kind == "specials")
    a = awkward(random, (batch, m, k), dtype, exponents, specials)
    b = awkward(random, (batch, k, n), dtype, exponents, specials)
    if kind == "cancelling":  # all but one term, in a shuffled order
        order = random.sample(range(2 * k - 1), 2 * k - 1)
        a, b = torch.cat([a, -a[:, :, 1:]], 2)[:, :, order], torch.cat([b, b[:, 1:]], 1)[:, order]
    product = Product(a, b, out)
    if random.random() < 0.5:
        return product
    product = replace(product, alpha=random.choice(SCALARS), beta=random.choice(SCALARS))
    if random.random() < 0.3:  # the addend leaves only the product's own rounding error
        return replace(product, c=-exact_product(product), beta=1.0)
    return replace(product, c=awkward(random, (batch, m, n), out, exponents, specials))


@formats
@pytest.mark.parametrize(
    "kind", ["ties", "underflow", "subnormal", "overflow", "wide", "cancelling", "specials"]
)
def test_equals_fractions(device, dtype, out, kind):
    random = Random(f"{dtype} {out} {kind}")
    for _ in range(40):
        product = random_product(random, dtype, out, kind)
        assert same_bits(reference(on(device, product)), exact_product(product)), product


@formats
@pytest.mark.parametrize("family", FAMILIES)
def test_equals_fractions_on_every_family(device, dtype, out, family):
    case = Matmul(4, 3, 130, dtype, out, "addmm", inputs=family, addend=(3,), alpha=0.1, beta=-0.3)
    product = to_product(case, make_operands(case, 0, device))
    for each in (product, Product(product.a, product.b, out)):
        assert same_bits(reference(each), exact_product(each))


@pytest.mark.parametrize("limits", [(1, 1), (4, 20), (7, 1000), (70, 1000), (1000, 30)], ids=str)
@pytest.mark.parametrize("format", [FP64, BF16], ids=str)
def test_blocks_cover_the_output(device, monkeypatch, format, limits):
    monkeypatch.setitem(module.BLOCK_LIMITS, device, limits)
    a, b, c = (awkward(Random(0), (3, *s), format, range(4)) for s in [(6, 5), (6, 7), (1, 7)])
    product = on(device, Product(a.mT, b, format, c.expand(3, 5, 7), 0.1, 0.3))
    blocks = []
    assert same_bits(reference(product, blocks.append), exact_product(product))
    assert len(blocks) > 1


@pytest.mark.parametrize("strips", [1, 31, 150])  # 64, 13 and 3 elements long, of 67 rows
@pytest.mark.parametrize("zeros", [0, 512])  # a warp shares a long sum
def test_strips_cover_the_output(device, monkeypatch, strips, zeros):
    monkeypatch.setitem(module.STRIP_LIMITS, device, (strips, 64))
    random = Random(strips)
    # Sums of three terms often tie, which leaves some elements open.
    a, b, c = (awkward(random, (2, m, 3), BF16, [0, -4], 0.01) for m in (67, 3, 67))
    a[:, 63] = 0  # as does a sum of zero beside alpha: here in a strip's last bit
    for product in (Product(a, b, BF16), Product(a, b, BF16, c * (a[..., :1] != 0), 0.5, 2.0)):
        longer = replace(product, a=pad(a, (zeros, 0)), b=pad(b, (0, 0, zeros, 0)))
        assert same_bits(reference(on(device, longer)), exact_product(product))


@formats
@pytest.mark.parametrize("shape", [(2, 3, 4, 0), (0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5)], ids=str)
def test_a_size_may_be_zero(device, dtype, out, shape):
    batch, m, n, k = shape
    a, b = (awkward(Random(0), (batch, *s), dtype, [0]) for s in [(m, k), (k, n)])
    c = awkward(Random(0), (batch, m, n), out, [0])
    for product in (Product(a, b, out), Product(a, b, out, c, -2.0, 0.3)):
        assert same_bits(reference(on(device, product)), exact_product(product))


def dot(terms, format, device):
    a = as_tensor(terms, format).view(1, 1, -1).to(device)
    return Product(a, torch.ones_like(a).mT, format)


def test_the_estimate_decides_only_what_it_can(device, monkeypatch):
    # A falsified estimate shows in just the elements that went no further.
    bmm = torch.bmm
    monkeypatch.setattr(torch, "bmm", lambda a, b: 2 * bmm(a, b))
    assert reference(dot([1, 2], FP32, device)).item() == 6
    assert reference(dot([1, 2**-24, 2**-70], FP32, device)).item() == 1 + 2**-23


def test_the_compensated_sum_decides_only_what_it_can(device):
    def unrounded(terms):
        blocks = []
        reference(dot(terms, FP32, device), blocks.append)
        return blocks[0].value.item()

    # Plain fp64 would lose the 1. Two doubles keep it.
    assert unrounded([2**100, 1, 2**-30, -(2**100)]) == 1 + 2**-30
    # These lose the 2^-30, which shows that they decided.
    assert unrounded([2**100, 2**24, 2**-30, -(2**100), -(2**24), 2**10]) == 2**10
    # Here they lose everything, so only the long accumulator can tell.
    assert unrounded([2**100, 1, 2**-100, -(2**100), -1]) == 2**-100


@pytest.mark.parametrize("format", [FP64, FP32, BF16], ids=str)
def test_a_far_smaller_term_breaks_a_tie(device, format):
    half, tiny = format.unit_roundoff, format.smallest_subnormal
    for terms, expected in [
        ([1, half], 1),
        ([1, half, tiny], 1 + 2 * half),
        ([1 + 2 * half, half], 1 + 4 * half),
        ([1 + 2 * half, half, -tiny], 1 + 2 * half),
        ([format.largest, 2.0**format.max_exponent * half], math.inf),
        ([format.largest, 2.0**format.max_exponent * half, -tiny], format.largest),
    ]:
        assert reference(dot(terms, format, device)).item() == expected


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_gives_the_same_bits(dtype, out, family):
    case = Matmul(
        70, 45, 1000, dtype, out, "addmm", inputs=family, addend=(45,), alpha=0.1, beta=3.0
    )
    product = to_product(case, make_operands(case, 0, "cpu"))
    for each in (product, Product(product.a, product.b, out)):
        assert same_bits(reference(on("cuda", each)), reference(each))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "out"), PAIRS[1:], ids=str)
@pytest.mark.parametrize("shape", [(4096, 4096, 2), (1111, 999, 520)], ids=str)
def test_a_gpu_gives_the_same_bits_in_large_blocks(dtype, out, shape):
    case = Matmul(*shape, dtype, out)
    product = to_product(case, make_operands(case, 0, "cpu"))
    assert same_bits(reference(on("cuda", product)), reference(product))

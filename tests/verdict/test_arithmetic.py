"""Honest arithmetic gets its own name, and faults of the same size get no such excuse."""

from random import Random

import pytest
import torch
from trials.data import Trial, make_product
from trials.faults import running_total

from parity.core.arch import ARCHS
from parity.core.formats import BF16, FP16, FP32, FP64
from parity.core.plan import Plan
from parity.kernel import twin
from parity.numerics.operands import make_operands
from parity.ops import parse_case, to_product


def made(m, n, k, format, **epilogue):
    return make_product(Random(k), (1, m, n, k), (format, format), **epilogue)[1]


def said(product, result, device):
    return str(Trial("", "", product, result).judge(device).detail)


def with_stochastic_rounding(product):
    exact = product.a.double() @ product.b.double()
    step = 2 ** (exact.abs().log2().floor() + 1 - product.dtype.precision)
    chance = torch.rand(exact.shape, generator=torch.Generator().manual_seed(0))
    return ((exact / step + chance).floor() * step).to(product.a.dtype)


def in_two_passes(product):
    a, high = product.a.bfloat16().float(), product.b.bfloat16().float()
    return a @ high + a @ (product.b - high).bfloat16().float()


def with_rounded_products(product):
    terms = product.a[..., None] * product.b[:, None]
    return terms.float().sum(2).to(product.a.dtype)


def merged_as_a_tree(product, levels=3):
    def halves(a, b, level):
        if not level:
            return (a.float() @ b.float()).to(a.dtype)
        return sum(halves(*x, level - 1) for x in zip(a.chunk(2, 2), b.chunk(2, 1), strict=True))

    return halves(product.a, product.b, levels)


@pytest.mark.parametrize("k", [64, 512, 4096])
@pytest.mark.parametrize(
    ("compute", "format", "name"),
    [
        (with_stochastic_rounding, BF16, "stochastic rounding: "),
        (with_stochastic_rounding, FP16, "stochastic rounding: "),
        (in_two_passes, FP32, "bf16 passes: two of them stood in for fp32, and A kept 8 bits"),
        (lambda p: p.a @ p.b.bfloat16().float(), FP32, "bf16 operands: B alone kept 8 bits"),
        (with_rounded_products, BF16, "rounded products: each was rounded to bf16"),
        (merged_as_a_tree, BF16, "narrow sums: the errors are those of partial sums in bf16"),
        (
            lambda p: running_total(p, 16, torch.float16),
            FP16,
            "narrow sums: the accumulator was fp16, rounded every 16 terms",
        ),
    ],
)
def test_a_loss_has_its_true_name(device, compute, format, name, k):
    product = made(48, 40, k, format)
    assert said(product, compute(product), device).startswith(name)


@pytest.mark.parametrize(("format", "bias"), [(FP32, 0.01), (FP16, 0.03)], ids=str)
@pytest.mark.parametrize("n", [64, 2048])
@pytest.mark.parametrize("line", [(..., -1), (0, 5)], ids=["column", "row"])
def test_one_line_that_errs_more_than_the_rest_is_wrong(device, line, n, format, bias):
    """Truncation could err as much, but would do so in every line."""
    _, product = make_product(Random(0), (1, 32, n, 4096), (format, FP32), addend=(32, n))
    product.c.fill_(bias)
    result = product.a.float() @ product.b.float() + product.c
    assert not said(product, result, device)
    result[line] -= bias
    assert Trial("", "", product, result).judge(device).verdict == "wrong"


@pytest.mark.parametrize("format", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    "spoil",
    [
        lambda sums, step: sums + step / 4,
        lambda sums, step: sums + 2 * step,
        lambda sums, step: sums + step * torch.linspace(-1, 1, sums.shape[2]),
        lambda sums, step: (sums / (4 * step)).round() * (4 * step),
    ],
    ids=["a small shift", "a shift", "a stray bias", "a fixed grid"],
)
def test_errors_of_a_merges_size_are_wrong_if_they_lack_its_pattern(device, spoil, format):
    product = made(48, 40, 1000, format)
    result = spoil(product.a.float() @ product.b.float(), 64 * format.unit_roundoff)
    assert Trial("", "", product, result.to(product.a.dtype)).judge(device).verdict == "wrong"


@pytest.mark.parametrize("k", [8, 1000, 20_000])
def test_an_fp64_call_that_ran_in_fp32_is_reduced(device, k):
    product = made(48, 40, k, FP64)
    result = (product.a.float() @ product.b.float()).double()
    assert Trial("", "", product, result).judge(device).verdict == "reduced"


def test_the_root_of_alpha_may_scale_each_operand(device):
    product = made(48, 40, 1000, BF16, addend=(40,), alpha=0.09, beta=0.0)
    result = ((product.a * 0.3).float() @ (product.b * 0.3).float()).bfloat16()
    assert said(product, result, device).startswith("rounded twice")


@pytest.mark.parametrize("width", [0, 128, 192, 256])
def test_a_few_errors_past_one_deviation_accuse_nothing(device, width):
    case = parse_case("linear/32x768x768/fp32/nt/addend=768/activation=gelu")
    product = to_product(case, make_operands(case, 0, "cpu"))
    assert not said(product, twin.gemm(product, Plan(width), ARCHS["sm90"].tensor_core), device)

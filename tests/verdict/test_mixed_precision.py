"""A wide call, of which a part ran in 16 bits, and wrong addends that are small beside its sums."""

from dataclasses import replace
from random import Random

import pytest
import torch
from trials.data import Trial, make_product
from trials.healthy import torch_gemm
from trials.mixed import MIXTURES

from parity.core.formats import FP32, FP64


def made(k, format, inputs="normal", **epilogue):
    return make_product(Random(0), (1, 64, 64, k), (format, format), inputs, **epilogue)[1]


def judged(product, result, device):
    return Trial("", "", product, result).judge(device)


@pytest.mark.parametrize("mixture", MIXTURES)
@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("format", "alpha"), [(FP32, 1.0), (FP32, -1.7), (FP64, 0.1)], ids=str)
def test_a_part_in_16_bits_is_reduced_beside_an_addend(device, mixture, narrow, format, alpha):
    product = made(256, format, addend=(64,), alpha=alpha)
    assert judged(product, MIXTURES[mixture](product, narrow), device).verdict == "reduced"


def test_a_narrow_product_excuses_no_wrong_addend(device):
    product = made(256, FP32, addend=(64,))
    result = MIXTURES["product"](replace(product, c=product.c.roll(1, 2)), torch.bfloat16)
    assert judged(product, result, device).verdict == "wrong"


@pytest.mark.parametrize("format", [FP32, FP64], ids=str)
@pytest.mark.parametrize("alpha", [1.0, -1.0])
def test_zeros_do_not_pass_for_a_small_residual(device, format, alpha):
    product = made(256, format, addend=(64, 64), alpha=alpha)
    product = replace(product, c=product.c / 100 - alpha * product.a @ product.b)
    zeros = torch.zeros_like(product.c)
    assert judged(product, zeros, device).verdict == "wrong"


@pytest.mark.parametrize("k", [256, 2048, 8192])
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (torch.zeros_like, "dropped addend: the result lacks it"),
        (lambda c: 2 * c, "the addend is 2 times"),
        (lambda c: -c, "the addend is -1 times"),
        (lambda c: c.roll(1, 2), ""),
    ],
)
def test_a_wrong_addend_shows_beside_a_long_sum_that_climbs(device, k, change, said):
    product = made(k, FP32, "positive", addend=(64,), beta=0.125)
    assert judged(product, torch_gemm(product), device).verdict == "rounding"
    judgement = judged(product, torch_gemm(replace(product, c=change(product.c))), device)
    assert judgement.verdict == "wrong" and said in str(judgement.detail)

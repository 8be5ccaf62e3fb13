"""Where sums cancel, rounding's worst case exceeds the result. A gross error must still show."""

import math
from dataclasses import replace
from random import Random

import pytest
from trials.data import Trial, make_product
from trials.gross import gross_trial, noise, typical
from trials.healthy import ORDERS, finish, healthy_trial, simulate, split, torch_gemm
from trials.merges import merged, slice_sums
from trials.residuals import RESIDUALS, faulty_residual, residual_product

from parity.core.arch import ARCHS
from parity.core.formats import BF16, FP16, FP32
from parity.kernel import twin
from parity.numerics.product import Product
from parity.numerics.reference import reference
from parity.numerics.tensors import torch_dtype


def made(m, n, k, formats=(FP16, FP32), inputs="cancelling"):
    return make_product(Random(0), (1, m, n, k), formats, inputs)[1]


def verdict(product, result, device, probed=False):
    return Trial("", "", product, result).judge(device, probed).verdict


def on_a_tensor_core(product, arch="sm90", slices=1):
    return twin.gemm(product, split(product.k, slices), ARCHS[arch].tensor_core)


@pytest.mark.parametrize(
    ("number", "fault", "inputs"),
    [
        (89_003_424, "scaled", "all alike"),
        (89_007_001, "one element", "all alike"),
        (89_002_052, "relative noise", "all alike"),
        (92_047_794, "nothing written", "all alike"),
        (89_003_912, "lost run of k", "rank one"),
        (89_017_828, "4-bit operands", "rank one"),
        (89_000_233, "shifted", "centred arange"),
        (89_013_698, "one element", "cancelling"),
        (89_006_103, "added noise", "cancelling"),
        (89_019_970, "scaled", "cancelling"),
        (89_008_063, "zeroed edge", "cancelling"),
        (89_055_985, "zeroed edge", "cancelling"),
        (89_048_978, "run lost in a tile", "cancelling"),
    ],
)
def test_a_gross_fault_is_wrong_though_it_is_small_beside_the_sums(device, number, fault, inputs):
    trial = gross_trial(number, dict.fromkeys(range(7)))
    assert trial.source == fault and inputs in trial.name
    assert trial.judge(device).verdict == "wrong"


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_no_order_is_wrong_though_it_errs_by_as_much_as_is_left(device, order, truncated):
    product = made(8, 16, 16_384)
    assert verdict(product, simulate(product, order, truncated=truncated), device) == "rounding"


def test_a_sorted_and_truncated_sum_is_replayed_where_it_is_the_only_one(device):
    trial = gross_trial(89_003_424, dict.fromkeys(range(7)))
    product = trial.product.select((slice(None), slice(8), slice(8)))
    result, truth = simulate(product, "by value", truncated=True), reference(product)
    assert (result - truth).abs().min() > typical(truth) / 4
    assert verdict(product, result, device) == "rounding"
    assert verdict(product, (result + truth) / 2, device) != "rounding"


@pytest.mark.parametrize("arch", ["sm70", "sm80", "sm90"])
@pytest.mark.parametrize("rows", [1, 8, 15])
def test_some_tiles_may_split_k_where_the_sums_cancel(device, arch, rows):
    product = made(16, 16, 32_768)
    result = on_a_tensor_core(product, arch, slices=64)
    result[:, :rows] = on_a_tensor_core(product, arch)[:, :rows]
    truth = reference(product)
    assert (result - truth).abs().max() > typical(truth) / 20
    assert verdict(product, result, device) == "rounding"


@pytest.mark.parametrize("gemm", [torch_gemm, on_a_tensor_core])
def test_noise_of_a_tenth_is_wrong_beside_any_bias(device, gemm):
    product = made(32, 32, 16_384)
    result = gemm(product)
    noisy = result + noise(Random(0), result) * typical(result) / 10
    assert [verdict(product, each, device) for each in (result, noisy)] == ["rounding", "wrong"]


def test_where_sums_are_alike_a_gross_merge_needs_a_replay_or_the_probe(device):
    product = made(32, 8, 2200, (BF16, BF16), "centred arange")
    parts = [part.bfloat16() for part in slice_sums(product, 15)]
    in_order, shuffled = merged(product, parts), merged(product, Random(0).sample(parts, 15))
    assert verdict(product, in_order, device) == "reduced"
    assert verdict(product, shuffled, device) == "wrong"
    assert verdict(product, shuffled, device, probed=True) == "reduced"


def test_a_sorted_sum_excuses_no_single_tile(device):
    product = made(32, 32, 14_306, (BF16, BF16))
    result = torch_gemm(product)
    result[:, :8, :8] = simulate(product, "by value", truncated=True)[:, :8, :8]
    assert verdict(product, result, device) == "wrong"


@pytest.mark.parametrize("number", [95_000_709, 95_004_457, 86_011_575, 86_013_998])
def test_the_bias_of_a_few_long_sums_is_no_lost_run(device, number):
    assert healthy_trial(number).judge(device).verdict == "rounding"


def test_terms_that_oppose_a_sum_may_push_it_outward(device):
    trial = healthy_trial(88_008_259)
    assert trial.source == "twin sm70" and "centred arange" in trial.name
    assert trial.judge(device).verdict == "rounding"


@pytest.mark.parametrize("filling", [math.nan, math.inf])
def test_slices_in_fp16_do_not_overflow_everywhere_by_chance(device, filling):
    product = made(16, 16, 500, (FP16, FP16), "huge")
    truth = reference(product)
    assert verdict(product, truth.masked_fill(truth.isfinite(), filling), device) == "wrong"


@pytest.mark.parametrize("lanes", [1, 500])
def test_a_sum_that_takes_one_sign_first_does_overflow_everywhere(device, lanes):
    product = made(16, 16, 500, (FP32, FP32), "huge")
    result = simulate(product, "by value", lanes)
    assert not result.isfinite().any()
    assert verdict(product, result, device) == "rounding"


@pytest.mark.parametrize("number", range(3 * len(RESIDUALS)))
def test_a_residual_from_pytorch_is_healthy(device, number):
    _, product = residual_product(number)
    assert verdict(product, torch_gemm(product), device) in ("exact", "rounding")


@pytest.mark.parametrize(
    ("number", "fault", "kind"),
    [
        (608, "one element", "least squares"),
        (793, "scaled", "null space"),
        (787, "negated", "null space"),
        (630, "relative noise", "centred row sums"),
        (95_000_844, "one element", "centred row sums"),
        (95_000_886, "swapped lines", "centred row sums"),
        (286, "zeroed edge", "solved system"),
        (190, "relative noise", "solved system"),
        (89, "zeroed edge", "orthonormal"),
        (533, "negated", "orthonormal"),
    ],
)
def test_no_allowance_for_the_terms_excuses_a_fault_in_what_is_left(device, number, fault, kind):
    trial = faulty_residual(number)
    assert trial.source == fault and kind in trial.name
    assert trial.judge(device).verdict == "wrong"


@pytest.mark.parametrize("format", [BF16, FP16], ids=str)
def test_a_residual_may_be_rounded_twice_though_little_of_it_is_then_left(device, format):
    wide = made(16, 16, 512, (FP32, FP32), "normal")
    a, b, c = (each.to(torch_dtype(format)) for each in (wide.a, wide.b, -wide.a @ wide.b))
    product = Product(a, b, format, c=c, beta=1.0)
    result = finish(product, torch_gemm(replace(product, c=None)))
    truth = reference(product)
    assert typical(result - truth) > typical(truth) / 4
    assert Trial("", "", product, result).judge(device).detail.label == "rounded twice"


@pytest.mark.parametrize("order", ["falling k", "smallest first", "largest first"])
def test_a_truncated_sum_in_another_order_is_replayed(device, order):
    _, product = residual_product(283)
    assert verdict(product, simulate(product, order, truncated=True), device) == "rounding"


@pytest.mark.parametrize("axis", [1, 2])
def test_a_shifted_output_is_not_said_to_lack_terms(device, axis):
    product = made(32, 32, 300, (FP32, FP32), "normal")
    shifted = Trial("", "", product, torch_gemm(product).roll(1, axis))
    assert shifted.judge(device).detail.label == "large errors"

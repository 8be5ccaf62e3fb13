"""Where sums cancel, rounding's worst case exceeds the result. A gross error must still show."""

import math
from dataclasses import replace
from random import Random

import pytest
import torch
from trials.data import Trial, make_product
from trials.gross import EDITS, noise, planted, typical
from trials.healthy import ORDERS, finish, simulate, split, torch_gemm
from trials.merges import merged, slice_sums
from trials.residuals import RESIDUALS, residual_of

from parity.core.arch import ARCHS
from parity.core.formats import BF16, FP16, FP32
from parity.core.plan import Plan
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
    ("fault", "inputs", "shape", "formats"),
    [
        ("scaled", "all alike", (100, 100, 13_336), (FP16, FP16)),
        ("one element", "all alike", (16, 24, 16_384), (BF16, BF16)),
        ("relative noise", "all alike", (64, 100, 231), (BF16, BF16)),
        ("nothing written", "all alike", (16, 16, 4096), (FP32, FP32)),
        ("stale tile", "all alike", (64, 100, 1422), (BF16, BF16)),
        ("lost run of k", "rank one", (64, 24, 12_781), (FP16, FP32)),
        ("4-bit operands", "rank one", (64, 64, 5693), (BF16, BF16)),
        ("4-bit operands", "attention sink", (64, 64, 351), (BF16, BF16)),
        ("4-bit operands", "one hot", (16, 64, 4278), (BF16, BF16)),
        ("shifted", "centred arange", (100, 16, 1538), (BF16, BF16)),
        ("added noise", "waves", (32, 32, 337), (BF16, BF16)),
        ("one element", "cancelling", (24, 64, 16_384), (BF16, FP32)),
        ("added noise", "cancelling", (64, 64, 101), (BF16, BF16)),
        ("added noise", "cancelling", (64, 64, 966), (FP16, FP16)),
        ("added noise", "cancelling", (16, 32, 8558), (BF16, BF16)),
        ("relative noise", "cancelling", (100, 64, 8192), (BF16, BF16)),
        ("scaled", "cancelling", (16, 16, 13_780), (FP16, FP16)),
        ("swapped lines", "cancelling", (32, 32, 8086), (FP16, FP16)),
        ("zeroed edge", "cancelling", (64, 64, 9158), (FP16, FP16)),
        ("zeroed edge", "cancelling", (100, 100, 16_384), (FP16, FP32)),
        ("run lost in a tile", "cancelling", (24, 16, 16_384), (BF16, BF16)),
    ],
    ids=str,
)
def test_a_gross_fault_is_wrong_though_it_is_small_beside_the_sums(
    device, fault, inputs, shape, formats
):
    product = made(*shape, formats, inputs)
    assert verdict(product, planted(fault, product), device) == "wrong"


@pytest.mark.parametrize("truncated", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_no_order_is_wrong_though_it_errs_by_as_much_as_is_left(device, order, truncated):
    product = made(8, 16, 16_384)
    assert verdict(product, simulate(product, order, truncated=truncated), device) == "rounding"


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


@pytest.mark.parametrize("probed", [False, True])
def test_a_gross_merge_is_reduced_in_any_order_but_noise_of_its_size_is_not(device, probed):
    product = made(32, 8, 2200, (BF16, BF16), "centred arange")
    parts = [part.bfloat16() for part in slice_sums(product, 15)]
    in_order, shuffled = merged(product, parts), merged(product, Random(0).sample(parts, 15))
    assert verdict(product, in_order, device, probed) == "reduced"
    assert verdict(product, shuffled, device, probed) == "reduced"
    truth = reference(product)
    noisy = (truth + noise(Random(0), truth) * typical(shuffled - truth)).bfloat16()
    assert verdict(product, noisy, device) == "wrong"


@pytest.mark.parametrize("arch", ["sm80", "sm90"])
@pytest.mark.parametrize(
    ("shape", "slices"),
    [
        ((8, 2, 304), 2),
        ((8, 64, 216), 2),
        ((2, 64, 487), 2),
        ((64, 14, 1572), 2),
        ((64, 3, 1431), 4),
    ],
    ids=str,
)
def test_truncation_in_the_last_slice_of_a_merge_is_no_further_fault(device, arch, shape, slices):
    product = made(*shape, (FP16, FP16))
    plan = Plan(-(-product.k // (8 * slices)) * 8, "serial", lead=32)

    def detail(multiplied):
        result = twin.gemm(multiplied, plan, ARCHS[arch].tensor_core)
        return Trial("", "", product, result).judge(device).detail

    assert detail(product) == (
        "narrow sums",
        f"{slices} slices of K merged in fp16 give this result",
    )
    short = replace(product, a=product.a[..., :-1], b=product.b[:, :-1])
    assert detail(short).verdict == "wrong"


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(
    ("shape", "formats", "inputs", "lanes"),
    [
        ((8, 1, 65_536), (FP16, FP32), "centred arange", 1),
        ((4, 2, 28_111), (BF16, FP32), "centred arange", 1),
        ((3, 4, 14_955), (FP32, FP32), "arange", 2),
        ((2, 3, 11_103), (FP16, FP32), "arange", 1),
        ((2, 8, 15_053), (FP16, FP32), "waves", 1),
        ((4, 2, 32_768), (FP32, FP32), "cancelling", 2),
    ],
    ids=str,
)
def test_the_bias_of_a_few_long_sums_is_no_lost_run(device, shape, formats, inputs, lanes, order):
    product = made(*shape, formats, inputs)
    assert verdict(product, simulate(product, order, lanes, truncated=True), device) == "rounding"


@pytest.mark.parametrize("shape", [(64, 64, 64), (64, 96, 1000), (128, 128, 1024)], ids=str)
def test_a_bf16_result_may_have_been_merged_in_fp16(device, shape):
    product = made(*shape, (BF16, BF16), "normal")

    def judged(multiplied):
        first, second = (part.half() for part in slice_sums(multiplied, [product.k // 2]))
        return Trial("", "", product, (first + second).bfloat16()).judge(device).detail

    assert judged(product) == ("narrow sums", "2 slices of K merged in fp16 give this result")
    short = replace(product, a=product.a[..., :-1], b=product.b[:, :-1])
    assert judged(short).verdict == "wrong"


def test_terms_that_oppose_a_sum_may_push_it_outward(device):
    product = made(64, 3, 13_003, inputs="centred arange")
    assert verdict(product, on_a_tensor_core(product, "sm70"), device) == "rounding"


@pytest.mark.parametrize("lanes", [2, 8, 32])
def test_terms_that_alternate_may_climb_in_each_lane(device, lanes):
    product = made(16, 16, 16_384, (FP32, FP32), "nearly one")
    product.a[..., ::2] *= -1
    assert verdict(product, simulate(product, lanes=lanes), device) == "rounding"


@pytest.mark.parametrize("format", [FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize("filling", [math.nan, math.inf])
def test_sums_do_not_overflow_everywhere_by_chance(device, format, filling):
    product = made(16, 16, 500, (format, format), "huge")
    truth = reference(product)
    assert verdict(product, truth.masked_fill(truth.isfinite(), filling), device) == "wrong"


@pytest.mark.parametrize(("inputs", "k"), [("huge", 500), ("cancelling", 65_536)])
def test_evidence_is_weak_where_nan_or_zero_would_have_passed_too(device, inputs, k):
    product = made(2, 2, k, (FP32, FP32), inputs)
    assert Trial("", "", product, reference(product)).judge(device).evidence == "weak"


@pytest.mark.parametrize("formats", [(FP32, FP32), (FP16, FP16), (BF16, FP32)], ids=str)
@pytest.mark.parametrize("kind", RESIDUALS)
def test_a_residual_from_pytorch_is_healthy(device, kind, formats):
    _, product = residual_of(Random(0), kind, (1, 24, 32, 3000), formats)
    assert verdict(product, torch_gemm(product), device) in ("exact", "rounding")


@pytest.mark.parametrize(
    ("fault", "kind", "shape", "out"),
    [
        ("one element", "least squares", (16, 64, 2048), FP16),
        ("scaled", "null space", (16, 16, 1637), FP16),
        ("negated", "null space", (24, 16, 9834), FP16),
        ("relative noise", "centred row sums", (16, 32, 3383), FP32),
        ("one element", "centred row sums", (24, 16, 4096), FP32),
        ("swapped lines", "centred row sums", (16, 16, 10_735), FP16),
        ("zeroed edge", "solved system", (64, 64, 714), FP16),
        ("relative noise", "solved system", (16, 32, 256), FP16),
        ("zeroed edge", "orthonormal", (16, 16, 854), FP16),
        ("negated", "orthonormal", (32, 64, 8437), FP16),
    ],
    ids=str,
)
def test_no_allowance_for_the_terms_excuses_a_fault_in_what_is_left(
    device, fault, kind, shape, out
):
    _, product = residual_of(Random(0), kind, (1, *shape), (FP16, out))
    healthy = torch_gemm(product)
    result = EDITS[fault](Random(1), product, healthy[0].double()).to(healthy.dtype)[None]
    assert not result.equal(healthy)
    assert verdict(product, result, device) == "wrong"


@pytest.mark.parametrize("format", [BF16, FP16], ids=str)
def test_a_residual_may_be_rounded_twice_though_little_of_it_is_then_left(device, format):
    wide = made(16, 16, 512, (FP32, FP32), "normal")
    a, b, c = (each.to(torch_dtype(format)) for each in (wide.a, wide.b, -wide.a @ wide.b))
    product = Product(a, b, format, c=c, beta=1.0)
    result = finish(product, torch_gemm(replace(product, c=None)))
    truth = reference(product)
    assert typical(result - truth) > typical(truth) / 4
    assert Trial("", "", product, result).judge(device).detail.label == "rounded twice"


@pytest.mark.parametrize("order", ORDERS)
def test_a_truncated_residual_is_healthy(device, order):
    _, product = residual_of(Random(0), "null space", (1, 32, 16, 3391), (FP32, FP32))
    assert verdict(product, simulate(product, order, truncated=True), device) == "rounding"


@pytest.mark.parametrize("axis", [1, 2])
def test_a_shifted_output_is_not_said_to_lack_terms(device, axis):
    product = made(32, 32, 300, (FP32, FP32), "normal")
    shifted = Trial("", "", product, torch_gemm(product).roll(1, axis))
    assert shifted.judge(device).detail.label == "large errors"


@pytest.mark.parametrize("slices", [2, 4])
def test_a_few_tipped_elements_do_not_suggest_a_large_bias(device, slices):
    product = made(8, 100, 45_600, (BF16, BF16), "centred arange")
    assert verdict(product, on_a_tensor_core(product, slices=slices), device) == "rounding"


def test_zeros_that_flushing_could_give_are_weak_evidence(device):
    _, product = residual_of(Random(0), "null space", (1, 16, 24, 64), (FP16, FP16))
    product = replace(product, a=product.a.sign() / 2**10, b=product.b.sign() / 2**11)
    judgement = Trial("", "", product, torch.zeros_like(reference(product))).judge(device)
    assert (judgement.verdict, judgement.evidence) == ("reduced", "weak")

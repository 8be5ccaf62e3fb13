"""An excuse needs evidence, and a verdict that could not have seen a fault says so."""

from dataclasses import replace
from random import Random

import pytest
import torch
from trials.data import FORMATS, INPUTS, Trial, make_product
from trials.faults import NARROW_OUTPUTS, running_total
from trials.gross import EDITS, cut_to_bits, gross_trial, lost_term_trial, noise
from trials.healthy import finish, simulate, split
from trials.merges import CUTS, in_place, merge_trial, merged, slice_sums

from parity.core.arch import ARCHS
from parity.core.formats import BF16, FP16, FP32, FP64
from parity.core.plan import Plan
from parity.kernel import twin
from parity.numerics.product import Product
from parity.numerics.reference import reference
from parity.verdict.decision import judge

HOPPER = ARCHS["sm90"].tensor_core
in_16_bits = pytest.mark.parametrize("formats", NARROW_OUTPUTS, ids=lambda pair: str(pair[0]))


def made(m, n, k, formats=(FP32, FP32), inputs="normal", seed=0, **epilogue):
    return make_product(Random(seed), (1, m, n, k), formats, inputs, **epilogue)[1]


def judged(product, result, device, probed=False):
    return Trial("", "", product, result).judge(device, probed)


def outcome(product, result, device, probed=False):
    judgement = judged(product, result, device, probed)
    return judgement.verdict, judgement.detail.label


def without_tail(product, length):
    return reference(replace(product, a=product.a[..., :-length], b=product.b[:, :-length]))


def test_gross_faults_are_wrong_on_every_kind_of_data(device):
    for trial in map(gross_trial, range(len(INPUTS))):
        judgement = trial.judge(device)
        assert judgement.verdict == "wrong", (trial.source, trial.name, judgement.detail)
        assert judgement.place.region and judgement.place.error_map


@pytest.mark.parametrize("inputs", ["normal", "positive"])
@pytest.mark.parametrize("fault", EDITS)
def test_no_gross_fault_passes_for_narrow_sums(device, inputs, fault):
    product = made(32, 32, 1024, (BF16, BF16), inputs)
    result = EDITS[fault](Random(1), product, reference(product)[0].double()).bfloat16()[None]
    # On positive sums, four bits of the operands lose less than the output's own rounding.
    if (inputs, fault) != ("positive", "4-bit operands"):
        assert judged(product, result, device).verdict == "wrong"


def test_an_output_of_zeros_is_not_rounding_even_where_the_sums_cancel(device):
    product = made(24, 24, 16_000, (FP16, FP16), "cancelling")
    assert judged(product, torch.zeros_like(reference(product)), device).verdict == "wrong"


def test_a_shift_is_wrong_even_where_the_sums_cancel(device):
    product = made(32, 24, 8548, inputs="cancelling")
    assert judged(product, reference(product).roll(1, 2), device).verdict == "wrong"


def test_a_shift_within_truncations_worst_case_is_wrong(device):
    product = made(100, 100, 10_140, (FP16, FP32), "centred arange")
    assert judged(product, reference(product).roll(1, 2), device).verdict == "wrong"


@pytest.mark.parametrize("arch", ["sm70", "sm80", "sm90"])
def test_a_tensor_core_may_split_k_in_only_some_tiles(device, arch):
    product, core = made(16, 8, 11_737, (FP16, FP32), "nearly one"), ARCHS[arch].tensor_core
    result = twin.gemm(product, split(product.k, 64), core)
    result[:, :2] = twin.gemm(product, Plan(), core)[:, :2]
    assert judged(product, result, device).verdict == "rounding"


@pytest.mark.parametrize("factor", [-1, 0.9])
def test_a_common_factor_is_wrong_even_where_the_sums_cancel(device, factor):
    product = made(16, 16, 8192, inputs="cancelling")
    assert judged(product, simulate(product, truncated=True), device).verdict == "rounding"
    detail = judged(product, reference(product) * factor, device).detail
    assert detail.text == f"the product is {factor} times what it should be"


def test_a_zeroed_edge_is_not_truncation_even_where_the_sums_cancel(device):
    product = made(16, 16, 8048, (FP16, FP32), "cancelling")
    result = reference(product)
    result[:, -1] = 0
    assert judged(product, result, device).verdict == "wrong"


def test_a_lost_term_is_wrong_or_the_evidence_is_weak(device):
    for trial in map(lost_term_trial, range(2 * len(INPUTS))):
        judgement = trial.judge(device)
        assert judgement.verdict == "wrong" or judgement.evidence == "weak", trial.name


@pytest.mark.parametrize("formats", FORMATS, ids=lambda pair: "{}-{}".format(*pair))
def test_healthy_results_on_normal_inputs_are_not_weak(device, formats):
    for k in (1, 4096):
        product = made(16, 16, k, formats)
        assert judged(product, twin.gemm(product, Plan(), HOPPER), device).evidence == "statistical"


def test_only_the_probe_settles_what_the_output_cannot_show(device):
    product = made(16, 16, 2048, (BF16, BF16), "ones")
    exact = reference(product)
    assert torch.equal(exact, without_tail(product, 1))
    assert [each.evidence for each in judge(product, [exact] * 2, [False, True])] == [
        "weak",
        "probed",
    ]


@in_16_bits
@pytest.mark.parametrize(("side", "inputs"), [((1, 8), "normal"), ((32, 32), "positive")])
def test_a_short_lost_tail_is_named(device, formats, side, inputs):
    product = made(*side, 11_528, formats, inputs)
    detail = judged(product, without_tail(product, 8), device).detail
    assert str(detail) == "dropped terms: the sum lacks k from about 11520 to 11527"


def test_a_repeated_block_is_named(device):
    product = made(32, 32, 4096, (BF16, BF16))
    a, b = product.a.clone(), product.b
    a[..., 1024:1056] *= 2
    detail = judged(product, reference(Product(a, b, BF16)), device).detail
    assert str(detail) == "repeated terms: the sum counts k from about 1024 to 1055 twice"


def test_a_bound_counts_only_the_terms_that_are_not_zero(device):
    product = made(16, 16, 8192, inputs="one hot")
    assert judged(product, reference(product) * 1.00001, device).verdict == "wrong"


def test_a_loss_without_a_name_says_how_many_bits_it_kept(device):
    product = made(32, 32, 512)
    result = (cut_to_bits(product.a, 14) @ cut_to_bits(product.b, 14)).float()[None]
    detail = judged(product, result, device, probed=True).detail
    assert str(detail) == "large errors: about 15 bits were kept, and no known loss fits"


@pytest.mark.parametrize("k", [64, 4096])
def test_three_bf16_passes_are_named(device, k):
    product = made(32, 32, k)
    a, b = (each.bfloat16().float() for each in (product.a, product.b))
    a_low, b_low = (product.a - a).bfloat16().float(), (product.b - b).bfloat16().float()
    assert outcome(product, a @ b + a @ b_low + a_low @ b, device) == ("reduced", "bf16 passes")


@in_16_bits
@pytest.mark.parametrize("shape", [(8, 8, 64), (32, 32, 2048)], ids=str)
def test_a_narrowed_scalar_shows_in_a_16_bit_output(device, formats, shape):
    product = made(*shape, formats, addend=shape[:2], alpha=2.927, beta=0.3)
    alpha, beta = torch.tensor([2.927, 0.3]).to(product.a.dtype).tolist()
    narrowed = reference(replace(product, alpha=alpha, beta=beta))
    assert outcome(product, narrowed, device) == ("reduced", "narrowed scalar")
    unfused = finish(product, reference(replace(product, c=None, alpha=1.0)).float())
    assert outcome(product, unfused, device) == ("rounding", "rounded twice")


def test_a_narrow_accumulator_shows_in_25_outputs(device):
    product = made(5, 5, 60_000, (FP16, FP16))
    result = running_total(product, 16, torch.float16)
    assert outcome(product, result, device) == ("reduced", "narrow sums")


@pytest.mark.parametrize("format", [FP64, FP32], ids=str)
def test_a_whole_call_in_bf16_is_named(device, format):
    product = made(16, 16, 256, (format, format))
    result = (product.a.bfloat16().float() @ product.b.bfloat16().float()).bfloat16()
    assert outcome(product, result.to(product.a.dtype), device) == ("reduced", "bf16 operands")


@in_16_bits
@pytest.mark.parametrize("alpha", [1.0, -1.7])
def test_a_merge_shows_under_an_addend(device, formats, alpha):
    product = made(16, 16, 1024, formats, addend=(16,), alpha=alpha)
    for result in (
        in_place(product, 3),
        twin.gemm(product, split(1024, 4, merge="narrow"), HOPPER),
    ):
        assert outcome(product, result, device) == ("reduced", "narrow sums")


@pytest.mark.parametrize("cut", CUTS)
def test_merges_are_not_wrong_on_any_kind_of_data(device, cut):
    for number in range(len(INPUTS)):
        trial = merge_trial(number, cut, sides=(1, 3, 16))
        assert trial.judge(device).verdict != "wrong", trial.name


@pytest.mark.parametrize("seed", range(8))
def test_a_few_elements_tipped_by_a_merge_accuse_no_terms(device, seed):
    product = made(8, 8, 462, (BF16, BF16), "gradients", seed, addend=(8, 8), alpha=0.1, beta=0.3)
    assert judged(product, in_place(product, 15), device).verdict != "wrong"


@pytest.mark.parametrize("probed", [False, True])
@pytest.mark.parametrize("side", [4, 32])
def test_a_merge_that_is_cut_at_random_is_reduced(device, side, probed):
    product = made(side, side, 4096, (BF16, BF16))
    result = merged(product, slice_sums(product, sorted(Random(0).sample(range(1, 4096), 99))))
    assert outcome(product, result, device, probed) == ("reduced", "narrow sums")


def test_noise_of_a_merges_size_but_not_its_pattern_is_wrong(device):
    product = made(32, 32, 4096, (BF16, BF16))
    exact = reference(product)
    result = (exact.float() * (1 + 0.01 * noise(Random(0), exact))).bfloat16()
    assert judged(product, result, device, probed=True).verdict == "wrong"


def test_a_fault_is_not_excused_by_a_merge_around_it(device):
    product = made(64, 64, 4096, (BF16, BF16))
    result = twin.gemm(product, split(4096, 8, merge="serial"), HOPPER)
    result[:, :16, :16] = without_tail(product, 8)[:, :16, :16]
    assert judged(product, result, device).verdict == "wrong"


def test_an_infinity_is_narrow_sums_only_where_a_slice_overflows(device):
    product = made(4, 4, 4096, (FP16, FP16))
    product = replace(product, a=product.a * 8, b=product.b * 8)
    result = reference(product)
    result[0, 0, 0] = torch.inf
    assert outcome(product, result, device) == ("wrong", "NaN or infinity")
    product = made(4, 4, 4096, (FP16, FP16), "cancelling")
    product = replace(product, a=product.a * 16, b=product.b * 16)
    result = twin.gemm(product, split(4096, 2, merge="narrow"), HOPPER)
    assert outcome(product, result, device) == ("reduced", "narrow sums")


@pytest.mark.parametrize("shape", [(2, 1, 797), (2, 2, 3786)], ids=str)
def test_a_tiny_output_is_weak_if_some_of_it_would_hide_a_lost_term(device, shape):
    """On the diagonal of a Gram matrix, the output's step hides a term."""
    product = made(*shape, (BF16, BF16), "gram")
    assert judged(product, reference(product), device).evidence == "weak"

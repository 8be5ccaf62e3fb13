import math
from dataclasses import replace
from random import Random

import pytest
import torch
from trials.data import FORMATS, INPUTS, Trial, make_product
from trials.faults import FAULTS, NARROW_OUTPUTS, faulty_trial
from trials.healthy import finish, healthy_trial, simulate, split, torch_gemm

from parity.core.arch import ARCHS
from parity.core.formats import BF16, FP16, FP32, FP64
from parity.core.plan import TF32_ROUNDINGS, Plan
from parity.kernel import twin
from parity.numerics import reference as blocks
from parity.numerics.product import Product
from parity.numerics.reference import reference
from parity.numerics.tensors import cut_to_tf32
from parity.verdict import decision as verdict

HOPPER = ARCHS["sm90"].tensor_core
HEALTHY = ("exact", "rounding")
every_format = pytest.mark.parametrize("formats", FORMATS, ids=lambda pair: "{}-{}".format(*pair))


def made(m, n, k, formats=(FP32, FP32), inputs="normal", batch=1, **epilogue):
    return make_product(Random(0), (batch, m, n, k), formats, inputs, **epilogue)[1]


def judged(product, result, device):
    return Trial("", "", product, result).judge(device)


def outcome(product, result, device):
    judgement = judged(product, result, device)
    return judgement.verdict, judgement.detail.label


@pytest.mark.parametrize("start", range(0, 500, 100))
def test_no_false_alarms(device, start):
    for trial in map(healthy_trial, range(start, start + 100)):
        judgement = trial.judge(device)
        # On some CPUs, PyTorch really does flush bf16.
        flushes = trial.source == "torch" and "/bf16/" in trial.name and "subnormal" in trial.name
        if not (flushes and judgement.detail.label == "flushed subnormals"):
            assert judgement.verdict in HEALTHY, (trial.name, judgement.detail)


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_get_the_right_verdict(device, name):
    for number in range(4):
        trial = faulty_trial(name, number, 64)
        judgement = trial.judge(device)
        assert judgement.verdict == FAULTS[name].verdict, (trial.name, judgement.detail)
        assert judgement.detail.label and judgement.detail.text


@pytest.mark.parametrize("inputs", INPUTS)
def test_frameworks_defaults_are_never_wrong(device, inputs):
    for name, formats in (("TF32", None), ("16-bit partial sums", NARROW_OUTPUTS)):
        for side in (1, 4, 20):
            trial = faulty_trial(name, INPUTS.index(inputs), side, inputs, formats)
            assert trial.judge(device).verdict != "wrong", trial.name


@pytest.mark.parametrize(
    ("shape", "inputs", "width"),
    [((16, 16, 2123), "duplicate rows", 544), ((64, 64, 65_536), "arange", 32_768)],
)
def test_narrow_merges_do_not_pass_for_dropped_terms(device, shape, inputs, width):
    product = made(*shape, (BF16, BF16), inputs)
    result = twin.gemm(product, Plan(width, "narrow"), HOPPER)
    assert judged(product, result, device).verdict in ("rounding", "reduced")


@pytest.mark.parametrize("k", [64, 1000, 65_536])
def test_a_corner_shows_tf32_and_narrow_merges(device, k):
    product = made(16, 16, k)
    for rounding in TF32_ROUNDINGS:
        result = twin.gemm(product, Plan(tf32=rounding), HOPPER)
        assert outcome(product, result, device) == ("reduced", "TF32")
    for formats in NARROW_OUTPUTS:
        product = made(16, 16, k, formats)
        for plan in (split(k, 64, merge="narrow"), split(k, 4, merge="serial")):
            result = twin.gemm(product, plan, HOPPER)
            assert outcome(product, result, device) == ("reduced", "narrow sums")


@pytest.mark.parametrize("merge", ["narrow", "serial"])
@pytest.mark.parametrize("formats", NARROW_OUTPUTS, ids=lambda pair: str(pair[0]))
def test_a_merge_is_replayed_when_each_later_step_is_a_call_of_its_own(device, formats, merge):
    for alpha, beta in ((-1.7, 1.0), (0.1, 0.3), (1.0, 0.3)):
        epilogue = {"addend": (16, 16), "alpha": alpha, "beta": beta}
        product = made(16, 16, 8000, formats, "cancelling", **epilogue)
        bare = replace(product, c=None, alpha=1.0)
        result = finish(product, twin.gemm(bare, Plan(400, merge), HOPPER))
        detail = judged(product, result, device).detail
        assert detail.text == f"20 slices of K merged in {formats[0]} give this result"


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("formats", NARROW_OUTPUTS, ids=lambda pair: str(pair[0]))
@pytest.mark.parametrize(
    ("alpha", "beta", "used", "k"),
    [(2.0, 0.5, 1.0, 8192), (0.7, -1.3, -1.0, 32_768), (1.0, 1.0, 2.0, 16_384)],
)
def test_a_wrong_beta_shows_beside_a_long_sum(device, formats, fused, alpha, beta, used, k):
    product = made(32, 32, k, formats, addend=(32, 32), alpha=alpha, beta=beta)
    sums = product.a.float() @ product.b.float()
    sums = sums if fused else sums.to(product.a.dtype)
    assert judged(product, finish(product, sums), device).verdict in HEALTHY
    assert judged(product, finish(replace(product, beta=used), sums), device).verdict == "wrong"


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("factor", [0, 2])
@pytest.mark.parametrize("where", [(..., -1), (..., -1, slice(None)), (..., slice(-8, None))])
def test_a_wrong_bias_in_a_few_lines_shows_beside_a_long_sum(device, where, factor, fused):
    product = made(64, 64, 4096, (BF16, BF16), addend=(64,))
    product = replace(product, c=torch.full_like(product.c, 0.375).copysign(product.c))
    sums = product.a.float() @ product.b.float()
    sums = sums if fused else sums.to(product.a.dtype)
    result = finish(product, sums)
    assert judged(product, result, device).verdict in HEALTHY
    result[where] = finish(replace(product, beta=factor), sums)[where]
    label = "large errors" if factor else "dropped addend"
    assert outcome(product, result, device) == ("wrong", label)


@pytest.mark.parametrize("inputs", ["row sums", "arange", "nearly one"])
@pytest.mark.parametrize("slices", [2, 3, 8])
def test_a_merge_that_shifts_whole_lines_is_no_wrong_addend(device, inputs, slices):
    product = made(64, 100, 493, (FP16, FP16), inputs, addend=(100,), alpha=30.0, beta=-1.7)
    plan = split(product.k, slices, merge="narrow")
    result = finish(product, twin.gemm(replace(product, c=None, alpha=1.0), plan, HOPPER))
    assert judged(product, result, device).verdict != "wrong"


def test_tf32_shows_in_one_product(device):
    product = made(1, 1, 1)
    result = cut_to_tf32(product.a, "even") * cut_to_tf32(product.b, "even")
    assert outcome(product, result, device) == ("reduced", "TF32")


@every_format
def test_one_dropped_term_of_65536_is_named(device, formats):
    product = made(16, 16, 65_536, formats)
    short = replace(product, a=product.a[..., :-1], b=product.b[:, :-1])
    judgement = judged(product, twin.gemm(short, Plan(), HOPPER), device)
    assert judgement.verdict == "wrong"
    assert str(judgement.detail) == "dropped terms: the sum lacks k at about 65535"


@every_format
def test_healthy_results_need_no_sample(device, monkeypatch, formats):
    monkeypatch.delattr(verdict, "Sample")
    for k in (7, 100, 4096):
        product = made(48, 48, k, formats)
        for arch in ("sm80", "sm90"):
            result = twin.gemm(product, Plan(), ARCHS[arch].tensor_core)
            assert judged(product, result, device).verdict in HEALTHY


def test_the_worst_element_is_found_in_any_block(device, monkeypatch):
    monkeypatch.setitem(blocks.BLOCK_LIMITS, device, (2000, 10**6))
    product = made(130, 90, 20, batch=3)
    result, truth = torch_gemm(product), reference(product)
    result[1, 77, 31] += 0.5
    judgement = judged(product, result, device)
    assert (judgement.verdict, judgement.worst) == ("wrong", (130 + 77) * 90 + 31)
    assert (judgement.worst_value, judgement.worst_exact) == (result[1, 77, 31], truth[1, 77, 31])


def test_effective_bits_set_the_last_rounding_aside(device):
    product = made(64, 64, 256)
    assert judged(product, reference(product), device).effective_bits == 24
    tf32 = twin.gemm(product, Plan(tf32="even"), HOPPER)
    assert 11 < judged(product, tf32, device).effective_bits < 12.5
    product = made(64, 64, 256, (BF16, BF16))
    assert judged(product, twin.gemm(product, Plan(), HOPPER), device).effective_bits > 18


@every_format
@pytest.mark.parametrize("shape", [(0, 4, 4), (4, 0, 4), (4, 4, 0)], ids=str)
def test_a_size_may_be_zero(device, formats, shape):
    product = made(*shape, formats)
    assert outcome(product, reference(product), device) == ("exact", "")


def test_the_least_garbage_at_k_0_is_wrong(device):
    result = torch.zeros(1, 4, 4)
    result[0, 1, 2] = FP32.smallest_subnormal
    assert judged(made(4, 4, 0), result, device).verdict == "wrong"


def test_a_bias_after_rounding_is_noted(device):
    product = made(32, 32, 64, (BF16, BF16), addend=(32,))
    result = finish(product, reference(replace(product, c=None)))
    assert outcome(product, result, device) == ("rounding", "rounded twice")


def test_a_bias_may_vanish_after_rounding(device):
    product = made(16, 32, 3507, (BF16, BF16), "positive", addend=(16, 32))
    result = finish(product, reference(replace(product, c=None)))
    assert judged(product, result, device).verdict == "rounding"


@every_format
@pytest.mark.parametrize("filling", [math.nan, math.inf])
def test_an_addend_that_is_read_at_beta_zero_is_wrong(device, formats, filling):
    product = made(16, 16, 8, formats, addend=(16, 16), beta=0.0)
    product.c[0, 3, 5] = filling
    assert outcome(product, reference(product), device) == ("exact", "")
    judgement = judged(product, reference(product) + 0 * product.c, device)
    assert judgement.verdict == "wrong" and "read though beta is 0" in judgement.detail.text


def test_either_convention_for_an_alpha_of_zero(device):
    product = made(16, 16, 8, addend=(16, 16), alpha=0.0)
    product.a[0, 3, 5] = math.nan
    result = reference(product)
    assert outcome(product, result, device) == ("exact", "")
    result[0, 3] = math.nan
    assert outcome(product, result, device) == ("rounding", "zero times NaN")
    result[0, 4, 6] = math.nan
    assert outcome(product, result, device) == ("wrong", "NaN or infinity")


@pytest.mark.parametrize("format", [FP64, FP32], ids=str)
def test_overflow_may_depend_on_the_order(device, format):
    a = made(1, 1, 3, (format, format)).a.copy_(torch.tensor([1, 1, -1])) * format.largest
    product = Product(a, torch.ones_like(a).mT, format)
    assert outcome(product, simulate(product), device) == ("rounding", "overflow")
    assert outcome(product, simulate(product, "falling k"), device) == ("exact", "")


def test_a_loss_may_tip_a_sum_over_the_limit_but_only_from_nearby(device):
    product = made(32, 32, 8, inputs="huge")
    product.a[0, 0], product.b[0, :, 0] = 0, 1
    product.a[0, 0, :2] = 2.0**127 * (1 - 2**-14)  # TF32 rounds these up, to a sum of 2^128
    product.b[0, :2, 1:] = 0.5
    product.a[0, 1:] *= 2.0**124 / product.a[0, 1:].abs().max()
    product.b[0, 2:] /= product.b[0, 2:].abs().max()
    result = twin.gemm(product, Plan(tf32="even"), HOPPER)
    assert result.isinf().nonzero().tolist() == [[0, 0, 0]] and reference(product).isfinite().all()
    assert outcome(product, result, device) == ("reduced", "TF32")
    wrong = "wrong", "NaN or infinity"
    assert outcome(product, torch.where(result.isinf(), -result, result), device) == wrong
    assert (
        outcome(product, torch.where(result.isinf(), result, reference(product)), device) == wrong
    )
    result[0, 0, 1] = math.inf  # its true value is half of the limit
    assert outcome(product, result, device) == wrong


@pytest.mark.parametrize("inputs", ["positive", "arange"])
def test_a_long_truncated_climb_is_no_dropped_tail(device, inputs):
    product = made(16, 33, 50_967, (FP16, FP16), inputs)
    assert judged(product, twin.gemm(product, Plan(), HOPPER), device).verdict == "rounding"


def test_an_operand_scaled_into_subnormals_is_rounding(device):
    product = replace(made(16, 16, 1, inputs="subnormal"), alpha=0.1)
    assert judged(product, (product.a * 0.1) @ product.b, device).verdict == "rounding"


def test_zeros_are_flushed_only_where_no_subnormal_is_left(device):
    product = made(32, 32, 64, (FP16, FP16))
    product = replace(product, a=product.a * 2**-8, b=product.b * 2**-8)
    product.b[product.b.abs() < FP16.smallest_normal] = 0
    product.a[product.a.abs() < FP16.smallest_normal] = 0
    result = reference(product)
    small = result.abs() < FP16.smallest_normal
    assert outcome(product, result * ~small, device) == ("reduced", "flushed subnormals")
    result[0, -1] *= ~small[0, -1]
    assert outcome(product, result, device)[0] == "wrong"


def test_flushing_before_the_bias_is_reduced(device):
    product = made(16, 16, 64, (BF16, BF16), "subnormal", addend=(16,))
    a = product.a.masked_fill(product.a.abs() < BF16.smallest_normal, 0)
    result = finish(product, reference(replace(product, a=a, c=None)))
    assert outcome(product, result, device) == ("reduced", "flushed subnormals")


def flush(product):
    least = product.dtype.smallest_normal
    tensors = {role: x for role in "abc" if (x := getattr(product, role)) is not None}
    return replace(product, **{role: x * (x.abs() >= least) for role, x in tensors.items()})


def all_flushed(product):
    result = reference(flush(product))
    return result * (result.abs() >= product.out_dtype.smallest_normal)


def test_a_subnormal_addend_is_flushed_but_a_normal_one_is_dropped(device):
    product = made(16, 100, 2, (BF16, BF16), "subnormal", batch=8, addend=(100,))
    product = replace(product, alpha=0.1, beta=0.3)
    result = all_flushed(product)
    assert outcome(product, result, device) == ("reduced", "flushed subnormals")
    product = replace(product, c=product.c * 2**20)
    result = reference(replace(product, c=None))
    assert outcome(product, result, device) == ("wrong", "dropped addend")


@pytest.mark.parametrize(("n", "k", "kept", "seed"), [(33, 2000, 16, 1), (4, 8192, 0, 0)])
def test_an_addend_is_not_flushed_where_subnormal_operands_are_kept(device, n, k, kept, seed):
    _, product = make_product(Random(seed), (1, 64, n, k), (FP32, FP32), "subnormal", addend=(n,))
    result = reference(replace(product, c=None))
    result[..., :kept] = reference(product)[..., :kept]
    assert outcome(product, result, device) == ("wrong", "dropped addend")


@pytest.mark.parametrize("format", [FP32, FP64], ids=str)
@pytest.mark.parametrize("k", [2, 8, 500])
def test_flushing_after_alpha_is_reduced_but_excuses_no_empty_tile(device, format, k):
    for seed in range(4):
        _, product = make_product(
            Random(seed), (1, 16, 33, k), (format, format), "subnormal", addend=(33,)
        )
        product = replace(product, alpha=0.1, beta=0.3)
        a = product.a * (product.a.abs() * 0.1 >= format.smallest_normal)
        result = all_flushed(product)
        result[:, 12:] = all_flushed(replace(product, a=a))[:, 12:]
        assert outcome(product, result, device) == ("reduced", "flushed subnormals")
        result = reference(product)
        result[:, 12:, 24:] = 0
        assert outcome(product, result, device)[0] == "wrong"


def test_a_flushed_product_may_be_added_to_a_subnormal_addend(device):
    _, product = make_product(Random(0), (1, 16, 33, 1), (BF16, BF16), "subnormal", addend=(33,))
    product = replace(product, a=product.a.clamp(-1e-38, 1e-38))
    assert (product.c.abs() < BF16.smallest_normal).any()
    result = product.c.expand(product.shape).clone()
    assert outcome(product, result, device) == ("reduced", "flushed subnormals")
    assert outcome(replace(product, a=product.a * 256), result, device)[0] == "wrong"


@pytest.mark.parametrize("inputs", ["normal", "subnormal"])
@pytest.mark.parametrize("k", [8, 200, 2000])
def test_an_addend_that_a_few_columns_lack_is_named(device, inputs, k):
    for seed in range(4):
        _, product = make_product(
            Random(seed), (1, 16, 100, k), (FP32, FP32), inputs, addend=(100,)
        )
        result = reference(product)
        result[..., 64:] = reference(replace(product, c=None))[..., 64:]
        assert outcome(product, result, device) == ("wrong", "dropped addend")


@pytest.mark.parametrize("k", [1, 2])
def test_flushing_most_of_a_short_sum_is_no_dropped_term(device, k):
    for seed in range(10):
        _, product = make_product(Random(seed), (8, 64, 16, k), (BF16, BF16), "subnormal")
        result = all_flushed(product)
        assert outcome(product, result, device) == ("reduced", "flushed subnormals")
        without_last = replace(product, a=product.a[..., :-1], b=product.b[:, :-1])
        assert outcome(product, reference(flush(without_last)), device)[0] == "wrong"


def test_a_loss_that_changes_no_operand_is_not_named(device):
    product = made(16, 12, 685, (BF16, BF16), "integers", 10, addend=(16, 12), alpha=-1.7)
    assert judged(product, simulate(product), device).verdict == "rounding"


@pytest.mark.parametrize("k", [12, 28, 200])
def test_flushing_each_partial_sum_is_reduced_but_excuses_no_lost_term(device, k):
    """As AMX does in bf16."""
    product = made(33, 64, k, (BF16, BF16), "subnormal")
    flushed, sums = flush(product), torch.zeros(product.shape, dtype=torch.float64)
    for index in range(k):
        last = sums
        sums = sums + flushed.a[..., index, None].double() * flushed.b[:, None, index].double()
        sums = sums * (sums.abs() >= FP32.smallest_normal)
    assert outcome(product, sums.bfloat16(), device) == ("reduced", "flushed subnormals")
    assert outcome(product, last.bfloat16(), device)[0] == "wrong"

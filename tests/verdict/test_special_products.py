"""Verdicts on FP8, int8, scales, groups and activations."""

import math
from dataclasses import replace
from random import Random

import pytest
import torch
from trials.data import Trial
from trials.faults import changed
from trials.special import (
    KINDS,
    SCALES,
    fast_trial,
    made,
    special_fault_trial,
    special_trial,
    twin_gemm,
)

from parity.core.arch import ARCHS
from parity.core.formats import BF16, E4M3, FP16, FP32, FP64, INT8, INT32
from parity.core.plan import Plan
from parity.kernel import twin
from parity.numerics.operands import make_operands
from parity.numerics.product import Product
from parity.numerics.reference import reference, widen
from parity.numerics.tensors import cut_to_tf32, torch_dtype
from parity.ops import parse_case, to_product
from parity.ops.matmul.case import Matmul

HOPPER, ADA = ARCHS["sm90"].tensor_core, ARCHS["sm89"].tensor_core
FUNCTIONS = {
    "relu": torch.relu,
    "gelu": torch.nn.functional.gelu,
    "gelu_tanh": lambda x: torch.nn.functional.gelu(x, approximate="tanh"),
    "quick": lambda x: x * torch.sigmoid(1.702 * x),
    "clipped": lambda x: torch.nn.functional.gelu(x) * (x > -3),
    "none": lambda x: x,
    "rough": lambda x: FUNCTIONS["gelu_tanh"](x) + 3.6e-6 * x * (999 * x).sin() * (x.abs() < 3),
}


def product_of(case, inputs="normal"):
    return to_product(*made(Random(0), case, inputs)[1:])


def scaled(k=2048, out=FP32, scales="tensor", inputs="normal"):
    return product_of(Matmul(16, 16, k, E4M3, out, "scaled_mm", "nt", scales=scales), inputs)


def layer(activation, format=FP32):
    """Its arguments are a few units from zero, where the activations differ."""
    case = Matmul(16, 16, 64, format, format, "linear", addend=(16,), activation=activation)
    product = product_of(case)
    return replace(product, b=product.b * (2 / math.sqrt(case.k) / product.b.std()).item())


def applied(name, product):
    wide = torch_dtype(product.arithmetic.accumulator)
    argument = torch.baddbmm(product.c.to(wide), product.a.to(wide), product.b.to(wide))
    return FUNCTIONS[name](argument).to(torch_dtype(product.out_dtype))


def in_tf32(product):
    return changed(product, lambda values: cut_to_tf32(values, "even"))


def judged(product, result, device):
    return Trial("", "", product, result).judge(device)


def said(product, result, device):
    judgement = judged(product, result, device)
    return str(judgement.detail) or judgement.verdict


def test_healthy_results_of_every_kind_pass(device):
    for number in range(4 * len(KINDS)):
        trial = special_trial(number, sides=(2, 5, 16, 16, 33))
        assert trial.judge(device).verdict in ("exact", "rounding"), trial.name


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("scaled_mm/33x128x512/e5m2:bf16/nt/b_dtype=e4m3/scales=1x128:128x128", "cancelling"),
        ("scaled_mm/5x128x1024/e4m3:bf16/nt/scales=1x128:128x128", "cancelling"),
        ("scaled_mm/16x16x112/e4m3:bf16/nt/scales=row", "subnormal"),
        ("linear/33x33x2048/bf16/nt/addend=33/activation=gelu_tanh", "gradients"),
        ("linear/256x128x1936/fp16/nt/addend=128/activation=relu", "positive"),
    ],
)
def test_healthy_results_on_hard_data_pass(device, name, inputs):
    _, case, operands = made(Random(0), parse_case(name), inputs)
    result = twin_gemm(case, operands)
    assert judged(to_product(case, operands), result, device).verdict in ("exact", "rounding")


@pytest.mark.parametrize("inputs", ["normal", "positive"])
@pytest.mark.parametrize("scales", SCALES)
def test_promotion_is_rounding_on_either_tensor_core(device, scales, inputs):
    product = scaled(scales=scales, inputs=inputs)
    for core, plan in ((HOPPER, Plan()), (HOPPER, Plan(promote=32)), (ADA, Plan())):
        assert said(product, twin.gemm(product, plan, core), device) == "rounding"


@pytest.mark.parametrize("out", [FP32, BF16], ids=str)
@pytest.mark.parametrize(
    ("plan", "runs"),
    [
        (Plan(promote=0), "all of K"),
        (Plan(704, promote=0), "704 values of k at a time"),
        (Plan(promote=512), "512 values of k at a time"),
    ],
    ids=str,
)
def test_fast_accumulation_is_named_with_its_runs(device, out, plan, runs):
    product = scaled(out=out)
    result = twin.gemm(product, plan, HOPPER)
    assert said(product, result, device) == f"fast accumulation: the tensor core summed {runs}"


def test_fast_accumulation_is_not_wrong_on_other_data(device):
    for number in range(30):
        trial = fast_trial(number, sides=(2, 5, 16, 16, 33), every_input=True)
        assert trial.judge(device).verdict != "wrong", trial.name


@pytest.mark.parametrize(
    ("shape", "inputs"),
    [
        ("2x16x10896", "all alike"),
        ("16x2x8192", "duplicate rows"),
        ("16x33x512", "both rectified"),
    ],
)
def test_fast_accumulation_is_not_wrong_where_sums_are_alike(device, shape, inputs):
    m, n, k = map(int, shape.split("x"))
    product = product_of(
        Matmul(m, n, k, E4M3, BF16, "scaled_mm", "nt", addend=(n,), scales="row"), inputs
    )
    assert judged(product, twin.gemm(product, Plan(promote=0), HOPPER), device).verdict != "wrong"


def test_fast_accumulation_that_no_replay_gives_is_known_by_its_size(device):
    product = scaled(4096)
    order = torch.arange(product.k).flip(0)
    backwards = replace(product, a=product.a[..., order], b=product.b[:, order])
    result = twin.gemm(backwards, Plan(promote=0), ADA)
    assert said(product, result, device).endswith("sums that are seldom promoted")


@pytest.mark.parametrize("out", [FP32, BF16], ids=str)
@pytest.mark.parametrize("factor", [0.998, 1.002])
def test_a_scale_that_errs_no_more_than_fast_accumulation_is_wrong(device, out, factor):
    product = scaled(16_384, out)
    # B's own scale loses 0.18% when it is rounded to bf16, which would explain the first factor.
    product = replace(product, scale_b=replace(product.scale_b, values=torch.full([1, 1, 1], 1.25)))
    stale = replace(product.scale_a, values=product.scale_a.values * factor)
    detail = judged(
        product, twin.gemm(replace(product, scale_a=stale), Plan(), HOPPER), device
    ).detail
    assert detail.label == "misapplied scale"
    assert float(detail.text.split()[3]) == pytest.approx(factor, abs=4e-4)


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize(
    ("power", "fate"), [(0, "left out"), (2, "applied twice"), (-1, "inverted")]
)
def test_a_misapplied_scale_is_named(device, scales, power, fate):
    product = scaled(512, BF16, scales)
    used = replace(product, scale_b=replace(product.scale_b, values=product.scale_b.values**power))
    result = twin.gemm(used, Plan(), HOPPER)
    assert said(product, result, device) == f"misapplied scale: B's was {fate}"


@pytest.mark.parametrize("fault", ["misplaced scale", "stale scales", "wrong group"])
def test_planted_faults_are_wrong(device, fault):
    for number in range(6):
        trial = special_fault_trial(fault, number)
        assert trial.judge(device).verdict == "wrong", trial.name


@pytest.mark.parametrize(
    "name",
    [
        "scaled_mm/16x16x256/e5m2:bf16/nt/addend=16/b_dtype=e4m3/scales=tensor",
        "scaled_mm/16x16x15264/e4m3:fp16/nt/b_dtype=e5m2/scales=row",
        "scaled_mm/16x128x512/e4m3:fp32/nt/b_dtype=e5m2/scales=1x128:128x128",
        "scaled_mm/16x16x4096/e5m2:bf16/nt/addend=16/b_dtype=e4m3/scales=row",
        "scaled_mm/16x16x11552/e4m3:bf16/nt/addend=16/b_dtype=e5m2/scales=row",
    ],
)
def test_a_slightly_stale_scale_is_not_excused_as_a_loss(device, name):
    _, case, operands = made(Random(0), parse_case(name))
    stale = operands["scale_a"].clone()
    stale[(0,) * stale.ndim] *= 1.006
    result = twin_gemm(case, {**operands, "scale_a": stale})
    assert judged(to_product(case, operands), result, device).verdict == "wrong"


@pytest.mark.parametrize("out", [FP32, FP16], ids=str)
@pytest.mark.parametrize("scales", ["1x128", "1x128:128x128"])
def test_one_scale_that_errs_less_than_fp8_is_named(device, scales, out):
    product = scaled(8192, out, scales)
    values = product.scale_b.values.clone()
    values[0, 5, 0] *= 1.01
    stale = replace(product, scale_b=replace(product.scale_b, values=values))
    for plan in (Plan(), Plan(promote=32)):
        text = said(product, twin.gemm(stale, plan, HOPPER), device)
        assert text.startswith("misapplied scale: as if one of B's, for k = 640 to 767, were 1.0")


@pytest.mark.parametrize("inputs", ["row sums", "all alike", "duplicate rows"])
def test_cuts_that_repeat_along_a_line_accuse_no_scale(device, inputs):
    product = scaled(512, scales="1x128", inputs=inputs)
    for core, plan in ((ADA, Plan()), (HOPPER, Plan(96))):
        assert said(product, twin.gemm(product, plan, core), device) == "rounding"


@pytest.mark.parametrize(("format", "k"), [(FP16, 4096), (BF16, 512), (FP32, 14_512)], ids=str)
def test_the_other_gelu_shows_in_a_few_elements(device, format, k):
    case = Matmul(16, 16, k, format, format, "linear", "nt", addend=(16,), activation="gelu")
    product = to_product(case, make_operands(case, 0, "cpu"))
    result = twin.gemm(replace(product, activation="gelu_tanh"), Plan(), HOPPER)
    assert judged(product, result, device).detail.label == "other GELU"


def test_a_tail_lost_under_promotion_is_named(device):
    product = scaled(11_528)
    short = replace(product, a=product.a[..., :-8], b=product.b[:, :-8])
    result = twin.gemm(short, Plan(), HOPPER)
    assert said(product, result, device).endswith("lacks k from about 11520 to 11527")


def test_operands_scaled_into_bf16_are_reduced(device):
    product = scaled(scales="1x128")
    wide = widen(product)
    result = wide.a.bfloat16().float() @ wide.b.bfloat16().float()
    assert said(product, result, device) == "bf16 operands: once scaled, they kept 8 bits"


def test_a_row_in_the_wrong_group_is_named(device):
    product = product_of(Matmul(24, 16, 64, BF16, BF16, "grouped_mm", groups=(8, 0, 16)))
    judgement = judged(product, reference(replace(product, groups=(9, 0, 15))), device)
    assert str(judgement.detail) == "wrong group: row 8, of group 2, met the matrix of group 0"
    assert judgement.place.region == "row 8"


def test_int8_is_exact_or_wrong(device):
    product = product_of(Matmul(16, 16, 8192, INT8, INT32), "positive")
    result = (product.a.long() @ product.b.long()).int()
    assert said(product, result, device) == "exact"
    assert said(product, result.float().int(), device).startswith("large errors")
    short = (product.a[..., :-8].long() @ product.b[:, :-8].long()).int()
    assert said(product, short, device).startswith("dropped terms")
    result[0, 3, 5] += 1
    judgement = judged(product, result, device)
    assert (judgement.verdict, judgement.place.region) == ("wrong", "row 3, column 5")


@pytest.mark.parametrize("format", [FP64, FP32, FP16, BF16], ids=str)
@pytest.mark.parametrize("asked", ["relu", "gelu", "gelu_tanh"])
def test_only_the_activation_that_was_asked_for_is_healthy(device, format, asked):
    product = layer(asked, format)
    for used in FUNCTIONS.keys() - {"rough"}:
        judgement = judged(product, applied(used, product), device)
        if used == asked:
            assert judgement.verdict in ("exact", "rounding"), judgement.detail
        elif {used, asked} == {"gelu", "gelu_tanh"}:
            assert (judgement.verdict, judgement.detail.label) == ("reduced", "other GELU")
        else:
            assert judgement.verdict == "wrong", used


@pytest.mark.parametrize("format", [FP32, FP16, BF16], ids=str)
def test_the_worst_element_of_the_other_gelu_lies_where_the_forms_differ(device, format):
    product = layer("gelu", format)
    judgement = judged(product, applied("gelu_tanh", product), device)
    gaps = (applied("gelu_tanh", product) - applied("gelu", product)).abs().flatten()
    assert gaps[judgement.worst] > 4e-4  # the forms are at most 4.7e-4 apart, near -2.7 and 2.7


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_the_worst_element_is_the_one_that_the_activation_let_through(device, activation):
    product = layer(activation)
    result = applied(activation, product)
    flat = int(applied("none", product).argmin())
    result.view(-1)[flat] = -0.5
    judgement = judged(product, result, device)
    assert (judgement.verdict, judgement.worst, judgement.worst_value) == ("wrong", flat, -0.5)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_losses_and_faults_are_seen_through_an_activation(device, activation):
    product = layer(activation)
    cut = in_tf32(product)
    assert said(product, applied(activation, cut), device) == "TF32: the operands kept 11 bits"
    short = replace(product, a=product.a[..., :-1], b=product.b[:, :-1])
    assert said(product, applied(activation, short), device).startswith("dropped terms")
    unwritten = applied(activation, product)
    unwritten[:, :4, :4] = 0
    assert judged(product, unwritten, device).verdict == "wrong"


@pytest.mark.parametrize("k", [32, 512])
def test_tf32_is_named_when_some_arguments_of_a_gelu_are_subnormal(device, k):
    case = Matmul(16, 48, k, FP32, FP32, "linear", addend=(48,), activation="gelu")
    product = product_of(case, "subnormal")
    result = applied("gelu", in_tf32(product))
    assert judged(product, result, device).detail.label == "TF32"
    result[:, :8, :8] = 0
    assert judged(product, result, device).verdict == "wrong"


def test_tf32_is_named_when_it_shows_only_where_a_gelu_is_flat(device):
    a, b = torch.full((1, 48, 64), 0.1), torch.full((1, 64, 48), -0.3 / 2)
    product = Product(a, b, FP32, torch.linspace(-2, 4, 48).expand(1, 48, 48), activation="gelu")
    result = reference(in_tf32(product))
    assert judged(product, result, device).detail.label == "TF32"
    result[..., 0] *= 1.1
    assert judged(product, result, device).verdict == "wrong"


def test_a_rough_gelu_is_named_and_hides_no_other_loss(device):
    """cuBLAS's errs by as much."""
    product = layer("gelu_tanh")
    assert judged(product, applied("rough", product), device).detail.label == "approximate GELU"
    for k in (4, 64):
        short = replace(product, a=product.a[..., :k], b=product.b[:, :k])
        assert judged(short, applied("rough", in_tf32(short)), device).detail.label == "TF32"


def test_a_nan_from_gelu_is_rounding_only_where_the_sum_can_overflow(device):
    a, b = torch.tensor([[[-2e38, -2e38, 2e38]]]), torch.ones(1, 3, 1)
    product = Product(a, b, FP32, torch.zeros(1, 1, 1), activation="gelu")
    result = torch.full((1, 1, 1), math.nan)
    assert said(product, result, device).startswith("overflow")
    assert judged(replace(product, a=a / 4), result, device).verdict == "wrong"


def test_an_activation_that_hides_every_sum_gives_weak_evidence(device):
    product = layer("relu")
    product = replace(product, c=product.c - 100)
    judgement = judged(product, applied("relu", product), device)
    assert (judgement.verdict, judgement.evidence) == ("exact", "weak")


def test_a_scale_is_blamed_only_if_that_gives_the_result_at_its_own_size(device):
    product = special_fault_trial("inverted scale", 0).product
    small = replace(product.scale_b, values=product.scale_b.values * 2**-12)
    result = reference(replace(product, scale_b=small))
    given = replace(product, scale_b=replace(small, values=1 / small.values))
    assert said(given, result, device) == "misapplied scale: B's was inverted"
    assert said(given, torch.zeros_like(result), device).endswith("the product is zero")
    assert said(given, result.flip(1), device).startswith(("large errors", "dropped terms"))


@pytest.mark.parametrize("format", [FP64, FP32], ids=str)
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_a_gelu_of_single_products_may_err_by_more_than_they_do(device, format, activation):
    case = Matmul(48, 48, 1, format, format, "linear", addend=(48,), activation=activation)
    product = product_of(case, "wide")
    product = replace(product, c=torch.zeros_like(product.c))
    product.a[0, 0], product.b[0, 0, 0] = (
        2.0 ** (format.max_exponent // 2 - 1),
        2.0 ** (format.max_exponent // 2),
    )
    assert judged(product, applied(activation, product), device).verdict in ("exact", "rounding")

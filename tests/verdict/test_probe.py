"""The probe's operands have one right answer, and its check finds any other."""

import math
from dataclasses import replace
from random import Random

import pytest
import torch

from parity.audit.rounds import Volley, probe_of
from parity.core.formats import BF16, FP32
from parity.numerics.reference import reference, widen
from parity.ops import parse_case
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.probe import Sums
from parity.sweep import load_config
from parity.verdict.terms import diagnose

FORMS = [case for case in load_config("edges").cases if case.op != "conv" and case.cost < 2 * 10**8]
LONG = [
    "matmul/3x5x1000/bf16/tn/pad=3/step=2/offset=1",
    "matmul/300x2x3/fp16/nn/a_batch=2x3/grad=b/expand=a",
    "matmul/2x300x3/fp32/nt/a_batch=2x1/b_batch=2x3/grad=a/expand=b",
    "matmul/200x200x3/fp64/nn/a_batch=3/b_batch=2x1/grad=b",
    "baddbmm/200x3x4/bf16/nn/a_batch=3/b_batch=3/addend=3/beta=-0.3/grad=c",
    "addmm/200x300x4/bf16/nn/addend=scalar/grad=c",
    "addmm/600x3x700/bf16:fp32/tt/addend=600x1/alpha=0.1/beta=3/a_offset=1/b_pad=2",
    "linear/1x7x5000/bf16/nt/vector=a/addend=7",
    "matmul/1x1x3000/bf16/nn/vector=ab",
    "matmul/1x300x5/fp32/nn/b_batch=3/vector=a/grad=a",
]
SPECIAL = [
    "scaled_mm/5x3x700/e4m3:bf16/nt/scales=tensor",
    "scaled_mm/3x5x300/e5m2:fp16/tn/addend=5/alpha=0.3/pad=3/b_dtype=e4m3/scales=row",
    "scaled_mm/3x130x300/e4m3:bf16/nt/scales=1x128:128x128/fast_accum=yes",
    "scaled_mm/9x5x70/e4m3:fp32/nn/a_batch=2/b_batch=2/scales=2x16:4x32",
    "scaled_mm/4x5x70/e4m3:bf16/nt/a_batch=2x1/b_batch=3/scales=1x32:row",
    "scaled_mm/1x1x70/e4m3:bf16/nt/a_batch=3/b_batch=3/expand=b/scales=tensor",
    "scaled_mm/4x5x70/e4m3:bf16/nt/addend=5/scales=row/activation=gelu",
    "grouped_mm/7x3x400/bf16/nt/groups=0+1+0+6+0",
    "grouped_mm/1x1x200/fp32/nn/groups=0+1",
    "grouped_mm/40x2x300/e4m3:bf16/nt/scales=1x128:128x128/groups=30+0+10",
    "grouped_mm/6x9x50/e5m2:bf16/tn/scales=tensor/groups=2+4",
    "grouped_mm/6x9x200/int8:int32/nn/groups=6",
    "matmul/5x3x300/int8:int32/nt/a_batch=2/step=2",
    "linear/5x7x300/bf16/nt/addend=7/activation=gelu_tanh",
    "addmm/5x7x300/fp64/nn/addend=5x7/alpha=-3/beta=0/activation=gelu",
    "addmm/5x7x0/fp16/nn/addend=scalar/activation=relu",
    "scaled_mm/5x7x0/e4m3:bf16/nt/scales=1x128",
]


def answered(case, device, most=4096):
    """The rounds, their batch, and memory that holds the exact results."""
    sums = probe_of(case)
    rounds = sums.all_rounds(Random(case.name), most)
    batch = Volley(rounds, device).batch
    for index in range(len(rounds)):
        batch.result(index, batch.memory).copy_(reference(batch.job(index).product).flatten())
    return rounds, batch


def count_wrong(rounds, batch):
    return Sums.count_wrong(
        batch.memory, [(r, batch.result_start(i), {}) for i, r in enumerate(rounds)]
    )


def test_the_check_agrees_with_the_reference_in_every_form(device):
    cases = {case.without_values() for case in FORMS[::3]} | set(map(parse_case, LONG + SPECIAL))
    assert len(cases) > 200
    for case in cases:
        rounds, batch = answered(case, device)
        assert not any(count_wrong(rounds, batch)), case.name
        if math.prod(case.result_shape):
            batch.result(len(rounds) - 1, batch.memory)[-1] += 1
            assert count_wrong(rounds, batch) == [0] * (len(rounds) - 1) + [1], case.name


@pytest.mark.parametrize("name", LONG)
def test_each_term_is_live_somewhere_and_no_sum_has_more_than_128(device, name):
    rounds, batch = answered(parse_case(name), device)
    live = 0
    for index in range(len(rounds)):
        product = batch.job(index).product
        a, b = product.a.double().abs(), product.b.double().abs()
        assert {*a.unique().tolist(), *b.unique().tolist()} <= {0, 1}
        assert torch.bmm(a, b).max() <= 128
        live = live + a.sum(1) * b.sum(2)
    assert (live.sum(0) if "grad=c" in name else live).all()


@pytest.mark.parametrize("name", SPECIAL)
def test_each_term_of_each_group_is_live_and_bf16_holds_every_partial_sum(device, name):
    rounds, batch = answered(parse_case(name), device)
    live = 0
    for index in range(len(rounds)):
        wide = widen(batch.job(index).product)
        groups = [(each.a.abs(), each.b.abs()) for _, each in wide.by_group()]
        assert max(torch.bmm(a, b).max() for a, b in groups) <= 128
        live = live + torch.cat([a.sum(1) * b.sum(2) for a, b in groups])
    assert live.all()


def with_scale(change):
    def fault(product):
        scale = product.scale_b
        return replace(product, scale_b=replace(scale, values=change(scale.values)))

    return fault


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ("scales=tensor", with_scale(torch.ones_like)),
        ("scales=tensor", with_scale(torch.square)),
        ("scales=row", with_scale(torch.reciprocal)),
        ("scales=row", with_scale(lambda values: values.roll(1, 2))),
        ("scales=1x128", with_scale(lambda values: values[:, [0, 1, 1]])),
        ("scales=row/groups=7+9", lambda product: replace(product, groups=(8, 8))),
    ],
)
def test_a_wrong_scale_or_group_fails_the_probe(options, fault):
    op = "grouped_mm" if "groups" in options else "scaled_mm"
    rounds, batch = answered(parse_case(f"{op}/16x16x300/e4m3:bf16/nt/{options}"), "cpu")
    for index in range(len(rounds)):
        batch.result(index, batch.memory).copy_(reference(fault(batch.job(index).product)).ravel())
    assert any(count_wrong(rounds, batch))


@pytest.mark.parametrize("name", [SPECIAL[i] for i in (1, 2, 7, 9, 12, 13)])
def test_a_lost_tail_is_named_under_scales_groups_and_activations(name):
    sums, random = probe_of(parse_case(name)), Random(0)
    rounds = [each for _ in range(16) for each in sums.covering_rounds(random, 99)]
    batch = Volley(rounds, "cpu").batch
    products = [batch.job(index).product for index in range(len(rounds))]
    results = [reference(replace(p, a=p.a[..., :-16], b=p.b[:, :-16])) for p in products]
    assert "the last 16 terms" in diagnose(list(zip(products, results, strict=True)))[0].text


def test_cases_that_differ_only_in_their_values_share_a_probe():
    names = "inputs=wide/addend=8/alpha=0.1/beta=0", "addend=8/alpha=7/beta=0/operands=x"
    (shared,) = {parse_case(f"addmm/8x8x8/fp32/nn/{x}").without_values() for x in names}
    assert shared.name == "addmm/8x8x8/fp32/nn/addend=8/alpha=2/beta=0"


def diagnosis(shape, fault, dtype=BF16):
    sums, random = probe_of(Matmul(*shape, dtype, dtype)), Random(0)
    rounds = [each for _ in range(32) for each in sums.covering_rounds(random, 99)]
    batch = Volley(rounds, "cpu").batch
    products = [batch.job(index).product for index in range(len(rounds))]
    detail, place = diagnose([(p, fault(p.a.float(), p.b.float()).to(p.a.dtype)) for p in products])
    return str(detail), place.region


def weighted(changes):
    def fault(a, b):
        weights = torch.ones(a.shape[2])
        for where, weight in changes:
            weights[where] = weight
        return a * weights @ b

    return fault


@pytest.mark.parametrize(
    ("shape", "changes", "said"),
    [
        (
            (1, 8, 1160),
            [(slice(-8, None), 0)],
            "the last 8 terms of K (k = 1152 to 1159) are missing",
        ),
        ((1, 1, 300), [(77, 0)], "one term of K (k = 77) is missing"),
        ((9, 9, 500), [(slice(100, 350), 0)], "250 terms of K (k = 100 to 349) are missing"),
        ((4, 4, 200), [(slice(32), 2)], "32 terms of K (k = 0 to 31) are added twice"),
        (
            (8, 8, 256),
            [(slice(63, None, 64), 0)],
            "4 terms of K (k = 63, 127, 191, ...) are missing",
        ),
        (
            (8, 8, 64),
            [(3, 0), (9, 2)],
            "(k = 3) is missing, and one term of K (k = 9) is added twice",
        ),
    ],
)
def test_lost_and_doubled_terms_are_named(shape, changes, said):
    assert said in diagnosis(shape, weighted(changes))[0]


def test_terms_that_one_tile_lacks_are_named_with_the_tile():
    def fault(a, b):
        result = a @ b
        result[:, 16:32, 32:] = a[:, 16:32, :96] @ b[:, :96, 32:]
        return result

    said, region = diagnosis((48, 48, 100), fault, FP32)
    assert "the last 4 terms" in said and "rows 16-31" in region and "columns 32-47" in region


def test_other_faults_are_not_passed_off_as_lost_terms():
    for shape in (2, 2, 5), (8, 8, 300), (3, 40, 1):
        assert diagnosis(shape, lambda a, b: (a @ b).roll(1, 1))[0].startswith("large errors")

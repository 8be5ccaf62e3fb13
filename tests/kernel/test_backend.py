"""Our kernel as a backend on FP8, int8, groups and activations, and the search for its plans."""

import pytest
import torch

from parity.backends import Job, Target
from parity.backends.own_kernel import KernelBackend
from parity.core.arch import ARCHS
from parity.core.config import BackendSpec
from parity.core.plan import Plan
from parity.kernel import twin
from parity.kernel.planner import as_called, simplest
from parity.numerics.operands import make_operands
from parity.ops import parse_case
from parity.studies.explain.plans import reproduce

HOPPER = Target(ARCHS["sm90"], None)
SCALED = "scaled_mm/16x16x1024/e4m3:fp32/nt/scales="


def job_of(name):
    case = parse_case(name)
    return Job.of(case, make_operands(case, 0, "cpu"))


def outcome_of(name, target=HOPPER, **settings):
    backend = KernelBackend(BackendSpec("kernel", "kernel", **settings), target)
    backend.submit(job_of(name))
    return backend.collect()


@pytest.mark.parametrize(
    ("options", "plan"),
    [
        ("tensor", "unsplit"),
        ("tensor/fast_accum=yes", "unsplit promote=0"),
        ("row", "unsplit scaling=b_first"),
        ("1x128", "unsplit scaling=a_first"),
        ("1x128:128x128", "unsplit"),
    ],
)
def test_the_plan_follows_the_call(options, plan):
    assert list(map(str, outcome_of(SCALED + options, workspace=0).plans)) == [plan]


@pytest.mark.parametrize(
    ("name", "target", "plan", "reason"),
    [
        (SCALED + "row", Target(ARCHS["sm80"], None), None, "no e4m3 tensor cores on sm80"),
        (SCALED + "row", Target(ARCHS["sm89"], ARCHS["sm89"]), None, "needs sm90"),
        (SCALED + "1x32", Target(ARCHS["sm90"], ARCHS["sm90"]), None, "only the twin"),
        (SCALED + "row", HOPPER, Plan(32, dealt=2), "no dealt slices"),
        ("matmul/4x4x64/int8:int32/nn", Target(ARCHS["sm70"], None), None, "no int8 tensor"),
    ],
)
def test_what_it_cannot_do_is_unsupported(name, target, plan, reason):
    outcome = outcome_of(name, target, plan=plan)
    assert outcome.status == "unsupported"
    assert reason in str(outcome.detail)


@pytest.mark.parametrize(
    ("name", "plan"),
    [
        (SCALED + "tensor", Plan(384, promote=0)),
        (SCALED + "row", Plan(scaling="a_first")),
        (SCALED + "row", Plan(promote=64, scaling="b_first")),
        (SCALED + "1x128", Plan(256, scaling="b_first")),
        ("grouped_mm/20x16x512/e4m3:fp32/nt/scales=row/groups=3+0+17", Plan(promote=0)),
        ("addmm/16x16x512/bf16:fp32/nt/addend=16/activation=gelu", Plan(256)),
    ],
    ids=str,
)
def test_the_search_finds_a_plan_that_the_call_does_not_imply(name, plan):
    product = job_of(name).product
    output = twin.gemm(product, plan, HOPPER.arch.tensor_core)
    found = reproduce(product, output, HOPPER, None).plans
    assert plan in found
    assert as_called(Plan(), product) not in found


def test_no_plan_gives_the_exact_fp8_product():
    product = job_of(SCALED + "tensor").product
    scale = product.scale_a.values.double() * product.scale_b.values.double()
    exact = (product.a.double() @ product.b.double() * scale).float()
    assert not reproduce(product, exact, HOPPER, None).plans


@pytest.mark.parametrize("scales", ["tensor", "1x32", "1x128", "1x256"])
@pytest.mark.parametrize("k", [100, 128, 600])
def test_the_simplest_plan_gives_the_same_bits(scales, k):
    product = job_of(f"scaled_mm/4x4x{k}/e4m3:fp32/nt/scales={scales}").product
    for width in 0, 96, 128, 256, 1000:
        for promote in 0, 32, 100, 128, 256, 512:
            plan = Plan(width, "narrow", lead=32, promote=promote)
            outputs = (
                twin.gemm(product, each, HOPPER.arch.tensor_core)
                for each in (plan, simplest(plan, product))
            )
            assert torch.equal(*outputs), plan

"""Causes that no setting removes: each is planted in a function, and `explain` must name it."""

import time
from fractions import Fraction

import numpy as np
import pytest
from program import call

import parity
from parity.backends import Pool, find_target
from parity.core.config import BackendSpec, Config
from parity.ops import parse_case
from parity.report.causes import cause_in_brief, cause_steps
from parity.studies.explain.fixes import Search
from parity.studies.explain.grouping import Difference, find_causes
from parity.studies.explain.lab import Lab, OutOfTime
from parity.studies.explain.orders import find_orders
from parity.studies.explain.plans import reproduce
from parity.studies.explain.rewrites import find_rewrites
from parity.studies.explain.study import Study, study, with_replays
from parity.studies.explain.trees import fma

# One worker serves every planted function: it reads the name of the one to call from a file.
FUNCTIONS = """
import pathlib, torch

def as_named(side):
    named = pathlib.Path(__file__).with_name(side)
    return lambda a, b, **keywords: globals()[named.read_text()](a, b, **keywords)

usual, planted = as_named("usual"), as_named("planted")

def in_slices(a, b, width):
    terms = a.float()[..., None] * b.float()[..., None, :, :]
    total = 0
    for part in terms.split(width, -2):
        total = total + sum(part.unbind(-2))
    return total

def library(a, b):
    if a.dim() == 1:
        return library(a[None], b)[0]
    # Like a real one, it chooses its order by the shape of the call.
    return in_slices(a, b, 7 + a.shape[-2] + 5 * b.dim())

def fused(a, b, c=None, alpha=1.0, beta=1.0):
    total = alpha * library(a, b)
    return (total if c is None else total + beta * c.float()).to(a.dtype)

def bias_after(a, b, c, alpha=1.0, beta=1.0):
    return fused(a, b, alpha=alpha) + beta * c

def alpha_on_a(a, b, alpha=1.0, **addend):
    return fused(alpha * a, b, **addend)

def alpha_on_b(a, b, alpha=1.0, **addend):
    return fused(a, alpha * b, **addend)

def all_after(a, b, c, alpha=1.0, beta=1.0):
    return alpha * fused(a, b) + beta * c

def loop(a, b):
    if a.dim() == 2:
        return fused(a, b)
    return torch.stack([fused(x, y) for x, y in zip(a, b.expand(len(a), -1, -1))])

def batched(a, b):
    return fused(a, b.expand(*a.shape[:-2], -1, -1))

def folded(a, b):
    return fused(a.flatten(end_dim=-2), b[0] if b.dim() > 2 else b).unflatten(0, a.shape[:-1])

def rising(a, b):
    return in_slices(a, b, 10**6).to(a.dtype)

def falling(a, b):
    return rising(a.flip(-1), b.flip(-2))

def in_hundreds(a, b):
    return in_slices(a, b, 100).to(a.dtype)

def last_row_falling(a, b):
    return torch.cat([rising(a[:-1], b), falling(a[-1:], b)])

def fused_tail(a, b):
    total = rising(a[:, :30], b[:30])
    for k in range(30, len(b)):
        total = (total.double() + a[:, k, None].double() * b[k].double()).float()
    return total

def falling_and_cut(a, b):
    return falling((a.view(torch.int32) & ~1).view(a.dtype), b)

def lost_tail(a, b):
    return rising(a[:, :-1], b[:-1])

def alpha_on_a_if_marked(a, b, **rest):
    return (alpha_on_a if a[0, 0] == 1000 else fused)(a, b, **rest)
"""


@pytest.fixture(scope="module")
def planting(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    (folder / "f.py").write_text(FUNCTIONS)
    sides = tuple(
        BackendSpec(name, "python", function=f"{folder}/f.py:{name}", threads=1)
        for name in ("usual", "planted")
    )
    with Pool(find_target(None, "cpu"), 300) as pool:
        lab = Lab(Config("planted", (), sides), pool)

        def plant(usual, planted, case):
            (folder / "usual").write_text(usual)
            (folder / "planted").write_text(planted)
            return lab, lab.trial(parse_case(case)), sides

        yield plant


def studied(planted):
    return study(*planted, time.monotonic() + 300)


BIAS = "addmm/8x16x48/bf16/nn/addend=16"
SCALED = "addmm/8x16x48/{}/nn/addend=8x16/alpha=2.927/beta=0.3"
SHARED = "matmul/4x16x48/{}/nn/a_batch=3"


@pytest.mark.parametrize(
    ("usual", "planted", "case", "named"),
    [
        ("fused", "bias_after", BIAS, "usual with the bias added after rounding"),
        ("fused", "bias_after", "linear/1x64x48/fp16/nn/vector=a/addend=64", "bias added after"),
        ("fused", "bias_after", SCALED.format("bf16"), "usual with the bias added after rounding"),
        ("bias_after", "fused", BIAS, "usual with the bias fused"),
        ("fused", "bias_after", "addmm/2x1x32/bf16/nn/addend=1", "bias added after rounding"),
        ("fused", "alpha_on_a", SCALED.format("fp32"), "usual with alpha applied to A before"),
        ("fused", "alpha_on_b", SCALED.format("fp16"), "usual with alpha applied to B before"),
        ("fused", "all_after", SCALED.format("bf16"), "and alpha applied after the product"),
        (
            "fused",
            "loop",
            "bmm/4x16x48/fp32/nn/a_batch=3/b_batch=3",
            "usual with the batch as a loop",
        ),
        ("fused", "batched", SHARED.format("fp32"), "usual with the batch as one batched call"),
        ("fused", "folded", SHARED.format("fp32"), "usual with the batch folded into M"),
        ("fused", "folded", SHARED.format("fp32") + "/b_batch=3/expand=b", "folded into M"),
    ],
)
def test_a_planted_rewrite_is_named(planting, usual, planted, case, named):
    found = studied(planting(usual, planted, case))
    assert found.outcome == "rewritten" and named in cause_in_brief(found)


def test_a_rewrite_that_fits_only_the_cases_own_operands_is_not_named(planting):
    lab, trial, sides = planting("fused", "alpha_on_a_if_marked", SCALED.format("fp32"))
    trial.given.buffers["a"][0] = 1000
    assert lab.hash(trial, sides[0]) != lab.hash(trial, sides[1])
    # Taking alpha out of the planted side's call does give the usual bits, on any operands.
    found = find_rewrites(lab, trial, sides, time.monotonic() + 300)
    assert {rewrite.backend for rewrite in found} == {"planted"}


@pytest.mark.parametrize(
    ("planted", "case", "said"),
    [
        ("falling", "matmul/8x8x40/fp32/nn", "planted keeps one running sum in falling k"),
        ("in_hundreds", "matmul/1x32x250/fp32/nt", "3 running sums of up to 100 terms"),
        ("in_hundreds", "matmul/32x8x300/bf16/nn/inputs=cancelling", "3 running sums of 100"),
        ("in_hundreds", "matmul/32x8x200/fp16/nn/inputs=cancelling", "2 running sums of 100"),
        ("last_row_falling", "matmul/8x8x40/fp32/nn", "Some elements have 1 other order"),
    ],
)
def test_a_planted_order_is_measured(planting, planted, case, said):
    found = studied(planting("rising", planted, case))
    text = " ".join(text for _, text in cause_steps(found))
    assert found.outcome == "order" and said in text
    assert cause_in_brief(found) == "the two sum in different orders"


def test_products_that_are_fused_are_told_from_those_that_are_not(planting):
    found = studied(planting("rising", "fused_tail", "matmul/8x8x40/fp32/nn"))
    assert found.orders[1].roundings[0].fused == set(range(30, 40))
    assert cause_in_brief(found) == "the two sum in the same order, but round at different steps"


@pytest.mark.parametrize("planted", ["falling_and_cut", "lost_tail"])
def test_order_is_not_blamed_for_more_than_it_does(planting, planted):
    assert studied(planting("rising", planted, "matmul/8x8x40/fp32/nn")).outcome == "unexplained"


def test_a_plan_that_fits_a_tiny_output_by_chance_is_dropped(planting):
    lab, trial, sides = planting("rising", "falling", "matmul/1x1x512/fp32/nn")
    output = lab.output(trial.given, sides[1])
    assert reproduce(trial.given.product, output, lab.target, None).plans
    found = with_replays(lab, trial, Study(trial.case, sides, "unexplained", Search()))
    assert found.replays[1].plans == ()


@pytest.mark.parametrize("find", [find_rewrites, find_orders])
def test_experiments_stop_at_the_deadline(planting, find):
    with pytest.raises(OutOfTime):
        find(*planting("fused", "bias_after", BIAS), 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_rounds_once(dtype):
    x, y, z = np.random.default_rng(0).standard_normal((3, 300)).astype(dtype)
    z[:100] = -(x * y)[:100]
    # The product falls just short of half of z's last place, so rounding it first makes a tie.
    step = np.finfo(dtype).eps
    x[-1], y[-1], z[-1] = 1 + step, (1 - step) * step / 2, 1 + step
    for *given, result in zip(x, y, z, fma(x, y, z), strict=True):
        a, b, c = (Fraction(float(each)) for each in given)
        near = result, np.nextafter(result, dtype("inf")), np.nextafter(result, dtype("-inf"))
        assert min(near, key=lambda each: abs(Fraction(float(each)) - (a * b + c))) == result


def test_the_frameworks_differences_get_a_cause_and_their_libraries(tmp_path):
    # On some CPUs the two builds of MKL agree, so one is held to its code for the oldest CPUs.
    backends = {
        "torch": {"threads": 1},
        "paddle": {"threads": 1, "env": {"MKL_CBWR": "COMPATIBLE"}},
    }
    config = {"backends": backends, "sweeps": [{"shapes": "16x16x1024"}]}
    assert list(parity.run(config, tmp_path, device="cpu").pairs["verdict"]) == ["different"]
    output = call("explain", tmp_path)
    assert "1 with a cause shown by experiment" in output
    assert "torch has Intel MKL 20" in output and "paddle has Intel MKL 20" in output
    assert "the two sum in different orders" in (tmp_path / "explain.csv").read_text()


def test_a_wrong_side_does_not_use_up_the_budget(planting, monkeypatch):
    lab, trial, _ = planting("rising", "lost_tail", "matmul/8x8x40/fp32/nn")
    rows = {"verdict": "rounding"}, {"verdict": "wrong", "label": "dropped terms"}
    monkeypatch.setattr("parity.studies.explain.study.find_orders", pytest.fail)
    (cause,) = find_causes(lab, [Difference(trial.case, ("usual", "planted"), rows, ())], 300)
    assert cause.study.outcome == "unexplained"


def test_the_order_of_a_long_sum_is_measured_last(planting, monkeypatch):
    monkeypatch.setattr("parity.studies.explain.grouping._QUICK_ORDER_K", 30)
    names = ["matmul/8x8x40/fp32/nn", "matmul/8x8x20/fp32/nn"]
    lab, rows = planting("rising", "falling", names[0])[0], ({"verdict": "rounding"},) * 2
    queue = [Difference(parse_case(name), ("usual", "planted"), rows, ()) for name in names]
    (cause,) = find_causes(lab, queue, 300)
    assert cause.study.outcome == "order" and cause.tested == names[::-1]

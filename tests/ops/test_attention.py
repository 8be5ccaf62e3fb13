"""Attention's cases, reference, verdict and probe."""

import math
from random import Random

import pytest
import torch
import torch.nn.functional as F
from trials import attention as planted
from trials.attention import USUAL
from trials.tf32_attention import on_tensor_cores

from parity.audit.rounds import Volley, probe_of
from parity.backends import Job
from parity.backends.calls import source_of
from parity.core.config import BackendSpec
from parity.core.errors import InputError
from parity.findings.known import Setup, is_about
from parity.numerics.operands import make_operands
from parity.ops import parse_case, to_problem
from parity.ops.attention import ATTENTION, block, problem
from parity.ops.op import Tensor
from parity.studies.hunt.guide import Guide
from parity.studies.hunt.space import Space
from parity.sweep import load_config
from parity.sweep.writing import sweep_of
from parity.verdict.problems import diagnose, judge
from parity.worker.source import Unsupported

SDPA = F.scaled_dot_product_attention


def case_with(**changes):
    (case,) = load_config({"sweeps": [{**USUAL, "dtype": "bf16", **changes}]}).cases
    return case


def drawn(count):
    guide = Guide(Space((), (), "cpu", every_call=True, ops=[ATTENTION]), Random(0))
    guide.most_work = 2**13
    return list(dict.fromkeys(each.case for each in guide.fresh(count)))


def called(function, job, widen=False):
    """Runs the lines that a worker would."""
    names = {"torch": torch, "function": function}
    for role, operand in job.case.roles.items():
        flat = job.buffers[role]
        flat = flat.double() if widen and flat.is_floating_point() else flat
        names[role] = flat.as_strided(*operand.stored, flat.storage_offset() + operand.offset)
    source_of(job.case, BackendSpec("f", "python"), "cpu").run(names)
    return names["result"].reshape(job.whole)


def job_of(case):
    return Job.of(case, make_operands(case, 0, "cpu"))


def judged(function, case):
    job = job_of(case)
    return judge(job.problem, [called(function, job)])[0]


def probed(function, case):
    rounds = probe_of(case).all_rounds(Random(0), 16)
    jobs = [Volley([each], "cpu").batch.job(0) for each in rounds]
    return [(job.problem, called(function, job)) for job in jobs]


def test_the_reference_is_what_autograd_gives_in_fp64_whatever_its_blocks(monkeypatch):
    monkeypatch.setitem(block._MOST_ELEMENTS, "cpu", 2**10)
    cases = drawn(150)
    assert len({(case.mask[:6], case.grad) for case in cases}) > 15
    for case in cases:
        job = job_of(case)
        right = called(SDPA, job, widen=True).flatten(0, 1)
        assert torch.allclose(job.problem.expect().values, right, 1e-9, 1e-11), case.name
    assert any(case.keyless for case in cases)


def test_a_name_a_sweep_and_the_tensors_give_the_case_back():
    cases = drawn(150)
    assert [parse_case(case.name) for case in cases] == cases
    assert list(load_config({"sweeps": list(map(sweep_of, cases))}).cases) == cases
    for case in (case_with(kv_heads=2, form="fused"), case_with(layout="tn", v_dim=8)):
        tensors = {role: Tensor(x.shape, "bfloat16", x.strides) for role, x in case.roles.items()}
        assert ATTENTION.case_of(tensors, {}) == (case, False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kv_heads": 3}, "3 heads of K and V do not divide 4"),
        ({"mask": "random", "mask_shape": "1x1x200x7"}, "does not fit scores of 2x4x200x200"),
        ({"mask": "window=0"}, "causal_end"),
        ({"dtype": "fp64"}, "bf16, fp16 and fp32"),
        ({"form": "expanded", "kv_heads": 2}, "kv_heads: 1"),
        ({"dropout": 0.1}, "dropout"),
    ],
)
def test_an_impossible_sweep_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        case_with(**changes)


@pytest.mark.parametrize("function", [SDPA, planted.attention])
def test_healthy_kernels_pass_the_verdict_and_the_probe(function):
    for case in drawn(80):
        assert judged(function, case).verdict in ("exact", "rounding"), case.name
        assert not any(x.off_limits(y).any() for x, y in probed(function, case)), case.name


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("short_tail_lost", "lost keys: the probe's result lacks keys 192"),
        ("padding_counts", "padding key"),
        ("diagonal_leaks", "leaked keys: the mask let key 63 and every 64 on, to 191 through"),
        ("heads_interleaved", "wrong head"),
        ("splits_overlap", "repeated keys"),
        ("masked_first_tile", "NaN or infinity"),
    ],
)
def test_the_probe_names_a_fault(fault, said):
    case = case_with(**planted.FAULTS[fault])
    assert str(diagnose(probed(getattr(planted, fault), case))[0]).startswith(said)


@pytest.mark.parametrize("fault", planted.FAULTS)
def test_the_probe_or_the_verdict_catches_each_planted_fault(fault):
    function, case = getattr(planted, fault), case_with(**planted.FAULTS[fault])
    is_off = any(x.off_limits(result).any() for x, result in probed(function, case))
    assert is_off or judged(function, case).verdict == "wrong"


def starts_at_zero(q, k, v):
    scores = q.float() @ k.float().mT * q.shape[3] ** -0.5
    weights = (scores - scores.amax(3, keepdim=True).clamp(min=0)).exp()
    return (weights @ v.float() / weights.sum(3, keepdim=True).clamp(min=1e-30)).to(q.dtype)


def one_more_key(q, k, v):
    return SDPA(q, *(F.pad(each, (0, 0, 0, 1)) for each in (k, v)))


def nan_if_low(q, k, v):
    is_low = (q.float() @ k.float().mT).amax(3, keepdim=True) < -800
    return SDPA(q, k, v).masked_fill(is_low, math.nan)


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (starts_at_zero, "low scores: queries whose scores are all far below zero get zeros"),
        (one_more_key, "padding key"),
        (nan_if_low, "NaN or infinity: the probe's result is not finite, only for queries whose"),
        (lambda *x: SDPA(*x) * math.nan, "NaN or infinity: the probe's result is not finite, tho"),
    ],
)
def test_the_probe_tells_apart_the_faults_that_low_scores_show(function, said):
    assert str(diagnose(probed(function, case_with(queries=40, keys=24)))[0]).startswith(said)


def test_a_tiny_result_is_not_put_down_to_the_wrong_keys():
    def padded(q, k, v):
        return SDPA(q, *(F.pad(each, (0, 0, 0, 63)) for each in (k, v)))

    one_key = case_with(batch=1, heads=1, queries=4, keys=1, head_dim=2, dtype="fp32")
    assert diagnose(probed(padded, one_key))[0].label == "padding key"
    two_keys = one_key.changed(queries=1, keys=2, head_dim=1, mask="causal", heads=16)
    said = str(diagnose(probed(lambda q, k, v, is_causal: SDPA(q, k, v), two_keys))[0])
    assert said.startswith("leaked keys: the mask let key 1 through")


def test_a_whole_tile_that_leaks_is_named_among_many_masked_keys():
    case = case_with(batch=1, heads=2, queries=1, keys=255, head_dim=4, mask="causal")
    rounds = probed(lambda q, k, v, is_causal: SDPA(q, k[:, :, :64], v[:, :, :64]), case)
    assert diagnose(rounds)[0].label == "leaked keys"


def eager(q, k, v):
    return (q @ k.mT * q.shape[3] ** -0.5).softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def narrow_sums(q, k, v):
    weights = (q.float() @ k.float().mT / 8).softmax(-1)
    out = torch.zeros_like(q)
    for some, values in zip(weights.split(16, 3), v.split(16, 2), strict=True):
        out = (out + some @ values.float()).to(q.dtype)
    return out


def in_tf32(q, k, v):
    return SDPA(*((x.view(torch.int32) & ~0x1FFF).view(torch.float32) for x in (q, k, v)))


@pytest.mark.parametrize(
    ("function", "changes", "label"),
    [
        (eager, {}, "narrow scores"),
        (eager, {"grad": "k", "dtype": "fp16"}, "narrow scores"),
        (narrow_sums, {"keys": 2048, "queries": 32}, "narrow sums"),
        (in_tf32, {"dtype": "fp32"}, "TF32"),
        (lambda *x: SDPA(*(y.bfloat16() for y in x)).float(), {"dtype": "fp32"}, "bf16 operands"),
        (lambda *x: SDPA(*x, scale=0.125 * 1.02), {}, "misapplied scale"),
        (planted.padding_counts, {"keys": 223}, "padding key"),
    ],
)
def test_the_verdict_names_a_loss_or_a_fault(function, changes, label):
    assert judged(function, case_with(**changes)).detail.label == label


@pytest.mark.parametrize(
    "name",
    [
        "8x3x9x3x32/fp32/tn/mask=bias/inputs=outliers/grad=v",
        "7x5x3x16x224/fp32/tt/mask=causal/scale=0.4/inputs=zeros/grad=v",
        "8x3x3x3x512/fp32/nn/scale=1.9/inputs=zeros/grad=k",
        "8x3x3x3x256/fp32/nn/mask=bias/scale=0.7/inputs=zeros/grad=q",
        "8x3x9x3x256/fp32/nn/mask=causal/scale=1/inputs=zeros",
        "8x3x3x5x512/fp32/nn/scale=0.04/inputs=positive/grad=q",
    ],
)
def test_tiny_weights_and_wide_heads_are_healthy_on_tensor_cores(name):
    case = parse_case(f"attention/{name}")
    job = Job.of(case, make_operands(case, 7, "cpu"))
    healthy = on_tensor_cores(job.problem).reshape(job.whole)
    verdicts = [each.verdict for each in judge(job.problem, [healthy, healthy * 1.01])]
    assert verdicts == ["rounding", "wrong"]


@pytest.mark.parametrize(("grad", "error"), [("none", 1e-4), ("k", 2e-4), ("v", 1e-4)])
def test_that_allowance_hides_no_larger_error(grad, error):
    case = case_with(
        dtype="fp32",
        batch=1,
        heads=2,
        queries=130,
        keys=130,
        head_dim=256,
        mask="causal",
        scale=0.25,
        grad=grad,
    )
    job = job_of(case)
    off = (called(SDPA, job, widen=True) * (1 + error)).float()
    assert judge(job.problem, [off])[0].verdict in ("reduced", "wrong")


def flushed(values):
    return values.masked_fill(values.abs() < torch.finfo(values.dtype).smallest_normal, 0)


@pytest.mark.parametrize("keys", [2, 5, 64])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_flush_to_zero_is_no_padding_key(dtype, keys):
    case = case_with(dtype=dtype, inputs="subnormal", keys=keys, head_dim=8)

    def wide(q, k, v):
        return SDPA(q.double(), k.double(), v.double()).to(q.dtype)

    assert judged(lambda *x: flushed(wide(*x)), case).detail.label == "flushed subnormals"
    assert judged(lambda q, k, v: wide(q, k, flushed(v)), case).verdict != "wrong"
    assert judged(wide, case).verdict in ("exact", "rounding")


def test_a_loss_does_not_excuse_a_fault_in_another_head():
    def both(q, k, v):
        out = eager(q, k, v)
        out[1, 2, 64:96] *= 1.2
        return out

    found = judged(both, case_with())
    assert (found.verdict, found.place.region) == ("wrong", "batch 1, head 2, queries 64-95")


def test_a_sample_holds_the_first_and_the_last_row_and_says_so(monkeypatch):
    case = case_with()
    monkeypatch.setitem(problem.MOST_WORK, "cpu", case.multiply_adds // 10)
    job = job_of(case)
    right = called(SDPA, job)
    (found,) = judge(job.problem, [right])
    assert str(found.detail) == "partly judged: a sample of 160 of 1,600 queries was judged"
    for place, value in (((0, 0), 1.0), ((7, 199), 1.0), ((3, 101), math.nan)):
        spoilt = right.clone()
        spoilt[place] = value
        assert judge(job.problem, [spoilt])[0].verdict == "wrong"


def test_queries_with_no_one_right_answer_are_counted_and_not_judged():
    case = case_with(batch=1, heads=1, queries=12, keys=8, mask="causal_end")
    operands = make_operands(case, 0, "cpu")
    result = called(SDPA, Job.of(case, operands))
    result[:, :4] = math.nan
    (found,) = judge(to_problem(case, operands), [result])
    assert str(found.detail) == "partly judged: 4 of 12 queries have no one right answer"
    operands["v"][0, 0, 7, 3] = math.nan  # which only the last query may see
    assert judge(to_problem(case, operands), [result])[0].detail.label == "NaN or infinity"
    result[:, :, 3] = math.nan
    assert "11 of 12 queries" in judge(to_problem(case, operands), [result])[0].detail.text


@pytest.mark.parametrize("grad", "kv")
def test_a_keys_gradient_is_judged_beside_queries_with_no_key(grad):
    def spreads_nan(q, k, v, attn_mask):
        return (q @ k.mT / 8 + attn_mask.to(q.dtype).log()).softmax(3) @ v

    def hides_nan(q, k, v, attn_mask):
        return spreads_nan(q, k, v, attn_mask).nan_to_num(0)

    case = case_with(queries=40, keys=24, mask="causal_end", grad=grad)
    for problem_, result in probed(SDPA, case):
        assert not problem_.off_limits(result).any() and problem_.off_limits(result * 2).any()
    assert all(x.off_limits(result).any() for x, result in probed(hides_nan, case))
    assert not judged(SDPA, case).detail
    assert judged(hides_nan, case).detail.label == "NaN or infinity"
    with pytest.raises(Unsupported, match="its NaN for a query with no key"):
        judged(spreads_nan, case)


@pytest.mark.parametrize(
    ("versions", "is_known"),
    [
        ({"torch": "2.11", "cudnn": "<=9.19"}, True),
        ({"torch": ">=2.9,<2.12"}, True),
        ({"torch": "2.1"}, False),
        ({"cudnn": "<9.19"}, False),
        ({"cublas": "<14"}, False),
        ({"device": "CUDA"}, True),
        ({"device": "cpu", "torch": "2.11"}, False),
    ],
)
def test_a_known_fault_holds_for_some_versions_and_devices(versions, is_known):
    entry = {"case": "attention/*", "backend": "torch", "reason": "Reported.", **versions}
    (known,) = load_config({"sweeps": [USUAL], "known": [entry]}).known
    infos = {"torch": {"kind": "torch", "version": "2.11.0+cu130", "cudnn": "9.19.0"}}
    assert is_about(known, Setup("cuda", infos), case_with().name, ["torch"]) == is_known


def test_the_advice_for_a_gpu_is_not_the_cpu():
    entry = {"case": "*", "backend": "torch", "reason": "Reported.", "device": "GPU"}
    with pytest.raises(InputError, match="Did you mean 'cuda'"):
        load_config({"sweeps": [USUAL], "known": [entry]})


def test_rows_that_are_all_rounded_alike_are_not_taken_for_a_padding_key():
    case = case_with(batch=1, heads=3, queries=64, keys=9004, head_dim=16, inputs="positive")
    assert judged(planted.attention, case).verdict == "rounding"


@pytest.mark.parametrize("grad", "qk")
def test_a_backward_pass_may_take_ds_from_the_rounded_weights(grad):
    """As PyTorch's efficient kernel does. In fp16, a sharp softmax's small weights underflow."""
    for queries, keys in ((1, 4), (2, 9), (3, 40), (70, 70)):
        case = case_with(queries=queries, keys=keys, dtype="fp16", inputs="integers", grad=grad)
        job = job_of(case.changed(head_dim=8 if keys < 10 else 64))
        q, k, v, g = (getattr(job.problem, role).float() for role in "qkvg")
        weights = (q @ k.mT * job.case.factor).softmax(-1).half().float()
        total = (g * (weights @ v).half()).sum(-1, keepdim=True)
        slopes = (weights * (g @ v.mT - total) * job.case.factor).half().float()
        result = (slopes @ k if grad == "q" else slopes.mT @ q).half()
        assert judge(job.problem, [result])[0].verdict == "rounding", job.case.name

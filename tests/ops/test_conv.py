"""Convolution, from its lowering to each command that takes it."""

import json
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import warm
from program import call
from trials.convolutions import tiled_trial, transformed_trial

import parity
from parity.audit.rounds import probe_of
from parity.backends.calls import source_of
from parity.core.config import BackendSpec
from parity.core.formats import FP64
from parity.numerics.operands import make_operands
from parity.numerics.reference import reference
from parity.ops import parse_case, to_product
from parity.ops.conv import CONV
from parity.ops.matmul import MATMUL
from parity.studies.hunt.guide import Guide
from parity.studies.hunt.space import Space
from parity.sweep import load_config
from parity.sweep.writing import sweep_of
from parity.verdict.decision import judge

SMALL = {"op": "conv", "input": "2x4x7x6", "weight": "6x2x3x2", "groups": 2}


def drawn(count):
    guide = Guide(Space((), (), "cpu", every_call=True, ops=[CONV]), Random(0))
    guide.most_work = 2**13
    return [each.case for each in guide.fresh(count)]


def by_autograd(case, operands):
    given = {role: x.double().requires_grad_() for role, x in operands.items()}
    _, *steps = zip(*case.windows, strict=True)
    convolve = getattr(F, f"conv{len(case.kernel)}d")
    out = convolve(given["a"], given["b"], given.get("c"), *steps, case.groups)
    return torch.autograd.grad(out, given[case.grad], given["g"])[0] if case.grad else out


def test_the_product_is_what_autograd_gives():
    cases = [case.changed(inputs="integers") for case in drawn(300)]
    assert len({(len(case.kernel), case.grad) for case in cases}) == 12
    for case in cases:
        operands = {role: x.double() for role, x in make_operands(case, 0, "cpu").items()}
        wide = case.changed(dtype=FP64, out_dtype=FP64)
        lowered = reference(to_product(wide, operands)).reshape(case.result_shape)
        assert torch.equal(lowered, by_autograd(case, operands)), case.name


def test_a_name_and_a_sweep_give_the_case_back():
    cases = list(dict.fromkeys(drawn(100)))
    assert [parse_case(case.name) for case in cases] == cases
    assert list(load_config({"sweeps": list(map(sweep_of, cases))}).cases) == cases
    sweep = {**SMALL, "stride": ["2x2", 2], "padding": "0x1", "bias": True, "channels_last": True}
    (case,) = load_config({"sweeps": [sweep]}).cases
    assert case.name == "conv/2x4x7x6/fp32/tt/weight=6x2x3x2/stride=2/padding=0x1/groups=2/bias=yes"
    assert (case.m, case.n, case.k, case.out_shape) == (3, 12, 12, (2, 6, 3, 4))


@pytest.mark.parametrize("grad", ["", "a", "b", "c"])
def test_the_probe_makes_every_term_live_and_few_at_once(grad):
    case = parse_case("conv/3x130x12x12/bf16/nn/weight=66x65x3x3/groups=2/bias=yes")
    probe = probe_of(case.changed(grad=grad))
    covered = 0
    for round in probe.covering_rounds(Random(0), 99):
        product = to_product(probe.case, probe.operands(round, torch.device("cpu")))
        live = (product.b.mT if grad == "c" else product.a) != 0
        assert live.sum(2).max() <= 128 < product.k
        covered = covered + live.sum(1)
    assert covered.all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": "6x2x3"}, "Both have 3, 4 or 5 sizes"),
        ({"groups": 1}, "the input has 4 channels, and 1 group of 2"),
        ({"weight": "5x2x3x2"}, "5 filters do not divide into 2 groups"),
        ({"stride": "1x2x3"}, "one for each of the 2 axes"),
        ({"dilation": 0}, "one number of 1 or more"),
        ({"dilation": 4}, "spans 9 of a padded height of 7"),
        ({"dtype": "int8"}, "a convolution is all in one of"),
        ({"grad": "c"}, "Add `bias: true`"),
        ({"input": [2, 4, 7, 6]}, "Join its sizes with x"),
        ({"weight": "6,2,3,2"}, "Join its sizes with x"),
        ({"stride": "(2, 1)"}, "one for each axis, like 2x1"),
        ({"padding": "same"}, "one for each axis, like 2x1"),
        ({"shapes": "2x2x2"}, "unknown key 'shapes'"),
        ({"op": ["conv", "bmm"]}, "need a sweep each"),
        ({"padding": 1, "inputs": "nonfinite"}, "no one right answer"),
        ({"input": "2x4x1e7x1e7"}, "past the limit"),
    ],
)
def test_an_impossible_convolution_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        load_config({"sweeps": [SMALL | change]})


def test_a_transform_is_reduced_only_in_a_convolution_and_excuses_no_lost_term():
    named = 0
    for trial in map(transformed_trial, range(200, 230)):
        product, judgement = trial.product, trial.judge("cpu")
        assert judgement.verdict != "wrong", trial.name
        if judgement.detail.label == "fast convolution":
            named += 1
            as_matmul = judge(replace(product, is_convolution=False), [trial.result])[0]
            assert as_matmul.detail.label != "fast convolution"
            middle = product.k // 2
            lost = trial.result - product.a[..., middle, None] * product.b[:, None, middle]
            assert judge(product, [lost])[0].verdict == "wrong", trial.name
    assert named >= 5


def test_tiles_that_meet_in_16_bits_are_reduced_and_excuse_no_lost_term():
    named = 0
    for trial in map(tiled_trial, range(20)):
        product, judgement = trial.product, trial.judge("cpu")
        assert judgement.verdict != "wrong", trial.name
        if "tiles met" in judgement.detail.text:
            named += 1
            middle = product.k // 2
            lost = trial.result - product.a[..., middle, None] * product.b[:, None, middle]
            assert judge(product, [lost])[0].verdict == "wrong", trial.name
    assert named >= 5


def test_a_probed_tree_of_16_bit_sums_is_reduced():
    """As in PyTorch's weight gradient of a depthwise 3-D convolution."""
    name = "conv/7x32x3x4x19/fp16/nn/weight=64x1x3x3x3/stride=4x2x2/groups=32/inputs=uniform/grad=b"
    product = to_product(parse_case(name), make_operands(parse_case(name), 98, "cpu"))
    sums = F.pad(product.a[..., None] * product.b[:, None], (0, 0, 0, 1))
    while sums.shape[2] > 1:
        sums = torch.add(*sums.chunk(2, 2))
    assert judge(product, [sums[:, :, 0]], [True])[0].detail.label == "narrow sums"


def unflipped(a, b, c=None, stride=1, padding=0, groups=1):
    return F.conv2d(a, b.flip(-1), c, stride, padding, 1, groups)


def test_every_kind_of_backend_runs_it():
    sweep = {**SMALL, "stride": "2x1", "padding": 1, "bias": True, "layout": ["nn", "tt"]}
    sweeps = [{**sweep, "grad": ["none", "all"]}, {**SMALL, "dilation": 2}]
    backends = {"kernel": {}, "torch": {}, "paddle": {}, "mine": unflipped}
    rows = parity.run({"backends": backends, "sweeps": sweeps}, device="cpu").results
    healthy, mine = rows[rows["backend"] != "mine"], rows[rows["backend"] == "mine"]
    assert set(healthy["verdict"]) <= {"exact", "rounding"} and len(healthy) == 27
    assert set(healthy["evidence"]) == {"probed"}
    assert list(mine["verdict"] == "wrong") == [True, True, True, False] * 2 + [False]
    assert "lacks the keyword 'dilation'" in mine["detail"].iloc[-1]


def test_a_matmul_function_takes_none_of_the_convolutions_in_edges():
    spec = BackendSpec("mine", "python")
    sources = [source_of(x, spec, "cpu") for x in load_config("edges").cases if x.op == "conv"]
    assert sources and all(set(each.keywords) - set(MATMUL.signature[1]) for each in sources)


FAULTY = """
import torch.nn.functional as F
def conv(a, b, c=None, stride=1, padding=0, dilation=1, groups=1):
    if dilation != 1:
        b = b.clone()
        b[:, -1] = 0
    return getattr(F, f"conv{a.ndim - 2}d")(a, b, c, stride, padding, dilation, groups)
"""


def test_a_hunt_finds_a_fault_with_its_rule_and_a_script(tmp_path):
    (tmp_path / "mine.py").write_text(FAULTY)
    flags = "--op", "conv", "--dtype", "fp32", "--seconds", 1, "--device", "cpu", "--out", "hunt"
    env = {"TORCH_PYTHON": warm.python("torch")}
    arguments = "hunt", "--function", "mine.py:conv", *flags, "--repro", "bug.py"
    assert "Next: python bug.py" in call(*arguments, status=1, cwd=tmp_path, env=env)
    fault = json.loads((tmp_path / "hunt/hunt.json").read_text())["faults"][0]
    assert fault["rule"]["rule"] == "there is dilation" and "dropped terms" in fault["detail"]
    assert parse_case(fault["smallest"]).multiply_adds < 100
    assert "import parity" not in (tmp_path / "bug.py").read_text()


def network():
    torch.manual_seed(0)
    first, second = torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.Conv2d(8, 4, 3, groups=2, dilation=2)
    return torch.nn.Sequential(first, torch.nn.ReLU(), second), torch.randn(2, 3, 12, 12)


PORT = """
import sys, numpy as np, paddle
given, last = np.load("weights.npz"), {"data_format": "NHWC"}
first = paddle.nn.Conv2D(3, 8, 3, 2, 1, **last)
second = paddle.nn.Conv2D(8, 4, 3, groups=2, dilation=2, **last)
model = paddle.nn.Sequential(first, paddle.nn.ReLU(), second)
state = {name: given[name] for name in model.state_dict()}
if sys.argv[1] == "flipped":
    state["2.weight"] = state["2.weight"][..., ::-1].copy()
model.set_state_dict(state)
model(paddle.to_tensor(given["x"].transpose(0, 2, 3, 1).copy())).square().sum().backward()
"""


def test_traces_judge_it_and_align_across_frameworks(tmp_path):
    model, x = network()
    with parity.trace(tmp_path / "torch"):
        model(x).square().sum().backward()
    np.savez(tmp_path / "weights", x=x.numpy(), **model.state_dict())
    (tmp_path / "port.py").write_text(PORT)
    for port in ("right", "flipped"):
        call(
            "trace", "--out", port, "--python", warm.python("paddle"), "port.py", port, cwd=tmp_path
        )
    for name in ("torch", "right"):
        run = parity.read_run(tmp_path / name)
        assert list(run.results["grad"]) == ["", "", "a", "b", "b"]
        assert list(run.results["layer"]) == ["0", "2", "2", "2", "0"]
        assert set(run.results["verdict"]) <= {"exact", "rounding"}
        assert not run.info.config["unrecorded"]
    call("align", "torch", "right", cwd=tmp_path)
    assert "weight" in call("align", "torch", "flipped", cwd=tmp_path, status=1)


def test_a_capture_runs_with_its_operands(tmp_path):
    model, x = network()
    with parity.capture(tmp_path, operands=True) as seen:
        model(x.contiguous(memory_format=torch.channels_last)).sum().backward()
        F.conv_transpose1d(torch.ones(1, 1, 3), torch.ones(1, 1, 2))
    assert seen.notes == {"not recorded: a transposed convolution (aten.convolution)": 1}
    assert [case.layout for case in seen.calls] == ["tn"] * 5
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text() + "backends: [torch]\n")
    assert set(parity.run(config, device="cpu").results["verdict"]) <= {"exact", "rounding"}


@pytest.mark.gpu
def test_cudnns_tf32_is_named_and_can_be_turned_off():
    sweep = {"op": "conv", "input": "8x64x32x32", "weight": "64x64x3x3", "channels_last": True}
    backends = {"kernel": {}, "torch": {}, "exact": {"kind": "torch", "tf32": False}}
    rows = parity.run({"backends": backends, "sweeps": [sweep]}, device="cuda").results
    assert list(rows["verdict"]) == ["rounding", "reduced", "rounding"]
    assert rows["label"][1] == "TF32"

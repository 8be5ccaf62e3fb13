"""Layers, gradients and updates: what a trace keeps of them, and what `align` makes of it."""

import copy
import ctypes
import itertools
import subprocess
import sys
from functools import partial

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from program import call, environment
from torch import nn
from trials import llama
from trials.layers import Function, X, blamed, network, place, replaced, said

import parity
from parity.report.align import summarize_alignment
from parity.tracing import stage
from parity.worker import driver, recorder, torch_recorder, torch_transfer


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_last_layer_that_is_no_matmul(aligned):
    model = network()
    a, b = (partial(nn.Sequential(model, nn.Softmax(axis)), X) for axis in (1, 0))
    assert place(aligned(a, b)) == [0, "forward", "1", "output"]
    assert aligned(a, partial(nn.Sequential(model), X)).exit_status() == 1


def test_a_last_layer_that_the_other_side_may_apply_unseen_needs_a_mark(aligned):
    model, softmax = network(), nn.Softmax(1)
    alignment = aligned(lambda: softmax(model(X)), lambda: model(X).softmax(1))
    assert alignment.exit_status() == 3 and "parity.mark" in said(alignment)
    marked = lambda last: lambda: parity.mark("p", last(model(X)))  # noqa: E731
    alignment = aligned(marked(softmax), marked(lambda y: y.softmax(1)))
    assert alignment.ok and "What follows the last layer" not in said(alignment)
    assert "What follows the last layer" in said(aligned(lambda: model(X).sum(), lambda: model(X)))
    assert place(aligned(marked(softmax), marked(torch.sigmoid)))[2:] == ["p", "mark"]
    assert aligned(marked(torch.sin), lambda: model(X)).exit_status() == 3


def test_a_mark_does_nothing_outside_a_trace_and_takes_only_tensors(traced):
    assert parity.mark("x", [1.0]) is None
    with pytest.raises(TypeError, match="takes a PyTorch or Paddle tensor"):
        traced(lambda: parity.mark("x", [1.0]))


def test_one_fault_does_not_hide_the_next(aligned):
    model = network()
    other = replaced(model, _1=nn.LayerNorm(32, 1e-4), _2=nn.SiLU())
    assert blamed(aligned(partial(model, X), partial(other, X))) == ["1", "2"]


def test_other_module_trees_and_layouts(aligned):
    first, norm, _, last = model = network()
    by_columns = Function(lambda x: F.gelu(x))
    bare = Function(lambda x: F.linear(x, first.weight))
    other = Function(
        lambda x, bare, gelu, norm, last: last(gelu(norm(bare(x) + first.bias).T).T),
        *(bare, by_columns, norm, last),
    )
    square = torch.randn(32, 32)
    for a, b in itertools.permutations([partial(model, square), partial(other, square)]):
        assert (alignment := aligned(a, b)).ok, alignment.layers.to_string()


def test_a_view_of_another_branchs_tensor_excuses_no_layer(aligned):
    def program(norm):
        def mix(x, norm, first, second):
            return norm(x) + second(first(x).view(24, 4, 8)).flatten(1)

        return partial(Function(mix, norm, nn.Tanh(), nn.GELU()), X)

    other = Function(lambda x: F.layer_norm(x, [32], eps=1e-3))
    norm = nn.LayerNorm(32, elementwise_affine=False)
    assert place(aligned(program(norm), program(other)))[2:] == ["layers.0", "output"]


def test_a_last_bias_is_decided_by_its_layers_output(aligned):
    layer = nn.Linear(32, 32)
    after = Function(lambda x, own: x @ own.weight.T + own.bias, layer)
    without = Function(lambda x, own: x @ own.weight.T, layer)
    assert aligned(partial(layer, X), partial(after, X)).ok
    assert aligned(partial(layer, X), partial(without, X)).exit_status() == 1


def test_in_16_bits_a_layer_is_held_to_its_own_inputs(aligned):
    model = nn.Sequential(*network(), *network(), Function(lambda x: x))
    narrow = copy.deepcopy(model).bfloat16()
    healthy = aligned(partial(model, X), partial(narrow, X.bfloat16()))
    [ranking, _] = summarize_alignment(healthy).tables
    assert healthy.ok and ranking.title == "Layers that add the most error"
    other = replaced(narrow, _2=Function(lambda x: 1.08 * F.gelu(x)))
    assert blamed(aligned(partial(narrow, X.bfloat16()), partial(other, X.bfloat16()))) == ["2"]


@pytest.mark.parametrize("factor", [1.0, 1.04])
def test_in_16_bits_a_gradients_factor_shows_within_its_allowance(aligned, factor):
    def run(dtype, factor):
        model = copy.deepcopy(start).to(dtype)
        model[3].weight.register_hook(lambda gradient: factor * gradient)
        model(X.to(dtype)).float().sin().sum().backward()

    start = network()
    alignment = aligned(partial(run, torch.float32, 1), partial(run, torch.bfloat16, factor))
    assert blamed(alignment) == ["3"] * (factor > 1) and alignment.ok == (factor == 1)
    assert not (alignment.layers.eval("distance > allowed") & (factor > 1)).any()
    assert ("In most gradients, rounding could hide" in said(alignment)) == alignment.ok


def test_a_masked_softmax_does_not_loosen_the_gradients_as_a_relu_does(aligned):
    hidden = torch.ones(24, 32).triu(1).bool()
    model = nn.Sequential(*network(), Function(lambda x: x.masked_fill(hidden, -1e9).softmax(1)))
    alignment = aligned(partial(train, model), partial(train, model, torch.float64))
    assert alignment.layers.query("step == 0 and phase == 'backward'")["allowed"].max() < 1e-4


@pytest.mark.parametrize("stale", [1.0, 1.05, 0.5])
def test_an_fp8_operand_with_another_scale_than_it_was_quantised_by(aligned, stale):
    def run(headroom, stale):
        scale = X.abs().max() * headroom / 448
        a, b = (x.to(torch.float8_e4m3fn) for x in (X / scale, X[:16]))
        torch._scaled_mm(a, b.T, scale * stale, torch.ones(()), out_dtype=torch.float32)

    alignment = aligned(partial(run, 1, 1), partial(run, 1.3, stale))
    assert alignment.exit_status() == (stale != 1), alignment.calls.to_string()


def attention(x, qkv):
    q, k, v = qkv(x).chunk(3, -1)
    return (q @ k.T / 6).softmax(-1) @ v


def train(model, dtype=torch.float32, clears=True, pieces=1, frozen=False, **settings):
    model = copy.deepcopy(model).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), **settings)
    model[1].weight.requires_grad_(not frozen)
    for _ in range(3):
        for rows in X.to(dtype).chunk(pieces):
            model(rows).sin().sum().backward()
        optimizer.step()
        if clears:
            optimizer.zero_grad(set_to_none=dtype == torch.float32)


def test_a_gradient_of_mere_noise_is_not_blamed_nor_its_update(aligned):
    """A third of the last bias is K's, which no output depends on."""
    model = nn.Sequential(*network(), Function(attention, nn.Linear(32, 96)))
    alignment = aligned(partial(train, model), partial(train, model, torch.float64))
    assert alignment.ok, alignment.first
    assert alignment.layers.query("phase == 'update'")["distance"].max() > 0.1
    assert set(alignment.calls["step"]) == set(alignment.layers["step"]) == {0, 1, 2}


@pytest.mark.parametrize(
    ("mistake", "step", "phase"),
    [
        ({"pieces": 2}, None, None),
        ({"weight_decay": 0.02}, 0, "update"),
        ({"betas": (0.9, 0.99)}, 1, "update"),
        ({"clears": False}, 1, "backward"),
        ({"frozen": True}, 0, "backward"),
    ],
    ids=str,
)
def test_a_mistake_in_training_is_named_at_its_step(aligned, mistake, step, phase):
    model = network()
    alignment = aligned(partial(train, model), partial(train, model, **mistake))
    assert alignment.ok if step is None else place(alignment)[:2] == [step, phase]


def convolutions():
    layers = [nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    layers += [nn.Conv2d(16, 16, 3), nn.GroupNorm(4, 16), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16, 10)), torch.randn(8, 3, 16, 16)


def encoder():
    return nn.TransformerEncoderLayer(32, 4, 64, 0.0, batch_first=True), torch.randn(3, 9, 32)


@pytest.mark.parametrize("make", [convolutions, encoder])
def test_training_and_then_evaluating_in_other_formats(traced, make):
    def run(dtype):
        model, x = copy.deepcopy(start).to(dtype), inputs.to(dtype)
        model(x).float().sin().mean().backward()
        torch.optim.SGD(model.parameters(), 0.02).step()
        with torch.no_grad():
            model.eval()(x)

    torch.manual_seed(1)
    start, inputs = make()
    single = traced(partial(run, torch.float32))
    for dtype in (torch.float64, torch.bfloat16):
        assert (alignment := parity.align(single, traced(partial(run, dtype)))).ok, alignment.first


def test_compiled_code_is_the_same_and_aligns_under_its_own_names(traced):
    def run(model, inner):
        graphs = []
        torch._dynamo.reset()
        compiled = torch.compile(inner, backend=lambda graph, _: graphs.append(graph.code) or graph)
        nn.Sequential(model, compiled)(X)
        return graphs

    model, inner, graphs = network(), network(), []
    compiled = traced(lambda: graphs.extend(run(model, inner)))
    assert graphs == run(model, inner) and len(graphs) == 1
    alignment = parity.align(traced(partial(nn.Sequential(model, inner), X)), compiled)
    assert alignment.ok and "1" in set(alignment.layers["layer_b"])
    assert "_orig_mod" not in alignment.layers.to_string() + alignment.calls.to_string()
    other = nn.Sequential(model, replaced(inner, _2=nn.ReLU()))
    assert parity.align(traced(partial(other, X)), compiled).exit_status() == 1


def test_a_trace_that_is_not_judged_says_so_and_aligns_with_one_that_is(traced, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import parity, torch\ntorch.manual_seed(0)\n"
        "parity.mark('y', torch.nn.Linear(8, 4)(torch.randn(3, 8)).exp())"
    )
    output = call("trace", "--out", tmp_path / "bare", "--no-judge", script)
    assert output.startswith("Nothing was judged, as asked: 1 call and 5 tensors")
    judged = traced(lambda: exec(script.read_text()), judge=True)
    output = call("align", tmp_path / "bare", judged, "--out", tmp_path / "out")
    assert "every output is bit-identical. Nothing was judged in trace A." in output
    assert "y" in set(pd.read_csv(tmp_path / "out/layers.csv")["layer_a"])


@pytest.mark.parametrize("is_shared", [True, False])
def test_held_tensors_arrive_in_order_through_the_buffer_or_the_host(
    traced, monkeypatch, is_shared
):
    """The driver's calls are played by the host's memory."""
    model, buffer, copies = network(), torch.empty(2**20, dtype=torch.uint8), []
    program = partial(train, model)
    direct = traced(program, judge=True)
    for module in (torch_transfer, torch_recorder):
        monkeypatch.setattr(module, "is_held", lambda tensor: True)
    monkeypatch.setattr(recorder, "_BATCH_MESSAGES", 20)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "device", torch.device)
    monkeypatch.setattr(driver, "allocate", lambda size: buffer.data_ptr())
    monkeypatch.setattr(driver, "copy", lambda *x: copies.append(ctypes.memmove(*x)))
    for name in ("export", "free"):
        monkeypatch.setattr(driver, name, str)
    if is_shared:
        monkeypatch.setattr(stage, "_on_gpu", partial(torch.empty, dtype=torch.uint8))
    else:
        monkeypatch.setattr(stage, "_on_gpu", lambda size: torch.empty(-1))
    held = traced(program, judge=True)
    rows = [
        parity.read_run(x).results[["case", "input_hash", "output_hash"]] for x in (direct, held)
    ]
    pd.testing.assert_frame_equal(*rows)
    assert parity.align(direct, held).exit_status("different") == 0
    assert (len(copies) > 3 * len(rows[0])) == is_shared


@pytest.mark.gpu
@pytest.mark.parametrize("judge", [True, False])
def test_a_gpus_trace_aligns_with_a_cpus(traced, judge):
    def on(device):
        model, x = copy.deepcopy(start).to(device), X.to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        model(x).sin().sum().backward()
        optimizer.step()

    start = network()
    alignment = parity.align(traced(partial(on, "cpu")), traced(partial(on, "cuda"), judge))
    assert alignment.ok and "unmatched" not in {*alignment.layers.origin, *alignment.calls.origin}


@pytest.mark.long
def test_mistakes_in_a_port_of_llama(tmp_path):
    mistakes = {f"paddle,mistake={name}": where for name, where in llama.MISTAKES.items()}
    command = [sys.executable, llama.__file__, tmp_path, "torch", "paddle", *mistakes]
    ran = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert parity.align(tmp_path / "torch", tmp_path / "paddle").ok
    for version, where in mistakes.items():
        first = parity.align(tmp_path / "torch", tmp_path / version).first
        assert (first["layer_b"], first["phase"]) == where, version

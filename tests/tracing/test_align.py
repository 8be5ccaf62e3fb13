"""Pairs of PyTorch programs that do the same in other ways, or nearly the same."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from program import ROOT, call
from torch import nn

import parity
from parity.core.errors import InputError
from parity.tracing.judging import sketch
from parity.tracing.origins import FAULTS
from parity.tracing.sketch import distance


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def aligned(tmp_path):
    """Traces both programs, and backward from any output that has a gradient."""
    numbers = itertools.count()

    def trace(program):
        with parity.trace(folder := tmp_path / str(next(numbers))):
            output = program()
            if output is not None and output.requires_grad:
                output.sin().sum().backward()
        return folder

    return lambda a, b: parity.align(trace(a), trace(b))


def origins(alignment):
    return alignment.calls["origin"].tolist()


def blamed(alignment):
    return [(x.pairing.b.place, x.origin) for x in alignment.rulings if x.origin in FAULTS]


def assert_agree(alignment):
    assert alignment.ok and "unmatched" not in origins(alignment), alignment.calls.to_string()
    assert alignment.calls["output_distance"].max() < 1e-5


def mlp(width=24, depth=3, activation=nn.ReLU):
    layers = [x for _ in range(depth) for x in (nn.Linear(width, width), activation())]
    return nn.Sequential(*layers[:-1])


@pytest.mark.parametrize("shape", [(1, 40, 24), (1, 3000, 70), (6, 100, 9), (1, 1, 5)])
def test_a_sketch_measures_any_kind_of_difference(shape):
    x = torch.randn(shape, dtype=torch.float64) + 1
    one = torch.zeros(shape)
    one[-1, -1, -1] = 1
    for change in (torch.randn(shape), torch.randn(shape[2]).expand(shape), x, one):
        true = 1e-6 * change.norm() / x.norm()
        y = (x + 1e-6 * change).mT.contiguous()
        assert 0.5 < distance(sketch(x), sketch(y).transposed()) / true < 2


def test_equal_runs_are_identical(aligned):
    model, x = mlp(), torch.randn(5, 24)
    alignment = aligned(lambda: model(x), lambda: model(x))
    assert set(origins(alignment)) == {"none"} and alignment.exit_status("different") == 0


def test_other_layouts_batches_and_an_unfused_bias(aligned):
    model, x = mlp(), torch.randn(2, 6, 24)

    def by_columns():
        y = x.flatten(0, 1).T
        for number, layer in enumerate(model[::2]):
            y = layer.weight @ (y.relu() if number else y) + layer.bias[:, None]
        return y

    assert_agree(aligned(lambda: model(x), by_columns))


@pytest.mark.parametrize("sizes", [(8, 8, 8), (32, 8, 8), (200, 200, 200), (896, 128, 128)])
def test_fused_against_split(aligned, sizes):
    fused, x = nn.Linear(16, sum(sizes)), torch.randn(5, 16, requires_grad=True)
    parts = nn.ModuleList(nn.Linear(16, size) for size in sizes)
    for part, weight, bias in zip(
        parts, fused.weight.split(sizes), fused.bias.split(sizes), strict=True
    ):
        part.load_state_dict({"weight": weight, "bias": bias})

    def split():
        return torch.cat([part(x) for part in parts[::-1]][::-1], 1)

    assert_agree(aligned(lambda: fused(x), split))
    parts[1].bias.data[3] += 1e-3
    assert blamed(aligned(lambda: fused(x), split)) == [(1, "weights")]


@pytest.mark.parametrize("scale", [0.5, 1])
def test_attention_by_token_or_by_batch_with_its_scale_anywhere(aligned, scale):
    layer, x = nn.MultiheadAttention(16, 4, batch_first=True), torch.randn(3, 5, 16)
    layer.in_proj_bias.data.normal_()

    def written_out():
        parts = zip(layer.in_proj_weight.chunk(3), layer.in_proj_bias.chunk(3), strict=True)
        q, k, v = (F.linear(x, *each).view(3, 5, 4, 4).transpose(1, 2) for each in parts)
        mixed = (q @ k.mT * scale).softmax(-1) @ v
        return layer.out_proj(mixed.transpose(1, 2).flatten(2))

    alignment = aligned(lambda: layer(x, x, x)[0], written_out)
    if scale == 1:
        assert blamed(alignment) == [(3, "between")]
        assert alignment.first["hint"] == "the left operand is 2 times as large in trace B"
    else:
        assert alignment.ok and "unmatched" not in origins(alignment)


def test_a_sum_of_gradients_does_not_excuse_one_of_its_terms(aligned):
    weight, x = torch.randn(24, 8), torch.randn(5, 8, requires_grad=True)

    def split():
        first, *others = (x @ part.T for part in weight.chunk(3))
        return torch.cat([0.99 * first + 0.01 * first.detach(), *others], 1)

    assert blamed(aligned(lambda: x @ weight.T, split)) == [(5, "between")]


def test_rows_in_an_order_that_no_transpose_gives(aligned):
    model, x = mlp(), torch.randn(12, 24)
    assert blamed(aligned(lambda: model(x), lambda: model(x.roll(1, 0)))) == [(0, "between")]


def test_rounding_may_grow_with_depth_and_under_autocast(aligned):
    model, x = mlp(64, 12), torch.randn(32, 64)
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
    wide = copy.deepcopy(model).double()
    for other in (lambda: wide(x.double()), torch.autocast("cpu")(lambda: model(x).float())):
        alignment = aligned(lambda: model(x), other)
        assert alignment.ok and set(origins(alignment)) == {"call"}


def test_a_weight_differs_under_autocast_too(aligned):
    model, x = mlp(), torch.randn(5, 24)
    other = copy.deepcopy(model)
    other[2].weight.data = other[2].weight.data.T
    alignment = aligned(*(torch.autocast("cpu")(lambda m=m: m(x)) for m in (model, other)))
    assert blamed(alignment) == [(1, "weights")]


def test_two_faults_are_both_blamed_and_one_element_is_enough(aligned):
    model, x = mlp(), torch.randn(5, 24)
    other = copy.deepcopy(model)
    other[0].weight.data[7, 9] += 1e-6
    other[3] = nn.SiLU()
    assert blamed(aligned(lambda: model(x), lambda: other(x))) == [(0, "weights"), (2, "between")]


def test_a_bias_left_out_of_the_last_layer(aligned):
    model, x = mlp(), torch.randn(5, 24)
    other = copy.deepcopy(model)
    other[4].bias = None
    with torch.no_grad():
        alignment = aligned(lambda: model(x), lambda: other(x))
    assert alignment.first[["layer_b", "origin", "value"]].tolist() == ["4", "layer", "output"]
    assert blamed(aligned(lambda: model(x), lambda: other(x))) == [(2, "arguments")]  # backward


def test_another_alpha_is_blamed_and_not_the_call_after_it(aligned):
    c, a, b = torch.randn(3, 8, 8)
    programs = (lambda alpha=alpha: torch.addmm(c, a, b, alpha=alpha) @ b for alpha in (1, 2))
    assert origins(aligned(*programs)) == ["arguments", "upstream"]


@pytest.mark.parametrize(("rate", "faults"), [(0.1, []), (0.11, [(8, "weights")])])
def test_trained_weights_follow_from_their_gradients(aligned, rate, faults):
    start, x = mlp(activation=nn.Tanh), torch.randn(16, 24)

    def train(model, rate, loss):
        optimizer = torch.optim.SGD(model.parameters(), rate)
        for _ in range(3):
            optimizer.zero_grad()
            loss(model(x)).backward()
            optimizer.step()

    alignment = aligned(
        lambda: train(copy.deepcopy(start), 0.1, lambda y: y.square().mean()),
        lambda: train(copy.deepcopy(start), rate, lambda y: (y.norm() ** 2) / y.numel()),
    )
    assert blamed(alignment)[:1] == faults and set(origins(alignment)) != {"none"}


def test_another_order_of_summation_is_the_calls_own(aligned):
    a, b = torch.randn(40, 3000), torch.randn(3000, 40)

    def in_halves():
        return a[:, :1600] @ b[:1600] + a[:, 1600:] @ b[1600:]

    alignment = aligned(lambda: (a @ b).relu() @ a, lambda: in_halves().relu() @ a)
    assert origins(alignment) == ["call", "call", "upstream"] and alignment.ok
    assert alignment.rulings[0].is_rounding and alignment.exit_status("different") == 1


def test_calls_before_an_agreeing_pair_fail_only_when_asked(aligned):
    model, x = mlp().requires_grad_(False), torch.randn(5, 24)

    def with_a_long_start():
        for _ in range(70):
            torch.randn(5, 24) @ torch.randn(24, 24)
        model(x)

    alignment = aligned(lambda: model(x), with_a_long_start)
    assert origins(alignment) == ["unmatched"] * 70 + ["none"] * 3
    assert (alignment.exit_status(), alignment.exit_status("different")) == (0, 1)


@pytest.mark.parametrize(("width", "status"), [(24, 1), (20, 3)])
def test_unrelated_models(aligned, tmp_path, width, status):
    aligned(lambda: mlp()(torch.randn(5, 24)), lambda: mlp(width)(torch.randn(5, width)))
    output = call("align", "0", "1", cwd=tmp_path, status=status)
    assert output.startswith("These traces look unrelated")


def test_folders_that_are_no_traces(aligned, tmp_path):
    aligned(*[lambda: torch.ones(2, 2) @ torch.ones(2, 2)] * 2)
    assert "is not a trace" in call("align", "0", ".", cwd=tmp_path, status=2)
    assert "overwritten" in call("align", "0", "1", "--out", "1", cwd=tmp_path, status=2)
    with pytest.raises(InputError, match="holds a run of `parity run`"):
        parity.align(tmp_path / "0", ROOT / "tests/data/run-v1")
    results = tmp_path / "0/results.csv"
    whole = results.read_bytes()
    results.write_bytes(whole.splitlines(keepends=True)[0])
    with pytest.raises(InputError, match="has 0 of the trace's 1 calls"):
        parity.align(tmp_path / "0", tmp_path / "1")
    results.write_bytes(whole)
    sketches = tmp_path / "1/sketches.bin"
    sketches.write_bytes(sketches.read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        parity.align(tmp_path / "0", tmp_path / "1")

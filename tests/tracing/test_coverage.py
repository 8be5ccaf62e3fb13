"""An alignment passes only what it compared, and blames no healthy program.

Each pair of programs is aligned both ways round.
"""

from functools import cache, partial

import pytest
import torch
import torch.nn.functional as F
from program import ROOT, call
from torch import nn
from torch.utils.checkpoint import checkpoint

import parity
from parity.report.align import summarize_alignment
from parity.tracing.judging import sketch
from parity.tracing.layer_rows import LayerRow
from parity.tracing.origins import FAULTS
from parity.tracing.sketch import are_identical, nonfinite_values_differ
from parity.tracing.trace import trace_block

INF, NAN = torch.inf, torch.nan
with torch.random.fork_rng(devices=[]):
    torch.manual_seed(0)
    LAYERS = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
    X, Y, W = torch.randn(3, 16, 16)
    BIAS, LONG = torch.randn(16), torch.randn(302, 16)
    HEADS = torch.randn(2, 6, 5, 7)
HIDDEN = torch.ones(16, 16).triu(1).bool()
HEAD = LAYERS[3]


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    @cache
    def trace(program):
        with trace_block(folder := tmp_path_factory.mktemp("trace"), lambda run: None):
            program()
        return folder

    return trace


def chain(*numbers, x=X):
    for number in numbers:
        x = 2 * LAYERS[number](x).tanh()
    return x


def two(x=X):
    return chain(0, 1, x=x)


def three():
    return chain(0, 1, 2)


def train(forward=three, loss=torch.sin):
    loss(forward()).sum().backward()


def with_frozen_middle():
    middle = F.linear(chain(0), LAYERS[1].weight.detach(), LAYERS[1].bias)
    return chain(2, x=2 * middle.tanh())


def attend(fused, causal=True, then=HEAD):
    h = chain(0).view(1, 16, 2, 8).transpose(1, 2)
    if fused:
        mixed = F.scaled_dot_product_attention(h, h, h, is_causal=causal)
    else:
        mixed = (h @ h.mT / 8**0.5).masked_fill(HIDDEN, -INF).softmax(-1) @ h
    return then(mixed.transpose(1, 2).reshape(16, 16))


def only_attention(fused):
    h = HEADS.clone().requires_grad_()
    mixed = (
        F.scaled_dot_product_attention(h, h, h) if fused else (h @ h.mT / 7**0.5).softmax(-1) @ h
    )
    mixed.sum().backward()


def masked(value, hidden=HIDDEN):
    return torch.addmm(torch.zeros(16, 16).masked_fill(hidden, value), X, Y).softmax(-1) @ W


def addmm(c=BIAS, a=X, **scalars):
    return torch.addmm(c, a, W, **scalars)


def fp8(scale_a=1.0, scale_b=1.0):
    a, b = (each.to(torch.float8_e4m3fn) for each in (X, W))
    scales = torch.tensor(scale_a), torch.tensor(scale_b)
    return torch._scaled_mm(a, b.T, *scales, out_dtype=torch.float32)


def spoiled(value, row=3, x=X):
    x = x.clone()
    x[3, 5] = x[4, 5] = 0
    x[row, 5] = value
    return x


def bias_after():
    return chain(0) @ HEAD.weight.T + HEAD.bias


def bias_inside():
    return HEAD(chain(0))


def no_bias():
    return F.linear(chain(0), HEAD.weight)


def then_more(program):
    return lambda: two(program().tanh())


def in_pieces(*sizes, x=X):
    return lambda: [two(rows) for rows in x.split(sizes)]


HEALTHY = {
    "the same": (three, three),
    "fused attention": (partial(attend, True), partial(attend, False)),
    "fused attention, trained": tuple(partial(train, partial(attend, x)) for x in (True, False)),
    "fused attention at the end": tuple(partial(attend, x, then=torch.sin) for x in (True, False)),
    "fused attention, repeated": (
        lambda: [attend(True) for _ in range(2)],
        lambda: [attend(False) for _ in range(2)],
    ),
    "a warm-up": (three, lambda: (chain(0, x=Y), three())),
    "checkpointed layers": (
        train,
        lambda: train(lambda: chain(2, x=checkpoint(two, X, use_reentrant=False))),
    ),
    "a checkpointed function": (
        lambda: train(lambda: (chain(0) @ HEAD.weight).tanh()),
        lambda: train(
            lambda: checkpoint(lambda h: (h @ HEAD.weight).tanh(), chain(0), use_reentrant=False)
        ),
    ),
    "more sequences": (two, lambda: two(torch.stack([X, Y, W]))),
    "more matrices": (lambda: HEADS[0] @ HEADS[1].mT, lambda: HEADS[0, :2] @ HEADS[1, :2].mT),
    "a loop over heads": (
        lambda: HEADS[0] @ HEADS[1].mT,
        lambda: [q @ k.T for q, k in zip(*HEADS, strict=True)],
    ),
    "token by token": (two, in_pieces(12, 1, 1, 1, 1)),
    "tokens after a long prompt": (partial(two, LONG[:302]), in_pieces(300, 1, 1, x=LONG[:302])),
    "micro-batches": (
        lambda: train(two),
        lambda: [train(partial(two, rows)) for rows in X.chunk(2)],
    ),
    "a bias added after": (then_more(bias_inside), then_more(bias_after)),
    "a last bias that the gradient shows": (
        partial(train, bias_inside, torch.square),
        partial(train, bias_after, torch.square),
    ),
    "a last bias of zeros": (lambda: addmm(torch.zeros(16)), lambda: X @ W),
    "alpha applied after": (
        then_more(lambda: addmm(alpha=3, beta=0)),
        then_more(lambda: 3 * (X @ W)),
    ),
    "alpha applied before": (lambda: addmm(alpha=3), lambda: addmm(a=3 * X)),
    "beta applied before": (lambda: addmm(beta=3), lambda: addmm(3 * BIAS)),
    "beta made up for": (then_more(lambda: addmm(beta=2)), then_more(lambda: addmm() + BIAS)),
    "sums that accumulate": (
        addmm,
        lambda: torch.addmm(torch.addmm(BIAS, X[:, :8], W[:8]), X[:, 8:], W[8:]),
    ),
    "scales that cancel": (fp8, partial(fp8, 2.0, 0.5)),
    "scales applied after": (then_more(partial(fp8, 0.3)), then_more(lambda: 0.3 * fp8())),
    "another number in the mask": (partial(masked, -INF), partial(masked, -1e9)),
    "the same NaN": (lambda: two(spoiled(NAN)), lambda: two(spoiled(-NAN))),
    "the same NaN, in pieces": (lambda: two(spoiled(NAN)), in_pieces(8, 8, x=spoiled(NAN))),
    "the same NaN, by token": (
        lambda: two(spoiled(NAN)),
        lambda: two(spoiled(NAN).view(2, 8, 16).transpose(0, 1).flatten(0, 1)),
    ),
    "the same infinity, transposed": (lambda: spoiled(INF) @ W, lambda: W.T @ spoiled(INF).T),
}

FAULTY = {
    "stops after one layer": ("unmatched", three, partial(chain, 0)),
    "no last layer": ("unmatched", three, two),
    "no middle layer": ("unmatched", three, partial(chain, 0, 2)),
    "no first layer": ("unmatched", three, partial(chain, 1, 2)),
    "no second head": ("unmatched", lambda: (HEAD(h := two()), chain(2, x=h)), three),
    "no last layer, before a call on the input": (
        "unmatched",
        lambda: (three(), HEAD(X)),
        lambda: (two(), HEAD(X)),
    ),
    "no second step": ("unmatched", lambda: (two(), two(Y)), two),
    "no last layer, beside fused attention": (
        "unmatched",
        partial(attend, False),
        partial(attend, True, then=torch.sin),
    ),
    "half of the last layer": (
        "unmatched",
        bias_inside,
        lambda: F.linear(chain(0), HEAD.weight[:8], HEAD.bias[:8]),
    ),
    "no backward": ("unmatched", train, three),
    "one weight gets no gradient": ("unmatched", train, partial(train, with_frozen_middle)),
    "the gradient stops": ("unmatched", train, partial(train, lambda: chain(2, x=two().detach()))),
    "no mask in fused attention": (
        "between",
        partial(attend, True, causal=False),
        partial(attend, False),
    ),
    "the last alpha": ("arguments", addmm, lambda: addmm(alpha=8)),
    "the last beta": ("arguments", addmm, lambda: addmm(beta=1.001)),
    "the last beta, under a given gradient": (
        "arguments",
        *(partial(train, lambda x=x: addmm(a=two(), beta=x), Y.mul) for x in (1, 2)),
    ),
    "beta": ("arguments", then_more(addmm), then_more(lambda: addmm(beta=2))),
    "alpha, within the rounding of bf16": (
        "arguments",
        *(torch.autocast("cpu")(then_more(partial(addmm, alpha=alpha))) for alpha in (1, 1.03)),
    ),
    "the last addend": ("arguments", partial(addmm, Y), partial(addmm, Y.T)),
    "no bias": ("arguments", then_more(bias_inside), then_more(no_bias)),
    "no last bias, which the gradient shows": (
        "arguments",
        partial(train, bias_inside),
        partial(train, no_bias),
    ),
    "the last scale": ("arguments", fp8, partial(fp8, 1.25)),
    "a scale": ("arguments", then_more(fp8), then_more(partial(fp8, 1.0, 1.25))),
    "the last activation": (
        "arguments",
        *(partial(torch._addmm_activation, BIAS, X, W, use_gelu=gelu) for gelu in (True, False)),
    ),
    "no activation": (
        "arguments",
        then_more(lambda: torch._addmm_activation(BIAS, X, W)),
        then_more(addmm),
    ),
    "another mask": ("arguments", partial(masked, -INF), partial(masked, -INF, HIDDEN.triu(2))),
    "NaN against 0": ("between", lambda: two(spoiled(NAN)), lambda: two(spoiled(0))),
    "NaN against infinity": ("between", lambda: two(spoiled(NAN)), lambda: two(spoiled(INF))),
    "infinities of two signs": ("between", lambda: two(spoiled(INF)), lambda: two(spoiled(-INF))),
    "NaN in another row": ("between", lambda: two(spoiled(NAN)), lambda: two(spoiled(NAN, 4))),
    "NaN in one piece": ("between", lambda: two(spoiled(0)), in_pieces(8, 8, x=spoiled(NAN))),
    "NaN in a weight": (
        "weights",
        *(lambda value=value: X @ spoiled(value, x=W).requires_grad_() for value in (0, NAN)),
    ),
    "an overflow": (
        "nonfinite",
        lambda: (300 * X) @ (300 * W),
        lambda: (300 * X).half() @ (300 * W).half(),
    ),
}

UNDECIDED = {
    "no last bias": (bias_inside, no_bias),
    "a last bias added after": (bias_inside, bias_after),
    "no last bias, under a sum": tuple(
        partial(train, x, torch.clone) for x in (bias_inside, no_bias)
    ),
    "no last bias, under a given gradient": tuple(
        partial(train, x, Y.mul) for x in (bias_inside, no_bias)
    ),
    "no bias in one of two heads": (lambda: (addmm(), HEAD(X)), lambda: (X @ W, HEAD(X))),
    "a last alpha with no addend": (lambda: addmm(alpha=8, beta=0), lambda: X @ W),
    "a last activation": (lambda: torch._addmm_activation(BIAS, X, W), addmm),
    "the gradients of a last attention": tuple(partial(only_attention, x) for x in (True, False)),
}


def both_ways(traced, *programs):
    a, b = map(traced, programs)
    return parity.align(a, b), parity.align(b, a)


def said(alignment):
    summary = summarize_alignment(alignment)
    return " ".join([*summary.conclusion, *summary.context])


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_pair_passes(traced, name):
    for alignment in both_ways(traced, *HEALTHY[name]):
        assert alignment.ok, alignment.calls.to_string()
        assert "by more than rounding" not in said(alignment)


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_blamed_on_its_origin(traced, name):
    origin, *programs = FAULTY[name]
    for alignment in both_ways(traced, *programs):
        table = alignment.calls.to_string()
        assert alignment.exit_status() == 1 and said(alignment).startswith("The traces part"), table
        first = next(x for x in alignment.failing if not isinstance(x, LayerRow))
        assert getattr(first, "origin", "unmatched") == origin, table
        assert sum(x.origin in FAULTS for x in alignment.rulings) <= 1, table


@pytest.mark.parametrize("name", UNDECIDED)
def test_what_no_later_value_shows_is_neither_blamed_nor_passed(traced, name):
    for alignment in both_ways(traced, *UNDECIDED[name]):
        assert alignment.exit_status() == 3, alignment.calls.to_string()
        assert "could not tell" in said(alignment)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("a warm-up", "1 call unmatched"),
        ("more sequences", "extra rows in 2 calls"),
    ],
)
def test_the_first_line_counts_what_was_not_compared(traced, name, counts):
    for alignment in both_ways(traced, *HEALTHY[name]):
        first = summarize_alignment(alignment).conclusion[0]
        assert first == f"The matched calls agree. Not compared: {counts}."


def test_the_command_says_which_trace_lacks_which_call(traced, tmp_path):
    output = call("align", traced(three), traced(two), "--out", tmp_path, status=1)
    assert output.startswith(
        "The traces part at a call that trace B lacks. Not compared: 1 call unmatched. "
        "trace A: call 2 in 2 step 0, forward No later pair that it could have fed agrees."
    )


def test_the_command_reports_a_distance_that_is_not_finite(traced, tmp_path):
    folders = map(traced, FAULTY["NaN against 0"][1:])
    output = call("align", *folders, "--out", tmp_path, status=1)
    assert "The input holds NaN or infinity in trace A only." in output


def test_a_pass_in_16_bits_says_what_it_could_hide(traced):
    alignment = parity.align(traced(three), traced(torch.autocast("cpu")(three)))
    assert alignment.ok and "so hide a fault" in summarize_alignment(alignment).conclusion[1]


def whole_numbers(*sizes, nudged=False):
    """Their sums are exact in any order. tests/data/released/ holds two traces of this."""
    x = (torch.arange(16 * 24) * 7 % 11 - 5.0).view(16, 24)
    first, second = ((torch.arange(24 * 24) * n % 13 - 6.0).view(24, 24) for n in (3, 5))
    for number, rows in enumerate(x.split(sizes)):
        hidden = rows @ first
        if nudged and number == 3:
            hidden[0, 7] = hidden[0, 7].nextafter(hidden.new_tensor(INF))
        hidden @ second


WHOLE, PIECES = partial(whole_numbers, 16), partial(whole_numbers, 12, 1, 1, 1, 1)


def test_equal_bits_do_not_part_where_one_call_matches_several(traced):
    for alignment in both_ways(traced, WHOLE, PIECES):
        assert "every output is bit-identical" in said(alignment)
        assert set(alignment.calls["origin"]) == {"none"}
        assert alignment.exit_status("different") == 0


def test_the_bits_part_at_the_piece_with_one_other_bit(traced):
    alignment = parity.align(traced(WHOLE), traced(partial(PIECES, nudged=True)))
    assert (
        "The bits first part at trace A's call 1, trace B's call 7. "
        "That call's operands differ already."
    ) in said(alignment)


def test_released_traces_align_and_say_which_bits_they_lack(traced):
    whole, pieces = (ROOT / "tests/data/released" / x for x in ("trace-whole", "trace-pieces"))
    for folders in ((whole, pieces), (whole, traced(PIECES)), (traced(WHOLE), pieces)):
        alignment = parity.align(*folders)
        assert alignment.ok and len(alignment.calls) == 10
        assert "The bits of 10 pairs could not be compared: an older parity" in said(alignment)
        assert "first part" not in said(alignment) and "identical" not in said(alignment)
    assert "bit-identical" in said(parity.align(whole, traced(WHOLE)))


def trains_a_bias_on_noise(folded=False, rate=0.01):
    """No output depends on the bias, so Adam trains it on noise, which `folded` changes."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        patches, keys, x = nn.Conv1d(3, 8, 2), nn.Linear(8, 8), torch.randn(1, 3, 9)
    model = nn.ModuleList([patches, keys])
    optimizer = torch.optim.Adam(model.parameters(), rate, eps=1e-12)
    for _ in range(2):
        scores = keys(patches(x)[0].T.tanh())
        weights = scores.log_softmax(0).exp() if folded else scores.softmax(0)
        optimizer.zero_grad()
        (weights * Y[:8, :8]).sum().backward()
        optimizer.step()


def test_a_released_trace_of_training_aligns_with_one_that_has_its_convolutions(traced):
    released = ROOT / "tests/data/released/trace-trained"
    healthy, faster = (traced(partial(trains_a_bias_on_noise, True, x)) for x in (0.01, 0.02))
    for alignment in (parity.align(released, healthy), parity.align(healthy, released)):
        assert alignment.ok
        assert "4 calls unmatched and 1 bias trained on rounding noise" in said(alignment)
    assert "The weight differs" in said(parity.align(released, faster))


@pytest.mark.parametrize("shape", [(1, 40, 24), (1, 3072, 96), (8, 128, 9)])
def test_any_run_of_a_sketch_has_an_exact_hash(shape, device):
    x = torch.randn(shape, device=device)
    x[0, 0, 0] = NAN
    for axis in (0,) if shape[0] > 1 else (1, 2):
        count = shape[axis] // 4
        run, part = sketch(x).run(axis, 2 * count, count), x.narrow(axis, 2 * count, count).cpu()
        assert are_identical(run, sketch(part.mT.contiguous()).transposed())
        assert not nonfinite_values_differ(run, sketch(part))
        two_signs = part.clone()
        two_signs[0, 0, :2] *= -1
        for changed in (two_signs, part.flip(1), part.flip(2), part.nextafter(part + (part > 2))):
            assert are_identical(run, sketch(changed)) is False

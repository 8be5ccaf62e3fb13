"""Attention in a trace: each call is judged, and `align` matches it however it is written."""

import itertools
import math
import warnings
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from program import call
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import parity
from parity.report.align import summarize_alignment

HEALTHY = {"exact", "rounding"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def with_gradients(queries=24, kv_heads=4, width=32, like=None, **options):
    sizes = (4, queries), (kv_heads, 24), (kv_heads, 24)
    q, k, v = (torch.randn(2, n, h, width, **like or {}).requires_grad_() for h, n in sizes)
    operands = (x.transpose(1, 2) for x in (q, k, v))
    output = F.scaled_dot_product_attention(*operands, enable_gqa=kv_heads < 4, **options)
    output.backward(torch.randn_like(output))


KERNELS = [
    pytest.param("cpu", "flash", SDPBackend.FLASH_ATTENTION),
    pytest.param("cuda", "flash", SDPBackend.FLASH_ATTENTION, marks=pytest.mark.gpu),
    pytest.param("cuda", "efficient", SDPBackend.EFFICIENT_ATTENTION, marks=pytest.mark.gpu),
    pytest.param("cuda", "cudnn", SDPBackend.CUDNN_ATTENTION, marks=pytest.mark.gpu),
]


@pytest.mark.parametrize(("device", "kernel", "backend"), KERNELS)
def test_each_kernel_is_judged_forward_and_backward(traced, device, kernel, backend):
    def program():
        run = partial(with_gradients, like={"device": device, "dtype": torch.bfloat16})
        run(scale=0.3, is_causal=True, kv_heads=4 if kernel == "efficient" else 2)
        if (device, kernel) == ("cuda", "flash"):  # it takes no mask, and pads this width
            run(queries=8, width=20, attn_mask=causal_lower_right(8, 24))
        else:
            run(attn_mask=torch.arange(24, device=device).view(1, 1, 1, 24) < 19)
            run(queries=8, is_causal=True)

    with sdpa_kernel(backend):
        run = parity.read_run(traced(program, judge=True))
    rows = run.results
    assert not run.info.notes and set(rows["algorithm"]) == {kernel}
    assert len(rows) >= 8 and rows["grad"].tolist() == ["", *"qkv"] * (len(rows) // 4)
    assert set(rows["verdict"]) <= HEALTHY, rows[["case", "detail"]].to_string()


def test_a_wrong_gradient_is_found_in_its_layer(traced):
    def faulty(g, q, k, v, *_, **__):
        weights = (q @ k.mT / math.sqrt(q.shape[3])).softmax(-1)
        slopes = weights * (g @ v.mT)  # less the row's sum, which dQ alone gets right
        right = (slopes - weights * slopes.sum(-1, keepdim=True)) / math.sqrt(q.shape[3])
        return right @ k, slopes.mT @ q / math.sqrt(q.shape[3]), weights.mT @ g

    model = nn.Sequential(Block(partial(fused, causal=False, repeats=True)))
    with warnings.catch_warnings(), torch.library._scoped_library("aten", "IMPL") as library:
        warnings.simplefilter("ignore")
        library.impl("_scaled_dot_product_flash_attention_for_cpu_backward", faulty, "CPU")
        rows = parity.read_run(traced(partial(train, model), judge=True)).results
    assert rows.query("verdict == 'wrong'")[["layer", "grad"]].to_numpy().tolist() == [["0", "k"]]


PADDLE = """
import paddle, paddle.nn.functional as F, paddle.nn.functional.sdpa as sdpa
paddle.seed(0)
x = paddle.randn([2, 24, 3, 4, 16])
x.stop_gradient = False
q, k, v = x.unbind(2)
padding = paddle.arange(24).reshape([1, 1, 1, 24]) < 19
outputs = [
    F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.2),
    F.scaled_dot_product_attention(q, k[:, :, :2], v[:, :, :2].detach(), attn_mask=padding),
    F.flash_attention.flash_attention(q, q, q)[0],
]
sum(each.sin().sum() for each in outputs).backward()
whole = sdpa._math_attention
sdpa._math_attention = lambda q, k, v, mask, *more: whole(q, k, v, None, *more)
F.scaled_dot_product_attention(q, k, v, attn_mask=padding)
"""


def test_paddles_attention_is_judged_though_its_operands_have_other_uses(tmp_path):
    pytest.importorskip("paddle.nn.functional.sdpa")
    (script := tmp_path / "script.py").write_text(PADDLE)
    call("trace", "--out", tmp_path / "trace", script, status=1)
    run = parity.read_run(tmp_path / "trace")
    *rows, last = run.results.query("op == 'attention'").itertuples()
    assert sorted(x.grad for x in rows) == ["", "", "", *"kkkqqqvv"] and not run.info.notes
    assert {x.verdict for x in rows} <= HEALTHY and last.verdict == "wrong"


def fused(q, k, v, causal=True, repeats=False, **options):
    if repeats:
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True, **options)


def written(q, k, v, scale=0.25, diagonal=1, repeat=lambda x: x.repeat_interleave(2, 1)):
    hidden = torch.ones(12, 12).triu(diagonal).bool()
    return ((q * scale) @ repeat(k).mT).masked_fill(hidden, -math.inf).softmax(-1) @ repeat(v)


class Block(nn.Module):
    def __init__(self, attend):
        super().__init__()
        torch.manual_seed(0)
        self.attend, self.qkv, self.out = attend, nn.Linear(32, 128), nn.Linear(64, 32)

    def forward(self, x):
        heads = self.qkv(x).unflatten(2, (8, 16)).transpose(1, 2)
        return x + self.out(self.attend(*heads.split([4, 2, 2], 1)).transpose(1, 2).flatten(2))


def train(model):
    x = torch.randn(2, 12, 32, generator=torch.Generator().manual_seed(1))
    model(x).sin().sum().backward()


def program(attend):
    return partial(train, nn.Sequential(Block(attend), Block(attend)))


@pytest.mark.parametrize("other", [written, partial(fused, repeats=True)])
def test_it_matches_a_fused_or_a_written_out_one(traced, other):
    for a, b in itertools.permutations(map(traced, map(program, (fused, other)))):
        alignment = parity.align(a, b)
        assert summarize_alignment(alignment).conclusion[0].startswith("The traces agree")
        forward = alignment.calls.query("phase == 'forward'")
        for side, trace in (("call_a", a), ("call_b", b)):
            rows = parity.read_run(trace).results
            assert rows["layer"][sorted(set(forward[side]))].tolist() == [
                *rows["layer"][: forward[side].max() + 1]
            ]
        assert "unmatched" not in set(alignment.calls["origin"])


@pytest.mark.parametrize(
    ("other", "value"),
    [
        (partial(written, diagonal=2), "output"),
        (partial(written, scale=0.2), "output"),
        (partial(fused, scale=0.26), "output"),
        (partial(written, repeat=lambda x: x.repeat(1, 2, 1, 1)), "input k"),
        (lambda q, k, v: written(q, k, v.tanh()), "input v"),
    ],
)
def test_a_mistake_is_named_at_the_attention(traced, other, value):
    for a, b in itertools.permutations(map(traced, map(program, (fused, other)))):
        first = parity.align(a, b).first
        assert first[["layer_a", "value"]].tolist() == ["0.(attention)", value]
        assert ("the mask and the scale" in first["hint"]) == (value == "output")


def test_gradients_that_no_later_call_uses_are_counted(traced):
    alignment = parity.align(
        *(traced(lambda: (torch.manual_seed(0), with_gradients())) for _ in "ab")
    )
    assert "Not compared: 6 calls unmatched" in summarize_alignment(alignment).conclusion[0]


def test_a_capture_of_it_can_be_run(tmp_path):
    with parity.capture(tmp_path, operands=True):
        with_gradients(kv_heads=2, attn_mask=torch.randn(24, 24))
    call("run", tmp_path / "config.yaml", "--backends", "torch", "--out", tmp_path / "run")
    assert parity.read_run(tmp_path / "run").results["grad"].tolist() == ["", *"qkv"]

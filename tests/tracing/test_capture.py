import socket
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file

from parity.core.errors import InputError
from parity.sweep import load_config
from parity.tracing.capture import capture
from parity.worker.recorder import Recorder
from parity.worker.watching import watching


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def names(folder):
    return [case.name for case in load_config(folder).cases]


def test_forward_and_backward_each_once(tmp_path):
    layer, x = torch.nn.Linear(8, 4), torch.randn(5, 8, requires_grad=True)
    with capture(tmp_path) as seen:
        for _ in range(2):
            layer(x).square().sum().backward()
    torch.ones(2, 2) @ torch.ones(2, 2)
    assert names(tmp_path) == [
        "addmm/5x4x8/fp32/nt/addend=4",
        "matmul/5x8x4/fp32/nn",
        "matmul/4x8x5/fp32/tn",
    ]
    assert list(seen.calls.values()) == [2, 2, 2]


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [
        (torch.no_grad, "fp32"),
        (torch.inference_mode, "fp32"),
        (lambda: torch.autocast("cpu"), "bf16"),
    ],
)
def test_modes(tmp_path, mode, dtype):
    layer = torch.nn.Linear(8, 4)
    with capture(tmp_path, operands=True), mode():
        layer(torch.randn(2, 3, 8))
    assert names(tmp_path) == [f"addmm/6x4x8/{dtype}/nt/addend=4/operands=0001"]


r = torch.randn
CALLS = [
    (lambda: r(2, 4) @ r(4), "matmul/2x1x4/fp32/nn/vector=b"),
    (lambda: r(4) @ r(4), "matmul/1x1x4/fp32/nn/vector=ab"),
    (lambda: r(0, 4) @ r(4, 3), "matmul/0x3x4/fp32/nn"),
    (lambda: torch.mm(r(2, 4), r(4, 3), out=r(2, 3)), "matmul/2x3x4/fp32/nn/out=yes"),
    (lambda: r(2, 6)[:, :4] @ r(3, 6)[:, :4].T, "matmul/2x3x4/fp32/nt/pad=2"),
    (lambda: r(2, 8)[:, ::2] @ r(4, 6)[:, ::2], "matmul/2x3x4/fp32/nn/step=2"),
    (lambda: r(9)[1:].view(2, 4) @ r(13)[1:].view(4, 3), "matmul/2x3x4/fp32/nn/offset=1"),
    (
        lambda: r(5, 2, 4).bmm(r(4, 3).expand(5, 4, 3)),
        "bmm/2x3x4/fp32/nn/a_batch=5/b_batch=5/expand=b",
    ),
    (
        lambda: torch.einsum("bik,bjk->bij", r(5, 2, 4), r(5, 3, 4)),
        "bmm/2x3x4/fp32/nt/a_batch=5/b_batch=5",
    ),
    (
        lambda: torch.addmm(r(4)[1:], r(2, 4), r(4, 3), alpha=1e-5, beta=0),
        "addmm/2x3x4/fp32/nn/addend=3/alpha=1e-05/beta=0/addend_offset=1",
    ),
    (
        lambda: torch.baddbmm(r(()), r(5, 2, 4), r(5, 4, 3)),
        "baddbmm/2x3x4/fp32/nn/a_batch=5/b_batch=5/addend=scalar",
    ),
    (
        lambda: torch.mm(*r(2, 4, 4, device="meta", dtype=torch.bfloat16), out_dtype=torch.float32),
        "matmul/4x4x4/bf16:fp32/nn",
    ),
]


@pytest.mark.parametrize(("call", "name"), CALLS, ids=[name for _, name in CALLS])
def test_ops_and_memory_forms(tmp_path, call, name):
    with capture(tmp_path) as seen:
        call()
    assert names(tmp_path) == [name]
    assert not seen.notes


def test_operands_are_those_that_went_in(tmp_path):
    a, b, c = r(2, 4), r(3, 4).T, r(2, 3)
    with capture(tmp_path / "cases", operands=True):
        c.clone().addmm_(a, b)
    config = load_config((tmp_path / "cases").rename(tmp_path / "moved"))
    stored = load_file(config.operand_files[config.cases[0].operands])
    torch.testing.assert_close(stored, {"a": a, "b": b, "c": c}, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [nullcontext, torch.no_grad, torch.inference_mode])
def test_results_keep_their_bits(tmp_path, mode):
    """Without gradients the layer takes a fast path, which a function mode would turn off."""
    layer = torch.nn.TransformerEncoderLayer(64, 4, 96, dropout=0, batch_first=True).eval()
    x, y = r(3, 17, 64), r(1, 64, 300)

    def results():
        layer.zero_grad()
        with mode():
            out = y.mT @ layer(x).mT
        if out.requires_grad:
            out.square().sum().backward()
        return [out, *(p.grad for p in layer.parameters() if p.grad is not None)]

    before = results()
    with capture(tmp_path, operands=True) as seen:
        during = results()
    torch.testing.assert_close(during, before, rtol=0, atol=0)
    assert {96, 64} <= {case.k for case in seen.calls}


def test_it_says_what_it_could_not_record(tmp_path, caplog):
    with capture(tmp_path):
        torch.ones(2, 2, dtype=torch.int64) @ torch.ones(2, 2, dtype=torch.int64)
        torch.nn.functional.scaled_dot_product_attention(*r(3, 1, 2, 8, 16).double())
        r(2, 4) @ r(3, 9)[:, :4].T
        r(2, 1).expand(2, 4) @ r(3, 4).T
    assert names(tmp_path) == ["matmul/2x3x4/fp32/nt/b_pad=5", "matmul/2x3x4/fp32/nt"]
    for text in (caplog.text, (tmp_path / "config.yaml").read_text()):
        assert "1 call not recorded: dtype int64" in text
        assert "1 call not recorded: fused attention" in text
        assert "1 call recorded as dense" in text


def test_a_failing_call_raises_as_usual_and_earlier_ones_are_kept(tmp_path):
    with pytest.raises(RuntimeError, match="cannot be multiplied"), capture(tmp_path):
        r(2, 4) @ r(4, 3) @ r(7, 7)
    assert names(tmp_path) == ["matmul/2x3x4/fp32/nn"]


def test_it_refuses_to_record_nothing_under_the_commands_recorder(tmp_path):
    with socket.socket(socket.AF_UNIX) as channel, watching(Recorder(channel)):  # noqa: SIM117
        with pytest.raises(InputError, match="or a trace"), capture(tmp_path):
            pass


def test_it_never_overwrites_or_nests(tmp_path):
    with capture(tmp_path):
        with pytest.raises(InputError, match="another capture"), capture(tmp_path / "inner"):
            pass
        r(2, 4) @ r(4, 3)
    with pytest.raises(InputError, match="already holds"), capture(tmp_path):
        pass
    assert names(tmp_path) == ["matmul/2x3x4/fp32/nn"]

"""Attention in each command and Python function that takes it."""

import json
import math
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from program import call
from trials import attention as planted
from trials.attention import USUAL

import parity

SDPA = F.scaled_dot_product_attention


def test_a_run_records_the_kernel_that_ran():
    sweep = {**USUAL, "queries": [1, 20], "keys": 20, "kv_heads": 2, "layout": ["nn", "tt"]}
    sweep |= {"mask": ["causal", "window=4", "padding", "bias"], "grad": ["none", "k"]}
    backends = {"auto": {"kind": "torch"}, "math": {"kind": "torch", "attention": "math"}}
    backends |= {"cudnn": {"kind": "torch", "attention": "cudnn"}, "paddle": {}, "kernel": {}}
    run = parity.run({"backends": backends, "sweeps": [sweep]}, device="cpu")
    rows = run.results.fillna({"algorithm": ""})
    assert set(zip(rows["backend"], rows["status"], rows["algorithm"], strict=True)) == {
        ("auto", "ok", "flash"),
        ("math", "ok", "math"),
        ("paddle", "ok", ""),
        ("cudnn", "unsupported", ""),
        ("kernel", "unsupported", ""),
    }
    ran = rows[rows["status"] == "ok"]
    assert set(ran["verdict"]) <= {"exact", "rounding"} and set(ran["evidence"]) == {"probed"}


def test_assert_attention_judges_the_output_and_each_gradient():
    generator = torch.Generator().manual_seed(0)
    q, k, v, g = (torch.randn(2, x, 50, 32, generator=generator).half() for x in (4, 2, 2, 4))
    mask = torch.rand(50, 50, generator=generator) < 0.7
    leaves = [each.requires_grad_() for each in (q, k, v)]
    out = SDPA(*leaves, mask, scale=0.3, enable_gqa=True)
    dq, dk, dv = torch.autograd.grad(out, leaves, g)
    check = partial(parity.assert_attention, out, q, k, v, mask.numpy(), scale=0.3)
    check(grad_output=g, grads=(dq, dk, dv), enable_gqa=True, dropout_p=0.0)
    dk[1, 0, 49] = 0
    with pytest.raises(AssertionError, match=r"(?s)grad=k.* is wrong.*batch 1, head 0, key 49"):
        check(grad_output=g, grads=(dq, dk, dv))
    with pytest.raises(AssertionError, match="is wrong"):
        parity.assert_attention(out, q, k, v, scale=0.3)
    parity.assert_attention(SDPA(q[0], q[0], q[0], is_causal=True), *[q[0]] * 3, is_causal=True)
    for changes, message in (
        ({"attn_mask": mask[:, :7]}, "a mask of 1x1x50x7 does not fit"),
        ({"attn_mask": mask, "is_causal": True}, "both a mask and is_causal"),
        ({"attn_mask": mask.long()}, "Make it boolean"),
        ({"k": k[..., :8]}, "Q and K differ in their width"),
        ({"v": v[:, :, :8]}, "K and V differ"),
        ({"q": q[:, :3]}, "2 heads of K and V do not divide 3"),
        ({"k": k.float()}, "mix float16 and float32"),
        ({"grads": (dq, dk, dv)}, "go together"),
        ({"dropout_p": 0.1}, "dropout is random"),
        ({"is_causal": 0.0, "scale": True}, "Name is_causal="),  # in the order of PyTorch's call
    ):
        with pytest.raises(ValueError, match=message):
            parity.assert_attention(out, **{"q": q, "k": k, "v": v, **changes})
    with pytest.raises(ValueError, match="grad_output is 1x4x50x32"):
        check(grad_output=g[:1], grads=(dq, dk, dv))


def test_gradients_that_cannot_be_judged_do_not_pass():
    q, k, v, g = torch.randn(4, 1, 2, 16, 8, generator=torch.Generator().manual_seed(0))
    mask = torch.ones(16, 16).tril().bool() & (torch.arange(16) > 0)  # the first query sees no key
    out = SDPA(q, k.requires_grad_(), v, mask)
    (dk,) = torch.autograd.grad(out, k, g)

    def check(out, dk):
        with pytest.warns(match="2 of 32 queries"):
            parity.assert_attention(out, q, k, v, mask, grad_output=g, grads=(None, dk, None))

    whole = SDPA(q, k, lost := v.clone().requires_grad_())
    with pytest.warns(match="v requires a gradient, but dv is None"):
        grads = None, *torch.autograd.grad(whole, k, g), None
        parity.assert_attention(whole, q, k, lost, grad_output=g, grads=grads)
    with pytest.raises(ValueError, match="all three grads are None"):
        parity.assert_attention(out, q, k, v, mask, grad_output=g, grads=(None, None, None))
    check(out, dk)  # that query's output is zero, so it adds nothing
    with pytest.raises(AssertionError, match=r"(?s)is wrong.*result is off by about \+1%"):
        check(out, dk * 1.01)
    attending = out.detach().index_fill(2, torch.tensor(0), 0.5)  # here it may add anything
    with pytest.raises(ValueError, match="nothing in dk"):
        check(attending, dk)
    with pytest.raises(AssertionError, match="NaN or infinity"):
        check(out, dk * math.nan)


def detaches_k(q, k, v):
    return SDPA(q, k.detach(), v)


def test_a_function_that_loses_one_gradient_fails_and_does_not_decline():
    sweep = {"op": "attention", "queries": 8, "keys": 8, "head_dim": 8, "grad": "all"}
    run = parity.run({"backends": {"mine": {"function": detaches_k}}, "sweeps": [sweep]})
    assert dict(run.results[["grad", "status"]].values) == {"q": "ok", "k": "error", "v": "ok"}


def test_check_reads_an_attention_from_files(tmp_path):
    q, k, v = torch.randn(3, 1, 2, 40, 16, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(40) < 33
    saved = {"q": q, "k": k, "v": v, "mask": mask, "right": SDPA(q, k, v, mask[None])}
    for name, tensor in (saved | {"leaky": SDPA(q, k, v)}).items():
        np.save(tmp_path / f"{name}.npy", tensor.numpy())
    command = ["check", "--op", "attention", "q.npy", "k.npy", "v.npy", "--mask", "mask.npy"]
    output = call(*command, "right.npy", "leaky.npy", status=1, cwd=tmp_path)
    assert "right supplied rounding" in output and "leaky supplied wrong" in output
    np.save(tmp_path / "mask.npy", (mask & (torch.arange(40)[:, None] > 4)).numpy())
    output = call(*command, "right.npy", cwd=tmp_path)
    assert "1 was only partly judged" in output and "10 of 80 queries have no one" in output
    assert "Nothing is wrong" not in output
    np.save(tmp_path / "mask.npy", np.zeros(40, bool))
    assert "no element has one right answer" in call(*command, "right.npy", status=3, cwd=tmp_path)
    assert "Add --op attention" in call("check", "q.npy", "k.npy", "--causal", status=2)


def test_invariance_tells_what_changes_a_tokens_bits(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "def steady(q, k, v, **keywords):\n"
        "    wide = (each.double() for each in (q, k, v))\n"
        "    return torch.nn.functional.scaled_dot_product_attention(*wide, **keywords).float()\n"
        "def by_batch(q, k, v, **keywords):\n"
        "    return steady(q, k, v, **keywords) * (1 + 2**-20 * (len(q) > 2))\n"
        "def by_keys(q, k, v, **keywords):\n"
        "    return steady(q, k, v, **keywords) * (1 + 2**-20 * (k.shape[2] > 100))\n"
        "def by_phase(q, k, v, **keywords):\n"
        "    return steady(q, k, v, **keywords) * (1 + 2**-20 * (q.shape[2] > 1))\n"
    )
    answers = {"steady": "no no no no", "by_batch": "yes no no no"}
    answers |= {"by_keys": "no yes no no", "by_phase": "no no yes no"}
    functions = [f"--function=mine.py:{name}" for name in answers]
    sizes = ["--n", 20, "--k", 8, "--device", "cpu"]
    output = call("invariance", "--op", "attention", *sizes, *functions, cwd=tmp_path)
    for name, said in answers.items():
        assert f"{name} host {said}" in output


def test_a_conclusion_counts_what_was_not_judged_and_names_the_keyword_that_is_missing(tmp_path):
    sweep = {"op": "attention", "queries": 9, "keys": 4, "head_dim": 8, "dtype": "bf16"}
    backends = {"mine": {"function": "mine.py:mine"}}
    (tmp_path / "mine.py").write_text(
        "from torch.nn.functional import scaled_dot_product_attention as sdpa\n"
        "def mine(q, k, v, attn_mask=None, causal=False):\n"
        "    return sdpa(*(x.double() for x in (q, k, v)), attn_mask, 0, causal).to(q.dtype)\n"
    )
    config = {"backends": backends, "sweeps": [sweep | {"mask": ["causal", "causal_end"]}]}
    (path := tmp_path / "mine.yaml").write_text(json.dumps(config))
    output = call("hunt", path, "--seconds", 0.2, "--device", "cpu", cwd=tmp_path)
    counts = r"[\d,]+ could be only partly judged; it declined ([\d,]+) more\."
    assert re.search(counts + r" mine would run \1 more cases? if it took is_causal=", output)
    output = call("run", path, "--device", "cpu", cwd=tmp_path)
    assert "mine would run 1 more case if it took is_causal= (1)." in output


@pytest.mark.long
def test_a_hunt_finds_a_fault_with_its_rule_a_way_out_and_a_script(tmp_path):
    function = f"--function={planted.__file__}:heads_interleaved"
    hunt = ["hunt", "--op", "attention", function, "--seconds", 5, "--device", "cpu"]
    output = call(*hunt, "--out", "run", "--repro", "bug.py", status=1, cwd=tmp_path)
    assert "heads are grouped" in output
    assert "K and V repeated for each head (ran it: right" in output
    assert "it shows the finding" in output
    call("run", "run/found.yaml", "--device", "cpu", "--out", "again", status=1, cwd=tmp_path)


def test_with_no_backend_named_a_hunt_tries_each_kernel():
    run = parity.hunt(seconds=0.2, device="cpu", op="attention")
    assert list(run.info.backends) == ["flash", "math"] and not run.info.config["idle"]

"""Faults of values, memory and state, which dense signs and a single call do not show."""

import json
import subprocess
import sys

import pytest
import torch
from program import call

import parity
from parity.core.errors import InputError
from parity.numerics.operands import make_operands
from parity.ops import parse_case
from parity.sweep import load_config
from parity.sweep.writing import sweep_of

KERNELS = """
import torch

def sound(a, b, c=None, alpha=1, beta=1, out=None):
    result = alpha * (a.double() @ b.double())
    if c is not None and beta:
        result += beta * c.double()
    return result.to(a.dtype) if out is None else out.copy_(result)

def clamps(a, b):
    return sound(a.clamp(-1, 1), b)

def halves(a, b):
    return sound(a.bfloat16().to(a.dtype), b.bfloat16().to(a.dtype))

weights = {}
def caches(a, b):
    return sound(a, weights.setdefault((b.data_ptr(), b.shape), (b, b.clone()))[1])

def unruly(a, b, c=None, out=None):
    '''K says which fault it has.'''
    k = a.shape[-1]
    if k == 5:
        return out.zero_().add_(sound(a, b, c))
    if k == 6 and out is not None:
        return out.add_(sound(a, b, c))
    if k == 7:
        a = a.as_strided(a.shape, (a.shape[1] * k, k, 1))
    result = sound(a, b, c, out=out)
    target, place = {1: (out, result.numel()), 2: (out, -1), 3: (out, 4), 4: (b, b.numel())}.get(
        k, (None, 0)
    )
    if target is not None:
        target.as_strided([1], [1], target.storage_offset() + place).zero_()
    return result
"""
FORMS = [
    {"out": True, "out_pad": [0, 3], "out_offset": 1, "out_layout": ["n", "t"]},
    {"out": [False, "addend"], "addend_pad": 2, "addend_layout": ["n", "t"]},
    {"out": [False, True, "addend"], "batch_gap": 5, "reuse": [False, True]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    (folder / "kernels.py").write_text(KERNELS)
    return folder


def hunt(folder, name, *more, status):
    arguments = "--function", f"kernels.py:{name}", "--dtype", "fp32", "--shape", "6x8x16"
    arguments += "--seconds", 1, "--device", "cpu", "--out", name, *more
    output = call("hunt", *arguments, status=status, cwd=folder)
    return output, json.loads((folder / name / "hunt.json").read_text())


def test_a_clamp_that_signs_pass_is_found_and_shown_again(folder):
    output, record = hunt(folder, "clamps", status=1)
    assert {fault["aspect"] for fault in record["faults"]} <= {"values", "precision"}
    assert all("/6x8x16/" in name for fault in record["faults"] for name in fault["examples"])
    assert "Tried on clamps" in output and "no finding" not in output
    assert "wrong" in set(parity.run(folder / "clamps/found.yaml", device="cpu").results["verdict"])


def test_lost_precision_is_reported_and_fails_only_if_asked(folder):
    (folder / "halves.yaml").write_text("sweeps: [{shapes: 6x8x16}]")
    output, record = hunt(folder, "halves", "halves.yaml", "--fail-on", "reduced", status=1)
    assert "loses precision" in output and "bf16 operands" in output
    assert {fault["finding"] for fault in record["faults"]} == {"reduced"}
    assert parity.read_run(folder / "halves").ok


def test_a_stale_copy_is_named_and_scripted(folder):
    _, record = hunt(folder, "caches", "--repro", "stale.py", status=1)
    fault = record["faults"][0]
    assert fault["detail"].startswith("state between calls") and fault["aspect"] == "state"
    assert fault["smallest"].endswith("/reuse=yes")
    ran = subprocess.run([sys.executable, folder / "stale.py"], capture_output=True, text=True)
    assert ran.returncode == 1 and "elements are wrong" in ran.stdout


def test_each_stray_write_has_its_place(folder, device):
    sweeps = [
        {"shapes": ["3x4x1", "3x4x2", "3x4x4", "3x4x6", "3x4x8"], "out": True},
        {"shapes": "3x4x3", "out": True, "out_pad": 1},
        {"shapes": "3x4x5", "op": "addmm", "out": "addend"},
        {"shapes": "3x4x7", "batch": 2, "batch_gap": 1},
    ]
    backends = {"unruly": {"function": f"{folder}/kernels.py:unruly"}}
    rows = parity.run({"backends": backends, "sweeps": sweeps}, device=device).results
    details = dict(zip(rows["k"], rows["detail"], strict=True))
    places = "past the end of out", "before the start of out", "in the gaps of out"
    for k, place in enumerate([*places, "past the end of b"], 1):
        assert details[k] == f"write out of bounds: the call wrote 1 element {place}"
    assert details[5].startswith("dropped addend") and "out held NaN" in details[6]
    assert set(rows.loc[rows["verdict"] != "wrong", "k"]) == {8}


def test_sound_kernels_pass_every_form(folder, device):
    sweeps = [{"op": "baddbmm", "batch": 2, "shapes": "5x6x7", **form} for form in FORMS]
    backends = {"torch": {}, "sound": {"function": f"{folder}/kernels.py:sound"}}
    rows = parity.run({"backends": backends, "sweeps": sweeps}, device=device).results
    assert len(rows) == 28 and set(rows["verdict"]) <= {"exact", "rounding"}
    for case in load_config({"sweeps": sweeps}).cases:
        assert parse_case(case.name) == case
        assert load_config({"sweeps": [sweep_of(case)]}).cases == (case,)


def ignores_the_stream(a, b):
    with torch.cuda.stream(torch.cuda.default_stream()):
        return a @ b


@pytest.mark.gpu
def test_a_launch_on_another_stream_is_wrong():
    sweep = {"shapes": "64x64x64", "reuse": [False, True]}
    rows = parity.run({"backends": {"mine": ignores_the_stream}, "sweeps": [sweep]}).results
    assert list(rows["label"] == "state between calls") == [False, True]


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"out_pad": 1}, "need `out: true`"),
        ({"out": "addend"}, "needs an addend of the output's shape"),
        ({"batch_gap": 1}, "needs a batch"),
        ({"reuse": True, "grad": "a"}, "reuse writes to the operands"),
    ],
)
def test_an_impossible_form_names_the_fix(sweep, message):
    with pytest.raises(InputError, match=message):
        load_config({"sweeps": [{"shapes": "4x4x4", **sweep}]})


def test_the_sparse_families(device):
    def operands(name):
        return make_operands(parse_case(name), 0, device)

    single = operands("matmul/64x64x32/bf16/nn/inputs=single")
    assert ((single["a"] != 0).sum(1) == 1).all()
    assert single["b"].abs().max() > 2**40 and single["b"].abs().min() < 2**-40
    b = operands("matmul/64x64x32/int8:int32/nn/inputs=single")["b"]
    assert (b.min(), b.max()) == (-128, 127) and len(b.unique()) > 240
    zeros = operands("matmul/64x64x32/fp32/nn/inputs=zeros")
    assert 4 < (zeros["a"] == 0).all(1).sum() < 32 and 4 < (zeros["b"] == 0).all(0).sum() < 32

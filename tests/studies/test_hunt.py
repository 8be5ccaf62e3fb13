"""The hunt, through the real program, on functions with planted faults."""

import json
import math
import re
import signal
import subprocess
import sys
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from program import COMMAND, call, environment

import parity
from parity.core.formats import BF16, E4M3, INT8
from parity.ops import parse_case
from parity.ops.attention import ATTENTION
from parity.ops.matmul import MATMUL
from parity.ops.matmul.case import Matmul
from parity.studies.hunt import run as hunting
from parity.studies.hunt.guide import Draw, Guide
from parity.studies.hunt.search import Hunter, search
from parity.studies.hunt.space import Space
from parity.sweep import load_config

KERNELS = """
import ctypes, itertools, math, os, torch

def sound(a, b):
    return (a.double() @ b.double()).to(a.dtype)

def lost_tail(a, b):
    k = a.shape[-1] - 3 * (a.shape[-1] % 8 == 3 and a.shape[-1] > 8)
    return sound(a[..., :k], b[..., :k, :])

def two_faults(a, b):
    return lost_tail(a, b) + (a.dtype == torch.float16 and a.stride(-2) == 1 < a.stride(-1))

def nested_faults(a, b):
    return lost_tail(a, b) + 1000 * (a.shape[-1] % 16 == 11 and min(a.shape[-2], b.shape[-1]) > 12)

def fp8_tail(a, b, scale_a, scale_b, out_dtype):
    if scale_a.numel() > 1 or scale_b.numel() > 1:
        raise NotImplementedError
    k = a.shape[1] - 16 * (a.shape[1] % 32 == 16 and a.shape[1] > 32)
    return (a[:, :k].float() @ b[:k].float() * scale_a * scale_b).to(out_dtype)

def needs_two_rows(a, b):
    assert a.shape[-2] > 1, "one row"
    return sound(a, b)

def two_errors(a, b):
    assert a.shape[-2] % 2, f"the {a.shape[-2]} rows do not pair up"
    assert b.shape[-1] % 3, f"no tile fits {b.shape[-1]} columns"
    return sound(a, b)

def either_way(a, b):
    if a.stride(-1) > 1:
        return sound(a[..., 1:], b[..., 1:, :])
    return sound(a, b) * (math.nan if a.ndim > 2 else 1)

calls = itertools.count()
def racy(a, b):
    return sound(a, b) + (next(calls) % 20 == 19)

def quitting(a, b):
    return os._exit(0) if a.shape[-2] == 7 else sound(a, b)

def crashing(a, b):
    return ctypes.string_at(0) if a.shape[-2] == 7 else sound(a, b)
"""
SMALL = """
sweeps:
  - {shapes: [1x1x1, 24x24x90], dtype: [fp32, fp16], layout: [nn, tn]}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hunt")
    (folder / "kernels.py").write_text(KERNELS)
    (folder / "small.yaml").write_text(SMALL)
    return folder


def hunt(folder, name, *more, config="small.yaml", status=1):
    out = folder / f"{name}-{len(list(folder.iterdir()))}"
    arguments = "--function", f"kernels.py:{name}", "--seconds", 1, "--device", "cpu", "--out", out
    output = call("hunt", *filter(None, [config]), *arguments, *more, status=status, cwd=folder)
    return output, out, json.loads((out / "hunt.json").read_text())


@pytest.fixture(scope="module")
def found(folder):
    return hunt(folder, "lost_tail", "--repro", "bug.py")


def test_a_fault_gets_its_smallest_case_a_rule_and_a_way_out(found):
    output, out, record = found
    assert re.match(r"lost_tail is wrong on [\d,]+ of [\d,]+ cases", output)
    (fault,) = record["faults"]
    assert re.fullmatch(r"matmul/1x1x11/fp\d\d/nn", fault["smallest"])
    assert "the last 3 terms of K (k = 8 to 10) are missing" in output
    assert "K % 8 = 3" in fault["rule"]["rule"] and fault["rule"]["holds"]
    assert "Avoided by padding K with zeros to a multiple of 2 (ran it: right" in output
    run = parity.read_run(out)
    assert list(run.results["verdict"]) == ["wrong"] and not run.ok


def test_the_found_config_the_script_and_explain_show_it_again(folder, found):
    again = folder / "again"
    output = call("run", found[1] / "found.yaml", "--device", "cpu", "--out", again, status=1)
    assert "dropped terms" in output
    ran = subprocess.run([sys.executable, folder / "bug.py"], capture_output=True, text=True)
    assert ran.returncode == 1 and "elements are wrong" in ran.stdout
    assert "parity" not in re.findall(r"import (\w+)", (folder / "bug.py").read_text())
    assert "Avoided by padding K with zeros" in call("explain", again)


@pytest.mark.long
def test_a_hunt_in_fp8_finds_a_lost_tail_and_scripts_it(folder):
    more = "--dtype", "e4m3", "--repro", "fp8.py"
    output, out, record = hunt(folder, "fp8_tail", *more, config=None)
    assert re.match(r"scaled_mm/1x1x48/e4m3:", record["faults"][0]["smallest"])
    assert "the last 16 terms of K (k = 32 to 47) are missing" in output
    ran = subprocess.run([sys.executable, folder / "fp8.py"], capture_output=True, text=True)
    assert ran.returncode == 1 and "elements are wrong" in ran.stdout
    assert load_config(out / "found.yaml").cases[0].name == record["faults"][0]["smallest"]


def test_a_draw_has_the_call_that_the_hunt_counts_it_as():
    guide = Guide(Space((), (BF16, E4M3, INT8), "cpu", every_call=True), Random(0))
    draws = guide.fresh(6000)
    for draw in draws:
        case, call = draw.case, draw.traits["call"]
        assert bool(case.scales) == ("scale" in call) and bool(case.groups) == ("group" in call)
        assert bool(case.activation) == (call == "activation")
        assert case.fast_accum == (draw.traits["option"] == "fast_accum")
    assert {draw.traits["call"] for draw in draws} == set(guide.space.priors["call"])


def test_a_hunt_says_what_it_left_out(folder):
    output, out, record = hunt(folder, "sound", "--dtype", "bf16", config=None, status=0)
    assert "Left out sound: " in output and "more cases if it took c= (" in output
    covered = record["backends"]["sound"]
    assert "addmm" in covered["never_ran"] and "fp32" not in covered["covered"]
    assert list(record["backends"]) == ["sound"] and parity.read_run(out).ok
    call("report", out)


def test_errors_of_one_type_are_told_apart_by_their_words_and_not_their_numbers(folder):
    _, _, record = hunt(folder, "two_errors", "--repro", "errors.py")
    shapes = sorted(fault["smallest"].split("/")[1] for fault in record["faults"])
    assert shapes == ["1x3x1", "2x1x1"]
    assert (folder / "errors.py").exists() and (folder / "errors-2.py").exists()


def test_a_rule_with_a_choice_does_not_make_two_faults_one(folder):
    sweep = "{shapes: [4x4x4, 24x24x90], layout: [nn, nt, tn, tt]"
    (folder / "either.yaml").write_text(f"sweeps: [{sweep}}}, {sweep}, batch: 2}}]")
    output, _, _ = hunt(folder, "either_way", "--seconds", 0.2, config="either.yaml")
    assert "cases: dropped terms" in output and "cases: NaN or infinity" in output


def test_a_known_entry_does_not_hide_another_fault(folder):
    known = "known: [{case: '*', backend: NAME, label: dropped terms, reason: reported}]"
    for name, status in (("lost_tail", 0), ("two_faults", 1), ("nested_faults", 1)):
        backends = f"backends: {{{name}: {{function: 'kernels.py:{name}'}}}}\n"
        (folder / "known.yaml").write_text(SMALL + backends + known.replace("NAME", name))
        arguments = "--seconds", 1, "--device", "cpu", "--out", folder / f"known-{name}"
        assert "Known reported" in call("hunt", "known.yaml", *arguments, status=status, cwd=folder)
    rows = parity.read_run(folder / "known-two_faults").results
    assert set(zip(rows["label"], rows["known"], strict=True)) >= {("dropped terms", "reported")}
    assert "fp16" in set(rows.loc[rows["known"] == "", "dtype"])


def test_a_fault_that_only_the_study_of_a_known_one_meets_is_reported(folder, monkeypatch):
    def unlucky_search(hunters, seconds, watch):
        (hunter,) = hunters
        while len(hunter.failures) < 10:
            search(hunters, seconds, watch)
            hunter.failures = [x for x in hunter.failures if min(x.case.m, x.case.n) <= 12]

    monkeypatch.setattr(hunting, "search", unlucky_search)
    monkeypatch.setattr(hunting, "_mend", lambda *_: None)  # slow, and not in question
    (folder / "unlucky.yaml").write_text(
        SMALL + "backends: {mine: {function: 'kernels.py:nested_faults'}}\n"
        "known: [{case: '*', backend: mine, label: dropped terms, reason: reported}]"
    )
    options = hunting.Options(seconds=0.5, device="cpu", save=False)
    known, new, *_ = hunting.hunt(load_config(folder / "unlucky.yaml"), options).faults
    assert known.row.known == "reported" and not new.row.known
    assert new.row.verdict == "wrong" and new.smallest.case.k % 16 == 11
    assert min(new.smallest.case.m, new.smallest.case.n) > 12


def test_a_failure_that_only_shrinking_reaches_is_not_left_unsaid(folder):
    (folder / "larger.yaml").write_text(
        "backends:\n"
        "  lost_tail: {kind: python, function: 'kernels.py:lost_tail'}\n"
        "  picky: {kind: python, function: 'kernels.py:needs_two_rows'}\n"
        "sweeps: [{shapes: [8x8x9, 24x24x90]}]\n"
        "known: [{case: '*', backend: lost_tail, finding: wrong, reason: old}]\n"
    )
    arguments = "larger.yaml", "--seconds", 1, "--device", "cpu", "--out", folder / "larger"
    output = call("hunt", *arguments, status=1, cwd=folder)
    assert "picky is right on all" in output and "all known" in output
    assert "But picky raises on a case to which another's failure was shrunk." in output
    assert "Also picky raises on the smallest case: AssertionError: one row" in output


@pytest.mark.parametrize(
    ("addend", "left"), [("5x3x4", "2x3x4"), ("1x3x4", "1x3x4"), ("3x4", "3x4"), ("4", "4")]
)
def test_a_smaller_batch_leaves_an_addend_its_form(addend, left):
    case = parse_case(f"baddbmm/3x4x8/fp32/nn/a_batch=5/b_batch=5/addend={addend}")
    smaller = dict(MATMUL.simplifications(case))["a batch of 2"]
    assert smaller.name == f"baddbmm/3x4x8/fp32/nn/a_batch=2/b_batch=2/addend={left}"


def test_a_fault_that_comes_and_goes_is_unstable_and_fails(folder):
    _, out, record = hunt(folder, "racy")
    (fault,) = record["faults"]
    assert 0.03 < fault["unstable"]["failed"] / fault["unstable"]["runs"] < 0.08
    assert list(parity.read_run(out).results["label"]) == ["unstable"]
    assert "terms" not in fault["detail"]  # in one small result, an error of 1 fits some term


def test_a_crash_costs_one_case(folder):
    (folder / "crash.yaml").write_text("sweeps: [{shapes: [6x2x2, 8x2x2]}]")
    _, _, record = hunt(folder, "crashing", config="crash.yaml")
    (fault,) = record["faults"]
    assert (fault["finding"], fault["smallest"]) == ("crash", "matmul/7x1x1/fp32/nn")


def test_ctrl_c_keeps_what_was_found(tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)
    arguments = [
        "hunt",
        "--function",
        "k.py:racy",
        "--seconds",
        "600",
        "--device",
        "cpu",
        "--out",
        "run",
    ]
    with subprocess.Popen(
        [*COMMAND, *arguments],
        cwd=tmp_path,
        env=environment(),
        stderr=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert "first finding in racy: wrong, matmul/" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        output = process.communicate()[0]
    assert process.returncode == 130 and "Stopped by Ctrl-C" in output
    assert "wrong" in set(parity.read_run(tmp_path / "run").results["verdict"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seconds", "0"], "cannot hunt for 0 seconds"),
        (["--function", "nothing"], "does not name a function"),
        (["small.yaml", "--dtype", "fp64"], "no case of the config has that --dtype"),
    ],
)
def test_bad_usage_names_the_fix(folder, arguments, message):
    assert message in call("hunt", *arguments, "--device", "cpu", status=2, cwd=folder)


def test_a_config_narrows_the_draws():
    sweep = {"op": "linear", "bias": True, "shapes": ["8x16x32", "100x200x300"], "dtype": "bf16"}
    guide = Guide(
        Space(load_config({"sweeps": [sweep]}).cases, (), "cpu", every_call=True), Random(0)
    )
    cases = set()
    for _ in range(5):
        for draw in guide.draws(100):
            guide.note(draw, True, 0, None)
            cases.add(draw.case)
    assert len(cases) > 300
    for case in cases:
        assert (case.op, case.dtype, case.addend) == ("linear", BF16, (case.n,))
        assert 8 <= case.m <= 100 and 16 <= case.n <= 200 and 32 <= case.k <= 300


def test_draws_stay_within_memory_however_often_they_are_varied():
    """An empty output does no work, but its operands are still made."""
    guide = Guide(Space((), (), "cuda", every_call=True), Random(0))
    (traits,) = (draw.traits for draw in guide.fresh(20)[:1])
    guide.note(
        Draw(Matmul(15, 0, 64, BF16, BF16, b_batch=(32769,), a_batch=(2, 1)), traits), True, 0, None
    )
    for _ in range(30):
        for draw in guide.draws(30):
            case = draw.case
            assert math.prod(case.batch) * (case.m + case.n) * case.k < 2**30
            guide.note(draw, case.n == 0, 0, None)


def test_draws_move_away_from_what_a_backend_declines():
    guide, shares = Guide(Space((), (), "cpu", every_call=False), Random(0)), []
    for _ in range(12):
        draws = guide.draws(100)
        taken = [
            d.case.dtype == BF16 and d.case.op == "matmul" and d.case.k % 16 == 0 for d in draws
        ]
        for draw, ran in zip(draws, taken, strict=True):
            guide.note(draw, ran, 0, None)
        shares.append(np.mean(taken))
    assert shares[0] < 0.15 and shares[-1] > 0.5


def test_each_kind_of_fault_gets_a_script():
    def fault(backend, label, inputs="normal"):
        case = Matmul(4, 4, 4, BF16, BF16, inputs=inputs)
        smallest = SimpleNamespace(state="wrong", symptom=("wrong", ""), case=case)
        row = SimpleNamespace(detail=SimpleNamespace(label=label))
        return SimpleNamespace(backend=backend, smallest=smallest, row=row)

    kinds = [fault("a", "dropped terms"), fault("a", "large errors"), fault("b", "large errors")]
    by_values, again = fault("b", "large errors", "huge"), fault("a", "dropped terms")
    first, *others = kinds
    chosen = hunting._to_script([first, again, fault("a", "dropped terms"), *others, by_values])
    assert list(map(id, chosen)) == list(map(id, [*kinds[:2], again, kinds[2], by_values]))


def test_a_script_shows_a_kernel_that_exits_with_status_0(folder):
    output, _, _ = hunt(folder, "quitting", "--repro", "quit.py")
    assert "Ran it: it shows the finding" in output


def test_values_are_tried_at_each_head_dim_that_the_signs_were():
    guide = Guide(Space((), (), "cpu", every_call=False, ops=[ATTENTION]), Random(0))
    (draw,) = guide.fresh(20)[:1]
    for width in (80, *[64] * 200):
        guide.note(Draw(draw.case.changed(head_dim=width, keys=4096), draw.traits), True, 0, None)
    cases = guide.with_values(50)
    assert {case.k for case in cases} == {64, 80} and max(case.n for case in cases) < 4096


def healthy_function():
    """In fp64, since a hunt finds real faults in PyTorch's bf16 matmul on some CPUs."""
    return lambda a, b: (a.double() @ b.double()).to(a.dtype)


def test_a_closure_is_hunted_from_python():
    edge, product = 5, healthy_function()
    run = parity.hunt(lambda a, b: product(a, b) + (a.shape[-2] >= edge), seconds=1, device="cpu")
    assert not run.ok and run.folder is None
    assert run.results[["backend", "verdict", "m"]].to_numpy().tolist() == [["lambda", "wrong", 5]]


def test_running_out_of_memory_keeps_what_was_found_and_is_no_pass(monkeypatch, tmp_path):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 4 GiB")

    product = healthy_function()
    monkeypatch.setattr(Hunter, "try_giants", run_out)
    run = parity.hunt(lambda a, b: product(a, b) + 1, seconds=0.1, device="cpu")
    assert set(run.results["verdict"]) == {"wrong"}
    assert "The GPU failed, so the hunt ended early: CUDA out of memory." in run.info.notes
    known = [{"case": "*", "backend": "mine", "reason": "reported"}]
    config = {"backends": {"mine": lambda a, b: product(a, b) + 1}, "known": known}
    run = parity.hunt(config, seconds=0.1, out=tmp_path / "run", device="cpu")
    assert set(run.results["known"]) == {"reported"}
    assert not run.ok and not parity.read_run(run.folder).ok
    assert 'errors="1"' in (run.folder / "junit.xml").read_text()
    with pytest.raises(RuntimeError, match="out of memory"):
        parity.hunt(product, seconds=0.1, device="cpu")

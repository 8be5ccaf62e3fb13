"""The probe on real frameworks, and what counts as a refusal."""

from random import Random

import pytest
import torch
from trials.tails import survey

import parity
from parity.audit.probing import Prober
from parity.audit.rounds import probe_of
from parity.backends import Pool, find_target
from parity.core.formats import FP32
from parity.ops.matmul.case import Matmul
from parity.sweep import load_config

hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="what cuBLAS does with these shapes is known for Hopper",
)


def test_an_error_in_our_worker_is_no_refusal(tmp_path):
    """Both workers fail before their framework's call, where they look for their buffers."""
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes\n"
        "copy = ctypes.memmove\n"
        "ctypes.memmove = lambda to, at, size: 1 / 0 if size % 256 == 60 else copy(to, at, size)\n"
    )
    broken = {"env": {"PYTHONPATH": str(tmp_path)}}
    config = {"backends": {"torch": broken, "paddle": broken}, "sweeps": [{"shapes": "3x2x5"}]}
    run = parity.run(config, device="cpu")
    assert list(run.results["status"]) == ["error", "error"] and not run.ok


def one_off_in_a_corner(a, b):
    result = a @ b
    result[-1, -1] += 1
    return result


@pytest.mark.parametrize(
    ("function", "label"),
    [
        (lambda a, b: a @ b + 1, "large errors"),
        (one_off_in_a_corner, "large errors"),
        (lambda a, b: a @ b - 0.75 * a[:, -1:] @ b[-1:], "large errors"),
        (lambda a, b: a[:, :-1] @ b[:-1], "dropped terms"),
    ],
    ids=["offset", "corner", "small term", "lost term"],
)
def test_a_glance_names_no_terms_that_fit_by_chance(function, label):
    """A hunt would accept the failure under a `known` entry for that label."""
    config = load_config({"backends": {"mine": function}, "sweeps": [{"shapes": "1x1x1"}]})
    random, sides = Random(0), (1, 2, 3, 5, 40)
    cases = [Matmul(m, n, k, FP32, FP32) for m in sides for n in sides for k in (9, 90)]
    with Pool(find_target(config.arch, "cpu"), config.timeout) as pool:
        pool.start(config.backends)
        rounds = [probe_of(case).covering_rounds(random, 1)[0] for case in cases]
        assert {Prober(pool, 0).glance(each, "mine").label for each in rounds} == {label}


def merged_in_bf16(a, b):
    return sum(x @ y for x, y in zip(a.split(64, 1), b.split(64), strict=True))


def with_large_terms(factor):
    def multiply(a, b):
        weights = b.float()
        weights[:9] *= factor
        return (a.float() @ weights).to(a.dtype)

    return multiply


def with_a_large_channel(a, b):
    weights = b.float()
    weights[:, 0] *= 1.1
    return torch.nn.functional.conv2d(a.float(), weights).to(a.dtype)


@pytest.mark.parametrize(
    ("function", "sweep", "verdict"),
    [
        (merged_in_bf16, {"shapes": ["400x16x288", "128x128x1152"]}, "reduced"),
        (with_large_terms(1.1), {"shapes": ["400x16x288", "128x128x1152"]}, "wrong"),
        (with_large_terms(1.03), {"shapes": ["400x16x288", "128x128x1152"]}, "wrong"),
        (
            with_a_large_channel,
            {"op": "conv", "input": "2x32x20x20", "weight": "16x32x3x3"},
            "wrong",
        ),
    ],
    ids=["merged", "a tenth", "3%", "convolution"],
)
def test_answers_that_are_off_by_fractions_do_not_pass_for_narrow_sums(
    function, sweep, verdict, device
):
    config = {"backends": {"mine": function}, "sweeps": [sweep | {"dtype": "bf16"}]}
    rows = parity.run(config, device=device).results
    assert set(rows["verdict"]) == {verdict}
    assert verdict == "wrong" or set(rows["evidence"]) == {"probed"}


@pytest.mark.gpu
@hopper
def test_the_terms_that_cublas_drops_are_found():
    run, seen = survey(["nn"])
    assert {"torch"} <= {each.row.backend for each in seen}
    for row, call_loses, _ in seen:
        assert (row.verdict == "wrong", row.evidence) == (call_loses, "probed"), row.case
        assert not call_loses or "the last 8 terms of K" in row.detail, row.detail
    if run.info.backends["torch"]["cublas"].startswith("13.1."):
        assert any(each.call_loses and each.output_lacks for each in seen)


@pytest.mark.parametrize(("error", "expected"), [(0, True), (0.125, None), (3, False)])
def test_the_quick_probe_vouches_only_where_the_whole_one_does(tmp_path, error, expected):
    (path := tmp_path / "kernel.py").write_text(f"def f(a, b):\n    return a @ b + {error}\n")
    config = load_config(
        {
            "backends": {"f": {"function": f"{path}:f"}},
            "sweeps": [{"shapes": "8x8x16", "dtype": "fp32"}],
        }
    )
    with Pool(find_target(None, "cpu"), config.timeout) as pool:
        pool.start(config.backends)
        prober, (case,) = Prober(pool, 0), config.cases
        assert prober.is_right(case, "f") is expected
        assert prober.probe(case, ["f"])["f"].passed == bool(expected)

"""Machines unlike this one: a GPU with no row, another cuBLAS, and inherited variables."""

import numpy as np
import pytest
import torch
from program import ROOT

import parity
from parity.backends import Target, find_target
from parity.backends.calls import source_of
from parity.backends.own_kernel import lacks
from parity.core.arch import ARCHS, arch_of_gpu, parse_arch
from parity.core.arithmetic import arithmetic_of
from parity.core.config import BackendSpec
from parity.core.formats import FP32
from parity.findings.known import Setup, reason_for
from parity.native.toolchain import device_flags
from parity.ops import parse_case
from parity.sweep import load_config
from parity.worker.source import CallFailed, Unsupported


def test_only_our_kernel_declines_a_gpu_with_no_row(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (10, 7))
    target = find_target(None)
    assert (target.device, target.arch.name, target.arch.workspace) == ("cuda", "sm107", 2**25)
    assert target.arch == arch_of_gpu("sm107")  # as its stored run is read
    assert "no row for sm107" in lacks(target, arithmetic_of(FP32)).label
    assert not lacks(Target(ARCHS["sm103"], ARCHS["sm103"]), arithmetic_of(FP32))
    assert device_flags((10, 7))[-1] == "-gencode=arch=compute_103,code=compute_103"
    with pytest.raises(ValueError, match="unknown architecture"):
        parse_arch("sm107")


@pytest.mark.parametrize("config", ["hopper", ROOT / "configs/hunts/nightly.yaml"])
@pytest.mark.parametrize(
    ("cublas", "is_known"),
    [("12.6.4", False), ("12.8.5", True), ("13.1.1", True), ("13.2.0", False)],
)
def test_the_lost_tail_is_known_only_up_to_cublas_13_1(config, cublas, is_known):
    known = load_config(config, needs_cases=False).known
    finding = "matmul/1x8x11528/bf16/nn", ["torch"], "wrong", "dropped terms"
    setup = Setup("cuda", {"torch": {"cublas": cublas}})
    assert bool(reason_for(known, setup, *finding)) == is_known


@pytest.mark.parametrize(
    ("config", "case", "backend"),
    [
        ("nightly", "matmul/64x64x121/bf16/nn/a_pad=3", "torch"),
        ("nightly", "matmul/64x64x121/bf16/nn/inputs=nonfinite", "torch"),
        ("attention", "attention/1x2x16x5x8/bf16/nn/inputs=nonfinite", "flash"),
    ],
)
def test_the_fault_of_a_cpu_excuses_no_gpu(config, case, backend):
    known = load_config(ROOT / f"configs/hunts/{config}.yaml", needs_cases=False).known
    infos = {backend: {"kind": "torch", "version": "2.13.0"}}
    finding = case, [backend], "wrong", "NaN or infinity"
    assert reason_for(known, Setup("cpu", infos), *finding)
    assert not reason_for(known, Setup("cuda", infos), *finding)


def test_a_run_records_the_variables_that_it_inherited(monkeypatch):
    variables = {"CUBLAS_EMULATION_STRATEGY": "eager", "TORCH_CUBLASLT_UNIFIED_WORKSPACE": "0"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    run = parity.run({"backends": {"torch": {}}, "sweeps": [{"shapes": "2x2x2"}]}, device="cpu")
    assert variables.items() <= run.info.backends["torch"]["variables"].items()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"b": np.ones((2, 2), np.float16)}, "`dtype`"),
        ({"beta": 2}, "`addend`"),
        ({"results": {"c": np.full((2, 2), 0.1, np.float32)}, "out_dtype": "bf16"}, "out_dtype"),
    ],
)
def test_pythons_errors_name_its_arguments(arguments, named):
    ones = np.ones((2, 2), np.float32)
    with pytest.raises(ValueError, match=named) as raised:
        parity.check(**{"a": ones, "b": ones} | arguments)
    assert "--" not in str(raised.value)


def paddle_source(name, device="cuda"):
    return source_of(parse_case(name), BackendSpec("paddle", "paddle"), device)


@pytest.mark.parametrize(
    "error",
    [
        "(External) cuBLAS error: 15",
        "(NotFound) Unable to find suitable cuBLAS GEMM algorithm",
        "Unsupported data type",
    ],
)
def test_paddles_refusals_are_unsupported_unless_the_call_is_plain(error):
    failing = {"before": [], "call": [f"raise OSError({error!r})"]}
    for name in ("matmul/8x8x8/int8:int32/nt", "matmul/8x8x8/bf16:fp32/nn"):
        with pytest.raises(Unsupported):
            paddle_source(name)._replace(**failing).run({})
    with pytest.raises(CallFailed):
        paddle_source("matmul/8x8x8/fp32/nn")._replace(**failing).run({})


@pytest.mark.parametrize(
    ("name", "declined"),
    [
        ("matmul/1x7x8/int8:int32/nt", ""),
        ("matmul/8x8x7/int8:int32/nt", "falls back to fp32"),
        ("matmul/8x7x8/int8:int32/nn", "falls back to fp32"),
        ("scaled_mm/128x128x512/e4m3:bf16/nt/scales=1x128", ""),
        ("scaled_mm/128x128x512/e4m3:bf16/nt/scales=1x128/fast_accum=yes", "fast_accum"),
    ],
)
def test_paddle_declines_what_it_would_not_really_test(name, declined):
    why = paddle_source(name).declined
    assert declined in why and bool(why) == bool(declined)

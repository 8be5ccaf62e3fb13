"""The probe on real frameworks, and what counts as a refusal."""

import pytest
import torch

import parity

hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="what cuBLAS does with these shapes is known for Hopper",
)


def test_an_error_in_our_worker_is_no_refusal(tmp_path):
    """Both workers fail before their framework's call, where they look for their buffers."""
    (tmp_path / "sitecustomize.py").write_text(
        "import ctypes\n"
        "copy = ctypes.memmove\n"
        "ctypes.memmove = lambda to, at, size: 1 / 0 if size == 60 else copy(to, at, size)\n"
    )
    broken = {"env": {"PYTHONPATH": str(tmp_path)}}
    config = {"backends": {"torch": broken, "paddle": broken}, "sweeps": [{"shapes": "3x2x5"}]}
    run = parity.run(config, device="cpu")
    assert list(run.results["status"]) == ["error", "error"] and not run.ok


@pytest.mark.gpu
@hopper
def test_the_terms_that_cublas_drops_are_found():
    faulty = ["1x8x11528", "128x128x11528", "64x768x23048"]
    neighbours = [f"{sides}x{k}" for sides in ("1x8", "128x128") for k in (11520, 11536)]
    sweep = {
        "shapes": faulty + neighbours,
        "dtype": ["bf16", "fp16"],
        "inputs": ["normal", "positive"],
    }
    run = parity.run({"sweeps": [sweep]})
    if not run.info.backends["torch"]["cublas"].startswith("13.1."):
        pytest.skip("the fault is known for cuBLAS 13.1")
    for row in run.results.itertuples():
        drops = row.backend != "kernel" and f"{row.m}x{row.n}x{row.k}" in faulty
        assert (row.verdict == "wrong", row.evidence) == (drops, "probed"), row.case
        assert not drops or "the last 8 terms of K" in row.detail, row.detail

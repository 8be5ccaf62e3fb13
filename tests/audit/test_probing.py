"""The probe on real frameworks, and what counts as a refusal."""

import pytest
import torch
from trials.tails import survey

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
        "ctypes.memmove = lambda to, at, size: 1 / 0 if size % 256 == 60 else copy(to, at, size)\n"
    )
    broken = {"env": {"PYTHONPATH": str(tmp_path)}}
    config = {"backends": {"torch": broken, "paddle": broken}, "sweeps": [{"shapes": "3x2x5"}]}
    run = parity.run(config, device="cpu")
    assert list(run.results["status"]) == ["error", "error"] and not run.ok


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

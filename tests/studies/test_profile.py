"""`parity profile`, which needs a GPU."""

from dataclasses import replace

import pytest
import torch
from msgspec.structs import replace as changed
from program import call

import parity
from parity.cublas.profile import encode_profile, read_profile

SIZES = {"8m": "8.125MiB", "32m": "32MiB"}


def test_recording_needs_a_gpu(tmp_path):
    arguments = "profile", "smoke", "--out", tmp_path / "p"
    assert "recorded on the GPU" in call(*arguments, status=3, env={"CUDA_VISIBLE_DEVICES": ""})
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_new_recording_replays_this_gpu(tmp_path):
    file = tmp_path / "p.json.xz"
    shapes = ["16x16x1024", "128x768x32768", "1x1000x4097"]
    cases = [f"matmul/{shape}/fp32/nn" for shape in shapes]
    call("profile", "--case", cases[0], "--case", cases[1], "--out", file, fresh=True)
    assert "holds 3 cases" in call("profile", "--case", cases[2], "--out", file, fresh=True)
    backends = {x: {"kind": "cublas", "profile": str(file), "workspace": SIZES[x]} for x in SIZES}
    backends |= {f"torch-{x}": {"kind": "torch", "workspace": SIZES[x]} for x in SIZES}
    run = parity.run({"backends": backends, "sweeps": [{"shapes": shapes}]}, device="cuda")
    hashes = run.results.pivot(index="case", columns="backend", values="output_hash")
    if torch.cuda.get_device_capability() == (9, 0):
        assert (hashes != "").all(axis=None)
    for size in SIZES:
        assert ((hashes[size] == hashes[f"torch-{size}"]) | (hashes[size] == "")).all()
    assert not any("speaks for" in note for note in run.info.notes)

    mine = read_profile(file)
    other = replace(mine, source=changed(mine.source, cublas="1.0.0"))
    file.write_bytes(encode_profile(other, file))
    assert "Choose another --out" in call("profile", "smoke", "--out", file, status=2, fresh=True)
    run = parity.run({"backends": backends, "sweeps": [{"shapes": shapes[0]}]}, device="cuda")
    assert f"speaks for {other.source}, not for this {mine.source}." in " ".join(run.info.notes)

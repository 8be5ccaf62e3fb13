"""`parity profile`: how it checks a choice, and a real recording on a GPU."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace as changed
from program import call

import parity
from parity.core.arch import ARCHS
from parity.core.plan import Plan
from parity.cublas.log import Observed
from parity.cublas.profile import Profile, Source, encode_profile, read_profile
from parity.kernel import twin
from parity.ops import parse_case
from parity.report.profile import next_line
from parity.studies.profile.checks import check_samples
from parity.studies.profile.trials import Sampled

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


@pytest.mark.parametrize(
    ("lost", "width", "why_not"),
    [
        (0, 0, ""),
        (0, 64, "recorded, but not reproduced: the twin's model of algorithm 66 gave other bits"),
        (8, 0, "recorded as wrong on the real GPU: dropped terms"),
    ],
)
def test_a_choice_is_kept_only_if_the_twin_gives_the_samples_bits(lost, width, why_not):
    case, arch = parse_case("matmul/128x128x11528/bf16/nn"), ARCHS["sm90"]
    (product,) = Sampled.of(case).products("cpu")
    kept = replace(product, a=product.a[..., : case.k - lost], b=product.b[:, : case.k - lost])
    sample = twin.gemm(kept, Plan(width), arch.tensor_core)
    logged = Observed("66", "64x64", 1, "", "32F", 0, Plan())
    check = check_samples(case, logged, [sample], arch, "cpu")
    assert (str(check.why_not), check.plan) == (why_not, None if why_not else Plan())


@pytest.mark.parametrize(
    ("config", "names", "flags"),
    [
        (None, [], ""),
        ("my model", ["bmm/1x2x3/fp32/nn/a_batch=2/b_batch=2"], " --config 'my model'"),
        (
            None,
            ["matmul/1x2x3/fp32/nn", "matmul/1x2x3/bf16/nn"],
            " --shape 1x2x3 --dtype fp32 --dtype bf16",
        ),
        (None, ["matmul/1x2x3/fp32/nt"], None),
    ],
)
def test_the_next_command_replays_what_was_recorded(config, names, flags):
    profile = Profile(Source("NVIDIA B200", "sm100", 148, "13.1.0", "2.11.0"), (0,))
    line = next_line(profile, Path("p"), config, [parse_case(name) for name in names])
    expected = f"Next: parity compare --arch sm100 --profile p{flags}"
    assert line == ("" if flags is None else expected)

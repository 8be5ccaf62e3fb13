"""The shipped profiles through the `cublas` backend, against hashes from a real H100."""

from dataclasses import replace

import pytest
from msgspec.structs import replace as changed
from program import ROOT, call

import parity
from parity.backends import Target, recorded
from parity.core.arch import ARCHS
from parity.core.config import BackendSpec
from parity.core.labels import Detail
from parity.cublas.profile import (
    Check,
    Choice,
    encode_profile,
    read_profile,
    recorded_as,
    shipped_profiles,
)
from parity.studies.compare import compare_cases
from parity.studies.profile.study import grid_cases, standard_cases
from parity.sweep import load_config

SIZES = {"8m": "8.125MiB", "32m": "32MiB"}
LOST_TAIL = "matmul/128x128x11528/bf16/nn"


def replayed(*sweeps, profile="h100", device="cpu", **others):
    backends = {x: {"kind": "cublas", "profile": profile, "workspace": SIZES[x]} for x in SIZES}
    config = {"backends": backends | others, "sweeps": list(sweeps), "cpu_budget": 2**29}
    return parity.run(config, device=device)


@pytest.fixture(scope="module")
def h100():
    return read_profile("h100")


def test_a_replay_has_the_real_gpus_hash_and_slices(device):
    shapes = ["64x64x64", "16x16x1024", "100x100x1000", "32x768x768"]
    run = replayed(
        {"shapes": shapes, "dtype": ["fp32", "bf16", "fp16"], "layout": ["nn", "nt"]},
        {"shapes": "1x4096x4096", "dtype": "fp32"},
        device=device,
    )
    real = parity.read_run(ROOT / "reports/sample").results.set_index(["case", "backend"])
    assert len(run.results) == 50 and set(run.results["fidelity"]) == {"replayed"}
    for row in run.results.to_dict("records"):
        theirs = real.loc[row["case"], f"torch-{row['backend']}"]
        for column in ("output_hash", "splits", "algorithm", "workspace_used"):
            assert row[column] == theirs[column], (row["case"], column)


def test_it_never_guesses():
    run = replayed({"shapes": ["3x5x77", "128x128x11528"], "dtype": "bf16"})
    assert set(run.results["status"]) == {"unsupported"}
    lacking, wrong = run.results["detail"][::2]
    assert "`parity profile --case matmul/3x5x77/bf16/nn --out my-h100.json.xz`" in lacking
    assert wrong.startswith("recorded as wrong on the real GPU")


def test_a_size_that_was_not_recorded_is_not_guessed_either():
    odd = {"kind": "cublas", "profile": "h100", "workspace": "4MiB"}
    results = replayed({"shapes": "8x8x8"}, odd=odd).results
    assert list(results["status"]) == ["ok", "ok", "unsupported"]
    assert results["detail"][2].endswith("choose 8.125 MiB or 32 MiB")


def test_the_shipped_profiles_are_small_and_hold_the_standard_cases():
    assert list(shipped_profiles()) == ["h100", "h200"]
    assert sum(path.stat().st_size for path in shipped_profiles().values()) < 2**20
    earlier = [*grid_cases(), *compare_cases((), (), None), *load_config("hopper").cases]
    for name, cases in (("h100", earlier), ("h200", standard_cases())):
        profile = read_profile(name)
        assert name.upper() in profile.source.gpu
        assert not {recorded_as(case).name for case in cases} - profile.cases.keys()


@pytest.mark.parametrize("change", [{}, {"gpu": "NVIDIA H200"}, {"cublas": "13.2.0"}])
def test_a_profile_of_another_gpu_or_cublas_says_so(change, h100, monkeypatch):
    here = changed(h100.source, **change)
    monkeypatch.setattr(recorded, "this_source", lambda: here)
    spec, arch = BackendSpec("x", "cublas", profile="h100"), ARCHS["sm90"]
    notes = recorded.RecordedBackend(spec, Target(arch, arch)).info["notes"]
    assert notes == [f"The profile h100 speaks for {h100.source}, not for this {here}."] * len(
        change
    )


def test_a_recheck_takes_up_only_what_the_twin_now_reproduces(h100, tmp_path):
    names = ["matmul/1x4096x4096/fp32/nt", "linear/32x768x768/bf16/nn/addend=768", LOST_TAIL]
    missed = {
        name: tuple(
            Choice(x.log, x.workspace_used, Check(x.check.sample_hash, None, Detail("old model")))
            for x in h100.cases[name]
        )
        for name in names
    }
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    old.write_bytes(encode_profile(replace(h100, cases=missed), old))
    assert "2 are reproduced" in call("profile", "--recheck", old, "--out", new)
    expected = {name: h100.cases[name] for name in names} | {LOST_TAIL: missed[LOST_TAIL]}
    assert read_profile(new).cases == expected

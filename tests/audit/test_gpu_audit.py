"""The whole audit on a GPU, with real PyTorch and a real GPU build of Paddle."""

import pandas as pd
import pytest
import torch
import yaml
from program import ROOT, call

import parity
from parity.core.arch import LARGE_WORKSPACE, SMALL_WORKSPACE
from parity.studies.explain.run import explain_run
from parity.sweep import load_config

pytestmark = pytest.mark.gpu
hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0),
    reason="what cuBLAS does with these shapes is known for Hopper",
)
STRICT = {"kind": "torch", "reduced_reduction": False}


def test_inputs_and_our_kernels_bits_are_the_same_on_cpu_and_gpu():
    config = load_config("edges")
    small = [case.name for case in config.cases if case.cost < 10**9]
    gpu, cpu = (
        parity.run({**_edges(), "backends": ["kernel"], "arch": _arch()}, device=device)
        .results.set_index("case")
        .loc[small]
        for device in ("cuda", "cpu")
    )
    ran = gpu["status"] == "ok"
    assert set(gpu.loc[~ran, "label"]) == {"our kernel writes a dense output of its own"}
    whole = ran & ~cpu["output_hash"].str.startswith("partial:")
    assert whole.sum() > 700
    columns = ["input_hash", "output_hash", "plan", "verdict", "max_ulp", "p99_ulp", "max_abs"]
    pd.testing.assert_frame_equal(gpu.loc[whole, columns], cpu.loc[whole, columns])


def _arch():
    return "sm{}{}".format(*torch.cuda.get_device_capability())


def _edges():
    config = yaml.load((ROOT / "configs/edges.yaml").read_text(), yaml.BaseLoader)  # 0x1 is text
    return {"sweeps": config["sweeps"][:-1]}  # all but the output of 2^31 elements


def test_every_op_gradient_and_form_is_right_or_declined():
    backends = {"torch": STRICT, "paddle": {"tf32": False}}
    run = parity.run({**_edges(), "backends": backends})
    ours, theirs = (run.results[run.results["backend"] == name] for name in backends)
    assert set(ours["status"]) == {"ok"}
    assert "wrong" not in set(ours["verdict"])
    assert (theirs["status"] == "ok").sum() > 100
    assert run.results.groupby("case")["input_hash"].nunique().max() == 1
    if not run.info.backends["paddle"]["settings"]["own_kernels"]:
        assert set(theirs["status"]) == {"ok", "unsupported"}
        assert "wrong" not in set(theirs["verdict"])
        declined = theirs[theirs["case"].str.contains("addend=|transpose=view")]
        assert set(declined["status"]) == {"unsupported"}


@hopper
def test_settings_in_effect_are_measured():
    backends = {
        "torch": {},
        "tf32": {"kind": "torch", "tf32": True, "workspace": "8.125MiB"},
        "paddle": {"tf32": False, "env": {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}},
    }
    run = parity.run({"backends": backends, "sweeps": [{"shapes": "256x256x1024"}]})
    rows = run.results.set_index("backend")
    assert list(rows["workspace_bytes"][:2]) == [LARGE_WORKSPACE, SMALL_WORKSPACE]
    assert list(rows["verdict"]) == ["rounding", "reduced", "rounding"]
    assert [each["settings"]["tf32"] for each in run.info.backends.values()] == [False, True, False]
    assert rows["algorithm"].all() and run.pairs["cause"][0].startswith("compute type")


@hopper
def test_another_target_is_labelled_policy_and_gets_its_workspace():
    run = parity.run({"arch": "sm80", "sweeps": [{"shapes": "64x64x64", "dtype": "bf16"}]})
    assert set(run.results["fidelity"]) == {"policy"}
    assert set(run.results["workspace_bytes"]) == {SMALL_WORKSPACE}


OFF = {"tf32": False}
GUIDES = {"env": {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}}
PLANTED = {
    "workspace": ({}, {**OFF, "workspace": "8.125MiB"}, "768x768x32768 bf16 nn", {"workspace"}),
    "tf32": ({}, {"tf32": True}, "256x256x1024 fp32 nn", {"tf32"}),
    "reduction": (STRICT, OFF, "100x100x1000 bf16 nn", {"reduced_reduction"}),
    "transpose": ({"transpose": "copy"}, OFF, "32x768x768 fp32 nt", {"transpose"}),
    "two": ({}, {"tf32": True, "workspace": "4MiB"}, "16x16x1024 fp32 nn", {"tf32", "workspace"}),
    "guides": (GUIDES, {**OFF, **GUIDES}, "16x16x1024 fp32 nn", {"workspace"}),
}


@hopper
@pytest.mark.parametrize("planted", PLANTED)
def test_explain_names_and_fixes_a_planted_cause(planted):
    for_torch, for_paddle, case, expected = PLANTED[planted]
    sweep = dict(zip(("shapes", "dtype", "layout"), case.split(), strict=True))
    run = parity.run({"backends": {"torch": for_torch, "paddle": for_paddle}, "sweeps": [sweep]})
    assert list(run.pairs["verdict"]) == ["different"]
    (cause,) = explain_run(run, None, 300).causes
    assert {change.setting for change in cause.study.search.fix} == expected


def test_an_illegal_access_costs_one_row(tmp_path):
    (tmp_path / "stray.py").write_text(
        "import torch\n"
        "def matmul(a, b):\n"
        "    if len(a) == 2:\n"
        "        nowhere = {'shape': (8,), 'typestr': '<f4', 'data': (a.data_ptr(), False),\n"
        "                   'strides': (2**42,), 'version': 2}\n"
        "        holder = type('Holder', (), {'__cuda_array_interface__': nowhere})()\n"
        "        torch.as_tensor(holder, device='cuda').fill_(1)\n"
        "    return a @ b\n"
    )
    backends = {"mine": {"kind": "python", "function": f"{tmp_path}/stray.py:matmul"}, "torch": {}}
    run = parity.run({"backends": backends, "sweeps": [{"shapes": ["1x8x8", "2x8x8", "3x8x8"]}]})
    assert list(run.results["status"]) == ["ok", "ok", "crash", "ok", "ok", "ok"]
    assert "illegal memory access" in run.results["detail"][2]


def test_the_triton_example_runs():
    pytest.importorskip("triton")
    rows = parity.run(ROOT / "examples/triton.yaml").results.query("backend == 'triton'")
    assert set(rows.loc[rows["dtype"] != "fp32", "verdict"]) <= {"exact", "rounding"}
    assert all(detail.startswith("TF32") for detail in rows.loc[rows["dtype"] == "fp32", "detail"])


def test_two_runs_diff_clean_and_a_workspace_change_is_news(tmp_path):
    def night(name, workspace):
        backends = {"torch": {}, "paddle": {**OFF, "workspace": workspace}}
        sweep = {"shapes": ["16x16x1024", "128x768x32768"], "dtype": ["fp32", "bf16"]}
        return parity.run({"backends": backends, "sweeps": [sweep]}, tmp_path / name).folder

    first = night("first", "32MiB")
    call("diff", first, night("second", "32MiB"), "--fail-on", "different")
    if _arch() == "sm90":
        news = call("diff", first, night("third", "8.125MiB"), status=1)
        assert "paddle workspace: 32 MiB -> 8.125 MiB" in news


@pytest.mark.parametrize("shape", ["32768x32768x4096", "46400x46400x64"])
def test_huge_outputs_are_judged_whole(shape):
    if torch.cuda.get_device_properties(0).total_memory < 60 * 2**30:
        pytest.skip("needs 60 GiB of GPU memory")
    results = parity.run({"sweeps": [{"shapes": shape, "dtype": "bf16"}]}).results
    torch.cuda.empty_cache()
    assert set(results["verdict"]) == {"rounding"}
    assert (results["compared"] == results["m"] * results["n"]).all()

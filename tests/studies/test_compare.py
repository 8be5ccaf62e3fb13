"""The headline, on the real Hopper sample and on edited copies of it."""

import json
import re
from dataclasses import replace

import pytest
from program import ROOT, call

from parity import read_run
from parity.core.arch import ARCHS, LARGE_WORKSPACE, SMALL_WORKSPACE
from parity.cublas.defaults import default_workspace
from parity.report.changes import read_changes
from parity.report.compare import headline


@pytest.fixture
def sample():
    return read_run(ROOT / "reports/sample")


def differing(run, other):
    return len(run.pairs.query("a == 'torch-32m' and b == @other and verdict == 'different'"))


def test_the_headline_counts_pytorch_against_paddle(sample):
    small, cases = differing(sample, "paddle-8m"), sample.info.case_count
    assert small > 0
    assert headline(sample)[0] == (
        f"PyTorch at 32 MiB differs from Paddle at 8.125 MiB on {small} of {cases} cases, "
        f"and from Paddle at 32 MiB on 0 of {cases} cases."
    )


def test_a_paddle_that_ignores_the_setting_is_not_counted(sample):
    sample.results.loc[sample.results["backend"] == "paddle-8m", "workspace_bytes"] = 2**25
    first = headline(sample)[0]
    assert first.startswith("This Paddle build ignores the workspace setting")
    assert f"from itself at 8.125 MiB on {differing(sample, 'torch-8m')} of" in first


def test_cases_that_paddle_cannot_run_are_not_called_alike(sample):
    sample.pairs.loc[sample.pairs["b"].str.startswith("paddle"), "verdict"] = "not_compared"
    assert headline(sample)[0].startswith("No case ran in both PyTorch and Paddle. PyTorch at 32")


def test_another_gpu_is_named(sample):
    lines = headline(replace(sample, info=replace(sample.info, arch="sm100")))
    assert sample.info.machine["gpu"] in lines[0] and lines[1].startswith("Not measured on sm100")
    assert "disagree: PyTorch 2.11.0+cu130 has 8.125 MiB, Paddle 2.6.2 has 32 MiB" in lines[2]


@pytest.mark.parametrize(
    ("kind", "version", "large_on"),
    [
        ("torch", "2.11.0+cu130", {90}),
        ("torch", "2.13.0+cpu", {90, 100, 103, 120, 121}),
        ("torch", "2.14.0a0+git1", {90, 100, 103, 110, 120, 121}),
        ("paddle", "3.3.0", {90, 100, 103, 110, 120, 121}),
        ("paddle", "3.3.1", {90}),
        ("paddle", "0.0.0", {90, 100, 103}),
    ],
)
def test_default_workspaces(kind, version, large_on):
    small = 4 * 2**20 if version == "3.3.0" else SMALL_WORKSPACE
    for name, arch in ARCHS.items():
        expected = LARGE_WORKSPACE if int(name[2:]) in large_on else small
        assert default_workspace(kind, version, arch).workspace == expected


def compare(folder, *arguments, **options):
    return call("compare", *arguments, "--out", folder / "run", "--device", "cpu", **options)


def assert_on_the_page(start, output):
    page = (ROOT / "docs/compare.md").read_text()
    shown = page[page.index(start) :].split("\n", 1)[1].partition("```")[0]
    for excerpt in shown.split("...\n"):
        assert " ".join(excerpt.split()) in output


def test_with_no_gpu_it_names_the_cases_that_differ_on_a_real_h100(sample, tmp_path):
    output = compare(tmp_path, "--arch", "sm90", "--backends", "cublas", "--verbose")
    real = sample.pairs.query("a == 'torch-32m' and b == 'paddle-8m' and verdict == 'different'")
    replay = read_changes(read_run(tmp_path / "run"))
    named = set(replay.changed)
    assert named <= set(real["case"]) <= named | replay.undecided.keys()
    assert len(named) >= 26 and all(name in output for name in named)
    assert output.startswith(
        f"On {sample.info.machine['gpu']} with cuBLAS 13.1.0, the workspace changes the bits of "
        f"{len(named)} of"
    )


def test_blackwell_has_one_count_and_labels_hopper_as_a_guide(tmp_path):
    shapes = "--shape", "16x16x1024", "--shape", "3x5x77", "--dtype", "fp32"
    output = compare(tmp_path, "--arch", "B200", *shapes)
    assert output.startswith("At risk, judging by NVIDIA H100 80GB HBM3 with cuBLAS 13.1.0 (sm90)")
    assert re.findall(r"\d+ of \d+", output) == ["1 of 1"]
    assert output.index("different cuBLAS builds") < output.index("Defaults on sm100 ")
    assert "matmul/3x5x77/fp32/nn: not in the profile" in output
    assert output.endswith(
        f"Next: parity compare --arch sm100 {' '.join(shapes)} # on an sm100 GPU"
    )


def with_facts(run, arch="sm90", **kinds):
    backends = {name: x | kinds.get(x["kind"], {}) for name, x in run.info.backends.items()}
    return replace(run, info=replace(run.info, arch=arch, backends=backends))


@pytest.mark.parametrize(
    ("arch", "torch", "paddle", "advice"),
    [
        ("sm100", "2.13.0", "3.3.1", "Fix: a Paddle that has PR 79373, which gives it 32 MiB, or "),
        ("sm100", "2.13.0", "3.3.1", "export CUBLAS_WORKSPACE_CONFIG=:8320:1, which"),
        ("sm120", "2.13.0", "3.3.1", "Fix: export CUBLAS_WORKSPACE_CONFIG=:8320:1, which"),
        ("sm100", "2.11.0", "3.3.0", "Fix: export CUBLAS_WORKSPACE_CONFIG=:32768:1, which"),
        ("sm100", "2.11.0", "3.3.1", "No setting is needed without a bias."),
    ],
)
def test_the_ways_out_give_both_one_size(sample, arch, torch, paddle, advice):
    run = with_facts(sample, arch, torch={"version": torch}, paddle={"version": paddle})
    text = " ".join(headline(run))
    assert advice in text and "NVIDIA_TF32_OVERRIDE" not in text
    assert ("CUBLASLT_WORKSPACE_SIZE=1024" in text) == (paddle == "3.3.1")
    assert headline(sample)[-1].endswith("NVIDIA_TF32_OVERRIDE=0.")


@pytest.mark.parametrize(("paddle", "is_advised"), [(2**20, False), (2**22, True)])
def test_a_measured_workspace_with_a_bias_decides_the_advice(sample, paddle, is_advised):
    facts = {"version": "3.3.1", "settings": {"bias_workspace": paddle}}
    run = with_facts(sample, torch={"settings": {"bias_workspace": 2**20}}, paddle=facts)
    advice = re.findall(r"CUBLASLT_WORKSPACE_SIZE=(\d+)", " ".join(headline(run)))
    assert advice == ["4096"] * is_advised


def test_different_builds_of_cublas_are_named_before_any_agreement(sample):
    first = headline(with_facts(sample, paddle={"cublas": "13.0.2"}))[0]
    assert first.startswith("PyTorch loads cuBLAS 13.1.0 and Paddle 13.0.2, so equal workspaces")
    assert "need not" not in " ".join(headline(sample))


def test_a_models_config_is_answered_from_the_gpu_that_is_named(tmp_path):
    model = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 2304}
    model |= {"vocab_size": 99, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(model))
    arguments = "--arch", "H200", "--config", "config.json", "--backends", "cublas"
    output = compare(tmp_path, *arguments, cwd=tmp_path)
    assert output.startswith("On NVIDIA H200 with cuBLAS")
    assert "Next: parity profile config.json --out my-h200.json.xz" in output
    replay = read_changes(read_run(tmp_path / "run"))
    assert "matmul/128x2304x32768/bf16/tn" in replay.changed
    assert {"99" in case for case in replay.undecided} == {True}
    _, _, table = (tmp_path / "run/summary.md").read_text().split("\n\n")[:3]
    assert table.startswith("| layer | pass | 1 | 16 | 256 | 4,096 | 32,768 |")
    assert re.search(
        r"^\| down_proj \| weight grad \|( same \|){4} \d+\+? \|$", table, re.MULTILINE
    )
    assert "| lm_head | forward | ? | ? | ? | ? | ? |" in table


def test_a_shipped_model_is_decided_by_the_profile_that_holds_it(tmp_path):
    output = compare(tmp_path, "--arch", "sm90", "--config", "Qwen2.5-7B", "--backends", "cublas")
    assert "undecided" not in output
    assert_on_the_page("--config Qwen2.5-7B\nOn", output)


def test_a_case_that_cublas_got_wrong_is_in_the_conclusion(tmp_path):
    arguments = "--shape", "128x128x11528", "--shape", "128x768x32768", "--dtype", "bf16"
    output = compare(tmp_path, "--arch", "sm100", *arguments, "--backends", "cublas")
    said = "cuBLAS was wrong on 1 case, e.g. matmul/128x128x11528/bf16/nn (dropped terms)."
    assert f"1 more undecided. On the real GPU, {said}" in output


def test_a_larger_cpu_budget_runs_the_frameworks(tmp_path):
    arguments = "--arch", "sm80", "--shape", "64x64x64", "--dtype", "fp32", "--backends", "torch"
    compare(tmp_path / "small", *arguments, "--cpu-budget", 1000, status=3)
    compare(tmp_path, *arguments, "--cpu-budget", 10**6)
    assert list(read_run(tmp_path / "run").results["status"]) == ["ok"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--profile", "b200"], "one of: h100, h200"),
        (["--profile", ROOT / "README.md"], "is not a profile"),
        (["--config", "smoke", "--shape", "8x8x8"], "Leave out --shape"),
        (["--cpu-budget", "lots"], "--cpu-budget"),
    ],
)
def test_bad_usage_names_the_fix(arguments, message, tmp_path):
    assert message in compare(tmp_path, "--arch", "sm90", *arguments, status=2)

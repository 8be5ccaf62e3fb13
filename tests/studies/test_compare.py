"""The headline, on the real Hopper sample and on edited copies of it."""

from dataclasses import replace

import pytest
from program import ROOT

from parity import read_run
from parity.core.arch import ARCHS, LARGE_WORKSPACE, SMALL_WORKSPACE
from parity.cublas.defaults import default_workspace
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

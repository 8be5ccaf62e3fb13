"""`parity run`, `compare` and `doctor` on a CPU, through the real program and real frameworks."""

import json
import subprocess
import xml.etree.ElementTree as ET

import pandas as pd
import pytest
import warm
from program import ROOT, call, environment

from parity import read_run

CPU = "--device", "cpu"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def smoke(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smoke")
    # Forks share their hash seed and their addresses, so later runs are compared with a fresh one.
    call("run", "smoke", "--out", folder, *CPU, fresh=True)
    return folder


def test_a_run_has_a_labelled_row_for_every_case_and_backend(smoke):
    run = read_run(smoke)
    assert len(run.results) == len(run.pairs) == 3 * run.info.case_count
    ran = run.results[run.results["status"] == "ok"]
    fidelities = ran.groupby("backend")["fidelity"].unique().map(list).to_dict()
    assert fidelities == {"kernel": ["modelled"], "torch": ["host"], "paddle": ["host"]}
    assert (ran.groupby("case")["input_hash"].nunique() == 1).all()
    assert run.results.loc[run.results["status"] != "ok", "detail"].all()
    views = {"summary.md", "junit.xml", "report.html"}
    assert {path.name for path in smoke.iterdir()} > views


def test_two_runs_diff_clean_and_merged_shards_equal_the_whole(smoke, tmp_path):
    for shard in (1, 2):
        arguments = "--shard", f"{shard}/2", "--baseline", smoke, "--fail-on", "reduced"
        call("run", "smoke", "--out", tmp_path / str(shard), *arguments, *CPU)
    call("report", tmp_path / "1", tmp_path / "2", "--out", tmp_path / "whole")
    for name in ("results.csv", "pairs.csv"):
        assert (tmp_path / "whole" / name).read_bytes() == (smoke / name).read_bytes()
    call("diff", smoke, tmp_path / "whole", "--fail-on", "different")


@pytest.mark.parametrize(("budget", "status"), [("2^15", "skipped"), ("2^16", "ok")])
def test_cpu_budget_replaces_the_configs(tmp_path, budget, status):
    config = {"cpu_budget": 1, "backends": ["torch"], "sweeps": [{"shapes": ["4x4x4", "32x32x32"]}]}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    call("run", tmp_path, "--cpu-budget", budget, "--out", tmp_path / "run", *CPU)
    assert list(read_run(tmp_path / "run").results["status"]) == ["ok", status]


def test_a_run_never_overwrites_another(smoke):
    before = (smoke / "results.csv").read_bytes()
    arguments = "run", "smoke", "--out", smoke, "--backends", "kernel", *CPU
    assert "already holds a run" in call(*arguments, status=2)
    assert "cannot resume" in call(*arguments, "--resume", status=2)
    assert (smoke / "results.csv").read_bytes() == before


def test_dry_run_lists_cases_without_a_backend(tmp_path):
    output = call("run", "hopper", "--dry-run", "--only", "*/768x768x32768/bf16/*", cwd=tmp_path)
    assert "1.9e+10" in output and "matmul/768x768x32768/bf16/nt" in output
    assert "Cases: 2." in output and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["run", "missing.yaml"], 2, "missing.yaml"),
        (["run", "smoke", "--only", "nothing"], 2, "no case matches"),
        (["run", "smoke", "--shard", "0/2"], 2, "from 1 to N"),
        (["run", "smoke", "--backends", "troch"], 2, "Did you mean 'torch'"),
        (["run", "smoke", "--fail-on", "always"], 2, "Choose from: wrong"),
        (["run", "smoke", "--resume"], 2, "--out"),
        (["compare", "--arch", "sm91"], 2, "sm90"),
        (["compare", "--arch", "90", "--shape", "8x8"], 2, "8x8"),
        (["compare", "--arch", "90", "--dtype", "fp64", "--out-dtype", "fp32"], 2, "out_dtype"),
        (["run", "smoke", "--device", "cuda"], 3, "--device cpu"),
    ],
)
def test_bad_usage_names_the_fix(arguments, status, message, tmp_path):
    assert message in call(*arguments, status=status, cwd=tmp_path, env=NO_GPU)
    assert not list(tmp_path.iterdir())


def test_a_backend_that_cannot_start_stops_the_run_before_any_work(tmp_path):
    env = {"PARITY_PADDLE_PYTHON": "/no/python", **NO_GPU}
    output = call("run", "smoke", status=3, cwd=tmp_path, env=env)
    assert "PARITY_PADDLE_PYTHON" in output and "--backends" in output
    assert not list(tmp_path.iterdir())
    assert "Not ready: paddle." in call("doctor", status=3, env=env)


def test_a_run_that_compares_nothing_is_not_green(tmp_path):
    (tmp_path / "big.yaml").write_text("sweeps: [{shapes: 8x8x8}]\nmemory_budget: 1KiB\n")
    arguments = "--backends", "kernel", "--fail-on", "never", *CPU
    assert "memory_budget" in call("run", "big.yaml", *arguments, status=3, cwd=tmp_path)


def test_a_known_finding_that_matches_no_case_is_named(tmp_path):
    known = "known: [{case: 'typo/*', backend: kernel, reason: none}]"
    (tmp_path / "c.yaml").write_text(f"backends: [kernel]\nsweeps: [{{shapes: 8x8x8}}]\n{known}")
    assert "'typo/*' matches no case" in call("run", "c.yaml", *CPU, cwd=tmp_path)


@pytest.mark.parametrize("more", [[], ["--dry-run"]])
def test_a_closed_pipe_is_no_finding(tmp_path, more):
    command = [
        warm.python("parity"),
        "-m",
        "parity",
        "run",
        "smoke",
        "--backends",
        "kernel",
        *CPU,
        *more,
    ]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE) as run:
        run.stdout.close()
    assert run.returncode == 0


def test_a_backends_name_stays_text(tmp_path):
    name = "=1+1<script>[bold]"
    config = {"backends": {name: {"kind": "kernel"}, "kernel": {}}, "sweeps": [{"shapes": "8x8x8"}]}
    (tmp_path / "c.yaml").write_text(json.dumps(config))
    assert name in call("run", "c.yaml", "--out", "run", *CPU, cwd=tmp_path)
    folder = tmp_path / "run"
    assert pd.read_csv(folder / "results.csv")["backend"][0] == f"'{name}"
    assert read_run(folder).results["backend"][0] == name
    assert name in "".join(str(node.attrib) for node in ET.parse(folder / "junit.xml").iter())
    for view in ("summary.md", "report.html"):
        assert "1+1<script>" not in (folder / view).read_text()


def test_compare_without_a_gpu_models_and_says_so(tmp_path):
    shapes = "--shape", "768×768×32768", "--shape", "8x8x8"
    formats = "--dtype", "BF16", "--dtype", "torch.float32"
    output = call("compare", "--arch", "B200", *shapes, *formats, "--out", tmp_path, *CPU)
    assert "so nothing is measured on it" in output
    assert "PyTorch at 32 MiB differs" not in output
    run = read_run(tmp_path)
    large = run.results[(run.results["k"] == 32768) & (run.results["dtype"] == "bf16")]
    large = large[large["fidelity"] != "replayed"]
    assert list(large["backend"]) == ["kernel-8m", "kernel-32m", "torch", "paddle"]
    assert list(large["status"]) == ["ok", "ok", "skipped", "skipped"]
    assert large["splits"].iloc[0] == 3 < large["splits"].iloc[1]
    assert large["output_hash"].iloc[0].startswith("partial:")
    assert large["compared"].iloc[0] == 1024
    assert set(run.results["fidelity"]) == {"replayed", "modelled", "host"}


def test_compare_compares_once_where_the_sizes_are_equal(tmp_path):
    output = call("compare", "--arch", "sm_80", "--shape", "8x8x8", "--out", tmp_path, *CPU)
    assert "compared once" in output
    assert list(read_run(tmp_path).info.backends) == ["kernel-8m", "torch", "paddle"]


def test_the_sample_was_measured():
    assert set(read_run(ROOT / "reports/sample").results["fidelity"]) == {"measured"}


def test_doctor_tries_each_backend():
    output = call("doctor", *CPU)
    assert output.startswith("Ready") and output.count("A small fp32 product: rounding") == 3


def test_a_run_in_the_first_format_still_serves_as_a_baseline(tmp_path):
    """Its cases must keep their names, operands and hashes. The folder is never edited."""
    data = ROOT / "tests/data"
    old = read_run(data / "stored-v1")
    assert old.complete and (len(old.results), len(old.pairs)) == (33, 33)
    call("run", data / "stored.yaml", "--out", tmp_path, "--backends", "kernel", *CPU)
    then, now = old.results.query("backend == 'kernel'"), read_run(tmp_path).results
    for column in ("case", "input_hash"):
        assert list(then[column]) == list(now[column])
    unsplit = (then["plan"].to_numpy() == "unsplit") & (now["plan"].to_numpy() == "unsplit")
    assert unsplit.any() and list(then["output_hash"][unsplit]) == list(now["output_hash"][unsplit])
    assert "11 cases" in call("report", data / "stored-v1", "--out", tmp_path / "views")

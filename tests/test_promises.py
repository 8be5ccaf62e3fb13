"""What was released keeps working, and what it wrote still opens.

This file uses only what a user can, and passes with the release that wrote `data/released`. So a
failure here is mended in the package, never in this file or that folder.
"""

import inspect
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import warm
from program import ROOT, call

import parity

RELEASED = ROOT / "tests/data/released"
CPU = "--device", "cpu"
VIEWS = {"summary.md", "junit.xml", "report.html"}
SIGNATURES = {
    "run": "config out=None device='auto'",
    "check": "a b results=None dtype=None out_dtype=None arch=None explain=False",
    "read_run": "folder",
    "capture": "folder operands=False",
}


def columns(path):
    return path.read_text().partition("\n")[0].split(",")


def starts_with(values, first):
    return list(values)[: len(first)] == list(first)


def assert_has_rows(results, name):
    then = pd.read_csv(RELEASED / name, keep_default_na=False)
    now = results.loc[results["backend"] == then["backend"][0], then.columns]
    assert now.to_numpy().tolist() == then.to_numpy().tolist()


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(RELEASED / "run", tmp_path / "old")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """Today's run of the old run's config."""
    return parity.run(RELEASED / "run.yaml", tmp_path_factory.mktemp("new"), device="cpu")


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_parameters_in_their_order(name):
    assert name in parity.__all__
    parameters = inspect.signature(getattr(parity, name)).parameters.values()
    spelt = [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters]
    released = SIGNATURES[name].split()
    assert starts_with(spelt, released)
    assert all("=" in added for added in spelt[len(released) :])


def test_columns_keep_their_places_and_run_json_its_keys(new):
    assert isinstance(new, parity.Run) and new.complete
    assert {path.name for path in new.folder.iterdir()} >= VIEWS
    for name, frame in (("results.csv", new.results), ("pairs.csv", new.pairs)):
        released = columns(RELEASED / "run" / name)
        assert starts_with(columns(new.folder / name), released)
        assert starts_with(frame.columns, released)
        assert (frame["compared"].dtype, frame["max_ulp"].dtype) == ("Int64", "UInt64")
    then, now = (json.loads((at / "run.json").read_text()) for at in (RELEASED / "run", new.folder))
    assert now["format_version"] == 1 and now["machine"]["parity"] == parity.__version__
    assert then.keys() <= now.keys() and then["config"].keys() <= now["config"].keys()
    assert then["backends"]["torch"].keys() <= now["backends"]["torch"].keys()


def test_every_config_key_gives_the_same_cases_and_bits():
    run = parity.run(str(RELEASED / "every-key.yaml"), device="cpu")
    assert (run.info.name, run.info.arch, run.info.seed) == ("every key", "sm80", 3)
    assert_has_rows(run.results, "every-key.csv")
    ran = run.results[run.results["status"] == "ok"]
    assert set(ran["backend"]) == {"forced", "dealt", "torch", "paddle", "mine"}
    assert set(run.pairs["b"]) == {"paddle", "mine"}


def test_an_old_run_opens_and_is_reported(old, new, tmp_path):
    run = parity.read_run(old)
    assert run.complete and (len(run.results), len(run.pairs)) == (24, 6) and run.cases == new.cases
    assert list(run.results["input_hash"]) == list(new.results["input_hash"])
    assert "It narrows alpha to fp32." in call("report", old)
    call("report", old, "--out", tmp_path / "copy")
    for folder in (old, tmp_path / "copy"):
        assert {path.name for path in folder.iterdir()} >= VIEWS
    for name in ("results.csv", "pairs.csv"):
        assert (old / name).read_bytes() == (RELEASED / "run" / name).read_bytes()


def test_an_old_run_is_a_baseline(old, new, tmp_path):
    assert call("diff", old, new.folder, "--fail-on", "reduced").startswith("No news")
    arguments = "run", RELEASED / "run.yaml", "--baseline", old, *CPU
    assert call(*arguments, "--only", "*/fp32/*", cwd=tmp_path).startswith("No news")
    assert "lost" in call(*arguments, "--backends", "kernel,unsplit", status=1, cwd=tmp_path)


def test_an_old_run_is_explained(old, tmp_path):
    assert "Fixed by workspace: 32MiB for unsplit" in call("explain", old, "--budget", 200)
    released = ["case", "a", "b", "group", "tested", "outcome", "fix"]
    assert starts_with(columns(old / "explain.csv"), released)
    assert "1 differing pair" in call("explain", old, "matmul/16x16x8192/fp32/*")


def test_an_old_run_that_was_cut_short_resumes(old, new):
    # Only the machine that began a run may go on with it, so this machine's facts are put in.
    stored = json.loads((old / "run.json").read_text())
    stored["machine"] = {key: new.info.machine[key] for key in stored["machine"]}
    for name, backend in stored["backends"].items():
        here = new.info.backends[name]
        backend |= {key: here[key] for key in backend.keys() & {"version", "python", "variables"}}
        if "threads" in backend["settings"]:
            backend["settings"]["threads"] = here["settings"]["threads"]
    (old / "run.json").write_text(json.dumps(stored))
    whole = parity.read_run(old)
    lines = (old / "results.csv").read_text().splitlines(keepends=True)
    (old / "results.csv").write_text("".join(lines[:11]))  # two cases and a half
    assert not parity.read_run(old).complete

    call("run", RELEASED / "run.yaml", "--out", old, "--resume", *CPU)
    resumed, released = parity.read_run(old), columns(RELEASED / "run/results.csv")
    assert resumed.complete and resumed.info.created == whole.info.created
    assert resumed.results.loc[:7, released].equals(whole.results.loc[:7, released])
    assert list(resumed.results["output_hash"][8:]) == list(new.results["output_hash"][8:])


def test_an_old_run_of_fp8_int8_and_groups_opens_and_has_todays_bits(tmp_path):
    old = shutil.copytree(RELEASED / "scaled", tmp_path / "old")
    then, now = parity.read_run(old), parity.run(RELEASED / "scaled.yaml", device="cpu")
    assert then.complete and len(then.results) == 12 and then.cases == now.cases
    ours = then.results["backend"] == "kernel"
    kept = ["case", "op", "batch", "m", "n", "k", "plan", "input_hash", "output_hash"]
    assert then.results.loc[ours, kept].equals(now.results.loc[ours, kept])
    assert "6 cases" in call("report", old)


def test_an_old_capture_runs_and_a_new_one_names_the_same_calls(tmp_path):
    results = parity.run(RELEASED / "capture", device="cpu").results
    assert_has_rows(results, "capture.csv")
    assert set(results["verdict"]) <= {"exact", "rounding"}
    model = torch.nn.Sequential(torch.nn.Linear(24, 16), torch.nn.Linear(16, 8, bias=False))
    with parity.capture(tmp_path, operands=True):
        model(torch.randn(5, 24)).sum().backward()
    sizes = ["op", "m", "n", "k", "backend"]
    assert parity.run(tmp_path, device="cpu").results[sizes].equals(results[sizes])


def test_check_takes_its_arguments_and_flags(tmp_path):
    a, b = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)).astype(np.float32)
    run = parity.check(a, b, {"right": a @ b, "off": a @ b + 1}, "bf16", "fp32", "A100", True)
    assert list(run.results["verdict"]) == ["exact", "wrong"] and run.info.arch == "sm80"
    for name, array in {"a": a, "b": b, "off": a @ b + 1}.items():
        np.save(tmp_path / name, array)
    files = "check", "a.npy", "b.npy"
    flags = "--dtype", "bf16", "--out-dtype", "fp32", "--arch", "A100", "--explain", "--budget", 9
    call(*files, "off.npy", *flags, "--out", "saved", status=1, cwd=tmp_path)
    assert list(parity.read_run(tmp_path / "saved").cases) == run.cases
    call(*files, "off.npy", "--fail-on", "never", cwd=tmp_path)
    call(*files, "--backends", "kernel,torch", "--out", "ran", *CPU, cwd=tmp_path)
    assert list(parity.read_run(tmp_path / "ran").results["verdict"]) == ["exact", "exact"]


@pytest.mark.parametrize(
    ("name", "count"),
    {
        "smoke": 18,
        "hopper": 95,
        "blackwell": 95,
        "ampere": 95,
        "edges": 775,
        "nightly": 264,
    }.items(),
)
def test_a_shipped_config_is_still_there(name, count):
    listed = call("run", name, "--dry-run").partition("Cases: ")[2]
    assert int(listed.partition(".")[0].replace(",", "")) >= count


def test_run_and_report_take_their_flags(tmp_path):
    arguments = "run", RELEASED / "run.yaml", "--backends", "kernel,unsplit", *CPU
    for shard in (1, 2):
        call(*arguments, "--shard", f"{shard}/2", "--out", shard, "--resume", cwd=tmp_path)
    call("report", 1, 2, "--out", "whole", cwd=tmp_path)
    assert len(parity.read_run(tmp_path / "whole").cases) == 6
    call(*arguments, "--fail-on", "different", status=1, cwd=tmp_path)


def test_explain_writes_a_repro(tmp_path):
    backends = {"torch": {}, "copying": {"kind": "torch", "transpose": "copy"}}
    sweep = {"shapes": ["1x64x768", "2x64x768", "3x100x1000"], "layout": "nt"}
    parity.run({"backends": backends, "sweeps": [sweep]}, out=tmp_path, device="cpu")
    forks = {"TORCH_PYTHON": warm.python("torch")}
    call("explain", tmp_path, "--repro", tmp_path / "bug.py", env=forks)
    assert "import torch" in (tmp_path / "bug.py").read_text()


def test_compare_takes_its_flags(tmp_path):
    flags = "--shape", "8x8x8", "--dtype", "fp16", "--out-dtype", "fp32", "--fail-on", "reduced"
    call("compare", "--arch", "sm100", *flags, "--backends", "kernel", "--out", tmp_path, *CPU)
    run = parity.read_run(tmp_path)
    assert run.cases == ["matmul/8x8x8/fp16:fp32/nn"]
    assert list(run.info.backends) == ["kernel-8m", "kernel-32m"]


def test_invariance_takes_its_flags(tmp_path):
    flags = "--n", 2, "--k", 2, "--dtype", "fp64", "--layout", "nn", "--backends", "kernel"
    assert "kernel modelled no no no no" in call("invariance", *flags, "--out", tmp_path, *CPU)
    released = "backend call m status detail row_hash same_in_every_position same_when_repeated"
    assert starts_with(columns(tmp_path / "invariance.csv"), released.split())


def test_doctor_and_the_programs_own_flags():
    assert call("doctor", *CPU).startswith("Ready")
    assert call("--version") == f"parity {parity.__version__}"
    assert "--install-completion" in call("--help")


def test_bad_input_and_a_broken_set_up_keep_their_exceptions():
    with pytest.raises(ValueError, match="dtype"):
        parity.run({"sweeps": [{"shapes": "1x1x1", "dtype": "bf61"}]})
    backends = {"torch": {"python": "/no/python"}}
    with pytest.raises(RuntimeError, match="/no/python"):
        parity.run({"backends": backends, "sweeps": [{"shapes": "1x1x1"}]}, device="cpu")

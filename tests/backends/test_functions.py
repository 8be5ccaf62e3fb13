"""Users' functions as backends, and the probe on them."""

import functools
import json
import os
import threading

import numpy as np
import pytest
import torch
from program import call

import parity

FORMS = [
    {"shapes": ["1x1x1", "1x1x700", "2x3x130", "40x24x300"], "dtype": ["bf16", "fp64"]},
    {
        "shapes": "4x4x520",
        "inputs": ["positive", "subnormal", "nonfinite", "huge"],
        "dtype": "fp16",
    },
    {"op": "addmm", "shapes": "5x6x200", "alpha": 0.1, "beta": -3, "addend": "row", "pad": 3},
    {"a_batch": "2x1", "b_batch": 3, "shapes": "3x4x150", "layout": "tt", "expand": "b"},
]


def fused(a, b, c=None, alpha=1.0, beta=1.0):
    total = alpha * (a.double() @ b.double())
    return (total if c is None else total + beta * c).to(a.dtype)


def with_one_term_weighted(weight, a, b, **options):
    weights = torch.ones(a.shape[-1], dtype=a.dtype)
    weights[len(weights) // 3] = weight
    return fused(a * weights, b, **options)


def forking(a, b):
    os.fork()
    return a @ b


def rows_of(run, backend):
    return run.results[run.results["backend"] == backend].set_index("case")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    backends = {
        "healthy": lambda a, b, **options: fused(a, b, **options),
        "lost": functools.partial(with_one_term_weighted, 0),
        "doubled": {"function": functools.partial(with_one_term_weighted, 2)},
        "forking": forking,
        "numpy": {"kind": "python", "function": "numpy:matmul", "arrays": "numpy"},
        "idle": lambda a, b, out: out,
    }
    known = [
        {"case": "addmm/*", "backend": "lost", "label": "dropped terms", "reason": "as planted"},
        {"case": "addmm/*", "backend": "doubled", "label": "dropped terms", "reason": "no"},
        {"case": "*", "backend": "doubled", "cublas": "13.1", "reason": "no"},
    ]
    config = {"backends": backends, "sweeps": FORMS, "pairs": [], "known": known}
    return parity.run(config, tmp_path_factory.mktemp("run"), device="cpu")


@pytest.mark.parametrize(
    ("name", "label"), [("lost", "dropped terms"), ("doubled", "repeated terms")]
)
def test_the_probe_finds_and_names_one_term_in_every_form(run, name, label):
    for row in rows_of(run, name).itertuples():
        assert (row.verdict, row.label, row.evidence) == ("wrong", label, "probed"), row.Index
        assert "probe" in row.detail and (row.k == 1 or f"(k = {row.k // 3})" in row.detail)


@pytest.mark.parametrize("name", ["healthy", "forking", "numpy"])
def test_healthy_functions_pass_and_are_probed(run, name):
    ran = rows_of(run, name).query("status != 'unsupported'")
    assert len(ran) >= 9 and set(ran["status"]) == {"ok"} and set(ran["evidence"]) == {"probed"}
    assert set(ran["verdict"]) <= {"exact", "rounding"}


def test_a_backend_that_ran_nothing_is_named_in_the_conclusion(run):
    assert "**idle ran no case: " in (run.folder / "summary.md").read_text()


def test_a_known_entry_covers_only_its_label_and_cublas(run):
    known = run.results[run.results["known"] != ""]
    assert known[["backend", "op", "known"]].to_numpy().tolist() == [
        ["lost", "addmm", "as planted"]
    ]


def test_a_run_folder_holds_no_pickle(run):
    stored = json.loads((run.folder / "run.json").read_text())["config"]["backends"]
    assert stored["lost"] == {"kind": "python", "function": "<in memory>:lost"}


def test_without_the_probe_the_evidence_is_statistical(tmp_path):
    (tmp_path / "c.yaml").write_text("backends: [kernel]\nsweeps: [{shapes: 32x32x64}]")
    call("run", "c.yaml", "--no-probe", "--device", "cpu", "--out", "run", cwd=tmp_path)
    assert list(parity.read_run(tmp_path / "run").results["evidence"]) == ["statistical"]


def test_a_function_that_fits_no_call_is_a_broken_set_up():
    config = {"backends": {"mine": lambda x, y, z, gain: x}, "sweeps": [{"shapes": "1x1x1"}]}
    with pytest.raises(RuntimeError, match=r"called as f\(a, b\).*takes \(x, y, z, gain\)"):
        parity.run(config, device="cpu")


def test_a_function_that_cannot_travel_is_refused():
    lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be sent to a worker"):
        parity.run({"backends": {"mine": lambda a, b: lock}, "sweeps": [{"shapes": "1x1x1"}]})


def test_numpy_functions_get_the_cases_strides_and_alignment(device):
    def spy(a, b, out=None):
        assert isinstance(a, np.ndarray) and a.strides == (22, 2) and b.ctypes.data % 16 == 2
        out[...] = a.astype("f") @ b.astype("f")

    sweep = {"shapes": "4x5x8", "dtype": ["bf16", "fp16"], "a_pad": 3, "b_offset": 1, "out": True}
    config = {"backends": {"spy": {"function": spy, "arrays": "numpy"}}, "sweeps": [sweep]}
    rows = parity.run(config, device=device).results
    assert set(rows["verdict"]) <= {"exact", "rounding"}, rows["detail"][0]
    assert set(rows["fidelity"]) == {"host"}

"""Runs made from rows, for the tests of the store, the findings, the diff and the views."""

from dataclasses import replace
from itertools import combinations

from parity.core.formats import FP32
from parity.core.labels import Detail
from parity.core.rows import Metrics, Pair, Result, RunInfo
from parity.ops.matmul.case import Matmul
from parity.store import Run, RunWriter

HOSTILE_NAME = "=1+1<script>[bold]"
HOSTILE_DETAIL = '@bad | `label`\x1b[31m: </script><img src=x>\x00\r\n"q", \\x41;=1 :smile: 漢 '
SAME = Metrics(64, 0, 0, 0, 0, 0.0, 0.0, "64")
APART = Metrics(64, 9, 0, 120_000, 3, 0.1 + 0.2, 1.5e-7, "55 6 2 1")


def cases(count):
    return [Matmul(8, 8, 2 + k, FP32, FP32) for k in range(count)]


def make_info(backends=("torch", "paddle"), count=3, known=(), fidelity="measured", **fields):
    """`backends` lists names, or maps them to fidelities."""
    fidelities = backends if isinstance(backends, dict) else dict.fromkeys(backends, fidelity)
    info = RunInfo(
        command="run",
        name="demo",
        arch="sm90",
        device="cuda",
        seed=0,
        config={
            "backends": {name: {} for name in backends},
            "pairs": [list(pair) for pair in combinations(backends, 2)],
            "known": list(known),
        },
        backends={
            name: {
                "kind": name.partition("-")[0],
                "fidelity": each,
                "version": "1.0",
                "cublas": None,
                "settings": {"workspace": 2**25, "tf32": False},
            }
            for name, each in fidelities.items()
        },
        machine={"parity": "0.1.0", "cpu": "Test CPU", "gpu": "Test GPU"},
        case_count=count,
        cases_digest="digest",
    )
    return replace(info, **fields)


def rows_of(info, case, edits=None):
    """Healthy, identical rows. `edits` maps (K, backend) or a backend to the fields that differ."""
    results = {}
    for name, backend in info.backends.items():
        edit = (edits or {}).get((case.k, name), (edits or {}).get(name, {}))
        row = Result(case, name, "ok", info.device, backend["fidelity"], input_hash=f"h{case.k}")
        if edit.get("status", "ok") == "ok":
            row = replace(row, verdict="rounding", metrics=APART, output_hash="h0")
        label, _, text = edit.get("detail", "").partition(": ")
        results[name] = replace(row, **{**edit, "detail": Detail(label, text)})
    pairs = []
    for a, b in info.config["pairs"]:
        if {results[a].status, results[b].status} != {"ok"}:
            pairs.append(Pair(case, a, b, "not_compared"))
        elif results[a].output_hash == results[b].output_hash:
            pairs.append(Pair(case, a, b, "identical", metrics=SAME))
        else:
            pairs.append(
                Pair(case, a, b, "different", Detail("split-K", f"{case.k} against 1"), APART)
            )
    return list(results.values()), pairs


def make_run(info=None, edits=None, chosen=None):
    info = info or make_info()
    rows = [rows_of(info, case, edits) for case in _chosen(info, chosen)]
    return Run.from_rows(info, *([row for each in rows for row in each[i]] for i in (0, 1)))


def write_run(folder, info=None, edits=None, chosen=None, resume=False):
    info = info or make_info()
    with RunWriter(folder, info, resume) as writer:
        for case in _chosen(info, chosen):
            if case.name not in writer.finished:
                writer.append(*rows_of(info, case, edits))
    return writer.folder


def _chosen(info, chosen):
    return cases(info.case_count) if chosen is None else chosen

"""`run` and `hunt` under a real torchrun."""

import json
import time

import pandas as pd
import psutil
import pytest
from program import call
from torchrun import Nodes, torchrun, wait_for

from parity import read_run

FUNCTIONS = """
import os, time
import numpy as np

RANK = os.environ.get("RANK")
assert not {"WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT", "TORCHELASTIC_RUN_ID"} & set(os.environ)

def right(a, b):
    while RANK == "3" and os.path.exists("hold"):
        time.sleep(0.05)
    return (a.astype("f8") @ b.astype("f8")).astype(a.dtype)

def loses_a_term(a, b):
    faulty = RANK == "2" and a.shape[-1] % 8 == 1
    return right(a[..., :-1], b[..., :-1, :]) if faulty else right(a, b)

def one_ulp(a, b):
    out = right(a, b)
    if RANK == "1" and a.shape[-1] == 18 and out.flat[0] % 1:  # not in the probe's whole numbers
        out.flat[0] = np.nextafter(out.flat[0], np.float32("inf"))
    return out

def two_faults(a, b):
    return right(a, b) * np.nan if a.shape[-1] % 8 == 3 else loses_a_term(a, b)

def not_on_rank_1(a, b):
    if RANK == "1":
        raise NotImplementedError
    return right(a, b)
"""
SHAPES = [f"8x8x{k}" for k in range(16, 28)]
RUN = "run", "config.yaml", "--out", "out", "--device", "cpu"
HUNT = "hunt", "config.yaml", "--out", "out", "--device", "cpu", "--seconds", 0.5
# The job's limits, cut down so that a test can outlast them.
IMPATIENT = (
    "-c",
    "import parity.cli, parity.ranks.job as job; job.SILENT_SECONDS = 4; parity.cli.main()",
)


def machine(folder, *functions, shapes=SHAPES, **more):
    folder.mkdir(exist_ok=True)
    (folder / "mine.py").write_text(FUNCTIONS)
    backends = {
        name: {"kind": "python", "function": f"mine.py:{name}", "arrays": "numpy"}
        for name in functions
    }
    config = {"backends": backends, "sweeps": [{"shapes": shapes, "dtype": "fp32"}], **more}
    (folder / "config.yaml").write_text(json.dumps(config))
    return folder


def rows(folder):
    return [(folder / name).read_bytes() for name in ("results.csv", "pairs.csv")]


def has_cases(folder, count):
    return (folder / "results.csv").exists() and rows(folder)[0].count(b"\n") > count


def test_two_nodes_give_the_rows_of_one_process_also_after_a_rank_is_killed(tmp_path):
    alone, *nodes = (machine(tmp_path / name, "right", "loses_a_term") for name in "abc")
    for folder in (alone, *nodes):  # healthy on every rank
        (folder / "mine.py").write_text(FUNCTIONS.replace('RANK == "2"', "False"))
    call(*RUN, cwd=alone)
    out = nodes[0] / "out"

    (nodes[1] / "hold").touch()
    with Nodes(nodes, 2, *RUN) as job:
        wait_for(lambda: has_cases(out, 17))  # nine cases, in two backends
        job.process_of(3).kill()
        statuses, outputs = job.finish()
    assert statuses == [1, 1]
    assert "did not finish" in outputs[0]
    assert "--resume --out out" in outputs[0]
    assert "Nothing is wrong" not in "".join(outputs)
    assert "Unfinished: 9 of 12 cases" in call("report", out, status=3)

    (nodes[1] / "hold").unlink()
    with Nodes(nodes, 2, *RUN, "--resume") as job:
        statuses, outputs = job.finish()
    assert statuses == [0, 0], outputs
    assert "".join(outputs).count("Nothing is wrong: 24 of 24") == 1
    assert rows(out) == rows(alone / "out")
    assert not (nodes[1] / "out").exists()


def test_replicas_name_the_wrong_rank_and_the_one_that_is_one_ulp_off(tmp_path):
    machine(tmp_path, "loses_a_term", "one_ulp", shapes=SHAPES[:4])
    output = torchrun(tmp_path, 4, *RUN, "--replicate", status=1)
    assert "is wrong or fails on 1 case where other ranks do not" in output.split("Rank 2 (")[1]
    assert "other bits than most of its like on 1 case" in output.split("Rank 1 (")[1]
    ranks = pd.read_csv(tmp_path / "out/ranks.csv", keep_default_na=False)
    names = ["", "matmul/8x8x18/fp32/nn", "matmul/8x8x17/fp32/nn", ""]
    assert ranks["differing_cases"].tolist() == names
    assert ranks["failed"].tolist() == [0, 0, 1, 0]
    assert (read_run(tmp_path / "out").results["verdict"] == "wrong").sum() == 1
    assert [read_run(tmp_path / f"out/rank-{i}").ok for i in range(4)] == [True, True, False, True]


def test_a_hunt_tells_a_fault_of_one_rank_from_a_fault_of_all(tmp_path):
    machine(tmp_path, "two_faults")
    output = torchrun(tmp_path, 4, *HUNT, status=1)
    faults = json.loads((tmp_path / "out/hunt.json").read_text())["faults"]
    assert sorted(fault["ranks"] for fault in faults) == [[0, 1, 2, 3], [2]], output
    assert "Rank 2 (" in output
    assert "it fails on 4 of 4 ranks, so it is the library's fault" in output
    assert not list((tmp_path / "out").glob("rank-*"))


def test_a_rank_with_other_code_is_refused_before_any_case(tmp_path):
    nodes = [machine(tmp_path / name, "right") for name in "ab"]
    (nodes[1] / "mine.py").write_text(FUNCTIONS + "# edited\n")
    with Nodes(nodes, 1, *RUN) as job:
        statuses, outputs = job.finish()
    assert statuses == [1, 1]
    assert all("differs from rank 0 in right's mine.py" in output for output in outputs), outputs
    assert not (nodes[0] / "out").exists()


def test_more_ranks_than_cases(tmp_path):
    machine(tmp_path, "right", shapes=SHAPES[:1])
    assert "Nothing is wrong: 1 of 1" in torchrun(tmp_path, 2, *RUN)


def test_replicas_need_torchrun_and_a_shard_turns_ranks_off(tmp_path):
    machine(tmp_path, "right")
    assert "needs torchrun" in call(*RUN, "--replicate", cwd=tmp_path, status=2)
    half = {"TORCHELASTIC_RUN_ID": "x", "RANK": "1"}
    assert "other variables are not" in call(*RUN, cwd=tmp_path, env=half, status=3)
    assert "Cases: 6" in call(*RUN, "--shard", "1/2", "--dry-run", cwd=tmp_path, env=half)


@pytest.mark.long
def test_a_hunt_does_not_pass_with_a_rank_that_ran_nothing(tmp_path):
    machine(tmp_path, "not_on_rank_1")
    assert "ran no case in not_on_rank_1" in torchrun(tmp_path, 2, *HUNT, status=1)
    assert not read_run(tmp_path / "out").ok


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 3])
def test_a_slow_rank_is_waited_for_and_a_frozen_one_is_not(tmp_path, victim):
    nodes = [machine(tmp_path / name, "right") for name in "ab"]
    (nodes[1] / "hold").touch()
    noted = "import os; open('pid' + os.environ['RANK'], 'w').write(str(os.getpid())); "
    with Nodes(nodes, 2, *RUN, program=("-c", noted + IMPATIENT[1])) as job:
        wait_for(lambda: has_cases(nodes[0] / "out", 9))
        time.sleep(8)
        assert [node.poll() for node in job.nodes] == [None, None]
        psutil.Process(int((nodes[victim // 2] / f"pid{victim}").read_text())).suspend()
        statuses, outputs = job.finish()
    assert statuses == [1, 1]
    assert all(f"rank {victim} died or hangs" in output for output in outputs), outputs
    # One process can finish what four began.
    assert "Nothing is wrong: 12 of 12" in call(*RUN, "--resume", cwd=nodes[0])


@pytest.mark.long
def test_torchrun_restarts_a_job_whose_rank_0_died(tmp_path):
    machine(tmp_path, "right")
    (tmp_path / "hold").touch()
    with Nodes([tmp_path], 4, *RUN, "--resume", flags=["--max-restarts=1"]) as job:
        wait_for(lambda: has_cases(tmp_path / "out", 9))
        job.process_of(0).kill()
        (tmp_path / "hold").unlink()
        statuses, (output,) = job.finish()
    assert statuses == [0], output
    assert output.count("Nothing is wrong: 12 of 12") == 1


@pytest.mark.long
def test_a_hunt_whose_rank_dies_does_not_pass(tmp_path):
    nodes = [machine(tmp_path / name, "right") for name in "ab"]
    with Nodes(nodes, 1, *HUNT[:-1], 100, program=IMPATIENT) as job:
        wait_for((nodes[1] / "out/rank-1/run.json").exists)
        job.process_of(1).kill()
        statuses, outputs = job.finish()
    assert statuses == [1, 1]
    assert "Unfinished" in outputs[0]
    assert "rank 1 died or hangs" in outputs[0]
    assert not read_run(nodes[0] / "out").ok


HANGS_IN_A_CALL = """
import os, signal, time
import parity.audit.auditor, parity.cli, parity.ranks.job as job

def hang(*_):
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    time.sleep(600)

job.STUCK_SECONDS, job._TIDY_SECONDS = 1, 2
if os.environ["RANK"] == "1":
    parity.audit.auditor.Auditor.audit_each = hang
parity.cli.main()
"""


@pytest.mark.long
def test_a_rank_that_hangs_in_one_call_ends_the_job(tmp_path):
    nodes = [machine(tmp_path / name, "right", timeout=5) for name in "ab"]
    with Nodes(nodes, 1, *RUN, program=("-c", HANGS_IN_A_CALL)) as job:
        statuses, outputs = job.finish()
    assert statuses == [1, 1]
    assert all("hangs: one call has taken 10 s" in output for output in outputs), outputs
    assert len(read_run(nodes[0] / "out").cases) == 6

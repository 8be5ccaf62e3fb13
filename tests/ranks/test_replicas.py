"""What rank 0 makes of the others' rows, for GPUs that are not at hand."""

from contextlib import ExitStack
from dataclasses import replace

import pytest
from stored_runs import cases, make_info, make_run, rows_of

from parity.audit.loop import Options
from parity.core.errors import InputError
from parity.core.rows import Rank
from parity.findings.diff import diff_runs
from parity.findings.marks import exit_status
from parity.ranks.alike import Start, grouped
from parity.ranks.run import Gathered
from parity.report.junit import to_junit
from parity.report.trace import summarize_any
from parity.store import read_run

OTHER_BITS = {(3, "torch"): {"output_hash": "h1"}}
WRONG = {(3, "torch"): {"output_hash": "h1", "verdict": "wrong", "detail": "large errors"}}
SKIPPED = {"status": "skipped", "detail": "past the free memory"}


def start(rank, info, gpu=None):
    gpu = rank if gpu is None else gpu
    return Start(Rank(rank, "node", f"GPU {gpu} (Test GPU)", f"uuid-{gpu}", 1), info)


def replicate(folder, edits, drivers=None, gpus=None, resume=False):
    """`edits` has each rank's changes to healthy rows."""
    info = make_info()
    info = replace(info, config=info.config | {"replicas": len(edits)})
    starts = [
        start(rank, replace(info, machine=info.machine | {"driver": driver}), gpus and gpus[rank])
        for rank, driver in enumerate(drivers or ["580"] * len(edits))
    ]
    with ExitStack() as stack:
        names = [case.name for case in cases(3)]
        gathered = Gathered(stack, starts, names, Options(out=folder, resume=resume))
        for writer, own in zip(gathered.writers, edits, strict=True):
            for case in cases(3):
                writer.append(*rows_of(info, case, own))
        assert exit_status(read_run(folder)) == 3  # not before the ranks are compared
        gathered.finish()
    run = read_run(folder)
    return run, summarize_any(run).conclusion


def test_ranks_that_agree_pass(tmp_path):
    run, said = replicate(tmp_path, [{}, {}, {}])
    assert exit_status(run, "different") == 0
    assert said[0].startswith("Nothing is wrong")
    assert said[1].startswith("All 3 ranks gave the same bits")


@pytest.mark.parametrize("odd", [0, 2])
def test_other_bits_fail_in_every_view(tmp_path, odd):
    run, said = replicate(tmp_path, [OTHER_BITS if rank == odd else {} for rank in range(3)])
    assert said[0].startswith(f"Rank {odd} (node, GPU {odd} (Test GPU)) gives other bits")
    assert set(run.results["output_hash"]) == {"h0"}
    assert [exit_status(run), exit_status(run, "never")] == [1, 0]
    assert diff_runs(make_run(), run).exit_status() == 1
    assert "<failure" in to_junit(run)


def test_two_ranks_that_differ_leave_it_to_the_verdicts(tmp_path):
    run, said = replicate(tmp_path / "bits", [{}, OTHER_BITS])
    assert exit_status(run) == 0
    assert "no majority" in said[0]
    run, said = replicate(tmp_path / "wrong", [{}, WRONG])
    assert exit_status(run) == 1
    assert said[0].startswith("Rank 1 (node, GPU 1 (Test GPU)) is wrong")


def test_a_wrong_majority_is_still_wrong(tmp_path):
    run, said = replicate(tmp_path, [{}, WRONG, WRONG])
    assert exit_status(run) == 1
    assert [line[:6] for line in said[:2]] == ["Rank 1", "Rank 2"]
    assert not any(line.startswith("Rank 0") for line in said)


def test_another_driver_is_grouped_apart_and_shown(tmp_path):
    run, said = replicate(tmp_path, [{}, {}, OTHER_BITS], drivers=["580", "580", "590"])
    assert [exit_status(run), exit_status(run, "reduced")] == [0, 0]
    assert "1 rank had no like to compare with" in said[0]
    assert "driver: 580 -> 590" in said[1]


def test_a_rank_that_ran_less_is_counted_and_one_that_ran_nothing_does_not_pass(tmp_path):
    run, said = replicate(tmp_path / "less", [{(3, "torch"): SKIPPED}, {}, {}])
    assert exit_status(run) == 0
    assert "1 rank missed cases that others ran" in said[0]
    run, said = replicate(tmp_path / "none", [{}, {}, {"torch": SKIPPED, "paddle": SKIPPED}])
    assert exit_status(run) == 3
    assert "ran no case in paddle and torch" in said[0]


def test_a_shared_gpu_is_told_and_no_other_resumes_its_rows(tmp_path):
    _, said = replicate(tmp_path, [{}, {}], gpus=[0, 0])
    assert "The 2 ranks shared 1 GPU." in said
    with pytest.raises(InputError, match="uuid-0 -> uuid-1"):
        replicate(tmp_path, [{}, {}], resume=True)


@pytest.mark.parametrize(
    "change",
    [{"seed": 1}, {"device": "cpu"}, {"cases_digest": "x"}, {"sources": {"mine's a.py": "x"}}],
)
def test_a_rank_with_another_job_is_refused(change):
    with pytest.raises(InputError, match="rank 1 on node differs from rank 0"):
        grouped([start(0, make_info()), start(1, make_info(**change))])


def test_shards_need_like_machines():
    starts = [start(0, make_info()), start(1, make_info(sources={"mine's triton": "x"}))]
    assert [rank.group for rank in grouped(starts)] == [0, 1]
    with pytest.raises(InputError, match="--replicate"):
        grouped(starts, as_shards=True)

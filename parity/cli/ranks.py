"""Lets a command take part in a `torchrun` job."""

import math
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

import typer

from parity.core.errors import SetupError
from parity.ranks.launch import Launch, seated

if TYPE_CHECKING:
    from parity.ranks.job import Member
    from parity.report.parts import Summary


@contextmanager
def taking_part(launch: Launch | None, device: str) -> Iterator["Member | None"]:
    """Holds back the command's exit until all ranks have finished. Without a launch, gives None."""
    if launch is None:
        yield None
        return

    from parity.ranks.job import Member, joined

    status = 0
    with joined(launch) as job, seated(launch, device) as (rank, sharing):
        try:
            yield Member(job, rank, sharing)
        except typer.Exit as end:
            status = end.exit_code
    raise typer.Exit(status)


def trace_rank(
    launch: Launch,
    script: Path,
    arguments: list[str],
    out: Path,
    interpreter: str,
    judge: bool,
    fail_on: str,
) -> NoReturn:
    """No rank ends before all have, or torchrun would stop the scripts that still run."""
    if not launch.has_store:  # ours would take the port of the script's own
        raise SetupError(
            "this torchrun shares no store with its ranks. Use that of PyTorch 2.4 or later, "
            "without TORCH_DISABLE_SHARE_RDZV_TCP_STORE."
        )

    from parity.ranks.folders import claim_trace
    from parity.ranks.job import joined
    from parity.report import write_views
    from parity.report.parts import Summary
    from parity.report.trace import summarize_any
    from parity.tracing.trace import trace_script, trace_status

    status = 0
    with joined(launch) as job:
        job.patience = math.inf  # the script may go on for hours between two matmuls
        with seated(launch, "auto"):
            pass  # the judge now has this rank's GPU, and the script gets torchrun's variables
        folder = claim_trace(out, launch.rank, launch.size)
        run = trace_script(script, arguments, folder, interpreter, judge)
        write_views(run, fail_on=fail_on)
        if failure := run.info.config.get("failure"):  # the other scripts may be waiting for it
            raise SetupError(f"the program {failure}. Its calls so far are in {folder}.")
        own = trace_status(run, fail_on), summarize_any(run, None, fail_on)
        if outcomes := job.gather(own, tuple[int, Summary]):
            status = show_traces(out, outcomes)
    raise typer.Exit(status)


def show_traces(parent: Path, outcomes: Sequence[tuple[int, "Summary"]]) -> int:
    """Takes each rank's exit status and summary, and returns the status of the whole."""
    from parity.ranks.folders import rank_folder
    from parity.report.ranks import across_ranks, gravest
    from parity.report.terminal import make_console, show_summary
    from parity.store.files import HTML

    statuses, summaries = zip(*outcomes, strict=True)
    lead = gravest(statuses, summaries)
    summary = across_ranks(summaries, lead)
    command = summary.command and f"parity align {shlex.quote(str(parent))} OTHER_TRACES"
    footer = f"Report: {rank_folder(parent, lead) / HTML}"
    show_summary(replace(summary, command=command), make_console(), footer)
    return outcomes[lead][0]

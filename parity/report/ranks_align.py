"""The files of two jobs' alignment: those of the whole, and each rank's in a folder of its own."""

from pathlib import Path

from parity.ranks.align import JobAlignment
from parity.ranks.folders import rank_folder
from parity.report.align import summarize_alignment, write_alignment, write_files
from parity.report.parts import Summary
from parity.report.ranks import across_ranks, gravest
from parity.store.files import INFO, refuse_overwriting


def write_job_alignment(alignment: JobAlignment, folder: Path, fail_on: str) -> Summary:
    refuse_overwriting(rank_folder(folder, 0), [INFO])
    summaries = list(map(summarize_alignment, alignment.ranks))
    lead = alignment.earliest
    if lead is None:
        lead = gravest([each.exit_status(fail_on) for each in alignment.ranks], summaries)
    summary = across_ranks(summaries, lead)
    write_files(folder, alignment, summary, alignment.ranks[lead])
    for rank, each in enumerate(alignment.ranks):
        write_alignment(each, rank_folder(folder, rank))
    return summary

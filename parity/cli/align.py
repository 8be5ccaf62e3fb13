"""`parity align`"""

from pathlib import Path
from typing import Annotated

import typer

from parity.cli.options import FailOn, Out


def align(
    a: Annotated[Path, typer.Argument(metavar="TRACE_A", help="The original's trace.")],
    b: Annotated[Path, typer.Argument(metavar="TRACE_B", help="The port's trace.")],
    out: Out = None,
    fail_on: FailOn = "wrong",
) -> None:
    """Match the calls and layers of two traces, and find the first place where they part."""
    from parity.ranks.align import JobAlignment, align_any
    from parity.report.align import summarize_alignment, write_alignment
    from parity.report.ranks_align import write_job_alignment
    from parity.report.terminal import make_console, show_summary
    from parity.store.files import HTML, fresh_folder

    alignment = align_any(a, b)
    folder = out or fresh_folder("align")
    if isinstance(alignment, JobAlignment):
        summary = write_job_alignment(alignment, folder, fail_on)
    else:
        write_alignment(alignment, folder)
        summary = summarize_alignment(alignment)
    show_summary(summary, make_console(), f"Report: {folder / HTML}")
    raise typer.Exit(alignment.exit_status(fail_on))

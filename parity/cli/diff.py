"""`parity diff`"""

from pathlib import Path
from typing import Annotated

import typer

from parity.cli.options import FailOn


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The baseline's run folder.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later run's folder.")],
    fail_on: FailOn = "wrong",
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the news here as CSV, Markdown and JUnit."),
    ] = None,
) -> None:
    """Show what is news in a run, given an earlier one."""
    from parity.findings.diff import diff_runs
    from parity.report.news import summarize_diff
    from parity.report.parts import listed
    from parity.report.terminal import make_console, show_summary
    from parity.report.views import write_news
    from parity.store import read_run

    changes = diff_runs(read_run(old), read_run(new))
    status = changes.exit_status(fail_on)
    footer = f"Wrote {listed(write_news(changes, out, fail_on))} in {out}" if out else ""
    show_summary(summarize_diff(changes), make_console(), footer)
    raise typer.Exit(status)

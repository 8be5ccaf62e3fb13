"""`parity diff`"""

from pathlib import Path
from typing import Annotated

import typer

from parity.cli.options import FailOn


def diff(
    old: Annotated[Path, typer.Argument(metavar="OLD", help="The baseline's run folder.")],
    new: Annotated[Path, typer.Argument(metavar="NEW", help="The later run's folder.")],
    fail_on: FailOn = "wrong",
) -> None:
    """Show what is news in a run, given an earlier one."""
    from parity.findings.diff import diff_runs
    from parity.report.terminal import make_console, show_diff
    from parity.store import read_run

    changes = diff_runs(read_run(old), read_run(new))
    status = changes.exit_status(fail_on)
    show_diff(changes, make_console())
    raise typer.Exit(status)

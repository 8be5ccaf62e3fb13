"""Ends a command that made a run."""

from typing import NoReturn

import typer

from parity.findings.marks import exit_status, lacks_pairs, mark
from parity.store import Run


def exit_by_findings(run: Run, fail_on: str) -> NoReturn:
    status = exit_status(run, fail_on)
    # The summary does not know the level, and may well say that nothing is wrong.
    if status == 3 and lacks_pairs(mark(run), fail_on):
        typer.echo("parity: --fail-on different had no pair of results to count.", err=True)
    raise typer.Exit(status)

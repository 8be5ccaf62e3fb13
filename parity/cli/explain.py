"""`parity explain`"""

from pathlib import Path
from typing import Annotated

import typer

from parity.cli.options import Budget


def explain(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.")],
    case: Annotated[
        str | None, typer.Argument(metavar="[CASE]", help="A case name or a glob. Default: all.")
    ] = None,
    repro: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a script for a bug report.")
    ] = None,
    budget: Budget = 120,
) -> None:
    """Find by experiment why backends differ, and the setting that makes them match."""
    from parity.cli.progress import track
    from parity.report.explain import summarize_explanation, write_table
    from parity.report.terminal import make_console, show_summary
    from parity.store import read_run
    from parity.studies.explain.run import explain_run

    explanation = explain_run(read_run(folder), case, budget, repro, track)
    try:
        if explanation.causes and case is None and not explanation.obstacle:
            write_table(explanation)
    finally:
        show_summary(summarize_explanation(explanation, case), make_console())
    failed = explanation.obstacle or (explanation.repro and not explanation.repro.shown)
    raise typer.Exit(3 if failed else 0)

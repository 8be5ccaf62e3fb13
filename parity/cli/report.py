"""`parity report`"""

from pathlib import Path
from typing import Annotated

import typer

from parity.cli.options import Out
from parity.cli.ranks import show_traces
from parity.core.errors import InputError


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="A run folder, or all shards of a run.")
    ],
    out: Out = None,
) -> None:
    """Show a stored run and rewrite its reports, or merge shards into one run."""
    from parity.findings.marks import exit_status
    from parity.ranks.folders import traces_in
    from parity.report import write_views
    from parity.report.terminal import make_console, show_run
    from parity.report.trace import summarize_any
    from parity.store import merge_runs, read_run, save_run
    from parity.store.files import HTML

    if len(folders) == 1 and (traces := traces_in(folders[0])):
        if out:
            raise InputError("the traces of ranks are not merged. Leave out --out, or name one.")
        outcomes = []
        for run in map(read_run, traces):
            write_views(run)
            outcomes.append((exit_status(run, "never"), summarize_any(run)))
        raise typer.Exit(show_traces(folders[0], outcomes))

    runs = [read_run(folder) for folder in folders]
    run = runs[0]
    elsewhere = out and run.folder and out.resolve() != run.folder.resolve()
    # One shard with --out is a merge too: a job that lost the others must not pass.
    if len(runs) > 1 or (elsewhere and run.info.shard[1] > 1):
        run = save_run(merge_runs(runs), out)
    elif elsewhere:
        run = save_run(run, out)
    # A hunt's own reports hold its rules, ways out and coverage, which its rows cannot give back.
    if not (run.info.command == "hunt" and run.folder and (run.folder / HTML).exists()):
        write_views(run)
    show_run(run, make_console())
    raise typer.Exit(exit_status(run, "never"))

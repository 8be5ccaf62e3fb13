"""`parity hunt`"""

import signal
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from parity.cli.options import Backends, Device, FailOn, Functions, Out, split_names


def _interrupt(*_: object) -> NoReturn:
    # `timeout` signals the process and then its group. The second must not stop the saving.
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise KeyboardInterrupt


def hunt(
    config: Annotated[
        str | None,
        typer.Argument(
            metavar="[CONFIG]", help="Its backends are hunted, on calls like its cases."
        ),
    ] = None,
    functions: Functions = None,
    backends: Backends = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(metavar="T", help="Repeatable. Default: all but FP8 and int8."),
    ] = None,
    b_dtype: Annotated[
        list[str] | None,
        typer.Option(metavar="T", help="Quantised weights: int8, int4, e4m3 or e2m1. Repeatable."),
    ] = None,
    op: Annotated[
        list[str] | None,
        typer.Option("--op", metavar="OP", help="matmul (default), conv or attention. Repeatable."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="MxNxK", help="Try only this size. Repeatable."),
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long to search.")] = 60,
    seed: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Default: the config's, or 0.")
    ] = None,
    out: Out = None,
    repro: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a script for a bug report.")
    ] = None,
    fail_on: FailOn = "wrong",
    device: Device = "auto",
) -> None:
    """Search for a case that a backend gets wrong, shrink it, and find a way out."""
    signal.signal(signal.SIGTERM, _interrupt)

    from parity.cli.ranks import taking_part
    from parity.core.config import Config
    from parity.core.errors import Interrupted
    from parity.core.formats import parse_format
    from parity.core.values import parse_shape
    from parity.ops import op_named
    from parity.ranks.launch import launched
    from parity.sweep import load_config
    from parity.sweep.selection import with_functions

    with taking_part(launched(), device) as member:
        dtypes, b_dtypes = (
            [parse_format(name) for text in given or () for name in text.split(",")]
            for given in (dtype, b_dtype)
        )
        ops = [op_named(name) for text in op or () for name in text.split(",")]
        shapes = [parse_shape(each) for text in shape or () for each in text.split(",")]
        chosen = load_config(config, needs_cases=False) if config else Config("hunt", ())
        chosen = with_functions(chosen, functions or (), split_names(backends))
        chosen = chosen if seed is None else replace(chosen, seed=seed)

        from parity.cli.progress import HuntProgress
        from parity.findings.marks import exit_status
        from parity.report.hunt import summarize_hunt, write_hunt_views
        from parity.report.terminal import make_console, show_summary
        from parity.store.files import HTML
        from parity.studies.hunt import run as study

        options = study.Options(
            seconds, dtypes, device, out=out, repro=repro, ops=ops, shapes=shapes, b_dtypes=b_dtypes
        )
        team = None
        if member:
            from parity.ranks.hunt import RankTeam

            team = RankTeam(member, options)
            if not member.job.leads:
                team.help(chosen)
                return
        with HuntProgress(seconds) as progress:
            found = study.hunt(chosen, options, progress.watch, progress.announce, team)
        write_hunt_views(found)
        assert found.run.folder is not None
        show_summary(summarize_hunt(found), make_console(), f"Report: {found.run.folder / HTML}")
        if repro and not found.repros:
            why = "was not written: no finding that a script can show"
            why = "was not finished: the hunt was stopped" if found.interrupted else why
            typer.echo(f"parity: {repro} {why}.", err=True)
        if team:
            team.end(found)
        status = exit_status(found.run, fail_on)
        raise typer.Exit(Interrupted.exit_status if found.interrupted else status)

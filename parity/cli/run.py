"""`parity run`"""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from parity.cli.options import Backends, CpuBudget, Device, FailOn, Out, split_names

if TYPE_CHECKING:
    from parity.store import Run


def _shipped_names() -> list[str]:
    from parity.sweep import shipped_configs

    return list(shipped_configs())


def run(
    config: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG",
            help="A YAML file, or a shipped name like hopper.",
            autocompletion=_shipped_names,
        ),
    ],
    out: Out = None,
    device: Device = "auto",
    backends: Backends = None,
    fail_on: FailOn = "wrong",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the cases and their cost, and run nothing.")
    ] = False,
    only: Annotated[
        str | None, typer.Option(metavar="GLOB", help="Run only the cases whose names match.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with the unfinished run in --out.")
    ] = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run one part, split by cost.")
    ] = None,
    replicate: Annotated[
        bool, typer.Option("--replicate", help="Under torchrun: every rank runs every case.")
    ] = False,
    baseline: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Fail only for news since this run.")
    ] = None,
    no_probe: Annotated[
        bool, typer.Option("--no-probe", help="Judge by statistics alone, which is faster.")
    ] = False,
    cpu_budget: CpuBudget = None,
) -> None:
    """Audit the cases of a config in every backend."""
    from parity.cli.ranks import taking_part
    from parity.core.errors import InputError
    from parity.core.values import parse_positive
    from parity.ranks.launch import launched
    from parity.sweep import load_config, selection

    launch = launched() if shard is None else None
    if replicate and not launch:
        raise InputError(
            "--replicate compares ranks, so it needs torchrun, and no --shard: "
            "torchrun --standalone --nproc-per-node gpu -m parity run CONFIG --replicate"
        )
    if dry_run and launch and launch.rank:
        return
    # A rank joins before it reads its config, so that the others hear of a mistake in it.
    with taking_part(None if dry_run else launch, device) as member:
        names = split_names(backends)
        chosen = selection.with_only(selection.with_backends(load_config(config), names), only)
        if no_probe:
            chosen = replace(chosen, probe=False)
        if cpu_budget:
            chosen = replace(chosen, cpu_budget=parse_positive(cpu_budget))
        part = selection.parse_shard("1/1" if shard is None else shard)
        if resume and out is None:
            raise InputError("--resume needs --out DIR, the folder of the unfinished run.")
        if dry_run:
            from parity.report.dry_run import dry_run_lines
            from parity.report.terminal import make_console

            cases = [chosen.cases[i] for i in selection.shard_positions(chosen.cases, *part)]
            make_console().out("\n".join(dry_run_lines(chosen, cases)))
            return

        from parity.audit.loop import Options, run_config
        from parity.cli.progress import track
        from parity.store import read_run

        earlier = read_run(baseline) if baseline and not (launch and launch.rank) else None
        options = Options(device=device, out=out, resume=resume, only=only, shard=part)
        if member:
            from parity.ranks.run import run_on_ranks

            finished = run_on_ranks(member, chosen, options, track, replicate=replicate)
        else:
            finished = run_config(chosen, options, track)
        if finished:
            _conclude(finished, earlier, fail_on)


def _conclude(finished: "Run", earlier: "Run | None", fail_on: str) -> NoReturn:
    from parity.cli.status import exit_by_findings
    from parity.findings.diff import diff_runs
    from parity.report import write_views
    from parity.report.terminal import make_console, show_run

    news = diff_runs(earlier, finished) if earlier else None
    write_views(finished, diff=news, fail_on=fail_on)
    show_run(finished, make_console(), news, fail_on)
    if news:
        raise typer.Exit(news.exit_status(fail_on))
    exit_by_findings(finished, fail_on)

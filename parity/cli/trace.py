"""`parity trace`"""

from pathlib import Path
from typing import Annotated

import typer

from parity.cli.options import FailOn, Out
from parity.cli.ranks import trace_rank
from parity.ranks.launch import launched

# What follows the script is the script's, even if it looks like a flag of ours.
SETTINGS = {"allow_interspersed_args": False}


def trace(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A PyTorch or Paddle script.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG]...", help="Passed on to the script.")
    ] = None,
    out: Out = None,
    python: Annotated[
        str | None, typer.Option(metavar="PY", help="The script's interpreter. Default: parity's.")
    ] = None,
    no_judge: Annotated[
        bool, typer.Option("--no-judge", help="Only record, for `align`. It is much faster.")
    ] = False,
    fail_on: FailOn = "wrong",
) -> None:
    """Run a script, judge every matmul that it makes, and record its layers."""
    from parity.core.errors import InputError
    from parity.tracing.script import check_script, find_interpreter

    if out is None:
        raise InputError("name the trace's folder before the script: parity trace --out DIR SCRIPT")
    check_script(script)
    interpreter = find_interpreter(python)

    if launch := launched():
        trace_rank(launch, script, arguments or [], out, interpreter, not no_judge, fail_on)

    from parity.report import write_views
    from parity.report.terminal import make_console, show_run
    from parity.tracing.trace import trace_script, trace_status

    run = trace_script(script, arguments or [], out, interpreter, not no_judge)
    write_views(run, fail_on=fail_on)
    show_run(run, make_console(), fail_on=fail_on)
    raise typer.Exit(trace_status(run, fail_on))

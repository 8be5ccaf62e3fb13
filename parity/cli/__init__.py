"""The command line. Each command imports what it needs when it runs, so that it starts quickly."""

import os
import sys
import traceback
from typing import Annotated

import typer

from parity.cli import (
    align,
    check,
    compare,
    diff,
    doctor,
    explain,
    hunt,
    invariance,
    profile,
    report,
    run,
    trace,
)
from parity.core.errors import ParityError, SetupError
from parity.core.version import __version__

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    run.run,
    compare.compare,
    profile.profile,
    check.check,
    hunt.hunt,
    explain.explain,
    invariance.invariance,
    trace.trace,
    align.align,
    diff.diff,
    report.report,
    doctor.doctor,
):
    app.command(context_settings=trace.SETTINGS if command is trace.trace else None)(command)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"parity {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Run one matmul through our CUDA kernel, PyTorch and Paddle: do the results differ, is one
    wrong, and why?

    Exit status: 0 passed, 1 a finding, 2 bad input, 3 broken set-up or nothing compared.
    """


def main() -> None:
    # Read when torch is imported: idle threads must not spin against the workers'.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    try:
        app(prog_name="parity")
    except ParityError as error:
        typer.echo(f"parity: {error}", err=True)
        sys.exit(error.exit_status)
    except Exception:  # a bug of ours must not pass for a finding, which is status 1
        traceback.print_exc()
        sys.exit(SetupError.exit_status)

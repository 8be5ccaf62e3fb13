"""The command line. Each command imports what it needs when it runs, so that it starts quickly."""

import functools
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from typing import Annotated, Any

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
from parity.core.errors import ParityError, SetupError, speak_of_flags
from parity.core.verbosity import VERBOSE
from parity.core.version import __version__

_Verbose = Annotated[bool, typer.Option("--verbose", help="Print everything, not one screen.")]


def _with_verbose(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def wrapped(*, verbose: bool, **given: Any) -> None:
        VERBOSE.set(verbose)
        command(**given)

    own = inspect.signature(command)
    flag = inspect.Parameter("verbose", inspect.Parameter.KEYWORD_ONLY, default=False)
    flags = [*own.parameters.values(), flag.replace(annotation=_Verbose)]
    wrapped.__signature__ = own.replace(parameters=flags)  # type: ignore[attr-defined]
    return wrapped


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
    settings = trace.SETTINGS if command is trace.trace else None
    app.command(context_settings=settings)(_with_verbose(command))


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
    speak_of_flags()
    try:
        app(prog_name="parity")
    except ParityError as error:
        typer.echo(f"parity: {error}", err=True)
        sys.exit(error.exit_status)
    except Exception:  # a bug of ours must not pass for a finding, which is status 1
        traceback.print_exc()
        sys.exit(SetupError.exit_status)

"""`parity profile`"""

from pathlib import Path
from typing import Annotated

import typer


def profile(
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="The profile to write, or to add cases to.")
    ],
    config: Annotated[
        str | None,
        typer.Argument(
            metavar="[CONFIG]",
            help="A config, or a model's config.json. Default: what the shipped profiles hold.",
        ),
    ] = None,
    case: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A case to record. Repeatable.")
    ] = None,
    dtype: Annotated[
        list[str] | None,
        typer.Option(metavar="T", help="For a model. Repeatable. Default: its own."),
    ] = None,
    recheck: Annotated[
        str | None,
        typer.Option(
            metavar="PROFILE", help="Record nothing: try today's twin on what this profile missed."
        ),
    ] = None,
) -> None:
    """Record what cuBLAS chooses on this GPU, so that any machine can replay it."""
    from parity.core.errors import InputError
    from parity.core.formats import parse_format
    from parity.cublas.profile import find_profile, read_profile
    from parity.ops import parse_case
    from parity.studies.compare import is_model, read_cases

    if recheck and (config or case):
        raise InputError("--recheck records no new cases. Leave out CONFIG and --case.")
    if dtype and not (config and is_model(config)):
        raise InputError("--dtype is for a model. Leave it out, or name a config.json.")
    dtypes = [parse_format(name) for text in dtype or () for name in text.split(",")]
    old = read_profile(find_profile(recheck)) if recheck else None
    named = [parse_case(name.strip()) for name in case or ()]
    for each in named:
        each.check_size()
    cases = [*named, *(read_cases(config, dtypes).cases if config else ())]

    from parity.cli.progress import track
    from parity.report.profile import next_line, profile_lines
    from parity.report.terminal import make_console
    from parity.studies.profile.study import recheck_profile, record_profile, standard_cases

    if old:
        recorded, left_out = recheck_profile(old, out, track), 0
    else:
        recorded, left_out = record_profile(cases or standard_cases(), out, track)
    command = next_line(recorded, out, config, named, dtypes)
    lines = [*profile_lines(recorded, out, left_out), command]
    make_console().out("\n".join(lines).rstrip())

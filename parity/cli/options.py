"""Options that several commands share."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from parity.core.errors import bad_choice
from parity.core.rows import DEVICES, FAIL_LEVELS


def _one_of(what: str, choices: Sequence[str]) -> Callable[[str], str]:
    def check(given: str) -> str:
        if given.lower() not in choices:
            raise bad_choice(what, given, choices)
        return given.lower()

    return check


FailOn = Annotated[
    str,
    typer.Option(
        metavar="LEVEL",
        callback=_one_of("--fail-on level", FAIL_LEVELS),
        autocompletion=lambda: FAIL_LEVELS,
        help="Exit 1 from this level up: wrong, reduced, different or never.",
    ),
]
Device = Annotated[
    str,
    typer.Option(
        metavar="auto|cuda|cpu",
        callback=_one_of("--device", ("auto", *DEVICES)),
        help="Where to run. auto takes a GPU if PyTorch sees one.",
    ),
]
Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write.")]
OutDtype = Annotated[
    str | None, typer.Option(metavar="T", help="The results' format. Default: as the operands.")
]
Budget = Annotated[
    float,
    typer.Option(metavar="SECONDS", min=0, help="No experiment starts after this long."),
]
Backends = Annotated[str | None, typer.Option(metavar="A,B", help="Run only these backends.")]
CpuBudget = Annotated[
    str | None,
    typer.Option(metavar="N", help="On a CPU, the most multiply-adds in a case, such as 2^32."),
]
Functions = Annotated[
    list[str] | None,
    typer.Option(
        "--function", metavar="F", help="Your own, as file.py:name or module:name. Repeatable."
    ),
]


def split_names(backends: str | None) -> list[str] | None:
    return None if backends is None else [name.strip() for name in backends.split(",")]

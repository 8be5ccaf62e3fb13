"""Failures that the user can mend. Each message names the place and the fix."""

import difflib
from collections.abc import Iterable


class ParityError(Exception):
    exit_status: int


class InputError(ParityError, ValueError):
    """Bad usage, or a bad config, tensor file or run folder."""

    exit_status = 2


class SetupError(ParityError, RuntimeError):
    """The machine lacks something: a compiler, a framework, a GPU, disk space."""

    exit_status = 3


class Interrupted(ParityError):
    """Ctrl-C, in a run that can be resumed."""

    exit_status = 130


def bad_choice(what: str, given: str, choices: Iterable[str]) -> InputError:
    known = list(choices)
    closest = difflib.get_close_matches(given.lower(), known, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return InputError(f"unknown {what} {given[:80]!r}.{hint} Choose from: {', '.join(known)}.")

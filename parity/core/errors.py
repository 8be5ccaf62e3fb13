"""Failures that the user can mend. Each message names the place and the fix."""

import difflib
import re
from collections.abc import Iterable

# Flags that the Python functions have as arguments, with any value that a message advises.
_ARGUMENT = re.compile(
    r"(?<![\w/.-])--((?:b-|out-)?dtype|addend|device|explain|op|out|scale-(?:a|b|out)|zero-b)"
    r"(?![\w-])(?: (cpu|cuda|[bf][fp]\d+|e\dm\d|int\d+)\b)?"
)
_on_command_line = False


def speak_of_flags() -> None:
    global _on_command_line
    _on_command_line = True


def in_callers_terms(message: str) -> str:
    """Messages are written with flags. Python's callers get `out_dtype` for `--out-dtype`, but for
    a command that is quoted whole."""
    if _on_command_line:
        return message

    def argument(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        return f'{name}="{flag[2]}"' if flag[2] else f"`{name}`"

    parts = message.split("`")
    parts[::2] = [
        _ARGUMENT.sub(argument, part).replace("with --backends", "of the config's `backends`")
        for part in parts[::2]
    ]
    return "`".join(parts)


class ParityError(Exception):
    exit_status: int

    def __init__(self, message: object = "") -> None:
        super().__init__(in_callers_terms(str(message)))


class InputError(ParityError, ValueError):
    """Bad usage, or a bad config, tensor file or run folder."""

    exit_status = 2


class SetupError(ParityError, RuntimeError):
    """The machine lacks something: a compiler, a framework, a GPU, disk space."""

    exit_status = 3


class Interrupted(ParityError):
    """Ctrl-C, in a run that can be resumed."""

    exit_status = 130


_MEANT = {"gpu": "cuda"}  # by its letters, the opposite is nearest


def bad_choice(what: str, given: str, choices: Iterable[str]) -> InputError:
    known = list(choices)
    closest = difflib.get_close_matches(_MEANT.get(given.lower(), given.lower()), known, n=1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    return InputError(f"unknown {what} {given[:80]!r}.{hint} Choose from: {', '.join(known)}.")

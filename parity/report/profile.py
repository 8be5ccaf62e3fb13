"""What `parity profile` prints."""

import shlex
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from parity.core.case import Case
from parity.core.formats import Format
from parity.core.labels import Detail
from parity.core.sizes import show_size
from parity.core.verbosity import VERBOSE
from parity.cublas.profile import Profile
from parity.ops.matmul.case import Matmul

_MOST_REASONS = 8


def profile_lines(profile: Profile, path: Path, left_out: int) -> list[str]:
    missed: dict[Detail, list[str]] = defaultdict(list)
    for name, choices in profile.cases.items():
        if why := next((x.check.why_not for x in choices if not x.check.plan), None):
            missed[why].append(name)
    total, sizes = len(profile.cases), " and ".join(map(show_size, profile.sizes))
    checked = total - sum(map(len, missed.values()))
    lines = _wrap(f"{path} holds {total:,} cases from {profile.source}, at {sizes}.")
    lines.append(f"  {checked:,} are reproduced by the twin")
    most = len(missed) if VERBOSE.get() else _MOST_REASONS
    for why, names in sorted(missed.items(), key=lambda item: -len(item[1]))[:most]:
        lines += [*_wrap(f"{len(names):,} {why}", "  "), f"    {min(names, key=len)}"]
    if len(missed) > most:
        lines.append(f"  and {len(missed) - most} other reasons")
    if left_out:
        lines.append(f"{left_out:,} did not fit in the GPU's free memory, and are not recorded.")
    return lines


def next_line(
    profile: Profile,
    path: Path,
    config: str | None,
    named: Sequence[Case],
    dtypes: Sequence[Format] = (),
) -> str:
    """The command that replays what was asked for. Empty if `compare`'s flags cannot name it."""
    words = ["--arch", profile.source.arch, "--profile", str(path)]
    if config:
        words += ["--config", config, *(word for x in dtypes for word in ("--dtype", x.name))]
    elif any(x != Matmul(x.m, x.n, x.k, x.dtype, x.dtype) for x in named):
        return ""
    else:
        flags = [("--shape", f"{x.m}x{x.n}x{x.k}") for x in named]
        flags += [("--dtype", x.dtype.name) for x in named]
        words += [word for flag in dict.fromkeys(flags) for word in flag]
    return f"Next: parity compare {shlex.join(words)}"


def _wrap(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, 79, initial_indent=indent, subsequent_indent=indent * 2, break_long_words=False
    )

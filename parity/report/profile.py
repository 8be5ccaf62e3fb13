"""What `parity profile` prints."""

import shlex
import textwrap
from collections import defaultdict
from pathlib import Path

from parity.core.labels import Detail
from parity.core.sizes import show_size
from parity.cublas.profile import Profile

_MOST_REASONS = 8


def profile_lines(profile: Profile, path: Path, left_out: int, config: str | None) -> list[str]:
    missed: dict[Detail, list[str]] = defaultdict(list)
    for name, choices in profile.cases.items():
        if why := next((x.check.why_not for x in choices if not x.check.plan), None):
            missed[why].append(name)
    total, sizes = len(profile.cases), " and ".join(map(show_size, profile.sizes))
    checked = total - sum(map(len, missed.values()))
    lines = _wrap(f"{path} holds {total:,} cases from {profile.source}, at {sizes}.")
    lines.append(f"  {checked:,} are reproduced by the twin")
    for why, names in sorted(missed.items(), key=lambda item: -len(item[1]))[:_MOST_REASONS]:
        lines += [*_wrap(f"{len(names):,} {why}", "  "), f"    {min(names, key=len)}"]
    if len(missed) > _MOST_REASONS:
        lines.append(f"  and {len(missed) - _MOST_REASONS} other reasons")
    if left_out:
        lines.append(f"{left_out:,} did not fit in the GPU's free memory, and are not recorded.")
    words = ["--arch", profile.source.arch, "--profile", str(path)]
    words += ["--config", config] if config else []
    return [*lines, f"Next: parity compare {shlex.join(words)}"]


def _wrap(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        text, 79, initial_indent=indent, subsequent_indent=indent * 2, break_long_words=False
    )

"""What a capture could not record, as the comments at the top of its config count it."""

import re
from itertools import takewhile
from pathlib import Path

_COUNT = re.compile(r"# (\d{1,18}) calls? not recorded: (.+)")


def unrecorded_calls(config: Path) -> dict[str, int]:
    """The count for each reason. Empty for a config that no capture wrote."""
    if not config.is_file():  # a pipe cannot be read twice
        return {}
    with config.open(encoding="utf-8", errors="replace") as lines:
        comments = list(takewhile(lambda line: line.startswith("#"), lines))
    return {found[2]: int(found[1]) for line in comments if (found := _COUNT.match(line))}

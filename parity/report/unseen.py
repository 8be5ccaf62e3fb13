"""Counts what a trace or a capture could not see, for a first line."""

from collections import Counter

from parity.core.rows import RunInfo
from parity.report.parts import listed
from parity.worker.unseen import CHILD, COMPILED

# By the start of the reason: the noun for one, and for more.
_NOUNS = {
    COMPILED: ("compiled call", "compiled calls"),
    CHILD: ("child process", "child processes"),
    "": ("call", "calls"),
}


def not_seen(info: RunInfo) -> list[str]:
    """One clause, or none if all was seen."""
    counts: Counter[tuple[str, str]] = Counter()
    for reason, count in info.config.get("unrecorded", {}).items():
        counts[next(nouns for start, nouns in _NOUNS.items() if reason.startswith(start))] += count
    if not counts:
        return []
    parts = [f"{count:,} {nouns[count != 1]}" for nouns, count in sorted(counts.items())]
    return [f"{listed(parts)} {'was' if counts.total() == 1 else 'were'} not seen"]

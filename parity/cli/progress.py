"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich import progress
from rich.console import Console

Item = TypeVar("Item")
_LOG_SECONDS = 30


def track(items: Sequence[Item]) -> Iterator[Item]:
    console = Console(stderr=True)
    if console.is_terminal:
        columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
        with progress.Progress(*columns, console=console, transient=True) as bar:
            yield from bar.track(items)
        return
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last > _LOG_SECONDS:
            last = time.monotonic()
            console.print(f"{done:,} of {len(items):,} done")
        yield item

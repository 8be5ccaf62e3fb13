"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from rich import progress
from rich.console import Console

if TYPE_CHECKING:
    from parity.studies.hunt.search import Hunter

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


class HuntProgress:
    """A context manager: the time, and each backend's counts, and its first failure."""

    def __init__(self, seconds: float) -> None:
        self._console, self._logged = Console(stderr=True), 0.0
        self._told: set[str] = set()  # the backends whose first failure has been shown
        columns = progress.BarColumn(20), progress.TextColumn("{task.description}", markup=False)
        shown = self._console.is_terminal
        self._bar = progress.Progress(
            *columns, console=self._console, transient=True, disable=not shown
        )
        self._task = self._bar.add_task("Starting the backends", total=seconds)

    def __enter__(self) -> "HuntProgress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def watch(self, hunters: Sequence["Hunter"], seconds: float) -> None:
        for hunter in (x for x in hunters if x.tally.failed and x.name not in self._told):
            self._told.add(hunter.name)
            first = next(each for each in hunter.failures if each.state != "reduced")
            found = (
                f"{seconds:.0f} s, first finding in {hunter.name}: {first.state}, {first.case.name}"
            )
            self._console.print(found, markup=False, highlight=False, soft_wrap=True)
        counts = (f"{each.name} {each.tally.failed:,}/{each.tally.checked:,}" for each in hunters)
        text = f"{seconds:.0f} s, failed: {', '.join(counts)}"
        self._bar.update(self._task, completed=seconds, description=text)
        if not self._console.is_terminal and seconds - self._logged > _LOG_SECONDS / 3:
            self._logged = seconds
            self._console.print(text, markup=False, highlight=False)

    def announce(self, stage: str) -> None:
        self._bar.update(self._task, description=stage)

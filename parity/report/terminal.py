"""A summary on the terminal."""

import io
import os
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from parity.core.verbosity import VERBOSE
from parity.findings.diff import Diff
from parity.report.news import summarize_diff
from parity.report.parts import FILE_LIMIT, Entry, Section, Summary, Table, printable
from parity.report.trace import summarize_any
from parity.store import Run
from parity.store.files import HTML

SCREEN = 38  # lines, which leaves two of 40 for the command and its progress
_LEAST_ROWS, _MOST_TITLES = 4, 6
_HINT = "--verbose prints the rest."
_Part = Table | Section
_TONES = {"good": "green", "warn": "yellow", "bad": "red", "plain": "default"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit 1, which means a finding. A reader that has seen enough is none."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


def make_console() -> Console:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name need not fit the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    return _Console(markup=False, emoji=False, highlight=False)


def show_run(run: Run, console: Console, diff: Diff | None = None, fail_on: str = "wrong") -> None:
    """Any news comes first. The run's own summary has the caveats and the next command."""
    footer = f"Report: {run.folder / HTML}" if run.folder else ""
    news = [replace(summarize_diff(diff), context=[], command="")] if diff else []
    _show([*news, summarize_any(run, diff, fail_on)], console, footer)


def show_summary(summary: Summary, console: Console, footer: str = "") -> None:
    _show([summary], console, footer)


def _show(summaries: list[Summary], console: Console, footer: str) -> None:
    """One screen, or with --verbose everything. Only tables and sections are ever shortened."""
    parts = [part for summary in summaries for part in summary.parts]
    shown = {id(x): min(_length(x), FILE_LIMIT if VERBOSE.get() else x.brief) for x in parts}
    later = [x for x in parts if isinstance(x, Section) and x.whole][1:]

    def draw(hint: bool) -> None:
        for summary in summaries:
            is_last = summary is summaries[-1]
            _show_summary(summary, shown, console, [_HINT * hint, footer] * is_last)
            if not is_last:
                console.print()

    def height_of(part: _Part) -> int:
        return _height(lambda: _show_part(part, shown[id(part)], console), console)

    def shorten() -> bool:
        """The minor parts give way first, then the later findings, then whatever is tallest."""
        sections = [x for x in parts if isinstance(x, Section) and not x.whole and shown[id(x)] > 1]
        tables = [x for x in parts if isinstance(x, Table) and shown[id(x)]]
        long: list[_Part] = [x for x in sections if x.minor]
        if not long:
            if spare := [x for x in later if shown[id(x)]] + [x for x in tables if x.minor]:
                shown[id(spare[-1])] = 0
                return True
            long = [*sections, *(x for x in tables if shown[id(x)] > _LEAST_ROWS)]
        if long:
            shown[id(max(long, key=height_of))] -= 1
        return bool(long)

    is_cut = False
    while not VERBOSE.get() and _height(partial(draw, is_cut), console) > SCREEN and shorten():
        is_cut = True
    draw(is_cut)


def _length(part: _Part) -> int:
    return len(part.rows if isinstance(part, Table) else part.entries)


def _height(draw: Callable[[], None], console: Console) -> int:
    with console.capture() as captured:
        draw()
    return captured.get().count("\n")


def _show_summary(
    summary: Summary, shown: dict[int, int], console: Console, footer: list[str]
) -> None:
    for line in summary.conclusion:
        console.print(_text(line, f"bold {_TONES[summary.tone]}"))
    for line in summary.context:
        console.print(_text(line))
    console.print(_text(summary.title, "dim"))
    for part in summary.parts:
        _show_part(part, shown[id(part)], console)
    if titles := [Entry(x.title) for x in summary.sections if x.whole and not shown[id(x)]]:
        _show_section(Section("Also in the report", titles), _MOST_TITLES, console)
    if summary.notes or any(footer) or summary.command:
        console.print()
    for note in summary.notes:
        console.print(_text(note, "dim"))
    # Left to the terminal to wrap, so that they can be copied.
    for line in filter(None, footer):
        console.print(_text(line), soft_wrap=True)
    if summary.command:
        console.print(Text("Next: ") + _text(summary.command, "bold"), soft_wrap=True)


def _show_part(part: _Part, count: int, console: Console) -> None:
    if count and isinstance(part, Table):
        _show_table(part, count, console)
    elif count and isinstance(part, Section):
        _show_section(part, count, console)


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style), overflow="fold")


def _show_table(table: Table, count: int, console: Console) -> None:
    headers = [*table.labels, *table.figures]
    rows = [[printable(cell) for cell in row] for row in table.rows[:count]]
    widths = [max(map(cell_len, column)) for column in zip(headers, *rows, strict=True)]
    # Only the first column gives way. On a terminal too narrow even so, the lines run over.
    others = sum(widths[1:]) + 2 * len(widths[1:])
    widths[0] = min(widths[0], max(console.width - others, 10))
    grid = rich.table.Table(
        box=rich.box.SIMPLE_HEAD,
        show_edge=False,
        padding=(0, 1, 0, 0),
        pad_edge=False,
        width=widths[0] + others,
    )
    for header, width in zip(headers, widths, strict=True):
        grid.add_column(header, width=width, justify="left" if header in table.labels else "right")
    previous = None
    for first, *rest in rows:
        grid.add_row(*map(_text, ["" if first == previous else first, *rest]))
        previous = first
    console.print(Text("\n") + _text(table.title, "bold"))
    console.print(grid, crop=False)
    _show_more(len(table.rows) - count, console)
    for line in table.caption.splitlines():
        console.print(_text(line, "dim"))


def _show_section(section: Section, count: int, console: Console) -> None:
    console.print(Text("\n") + _text(section.title, "bold"))
    for entry in section.entries[:count]:
        tag = _text(f"{entry.tag}  " if entry.tag else "", f"bold {_TONES[entry.tone]}")
        _show_indented(tag + _text(entry.text), 2, console)
        if entry.example:
            example = ": ".join(filter(None, [entry.example, entry.detail]))
            _show_indented(_text(f"e.g. {example}", "dim"), 4, console)
    _show_more(len(section.entries) - count, console)


def _show_indented(text: Text, indent: int, console: Console) -> None:
    for number, line in enumerate(text.wrap(console, max(console.width - 4, 20))):
        line.rstrip()
        console.print(Text(" " * (4 if number else indent)) + line, soft_wrap=True)


def _show_more(count: int, console: Console) -> None:
    if count > 0:
        console.print(_text(f"  ... and {count:,} more", "dim"))

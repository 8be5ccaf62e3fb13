"""A summary on the terminal."""

import io
import os
import sys
from dataclasses import replace

import rich.box
import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from parity.findings.diff import Diff
from parity.report.news import summarize_diff
from parity.report.parts import Section, Summary, Table, printable
from parity.report.trace import summarize_any
from parity.store import Run
from parity.store.files import HTML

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
    footer = f"Report: {run.folder / HTML}" if run.folder else ""
    show_summary(summarize_any(run, diff, fail_on), console, footer)


def show_diff(diff: Diff, console: Console) -> None:
    """Before its run, whose summary has the caveats and ends with the next command."""
    show_summary(replace(summarize_diff(diff), context=[], command=""), console)


def show_summary(summary: Summary, console: Console, footer: str = "") -> None:
    for line in summary.conclusion:
        console.print(_text(line, f"bold {_TONES[summary.tone]}"))
    for line in summary.context:
        console.print(_text(line))
    console.print(_text(summary.title, "dim"))
    for table in summary.tables:
        if table.brief:
            _show_table(table, console)
    for section in summary.sections:
        if section.brief:
            _show_section(section, console)
    if summary.notes or footer or summary.command:
        console.print()
    for note in summary.notes:
        console.print(_text(note, "dim"))
    # Left to the terminal to wrap, so that they can be copied.
    if footer:
        console.print(_text(footer), soft_wrap=True)
    if summary.command:
        console.print(Text("Next: ") + _text(summary.command, "bold"), soft_wrap=True)


def _text(text: str, style: str = "") -> Text:
    return Text.assemble((printable(text), style), overflow="fold")


def _show_table(table: Table, console: Console) -> None:
    headers = [*table.labels, *table.figures]
    rows = [[printable(cell) for cell in row] for row in table.rows[: table.brief]]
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
    _show_more(len(table.rows) - table.brief, console)
    for line in table.caption.splitlines():
        console.print(_text(line, "dim"))


def _show_section(section: Section, console: Console) -> None:
    console.print(Text("\n") + _text(section.title, "bold"))
    for entry in section.entries[: section.brief]:
        tag = _text(f"{entry.tag}  " if entry.tag else "", f"bold {_TONES[entry.tone]}")
        _show_indented(tag + _text(entry.text), 2, console)
        if entry.example:
            example = ": ".join(filter(None, [entry.example, entry.detail]))
            _show_indented(_text(f"e.g. {example}", "dim"), 4, console)
    _show_more(len(section.entries) - section.brief, console)


def _show_indented(text: Text, indent: int, console: Console) -> None:
    for number, line in enumerate(text.wrap(console, max(console.width - 4, 20))):
        line.rstrip()
        console.print(Text(" " * (4 if number else indent)) + line, soft_wrap=True)


def _show_more(count: int, console: Console) -> None:
    if count > 0:
        console.print(_text(f"  ... and {count:,} more", "dim"))

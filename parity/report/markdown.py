"""summary.md, which also serves as a CI job's summary."""

import re
from collections.abc import Iterator, Sequence

from parity.report.parts import FILE_LIMIT, Section, Summary, Table, printable

# Inline markup, then what would start a block, a link or an emoji. `_` inside a word is harmless.
_MARKUP = re.compile(
    r"[\\`*\[\]|~$@#!]|(?<![^\W_])_|_(?![^\W_])"
    r"|^[-+=]|:(?=//|[a-z]\w*:)|(?<=www)\."
)
_LIST_NUMBER = re.compile(r"^(\d+)(?=[.)]( |$))")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


def to_markdown(summaries: Sequence[Summary]) -> str:
    return "\n\n".join(block for summary in summaries for block in _blocks(summary)) + "\n"


def _text(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", printable(text).strip())
    return _LIST_NUMBER.sub(r"\1\\", escaped).translate(_ENTITIES)


def _code(text: str) -> str:
    return _text(text) if re.search("[`<]", text) else f"`{printable(text)}`"


def _blocks(summary: Summary) -> Iterator[str]:
    yield f"# {_text(summary.title)}"
    leading = summary.tables[: summary.leads_with_table]
    yield from _tables(leading)
    yield from (f"**{_text(line)}**" for line in summary.conclusion if line.strip())
    yield from map(_text, summary.context)
    yield from map(_text, summary.notes)
    yield from _tables(summary.tables[len(leading) :])
    for section in summary.sections:
        yield f"## {_text(section.title)}"
        yield "\n".join(_section(section))
    if summary.command:
        yield f"Next: {_code(summary.command)}"


def _tables(tables: Sequence[Table]) -> Iterator[str]:
    for table in tables:
        yield f"## {_text(table.title)}"
        yield "\n".join(_table(table))
        yield from map(_text, table.caption.splitlines())


def _table(table: Table) -> Iterator[str]:
    yield f"| {' | '.join(map(_text, [*table.labels, *table.figures]))} |"
    yield "|" + "---|" * len(table.labels) + "--:|" * len(table.figures)
    for row in table.rows:
        yield f"| {' | '.join(map(_text, row))} |"


def _section(section: Section) -> Iterator[str]:
    for entry in section.entries[:FILE_LIMIT]:
        yield f"- {f'**{_text(entry.tag)}** ' if entry.tag else ''}{_text(entry.text)}"
        if entry.example:
            yield f"  - e.g. {_code(entry.example)}: {_text(entry.detail)}".removesuffix(": ")
    if len(section.entries) > FILE_LIMIT:
        yield f"- ... and {len(section.entries) - FILE_LIMIT:,} more"

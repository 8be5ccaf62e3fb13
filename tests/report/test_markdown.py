"""Whatever part of a summary holds a user's text, Markdown shows it as it was written."""

import pytest
from markdown_it import MarkdownIt

from parity.report.markdown import to_markdown
from parity.report.parts import Entry, Section, Summary, Table, printable

TEXTS = (
    *("<b>x</b> ![x](y.png)", "a | b", "a \\| b", "```py", "~~~", "`x`", "x #", "**x** _y_", "x\\"),
    *("1.", "12)  x", "- x", "+ x", "---", "===", "> x", "&amp;", "[x]: y", "<!--", "x\n# y"),
)


def blocks_of(text):
    table = Table(text, [text], [text], [[text, text]], caption=printable(text))
    section = Section(text, [Entry(text), Entry(text, text, example=text, detail=text)])
    summary = Summary(text, [text], "bad", [table], [section], [text], [text], text)
    return MarkdownIt().enable(["table", "strikethrough"]).parse(to_markdown([summary]))


def shown(blocks):
    return ["".join(each.content for each in block.children or ()) for block in blocks]


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_text_in_every_part(text):
    plain, given = blocks_of("WORD"), blocks_of(text)
    assert [block.type for block in given] == [block.type for block in plain]
    assert shown(given) == [line.replace("WORD", printable(text)) for line in shown(plain)]
    kinds = {each.type for block in given for each in block.children or ()}
    assert kinds <= {"text", "strong_open", "strong_close", "code_inline"}

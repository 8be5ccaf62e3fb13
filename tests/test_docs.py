"""The manual's commands, configs and links are real, and its job pages run as they are written."""

import re
import shlex
import subprocess
from itertools import takewhile

import pytest
import typer
import warm
from markdown_it import MarkdownIt
from program import ROOT, call, environment

from parity.cli import app
from parity.core.errors import InputError
from parity.sweep import load_config, shipped_configs

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
PROGRAM = typer.main.get_command(app)
# The words before `parity` may be a prompt and variables. A command ends where the shell's own
# syntax begins.
COMMAND = re.compile(r"^\s*(?:\$ )?(?:\w+=(?:\$\(\(.*?\)\)|\S*) )*parity (?!=)(.*)", re.MULTILINE)
SHELL_SYNTAX = ("&", "&&", "||", "|", ">", ";")

each_page = pytest.mark.parametrize("page", PAGES)


def tokens(page, kind):
    blocks = MarkdownIt().enable("table").parse(PAGES[page].read_text())
    every = (token for block in blocks for token in [block, *(block.children or ())])
    return [token for token in every if token.type == kind]


def code_blocks(page, *languages):
    return [block.content for block in tokens(page, "fence") if block.info in languages]


def commands(text):
    lines = COMMAND.findall(text.replace("\\\n", " "))
    words = (shlex.split(line, comments=True) for line in lines)
    return [list(takewhile(lambda word: word not in SHELL_SYNTAX, each)) for each in words]


def flags_of(command):
    context = command.make_context("parity", [], resilient_parsing=True)
    return {flag for each in command.get_params(context) for flag in each.opts}


def parse(words):
    """Raises what the program would for an unknown or missing argument, or a bad value."""
    name, *arguments = words
    if name.startswith("-"):
        assert name in flags_of(PROGRAM)
    elif "--help" not in arguments:
        PROGRAM.commands[name].make_context(name, arguments)


@each_page
def test_each_command_in_a_block_parses(page):
    typed = code_blocks(page, "sh")
    # In a block of output, a command follows a prompt or `Next:`.
    for block in code_blocks(page, ""):
        typed += re.findall(r"^(?:\$|Next:) (.*)", block, re.MULTILINE)
    for words in commands("\n".join(typed)):
        parse(words)


@pytest.mark.parametrize("typed", ["runn smoke", "run", "run smoke --outt x", "diff a b c"])
def test_a_bad_command_does_not_parse(typed):
    (words,) = commands(f"X=1 parity {typed} &  # a comment")
    with pytest.raises(Exception, match=r"runn|Missing|No such option|unexpected"):
        parse(words)


@each_page
def test_each_command_in_a_sentence_has_its_flags(page):
    """These may leave out arguments, or hold placeholders."""
    for span in tokens(page, "code_inline"):
        for name, *arguments in commands(span.content):
            command = PROGRAM if name.startswith("-") else PROGRAM.commands[name]
            flags = re.findall(r"(?<![\w-])--[\w-]+", " ".join([name, *arguments]))
            assert set(flags) <= flags_of(command), span.content


@each_page
def test_each_config_loads(page, tmp_path):
    for block in code_blocks(page, "yaml"):
        (tmp_path / "example.yaml").write_text(block)
        try:
            load_config(tmp_path / "example.yaml", needs_cases=False)
        except InputError as error:
            assert "there is no file" in str(error)  # the reader's own


@each_page
def test_each_link_leads_somewhere(page):
    for link in tokens(page, "link_open"):
        if "://" not in (address := link.attrs["href"]):
            path, _, anchor = address.partition("#")
            target = PAGES[page].parent / path if path else PAGES[page]
            assert target.exists(), address
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_shipped_configs_have_the_cases_that_are_listed():
    table = PAGES["configs.md"].read_text().split("## Shipped configs")[1].split("\n## ")[0]
    rows = re.findall(r"^\| (`.*`) \| ([\d,]+)", table, re.MULTILINE)
    listed = {
        name: int(count.replace(",", ""))
        for names, count in rows
        for name in re.findall(r"`(.*?)`", names)
    }
    assert listed == {name: len(load_config(name).cases) for name in shipped_configs()}


def assert_shown(shown, output):
    """Figures differ between machines, so only the words must match. `...` stands for lines."""

    def words(text):
        return " ".join(re.sub(r"-?\d[\d.,e+-]*|─+", " ", text).split())

    for excerpt in shown.split("...\n"):
        assert words(excerpt) in words(output)


def python(source, folder):
    command = [warm.python("parity"), "-c", source]
    return subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)


def test_the_page_on_a_missing_gpu_runs(tmp_path):
    (session,) = [block for block in code_blocks("compare.md", "") if "--arch B200" in block]
    output = call(*commands(session)[0], cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": ""})
    # The lines before these depend on the installed releases.
    assert_shown(session[session.index("No GPU and no profile") :], output)


def test_the_page_on_testing_a_kernel_runs(tmp_path):
    passing, saving = code_blocks("check.md", "python")
    message, session = code_blocks("check.md", "")
    failing = python(f"{passing}print('passed')\n{saving}{passing.splitlines()[-1]}", tmp_path)
    assert failing.stdout == "passed\n"
    assert_shown(message, failing.stderr)
    typed, shown = session.split("\n", 1)
    assert_shown(shown, call(*commands(typed)[0], status=1, cwd=tmp_path))

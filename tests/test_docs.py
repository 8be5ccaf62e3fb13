"""The manual's commands, configs and links are real, and its job pages run as they are written.

test_install.py runs the README's commands, so a job page's copy of one is not run again here.
"""

import json
import re
import shlex
import subprocess
from itertools import takewhile

import pytest
import typer
import warm
from markdown_it import MarkdownIt
from program import ROOT, call, environment

from parity import read_run
from parity.cli import app
from parity.core.errors import InputError
from parity.sweep import load_config, shipped_configs
from parity.sweep.selection import with_only

_PATHS = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = {path.name: path for path in _PATHS}
PROGRAM = typer.main.get_command(app)
# The words before `parity` may be a prompt and variables. A command ends where the shell's own
# syntax begins.
COMMAND = re.compile(r"^\s*(?:\$ )?(?:\w+=(?:\$\(\(.*?\)\)|\S*) )*parity (?!=)(.*)", re.MULTILINE)
SHELL_SYNTAX = ("&", "&&", "||", "|", ">", ";")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}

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


def typed_on(page):
    """The commands in `sh` blocks, and those after a prompt in blocks of output."""
    prompted = re.findall(r"^\$ .*", "".join(code_blocks(page, "")), re.MULTILINE)
    return commands("\n".join([*code_blocks(page, "sh"), *prompted]))


@each_page
def test_each_command_in_a_block_parses(page):
    advised = re.findall(r"^Next: (.*)", "".join(code_blocks(page, "")), re.MULTILINE)
    for words in [*typed_on(page), *commands("\n".join(advised))]:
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


def python(*arguments, cwd):
    command, env = [warm.python("parity"), *arguments], environment(**NO_GPU)
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=400)


# Each test below unpacks all of its page's commands, so that a new one cannot go without a test.


def test_the_page_on_aligning_frameworks_runs(tmp_path):
    running, explaining = typed_on("explain.md")
    (tmp_path / "mine.yaml").write_text(*code_blocks("explain.md", "yaml"))
    assert "Nothing is wrong: 2 of 2" in call(*running, cwd=tmp_path, env=NO_GPU)
    (verdict,) = read_run(tmp_path / "reports/mine").pairs["verdict"]
    output = call(*explaining, cwd=tmp_path, env=NO_GPU)
    # The CPU decides whether the two builds of MKL differ, and in what order each sums.
    if verdict == "different":
        assert "torch vs paddle: 1 tested Example matmul/16x16x256/fp32/nn" in output
        assert "Fixed by" in output or output.count("Replaying that gives its bits") == 2
    else:
        assert output.startswith("No pair differs")


@pytest.mark.long
def test_the_page_on_porting_a_model_runs(tmp_path):
    *tracing, aligning = typed_on("trace.md")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for (name, *rest), framework in zip(tracing, ("torch", "paddle"), strict=True):
        call(name, "--python", warm.python(framework), *rest, cwd=tmp_path, env=NO_GPU)
    output = call(*aligning, cwd=tmp_path)
    agreeing, _ = code_blocks("trace.md", "")  # tracing/test_port.py plants the second's fault
    assert_shown(agreeing, output)
    assert "111 of trace A's 111 calls match 147 of trace B's 147" in output
    assert sum(path.stat().st_size for path in (tmp_path / "port").iterdir()) <= 147 * 256 * 1024


def test_the_page_on_testing_a_kernel_runs(tmp_path):
    (checking,) = typed_on("check.md")
    passing, saving, _signatures = code_blocks("check.md", "python")
    message, session = code_blocks("check.md", "")
    source = f"{passing}print('passed')\n{saving}{passing.splitlines()[-1]}"
    failing = python("-c", source, cwd=tmp_path)
    assert failing.stdout == "passed\n"
    assert_shown(message, failing.stderr)
    assert_shown(session.split("\n", 1)[1], call(*checking, status=1, cwd=tmp_path))


def test_the_page_on_accepting_a_gpu_runs(tmp_path):
    of_frameworks, of_function = typed_on("hunt.md")
    (tmp_path / "my_gemm.py").write_text(
        "matmul = lambda a, b: (a.double() @ b.double()).to(a.dtype)"
    )

    def hunt(words, out):
        ran = python("-m", "parity", *words, "--seconds", "0.3", "--out", out, cwd=tmp_path)
        assert "Hunted for" in ran.stdout, ran.stderr
        record = json.loads((tmp_path / out / "hunt.json").read_text())
        tried = [name for name, counts in record["backends"].items() if counts["checked"]]
        return ran, tried, record["faults"]

    ran, tried, faults = hunt(of_frameworks, "frameworks")
    assert tried == ["torch", "paddle"]
    # Today's releases have real faults on a CPU, which a fast machine may reach even in this time.
    assert ran.returncode == any(fault["finding"] != "reduced" for fault in faults)
    assert (tmp_path / "bug.py").exists() != ("bug.py was not written" in ran.stderr)

    ran, tried, faults = hunt(of_function, "function")
    assert (ran.returncode, tried, faults) == (0, ["matmul"], [])


def test_the_page_on_a_missing_gpu_runs(tmp_path):
    *recording, _, for_blackwell = typed_on("compare.md")
    assert {name for name, *_ in recording} == {"profile"}  # these need a GPU
    # studies/test_compare.py checks the page's output of the replay.
    _, session = code_blocks("compare.md", "")
    (measured,) = (x for x in code_blocks("README.md", "") if x.startswith("$ parity compare"))
    sample = call("report", ROOT / "reports/sample", "--out", tmp_path / "sample")
    assert_shown(measured.split("\n", 1)[1], sample)
    written = (tmp_path / "sample/summary.md").read_text().replace(str(tmp_path), "reports")
    assert written == (ROOT / "reports/sample/summary.md").read_text()
    output = call(*for_blackwell, cwd=tmp_path, env=NO_GPU)
    assert_shown(session.split("\n", 1)[1], output)


def test_each_listed_fault_has_cases_that_show_it():
    globs = re.findall(r"`(?:parity run (\w+) --only )?'(.*?)'`", PAGES["faults.md"].read_text())
    assert len(globs) > 5
    for config, glob in globs:
        assert with_only(load_config(config or "faults"), glob).cases

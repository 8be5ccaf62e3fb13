"""`parity diff` and `parity report`, through the real program."""

import os
import subprocess

import warm
from stored_runs import cases, make_info, write_run

from parity.store import read_run

VIEWS = {"summary.md", "junit.xml", "report.html"}


def parity(*arguments, **environment):
    return subprocess.run(
        [warm.python("parity"), "-m", "parity", *map(str, arguments)],
        capture_output=True,
        text=True,
        env={**os.environ, **environment},
    )


def names(folder):
    return {path.name for path in folder.iterdir()}


def test_diff_exits_by_the_news(tmp_path):
    old = write_run(tmp_path / "old")
    new = write_run(tmp_path / "new", edits={"paddle": {"verdict": "wrong", "detail": "漢"}})
    news = parity("diff", old, new, PYTHONIOENCODING="ascii")
    assert (news.returncode, news.stderr) == (1, "")
    assert news.stdout.startswith("News: 3 rows with a new finding.") and "\x1b" not in news.stdout
    assert parity("diff", old, new, "--fail-on", "never").returncode == 0
    missing = parity("diff", old, tmp_path / "none")
    assert missing.returncode == 2 and "Traceback" not in missing.stderr


def test_report_writes_views_in_place_or_into_a_copy(tmp_path):
    run, copy = write_run(tmp_path / "run"), tmp_path / "copy"
    assert parity("report", run, "--out", copy).returncode == 0
    assert names(copy) - names(run) == VIEWS and read_run(copy).complete
    assert parity("report", run).stdout.startswith("Nothing is wrong")
    assert names(run) == names(copy)


def test_report_merges_shards_and_misses_none(tmp_path):
    shards = [
        write_run(tmp_path / str(i), make_info(count=1, shard=[i, 2]), chosen=[case])
        for i, case in enumerate(cases(2), 1)
    ]
    whole = tmp_path / "whole"
    alone = parity("report", shards[0], "--out", whole)
    assert alone.returncode == 2 and "missing shard 2/2" in alone.stderr
    assert parity("report", *shards, "--out", whole).returncode == 0
    assert names(whole) > VIEWS and len(read_run(whole).cases) == 2

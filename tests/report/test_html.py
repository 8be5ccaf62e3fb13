import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pandas as pd
import pytest
import torch
from stored_runs import APART, HOSTILE_DETAIL, HOSTILE_NAME, make_info, make_run

from parity.findings.marks import mark
from parity.report import write_views
from parity.report.charts import error_pictures, error_plots, histograms, shape_maps
from parity.report.parts import printable
from parity.verdict.region import locate

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --dump-dom"""
# Uses the page as a person would, and leaves what it saw in the title.
VISITOR = """<script>
const seen = {elements: document.querySelectorAll("script, img").length};
const texts = (row) => [...row.cells].map((cell) => cell.textContent);
const cells = () => [...byId("rows").rows].slice(1).map(texts);
const look = (name) => { seen[name] = [byId("count").textContent, cells().length, cells()[0]]; };
function set(id, value, event) {
  byId(id).value = value;
  byId(id).dispatchEvent(new Event(event));
}
look("first");
byId("more").click(); look("more");
set("filter", "WRONG <script>", "input"); look("wrong");
set("table", "pairs", "change"); set("filter", "different", "input"); look("pairs");
seen.charts = [".map", ".histogram", ".plot"].map((each) => document.querySelectorAll(each).length);
seen.conclusion = document.querySelector(".conclusion p").textContent;
document.title = JSON.stringify(seen);
</script>"""


def test_the_charts_bin_the_rows():
    edits = {(k, "paddle"): {"output_hash": "h1"} for k in (7, 8, 9)}
    edits["torch"] = {"metrics": replace(APART, p99_ulp=0, ulp_histogram="6 0 0 1 1")}
    run = make_run(make_info(count=8), edits)
    marked = mark(run)

    [grid] = shape_maps(run.info, marked.pairs)
    assert (grid.columns, grid.rows) == (["2", "4", "8"], {"64": [(0, 2), (1, 4), (2, 2)]})
    shares = {each.title: each.shares for each in histograms(run.info, marked.results)}
    assert {k: v for k, v in shares["fp32, torch"].items() if v} == {"0": 0.75, "4+": 0.25}
    [plot] = error_plots(run.info, marked.results)
    assert plot.x_ticks == {0: "2", 0.5: "4", 1: "8"}
    assert plot.lines[0] == [(0, 0), (0.5, 0), (1, 0)]
    ticks = {label: y for y, label in plot.y_ticks.items()}
    assert all(ticks["2"] < y < ticks["4"] for _, y in plot.lines[1])


def test_each_wrong_finding_gets_a_map(tmp_path):
    bad = torch.zeros(1, 40, 64, dtype=torch.bool)
    bad[0, 36:, 8:12] = True
    wrong = {"verdict": "wrong", "detail": "large errors: many", **locate(bad)._asdict()}
    edits = {(3, "torch"): wrong, (4, "torch"): wrong, (4, "paddle"): wrong | {"region": "<img>"}}
    run = make_run(edits=edits)
    pictures = {each.title: each for each in error_pictures(run.info, mark(run))}
    assert list(pictures) == ["torch: large errors", "paddle: large errors"]
    first = pictures["torch: large errors"]
    assert (first.case, first.region) == ("matmul/8x8x3/fp32/nn", "rows 36-39, columns 8-11")
    assert first.cells == [(8, 36, 4, 4, 1.0)]
    write_views(replace(run, folder=tmp_path))
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.count("<title>rows 36-39, columns 8-11</title>") == 2 and "<img>" not in page


@pytest.mark.parametrize(
    "damaged", ["", "9", "map 2x2 99", "map 2x2 99/9", "map 0x2 ", "map 2x2 9x/99", "#NAME?"]
)
def test_a_damaged_map_gives_way_to_the_next(damaged):
    wrong = {"verdict": "wrong", "detail": "large errors: many", "error_map": damaged}
    edits = {"torch": wrong, "paddle": wrong, (4, "torch"): wrong | {"error_map": "map 1x2 09"}}
    run = make_run(edits=edits)
    [picture] = error_pictures(run.info, mark(run))
    assert (picture.case, picture.cells) == ("matmul/8x8x4/fp32/nn", [(1, 0, 1, 1, 1.0)])


@pytest.mark.skipif(not CHROMIUM, reason="needs chromium or google-chrome on PATH")
def test_a_browser_shows_and_filters_100_000_rows(tmp_path):
    wrong = {"verdict": "wrong", "detail": HOSTILE_DETAIL, "output_hash": "h1"}
    small = make_run(make_info([HOSTILE_NAME, "torch"], count=100), {(5, HOSTILE_NAME): wrong})
    results, pairs = (
        pd.concat([rows] * 500, ignore_index=True) for rows in (small.results, small.pairs)
    )
    write_views(replace(small, results=results, pairs=pairs, folder=tmp_path))
    page = tmp_path / "report.html"
    assert not re.search(r"https?://|<link|<script src", page.read_text("utf-8"))
    with page.open("a") as file:
        file.write(VISITOR)

    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    profile = f"--user-data-dir={tmp_path / 'profile'}"
    command = [CHROMIUM, *FLAGS.split(), *as_root, profile, page.as_uri()]
    dom = subprocess.run(command, capture_output=True, check=True, timeout=120).stdout.decode()
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", dom)[1]))

    assert seen["conclusion"] == "Of 100,000 results: 500 wrong."
    assert (seen["elements"], seen["charts"]) == (3, [1, 2, 1])
    assert (seen["first"][:2], seen["more"][1]) == (["100000 of 100000 rows", 200], 400)
    count, _, row = seen["wrong"]
    assert count == "500 of 100000 rows"
    assert row[:4] == ["matmul/8x8x5/fp32/nn", HOSTILE_NAME, "measured", "wrong"]
    assert row[4:7] == [printable(HOSTILE_DETAIL), "9", "120,000"]
    assert seen["pairs"][0] == "500 of 50000 rows"

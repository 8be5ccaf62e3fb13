"""results.csv after a spreadsheet, an editor or damage."""

import csv
import io
import random

import pytest
from pandas.testing import assert_frame_equal
from stored_runs import HOSTILE_DETAIL, HOSTILE_NAME, make_info, write_run

from parity.core.errors import InputError
from parity.findings.diff import diff_runs
from parity.report import write_views
from parity.store import read_run

INFO = make_info([HOSTILE_NAME, "007"])
EDITS = {"007": {"detail": HOSTILE_DETAIL, "worst_index": "[0]", "worst_value": float("-inf")}}


def saved(rows, encoding="utf-8", **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode(encoding)


def swap(rows, spellings):
    return [[spellings.get(cell, cell) for cell in row] for row in rows]


def resave(folder, change):
    path = folder / "results.csv"
    path.write_bytes(change(list(csv.reader(io.StringIO(path.read_text(encoding="utf-8"))))))


GERMAN = {"0.30000000000000004": "0,30000000000000004", "1.5e-07": "1,50E-07", "120000": "1,2E+05"}
HARMLESS = {
    "bom and crlf": lambda rows: saved(rows, "utf-8-sig"),
    "semicolons, decimal commas": lambda rows: saved(swap(rows, GERMAN), delimiter=";"),
    "tabs": lambda rows: saved(rows, delimiter="\t"),
    "all quoted": lambda rows: saved(rows, quoting=csv.QUOTE_ALL),
    "numbers": lambda rows: saved(swap(rows, {"120000": "1.2E+05", "9": "9.0"})),
    "formula error": lambda rows: saved(swap(rows, {"-inf": "#NAME?"})),
    "apostrophe dropped": lambda rows: saved(swap(rows, {f"'{HOSTILE_NAME}": HOSTILE_NAME})),
    "rows sorted": lambda rows: saved([rows[0], *rows[:0:-1]]),
    "columns moved and added": lambda rows: saved([["mine", *row[::-1]] for row in rows]),
    "title and empty rows": lambda rows: saved([["Night 3"], [], *rows, [""] * 5, ["  "]]),
    "no last newline": lambda rows: saved(rows).rstrip(),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_a_resaved_file_reads_the_same(tmp_path, change):
    before = read_run(write_run(tmp_path, INFO, EDITS))
    resave(tmp_path, change)
    after = read_run(tmp_path)
    frames = [
        run.results.sort_values(["k", "backend"], ignore_index=True) for run in (before, after)
    ]
    assert_frame_equal(*frames, check_exact=True)
    assert diff_runs(before, after).exit_status("different") == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: saved(swap(rows, {"007": "7"})), "line 3.*'7'.*spreadsheet"),
        (lambda rows: saved(swap(rows, {"120000": "120.000"})), "line 2: max_ulp is '120.000'"),
        (lambda rows: saved(swap(rows, {"1.5e-07": "1,234"})), "decimals or thousands"),
        (lambda rows: saved(swap(rows, {"ok": "fine"})), "status is 'fine', not one of"),
        (lambda rows: saved(swap(rows, {"rounding": ""})), "line 2: an ok row has no verdict"),
        (lambda rows: saved([row[1:] for row in rows]), "lacks the column case"),
        (lambda rows: saved([*rows, rows[1]]), "line 8 repeats"),
        (lambda rows: saved([*rows, rows[1] * 2]), "not a table"),
        (lambda rows: saved(rows, "utf-16"), "CSV UTF-8"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, change, message):
    resave(write_run(tmp_path, INFO, EDITS), change)
    with pytest.raises(InputError, match=message):
        read_run(tmp_path)


def test_damage_gives_a_message_or_a_report(tmp_path):
    rng = random.Random(0)
    good = read_run(write_run(tmp_path, INFO, EDITS | {(2, "007"): {"output_hash": "h1"}}))
    refused = 0
    for _ in range(30):
        path = tmp_path / rng.choice(["results.csv", "pairs.csv", "run.json"])
        data = path.read_bytes()
        cells = data.split(b",")
        junk = [b"", b"0", b'"', b"9" * 20, b"\xff\0", b"-1", b"nan", b"\n"]
        cells[rng.randrange(len(cells))] = rng.choice(junk)
        path.write_bytes(b",".join(cells))
        try:
            run = read_run(tmp_path)
        except InputError:
            refused += 1
        else:
            write_views(run, diff=diff_runs(good, run))
        path.write_bytes(data)
    assert 0 < refused < 30

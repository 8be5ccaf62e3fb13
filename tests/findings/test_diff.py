import csv
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from program import call
from stored_runs import APART, cases, make_info, make_run, write_run

import parity
from parity.findings.diff import diff_runs
from parity.report.views import write_news, write_views
from parity.store import read_run

OK, EXACT = {}, {"verdict": "exact"}
REDUCED, WRONG = {"verdict": "reduced"}, {"verdict": "wrong"}
CRASH, SKIPPED = {"status": "crash"}, {"status": "skipped"}
BITS = {"output_hash": "h1"}
DROPPED, NAN = (
    WRONG | BITS | {"detail": label} for label in ("dropped terms: k = 3", "NaN or infinity")
)
MISSHAPEN = WRONG | {"detail": "another shape", "output_hash": ""}
PROBED, UNPROBED = {"evidence": "probed"}, {"evidence": "statistical"}
BY_PROBE = WRONG | PROBED | {"detail": "dropped terms: the probe shows that k = 3 is missing"}
RAISED = {"status": "error", "detail": "RuntimeError: one"}


def outcome(old, new):
    """The kinds of change, and the exit status by default, with `different` and with `never`."""
    diff = diff_runs(old, new)
    kinds = list(dict.fromkeys(each.kind for each in diff.changes))
    return kinds, *(diff.exit_status(level) for level in ("wrong", "different", "never"))


def news_rows(folder):
    return list(csv.DictReader((folder / "news.csv").read_text("utf-8").splitlines()))


def junit_fails(folder):
    totals = ElementTree.parse(folder / "news.xml").getroot().attrib
    return (totals["failures"], totals["errors"]) != ("0", "0")


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (OK, OK, ([], 0, 0, 0)),
        (EXACT, OK, ([], 0, 0, 0)),
        (WRONG, WRONG, ([], 0, 0, 0)),
        (CRASH, CRASH, ([], 0, 0, 0)),
        (SKIPPED, OK, ([], 0, 0, 0)),
        (CRASH, SKIPPED, ([], 0, 0, 0)),
        (OK, REDUCED, (["new"], 1, 1, 0)),
        (REDUCED, WRONG, (["new"], 1, 1, 0)),
        (WRONG, CRASH, (["new"], 1, 1, 0)),
        (SKIPPED, WRONG, (["new"], 1, 1, 0)),
        (DROPPED, NAN | {"output_hash": "h2"}, (["new"], 1, 1, 0)),
        (DROPPED | REDUCED, NAN | REDUCED | {"output_hash": "h2"}, (["new"], 1, 1, 0)),
        (DROPPED, NAN, ([], 0, 0, 0)),
        (DROPPED, DROPPED | {"output_hash": "h2"}, (["changed bits"], 0, 1, 0)),
        (MISSHAPEN, MISSHAPEN | {"detail": "another format"}, (["new"], 1, 1, 0)),
        (RAISED, RAISED | {"detail": "RuntimeError: two"}, ([], 0, 0, 0)),
        (RAISED, RAISED | {"detail": "TypeError: one"}, (["new"], 1, 1, 0)),
        (WRONG, REDUCED, (["fixed"], 0, 0, 0)),
        (CRASH, OK, (["fixed"], 0, 0, 0)),
        (BY_PROBE, PROBED, (["fixed"], 0, 0, 0)),
        (BY_PROBE, UNPROBED, (["lost"], 1, 1, 0)),
        (BY_PROBE, REDUCED | UNPROBED, (["lost"], 1, 1, 0)),
        (BY_PROBE, WRONG | UNPROBED, ([], 0, 0, 0)),
        (CRASH | {"detail": "signal: in the probe"}, UNPROBED, (["lost"], 1, 1, 0)),
        (WRONG | PROBED, UNPROBED, (["fixed"], 0, 0, 0)),
        (PROBED, UNPROBED, ([], 0, 0, 0)),
        (OK, SKIPPED, (["lost"], 1, 1, 0)),
        (WRONG, SKIPPED, (["lost"], 1, 1, 0)),
        (OK, {"metrics": replace(APART, compared=8)}, (["lost"], 1, 1, 0)),
        (OK, BITS, (["now different", "changed bits"], 1, 1, 0)),
        (BITS, {"output_hash": "h2"}, (["changed bits"], 0, 1, 0)),
        (BITS, OK, (["changed bits", "fixed"], 0, 1, 0)),
        (SKIPPED, BITS, (["different"], 0, 1, 0)),
        (OK, {**WRONG, **BITS, "input_hash": "other"}, (["incomparable"], 3, 3, 3)),
    ],
)
def test_one_row_changes(old, new, expected, tmp_path):
    runs = [make_run(edits={(3, "paddle"): edit}) for edit in (old, new)]
    assert outcome(*runs) == expected
    diff = diff_runs(*runs)
    for level, status in zip(("wrong", "different", "never"), expected[1:], strict=True):
        write_news(diff, tmp_path, level)
        assert junit_fails(tmp_path) == bool(status)
    assert list(dict.fromkeys(row["change"] for row in news_rows(tmp_path))) == expected[0]


def test_a_new_finding_keeps_its_label_and_particulars():
    new = make_run(edits={"paddle": {**REDUCED, "detail": "TF32: 10.2 bits"}})
    [change] = diff_runs(make_run(), new).changes
    assert (change.who, change.count) == (("paddle",), 3)
    assert (change.label, change.detail) == ("reduced (TF32)", "10.2 bits")


def test_lost_terms_that_became_nan_are_news():
    a, b = np.random.default_rng(1).standard_normal((2, 48, 48), "f")
    old, new = (parity.check(a, b, {"mine": x}) for x in (a[:, 1:] @ b[1:], np.nan * (a @ b)))
    diff = diff_runs(old, new)
    [change] = diff.changes
    assert (diff.exit_status(), diff.standing, change.label) == (1, 0, "wrong (NaN or infinity)")
    assert change.detail.endswith("; was dropped terms")
    assert diff_runs(new, new).exit_status() == 0


def test_a_case_that_the_baseline_lacks_is_news_only_with_a_finding():
    more = make_info(count=4)
    assert outcome(make_run(), make_run(more)) == ([], 0, 0, 0)
    assert outcome(make_run(), make_run(more, {(5, "torch"): WRONG})) == (["new"], 1, 1, 0)


def test_a_dropped_case_backend_or_pair_is_lost_coverage():
    unpaired = make_info()
    unpaired.config["pairs"] = []
    for info in (make_info(count=2), make_info(["torch"]), unpaired):
        assert outcome(make_run(), make_run(info)) == (["lost"], 1, 1, 0)
    assert diff_runs(make_run(), make_run(make_info(["torch"]))).environment == ["paddle: removed"]


def test_the_order_of_a_pair_does_not_matter():
    turned = make_info(["paddle", "torch"])
    assert outcome(make_run(), make_run(turned)) == ([], 0, 0, 0)
    assert outcome(make_run(), make_run(turned, {"paddle": BITS}))[1] == 1


def test_a_shard_or_only_does_not_lose_the_rest():
    shard, only = make_info(count=1, shard=[1, 3]), make_info(count=1)
    assert outcome(make_run(), make_run(shard)) == ([], 0, 0, 0)
    only.config["only"] = "*x2/*"
    assert diff_runs(make_run(), make_run(only)).outside == 2
    assert outcome(make_run(), make_run(only)) == ([], 0, 0, 0)
    only.config["only"] = "*x[23]/*"
    assert outcome(make_run(), make_run(only)) == (["lost"], 1, 1, 0)


def test_an_unfinished_or_empty_comparison_is_never_green():
    shard = make_info(count=2, shard=[1, 3])
    assert outcome(make_run(), make_run(shard, chosen=cases(1))) == ([], 3, 3, 3)
    assert outcome(make_run(), make_run(chosen=cases(1))) == ([], 3, 3, 3)
    nothing = make_run(edits={"torch": SKIPPED, "paddle": SKIPPED})
    assert outcome(nothing, nothing) == ([], 3, 3, 3)


@pytest.mark.parametrize("info", [make_info(seed=1), make_info(fidelity="policy")])
def test_other_inputs_or_fidelity_are_incomparable(info):
    assert outcome(make_run(), make_run(info, {"paddle": BITS})) == (["incomparable"], 3, 3, 3)


def test_known_findings_are_shown_but_are_not_news():
    known = [
        {"case": "*", "backend": "paddle", "reason": "upstream"},
        {"case": "*", "pair": ["torch", "paddle"], "reason": "follows"},
    ]
    new = make_run(make_info(known=known), {(2, "paddle"): WRONG | BITS, (3, "paddle"): CRASH})
    assert outcome(make_run(), new) == (["new", "now different"], 0, 0, 0)
    skipped = make_run(make_info(known=known), {(2, "paddle"): SKIPPED})
    assert outcome(new, skipped)[1] == 1


def test_modelled_against_host_is_not_news():
    info = make_info({"kernel": "modelled", "torch": "host"})
    assert outcome(make_run(info), make_run(info, {"kernel": BITS})) == (["changed bits"], 0, 1, 0)


def test_the_setting_that_changed_is_named_once():
    info = make_info()
    info.backends["paddle"]["settings"]["workspace"] = 8320 * 1024
    info.config["backends"]["paddle"] = {"workspace": 8320 * 1024, "env": {"X": "1"}}
    assert diff_runs(make_run(), make_run(info, {"paddle": BITS})).environment == [
        "paddle workspace: 32 MiB -> 8.125 MiB",
        "config.backends.paddle.env.X: unset -> 1",
    ]


def test_out_holds_the_news_in_each_format(tmp_path):
    old, out = write_run(tmp_path / "old"), tmp_path / "a/b"
    edit = {**WRONG, **BITS, "detail": "lost terms: =1+<b>"}
    new = write_run(tmp_path / "new", edits={(3, "paddle"): edit})
    assert "Wrote news.csv, news.md and news.xml" in call("diff", old, new, "--out", out, status=1)
    result, pair = news_rows(out)
    assert (result["backend"], result["old_verdict"], result["verdict"], result["detail"]) == (
        ("paddle", "rounding", "wrong", "'=1+<b>")
    )
    assert (pair["a"], pair["b"], pair["case"]) == ("torch", "paddle", result["case"])
    assert "**News: 1 row with a new finding" in (out / "news.md").read_text()
    assert junit_fails(out)
    assert "in the way" in call("diff", old, new, "--out", out / "news.md", status=2)


def test_a_run_with_a_baseline_holds_its_news(tmp_path):
    new = read_run(write_run(tmp_path / "new", edits={"paddle": WRONG}))
    write_views(new, diff_runs(make_run(), new))
    assert [row["change"] for row in news_rows(new.folder)] == ["new"] * 3


def test_the_news_of_an_empty_or_unfinished_run_is_not_green(tmp_path):
    for new in (make_run(chosen=cases(1)), make_run(edits={"torch": SKIPPED, "paddle": SKIPPED})):
        write_news(diff_runs(new, new), tmp_path)
        assert junit_fails(tmp_path)

"""A backend that the user asked about and that ran no case never passes."""

from dataclasses import replace
from xml.etree import ElementTree

import pytest
from stored_runs import cases, make_info, make_run, write_run

from parity import read_run
from parity.core.config import Config
from parity.core.rows import FAIL_LEVELS
from parity.findings.diff import diff_runs
from parity.findings.marks import exit_status
from parity.report.junit import to_junit
from parity.store import merge_runs
from parity.sweep.selection import with_backends, with_functions

DECLINED = {"status": "unsupported", "detail": "the function declined: no bias"}


def info_of(*backends, named=(), **fields):
    info = make_info(("torch", "kernel", *backends), **fields)
    return replace(info, config=info.config | ({"named": list(named)} if named else {}))


@pytest.mark.parametrize("fail_on", FAIL_LEVELS)
@pytest.mark.parametrize(
    ("name", "named", "status"), [("python", [], 3), ("paddle", ["paddle"], 3), ("paddle", [], 0)]
)
def test_only_what_was_asked_about_must_run(name, named, status, fail_on):
    run = make_run(info_of(name, named=named), {name: DECLINED})
    assert exit_status(run, fail_on) == status
    assert diff_runs(run, run).exit_status(fail_on) == status
    errors = ElementTree.fromstring(to_junit(run, fail_on=fail_on)).findall(".//error")
    assert ["no bias" in each.text for each in errors] == [True] * bool(status)


def test_a_finding_comes_before_what_did_not_run():
    run = make_run(info_of("python"), {"python": DECLINED, "torch": {"verdict": "wrong"}})
    assert (exit_status(run), exit_status(run, "never")) == (1, 3)


@pytest.mark.parametrize(("second", "status"), [({}, 0), ({"paddle": DECLINED}, 3)])
def test_the_rule_is_for_the_merged_run(second, status):
    one, two = cases(2)
    shards = [
        make_run(info_of("paddle", count=1, shard=[1, 2]), {"paddle": DECLINED}, [one]),
        make_run(info_of("paddle", named=["paddle"], count=1, shard=[2, 2]), second, [two]),
    ]
    assert [exit_status(each) for each in shards] == [0, 0]
    assert exit_status(merge_runs(shards)) == status


def test_a_folder_that_recorded_no_names_resumes_under_the_rule(tmp_path):
    edits = {"paddle": DECLINED}
    write_run(tmp_path, info_of("paddle"), edits, cases(1))
    write_run(tmp_path, info_of("paddle", named=["paddle"]), edits, resume=True)
    resumed = read_run(tmp_path)
    assert resumed.complete and not resumed.ok


def test_default_backends_are_not_named_ones():
    config = Config("demo", ())
    assert with_backends(config).asked_about == []
    assert with_functions(config, [], None).asked_about == []
    assert with_backends(with_backends(config, ["paddle"])).asked_about == ["paddle"]
    assert with_functions(config, ["operator:matmul"], ["torch"]).asked_about == ["matmul", "torch"]


def test_a_shard_without_sources_merges_but_vouches_for_none():
    sources = [None, {"k.py": "a"}, {"k.py": "a"}]
    shards = [
        make_run(info_of(count=1, shard=[number, 3], sources=each), chosen=[case])
        for number, (each, case) in enumerate(zip(sources, cases(3), strict=True), 1)
    ]
    merged = merge_runs(shards).info
    assert merged.sources is None and merged.notes[0].startswith("Shard 1 has no record")
    shards[2].info.sources["k.py"] = "b"
    with pytest.raises(ValueError, match="foreign"):
        merge_runs(shards)

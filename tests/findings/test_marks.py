import pytest
from stored_runs import cases, make_info, make_run

from parity.core.errors import InputError
from parity.findings.marks import Finding, exit_status, find, mark

LEVELS = ("wrong", "reduced", "different", "never")
WRONG = {"verdict": "wrong", "detail": "stale tile: 3 elements"}
SKIPPED = {"status": "skipped", "detail": "cpu_budget: 9 multiply-adds"}


def statuses(run):
    return [exit_status(run, level) for level in LEVELS]


@pytest.mark.parametrize(
    ("edits", "expected"),
    [
        ({}, [0, 0, 0, 0]),
        ({"paddle": WRONG}, [1, 1, 1, 0]),
        ({(3, "paddle"): {"status": "timeout"}}, [1, 1, 1, 0]),
        ({"paddle": {"verdict": "reduced"}}, [0, 1, 1, 0]),
        ({"paddle": {"output_hash": "h1"}}, [0, 0, 1, 0]),
        ({"paddle": SKIPPED}, [0, 0, 3, 0]),  # no pair was compared
        ({"paddle": SKIPPED, "torch": {"status": "unsupported"}}, [3, 3, 3, 3]),
        ({"paddle": SKIPPED, "torch": {"status": "crash"}}, [1, 1, 1, 3]),
    ],
)
def test_exit_status(edits, expected):
    assert statuses(make_run(edits=edits)) == expected


def test_an_unknown_level_lists_the_good_ones():
    with pytest.raises(InputError, match="different"):
        exit_status(make_run(), "all")


def test_rows_group_by_label_with_the_smallest_example():
    edits = {
        (k, "paddle"): {"verdict": "reduced", "detail": f"TF32: {k} bits"} for k in range(9, 99)
    }
    edits[50, "torch"] = WRONG
    run = make_run(make_info(count=100), edits, cases(100)[::-1])
    assert find(run) == [
        Finding("wrong", ("torch",), "stale tile", 1, "matmul/8x8x50/fp32/nn", "3 elements"),
        Finding("reduced", ("paddle",), "TF32", 90, "matmul/8x8x9/fp32/nn", "9 bits"),
    ]


def test_figures_in_a_label_do_not_split_it():
    edits = {(k, "paddle"): {"status": "error", "detail": f"bad size {k}x8"} for k in (2, 3, 4)}
    assert [each.count for each in find(make_run(edits=edits))] == [3]


def test_modelled_is_not_counted_against_host():
    info = make_info({"torch": "host", "kernel": "modelled", "paddle": "host"})
    assert statuses(make_run(info, {"kernel": {"output_hash": "h1"}})) == [0, 0, 0, 0]
    assert [each.who for each in find(make_run(info, {"torch": {"output_hash": "h1"}}))] == [
        ("torch", "paddle")
    ]


@pytest.mark.parametrize(
    ("known", "status"),
    [
        ({"case": "*", "backend": "paddle"}, 0),
        ({"case": "matmul/8x8x?/*", "backend": "paddle", "finding": "wrong", "pair": None}, 0),
        ({"case": "*x2/*", "backend": "paddle"}, 1),
        ({"case": "*", "backend": "torch"}, 1),
        ({"case": "*", "backend": "paddle", "finding": "crash"}, 1),
        ({"case": "*", "pair": ["torch", "paddle"]}, 1),
    ],
)
def test_known_findings_stay_visible_and_cover_only_what_they_name(known, status):
    run = make_run(make_info(known=[{**known, "reason": "upstream"}]), {"paddle": WRONG})
    assert exit_status(run) == status
    assert sum(each.count for each in find(run)) == 3


def test_a_known_pair_matches_in_either_order():
    info = make_info(known=[{"case": "*", "pair": ["paddle", "torch"], "reason": "workspace"}])
    run = make_run(info, {"paddle": {"output_hash": "h1"}})
    assert exit_status(run, "different") == 0
    assert [each.known for each in find(run)] == ["workspace"]


@pytest.mark.parametrize(
    ("glob", "edits", "stale"),
    [
        ("*", {}, 1),
        ("*", {(3, "paddle"): WRONG}, 0),
        ("*", {"paddle": SKIPPED}, 0),
        ("*", {"paddle": {"output_hash": "partial:h"}}, 0),
        ("bmm*", {}, 0),
    ],
)
def test_a_known_finding_is_stale_only_if_its_cases_ran_without_it(glob, edits, stale):
    info = make_info(known=[{"case": glob, "backend": "paddle", "reason": "upstream"}])
    assert len(mark(make_run(info, edits)).stale) == stale


def test_a_run_without_the_probe_calls_no_known_finding_stale():
    info = make_info(known=[{"case": "*", "backend": "paddle", "reason": "upstream"}])
    info.config["probe"] = False
    assert not mark(make_run(info)).stale

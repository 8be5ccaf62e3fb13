"""The way out of a wrong result, which must not pass by luck where a fault needs certain values."""

from contextlib import contextmanager

import pytest
import torch

from parity.backends import Pool, find_target
from parity.core.formats import FP16
from parity.numerics.operands import make_operands
from parity.ops.matmul.case import Matmul
from parity.report.explain import ways_out
from parity.studies.explain.lab import Lab
from parity.studies.explain.remedy import _best, find_remedy
from parity.sweep import load_config

CASES = [Matmul(3, 5, k, FP16, FP16) for k in range(1, 60, 2)]


def corner(case):
    return make_operands(case, 0, "cpu")["a"][0, 0].item()


def is_bad(value):
    """No sign of the probe is, and about a fifth of the usual operands are."""
    return 1.1 < abs(value) < 1.9


@contextmanager
def remedies_of(goes_wrong, **settings):
    def function(a, b):
        return (a.double() @ b.double()).to(a.dtype) + 9 * goes_wrong(a)

    sweeps = [{"shapes": "1x1x1"}]
    config = load_config({"backends": {"mine": function}, "sweeps": sweeps, **settings})
    with Pool(find_target(config.arch, "cpu"), config.timeout) as pool:
        lab = Lab(config, pool)
        yield lambda case: find_remedy(lab, config.backends[0], [case], float("inf"))


@pytest.fixture
def failing():
    cases = [case for case in CASES if is_bad(corner(case))][:3]
    assert len(cases) == 3
    return cases


def test_a_change_that_only_draws_other_operands_is_no_way_out(failing):
    with remedies_of(lambda a: is_bad(a[0, 0].item())) as remedy_of:
        for remedy in map(remedy_of, failing):
            assert not (remedy.gone or remedy.is_rare or remedy.ways)


def test_a_change_that_does_help_is_still_found(failing):
    with remedies_of(lambda a: a.dtype == torch.float16 and is_bad(a[0, 0].item())) as remedy_of:
        for remedy in map(remedy_of, failing):
            assert [way.change for way in remedy.ways] == ["computing in fp32"]


def test_a_fault_that_no_other_operands_show_gets_no_way_out(failing):
    value = corner(failing[0])
    with remedies_of(lambda a: a[0, 0].item() == value) as remedy_of:
        (said,) = ways_out(remedy_of(failing[0]))
    assert said.tag.strip() == "No way out"
    assert "no change of the call could be tested" in said.text


def test_a_case_past_the_budget_gets_no_way_out_and_no_error():
    with remedies_of(lambda a: False, cpu_budget=1000) as remedy_of:
        remedy = remedy_of(Matmul(64, 64, 64, FP16, FP16))
    assert not (remedy.gone or remedy.is_rare or remedy.ways)


@pytest.mark.parametrize(
    ("outcomes", "least", "best"),
    [
        ({"some": "11100", "more": "11110", "as many": "11101"}, 3, ("more", 4)),
        ({"not the first": "01111", "too few": "11000"}, 3, None),
        ({"some": "11110", "all": "11111"}, 5, ("all", 5)),
    ],
)
def test_a_way_out_mends_the_first_case_and_enough_of_the_others(outcomes, least, best):
    experiments = ((name, (each == "1" for each in marks)) for name, marks in outcomes.items())
    assert _best(experiments, 5, least) == best

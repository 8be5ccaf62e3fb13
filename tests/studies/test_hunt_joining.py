"""Which parts of a hunt's findings are one fault, on failures that are made up."""

from itertools import permutations
from types import SimpleNamespace

import pytest

from parity.audit.rounds import Sighting
from parity.core.formats import FP16, FP32
from parity.core.labels import Detail, Label
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.probe import Sums
from parity.ops.probe import Round
from parity.studies.hunt import narrowing
from parity.studies.hunt.faults import Fault
from parity.studies.hunt.joining import join_alike
from parity.studies.hunt.rules import Condition, show_rule

IS_FP16, IS_LARGE = Condition("dtype", "is", "fp16"), Condition("M", ">=", 4)
KNOWN_AT = 99  # the M of which the config has an entry


def fault(sizes, rule=None, failed=100, label=Label.LARGE_ERRORS, dtype=FP16, **more):
    """Its rule was tested on 100 cases inside, of which `failed` did."""
    cases = [Matmul(m, 1, 1, dtype, dtype, **more) for m in sizes]
    seen = [Sighting(Round(Sums(x), "a", 0, 0), "wrong", detail=Detail(label)) for x in cases]
    tested = None if rule is None else narrowing.TestedRule(rule, failed, 100, 0, 100)
    return Fault("mine", seen[0], seen, tested)


def joined(*faults):
    auditor = SimpleNamespace(reason_for=lambda case, *_: "reported" * (case.m == KNOWN_AT))
    join_alike(auditor, "mine", faults := list(faults))
    return faults


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_a_rule_that_was_too_narrow_gives_way_to_one_that_explains_the_rest(order):
    parts = [
        fault([4, 5, 6, 8], (IS_FP16, IS_LARGE), failed=96),
        fault([2, 3], (IS_FP16,), failed=78),
        fault([7], (IS_FP16,), failed=94),
    ]
    (whole,) = joined(*(parts[i] for i in order))
    assert (show_rule(whole.rule.rule), whole.rule.failed_inside) == ("dtype is fp16", 94)
    assert [each.case.m for each in whole.members] == [2, 3, 4, 5, 6, 7, 8]
    assert whole.smallest.case.m == 2


def test_of_rules_that_explain_as_much_the_truest_stays():
    (whole,) = joined(fault([9], (IS_FP16,), failed=92), fault([4, 5], (IS_FP16, IS_LARGE)))
    assert show_rule(whole.rule.rule) == "dtype is fp16 and M >= 4"


def test_parts_without_a_rule_are_one_only_if_they_shrank_to_one_case():
    found = joined(fault([2, 5]), fault([2, 7], (IS_FP16,), failed=50), fault([3]))
    assert [len(each.members) for each in found] == [4, 1]


@pytest.mark.parametrize(
    "other",
    [
        fault([5], dtype=FP32),
        fault([5, 2]),
        fault([5], label=Label.DROPPED_TERMS),
        fault([5], inputs="huge"),
        fault([KNOWN_AT]),
    ],
    ids=["outside", "partly outside", "another label", "other values", "known"],
)
def test_another_fault_is_not_swallowed(other):
    assert len(joined(fault([4, 6], (IS_FP16, IS_LARGE)), other)) == 2

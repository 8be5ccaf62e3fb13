"""The rule that a hunt fits to a fault, on failures that are made up."""

import json
import math
from itertools import compress
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

from parity.audit.rounds import Sighting, probe_of
from parity.core.formats import BF16
from parity.cublas.choice import Choice, read_choice
from parity.ops.attention.case import Attention
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.probe import Sums
from parity.ops.probe import Round
from parity.studies.hunt.guide import Guide
from parity.studies.hunt.narrowing import _neighbour, generalise
from parity.studies.hunt.rules import (
    Condition,
    Sample,
    _conditions,
    fit_rule,
    fit_rules,
    inside,
    show_rule,
    tabulate,
)
from parity.studies.hunt.run import _seconds_to_study
from parity.studies.hunt.space import Space


def bench_of(sighting, random, has_time=True):
    bench = SimpleNamespace(
        random=random,
        has_time=has_time,
        compiles=False,
        seconds_left=math.inf,
        for_at_most=lambda seconds: bench,
        lasting=lambda seconds: bench,
        pool=SimpleNamespace(target=SimpleNamespace(device="cpu")),
        try_cases=lambda cases: list(map(sighting, cases)),
    )
    return bench


def test_a_rule_can_relate_the_shape_to_the_choice_of_cublas():
    def truth(k, choice):
        return choice.algorithm == "7" and k % 32 >= choice.slices and k // 32 % choice.slices == 0

    def draw(random):
        k = random.randrange(64, 9000)
        choice = Choice(random.choice("789"), "64x64", random.randint(1, 6), "none")
        case = Matmul(random.randint(1, 99), random.randint(1, 99), k, BF16, BF16)
        return Sighting(
            Round(Sums(case), "a", 0, 0), "wrong" if truth(k, choice) else "right", choice
        )

    random = Random(0)
    seen = sorted((draw(random) for _ in range(1500)), key=lambda each: not each.failed)
    failed = np.array([each.failed for each in seen])
    rule, fresh = fit_rule(seen, failed, failed), [draw(random) for _ in range(1000)]
    assert inside(rule, fresh).tolist() == [each.failed for each in fresh]


def test_a_rule_speaks_of_slices_only_where_cublas_chose_some():
    layouts = "nn", "tn"  # or A's row stride would do as well as K
    cases = (Matmul(4, 4, k, BF16, BF16, layout=x) for k in range(513, 900) for x in layouts)
    seen = [Sighting(Round(Sums(x), "a", 0, 0), "wrong" if x.k % 8 else "right") for x in cases]
    failed = np.array([each.failed for each in seen])
    assert show_rule(fit_rule(seen, failed, failed)) == "K % 8 != 0"
    assert "slices" not in show_rule(tuple(_conditions(tabulate(seen), failed, "MNK")))


def test_a_rule_does_not_keep_an_accident_of_its_first_failure():
    """Only here is the choice of slices made up. The fault is the one that cuBLAS has."""

    def sighting(case):
        slices = 9 if case.k < 30_000 else case.k // 640
        wrong = case.k % slices and case.k // slices % 64 == 0
        choice = Choice("66", "64x8", slices, "compute_type")
        return Sighting(Round(Sums(case), "a", 0, 0), "wrong" if wrong else "right", choice)

    random = Random(1)
    bench = bench_of(sighting, random)
    guide = Guide(Space((), [BF16], "cuda", every_call=False), random)
    seen = (sighting(Matmul(1, 8, k, BF16, BF16)) for k in (584, *range(30_000, 65_536, 8)))
    seed, *failures = (each for each in seen if each.failed)
    tested = generalise(bench, guide, seed, failures[::20], Sample(()))
    assert tested.hit_rate == 1 and inside(tested.rule, failures).all()
    unseen = [sighting(Matmul(1, 8, k, BF16, BF16)) for k in range(8, 90_000, 56)]
    assert inside(tested.rule, unseen).tolist() == [each.failed for each in unseen]


def test_one_rule_is_fitted_and_tested_however_late_it_is():
    def sighting(case):
        return Sighting(Round(Sums(case), "a", 0, 0), "wrong" if case.k % 8 == 3 else "right")

    guide = Guide(Space((), [BF16], "cpu", every_call=False), random := Random(0))
    bench = bench_of(sighting, random, has_time=False)
    tested = generalise(bench, guide, sighting(Matmul(9, 9, 99, BF16, BF16)), [], Sample(()))
    assert tested.holds and show_rule(tested.rule) == "K % 8 = 3"


def test_a_better_rule_is_kept_though_the_time_ran_out_in_its_test():
    def sighting(case):
        is_wrong = case.k % 8 == 3 and case.m < 64
        return Sighting(Round(Sums(case), "a", 0, 0), "wrong" if is_wrong else "right")

    def try_cases(cases):
        rounds.append(list(map(sighting, cases)))
        bench.has_time = len(rounds) < 3
        # The first neighbours are too few to show the limit on M.
        return [x for x in rounds[-1] if len(rounds) > 1 or x.case.m < 64]

    guide = Guide(Space((), [BF16], "cpu", every_call=False), random := Random(0))
    bench, rounds = bench_of(sighting, random), []
    bench.try_cases = lambda cases: try_cases(some) if (some := list(cases)) else []
    tested = generalise(bench, guide, sighting(Matmul(60, 9, 99, BF16, BF16)), [], Sample(()))
    assert len(rounds) == 3 and tested.hit_rate > 0.95 and "M <" in show_rule(tested.rule)


@pytest.mark.parametrize(
    ("search", "cases", "compiles", "seconds"),
    [
        (30, 57_000, False, 20),
        (120, 12_000, False, 120),
        (120, 600, False, 160),
        (3, 9, False, 20),
        (120, 90_000, True, 160),
    ],
)
def test_a_slow_backend_is_studied_for_longer(search, cases, compiles, seconds):
    pool = SimpleNamespace(target=SimpleNamespace(device="cuda"))
    hunter = SimpleNamespace(pool=pool, compiles=compiles, tally=SimpleNamespace(checked=cases))
    assert _seconds_to_study(hunter, search) == seconds


def test_a_rule_leaves_out_what_the_search_met_far_from_the_failure():
    def sighting(case):
        is_wrong = case.k % 8 == 3 and not (case.addend and case.m > 4000)
        return Sighting(Round(Sums(case), "a", 0, 0), "wrong" if is_wrong else "right")

    def rule_after(searched):
        guide = Guide(Space((), [BF16], "cpu", every_call=False), random := Random(0))
        seed = sighting(Matmul(9, 9, 99, BF16, BF16))
        return generalise(bench_of(sighting, random), guide, seed, [], Sample(searched)).rule

    def far(ks):
        return [sighting(Matmul(5000, 2, k, BF16, BF16, "linear", addend=(2,))) for k in ks]

    searched, unseen = far(range(3, 200, 8)), far(range(203, 400, 8))
    assert inside(rule_after([]), unseen).all()
    assert not inside(rule_after(searched), unseen).any()


def test_two_faults_with_one_symptom_each_get_a_true_rule():
    def draw(random):
        m, k = random.choice([1, 1, 5, 8, 20]), 16 * random.randint(1, 99)
        case = Matmul(m, random.randint(1, 99), k, BF16, BF16, layout=random.choice(["nn", "nt"]))
        wrong = k % 64 == 32 if case.layout == "nn" else m == 1 and k % 32 == 0
        return Sighting(Round(Sums(case), "a", 0, 0), "wrong" if wrong else "right")

    random = Random(0)
    seen = sorted((draw(random) for _ in range(600)), key=lambda each: not each.failed)
    failed = np.array([each.failed for each in seen])
    fresh = [draw(random) for _ in range(600)]
    truth = np.array([each.failed for each in fresh])
    assert (inside(fit_rule(seen, failed, failed), fresh) != truth).sum() > 20
    first, second = (inside(rule, fresh) for rule in fit_rules(seen, failed, failed))
    assert first.any() and ((first | second) == truth).all()
    assert len({each.case.layout for each in compress(fresh, first)}) == 1


def test_failures_that_follow_nothing_get_no_second_rule():
    random = Random(0)
    cases = (Matmul(*(random.randint(1, 999) for _ in "mnk"), BF16, BF16) for _ in range(600))
    states = ((x, "wrong" if x.k % 2 or random.random() < 0.1 else "right") for x in cases)
    seen = [Sighting(Round(Sums(case), "a", 0, 0), state) for case, state in states]
    seen.sort(key=lambda each: each.case.k % 2 == 0)
    failed = np.array([each.failed for each in seen])
    rule, second = fit_rules(seen, failed, failed)
    assert second is None and inside(rule, seen).tolist() == [x.case.k % 2 == 1 for x in seen]


def test_a_rules_modulus_is_tested_against_its_double_and_its_half():
    guide = Guide(Space((), [BF16], "cpu", every_call=False), random := Random(0))
    parent = Sighting(Round(Sums(Matmul(4, 4, 448, BF16, BF16)), "a", 0, 0), "wrong")
    rule = (Condition("K % 64", "=", 0),)
    cases = filter(None, (_neighbour(parent, rule, guide, random) for _ in range(300)))
    residues = [case.k % 128 for case in cases]
    assert residues.count(0) > 20 and residues.count(32) + residues.count(96) > 20


def test_a_rule_can_need_either_of_two_things():
    def draw(random):
        queries, keys = random.choice([1, 1, 33, 40, 65]), random.randint(1, 99)
        case = Attention(queries, keys, 8, BF16, BF16, mask=random.choice(["causal", "bias"]))
        wrong = queries % 32 == 1 and (queries < keys if case.mask == "causal" else queries > 1)
        return Sighting(Round(probe_of(case), "q", 0, 0), "wrong" if wrong else "right")

    random = Random(0)
    seen = sorted((draw(random) for _ in range(400)), key=lambda each: not each.failed)
    failed = np.array([each.failed for each in seen])
    rule, fresh = fit_rule(seen, failed, failed), [draw(random) for _ in range(400)]
    assert inside(rule, fresh).tolist() == [each.failed for each in fresh]
    assert "not (there is an attn_mask and there is one query)" in show_rule(rule)
    assert "(there is an attn_mask or queries < keys)" in show_rule(rule)


def test_values_that_a_rule_leaves_out_are_listed_together():
    inputs = (Condition("inputs", "is not", each) for each in ("single", "wide", "zeros"))
    sizes = Condition("K", ">", 4), Condition("K", "<", 64)
    assert show_rule((*sizes, Condition("dtype", "is not", "fp16"), *inputs)) == (
        "K > 4 and K < 64 and dtype is not fp16 and inputs is none of {single, wide, zeros}"
    )


def test_a_choice_is_read_from_a_real_log(pytestconfig):
    first = (pytestconfig.rootpath / "tests/data/h100_cublas.jsonl").read_text().splitlines()[0]
    assert read_choice(json.loads(first)["log"]) == ("66", "64x32", 2, "compute_type")
    assert read_choice("") is None

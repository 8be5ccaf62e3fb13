import pytest

from parity.core.errors import InputError
from parity.sweep import load_config


def shapes(config_seed=0, **given):
    random = {"count": 500, "m": [0, 300], "n": [3, 5000], "k": [1, 10**5], **given}
    cases = load_config({"seed": config_seed, "sweeps": {"random": random}}).cases
    return [(case.m, case.n, case.k) for case in cases]


def test_shapes_are_pinned():
    """A baseline from another machine or Python must hold the same cases."""
    assert shapes(count=3) == [(2, 63, 12), (9, 65, 128), (299, 3, 3928)]


def test_the_seed_decides_and_a_larger_count_extends():
    assert shapes(config_seed=1) == shapes(seed=1) != shapes()
    assert shapes(count=20) == shapes()[:20]


def test_shapes_keep_their_bounds_and_crowd_the_boundaries():
    ms, ns, _ = zip(*shapes(), strict=True)
    assert len(ms) == 500
    assert (min(ms), max(ms), min(ns), max(ns)) == (0, 300, 3, 5000)
    assert {127, 128, 129, 1023, 1024, 1025} <= set(ns)
    large = [n for n in ns if 100 < n < 4999]
    assert 0.6 < sum(n % 8 in (7, 0, 1) for n in large) / len(large) < 0.95


def test_narrow_bounds_give_the_shapes_that_there_are():
    assert sorted(shapes(m=[1, 2], n=7, k=[0, 0])) == [(1, 7, 0), (2, 7, 0)]


@pytest.mark.parametrize(
    ("given", "message"),
    [({"m": [9, 1]}, "not bounds"), ({"k": [1, 2, 3]}, "not bounds"), ({"count": 10**9}, "limit")],
)
def test_bad_requests(given, message):
    with pytest.raises(InputError, match=message):
        shapes(**given)

"""What a hunt says of the cases that it ran and the failures that it met."""

import pytest

from parity.ops.attention import ATTENTION
from parity.report.hunt import summarize_hunt
from parity.studies.hunt import run as hunting
from parity.studies.hunt import search
from parity.studies.hunt.record import coverage
from parity.sweep import load_config

KERNELS = """
import os

def odd_rows(a, b):
    return a @ b + a.shape[-2] % 2

def wrong_on_signs_else_crashes(a, b):
    if a.frac().any():
        os._exit(1)
    return a @ b + 1

def declines(a, b):
    raise NotImplementedError
"""


@pytest.fixture
def kernels(tmp_path):
    (path := tmp_path / "kernels.py").write_text(KERNELS)
    return path


def test_coverage_has_each_side_in_the_ops_own_words_even_if_nothing_ran(kernels):
    def largest(backend, *ops):
        config = load_config({"backends": {"mine": backend}}, needs_cases=False)
        found = hunting.hunt(config, hunting.Options(0.1, device="cpu", save=False, ops=ops))
        return coverage(found.hunters[0])["largest"]

    assert largest({"function": f"{kernels}:declines"}) == {"M": 0, "N": 0, "K": 0, "elements": 0}
    sides = largest({"kind": "torch"}, ATTENTION)
    assert list(sides) == ["head_dim", "queries", "keys", "elements"] and all(sides.values())


def test_failures_that_are_too_many_to_keep_are_still_counted(kernels, monkeypatch):
    monkeypatch.setattr(search, "_KEPT_FAILURES", 5)
    config = {
        "backends": {"mine": {"function": f"{kernels}:odd_rows"}},
        "sweeps": [{"shapes": "7x8x8", "dtype": "fp32"}],
    }
    found = hunting.hunt(load_config(config), hunting.Options(0.3, device="cpu", save=False))
    kept = sum(len(fault.members) for fault in found.faults)
    more = found.hunters[0].tally.failed - kept
    assert more > 0 and f"; {more:,} more looked like" in summarize_hunt(found).conclusion[0]


def test_a_wrong_result_whose_audit_crashes_is_called_both(kernels):
    config = {
        "backends": {"mine": {"function": f"{kernels}:wrong_on_signs_else_crashes"}},
        "sweeps": [{"shapes": "7x8x8", "dtype": "fp32"}],
    }
    found = hunting.hunt(load_config(config), hunting.Options(0.1, device="cpu", save=False))
    titles = [section.title for section in summarize_hunt(found).sections]
    assert any(each.startswith("mine is wrong or crashes on") for each in titles), titles

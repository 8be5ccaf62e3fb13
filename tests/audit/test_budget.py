"""The twin's sample of a case that is past the CPU's budget."""

import math

import pytest

from parity.audit.budget import sample_size
from parity.audit.jobs import make_job, make_partial
from parity.core.labels import NO_DETAIL
from parity.numerics.product import as_part
from parity.sweep import load_config


@pytest.mark.parametrize(("k", "budget"), [(0, 2**28), (100, 1000), (2**18, 2**28), (2**20, 2**30)])
def test_a_sample_that_the_budget_covers_has_1024_outputs(k, budget):
    assert sample_size(k, budget) == (1024, 64)


def test_the_sample_of_a_long_sum_stays_within_the_budget():
    config = load_config({"sweeps": [{"shapes": "4096x4096x300000", "dtype": "bf16"}]})
    product = make_partial(config.cases[0], config, NO_DETAIL).product
    assert config.cpu_budget // 4 < math.prod(product.shape) * product.k <= config.cpu_budget
    assert sample_size(10**6, config.cpu_budget) == (64, 16)


@pytest.mark.parametrize("inputs", ["normal", "cancelling"])
def test_the_sample_of_a_layer_with_a_bias_is_a_part_of_the_whole(inputs):
    sweep = {"op": "addmm", "addend": "row", "beta": 2, "shapes": "70x90x40", "inputs": inputs}
    config = load_config({"sweeps": [sweep]})
    whole = make_job(config.cases[0], config, "cpu").product
    sample = make_partial(config.cases[0], config, NO_DETAIL)
    wanted = whole.select(as_part(sample.chosen, whole))
    assert all(getattr(sample.product, x).equal(getattr(wanted, x)) for x in "abc")
    assert sample.product.beta == 2

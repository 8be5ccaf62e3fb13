import numpy as np
import pytest
import torch
from trials.data import Trial
from trials.healthy import split

from parity.core.arch import ARCHS
from parity.core.error_map import ErrorMap
from parity.core.formats import BF16, FP32
from parity.core.plan import Plan
from parity.kernel import twin
from parity.numerics.product import Product
from parity.verdict.region import Place, locate

at = np.s_
REGIONS = {
    "rows 16-31, columns 32-47": [at[16:32, 32:48]],
    "row 5, column 7": [at[5, 7]],
    "elements (1, 2), (60, 9)": [at[1, 2], at[60, 9]],
    "row 69": [at[69]],
    "columns 96-99": [at[:, 96:]],
    "rows 64-69 and columns 96-99": [at[64:], at[:, 96:]],
    "rows 3 and 40": [at[3], at[40]],
    "column 7 and every 8 on, to 95": [at[:, 7::8]],
    "rows 0-3 and every 16 on, to 67": [at[i::16] for i in range(4)],
    "rows 0-7, columns 0-7; rows 32-39, columns 64-71": [at[:8, :8], at[32:40, 64:72]],
    "70 elements of the diagonal": [(range(70), range(70))],
    "the whole output": [at[:]],
}


@pytest.mark.parametrize("region", REGIONS)
def test_shapes_are_put_into_words(device, region):
    bad = torch.zeros(70, 100, dtype=torch.bool)
    for part in REGIONS[region]:
        bad[part] = True
    assert locate(bad[None].to(device)).region == region


def test_errors_by_chance_are_scattered_or_everywhere():
    chance = torch.rand(1, 70, 100, generator=torch.Generator().manual_seed(0))
    assert locate(chance < 0.5).region == "the whole output"
    count = int((chance < 0.004).sum())
    assert locate(chance < 0.004).region.startswith(f"{count} elements, scattered over ")


def test_the_matrices_of_a_batch_are_named():
    bad = torch.zeros(5, 8, 8, dtype=torch.bool)
    assert locate(bad) == locate(bad[:0]) == Place()
    bad[:, 2] = True
    assert locate(bad).region == "row 2"
    bad[:4] = False
    assert locate(bad).region == "matrix 4, row 2"
    bad[3:] = True
    assert locate(bad).region == "matrices 3-4"


@pytest.mark.parametrize("shape", [(1, 1), (3, 5000), (257, 256), (1000, 999)])
def test_the_map_is_short_and_shows_one_bad_element(device, shape):
    bad = torch.zeros(1, *shape, dtype=torch.bool, device=device)
    bad[0, -1, -1] = True
    text = locate(bad).error_map
    drawn = ErrorMap.parse(text)
    assert len(text) < 300 and text[0].isalpha() and (drawn.m, drawn.n) == shape
    assert len("".join(drawn.rows).lstrip("0")) == 1


@pytest.mark.parametrize(
    ("format", "plan"),
    [(FP32, Plan()), (FP32, Plan(tf32="even")), (BF16, split(512, 16, merge="serial"))],
    ids=["healthy", "TF32", "merged"],
)
@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_bad_tile_stands_out_from_a_loss_all_over(device, format, plan, value):
    generator, dtype = torch.Generator().manual_seed(0), getattr(torch, format.long_name)
    a, b = torch.randn(2, 1, 96, 512, generator=generator).to(dtype)
    product = Product(a, b.mT, format)
    result = twin.gemm(product, plan, ARCHS["sm90"].tensor_core)
    assert Trial("", "", product, result).judge(device).place == Place()
    result[0, 16:32, 32:48] = value
    assert Trial("", "", product, result).judge(device).place.region == "rows 16-31, columns 32-47"

"""The sizes of a sum's terms, on which every bound rests."""

import math

import pytest
import torch

from parity.core.formats import FP16
from parity.numerics.product import Product
from parity.numerics.reference import widen
from parity.verdict.scan import term_sizes


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_only_finite_terms_count_and_a_subnormal_counts_as_the_smallest_normal(device):
    a = torch.tensor([[[-3, 0, math.nan, 2**-20], [4, -math.inf, 1, -0.0]]])
    b = torch.tensor([[[2.0, 0], [5, 1], [-6, math.inf], [2**14, -(2**15)]]])
    product = Product(a.half(), b.half(), FP16).to(device)
    sizes = term_sizes(widen(product), FP16)
    assert sizes.magnitude.tolist() == [[[6 + 1, 2], [8 + 6, 0]]]
    assert sizes.spread.tolist() == [[[math.sqrt(36 + 1), 2], [10, 0]]]
    assert sizes.a_live.tolist() == [[[1, 0, 0, 1], [1, 0, 1, 0]]]
    assert sizes.b_live.tolist() == [[[1, 0], [1, 1], [1, 0], [1, 1]]]

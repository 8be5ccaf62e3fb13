"""sketch.cu against the same sums in PyTorch's ops."""

import math

import numpy as np
import pytest
import torch

from parity.tracing.judging import sketch
from parity.worker.torch_sketch_cuda import kernels

pytestmark = pytest.mark.gpu
VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT,
    "sliced": lambda x: x[:, ::2, 1:],
    "broadcast": lambda x: x[:, :1].expand(x.shape),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1, 1, 2), (3, 131, 70), (1, 33, 777), (2, 4100, 300)])
def test_a_gpu_gives_the_sketch_that_a_cpu_does(dtype, shape):
    assert kernels(dtype, 0)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    special = x.new_tensor([0.0, -0.0, math.nan, math.inf, -math.inf, 1e-40, 1e-7])
    x.view(-1)[2::97][: len(special)] = special[: len(x.view(-1)[2::97])]
    x = x.to(dtype)
    for view in VIEWS.values():
        for tokens in (0, 1000):
            assert_same(*(sketch(view(x.to(d)), False, tokens) for d in ("cpu", "cuda")))


def assert_same(x, y):
    assert (x.largest, x.zeros, x.is_finite) == (y.largest, y.zeros, y.is_finite)
    for a, b in ((x.rows, y.rows), (x.columns, y.columns)):
        assert (a.width, a.hashes, a.tallies) == (b.width, b.hashes, b.tallies)
        np.testing.assert_allclose(a.bins, b.bins, 1e-12, 1e-12 * x.norm)
        np.testing.assert_allclose(a.ends, b.ends, 1e-12, 1e-12 * x.norm)

import pytest
import torch

from parity.core.errors import SetupError
from parity.native import toolchain


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU and a CUDA build of PyTorch")
    if item.get_closest_marker("nvcc"):
        try:
            toolchain.nvcc()
        except SetupError:
            pytest.skip("needs nvcc")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param

"""A kernel under pytest, with no tolerance to choose: `pytest examples/test_kernel.py`.

Put your own kernel in the place of `linear`.
"""

import pytest
import torch

import parity

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DEPTH = 64  # values of k in one step of the kernel's main loop


def linear(x, weight, bias):
    """x @ weight + bias, summed in fp32 and rounded once."""
    total = bias.float().repeat(len(x), 1)
    for k in range(0, len(weight), DEPTH):
        total += x[:, k : k + DEPTH].float() @ weight[k : k + DEPTH].float()
    return total.to(x.dtype)


def operands(m, n, k, dtype):
    torch.manual_seed(0)
    return [torch.randn(shape).to(DEVICE, dtype) for shape in ((m, k), (k, n), (n,))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(64, 64, 64), (33, 129, 1000), (16, 16, 4097)])
def test_linear(m, n, k, dtype):
    x, weight, bias = operands(m, n, k, dtype)
    parity.assert_matmul(linear(x, weight, bias), x, weight, addend=bias)


def test_a_loop_that_forgets_its_last_step_is_caught():
    x, weight, bias = operands(16, 16, 4097, torch.bfloat16)
    whole_steps = len(weight) // DEPTH * DEPTH
    result = linear(x[:, :whole_steps], weight[:whole_steps], bias)
    with pytest.raises(AssertionError, match="is wrong"):
        parity.assert_matmul(result, x, weight, addend=bias)

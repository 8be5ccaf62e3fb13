"""The functions that may follow a product, in fp64."""

import math
from collections.abc import Callable

import torch


def _gelu(x: torch.Tensor) -> torch.Tensor:
    # Written with erfc, which does not cancel for negative x as 1 + erf does.
    return x * (torch.special.erfc(x * -math.sqrt(0.5)) / 2)  # type: ignore[no-any-return]


def _gelu_tanh(x: torch.Tensor) -> torch.Tensor:
    # (1 + tanh(y)) / 2 is the sigmoid of 2y, which does not cancel either.
    return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))


_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "": lambda x: x,
    "relu": torch.relu,
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
}


def activate(name: str, values: torch.Tensor) -> torch.Tensor:
    """NaN stays NaN. GELU of minus infinity is NaN too, as it is in the frameworks."""
    return _FUNCTIONS[name](values)

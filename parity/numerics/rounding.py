"""From fp64 to a format in one step. PyTorch's own conversions round twice on a CPU."""

import torch

from parity.core.formats import Format
from parity.numerics.passes import run_pass
from parity.numerics.tensors import torch_dtype


def round_once(values: torch.Tensor, format: Format) -> torch.Tensor:
    """To nearest with ties to even. Past its range e4m3 gives NaN, and an integer saturates."""
    values = values.double().contiguous()
    rounded = torch.empty_like(values, dtype=torch_dtype(format))
    run_pass("round", rounded, values, rounded)
    return rounded


def quantise(values: torch.Tensor, scale: float, format: Format) -> torch.Tensor:
    """To FP8. What lies past its range saturates, as in the hardware's conversion."""
    return round_once((values.double() / scale).clamp_(-format.largest, format.largest), format)

"""Healthy convolutions that do not add their products one by one, as cuDNN may choose."""

import itertools
from random import Random

import torch
import torch.nn.functional as F

from parity.core.formats import BF16, FP16, FP32
from parity.numerics.operands import make_operands
from parity.ops import parse_case, to_product
from trials.data import Trial

FAMILIES = ("normal", "normal", "uniform", "positive", "outliers", "integers")


def by_fft(x, weight):
    sides = [1 << (side - 1).bit_length() for side in x.shape[2:]]
    spectra = torch.fft.rfft2(x, sides), torch.fft.rfft2(weight, sides).conj()
    whole = torch.fft.irfft2(torch.einsum("nchw,fchw->nfhw", *spectra), sides)
    return whole[..., : x.shape[2] - 2, : x.shape[3] - 2]


def by_winograd(x, weight):
    """Tiles of 4x4 outputs, by interpolation at 0, 1, -1, 2, -2 and infinity."""

    def powers(count):
        finite = torch.linalg.vander(torch.tensor([0.0, 1, -1, 2, -2]).double(), N=count)
        return torch.cat([finite, torch.eye(count)[-1:]])

    back, of_weight, of_x = (m.float() for m in (powers(4).T, powers(3), powers(6).inverse().T))
    height, width = x.shape[2] - 2, x.shape[3] - 2
    tiles = F.pad(x, (0, -width % 4, 0, -height % 4)).unfold(2, 6, 4).unfold(3, 6, 4)
    transformed = of_x @ tiles @ of_x.T, of_weight @ weight @ of_weight.T
    out = back @ torch.einsum("nchwij,fcij->nfhwij", *transformed) @ back.T
    return out.transpose(3, 4).flatten(4).flatten(2, 3)[..., :height, :width]


def transformed_trial(number):
    random = Random(f"transformed {number}")
    channels, filters = random.choice([1, 3, 31, 128]), random.choice([1, 8, 32])
    height, width = (random.choice([3, 4, 9, 20]) for _ in range(2))
    padding, dtype = random.choice([0, 1, 1, 3]), random.choice([FP32, FP16, BF16])
    case = parse_case(
        f"conv/2x{channels}x{height}x{width}/{dtype}/nn/weight={filters}x{channels}x3x3"
    )
    case = case.changed(padding=(padding,) * 2, inputs=random.choice(FAMILIES))
    operands, convolve = make_operands(case, number, "cpu"), random.choice([by_fft, by_winograd])
    result = convolve(F.pad(operands["a"].float(), (padding,) * 4), operands["b"].float())
    product = to_product(case, operands)
    result = result.to(operands["a"].dtype).reshape(product.shape)
    return Trial(case.name, convolve.__name__, product, result)


def tiled_trial(number):
    """An input's gradient, to which each tile of the output's gradient adds its part in 16 bits."""
    random = Random(f"tiled {number}")
    channels, filters = random.choice([1, 3, 32]), random.choice([8, 32, 64])
    height, width, side = random.choice([23, 36, 70]), random.choice([5, 40]), random.choice([3, 5])
    dtype, tile = random.choice([FP16, BF16]), random.choice([16, 32])
    case = parse_case(
        f"conv/2x{channels}x{height}x{width}/{dtype}/nn"
        f"/weight={filters}x{channels}x{side}x{side}/padding=2/grad=a"
    ).changed(inputs=random.choice(FAMILIES))
    operands = make_operands(case, number, "cpu")
    g, weight, total = operands["g"].double(), operands["b"].double(), 0
    for row, column in itertools.product(*(range(0, size, tile) for size in g.shape[2:])):
        inside = torch.zeros(g.shape[2:])
        inside[row : row + tile, column : column + tile] = 1
        total = total + F.conv_transpose2d(g * inside, weight, padding=2).to(operands["g"].dtype)
    product = to_product(case, operands)
    return Trial(case.name, "tiles", product, total.reshape(product.shape))

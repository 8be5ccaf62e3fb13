"""A convolution, or one of its gradients, as a product of its weight and its patches (im2col)."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from parity.core.errors import InputError
from parity.numerics.operands import Operands
from parity.numerics.product import Product
from parity.ops.conv.case import Conv, Window


def lower(case: Conv, operands: Operands) -> Product:
    has_taps = math.prod(case.kernel) > 1 and case.grad != "c"
    has_seams = has_taps and case.grad == "a"
    return replace(_product(case, operands), is_convolution=has_taps, has_seams=has_seams)


def _product(case: Conv, operands: Operands) -> Product:
    samples, groups, m, n, k = *case.batch, case.m, case.n, case.k
    if case.operands and case.multiplies_zeros and not operands[case.factors[0]].isfinite().all():
        raise InputError("NaN or infinity times a padding zero has no one right answer")
    if case.grad == "c":
        g = operands["g"].transpose(0, 1).reshape(groups * m, samples * n)
        return Product(g.new_ones(1, 1, samples * n), g.T[None], case.dtype)
    if case.grad == "a":
        return _input_gradient(case, operands["b"], operands["g"])

    ends = [window.padding for window in reversed(case.windows) for _ in range(2)]
    patches = _patches(torch.nn.functional.pad(operands["a"], ends), case.windows)
    if case.grad == "b":  # it sums over the samples too, which therefore join the positions
        g = operands["g"].transpose(0, 1).reshape(groups, m, samples * n)
        patches = patches.movedim(0, 1 + len(case.kernel)).reshape(groups, k, samples * n)
        return Product(g, patches.mT, case.dtype)
    weight = _for_each_sample(operands["b"].reshape(groups, m, k), samples)
    bias = _for_each_sample(operands["c"].reshape(groups, m, 1), samples) if case.bias else None
    patches = patches.reshape(samples * groups, k, n)
    return Product(weight, patches, case.dtype, None if bias is None else bias.expand(-1, -1, n))


def _input_gradient(case: Conv, weight: torch.Tensor, g: torch.Tensor) -> Product:
    """A convolution of `g`, spread out by the stride, with the flipped kernel.

    K runs over the filters of one tap after another. Libraries that make one product for each tap,
    and add those up (col2im), then split K into runs, which a verdict can name.
    """
    samples, groups, channels = *case.batch, case.weight[1]
    axes = list(zip(case.windows, case.input[2:], g.shape[2:], strict=True))
    spread = g.new_zeros(*g.shape[:2], *(size + 2 * w.padding + w.span - 1 for w, size, _ in axes))
    places = (slice(w.span - 1, w.span + (count - 1) * w.stride, w.stride) for w, _, count in axes)
    whole = slice(None), slice(None)
    spread[(*whole, *places)] = g
    unpadded = spread[(*whole, *(slice(w.padding, -w.padding or None) for w in case.windows))]
    patches = _patches(unpadded, [window._replace(stride=1) for window in case.windows])

    rank, k = len(axes), case.m * math.prod(case.kernel)
    patches = patches.unflatten(1, (groups, case.m)).movedim(2, 2 + rank)
    patches = patches.flip(list(range(2, 2 + rank)))
    patches = patches.reshape(samples * groups, k, math.prod(case.input[2:]))
    filters = weight.unflatten(0, (groups, case.m)).movedim(1, -1).reshape(groups, channels, k)
    return Product(_for_each_sample(filters, samples), patches, case.dtype)


def _patches(padded: torch.Tensor, windows: Sequence[Window]) -> torch.Tensor:
    """A view: samples x channels x the taps of each axis x the positions of each axis."""
    for axis, window in enumerate(windows, 2):
        padded = padded.unfold(axis, window.span, window.stride)[..., :: window.dilation]
    rank = len(windows)
    return padded.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))


def _for_each_sample(matrices: torch.Tensor, samples: int) -> torch.Tensor:
    return matrices.expand(samples, -1, -1, -1).flatten(0, 1)

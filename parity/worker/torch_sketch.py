"""Sketches and hashes a tensor on its own device, and never waits for a GPU.

tracing/sketch.py explains the numbers, and unpacks them.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from .probes import (
    ELEMENT_BASE,
    HASHED_NAN,
    LARGEST,
    LINE_BASE,
    TALLIES,
    bin_widths,
    powers,
    probes,
    signs,
)
from .torch_sketch_cuda import kernels, launch_sketch

_BLOCK = 2**18  # elements that are widened to fp64 at once; on a CPU they stay in its cache
_GPU_BLOCK = 2**26
_NATIVE = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


class _Tables(NamedTuple):
    probes: torch.Tensor
    signs: torch.Tensor
    elements: torch.Tensor
    lines: torch.Tensor


@lru_cache(maxsize=32)
def _tables(size: int, device: torch.device) -> _Tables:
    weights = (powers(base, size).view(np.int64) for base in (ELEMENT_BASE, LINE_BASE))
    return _Tables(
        *(torch.from_numpy(x).to(device) for x in (probes(size), signs(0, size), *weights))
    )


def packed_sketch(stack: torch.Tensor, tokens: int = 0) -> torch.Tensor:
    """Of a batch of matrices, as 64-bit words: the rows, the columns, the largest and a count."""
    batch, height, length = stack.shape
    tables = _tables(1 << max((batch or 1) * max(height, length), 2**12).bit_length(), stack.device)
    if stack.is_cuda and stack.numel() and not stack.is_neg():
        stack = _native(stack)
        if module := kernels(stack.dtype, stack.get_device()):
            return launch_sketch(module, stack, tables, tokens)
    return _with_ops(stack, tables, bin_widths(stack.shape, tokens))


def _native(given: torch.Tensor) -> torch.Tensor:
    if given.dtype in _NATIVE:
        return given
    return given.float() if given.element_size() < 4 else given.double()


def _with_ops(stack: torch.Tensor, tables: _Tables, widths: list[int]) -> torch.Tensor:
    is_by_columns = 0 < stack.stride(1) < stack.stride(2)
    stack = stack.mT if is_by_columns else stack
    batch, height, length = stack.shape
    step = max((_GPU_BLOCK if stack.is_cuda else _BLOCK) // max(batch * length, 1), 1)
    rows, largest = [], []
    columns: list[torch.Tensor] = []
    for start in range(0, max(height, 1), step):
        across, down, size = _block(_native(stack[:, start : start + step]), start, tables)
        rows.append(across)
        columns = [x + y for x, y in zip(columns, down)] if columns else down  # noqa: B905
        largest.append(size)
    *lines, nonzero = rows[0] if len(rows) == 1 else [torch.cat(x, 1) for x in zip(*rows)]  # noqa: B905
    sides = (columns, lines) if is_by_columns else (lines, columns)
    first, second = (_binned(tables, widths[axis], *sides[axis]) for axis in (0, 1))
    totals = torch.stack([torch.stack(largest).amax().double(), nonzero.sum(dtype=torch.float64)])
    return torch.cat([x.view(torch.int64).flatten() for x in (*first, *second, totals)])


def _block(
    given: torch.Tensor, start: int, tables: _Tables
) -> tuple[list[torch.Tensor], list[torch.Tensor], torch.Tensor]:
    """The sums, hashes and tallies of some rows, their share of the columns', and the largest."""
    length, here = given.shape[2], slice(start, start + given.shape[1])
    if given.is_cuda or not given.sum().isfinite():
        finite = given.nan_to_num(0, 0, 0)
        kinds = (given - finite).nan_to_num_(*TALLIES)
        tallies = [kinds.sum(axis, dtype=torch.float32) for axis in (2, 1)]
        hashed = given if given.dtype == torch.float64 else given.float()
        hashed = hashed.nan_to_num(HASHED_NAN, math.inf, -math.inf)
    else:
        finite = hashed = given
        tallies = [given.new_zeros(len(given), n, dtype=torch.float32) for n in given.shape[1:]]
    if given.dtype == torch.float64:
        # A product modulo 2^64 carries only upwards, so the sign and the exponent are copied down.
        bits = (hashed.view(torch.int64) >> 32).add_(hashed.view(torch.int64))
        finite = finite.clamp(-LARGEST, LARGEST)
    else:
        bits = hashed.float().view(torch.int32)
    hashes = (bits * tables.elements[:length]).sum(2), (bits * tables.elements[here, None]).sum(1)
    largest = finite.abs().amax() if finite.numel() else finite.sum()
    nonzero = finite.bool().sum(2, dtype=torch.float32)
    wide = finite.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    sums = wide @ tables.probes[:length], wide.mT @ tables.probes[here]
    wide.square_()
    rows, columns = (torch.cat([sums[i], wide.sum(2 - i)[..., None]], 2) for i in (0, 1))
    return [rows, hashes[0], tallies[0], nonzero], [columns, hashes[1], tallies[1]], largest


def _binned(
    tables: _Tables, width: int, sums: torch.Tensor, hashes: torch.Tensor, tallies: torch.Tensor
) -> list[torch.Tensor]:
    """The first and last lines, and then each bin's sums, hash and tally."""
    sums, count = sums.flatten(0, 1), hashes.numel()
    parts = [sums, hashes.flatten() * tables.lines[:count], tallies.flatten().long()]
    if width > 1:
        parts[0] = sums * tables.signs[:count]
        if spare := -count % width:
            parts = [torch.cat([x, x.new_zeros(spare, *x.shape[1:])]) for x in parts]
        parts = [x.unflatten(0, (-1, width)).sum(1) for x in parts]
    return [sums[:1], sums[-1:], *parts]

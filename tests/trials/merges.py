"""Slices of K merged in 16 bits, as libraries do by default. None may be called `wrong`."""

import math
from random import Random

import torch

from parity.core.plan import Plan
from parity.kernel import twin
from trials.data import INPUTS, Trial, draw_epilogue, draw_k, make_product
from trials.faults import NARROW_OUTPUTS
from trials.healthy import draw_arch, finish, split

CUTS = ("one width", "dealt", "balanced", "addend first")


def merge_trial(number, cut=None, sides=(1, 2, 8, 16, 16, 33, 64)):
    """The kinds of data take turns. No replay gives the cuts `uneven` and `atomic`."""
    random = Random(f"merge {number}")
    slices, mode = (
        round(2 ** random.uniform(1, math.log2(300))),
        random.choice(["narrow", "serial"]),
    )
    m, n, k = random.choice(sides), random.choice(sides), draw_k(random, 16 * slices, 32_768)
    cut = cut or random.choice(CUTS)
    epilogue = draw_epilogue(random, m, n) if cut == "addend first" or random.random() < 0.2 else {}
    formats, inputs = random.choice(NARROW_OUTPUTS), INPUTS[number % len(INPUTS)]
    name, product = make_product(random, (1, m, n, k), formats, inputs, **epilogue)
    if cut in ("one width", "dealt"):
        plan = split(k, slices, merge=mode) if cut == "one width" else Plan(32, mode, dealt=slices)
        result = twin.gemm(product, plan, draw_arch(random, product.dtype).tensor_core)
    elif cut == "addend first":
        mode, result = "serial", in_place(product, slices)
    elif cut == "atomic":
        parts = random.sample(list(slice_sums(product, slices)), slices)
        mode, result = "serial", merged(product, [part.to(product.a.dtype) for part in parts])
    else:
        ends = slices if cut == "balanced" else sorted(random.sample(range(1, k), slices - 1))
        result = merged(product, slice_sums(product, ends), mode)
    return Trial(f"{name}, {slices} slices, {mode}", cut, product, result)


def slice_sums(product, ends):
    a, b = product.a.float().tensor_split(ends, 2), product.b.float().tensor_split(ends, 1)
    return map(torch.bmm, a, b)


def merged(product, parts, mode="serial"):
    total, narrow = 0, product.a.dtype
    for part in parts:
        total = (
            total + part.to(narrow).float()
            if mode == "narrow"
            else (total + part.float()).to(narrow)
        )
    return finish(product, total.float())


def in_place(product, slices):
    """Each slice is scaled and added to the output, which starts as the addend."""
    total = product.c.float() * product.beta if product.beta else torch.zeros(product.shape)
    for part in slice_sums(product, slices):
        total = (total.float() + product.alpha * part).to(product.a.dtype)
    return total

"""Results that kept full precision. Any verdict but `exact` or `rounding` is a false alarm."""

import ctypes
import functools
from dataclasses import replace
from pathlib import Path
from random import Random

import torch

from parity.core.arch import ARCHS
from parity.core.choices import FAMILIES
from parity.core.plan import Plan
from parity.kernel import twin
from parity.native.build import load
from parity.numerics.tensors import torch_dtype
from trials.data import FORMATS, INPUTS, Trial, draw_epilogue, draw_k, make_product

ORDERS = ("rising k", "falling k")
SIDES = (1, 1, 2, 3, 8, 16, 16, 33, 64, 64, 100, 257)
# The most multiply-adds in a trial, by source.
WORK = {"torch": 2**24, "twin": 2**24, "sums": 2**21, "gpu": 2**30}


def healthy_trial(number, gpu_gemms=None):
    """`gpu_gemms` maps a source's name to a function of a product; these replace the CPU's."""
    random = Random(f"healthy {number}")
    source = "gpu" if gpu_gemms else random.choice(["torch", "twin", "sums", "sums"])
    k, formats = draw_k(random), random.choice(FORMATS)
    sides = [random.choice([1, 1, 1, 1, 3, 40]), random.choice(SIDES), random.choice(SIDES)]
    while sides[0] * k * max(sides[1] * sides[2], 16 * max(sides[1:])) > WORK[source] > 16 * k:
        sides[sides.index(max(sides))] //= 2
    epilogue = draw_epilogue(random, *sides[1:]) if random.random() < 0.3 else {}
    inputs = random.choice(random.choice([FAMILIES, INPUTS]))
    device = "cuda" if gpu_gemms else "cpu"
    name, product = make_product(random, (*sides, k), formats, inputs, device, **epilogue)

    how = ""
    if gpu_gemms:
        source, gemm = random.choice(list(gpu_gemms.items()))
    elif source == "torch":
        gemm = torch_gemm
    elif source == "twin":
        arch, plan = draw_arch(random, formats[0]), split(k, random.choice([1, 1, 2, 7, 64]))
        source, how = f"twin {arch}", f", {plan}"
        gemm = functools.partial(twin.gemm, plan=plan, tensor_core=arch.tensor_core)
    else:
        order, lanes = random.choice(ORDERS), random.choice([1, 1, 1, 2, 8, 32, k])
        fused, truncated = random.random() < 0.5, random.random() < 0.4
        source, how = f"sums, {order}", f", {lanes=} {fused=} {truncated=}"
        gemm = functools.partial(
            simulate, order=order, lanes=lanes, fused=fused, truncated=truncated
        )
    if epilogue and random.random() < 0.4:
        plain = gemm(replace(product, c=None, alpha=1.0))
        return Trial(f"{name}{how}, unfused", source, product, finish(product, plain))
    return Trial(name + how, source, product, gemm(product))


def draw_arch(random, dtype):
    return ARCHS[random.choice(["sm80", "sm90", "sm70"][: 2 + (dtype.name == "fp16")])]


def split(k, slices, **options):
    width = -(-k // (16 * slices)) * 16
    return Plan(width if width < k else 0, **options)


def torch_gemm(product):
    a, b, c = product.a, product.b, product.c
    if product.out_dtype != product.dtype:
        if a.is_cuda:
            return finish(product, torch.bmm(a, b, out_dtype=torch.float32))
        a, b = a.float(), b.float()
    scalars = {"alpha": product.alpha, "beta": product.beta}
    if len(a) > 1:
        return a @ b if c is None else torch.baddbmm(c, a, b, **scalars)
    return (a[0] @ b[0] if c is None else torch.addmm(c[0], a[0], b[0], **scalars))[None]


@functools.cache
def _sums():
    return load("test-sums", [Path(__file__).with_name("sums.cpp")]).sums


def simulate(product, order="rising k", lanes=1, fused=True, truncated=False):
    wide = torch_dtype(product.arithmetic.accumulator)
    a, b = product.a.to(wide).contiguous(), product.b.mT.to(wide).contiguous()
    out = torch.empty(product.shape, dtype=wide)
    for tensors in zip(a, b, out, strict=True):
        pointers = (ctypes.c_void_p(each.data_ptr()) for each in tensors)
        sizes = wide.itemsize, *product.shape[1:], product.k
        _sums()(*pointers, *sizes, ORDERS.index(order), lanes, fused, truncated)
    return finish(product, out)


def finish(product, sums):
    """Scales and adds in the format of the sums."""
    sums = sums * product.alpha
    if product.c is not None and product.beta:
        sums = sums + product.c.to(sums.dtype) * product.beta
    return sums.to(torch_dtype(product.out_dtype))

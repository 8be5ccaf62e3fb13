"""Products whose result is what is left when large terms cancel, as when a solution is checked."""

import math
from dataclasses import replace
from random import Random

import torch

from parity.kernel import twin
from parity.numerics.reference import reference
from parity.numerics.tensors import torch_dtype
from trials.data import FORMATS, Trial, along_k, draw_k, make_product, stencil
from trials.faults import gemm
from trials.gross import EDITS, GROSS, typical
from trials.healthy import ORDERS, draw_arch, finish, simulate, split

SIDES = (16, 16, 24, 32, 64)
# A fault counts if it is also this many times the healthy result's own error.
PAST_HEALTHY = 10


def orthogonal_to(a, b):
    basis = torch.linalg.qr(a.mT).Q
    return b - basis @ (basis.mT @ b)


def least_squares(a, b):
    degrees = torch.arange(a.shape[1]).to(a)[:, None]
    polynomials = (degrees * (2 * along_k(a) - 1).acos()).cos()
    return polynomials, orthogonal_to(polynomials, b), None


def orthonormal(a, b):
    basis = torch.linalg.qr(torch.cat([a.mT, b], 2)).Q
    identity = torch.eye(a.shape[1], b.shape[2]).to(a)[None]
    return basis[..., : a.shape[1]].mT, basis[..., : b.shape[2]], -identity


# Each takes a pair of normal operands, and gives A, B and the addend.
RESIDUALS = {
    "centred row sums": lambda a, b: (a - a.mean(2, keepdim=True), torch.ones_like(b), None),
    "null space": lambda a, b: (a, orthogonal_to(a, b), None),
    "least squares": least_squares,
    "smooth field": lambda a, b: (stencil(a), (b[:, :1] + 9 * along_k(a).mT).sin(), None),
    "solved system": lambda a, b: (a, b, -a @ b),
    "orthonormal": orthonormal,
}


def residual_product(number, device="cpu"):
    random, kind = Random(f"residual {number}"), list(RESIDUALS)[number % len(RESIDUALS)]
    shape = 1, random.choice(SIDES), random.choice(SIDES), draw_k(random, 128, 16_384)
    return residual_of(random, kind, shape, random.choice(FORMATS[1:]), device)


def residual_of(random, kind, shape, formats, device="cpu"):
    dtype, out_dtype = formats
    _, wide = make_product(random, shape, FORMATS[0], device=device)
    a, b, c = RESIDUALS[kind](wide.a, wide.b)
    a, b = (each.to(torch_dtype(dtype)).contiguous() for each in (a, b))
    c = None if c is None else c.to(torch_dtype(out_dtype))
    name = f"{'x'.join(map(str, shape[1:]))}/{dtype}->{out_dtype} as {kind}"
    return name, replace(wide, a=a, b=b, c=c, beta=1.0, out_dtype=out_dtype)


def healthy_residual(number):
    random = Random(f"healthy residual {number}")
    name, product = residual_product(number)
    source = random.choice(["library", "library", "twin", "twin", "unfused", *ORDERS])
    if source == "twin" and product.dtype.size == 2:
        plan, arch = split(product.k, random.choice([2, 7, 64])), draw_arch(random, product.dtype)
        return Trial(f"{name}, {plan}", source, product, twin.gemm(product, plan, arch.tensor_core))
    if source in ("library", "twin"):
        return Trial(name, "library", product, gemm(random, product))
    if source == "unfused":
        return Trial(name, source, product, finish(product, gemm(random, replace(product, c=None))))
    how = {"lanes": random.choice([1, 1, 8, product.k]), "truncated": random.random() < 0.4}
    return Trial(f"{name}, {how}", source, product, simulate(product, source, **how))


def faulty_residual(number):
    random = Random(f"faulty residual {number}")
    name, product = residual_product(number)
    healthy, fault = gemm(random, product)[0], random.choice(list(EDITS))
    result = EDITS[fault](random, product, healthy.double()).to(healthy.dtype)
    truth = reference(product)[0].double()
    own, moved = ((each - truth).abs().nan_to_num(math.inf).max() for each in (healthy, result))
    if moved <= max(GROSS * typical(truth), PAST_HEALTHY * own):
        return None
    return Trial(name, fault, product, result[None])

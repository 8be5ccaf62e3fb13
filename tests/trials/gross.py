"""Gross faults on every kind of data. None may pass, unless a named loss gives that very result."""

import math
from dataclasses import replace
from random import Random

import torch

from parity.core.arch import ARCHS
from parity.core.formats import BF16, FP16, FP32
from parity.core.plan import Plan
from parity.kernel import twin
from parity.numerics.product import Product
from parity.numerics.tensors import torch_dtype
from trials.data import FORMATS, INPUTS, Trial, draw_k, make_product
from trials.faults import gemm
from trials.healthy import torch_gemm

SIDES = (16, 24, 32, 64, 100)
# A fault is gross if it moves some element by this share of the output's root mean square.
GROSS = 0.05


def tile(random, out):
    side = random.choice([8, 16])
    row, column = (random.randrange(size // side) * side for size in out.shape)
    return slice(row, row + side), slice(column, column + side)


def noise(random, out):
    return torch.randn(out.shape, generator=torch.Generator().manual_seed(random.getrandbits(30)))


def typical(out):
    return out[out.isfinite()].double().square().mean().sqrt().item()


def run_of_k(random, product):
    width = min(random.choice([8, 32, 64, product.k // 8, product.k // 2]), product.k // 2)
    start = random.choice([0, product.k - width, random.randrange(product.k // width) * width])
    a, b = product.a[0, :, start : start + width], product.b[0, start : start + width]
    return a.double() @ b.double()


def put(out, where, values):
    out = out.clone()
    out[where] = values[where] if torch.is_tensor(values) else values
    return out


def swapped(random, out, axis):
    order = list(range(out.shape[axis]))
    i, j = random.sample(order, 2)
    order[i], order[j] = j, i
    return out.index_select(axis, torch.tensor(order))


def cut_to_bits(values, bits):
    fraction, exponent = torch.frexp(values[0].double())
    return torch.ldexp((fraction * 2**bits).round(), exponent - bits)


# Each takes a Random, the product, and a healthy result as one fp64 matrix.
EDITS = {
    "zeroed tile": lambda r, p, out: put(out, tile(r, out), 0),
    "zeroed edge": lambda r, p, out: put(out, r.choice([-1, (..., -1)]), 0),
    "nothing written": lambda r, p, out: torch.zeros_like(out),
    "stale tile": lambda r, p, out: put(out, tile(r, out), noise(r, out).double() * typical(out)),
    "misplaced tile": lambda r, p, out: put(out, tile(r, out), out.roll((8, 8), (0, 1))),
    "NaN tile": lambda r, p, out: put(out, tile(r, out), r.choice([math.nan, math.inf])),
    "one element": lambda r, p, out: put(out, (r.randrange(16), 3), out + typical(out) / 2),
    "transposed": lambda r, p, out: out.T.reshape(out.shape),
    "shifted": lambda r, p, out: out.roll(1, r.randrange(2)),
    "swapped lines": lambda r, p, out: swapped(r, out, r.randrange(2)),
    "negated": lambda r, p, out: -out,
    "scaled": lambda r, p, out: out * r.choice([0.5, 0.9, 0.95, 1.1, 2]),
    "relative noise": lambda r, p, out: out * (1 + r.choice([0.03, 0.1]) * noise(r, out)),
    "added noise": lambda r, p, out: out + r.choice([0.03, 0.1]) * typical(out) * noise(r, out),
    "lost run of k": lambda r, p, out: out - run_of_k(r, p),
    "repeated run of k": lambda r, p, out: out + run_of_k(r, p),
    "run lost in a tile": lambda r, p, out: put(out, tile(r, out), out - run_of_k(r, p)),
    "B off by one k": lambda r, p, out: p.a[0].double() @ p.b[0].roll(1, 0).double(),
    "4-bit operands": lambda r, p, out: cut_to_bits(p.a, 4) @ cut_to_bits(p.b, 4),
}


def planted(fault, product, seed=0):
    """A healthy result of this product, from a tensor core if it has 16 bits, with this fault."""
    tensor_core = ARCHS["sm90"].tensor_core
    healthy = (
        twin.gemm(product, Plan(), tensor_core) if product.dtype.size == 2 else torch_gemm(product)
    )
    return EDITS[fault](Random(seed), product, healthy[0].double()).to(healthy.dtype)[None]


def draw_product(random, inputs, recorded, least_k=32, sides=SIDES):
    """`recorded` maps more kinds of data to pairs of matrices, of which a part is taken."""
    m, k = random.choice(sides), draw_k(random, least_k, 16_384)
    n = random.choice([m, random.choice(sides)])
    formats = random.choice([*FORMATS, (FP32, FP32), (FP16, FP16), (BF16, BF16), (BF16, BF16)])
    if inputs not in recorded:
        return make_product(random, (1, m, n, k), formats, inputs)
    a, b = (each.to(torch_dtype(formats[0])) for each in recorded[inputs])
    row, column = random.randint(0, max(len(a) - m, 0)), random.randint(0, max(b.shape[1] - n, 0))
    product = Product(a[None, row : row + m], b[None, :, column : column + n], formats[1])
    return f"{m}x{n}x{product.k}/{formats[0]}->{formats[1]} from {inputs}", product


def gross_trial(number, recorded=()):
    """The kinds of data take turns. A fault that turns out not to be gross is drawn again."""
    random, kinds = Random(f"gross {number}"), [*INPUTS, *recorded]
    while True:
        name, product = draw_product(random, kinds[number % len(kinds)], recorded)
        healthy, fault = gemm(random, product)[0], random.choice(list(EDITS))
        result = EDITS[fault](random, product, healthy.double()).to(healthy.dtype)
        moved = (result.double() - healthy.double())[healthy.isfinite()].abs()
        if not (moved <= GROSS * typical(healthy)).all():
            return Trial(name, fault, product, result[None])


def lost_term_trial(number, recorded=()):
    """Every sum lacks the terms of one k, whose root mean square is at least the usual one."""
    random, kinds = Random(f"lost term {number}"), [*INPUTS, *recorded]
    inputs = kinds[number % len(kinds)]
    name, product = draw_product(random, inputs, recorded, 2, (1, 2, 3, 8, 16, 16, 64))
    a, b = (each[0].double().nan_to_num(0, 0, 0) for each in (product.a, product.b))
    sizes = (a / a.abs().max()).square().mean(0) * (b / b.abs().max()).square().mean(1)
    large = (sizes >= sizes.mean() * (1 - 1e-9)).nonzero().flatten().tolist() or [0]
    k, without = random.choice(large), product.a.clone()
    without[:, :, k] = 0
    result = gemm(random, replace(product, a=without))
    return Trial(f"{name} without k = {k}", "lost term", product, result)

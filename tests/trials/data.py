"""Random products: the input families, and the structured data that users really have."""

import math
from dataclasses import dataclass, replace

import torch

from parity.core.case import FAMILIES, Case
from parity.core.formats import BF16, FP16, FP32, FP64
from parity.numerics.operands import make_operands, to_product
from parity.numerics.product import Product
from parity.verdict.decision import judge

FORMATS = [(FP64, FP64), (FP32, FP32), (FP16, FP16), (BF16, BF16), (FP16, FP32), (BF16, FP32)]


def ramp(x):
    return torch.arange(x.numel(), dtype=x.dtype, device=x.device).view(x.shape) / x.numel()


# Each reshapes a pair of normal operands.
STRUCTURES = {
    "ones": lambda a, b: (torch.ones_like(a), torch.ones_like(b)),
    "constants": lambda a, b: (torch.full_like(a, 0.1), torch.full_like(b, -0.3)),
    "row sums": lambda a, b: (a, torch.ones_like(b)),
    "arange": lambda a, b: (ramp(a), ramp(b)),
    "centred arange": lambda a, b: (ramp(a) - 0.5, ramp(b) - 0.5),
    "relu": lambda a, b: (a.relu(), b / 50),
    "sparse": lambda a, b: ((a - 2).relu(), b * (b.abs() > 1)),
    "softmax": lambda a, b: ((3 * a).softmax(2), b),
    "rank one": lambda a, b: (a[:, :, :1] * a[:, :1], b[:, :, :1] * b[:, :1]),
    "duplicate rows": lambda a, b: (a[:, :1].expand_as(a), b),
    "all alike": lambda a, b: (a[:, :1].expand_as(a), b[:, :, :1].expand_as(b)),
    "one mean": lambda a, b: (a + 3, b),
    "two means": lambda a, b: (a + 0.3, b - 0.1),
    "gram": lambda a, b: (a, a.mT[:, :, torch.arange(b.shape[2]) % a.shape[1]]),
    "signs": lambda a, b: (a.sign() * 0.1, b.sign() * 0.7),
    "waves": lambda a, b: ((ramp(a) * a.numel() * 0.01).sin(), (ramp(b) * 50).cos()),
    "scaled lines": lambda a, b: (a * (2 * a[:, :, :1]).exp() / 99, b * b[:, :1].exp()),
}
INPUTS = (*FAMILIES, *STRUCTURES)


@dataclass(frozen=True)
class Trial:
    name: str
    source: str
    product: Product
    result: torch.Tensor

    def judge(self, device="cpu"):
        a, b, c = self.product.a, self.product.b, self.product.c
        moved = replace(self.product, a=a.to(device), b=b.to(device))
        moved = moved if c is None else replace(moved, c=c.to(device))
        return judge(moved, [self.result.to(device)])[0]


def draw_k(random, least=1, most=65_536):
    """Even in the logarithm, and often a power of two."""
    exponent = random.uniform(math.log2(least), math.log2(most))
    return max(least, round(2 ** (round(exponent) if random.random() < 0.3 else exponent)))


def draw_epilogue(random, m, n):
    alpha, beta = random.choice([(1.0, 1.0), (1.0, 1.0), (0.1, 0.3), (-1.7, 1.0), (0.5, 0.0)])
    return {"addend": random.choice([(n,), (m, n)]), "alpha": alpha, "beta": beta}


def make_product(random, shape, formats, inputs="normal", device="cpu", **epilogue):
    """A name and a product. `shape` is batch, M, N and K."""
    batch, *sizes = shape
    options = {"op": "addmm" if epilogue else "matmul", "layout": random.choice(["nn", "nt", "tn"])}
    if batch > 1:
        options |= {
            "op": "baddbmm" if epilogue else "bmm",
            "a_batch": (batch,),
            "b_batch": (batch,),
        }
    family = inputs if inputs in FAMILIES else "normal"
    case, seed = Case(*sizes, *formats, inputs=family, **options, **epilogue), random.randrange(999)
    product = to_product(case, make_operands(case, seed, device))
    a, b = product.a, product.b
    if inputs in STRUCTURES:
        a, b = (each.to(a.dtype) for each in STRUCTURES[inputs](a.double(), b.double()))
    a, b = (
        each.mT.contiguous().mT if order == "t" else each.contiguous()
        for each, order in zip((a, b), case.layout, strict=True)
    )
    note = f" as {inputs}" if inputs in STRUCTURES else ""
    return f"{case.name} seed {seed}{note}", replace(product, a=a, b=b)

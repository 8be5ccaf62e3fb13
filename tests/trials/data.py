"""Random products: the input families, and the structured data that users really have."""

import math
from dataclasses import dataclass, replace

import torch

from parity.core.choices import FAMILIES
from parity.core.formats import BF16, FP16, FP32, FP64
from parity.numerics.operands import make_operands
from parity.numerics.product import Product
from parity.ops import to_product
from parity.ops.matmul.case import Matmul
from parity.verdict.decision import judge

FORMATS = [(FP64, FP64), (FP32, FP32), (FP16, FP16), (BF16, BF16), (FP16, FP32), (BF16, FP32)]


def ramp(x):
    return torch.arange(x.numel(), dtype=x.dtype, device=x.device).view(x.shape) / x.numel()


def along_k(a):
    """From 0 to nearly 1 along each row."""
    return ramp(a[:1, :1])


def stencil(a):
    """Second differences."""
    offsets = torch.arange(a.shape[2], device=a.device) - torch.arange(a.shape[1]).to(a)[:, None]
    return ((offsets == 0).double() - 2.0 * (offsets == 1) + (offsets == 2)).expand_as(a)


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
    "one hot": lambda a, b: (a == a.amax(2, keepdim=True), b),
    "attention sink": lambda a, b: ((a + 14 * (along_k(a) == 0)).softmax(2), b),
    "causal": lambda a, b: (a.masked_fill(along_k(a) > ramp(a), -math.inf).softmax(2), b),
    "stencil": lambda a, b: (stencil(a), (along_k(a).mT * (60 + 9 * b[:, :1])).sin()),
    "both rectified": lambda a, b: (a.relu(), b.relu()),
    "lognormal": lambda a, b: (a.exp() / 8, b.exp() / 8),
    "heavy tails": lambda a, b: (a**3 / 8, b**3 / 8),
    "pixels": lambda a, b: ((120 + 50 * a).round().clamp(0, 255), b / 50),
    "binary": lambda a, b: (a > 0, b > 0.5),
    "decaying": lambda a, b: (a * (-12 * along_k(a)).exp(), b),
    "growing": lambda a, b: (a * (12 * along_k(a) - 12).exp(), b),
    "nearly one": lambda a, b: (1 + a / 50, (1 + b / 50) / 4),
    "padded": lambda a, b: (a * (along_k(a) < 0.3), b),
    "gradients": lambda a, b: (a / 1000, b / 100),
    "mean of rows": lambda a, b: (torch.full_like(a, 1 / max(a.shape[2], 1)), b + 1),
}
INPUTS = (*FAMILIES, *STRUCTURES)


@dataclass(frozen=True)
class Trial:
    name: str
    source: str
    product: Product
    result: torch.Tensor

    def judge(self, device="cpu", probed=False):
        return judge(self.product.to(device), [self.result.to(device)], [probed])[0]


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
    case, seed = (
        Matmul(*sizes, *formats, inputs=family, **options, **epilogue),
        random.randrange(999),
    )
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

"""Slow and obviously right arithmetic in fractions, and values that strain the fast kind."""

import math
from fractions import Fraction

import torch

from parity.numerics.tensors import torch_dtype


def round_once(value, format):
    """To nearest with ties to even, as a Python float."""
    size = abs(value)
    if not size:
        return 0.0
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, format.min_exponent) - format.precision + 1)
    rounded = round(size / step) * step
    return (math.inf if rounded > format.largest else float(rounded)) * (1 if value > 0 else -1)


def exact_element(a, b, c, alpha, beta, format):
    terms = [(alpha, x, y) for x, y in zip(a, b, strict=True)] if alpha else []
    terms += [(beta, c, 1.0)] if beta and c is not None else []
    specials = [term for term in terms if not all(map(math.isfinite, term))]
    if specials:
        signs = ([x / abs(x) if x and math.isfinite(x) else x for x in term] for term in specials)
        return sum(map(math.prod, signs))
    return round_once(sum(math.prod(map(Fraction, term)) for term in terms), format)


def exact_product(product):
    a, b = product.a.tolist(), product.b.mT.tolist()
    c = None if product.c is None else product.c.tolist()
    scalars = product.alpha, product.beta, product.out_dtype
    values = [
        exact_element(row, column, c[i][m][n] if c else None, *scalars)
        for i in range(len(a))
        for m, row in enumerate(a[i])
        for n, column in enumerate(b[i])
    ]
    return as_tensor(values, product.out_dtype).view(product.shape)


def as_tensor(values, format):
    return torch.tensor(values, dtype=torch.float64).to(torch_dtype(format))


def same_bits(x, y):
    """All NaNs are alike."""
    x, y = x.cpu(), y.cpu()
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        return False
    return bool(((x == y) & (x.signbit() == y.signbit()) | x.isnan() & y.isnan()).all())


def awkward(random, shape, format, exponents, specials=0.0):
    """Few significant bits make ties and cancellation common; all bits make long sums."""

    def one():
        if random.random() < specials:
            return random.choice([math.inf, -math.inf, math.nan, 0.0, -0.0, format.largest])
        width = random.choice([1, 1, 2, format.precision])
        significand = Fraction(random.getrandbits(width) | 1 << width - 1, 1 << width - 1)
        value = significand * Fraction(2) ** min(random.choice(exponents), format.max_exponent)
        return round_once(value * random.choice([-1, 1]), format)

    return as_tensor([one() for _ in range(math.prod(shape))], format).view(shape)

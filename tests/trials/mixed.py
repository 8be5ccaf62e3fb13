"""Wide calls of which a part ran in 16 bits. They should be `reduced` wherever that shows."""

from dataclasses import replace
from random import Random

import torch

from parity.numerics.reference import reference
from trials.data import FORMATS, INPUTS, Trial, draw_epilogue, draw_k, make_product
from trials.healthy import finish, torch_gemm


def rounded(values, narrow):
    return values.to(narrow).to(values.dtype)


def narrow_sums(product, narrow):
    a, b = rounded(product.a, narrow), rounded(product.b, narrow)
    return rounded(a @ b, narrow)


def autocast(product, narrow):
    cut = {name: rounded(getattr(product, name), narrow) for name in "abc"}
    return rounded(torch_gemm(replace(product, **cut)), narrow)


def stepwise(product, narrow):
    return rounded(
        finish(replace(product, c=rounded(product.c, narrow)), narrow_sums(product, narrow)), narrow
    )


# By what was narrow. Each takes the product and a 16-bit torch type.
MIXTURES = {
    "result": lambda p, narrow: rounded(torch_gemm(p), narrow),
    "product": lambda p, narrow: finish(p, rounded(p.a @ p.b, narrow)),
    "operands and product": lambda p, narrow: finish(p, narrow_sums(p, narrow)),
    "addend": lambda p, narrow: torch_gemm(replace(p, c=rounded(p.c, narrow))),
    "all at once": autocast,
    "all in steps": stepwise,
}


def mixed_trial(number):
    """None if the loss overflows, or errs by under 30 times what the healthy call does."""
    random = Random(f"mixed {number}")
    shape = 1, random.choice([16, 33, 64]), random.choice([16, 64]), draw_k(random, 8, 4096)
    formats, inputs = random.choice(FORMATS[:2]), INPUTS[number % len(INPUTS)]
    name, product = make_product(
        random, shape, formats, inputs, **draw_epilogue(random, *shape[1:3])
    )
    mixture, narrow = random.choice(list(MIXTURES)), random.choice([torch.bfloat16, torch.float16])
    result, truth = MIXTURES[mixture](product, narrow), reference(product)
    own, lost = ((each - truth).double().norm() for each in (torch_gemm(product), result))
    if not 30 * own < lost < truth.double().norm() / 30:
        return None
    return Trial(f"{name}, {narrow}", mixture, product, result)

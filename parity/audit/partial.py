"""A fixed spread of a case's rows and columns, for a case that is too large for a CPU."""

import math
from dataclasses import dataclass

import numpy as np

from parity.audit import budget
from parity.audit.inputs import operands_of
from parity.backends import Job
from parity.core.case import Case
from parity.core.config import Config
from parity.numerics.operands import make_part
from parity.numerics.product import Product, as_part, spread

_ELEMENTS, _SIDE = 1024, 64


@dataclass(frozen=True, slots=True)
class Partial:
    product: Product
    whole: tuple[int, int, int]
    chosen: list[list[int]]  # matrices, rows and columns

    def index_in_whole(self, flat: int) -> int:
        within = np.unravel_index(flat, self.product.shape)
        place = [indices[i] for indices, i in zip(self.chosen, within, strict=True)]
        return int(np.ravel_multi_index(place, self.whole))


def make_partial(case: Case, config: Config) -> Partial | None:
    """None if even the operands of a spread are past the budget."""
    is_plain = not (case.addend is not None or case.grad or case.operands)
    elements = case.k * _SIDE if is_plain else budget.operand_elements(case)
    if max(elements, math.prod(case.batch)) > max(config.cpu_budget // 4, 2**20):
        return None
    if is_plain:
        whole = math.prod(case.batch), case.m, case.n
        chosen = spread(whole, _ELEMENTS, _SIDE)
        return Partial(make_part(case, config.seed, chosen), whole, chosen)
    if budget.outputs(case) > config.cpu_budget and case.grad:
        return None
    product = Job.of(case, operands_of(case, config, "cpu")).product
    chosen = spread(product.shape, _ELEMENTS, _SIDE)
    return Partial(product.select(as_part(chosen, product)), product.shape, chosen)

"""An order of summation as a tree, and the bits that it gives for any operands."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]  # one number for each output element, in the accumulator's format
Factors = tuple[Values, Values]  # a product that has not been rounded yet


@dataclass(frozen=True, slots=True)
class Tree:
    """Nodes 0 to K - 1 are the products, node K is the addend, and each addition makes the next."""

    k: int
    additions: tuple[tuple[int, int], ...]  # each adds its second node to its first

    def running_sums(self) -> list[list[int]]:
        """The values of k in each accumulator that takes products one at a time."""
        sums: dict[int, list[int]] = {}
        for node, (first, second) in enumerate(self.additions, self.k + 1):
            products = [each for each in (first, second) if each < self.k]
            if products:
                sums[node] = sums.pop(max(first, second), [])
                sums[node] += products
        return list(sums.values())

    def partners(self) -> dict[int, int]:
        """For each product, a term of what it is added to: the addend only if it is alone."""
        members = list(range(self.k + 1))  # one term for each node
        found: dict[int, int] = {}
        for first, second in self.additions:
            found |= {first: members[second], second: members[first]}
            members.append(min(members[first], members[second]))
        return {node: term for node, term in found.items() if node < self.k}

    def usual_stride(self) -> int:
        """From one k to the next in a running sum."""
        strides = Counter(b - a for each in self.running_sums() for a, b in pairwise(each))
        return strides.most_common(1)[0][0] if strides else 1


@dataclass(frozen=True, slots=True)
class Rounding:
    """What a tree leaves open."""

    # Whether products are added before they are rounded, as by a fused multiply-add. If only some
    # are, their values of k.
    fused: bool | frozenset[int]
    # What alpha multiplies: each element of `a` or of `b`, or each `sum` as it joins the addend.
    alpha_on: str
    fused_alpha: bool  # such a sum is scaled and added in one step
    fused_beta: bool  # so is the addend


def evaluate(
    tree: Tree, rounding: Rounding, factors: Callable[[int], Factors], alpha: Values
) -> Values:
    """`factors` gives a's and b's values at each k, and at K those of beta and the addend."""
    sums: dict[int, Values] = {}
    with_addend = tree.k  # the latest node that holds it

    def term(node: int) -> tuple[Values, Values | None, bool]:
        """A value, a second one that multiplies it, and whether their product can be fused."""
        if node > tree.k:
            return sums.pop(node), None, False
        a, b = factors(node)
        if node == tree.k:
            return a, b, rounding.fused_beta
        a, b = (alpha * a if rounding.alpha_on == "a" else a), b
        fused = rounding.fused if isinstance(rounding.fused, bool) else node in rounding.fused
        return a, (alpha * b if rounding.alpha_on == "b" else b), fused

    def rounded(x: Values, y: Values | None) -> Values:
        return x if y is None else x * y

    for node, pair in enumerate(tree.additions, tree.k + 1):
        terms = [term(each) for each in pair]
        if with_addend in pair:
            other, with_addend = 1 - pair.index(with_addend), node
            if rounding.alpha_on == "sum":
                terms[other] = alpha, rounded(*terms[other][:2]), rounding.fused_alpha
        total, (x, y, fused) = terms if terms[1][2] or not terms[0][2] else terms[::-1]
        so_far = rounded(*total[:2])
        sums[node] = fma(x, y, so_far) if fused and y is not None else so_far + rounded(x, y)
    return sums.popitem()[1] if sums else rounded(*term(0)[:2])


def fma(x: Values, y: Values, z: Values) -> Values:
    """`x * y + z` with one rounding, which NumPy lacks.

    The method is Boldo and Melquiond's: a sum that is first rounded to odd can be rounded again
    without the error of rounding twice. In fp64 it needs values far from overflow and underflow.
    """
    if z.dtype == np.float32:
        return _add_to_odd(x.astype(np.float64) * y, z.astype(np.float64)).astype(np.float32)
    (x_high, x_low), (y_high, y_low), product = _halves(x), _halves(y), x * y
    lost = x_high * y_high - product + x_high * y_low + x_low * y_high + x_low * y_low
    total, error = _add_exactly(z, product)
    result: Values = total + _add_to_odd(error, lost)
    return result


def _halves(x: Values) -> Factors:
    """Two numbers of 26 bits that add up to x, so that their products are exact."""
    scaled = x * (2**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _add_exactly(x: Values, y: Values) -> tuple[Values, Values]:
    """The rounded sum and its error."""
    total = x + y
    from_y = total - x
    return total, (x - (total - from_y)) + (y - from_y)


def _add_to_odd(x: Values, y: Values) -> Values:
    """In fp64. An inexact sum goes to whichever neighbour has an odd last bit."""
    total, error = _add_exactly(x, y)
    inexact = np.abs(error) > 0
    too_large = inexact & (np.signbit(error) != np.signbit(total))
    odd: Values = (total.view(np.int64) - too_large) | inexact
    return odd.view(np.float64)

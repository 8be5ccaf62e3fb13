"""Measures the order in which a backend sums on a CPU, and checks that it gives the backend's bits.

The measurement follows FPRev (arXiv 2411.00442). Every term of a sum is one unit, but for two
that are huge and cancel. Units that meet either of them before the two meet are rounded away, so
the result counts the terms that lie outside the smallest partial sum that holds both.
"""

import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from random import Random

import numpy as np
import torch

from parity.backends import Job
from parity.core.config import BackendSpec
from parity.numerics.product import Product
from parity.numerics.tensors import bits, same_bits, torch_dtype
from parity.ops.matmul.case import is_plain_matmul
from parity.studies.explain.blas import blas_of
from parity.studies.explain.fixes import Sides
from parity.studies.explain.lab import Lab, OutOfTime, Trial
from parity.studies.explain.trees import Factors, Rounding, Tree, evaluate

_DRAWS = 12  # of operands that tell orders apart; two orders rarely agree on even one
_MOST_ORDERS = 32  # in one output
_MOST_WORK = 2**25  # multiply-adds replayed for one order
_WIDEST_EXPONENT = 40  # 2^40 hides any count of units of 2^-40, even in an fp64 sum


@dataclass(frozen=True, slots=True)
class Order:
    """How a backend sums one case. A library often sums the edges of an output in other orders."""

    trees: tuple[Tree, ...]  # the first is that of the most elements
    roundings: tuple[Rounding, ...]  # one for each tree
    checked: int  # elements of the case in which the trees gave the backend's bits
    elements: int
    library: str = ""


def contrast(one: Order, other: Order) -> tuple[bool, bool]:
    """Whether two backends differ in their orders, and whether in the steps at which they round."""
    in_rounding = set(one.roundings) != set(other.roundings)
    # Their bits differ, so with the same trees and roundings, an element has another of the trees.
    return one.trees != other.trees or not in_rounding, in_rounding


def find_orders(lab: Lab, trial: Trial, sides: Sides, deadline: float) -> tuple[Order, ...]:
    """One for each side, or none. Raises OutOfTime and NoOutput."""
    job = trial.given
    # A tensor core adds many products at once, which no tree of additions describes.
    if lab.target.gpu or any(spec.traits.follows_plans for spec in sides):
        return ()
    if not isinstance(job, Job) or job.case.grad or not is_plain_matmul(job.case):
        return ()
    if not job.product.without_ignored_terms().k:
        return ()
    outputs = [lab.output(job, spec).flatten() for spec in sides]
    differing = bits(outputs[0]) != bits(outputs[1])
    orders = []
    for spec, output in zip(sides, outputs, strict=True):
        if not (order := _Gauge(lab, job, spec, deadline).order(output, differing)):
            return ()
        orders.append(order)
    return tuple(
        replace(order, library=blas_of(spec)) for order, spec in zip(orders, sides, strict=True)
    )


@dataclass(frozen=True, slots=True, eq=False)
class _Question:
    """Where does each of these terms meet the pivot, which is one of them?"""

    terms: list[int]
    pivot: int

    @property
    def asked(self) -> list[int]:
        """Two terms can meet in only one way, so nothing is asked of them."""
        return [term for term in self.terms if term != self.pivot] if len(self.terms) > 2 else []


class _Carriers:
    """Elements that share a column, or a row. In one call, each can be given a sum of its own."""

    def __init__(self, job: Job, elements: torch.Tensor) -> None:
        matrices, rows, columns = torch.unravel_index(elements, job.whole)
        in_column = (matrices == matrices[0]) & (columns == columns[0])
        in_row = (matrices == matrices[0]) & (rows == rows[0])
        self.by_rows = bool(in_column.sum() >= in_row.sum())
        self.elements = elements[in_column if self.by_rows else in_row]
        self.lines = rows[in_column] if self.by_rows else columns[in_row]  # of A, or of B

    def __len__(self) -> int:
        return len(self.elements)


class _Gauge:
    """Makes one case's call on one backend, with operands that show its order."""

    def __init__(self, lab: Lab, job: Job, spec: BackendSpec, deadline: float) -> None:
        self.lab, self.job, self.spec, self.deadline = lab, job, spec, deadline
        assert is_plain_matmul(job.case)
        self.case, self.k, self.dtype = job.case, job.case.k, torch_dtype(job.case.dtype)
        self.has_addend = job.case.addend is not None
        self.huge = 2.0 ** min(job.case.dtype.max_exponent, _WIDEST_EXPONENT)
        self.unit = max(job.case.dtype.smallest_subnormal, 2.0**-_WIDEST_EXPONENT)

    def order(self, output: torch.Tensor, differing: torch.Tensor) -> Order | None:
        """None unless the orders give `output`, which had no part in measuring them."""
        drawn = self._telling_operands()
        addends = drawn.c[:, 0, 0].tolist() if drawn.c is not None else [0.0] * _DRAWS
        results = torch.stack(
            [
                self._call(a, b, c).flatten()
                for a, b, c in zip(drawn.a, drawn.b, addends, strict=True)
            ]
        )
        groups = list(itertools.islice(_summed_alike(results), _MOST_ORDERS + 1))
        if len(groups) > _MOST_ORDERS:
            return None
        trees, roundings, checked = [], [], 0
        for elements in sorted(groups, key=len, reverse=True):
            if not (tree := self._measure(elements)):
                return None
            # Where not all can be replayed, those in which the two sides differ go first.
            ranked = elements[differing[elements].argsort(descending=True, stable=True)]
            chosen = ranked[: max(_MOST_WORK // self.k, 1)]
            fitting = (
                rounding
                for rounding in self._roundings(tree, elements)
                if _gives(tree, rounding, drawn, torch.arange(_DRAWS), results[:, elements[0]])
                and _gives(tree, rounding, self.job.product, chosen, output[chosen])
            )
            if not (rounding := next(fitting, None)):
                return None
            trees.append(tree)
            roundings.append(rounding)
            checked += len(chosen)
        return Order(tuple(trees), tuple(roundings), checked, len(output))

    def _telling_operands(self) -> Product:
        """A batch of single sums. Their terms cancel, so that only rounding errors are left."""
        random, half = torch.Generator().manual_seed(0), self.k // 2

        def draw() -> torch.Tensor:
            scales = 2.0 ** torch.randint(-5, 6, (_DRAWS, self.k), generator=random)
            return torch.randn(_DRAWS, self.k, generator=random, dtype=torch.float64) * scales

        a, b, c = draw(), draw(), draw()[:, :1, None]
        a[:, half : 2 * half], b[:, half : 2 * half] = -a[:, :half], b[:, :half]
        places = torch.rand(_DRAWS, self.k, generator=random).argsort()
        a, b = (each.gather(1, places).to(self.dtype) for each in (a, b))
        addend = c.to(torch_dtype(self.case.out_dtype)) if self.has_addend else None
        return replace(self.job.product, a=a[:, None], b=b[:, :, None], c=addend)

    def _roundings(self, tree: Tree, elements: torch.Tensor) -> Iterator[Rounding]:
        places = ["sum", "a", "b"] if self.case.alpha != 1 else [""]
        for fused in self._ways_to_fuse(tree, elements):
            for place, on_alpha, on_beta in itertools.product(places, (False, True), (False, True)):
                if (place == "sum" or not on_alpha) and (self.case.beta != 1 or not on_beta):
                    yield Rounding(fused, place, on_alpha, on_beta)

    def _ways_to_fuse(self, tree: Tree, elements: torch.Tensor) -> Iterator[bool | frozenset[int]]:
        """All products, none, and then those that are seen to be fused.

        A product that needs rounding is added to its own rounded negative. Something is left only
        if it was fused.
        """
        yield from (True, False)
        if self.case.arithmetic.narrows_to(self.case.dtype):  # its products are exact
            return
        step = 2.0 ** (1 - self.case.dtype.precision)
        carriers, fused = _Carriers(self.job, elements), set()
        for addend in (0.0, -1 - 2 * step):
            pairs = [
                each for each in tree.partners().items() if (each[1] == self.k) == bool(addend)
            ]
            for start in range(0, len(pairs), len(carriers)):
                terms, partners = zip(*pairs[start : start + len(carriers)], strict=True)
                lines = torch.zeros(len(terms), self.k + 1, dtype=self.dtype)
                lines[range(len(terms)), terms] = 1 + step
                lines[range(len(terms)), partners] = -1 - step
                left = self._sums(carriers, lines[:, :-1], 1 + step, addend)
                fused |= {term for term, rest in zip(terms, left, strict=True) if rest > 0}
        yield frozenset(fused)

    def _measure(self, elements: torch.Tensor) -> Tree | None:
        """The tree of these elements, or None if the counts fit no tree of two-term additions.

        A set of terms is split by asking where each meets one of them, the pivot. Terms that give
        the same count join the pivot together, and are then split in the same way.
        """
        random, parts = Random(0), {}
        # A set is known by its place in this list, where it comes before its own parts.
        sets = [list(range(self.k + self.has_addend))]
        done = 0
        while done < len(sets):
            # The addend may be one value for all elements, so it can only ever be the pivot.
            questions = {
                number: _Question(terms, self.k if terms[-1] == self.k else random.choice(terms))
                for number, terms in enumerate(sets[done:], done)
                if len(terms) > 1
            }
            done = len(sets)
            for number, groups in self._split_all(questions, elements):
                if not groups:
                    return None
                parts[number] = range(len(sets), len(sets) + len(groups))
                sets += groups
        additions: list[tuple[int, int]] = []
        nodes = [terms[0] for terms in sets]
        for number in sorted(parts, reverse=True):
            total, *later = (nodes[part] for part in parts[number])
            for node in later:
                # Of two products, the one with the lower k is taken to start the sum.
                both_products = max(total, node) < self.k
                additions.append((node, total) if both_products and node < total else (total, node))
                total = self.k + len(additions)
            nodes[number] = total
        return Tree(self.k, tuple(additions))

    def _split_all(
        self, questions: dict[int, _Question], elements: torch.Tensor
    ) -> Iterator[tuple[int, list[list[int]]]]:
        """Questions share calls, but for the one that needs a huge addend."""
        for addend in (self.huge, 0.0):
            alike = {n: q for n, q in questions.items() if (q.pivot == self.k) == bool(addend)}
            asked = [(each, term) for each in alike.values() for term in each.asked]
            counts = self._counts(asked, addend, elements)
            for number, each in alike.items():
                yield number, self._split(each, [next(counts) for _ in each.asked])

    def _split(self, question: _Question, counts: list[float]) -> list[list[int]]:
        """The pivot, and then the groups that are added to it in turn. Empty if there are none."""
        if not counts:
            return [[term] for term in sorted(question.terms, key=lambda t: t != question.pivot)]
        # A narrow output rounds large counts. Those terms stay with the pivot, to be split again.
        exact_below, by_count = 2**self.case.out_dtype.precision, defaultdict(list)
        for term, count in zip(question.asked, counts, strict=True):
            by_count[count if count < exact_below else math.inf].append(term)
        inner, groups, outside = by_count.pop(math.inf, []), [], 0
        for count in sorted(by_count):
            if count != outside:
                return []
            groups.append(by_count[count])
            outside += len(by_count[count])
        return [sorted([question.pivot, *inner]), *reversed(groups)] if groups else []

    def _counts(
        self, asked: list[tuple[_Question, int]], addend: float, elements: torch.Tensor
    ) -> Iterator[float]:
        carriers = _Carriers(self.job, elements)
        for start in range(0, len(asked), len(carriers)):
            now, used = asked[start : start + len(carriers)], 0
            lines = torch.zeros(len(now), self.k + 1, dtype=self.dtype)  # the last is the addend
            for question, own in itertools.groupby(now, key=lambda each: each[0]):
                block = lines[used : used + len(list(own))]
                block[:, question.terms], block[:, question.pivot] = self.unit, self.huge
                used += len(block)
            lines[range(len(now)), [term for _, term in now]] = -self.huge
            sums = self._sums(carriers, lines[:, :-1], 1.0, addend)
            yield from (each / self.unit for each in sums)

    def _sums(
        self, carriers: _Carriers, lines: torch.Tensor, factor: float, addend: float
    ) -> list[float]:
        """For each line, the backend's sum of its values times `factor`, and of the addend."""
        values = lines.new_zeros(self.case.m if carriers.by_rows else self.case.n, self.k)
        values[carriers.lines[: len(lines)]] = lines
        other = lines.new_full((1, 1), factor)
        a, b = (values, other) if carriers.by_rows else (other, values.T)
        output = self._call(a, b, addend, scaled=False).flatten()
        return output[carriers.elements[: len(lines)]].double().tolist()

    def _call(
        self, a: torch.Tensor, b: torch.Tensor, addend: float, scaled: bool = True
    ) -> torch.Tensor:
        """a and b are repeated to fill the case's shapes."""
        if time.monotonic() > self.deadline:
            raise OutOfTime
        case = self.case if scaled else replace(self.case, alpha=1.0, beta=1.0)
        values = {
            "a": a.expand(*case.a_batch, case.m, case.k).reshape(case.a_shape),
            "b": b.expand(*case.b_batch, case.k, case.n).reshape(case.b_shape),
        }
        if case.addend is not None:
            values["c"] = torch.full(case.addend, addend, dtype=torch_dtype(case.out_dtype))
        return self.lab.output(Job.of(case, values), self.spec)


def _summed_alike(results: torch.Tensor) -> Iterator[torch.Tensor]:
    """In each row of `results` all elements had the same terms, so only order sets them apart."""
    left = torch.arange(results.shape[1])
    while len(left):
        alike = (bits(results[:, left]) == bits(results[:, left[:1]])).all(0)
        yield left[alike]
        left = left[~alike]


def _gives(
    tree: Tree, rounding: Rounding, product: Product, elements: torch.Tensor, wanted: torch.Tensor
) -> bool:
    wide = torch_dtype(product.arithmetic.accumulator)
    matrices, rows, columns = torch.unravel_index(elements, product.shape)
    # With k first, so that each step of the sum reads a short, dense row.
    a = product.a.to(wide).permute(2, 0, 1).reshape(product.k, -1).contiguous().numpy()
    b = product.b.to(wide).permute(1, 0, 2).reshape(product.k, -1).contiguous().numpy()
    in_a = (matrices * product.shape[1] + rows).numpy()
    in_b = (matrices * product.shape[2] + columns).numpy()
    alpha, beta = (np.array([each], a.dtype) for each in (product.alpha, product.beta))

    def factors(k: int) -> Factors:
        if k < product.k:
            return a[k][in_a], b[k][in_b]
        assert product.c is not None
        c = product.c[matrices, rows, columns].to(wide).numpy()
        return beta, c if product.beta else np.zeros_like(c)

    with np.errstate(all="ignore"):
        ours = torch.from_numpy(evaluate(tree, rounding, factors, alpha)).to(wanted.dtype)
    return bool(same_bits(ours, wanted).all())

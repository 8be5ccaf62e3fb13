"""Says what a failed probe got wrong: which terms were lost or doubled, and where."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray

from parity.core.labels import Detail, Label
from parity.numerics.product import Part, Product, take
from parity.numerics.reference import reference, widen
from parity.ops.probe import FRACTION, fractions
from parity.verdict.faults import best_run
from parity.verdict.region import Place, locate

Changes = NDArray[np.int64]  # for each k: how many more times than once its term was added
_REFINEMENTS = 8
_RUNS_SHOWN = 3
_WHOLE = (slice(None),) * 3


def diagnose(rounds: Sequence[tuple[Product, torch.Tensor]]) -> tuple[Detail, Place]:
    """Each round is a product of the probe, and the result that a backend gave for it.

    Terms are named only if their loss or repetition accounts for every error exactly.
    """
    products = [product.without_ignored_terms() for product, _ in rounds]
    errors = [
        (result.double() - reference(product).double()) * product.scale_out
        for product, (_, result) in zip(products, rounds, strict=True)
    ]
    marks = torch.stack([~(each.abs() < 0.5) for each in errors])
    bad = marks.any(0)
    share = f"{int(marks.sum()):,} of {marks.numel():,}"
    if not all(each.isfinite().all() for each in errors):
        text = "the probe's result is not finite, though its operands are small integers"
        return Detail(Label.NOT_FINITE, text), locate(bad)
    if not bad.any():
        return Detail(Label.LARGE_ERRORS, "the probe failed once, and then passed"), Place()
    if _lacks_addend(products, errors, marks):
        return Detail(Label.DROPPED_ADDEND, "the probe's result lacks it"), locate(bad)
    if _lacks_scale_out(products, [result for _, result in rounds]):
        return Detail(Label.MISAPPLIED_SCALE, "the probe's result lacks scale_out"), locate(bad)
    unnamed = Detail(Label.LARGE_ERRORS, f"the probe got {share} exact sums wrong"), locate(bad)
    # Every term is a whole number, so a lost one leaves no fraction.
    if any((fractions(each) > FRACTION).any() for each in errors):
        return unnamed
    # The sparse lines hide a fault from some elements, so it may well be in all of them.
    if (changes := _find_changes(products, errors, _WHOLE)) is not None:
        return _name(changes), locate(torch.ones_like(bad))
    if (changes := _find_changes(products, errors, _lines_with(bad))) is not None:
        return _name(changes), locate(bad)
    return unnamed


def _lacks_addend(products: list[Product], errors: list[torch.Tensor], marks: torch.Tensor) -> bool:
    return all(
        product.c is not None and torch.equal(error[bad], -product.beta * product.c[bad].double())
        for product, error, bad in zip(products, errors, marks, strict=True)
    )


def _lacks_scale_out(products: list[Product], results: list[torch.Tensor]) -> bool:
    return all(
        product.scale_out != 1
        and torch.equal(result.double(), reference(replace(product, scale_out=1.0)).double())
        for product, result in zip(products, results, strict=True)
    )


def _lines_with(bad: torch.Tensor) -> Part:
    matrices, rows, columns = (bad.any(axes).nonzero()[:, 0] for axes in ((1, 2), (0, 2), (0, 1)))
    return matrices, rows, columns


class _Fit:
    """The errors of all rounds as a sum of terms, each counted some whole number of times."""

    def __init__(self, products: list[Product], errors: list[torch.Tensor], part: Part) -> None:
        wide = [widen(product.select(part)) for product in products]
        self.factors = []  # of each group: its rows, and its A and B in all rounds
        for alike in zip(*(each.by_group() for each in wide), strict=True):
            a = torch.cat([each.a * each.alpha for _, each in alike])
            self.factors.append((alike[0][0], a, torch.cat([each.b for _, each in alike])))
        self.errors = torch.cat([take(each, part) for each in errors]).round()
        weights = [a.square().sum(1) * b.square().sum(2) for _, a, b in self.factors]
        self.weights = torch.cat(weights).sum(0).cpu().numpy()

    def left_over(self, changes: Changes) -> torch.Tensor:
        times = torch.from_numpy(changes).to(self.errors)
        return self.errors - torch.cat([torch.bmm(a * times, b) for _, a, b in self.factors], 1)

    def estimate(self, changes: Changes, left: torch.Tensor) -> NDArray[np.float64]:
        """For each k, its best change if all the other changes are as given."""
        overlaps = [(a * torch.bmm(left[:, rows], b.mT)).sum(1) for rows, a, b in self.factors]
        overlap = torch.cat(overlaps).sum(0).cpu().numpy()
        estimates: NDArray[np.float64] = changes + overlap / np.maximum(self.weights, 1)
        return estimates

    def best_run(self, estimates: NDArray[np.float64], sign: int) -> Changes:
        """The consecutive terms whose loss (-1) or repetition (1) takes away the most error."""
        gains = np.where(self.weights > 0, (2 * sign * estimates - 1) * self.weights, -0.5)
        changes = np.zeros(len(gains), np.int64)
        changes[slice(*best_run(gains))] = sign
        return changes


def _find_changes(
    products: list[Product], errors: list[torch.Tensor], part: Part
) -> Changes | None:
    if not products[0].k:
        return None
    fit = _Fit(products, errors, part)
    # One run lost, one run doubled, then any terms at all. Other changes blur the estimate for
    # each k, so each guess is taken out of the errors and the estimates are made again.
    for sign in (-1, 1, 0):
        changes, left = np.zeros(products[0].k, np.int64), fit.errors
        for _ in range(_REFINEMENTS):
            estimates = fit.estimate(changes, left)
            guess = fit.best_run(estimates, sign) if sign else _clearest(estimates)
            if np.array_equal(guess, changes):
                break
            changes, left = guess, fit.left_over(guess)
            # With as many changes as there are errors, some choice fits by chance.
            if not left.any() and (sign or _runs(changes) < int(fit.errors.count_nonzero()) / 8):
                return changes
    return None


def _clearest(estimates: NDArray[np.float64]) -> Changes:
    changes: Changes = np.sign(estimates).astype(np.int64) * (np.abs(estimates) > 0.7)
    return changes


def _runs(changes: Changes) -> int:
    return int(np.count_nonzero(np.diff(changes, prepend=0) * changes))


def _name(changes: Changes) -> Detail:
    lost, doubled = np.flatnonzero(changes < 0), np.flatnonzero(changes > 0)
    said = [
        f"{_terms(ks, len(changes))} {'is' if len(ks) == 1 else 'are'} {fate}"
        for ks, fate in ((lost, "missing"), (doubled, "added twice"))
        if len(ks)
    ]
    label = Label.DROPPED_TERMS if len(lost) else Label.REPEATED_TERMS
    return Detail(label, f"the probe shows that {', and '.join(said)}")


def _terms(ks: NDArray[np.intp], k: int) -> str:
    runs = list(_spans(ks.tolist()))
    where = f"k = {', '.join(runs[:_RUNS_SHOWN])}{', ...' * (len(runs) > _RUNS_SHOWN)}"
    terms = "term" if len(ks) == 1 else f"{len(ks):,} terms"
    if len(ks) == k:
        return "the only term" if k == 1 else "all terms"
    if ks[0] == k - len(ks):
        return f"the last {terms} of K ({where})"
    return f"{'one ' * (len(ks) == 1)}{terms} of K ({where})"


def _spans(ks: list[int]) -> Iterator[str]:
    for _, group in groupby(enumerate(ks), lambda pair: pair[1] - pair[0]):
        first, *rest = (k for _, k in group)
        yield f"{first} to {rest[-1]}" if rest else str(first)

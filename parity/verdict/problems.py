"""The verdict of any op. One that is no `Product` supplies a reference and models to the same test.

docs/ops.md has the method.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity.core.formats import FP32
from parity.core.labels import NO_DETAIL, Detail, Label
from parity.numerics.metrics import measure
from parity.numerics.product import Product
from parity.numerics.rounding import round_once
from parity.numerics.tensors import format_of, same_bits
from parity.ops.problem import Expected, Problem, Rival
from parity.verdict import decision, nonfinite, terms
from parity.verdict.decision import Judgement
from parity.verdict.fit import THRESHOLD, within_chance
from parity.verdict.region import Place, describe_lines, locate

AnyProblem = Product | Problem[Any]
_TESTED_ROWS = 64  # evenly spaced, beside the worst ones
_STANDS_OUT = 4  # deviations
_OVER_BACKGROUND = 16  # times the median error, which a loss all over may have raised
_SENSITIVE_SHARE = 1 / 16  # of the elements must stand out from zero, or the evidence is weak
_MOSTLY = 0.5  # of the squared errors, which a rival must account for to name a misfit
_LEAST_EFFECT = 1 / 16  # of the deviation; libraries' own biases, as of a fast exp, are smaller
_NO_ERROR, _MOST_HEALTHY = 1e-3, 0.65  # the root mean square of a row's errors, in deviations
_DIAGNOSED_ROWS = 48
_NEAR_UNDERFLOW = 16 * FP32.smallest_normal
_NOT_FINITE = Detail(Label.NOT_FINITE, "the probe's result is not finite, though its operands are")


def judge(
    problem: AnyProblem, results: Sequence[Tensor], probed: Sequence[bool] = ()
) -> list[Judgement]:
    """As `decision.judge`."""
    if isinstance(problem, Product):
        return decision.judge(problem, results, probed)
    results = [each.reshape(-1, problem.shape[2]) for each in results]
    suspects = torch.stack([~each.isfinite().all(1) for each in results]).any(0)
    part = problem.affordable(suspects.nonzero()[:, 0])
    exact = part.expect()
    passes = probed or [False] * len(results)
    return [_judge(problem, part, exact, *each) for each in zip(results, passes, strict=True)]


def _judge(
    whole: Problem[Any], part: Problem[Any], exact: Expected, result: Tensor, passed: bool
) -> Judgement:
    got, format = result[part.rows], format_of(result)
    judged = exact.deviation.isfinite()
    truth = round_once(exact.values, format).where(judged, got)
    sizes = _sizes(got, exact)
    worst, is_exact = int(sizes.argmax()), bool(same_bits(got + 0, truth + 0).all())
    row, column = divmod(worst, got.shape[1])
    if count := int(sizes.isinf().sum()):
        detail = nonfinite.disagreement(count)
    else:
        detail = NO_DETAIL if is_exact else _search(part, exact, result, sizes, row)
    verdict = detail.verdict or ("exact" if is_exact and judged.any() else "rounding")

    place = Place()
    if verdict == "wrong":
        bad = torch.zeros_like(result, dtype=torch.bool)
        background = max(_STANDS_OUT, _OVER_BACKGROUND * min(float(sizes.median()), 2))
        bad[part.rows] = sizes.isinf() if count else sizes > min(background, sizes.max().item() / 2)
        place = locate_along(bad.view(whole.shape), whole.axes())
    values, errors = (
        x.where(judged, 0).nan_to_num(0, 0, 0) for x in (exact.values, got - exact.values)
    )
    noise = float((errors.norm() / values.norm()).nan_to_num(0, 1))
    sensitive = float((values.abs() > _STANDS_OUT * exact.deviation).double().mean())
    is_weak = verdict != "wrong" and sensitive < _SENSITIVE_SHARE
    return Judgement(
        verdict,
        _with_scope(detail, whole, len(got), int((~judged).any(1).sum())),
        measure(got[judged], truth[judged], against_reference=True),
        round(abs(math.log2(min(max(noise, format.unit_roundoff / 4), 1))), 1),
        None if is_exact else int(part.rows[row]) * got.shape[1] + column,
        None if is_exact else float(got[row, column]),
        None if is_exact else float(exact.values[row, column]),
        "probed" if passed else "weak" if is_weak else "statistical",
        place,
    )


def _with_scope(detail: Detail, whole: Problem[Any], sampled: int, unjudged: int) -> Detail:
    rows, name = math.prod(whole.shape[:2]), whole.axes()[-1][2]
    gaps = [f"a sample of {sampled:,} of {rows:,} {name} was judged"] * (sampled < rows)
    gaps += [f"{unjudged:,} of {sampled:,} {name} have no one right answer"] * bool(unjudged)
    if not gaps:
        return detail
    return Detail(
        detail.label or Label.PARTLY_JUDGED, "; ".join(filter(None, [detail.text, *gaps]))
    )


def _sizes(got: Tensor, expected: Expected) -> Tensor:
    """Of the errors, in deviations. Infinite where just one of the two is finite."""
    values, deviation = expected
    sizes = ((got - values).abs_() / deviation).nan_to_num_(math.inf, math.inf)
    may_overflow = values.abs() + _STANDS_OUT * deviation > torch.finfo(got.dtype).max
    is_excused = deviation.isinf() | (~got.isfinite() & (values.isnan() | may_overflow))
    return sizes.masked_fill_(is_excused, 0)


def _fits(sizes: Tensor) -> bool:
    """The test, on the worst rows and on evenly spaced ones."""
    spaced = torch.arange(0, len(sizes), len(sizes) // _TESTED_ROWS | 1, device=sizes.device)
    worst = [sizes.amax(1).argmax(), sizes.square().sum(1).argmax()]
    chosen = torch.cat([spaced, torch.stack(worst)]).unique()
    # The first deviation is not counted, since errors that are alike may all drift by it.
    deviations = (sizes[chosen] - 1).clamp_(min=0).cpu().numpy()
    rows, columns = np.indices(deviations.shape).reshape(2, -1)
    lines = [(each, np.ones(len(rows))) for each in (0 * rows, rows, columns)]
    return within_chance(deviations.ravel(), lines, sizes.numel())


class _Trial(NamedTuple):
    """A rival against some errors."""

    rival: Rival
    amount: float
    left: Tensor  # the errors that it does not account for
    share: float  # of their squares, which it does
    surprise: float  # minus the logarithm of the chance of so good a fit

    def is_shown(self, least_surprise: float, is_misfit: bool) -> bool:
        """A pattern that gives only a little of a misfit does not name it."""
        if is_misfit and (self.share > _MOSTLY or self.rival.amounts):
            return self.share > _MOSTLY
        return self.surprise > least_surprise

    @property
    def detail(self) -> Detail:
        return Detail(self.rival.detail.label, self.rival.detail.text.format(self.amount))


def _search(part: Problem[Any], exact: Expected, result: Tensor, sizes: Tensor, row: int) -> Detail:
    """A rival needs evidence from its replay. A loss must then fit the whole of the result."""
    fits, near = _fits(sizes), part.around(row)
    if fits and len(near.rows) * near.independence < 2 * THRESHOLD:
        return NO_DETAIL  # too few rows for any rival to beat a model that fits
    values, deviation = exact if near is part else near.expect()

    def scaled(other: Tensor) -> Tensor:
        return ((other - values) / deviation).nan_to_num_(0, 0, 0)

    rivals = near.rivals()
    changes = {each: scaled(near.predict(each)) for each in rivals if each.is_replayed}
    # A flush, wherever it happens, shrinks tiny results just as a faulty pattern does.
    is_tiny = values.abs() < _NEAR_UNDERFLOW
    for pattern in (each for each in changes if each.amounts):
        changes[pattern].masked_fill_(is_tiny, 0)

    got, seen = result[part.rows], scaled(result[near.rows])

    def misses(left: Tensor) -> float:
        """Of the rounded prediction. Rows that are alike are rounded alike, as by a pattern."""
        predicted = (values + (seen - left) * deviation).to(result.dtype)
        return float((seen - scaled(predicted)).square().sum())

    def accepted(errors: Tensor, is_misfit: bool) -> list[_Trial]:
        trials = filter(None, (_try(rival, change, errors) for rival, change in changes.items()))
        least = (THRESHOLD + math.log(len(rivals))) / near.independence
        shown = (each for each in trials if each.is_shown(least, is_misfit))
        found = (x for x in shown if not x.rival.amounts or misses(x.left) < misses(errors))
        return sorted(found, key=lambda each: -each.share)

    for trial in accepted(seen, not fits):
        if trial.detail.verdict == "wrong":
            return trial.detail
        if _fits(_sizes(got, part.expect(trial.rival))):  # and it must not hide a fault
            faults = (x.detail for x in accepted(trial.left, False) if x.detail.verdict == "wrong")
            return next(faults, trial.detail)
    if fits:
        return NO_DETAIL
    # A loss is in many rows, where a fault may be in a few.
    by_row = sizes.square().mean(1).sqrt()
    if (by_row > _MOST_HEALTHY).sum() > (by_row > _NO_ERROR).sum() / 4:
        for rival in (each for each in rivals if not each.is_replayed):
            if _fits(_sizes(got, part.expect(rival))):
                return Detail(*rival.detail)
    text = (
        f"errors of up to {float(sizes.max()):.3g} times a healthy kernel's, and no known loss fits"
    )
    return Detail(Label.LARGE_ERRORS, text)


def _try(rival: Rival, change: Tensor, errors: Tensor) -> _Trial | None:
    amount = 1.0
    if rival.amounts:
        least, most = rival.amounts
        amount = float((change * errors).sum() / change.square().sum())
        change = amount * change
        is_slight = change.square().mean().sqrt() < _LEAST_EFFECT
        if is_slight or not least <= (abs(amount) if rival.is_signed else amount) <= most:
            return None
    left = errors - change
    gains = (errors.square() - left.square()).sum(1)
    gain, spread, total = (float(x.sum()) for x in (gains, gains.square(), errors.square()))
    if not (gain > 0 and spread > 0):
        return None
    # If each row's gain is as likely to be a loss, their sum has this tail, whatever their sizes.
    return _Trial(rival, amount, left, gain / total, gain**2 / spread / 2)


def diagnose(rounds: Sequence[tuple[AnyProblem, Tensor]]) -> tuple[Detail, Place]:
    """As `terms.diagnose`. A fault must give most of the bad rows tried, or all if not finite."""
    products = [(each, result) for each, result in rounds if isinstance(each, Product)]
    if products:
        return terms.diagnose(products)
    problems = [(each, result) for each, result in rounds if isinstance(each, Problem)]
    marks = torch.stack([problem.off_limits(result) for problem, result in problems])
    if not marks.any():
        return Detail(Label.LARGE_ERRORS, "the probe failed once, and then passed"), Place()
    place = locate_along(marks.any(0), problems[0][0].axes())
    odd = marks & ~torch.stack([result.isfinite() for _, result in problems])
    bad_rows = (odd if odd.any() else marks).flatten(1, 2).any(2).nonzero()
    tried = bad_rows[:: -(-len(bad_rows) // _DIAGNOSED_ROWS)].tolist()
    votes: Counter[Detail] = Counter()
    numbers: dict[Detail, set[int]] = defaultdict(set)
    for round, row in tried:
        problem, result = problems[round]
        for cause, keys in problem.causes(row, result.flatten(0, 1)[row]).items():
            votes[cause] += 1
            numbers[cause].update(keys)

    def in_words(cause: Detail) -> str:
        keys = np.array(sorted(numbers[cause]))
        named = describe_lines(keys, 2**62, "key", "keys") if len(keys) else "some keys"
        return cause.text.format(named)

    for cause, count in votes.most_common(1):
        if count == len(tried) or (count > _MOSTLY * len(tried) and not odd.any()):
            # A tiny result may not tell which keys are at fault.
            tied = [x for x in votes if votes[x] == count and numbers[x] and x != cause]
            return Detail(cause.label, "; or ".join(map(in_words, [cause, *tied]))), place
    if odd.any():
        return _NOT_FINITE, place
    share = f"{int(marks.sum()):,} of {marks.numel():,}"
    return Detail(Label.LARGE_ERRORS, f"the probe got {share} elements wrong"), place


def locate_along(bad: Tensor, axes: Sequence[tuple[int, str, str]]) -> Place:
    """`bad` is matrices x rows x width, and `axes` divide the first two."""
    rows = bad.any(2).view([size for size, _, _ in axes])
    parts = [
        describe_lines(np.flatnonzero(rows.movedim(i, 0).flatten(1).any(1).cpu().numpy()), *axis)
        for i, axis in enumerate(axes)
    ]
    return Place(", ".join(filter(None, parts)) or "the whole output", locate(bad).error_map)

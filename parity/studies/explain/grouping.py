"""Turns the differing pairs of a run into a few causes, within a time budget."""

import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from parity.core.case import Case
from parity.findings.marks import has_kernel, mark
from parity.ops import parse_case
from parity.store import Run
from parity.studies.explain.lab import Lab, Trial
from parity.studies.explain.orders import contrast
from parity.studies.explain.study import Orders, Study, study, with_replays

_QUICK_ORDER_K = 2048


@dataclass(frozen=True, slots=True)
class Difference:
    """A row of pairs.csv, with the two rows of results.csv behind it."""

    case: Case
    pair: tuple[str, str]
    results: tuple[dict[str, Any], dict[str, Any]]
    signature: tuple[str, ...]  # rows that share one probably share a cause

    @property
    def has_wrong_side(self) -> bool:
        return any(row["verdict"] == "wrong" for row in self.results)


@dataclass(slots=True)
class Cause:
    example: Difference
    study: Study | None  # of the example; None if the time ran out before it
    tested: list[str] = field(default_factory=list)
    alike: list[str] = field(default_factory=list)  # not tested: they only share a signature


def differences(run: Run, cases: Sequence[str] | None = None) -> list[Difference]:
    """One example of each signature comes first. The frameworks go before our kernel."""
    pairs = mark(run).pairs
    pairs = pairs[pairs["finding"] != ""]
    if cases is not None:
        pairs = pairs[pairs["case"].isin(cases)]
    results = run.results[run.results["case"].isin(pairs["case"])]
    rows = {(row["case"], row["backend"]): row for row in _records(results)}
    found = []
    for row in _records(pairs):
        case, pair = parse_case(row["case"]), (row["a"], row["b"])
        a, b = (rows[row["case"], name] for name in pair)
        form = case.op, case.dtype.name, case.out_dtype.name, str("t" in case.layout)
        signature = (*pair, *form, row["label"], _finding(a), _finding(b))
        found.append(Difference(case, pair, (a, b), signature))

    found.sort(key=lambda each: each.case.cost)
    examples = {each.signature: each for each in reversed(found)}

    def urgency(each: Difference) -> tuple[bool, bool, tuple[str, str]]:
        return has_kernel(run.info, each.pair), examples[each.signature] is not each, each.pair

    return sorted(found, key=urgency)


def _finding(row: dict[str, Any]) -> str:
    return str(row["label"]) if row["verdict"] in ("reduced", "wrong") else ""


def _records(rows: pd.DataFrame) -> list[dict[str, Any]]:
    return [{str(key): value for key, value in row.items()} for row in rows.to_dict("records")]


def find_causes(
    lab: Lab,
    queue: Sequence[Difference],
    seconds: float,
    track: Callable[[Sequence[Difference]], Iterable[Difference]] = iter,
    trial_of: Callable[[Case], Trial] | None = None,
) -> list[Cause]:
    """No experiment starts after `seconds`."""
    deadline = time.monotonic() + seconds
    specs = {spec.name: spec for spec in lab.config.backends}
    causes: dict[object, Cause] = {}
    by_signature: dict[tuple[str, ...], Cause] = {}
    untested: list[Difference] = []
    postponed: list[Difference] = []
    for number, each in enumerate(itertools.chain(track(queue), postponed)):
        if time.monotonic() > deadline:
            untested.append(each)
            continue
        trial = (trial_of or lab.trial)(each.case)
        orders = _when_to_measure(lab, each, is_first_try=number < len(queue))
        sides = specs[each.pair[0]], specs[each.pair[1]]
        found = study(lab, trial, sides, deadline, orders, each.has_wrong_side)
        if found.outcome == "untested":
            (postponed if orders == "later" else untested).append(each)
            continue
        fix = tuple((change.backend, change.as_config()) for change in found.search.fix)
        rewrites = tuple((rewrite.backend, rewrite.phrases) for rewrite in found.rewrites)
        named = fix or rewrites or (found.orders and contrast(*found.orders))
        # Where no experiment named the cause, unlike findings must stay apart.
        key = each.pair, found.outcome, named or each.signature[-2:], found.unstable
        if key not in causes:
            causes[key] = Cause(
                each, found if each.has_wrong_side else with_replays(lab, trial, found)
            )
        causes[key].tested.append(each.case.name)
        by_signature.setdefault(each.signature, causes[key])
    return _with_untested(list(causes.values()), by_signature, untested)


def _when_to_measure(lab: Lab, difference: Difference, is_first_try: bool) -> Orders:
    """Measuring the order of a long sum is slow, so it must not hold up the other cases."""
    if lab.target.gpu or any(map(_finding, difference.results)):  # no order explains a finding
        return "never"
    return "later" if is_first_try and difference.case.k > _QUICK_ORDER_K else "now"


def signatures_only(queue: Sequence[Difference]) -> list[Cause]:
    """For a run that cannot be repeated on this machine."""
    return _with_untested([], {}, queue)


def _with_untested(
    causes: list[Cause], by_signature: dict[tuple[str, ...], Cause], untested: Iterable[Difference]
) -> list[Cause]:
    unknown: dict[object, Cause] = {}
    for each in untested:
        observed = each.pair, each.signature[-3:]
        cause = by_signature.get(each.signature) or unknown.setdefault(observed, Cause(each, None))
        cause.alike.append(each.case.name)
    return [*causes, *unknown.values()]

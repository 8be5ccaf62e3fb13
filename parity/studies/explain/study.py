"""The experiments on one case and one pair of backends."""

from dataclasses import dataclass, replace
from typing import Literal

from parity.backends import Job, Outcome
from parity.core.case import Case
from parity.core.config import BackendSpec
from parity.numerics.product import Product
from parity.studies.explain.fixes import Search, Sides, find_fix
from parity.studies.explain.lab import Lab, NoOutput, OutOfTime, Trial, hash_of
from parity.studies.explain.orders import Order, find_orders
from parity.studies.explain.plans import Replay, reproduce, still_fitting
from parity.studies.explain.rewrites import Rewrite, find_rewrites

Orders = Literal["now", "later", "never"]
_REPEATS = 2
_ELEMENTS_TO_FIT = 64


@dataclass(frozen=True, slots=True)
class Study:
    case: Case
    sides: Sides
    # fixed        a setting makes the two identical
    # rewritten    one side's call, written another way, gives the other's bits
    # order        each side's order of summation was measured, and gives its bits
    # reproduced   a plan of our kernel gives each side's bits, but no setting joins them
    # malformed    one side gave no output to compare
    # untested     the time ran out, or the orders were left for later
    # or unstable, gone or unexplained
    outcome: str
    search: Search
    replays: tuple[Replay, ...] = ()
    elements: int = 0
    unstable: tuple[str, ...] = ()  # backends that differ from themselves
    rewrites: tuple[Rewrite, ...] = ()
    orders: tuple[Order, ...] = ()  # one for each side


def study(
    lab: Lab,
    trial: Trial,
    sides: Sides,
    deadline: float,
    orders: Orders = "now",
    has_wrong_side: bool = False,
) -> Study:
    """`orders` says when the sides' orders of summation are measured, if it comes to that."""
    lab.start(sides)
    hashes = [lab.hash(trial, spec) for spec in sides]
    unstable = tuple(
        spec.name
        for spec, first in zip(sides, hashes, strict=True)
        if any(hash_of(lab.run(trial, spec)) != first for _ in range(_REPEATS))
    )
    if unstable:
        return Study(trial.case, sides, "unstable", Search(), unstable=unstable)
    if hashes.count(None) == 1:
        return Study(trial.case, sides, "malformed", Search())
    if hashes[0] == hashes[1]:
        return Study(trial.case, sides, "gone", Search())

    ours = [spec.traits.follows_plans for spec in sides]
    plans = _replay(lab, trial, sides[1 - ours.index(True)]).plans if any(ours) else ()
    search = find_fix(lab, trial, sides, deadline, plans[0] if plans else None)
    outcome = "fixed" if search.fix else "untested" if search.out_of_time else "unexplained"
    found = Study(trial.case, sides, outcome, search)
    if outcome == "unexplained":
        found = _beyond_settings(lab, trial, found, deadline, orders)
    # No plan gives a wrong result, and a search that finds nothing is the slowest.
    if found.outcome != "unexplained" or has_wrong_side or (any(ours) and not plans):
        return found
    found = with_replays(lab, trial, found)
    return (
        replace(found, outcome="reproduced")
        if found.replays and all(r.plans for r in found.replays)
        else found
    )


def _beyond_settings(lab: Lab, trial: Trial, found: Study, deadline: float, when: Orders) -> Study:
    try:
        if rewrites := find_rewrites(lab, trial, found.sides, deadline):
            return replace(found, outcome="rewritten", rewrites=rewrites)
        if when == "later":
            return replace(found, outcome="untested")
        if when == "now" and (orders := find_orders(lab, trial, found.sides, deadline)):
            return replace(found, outcome="order", orders=orders)
    except OutOfTime:
        return replace(found, outcome="untested")
    except NoOutput:  # a backend refused the experiment's operands, which shows no cause
        pass
    return found


def with_replays(lab: Lab, trial: Trial, found: Study) -> Study:
    if found.replays or found.outcome not in ("fixed", "unexplained"):
        return found
    if not isinstance(trial.given.problem, Product):  # our kernel has no plan for it
        return found
    batch, m, n = trial.given.product.shape
    replays = tuple(_replay(lab, trial, spec) for spec in found.sides)
    return replace(found, replays=replays, elements=batch * m * n)


def _replay(lab: Lab, trial: Trial, spec: BackendSpec) -> Replay:
    outcome: Outcome = lab.run(trial, spec)
    if outcome.output is None:
        return Replay((), 0)
    logged = outcome.observed.plan if outcome.observed else None
    hint = outcome.plans[0] if outcome.plans else logged
    found = reproduce(trial.given.product, outcome.output, lab.target, hint)
    if hint or not isinstance(trial.given, Job):
        return found
    # Among thousands of plans, one will fit a few elements by chance.
    draws = _ELEMENTS_TO_FIT // max(outcome.output.numel(), 1)
    for job in lab.fresh_jobs(trial.case, trial.case.inputs, draws):
        if not found.plans or (output := lab.run(Trial(job), spec).output) is None:
            break
        found = still_fitting(found, job.product, output, lab.target)
    return found

"""Words for the causes that no setting removes: a rewritten call, and an order of summation."""

from collections.abc import Iterator

from parity.core.case import Case
from parity.report.parts import counted, listed
from parity.studies.explain.orders import Order, contrast
from parity.studies.explain.rewrites import Rewrite
from parity.studies.explain.study import Study
from parity.studies.explain.trees import Tree

_FUSING: dict[object, str] = {True: "uses fused multiply-add", False: "rounds each product first"}
_ALPHA_PLACES = {"a": "A first", "b": "B first", "sum": "the sums"}


def cause_steps(found: Study) -> Iterator[tuple[str, str]]:
    """Each is a tag and its text."""
    for number, rewrite in enumerate(found.rewrites):
        (other,) = (spec.name for spec in found.sides if spec.name != rewrite.backend)
        evidence = f"ran it on {rewrite.draws} sets of operands"
        yield (
            "Or" if number else "Rewritten",
            f"{rewrite.backend} gives {other}'s bits with {listed(rewrite.phrases)} ({evidence}).",
        )
    if not found.orders:
        return
    named = [(spec.name, order) for spec, order in zip(found.sides, found.orders, strict=True)]
    for name, order in named:
        yield "Measured", _measured(name, order, found.case)
    if libraries := [f"{name} has {order.library}" for name, order in named if order.library]:
        yield "Libraries", "; ".join(libraries) + "."
    yield "Cause", f"the two {_contrast(found)}."


def cause_in_brief(found: Study) -> str:
    if found.orders:
        return f"the two {_contrast(found)}"
    return "; ".join(map(_rewritten, found.rewrites))


def _rewritten(rewrite: Rewrite) -> str:
    return f"{rewrite.backend} with {listed(rewrite.phrases)}"


def _contrast(found: Study) -> str:
    in_order, in_rounding = contrast(*found.orders)
    if not in_order:
        return "sum in the same order, but round at different steps"
    return "sum in different orders" + ", and round at different steps" * in_rounding


def _measured(name: str, order: Order, case: Case) -> str:
    tree, rounding = order.trees[0], order.roundings[0]
    facts = [_running_sums(tree)]
    if not case.arithmetic.narrows_to(case.dtype):  # else each product is exact either way
        facts.append(_FUSING.get(rounding.fused, "uses fused multiply-add for only some products"))
    if rounding.alpha_on:
        facts.append(f"applies alpha to {_ALPHA_PLACES[rounding.alpha_on]}")
    if "c" in case.roles:
        is_last = tree.k in tree.additions[-1]
        facts.append("adds the bias last" if is_last else "adds the bias before the sum is whole")
    more = len(order.trees) - 1
    others = f" Some elements have {counted(more, 'other order')}." if more else ""
    share = "all" if order.checked == order.elements else f"{order.checked:,} of"
    return (
        f"{name} {listed(facts)}.{others} Replaying that gives its bits, in {share} "
        f"{order.elements:,} elements."
    )


def _running_sums(tree: Tree) -> str:
    lengths, stride = [len(each) for each in tree.running_sums()], tree.usual_stride()
    sums = "one running sum"
    if len(lengths) > 1:
        limit = "" if min(lengths) == max(lengths) else "up to "
        sums = f"{len(lengths):,} running sums of {limit}{counted(max(lengths), 'term')}"
    steps = {1: "", -1: " in falling k"}.get(stride, f" with k in steps of {stride}")
    return f"keeps {sums}{steps}"

"""Puts together the parts of a fault that were studied apart."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from parity.audit.auditor import Auditor
from parity.core.labels import Detail
from parity.ops import op_of
from parity.studies.hunt.faults import Fault, by_size, label_of
from parity.studies.hunt.rules import inside
from parity.studies.hunt.search import Hunter
from parity.studies.hunt.values import has_own_values


def join_unstable(hunter: Hunter, faults: list[Fault]) -> None:
    """A fault that comes and goes on the signs does so on other values too."""
    unstable = [
        fault
        for fault in faults
        if fault.backend == hunter.name and fault.repeats and fault.smallest.state == "wrong"
    ]
    on_signs = {
        hunter.maybe_known(fault.smallest.case): fault
        for fault in unstable
        if not has_own_values(fault.smallest.case)
    }
    for fault in (each for each in unstable if has_own_values(each.smallest.case)):
        if host := on_signs.get(hunter.maybe_known(fault.smallest.case)):
            _join(host, fault, faults)


def join_alike(auditor: Auditor, name: str, faults: list[Fault]) -> None:
    """A first rule may have been too narrow, or an entry of `known` about only some cases."""
    steady = [x for x in faults if x.backend == name and not (x.repeats or x.smallest.is_costly)]
    kinds: dict[Hashable, list[Fault]] = defaultdict(list)
    for fault in steady if len(steady) > 1 else ():
        kinds[_kind_of(auditor, fault)].append(fault)
    for alike in kinds.values():
        while len(alike) > 1:
            host = max(alike, key=lambda each: _claim_of(each, alike))
            alike.remove(host)
            for part in [each for each in alike if _explains(host, each)]:
                alike.remove(part)
                _join(host, part, faults)
                if host.rule and inside(host.rule.rule, [part.smallest]).all():
                    host.smallest = min(host.smallest, part.smallest, key=by_size)


def _kind_of(auditor: Auditor, fault: Fault) -> Hashable:
    """A rule is tested on signs or on other values, and says nothing of both."""
    name, first = fault.backend, fault.smallest
    detail = first.detail or Detail(label_of(auditor, name, first))
    known = auditor.reason_for(first.case, [name], first.state, detail)
    return first.symptom, detail.label, known, op_of(first.case), has_own_values(first.case)


def _claim_of(host: Fault, alike: Sequence[Fault]) -> tuple[bool, int, float]:
    """Of the rules that hold, the one that explains the most failures stays, then the truest."""
    explained = sum(len(each.members) for each in alike if _explains(host, each))
    rule = host.rule
    return bool(rule and rule.holds), explained, rule.hit_rate if rule else 0


def _explains(host: Fault, part: Fault) -> bool:
    if not (host.rule and host.rule.holds):
        return host.smallest.case == part.smallest.case
    has_same_rule = part.rule and part.rule.holds and set(part.rule.rule) == set(host.rule.rule)
    return bool(has_same_rule or inside(host.rule.rule, part.members).all())


def _join(host: Fault, part: Fault, faults: list[Fault]) -> None:
    host.members = sorted([*host.members, *part.members], key=by_size)
    faults.remove(part)

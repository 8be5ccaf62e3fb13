"""From one failure to the smallest case that fails in the same way."""

import math
from collections.abc import Callable, Iterator
from itertools import compress

from parity.audit.rounds import Sighting
from parity.core.case import Case
from parity.ops import op_of
from parity.studies.hunt.rules import Rule, inside
from parity.studies.hunt.trials import Bench


def shrink(bench: Bench, start: Sighting, rule: Rule, kept: Callable[[Case], bool]) -> Sighting:
    """The simplest and smallest case that fails in the same way, inside the rule."""
    best, tried = start, {start.case}
    while bench.has_time:
        before = best
        for candidates in (_simpler, *map(_smaller_along, best.case.sizes)):
            cases = [case for case in candidates(best.case) if case not in tried and kept(case)]
            while cases:
                seen = bench.try_cases(cases, until_failure=True)
                tried.update(each.case for each in seen)
                alike = [each for each in seen if each.symptom == start.symptom]
                alike = list(compress(alike, inside(rule, alike)))
                if alike or not seen:
                    best = alike[0] if alike else best
                    break
                cases = [case for case in cases if case not in tried]
        if best is before:
            break
    return best


def _simpler(case: Case) -> list[Case]:
    others = (other for _, other in op_of(case).simplifications(case))
    return [other for other in others if size_of(other) <= size_of(case)]


def _smaller_along(side: str) -> Callable[[Case], list[Case]]:
    def candidates(case: Case) -> list[Case]:
        sizes = sorted(set(_smaller_sizes(case.sizes.get(side, 0))))
        return [other for size in sizes if (other := case.changed(**{side: size}))]

    return candidates


def _smaller_sizes(size: int) -> Iterator[int]:
    """Faults often need a residue or a least size, so halving alone would stop early."""
    sizes = [1, 2, 3, 4, size - 1, *(size - (size >> shift) for shift in range(1, 8))]
    sizes += [(1 << power) + extra for power in range(size.bit_length()) for extra in (0, 1)]
    for block in (8, 64, 256):
        blocks = size // block
        fewer = {*range(min(blocks, 5)), *(blocks * part // 24 for part in range(24))}
        fewer |= {blocks // divisor for divisor in range(2, 9)}
        sizes += [count * block + size % block for count in fewer]
    return (each for each in sizes if 0 < each < size)


def size_of(case: Case) -> int:
    return math.prod(case.batch) * max(case.m, 1) * max(case.n, 1) * max(case.k, 1)

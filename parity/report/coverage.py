"""Says why a backend ran no case, and what would run it."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from parity.core.labels import Detail
from parity.report.parts import counted, listed

# By the label of a row that did not run.
_REMEDIES = {
    "the function does not take these arguments": "Mend its signature, or choose other cases.",
    "the function has no gradient": "Choose cases without `grad`, or let autograd see the call.",
    "the function declined": "Choose cases that it takes.",
    "blank results": "`parity hunt` says what is wrong with them.",
    "past cpu_budget": "Raise --cpu-budget, or run on a GPU.",
    "past memory_budget": "Raise `memory_budget` in the config, or choose smaller cases.",
    "past the free memory": "Free the GPU's memory, or choose smaller cases.",
    "the forced plan is past the workspace": "Raise its `workspace`, or change its `plan`.",
}
_OTHERWISE = "Choose cases that it can run here."
HUNT_LIMITS = (
    "A hunt judges precision and special values on small cases only, and state only in PyTorch "
    "and in functions. `parity run CONFIG` judges values at any size."
)


def not_tested(names: Collection[str]) -> str:
    """A sentence to put before a first line, or "" if there are no names."""
    verb = "was" if len(names) == 1 else "were"
    return f"{listed(list(names))} {verb} not tested. " if names else ""


def why_untested(reasons: Mapping[str, Detail]) -> list[str]:
    """A line for each backend."""
    return [
        f"{name} ran no case: {_in_words(why)}. {_REMEDIES.get(why.label, _OTHERWISE)}"
        if why
        else f"{name} ran no case."
        for name, why in reasons.items()
    ]


def keywords_to_add(name: str, refusals: Mapping[Any, int]) -> list[str]:
    """A line, if a function's signature kept cases from it. `refusals` counts them by detail."""
    cases, keywords = 0, Counter[str]()
    for why, count in refusals.items():
        if lacking := re.findall(r"'(\w+)'", str(why).partition("it lacks the keyword")[2]):
            cases += count
            keywords.update(dict.fromkeys(lacking, count))
    if not cases:
        return []
    named = listed([f"{x}= ({count:,})" for x, count in keywords.most_common()])
    return [f"{name} would run {counted(cases, 'more case')} if it took {named}."]


def _in_words(why: Detail) -> str:
    return f"{why.label} ({why.text.rstrip('.')})" if why.text else why.label.rstrip(".")

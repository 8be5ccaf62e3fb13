"""Says what a run did not look at, and what would make it look."""

from collections.abc import Mapping

from parity.core.labels import Detail

# By the label of a row that did not run.
_REMEDIES = {
    "the function does not take these arguments": (
        "Give the function the keywords that the cases need, or choose cases without them."
    ),
    "the function has no gradient": "Choose cases without `grad`, or let autograd see the call.",
    "the function declined": "Choose cases that it takes.",
    "past cpu_budget": "Raise --cpu-budget, or run on a GPU.",
    "past memory_budget": "Raise `memory_budget` in the config, or choose smaller cases.",
    "past the free memory": "Free the GPU's memory, or choose smaller cases.",
    "the forced plan is past the workspace": "Raise its `workspace`, or change its `plan`.",
}
_OTHERWISE = "Choose cases that it can run here, or leave it out with --backends."


def why_untested(reasons: Mapping[str, Detail]) -> list[str]:
    """A line for each backend that was asked about and ran no case."""
    return [
        f"{name} ran no case: {_in_words(why)}. {_REMEDIES.get(why.label, _OTHERWISE)}"
        if why
        else f"{name} ran no case."
        for name, why in reasons.items()
    ]


def _in_words(why: Detail) -> str:
    return f"{why.label} ({why.text.rstrip('.')})" if why.text else why.label.rstrip(".")

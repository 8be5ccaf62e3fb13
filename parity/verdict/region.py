"""Where the bad elements of a wrong result lie."""

from typing import NamedTuple

import torch


class Place(NamedTuple):
    region: str = ""  # for people, such as `rows 16-31, columns 32-47`
    error_map: str = ""


def locate(bad: torch.Tensor) -> Place:
    """`bad` marks elements of an output that is batch x M x N."""
    spans = []
    for name, others in (("matrices", (1, 2)), ("rows", (0, 2)), ("columns", (0, 1))):
        if len(hit := bad.any(others).nonzero()):
            spans.append(f"{name} {int(hit[0])}-{int(hit[-1])}")
    return Place(", ".join(spans[len(bad) == 1 :]))

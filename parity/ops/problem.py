"""What an op that is no `Product` gives the verdict: its own reference, and its own models."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from parity.core.labels import Detail


@dataclass(frozen=True)
class Rival:
    """A model other than the healthy one: a loss of precision, or a fault. Ops add their fields."""

    detail: Detail  # where an amount is fitted, `{}` in its text stands for that
    amounts: tuple[float, float] | None = None  # the least and most size of a pattern's multiple
    is_signed: bool = False  # that multiple may be negative
    is_replayed: bool = True  # if not, it is known only by the size of its errors


class Expected(NamedTuple):
    """Both are rows x width, in fp64."""

    values: torch.Tensor  # NaN where a result must not be finite
    deviation: torch.Tensor  # a generous standard deviation; infinite where nothing is judged


R = TypeVar("R", bound=Rival)
P = TypeVar("P", bound="Problem")  # type: ignore[type-arg]


class Problem(ABC, Generic[R]):
    """A call with its operands, or some rows of one. Errors in one row may be correlated."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int, int]:
        """Of the result: matrices, rows and width."""

    @property
    @abstractmethod
    def rows(self) -> torch.Tensor:
        """Where its rows are among all those of the whole result."""

    @property
    @abstractmethod
    def independence(self) -> float:
        """The share of its rows that can count as independent evidence."""

    @abstractmethod
    def affordable(self: P, suspects: torch.Tensor) -> P:
        """Itself, or past a cost a sample with the first row, the last and some of these."""

    @abstractmethod
    def around(self: P, row: int) -> P:
        """A part with this one of its rows, small enough to try every rival on."""

    @abstractmethod
    def expect(self, rival: R | None = None) -> Expected:
        """With no rival: the exact result, and the errors of a healthy kernel."""

    @abstractmethod
    def predict(self, rival: R) -> torch.Tensor:
        """The values of `expect` alone."""

    @abstractmethod
    def rivals(self) -> Sequence[R]: ...

    @abstractmethod
    def axes(self) -> list[tuple[int, str, str]]:
        """Of the result but for its width: the size, and the name in the singular and plural."""

    # For the probe's operands

    @abstractmethod
    def answer(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The right result, and how far from it any precision may lead. Both are of `shape`."""

    @abstractmethod
    def off_limits(self, result: torch.Tensor) -> torch.Tensor:
        """Marks the wrong elements."""

    @abstractmethod
    def causes(self, row: int, values: torch.Tensor) -> dict[Detail, list[int]]:
        """The faults that would give this row these values, and the numbers for `{}` in each."""

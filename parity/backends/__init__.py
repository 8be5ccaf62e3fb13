"""Starts, feeds and watches the backends."""

from parity.backends.base import Backend, Job, Outcome, Partial
from parity.backends.batch import Answers, Batch
from parity.backends.pool import Pool
from parity.backends.target import Target, find_target

__all__ = [
    "Answers",
    "Backend",
    "Batch",
    "Job",
    "Outcome",
    "Partial",
    "Pool",
    "Target",
    "find_target",
]

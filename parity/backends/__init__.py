"""Starts, feeds and watches the backends."""

from parity.backends.base import Backend, Job, Outcome, Partial
from parity.backends.pool import Pool
from parity.backends.target import Target, find_target

__all__ = ["Backend", "Job", "Outcome", "Partial", "Pool", "Target", "find_target"]

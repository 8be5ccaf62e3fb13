"""A run as the Python functions return it: its rows, and whether they pass. It needs no torch."""

from pathlib import Path

from parity import store
from parity.findings.marks import exit_status


class Run(store.Run):
    """`results` and `pairs` are DataFrames, and `info` is what run.json holds."""

    @classmethod
    def of(cls, run: store.Run) -> "Run":
        return cls(**vars(run))

    @property
    def ok(self) -> bool:
        """Whether the command would exit 0."""
        return exit_status(self) == 0


def read_run(folder: Path | str) -> Run:
    return Run.of(store.read_run(folder))

"""The run folder: write, read, resume and merge. docs/columns.md describes the format."""

from parity.store.merge import merge_runs, save_run
from parity.store.run import Run, read_run
from parity.store.writer import RunWriter

__all__ = ["Run", "RunWriter", "merge_runs", "read_run", "save_run"]

"""`parity.trace` and `parity.align`."""

from contextlib import AbstractContextManager
from pathlib import Path

from parity.ranks.align import JobAlignment, align_any
from parity.report import write_views
from parity.tracing.align import Alignment


def trace(folder: str | Path, *, judge: bool = True) -> AbstractContextManager[None]:
    """Judges every matmul that PyTorch or Paddle makes inside the block, into `folder`.

    It records the layers too. With `judge=False` it only records, for `align`.
    """
    from parity.tracing.trace import trace_block  # `align` does without torch

    return trace_block(Path(folder).expanduser().absolute(), write_views, judge)


def align(folder_a: str | Path, folder_b: str | Path) -> Alignment | JobAlignment:
    """Its `calls` and `layers` are DataFrames, `first` is the earliest fault, and `ok` sums up."""
    return align_any(Path(folder_a).expanduser(), Path(folder_b).expanduser())

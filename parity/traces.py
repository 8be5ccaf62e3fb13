"""`parity.trace` and `parity.align`."""

from contextlib import AbstractContextManager
from pathlib import Path

from parity.ranks.align import JobAlignment, align_any
from parity.report import write_views
from parity.tracing.align import Alignment


def trace(folder: str | Path) -> AbstractContextManager[None]:
    """Judges every matmul that PyTorch or Paddle makes inside the block, into `folder`."""
    from parity.tracing.trace import trace_block  # `align` does without torch

    return trace_block(Path(folder).expanduser().absolute(), write_views)


def align(folder_a: str | Path, folder_b: str | Path) -> Alignment | JobAlignment:
    """Matches the calls of two traces. Its `calls` is a DataFrame, and `ok` says if they agree."""
    return align_any(Path(folder_a).expanduser(), Path(folder_b).expanduser())

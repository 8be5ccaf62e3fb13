"""DIR/rank-N: the folders of a job's ranks inside their parent."""

import re
from pathlib import Path

from parity.core.errors import InputError
from parity.store.files import INFO, read_file, refuse_overwriting, replace_file, writing

_SIZE = "ranks.txt"  # in each rank's trace: how many there are, so that a lost one is missed


def rank_folder(parent: Path, rank: int) -> Path:
    return parent / f"rank-{rank}"


def claim_trace(parent: Path, rank: int, size: int) -> Path:
    folder = rank_folder(parent, rank)
    refuse_overwriting(parent, [INFO, f"{folder.name}/{INFO}"])
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / _SIZE, f"{size}\n".encode())
    return folder


def traces_in(parent: Path) -> list[Path]:
    """Every rank's trace, in order. Empty if this is not the parent folder of traces."""
    if (parent / INFO).exists():
        return []
    found = {x for x in parent.glob("rank-*") if re.fullmatch(r"rank-\d+", x.name)}
    sizes = {read_file(x / _SIZE).strip() for x in found if (x / _SIZE).exists()}
    if len(sizes) > 1 or not all(re.fullmatch(rb"[1-9]\d{0,5}", size) for size in sizes):
        raise InputError(f"the ranks in {parent} are not of one job. Trace into a new folder.")
    size = max([len(found), *map(int, sizes)])
    folders = [rank_folder(parent, rank) for rank in range(size)]
    if missing := [x.name for x in folders if not (x / INFO).exists()]:
        more = f" and {len(missing) - 8:,} more" * (len(missing) > 8)
        raise InputError(
            f"{parent} lacks {', '.join(missing[:8])}{more}, of {size:,} ranks. Each machine keeps "
            "the traces of its own ranks: copy them into one folder."
        )
    return folders

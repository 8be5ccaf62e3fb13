"""A run in memory, read from its folder or made from rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from parity.core.errors import InputError
from parity.core.rows import Pair, Result, RunInfo
from parity.store.columns import PAIRS, RESULTS, Table
from parity.store.files import read_file
from parity.store.frames import rows_to_frame, to_frame
from parity.store.info import read_info, scope


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """`results` and `pairs` hold whole cases only. Empty text is "", and other gaps are NA."""

    info: RunInfo
    results: pd.DataFrame
    pairs: pd.DataFrame
    folder: Path | None = None

    @staticmethod
    def from_rows(info: RunInfo, results: Sequence[Result], pairs: Sequence[Pair]) -> "Run":
        return Run(info, rows_to_frame(RESULTS, results), rows_to_frame(PAIRS, pairs))

    @property
    def cases(self) -> list[str]:
        return list(self.results["case"].unique())

    @property
    def complete(self) -> bool:
        return len(self.cases) >= self.info.case_count

    def __repr__(self) -> str:
        return f"<Run {self.info.name!r}: {len(self.results)} results, {len(self.pairs)} pairs>"


def read_run(folder: Path | str) -> Run:
    folder = Path(folder)
    if folder.name == RESULTS.file:
        folder = folder.parent
    info = read_info(folder)
    expected_pairs = set(scope(info).pairs)
    results = _read(folder, RESULTS, {(name,) for name in info.backends})
    pairs = _read(folder, PAIRS, expected_pairs)

    unjudged = results.index[(results["status"] == "ok") & (results["verdict"] == "")]
    if len(unjudged):
        raise InputError(
            f"{folder / RESULTS.file}, line {unjudged[0]}: an ok row has no verdict. "
            "Restore the file."
        )
    whole = _cases_with(results, len(info.backends))
    if expected_pairs:
        whole &= _cases_with(pairs, len(expected_pairs))
    results, pairs = (
        frame[frame["case"].isin(whole)].reset_index(drop=True) for frame in (results, pairs)
    )
    return Run(info, results, pairs, folder)


def _read(folder: Path, table: Table, expected: Collection[tuple[str, ...]]) -> pd.DataFrame:
    path = folder / table.file
    frame = to_frame(table, read_file(path), str(path))
    for line, *who in frame[list(table.who)].drop_duplicates().itertuples():
        if tuple(who) not in expected:
            raise InputError(
                f"{path}, line {line}: run.json does not list {' vs '.join(who)[:80]!r}. The files "
                "are from different runs, or a spreadsheet changed the name. Restore the file."
            )
    repeated = frame.index[frame.duplicated(["case", *table.who])]
    if len(repeated):
        raise InputError(f"{path}, line {repeated[0]} repeats an earlier row. Remove one.")
    return frame


def _cases_with(frame: pd.DataFrame, rows: int) -> set[str]:
    counts = frame["case"].value_counts()
    return set(counts.index[counts == rows].tolist())

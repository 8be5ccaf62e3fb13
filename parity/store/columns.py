"""The columns of results.csv and pairs.csv, and how a row becomes a line."""

import csv
import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from parity.core.case import Case
from parity.core.choices import LAYOUTS
from parity.core.rows import EVIDENCES, FIDELITIES, PAIR_VERDICTS, STATUSES, VERDICTS, Pair, Result

TEXT, COUNT, ULP, FLOAT = "str", "Int64", "UInt64", "float64"  # as pandas spells them


@dataclass(frozen=True, slots=True)
class Table:
    file: str
    who: tuple[str, ...]  # with `case`, these columns identify a row
    columns: dict[str, str]
    choices: dict[str, tuple[str, ...]]
    reason: str  # the column that holds a row's `Detail`

    @property
    def header(self) -> bytes:
        return to_csv([list(self.columns)])


_METRICS = {
    "compared": COUNT,
    "mismatched": COUNT,
    "nonfinite": COUNT,
    "max_ulp": ULP,
    "p99_ulp": ULP,
    "max_abs": FLOAT,
    "max_rel": FLOAT,
    "ulp_histogram": TEXT,
}
_CASE = {
    "op": TEXT,
    "batch": COUNT,
    "m": COUNT,
    "n": COUNT,
    "k": COUNT,
    "dtype": TEXT,
    "out_dtype": TEXT,
    "inputs": TEXT,
    "grad": TEXT,
    "layout": TEXT,
}
# A folder may lack these. They come last, so that the other columns keep their places.
LATER = {
    "label": TEXT,
    "evidence": TEXT,
    "region": TEXT,
    "error_map": TEXT,
    "call": COUNT,
    "layer": TEXT,
    "known": TEXT,
}
RESULTS = Table(
    "results.csv",
    ("backend",),
    {
        **dict.fromkeys(("case", "backend", "status", "verdict", "detail"), TEXT),
        **dict.fromkeys(("device", "fidelity"), TEXT),
        **_METRICS,
        "effective_bits": FLOAT,
        "worst_index": TEXT,
        "worst_value": FLOAT,
        "worst_exact": FLOAT,
        "workspace_bytes": COUNT,
        "splits": COUNT,
        **dict.fromkeys(("plan", "algorithm", "tile", "merge", "compute_type"), TEXT),
        "workspace_used": COUNT,
        "input_hash": TEXT,
        "output_hash": TEXT,
        **_CASE,
        **LATER,
    },
    {
        "status": STATUSES,
        "verdict": (*VERDICTS, ""),
        "fidelity": FIDELITIES,
        "layout": LAYOUTS,
        "evidence": (*EVIDENCES, ""),
    },
    "detail",
)
PAIRS = Table(
    "pairs.csv",
    ("a", "b"),
    {
        **dict.fromkeys(("case", "a", "b", "verdict", "cause"), TEXT),
        **_METRICS,
        **_CASE,
        "label": TEXT,
        "known": TEXT,
    },
    {"verdict": PAIR_VERDICTS, "layout": LAYOUTS},
    "cause",
)

# Escaping control characters keeps each row on one line. A spreadsheet that splits at semicolons
# would start a cell after one, and readers trim the ends of a cell.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f]|\\(?=x[0-9a-f]{2})|(?<=;)[=+@-]|^[ \xa0]|[ \xa0]$")
_ESCAPE = re.compile(r"\\x([0-9a-f]{2})")
_FORMULA = re.compile(r"'*[=+@-]")


@lru_cache(maxsize=256)  # most cells repeat
def escape(text: str) -> str:
    text = _UNSAFE.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
    return f"'{text}" if _FORMULA.match(text) else text


def unescape(cell: str) -> str:
    if _FORMULA.match(cell):
        cell = cell.removeprefix("'")
    return _ESCAPE.sub(lambda match: chr(int(match[1], 16)), cell) if "\\" in cell else cell


def to_csv(rows: Iterable[Iterable[object]]) -> bytes:
    """None is an empty cell, and floats take their shortest exact spelling."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [escape(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return text.getvalue().encode(errors="backslashreplace")


def lines(table: Table, rows: Sequence[Result] | Sequence[Pair]) -> bytes:
    return to_csv(_cells(table, row) for row in rows)


def _cells(table: Table, row: Result | Pair) -> list[object]:
    cells = {name: getattr(row.metrics, name, None) for name in _METRICS} | _case_cells(row.case)
    reason = getattr(row, table.reason)
    cells |= {table.reason: str(reason), "label": str(reason.label)}
    return [cells[name] if name in cells else getattr(row, name) for name in table.columns]


@lru_cache(maxsize=1)
def _case_cells(case: Case) -> dict[str, object]:
    cells = {name: getattr(case, name) for name in _CASE}
    spelled = {"dtype": case.dtype.name, "out_dtype": case.out_dtype.name}
    return cells | spelled | {"case": case.name, "batch": math.prod(case.batch)}

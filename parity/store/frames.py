"""CSV to DataFrame and back. The file may be cut short, or saved again by a spreadsheet."""

import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd

from parity.core.choices import LAYOUTS
from parity.core.errors import InputError
from parity.core.rows import Pair, Result
from parity.store.columns import COUNT, FLOAT, LATER, TEXT, Table, lines, to_csv, unescape

_BLANKS = " \t\xa0"
_HEADER = re.compile(r"^.*\bverdict\b.*", re.MULTILINE | re.IGNORECASE)
# 120000, 120000.0 or 1.2E+05, but not 120.000, whose point may separate thousands.
_WHOLE = re.compile(r"\d{1,20}([.,]0{1,2})?|\d([.,]\d{1,20})?[eE]\+?[01]?\d")
_RESTORE = "Restore the file, or save it as CSV UTF-8 with unformatted cells."


def to_frame(table: Table, data: bytes, place: str) -> pd.DataFrame:
    """The index is each row's line number."""
    cells, separator = _split(table, data, place)
    texts = {name: cells[name].to_numpy() for name in table.columns}
    return _parse(table, texts, cells.index, separator, place)


def rows_to_frame(table: Table, rows: Sequence[Result] | Sequence[Pair]) -> pd.DataFrame:
    """Through the stored form, so that a run is the same whether or not it was saved."""
    # Our own lines need none of `_split`'s care, which costs more than a small audit does.
    cells = np.empty((0, len(table.columns)), object)
    if rows:
        text = io.StringIO(lines(table, rows).decode())
        cells = np.loadtxt(text, object, comments=None, delimiter=",", quotechar='"', ndmin=2)
    texts = dict(zip(table.columns, cells.T, strict=True))
    return _parse(table, texts, pd.RangeIndex(len(rows)), ",", table.file)


def _parse(
    table: Table, texts: Mapping[str, np.ndarray], index: pd.Index, separator: str, place: str
) -> pd.DataFrame:
    columns = {}
    for name, dtype in table.columns.items():
        parse = _parser(table, name, separator)
        codes, spellings = pd.factorize(texts[name])  # most columns have few values
        values = []
        for code, spelling in enumerate(spellings):
            try:
                values.append(parse(spelling.strip(_BLANKS)))
            except ValueError as error:
                line = index[(codes == code).argmax()]
                raise InputError(
                    f"{place}, line {line}: {name} is {spelling[:40]!r}, {error}. {_RESTORE}"
                ) from None
        columns[name] = pd.array(values, dtype=_dtype(dtype)).take(codes)
    return pd.DataFrame(columns, index=index, copy=False)


@cache
def _dtype(spelling: str) -> Any:
    """As a Series takes it: text is `object` before pandas 3. Looking it up is slow."""
    return pd.Series([], dtype=spelling).dtype


def from_frame(table: Table, frame: pd.DataFrame) -> bytes:
    cells = frame[list(table.columns)].astype(object)
    empty = cells.isna()
    if "worst_index" in cells:  # beside an index, NaN is the element's value and not a gap
        empty.loc[frame["worst_index"] != "", ["worst_value", "worst_exact"]] = False
    return to_csv(cells.mask(empty, "").to_numpy().tolist())


def _split(table: Table, data: bytes, place: str) -> tuple[pd.DataFrame, str]:
    text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig", errors="replace").read()
    header = _HEADER.search(text[:10_000])
    if not header:
        raise InputError(f"{place} has no line of column names in UTF-8 text. {_RESTORE}")
    separator = max(",;\t|", key=header[0].count)
    body, _, tail = text.rpartition("\n")
    if _is_cut_short(table, text.partition("\n")[0].split(","), tail):
        text = body
    above = text.count("\n", 0, header.start())
    try:
        cells = pd.read_csv(
            io.BytesIO(text[header.start() :].encode()),
            sep=separator,
            header=None,
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except ValueError as error:
        raise InputError(f"{place} is not a table: {str(error).strip()}. {_RESTORE}") from None
    cells.index += above + 1
    names = [name.strip(_BLANKS).lower() for name in cells.iloc[0]]
    for name in table.columns:
        if names.count(name) != 1 and (name in names or name not in LATER):
            problem = "repeats" if name in names else "lacks"
            raise InputError(f"{place} {problem} the column {name}. {_RESTORE}")
    cells = cells.set_axis(names, axis="columns").iloc[1:]
    cells = cells[(cells.to_numpy() != "").any(axis=1)]
    absent: dict[str, Any] = {name: "" for name in table.columns if name not in names}
    if "label" in absent:  # a detail starts with its label
        absent["label"] = [text.partition(":")[0] for text in cells[table.reason]]
    return cells.assign(**absent), separator


def _is_cut_short(table: Table, header: list[str], last_line: str) -> bool:
    """Whether a file that we wrote stops in the middle of a row. Other files are not judged."""
    if header not in (list(table.columns), [name for name in table.columns if name not in LATER]):
        return False
    cells = re.sub(r'"[^"]*("|$)', "", last_line).split(",")
    # A cut within `known` goes unseen, which is harmless: that cell is worked out again.
    return len(cells) != len(header) or cells[header.index("layout")] not in LAYOUTS


def _parser(table: Table, name: str, separator: str) -> Callable[[str], object]:
    dtype = table.columns[name]
    if name in table.choices:
        return partial(_choice, choices=table.choices[name])
    if dtype == TEXT:
        return unescape
    if dtype == FLOAT:
        return partial(_float, separator=separator)
    return partial(_whole, limit=2**63 if dtype == COUNT else 2**64)


def _choice(cell: str, choices: tuple[str, ...]) -> str:
    if cell.lower() not in choices:
        raise ValueError(f"not one of {', '.join(filter(None, choices))}")
    return cell.lower()


def _float(cell: str, separator: str) -> float:
    if not cell:
        return math.nan
    if "," in cell and separator == "," and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cell):
        raise ValueError("whose comma could mark decimals or thousands")
    try:
        # A spreadsheet takes -inf for a formula, and saves the error.
        return -math.inf if cell == "#NAME?" else float(cell.replace(",", "."))
    except ValueError:
        raise ValueError("not a plain number") from None


def _whole(cell: str, limit: int) -> int | None:
    if not cell:
        return None
    if not _WHOLE.fullmatch(cell):
        raise ValueError("not a whole number without separators")
    # Rounded to a few digits, the largest distances land just past the limit.
    return min(int(Decimal(cell.replace(",", "."))), limit - 1)

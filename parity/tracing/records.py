"""The files of a trace's calls and values: for each, four bytes of length and then MessagePack.

A sketch's lines stay in the file until they are needed, so that no trace need fit in memory.
"""

import os
import struct
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import msgspec
import numpy as np

from parity.core.errors import InputError
from parity.tracing.sketch import Lines, Sketch
from parity.worker.probes import KEPT, Array

Record = TypeVar("Record")
_LENGTH = struct.Struct("<I")
_ENCODER = msgspec.msgpack.Encoder(enc_hook=lambda x: np.ascontiguousarray(x, "<f8").data)


def encode(record: object) -> bytes:
    data = _ENCODER.encode(record)
    return _LENGTH.pack(len(data)) + data


def damaged(path: Path) -> InputError:
    return InputError(f"{path} is missing or damaged. Restore it, or trace the script again.")


class Records(Generic[Record]):
    def __init__(self, path: Path, kind: type[Record]) -> None:
        self._path, self._decoder = path, msgspec.msgpack.Decoder(kind, dec_hook=_to_array)
        if not path.is_file():
            raise damaged(path)
        try:
            self._file = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}.") from None
        weakref.finalize(self, os.close, self._file)

    def first(self, count: int) -> Iterator[tuple[Record, Callable[[], Record]]]:
        """Each with a function that reads it again."""
        start = 0
        for _ in range(count):
            record, end = self.read(start)
            yield record, partial(_reread, self, start)
            start = end

    def read(self, start: int) -> tuple[Record, int]:
        try:
            (length,) = _LENGTH.unpack(os.pread(self._file, _LENGTH.size, start))
            start += _LENGTH.size
            length = min(length, os.fstat(self._file).st_size)
            return self._decoder.decode(os.pread(self._file, length, start)), start + length
        except (OSError, struct.error, msgspec.DecodeError):
            raise damaged(self._path) from None


def left_in_file(x: Sketch, read: Callable[[], Record], pick: Callable[[Record], Sketch]) -> Sketch:
    rows = _StoredLines(lambda: pick(read()).rows)
    columns = _StoredLines(lambda: pick(read()).columns)
    return replace(x, rows=cast(Lines, rows), columns=cast(Lines, columns))


class _StoredLines:
    """Stands for `Lines`."""

    __slots__ = ("read",)

    def __init__(self, read: Callable[[], Lines | None]) -> None:
        self.read = read

    def __getattr__(self, name: str) -> Any:
        return getattr(self.read(), name)

    def run(self, *where: int) -> "_StoredLines | None":
        cut = _StoredLines(partial(_run, self, *where))
        return cut if cut.read() else None


@lru_cache(maxsize=64)
def _run(whole: _StoredLines, *where: int) -> Lines | None:
    return cast(Lines, whole.read()).run(*where)


@lru_cache(maxsize=256)
def _reread(records: Records[Any], start: int) -> Any:
    return records.read(start)[0]


def _to_array(_: type, data: bytes) -> Array:
    return np.frombuffer(data, "<f8").reshape(-1, KEPT)

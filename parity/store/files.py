"""The files of a run folder, and safe ways to read and replace them."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime, timezone
from itertools import count
from pathlib import Path

from parity.core.errors import InputError, SetupError

INFO = "run.json"
MARKDOWN, JUNIT, HTML = VIEWS = ("summary.md", "junit.xml", "report.html")


def read_file(path: Path) -> bytes:
    try:
        if not path.is_file():
            raise InputError(f"{path} is missing. Name a folder that `parity run` wrote.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


@contextmanager
def writing(path: Path, fix: str = "Mend that, or choose another --out.") -> Iterator[None]:
    try:
        yield
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"a file is in the way of {path}. Choose another --out.") from None
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}. {fix}") from None


def refuse_overwriting(folder: Path, names: Iterable[str]) -> None:
    """For a command to call before its work, not after."""
    with writing(folder):
        if folder.is_file():
            raise FileExistsError
        for name in names:
            if (folder / name).exists():
                raise InputError(f"{folder / name} would be overwritten. Choose another place.")


def replace_file(path: Path, data: bytes) -> None:
    """Leaves the old file or the new, never a part, and follows no link that the folder holds."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("xb") as file:
            file.write(data)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def fresh_folder(name: str) -> Path:
    safe = re.sub(r"[^A-Za-z0-9_]+", "-", name)[:60].strip("-") or "run"
    stem = f"{safe}-{datetime.now(timezone.utc):%Y%m%d-%H%M%S}"
    numbers = count(2)
    folder = Path("reports", stem)
    with writing(folder):
        folder.parent.mkdir(exist_ok=True)
        while True:
            try:
                folder.mkdir()
                return folder
            except FileExistsError:
                folder = folder.with_name(f"{stem}-{next(numbers)}")

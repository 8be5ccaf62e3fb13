"""Reading the files that a user names."""

from pathlib import Path

from parity.core.errors import InputError
from parity.core.sizes import show_size


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if len(data) > limit:
        raise InputError(f"{path} is past the limit of {show_size(limit)}. Split it, or trim it.")
    return data


def locate(text: str, folder: Path) -> Path:
    """Symlinks stay as they are: a virtual environment's interpreter is one."""
    if not text or "\0" in text:
        raise InputError(f"{text[:80]!r} is not a path. Name a file.")
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:
        raise InputError(f"{text[:80]!r} names no user's home. Write the path in full.") from None


def existing_file(text: str, folder: Path) -> Path:
    path = locate(text, folder)
    try:
        found = path.is_file()
    except OSError as error:
        raise InputError(f"cannot read {str(path)[:300]}: {error.strerror}.") from None
    if not found:
        raise InputError(f"there is no file {str(path)[:300]}. Paths are relative to the config.")
    return path

"""Reading the files that a user names."""

import re
import zipfile
from pathlib import Path

from parity.core.errors import InputError
from parity.core.sizes import show_size

TENSOR_SUFFIXES = {
    "npy": (".npy",),
    "npz": (".npz",),
    "safetensors": (".safetensors",),
    "torch": (".pt", ".pth", ".bin", ".ckpt"),
    "paddle": (".pdparams", ".pdtensor", ".pdopt"),
    "index": (".json",),
}
_FREE_MIB, _MOST_GROWTH = 256, 100  # of a tensor that is larger than its bytes in the file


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


def split_source(source: str) -> tuple[Path, str | None]:
    """`weights.safetensors:key` is a file and a key."""
    suffixes = "|".join(re.escape(x) for each in TENSOR_SUFFIXES.values() for x in each)
    match = re.fullmatch(rf"(.*?(?:{suffixes})):(.*)", source, re.IGNORECASE | re.DOTALL)
    file, key = (match[1], match[2] or None) if match else (source, None)
    try:
        return Path(file).expanduser(), key
    except RuntimeError:
        raise InputError(f"{file[:80]!r} names no user's home. Write the path in full.") from None


def refuse_growth(what: object, size: int, stored: int) -> None:
    if size // 2**20 > _FREE_MIB and size > stored * _MOST_GROWTH:
        raise InputError(
            f"{what} would grow from {show_size(stored)} to {show_size(size)}, past the limit of "
            f"{_MOST_GROWTH} times for over {_FREE_MIB} MiB. Save it dense, not compressed."
        )


def refuse_inflated(path: Path, key: str | None = None) -> None:
    """Reads only an archive's directory. Any other fault of the file is for its reader to name."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return
    members = [each for each in members if each.filename == f"{key}.npy"] or members
    stored = min(sum(each.compress_size for each in members), path.stat().st_size)
    refuse_growth(path, sum(each.file_size for each in members), stored)

"""One reader for each kind of tensor file. None of them runs the file's code."""

import json
import pickle
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from parity.core.errors import InputError
from parity.store import paddle_pickle
from parity.sweep.files import TENSOR_SUFFIXES, read_bytes, refuse_growth, refuse_inflated

_LISTED_KEYS = 20
_MOST_INDEX_BYTES = 2**26
# One dict may be saved under several keys, but the walk of a list that holds itself must end.
_MOST_VISITS = 16
_ZIP = b"PK\x03\x04"
# Before its zip format, torch.save began a file with a pickle of this number.
_OLD_TORCH = torch.serialization.MAGIC_NUMBER.to_bytes(10, "little")
_LAST_SAFE_PROTOCOL = 3  # PyTorch's safe reader lacks the opcodes of later pickles


def read_file(path: Path, key: str | None) -> object:
    """A tensor or an array, of whatever type the file holds."""
    suffix = path.suffix.lower()
    if suffix not in READERS:
        raise InputError(
            f"{path} is not a tensor file. These are read: {', '.join(READERS)} (the index of a "
            "sharded checkpoint). Any other pickle could run code."
        )
    if _head(path).startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    refuse_inflated(path, key)
    try:
        return READERS[suffix](path, key)
    except InputError:
        raise
    except Exception as error:  # each reader has errors of its own for a damaged file
        if "'<f1'" in str(error):
            raise InputError(
                f"NumPy cannot read back the e5m2 array in {path}. Save array.view('uint8') "
                "instead, and add --dtype e5m2."
            ) from None
        why = str(error).partition("\n")[0].partition(". ")[0][:150] or "it ends too early"
        raise InputError(
            f"{path} is cut short, pickled or not a {suffix} file ({why}). Save it again."
        ) from None


def _head(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(32)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def _read_npy(path: Path, key: str | None) -> object:
    _refuse_key(path, key)
    with path.open("rb") as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)


def _read_npz(path: Path, key: str | None) -> object:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as archive:
        return archive[_choose(path, key, archive.files)]


def _read_safetensors(path: Path, key: str | None) -> object:
    with safetensors.safe_open(path, "pt") as file:
        return file.get_tensor(_choose(path, key, file.keys()))


def _read_index(path: Path, key: str | None) -> object:
    """The index of a sharded checkpoint says which file beside it holds each key."""
    try:
        shards = dict(json.loads(read_bytes(path, _MOST_INDEX_BYTES))["weight_map"])
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: {error}. Restore the file.") from None
    except (KeyError, TypeError):
        raise InputError(
            f"{path} has no weight_map. Name a checkpoint's index, such as "
            "model.safetensors.index.json."
        ) from None
    key = _choose(path, key, shards)
    shard = Path(str(shards[key]))
    if shard.is_absolute() or ".." in shard.parts or READERS.get(shard.suffix) is _read_index:
        raise InputError(f"{path} puts {key} in {shard}, which is no shard in its folder.")
    return read_file(path.parent / shard, key)


def _read_torch(path: Path, key: str | None) -> object:
    head = _head(path)
    zipped = head.startswith(_ZIP)
    if not zipped and _OLD_TORCH not in head:
        raise InputError(
            f"{path} is cut short, or torch.save did not write it. Raw values have no shape, and a "
            "pickled object could run code. Save the tensor with torch.save or numpy.save."
        )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns of a pickle that it then refuses
            # Mapped, so that only the chosen tensor is read from the disk.
            mapped = zipped and not _is_compressed(path)
            stored = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError:
        raise _why_torch_refused(path, zipped) from None
    tensor = _pick(path, key, stored, torch.Tensor)
    # A sparse tensor, or a view that repeats its elements, is about to become dense.
    refuse_growth(path, tensor.numel() * tensor.element_size(), path.stat().st_size)
    return tensor.clone()


def _is_compressed(path: Path) -> bool:
    """Mapping such a file would take the compressed bytes for the values."""
    with zipfile.ZipFile(path) as archive:
        return any(each.compress_type != zipfile.ZIP_STORED for each in archive.infolist())


def _why_torch_refused(path: Path, zipped: bool) -> InputError:
    start = _head(path)
    if zipped:
        with zipfile.ZipFile(path) as archive:
            member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
            with archive.open(member) as stream:
                start = stream.read(2)
    if start[:1] == pickle.PROTO and start[1] > _LAST_SAFE_PROTOCOL:
        return InputError(
            f"{path} was saved with pickle protocol {start[1]}, which PyTorch's safe reader cannot "
            "take. Save it again with torch.save and no pickle_protocol."
        )
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipped else []
    if names:
        return _could_run_code(path, ", ".join(sorted(names)[:3]), "torch.save")
    return InputError(
        f"{path} is damaged, or holds a pickled object, which could run code. Save the tensors "
        "alone with torch.save."
    )


def _read_paddle(path: Path, key: str | None) -> object:
    if not _head(path).startswith(pickle.PROTO):
        raise InputError(
            f"{path} is cut short, or is not one of Paddle's pickles. Save it again with "
            "paddle.save and no use_binary_format."
        )
    try:
        with path.open("rb") as stream:
            stored = paddle_pickle.load(stream)
        array = _pick(path, key, stored, paddle_pickle.PickledArray)
        refuse_growth(path, array.size(), path.stat().st_size)
        return array.build()
    except paddle_pickle.ForbiddenName as error:
        raise _could_run_code(path, str(error), "paddle.save") from None


def _could_run_code(path: Path, names: str, saver: str) -> InputError:
    return InputError(
        f"{path} holds a pickled object ({names[:200]!r}), which could run code. Save the tensors "
        f"alone with {saver}."
    )


def _pick(path: Path, key: str | None, stored: object, leaf: type) -> Any:
    """The tensor under this key. `leaf` is the type that the file's tensors have."""
    if isinstance(stored, leaf):
        _refuse_key(path, key)
        return stored
    named = dict(_leaves(stored, "", leaf, Counter()))
    return named[_choose(path, key, named)]


def _leaves(
    stored: object, name: str, leaf: type, visits: Counter[int]
) -> Iterator[tuple[str, object]]:
    """Nested keys and list positions are joined with dots."""
    if isinstance(stored, leaf):
        yield name.removeprefix("."), stored
    elif isinstance(stored, Mapping | list | tuple) and visits[id(stored)] < _MOST_VISITS:
        visits[id(stored)] += 1
        for key, value in stored.items() if isinstance(stored, Mapping) else enumerate(stored):
            yield from _leaves(value, f"{name}.{key}", leaf, visits)


def _refuse_key(path: Path, key: str | None) -> None:
    if key:
        raise InputError(f"{path} holds one tensor, with no name. Remove :{key}.")


def _choose(path: Path, key: str | None, keys: Collection[str]) -> str:
    if not keys:
        raise InputError(f"{path} holds no tensor.")
    if key is None and len(keys) == 1:
        return next(iter(keys))
    if key is not None and key in keys:
        return key
    more = f" and {len(keys) - _LISTED_KEYS:,} more" if len(keys) > _LISTED_KEYS else ""
    listed = ", ".join(list(keys)[:_LISTED_KEYS]) + more
    if key is None:
        raise InputError(
            f"{path} holds {len(keys):,} tensors. Name one as {path}:KEY, from: {listed}."
        )
    # A checkpoint often puts `state_dict.` or `model.` before the key that people know.
    closest = [each for each in keys if each.endswith(f".{key}")] or get_close_matches(key, keys, 1)
    hint = f" Did you mean {closest[0]!r}?" if closest else ""
    raise InputError(f"{path}: unknown key {key[:200]!r}.{hint} Choose from: {listed}.")


_BY_KIND: dict[str, Callable[[Path, str | None], object]] = {
    "npy": _read_npy,
    "npz": _read_npz,
    "safetensors": _read_safetensors,
    "torch": _read_torch,
    "paddle": _read_paddle,
    "index": _read_index,
}
READERS = {suffix: read for kind, read in _BY_KIND.items() for suffix in TENSOR_SUFFIXES[kind]}

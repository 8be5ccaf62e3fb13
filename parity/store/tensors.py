"""The user's own tensors, from files or from memory. Reading one never runs code."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import safetensors
import torch

from parity.core.errors import InputError, bad_choice
from parity.core.formats import FORMATS, Format
from parity.numerics.tensors import torch_dtype

_SUFFIXES = (".npy", ".safetensors", ".pt", ".pth")
_DEEPEST_KEY = 20


def split_source(source: str) -> tuple[Path, str | None]:
    """`weights.safetensors:key` is a file and a key."""
    for suffix in _SUFFIXES:
        file, found, key = source.partition(f"{suffix}:")
        if found:
            return Path(file + suffix).expanduser(), key
    return Path(source).expanduser(), None


def read_tensor(source: str) -> torch.Tensor:
    path, key = split_source(source)
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise InputError(
            f"{path}: only .npy, .safetensors[:key] and .pt files are read, and never a pickle. "
            "Save it with numpy.save, safetensors or torch.save."
        )
    try:
        stream = path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    try:
        with stream, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns of a pickle that it then refuses
            if suffix == ".safetensors":
                with safetensors.safe_open(path, "pt") as file:
                    stored: object = file.get_tensor(_choose(source, key, file.keys()))
            elif suffix == ".npy":
                stored = np.lib.format.read_array(stream, allow_pickle=False)
            else:
                stored = torch.load(stream, map_location="cpu", weights_only=True)
    except InputError:
        raise
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds a pickled object, which could run code. Save the bare "
            "tensor with torch.save."
        ) from None
    except Exception as error:  # each reader has errors of its own for a damaged file
        why = str(error).partition("\n")[0].partition(". ")[0][:150] or "it ends too early"
        raise InputError(
            f"{path} is cut short, pickled or not a {suffix} file ({why}). Save it again."
        ) from None
    if isinstance(stored, Mapping | list | tuple):
        named = dict(_tensors_in(stored, ""))
        stored = named[_choose(source, key, list(named))]
    elif key and suffix != ".safetensors":
        raise InputError(f"{path} holds one tensor, with no name. Remove :{key}.")
    return as_tensor(stored, source)


def _tensors_in(stored: object, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Nested keys and list positions are joined with dots."""
    if isinstance(stored, torch.Tensor):
        yield name.removeprefix("."), stored
    elif isinstance(stored, Mapping | list | tuple) and name.count(".") < _DEEPEST_KEY:
        for key, value in stored.items() if isinstance(stored, Mapping) else enumerate(stored):
            yield from _tensors_in(value, f"{name}.{key}")


def _choose(source: str, key: str | None, keys: list[str]) -> str:
    if not keys:
        raise InputError(f"{source} holds no tensor.")
    if key is None and len(keys) == 1:
        return keys[0]
    if key is None:
        raise InputError(
            f"{source} holds {len(keys)} tensors. Name one as {source}:KEY, from: "
            f"{', '.join(keys[:20])}."
        )
    if key not in keys:
        raise InputError(f"{source}: {bad_choice('key', key, keys[:200])}")
    return key


def as_tensor(value: object, name: str) -> torch.Tensor:
    """A CPU tensor with the same bits, from a torch or Paddle tensor or an array."""
    if isinstance(value, str | Path):
        raise InputError(f"{name} must be an array or a tensor, not a path. Load it first.")
    try:
        held = (
            value.detach().to_dense().resolve_neg().cpu()
            if isinstance(value, torch.Tensor)
            else np.asarray(value)
        )
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} is not one tensor with values: {error}") from None
    if isinstance(held, torch.Tensor):
        tensor = held
    else:
        array = held
        # NumPy has no bf16: ml_dtypes's is saved as two raw bytes, and Paddle's as uint16.
        is_bf16 = array.dtype.name in ("bfloat16", "void16", "uint16")
        if not is_bf16 and (array.dtype.kind != "f" or array.itemsize > 8):
            raise _not_a_format(name, array.dtype)
        native = array.astype(array.dtype.newbyteorder("="), order="K")
        tensor = torch.from_numpy(native.view(np.int16) if is_bf16 else native)
        tensor = tensor.view(torch.bfloat16) if is_bf16 else tensor
    if tensor.dtype not in map(torch_dtype, FORMATS.values()):
        raise _not_a_format(name, tensor.dtype)
    return tensor


def _not_a_format(name: str, dtype: object) -> InputError:
    return InputError(f"{name} holds {dtype} values. Only {', '.join(FORMATS)} can be audited.")


def in_format(tensor: torch.Tensor, format: Format, name: str, flag: str) -> torch.Tensor:
    """The same values in the format that they really have. Nothing is ever rounded."""
    if (changed := _changed_by_rounding(tensor, format)).any():
        index = changed.nonzero()[0].tolist()
        raise InputError(
            f"{name}: {int(changed.sum()):,} values do not fit {flag} {format}, such as "
            f"{tensor[tuple(index)].item()!r} at {index}. Name the format that was really used."
        )
    return tensor.to(torch_dtype(format))


def fits(tensor: torch.Tensor, format: Format) -> bool:
    return not _changed_by_rounding(tensor, format).any()


def _changed_by_rounding(tensor: torch.Tensor, format: Format) -> torch.Tensor:
    return (tensor.to(torch_dtype(format)).to(tensor.dtype) != tensor) & ~tensor.isnan()

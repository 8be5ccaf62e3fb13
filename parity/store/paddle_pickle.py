"""Reads what `paddle.save` wrote, without Paddle and without running the file's code.

The file is a pickle of NumPy arrays. NumPy's own constructors can be made to build Python objects
from raw memory, so the pickle is given none of them. Each name that it may use stands for a class
or function here that only keeps its arguments.
"""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

# With pickle protocol 2 or 3, Paddle cuts an array of over 1 GiB into pieces, and lists them here.
_PIECES = "UnpackBigParamInfor@@"


class ForbiddenName(pickle.UnpicklingError):
    """The pickle asks for something that no array needs. The message is its name."""


class _Recorded:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class PickledArray(_Recorded):
    def size(self) -> int:
        """In bytes."""
        return len(self.state[-1])

    def build(self) -> NDArray[Any]:
        import ml_dtypes  # here, since it can add a second to the start of every command

        _, shape, recorded, by_columns, data = self.state
        spelling = recorded.state[1] + recorded.arguments[0]  # the byte order, then the type
        if not re.fullmatch(r"[<>|=][biufc]\d+", spelling):
            raise ForbiddenName(f"an array of {spelling[1:20]}")
        array = np.frombuffer(data, spelling).reshape(shape, order="F" if by_columns else "C")
        # Paddle has no uint16 of its own: that is how it writes bf16.
        return array.view(ml_dtypes.bfloat16) if array.dtype == np.uint16 else array


class _PiecedArray(PickledArray):
    def size(self) -> int:
        return sum(piece.size() for piece in self.arguments[1])

    def build(self) -> NDArray[Any]:
        shape, pieces = self.arguments
        return np.concatenate([piece.build() for piece in pieces]).reshape(shape)


def _tensor(pair: Any) -> Any:
    """A tensor is pickled as `tuple((name, array))`."""
    _, array = pair
    return array


def _dense_tensor(source: Any, names: Any = None) -> Any:
    """A tensor of a static graph is pickled as `eval("data", {"data": array})`."""
    if source != "data" or not isinstance(names, dict):
        raise ForbiddenName("builtins.eval")
    return names["data"]


def _bytes(text: str = "", _encoding: str = "") -> bytes:
    """Protocol 2 spells bytes as Latin-1 text."""
    return text.encode("latin-1")


_STAND_INS: dict[str, Callable[..., object]] = {
    "numpy.core.multiarray._reconstruct": PickledArray,
    "numpy.core.multiarray.scalar": _Recorded,
    "numpy.ndarray": _Recorded,
    "numpy.dtype": _Recorded,
    "collections.OrderedDict": OrderedDict,
    "builtins.tuple": _tensor,
    "builtins.eval": _dense_tensor,
    "builtins.bytes": _bytes,
    "_codecs.encode": _bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        # NumPy 2 and protocol 2 have their own names for these modules.
        module = module.replace("numpy._core", "numpy.core").replace("__builtin__", "builtins")
        if (stand_in := _STAND_INS.get(f"{module}.{name}")) is None:
            raise ForbiddenName(f"{module}.{name}")
        # A pickle may set attributes on what it is given, so it gets a wrapper of its own.
        return lambda *arguments: stand_in(*arguments)


def load(stream: IO[bytes]) -> object:
    """Dicts and lists as they were saved, with a PickledArray for each tensor."""
    stored = _Unpickler(stream).load()
    if isinstance(stored, dict):
        for key, cut in stored.pop(_PIECES, {}).items():
            stored[key] = _PiecedArray(cut["OriginShape"], list(map(stored.pop, cut["slices"])))
    return stored

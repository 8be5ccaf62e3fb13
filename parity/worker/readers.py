"""Loads the part of each op that reads a framework's calls: `ops/<op>/<framework>_calls.py`.

Those files run in the traced program, where `parity` may not be installed. So they are loaded by
path, import nothing of it, and keep to Python 3.9. Each has a dictionary `READERS`, by the name of
the framework's op. A reader raises NotImplementedError with the reason, if no case has the call.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .recorder import Unrecordable

_OPS = Path(__file__).resolve().parents[1] / "ops"


def load_readers(framework: str) -> dict[str, Any]:
    readers = {}
    for path in sorted(_OPS.glob(f"*/{framework}_calls.py")):
        spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
        assert spec is not None and spec.loader is not None
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        readers.update(module.READERS)
    return readers


def read(reader: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return reader(*arguments)
    except NotImplementedError as reason:
        raise Unrecordable(reason) from None

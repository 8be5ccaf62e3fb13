"""A run folder is data. What it names is started only if a config started it for this user."""

import contextlib
import hashlib
import json
from pathlib import Path

from parity.backends.launch import NUMERIC_VARIABLES
from parity.core.config import BackendSpec
from parity.native.build import cache_folder


def remember(spec: BackendSpec) -> None:
    if mark := _mark(spec):
        with contextlib.suppress(OSError):  # the run itself does not need it
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()


def is_trusted(spec: BackendSpec) -> bool:
    mark = _mark(spec)
    return mark is None or mark.exists()


def _mark(spec: BackendSpec) -> Path | None:
    """None if nothing in the spec can choose what code is loaded."""
    variables = {**spec.env, **spec.flags}
    risky = {name: value for name, value in variables.items() if name not in NUMERIC_VARIABLES}
    if not (spec.python or spec.function or risky):
        return None
    named = json.dumps([spec.python, spec.function, risky], sort_keys=True)
    return cache_folder() / "trusted" / hashlib.sha256(named.encode()).hexdigest()

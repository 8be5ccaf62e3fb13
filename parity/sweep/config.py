"""Finds a config and checks all of it, before any work starts."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity.core.arch import parse_arch
from parity.core.config import DEFAULT_BACKENDS, Config
from parity.core.errors import InputError, bad_choice
from parity.core.sizes import parse_size
from parity.core.values import parse_count, parse_name, parse_number, parse_positive, parse_switch
from parity.sweep.backends import read_backends, read_known, read_pairs
from parity.sweep.captured import unrecorded_calls
from parity.sweep.document import from_python, read_yaml
from parity.sweep.functions import with_pickled_functions
from parity.sweep.node import Node
from parity.sweep.sweeps import Sweeps

MAX_TIMEOUT = 1_000_000  # seconds; poll() takes milliseconds in 32 bits


def load_config(source: str | Path | Mapping[str, Any], *, needs_cases: bool = True) -> Config:
    """Takes a file, a folder that holds config.yaml, a shipped config's name, or a mapping.

    Raises InputError, naming the place and the fix.
    """
    if isinstance(source, Mapping):
        return _read(from_python(with_pickled_functions(source)), "config", Path(), needs_cases)
    path = _find(Path(os.path.expanduser(source)))  # noqa: PTH111 (Path's raises on `~typo`)
    name = path.absolute().parent.name if path.name == "config.yaml" else path.stem
    config = _read(read_yaml(path), name or path.stem, path.parent, needs_cases)
    unrecorded = unrecorded_calls(path)
    notes = [f"Not captured ({count:,}): {reason}." for reason, count in unrecorded.items()]
    return replace(config, unrecorded=unrecorded, notes=(*config.notes, *notes))


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).parent.parent
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _find(path: Path) -> Path:
    shipped = shipped_configs()
    name = path.name.removesuffix(".yaml")
    could_be_shipped = path.parent in (Path(), Path("configs"))
    try:
        if (path / "config.yaml").exists():
            return path / "config.yaml"
        if path.exists() and not path.is_dir():
            return path
    except OSError as error:
        raise InputError(f"cannot read {str(path)[:300]}: {error.strerror}.") from None
    if could_be_shipped and name in shipped:
        return shipped[name]
    if path.is_dir():
        raise InputError(f"the folder {path} holds no config.yaml. Name the config's file.")
    if could_be_shipped:
        raise InputError(f"there is no file {path}: {bad_choice('config', name, shipped)}")
    raise InputError(f"there is no file {path}. Check the path, or use: {', '.join(shipped)}.")


def _parse_timeout(text: str) -> float:
    if not 0 < (seconds := parse_number(text.removesuffix("s"))) <= MAX_TIMEOUT:
        raise InputError(f"this is out of range. Give seconds, above 0 and up to {MAX_TIMEOUT:,}.")
    return seconds


_SCALARS: dict[str, Callable[[str], Any]] = {
    "name": parse_name,
    "arch": parse_arch,
    "seed": parse_count,
    "probe": parse_switch,
    "timeout": _parse_timeout,
    "cpu_budget": parse_positive,
    "memory_budget": parse_size,
}


def _read(root: Node, name: str, folder: Path, needs_cases: bool) -> Config:
    given = root.fields(
        (*_SCALARS, "backends", "pairs", "sweeps", "known"), required=["sweeps"] * needs_cases
    )
    settings = {key: given[key].read(parse) for key, parse in _SCALARS.items() if key in given}
    settings.setdefault("name", name)
    backends = read_backends(given["backends"], folder) if "backends" in given else DEFAULT_BACKENDS
    names = [backend.name for backend in backends]
    if "pairs" in given:
        settings["pairs"] = read_pairs(given["pairs"], names)
    if "known" in given:
        settings["known"] = read_known(given["known"], names)
    sweeps = Sweeps(folder, settings.get("seed", 0))
    cases = sweeps.expand(given["sweeps"]) if "sweeps" in given else ()
    return Config(
        cases=cases,
        backends=backends,
        operand_files=sweeps.operand_files,
        left_out=tuple(sweeps.left_out),
        notes=tuple(sweeps.notes),
        layers=sweeps.layers,
        **settings,
    )

"""run.json, and what changed between two of them."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from parity.core.config import Known, LayerUse
from parity.core.errors import InputError
from parity.core.rows import Rank, RunInfo
from parity.core.sizes import show_size
from parity.store.files import INFO, read_file

FORMAT_VERSION = 1
Key = tuple[str, ...]
# Keys of the config that change no row.
_NOT_FACTS = {"positions", "named", "idle", "source_notes", "unrecorded", "ranks"}
_NOT_FACTS |= {"layers", "changed_on_gpu"}


@dataclass(frozen=True, slots=True)
class Scope:
    """The parts of the stored config that readers rely on."""

    backends: dict[str, dict[str, Any]] = field(default_factory=dict)
    pairs: list[tuple[str, str]] = field(default_factory=list)
    known: list[Known] = field(default_factory=list)
    only: str | None = None  # the glob of --only
    named: list[str] = field(default_factory=list)  # the backends that --backends named
    # In a hunt: each backend that ran no case, with the label and text of its commonest reason.
    idle: dict[str, tuple[str, str]] = field(default_factory=dict)
    source_notes: list[str] = field(default_factory=list)  # the notes on what a model left out
    probe: bool = True
    failure: str | None = None  # how a traced program ended, if it stopped early
    hunted: int = 0  # the cases that a hunt checked
    cut_short: bool = False  # the hunt ended before its time, so it cannot pass
    # In a shard: where each of its cases, in the order run, comes in the whole run.
    positions: list[int] | None = None
    ranks: list[Rank] = field(default_factory=list)  # of a finished `torchrun` job
    replicas: int = 0  # ranks that each ran every case
    # In `compare`, by case: where a model makes the call, and whether the workspace changed the
    # profile's sample of the real output.
    layers: dict[str, list[LayerUse]] = field(default_factory=dict)
    changed_on_gpu: dict[str, bool] = field(default_factory=dict)


def scope(info: RunInfo) -> Scope:
    return msgspec.convert(info.config, Scope)


def with_named(info: RunInfo, *others: RunInfo) -> RunInfo:
    """A backend that any part of a run named must run a case in the whole."""
    named = list(dict.fromkeys(name for each in (info, *others) for name in scope(each).named))
    return replace(info, config=info.config | {"named": named}) if named else info


def with_gaps_of(info: RunInfo, later: RunInfo) -> RunInfo:
    """What the config's sources left out, of which an older parity kept no record."""
    gaps = {key: later.config[key] for key in ("source_notes", "unrecorded") if key in later.config}
    return replace(info, config=info.config | gaps)


def with_ranks(info: RunInfo, ranks: Sequence[Rank]) -> RunInfo:
    records = [asdict(rank) for rank in ranks]
    return replace(info, config=info.config | {"ranks": records}) if ranks else info


def dump_info(info: RunInfo) -> bytes:
    return (
        json.dumps({"format_version": FORMAT_VERSION, **asdict(info)}, indent=2) + "\n"
    ).encode()


def read_info(folder: Path) -> RunInfo:
    path = folder / INFO
    data = read_file(path)
    try:
        stored = json.loads(data)
        version = stored.get("format_version") if isinstance(stored, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("it has no format_version")
        if version <= FORMAT_VERSION:
            return _checked(msgspec.convert(stored, RunInfo))
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise InputError(f"{path} is damaged: {error}. Restore it, or run again.") from None
    raise InputError(
        f"{path} has format version {version}, newer than the {FORMAT_VERSION} that this parity "
        "reads. Upgrade parity."
    )


def _checked(info: RunInfo) -> RunInfo:
    if len(info.shard) != 2 or not 1 <= info.shard[0] <= info.shard[1] or info.case_count < 0:
        raise ValueError("its shard or case_count is impossible")
    if any(name not in info.backends for pair in scope(info).pairs for name in pair):
        raise ValueError("a pair names a backend that it does not list")
    facts(info)  # nesting too deep to walk fails here, not in a view
    return info


def facts(info: RunInfo) -> dict[Key, Any]:
    """Everything that could change a row, flattened, as it would read back from JSON."""
    tree = {
        **{name: getattr(info, name) for name in ("command", "name", "arch", "device", "seed")},
        "machine": info.machine,
        "sources": info.sources,
        "backends": info.backends,
        "config": {key: value for key, value in info.config.items() if key not in _NOT_FACTS},
    }
    return _flatten(json.loads(json.dumps(tree)), ())


def _flatten(value: object, key: Key) -> dict[Key, Any]:
    if not isinstance(value, dict):
        return {} if value is None else {key: value}
    return {
        path: leaf
        for name, child in value.items()
        for path, leaf in _flatten(child, (*key, name)).items()
    }


def changes(old: RunInfo, new: RunInfo) -> dict[Key, str]:
    """Lines like `paddle workspace: 32 MiB -> 8.125 MiB`, by their place in run.json."""
    before, after = facts(old), facts(new)
    return {
        key: f"{_label(key)}: {show_fact(key[-1], before.get(key))} -> "
        f"{show_fact(key[-1], after.get(key))}"
        for key in {**before, **after}
        # Format 1 did not always record cuDNN's version.
        if before.get(key) != after.get(key) and (key in before or key[-1] != "cudnn")
    }


def _label(key: Key) -> str:
    if key[0] == "backends":
        return " ".join([key[1], *(key[3:] or key[2:])])
    return ".".join(key[1:] if key[0] in ("machine", "sources") else key)


def show_fact(name: str, value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int) and name.endswith("workspace") and 0 <= value < 2**64:
        return show_size(value)
    text = "unset" if value is None else str(value)
    return text if len(text) <= 120 else f"{text[:120]}..."

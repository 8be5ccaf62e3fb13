"""Whether the ranks were given one job, and which of them should give the same bits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from parity.core.errors import InputError
from parity.core.rows import Rank, RunInfo
from parity.store.info import Key, changes
from parity.store.merge import may_vary

_PATHS = ("function", "profile", "python")
_LISTED = 6  # differences


@dataclass(frozen=True, slots=True)
class Start:
    """What a rank tells rank 0 once its backends are running."""

    rank: Rank
    info: RunInfo


def grouped(starts: Sequence[Start], *, as_shards: bool = False) -> list[Rank]:
    """The ranks, each with its group. Raises InputError for a rank that has another job.

    Shards make one run, so they need one GPU model and the same libraries too.
    """
    first, groups, ranks = _portable(starts[0].info), dict[tuple[str, ...], int](), []
    for start in starts:
        changed = changes(first, _portable(start.info))
        changed = {key: text for key, text in changed.items() if key[-1] != "python"}
        foreign = [text for key, text in changed.items() if not _is_environment(key)]
        foreign += ["the list of cases"] * (start.info.cases_digest != first.cases_digest)
        fix = "Give every rank the same command, config and code, and a GPU if any has one."
        if as_shards and not foreign:
            foreign = [text for key, text in changed.items() if not may_vary(key)]
            fix = "Use like machines, or compare them with --replicate."
        if foreign:
            raise InputError(
                f"rank {start.rank.rank} on {start.rank.host} differs from rank 0 in "
                f"{'; '.join(foreign[:_LISTED])}. {fix}"
            )
        texts = tuple(changed.values())
        group = groups.setdefault(texts, len(groups))
        ranks.append(replace(start.rank, group=group, environment="; ".join(texts)))
    return ranks


def _is_environment(key: Key) -> bool:
    if key[0] == "sources":  # an installed library is named without a suffix
        return "." not in key[1].rpartition("'s ")[2]
    return key[0] in ("arch", "machine", "backends") and key != ("machine", "parity")


def _portable(info: RunInfo) -> RunInfo:
    """Each machine may keep the files in a place of its own. `sources` has their contents."""
    backends = {
        name: {key: Path(value).name if key in _PATHS else value for key, value in given.items()}
        for name, given in info.config["backends"].items()
    }
    return replace(info, name="", config=info.config | {"backends": backends, "operand_files": {}})

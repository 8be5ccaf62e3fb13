"""The cases for which `parity compare` could not tell whether the workspace changes the bits."""

from typing import Any

from parity.core.rows import RunInfo
from parity.cublas.profile import NOT_RECORDED
from parity.store import Run
from parity.store.info import scope


def replayed_pair(info: RunInfo) -> tuple[str, str] | None:
    """The replays at the large and the small size, if they stood in for a GPU."""
    if info.command != "compare" or info.device == "cuda":
        return None
    pairs = scope(info).pairs
    return next((x for x in pairs if all(info.traits(name).replays_profile for name in x)), None)


def changed_and_undecided(run: Run, pair: tuple[str, str]) -> tuple[list[str], dict[str, str]]:
    """Of one backend at the large and the small size: the cases whose bits change, and those that
    are undecided, with the reason. What a profile saw on the real GPU outweighs a sample here."""
    large, small = (rows_by_case(run, name) for name in pair)
    on_gpu = scope(run.info).changed_on_gpu if pair == replayed_pair(run.info) else {}
    pairs = run.pairs[(run.pairs["a"] == pair[0]) & (run.pairs["b"] == pair[1])]
    changed, undecided = [], {}
    for case, verdict in zip(pairs["case"].tolist(), pairs["verdict"].tolist(), strict=True):
        if verdict == "different" or on_gpu.get(case):
            changed.append(case)
        elif case not in on_gpu and (why := _why_undecided(small[case], large[case])):
            undecided[case] = why
    return changed, undecided


def decided_nothing(run: Run) -> bool:
    """Whether a `compare` had a GPU, or a profile of its target, and still has no answer."""
    info = run.info
    if pair := replayed_pair(info):
        is_own = info.backends[pair[0]].get("arch") == info.arch
        return is_own and len(changed_and_undecided(run, pair)[1]) == len(run.cases)
    if info.command != "compare" or info.device != "cuda":
        return False
    frameworks = [name for name in info.backends if info.traits(name).is_framework]
    pairs = run.pairs[run.pairs[["a", "b"]].isin(frameworks).all(axis="columns")]
    return set(pairs["verdict"]) == {"not_compared"}


def rows_by_case(run: Run, backend: str) -> dict[str, dict[Any, Any]]:
    rows = run.results[run.results["backend"] == backend].to_dict("records")
    return {row["case"]: row for row in rows}


def _why_undecided(small: dict[Any, Any], large: dict[Any, Any]) -> str:
    """For a case whose bits were not seen to differ. Empty if they are the same."""
    for row in (small, large):
        if row["status"] != "ok":
            return NOT_RECORDED if row["label"] == NOT_RECORDED else str(row["detail"])
    if small["plan"] != large["plan"] and small["output_hash"].startswith("partial:"):
        return "the order changes, but no computed element does. Raise --cpu-budget"
    return ""

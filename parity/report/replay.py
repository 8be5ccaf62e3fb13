"""The cases of `parity compare` that the workspace changes, by a profile's two recorded sizes."""

from dataclasses import dataclass
from typing import Any

from parity.core.arch import LARGE_WORKSPACE, SMALL_WORKSPACE
from parity.core.sizes import show_size
from parity.cublas.profile import NOT_RECORDED
from parity.report.parts import Entry, Section, Table, figure
from parity.store import Run
from parity.studies.compare import sized_name

SIZES = f"{show_size(SMALL_WORKSPACE)} against {show_size(LARGE_WORKSPACE)}"
_SMALL, _LARGE = (sized_name("cublas", size) for size in (SMALL_WORKSPACE, LARGE_WORKSPACE))


@dataclass(frozen=True, slots=True)
class Replay:
    profile: str
    gpu: str
    arch: str
    cublas: str
    changed: list[list[str]]  # rows of the table
    undecided: dict[str, str]  # each case's reason
    decided: int

    @property
    def source(self) -> str:
        return f"{self.gpu} with cuBLAS {self.cublas}"

    @property
    def unrecorded(self) -> bool:
        return NOT_RECORDED in self.undecided.values()


def read_replay(run: Run) -> Replay | None:
    """None unless this is a `compare` that replayed a profile in place of a GPU."""
    info = run.info
    if info.command != "compare" or info.device == "cuda" or _LARGE not in info.backends:
        return None
    small, large = (
        {row["case"]: row for row in run.results[run.results["backend"] == x].to_dict("records")}
        for x in (_SMALL, _LARGE)
    )
    pairs = run.pairs[(run.pairs["a"] == _LARGE) & (run.pairs["b"] == _SMALL)].to_dict("records")
    changed, undecided = [], {}
    for pair in pairs:
        case = pair["case"]
        if pair["verdict"] == "different":
            changed.append(_table_row(pair, small[case], large[case]))
        elif why := _why_undecided(small[case], large[case]):
            undecided[case] = why
    facts = info.backends[_LARGE]
    profile, arch, cublas = (str(facts.get(key)) for key in ("profile", "arch", "cublas"))
    gpu, decided = str(facts.get("gpu")), len(pairs) - len(undecided)
    return Replay(profile, gpu, arch, cublas, changed, undecided, decided)


def replay_tables(run: Run) -> list[Table]:
    if not (replay := read_replay(run)):
        return []
    own = replay.arch == run.info.arch
    title = f"Changed by the workspace on {replay.gpu}" + ("" if own else f", not {run.info.arch}")
    figures = ["algorithm", "slices", "elements"]
    caption = f"{SIZES}. The elements that differ, of those computed."
    return [Table(title, ["case"], figures, replay.changed, caption, brief=40)]


def replay_sections(run: Run) -> list[Section]:
    undecided = replay.undecided if (replay := read_replay(run)) else {}
    return [Section("Undecided", [Entry(f"{case}: {why}") for case, why in undecided.items()])]


def _why_undecided(small: dict[Any, Any], large: dict[Any, Any]) -> str:
    """For a case whose bits were not seen to differ. Empty if they are the same."""
    for row in (small, large):
        if row["status"] != "ok":
            return NOT_RECORDED if row["label"] == NOT_RECORDED else str(row["detail"])
    if small["plan"] != large["plan"] and small["output_hash"].startswith("partial:"):
        return "the order changes, but no computed element does. Raise --cpu-budget"
    return ""


def _table_row(pair: dict[Any, Any], small: dict[Any, Any], large: dict[Any, Any]) -> list[str]:
    return [
        pair["case"],
        f"{small['algorithm']}, {large['algorithm']}",
        f"{figure(small['splits'])}, {figure(large['splits'])}",
        f"{figure(pair['mismatched'])}/{figure(pair['compared'])}",
    ]

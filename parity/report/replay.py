"""The cases of `parity compare` that the workspace changes, by a profile's two recorded sizes."""

from dataclasses import dataclass
from typing import Any

from parity.core.arch import LARGE_WORKSPACE, SMALL_WORKSPACE
from parity.core.sizes import show_size
from parity.cublas.profile import NOT_RECORDED
from parity.findings.undecided import replayed_pair, rows_by_case, undecided
from parity.report.parts import Entry, Section, Table, figure
from parity.store import Run

SIZES = f"{show_size(SMALL_WORKSPACE)} against {show_size(LARGE_WORKSPACE)}"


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
    if not (names := replayed_pair(info)):
        return None
    large, small = (rows_by_case(run, name) for name in names)
    pairs = run.pairs[(run.pairs["a"] == names[0]) & (run.pairs["b"] == names[1])]
    differing = pairs[pairs["verdict"] == "different"].to_dict("records")
    changed = [_table_row(each, small[each["case"]], large[each["case"]]) for each in differing]
    reasons, facts = undecided(run, names), info.backends[names[0]]
    profile, arch, cublas = (str(facts.get(key)) for key in ("profile", "arch", "cublas"))
    gpu, decided = str(facts.get("gpu")), len(pairs) - len(reasons)
    return Replay(profile, gpu, arch, cublas, changed, reasons, decided)


def replay_tables(run: Run) -> list[Table]:
    if not (replay := read_replay(run)):
        return []
    own = replay.arch == run.info.arch
    title = f"Changed by the workspace on {replay.gpu}" + ("" if own else f", not {run.info.arch}")
    figures = ["algorithm", "slices", "elements"]
    caption = f"{SIZES}. The elements that differ, of those computed."
    return [Table(title, ["case"], figures, replay.changed, caption, brief=40)]


def replay_sections(run: Run) -> list[Section]:
    reasons = replay.undecided if (replay := read_replay(run)) else {}
    return [Section("Undecided", [Entry(f"{case}: {why}") for case, why in reasons.items()])]


def _table_row(pair: dict[Any, Any], small: dict[Any, Any], large: dict[Any, Any]) -> list[str]:
    return [
        pair["case"],
        f"{small['algorithm']}, {large['algorithm']}",
        f"{figure(small['splits'])}, {figure(large['splits'])}",
        f"{figure(pair['mismatched'])}/{figure(pair['compared'])}",
    ]

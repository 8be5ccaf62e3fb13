"""The cases and layers of `parity compare` whose bits the workspace changes."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from parity.core.arch import LARGE_WORKSPACE, SMALL_WORKSPACE
from parity.core.sizes import show_size
from parity.findings.marks import is_sample
from parity.findings.undecided import changed_and_undecided, replayed_pair, rows_by_case
from parity.report.parts import Table, figure, formats
from parity.store import Run
from parity.store.info import scope
from parity.studies.compare import sized_name

SIZES = f"{show_size(SMALL_WORKSPACE)} against {show_size(LARGE_WORKSPACE)}"
_PASSES = {"": "forward", "a": "input grad", "b": "weight grad", "c": "bias grad"}
_SAME, _UNDECIDED, _UNSEEN = "same", "?", "1+"
_Pair = dict[Any, Any]  # a row of pairs.csv


@dataclass(frozen=True, slots=True)
class Changes:
    """Of one backend at the two sizes: a profile's replay, or on a GPU, PyTorch."""

    backends: tuple[str, str]  # at the large size and at the small one
    profile: str  # empty on a GPU
    gpu: str
    arch: str
    cublas: str
    changed: dict[str, _Pair]  # by case
    undecided: dict[str, str]  # each case's reason
    decided: int

    @property
    def source(self) -> str:
        return f"{self.gpu} with cuBLAS {self.cublas}"


def read_changes(run: Run) -> Changes | None:
    """None if no such backend ran at both sizes."""
    info = run.info
    names = sized_name("torch", LARGE_WORKSPACE), sized_name("torch", SMALL_WORKSPACE)
    if (names := replayed_pair(info) or names) not in scope(info).pairs:
        return None
    pairs = run.pairs[(run.pairs["a"] == names[0]) & (run.pairs["b"] == names[1])]
    by_case = {row["case"]: row for row in pairs.to_dict("records")}
    cases, undecided = changed_and_undecided(run, names)
    machine = {"profile": "", "gpu": info.machine.get("gpu"), "arch": info.machine.get("gpu_arch")}
    facts = machine | info.backends[names[0]]
    profile, gpu, arch, cublas = (str(facts.get(x)) for x in ("profile", "gpu", "arch", "cublas"))
    changed, decided = {case: by_case[case] for case in cases}, len(pairs) - len(undecided)
    return Changes(names, profile, gpu, arch, cublas, changed, undecided, decided)


def change_tables(run: Run, changes: Changes) -> list[Table]:
    """Each says where its figures come from, since it may be pasted alone."""
    title = f"Changed by the workspace on {changes.gpu}"
    title += "" if changes.arch == run.info.arch else f", not {run.info.arch}"
    how = "replayed on a CPU" if changes.profile else "under PyTorch"
    origin = f"{SIZES}, with cuBLAS {changes.cublas} {how}."
    if is_sample(run.results[run.results["backend"] == changes.backends[0]]).any():
        origin += " Large cases are sampled, so max ULP is a lower bound."
    tables = [_by_layer(run, changes, title, origin), _by_case(run, changes, title, origin)]
    return [table for table in tables if table.rows]


def _by_case(run: Run, changes: Changes, title: str, origin: str) -> Table:
    large, small = (rows_by_case(run, name) for name in changes.backends)
    rows = []
    # Most fp32 cases change, and would push the few 16-bit ones off the screen.
    for case in sorted(changes.changed, key=lambda case: small[case]["dtype"] in ("fp32", "fp64")):
        sides, pair = (small[case], large[case]), changes.changed[case]
        algorithms = ", ".join(row["algorithm"] or "-" for row in sides)
        slices = ", ".join(figure(row["splits"]) for row in sides)
        elements = f"{figure(pair['mismatched'])}/{figure(pair['compared'])}"
        rows.append([case, algorithms, slices, elements, _max_ulp([pair])])
    in_layers = changes.changed.keys() <= scope(run.info).layers.keys()
    figures = ["algorithm", "slices", "elements", "max ULP"]
    return Table(title, ["case"], figures, rows, origin, brief=0 if in_layers else len(rows))


def _by_layer(run: Run, changes: Changes, title: str, origin: str) -> Table:
    """A row for each pass of a layer that changes, and then one for each layer that does not."""
    layers = scope(run.info).layers
    format_of = dict(zip(run.results["case"], formats(run.results), strict=True))
    has_formats = len({format_of[case] for case in format_of.keys() & layers.keys()}) > 1
    cases: dict[str, dict[str, dict[int, list[str]]]] = defaultdict(dict)  # by layer, pass, tokens
    for case, uses in layers.items():
        for use in uses:
            name = _PASSES.get(use.grad, use.grad) + f", {format_of.get(case)}" * has_formats
            cases[use.layer].setdefault(name, defaultdict(list))[use.tokens].append(case)
    tokens = sorted({use.tokens for uses in layers.values() for use in uses})

    def cell(cases: list[str]) -> str:
        if pairs := [changes.changed[case] for case in cases if case in changes.changed]:
            return _max_ulp(pairs)
        is_open = any(case in changes.undecided or case not in format_of for case in cases)
        return _UNDECIDED if is_open else _SAME if cases else "-"

    changing, steady, is_abridged = [], [], False
    for layer, passes in cases.items():
        rows = [[layer, name, *(cell(each[x]) for x in tokens)] for name, each in passes.items()]
        if differing := [row for row in rows if set(row[2:]) - {_SAME, "-"}]:
            changing += differing
            is_abridged |= len(differing) < len(rows)
        else:
            steady.append([layer, "all", *rows[0][2:]])
    rows = [*changing, *steady]
    cells = {text for row in rows for text in row[2:]}
    has_bias = any("addend=" in case for case in layers)
    caption = f"Max ULP at each number of tokens: {origin}"
    caption += " Passes with no row are the same." * is_abridged
    caption += f" {_UNSEEN}: the bits changed on the GPU, but not in the sample." * (
        _UNSEEN in cells
    )
    caption += " With a bias, the forward pass has cuBLASLt's own workspace." * has_bias
    caption += f" {_UNDECIDED}: undecided." * (_UNDECIDED in cells)
    return Table(title, ["layer", "pass"], [f"{x:,}" for x in tokens], rows, caption, len(rows))


def _max_ulp(pairs: list[_Pair]) -> str:
    seen = [pair["max_ulp"] for pair in pairs if pair["verdict"] == "different"]
    return figure(max(seen, key=lambda ulp: ulp or 0)) if seen else _UNSEEN

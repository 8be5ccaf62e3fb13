"""Turns thousands of rows into a few findings, and findings into an exit status."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from parity.core.config import Known
from parity.core.errors import bad_choice
from parity.core.rows import FAIL_LEVELS, RunInfo
from parity.findings.coverage import NOT_RUN, stopped_early, untested
from parity.findings.known import Setup, accepts, is_about, reason_for
from parity.findings.undecided import decided_nothing
from parity.store import Run
from parity.store.info import scope
from parity.worker.unseen import UNJUDGED

KINDS = ("wrong", "crash", "error", "timeout", "reduced", "different")  # gravest first
_FAILING = {"wrong": KINDS[:4], "reduced": KINDS[:5], "different": KINDS, "never": ()}


@dataclass(frozen=True, slots=True)
class Finding:
    """Rows of one kind, on one backend or pair, that have the same label."""

    kind: str
    who: tuple[str, ...]  # a backend, or a pair
    label: str
    count: int
    example: str  # the smallest case
    detail: str  # the example's, without its label
    known: str = ""  # the reason why it is accepted


@dataclass(frozen=True, slots=True)
class Marked:
    """A run's frames, with the columns `finding` (one of KINDS, or "") and `known` (a reason).

    Pairs also get `counted`, and `detail` for their cause.
    """

    results: pd.DataFrame
    pairs: pd.DataFrame
    stale: list[Known]  # their cases ran, and the finding did not occur

    def findings(self) -> list[Finding]:
        found = [
            finding
            for rows in (self.results, self.pairs)
            for finding in group(rows[rows["finding"] != ""], "finding")
        ]
        return sorted(found, key=lambda each: (bool(each.known), KINDS.index(each.kind)))

    def not_run(self) -> list[Finding]:
        return group(self.results[self.results["status"].isin(NOT_RUN)], "status")


def mark(run: Run) -> Marked:
    results, pairs = run.results, run.pairs
    ran = results["status"] == "ok"
    outcome = results["verdict"].where(ran, results["status"])
    results = results.assign(finding=outcome.where(outcome.isin(KINDS), ""), known="")

    # The twin stands for a GPU and a framework on the CPU does not, so they are expected to differ.
    counted = pd.Series(True, index=pairs.index)
    modelled, host = (
        results.loc[results["fidelity"].isin(fidelities), "backend"].unique()
        for fidelities in (["modelled", "replayed"], ["host"])
    )
    for one, other in (("a", "b"), ("b", "a")):
        counted &= ~(pairs[one].isin(modelled) & pairs[other].isin(host))
    differs = counted & (pairs["verdict"] == "different")
    pairs = pairs.assign(
        finding=pairs["verdict"].where(differs, ""),
        known="",
        counted=counted,
        detail=pairs["cause"],
    )

    entries = scope(run.info).known
    met: dict[Known, bool] = {}
    # A sample, or a run without the probe, cannot show that a known fault is gone.
    seen_whole = ran & ~is_sample(results) & scope(run.info).probe
    for rows, judged in ((results, seen_whole), (pairs, was_compared(pairs))) if entries else ():
        rows["known"] = _reasons(entries, run.info, rows, judged, met)
    return Marked(results, pairs, [known for known in entries if met.get(known) is False])


def _reasons(
    entries: Sequence[Known],
    info: RunInfo,
    rows: pd.DataFrame,
    judged: "pd.Series[bool]",
    met: dict[Known, bool],
) -> "pd.Series[str]":
    """Also notes in `met`, for each entry whose cases ran, whether its finding occurred."""
    reasons, setup = [], Setup(info.device, info.backends)
    columns = (rows[name].tolist() for name in ("case", "finding", "label", *who_columns(rows)))
    for was_judged, case, finding, label, *who in zip(judged.tolist(), *columns, strict=True):
        about = [known for known in entries if is_about(known, setup, case, who)]
        for known in about if was_judged or finding else ():
            occurred = bool(finding) and accepts(known, finding, label)
            if occurred or was_judged:
                met[known] = occurred or met.get(known, False)
        reasons.append(finding and reason_for(about, setup, case, who, finding, label))
    return pd.Series(reasons, index=rows.index, dtype=str)


def was_compared(pairs: pd.DataFrame) -> "pd.Series[bool]":
    """The marked pairs that count, and of which both sides ran."""
    return pairs["counted"] & (pairs["verdict"] != "not_compared")


def is_sample(results: pd.DataFrame) -> "pd.Series[bool]":
    return results["output_hash"].str.startswith("partial:")


def has_kernel(info: RunInfo, who: Sequence[str]) -> bool:
    return any(info.traits(name).follows_plans for name in who)


def who_columns(rows: pd.DataFrame) -> list[str]:
    return ["backend"] if "backend" in rows else ["a", "b"]


def particulars(rows: pd.DataFrame) -> "pd.Series[str]":
    """Each row's detail without its label."""
    pairs = zip(rows["label"].tolist(), rows["detail"].tolist(), strict=True)
    texts = [detail[len(label) + 1 :].strip() for label, detail in pairs]
    return pd.Series(texts, index=rows.index, dtype=str)


def group(rows: pd.DataFrame, kind_column: str) -> list[Finding]:
    """Groups marked rows by kind, backend or pair, and label; the largest group comes first."""
    if rows.empty:
        return []
    who = who_columns(rows)
    # A label should hold no figures. Where one does, they must not split the group.
    shapes = {label: re.sub(r"\b\d[\d.,x]*\b", "#", label) for label in rows["label"].unique()}
    work = rows[["batch", "m", "n", "k"]].astype(float).prod(axis="columns")
    rows = rows.assign(shape=rows["label"].map(shapes), work=work)
    groups = rows.sort_values(["work", "case"]).groupby([kind_column, *who, "shape", "known"])
    examples = groups.head(1).assign(size=groups["case"].transform("size"), text=particulars)
    found = [
        Finding(
            kind=row[kind_column],
            who=tuple(row[column] for column in who),
            label=row["label"],
            count=row["size"],
            example=row["case"],
            detail=row["text"],
            known=row["known"],
        )
        for row in examples.to_dict("records")
    ]
    return sorted(found, key=lambda each: (-each.count, each.who, each.label))


def find(run: Run) -> list[Finding]:
    """The gravest come first, and the known ones last."""
    return mark(run).findings()


def failing_kinds(fail_on: str) -> tuple[str, ...]:
    if fail_on not in FAIL_LEVELS:
        raise bad_choice("--fail-on level", fail_on, FAIL_LEVELS)
    return _FAILING[fail_on]


def exit_status(run: Run, fail_on: str = "wrong") -> int:
    failing, marked = failing_kinds(fail_on), mark(run)
    if any(each.kind in failing and not each.known for each in marked.findings()):
        return 1
    if status := status_of_ranks(run.info, fail_on):
        return status
    if lacks_pairs(marked, fail_on) or untested(run) or decided_nothing(run) or stopped_early(run):
        return 3
    has_results = (run.results["status"] == "ok").any() or hunted(run.info)
    return 0 if has_results and not failed_to_judge(run.info) else 3


def failed_to_judge(info: RunInfo) -> bool:
    """Whether a trace left out a call because its judge failed."""
    reasons = info.config.get("unrecorded", {}) if info.command == "trace" else {}
    return any(reason.startswith(UNJUDGED) for reason in reasons)


def status_of_ranks(info: RunInfo, fail_on: str) -> int:
    """Bits that differ from most like ranks' fail by default: that is how a faulty GPU shows."""
    failing, ranks = failing_kinds(fail_on), scope(info).ranks
    names = ["failed", "differing"] * bool(failing) + ["undecided", "apart"] * (
        "different" in failing
    )
    if any(rank.counts.get(name) for rank in ranks for name in names):
        return 1
    return 3 if any(rank.idle for rank in ranks) else 0


def lacks_pairs(marked: Marked, fail_on: str) -> bool:
    return fail_on == "different" and not was_compared(marked.pairs).any()


def hunted(info: RunInfo) -> int:
    """The cases that a hunt checked. Its folder holds only those that failed."""
    return scope(info).hunted

"""For each backend, the ranges of M that share bits, and what else changes them."""

from collections.abc import Sequence
from dataclasses import astuple, fields
from itertools import groupby, pairwise
from pathlib import Path

from parity.core.rows import FAULTS
from parity.findings.coverage import NOT_RUN
from parity.report.conclusion import qualified
from parity.report.coverage import not_tested, why_untested
from parity.report.markdown import to_markdown
from parity.report.parts import Entry, Section, Summary, Table, listed
from parity.store.columns import to_csv
from parity.store.files import MARKDOWN, replace_file, writing
from parity.studies.invariance import UNSPLIT, Invariance, Reading
from parity.studies.invariance_attention import CALLS as ATTENTION_CALLS

_TABLE = "invariance.csv"
FILES = (_TABLE, MARKDOWN)
_QUESTIONS = ["M", "position", "call", "run"]
_OF_A_TOKEN = ["batch", "masked keys", "prefill or decode", "run"]
_NOT_JUDGED = "Bits are compared, not judged. `parity run CONFIG` says whether they are right."
_RANGES_SHOWN = 24


def summarize_invariance(found: Invariance) -> Summary:
    case, target, cost = found.case, found.target, found.cost
    rows, ranges, missing = [], [], _did_not_run(found)
    for name, fidelity in found.fidelities.items():
        ran = found.results(name)
        rows.append([name, fidelity, *_answers(ran)])
        if groups := _ranges([each for each in ran if each.call == "mm"]):
            ranges.append(Entry(f"{name}: {groups}"))

    varying = [row[0] for row in rows if "yes" in row[2:]]
    most = max(each.m for each in found.readings)
    price = "Its cost in speed is measured only on a GPU."
    if cost:
        ratios = listed([f"{ratio:.2f}x at M = {m}" for m, ratio in cost.items()])
        price = f"Beside the usual workspace it takes {ratios}."
    sections = [
        Section(f"Ranges of M that share bits, in mm, up to {most:,}", ranges, len(ranges)),
        Section("Did not run", missing, len(missing)),
    ]
    return Summary(
        title=f"Mx{case.n}x{case.k} {case.dtype} {case.layout} for {target.arch}, on "
        + target.machine().get("gpu", "the CPU"),
        conclusion=_conclusion(found, varying, most),
        tone="warn" if varying or missing else "good",
        tables=[Table("Do the bits depend on ...?", ["backend", "fidelity"], _QUESTIONS, rows)],
        sections=[section for section in sections if section.entries],
        notes=[
            "Ranges joined by + share bits. Between two tested sizes that agree, M is not tested. "
            "A larger weight lowers the largest M.",
            f"{UNSPLIT.name} is our kernel with workspace 0, which never splits K. {price}",
            _NOT_JUDGED,
        ],
    )


def summarize_attention(found: Invariance) -> Summary:
    case, missing = found.case, _did_not_run(found)
    rows = [
        [name, fidelity, *_attention_answers(found.results(name))]
        for name, fidelity in found.fidelities.items()
    ]
    varying = [row[0] for row in rows if "yes" in row[2:]]
    first = (
        f"A token's bits are not invariant in {listed(varying)}"
        if varying
        else "No token's bits changed"
    )
    tried = {
        call: listed([f"{m:,}" for m in sorted({x.m for x in found.readings if x.call == call})])
        for call in ATTENTION_CALLS
    }
    return Summary(
        title=f"Token {case.n:,}, with {case.batch[1]} heads of {case.k} in {case.dtype}, on "
        + found.target.machine().get("gpu", "the CPU"),
        conclusion=[_qualified(found, first, bool(varying)), *why_untested(found.untested)],
        tone="warn" if varying or missing else "good",
        tables=[Table("Do the bits depend on ...?", ["backend", "fidelity"], _OF_A_TOKEN, rows)],
        sections=[Section("Did not run", missing, len(missing))] * bool(missing),
        notes=[
            "Tried: "
            + "; ".join(f"{x} with {tried[x]} {unit}" for x, unit in ATTENTION_CALLS.items())
            + ".",
            _NOT_JUDGED,
        ],
    )


def _attention_answers(ran: Sequence[Reading]) -> list[str]:
    def changes(*calls: str) -> list[bool]:
        own = ([each.row_hash for each in ran if each.call == call] for call in calls)
        return [before != after for hashes in own for before, after in pairwise(hashes)]

    alone = {x.row_hash for x in ran if x.call == "decode" and x.m == 1}
    prefills = [x.row_hash for x in ran if x.call == "batched prefill" and x.m == 1]
    positions = [
        not x.same_in_every_position
        for x in ran
        if ATTENTION_CALLS[x.call] == "samples" and x.m > 1
    ]
    return _yes_or_no(
        changes("decode", "batched prefill") + positions,
        changes("prefill", "masked cache"),
        [each not in alone for each in prefills if alone],
        [not each.same_when_repeated for each in ran],
    )


def _did_not_run(found: Invariance) -> list[Entry]:
    calls: dict[tuple[str, str, str], set[str]] = {}
    for each in (x for x in found.readings if x.status != "ok"):
        calls.setdefault((each.backend, each.status, each.detail), set()).add(each.call)
    order = list(found.fidelities)
    return [
        Entry(f"{name}, {listed(sorted(calls[name, status, detail]))}: {detail}", status)
        for name, status, detail in sorted(calls, key=lambda key: (order.index(key[0]), key))
    ]


def write_invariance(folder: Path, summary: Summary, readings: Sequence[Reading]) -> None:
    header = [field.name for field in fields(Reading)]
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        replace_file(folder / _TABLE, to_csv([header, *map(astuple, readings)]))
        replace_file(folder / MARKDOWN, to_markdown([summary]).encode())


def _conclusion(found: Invariance, varying: Sequence[str], most: int) -> list[str]:
    untested = found.untested
    first = f"No row's bits changed, up to M = {most:,}"
    if varying:
        first = f"A row's bits are not invariant in {listed(varying)}"
    lines = [_qualified(found, first, bool(varying)), *why_untested(untested)]
    for name in (name for name in found.asked_about if name not in untested):
        if len(sizes := found.sizes(name)) < 2:
            lines.append(f"{name} ran `mm` at fewer than two M, so there is nothing to compare.")
        elif max(sizes) < most:
            lines.append(f"{name} ran only up to M = {max(sizes):,}.")
    others = [name for name in found.fidelities if not found.results(name) and name not in untested]
    return [*lines, f"{listed(others)} ran no case."] if others else lines


def _qualified(found: Invariance, first: str, varies: bool) -> str:
    missing = {"ended in a fault": FAULTS, "did not run": NOT_RUN}
    gaps = [
        f"{count:,} of {len(found.readings):,} calls {what}"
        for what, statuses in missing.items()
        if (count := sum(each.status in statuses for each in found.readings))
    ]
    if found.unanswered and not varies:
        first = not_tested(found.unanswered)
    return qualified(first.strip(), gaps)


def _answers(ran: Sequence[Reading]) -> list[str]:
    by_size = {each.m: each.row_hash for each in ran if each.call == "mm"}
    calls = [each for each in ran if each.call != "mm" and each.m in by_size]
    return _yes_or_no(
        [before != after for before, after in pairwise(by_size.values())],
        [not each.same_in_every_position for each in ran if each.m > 1],
        [each.row_hash != by_size[each.m] for each in calls],
        [not each.same_when_repeated for each in ran],
    )


def _yes_or_no(*evidence: Sequence[bool]) -> list[str]:
    return ["yes" if any(changed) else "no" if changed else "not run" for changed in evidence]


def _ranges(readings: Sequence[Reading]) -> str:
    spans: dict[str, list[str]] = {}
    for row_hash, run in groupby(readings, lambda each: each.row_hash):
        sizes = [each.m for each in run]
        span = f"{sizes[0]}-{sizes[-1]}" if len(sizes) > 1 else str(sizes[0])
        spans.setdefault(row_hash, []).append(span)
    groups = ["+".join(each) for each in spans.values()]
    more = f", and {len(groups) - _RANGES_SHOWN} more" if len(groups) > _RANGES_SHOWN else ""
    return ", ".join(groups[:_RANGES_SHOWN]) + more

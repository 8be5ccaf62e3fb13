"""What there is to say about two aligned traces, and the files that say it."""

import math
import shlex
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path

import pandas as pd

from parity.report.align_html import to_html
from parity.report.markdown import to_markdown
from parity.report.parts import Entry, Section, Summary, Table, counted, figure
from parity.report.trace import place_of, wrong_calls
from parity.store.columns import to_csv
from parity.store.files import HTML, INFO, MARKDOWN, refuse_overwriting, replace_file, writing
from parity.tracing.align import Alignment
from parity.tracing.origins import ORIGINS, Ruling
from parity.tracing.pairing import ALIKE

CALLS = "calls.csv"
_MEANINGS = {
    "unmatched": "no such call on the other side",
    "weights": "a parameter differs",
    "between": "made between two matmuls",
    "none": "identical outputs",
    "call": "made by the matmul itself",
    "upstream": "follows from earlier ones",
}
_WHERE = {"weights": "at a parameter", "between": "between two matmuls"}


def write_alignment(alignment: Alignment, folder: Path) -> None:
    refuse_overwriting(folder, (INFO,))  # a trace's own views have the same names
    if not (folder / CALLS).exists():  # an earlier alignment is replaced
        refuse_overwriting(folder, (MARKDOWN, HTML))
    calls, summary = alignment.calls, summarize_alignment(alignment)
    cells = [[None if pd.isna(x) else x for x in row] for row in calls.astype(object).to_numpy()]
    files = {
        CALLS: to_csv([list(calls.columns), *cells]),
        MARKDOWN: to_markdown([summary]).encode(),
        HTML: to_html(calls, summary).encode(),
    }
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            replace_file(folder / name, data)


def summarize_alignment(alignment: Alignment) -> Summary:
    traces = {"A": alignment.a, "B": alignment.b}
    wrong = [entry for side, x in traces.items() for entry in wrong_calls(x.run, f"{side}: ")]
    calls = [x for x in alignment.rulings if x.origin == "call" and not x.is_rounding]
    unmatched = alignment.calls[alignment.calls["origin"] == "unmatched"]
    conclusion, context, tone = _conclusion(alignment, calls)
    if wrong:
        lead = f"{counted(len(wrong), 'call')} gave a wrong result, first {wrong[0].text}."
        conclusion, tone = [lead, *conclusion], "bad"
    sections = [
        Section("Wrong calls", wrong),
        Section("Later faults", [_entry(each, "bad") for each in alignment.faults[1:]], brief=3),
        Section("Calls that differ by more than rounding", [_entry(x, "warn") for x in calls], 3),
        Section("Unmatched", list(_unmatched(alignment, unmatched)), brief=4),
    ]
    if not alignment.are_related:  # whatever was matched, was matched by chance
        sections = sections[:1]
    counts = Counter(alignment.calls["origin"].tolist())
    rows = [[each, _MEANINGS[each], figure(counts[each])] for each in ORIGINS if counts[each]]
    folders = [shlex.quote(str(trace.run.folder)) for trace in traces.values()]
    is_mendable = alignment.faults and alignment.are_related
    return Summary(
        title=f"A: {folders[0]}, {counted(len(alignment.a.calls), 'call')}. "
        f"B: {folders[1]}, {counted(len(alignment.b.calls), 'call')}.",
        conclusion=conclusion,
        context=context,
        tone=tone,
        tables=[Table("Origins", ["origin", "difference"], ["rows"], rows)] if rows else [],
        sections=[section for section in sections if section.entries],
        notes=[
            *(f"{side}: {note}" for side, x in traces.items() for note in x.run.info.notes),
            *_blind_spots(alignment),
        ],
        command="parity trace --out NEW_TRACE MENDED_SCRIPT" if is_mendable else "",
    )


def _conclusion(alignment: Alignment, calls: list[Ruling]) -> tuple[list[str], list[str], str]:
    a, b, faults = alignment.a.calls, alignment.b.calls, alignment.faults
    if not (a and b):
        return [f"Nothing was compared: trace {'B' if a else 'A'} holds no matmul."], [], "bad"
    if not alignment.are_related:
        alike = sum(bool(each.pairing.alike) for each in alignment.rulings)
        found = (
            f"{len(alignment.matched[0]):,} of A's {counted(len(a), 'call')} have a partner in B, "
            f"and {alike:,} share an operand with it."
        )
        advice = "Trace one model on both sides, with the same weights and the same input."
        return ["These traces look unrelated, so they cannot be aligned."], [found, advice], "bad"
    if faults:
        return [f"The traces part {_WHERE[faults[0].origin]}."], _describe(alignment), "bad"
    if not alignment.is_complete:
        return ["A program stopped early. Up to there, the traces do not part."], [], "bad"

    matched = f"{len(alignment.matched[0]):,} of A's {counted(len(a), 'call')}"
    matched += f" match {len(alignment.matched[1]):,} of B's {len(b):,}."
    differing = [each for each in alignment.rulings if each.origin != "none"]
    context = [matched, "Only matmuls are seen, so compare the programs' final outputs yourself."]
    if differing:
        largest = alignment.calls["output_distance"].max()
        context.append(f"The matmuls' outputs differ by {largest:.1e} at most.")
        if first := next((x for x in differing if x.origin == "call" or x.output_distance), None):
            context.append(f"The bits first part at {_places(first)}.")
    if calls:
        lead = f"No weight or operand is at fault, but {counted(len(calls), 'call')} differ"
        return [f"{lead}{'s' * (len(calls) == 1)} by more than rounding."], context, "warn"
    if len(alignment.matched[0]) < len(a) or len(alignment.matched[1]) < len(b):
        return ["The matched calls agree, but some calls have no partner."], context, "warn"
    if differing:
        return ["The traces agree: they differ only by rounding."], context, "good"
    return ["The traces agree: every matmul's output is bit-identical."], context, "good"


def _describe(alignment: Alignment) -> list[str]:
    first = alignment.faults[0]
    a, b = first.pairing.a, first.pairing.b
    way = " (backward)" * a.backward
    lines = [
        f"  trace {side}: {place_of(x.place, x.layer)}{way}" for side, x in (("A", a), ("B", b))
    ]
    lines.append(f"{first.what[0].upper()}{first.what[1:]}.")
    if first.hint:
        lines.append(f"Hint: {first.hint}.")
    if first.origin == "between":
        before = alignment.b.calls[b.place - 1] if b.place else None
        since = f"since {place_of(before.place, before.layer)}" if before else "before that call"
        lines.append(f"Look at what trace B computes {since}.")
        skipped = next(
            n for n in count() if n == a.place or a.place - n - 1 in alignment.matched[0]
        )
        if skipped:
            start = alignment.a.calls[a.place - skipped]
            lines.append(
                f"It lacks the {counted(skipped, 'call')} that trace A makes just before, from "
                f"{place_of(start.place, start.layer)} on."
            )
        pairings = (each.pairing for each in alignment.rulings)
        last = next((each for each in pairings if each.b.place == b.place - 1), None)
        if last and last.is_parameter("c") and "c" not in last.b.tensors:
            lines.append("That call adds a bias in trace A, and none in trace B.")
    return lines


def _places(ruling: Ruling) -> str:
    a, b = ruling.pairing.a, ruling.pairing.b
    return f"A's {place_of(a.place, a.layer)}, B's {place_of(b.place, b.layer)}"


def _entry(ruling: Ruling, tone: str) -> Entry:
    said = "; ".join(filter(None, [ruling.what, ruling.hint]))
    return Entry(f"{_places(ruling)}: {said}", ruling.origin, tone)


def _unmatched(alignment: Alignment, rows: pd.DataFrame) -> Iterator[Entry]:
    for row in rows.to_dict("records"):
        side, trace = ("b", alignment.b) if pd.isna(row["call_a"]) else ("a", alignment.a)
        place = row[f"call_{side}"]
        shape = trace.run.results["case"].iloc[place].split("/operands=")[0]
        yield Entry(f"{side.upper()}: {place_of(place, row[f'layer_{side}'])}: {shape}")


def _blind_spots(alignment: Alignment) -> Iterator[str]:
    if alignment.faults:
        return
    if coarse := next((x for x in alignment.rulings if x.allowed > 2 * ALIKE), None):
        yield (
            f"At {_places(coarse)}, rounding could account for a difference of "
            f"{min(coarse.allowed, math.sqrt(2)):.0%}, and so hide a fault. Trace both in fp32."
        )
    if alignment.rulings and not alignment.rulings[-1].pairing.has_same_epilogue:
        yield (
            "One side adds or scales inside its last call. No later call shows whether the other "
            "side does so afterwards."
        )

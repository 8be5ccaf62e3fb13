"""What there is to say about two aligned traces, and the files that say it."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from parity.report.align_conclusion import beyond_rounding, conclude, not_compared, places
from parity.report.align_html import to_html
from parity.report.markdown import to_markdown
from parity.report.parts import Entry, Section, Summary, Table, counted, figure
from parity.report.trace import place_of, wrong_calls
from parity.store.columns import to_csv
from parity.store.files import HTML, INFO, MARKDOWN, refuse_overwriting, replace_file, writing
from parity.tracing.align import Alignment
from parity.tracing.hints import SIDES
from parity.tracing.origins import ORIGINS, Ruling

CALLS = "calls.csv"
_MEANINGS = {
    "unmatched": "no such call on the other side",
    "weights": "a parameter differs",
    "between": "made between two matmuls",
    "arguments": "the calls are given other arguments",
    "nonfinite": "one call alone makes NaN or infinity",
    "none": "identical outputs",
    "call": "made by the matmul itself",
    "upstream": "follows from earlier ones",
}
_OUTCOMES = {"fault": ("fault", "bad"), "doubt": ("undecided", "warn"), "excused": ("", "plain")}


def write_alignment(alignment: Alignment, folder: Path) -> None:
    write_files(folder, alignment.calls, summarize_alignment(alignment), alignment.calls)


def write_files(folder: Path, calls: pd.DataFrame, summary: Summary, shown: pd.DataFrame) -> None:
    """The report has the rows in `shown`."""
    refuse_overwriting(folder, (INFO,))  # a trace's own views have the same names
    if not (folder / CALLS).exists():  # an earlier alignment is replaced
        refuse_overwriting(folder, (MARKDOWN, HTML))
    cells = [[None if pd.isna(x) else x for x in row] for row in calls.astype(object).to_numpy()]
    files = {
        CALLS: to_csv([list(calls.columns), *cells]),
        MARKDOWN: to_markdown([summary]).encode(),
        HTML: to_html(shown, summary).encode(),
    }
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            replace_file(folder / name, data)


def summarize_alignment(alignment: Alignment) -> Summary:
    traces = dict(zip(SIDES, (alignment.a, alignment.b), strict=True))
    wrong = [entry for side, x in traces.items() for entry in wrong_calls(x.run, f"{side}, ")]
    conclusion, context, tone = conclude(alignment)
    if wrong:
        lead = f"{counted(len(wrong), 'call')} gave a wrong result, first {wrong[0].text}."
        conclusion, tone = [lead, *conclusion], "bad"
    conclusion = [" ".join(filter(None, [conclusion[0], not_compared(alignment)])), *conclusion[1:]]
    later = [x for x in alignment.failing[1:] if isinstance(x, Ruling)]
    doubts = [x for x in alignment.doubts if isinstance(x, Ruling)]
    calls = beyond_rounding(alignment)
    sections = [
        Section("Wrong calls", wrong),
        Section("Later faults", [_entry(each, "bad") for each in later], brief=3),
        Section("Undecided", [_entry(each, "warn") for each in doubts], brief=3),
        Section("Calls that differ by more than rounding", [_entry(x, "warn") for x in calls], 3),
        Section("Unmatched", list(_unmatched(alignment)), brief=4),
    ]
    if not alignment.are_related:  # whatever was matched, was matched by chance
        sections = sections[:1]
    counts = Counter(alignment.calls["origin"].tolist())
    rows = [[each, _MEANINGS[each], figure(counts[each])] for each in ORIGINS if counts[each]]
    folders = [shlex.quote(str(trace.run.folder)) for trace in traces.values()]
    is_mendable = (alignment.failing or alignment.doubts) and alignment.are_related
    return Summary(
        title=f"Trace A: {folders[0]}, {counted(len(alignment.a.calls), 'call')}. "
        f"Trace B: {folders[1]}, {counted(len(alignment.b.calls), 'call')}.",
        conclusion=conclusion,
        context=context,
        tone=tone,
        tables=[Table("Origins", ["origin", "difference"], ["rows"], rows)] if rows else [],
        sections=[section for section in sections if section.entries],
        notes=[f"In {side}: {note}" for side, x in traces.items() for note in x.run.info.notes],
        command="parity trace --out NEW_TRACE MENDED_SCRIPT" if is_mendable else "",
    )


def _entry(ruling: Ruling, tone: str) -> Entry:
    said = "; ".join(filter(None, [ruling.what, ruling.hint]))
    return Entry(f"{places(ruling)}: {said}", "" if ruling.argument else ruling.origin, tone)


def _unmatched(alignment: Alignment) -> Iterator[Entry]:
    """Those that fail come first."""
    for outcome, (tag, tone) in _OUTCOMES.items():
        for each in (x for x in alignment.unmatched if x.outcome == outcome):
            trace, call = (alignment.a, alignment.b)[each.side], each.call
            shape = trace.run.results["case"].iloc[call.place].split("/operands=")[0]
            yield Entry(
                f"{SIDES[each.side]}, {place_of(call.place, call.layer)}: {shape}", tag, tone
            )

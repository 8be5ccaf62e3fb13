"""What there is to say about two aligned traces, and the files that say it."""

import shlex
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from parity.ranks.align import JobAlignment
from parity.report.align_conclusion import beyond_rounding, conclude, not_compared, places
from parity.report.align_html import to_html
from parity.report.align_layers import first_other_bits, layer_names, ranking
from parity.report.markdown import to_markdown
from parity.report.parts import Entry, Section, Summary, Table, counted, figure
from parity.report.trace import place_of, wrong_calls
from parity.store.columns import to_csv
from parity.store.files import HTML, INFO, MARKDOWN, refuse_overwriting, replace_file, writing
from parity.tracing.align import Alignment
from parity.tracing.calls import was_judged
from parity.tracing.hints import SIDES
from parity.tracing.layer_rows import LayerRow
from parity.tracing.origins import ORIGINS, Ruling
from parity.tracing.unmatched import Unmatched

CALLS, LAYERS = "calls.csv", "layers.csv"
_MEANINGS = {
    "unmatched": "nothing like it on the other side",
    "weights": "a parameter differs",
    "between": "made between two matmuls",
    "arguments": "the calls are given other arguments",
    "nonfinite": "one call alone makes NaN or infinity",
    "layer": "more than its inputs account for",
    "none": "identical outputs",
    "call": "made by its own rounding",
    "upstream": "follows from earlier ones",
}
_OUTCOMES = {"fault": ("fault", "bad"), "doubt": ("undecided", "warn"), "excused": ("", "plain")}


def write_alignment(alignment: Alignment, folder: Path) -> None:
    write_files(folder, alignment, summarize_alignment(alignment), alignment)


def write_files(
    folder: Path, alignment: Alignment | JobAlignment, summary: Summary, shown: Alignment
) -> None:
    """The report has the rows of `shown`."""
    refuse_overwriting(folder, (INFO,))  # a trace's own views have the same names
    if not (folder / CALLS).exists():  # an earlier alignment is replaced
        refuse_overwriting(folder, (LAYERS, MARKDOWN, HTML))
    files = {
        CALLS: _to_csv(alignment.calls),
        LAYERS: _to_csv(alignment.layers),
        MARKDOWN: to_markdown([summary]).encode(),
        HTML: to_html(shown.calls, shown.layers, summary).encode(),
    }
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            replace_file(folder / name, data)


def _to_csv(frame: pd.DataFrame) -> bytes:
    cells = [[None if pd.isna(x) else x for x in row] for row in frame.astype(object).to_numpy()]
    return to_csv([list(frame.columns), *cells])


def summarize_alignment(alignment: Alignment) -> Summary:
    traces = dict(zip(SIDES, (alignment.a, alignment.b), strict=True))
    wrong = [entry for side, x in traces.items() for entry in wrong_calls(x.run, f"{side}, ")]
    conclusion, context, tone = conclude(alignment)
    if wrong:
        lead = f"{counted(len(wrong), 'call')} gave a wrong result, first {wrong[0].text}."
        conclusion, tone = [lead, *conclusion], "bad"
    sides = [side for side, x in traces.items() if not was_judged(x.run)]
    unjudged = f"Nothing was judged in {' or '.join(sides)}." if sides else ""
    first = " ".join(filter(None, [conclusion[0], not_compared(alignment), unjudged]))
    conclusion = [first, *conclusion[1:]]
    doubts = [x for x in alignment.doubts if isinstance(x, Ruling)]
    calls, ranked = beyond_rounding(alignment), ranking(alignment)
    sections = [
        Section("Wrong calls", wrong),
        Section("Later faults", list(_later_faults(alignment)), brief=3),
        Section("Undecided", [_entry(each, "warn") for each in doubts], brief=3),
        Section(
            "Calls that differ by more than rounding",
            [_entry(x, "warn") for x in calls],
            0 if ranked else 3,
        ),
        Section(
            "Unmatched",
            list(_unmatched(alignment)),
            brief=min(
                sum(isinstance(x, Unmatched) for x in alignment.failing or alignment.doubts), 3
            ),
        ),
    ]
    if not alignment.are_related:  # whatever was matched, was matched by chance
        sections = sections[:1]
    counts = [Counter(x["origin"].tolist()) for x in (alignment.calls, alignment.layers)]
    rows = [
        [each, _MEANINGS[each], *(figure(x[each]) for x in counts)]
        for each in ORIGINS
        if any(x[each] for x in counts)
    ]
    origins = Table("Origins", ["origin", "difference"], ["calls", "layers"], rows, brief=0)
    folders = [shlex.quote(str(trace.run.folder)) for trace in traces.values()]
    is_mendable = (alignment.failing or alignment.doubts) and alignment.are_related
    return Summary(
        title=f"Trace A: {folders[0]}, {counted(len(alignment.a.run.results), 'call')}. "
        f"Trace B: {folders[1]}, {counted(len(alignment.b.run.results), 'call')}.",
        conclusion=conclusion,
        context=context,
        tone=tone,
        tables=[*ranked, *([origins] if rows else [])],
        sections=[section for section in sections if section.entries],
        notes=[f"In {side}: {note}" for side, x in traces.items() for note in x.run.info.notes],
        command="parity trace --out NEW_TRACE MENDED_SCRIPT"
        if is_mendable
        else first_other_bits(alignment)[1],
    )


def _later_faults(alignment: Alignment) -> Iterator[Entry]:
    """Each place once. A call whose operand parts just after a layer did adds nothing new."""
    said: set[object] = set()
    for before, row in zip([None, *alignment.failing], alignment.failing, strict=False):
        if isinstance(row, LayerRow):
            place: object = row.value.layer, row.value.role
            what = "; ".join(filter(None, [row.what, row.hint]))
            entry = Entry(f"{layer_names(row)}, step {row.value.step}: {what}", row.origin, "bad")
        elif isinstance(row, Ruling) and not (
            isinstance(before, LayerRow) and row.origin == "between"
        ):
            place, entry = (row.pairing.a.layer or id(row), row.origin), _entry(row, "bad")
        else:
            continue
        if before and place not in said:
            yield entry
        said.add(place)


def _entry(ruling: Ruling, tone: str) -> Entry:
    said = "; ".join(filter(None, [ruling.what, ruling.hint]))
    return Entry(f"{places(ruling)}: {said}", "" if ruling.argument else ruling.origin, tone)


def _unmatched(alignment: Alignment) -> Iterator[Entry]:
    """Those that fail come first."""
    for outcome, (tag, tone) in _OUTCOMES.items():
        for each in (x for x in alignment.unmatched if x.outcome == outcome):
            trace, call = (alignment.a, alignment.b)[each.side], each.call
            shape = trace.run.results["case"].iloc[call.number].split("/operands=")[0]
            yield Entry(
                f"{SIDES[each.side]}, {place_of(call.number, call.layer)}: {shape}", tag, tone
            )

"""What there is to say about a diff."""

import shlex

from parity.findings.diff import BITS, NEWS, ROW_COLUMNS, Diff
from parity.report.conclusion import with_coverage
from parity.report.next_step import after_diff
from parity.report.parts import Entry, Section, Summary, counted, entries_of, listed
from parity.report.ranks import led_by_ranks
from parity.store.columns import to_csv

_SECTIONS = {
    "News": NEWS,
    "Incomparable": ("incomparable",),
    "Other changed bits": BITS,
    "Fixed": ("fixed",),
}


def summarize_diff(diff: Diff) -> Summary:
    old, new = diff.old, diff.new
    unknown = [each for each in diff.changes if not each.known]
    entries = {
        title: entries_of(new.info, [each for each in unknown if each.kind in kinds])
        for title, kinds in _SECTIONS.items()
    }
    entries["New, but known"] = entries_of(new.info, [each for each in diff.changes if each.known])
    entries["Changed in the environment"] = [Entry(line) for line in diff.environment]

    notes = []
    if diff.standing:
        notes.append(f"The same finding as before stands on {counted(diff.standing, 'result')}.")
    if diff.outside:
        notes.append(f"Left out by --shard or --only: {counted(diff.outside, 'baseline case')}.")
    if not old.complete:
        notes.append(f"The baseline is unfinished: it holds {counted(len(old.cases), 'case')}.")
    if diff.changes and not diff.environment:
        notes.append("Nothing that run.json records about the environment changed.")
    report = (
        shlex.join(["parity", "report", str(new.folder)]) if new.folder and diff.changes else ""
    )
    summary = Summary(
        title=f"{old.folder or old.info.name} -> {new.folder or new.info.name}",
        conclusion=_conclusion(diff),
        tone={0: "warn" if diff.count(*BITS) else "good", 1: "bad", 3: "warn"}[diff.exit_status()],
        sections=[Section(title, some, brief=12) for title, some in entries.items() if some],
        notes=notes,
        command=after_diff(diff) or report,
    )
    return led_by_ranks(with_coverage(summary, diff), new)


def news_to_csv(diff: Diff) -> bytes:
    return to_csv([ROW_COLUMNS, *diff.rows.itertuples(index=False)])


def _conclusion(diff: Diff) -> list[str]:
    phrases = {
        "new": "{} with a new finding",
        "now different": "{} that stopped being identical",
        "lost": "{} no longer covered",
    }
    news = [
        phrase.format(counted(count, "pair" if kind == "now different" else "row"))
        for kind, phrase in phrases.items()
        if (count := diff.count(kind))
    ]
    lines = [f"News: {listed(news)}."] if news else []
    if apart := diff.count("incomparable"):
        lines.append(
            f"The runs are incomparable on {counted(apart, 'result')}, which had other inputs or "
            "another fidelity. Make a new baseline."
        )
    elif not diff.compared:
        lines.append("Nothing was compared: no result ran in both runs.")
    compared = counted(diff.compared, "result")
    if bits := diff.count("changed bits"):
        lines.append(f"{'' if lines else 'No news. '}Bits changed in {bits:,} of {compared}.")
    return lines or [f"No news in the {compared} compared."]

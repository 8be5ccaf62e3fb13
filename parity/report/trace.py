"""What there is to say about a trace: a run's summary, with each finding put in its layer."""

import shlex
from dataclasses import replace
from typing import Any

from parity.findings.diff import Diff
from parity.report.conclusion import qualified
from parity.report.parts import Entry, Section, Summary, counted
from parity.report.ranks import led_by_ranks
from parity.report.summary import summarize
from parity.report.unseen import not_seen
from parity.store import Run
from parity.tracing.calls import was_judged


def place_of(call: Any, layer: str) -> str:
    return f"call {call}" + (f" in {layer}" if layer else "")


def wrong_calls(run: Run, side: str = "") -> list[Entry]:
    return [
        Entry(
            f"{side}{place_of(row['call'], row['layer'])}",
            "wrong",
            "bad",
            row["case"],
            "; ".join(filter(None, [row["detail"], row["region"]])),
        )
        for row in run.results[run.results["verdict"] == "wrong"].to_dict("records")
    ]


def _weak_calls(run: Run) -> list[Entry]:
    return [
        Entry(place_of(row["call"], row["layer"]), "weak", "warn", row["case"])
        for row in run.results[run.results["evidence"] == "weak"].to_dict("records")
    ]


def summarize_any(run: Run, diff: Diff | None = None, fail_on: str = "wrong") -> Summary:
    """Of a run folder, whether it holds a trace or not."""
    summary = led_by_ranks(summarize(run, diff, fail_on), run)
    return _of_trace(run, summary) if run.info.command == "trace" else summary


def _of_trace(run: Run, summary: Summary) -> Summary:
    info = run.info
    conclusion, tone = summary.conclusion, summary.tone
    if not was_judged(run):
        count, values = len(run.results), info.config.get("values", 0)
        kept = f"{counted(count, 'call')} and {counted(values, 'tensor')} of layers"
        nothing = f"Nothing was judged, as asked: {kept} were recorded"
        conclusion, tone = [qualified(nothing, not_seen(info))], "warn"
        summary = replace(summary, context=[], tables=[], sections=[])
    elif run.results.empty:
        nothing = "Nothing was judged: no matmul was recorded"
        conclusion, summary = [qualified(nothing, not_seen(info))], replace(summary, context=[])
    if failure := info.config.get("failure"):
        first, *rest = conclusion
        conclusion, tone = [f"The program {failure}. Up to there: {first}", *rest], "bad"
    calls = {"Wrong calls": wrong_calls(run), "Calls with weak evidence": _weak_calls(run)}
    command = f"parity align {shlex.quote(str(run.folder))} OTHER_TRACE"
    return replace(
        summary,
        title=f"{info.name}: {counted(len(run.results), 'call')}, on "
        + info.machine.get("gpu", "the CPU"),
        conclusion=conclusion,
        tone=tone,
        tables=[x for x in summary.tables if "max ULP" not in x.figures],
        sections=[*(Section(*each) for each in calls.items() if each[1]), *summary.sections],
        command="" if run.results.empty or tone == "bad" else command,
    )

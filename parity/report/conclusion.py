"""The first lines about a run: what it found, and how much it did not look at."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from parity.core.labels import Label
from parity.core.rows import FAULTS
from parity.findings.coverage import NOT_RUN, asked_about, idle, stopped_early, untested
from parity.findings.diff import Diff
from parity.findings.marks import Marked, hunted, is_sample, mark, was_compared
from parity.report.coverage import HUNT_LIMITS, keywords_to_add, not_tested, why_untested
from parity.report.parts import Summary, counted, listed
from parity.report.ranks import rank_gaps
from parity.report.unseen import not_seen
from parity.store import Run
from parity.store.info import scope


def conclude(run: Run, marked: Marked) -> tuple[list[str], str]:
    """The lines, and their tone."""
    results, checked = marked.results, hunted(run.info)
    if checked and results.empty:
        line = f"No wrong answer in the {counted(checked, 'case')} that the hunt tried."
        tone = "warn" if idle(run) or unfinished(run) else "good"
        return [not_tested(untested(run)) + line, *doubts(run), HUNT_LIMITS], tone

    ran = results[~results["status"].isin(NOT_RUN)]
    total, found, unseen = counted(len(ran), "result"), tally(marked), gaps(run, marked)
    if not checked and not (ran["status"] == "ok").any():
        first = qualified("Nothing was compared: no backend gave a result", [*found, *unseen])
        return [first, *why_untested(idle(run) if len(results) else {})], "bad"

    caveats = doubts(run)
    is_whole = not (stopped_early(run) or unseen or caveats)
    if found:
        first = f"Of {total}: {listed(found)}"
    elif asked := untested(run):
        new = "new " if (ran["known"] != "").any() else ""
        first = f"{not_tested(asked)}Of {total}: no {new}fault"
    elif (ran["known"] != "").any():
        first = f"No new fault in {total}"
    elif is_whole:
        verb = "is" if len(ran) == 1 else "are"
        first = f"Nothing is wrong: {len(ran):,} of {total} {verb} exact or within rounding"
    else:
        first = f"No fault was seen in {total}"
    lines = [qualified(first, unseen), *caveats, *_agreement(marked)]
    if ran.loc[ran["known"] == "", "finding"].isin(["wrong", *FAULTS]).any():
        return lines, "bad"
    return lines, "good" if is_whole and not found else "warn"


def with_coverage(summary: Summary, diff: Diff) -> Summary:
    """No news is no all-clear: the first line also counts what stands, and what did not run."""
    run, (first, *rest) = diff.new, summary.conclusion
    marked = mark(run)
    standing = [] if diff.count("new", "incomparable") else tally(marked)
    clauses = [f"{listed(standing)} as before"] if standing else []
    clauses += gaps(run, marked)
    if diff.exit_status() != 1:
        first = not_tested(untested(run)) + first
    if failure := scope(run.info).failure:
        first = f"The program {failure}. Up to there: {first}"
    context = doubts(run)
    return replace(
        summary,
        conclusion=[*unfinished(run), qualified(first, clauses), *rest],
        context=context,
        tone="warn" if summary.tone == "good" and (clauses or context) else summary.tone,
    )


def qualified(sentence: str, clauses: Sequence[str]) -> str:
    return "; ".join(filter(None, [sentence.removesuffix("."), ", ".join(clauses)])) + "."


def tally(marked: Marked) -> list[str]:
    """Counts the findings that are not known."""
    kinds = Counter(marked.results.loc[marked.results["known"] == "", "finding"].tolist())
    counts = {
        "wrong": kinds["wrong"],
        "ended in a fault": sum(kinds[fault] for fault in FAULTS),
        "at reduced precision": kinds["reduced"],
    }
    return [f"{count:,} {what}" for what, count in counts.items() if count]


def gaps(run: Run, marked: Marked) -> list[str]:
    """What a first line must count, lest it claim too much."""
    results = marked.results
    known = results.loc[results["known"] != "", "finding"]
    not_run = results["status"].isin(NOT_RUN)
    more = "" if not_run.all() else "more "
    is_partly_judged = results["label"] == Label.PARTLY_JUDGED
    counts = [
        ((known == "wrong").sum(), "is known to be wrong", "are known to be wrong"),
        (known.isin(FAULTS).sum(), "is a known fault", "are known faults"),
        ((known == "reduced").sum(), "is known to be reduced", "are known to be reduced"),
        (not_run.sum(), f"{more}did not run", f"{more}did not run"),
        (is_sample(results).sum(), "was only sampled", "were only sampled"),
        (is_partly_judged.sum(), "was only partly judged", "were only partly judged"),
        (len(run.info.left_out), "listed call was left out", "listed calls were left out"),
    ]
    clauses = [f"{count:,} {one if count == 1 else many}" for count, one, many in counts if count]
    if run.info.shard[1] > 1:
        clauses.append("this is only shard {}/{}".format(*run.info.shard))
    return clauses + rank_gaps(run.info) + not_seen(run.info)


def doubts(run: Run) -> list[str]:
    """What else the run could not have seen."""
    return [*_of_backends(run), *_of_evidence(run), *scope(run.info).source_notes]


def unfinished(run: Run) -> list[str]:
    if scope(run.info).cut_short:
        return ["Unfinished: the hunt stopped before its end, so it does not pass."]
    if run.complete:
        return []
    return [
        f"Unfinished: {len(run.cases):,} of {run.info.case_count:,} cases. Go on with --resume."
    ]


def _of_backends(run: Run) -> Iterator[str]:
    asked, unused = untested(run), idle(run)
    yield from why_untested(asked)
    if others := [name for name in unused if name not in asked]:
        yield f"{listed(others)} ran no case."
    # The first line's count is of all backends, and could hide that a function took few cases.
    missed = Counter(run.results.loc[run.results["status"].isin(NOT_RUN), "backend"].tolist())
    cases = len(run.cases)
    for name in asked_about(run.info) if run.info.command != "hunt" else ():
        if missed[name] and name not in unused:
            yield f"{name} ran only {cases - missed[name]:,} of {cases:,} cases."
            details = run.results.loc[run.results["backend"] == name, "detail"]
            yield from keywords_to_add(name, Counter(details.tolist()))


def _of_evidence(run: Run) -> Iterator[str]:
    results, info = run.results, run.info
    probe_is_off = not scope(info).probe
    if len(weak := results[results["evidence"] == "weak"]):
        if probe_is_off:
            remedy = "The probe settles that: run without --no-probe or `probe: false`."
        elif is_sample(weak).all():
            remedy = "Only a whole call is probed: raise --cpu-budget, or run on a GPU."
        else:
            remedy = (
                "To settle that, check more outputs or a shorter K, or let `parity run` make the "
                "whole call, which it then probes."
            )
        yield (
            f"The evidence is weak for {counted(len(weak), 'result')}: one term lost from every "
            f"sum would not have shown. {remedy}"
        )
    passed = results[results["verdict"].isin(["exact", "rounding"]) & ~is_sample(results)]
    # A saved result, a traced call and a replay cannot be called again, so nobody expects a probe.
    callable_again = info.command != "trace" and ~passed["fidelity"].isin(["supplied", "replayed"])
    if unprobed := int((callable_again & (passed["evidence"] == "statistical")).sum()):
        why = "The probe was off" if probe_is_off else "The probe could not cover every call"
        yield f"{why}, so {counted(unprobed, 'result')} passed on statistics alone."
    if len(partly := passed[passed["label"] == Label.PARTLY_JUDGED]):
        yield f"{partly['case'].iloc[0]} was {partly['detail'].iloc[0]}."
    if excused := int((passed["label"] == Label.OVERFLOW).sum()):
        yield f"In {counted(excused, 'result')}, NaN or infinity passed, as the sums can overflow."


def _agreement(marked: Marked) -> list[str]:
    results, pairs = marked.results, marked.pairs
    compared = pairs[was_compared(pairs)]
    differing = compared.loc[compared["finding"] != "", "case"].nunique()
    cases = counted(compared["case"].nunique(), "case")
    modelled = results.loc[results["fidelity"].isin(["modelled", "replayed"]), "backend"].unique()
    has_model = compared[["a", "b"]].isin(modelled).any(axis=None)
    caveat = " This counts modelled pairs." if has_model else ""
    if differing:
        return [f"Backends differ in their bits on {differing:,} of {cases}.{caveat}"]
    return [f"Every pair compared is bit-identical, on {cases}.{caveat}"] if len(compared) else []

"""What a hunt found, as a bug report, and what it did and did not cover."""

import shlex
from collections.abc import Iterator, Sequence

from parity.core.rows import Result
from parity.findings.coverage import untested
from parity.report.coverage import HUNT_LIMITS, keywords_to_add, why_untested
from parity.report.explain import script_section, step, ways_out
from parity.report.parts import Entry, Section, Summary, counted, listed, name_of, shorten
from parity.report.ranks import led_by_ranks, on_which_ranks
from parity.report.views import write_views
from parity.store.info import scope
from parity.studies.hunt.aspects import ASPECTS
from parity.studies.hunt.faults import Fault
from parity.studies.hunt.guide import RESIDUES
from parity.studies.hunt.record import CONFIG, coverage
from parity.studies.hunt.rules import show_rule
from parity.studies.hunt.run import Hunt
from parity.studies.hunt.search import Hunter

_VERBS = {"wrong": "is wrong", "error": "raises", "crash": "crashes", "timeout": "hangs"}
_VERBS |= {"reduced": "loses precision"}
_UNKEPT = "more looked like these, and were not studied"
_LISTED = 48  # names in one list
_WHAT_IS_DRAWN = (
    "To choose the calls, give --dtype, --b-dtype or a config with sweeps. Only those bring FP8, "
    "int8 and quantised weights, with their scales."
)


def summarize_hunt(found: Hunt) -> Summary:
    run, info = found.run, found.run.info
    unannounced = _unannounced(found)
    has_news = bool(unannounced) or not all(x.is_loss or _is_known(x) for x in found.faults)
    conclusion = [_in_all(found, len(unannounced))] if len(found.hunters) > 1 else []
    conclusion += [_outcome(found, hunter) for hunter in found.hunters]
    conclusion += [
        line
        for x in found.hunters
        if x.tally.checked
        for line in keywords_to_add(x.name, x.tally.refusals)
    ]
    conclusion += [
        f"But {_who_fails_how(found, row)} on a case to which another's failure was shrunk."
        for row in unannounced
    ]
    if cut_short := scope(info).cut_short:
        conclusion[0] = f"Unfinished: {conclusion[0]}"
    if found.interrupted:
        conclusion.append("Stopped by Ctrl-C or SIGTERM. What was found so far is kept.")
    elif cut_short:
        conclusion.append("The GPU failed before the hunt was over, so it does not pass.")
    faults = sorted(found.faults, key=lambda fault: (_is_known(fault), fault.is_loss))
    sections = [_fault_section(found, fault) for fault in faults]
    sections += [script_section(found.repros)] if found.repros else []
    covered = [entry for hunter in found.hunters for entry in _coverage(found, hunter)]
    sections.append(Section("Coverage", covered, len(covered), minor=True, whole=bool(faults)))
    sections += [_tried(found, hunter) for hunter in found.hunters if hunter.tally.checked]
    place = info.machine.get("gpu", "the CPU")
    idle = any(not hunter.tally.checked for hunter in found.hunters)
    doubtful = idle or cut_short or bool(found.faults)
    summary = Summary(
        title=f"Hunted for {found.seconds:.0f} s on {place}, with seed {info.seed}",
        conclusion=conclusion,
        context=[_WHAT_IS_DRAWN] if idle else [],
        tone="bad" if has_news or untested(run) else "warn" if doubtful else "good",
        sections=sections,
        notes=[
            *info.notes,
            *["No GPU was tested."] * ("gpu" not in info.machine),
            HUNT_LIMITS,
        ],
        command=_next_command(found, has_news) if run.folder else "",
    )
    return led_by_ranks(summary, run)


def write_hunt_views(found: Hunt) -> None:
    write_views(found.run, lead=summarize_hunt(found))


def _is_known(fault: Fault) -> bool:
    return bool(fault.row and fault.row.known)


def _unannounced(found: Hunt) -> list[Result]:
    """A new failure of each backend whose own search found none. It too fails the hunt."""
    announced = {fault.backend for fault in found.faults if not (_is_known(fault) or fault.is_loss)}
    rows = (row for fault in found.faults for row in fault.also if not row.known)
    return list({row.backend: row for row in rows if row.backend not in announced}.values())


def _who_fails_how(found: Hunt, row: Result) -> str:
    return f"{name_of(found.run.info, [row.backend])} {_VERBS[row.verdict or row.status]}"


def _in_all(found: Hunt, unannounced: int) -> str:
    """The first line of a hunt of several backends."""
    tallies = [hunter.tally for hunter in found.hunters]
    faults = [fault for fault in found.faults if not fault.is_loss]
    failed = sum(len(fault.members) for fault in faults) + unannounced
    checked = counted(sum(each.checked for each in tallies) + unannounced, "case")
    parts = [f"{f'{failed:,}' if failed else 'None'} of {checked} failed"]
    parts[0] += _how_many_known(faults, failed)
    if lost := sum(len(fault.members) for fault in found.faults if fault.is_loss):
        parts.append(f"{lost:,} lost precision")
    if unkept := sum(hunter.unkept for hunter in found.hunters):
        parts.append(f"{unkept:,} {_UNKEPT}")
    if partly := sum(each.partly for each in tallies):
        parts.append(f"{partly:,} could be only partly judged")
    if declined := sum(each.refusals.total() for each in tallies):
        parts.append(f"{declined:,} more were declined")
    if idle := [hunter.name for hunter in found.hunters if not hunter.tally.checked]:
        parts.append(f"{listed(idle)} ran no case")
    return f"{'; '.join(parts)}."


def _how_many_known(faults: Sequence[Fault], failed: int) -> str:
    known = sum(len(fault.members) for fault in faults if _is_known(fault))
    return f", {'all' if known == failed else f'{known:,}'} known" if known else ""


def _outcome(found: Hunt, hunter: Hunter) -> str:
    name, tally = name_of(found.run.info, [hunter.name]), hunter.tally
    faults = [fault for fault in found.faults if fault.backend == hunter.name]
    own = [fault for fault in faults if not fault.is_loss]
    lost = sum(len(fault.members) for fault in faults if fault.is_loss)
    if not tally.checked:
        return why_untested({name: tally.usual_refusal})[0]
    gaps = f"; {hunter.unkept:,} {_UNKEPT}" if hunter.unkept else ""
    gaps += f"; {tally.partly:,} could be only partly judged" if tally.partly else ""
    gaps += f"; it declined {tally.refusals.total():,} more" if tally.refusals else ""
    if lost and not own:
        cases = counted(tally.checked, "case")
        return f"{name} is wrong on none of {cases}, but loses precision on {lost:,}{gaps}."
    if not own:
        return f"{name} is right on all {counted(tally.checked, 'case')}{gaps}."
    counts = {
        verb: sum(len(fault.members) for fault in own if fault.smallest.state == state)
        for state, verb in _VERBS.items()
    }
    said = listed([f"{verb} on {count:,}" for verb, count in counts.items() if count])
    alike = list(dict.fromkeys(other for fault in own for other in fault.same_bits))
    some = " on some" * any(fault.same_bits != alike for fault in own)
    same = f"; {listed(alike)} give{'s' * (len(alike) == 1)} the same bits{some}" if alike else ""
    known = _how_many_known(own, sum(counts.values()))
    return f"{name} {said} of {counted(tally.checked, 'case')}{known}{gaps}{same}."


def _fault_section(found: Hunt, fault: Fault) -> Section:
    row = fault.row
    assert row is not None
    where = f" Where: {row.region}." if row.region else ""
    entries = [step("Smallest", f"{row.case.name}: {row.detail.text or row.detail.label}.{where}")]
    entries += [step("Known", row.known)] if row.known else []
    if fault.ranks:
        entries.append(step("Ranks", on_which_ranks(found.run.info, fault.ranks)))
    if fault.repeats:
        rate = "the same call failed in {:,} of {:,} runs.".format(*fault.repeats)
        causes = "a first call that differs, " * (fault.repeats[0] == 1) + "a race or unset memory"
        entries.append(step("Unstable", f"{rate} Look for {causes}.", "warn"))
    else:
        entries.append(_rule(fault))
    entries += ways_out(fault.remedy) if fault.remedy else []
    for other in (each for each in fault.also if each.backend not in fault.same_bits):
        text = f"{_who_fails_how(found, other)} on the smallest case: {other.detail}."
        entries.append(step("Also", f"{text} Known: {other.known}" if other.known else text))
    if row.status == "error" and not found.run.info.traits(row.backend).is_framework:
        entries.append(step("If meant", "raise NotImplementedError to decline such a case."))
    name, count = name_of(found.run.info, [fault.backend]), counted(len(fault.members), "case")
    # A read out of bounds may be wrong in the search, and then crash in the audit.
    verbs = dict.fromkeys(_VERBS[x] for x in (fault.smallest.state, row.status) if x in _VERBS)
    return Section(
        f"{name} {' or '.join(verbs)} on {count}: {row.detail.label}",
        entries,
        len(entries),
        whole=True,
    )


def _rule(fault: Fault) -> Entry:
    if (tested := fault.rule) is None:
        costly = fault.smallest.is_costly
        return step(
            "No rule",
            "none was sought: " + ("each try costs a worker." if costly else "the time ran out."),
        )
    counts = (
        f"held on {tested.failed_inside:,} of {tested.inside:,} new cases, and on "
        f"{tested.failed_outside or 'none'} of {tested.outside:,} outside it"
    )
    if tested.elsewhere:
        counts += f", apart from {tested.elsewhere:,} that follow another rule"
    if tested.holds:
        return step("Rule", f"{show_rule(tested.rule)} ({counts}).")
    if not tested.inside:
        return step("No rule", "the time ran out before one could be tested.", "warn")
    return step("No rule", f"none holds. The best, {show_rule(tested.rule)}, {counts}.", "warn")


def _coverage(found: Hunt, hunter: Hunter) -> Iterator[Entry]:
    facts, name = coverage(hunter), name_of(found.run.info, [hunter.name])
    largest = facts["largest"]
    if facts["checked"]:
        parts = [f"{facts['checked'] / max(found.seconds, 1e-9):,.0f} cases a second"]
        parts += (
            [counted(len(facts["choices"]), "choice") + " of cuBLAS"] if facts["choices"] else []
        )
        names = [side for side in largest if side != "elements"]
        residues = facts[f"residues_of_k_mod_{RESIDUES}"]
        parts += [f"{residues} of {RESIDUES} residues of {summed}" for summed in names[-1:]]
        covered = [*facts["covered"], *sorted(facts["inputs"])]
        sides = ", ".join(f"{side} to {largest[side]:,}" for side in names)
        said = filter(None, [", ".join(parts), sides, _some(covered)])
        yield step("Covered", f"{name}: {'; '.join(said)}.")
    missing = [*facts["never_ran"], f"matrices past {largest.get('elements', 0):,} elements"]
    if not found.run.info.traits(hunter.name).is_framework:
        missing.append("writes past an output that it allocates itself")
    if hunter.guide.space.plain_calls_only:
        missing.append("gradients, vectors and empty operands, unless a config has them")
    if hunter.guide.space.examples:
        missing.append("formats, layouts and memory forms that no case of the config has")
    declined, usual = hunter.tally.refusals.total(), shorten(str(hunter.tally.usual_refusal))
    why = f" It declined {declined:,}, mostly: {usual.rstrip('.')}." if declined else ""
    is_said = facts["checked"] and keywords_to_add(name, {hunter.tally.usual_refusal: 1})
    yield step("Left out", f"{name}: {_some(missing)}.{'' if is_said else why}")


def _tried(found: Hunt, hunter: Hunter) -> Section:
    entries = []
    # Failures that are put down to other aspects are among the cases, so not all of these passed.
    nothing = "no other fault" if hunter.tally.failed else "no finding"
    for aspect in ASPECTS:
        own = [x for x in found.faults if x.backend == hunter.name and x.aspect == aspect]
        labels = dict.fromkeys(
            f"{x.row.detail.label}{' (known)' * _is_known(x)}" for x in own if x.row
        )
        count = hunter.tally.aspects[aspect]
        outcome = ", ".join(labels) or (nothing if count else "not tested")
        tone = "warn" if own or not count else "plain"
        entries.append(step(aspect.capitalize(), f"{count:>7,} cases  {outcome}", tone))
    return Section(
        f"Tried on {name_of(found.run.info, [hunter.name])}", entries, len(entries), whole=True
    )


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(names[:_LISTED]) + more


def _next_command(found: Hunt, has_news: bool) -> str:
    assert found.run.folder is not None
    for repro in (each for each in found.repros if each.shown):
        return f"python {shlex.quote(str(repro.path))}"
    if has_news or any(x.is_loss and not _is_known(x) for x in found.faults):
        return f"parity run {shlex.quote(str(found.run.folder / CONFIG))}"
    return ""

"""What a hunt adds to its run: some keys of run.json, and the two files of docs/hunt.md."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from parity.core.case import Case
from parity.core.config import Config
from parity.core.rows import RunInfo
from parity.studies.explain.remedy import Way
from parity.studies.hunt.aspects import ASPECTS
from parity.studies.hunt.faults import Fault
from parity.studies.hunt.guide import RESIDUES
from parity.studies.hunt.rules import show_rule
from parity.studies.hunt.search import Hunter
from parity.sweep.writing import one_line, settings_of, sweep_of

RECORD, CONFIG = "hunt.json", "found.yaml"


def with_tallies(info: RunInfo, hunters: Sequence[Hunter], *, cut_short: bool) -> RunInfo:
    """The rows hold only failures, so run.json must say what else ran."""
    tallies = {hunter.name: hunter.tally for hunter in hunters}
    scope = {
        "hunted": sum(each.checked for each in tallies.values()),
        "idle": {name: list(x.usual_refusal) for name, x in tallies.items() if not x.checked},
        "cut_short": cut_short,
    }
    return replace(info, config=info.config | scope)


def hunt_record(
    hunters: Sequence[Hunter], faults: Sequence[Fault], seed: int, seconds: float
) -> dict[str, Any]:
    return {
        "seed": seed,
        "seconds": round(seconds, 2),
        "backends": {hunter.name: coverage(hunter) for hunter in hunters},
        "faults": [_fault(each) for each in faults],
    }


def coverage(hunter: Hunter) -> dict[str, Any]:
    tally, guide = hunter.tally, hunter.guide
    counts = {
        name: score.ran
        for trait, scores in guide.scores.items()
        if trait not in guide.space.bounds
        for value, score in scores.items()
        if (name := f"grad={value}" if trait == "gradient" and value else _name(value))
    }
    residues = set().union(*(kind.residues for kind in guide.kinds.values()))
    return {
        "checked": tally.checked,
        "failed": tally.failed,
        "reduced": tally.reduced,
        "tried": {aspect: tally.aspects[aspect] for aspect in ASPECTS},
        "inputs": dict(tally.families.most_common()),
        "declined": dict(tally.declined.most_common()),
        "covered": {name: count for name, count in counts.items() if count},
        "never_ran": [name for name, count in counts.items() if not count],
        "largest": tally.largest,
        f"residues_of_k_mod_{RESIDUES}": len(residues),
        "choices": [list(choice) for choice in sorted(hunter.choices)],
        "choices_by_time": tally.choices,
    }


def _name(value: object) -> str:
    """Of a trait's value."""
    if isinstance(value, Case):
        op, _, *rest = value.name.split("/")
        return "/".join([op, *rest])
    if isinstance(value, tuple):
        return ":".join(dict.fromkeys(map(str, value)))
    return str(value)


def _fault(fault: Fault) -> dict[str, Any]:
    assert fault.row is not None
    rule, remedy = fault.rule, fault.remedy
    tested = rule and {**asdict(rule), "rule": show_rule(rule.rule), "holds": rule.holds}
    return {
        "backend": fault.backend,
        "finding": fault.row.verdict or fault.row.status,
        "detail": str(fault.row.detail),
        "aspect": fault.aspect,
        "known": fault.row.known,
        "count": len(fault.members),
        "smallest": fault.smallest.case.name,
        "examples": [each.case.name for each in fault.members[:20]],
        "same_bits": fault.same_bits,
        "unstable": fault.repeats and dict(zip(("failed", "runs"), fault.repeats, strict=True)),
        "rule": tested,
        **(
            {"ranks": sorted(x for x, fails in fault.ranks.items() if fails)} if fault.ranks else {}
        ),
        "ways_out": [_way(way, len(remedy.cases)) for way in remedy.ways] if remedy else [],
    }


def _way(way: Way, cases: int) -> dict[str, Any]:
    change = way.change if isinstance(way.change, str) else way.change.as_config()
    return {"change": change, "right": way.mended, "of": cases}


def sweep_line(case: Case, comment: str = "") -> str:
    return f"  - {one_line(sweep_of(case))}" + (f"  # {comment}" if comment else "")


def found_config(config: Config, sweeps: Sequence[str]) -> str:
    """`sweeps` are from `sweep_line`."""
    lines = ["# Cases that failed in a hunt.", "name: found"]
    lines += [f"arch: {config.arch}"] if config.arch else []
    lines += [
        f"seed: {config.seed}",
        f"timeout: {config.timeout:g}",
        f"cpu_budget: {config.cpu_budget}",
    ]
    lines.append("backends:")
    for spec in config.backends:
        settings = settings_of(spec)
        if spec.plan:  # a config leaves out the parts that are not used
            settings["plan"] = {key: value for key, value in settings["plan"].items() if value}
        entry = f"  {one_line({spec.name: settings})[1:-1]}"
        lines.append(entry + "  # Name the function's file here." * spec.is_in_memory)
    lines += ["sweeps:", *sweeps] if sweeps else ["sweeps: []  # It found none."]
    return "\n".join(lines) + "\n"

"""What there is to say about the ranks of a `torchrun` job."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from parity.core.rows import Rank, RunInfo
from parity.findings.marks import status_of_ranks
from parity.report.parts import Entry, Section, Summary, counted, listed, shorten
from parity.store import Run
from parity.store.info import scope

_NAMED = 4  # ranks in a conclusion
_TONES = ("bad", "warn", "plain", "good")


def led_by_ranks(summary: Summary, run: Run) -> Summary:
    """A rank that stands out comes first. That the ranks agree comes after the first line."""
    ranks = scope(run.info).ranks
    if not ranks:
        return summary
    odd, (first, *rest) = _odd(ranks), summary.conclusion
    if unsaid := [clause for clause in rank_gaps(run.info) if clause not in first]:  # by a hunt
        first = f"{first.removesuffix('.')}; {', '.join(unsaid)}."
    tone = "bad" if odd else summary.tone
    title = f"{summary.title}; {counted(len(ranks), 'rank')} on "
    groups = {rank.group: rank for rank in reversed(ranks) if rank.group}
    apart = [Entry(_group(ranks, groups[group])) for group in sorted(groups)]
    command = summary.command
    if odd and scope(run.info).replicas and run.folder:
        usual = next((x for x in ranks if x not in odd and x.group == odd[0].group), None)
        folders = [str(run.folder / f"rank-{x.rank}") for x in filter(None, [usual, odd[0]])]
        command = shlex.join(["parity", "diff" if usual else "report", *folders])
    elif odd and run.folder:  # a hunt's case would pass on another rank
        command = (
            f"torchrun ... -m parity run {shlex.quote(str(run.folder))}/found.yaml --replicate"
        )
    return replace(
        summary,
        title=title + counted(len({rank.host for rank in ranks}), "host"),
        conclusion=[*_accusations(run.info), first, *_agreement(run), *rest],
        tone="warn" if tone == "good" and rank_gaps(run.info) else tone,
        sections=[
            *[Section("Ranks that are grouped apart", apart)] * bool(apart),
            *summary.sections,
        ],
        command=command,
    )


def about_ranks(run: Run) -> list[str]:
    return [*_accusations(run.info), *_agreement(run)]


def rank_gaps(info: RunInfo) -> list[str]:
    """Clauses for a first line."""
    ranks = scope(info).ranks
    alone = [x for x in ranks if scope(info).replicas and len(_like(ranks, x)) == 1]
    counts = [
        (_having(ranks, "differing"), "gave other bits"),
        (_having(ranks, "undecided"), "disagreed with no majority"),
        (_having(ranks, "missed"), "missed cases that others ran"),
        (alone, "had no like to compare with"),
    ]
    clauses = [f"{counted(len(some), 'rank')} {what}" for some, what in counts if some]
    used, present = len({x.uuid for x in ranks}), sum({x.host: x.gpus for x in ranks}.values())
    if used < present:
        clauses.append(f"only {used:,} of {present:,} GPUs had a rank")
    return clauses


def on_which_ranks(info: RunInfo, fails: Mapping[int, bool]) -> str:
    """Of a hunt's fault, which every rank has tried."""
    ranks = scope(info).ranks
    failing = [rank for rank in ranks if fails.get(rank.rank)]
    passing = [rank for rank in ranks if fails.get(rank.rank) is False]
    others = len(ranks) - len(failing) - len(passing)
    untried = f" {counted(others, 'rank')} did not run it." * bool(others)
    if not passing:
        is_common = len({rank.uuid or rank.rank for rank in failing}) > 1
        whose = ", so it is the library's fault, not one GPU's" * is_common
        return f"it fails on {len(failing):,} of {counted(len(ranks), 'rank')}{whose}.{untried}"
    has_healthy_like = {x.group for x in failing} & {x.group for x in passing}
    whose = "that GPU or machine" if has_healthy_like else "their GPU model or libraries"
    where = _place(failing[0]) if len(failing) == 1 else _numbers(failing)
    return f"it fails on {where} and not on {_numbers(passing)}, so suspect {whose}.{untried}"


def across_ranks(summaries: Sequence[Summary], lead: int) -> Summary:
    """Of traces or alignments, one for each rank: that of `lead`, and the others' first lines."""
    chosen = summaries[lead]
    first, *rest = chosen.conclusion
    entries = [Entry(x.conclusion[0], f"rank {rank}", x.tone) for rank, x in enumerate(summaries)]
    others = sorted(entries[:lead] + entries[lead + 1 :], key=lambda x: _TONES.index(x.tone))
    if chosen.tone == "good" and all(each.text == first for each in others):
        first, others = f"On each of {counted(len(summaries), 'rank')}: {first}", []
    else:
        first = f"On rank {lead} of {len(summaries):,}: {first}"
    sections = [Section("The other ranks", others, brief=7)] * bool(others)
    return replace(chosen, conclusion=[first, *rest], sections=[*sections, *chosen.sections])


def gravest(statuses: Sequence[int], summaries: Sequence[Summary]) -> int:
    """The rank with a finding, else one that did not pass, else one that has a caveat."""
    return min(
        range(len(statuses)),
        key=lambda i: (statuses[i] != 1, not statuses[i], _TONES.index(summaries[i].tone)),
    )


def _odd(ranks: Sequence[Rank]) -> list[Rank]:
    odd = [x for x in ranks if x.counts.get("failed") or x.counts.get("differing") or x.idle]
    return sorted(odd, key=lambda rank: not rank.counts.get("failed"))


def _accusations(info: RunInfo) -> Iterator[str]:
    odd, noun = _odd(scope(info).ranks), "shrunk case" if info.command == "hunt" else "case"
    for rank in odd[:_NAMED]:
        said = [f"ran no case in {listed(rank.idle)}, so it was not tested"] if rank.idle else []
        failed, differing = rank.counts.get("failed", 0), rank.counts.get("differing", 0)
        if failed:
            said.append(f"is wrong or fails on {counted(failed, noun)} where other ranks do not")
        if differing > failed:
            said.append(f"gives other bits than most of its like on {counted(differing, 'case')}")
        example = f", such as {rank.example}" * bool(rank.example)
        yield f"R{_place(rank)[1:]} {listed(said)}{example}."
    if odd[_NAMED:]:
        yield f"Also at fault: {_numbers(odd[_NAMED:])}."


def _agreement(run: Run) -> Iterator[str]:
    ranks, replicas = scope(run.info).ranks, scope(run.info).replicas
    if undecided := _having(ranks, "undecided"):
        cases = counted(max(rank.counts["undecided"] for rank in undecided), "case")
        yield (
            f"R{_numbers(undecided)[1:]} differ in their bits on {cases}. There is no majority, "
            "so only the verdicts decide."
        )
    if apart := _having(ranks, "apart"):
        yield f"Bits differ between groups of ranks. {_group(ranks, apart[0])}"
    if replicas > 1 and not _odd(ranks) and not status_of_ranks(run.info, "different"):
        yield f"All {replicas:,} ranks gave the same bits wherever they ran."
    if (used := len({x.uuid for x in ranks})) < len(ranks) and ranks[0].uuid:
        yield f"The {len(ranks):,} ranks shared {counted(used, 'GPU')}."


def _group(ranks: Sequence[Rank], member: Rank) -> str:
    apart = member.counts.get("apart")
    bits = f" Other bits on {counted(apart, 'case')}." if apart else ""
    return f"From rank 0 to {_numbers(_like(ranks, member))}: {shorten(member.environment)}.{bits}"


def _like(ranks: Sequence[Rank], member: Rank) -> list[Rank]:
    return [rank for rank in ranks if rank.group == member.group]


def _having(ranks: Sequence[Rank], count: str) -> list[Rank]:
    return [rank for rank in ranks if rank.counts.get(count)]


def _place(rank: Rank) -> str:
    return f"rank {rank.rank} ({', '.join(filter(None, [rank.host, rank.gpu]))})"


def _numbers(ranks: Sequence[Rank]) -> str:
    shown = [str(rank.rank) for rank in ranks[:8]]
    more = [f"{len(ranks) - 8:,} more"] * (len(ranks) > 8)
    return f"rank{'s' * (len(ranks) > 1)} {listed([*shown, *more])}"

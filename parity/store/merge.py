"""Joins the shards of one run."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pandas as pd

from parity.core.errors import InputError
from parity.core.rows import RunInfo
from parity.store.info import Key, changes, scope, with_named
from parity.store.run import Run
from parity.store.writer import RunWriter


def merge_runs(runs: Sequence[Run]) -> Run:
    """Rows come in the whole run's order if each shard's config has `positions`."""
    model = next((run for run in runs if run.info.sources is not None), runs[0])
    notes = [note for run in runs for note in (*run.info.notes, *_check_belongs(model, run))]
    shards = _each_once(runs)
    cases = [case for run in shards for case in run.cases]
    if len(set(cases)) != len(cases):
        raise InputError("two shards hold the same case. Run them all with one version of parity.")
    positions = [position for run in shards for position in scope(run.info).positions or ()]
    if len(positions) != len(cases):
        positions = list(range(len(cases)))
    order = dict(zip(cases, positions, strict=True))
    info = merged_info([run.info for run in shards], len(cases), notes)
    results, pairs = [run.results for run in shards], [run.pairs for run in shards]
    return Run(info, in_order(results, order), in_order(pairs, order))


def merged_info(infos: Sequence[RunInfo], case_count: int, notes: Sequence[str]) -> RunInfo:
    first = with_named(*infos)
    return replace(
        first,
        config={key: value for key, value in first.config.items() if key != "positions"},
        case_count=case_count,
        shard=[1, 1],
        sources=None if any(info.sources is None for info in infos) else first.sources,
        notes=list(dict.fromkeys(notes)),
        created=min(info.created for info in infos),
    )


def in_order(frames: Sequence[pd.DataFrame], positions: Mapping[str, int]) -> pd.DataFrame:
    return pd.concat(frames).sort_values(
        "case", key=lambda names: names.map(positions), kind="stable", ignore_index=True
    )


def save_run(run: Run, folder: Path | None) -> Run:
    """Writes a run to a new folder; None makes one under reports/."""
    with RunWriter(folder, run.info) as writer:
        writer.extend(run)
    return replace(run, info=writer.info, folder=writer.folder)


def _check_belongs(first: Run, run: Run) -> list[str]:
    """Returns notes on what may differ between the machines of one job."""
    # A shard of a release that recorded no sources cannot be held against them.
    unverified = run.info.sources is None and bool(first.info.sources)
    info = replace(run.info, sources=first.info.sources) if unverified else run.info
    changed = changes(first.info, info)
    foreign = [text for key, text in changed.items() if not may_vary(key)]
    if run.info.shard[1] != first.info.shard[1]:
        foreign.append(f"number of shards: {first.info.shard[1]} -> {run.info.shard[1]}")
    if run.info.cases_digest != first.info.cases_digest:
        foreign.append("the list of cases")
    if foreign:
        raise InputError(
            f"{_place(run)} is foreign: it is not a shard of the same run as {_place(first)}. "
            f"These differ: {'; '.join(foreign)}. To compare two runs, use `parity diff`."
        )
    notes = [f"Shard {info.shard[0]} ran with another {text}." for text in changed.values()]
    if unverified:
        notes.append(f"Shard {info.shard[0]} has no record of its code and operands to compare.")
    return notes


def may_vary(key: Key) -> bool:
    in_backend = key[0] == "backends" and (key[-1] == "python" or "threads" in key[-1].lower())
    return in_backend or key in (("machine", "cpu"), ("machine", "driver"))


def _each_once(runs: Sequence[Run]) -> list[Run]:
    total = runs[0].info.shard[1]
    shards: dict[int, Run] = {}
    for run in runs:
        number = run.info.shard[0]
        if number in shards:
            raise InputError(
                f"shard {number}/{total} is repeated: {_place(shards[number])} and {_place(run)}. "
                "Name only one of them."
            )
        if not run.complete:
            raise InputError(
                f"shard {number}/{total} is unfinished: {_place(run)} holds {len(run.cases)} of "
                f"{run.info.case_count} cases. Finish it with --resume."
            )
        shards[number] = run
    if len(shards) < total:
        missing = (f"{number}/{total}" for number in range(1, total + 1) if number not in shards)
        more = " and more" if total - len(shards) > 10 else ""
        raise InputError(
            f"missing shard {', '.join(islice(missing, 10))}{more}. "
            "Name every shard's folder, or run what is missing with --shard."
        )
    return [shards[number] for number in sorted(shards)]


def _place(run: Run) -> str:
    return str(run.folder or run.info.name)

"""Compares the runs of ranks that all ran the same cases."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from parity.core.rows import Rank
from parity.findings.coverage import NOT_RUN, idle
from parity.findings.marks import KINDS, failing_kinds, mark
from parity.store import Run
from parity.store.columns import PAIRS, RESULTS, Table, to_csv

RANKS = "ranks.csv"
_COLUMNS = ("rank", "host", "gpu", "uuid", "group", "environment")
_COUNTS = ("differing", "failed", "undecided", "apart", "missed")  # as `Rank` defines them
_RESULT = ["case", "backend"]


def compare_replicas(ranks: Sequence[Rank], runs: Sequence[Run]) -> tuple[Run, list[Rank], bytes]:
    """One run with the gravest row of any rank, the ranks with their counts, and ranks.csv."""
    marked = [mark(run) for run in runs]
    rows = pd.concat(
        [x.results.assign(rank=r.rank, group=r.group) for r, x in zip(ranks, marked, strict=True)],
        ignore_index=True,
    )
    flags = _flags(rows)
    cases = {name: rows[flags[name]].groupby("rank")["case"].unique().to_dict() for name in _COUNTS}
    unused = [set(idle(run)) for run in runs]
    compared = []
    table: list[list[object]] = [[*_COLUMNS, *_COUNTS, "differing_cases", "failed_cases"]]
    for rank, own_unused in zip(ranks, unused, strict=True):
        own = {name: list(cases[name].get(rank.rank, ())) for name in _COUNTS}
        counts = {name: len(own[name]) for name in _COUNTS}
        example = next(iter(own["failed"] + own["differing"]), "")
        untested = sorted(own_unused - set.intersection(*unused))
        compared.append(replace(rank, counts=counts, example=example, idle=untested))
        names = " ".join(own["differing"]), " ".join(own["failed"])
        table.append([*(getattr(rank, x) for x in _COLUMNS), *counts.values(), *names])

    # Between equally grave rows, that of a rank which ran the case and has the usual bits.
    usual_first = (flags["differing"] | flags["missed"]).sort_values(kind="stable").index
    results = _gravest(RESULTS, rows.loc[usual_first], runs[0].results)
    pairs = pd.concat([x.pairs for x in marked], ignore_index=True)
    pairs = pairs.sort_values("verdict", key=lambda x: x == "not_compared", kind="stable")
    run = Run(runs[0].info, results, _gravest(PAIRS, pairs, runs[0].pairs))
    return run, compared, to_csv(table)


def _flags(rows: pd.DataFrame) -> dict[str, "pd.Series[bool]"]:
    result = rows.groupby(_RESULT, sort=False).ngroup()
    ran, has_bits = ~rows["status"].isin(NOT_RUN), rows["status"] == "ok"
    fails = rows["finding"].isin(failing_kinds("wrong")) & (rows["known"] == "")
    bits = pd.Series(pd.factorize(rows["output_hash"])[0])
    like = [result, rows["group"]]
    votes = has_bits.groupby([*like, bits]).transform("sum")
    voters, most = has_bits.groupby(like).transform("sum"), votes.groupby(like).transform("max")
    has_majority = 2 * most > voters
    usual = has_bits & has_majority & (votes == most)
    usual_bits = bits.where(usual).groupby(result).transform("first")
    outvoted_by_wrong = ~fails & (usual & fails).groupby(like).transform("any")
    return {
        "differing": has_bits & has_majority & ~usual & ~outvoted_by_wrong,
        "failed": fails & (ran & ~fails).groupby(result).transform("any"),
        "undecided": has_bits & ~has_majority,
        "apart": usual & (bits != usual_bits),
        "missed": ~ran & ran.groupby(result).transform("any"),
    }


def _gravest(table: Table, rows: pd.DataFrame, model: pd.DataFrame) -> pd.DataFrame:
    """One of the marked rows for each row of `model`, in its order."""
    key = ["case", *table.who]
    gravity = rows["finding"].map({kind: place for place, kind in enumerate(KINDS)}).astype(float)
    gravity = (gravity + len(KINDS) * (rows["known"] != "")).fillna(2 * len(KINDS))
    chosen = rows.loc[gravity.sort_values(kind="stable").index].drop_duplicates(key)
    return model[key].merge(chosen, on=key)[list(table.columns)]

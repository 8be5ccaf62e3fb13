"""Which backends ran no case, and whether the user asked about them."""

from parity.core.labels import NO_DETAIL, Detail
from parity.core.rows import FAULTS, RunInfo
from parity.store import Run
from parity.store.info import scope

NOT_RUN = ("unsupported", "skipped")


def idle(run: Run) -> dict[str, Detail]:
    """Each backend that ran no case, with its most common reason.

    A call that ended in a fault did run: it is a finding.
    """
    if run.info.command == "hunt":  # its rows are only the cases that failed
        return {name: Detail(*why) for name, why in scope(run.info).idle.items()}
    results = run.results
    active = set(results.loc[results["status"].isin(["ok", *FAULTS]), "backend"])
    return {name: _usual_reason(run, name) for name in run.info.backends if name not in active}


def asked_about(info: RunInfo) -> list[str]:
    """The user's own functions, and the backends that --backends named."""
    named = scope(info).named
    return [name for name in info.backends if name in named or info.traits(name).is_users]


def untested(run: Run) -> dict[str, Detail]:
    """The idle backends that the user asked about. With any, the run cannot pass.

    A shard has none, because another shard may hold the cases that they take.
    """
    asked = asked_about(run.info) if run.info.shard[1] == 1 else []
    return {name: why for name, why in idle(run).items() if name in asked}


def stopped_early(run: Run) -> bool:
    """Whether the run, the hunt or the traced program did not reach its end."""
    return not run.complete or scope(run.info).cut_short or bool(scope(run.info).failure)


def _usual_reason(run: Run, name: str) -> Detail:
    """In the words of the smallest case that has it, which is the easiest to get running."""
    rows = run.results[run.results["backend"] == name]
    if rows.empty:
        return NO_DETAIL
    rows = rows[rows["label"] == rows["label"].mode()[0]]
    work = rows[["batch", "m", "n", "k"]].astype(float).prod(axis="columns")
    row = rows.iloc[int(work.to_numpy().argmin())]
    return Detail(row["label"], row["detail"][len(row["label"]) + 1 :].strip())

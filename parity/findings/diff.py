"""What is news in a run, given an earlier one."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TypeAlias

import pandas as pd

from parity.findings.coverage import stopped_early, untested
from parity.findings.marks import (
    KINDS,
    Finding,
    failing_kinds,
    group,
    mark,
    particulars,
    status_of_ranks,
    who_columns,
)
from parity.store import Run
from parity.store.info import changes, scope

# What can become of a row, gravest first. Those in NEWS fail at every level but `never`.
NEWS = ("new", "now different", "lost")
BITS = ("different", "changed bits")
CHANGES = (*NEWS, "incomparable", *BITS, "fixed")
# A result has `backend`, and a pair has `a` and `b`.
ROW_COLUMNS = (
    *("change", "case", "backend", "a", "b", "label", "detail", "known"),
    *("old_status", "status", "old_verdict", "verdict", "old_output_hash", "output_hash"),
)
Mask: TypeAlias = "pd.Series[bool]"
Text: TypeAlias = "pd.Series[str] | str"


@dataclass(frozen=True, slots=True)
class Diff:
    old: Run
    new: Run
    changes: list[Finding]  # each kind is one of CHANGES
    rows: pd.DataFrame  # the results and pairs that changed, with ROW_COLUMNS
    environment: list[str]
    compared: int  # results that ran in both, on the same inputs
    standing: int  # results whose finding the old run had too
    outside: int  # cases of the old run that --shard or --only left out

    def count(self, *kinds: str) -> int:
        """The rows that changed in these ways, apart from known findings."""
        return sum(each.count for each in self.changes if each.kind in kinds and not each.known)

    @staticmethod
    def failing(fail_on: str) -> tuple[str, ...]:
        kinds = failing_kinds(fail_on)
        return (*(NEWS if kinds else ()), *(BITS if "different" in kinds else ()))

    def exit_status(self, fail_on: str = "wrong") -> int:
        if self.count(*self.failing(fail_on)):
            return 1
        if status := status_of_ranks(self.new.info, fail_on):
            return status
        covered = self.compared and not stopped_early(self.new) and not untested(self.new)
        return 0 if covered and not self.count("incomparable") else 3


def diff_runs(old: Run, new: Run) -> Diff:
    """Cases that `new` lacks as a shard, by --only or by being unfinished are not lost."""
    outside = _outside(old, new)
    before, after = mark(old), mark(new)
    results = _join(before.results, after.results, outside)
    pairs = _join(_ordered(before.pairs, new), after.pairs, outside)

    _judge_results(results)
    _judge_incomparable(results, old.info.seed, new.info.seed)
    _judge_pairs(pairs, results)
    changed = [_changed(results), _changed(pairs)]
    found = [finding for rows in changed for finding in group(rows, "change")]
    comparable = results["change"] != "incomparable"
    same_finding = (results["finding"] != "") & (results["finding"] == results["old_finding"])
    same_finding &= results["change"] != "new"
    return Diff(
        old,
        new,
        sorted(found, key=lambda each: (bool(each.known), CHANGES.index(each.kind))),
        _listed(changed),
        _environment(old, new),
        compared=int((comparable & _both_ran(results)).sum()),
        standing=int((comparable & same_finding).sum()),
        outside=len(outside),
    )


def _outside(old: Run, new: Run) -> set[str]:
    absent = set(old.cases) - set(new.cases)
    if not new.complete:  # they may yet run
        return absent
    if new.info.shard[1] > 1:
        # Shards are cut by cost, so another list of cases moves cases between them.
        same_cut = (old.info.shard, old.info.cases_digest) == (
            new.info.shard,
            new.info.cases_digest,
        )
        return set() if same_cut else absent
    only = scope(new.info).only
    return {case for case in absent if only and not fnmatchcase(case, only)}


def _ordered(pairs: pd.DataFrame, new: Run) -> pd.DataFrame:
    """Names each pair in the new run's order: listing backends differently changes nothing."""
    wanted = set(scope(new.info).pairs)
    flipped = [pair[::-1] for pair in wanted if pair[::-1] not in wanted]
    flip = pd.MultiIndex.from_frame(pairs[["a", "b"]]).isin(flipped)
    pairs = pairs.assign(a=pairs["a"].mask(flip, pairs["b"]), b=pairs["b"].mask(flip, pairs["a"]))
    return pairs.drop_duplicates(["case", "a", "b"])


def _join(old: pd.DataFrame, new: pd.DataFrame, outside: set[str]) -> pd.DataFrame:
    """One row for each row of either run. The old run's columns start with `old_`."""
    keys = ["case", *who_columns(new)]
    old = old[~old["case"].isin(outside)]
    old = old.rename(columns={name: f"old_{name}" for name in old if name not in keys})
    rows = new.merge(old, on=keys, how="outer")
    for name in ("batch", "m", "n", "k"):
        rows[name] = rows[name].fillna(rows[f"old_{name}"])
    text = ["status", "verdict", "detail", "label", "fidelity", "finding", "known", "input_hash"]
    gaps = {prefix + name: "" for name in text for prefix in ("", "old_") if name in new}
    return rows.fillna(gaps).assign(change="", change_label="", change_text="")


def _note(rows: pd.DataFrame, where: Mask, change: str, label: Text, text: Text = "") -> None:
    """Marks these rows as changed, and says how. A later call overrides an earlier one."""
    for column, value in (("change", change), ("change_label", label), ("change_text", text)):
        rows[column] = rows[column].mask(where, value)


def _changed(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows[rows["change"] != ""]
    label, text = rows["change_label"], rows["change_text"]
    return rows.assign(label=label, detail=label + ": " + text)


def _listed(changed: list[pd.DataFrame]) -> pd.DataFrame:
    """The gravest come first, and the known ones last."""
    tables = [
        rows.assign(detail=rows["change_text"]).reindex(columns=ROW_COLUMNS) for rows in changed
    ]
    rows = pd.concat([table.astype(object).where(table.notna(), "") for table in tables])
    rows = rows.assign(accepted=rows["known"] != "", rank=rows["change"].map(CHANGES.index))
    return rows.sort_values(["accepted", "rank", "case"], ignore_index=True)[list(ROW_COLUMNS)]


def _both_ran(rows: pd.DataFrame) -> Mask:
    return (rows["status"] == "ok") & (rows["old_status"] == "ok")


def _judge_results(rows: pd.DataFrame) -> None:
    now, was, detail = rows["finding"], rows["old_finding"], particulars(rows)
    ran, had_run = rows["status"] == "ok", rows["old_status"] == "ok"
    because = (" (" + rows["label"] + ")").where(rows["label"] != "", "")
    sizes = rows["compared"].fillna(0), rows["old_compared"].fillna(0)

    # The hash of a part cannot be held against the hash of another part.
    bits = (
        _both_ran(rows) & (sizes[0] == sizes[1]) & (rows["output_hash"] != rows["old_output_hash"])
    )
    _note(rows, bits, "changed bits", "")
    better = (was != "") & ran & ((now == "") | ((was == "wrong") & (now == "reduced")))
    _note(rows, better, "fixed", "was " + was, rows["old_detail"])
    # The probe signs what it finds. Only another probe can show that such a fault is gone.
    unprobed = rows["old_detail"].str.contains("the probe") & (rows["evidence"] != "probed")
    _note(rows, better & unprobed, "lost", "not probed, and was " + was, rows["old_detail"])
    fewer = _both_ran(rows) & (sizes[0] < sizes[1]) & (now != "wrong")
    _note(rows, fewer, "lost", "fewer elements compared")
    _note(rows, had_run & ~ran, "lost", "now " + rows["status"] + because, detail)
    _note(rows, had_run & (rows["status"] == ""), "lost", "not in the new run")
    _note(rows, now.isin(KINDS) & (now != was) & ~better, "new", now + because, detail)
    # With the same output, another label is only another opinion of the same fault.
    same_output = (rows["output_hash"] == rows["old_output_hash"]) & (rows["output_hash"] != "")
    other_fault = (now != "") & (now == was) & (rows["label"] != rows["old_label"]) & ~same_output
    before = "was " + rows["old_label"].where(rows["old_label"] != "", "unlabelled")
    _note(rows, other_fault, "new", now + because, (detail + "; ").where(detail != "", "") + before)
    rows["known"] = rows["known"].where(rows["change"].isin(["new", "changed bits"]), "")


def _judge_incomparable(rows: pd.DataFrame, old_seed: int, new_seed: int) -> None:
    shared = (rows["status"] != "") & (rows["old_status"] != "")
    hashes = rows["input_hash"], rows["old_input_hash"]
    other_inputs = (hashes[0] != hashes[1]) & (hashes[0] != "") & (hashes[1] != "")
    _note(rows, other_inputs, "incomparable", "other inputs", "input_hash changed")
    if old_seed != new_seed:
        _note(rows, shared, "incomparable", "other inputs", f"seed {old_seed} -> {new_seed}")
    was, now = rows["old_fidelity"], rows["fidelity"]
    _note(rows, shared & (was != now), "incomparable", "other fidelity", was + " -> " + now)
    rows["known"] = rows["known"].mask(rows["change"] == "incomparable", "")


def _judge_pairs(rows: pd.DataFrame, results: pd.DataFrame) -> None:
    def sides_in(where: Mask) -> list[Mask]:
        chosen = pd.MultiIndex.from_frame(results.loc[where, ["case", "backend"]])
        return [
            pd.Series(pd.MultiIndex.from_frame(rows[["case", side]]).isin(chosen), rows.index)
            for side in ("a", "b")
        ]

    cause = rows["label"], particulars(rows)
    differs, differed = rows["finding"] != "", rows["old_finding"] != ""
    _note(rows, differs & ~differed, "different", *cause)
    _note(rows, differs & (rows["old_verdict"] == "identical"), "now different", *cause)
    _note(rows, differed & (rows["verdict"] == "identical"), "fixed", "now identical")
    # A side that stopped running is reported on its own; this is a pair taken out of the config.
    a_ran, b_ran = sides_in(results["status"] == "ok")
    audited = differed | (rows["old_counted"].eq(True) & (rows["old_verdict"] == "identical"))
    _note(rows, audited & (rows["verdict"] == "") & a_ran & b_ran, "lost", "no longer a pair")
    a_apart, b_apart = sides_in(results["change"] == "incomparable")
    _note(rows, a_apart | b_apart, "", "")


def _environment(old: Run, new: Run) -> list[str]:
    changed = changes(old.info, new.info)
    gone = [name for name in old.info.backends if name not in new.info.backends]
    added = [name for name in new.info.backends if name not in old.info.backends]
    lines = [f"{name}: removed" for name in gone] + [f"{name}: added" for name in added]
    shared_sources = set(old.info.sources or ()) & set(new.info.sources or ())
    for key, text in changed.items():
        asked = key[:2] == ("config", "backends")
        backend = key[1:2] if key[0] == "backends" else key[2:3] if asked else ()
        took_effect = asked and ("backends", *backend, "settings", *key[3:]) in changed
        listed = key in (("config", "known"), ("config", "pairs"))  # the rows show their effect
        # An older run records no sources, and --only leaves some out.
        one_sided = key[0] == "sources" and key[1] not in shared_sources
        if not (took_effect or listed or one_sided or set(backend) & {*gone, *added}):
            lines.append(text)
    return lines

"""A hunt's folder. From the start it holds a run with the failures so far, which cannot pass."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from parity.audit.auditor import Auditor
from parity.audit.record import describe_run
from parity.audit.rounds import Sighting
from parity.audit.rows import rows_without_output
from parity.backends import Outcome
from parity.core.case import Case
from parity.core.labels import Detail
from parity.store import Run, RunWriter
from parity.store.columns import PAIRS, RESULTS, lines
from parity.store.files import INFO, replace_file, writing
from parity.store.frames import from_frame
from parity.store.info import dump_info
from parity.studies.hunt.faults import Fault, as_seen
from parity.studies.hunt.record import CONFIG, RECORD, found_config, sweep_line, with_tallies
from parity.studies.hunt.search import Hunter

_MOST_ALIKE = 200  # failures of a group; after them, only those in another kind of call are written
_COUNT_SECONDS = 1  # between updates of the counts, while nothing fails
_NOT_TRIED = Outcome("skipped", Detail("not tried before the hunt stopped"))
_UNSTUDIED = "These failures are as the search met them, neither shrunk nor diagnosed."


class _Spelled(NamedTuple):
    """One case in each file. It is kept, since the files are rewritten for each new failure."""

    results: bytes
    pairs: bytes
    sweep: str


class HuntFolder:
    def __init__(self, writer: RunWriter, auditor: Auditor, hunters: Sequence[Hunter]) -> None:
        self.path, self._info = writer.folder, writer.info
        self._auditor, self._hunters = auditor, hunters
        self._failures: dict[Case, dict[str, Sighting]] = defaultdict(dict)  # by backend
        self._spelled: dict[Case, _Spelled] = {}
        self._counts: Counter[Hashable] = Counter()
        self._counted = time.monotonic()

    def keep(self, hunter: Hunter, failures: Sequence[Sighting]) -> None:
        new = [each for each in failures if self._has_room(hunter, each)]
        for each in new:
            self._failures[each.case][hunter.name] = each
            self._spelled[each.case] = self._spell(each.case)
        if new:
            results, pairs, sweeps = zip(*self._spelled.values(), strict=True)
            self._write_cases(b"".join(results), b"".join(pairs), sweeps)
        if new or time.monotonic() - self._counted > _COUNT_SECONDS:
            self._counted = time.monotonic()
            info = with_tallies(self._info, self._hunters, cut_short=True)
            notes = [*info.notes, *[_UNSTUDIED] * bool(self._spelled)]
            self._write(INFO, dump_info(replace(info, case_count=len(self._spelled), notes=notes)))

    def finish(self, run: Run, faults: Sequence[Fault], *, cut_short: bool) -> Run:
        """Puts the smallest case of each fault in place of the search's failures."""
        sweeps = {
            fault.smallest.case: sweep_line(
                fault.smallest.case, "It fails only at times." * bool(fault.repeats)
            )
            for fault in faults
        }
        if cut_short:  # the others may have causes of their own
            sweeps |= {case: x.sweep for case, x in self._spelled.items() if case not in sweeps}
        rows = from_frame(RESULTS, run.results), from_frame(PAIRS, run.pairs)
        self._write_cases(*rows, sweeps.values())
        info = replace(run.info, created=self._info.created)
        self._write(INFO, dump_info(info))  # last, since only now may the folder pass
        return replace(run, info=info, folder=self.path)

    def write_record(self, record: dict[str, Any]) -> None:
        self._write(RECORD, (json.dumps(record, indent=2) + "\n").encode())

    def _has_room(self, hunter: Hunter, failure: Sighting) -> bool:
        group, case = (hunter.name, hunter.group_of(failure)), failure.case
        call = group, case.op, case.dtype, case.layout
        if hunter.name in self._failures.get(case, ()):
            return False
        self._counts.update([group, call])
        return self._counts[group] <= _MOST_ALIKE or self._counts[call] == 1

    def _spell(self, case: Case) -> _Spelled:
        auditor = self._auditor
        untried, pairs = rows_without_output(auditor.pool, case, _NOT_TRIED, auditor.pairs)
        # The pool may hold further workers for a backend.
        rows = {row.backend: row for row in untried if row.backend in self._info.backends}
        for name, failure in self._failures[case].items():
            rows[name] = auditor.with_known(as_seen(rows[name], failure.state, failure.detail))
        return _Spelled(lines(RESULTS, list(rows.values())), lines(PAIRS, pairs), sweep_line(case))

    def _write_cases(self, results: bytes, pairs: bytes, sweeps: Iterable[str]) -> None:
        self._write(CONFIG, found_config(self._auditor.config, list(sweeps)).encode())
        self._write(PAIRS.file, PAIRS.header + pairs)
        self._write(RESULTS.file, RESULTS.header + results)

    def _write(self, name: str, data: bytes) -> None:
        with writing(self.path):
            replace_file(self.path / name, data)


@contextmanager
def hunt_folder(
    out: Path | None, auditor: Auditor, hunters: Sequence[Hunter]
) -> Iterator[HuntFolder]:
    """Takes and locks the folder, to which the hunters then report."""
    info = describe_run("hunt", replace(auditor.config, cases=()), auditor.pool)
    with RunWriter(out, with_tallies(info, hunters, cut_short=True)) as writer:
        folder = HuntFolder(writer, auditor, hunters)
        for hunter in hunters:
            hunter.report = folder.keep
        yield folder

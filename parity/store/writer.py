"""Writes a run case by case, so that whatever stops it, the finished cases are kept."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from filelock import FileLock, Timeout

from parity.core.errors import InputError
from parity.core.rows import Pair, Result, RunInfo
from parity.store.columns import PAIRS, RESULTS, lines
from parity.store.files import INFO, VIEWS, fresh_folder, replace_file, writing
from parity.store.frames import from_frame
from parity.store.info import changes, dump_info, read_info, with_gaps_of, with_named
from parity.store.run import Run, read_run

_RESUME = "The finished cases are kept: free some space, then add `--resume --out {}`"
_BEGUN_AGAIN = (
    "This folder had no record of the code and operands behind its rows, so every case ran again. "
    "Any earlier rows are in earlier-results.csv."
)
_LISTED = 8  # changes, in a refusal


class RunWriter:
    """A context manager. `finished` names the cases that a resumed folder already holds."""

    def __init__(self, folder: Path | None, info: RunInfo, resume: bool = False) -> None:
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        self.info = replace(info, created=info.created or now)
        self.folder = fresh_folder(info.name) if folder is None else Path(folder)
        self.finished: set[str] = set()
        self._resume = resume

    def __enter__(self) -> "RunWriter":
        with ExitStack() as stack, writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock(stack)
            if self._resume and (self.folder / INFO).exists():
                self._go_on()
            else:
                self._start()
            self._files = [
                stack.enter_context((self.folder / table.file).open("ab", buffering=0))
                for table in (RESULTS, PAIRS)
            ]
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def append(self, results: Sequence[Result], pairs: Sequence[Pair]) -> None:
        """Adds all the rows of one case."""
        self.write(lines(RESULTS, results), lines(PAIRS, pairs))

    def extend(self, run: Run) -> None:
        """Adds all the rows of a run."""
        self.write(from_frame(RESULTS, run.results), from_frame(PAIRS, run.pairs))

    def rewrite(self, run: Run) -> None:
        """Ends the writing with this run. run.json goes first, as it may fail rows that pass."""
        with writing(self.folder, _RESUME.format(self.folder)):
            replace_file(self.folder / INFO, dump_info(run.info))
            for table, frame in ((RESULTS, run.results), (PAIRS, run.pairs)):
                replace_file(self.folder / table.file, table.header + from_frame(table, frame))

    def write(self, *chunks: bytes) -> None:
        """Adds whole lines to results.csv and to pairs.csv."""
        with writing(self.folder, _RESUME.format(self.folder)):
            for file, chunk in zip(self._files, chunks, strict=True):
                while chunk:  # a disk that is filling up takes a part before it fails
                    chunk = chunk[file.write(chunk) :]

    def _lock(self, stack: ExitStack) -> None:
        path = self.folder / ".lock"
        try:
            stack.enter_context(FileLock(path, timeout=0, thread_local=False))
        except Timeout:
            raise InputError(
                f"another run is writing to {self.folder}. Wait for it, or choose another --out."
            ) from None

        @stack.callback
        def tidy() -> None:
            with suppress(OSError):  # Windows keeps an open file
                path.unlink()

    def _start(self) -> None:
        if (self.folder / INFO).exists():
            raise InputError(
                f"{self.folder} already holds a run. Choose another --out, or go on with an "
                "unfinished `parity run` by adding --resume."
            )
        # run.json comes last, so a bare header is what a start that was killed leaves.
        headers = {table.file: table.header for table in (RESULTS, PAIRS)}
        for name in (*headers, *VIEWS):
            path = self.folder / name
            if path.exists() and (path.is_dir() or path.read_bytes() != headers.get(name)):
                raise InputError(f"{path} would be overwritten. Move it, or choose another --out.")
        for name, data in {**headers, INFO: dump_info(self.info)}.items():
            replace_file(self.folder / name, data)

    def _go_on(self) -> None:
        old, new = read_info(self.folder), self.info
        unverified = old.sources is None and bool(new.sources)
        if unverified:
            old = replace(old, sources=new.sources, notes=[*old.notes, _BEGUN_AGAIN])
        changed = list(changes(old, new).values())
        if list(old.backends) != list(new.backends):  # all their settings would be listed too
            changed = [f"the backends: {', '.join(old.backends)} -> {', '.join(new.backends)}"]
        if old.shard != new.shard:
            changed.append("shard: {}/{} -> {}/{}".format(*old.shard, *new.shard))
        elif (old.cases_digest, old.case_count) != (new.cases_digest, new.case_count):
            changed.append(f"the list of cases: {old.case_count} -> {new.case_count} cases")
        if len(changed) > _LISTED:
            changed[_LISTED:] = [f"and {len(changed) - _LISTED:,} more"]
        if changed:
            raise InputError(
                f"cannot resume {self.folder}, because this changed: {'; '.join(changed)}. "
                "Undo the change, or start again with another --out."
            )
        run = read_run(self.folder)
        self.info = with_gaps_of(with_named(old, new), new)
        self.finished = set() if unverified else set(run.cases)
        # Written afresh, not truncated: that also undoes a spreadsheet's separators and order.
        for table, frame in ((RESULTS, run.results), (PAIRS, run.pairs)):
            path, rows = self.folder / table.file, from_frame(table, frame)
            if unverified and rows:
                replace_file(path.with_name(f"earlier-{table.file}"), table.header + rows)
            replace_file(path, table.header + (b"" if unverified else rows))
        if self.info != run.info:  # last, so that new sources never stand beside earlier rows
            replace_file(self.folder / INFO, dump_info(self.info))

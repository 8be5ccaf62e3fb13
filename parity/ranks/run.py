"""`parity run` on many ranks. Each sends its rows to rank 0 as they finish."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from threading import Event

from parity.audit.loop import Options, Track, audit_rest, begun
from parity.core.config import Config
from parity.core.rows import RunInfo
from parity.ranks.alike import Start, grouped
from parity.ranks.folders import rank_folder
from parity.ranks.job import POLL_SECONDS, Job, Member
from parity.ranks.replicas import RANKS, compare_replicas
from parity.store import Run, RunWriter, read_run
from parity.store.columns import PAIRS, RESULTS, lines
from parity.store.files import refuse_overwriting, replace_file, writing
from parity.store.info import scope, with_ranks
from parity.store.merge import in_order, merged_info

CaseLines = list[str]  # of results.csv and pairs.csv, for one case; empty after the last


class Gathered:
    """Rank 0's folder. At every moment it is an ordinary run, which any number of ranks resume.

    Replicas have a folder each inside it, and it stays without rows until they are compared.
    """

    def __init__(
        self, stack: ExitStack, starts: Sequence[Start], names: Sequence[str], options: Options
    ) -> None:
        self._starts, self._names = starts, names
        self._replicated = "replicas" in starts[0].info.config
        self._ranks = grouped(starts, as_shards=not self._replicated)
        infos = [start.info for start in starts]
        info = merged_info(infos, len(names), [note for each in infos for note in each.notes])
        if self._replicated and options.out and not options.resume:
            refuse_overwriting(options.out, [RANKS])
        self._whole = stack.enter_context(RunWriter(options.out, info, options.resume))
        self.folder, self.writers = self._whole.folder, [self._whole] * len(starts)
        for rank, start in enumerate(starts if self._replicated else ()):
            writer = RunWriter(rank_folder(self.folder, rank), _with_place(start), options.resume)
            self.writers[rank] = stack.enter_context(writer)

    def finished(self) -> Iterator[set[str]]:
        """For each rank, those of its cases that need not run again."""
        for start, writer in zip(self._starts, self.writers, strict=True):
            own = scope(start.info).positions
            yield writer.finished & set(
                self._names if own is None else (self._names[i] for i in own)
            )

    def finish(self) -> Run:
        ranks = self._ranks
        if self._replicated:
            run, ranks, table = compare_replicas(ranks, [read_run(x.folder) for x in self.writers])
            with writing(self.folder):
                replace_file(self.folder / RANKS, table)
        else:
            run = read_run(self.folder)
        order = {name: position for position, name in enumerate(self._names)}
        results, pairs = (in_order([frame], order) for frame in (run.results, run.pairs))
        whole = Run(with_ranks(self._whole.info, ranks), results, pairs, self.folder)
        self._whole.rewrite(whole)
        return whole


def run_on_ranks(
    member: Member, config: Config, options: Options, track: Track, *, replicate: bool
) -> Run | None:
    """Rank 0 returns the run."""
    job = member.job
    options = replace(options, shard=(1, 1) if replicate else (job.rank + 1, job.size))
    job.patience = max(job.patience, 2 * config.timeout)
    with ExitStack() as stack, ExitStack() as backends:
        auditor, info, cases = backends.enter_context(begun(config, options))
        if replicate:
            info = replace(info, config=info.config | {"replicas": job.size})
        gathered = None
        if starts := job.gather(Start(member.rank, info), Start):
            gathered = Gathered(stack, starts, [x.spell_name() for x in config.cases], options)
            job.advice = f"The finished cases are kept: add --resume --out {gathered.folder}"
        finished = job.scatter(list(gathered.finished()) if gathered else [], set[str])
        with _collecting(job, gathered.writers if gathered else []):
            for results, pairs in audit_rest(auditor, cases, finished, track if gathered else iter):
                job.send(0, [lines(RESULTS, results).decode(), lines(PAIRS, pairs).decode()])
            job.send(0, [])
            backends.close()  # another rank may share this GPU
        return gathered.finish() if gathered else None


@contextmanager
def _collecting(job: Job, writers: Sequence[RunWriter]) -> Iterator[None]:
    """A thread writes the rows, so that they are safe however long rank 0's own case takes."""
    stop = Event()

    def collect() -> None:
        running, is_last = set(range(len(writers))), False
        while running and not is_last:
            is_last = stop.is_set()  # what has been sent by then is still written
            for rank in sorted(running):
                while rank in running and job.has_mail(rank):
                    if rows := job.receive(rank, CaseLines):
                        writers[rank].write(*(text.encode() for text in rows))
                    else:
                        running.remove(rank)
            time.sleep(POLL_SECONDS)

    def report(done: Future[None]) -> None:
        if error := done.exception():  # such as a full disk
            job.fail(str(error))

    with ThreadPoolExecutor(1) as thread:
        collecting = thread.submit(collect)
        collecting.add_done_callback(report)
        try:
            yield
            while not collecting.done():
                job.pause()
            collecting.result()
        finally:
            stop.set()


def _with_place(start: Start) -> RunInfo:
    """So that no other GPU resumes a replica, and takes the blame for its rows."""
    place = {"host": start.rank.host, "uuid": start.rank.uuid or None}
    return replace(start.info, machine=start.info.machine | place)

"""The run loop: every case through the auditor, and into the run folder as it finishes."""

import fnmatch
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from parity.audit.auditor import Auditor, auditing
from parity.audit.record import describe_run
from parity.audit.rows import Rows
from parity.audit.sources import backend_digests, operand_digests
from parity.backends import find_target
from parity.core.case import Case
from parity.core.config import Config
from parity.core.errors import Interrupted
from parity.core.rows import Pair, Result, RunInfo
from parity.store import Run, RunWriter, read_run
from parity.sweep.selection import shard_positions, with_backends

Track = Callable[[Sequence[Case]], Iterable[Case]]  # yields the cases, and may show progress


@dataclass(frozen=True, slots=True)
class Options:
    command: str = "run"
    device: str = "auto"
    save: bool = True
    out: Path | None = None  # None: a fresh folder under reports/
    resume: bool = False
    only: str | None = None  # the glob that chose the cases, for the record
    shard: tuple[int, int] = (1, 1)
    scope: dict[str, Any] = field(default_factory=dict)  # more for the record: fields of `Scope`


def run_config(config: Config, options: Options, track: Track = iter) -> Run:
    with begun(config, options) as (auditor, info, cases):
        if not options.save:
            results: list[Result] = []
            pairs: list[Pair] = []
            for new_results, new_pairs in auditor.audit_each(track(cases)):
                results += new_results
                pairs += new_pairs
            return Run.from_rows(info, results, pairs)

        with RunWriter(options.out, info, options.resume) as writer:
            try:
                for results, pairs in audit_rest(auditor, cases, writer.finished, track):
                    writer.append(results, pairs)
            except KeyboardInterrupt:
                raise Interrupted(
                    f"stopped. The finished cases are kept in {writer.folder}. Go on with "
                    f"`parity run CONFIG --resume --out {writer.folder}`."
                ) from None
    return read_run(writer.folder)


@contextmanager
def begun(config: Config, options: Options) -> Iterator[tuple[Auditor, RunInfo, list[Case]]]:
    """The running backends, the run's record, and this shard's cases."""
    config = with_backends(config)
    positions = shard_positions(config.cases, *options.shard)
    cases = [config.cases[position] for position in positions]
    operands = operand_digests(config)  # a bad file stops the run before any work

    with auditing(config, find_target(config.arch, options.device)) as auditor:
        info = describe_run(options.command, config, auditor.pool)
        scope = {"only": options.only, "positions": positions if options.shard[1] > 1 else None}
        given = {key: value for key, value in scope.items() if value is not None}
        info = replace(
            info,
            config=info.config | given | options.scope,
            case_count=len(cases),
            shard=list(options.shard),
            sources=backend_digests(auditor.pool) | operands,
            notes=[*info.notes, *_notes(config, options)],
        )
        yield auditor, info, cases


def audit_rest(
    auditor: Auditor, cases: Sequence[Case], finished: Container[str], track: Track
) -> Iterator[Rows]:
    remaining = [case for case in cases if case.spell_name() not in finished]
    for results, pairs in auditor.audit_each(track(remaining)):
        yield results, pairs
        results[0].case.drop_cache()  # or memory would grow with each case


def _notes(config: Config, options: Options) -> Iterator[str]:
    if options.shard[1] > len(config.cases):
        yield "There are more shards than cases, so some are empty."
    names = [case.name for case in config.cases] if config.known else []
    for known in config.known if options.only is None else ():
        if not fnmatch.filter(names, known.case):
            yield f"The known finding for {known.case!r} matches no case."

"""Traces a script in a process of its own, or a block of code in this one."""

import logging
import signal
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import parity.worker
from parity.core.errors import Interrupted
from parity.findings.marks import exit_status
from parity.store import Run
from parity.tracing.capture import alone
from parity.tracing.collector import Collector
from parity.worker.recorder import Recorder
from parity.worker.watching import watching

_START = Path(parity.worker.__file__).with_name("start_script.py")
_SECONDS_TO_TIDY_UP = 30  # Ctrl-C reaches the script too, which may want to save a checkpoint
_log = logging.getLogger("parity")


def trace_script(script: Path, arguments: Sequence[str], folder: Path, interpreter: str) -> Run:
    """The script keeps this process's terminal, folder and environment."""
    with Collector(folder, script.name) as collector:
        ours, theirs = socket.socketpair()
        with theirs:
            command = [interpreter, str(_START), str(theirs.fileno()), str(script), *arguments]
            process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        try:
            collector.collect(ours)
            status = process.wait()
        except KeyboardInterrupt:
            collector.finish("was interrupted")
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                process.wait(_SECONDS_TO_TIDY_UP)
            raise Interrupted(f"stopped. The calls so far are kept in {folder}") from None
        finally:
            process.kill()
            process.wait()
        if status < 0:
            return collector.finish(f"died ({signal.strsignal(-status)})")
        return collector.finish(f"exited with status {status}" if status else "")


@contextmanager
def trace_block(folder: Path, finished: Callable[[Run], None]) -> Iterator[None]:
    """`finished` gets the trace, even if the block raises.

    A thread of its own judges the calls, out of reach of the program's autocast and other modes.
    """
    with alone(), Collector(folder, folder.name) as collector, ThreadPoolExecutor(1) as judge:
        ours, theirs = socket.socketpair()
        recorder = Recorder(theirs, ignored_thread=judge.submit(threading.get_ident).result())
        collecting, failure = judge.submit(collector.collect, ours), ""
        hooks = ExitStack()
        try:
            hooks.enter_context(watching(lambda: recorder))
            yield
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                failure = f"raised {type(error).__name__}"
            raise
        finally:
            with hooks:  # PyTorch can fail if a hook is removed while the judge multiplies
                recorder.close()
                collecting.result()
            run = collector.finish(failure)
            finished(run)
            _warn(run)


def _warn(run: Run) -> None:
    wrong = run.results[run.results["verdict"] == "wrong"]
    notes = [*run.info.notes, *(["no matmul was recorded"] if run.results.empty else [])]
    if len(wrong):
        notes.append(f"{len(wrong):,} wrong, first {wrong['case'].iloc[0]}. See {run.folder}")
    for note in notes:
        _log.warning("parity.trace: %s", note)


def trace_status(run: Run, fail_on: str = "wrong") -> int:
    """A program that did not reach its end has not passed."""
    return exit_status(run, fail_on) or (3 if run.info.config.get("failure") else 0)

"""Traces a script in a process of its own, or a block of code in this one."""

import logging
import os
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
from parity.findings.marks import exit_status, failed_to_judge
from parity.store import Run
from parity.tracing.calls import was_judged
from parity.tracing.capture import alone
from parity.tracing.collector import Collector
from parity.worker.patching import announcing
from parity.worker.recorder import Recorder
from parity.worker.watching import watching

_START = Path(parity.worker.__file__).with_name("start_script.py")
_SECONDS_TO_TIDY_UP = 30  # Ctrl-C reaches the script too, which may want to save a checkpoint
# A judge's thread must be idle at these. A fork would inherit its locks, and its work on the GPU
# would spoil a graph's capture.
_NEED_QUIET = (
    "os:fork",
    "torch.cuda.graphs:CUDAGraph.capture_begin",
    "paddle.device.cuda.graphs:CUDAGraph.capture_begin",
)
_log = logging.getLogger("parity")


def trace_script(
    script: Path, arguments: Sequence[str], folder: Path, interpreter: str, judge: bool = True
) -> Run:
    """The script keeps this process's terminal, folder and environment."""
    with Collector(folder, script.name, judge) as collector:
        try:
            with _running(script, arguments, interpreter, judge) as (process, channel):
                try:
                    collector.collect(channel)
                    status = process.wait()
                except KeyboardInterrupt:
                    collector.finish("was interrupted")
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_SECONDS_TO_TIDY_UP)
                    raise
        except KeyboardInterrupt:
            raise Interrupted(f"stopped. The calls so far are kept in {folder}") from None
        if status < 0:
            return collector.finish(f"died ({signal.strsignal(-status)})")
        return collector.finish(f"exited with status {status}" if status else "")


@contextmanager
def _running(
    script: Path, arguments: Sequence[str], interpreter: str, judge: bool
) -> Iterator[tuple[subprocess.Popen[bytes], socket.socket]]:
    """The script does not outlive this. SIGTERM is passed on to it, and then taken as Ctrl-C."""

    def terminate(*_: object) -> None:
        process.terminate()
        raise KeyboardInterrupt

    with ExitStack() as stack:
        ours, theirs = socket.socketpair()
        lifeline, held = os.pipe()
        stack.callback(os.close, held)
        with theirs, os.fdopen(lifeline):
            passed = theirs.fileno(), lifeline
            command = [interpreter, str(_START), *map(str, (*passed, judge, script)), *arguments]
            process = stack.enter_context(subprocess.Popen(command, pass_fds=passed))
        stack.callback(process.kill)
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, terminate))
        yield process, ours


@contextmanager
def trace_block(
    folder: Path, finished: Callable[[Run], None], judge: bool = True
) -> Iterator[None]:
    """`finished` gets the trace, even if the block raises.

    A thread of its own judges the calls, out of reach of the program's autocast and other modes.
    """
    with alone(), ExitStack() as stack:
        collector = stack.enter_context(Collector(folder, folder.name, judge))
        thread = stack.enter_context(ThreadPoolExecutor(1))
        ours, theirs = socket.socketpair()
        ours.setblocking(True)  # whatever default timeout the program has set
        recorder = Recorder(theirs, judge, thread.submit(threading.get_ident).result())
        collecting, failure = thread.submit(collector.collect, ours), ""
        hooks = ExitStack()
        try:
            hooks.enter_context(watching(recorder))
            waits = dict.fromkeys(_NEED_QUIET, lambda *_, **__: recorder.wait())
            hooks.enter_context(announcing(waits))
            yield
        except BaseException as error:
            if not (isinstance(error, SystemExit) and not error.code):
                failure = f"raised {type(error).__name__}"
            raise
        finally:
            if recorder.is_forked:  # a child leaves the block too, but the trace is not its own
                stack.pop_all()
            else:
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
    """A program that did not reach its end has not passed, nor has one that the judge failed."""
    config = run.info.config
    is_exempt = not was_judged(run) and len(run.results) + config.get("values", 0) > 0
    found = 0 if is_exempt else exit_status(run, fail_on)
    return found or (3 if config.get("failure") or failed_to_judge(run.info) else 0)

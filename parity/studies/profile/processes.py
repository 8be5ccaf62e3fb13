"""Shares the cases among recording processes. PyTorch reads its workspace size only once, so a
team has one process for each size."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, suppress
from ctypes import CDLL

from parity.audit.budget import operand_elements, outputs
from parity.core.arch import Arch
from parity.core.case import Case
from parity.core.formats import FP32
from parity.cublas.profile import Choice, Profile
from parity.kernel import twin
from parity.numerics import passes
from parity.ops.matmul.case import Matmul
from parity.studies.profile import calls
from parity.studies.profile.trials import has_large_operands
from parity.worker import cublas

_HARMLESS = Matmul(64, 64, 64, FP32, FP32)
_MOST_TEAMS = 3
_BATCH = 256  # calls between two waits for the GPU
# Past either of these a case is heavy: the GPU takes longer over it than the host does.
_HEAVY_BYTES, _HEAVY_WORK = 2**30, 2**38


def real_choices(
    cases: Sequence[Case], profile: Profile
) -> Generator[tuple[str, tuple[Choice, ...]], None, None]:
    """As each case is finished, its name and a choice for each size, or none if it did not fit."""
    with ExitStack() as stack:
        # The libraries are built while the processes start, or each would build its own.
        builder, waiting = stack.enter_context(ThreadPoolExecutor()), {}
        devices = ["cpu", "cuda"] if any(map(has_large_operands, cases)) else ["cpu"]
        builds = [builder.submit(passes.library, device) for device in devices]
        builds.append(builder.submit(twin.library))
        for share in _shares(cases):
            team = [_Recorder(size, profile.arch, builds) for size in profile.sizes]
            for recorder in team:
                stack.callback(recorder.close)
            for start in range(0, len(share), _BATCH):
                batch = share[start : start + _BATCH]
                futures = [recorder.submit(batch) for recorder in team]
                waiting[futures[0]] = batch, futures
        for first in as_completed(waiting):
            batch, futures = waiting[first]
            found = [future.result() for future in futures]
            for name in (case.name for case in batch):
                whole = all(name in each for each in found)
                yield name, tuple(each[name] for each in found) if whole else ()


def _shares(cases: Sequence[Case]) -> list[list[Case]]:
    """One for each team. Cases with one K share the twin's work, so they stay together.

    Heavy cases get a team of their own. It keeps the GPU busy while the others work on the host,
    and it alone holds much of the GPU's memory.
    """
    teams = max(1, min(_MOST_TEAMS, len(cases) // _BATCH, (os.cpu_count() or 1) // 4))
    team_of = {k: i % teams for i, k in enumerate(sorted({case.k for case in cases}))}
    shares: list[list[Case]] = [[] for _ in range(teams + 1)]
    for case in cases:
        size = (operand_elements(case) + outputs(case)) * case.dtype.size
        is_heavy = size > _HEAVY_BYTES or case.multiply_adds > _HEAVY_WORK
        shares[-1 if is_heavy else team_of[case.k]].append(case)
    return shares


class _Recorder:
    """A process with one workspace size. It is replaced if a call kills it or its CUDA context."""

    def __init__(self, workspace: int, arch: Arch, builds: Sequence[Future[CDLL]]) -> None:
        self._workspace, self._arch, self._builds = workspace, arch, builds
        self._queue = ThreadPoolExecutor(1)
        self._process: ProcessPoolExecutor | None = None
        self._lock, self._closed = threading.RLock(), False

    def submit(self, cases: Sequence[Case]) -> Future[dict[str, Choice]]:
        return self._queue.submit(self._record, cases)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._kill()
        self._queue.shutdown(cancel_futures=True)

    def _record(self, cases: Sequence[Case]) -> dict[str, Choice]:
        process = self._process or self._start()
        try:
            return process.submit(calls.record, cases, self._arch, self._log).result()
        except RuntimeError as error:  # a CUDA error is one, and so is the process's death
            self._kill()
            if len(cases) > 1:  # the error does not say which call it came from
                return {name: x for case in cases for name, x in self._record([case]).items()}
            if calls.ran_out_of_memory(error):
                return {}
            why = "the process died" if isinstance(error, BrokenProcessPool) else str(error)
            return {cases[0].name: Choice.failed("recorded as a crash", why)}

    def _start(self) -> ProcessPoolExecutor:
        with self._lock:
            if self._closed:
                raise BrokenProcessPool("the recording has stopped")
            process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            # Ctrl-C reaches every process. Only the main one acts on it.
            process.submit(signal.signal, signal.SIGINT, signal.SIG_IGN)
            self._pid, self._process = process.submit(os.getpid).result(), process
        try:
            # It imports PyTorch with its first task from `calls`, so its log starts before that.
            self._log = process.submit(cublas.start_log).result()
            process.submit(calls.start, self._workspace, self._log).result()
            for build in self._builds:
                build.result()
            # If even this fails, the set-up is at fault, and no case should be blamed.
            process.submit(calls.record, [_HARMLESS], self._arch, self._log).result()
        except RuntimeError:
            self._closed = True  # or the batches in the queue would go on without a log
            self._kill()
            raise
        return process

    def _kill(self) -> None:
        with self._lock:
            if process := self._process:
                self._process = None
                with suppress(ProcessLookupError):
                    os.kill(self._pid, signal.SIGKILL)
                process.shutdown()

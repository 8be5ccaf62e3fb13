"""The ranks' messages, their signs of life, and how they end together.

All of it is JSON in torchrun's key-value store. A process group would time out a slow rank, and
would be in the way of a traced script's own.
"""

import os
import signal
import socket
import sys
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import msgspec
from torch.distributed import DistError, PrefixStore, TCPStore  # type: ignore[attr-defined]

from parity.core.errors import ParityError, SetupError
from parity.core.rows import Rank
from parity.ranks.launch import Launch

T = TypeVar("T")
JOIN_SECONDS = 300  # for a rank to start
SILENT_SECONDS = 60  # without a sign of life, which a thread gives however slow the work is
STUCK_SECONDS = 1200  # inside one native call; longer than a build may take
_TIDY_SECONDS = 30  # for a rank to stop once the job has failed
_FAREWELL_SECONDS = 5
_BEAT_SECONDS, POLL_SECONDS = 0.5, 0.05
_NO_STORE = "the machine that serves the job's store has gone."
_PART = 2**22  # bytes; the store refuses a value past 8 MiB


class Job:
    """Messages between two ranks arrive in order. No wait has a limit: `_watch` ends them."""

    def __init__(self, launch: Launch) -> None:
        self.rank, self.size, self.leads = launch.rank, launch.size, launch.rank == 0
        self.patience: float = STUCK_SECONDS
        self.advice = ""  # added to the message of a failure
        self.failure = ""
        self.who = f"rank {self.rank} on {socket.gethostname()}"
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()
        self._ending = threading.Event()
        serves, timeout = self.leads and not launch.has_store, timedelta(seconds=JOIN_SECONDS)
        store = TCPStore(launch.address, launch.port, None, serves, timeout, wait_for_workers=False)
        self._lobby = PrefixStore("parity", store)
        # The store outlives a restart, so each attempt has keys of its own. Rank 0 names them.
        self._attempt = uuid.uuid4().hex
        if not self.leads:
            self._lobby.set(f"hello {self.rank}", self._attempt)
            self._attempt = self._lobby.get(f"welcome {self._attempt}").decode()
        self._store = PrefixStore(self._attempt, self._lobby)

    def send(self, to: int, message: object) -> None:
        data, key = msgspec.json.encode(message), f"{self.rank} to {to}, {self._sent[to]}"
        starts = range(0, len(data), _PART)
        for part, start in enumerate(starts):
            self._store.set(f"{key}, {part}", data[start : start + _PART])  # type: ignore[arg-type]
        self._store.set(key, str(len(starts)))
        self._sent[to] += 1

    def has_mail(self, source: int) -> bool:
        return self._store.check([f"{source} to {self.rank}, {self._received[source]}"])

    def receive(self, source: int, kind: type[T]) -> T:
        while not self.has_mail(source):
            self.pause()
        key = f"{source} to {self.rank}, {self._received[source]}"
        keys = [f"{key}, {part}" for part in range(int(self._store.get(key)))]
        data = b"".join(map(self._store.get, keys))
        for each in (*keys, key):
            self._store.delete_key(each)
        self._received[source] += 1
        try:
            return msgspec.json.decode(data, type=kind)
        except msgspec.DecodeError as error:
            raise SetupError(
                f"rank {source} sent what was not expected: {error}. Give every rank the same "
                "command, and the same version of parity."
            ) from None

    def gather(self, message: T, kind: type[T]) -> list[T]:
        """Rank 0 gets every rank's message, and the others get none."""
        if self.leads:
            return [message, *(self.receive(rank, kind) for rank in range(1, self.size))]
        self.send(0, message)
        return []

    def scatter(self, messages: Sequence[T], kind: type[T]) -> T:
        """Rank 0 gives a message for each rank."""
        if not self.leads:
            return self.receive(0, kind)
        for rank in range(1, self.size):
            self.send(rank, messages[rank])
        return messages[0]

    def fail(self, why: str) -> None:
        """Ends the job, from any thread. The first reason on any rank is the one that is told."""
        with suppress(DistError):
            why = self._store.compare_set("failure", "", why).decode(errors="replace")
        self.failure = self.failure or why

    def pause(self) -> None:
        if self.failure:
            raise KeyboardInterrupt
        time.sleep(POLL_SECONDS)

    def _watch(self) -> None:
        main = threading.main_thread().ident or 0
        watched = range(1, self.size) if self.leads else [0]
        heard: dict[int, tuple[Any, float]] = {}

        def unchanged(who: int, sign: object) -> float:
            if who not in heard or heard[who][0] != sign:
                heard[who] = sign, time.monotonic()
            return time.monotonic() - heard[who][1]

        def look() -> None:
            self._store.add(f"beats {self.rank}", 1)
            if self._store.check(["failure"]):
                self.fail("")
            frame = sys._current_frames()[main]
            if unchanged(self.rank, (frame, frame.f_lasti)) > self.patience:
                self.fail(f"{self.who} hangs: one call has taken {self.patience:.0f} s.")
            for rank in watched:
                if beats := self._store.add(f"beats {rank}", 0):
                    if unchanged(rank, beats) > SILENT_SECONDS:
                        self.fail(f"rank {rank} died or hangs: {SILENT_SECONDS} s of silence.")
                elif unchanged(rank, 0) > JOIN_SECONDS:
                    self.fail(f"rank {rank} did not start within {JOIN_SECONDS} s.")
                elif self.leads and self._lobby.check([f"hello {rank}"]):
                    name = self._lobby.get(f"hello {rank}").decode()
                    self._lobby.set(f"welcome {name}", self._attempt)

        told = False
        while not self._ending.is_set():
            try:
                look()
            except DistError:
                self.fail(_NO_STORE)
            if self.failure and not told:
                told = True
                signal.pthread_kill(main, signal.SIGTERM)
            if self.failure and unchanged(-1, "failed") > _TIDY_SECONDS:
                print(f"parity: {self._obituary()}", file=sys.stderr, flush=True)
                os._exit(SetupError.exit_status)
            self._ending.wait(_BEAT_SECONDS)

    def _obituary(self) -> str:
        return f"the job did not finish: {self.failure} {self.advice}".strip()

    def _within(self, seconds: float, has_happened: Callable[[], bool]) -> bool:
        deadline = time.monotonic() + seconds
        while not (happened := has_happened()) and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return happened

    def _part(self) -> bool:
        """Rank 0 ends last, as its failure makes torchrun stop the rest. Whether it was heard."""
        while not (self.leads or self.failure or self._store.check(["ended"])):
            time.sleep(POLL_SECONDS)
        if self.failure:
            self.fail(self.failure)
        if self.leads:
            self._store.set("ended", "yes")
            self._within(_FAREWELL_SECONDS, lambda: self._store.add("left", 0) == self.size - 1)
            return True
        heard = self._within(_FAREWELL_SECONDS, lambda: self._store.check(["ended"]))
        if self._store.check(["failure"]):
            self.fail("")
        self._ending.set()
        self._store.add("left", 1)
        return heard


@dataclass(frozen=True, slots=True)
class Member:
    job: Job
    rank: Rank
    sharing: int  # ranks that use the same memory, this one included


@contextmanager
def joined(launch: Launch) -> Iterator[Job]:
    """A failure on any rank is a KeyboardInterrupt inside, and then a SetupError, on every rank."""
    try:
        job = Job(launch)
    except DistError as error:
        raise SetupError(
            f"rank {launch.rank} found no rank 0 at {launch.address}:{launch.port} "
            f"({str(error).splitlines()[0]}). Start the same command on every rank."
        ) from None
    stopped = f"{job.who} got a signal to stop, which torchrun also sends if a rank dies."
    may_interrupt = True

    def interrupt(*_: object) -> None:
        nonlocal may_interrupt
        job.failure = job.failure or stopped
        if may_interrupt:  # a second signal must not stop the saving
            may_interrupt = False
            raise KeyboardInterrupt

    watcher, heard = threading.Thread(target=job._watch, daemon=True), False
    try:
        try:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, interrupt)
            watcher.start()
            yield job
        finally:
            may_interrupt = False
    except KeyboardInterrupt:
        job.failure = job.failure or stopped
    except DistError:
        job.failure = job.failure or _NO_STORE
    except ParityError as error:
        job.failure = job.failure or (str(error) if job.leads else f"{job.who}: {error}")
    except Exception as error:
        job.failure = job.failure or f"{job.who} raised {type(error).__name__}."
        raise
    finally:
        try:
            heard = job._part()
        except DistError:
            job.fail(_NO_STORE)
        job._ending.set()
        watcher.join(_FAREWELL_SECONDS)
    if job.failure and heard and launch.local_rank:  # each machine's log says it once
        sys.exit(SetupError.exit_status)
    if job.failure:
        raise SetupError(job._obituary())

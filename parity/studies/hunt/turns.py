"""Studies of several backends, side by side: while one waits for its worker, another goes on."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Executor, wait
from threading import Event, Lock

from parity.backends import Pool

_POLL_SECONDS = 0.001
_LONGEST_PAUSE = 10  # seconds, after which a worker may have hung, and is waited for in earnest
# A study keeps its turn this long while it has answers to take in. Or each of its workers would
# wait out another study's turn.
_TURN_SECONDS = 0.1


class _Stopped(Exception):
    """Another study failed, or the user interrupted."""


def take_turns(studies: Sequence[Callable[[], None]], pool: Pool, threads: Executor) -> None:
    """Only one runs at any moment, so they can share the pool, the probe's cache and the folder.

    On Linux a worker dies with the thread that started it, so `threads` must outlive the pool.
    """
    if len(studies) == 1:
        return studies[0]()
    turn, stopped, began = Lock(), Event(), time.monotonic()

    def pause(name: str) -> None:
        nonlocal began
        if time.monotonic() - began < _TURN_SECONDS and not pool.is_busy(name):
            return
        turn.release()
        deadline = time.monotonic() + _LONGEST_PAUSE
        time.sleep(_POLL_SECONDS)  # a backend in this process gives way too
        while pool.is_busy(name) and time.monotonic() < deadline and not stopped.is_set():
            time.sleep(_POLL_SECONDS)
        turn.acquire()
        began = time.monotonic()
        if stopped.is_set():
            raise _Stopped

    def run(study: Callable[[], None]) -> None:
        with turn:
            if not stopped.is_set():
                study()

    pool.before_waiting = pause
    running = [threads.submit(run, study) for study in studies]
    try:
        for each in wait(running, return_when=FIRST_EXCEPTION).done:
            each.result()
    finally:
        stopped.set()
        wait(running)
        pool.before_waiting = None

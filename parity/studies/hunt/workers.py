"""Further workers for a hunt on a GPU, where choosing a kernel takes longer than running it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain

from parity.backends import Pool, Target
from parity.core.config import BackendSpec
from parity.studies.hunt.search import Hunter

_MOST_WORKERS, _WORKER_BYTES = 8, 2**32  # for all backends together, and the GPU memory for each


def further_workers(specs: Sequence[BackendSpec], target: Target) -> dict[str, list[BackendSpec]]:
    """By their backend's name. One that compiles gets all the room that the others can spare."""
    remote = [spec for spec in specs if spec.traits.in_worker]
    if not (target.gpu and remote):
        return {}
    room = min(len(os.sched_getaffinity(0)) - 2, target.free_memory() // _WORKER_BYTES)
    slow = sum(spec.compiles_each_shape for spec in remote)
    share = min(room, _MOST_WORKERS) // len(remote)
    share = min(share, max(room // _MOST_WORKERS, 1)) if slow else share
    spare = (room - share * (len(remote) - slow)) // max(slow, 1)

    def count(spec: BackendSpec) -> int:
        if spec.compiles_each_shape:
            return min(spare, _MOST_WORKERS)
        return min(share, 2) if spec.attention else share  # an attention asks no cuBLAS

    return {
        spec.name: [replace(spec, name=f"{spec.name} ({i})") for i in range(2, count(spec) + 1)]
        for spec in remote
    }


@contextmanager
def employing(
    further: Mapping[str, Sequence[BackendSpec]], pool: Pool, hunters: Sequence[Hunter]
) -> Iterator[None]:
    """They are in the pool only meanwhile, since an audit gives a row to all that it holds."""
    for hunter in hunters:
        hunter.workers += [spec.name for spec in further.get(hunter.name, ())]
    try:
        pool.start(chain(*further.values()))
        yield
    finally:
        for hunter in hunters:
            hunter.dismiss_workers()

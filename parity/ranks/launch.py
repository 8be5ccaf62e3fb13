"""What `torchrun` tells a process, and the GPU that follows from it."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from parity.core.errors import SetupError
from parity.core.rows import Rank

# With these, a library in a worker would join the job, or ask for a GPU that it cannot see. RANK
# does neither by itself, and stays.
_PRIVATE = (
    *("WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"),
    *("GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_NAME", "ROLE_WORLD_SIZE"),
)
_VISIBLE = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True, slots=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    local_size: int
    address: str
    port: int
    has_store: bool  # torchrun serves one at that address; otherwise rank 0 must


def launched() -> Launch | None:
    """None outside `torchrun`: other launchers set RANK too, for jobs that are not ours."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" not in env:
        return None
    try:
        names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"
        rank, size, local_rank, local_size, port = (int(env[name]) for name in names)
        has_store = env.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return Launch(rank, size, local_rank, local_size, env["MASTER_ADDR"], port, has_store)
    except (KeyError, ValueError) as error:
        raise SetupError(
            f"TORCHELASTIC_RUN_ID is set, but torchrun's other variables are not ({error}). "
            "Start the job with torchrun, or unset that variable."
        ) from None


@contextmanager
def seated(launch: Launch, device: str) -> Iterator[tuple[Rank, int]]:
    """Inside, this process and its workers see one GPU, and nothing of `torchrun`.

    Gives the rank, and how many ranks share its memory. CUDA must not have been started.
    """
    import torch

    before = dict(os.environ)
    rank, sharing = Rank(launch.rank, socket.gethostname()), launch.local_size
    for name in before:
        if name in _PRIVATE or name.startswith("TORCHELASTIC_"):
            del os.environ[name]
    if count := torch.cuda.device_count() if device != "cpu" else 0:
        visible = before[_VISIBLE].split(",") if _VISIBLE in before else range(count)
        place = launch.local_rank % count
        os.environ[_VISIBLE] = index = str(visible[place]).strip()
        torch.cuda.init()
        if torch.cuda.device_count() != 1:  # then every rank would test the first GPU
            raise SetupError("CUDA started before a GPU was chosen. Check that nvidia-smi works.")
        gpu = torch.cuda.get_device_properties(0)
        rank = Rank(launch.rank, rank.host, f"GPU {index} ({gpu.name})", str(gpu.uuid), count)
        sharing = len(range(place, launch.local_size, count))
    try:
        yield rank, sharing
    finally:
        os.environ.clear()
        os.environ.update(before)

"""Real `torchrun` jobs on the loopback address. Their processes are forks (see `warm`)."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time

import psutil
import warm
from program import environment


class Nodes:
    """A context manager: one torchrun in each folder, with `ranks` ranks each."""

    def __init__(self, folders, ranks, *arguments, flags=(), program=("-m", "parity"), env=None):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            self.port = str(free.getsockname()[1])
        # torchrun sets OMP_NUM_THREADS, after which no process could be a fork.
        unset = [] if "OMP_NUM_THREADS" in os.environ else ["-u", "OMP_NUM_THREADS"]
        self.logs = [tempfile.TemporaryFile("a+") for _ in folders]  # noqa: SIM115
        self.nodes = [
            subprocess.Popen(
                [
                    *(warm.python("torch"), "-m", "torch.distributed.run", *flags),
                    *(f"--nnodes={len(folders)}", f"--node-rank={node}"),
                    *(f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"),
                    *(f"--master-port={self.port}", "--no-python", "env", *unset),
                    *(warm.python("parity"), *program, *map(str, arguments)),
                ],
                cwd=folder,
                env=environment(**(env or {})),
                stdout=log,
                stderr=log,
            )
            for node, (folder, log) in enumerate(zip(folders, self.logs, strict=True))
        ]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node, log in zip(self.nodes, self.logs, strict=True):
            node.terminate()
            node.wait()
            log.close()

    def process_of(self, rank):
        """The one that torchrun started."""
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                env = process.environ()
                if (env.get("MASTER_PORT"), env.get("RANK")) == (self.port, str(rank)):
                    return process
        raise LookupError(rank)

    def finish(self):
        """Each node's status, and its output with the lines joined."""
        statuses = [node.wait(300) for node in self.nodes]
        for log in self.logs:
            log.seek(0)
        return statuses, [" ".join(log.read().split()) for log in self.logs]


def torchrun(folder, ranks, *arguments, status=0, **options):
    """The output of a job on one node."""
    with Nodes([folder], ranks, *arguments, **options) as job:
        (ended,), (output,) = job.finish()
    assert ended == status, output
    return output


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)

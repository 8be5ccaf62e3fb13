"""Rank 0's time and memory for the rows of many simulated ranks.

python benchmarks/ranks.py [--ranks 64] [--cases 1000 10000] [--replicate]

It writes each case's rows as they would arrive, then merges them and concludes. No network is used.
"""

import argparse
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from parity.audit.loop import Options
from parity.core.rows import Metrics, Rank, Result, RunInfo
from parity.findings.marks import exit_status
from parity.ops import parse_case
from parity.ranks.alike import Start
from parity.ranks.run import Gathered
from parity.report.trace import summarize_any
from parity.store.columns import RESULTS, lines

FIRST = "matmul/8x8x1/fp32/nn"
METRICS = Metrics(64, 9, 0, 12, 3, 1e-6, 1.5e-7, "55 6 2 1")


def measure(ranks: int, cases: int, replicate: bool) -> tuple[float, float]:
    """CPU seconds, and the MiB by which the process's peak grew."""
    names = [f"matmul/8x8x{k + 1}/fp32/nn" for k in range(cases if replicate else ranks * cases)]
    shares = [range(cases) if replicate else range(i, len(names), ranks) for i in range(ranks)]
    backends = {"torch": {"kind": "torch", "fidelity": "measured", "settings": {}}}
    info = RunInfo("run", "simulated", "sm90", "cuda", 0, {}, backends, {}, cases, "")
    starts = []
    for rank, share in enumerate(shares):
        own = {"replicas": ranks} if replicate else {"positions": list(share)}
        config = {"backends": {"torch": {}}, **own}
        starts.append(Start(Rank(rank, f"node{rank // 8}"), replace(info, config=config)))
    row = Result(parse_case(FIRST), "torch", "ok", "cuda", "measured", "rounding")
    line = lines(RESULTS, [replace(row, metrics=METRICS, output_hash="HASH")]).decode()

    before, began = peak(), time.process_time()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        gathered = Gathered(stack, starts, names, Options(out=Path(folder)))
        for writer, share in zip(gathered.writers, shares, strict=True):
            for i in share:
                writer.write(line.replace(FIRST, names[i]).replace("HASH", f"{i:x}").encode(), b"")
        run = gathered.finish()
        summarize_any(run)
        assert exit_status(run) == 0
        assert run.cases == names
    return time.process_time() - began, peak() - before


def peak() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--cases", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--replicate", action="store_true")
    given = parser.parse_args()
    for cases in given.cases:
        with ProcessPoolExecutor(1) as process:  # each size has a peak of its own
            seconds, memory = process.submit(measure, given.ranks, cases, given.replicate).result()
        print(f"{given.ranks} ranks of {cases:,} cases: {seconds:.1f} s, {memory:,.0f} MiB")


if __name__ == "__main__":
    main()

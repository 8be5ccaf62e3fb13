"""Audits healthy convolutions of PyTorch, at its default flags, to count false alarms.

    python benchmarks/conv.py [--cases 2000] [--jobs 12] [--seed 0] [--device auto]

The cases are drawn as a hunt draws them, and get ordinary operands and the probe. Each `wrong` is
made again in plain PyTorch and held against fp64 on the CPU, and those lines are printed.
It exits 1 if there is a `wrong` or a failed call.
"""

import argparse
import math
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from itertools import takewhile
from multiprocessing import get_context
from random import Random

import torch

from parity.audit.auditor import auditing
from parity.backends import find_target
from parity.backends.calls import source_of
from parity.core.config import BackendSpec, Config
from parity.numerics.operands import make_operands
from parity.ops import parse_case
from parity.ops.conv import CONV
from parity.studies.hunt.guide import Guide
from parity.studies.hunt.space import Space

TORCH = BackendSpec("torch", "torch")
FAMILIES = ("normal", "normal", "normal", "uniform", "positive", "outliers")


def draw(count, seed, device):
    random, names = Random(seed), {}
    guide = Guide(Space((), (), device, every_call=True, ops=[CONV]), random)
    while len(names) < count:
        for each in guide.fresh(100):
            names[each.case.changed(inputs=random.choice(FAMILIES)).name] = None
    return list(names)[:count]


def audit(names, seed, device, until=math.inf):
    torch.set_num_threads(1)
    config = Config("conv", (), (TORCH,), pairs=(), seed=seed, cpu_budget=2**33)
    in_time = takewhile(lambda _: time.time() < until, names)
    with auditing(config, find_target(None, device)) as auditor:
        return [
            (row.case.name, row.verdict or row.status, str(row.detail.label), row.detail.text)
            for (row,), _ in auditor.audit_each(map(parse_case, in_time))
        ]


def in_plain_pytorch(case, values, device):
    names = {"torch": torch}
    for role, operand in case.roles.items():
        flat = values[role].new_zeros(operand.buffer_length, device=device)
        flat.as_strided(operand.shape, operand.strides, operand.offset).copy_(values[role])
        names[role] = flat.as_strided(*operand.stored, operand.offset)
    exec("\n".join(source_of(case, TORCH, device).lines), names)
    return names["result"].detach().cpu().double()


def confirm(name, seed, device):
    case = parse_case(name)
    for role, operand in case.roles.items():
        shape, strides = operand.stored
        print(f"    # {role}: {case.dtype}, {shape}, strides {strides}, offset {operand.offset}")
    print(*(f"    {line}" for line in source_of(case, TORCH, device).lines), sep="\n")
    own = make_operands(case, seed, "cpu")
    signs = {role: torch.randn(x.shape).sign().to(x.dtype) for role, x in own.items()}
    for what, values in (("its own operands", own), ("signs", signs)):
        exact = in_plain_pytorch(case, {role: x.double() for role, x in values.items()}, "cpu")
        error = (in_plain_pytorch(case, values, device) - exact).abs()
        print(
            f"    plain PyTorch on {what}: largest error {error.max():.3g}, relative norm "
            f"{error.norm() / exact.norm():.3g}; unit roundoff {case.dtype.unit_roundoff:.3g}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--jobs", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="start no case after so many"
    )
    options, start = parser.parse_args(), time.monotonic()
    jobs, seed, device = options.jobs, options.seed, find_target(None, options.device).device
    names = draw(options.cases, seed, device)
    audit([], seed, device)  # builds the native libraries once
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        until = time.time() + options.seconds
        shares = [pool.submit(audit, names[job::jobs], seed, device, until) for job in range(jobs)]
        rows = [row for share in shares for row in share.result()]
    print(f"{len(rows):,} convolutions on {device}, in {time.monotonic() - start:.0f} s")
    kinds = Counter((finding, name.split("/")[2], label) for name, finding, label, _ in rows)
    for (finding, dtype, label), count in sorted(kinds.items()):
        print(f"{count:6,}  {finding:11} {dtype}  {label}")
    failed = [row for row in rows if row[1] in ("wrong", "error", "crash", "timeout")]
    for name, finding, label, text in failed:
        print(f"{finding}: {name}\n    {label}: {text}")
        if finding == "wrong":
            confirm(name, seed, device)
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()

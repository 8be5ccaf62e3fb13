"""How often our kernel gives every bit of `torch._scaled_mm`'s output.

`record FILE` needs a Hopper GPU: it replays whole outputs, and saves their 16x16 corners.
`corners FILE` then gives each corner to `parity.check`, which has no log, on any machine.
"""

import argparse
import json
import random
import statistics
from collections import Counter
from pathlib import Path

import torch

import parity
from parity.backends import Job, Pool, find_target
from parity.core.config import BackendSpec
from parity.core.formats import BF16, E4M3, E5M2, FP16, FP32
from parity.numerics.operands import make_operands
from parity.numerics.tensors import torch_dtype
from parity.ops import parse_case
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.lowering import make_part
from parity.studies.explain.plans import reproduce
from parity.verdict.decision import judge

KINDS = ("tensor", "row", "1x128", "1x128:128x128")
SIDES = (16, 32, 64, 128, 256, 512, 768, 1024, 2048, 4096)
DEPTHS = (256, 512, 1024, 2048, 2064, 4096, 7168, 8192, 14336, 16384, 32768)
OPERANDS = ((E4M3, E4M3), (E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3))
CORNER = 16


def draw_case(draw, scales):
    a, b = draw.choice(OPERANDS)
    return Matmul(
        *draw.choices(SIDES, k=2),
        draw.choice(DEPTHS),
        a,
        draw.choice((BF16, FP16, FP32, FP32)),
        "scaled_mm",
        "nt",
        b_dtype=b,
        scales=scales,
        fast_accum=scales in ("tensor", "row") and draw.random() < 1 / 3,
    )


def record(path, count, seed):
    """A call that PyTorch refuses has no output, and another is drawn in its place."""
    target, draw, tried = find_target(None, "cuda"), random.Random(seed), set()
    with Pool(target, 60) as pool, path.open("w", buffering=1) as file:
        pool.start([BackendSpec("torch", "torch")])
        for scales in KINDS * (count // len(KINDS)):
            job, outcome = accepted_call(pool, draw, scales, tried, seed)
            logged = outcome.observed.plan if outcome.observed else None
            replay = reproduce(job.product, outcome.output, target, logged)
            whole = replay.checked == outcome.output.numel()
            row = {
                "case": job.case.name,
                "seed": seed,
                "log": outcome.log,
                "verdict": "" if whole else judge(job.product, [outcome.output])[0].verdict,
                "plans": list(map(str, replay.plans)),
                "whole": whole,
                "corner": outcome.output[0, :CORNER, :CORNER].tolist(),
            }
            print(json.dumps(row), file=file)
    print(f"PyTorch refused {len(tried) - len(read(path))} other calls")
    show("every bit of the whole output", read(path), "whole")


def accepted_call(pool, draw, scales, tried, seed):
    for _ in range(100):
        if (case := draw_case(draw, scales)) not in tried:
            tried.add(case)
            job = Job.of(case, make_operands(case, seed, "cuda"))
            if (outcome := pool.compute(job)["torch"]).status == "ok":
                return job, outcome
    raise SystemExit(f"PyTorch takes no call with {scales} scales: {outcome.detail}")


def corners(path):
    rows = read(path)
    for row in rows:
        case = parse_case(row["case"])
        part = make_part(case, row["seed"], [[0], range(CORNER), range(CORNER)])
        # All of the corner's columns lie in the first block.
        scale_b = part.scale_b.values[0, :, : 1 if part.scale_b.kind.lines > 1 else None]
        run = parity.check(
            part.a[0],
            part.b[0],
            {"c": torch.tensor(row["corner"], dtype=torch_dtype(case.out_dtype))},
            arch="sm90",
            explain=True,
            scale_a=part.scale_a.values[0],
            scale_b=scale_b,
        )
        row["set"] = set(filter(None, run.results["plan"][0].split(" | ")))
        row["holds"] = bool(row["set"] & set(row["plans"]))
    show("a plan from the corner", rows, "set")
    show("among them one that gave the whole output", rows, "holds")
    for name, wide in {"fp32": True, "16-bit": False}.items():
        sizes = [len(row["set"]) for row in rows if (":fp32/" in row["case"]) == wide]
        print(f"median number of plans for {name} outputs: {statistics.median(sizes):g}")


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def show(title, rows, key):
    kinds = [parse_case(row["case"]).scales for row in rows]
    hits = Counter(kind for kind, row in zip(kinds, rows, strict=True) if row[key])
    each = ", ".join(f"{kind} {hits[kind]} of {kinds.count(kind)}" for kind in KINDS)
    print(f"{title}: {hits.total()} of {len(rows)} ({each})")
    wrong = sum(row["verdict"] == "wrong" for row in rows if not row[key])
    print(f"  of the others, {wrong} are outputs that are judged wrong")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["record", "corners"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--cases", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0, help="of the shapes and their operands")
    arguments = parser.parse_args()
    if arguments.stage == "record":
        record(arguments.file, arguments.cases, arguments.seed)
    else:
        corners(arguments.file)


if __name__ == "__main__":
    main()

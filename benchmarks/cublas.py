"""How well real cuBLAS results are replayed and judged, with cuBLAS's own log as the label.

`record FILE` needs a GPU: it replays and judges whole outputs, and saves their 16x16 corners.
`corners FILE` then gives each corner to `parity.check`, on any machine.
"""

import argparse
import json
import random
import statistics
from collections import Counter, defaultdict
from pathlib import Path

import torch

import parity
from parity.backends import Job, Pool, find_target
from parity.core.config import BackendSpec
from parity.core.formats import BF16, FP16, FP32
from parity.numerics.operands import make_operands
from parity.numerics.tensors import torch_dtype
from parity.ops import parse_case
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.lowering import make_part
from parity.studies.explain.plans import reproduce, simplest
from parity.verdict.decision import judge

ALIGNED = (16, 32, 64, 128, 256, 512, 768, 1024, 2048, 4096)
DEPTHS = (64, 256, 1024, 2048, 4096, 4104, 8192, 14336, 16384, 32768, 65536)
ODD_SIDES, ODD_DEPTHS = (17, 100, 127, 250, 1001), (255, 777, 1000, 4097, 5000, 16385, 65535)
WIDE, NARROW = ((BF16, FP32), (FP16, FP32)), ((BF16, BF16), (FP16, FP16))
# Cases, formats, the choices for two sides, and the choices for K.
CLASSES = {
    "aligned, 16-bit to fp32": (600, WIDE, ALIGNED, ALIGNED, DEPTHS),
    "aligned, 16-bit": (200, NARROW, ALIGNED, ALIGNED, DEPTHS),
    "unaligned, 16-bit to fp32": (150, WIDE, ODD_SIDES, ODD_SIDES + ALIGNED, ODD_DEPTHS),
    "unaligned, 16-bit": (400, NARROW, ODD_SIDES, ODD_SIDES + ALIGNED[:5], ODD_DEPTHS + DEPTHS),
    "M or N of 1, 16-bit to fp32": (150, WIDE, (1,), ALIGNED + ODD_SIDES, DEPTHS + ODD_DEPTHS),
    "TF32": (200, ((FP32, FP32),), ALIGNED, ALIGNED + ODD_SIDES, DEPTHS),
    "fp32": (100, ((FP32, FP32),), ALIGNED, ALIGNED, DEPTHS),
}
NO_TENSOR_CORE = ("10", "11", "13", "14", "16", "20", "55")


def draw_cases(name, seed):
    count, formats, ones, others, depths = CLASSES[name]
    draw, cases = random.Random(f"{name} {seed}" if seed else name), {}
    while len(cases) < count:
        sides = draw.sample([draw.choice(ones), draw.choice(others)], 2)
        layout = draw.choice(["nn", "nt", "tn", "tt"])
        cases[Matmul(*sides, draw.choice(depths), *draw.choice(formats), layout=layout)] = None
    return cases


def loss_in_log(case, observed):
    if min(case.m, case.n) < 16 or observed.algorithm in NO_TENSOR_CORE:
        return ""
    if "TF32" in observed.compute_type:
        return "TF32"
    narrow = case.arithmetic.narrows_to(case.out_dtype) and observed.merge in ("narrow", "serial")
    return "16-bit merge" if narrow else "none"


def record(path, names, seed):
    target = find_target(None, "cuda")
    with Pool(target, 60) as pool, path.open("w", buffering=1) as file:
        pool.start([BackendSpec("plain", "torch"), BackendSpec("TF32", "torch", tf32=True)])
        for name in names:
            backend = "TF32" if name == "TF32" else "plain"
            for case in draw_cases(name, seed):
                job = Job.of(case, make_operands(case, seed, "cuda"))
                outcome = pool.compute(job, [backend])[backend]
                output, seen = outcome.output, outcome.observed
                replay = reproduce(job.product, output, target, seen.plan)
                judgement = judge(job.product, [output])[0]
                row = {
                    "class": name,
                    "case": case.name,
                    "seed": seed,
                    "arch": target.arch.name,
                    "algorithm": seen.algorithm,
                    "logged": str(simplest(seen.plan, job.product)) if seen.plan else "",
                    "whole": replay.checked == output.numel(),
                    "loss": loss_in_log(case, seen),
                    "verdict": judgement.verdict,
                    "detail": str(judgement.detail),
                    "corner": output[0, :16, :16].tolist(),
                }
                print(json.dumps(row), file=file)
    summarize(read(path))


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def summarize(rows):
    for name in dict.fromkeys(row["class"] for row in rows):
        own = [row for row in rows if row["class"] == name]
        missed = Counter(row["algorithm"] for row in own if not row["whole"])
        print(f"{name}: every bit of {len(own) - missed.total()} of {len(own)}", end="")
        print(f"; missed, by algorithm: {dict(missed)}" if missed else "")
    show_verdicts("whole outputs", rows)


def show_verdicts(what, rows):
    for loss in sorted({row["loss"] for row in rows} - {""}):
        verdicts = Counter(row["verdict"] for row in rows if row["loss"] == loss)
        print(f"{what}, loss in the log {loss}: {dict(verdicts)}")


def corners(path):
    rows, found, sizes = read(path), Counter(), defaultdict(list)
    summarize(rows)
    for row in rows:
        case = parse_case(row["case"])
        corner = torch.tensor(row["corner"], dtype=torch_dtype(case.out_dtype))
        part = make_part(case, row["seed"], [[0], *map(range, corner.shape)])
        search = row["class"].startswith("aligned") and bool(row["logged"])
        run = parity.check(part.a[0], part.b[0], {"c": corner}, arch=row["arch"], explain=search)
        row["verdict"], plans = run.results["verdict"][0], run.results["plan"][0].split(" | ")
        if search:
            found[row["class"]] += row["logged"] in plans
            sizes[row["class"]].append(len(plans))
    show_verdicts("corners", rows)
    for name, own in sizes.items():
        print(
            f"{name}: the search's set holds the logged plan in {found[name]} of {len(own)}, is "
            f"one plan in {own.count(1)}, and has a median size of {statistics.median(own):g}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["record", "corners"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--only", choices=CLASSES, nargs="+", help="the classes to record")
    parser.add_argument("--seed", type=int, default=0, help="of the shapes and their operands")
    arguments = parser.parse_args()
    if arguments.stage == "record":
        record(arguments.file, arguments.only or CLASSES, arguments.seed)
    else:
        corners(arguments.file)


if __name__ == "__main__":
    main()

"""The shapes on which cuBLAS 13.1 can lose the last terms of K, and their neighbours.

Whether a call loses them depends on the GPU and the layout. It is settled here by plain
arithmetic, with no use of the probe or the verdicts.
"""

import itertools
from typing import NamedTuple

import torch

import parity
from parity.backends import Job, Pool, find_target
from parity.core.config import BackendSpec
from parity.numerics.operands import make_operands
from parity.ops import parse_case

FAULTY = ((1, 8, 11_528), (128, 128, 11_528), (64, 768, 23_048))
SHAPES = [f"{m}x{n}x{k + step}" for (m, n, k), step in itertools.product(FAULTY, (-8, 0, 8))]
FRAMEWORKS = ("torch", "paddle")


class Seen(NamedTuple):
    row: tuple  # of the run's results
    call_loses: bool  # given ones in the tail and zeros before it, the call does not count them
    output_lacks: (
        bool  # its own output is nearer to the fp64 product without the tail, once rounded
    )


def survey(layouts, device="cuda", formats=("bf16", "fp16")):
    """The run, and what was seen for each row that has a result."""
    sweep = {"shapes": SHAPES, "dtype": list(formats), "layout": list(layouts)}
    sweep["inputs"] = ["normal", "positive"]
    backends = {name: {} for name in FRAMEWORKS}
    run = parity.run({"backends": backends, "sweeps": [sweep]}, device=device)
    with Pool(find_target(None, device), 60) as pool:
        pool.start(BackendSpec(name, name) for name in FRAMEWORKS)
        rows = run.results.query("status == 'ok'").itertuples()
        return run, [Seen(row, *look(pool, parse_case(row.case), row.backend)) for row in rows]


def look(pool, case, backend):
    def compute(operands):
        return pool.compute(Job.of(case, operands), [backend])[backend].output[0].double()

    tail = case.k % 64 or 64
    operands = make_operands(case, 0, pool.target.device)
    a, b, output = operands["a"].double(), operands["b"].double(), compute(operands)
    whole, short = (
        torch.dist(output, each.to(operands["a"].dtype).double())
        for each in (a @ b, a[:, :-tail] @ b[:-tail])
    )
    ones = {role: torch.ones_like(each) for role, each in operands.items()}
    ones["a"][:, :-tail] = 0
    return bool((compute(ones) != tail).any()), bool(short < whole)

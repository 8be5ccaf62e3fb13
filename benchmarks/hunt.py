"""The hunt beside a blind loop, on a GPU: speed, choices of cuBLAS reached, and the rule's reach.

python benchmarks/hunt.py [--seconds 20] [--seed 1]
"""

import argparse
import itertools
import math
import os
import random
import time

from parity.worker import cublas

LOG = cublas.start_log()  # before cuBLAS is loaded
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch  # noqa: E402

from parity.audit.rounds import Sighting  # noqa: E402
from parity.core.choices import LAYOUTS  # noqa: E402
from parity.core.config import BackendSpec, Config  # noqa: E402
from parity.core.formats import BF16, FP16, FP32  # noqa: E402
from parity.cublas.choice import read_choice  # noqa: E402
from parity.numerics.tensors import torch_dtype  # noqa: E402
from parity.ops.matmul.case import Matmul  # noqa: E402
from parity.ops.matmul.probe import Sums  # noqa: E402
from parity.ops.probe import Round  # noqa: E402
from parity.studies.hunt import guide, rules, run  # noqa: E402
from parity.studies.hunt.run import Options, hunt  # noqa: E402

FORMATS = ((BF16, BF16), (FP16, FP16), (BF16, FP32), (FP16, FP32), (FP32, FP32))


def blind_cases(seed):
    """Sides even in the logarithm up to 2,048, and K up to 65,536. Half are multiples of 8."""
    draw = random.Random(seed)
    while True:
        grain = draw.choice((1, 8))
        sizes = (int(math.exp(draw.uniform(0, math.log(top)))) for top in (2048, 2048, 65536))
        sizes = [-(-size // grain) * grain for size in sizes]
        yield Matmul(*sizes, *draw.choice(FORMATS), layout=draw.choice(LAYOUTS))


def is_wrong(case):
    """What one would write first: small integers, and an fp32 product as the truth."""
    dtype = torch_dtype(case.dtype)
    a, b = (
        torch.randint(-1, 2, shape[::-1], device="cuda", dtype=dtype).T
        if order == "t"
        else torch.randint(-1, 2, shape, device="cuda", dtype=dtype)
        for shape, order in zip(((case.m, case.k), (case.k, case.n)), case.layout, strict=True)
    )
    result = torch.mm(a, b, out_dtype=torch.float32) if case.out_dtype != case.dtype else a @ b
    choice = read_choice(cublas.read_log(LOG))
    truth = a.float() @ b.float()
    wrong = bool((result != truth.to(result.dtype)).any())
    cublas.read_log(LOG)
    # A 16-bit merge may round such sums, which is no fault.
    narrow = choice and choice.merge not in ("none", "compute_type")
    return wrong and not narrow, choice


def blind_loop(cases, seconds):
    start, count, choices, curve, failures = time.monotonic(), 0, set(), [], []
    for case in cases:
        wrong, choice = is_wrong(case)
        count += 1
        choices |= {choice} - {None}
        if wrong:
            failures.append(Sighting(Round(Sums(case), "a", 0, 0), "wrong", choice))
        curve.append((time.monotonic() - start, len(choices), count))
        if curve[-1][0] > seconds:
            break
    return count / curve[-1][0], curve, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    seconds, hunted, note = options.seconds, [], guide.Guide.note

    def noting(self, draw, *rest):
        hunted.append(draw.case)
        note(self, draw, *rest)

    blind_loop(blind_cases(0), 5)  # so that neither waits for cuBLAS's kernels to come from disk
    guide.Guide.note = noting
    run._mend = lambda *_: None  # no way out is sought
    config = Config("hunt", (), (BackendSpec("torch", "torch"),), (), seed=options.seed)
    found = hunt(config, Options(seconds, save=False))
    tally = found.hunters[0].tally
    rate = tally.checked / found.seconds
    own_rate, curve, failures = blind_loop(blind_cases(options.seed), seconds)
    shapes = (Matmul(c.m, c.n, c.k, c.dtype, c.out_dtype, layout=c.layout) for c in hunted[::3])
    same_rate, _, _ = blind_loop(itertools.cycle(shapes), seconds / 4)

    print(torch.cuda.get_device_name())
    print(f"hunt: {rate:,.0f} cases/s, {tally.failed} of {tally.checked:,} failed")
    print(
        f"blind loop on the hunt's shapes: {same_rate:,.0f} cases/s; hunt {rate / same_rate:.2f}x"
    )
    print(f"blind loop on its own shapes: {own_rate:,.0f} cases/s, {len(failures)} failed")
    for share in (0.1, 0.2, 1 / 3, 0.5, 0.75, 1):
        points = (
            "{1:,} in {2:,} cases".format(
                *max([(0, 0, 0), *(p for p in each if p[0] <= share * seconds)])
            )
            for each in (tally.choices, curve)
        )
        print("choices after {:.1f} s: hunt {}, blind {}".format(share * seconds, *points))
    reached = next((t for t, n, _ in tally.choices if n >= curve[-1][1]), math.nan)
    print(f"the hunt reaches the blind loop's {curve[-1][1]} choices after {reached:.1f} s")
    for fault in found.faults:
        print(fault.smallest.case.name, fault.row.detail, len(fault.members))
        if fault.rule:
            covered = rules.inside(fault.rule.rule, failures)
            print(f"  {rules.show_rule(fault.rule.rule)}")
            print(f"  held on {fault.rule.failed_inside} of {fault.rule.inside} new cases")
            print(f"  covers {covered.sum()} of the blind loop's {len(failures)} failures")
            for missed in list(itertools.compress(failures, ~covered))[:5]:
                print("  not", missed.case.name, *missed.choice)


if __name__ == "__main__":
    main()

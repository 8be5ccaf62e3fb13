"""How often `explain` names a cause that lies in the call, on a CPU.

python benchmarks/causes.py --seed 1

Each rewrite is planted in a function that calls PyTorch, and compared with PyTorch's plain call on
random shapes. PyTorch is then compared with Paddle.
"""

import argparse
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

HERE = Path(__file__).resolve()


def bias_after(a, b, c):
    return a @ b + c


def fused(a, b, c):
    return torch.addmm(c.float(), a.float(), b.float()).to(a.dtype)


def alpha_before(a, b, c, alpha=1.0, beta=1.0):
    return torch.addmm(c, alpha * a, b, beta=beta)


def alpha_after(a, b, c, alpha=1.0, beta=1.0):
    return alpha * (a @ b) + beta * c


def loop(a, b):
    return a @ b if a.dim() == 2 else torch.stack([x @ y for x, y in zip(a, b, strict=True)])


def batched(a, b):
    return a @ b if a.dim() == 2 else torch.bmm(a, b.expand(len(a), -1, -1).contiguous())


def folded(a, b):
    return (a.flatten(end_dim=-2) @ b[(0,) * (b.dim() - 2)]).unflatten(0, a.shape[:-1])


# On some CPUs the two frameworks' builds of MKL agree, so one is also held to older instructions.
FRAMEWORKS = {
    "torch": {},
    "paddle": {},
    "paddle-avx2": {"kind": "paddle", "env": {"MKL_CBWR": "AVX2"}},
}
NARROW, BOTH = ["bf16", "fp16"], ["fp32", "bf16"]
BIASED = {"op": "addmm", "addend": "row", "dtype": NARROW}
SCALED = {"op": "addmm", "alpha": 2.927, "beta": 0.3, "dtype": BOTH}
# The two sides, the sweep, and words that the cause must hold.
TRIALS = [
    ("torch", "bias_after", BIASED, "bias added after rounding"),
    ("bias_after", "fused", BIASED, "bias fused"),
    ("torch", "alpha_before", SCALED, "alpha applied to A before"),
    ("torch", "alpha_after", SCALED, "alpha applied after"),
    ("torch", "loop", {"op": "bmm", "batch": 5, "dtype": BOTH}, "batch as a loop"),
    ("torch", "batched", {"a_batch": 5, "dtype": BOTH}, "as one batched call"),
    ("batched", "folded", {"a_batch": 5, "dtype": BOTH}, "folded into M"),
]
CALLS = [
    {"dtype": ["fp32", "fp64"], "layout": ["nn", "nt"]},
    {"op": "linear", "bias": True},
    {**SCALED, "dtype": "fp32"},
    {"a_batch": 5},
]
TRIALS += [("torch", side, call, "") for side in ("paddle", "paddle-avx2") for call in CALLS]


def explained(sides, sweep, folder):
    """The differing cases, by what `explain` found of them."""
    import parity
    from parity.report.causes import cause_in_brief
    from parity.studies.explain.run import explain_run

    backends = {
        name: {"threads": 1} | FRAMEWORKS.get(name, {"function": f"{HERE}:{name}"})
        for name in sides
    }
    run = parity.run(
        {"backends": backends, "probe": False, "sweeps": [sweep]}, folder, device="cpu"
    )
    for cause in explain_run(run, None, seconds=3600).causes:
        yield cause.study.outcome, cause_in_brief(cause.study), cause.tested


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--shapes", type=int, default=10, help="for each trial")
    parser.add_argument("--only", default="", help="the trials whose second side has this name")
    arguments = parser.parse_args()
    sizes = {"m": [1, 64], "n": [1, 128], "k": [16, 2048]}
    for number, (*sides, sweep, wanted) in enumerate(TRIALS):
        if arguments.only not in ("", sides[1]):
            continue
        shapes = {"count": arguments.shapes, "seed": 100 * arguments.seed + number, **sizes}
        counts, missed, start = Counter(), [], time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            for outcome, said, cases in explained(sides, sweep | {"random": shapes}, folder):
                is_named = wanted in said and outcome in ("fixed", "rewritten", "order")
                counts[outcome if is_named else f"not named ({outcome})"] += len(cases)
                missed += [] if is_named else [f"  {said or outcome}: {', '.join(cases)}"]
        seconds = time.perf_counter() - start
        title = f"{' vs '.join(sides)}, {sweep.get('op', 'matmul')}"
        print(f"{title}: {counts.total()} differ, {dict(counts)}, {seconds:.0f} s", flush=True)
        print(*missed, sep="\n", end="\n" * bool(missed))


if __name__ == "__main__":
    main()

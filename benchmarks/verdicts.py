"""False alarms on healthy results and misses of planted faults, beside torch's assert_close.

python benchmarks/verdicts.py [--device cuda] [--healthy 6000] [--faults 100] [--seed 0]
"""

import argparse
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from random import Random

import torch

from parity.backends import find_target
from parity.backends.own_kernel import replay
from parity.numerics.product import Product
from parity.numerics.reference import reference

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from trials.data import INPUTS, Trial
from trials.faults import FAULTS, NARROW_OUTPUTS, faulty_trial
from trials.healthy import healthy_trial, split, torch_gemm

SIDES = (1, 4, 16, 64)
VERDICTS = ("exact", "rounding", "reduced", "wrong")


def is_close(trial: Trial) -> bool:
    """At its defaults, with the best expected value that there is."""
    try:
        torch.testing.assert_close(trial.result, reference(trial.product), equal_nan=True)
    except AssertionError:
        return False
    return True


def kernel_gemm(product: Product) -> torch.Tensor:
    plan = split(product.k, Random(product.k).choice([1, 1, 2, 7, 64]))
    return replay(product, plan, find_target(None, "cuda"))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells: str) -> None:
    print()
    row(*cells)
    row(*["---"] * len(cells))


def healthy(numbers: range, device: str) -> None:
    gemms = None
    if device == "cuda":
        matmul = torch.backends.cuda.matmul
        matmul.allow_tf32 = False
        matmul.allow_fp16_reduced_precision_reduction = False
        matmul.allow_bf16_reduced_precision_reduction = False
        gemms = {"torch": torch_gemm, "kernel": kernel_gemm}
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for number in numbers:
        trial = healthy_trial(number, gemms)
        judgement = trial.judge(device)
        if judgement.verdict in ("reduced", "wrong"):
            print(f"{number} {trial.source}: {trial.name}: {judgement.verdict}, {judgement.detail}")
        seen = ["cases", judgement.verdict] + ["fails"] * (not is_close(trial))
        counts[trial.source].update(seen)
    header("Source", "Cases", *VERDICTS, "`assert_close` fails")
    for source, each in [*sorted(counts.items()), ("all", sum(counts.values(), Counter()))]:
        row(source, *(each[key] for key in ("cases", *VERDICTS, "fails")))


def planted(numbers: range, device: str) -> None:
    """Percentages: the right verdict / any alarm / assert_close fails."""
    header("Fault", "Verdict", *(f"{side}x{side}" for side in SIDES))
    for name, fault in FAULTS.items():
        cells = []
        for side in SIDES:
            hits = []
            for number in numbers:
                trial = faulty_trial(name, number, side)
                if torch.equal(trial.result, reference(trial.product)) or (
                    side == 1 and name == "swapped rows"
                ):
                    continue  # the fault left no trace
                verdict = trial.judge(device).verdict
                hits.append(
                    (verdict == fault.verdict, verdict in VERDICTS[2:], not is_close(trial))
                )
            shares = (f"{100 * sum(each) / len(hits):.0f}" for each in zip(*hits, strict=True))
            cells.append(" / ".join(shares) or "-")
        row(name, fault.verdict, *cells)


def defaults_on_other_inputs(numbers: range, device: str) -> None:
    """TF32 and 16-bit merges are frameworks' defaults, so no input may make them `wrong`."""
    header("Fault, on every kind of input", *VERDICTS)
    for name, formats in (("TF32", None), ("16-bit partial sums", NARROW_OUTPUTS)):
        verdicts = Counter(
            faulty_trial(name, number, SIDES[number % 4], INPUTS[number % len(INPUTS)], formats)
            .judge(device)
            .verdict
            for number in numbers
        )
        row(name, *(verdicts[each] for each in VERDICTS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--healthy", type=int, default=6000, help="cases")
    parser.add_argument("--faults", type=int, help="trials in each cell (100; 0 on a GPU)")
    parser.add_argument("--seed", type=int, default=0, help="each gives other trials")
    options = parser.parse_args()
    first = options.seed * 10**6
    faults = 100 * (options.device == "cpu") if options.faults is None else options.faults
    start = time.perf_counter()
    if options.healthy:
        healthy(range(first, first + options.healthy), options.device)
    if faults:
        planted(range(first, first + faults), options.device)
        defaults_on_other_inputs(range(first, first + 5 * faults), options.device)
    print(f"\n{time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()

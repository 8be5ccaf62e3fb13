"""False alarms on healthy results, and misses of planted faults, beside torch's assert_close.

python benchmarks/verdicts.py [STUDY[=TRIALS]...] [--seed 0] [--jobs 1] [--tensors FILE]

The studies are in STUDIES below. Those that need a GPU run only when they are named. Each result
that a study did not expect is printed. FILE comes from model_tensors.py.
"""

import argparse
import contextlib
import functools
import math
import multiprocessing
import sys
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch

from parity.backends import Job, find_target
from parity.backends.calls import describe_call
from parity.backends.own_kernel import replay
from parity.core.config import BackendSpec
from parity.numerics.activations import activate
from parity.numerics.reference import reference, widen
from parity.ops import to_product
from parity.verdict.sample import step_of
from parity.worker.source import Unsupported
from parity.worker.torch_adapter import TorchAdapter

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from trials.data import FORMATS, INPUTS, Trial, draw_epilogue, draw_k, make_product
from trials.faults import FAULTS, faulty_trial, gemm
from trials.gross import EDITS, GROSS, draw_product, gross_trial, lost_term_trial, typical
from trials.healthy import healthy_trial, split, torch_gemm
from trials.merges import merge_trial
from trials.mixed import mixed_trial
from trials.residuals import faulty_residual, healthy_residual, residual_product
from trials.special import (
    KINDS,
    SPECIAL_FAULTS,
    fast_trial,
    special_fault_trial,
    special_trial,
    twin_gemm,
)
from trials.special import SIDES as SPECIAL_SIDES

SIDES = (1, 4, 16, 64)
VERDICTS = ("exact", "rounding", "reduced", "wrong")
SUBTLE_FAULTS = ("one stale scale", "other GELU")
LOSS_FLAGS = (
    "allow_tf32",
    "allow_fp16_reduced_precision_reduction",
    "allow_bf16_reduced_precision_reduction",
)
CANCELLING = ("cancelling", "centred arange", "rank one", "all alike", "waves")
TILED_SIDES = (1, 8, 16, 16, 33, 64, 200, 384, 1000)
ROUGH_GELU = 2.0**-18  # of the argument
RECORDED = {}  # a trained model's operands, by name


class Study(NamedTuple):
    trials: int
    make: Callable  # from a number to a trial, or to None if its fault left no trace
    expects: Callable  # takes a judgement
    device: str = "cpu"


class Outcome(NamedTuple):
    source: str
    verdict: str
    weak: bool
    close: bool  # assert_close passes, at its defaults and against the exact reference
    surprise: str


def kernel_gemm(product):
    plan = split(product.k, Random(product.k).choice([1, 1, 2, 7, 64]))
    return replay(product, plan, find_target(None, "cuda"))


@contextlib.contextmanager
def allowing(losses):
    """Sets PyTorch's flags for one trial only, since later studies run in the same process."""
    matmul = torch.backends.cuda.matmul
    before = {flag: getattr(matmul, flag) for flag in LOSS_FLAGS}
    try:
        for flag in LOSS_FLAGS:
            setattr(matmul, flag, losses)
        yield
    finally:
        for flag, value in before.items():
            setattr(matmul, flag, value)


def gpu_trial(number, losses):
    sources = {"torch": torch_gemm} | ({} if losses else {"kernel": kernel_gemm})
    with allowing(losses):
        return healthy_trial(number, sources)


def cancelling_product(number, device):
    random = Random(f"cancelling {number}")
    shape = 1, random.choice(TILED_SIDES), random.choice(TILED_SIDES), draw_k(random, 512)
    epilogue = draw_epilogue(random, *shape[1:3]) if random.random() < 0.2 else {}
    inputs = CANCELLING[number % len(CANCELLING)]
    return make_product(random, shape, random.choice(FORMATS[1:]), inputs, device, **epilogue)


def gpu_cancelled_trial(number, make=cancelling_product):
    """Healthy results where a healthy error can be gross. Half may use TF32 and 16-bit merges."""
    name, product = make(number, "cuda")
    losses = Random(number).random() < 0.5
    with allowing(losses):
        return Trial(name, f"{losses=}", product, torch_gemm(product))


def activated_trial(number):
    """A fused ReLU or GELU, with TF32 and 16-bit merges allowed."""
    kind = KINDS.index(("relu", "gelu")[number % 2])
    with allowing(losses=True):
        return special_trial(number * len(KINDS) + kind, torch_call, "cuda")


def normal_trial(number):
    """The results that must never be weak."""
    random = Random(f"normal {number}")
    shape = 1, random.choice([16, 16, 64]), random.choice([16, 100]), draw_k(random, 1, 4096)
    name, product = make_product(random, shape, random.choice(FORMATS))
    return Trial(name, "normal inputs", product, gemm(random, product))


def cancelled_trial(number):
    """Gross faults where they hide best: in long sums that climb and then cancel."""
    random = Random(f"cancelled {number}")
    name, product = draw_product(random, ("cancelling", "centred arange")[number % 2], (), 3000)
    healthy, fault = gemm(random, product)[0], random.choice(list(EDITS))
    result = EDITS[fault](random, product, healthy.double()).to(healthy.dtype)
    if ((result.double() - healthy.double()).abs() <= GROSS * typical(healthy)).all():
        return None
    return Trial(name, fault, product, result[None])


def tf32_trial(number):
    return faulty_trial("TF32", number, SIDES[number % 4], INPUTS[number % len(INPUTS)])


def planted_trial(number):
    cells = [(name, side) for name in FAULTS for side in SIDES]
    name, side = cells[number % len(cells)]
    trial = faulty_trial(name, number, side)
    if torch.equal(trial.result, reference(trial.product)) or (name, side) == ("swapped rows", 1):
        return None
    return replace(trial, source=f"{name}/{side}")


def torch_call(case, operands):
    """As PyTorch's worker makes it, with the default settings, but in this process."""
    defaults = dict.fromkeys(("tf32", "reduced_reduction", "blas", "threads"))
    adapter, job = TorchAdapter(operands["a"].device.type, defaults), Job.of(case, operands)
    try:
        call = describe_call(case, BackendSpec("torch", "torch"), adapter.device)
        return adapter.compute(call, job.buffers).view(job.whole)
    except Unsupported:
        return None


def marked_if_faint(fault, number, gemm, device):
    """A planted fault. A faint one is judged like the others, but is counted in its own row."""
    computed = []

    def recording(case, operands):
        computed.append(to_product(case, operands).select((slice(None), slice(16), slice(16))))
        return gemm(case, operands)

    trial = special_fault_trial(fault, number, recording, device)
    if trial and fault in SUBTLE_FAULTS and is_faint(trial.product, *computed):
        return replace(trial, source=f"{fault}, faint")
    return trial


def is_faint(asked, computed):
    """Whether the fault moves no exact value by more than the output's rounding may.

    Under a GELU, the error of cuBLAS's own GELU is added to that.
    """
    sums = [
        each.a @ each.b + (0 if each.c is None else each.c)
        for each in map(widen, (asked, computed))
    ]
    right, faulty = activate(asked.activation, sums[0]), activate(computed.activation, sums[1])
    rounding = torch.from_numpy(step_of(right.cpu().numpy(), asked.out_dtype)).to(right) / 2
    rough = ROUGH_GELU * sums[0].abs() * bool(asked.activation)
    return bool(((faulty - right).abs() <= rounding + rough).all())


def special_studies(prefix, gemm, device, sides):
    """FP8, int8, groups and activations, as `gemm` computes them."""
    source = {"gemm": gemm, "device": device}

    def planted(number, faults=SPECIAL_FAULTS):
        return marked_if_faint(faults[number % len(faults)], number, **source)

    def is_found(judgement):
        return is_wrong(judgement) or judgement.detail.label == "other GELU"

    fast = functools.partial(fast_trial, sides=sides, **source)
    studies = {
        "special": (5000, functools.partial(special_trial, sides=sides, **source), is_healthy),
        "special-faults": (200 * len(SPECIAL_FAULTS), planted, is_found),
        "subtle-faults": (2000, functools.partial(planted, faults=SUBTLE_FAULTS), is_found),
        "fast": (400, fast, lambda j: j.detail.label == "fast accumulation"),
        "odd-fast": (400, functools.partial(fast, every_input=True), is_not_wrong),
    }
    return {prefix + name: Study(*each, device) for name, each in studies.items()}


def is_healthy(judgement):
    return judgement.verdict in VERDICTS[:2]


def is_wrong(judgement):
    return judgement.verdict == "wrong"


def is_not_wrong(judgement):
    return not is_wrong(judgement)


STUDIES = {
    "healthy": Study(6000, healthy_trial, is_healthy),
    "normal": Study(1000, normal_trial, lambda j: is_healthy(j) and j.evidence != "weak"),
    "tf32": Study(1000, tf32_trial, is_not_wrong),
    "merges": Study(3000, merge_trial, is_not_wrong),
    "odd-merges": Study(
        500, lambda n: merge_trial(n, Random(n).choice(["uneven", "atomic"])), is_not_wrong
    ),
    "mixed": Study(2000, mixed_trial, lambda j: j.verdict == "reduced"),
    "gross": Study(2500, lambda number: gross_trial(number, RECORDED), is_wrong),
    "cancelled": Study(500, cancelled_trial, is_wrong),
    "residuals": Study(2000, healthy_residual, is_healthy),
    "residual-faults": Study(2000, faulty_residual, is_wrong),
    "lost-term": Study(
        2500,
        lambda number: lost_term_trial(number, RECORDED),
        lambda j: is_wrong(j) or j.evidence == "weak",
    ),
    "planted": Study(50 * len(FAULTS) * len(SIDES), planted_trial, lambda j: True),
    "gpu": Study(6000, functools.partial(gpu_trial, losses=False), is_healthy, "cuda"),
    "gpu-losses": Study(20_000, functools.partial(gpu_trial, losses=True), is_not_wrong, "cuda"),
    "gpu-cancelled": Study(5000, gpu_cancelled_trial, is_not_wrong, "cuda"),
    "gpu-residuals": Study(
        5000, functools.partial(gpu_cancelled_trial, make=residual_product), is_not_wrong, "cuda"
    ),
    "gpu-activations": Study(4000, activated_trial, is_not_wrong, "cuda"),
    **special_studies("", twin_gemm, "cpu", (2, 5, 16, 16, 33)),
    "torch-special": Study(1000, lambda n: special_trial(n, torch_call, gelu="gelu"), is_healthy),
    **special_studies("gpu-", torch_call, "cuda", SPECIAL_SIDES),
}


def start(tensors):
    torch.set_num_threads(1)
    RECORDED.update(torch.load(tensors) if tensors else {})


def try_trial(name, until, keep, number):
    """One trial that raises must not end a long study."""
    try:
        return run_trial(name, until, keep, number)
    except Exception:
        return Outcome("raised", "", False, True, f"{number} {traceback.format_exc()}")


def run_trial(name, until, keep, number):
    study = STUDIES[name]
    if time.time() > until or (trial := study.make(number)) is None:
        return None
    judgement = trial.judge(study.device)
    try:
        torch.testing.assert_close(trial.result, reference(trial.product), equal_nan=True)
        close = True
    except AssertionError:
        close = False
    said = f"{judgement.verdict}, {judgement.evidence}, {judgement.detail}"
    surprise = "" if study.expects(judgement) else f"{number} {trial.source}: {trial.name}: {said}"
    if surprise and keep:
        torch.save(trial.result.cpu().clone(), keep / f"{name}-{number}.pt")
    return Outcome(trial.source, judgement.verdict, judgement.evidence == "weak", close, surprise)


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    row(*cells)
    row(*["---"] * len(cells))


def show_counts(outcomes):
    counts = defaultdict(Counter)
    for each in outcomes:
        seen = ["trials", each.verdict] + ["weak"] * each.weak + ["fails"] * (not each.close)
        counts[each.source].update(seen)
    header("Source", "Trials", *VERDICTS, "weak", "`assert_close` fails")
    for source, each in [*sorted(counts.items()), ("all", sum(counts.values(), Counter()))]:
        row(source, *(each[key] for key in ("trials", *VERDICTS, "weak", "fails")))


def show_planted(outcomes):
    """Percentages: the right verdict / any alarm / assert_close fails."""
    header("Fault", "Verdict", *(f"{side}x{side}" for side in SIDES))
    for name, fault in FAULTS.items():
        cells = []
        for side in SIDES:
            hits = [
                (each.verdict == fault.verdict, each.verdict in VERDICTS[2:], not each.close)
                for each in outcomes
                if each.source == f"{name}/{side}"
            ]
            shares = (f"{100 * sum(each) / len(hits):.0f}" for each in zip(*hits, strict=True))
            cells.append(" / ".join(shares) or "-")
        row(name, fault.verdict, *cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    on_cpu = [name for name, study in STUDIES.items() if study.device == "cpu"]
    parser.add_argument("studies", nargs="*", default=on_cpu, help=", ".join(STUDIES))
    parser.add_argument("--seed", type=int, default=0, help="each gives other trials")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--tensors", type=Path, help="more data for gross and lost-term")
    parser.add_argument(
        "--seconds", type=float, default=math.inf, help="start no trial after so many"
    )
    parser.add_argument("--keep", type=Path, help="a folder for the results that were not expected")
    options = parser.parse_args()
    wanted = [each.partition("=") for each in options.studies]
    if any(name not in STUDIES or not (count or "1").isdecimal() for name, _, count in wanted):
        parser.error(f"a study is NAME or NAME=TRIALS, and the names are {', '.join(STUDIES)}")
    first, until = options.seed * 10**6, time.time() + options.seconds
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    with multiprocessing.get_context("spawn").Pool(options.jobs, start, [options.tensors]) as pool:
        for name, _, count in wanted:
            print(f"\n## {name}\n", flush=True)
            began, outcomes = time.perf_counter(), []
            numbers = range(first, first + int(count or STUDIES[name].trials))
            run = functools.partial(try_trial, name, until, options.keep)
            for outcome in filter(None, pool.imap(run, numbers, 8)):
                outcomes.append(outcome)
                if outcome.surprise:
                    print(outcome.surprise, flush=True)
            (show_planted if name == "planted" else show_counts)(outcomes)
            print(f"\n{time.perf_counter() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()

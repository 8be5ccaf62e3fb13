"""How well cuBLAS's vector kernels and the recorded profiles are replayed.

`record FILE` needs a GPU. On new operands, it saves a spread of the output of products with M or N
of 1, and of cases that the shipped profiles hold. Run it once for each `--workspace`.
`vectors FILE...` and `fresh FILE... --profile NAME` then replay those on any machine.
`whole --profile NAME` needs the profile's GPU, and compares every element of the same cases there.
With `--models`, both draw only from the layers of the shipped models.
"""

# ruff: noqa: E402
import argparse
import json
import math
import multiprocessing
import random
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path

from parity.core.config import BackendSpec
from parity.worker import cublas

LOG = cublas.start_log()  # before PyTorch loads cuBLAS

import torch

from parity.audit.jobs import make_job
from parity.backends import Job, Partial, Target, find_target
from parity.backends.calls import describe_call
from parity.backends.own_kernel import replay
from parity.backends.recorded import RecordedBackend
from parity.core.arch import ARCHS
from parity.core.choices import LAYOUTS
from parity.core.config import Config
from parity.core.formats import BF16, FP16, FP32
from parity.core.labels import NO_DETAIL
from parity.core.sizes import parse_size
from parity.cublas.choice import read_choice
from parity.cublas.log import last_gemm, read_gemms
from parity.cublas.profile import find_profile, recorded_as
from parity.numerics.metrics import tensor_hash
from parity.numerics.operands import make_operands
from parity.numerics.product import as_part, spread
from parity.numerics.tensors import torch_dtype
from parity.ops import parse_case
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.lowering import make_part
from parity.studies.explain.plans import reproduce
from parity.studies.profile import calls
from parity.studies.profile.study import TOKENS, WIDTHS, grid_cases, model_cases, standard_cases
from parity.studies.profile.trials import is_plain
from parity.worker.torch_adapter import TorchAdapter

SIDES = (1, 16, 64, 128, 256, 768, 1024, 2048, 4096, 11008, 14336, 32000, 50257)
DEPTHS = (64, 256, 768, 1024, 2048, 4096, 8192, 11008, 14336, 32768, 65536)
FORMATS = ((FP32, FP32), (FP32, FP32), (BF16, BF16), (FP16, FP16), (BF16, FP32), (FP16, FP32))


def draw_size(draw, usual):
    """Half are sizes that models have, and half are log-uniform over the same range."""
    if draw.random() < 0.5:
        return draw.choice(usual)
    return round(math.exp(draw.uniform(math.log(usual[0]), math.log(usual[-1]))))


def draw_vector(draw):
    while True:
        side, k = draw_size(draw, SIDES), draw_size(draw, DEPTHS)
        if side * k <= 2**28:
            sides = draw.sample([1, side], 2)
            return Matmul(*sides, k, *draw.choice(FORMATS), layout=draw.choice(LAYOUTS))


def draw_layer(draw):
    """A linear layer or its gradient, which a profile answers with the matmul that it equals."""
    sides = draw.choice(TOKENS[:12]), draw.choice(WIDTHS[:13]), draw.choice(WIDTHS[:13])
    layout, grad = draw.choice(["nn", "nt"]), draw.choice(["", "a", "b"])
    return Matmul(*sides, BF16, BF16, "linear", layout, grad=grad)


def draw_cases(seed, workspace, vectors, models):
    """Half of each class, for one of the two sizes."""
    draw = random.Random(f"{seed} {workspace}")
    if models:
        grid = set(grid_cases())
        return {
            "drawn from the profile": draw.sample([x for x in model_cases() if x not in grid], 150)
        }
    held = list(dict.fromkeys(map(recorded_as, standard_cases())))
    configs = [case for case in held if case.dtype != BF16 or case.k not in (*TOKENS, *WIDTHS)]
    return {
        "drawn from the profile": draw.sample(held, 250),
        "vectors": [draw_vector(draw) for _ in range(vectors)],
        "layers and gradients": [draw_layer(draw) for _ in range(50)],
        "drawn from its other cases": draw.sample(configs, 150),
    }


def start_gpu(workspace):
    calls.start(workspace, LOG)
    return TorchAdapter("cuda", asdict(BackendSpec("torch", "torch", tf32=False)))


def real_call(case, seed, adapter):
    """The job, its result, and cuBLAS's line."""
    job = Job.of(case, make_operands(case, seed, "cuda"))
    out = adapter.empty(case.out_shape if case.out else [0], case.out_dtype.long_name)
    cublas.read_log(LOG)
    result = adapter.compute(
        describe_call(case, BackendSpec("torch", "torch"), "cuda"), job.buffers | {"out": out}
    )
    return job, result.view(job.whole), last_gemm(cublas.read_log(LOG), gradient=bool(case.grad))


def record(path, workspace, seed, vectors, models):
    arch, adapter = find_target(None, "cuda").arch, start_gpu(workspace)
    with path.open("w") as file:
        for title, cases in draw_cases(seed, workspace, vectors, models).items():
            rows = []
            for case in sorted(cases, key=lambda case: -case.cost):
                job, result, line = real_call(case, seed, adapter)
                for axis, chosen in enumerate(spread(job.whole, 1024, 64)):  # as with no GPU
                    indices = torch.tensor(chosen, dtype=torch.int64).to("cuda", non_blocking=True)
                    result = result.index_select(axis, indices)
                rows.append((case, line, result.to("cpu", non_blocking=True)))
                del job
            torch.cuda.synchronize()
            adapter.release_memory()
            for case, line, result in rows:
                row = {"class": title, "case": case.name, "seed": seed, "arch": arch.name}
                row |= {"workspace": workspace, "log": line, "hash": tensor_hash(result)}
                row |= {"values": result.tolist()} if title == "vectors" else {}
                print(json.dumps(row), file=file, flush=True)


def whole(workspace, seed, profile, models):
    adapter, outcomes = start_gpu(workspace), Counter()
    spec = BackendSpec("cublas", "cublas", workspace=workspace, profile=profile)
    backend = RecordedBackend(spec, find_target(None, "cuda"))
    cases = draw_cases(seed, workspace, 0, models)["drawn from the profile"]
    for case in sorted(cases, key=lambda case: -case.cost):
        job, result, line = real_call(case, seed, adapter)
        outcome = compared(backend, job, line, tensor_hash(result))
        outcomes[outcome] += 1
        if outcome != "identical":
            print(f"{outcome}: {case.name} at {workspace}", flush=True)
        del job, result
    print(dict(outcomes))


def compared(backend, job, real_line, real_hash):
    backend.submit(job)
    ours = backend.collect()
    if ours.output is None:
        return ours.detail.label
    if [ours.observed] != (read_gemms(real_line) or [None]):
        return "another choice"
    return "identical" if tensor_hash(ours.output) == real_hash else "different"


def partial_job(row):
    case = parse_case(row["case"])
    if is_plain(case):
        shape = 1, case.m, case.n
        chosen = spread(shape, 1024, 64)
        return Partial(case, make_part(case, row["seed"], chosen), shape, chosen, NO_DETAIL)
    product = make_job(case, Config("", (), seed=row["seed"]), "cpu").product
    chosen = spread(product.shape, 1024, 64)
    return Partial(case, product.select(as_part(chosen, product)), product.shape, chosen, NO_DETAIL)


def replay_vector(row):
    """Whether the logged plan gives every saved element, whether a searched one does, and how
    many plans the search found."""
    torch.set_num_threads(1)
    product, target = partial_job(row).product, Target(ARCHS[row["arch"]], None)
    saved = torch.tensor(row["values"], dtype=torch_dtype(product.out_dtype))
    # The search sees 16 elements. The other 48 show whether a plan fitted by chance.
    part = slice(None), slice(16), slice(16)
    searched = reproduce(product.select(part), saved[part], target, None).plans
    logged, holds = (
        any(plan and tensor_hash(replay(product, plan, target)) == row["hash"] for plan in each)
        for each in ([seen.plan for seen in read_gemms(row["log"])], searched)
    )
    return logged, holds, len(searched)


def vectors(rows, jobs):
    found = defaultdict(Counter)
    with multiprocessing.Pool(jobs) as pool:
        for row, (logged, holds, plans) in zip(rows, pool.imap(replay_vector, rows), strict=True):
            case = parse_case(row["case"])
            for group in ("all", f"{case.dtype} to {case.out_dtype}"):
                found[group].update(cases=1, with_log=int(logged), without=int(holds))
                found[group].update(by_one_plan=int(holds and plans == 1))
            if not (logged and holds):
                choice = read_choice(row["log"])
                print(f"{case.name}: with the log {logged}, without {holds}, {choice}", flush=True)
    for group, counts in found.items():
        print(f"{group}: {dict(counts)}")


def fresh(rows, profile):
    outcomes, backends = defaultdict(Counter), {}
    for row in rows:
        if (size := row["workspace"]) not in backends:
            spec = BackendSpec("cublas", "cublas", workspace=size, profile=profile)
            backends[size] = RecordedBackend(spec, Target(ARCHS[row["arch"]], None))
        outcome = compared(backends[size], partial_job(row), row["log"], row["hash"])
        outcomes[row["class"]][outcome] += 1
        if outcome != "identical":
            print(f"{outcome}: {row['case']} at {size}", flush=True)
    for title, counts in outcomes.items():
        print(f"{title}: {dict(counts)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["record", "vectors", "fresh", "whole"])
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--workspace", type=parse_size, default="32MiB")
    parser.add_argument("--seed", type=int, default=1, help="of the cases and their operands")
    parser.add_argument("--vectors", type=int, default=150, help="products with M or N of 1")
    parser.add_argument("--models", action="store_true")
    parser.add_argument("--profile", default="h100")
    parser.add_argument("--jobs", type=int, help="processes for `vectors`; default: every core")
    given = parser.parse_args()
    if given.stage == "record":
        return record(given.files[0], given.workspace, given.seed, given.vectors, given.models)
    if given.stage == "whole":
        return whole(given.workspace, given.seed, find_profile(given.profile), given.models)
    rows = [json.loads(line) for path in given.files for line in path.read_text().splitlines()]
    if given.stage == "vectors":
        return vectors([row for row in rows if row["class"] == "vectors"], given.jobs)
    return fresh([row for row in rows if row["class"] != "vectors"], find_profile(given.profile))


if __name__ == "__main__":
    main()

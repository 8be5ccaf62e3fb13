"""What an audit costs, each figure beside its baseline from the same run."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # as the command line does

import numpy_script
import psutil
import torch

from parity.audit.loop import Options, run_config
from parity.core.config import Config
from parity.core.formats import BF16, FORMATS, FP16, FP32
from parity.numerics.operands import make_operands
from parity.numerics.reference import reference
from parity.ops import to_product
from parity.ops.matmul.case import Matmul

ON_GPU = torch.cuda.is_available()


def seconds(action, repeats=5):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        if ON_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def python(*arguments, status=0, **env):
    ran = subprocess.run([sys.executable, *arguments], capture_output=True, env=os.environ | env)
    assert ran.returncode == status, ran.stderr.decode()


def through_the_run_loop(cases, warm_up, probe=False):
    """The seconds and the resident MiB after each case, from the end of the warm-up."""
    marks, process = [], psutil.Process()

    def track(given):
        for case in given:
            yield case
            memory = process.memory_info().rss / 2**20 if len(marks) % 100 == 0 else marks[-1][1]
            marks.append((time.perf_counter(), memory))

    with tempfile.TemporaryDirectory() as folder:
        options = Options(out=Path(folder), save=cases[0] != cases[1])  # a folder holds a case once
        run = run_config(Config("benchmark", tuple(cases), probe=probe), options, track)
    assert (run.results["status"] == "ok").all(), run.results["detail"].unique()
    return [(at - marks[warm_up - 1][0], memory) for at, memory in marks[warm_up:]]


def small_cases(count, dtypes, least=1, most=2**24):
    draw, cases = random.Random(0), {}
    while len(cases) < count:
        dtype = draw.choice(dtypes)
        case = Matmul(*(draw.randint(1, 256) for _ in range(3)), dtype, dtype)
        if least <= case.multiply_adds <= most:
            cases[case] = None
    return list(cases)


def start_up():
    baseline = seconds(lambda: python("-c", "import torch"))
    print(f"import torch: {baseline:.2f} s")
    with tempfile.NamedTemporaryFile(suffix=".yaml") as bad:
        Path(bad.name).write_text("sweeps: [{shapes: 8x8x8, dtype: bf17}]\n")
        for name, arguments, status in (
            ("--help", ["--help"], 0),
            ("bad config", ["run", bad.name], 2),
        ):
            taken = seconds(lambda a=arguments, s=status: python("-m", "parity", *a, status=s))
            print(f"{name}: {taken:.2f} s, {taken / baseline:.2f} of import torch")
    if not ON_GPU:
        cases = small_cases(620, [FP32], 800_000, 1_250_000)
        rate = 600 / through_the_run_loop(cases, 20)[-1][0]
        print(f"fp32 sweep: {rate:.0f} cases/s, {rate * baseline:.0f} in the time of import torch")


def sweeps():
    # Once unmeasured, since the verdicts build their libraries when a case first needs them.
    through_the_run_loop(small_cases(1440, [FP32, FP16, BF16]), 160)
    for dtypes, probe in (([FP32, FP16, BF16], False), ([FP32, FP16, BF16], True), ([FP32], False)):
        rate = 1280 / through_the_run_loop(small_cases(1440, dtypes), 160, probe)[-1][0]
        formats = ", ".join(map(str, dtypes))
        print(f"sweep of {formats}, sides up to 256, {probe=}: {rate:.0f} cases/s")


def large_case():
    ours = through_the_run_loop([Matmul(4096, 4096, 4096, BF16, BF16)] * 23, 3)[-1][0] / 20
    script = seconds(lambda: numpy_script.compare(4096, 4096, 4096), 3)
    print(f"bf16 4096^3: {1000 * ours:.1f} ms; NumPy script {script:.2f} s; {script / ours:.0f}x")


def reference_cost():
    side, device = (4096, "cuda") if ON_GPU else (512, "cpu")
    depths = (1, 2, 4, 16, 64, 256, 1024, 4096, 16384) if ON_GPU else (64, 512)
    print(f"reference at {side}x{side}, in fp64 GEMMs, for K = {depths}")
    for dtype, out_dtype in (*((each, each) for each in FORMATS.values()), (BF16, FP32)):
        ratios = []
        for k in depths:
            case = Matmul(side, side, k, dtype, out_dtype)
            product = to_product(case, make_operands(case, 0, device))
            a, b = product.a.double(), product.b.double()
            repeats = 51 if k <= 1024 else 3
            ours = seconds(lambda p=product: reference(p), repeats)
            ratios.append(ours / seconds(lambda a=a, b=b: a @ b, repeats))
        print(f"  {dtype} -> {out_dtype}:", *(f"{ratio:6.2f}" for ratio in ratios))


def first_build():
    arguments = "-m", "parity", "run", "smoke", "--backends", "kernel", "--out"
    with tempfile.TemporaryDirectory() as folder:
        cold, warm = (
            seconds(lambda out=out: python(*arguments, f"{folder}/{out}", PARITY_CACHE=folder), 1)
            for out in ("cold", "warm")
        )
    print(f"run smoke --backends kernel: {cold:.0f} s with the first build, then {warm:.1f} s")


def scale():
    shapes = [(m, n, k) for m in range(1, 51) for n in range(1, 51) for k in range(1, 42)]
    random.Random(0).shuffle(shapes)
    marks = through_the_run_loop([Matmul(*shape, FP32, FP32) for shape in shapes[:100_100]], 100)
    for count in (10_000, 100_000):
        print("{:,} cases: {:.0f} s, {:.0f} MiB resident".format(count, *marks[count - 1]))


def main():
    usual = [start_up, *([sweeps, large_case] if ON_GPU else []), reference_cost, first_build]
    parts = {part.__name__: part for part in (*usual, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"from {', '.join(parts)}; default: all but scale")
    chosen = [parts[name] for name in parser.parse_args().parts] or usual
    print(torch.cuda.get_device_name() if ON_GPU else f"{os.cpu_count()} CPU cores")
    for part in chosen:
        part()


if __name__ == "__main__":
    main()

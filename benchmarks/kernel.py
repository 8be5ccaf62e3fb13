"""Our kernel against cuBLAS through PyTorch: the same run and the same random operands."""

import argparse
import csv
import itertools
import math
import statistics
from dataclasses import replace
from pathlib import Path

import torch

from parity.backends import Job
from parity.core.arch import parse_arch
from parity.core.formats import BF16, FP8, FP16, FP32, FP64
from parity.kernel import gpu
from parity.kernel.planner import MIN_WIDTH, even_plan, plan_for, workspace_needed
from parity.kernel.tiles import estimate, tile_count, tiles_for
from parity.numerics.operands import make_operands
from parity.numerics.tensors import torch_dtype
from parity.ops import parse_case
from parity.ops.matmul.case import Matmul
from parity.sweep import load_config

CONFIGS = Path(__file__).parents[1] / "configs"
ROTATED_BYTES = 150e6  # three times L2, so that no call finds its operands there
GRAPH_MICROSECONDS = 1500
REFUSED = "PyTorch refuses"
LARGE = [
    Matmul(side, side, side, dtype, dtype, layout=layout)
    for side, dtype, layout in itertools.product((4096, 8192), (BF16, FP16), ("nn", "nt"))
]
FUSED = [
    *(Matmul(4096, 4096, 4096, FP32, FP32, layout=layout) for layout in ("nn", "nt", "tn", "tt")),
    Matmul(4096, 4096, 4096, FP64, FP64),
]


def config_cases():
    return [
        case
        for case in load_config(CONFIGS / "hopper.yaml").cases
        if case.op == "matmul"
        and case.arithmetic.on_tensor_cores
        and not case.batch
        and case.n % 8 == case.k % 8 == 0
        and (case.layout[0] == "n" or case.m % 8 == 0)
    ]


def fp8_config_cases(wanted):
    return [case for case in load_config(CONFIGS / "fp8.yaml").cases if wanted(case) and case.k]


def laid_out_for_cublas(scale):
    """cuBLAS takes scales of single lines with the lines adjacent, and square ones along K."""
    if scale is None or not scale.block.depth or (scale.role, scale.block.lines) == ("b", 1):
        return scale
    return replace(scale, values=scale.values.mT.contiguous().mT)


class Bench:
    """One case's operands. Calls are timed in CUDA graphs, which leave the host's cost out."""

    def __init__(self, case, arch):
        self.case, self.arch, self.shape = case, arch, (1, case.m, case.n)
        self.workspace = torch.empty(arch.workspace, dtype=torch.uint8, device="cuda")
        self.offsets = torch.tensor(case.offsets, dtype=torch.int32, device="cuda")
        size = (math.prod(case.a_shape) + math.prod(case.b_shape)) * case.dtype.size
        copies = min(int(ROTATED_BYTES / size) + 1, 40)
        self.products = [self.product(seed) for seed in range(copies)]
        self.plan = plan_for(self.products[0], self.shape, arch, arch.workspace)
        self.tile = gpu.tile_for(self.products[0], self.plan)
        rounds = GRAPH_MICROSECONDS / self.estimate(self.tile, self.plan.splits(case.k)) / copies
        self.calls = self.products * max(1, min(round(rounds), 40 // copies))

    def product(self, seed):
        whole = Job.of(self.case, make_operands(self.case, seed, "cuda")).product
        scale_a, scale_b = map(laid_out_for_cublas, (whole.scale_a, whole.scale_b))
        return replace(whole, scale_a=scale_a, scale_b=scale_b)

    def estimate(self, tile, splits):
        return estimate(tile, self.shape, self.case.k, self.case.dtype, splits, self.arch.sm_count)

    def cublas(self, product):
        """For groups, PyTorch calls CUTLASS."""
        a, b, out_dtype = product.a[0], product.b[0], torch_dtype(product.out_dtype)
        if product.scale_a:
            left, right = product.scale_a.values[0], product.scale_b.values
            options = {"out_dtype": out_dtype, "use_fast_accum": product.fast_accum}
            if product.groups:
                scales = left[:, 0], right[:, 0]
                return torch._scaled_grouped_mm(a, product.b, *scales, self.offsets, **options)
            return torch._scaled_mm(a, b, left, right[0], **options)
        if product.groups:
            return torch._grouped_mm(a, product.b, self.offsets)
        if product.activation:
            gelu = product.activation != "relu"
            return torch._addmm_activation(product.c[0, 0], a, b, use_gelu=gelu)
        if product.dtype.is_integer:
            return torch._int_mm(a, b)
        if product.out_dtype == product.dtype:
            return torch.mm(a, b)
        return torch.mm(a, b, out_dtype=out_dtype)

    def ours(self, plan, **tuning):
        return lambda product: gpu.gemm(product, plan, self.workspace, **tuning)

    def check(self):
        ours = self.ours(self.plan)(self.calls[0])[0]
        try:
            theirs = self.cublas(self.calls[0])
        except (RuntimeError, ValueError):
            return REFUSED
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
        return "" if error < 0.01 else " DIFFERS"

    def microseconds(self, functions, rounds):
        """The median for one call of each function. They take turns, to meet the same clocks."""
        graphs = []
        for function in functions:
            function(self.calls[0])
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(pool=graphs[0].pool() if graphs else None)
            for product in self.calls:
                function(product)
            graph.capture_end()
            graphs.append(graph)
        spans = [[] for _ in graphs]
        for turn in range(rounds + 1):
            for graph, own in list(zip(graphs, spans, strict=True))[:: -1 if turn % 2 else 1]:
                begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                begin.record()
                graph.replay()
                end.record()
                own.append((begin, end))
        torch.cuda.synchronize()
        return [
            statistics.median(begin.elapsed_time(end) for begin, end in own[1:])
            * (1000 / len(self.calls))
            for own in spans
        ]


def label(case):
    return case.name.removeprefix("matmul/")


def compare(title, cases, arch, rounds=30):
    print(f"\n{title}\n{'ours us':>9}{'cuBLAS':>9}{'TFLOP/s':>8}{'ratio':>6}  case, slices, tile")
    ratios = {}
    for case in cases:
        bench = Bench(case, arch)
        if (verdict := bench.check()) == REFUSED:
            print(f"{verdict:>32}  {label(case)}")
            continue
        ours, theirs = bench.microseconds([bench.ours(bench.plan), bench.cublas], rounds)
        ratios[label(case)] = theirs / ours
        print(
            f"{ours:9.1f}{theirs:9.1f}{2e-6 * case.multiply_adds / ours:8.0f}{theirs / ours:6.2f}"
            f"  {label(case)} {bench.plan.splits(case.k)} {bench.tile}{verdict}"
        )
    slowest = min(ratios, key=ratios.get)
    mean = statistics.geometric_mean(ratios.values())
    print(f"geometric mean {mean:.3f} of {len(ratios)}; slowest {slowest} at {ratios[slowest]:.2f}")


def candidates(bench):
    """Each tile unsplit, and split to fill half the SMs, all of them, and all of them twice."""
    case, arch = bench.case, bench.arch
    for tile in tiles_for(bench.tile.path, case.dtype):
        if tile.n > gpu.widest_tile(bench.products[0], bench.plan):
            continue
        slots, tiles = arch.sm_count * tile.resident, tile_count(tile, bench.shape)
        counts = {min(slots * halves // 2 // tiles, case.k // MIN_WIDTH) for halves in (0, 1, 2, 4)}
        widths = (even_plan(case.k, max(1, count), case.dtype).width for count in sorted(counts))
        for plan in dict.fromkeys(replace(bench.plan, width=width) for width in widths):
            if workspace_needed(bench.shape, case.k, case.dtype, plan) <= arch.workspace:
                yield tile, plan


def tune(cases, arch, path):
    with path.open("w", buffering=1, newline="") as file:
        table = csv.writer(file)
        table.writerow(["case", "tile", "splits", "us", "model_us", "cublas_us", "chosen"])
        for case in cases:
            bench = Bench(case, arch)
            chosen = (bench.tile, bench.plan)
            choices = list(dict.fromkeys([chosen, *candidates(bench)]))
            functions = [bench.ours(plan, tile=tile) for tile, plan in choices]
            rival = [bench.cublas] if bench.check() != REFUSED else []
            times = bench.microseconds([*functions, *rival], rounds=6)
            theirs = times.pop() if rival else math.nan
            for (tile, plan), time in zip(choices, times, strict=True):
                splits = plan.splits(case.k)
                figures = (round(x, 2) for x in (time, bench.estimate(tile, splits), theirs))
                table.writerow([case.name, tile, splits, *figures, (tile, plan) == chosen])
            tile, plan = choices[times.index(min(times))]
            print(
                f"{label(case):<30} chosen {theirs / times[0]:.2f}, "
                f"best {theirs / min(times):.2f}: {plan.splits(case.k)} {tile}"
            )


def once(cases, arch):
    """For `ncu --profile-from-start off`: one call of ours, and then one of cuBLAS."""
    for case in cases:
        bench = Bench(case, arch)
        bench.check()
        print(label(case), bench.plan.splits(case.k), bench.tile)
        with torch.cuda.profiler.profile():
            bench.ours(bench.plan)(bench.products[-1])
            bench.cublas(bench.products[-1])


SETS = {
    "large": lambda: LARGE,
    "fused": lambda: FUSED,
    "hopper": config_cases,
    "fp8": lambda: fp8_config_cases(lambda case: case.dtype in FP8),
    "others": lambda: fp8_config_cases(lambda case: case.dtype not in FP8),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", type=Path, metavar="FILE", help="time every tile, into a CSV")
    parser.add_argument("--only", choices=SETS, help="one set of cases")
    parser.add_argument("--once", nargs="+", metavar="CASE", help="call these for a profiler")
    arguments = parser.parse_args()
    sets = {name: cases() for name, cases in SETS.items() if arguments.only in (None, name)}
    arch = parse_arch("sm{}{}".format(*torch.cuda.get_device_capability()))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; above 1, ours is faster")
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        if arguments.once:
            once(map(parse_case, arguments.once), arch)
        elif arguments.tune:
            cases = [case for cases in sets.values() for case in cases if case.dtype != FP16]
            tune(dict.fromkeys(cases), arch, arguments.tune)
        else:
            for name, cases in sets.items():
                compare(name, cases, arch)


if __name__ == "__main__":
    main()

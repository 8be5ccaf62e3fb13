"""Our kernel against cuBLAS through PyTorch: the same run and the same random operands."""

import argparse
import csv
import itertools
import statistics
from pathlib import Path

import torch

from parity.core.arch import parse_arch
from parity.core.case import Case
from parity.core.formats import BF16, FP16, FP32, FP64
from parity.kernel import gpu
from parity.kernel.planner import MIN_WIDTH, choose_plan, even_plan, usual_path, workspace_needed
from parity.kernel.tiles import choose_tile, estimate, tile_count, tiles_for
from parity.numerics.product import Product
from parity.numerics.tensors import torch_dtype
from parity.sweep import load_config

CONFIG = Path(__file__).parents[1] / "configs/hopper.yaml"
ROTATED_BYTES = 150e6  # three times L2, so that no call finds its operands there
GRAPH_MICROSECONDS = 1500
LARGE = [
    Case(side, side, side, dtype, dtype, layout=layout)
    for side, dtype, layout in itertools.product((4096, 8192), (BF16, FP16), ("nn", "nt"))
]
FUSED = [
    *(Case(4096, 4096, 4096, FP32, FP32, layout=layout) for layout in ("nn", "nt", "tn", "tt")),
    Case(4096, 4096, 4096, FP64, FP64),
]


def config_cases():
    return [
        case
        for case in load_config(CONFIG).cases
        if case.op == "matmul"
        and case.arithmetic.on_tensor_cores
        and not case.batch
        and case.n % 8 == case.k % 8 == 0
        and (case.layout[0] == "n" or case.m % 8 == 0)
    ]


class Bench:
    """One case's operands. Calls are timed in CUDA graphs, which leave the host's cost out."""

    def __init__(self, case, arch):
        self.case, self.arch, self.shape = case, arch, (1, case.m, case.n)
        self.path = usual_path(case.dtype, arch)
        self.plan = choose_plan(self.shape, case.k, case.dtype, arch, arch.workspace)
        splits = self.plan.splits(case.k)
        self.tile = choose_tile(self.path, self.shape, case.k, case.dtype, splits, arch.sm_count)
        self.workspace = torch.empty(arch.workspace, dtype=torch.uint8, device="cuda")
        copies = min(int(ROTATED_BYTES / ((case.m + case.n) * case.k * case.dtype.size)) + 1, 40)
        a = self.operands(copies, case.m, case.k, case.layout[0])
        b = self.operands(copies, case.k, case.n, case.layout[1])
        self.products = [Product(x, y, case.out_dtype) for x, y in zip(a, b, strict=True)]
        rounds = GRAPH_MICROSECONDS / self.estimate(self.tile, splits) / copies
        self.calls = self.products * max(1, min(round(rounds), 40 // copies))

    def operands(self, copies, rows, columns, order):
        shape = (copies, 1, columns, rows) if order == "t" else (copies, 1, rows, columns)
        values = torch.randn(shape, dtype=torch_dtype(self.case.dtype), device="cuda")
        return values.mT if order == "t" else values

    def estimate(self, tile, splits):
        return estimate(tile, self.shape, self.case.k, self.case.dtype, splits, self.arch.sm_count)

    def cublas(self, product):
        if product.out_dtype == product.dtype:
            return torch.mm(product.a[0], product.b[0])
        return torch.mm(product.a[0], product.b[0], out_dtype=torch_dtype(product.out_dtype))

    def ours(self, plan, **tuning):
        return lambda product: gpu.gemm(product, plan, self.workspace, **tuning)

    def check(self):
        ours, theirs = self.ours(self.plan)(self.calls[0])[0], self.cublas(self.calls[0])
        error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
        return "" if error < 0.01 else " WRONG"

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


def compare(title, cases, arch):
    print(f"\n{title:<30}{'ours us':>9}{'cuBLAS':>9}{'TFLOP/s':>8}{'ratio':>6}  slices, tile")
    ratios = {}
    for case in cases:
        bench = Bench(case, arch)
        ours, theirs = bench.microseconds([bench.ours(bench.plan), bench.cublas], rounds=30)
        ratios[label(case)] = theirs / ours
        print(
            f"{label(case):<30}{ours:9.1f}{theirs:9.1f}{2e-6 * case.multiply_adds / ours:8.0f}"
            f"{theirs / ours:6.2f}  {bench.plan.splits(case.k)} {bench.tile}{bench.check()}"
        )
    slowest = min(ratios, key=ratios.get)
    mean = statistics.geometric_mean(ratios.values())
    print(f"geometric mean {mean:.3f}; slowest {slowest} at {ratios[slowest]:.2f}")


def candidates(bench):
    """Each tile unsplit, and split to fill half the SMs, all of them, and all of them twice."""
    case, arch = bench.case, bench.arch
    for tile in tiles_for(bench.path, case.dtype):
        slots, tiles = arch.sm_count * tile.resident, tile_count(tile, bench.shape)
        counts = {min(slots * halves // 2 // tiles, case.k // MIN_WIDTH) for halves in (0, 1, 2, 4)}
        for plan in dict.fromkeys(even_plan(case.k, max(1, count)) for count in sorted(counts)):
            if workspace_needed(bench.shape, case.k, case.dtype, plan) <= arch.workspace:
                yield tile, plan


def tune(cases, arch, path):
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["case", "tile", "splits", "us", "model_us", "cublas_us", "chosen"])
        for case in cases:
            bench = Bench(case, arch)
            chosen = (bench.tile, bench.plan)
            choices = list(dict.fromkeys([chosen, *candidates(bench)]))
            functions = [bench.ours(plan, tile=tile) for tile, plan in choices]
            theirs, *times = bench.microseconds([bench.cublas, *functions], rounds=6)
            for (tile, plan), time in zip(choices, times, strict=True):
                splits = plan.splits(case.k)
                figures = (round(x, 2) for x in (time, bench.estimate(tile, splits), theirs))
                table.writerow([case.name, tile, splits, *figures, (tile, plan) == chosen])
            tile, plan = choices[times.index(min(times))]
            print(
                f"{label(case):<30} chosen {theirs / times[0]:.2f}, "
                f"best {theirs / min(times):.2f}: {plan.splits(case.k)} {tile}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", type=Path, metavar="FILE", help="time every tile, into a CSV")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    arch = parse_arch("sm{}{}".format(*torch.cuda.get_device_capability()))
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; above 1, ours is faster")
    with torch.cuda.stream(torch.cuda.Stream()):  # the default stream cannot be captured
        if arguments.tune:
            cases = [case for case in LARGE + config_cases() if case.dtype == BF16] + FUSED
            tune(dict.fromkeys(cases), arch, arguments.tune)
        else:
            compare("Large", LARGE, arch)
            compare("Fused multiply-add", FUSED, arch)
            compare(CONFIG.name, config_cases(), arch)


if __name__ == "__main__":
    main()

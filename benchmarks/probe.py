"""What the probe catches, and what it costs.

`faults` plants one fault in each of many small cases and counts the `wrong` verdicts. Only cases
whose own result the fault changed are counted. `subtle` does so for one stale scale and for the
other form of GELU, in the CPU twin of Hopper's arithmetic. `tails` needs a Hopper GPU: it holds the
verdicts on the shapes where cuBLAS loses terms to an independent check. `cost` times
`parity run hopper` with the probe and without it.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch

import parity
from parity.core.arch import ARCHS
from parity.core.blocks import block_of
from parity.core.plan import Plan
from parity.kernel import twin
from parity.numerics import product as products
from parity.numerics.scales import Scale
from parity.numerics.tensors import format_of

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from trials.data import draw_k
from trials.special import SCALES, draw_case, one_stale
from trials.tails import survey

FAMILIES = ("normal", "uniform", "positive", "integers", "cancelling")
FAMILIES += ("wide", "outliers", "subnormal", "huge", "nonfinite")
SIDES = (1, 1, 1, 2, 2, 3, 4, 5, 8, 15, 16, 17, 33, 64)
# Each range of K is as likely as the others. The probe's sparse lines hold 128 terms.
DEPTHS = ((1, 8), (9, 128), (129, 1024), (1025, 4096))


def some(size, draw):
    """A run of 1 to 16 places along one side."""
    length = min(size, draw.choice((1, 2, 4, 16)))
    start = draw.randrange(size - length + 1)
    return slice(start, start + length)


def part(total, draw):
    return ..., some(total.shape[-2], draw), some(total.shape[-1], draw)


def lost_k(a, b, draw):
    kept = torch.arange(a.shape[-1]) != draw.randrange(a.shape[-1])
    return a[..., kept] @ b[..., kept, :]


def doubled_k(a, b, draw):
    terms = [*range(a.shape[-1]), draw.randrange(a.shape[-1])]
    return a[..., terms] @ b[..., terms, :]


def shifted(a, b, draw):
    """A part holds the values of the row or the column before."""
    total = a @ b
    where = part(total, draw)
    total[where] = total.roll(1, draw.choice((-1, -2)))[where]
    return total


def swapped(a, b, draw):
    """Two parts of one size change places."""
    total = a @ b
    rows, columns = total.shape[-2:]
    places = torch.arange(rows * columns).view(rows, columns)
    one = places[part(total, draw)]
    top, left = (draw.randrange(n - m + 1) for n, m in zip(places.shape, one.shape, strict=True))
    other = places[top : top + one.shape[0], left : left + one.shape[1]]
    flat = total.flatten(-2)
    flat[..., one], flat[..., other] = flat[..., other], flat[..., one]
    return flat.view(total.shape)


def stale_sums(a, b, draw):
    """A part is stored before the second half of K is added."""
    total, half = a @ b, a.shape[-1] // 2
    where = part(total, draw)
    total[where] = (a[..., :half] @ b[..., :half, :])[where]
    return total


def stale_operand(a, b, draw):
    """For a part, one step of 32 along K finds the previous step's B still in its buffer."""
    total, old = a @ b, b.clone()
    where, start = part(total, draw), draw.randrange(0, a.shape[-1], 32)
    old[..., start : start + 32, :] = b.roll(32, -2)[..., start : start + 32, :]
    total[where] = (a @ old)[where]
    return total


def unwritten(a, b, draw):
    total = a @ b
    total[part(total, draw)] = 0
    return total


FAULTS = (lost_k, doubled_k, shifted, swapped, stale_sums, stale_operand, unwritten)


def fault_for(m, n, k):
    return random.Random(f"fault {m} {n} {k}").choice(FAULTS)


class Product(torch.autograd.Function):
    """Uses `multiply` for the gradients too, since each is a product of its own."""

    @staticmethod
    def forward(context, a, b, multiply):
        context.save_for_backward(a, b)
        context.multiply = multiply
        return multiply(a, b)

    @staticmethod
    def backward(context, upstream):
        a, b = context.saved_tensors
        of_a, of_b = context.multiply(upstream, b.mT), context.multiply(a.mT, upstream)
        return of_a.sum_to_size(a.shape), of_b.sum_to_size(b.shape), None


def whole_call(multiply, a, b, c, alpha, beta, out_dtype):
    wide = torch.float64 if a.dtype == torch.float64 else torch.float32
    total = alpha * Product.apply(a.to(wide), b.to(wide), multiply)
    return (total if c is None else total + beta * c.to(wide)).to(out_dtype or a.dtype)


def healthy(a, b, c=None, alpha=1.0, beta=1.0, out_dtype=None):
    return whole_call(torch.matmul, a, b, c, alpha, beta, out_dtype)


def faulty(a, b, c=None, alpha=1.0, beta=1.0, out_dtype=None):
    """The fault and its place depend on M, N and K alone, so the probe meets the same one."""
    shape = a.shape[-2], b.shape[-1], a.shape[-1]

    def multiply(left, right):
        return fault_for(*shape)(left, right, random.Random(f"place {shape}"))

    return whole_call(multiply, a, b, c, alpha, beta, out_dtype)


def draw_sweep(draw):
    op = draw.choice(("matmul", "bmm", "addmm", "baddbmm", "linear"))
    sweep = {
        "op": op,
        "shapes": f"{draw.choice(SIDES)}x{draw.choice(SIDES)}x{draw.randint(*draw.choice(DEPTHS))}",
        "dtype": draw.choice(("fp64", "fp32", "fp16", "bf16")),
        "layout": draw.choice(("nn", "nt", "tn", "tt")),
        "inputs": draw.choice(FAMILIES),
        "grad": draw.choice(("none", "none", "none", "none", "a", "b")),
    }
    if op in ("bmm", "baddbmm"):
        sweep["batch"] = draw.choice((1, 2, 3))
    if op in ("addmm", "baddbmm"):
        sweep["alpha"], sweep["beta"] = draw.choice(((1, 1), (0.3, 1), (-1.7, 0.6)))
    if op == "linear":
        sweep["bias"] = draw.random() < 0.5
    return sweep


def run_both(sweeps, healthy, faulty, seed, out):
    """The run of two functions of this file, and the rows in which the fault changed the result."""
    backends = {
        name: {"kind": "python", "function": f"{Path(__file__).resolve()}:{function}"}
        for name, function in (("healthy", healthy), ("faulty", faulty))
    }
    run = parity.run({"seed": seed, "backends": backends, "sweeps": sweeps}, out)
    changed = run.results["case"].isin(run.pairs.query("mismatched > 0")["case"])
    return run, run.results[(run.results["backend"] == "faulty") & changed]


def show_alarms(run, verdicts):
    alarms = run.results[
        (run.results["backend"] == "healthy") & run.results["verdict"].isin(verdicts)
    ]
    for row in alarms.itertuples():
        print(f"False alarm: {row.case}: {row.detail}")
    print(f"False alarms: {len(alarms)}. Not run: {(run.results['status'] != 'ok').sum()}.")


def faults(count, seed, out):
    draw = random.Random(seed)
    run, rows = run_both([draw_sweep(draw) for _ in range(count)], "healthy", "faulty", seed, out)
    rows = rows.assign(
        fault=[fault_for(row.m, row.n, row.k).__name__ for row in rows.itertuples()],
        wrong=rows["verdict"] == "wrong",
    )
    print(f"The fault changed the result of {len(rows)} of {len(run.pairs)} cases.")
    for key in ("fault", "inputs"):
        print(f"\n{key:<16}{'changed':>8}{'wrong':>8}{'share':>10}")
        for name, wrong in rows.groupby(key)["wrong"]:
            print(f"{name:<16}{len(wrong):>8}{wrong.sum():>8}{wrong.mean():>10.2%}")
    print()
    for row in rows[~rows["wrong"]].itertuples():
        print(f"Missed: {row.fault} in {row.case}: {row.verdict}, {row.evidence}")
    print(f"Misses: {(~rows['wrong']).sum()}.")
    show_alarms(run, ["wrong"])


def on_hopper(a, b, c=None, alpha=1.0, beta=1.0, out_dtype=None, **more):
    scales = {
        f"scale_{role}": Scale.of(
            torch.atleast_2d(x)[None], block_of(x.shape, own.shape, role), role
        )
        for role, own in (("a", a), ("b", b))
        if (x := more.pop(f"scale_{role}", None)) is not None
    }
    c = None if c is None else c.expand(1, len(a), b.shape[1])
    out = format_of(a.new_empty(0, dtype=out_dtype))
    product = products.Product(a[None], b[None], out, c, alpha, beta, **scales, **more)
    return twin.gemm(product, Plan(), ARCHS["sm90"].tensor_core)[0]


def subtly_faulty(a, b, c=None, alpha=1.0, beta=1.0, out_dtype=None, **more):
    """Which scale is stale, and by what factor, depends on K alone, so the probe meets the same."""
    if "activation" in more:
        more["activation"] = "gelu_tanh"
    else:
        draw = random.Random(f"stale {a.shape[1]}")
        role = draw.choice(("scale_a", "scale_b"))
        more[role] = one_stale(draw, more[role])
    return on_hopper(a, b, c, alpha, beta, out_dtype, **more)


def draw_subtle_sweep(draw, gelu):
    """The kinds of case that `verdicts.py subtle-faults` draws, all of them 16x16."""
    case = draw_case(
        draw, "gelu" if gelu else draw.choice(SCALES), 16, 16, draw_k(draw, 128, 16_384)
    )
    sweep = {"op": case.op, "shapes": f"16x16x{case.k}", "dtype": str(case.dtype), "layout": "nt"}
    if gelu:
        return sweep | {"bias": True, "activation": "gelu"}
    formats = {"b_dtype": str(case.roles["b"].format), "out_dtype": str(case.out_dtype)}
    return sweep | formats | {"scales": case.scales, "bias": case.addend is not None}


def subtle(count, seed, out):
    draw = random.Random(seed)
    sweeps = [draw_subtle_sweep(draw, number % 2) for number in range(count)]
    run, changed = run_both(sweeps, "on_hopper", "subtly_faulty", seed, out)
    print(f"{'':<16}{'cases':>8}{'changed':>8}{'found':>8}{'by probe':>10}")
    faulty = run.results.query("backend == 'faulty'")
    for name, op in (("one stale scale", "scaled_mm"), ("other GELU", "linear")):
        rows = changed[changed["op"] == op]
        found = rows["verdict"] == "wrong" if op == "scaled_mm" else rows["label"] == "other GELU"
        by_probe = rows["detail"].str.contains("probe").sum()
        print(
            f"{name:<16}{(faulty['op'] == op).sum():>8}{len(rows):>8}{found.sum():>8}{by_probe:>10}"
        )
        for row in rows[~found].itertuples():
            print(f"Missed: {row.case}: {row.verdict}, {row.detail}")
    show_alarms(run, ["wrong", "reduced"])


def tails():
    run, seen = survey(["nn", "nt", "tn"])
    for row, call_loses, output_lacks in seen:
        print(row.backend, row.case, f"{call_loses=} {output_lacks=}", row.verdict, row.detail)
    for name, each in run.info.backends.items():
        print(f"{name} {each['version']}, cuBLAS {each['cublas']}, {run.info.machine.get('gpu')}")
    counts = Counter((each.row.backend, each.call_loses, each.row.verdict) for each in seen)
    for (backend, call_loses, verdict), count in sorted(counts.items()):
        print(f"{backend}, the call {'loses' if call_loses else 'keeps'} them: {count} {verdict}")
    print(f"Not run: {len(run.results) - len(seen)}.")


def timed_run(flags):
    """Seconds on the clock, and seconds of CPU in the command and the workers it waited for."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "parity", "run", "hopper", "--out", folder, *flags]
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        clock, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode not in (0, 1):
        sys.exit(done.stdout + done.stderr)
    return clock, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def cost():
    # The probe goes first, so that a cold cache counts against it and not for it.
    probed, plain = timed_run([]), timed_run(["--no-probe"])
    print(f"{'':<8}{'probe':>10}{'no probe':>10}{'ratio':>8}")
    for name, with_it, without in zip(("clock", "CPU"), probed, plain, strict=True):
        print(f"{name:<8}{with_it:>9.1f}s{without:>9.1f}s{with_it / without:>8.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("faults", "subtle", "tails", "cost"))
    parser.add_argument("--cases", type=int, default=4000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", help="keep the run folder of `faults` or `subtle` here")
    args = parser.parse_args()
    if args.part == "faults":
        faults(args.cases, args.seed, args.out)
    elif args.part == "subtle":
        subtle(args.cases, args.seed, args.out)
    elif args.part == "tails":
        tails()
    else:
        cost()


if __name__ == "__main__":
    main()

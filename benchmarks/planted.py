"""Hunts matmul functions with rare planted faults, and healthy ones, and prints what was found.

The faults were written without knowledge of the search. Each is meant to touch about one case in
300 of a broad mix of calls; the table gives the share of the hunt's own cases that failed.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

import torch

import parity

FAULTY, HEALTHY = [], []
_chance = random.Random(0)
_workspace = {"dirty": False}


def planted(group):
    """Makes a whole backend of `product(a, b)`, which sees matrices and returns unrounded sums."""

    def register(product):
        def function(a, b, c=None, alpha=1.0, beta=1.0, out_dtype=None):
            total = product(a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b)
            if a.dim() == 1:
                total = total.squeeze(-2)
            if b.dim() == 1:
                total = total.squeeze(-1)
            total = alpha * total
            if c is not None and beta != 0:
                total = total + beta * c.to(total.dtype)
            return total.to(out_dtype or a.dtype)

        function.__name__ = function.__qualname__ = product.__name__
        group.append(product.__name__)
        return function

    return register


def wide(x):
    return x if x.dtype == torch.float64 else x.float()


def sums(a, b, start=0, stop=None):
    return wide(a[..., start:stop]) @ wide(b[..., start:stop, :])


def sizes(a, b):
    return a.shape[-2], b.shape[-1], a.shape[-1]


def transposed(x):
    return min(x.shape[-2:]) > 1 and x.stride(-2) < x.stride(-1)


@planted(FAULTY)
def corner_tile(a, b):
    """The corner tile is not written where it has 1 row and 15 columns."""
    (m, n, _), total = sizes(a, b), sums(a, b)
    if m % 16 == 1 and n % 16 == 15:
        total[..., -1:, -15:] = 0
    return total


@planted(FAULTY)
def clamped_row(a, b):
    """In a later tile that is one row short, the last row is clamped to the one above it."""
    (m, _, _), total = sizes(a, b), sums(a, b)
    if m > 64 and m % 64 == 63:
        total[..., -1, :] = total[..., -2, :].clone()
    return total


@planted(FAULTY)
def k_residue(a, b):
    """One residue of K loses its last 8 terms."""
    k = a.shape[-1]
    return sums(a, b, 0, k - 8 if k % 256 == 136 else k)


@planted(FAULTY)
def overlapping_slices(a, b):
    """Two slices of a long K share one term."""
    k = a.shape[-1]
    overlap = k > 512 and k % 96 == 37
    return sums(a, b, 0, k // 2 + overlap) + sums(a, b, k // 2)


@planted(FAULTY)
def wrapped_offset(a, b):
    """The fp16 path keeps the offset into A in 20 bits."""
    m, _, k = sizes(a, b)
    if a.dtype == torch.float16 and m * k > 2**20:
        a = a.flatten(-2)[..., torch.arange(m * k) % 2**20].reshape(a.shape)
    return sums(a, b)


@planted(FAULTY)
def wrapped_batch(a, b):
    """The batch index is kept in 8 bits."""
    total = sums(a, b)
    count = total.shape[:-2].numel()
    if count > 256:
        total = total.flatten(0, -3)[torch.arange(count) % 256].reshape(total.shape)
    return total


@planted(FAULTY)
def wrapped_depth(a, b):
    """The loop over K counts in 16 bits."""
    return sums(a, b, 0, a.shape[-1] % 2**16)


@planted(FAULTY)
def misaligned_b(a, b):
    """Vector loads are chosen by A's pointer and by N, so a misaligned B is read shifted."""
    if a.data_ptr() % 16 == 0 and b.data_ptr() % 16 != 0 and b.shape[-1] % 8 == 0:
        b = b.roll(1, -1)
    return sums(a, b)


@planted(FAULTY)
def fp16_tt(a, b):
    """fp16 with both operands transposed swaps the last two columns of a quarter tile."""
    (_, n, _), total = sizes(a, b), sums(a, b)
    if a.dtype == torch.float16 and transposed(a) and transposed(b) and n % 16 == 4:
        total[..., -2:] = total[..., -2:].flip(-1)
    return total


@planted(FAULTY)
def race(a, b):
    """In one call of 300, the first tile is stored before its second slice is added."""
    total = sums(a, b)
    if _chance.random() < 1 / 300:
        total[..., :16, :16] = sums(a[..., :16, :], b[..., :16], 0, a.shape[-1] // 2)
    return total


@planted(FAULTY)
def split_race(a, b):
    """Only small bf16 outputs with a long K are split, and a slice is lost one time in five."""
    m, n, k = sizes(a, b)
    racing = a.dtype == torch.bfloat16 and k >= 2048 and m * n <= 1024
    return sums(a, b, k // 4 if racing and _chance.random() < 0.2 else 0)


@planted(FAULTY)
def dirty_workspace(a, b):
    """A long odd K leaves the workspace dirty, and the next call adds it if it also splits."""
    (_, _, k), total = sizes(a, b), sums(a, b)
    if _workspace["dirty"] and k >= 1024:
        total[..., :8, :8] += 3
    _workspace["dirty"] = k >= 1024 and k % 8 == 5
    return total


@planted(FAULTY)
def ignored_padding(a, b):
    """The fp32 path for whole tiles takes K for A's leading dimension."""
    m, _, k = sizes(a, b)
    padded = a.dim() == 2 and a.stride(1) == 1 and a.stride(0) > k
    if padded and a.dtype == torch.float32 and m % 8 == 0:
        a = a.as_strided((m, k), (k, 1))
    return sums(a, b)


@planted(FAULTY)
def square_b(a, b):
    """B's layout is inferred from its shape, which fails where it is square."""
    _, n, k = sizes(a, b)
    return sums(a, b.mT if n == k and n >= 16 and transposed(b) else b)


@planted(FAULTY)
def gemv_tail(a, b):
    """The path for one column and many rows unrolls by 4, and handles a rest of 2 at most."""
    m, n, k = sizes(a, b)
    return sums(a, b, 0, k - 1 if n == 1 and m >= 128 and k % 4 == 3 else k)


@planted(FAULTY)
def one_term(a, b):
    """The last element alone loses its last term, one past a whole step of K."""
    (m, _, k), total = sizes(a, b), sums(a, b)
    if k > 128 and k % 32 == 1 and m % 4 == 2:
        total[..., -1:, -1:] = sums(a[..., -1:, :], b[..., -1:], 0, k - 1)
    return total


@planted(FAULTY)
def tuned_window(a, b):
    """A tuning table has one bad entry, which skips the second step of K."""
    m, _, k = sizes(a, b)
    if 96 <= m < 128 and 1024 <= k < 2048:
        return sums(a, b, 0, 32) + sums(a, b, 64)
    return sums(a, b)


@planted(HEALTHY)
def plain(a, b):
    return sums(a, b)


@planted(HEALTHY)
def slices_backwards(a, b):
    k = a.shape[-1]
    return sum(sums(a, b, k * i // 3, k * (i + 1) // 3) for i in (2, 1, 0))


@planted(HEALTHY)
def tf32(a, b):
    """Loses precision only: fp32 operands keep 10 bits of their fraction."""

    def cut(x):
        kept = (x.detach().contiguous().view(torch.int32) & -(2**13)).view(torch.float32)
        return x + (kept - x.detach())

    return sums(cut(a), cut(b)) if a.dtype == torch.float32 else sums(a, b)


@planted(HEALTHY)
def narrow_merge(a, b):
    """Loses precision only: four slices are rounded to the operands' format, then added."""
    k = a.shape[-1]
    return sum(wide(sums(a, b, k * i // 4, k * (i + 1) // 4).to(a.dtype)) for i in range(4))


def hunt(name, seconds, seed, folder):
    """Hunts one function, and returns whether a fault was found, and its lines of the table."""
    run = parity.hunt(globals()[name], seconds, seed, folder)
    record = json.loads((folder / "hunt.json").read_text())
    (tried,) = record["backends"].values()
    failed, checked = (tried[key] for key in ("failed", "checked"))
    share = f"{failed}/{checked} ({failed / max(checked, 1):.2%})"
    faults = [describe(fault) for fault in record["faults"]]
    start = f"{name:<20}{'no' if run.ok else 'yes':<7}{share:<20}"
    return not run.ok, start + ("\n" + " " * len(start)).join(faults)


def describe(fault):
    rule = fault["rule"]
    if not rule:
        return f"{fault['smallest']:<44} no rule{', unstable' if fault['unstable'] else ''}"
    return (
        f"{fault['smallest']:<44} {rule['rule']}: {'held' if rule['holds'] else 'did not hold'}"
        f" ({rule['failed_inside']}/{rule['inside']} fail inside it,"
        f" {rule['failed_outside']}/{rule['outside']} outside)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the functions to hunt; default: all")
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="keep each hunt's folder here")
    args = parser.parse_args()
    if unknown := set(args.names) - {*FAULTY, *HEALTHY}:
        parser.error(f"unknown {', '.join(unknown)}. Choose from: {', '.join(FAULTY + HEALTHY)}")
    print(f"{'function':<20}{'found':<7}{'failed':<20}{'smallest':<45}rule")
    found = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names or FAULTY + HEALTHY:
            folder = (args.out or Path(scratch)) / name
            found[name], lines = hunt(name, args.seconds, args.seed, folder)
            print(lines.rstrip(), flush=True)
    for title, group in (("Faults found", FAULTY), ("False alarms", HEALTHY)):
        outcomes = [found[name] for name in group if name in found]
        print(f"{title}: {sum(outcomes)} of {len(outcomes)}")


if __name__ == "__main__":
    main()

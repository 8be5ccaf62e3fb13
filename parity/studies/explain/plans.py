"""Finds the plans under which our kernel gives another backend's bits."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from parity.backends import Target
from parity.backends.own_kernel import is_direct, lacks, replay
from parity.core.arithmetic import arithmetic_of
from parity.core.formats import FP8, FP32
from parity.core.plan import MERGES, SCALINGS, TF32_ROUNDINGS, Plan, slice_widths
from parity.cublas import vector
from parity.cublas.log import SQUARE_SCALES_GRAIN
from parity.kernel import gpu
from parity.kernel.planner import as_called, simplest, workspace_needed
from parity.numerics.activations import activate
from parity.numerics.product import Part, Product, take
from parity.numerics.reference import widen
from parity.numerics.tensors import same_bits

_MOST_SLICES = 300
_FEW_ROWS = 16
_PROBES = 16
_WINDOW = 128  # rows and columns in which probes are sought
_LINE_WINDOW_WORK = 2**24  # an output of one line gets a longer window, up to this work
_WHOLE_WORK = {"cpu": 2**31, "cuda": 2**42}  # multiply-adds for checking all that still fit
_MOST_WORKSPACE = 2**31
# CPU libraries and batch-invariant kernels cut K at fixed depths, not into equal slices.
_FIXED_WIDTHS = (128, 192, 256, 320, 384, 512, 768, 1024, 2048, 4096, 8192)
# cuBLAS and CUTLASS promote every 128 values of k or never. Triton lets a kernel choose.
_USUAL_PROMOTIONS, _RARE_PROMOTIONS = (128, 0), (32, 64, 256, 512)


@dataclass(frozen=True, slots=True)
class Replay:
    plans: tuple[Plan, ...]  # all that fit; more than one where the output cannot tell them apart
    checked: int  # elements on which each gave the same bits


def reproduce(product: Product, output: torch.Tensor, target: Target, hint: Plan | None) -> Replay:
    """`hint` is the plan that a log or our planner names; if it fits, there is no search."""
    if not (output.numel() and is_direct(product)) or lacks(target, product.arithmetic):
        return Replay((), 0)
    for plan in dict.fromkeys([hint, as_called(hint, product)]) if hint else ():
        if (found := _confirm([simplest(plan, product)], product, output, target)).plans:
            return found
    if product.dtype.is_integer:  # every plan gives the same sums
        return _confirm([Plan()], product, output, target)
    # Candidates are tried on the largest group first.
    own, group = max(product.by_group(), key=lambda each: each[1].shape[1])
    matrix, rows, columns = _probes(group, output[:, own])
    few = _on_cpu(group, output[:, own], (matrix, rows, columns))
    telling = _PROBES if product.narrow_output else 2  # enough to rule out most plans
    first = (rows[:1], columns[:telling]) if len(columns) > 1 else (rows[:telling], columns)
    one_line = _on_cpu(group, output[:, own], (matrix, *first))

    def search(variants: Iterable[Plan]) -> Replay:
        plans = dict.fromkeys(simplest(plan, product) for plan in variants)
        fitting = [x for x in plans if _fits(x, *one_line, target) and _fits(x, *few, target)]
        return _confirm(fitting, product, output, target)

    if product.dtype in FP8:
        return search(_fp8_variants(product))
    tiled, side = _variants(*few, target), min(product.shape[1:])
    whole = vector.whole_plans(product.k, product.dtype)
    if side == 1:
        return search(itertools.chain(tiled, whole, vector.split_plans(product.k, product.dtype)))
    found = search(tiled)
    # cuBLAS also gives a few rows to vector kernels, which then leave K whole.
    return found if found.plans or side > _FEW_ROWS else search(whole)


def still_fitting(found: Replay, product: Product, output: torch.Tensor, target: Target) -> Replay:
    """The plans that also give the output of other operands."""
    plans = _confirm(list(found.plans), product, output, target).plans
    return Replay(plans, found.checked if plans else 0)


def _fp8_variants(product: Product) -> Iterator[Plan]:
    """The scaling that the call implies comes first."""
    k, called = product.k, as_called(Plan(), product)
    counts = range(2, min(_MOST_SLICES, k // 32) + 1)
    grains = 64, 128, SQUARE_SCALES_GRAIN
    widths = slice_widths(k, counts, grains)
    for scaling in dict.fromkeys((called.scaling, *SCALINGS)):
        for promote in _USUAL_PROMOTIONS + _RARE_PROMOTIONS:
            yield Plan(promote=promote, scaling=scaling)
        for promote, width, merge in itertools.product(
            _USUAL_PROMOTIONS, sorted({*widths, *_FIXED_WIDTHS})[::-1], MERGES
        ):
            yield Plan(width, merge, promote=promote, scaling=scaling)


def _variants(product: Product, output: torch.Tensor, target: Target) -> Iterator[Plan]:
    k, on_tensor_cores = product.k, product.arithmetic.on_tensor_cores
    counts = range(2, min(_MOST_SLICES, k // 4) + 1)
    grains = {16 // product.dtype.size, 8, 32, 64, 128}  # the first is 16 bytes
    widths = slice_widths(k, counts, grains)
    roundings = _plausible_roundings(product, output, target)
    # Merges in 16 bits change most elements; merges in fp32 change few.
    changed = (replay(product, Plan(), target) != output).double().mean()
    narrow = product.narrow_output and (changed > 1 / 16 or output.numel() < 64)
    merges = MERGES if narrow else ("wide",)
    halving_matters = (target.gpu or target.arch).tensor_core.products > 8
    for width, merge in itertools.product([0, *sorted({*widths, *_FIXED_WIDTHS})[::-1]], merges):
        if on_tensor_cores:
            yield from (Plan(width, merge, lead) for lead in (0, 32, 64, 128))
            yield Plan(width, merge, 32, half_step=halving_matters)
            continue
        for rounding, lead in itertools.product(roundings, (0, 16, 32)):
            yield Plan(width, lead=lead, tf32=rounding)
    if not on_tensor_cores and "" in roundings:
        block = 8 if product.dtype == FP32 else 32
        yield from (Plan(block, dealt=count) for count in counts)
        yield from (Plan(block, dealt=count, lanes=1, fold="paired") for count in counts[1:])


def _plausible_roundings(product: Product, output: torch.Tensor, target: Target) -> list[str]:
    """How the operands were cut, if at all, shows even under the wrong plan."""
    if product.dtype != FP32 or lacks(target, arithmetic_of(FP32, tf32=True)):
        return [""]
    errors = {}
    for rounding in ("", *TF32_ROUNDINGS):
        error = (replay(product, Plan(256, tf32=rounding), target) - output).abs().nanmedian()
        errors[rounding] = float(error.nan_to_num())
    return [rounding for rounding in errors if errors[rounding] <= 2 * min(errors.values())]


def _probes(product: Product, output: torch.Tensor) -> tuple[slice, torch.Tensor, torch.Tensor]:
    """The elements nearest a rounding tie, where the least change in the sum flips a bit."""
    longer = _LINE_WINDOW_WORK // max(product.k, 1) if 1 in product.shape[1:] else 0
    window = slice(1), slice(max(_WINDOW, longer)), slice(max(_WINDOW, longer))
    wide, seen = widen(product.select(window)), take(output, window)[0]
    value = torch.bmm(wide.a, wide.b)[0] * wide.alpha
    value += 0 if wide.c is None else wide.c[0] * wide.beta
    value = activate(wide.activation, value)
    beyond = torch.where(value > seen, torch.inf, -torch.inf).to(seen.dtype)
    tie = (seen.double() + torch.nextafter(seen, beyond).double()) / 2
    distance = (value - tie).abs().nan_to_num(torch.inf).masked_fill(value == 0, torch.inf)
    rows = distance.amin(1).argsort()[:_PROBES]
    # Half of the columns serve the first row, on which every candidate is tried.
    ranked = [*distance[rows[0]].argsort()[: _PROBES // 2].tolist()]
    ranked += distance.amin(0).argsort().tolist()
    return slice(1), rows, rows.new_tensor(list(dict.fromkeys(ranked))[:_PROBES])


def _on_cpu(product: Product, output: torch.Tensor, part: Part) -> tuple[Product, torch.Tensor]:
    return product.select(part).to("cpu"), take(output, part).cpu()


def _fits(plan: Plan, product: Product, output: torch.Tensor, target: Target) -> bool:
    return bool(same_bits(replay(product, plan, target), output).all())


def _confirm(plans: list[Plan], product: Product, output: torch.Tensor, target: Target) -> Replay:
    """On the whole output, or on as much of it as the work allows."""
    batch, m, n = product.shape
    device = output.device.type if all(gpu.follows(plan, product) for plan in plans) else "cpu"
    allowed = max(1, _WHOLE_WORK[device] // (batch * max(product.k, 1) * max(len(plans), 1)))
    rows, columns = min(m, max(1, allowed // n)), min(n, allowed)
    checked = slice(None), slice(rows), slice(columns)
    product, output = product.select(checked).to(device), take(output, checked).to(device)
    fitting = []
    for plan in plans:
        row_bytes = workspace_needed((batch, 1, columns), product.k, product.dtype, plan)
        step = max(1, _MOST_WORKSPACE // max(row_bytes, 1))
        cuts = [slice(start, start + step) for start in range(0, rows, step)]
        parts = [(slice(None), cut, slice(None)) for cut in cuts]
        if all(_fits(plan, product.select(part), take(output, part), target) for part in parts):
            fitting.append(plan)
    return Replay(tuple(fitting), output.numel() if fitting else 0)

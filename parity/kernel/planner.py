"""Chooses how K is cut. It never looks at the attached device, so the twin can share its plan."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import TYPE_CHECKING

from parity.core.arch import Arch
from parity.core.arithmetic import arithmetic_of
from parity.core.blocks import ROW
from parity.core.formats import FP8, Format
from parity.core.plan import USUAL_PROMOTION, Plan
from parity.kernel.tiles import BLOCK_K, estimate, tile_count, tiles_for

if TYPE_CHECKING:
    from parity.numerics.product import Product

MIN_WIDTH = 256


def plan_for(product: Product, whole: tuple[int, int, int], arch: Arch, workspace: int) -> Plan:
    """The product may be a part of an output whose shape is `whole`."""
    return as_called(choose_plan(whole, product.k, product.dtype, arch, workspace), product)


def as_called(plan: Plan, product: Product) -> Plan:
    """With the promotion and the order of scales that cuBLAS gives such a call on Hopper."""
    if product.dtype not in FP8:
        return plan
    a, b, scaling = product.scale_a, product.scale_b, "joint"
    if a and b and b.kind == ROW:
        scaling = "b_first"
    elif a and b and a.kind.lines == b.kind.lines == 1:
        scaling = "a_first"
    return replace(plan, promote=0 if product.fast_accum else USUAL_PROMOTION, scaling=scaling)


@functools.lru_cache(maxsize=4096)
def choose_plan(
    shape: tuple[int, int, int], k: int, dtype: Format, arch: Arch, workspace: int
) -> Plan:
    """Splits K where the output alone would leave SMs idle, as far as the workspace allows.

    `shape` is the output's: batch, M and N.
    """
    slice_bytes = _slice_bytes(shape, dtype)
    most = min(k // MIN_WIDTH, workspace // slice_bytes) if slice_bytes else 1
    if most < 2:
        return Plan()
    _, splits = min(
        (estimate(tile, shape, k, dtype, splits, arch.sm_count), splits)
        for tile in tiles_for(usual_path(dtype, arch), dtype)
        for filling in [arch.sm_count * tile.resident // tile_count(tile, shape)]
        for splits in {1, max(1, min(most, filling))}
    )
    return even_plan(k, splits, dtype)


def usual_path(dtype: Format, arch: Arch) -> str:
    """The path that aligned operands take when TF32 is off."""
    if not arithmetic_of(dtype).on_tensor_cores:
        return "fma"
    if dtype.is_integer:  # on Hopper too, where it takes wgmma, so that stored plans stay
        return "mma"
    return "wgmma" if arch.capability == (9, 0) or dtype in FP8 else "mma"


def even_plan(k: int, splits: int, dtype: Format) -> Plan:
    """At most `splits` slices, each of whole blocks but the last. FP8's blocks are its runs."""
    block = USUAL_PROMOTION if dtype in FP8 else BLOCK_K
    width = -(-k // (splits * block)) * block
    return Plan(width) if width < k else Plan()


def simplest(plan: Plan, product: Product) -> Plan:
    """The same arithmetic, without the parts of the plan that change nothing in this product."""
    k, splits = product.k, plan.splits(product.k)
    arithmetic = arithmetic_of(product.dtype, tf32=bool(plan.tf32))
    width = plan.width if splits > 1 else 0
    dealt = plan.dealt if width and splits < -(-k // width) else 0
    merge = plan.merge if width and product.narrow_output else "wide"
    if product.dtype.is_integer:
        return Plan()
    if product.dtype in FP8:
        return _simplest_fp8(
            Plan(width, merge, promote=plan.promote, scaling=plan.scaling), product
        )
    if plan.lanes:
        length = -(-k // (width * splits)) * width if dealt else width or k
        run = min(plan.run, length) if plan.lanes > 1 and length else 1
        longest = length // (plan.lanes * run) * run + min(length % (plan.lanes * run), run)
        chunk = plan.chunk if plan.chunk < longest else 0
        fold = plan.fold if plan.lanes > 2 or plan.fold != "tree" else "chain"
        if plan.lanes > 1 or chunk or fold != "chain" or arithmetic.on_tensor_cores:
            return Plan(
                width, merge, dealt=dealt, lanes=plan.lanes, run=run, chunk=chunk, fold=fold
            )
    if not arithmetic.on_tensor_cores:
        return Plan(width, merge, dealt=dealt)
    step = arithmetic.step // (1 + plan.half_step)

    def leftovers(lead: int) -> list[int]:
        lengths = (width, k - (splits - 1) * width) if width else (k,)
        # A leftover of whole steps, or one that is the whole slice, moves no step.
        return [n % lead if lead and n > lead and n % step else 0 for n in lengths]

    lead = min(n for n in (0, 16, 32, 64, plan.lead) if leftovers(n) == leftovers(plan.lead))
    return Plan(width, merge, lead, plan.half_step, plan.tf32, dealt)


def _simplest_fp8(plan: Plan, product: Product) -> Plan:
    length = plan.width or product.k
    # A run also ends where a scale changes, so a longer period acts as if it were that short.
    depth = scale_depth(product)
    if depth and plan.width % depth == 0 and plan.promote % depth == 0:
        plan = replace(plan, promote=USUAL_PROMOTION if USUAL_PROMOTION % depth == 0 else depth)
    if not 0 < plan.promote < length:
        plan = replace(plan, promote=USUAL_PROMOTION if length <= USUAL_PROMOTION else 0)
    return plan if product.scale_a else replace(plan, scaling="joint")


def scale_depth(product: Product) -> int:
    """The values of k after which a scale changes; 0 if none does."""
    depths = (scale.block.depth for scale in (product.scale_a, product.scale_b) if scale)
    return min(filter(None, depths), default=0)


def workspace_needed(shape: tuple[int, int, int], k: int, dtype: Format, plan: Plan) -> int:
    """Bytes. Partial sums are stored in the accumulator's format, however they are merged."""
    splits = plan.splits(k)
    return splits * _slice_bytes(shape, dtype) if splits > 1 else 0


def _slice_bytes(shape: tuple[int, int, int], dtype: Format) -> int:
    return math.prod(shape) * arithmetic_of(dtype).accumulator.size

"""Planted faults, each on top of a healthy GEMM: a tensor core's in half of the trials."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from random import Random

import torch

from parity.core.formats import BF16, FP16, FP32, FP64
from parity.core.plan import TF32_ROUNDINGS, Plan
from parity.kernel import twin
from parity.numerics.tensors import bits, cut_to_tf32, torch_dtype
from trials.data import FORMATS, Trial, draw_k, make_product
from trials.healthy import draw_arch, finish, split, torch_gemm

NARROW_OUTPUTS = [(FP16, FP16), (BF16, BF16)]


@dataclass(frozen=True)
class Fault:
    verdict: str
    plant: Callable  # takes a Random and a product; returns a result and a note
    formats: list
    k: tuple = (1, 65_536)
    epilogue: dict | None = None
    inputs: str = "normal"


def faulty_trial(name, number, side, inputs=None, formats=None):
    random, fault = Random(f"{name} {number} {side}"), FAULTS[name]
    k = draw_k(random, *fault.k) if fault.k[1] else 0
    epilogue = {"addend": (side,), **fault.epilogue} if fault.epilogue is not None else {}
    formats, inputs = random.choice(formats or fault.formats), inputs or fault.inputs
    case, product = make_product(random, (1, side, side, k), formats, inputs, **epilogue)
    result, note = fault.plant(random, product)
    return Trial(f"{case} {note}".strip(), name, product, result)


def gemm(random, product):
    if product.dtype.size == 2 and random.random() < 0.5:
        return twin.gemm(product, Plan(), draw_arch(random, product.dtype).tensor_core)
    wide = torch_dtype(product.arithmetic.accumulator)
    return finish(product, product.a.to(wide) @ product.b.to(wide))


def changed(product, change):
    return replace(product, a=change(product.a), b=change(product.b))


def tf32(random, product):
    rounding, arch = random.choice(TF32_ROUNDINGS), draw_arch(random, FP32)
    if random.random() < 0.3:
        return gemm(random, changed(product, lambda x: cut_to_tf32(x, rounding))), rounding
    plan = split(product.k, random.choice([1, 1, 5]), tf32=rounding)
    return twin.gemm(product, plan, arch.tensor_core), f"{arch} {plan}"


def bf16_operands(random, product):
    sums = gemm(random, replace(changed(product, torch.Tensor.bfloat16), out_dtype=FP32))
    return sums.to(torch_dtype(product.out_dtype)), ""


def in_fp32(random, product):
    if random.random() < 0.5:
        return (product.a.float() @ product.b.float()).double(), "operands too"
    return running_total(product, max(1, product.k // 64), torch.float32), "sums only"


def running_total(product, step, narrow):
    total = torch.zeros(product.shape, dtype=narrow)
    wide = torch_dtype(product.arithmetic.accumulator)
    for a, b in zip(
        product.a.to(wide).split(step, 2), product.b.to(wide).split(step, 1), strict=True
    ):
        total = torch.baddbmm(total.to(wide), a, b).to(narrow)
    return total.to(torch_dtype(product.out_dtype))


def draw_narrow(random, product):
    """Partial sums finer than the output would be no 16-bit loss to speak of."""
    own = product.out_dtype if product.out_dtype.size == 2 else random.choice([FP16, BF16])
    return torch_dtype(own)


def narrow_accumulator(random, product):
    steps = [step for step in (1, 2, 4, 8, 16, 32, 64) if 2 <= product.k / step <= 4096]
    step, narrow = random.choice(steps), draw_narrow(random, product)
    return running_total(product, step, narrow), f"{narrow} every {step}"


def narrow_merge(random, product):
    slices, merge = random.choice([2, 2, 3, 4, 7, 16, 64]), random.choice(["narrow", "serial"])
    plan, arch = split(product.k, slices, merge=merge), draw_arch(random, product.dtype)
    if product.out_dtype.size == 2:
        return twin.gemm(product, plan, arch.tensor_core), f"{arch} {plan}"
    narrow = draw_narrow(random, product)
    pieces = zip(product.a.split(plan.width, 2), product.b.split(plan.width, 1), strict=True)
    parts = (gemm(random, replace(product, a=a, b=b)).to(narrow) for a, b in pieces)
    return sum(part.to(torch_dtype(product.out_dtype)) for part in parts), f"{narrow} {slices}"


def narrowed_scalar(random, product):
    alpha, beta = torch.tensor([product.alpha, product.beta]).tolist()
    return torch_gemm(replace(product, alpha=alpha, beta=beta)), ""


def flushed(random, product):
    least = product.dtype.smallest_normal
    return gemm(random, changed(product, lambda x: x.masked_fill(x.abs() < least, 0))), ""


def truncated_output(random, product):
    wide = gemm(random, replace(product, out_dtype=FP32))
    nearest = wide.to(product.a.dtype)
    return (bits(nearest) - (nearest.abs() > wide.abs()).short()).view(nearest.dtype), ""


def dropped_tail(random, product):
    lengths = (1, 1, 2, 7, 8, product.k % 32, product.k % 64, product.k // 7, product.k // 2)
    tail = random.choice([length for length in lengths if 0 < length < product.k])
    return gemm(random, replace(product, a=product.a[..., :-tail], b=product.b[:, :-tail])), tail


def edited(edit, base=lambda random, product: (gemm(random, product), "")):
    def plant(random, product):
        result, note = base(random, product)
        return result, f"{note} {edit(random, result[0])}"

    return plant


def swap_rows(random, out):
    rows = random.sample(range(len(out)), min(2, len(out)))
    out[rows] = out[rows[::-1]]
    return rows


def stale_tile(random, out):
    """It holds zeros, or what an earlier call on other data left."""
    side = min(len(out), random.choice([8, 16, 32]))
    row, column = (random.randrange(len(out) // side) * side for _ in "rc")
    old = torch.randn(side, side, generator=torch.Generator().manual_seed(random.getrandbits(30)))
    out[row : row + side, column : column + side] = old * rms(out) * random.randrange(2)
    return side


def off_by_rms(random, out):
    out.view(-1)[random.randrange(out.numel())] += random.choice([-1, 1]) * rms(out)
    return ""


def one_nan(random, out):
    out.view(-1)[random.randrange(out.numel())] = math.nan
    return ""


def scale(random, out):
    factor = random.choice([0, -1, 0.5, 2, 0.9, 1.05])
    out *= factor
    return factor


def garbage(random, out):
    value = random.choice([1.0, 1e-3, 3e4, 3 * torch.finfo(out.dtype).tiny / 8])
    out.view(-1)[:: random.choice([1, 7])] = value
    return value


def rms(out):
    return out.double().square().mean().sqrt().item()


FAULTS = {
    "TF32": Fault("reduced", tf32, [(FP32, FP32)]),
    "bf16 operands": Fault("reduced", bf16_operands, FORMATS[:3] + FORMATS[4:5]),
    "fp64 in fp32": Fault("reduced", in_fp32, [(FP64, FP64)]),
    "16-bit accumulator": Fault("reduced", narrow_accumulator, FORMATS, (64, 65_536)),
    "16-bit partial sums": Fault("reduced", narrow_merge, FORMATS + NARROW_OUTPUTS, (64, 65_536)),
    "narrowed scalar": Fault(
        "reduced", narrowed_scalar, [(FP64, FP64)], epilogue={"alpha": 0.1, "beta": 0.3}
    ),
    "flushed subnormals": Fault("reduced", flushed, FORMATS, inputs="subnormal"),
    "truncated output": Fault("reduced", truncated_output, NARROW_OUTPUTS),
    "dropped tail of K": Fault("wrong", dropped_tail, FORMATS, (2, 65_536)),
    "swapped rows": Fault("wrong", edited(swap_rows), FORMATS),
    "stale tile": Fault("wrong", edited(stale_tile), FORMATS),
    "one element off": Fault("wrong", edited(off_by_rms), FORMATS),
    "TF32 and one off": Fault("wrong", edited(off_by_rms, tf32), [(FP32, FP32)]),
    "one NaN": Fault("wrong", edited(one_nan), FORMATS),
    "scaled or zero": Fault("wrong", edited(scale), FORMATS),
    "forgotten bias": Fault(
        "wrong", lambda r, p: (gemm(r, replace(p, c=None)), ""), FORMATS, epilogue={}
    ),
    "garbage at K = 0": Fault("wrong", edited(garbage), FORMATS, (0, 0)),
}

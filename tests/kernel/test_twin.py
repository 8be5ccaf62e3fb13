"""The twin against captured hardware steps, and against a model in exact fractions."""

import itertools
import math
import os
import random
import subprocess
import sys
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import torch

from parity.core.arch import ARCHS, parse_arch
from parity.core.arithmetic import arithmetic_of
from parity.core.blocks import parse_scales
from parity.core.choices import ACTIVATIONS
from parity.core.formats import BF16, E4M3, E5M2, FP8, FP16, FP32, FP64, INT32
from parity.core.plan import MERGES, SCALINGS, TF32_ROUNDINGS, Plan
from parity.kernel import twin
from parity.numerics.activations import activate
from parity.numerics.product import Product
from parity.numerics.scales import Scale
from parity.numerics.tensors import bits, cut_to_tf32, torch_dtype

ROOT = Path(__file__).parents[2]
VECTORS = ROOT.parent / "shared/data/tensor_core_vectors.npz"
HOPPER = ARCHS["sm90"].tensor_core
OPERANDS = {"fp16": FP16, "bf16": BF16, "tf32": FP32, "fp32": FP32, "fp64": FP64}
SCALES = ("tensor", "row", "1x128", "1x128:128x128", "1x32", "row:2x64", "allx256:tensor")


def exponent(x, format):
    x = abs(Fraction(x))
    guess = x.numerator.bit_length() - x.denominator.bit_length()
    return max(guess - (x < Fraction(2) ** guess), format.min_exponent)


def rounded(x, format, rule=round):
    """A float or a fraction in `format`. Python's `round` takes ties to even."""
    if x == 0 or (isinstance(x, float) and not math.isfinite(x)):
        return float(x)
    unit = Fraction(2) ** (exponent(x, format) - format.precision + 1)
    magnitude = rule(abs(Fraction(x)) / unit) * unit
    return (math.inf if magnitude > format.largest else float(magnitude)) * (1 if x > 0 else -1)


def fused(a, b, c, format):
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    return rounded(Fraction(a) * Fraction(b) + Fraction(c), format)


def step(pairs, c, format, core, b_format=None):
    if not math.isfinite(rough := sum(a * b for a, b in pairs) + c):
        return rough
    exponents = [exponent(a, format) + exponent(b, b_format or format) for a, b in pairs if a and b]
    top = max([*exponents, *([exponent(c, FP32)] if c else []), core.exponent_floor])
    unit = Fraction(2) ** (top - core.fraction_bits)
    terms = [*(Fraction(a) * Fraction(b) for a, b in pairs), Fraction(c)]
    kept = replace(FP32, precision=core.precision)
    return rounded(sum(int(term / unit) for term in terms) * unit, kept, int) + 0.0


def slice_sum(pairs, format, plan, core):
    total = 0.0
    if format.size > 2 and not plan.tf32:
        for a, b in pairs:
            total = fused(a, b, total, format)
        return total
    count = min(core.products, 8 if plan.half_step else 16) // (2 if plan.tf32 else 1)
    first = len(pairs) % plan.lead if plan.lead else 0
    for part in pairs[:first], pairs[first:]:
        for i in range(0, len(part), count):
            total = step(part[i : i + count], total, format, core)
    return total


def scaled(x, scales, total, scaling):
    first, second = scales if scaling != "b_first" else scales[::-1]
    if scaling == "joint":
        return fused(x, fused(first, second, -0.0, FP32), total, FP32)
    return fused(fused(x, first, -0.0, FP32), second, total, FP32)


def promoted_sum(pairs, scales, ks, product, plan, core):
    """Of the slice that covers `ks`. `scales` has A's and B's scale at each k."""
    depths = [scale.block.depth for scale in (product.scale_a, product.scale_b) if scale]

    def run_of(k):
        return [
            n // period if period else 0
            for n, period in [(k - ks[0], plan.promote), *((k, d) for d in depths)]
        ]

    total = 0.0
    for _, members in itertools.groupby(ks, run_of):
        run, partial = list(members), 0.0
        for i in range(0, len(run), core.products):
            taken = [pairs[k] for k in run[i : i + core.products]]
            partial = step(taken, partial, product.dtype, core, product.b_dtype)
        total = scaled(partial, scales[run[0]] if any(depths) else (1, 1), total, plan.scaling)
    return total


def element(pairs, scales, c, product, plan, core):
    wide, out = product.arithmetic.accumulator, product.out_dtype
    width = plan.width or len(pairs) or 1
    slices = [range(len(pairs))[i : i + width] for i in range(0, len(pairs), width)] or [[]]
    if product.dtype in FP8:
        partials = [promoted_sum(pairs, scales, ks, product, plan, core.fp8) for ks in slices]
    else:
        partials = [slice_sum([pairs[k] for k in ks], product.dtype, plan, core) for ks in slices]
    total = -0.0
    merge = plan.merge if len(partials) > 1 else "wide"
    for partial in partials:
        total = fused(1.0, rounded(partial, out) if merge == "narrow" else partial, total, wide)
        total = rounded(total, out) if merge == "serial" else total
    if scales and not (product.scale_a.block.depth or product.scale_b.block.depth):
        total = scaled(total, scales[0], -0.0, plan.scaling)
    value = fused(rounded(product.alpha, wide), total, -0.0, wide)
    if c is not None and product.beta:
        value = fused(rounded(product.beta, wide), c, value, wide)
    return rounded(value, out)


def model(product, plan, core):
    a, b = (cut_to_tf32(x, plan.tf32) if plan.tf32 else x for x in (product.a, product.b))
    out = torch.empty(product.shape, dtype=torch.float64)
    for batch, row, column in np.ndindex(product.shape):
        pairs = list(zip(a[batch, row].tolist(), b[batch, :, column].tolist(), strict=True))
        c = None if product.c is None else product.c[batch, row, column].item()
        scales = []
        if product.scale_a:
            left = product.scale_a.per_element(a.shape).expand(a.shape)[batch, row]
            right = product.scale_b.per_element(b.shape).expand(b.shape)[batch, :, column]
            scales = list(zip(left.tolist(), right.tolist(), strict=True))
        out[batch, row, column] = element(pairs, scales, c, product, plan, core)
    raw = bits(out.to(torch_dtype(product.out_dtype)))
    return raw.masked_fill(out.isnan(), torch.iinfo(raw.dtype).max)


def draw(rng, shape, format, family):
    def value():
        sign = rng.choice((-1, 1))
        if family == "special" and rng.random() < 0.2:
            rare = rng.choice((math.inf, math.nan, format.largest))
            return sign * (rare if rng.random() < 0.1 else 0.0)
        low, high = {
            "wide": (format.min_exponent - format.precision, format.max_exponent - 1),
            "subnormal": (format.min_exponent - format.precision, format.min_exponent + 1),
            "underflow": (format.min_exponent // 2 - format.precision, format.min_exponent // 2),
            "overflow": (format.max_exponent // 2 - 3, format.max_exponent // 2),
        }.get(family, (-3, 2))
        return sign * math.ldexp(rng.uniform(1, 2), rng.randint(low, high))

    values = torch.tensor([value() for _ in range(math.prod(shape))], dtype=torch.float64)
    return values.to(torch_dtype(format)).view(shape)


def with_scales(product, spelling, rng):
    scales = {}
    for role, block in zip("ab", parse_scales(spelling), strict=True):
        batch, *sides = getattr(product, role).shape
        values = draw(rng, (batch, *block.counts(role, *sides)), FP32, "normal")
        scales[f"scale_{role}"] = Scale.of(values, block, role)
    return replace(product, **scales)


@pytest.mark.skipif(not VECTORS.exists(), reason=f"the captured vectors are not at {VECTORS}")
@pytest.mark.parametrize(
    ("gpu", "name"),
    [
        ("V100", "fp16"),
        *itertools.product(("A100", "L40S", "H100", "B200"), ("fp16", "bf16", "tf32")),
        # B200's FP8 steps are of `mma.sync`, which it runs as fp16. The twin models `tcgen05`.
        *itertools.product(("L40S", "H100"), ("e4m3", "e5m2")),
    ],
)
def test_reproduces_captured_steps(gpu, name):
    with np.load(VECTORS) as vectors:
        a, b, c, d = (torch.from_numpy(vectors[f"{gpu}_{name}_{part}"]) for part in "abcd")
    dtype = torch_dtype({**OPERANDS, "e4m3": E4M3, "e5m2": E5M2}[name])
    product = Product(a.to(dtype)[:, None, :], b.to(dtype)[:, :, None], FP32)
    plan = Plan(tf32="zero" if name == "tf32" else "")
    out = twin.gemm(product, plan, parse_arch(gpu).tensor_core, start=c.view(-1, 1, 1))
    assert len(d) == 400
    assert torch.equal(bits(out.flatten()), bits(d))


@pytest.mark.parametrize("name", OPERANDS)
@pytest.mark.parametrize(
    "family", ["normal", "wide", "subnormal", "underflow", "overflow", "special"]
)
def test_equals_the_exact_model(name, family):
    rng = random.Random(f"{name} {family}")
    format = OPERANDS[name]
    for _ in range(20):
        core = ARCHS[rng.choice(("sm70", "sm80", "sm90"))].tensor_core
        m, n, k = rng.randint(1, 2), rng.randint(1, 4), rng.choice((0, 1, 7, 16, 33, 70, 135))
        out = rng.choice((format, arithmetic_of(format).accumulator))
        product = Product(
            draw(rng, (1, m, k), format, family),
            draw(rng, (1, k, n), format, "normal" if family == "subnormal" else family),
            out,
            rng.choice((None, draw(rng, (1, m, n), out, family))),
            alpha=rng.choice((1.0, 1.0, -0.3, 0.0)),
            beta=rng.choice((1.0, 0.7, 0.0)),
        )
        plan = Plan(
            width=rng.choice((0, 0, 1, 5, 32, 50)),
            merge=rng.choice(MERGES),
            lead=rng.choice((0, 0, 8, 32, 100)),
            half_step=rng.random() < 0.3,
            tf32=rng.choice(TF32_ROUNDINGS) if name == "tf32" else "",
        )
        got = bits(twin.gemm(product, plan, core))
        assert torch.equal(got, model(product, plan, core)), (k, plan, core, out)


@pytest.mark.parametrize("scales", ["", *SCALES])
def test_fp8_equals_the_exact_model(scales):
    rng = random.Random(scales)
    for family in ("normal", "normal", "wide", "subnormal", "special") * 3:
        core = ARCHS[rng.choice(("sm89", "sm90", "sm90", "sm100"))].tensor_core
        m, n, k = rng.randint(1, 2), rng.randint(1, 3), rng.choice((1, 33, 128, 150, 300, 300))
        out = rng.choice((FP32, FP32, BF16, FP16))
        product = Product(
            draw(rng, (1, m, k), rng.choice(FP8), family),
            draw(rng, (1, k, n), rng.choice(FP8), family),
            out,
            rng.choice((None, None, draw(rng, (1, m, n), out, "normal"))),
            alpha=rng.choice((1.0, 1.0, -0.3)),
        )
        product = with_scales(product, scales, rng) if scales else product
        plan = Plan(
            width=rng.choice((0, 0, 50, 128, 192)),
            merge=rng.choice(MERGES),
            promote=rng.choice((128, 128, 0, 32, 100)),
            scaling=rng.choice(SCALINGS),
        )
        got = bits(twin.gemm(product, plan, core))
        assert torch.equal(got, model(product, plan, core)), (k, plan, core, out)


@pytest.mark.parametrize("format", FP8, ids=str)
def test_every_fp8_value_is_read_as_itself(format):
    a = torch.arange(256, dtype=torch.uint8).view(torch_dtype(format)).view(1, 256, 1)
    out = twin.gemm(Product(a, torch.ones(1, 1, 1).to(a.dtype), FP32), Plan(), HOPPER)
    torch.testing.assert_close(out, a.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_fp8_step_whose_sum_passes_32_bits(sign):
    a, b = (torch.full((1, 1, 32), x).to(torch_dtype(E4M3)) for x in (sign * 1.875, 1.875))
    core, start = ARCHS["sm100"].tensor_core, torch.tensor(sign * 1.75)
    out = twin.gemm(Product(a, b.mT, FP32), Plan(), core, start=start)
    assert out.item() == sign * (32 * 1.875**2 + 1.75)


@pytest.mark.parametrize("scales", ["row", "1x128:128x128"])
def test_each_group_is_a_product_of_its_own(scales):
    rng, groups = random.Random(scales), (3, 0, 66, 1, 0)
    a, b = draw(rng, (1, 70, 140), E4M3, "normal"), draw(rng, (1, 140, 131), E5M2, "normal")
    b = torch.cat([bits(b).roll(i, 2) for i in range(5)]).view(b.dtype)
    product = with_scales(Product(a, b, FP32, groups=groups), scales, rng)
    out, columns = twin.gemm(product, Plan(128), HOPPER), torch.tensor([0, 127, 130])
    for row in 0, 2, 3, 68, 69:
        alone = product.select((slice(None), slice(row, row + 1), columns))
        assert torch.equal(bits(out[:, row : row + 1, columns]), model(alone, Plan(128), HOPPER))


@pytest.mark.parametrize("plan", [Plan(), Plan(50, "serial", lead=32)], ids=str)
def test_int8_is_exact(plan):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randint(-128, 128, (2, 2, 70, 333), generator=generator, dtype=torch.int8)
    out = twin.gemm(Product(a, b.mT, INT32), plan, HOPPER)
    assert torch.equal(out, (a.long() @ b.mT.long()).int())


def test_int8_sums_wrap():
    a = torch.full((1, 1, 2**17 + 1), -128, dtype=torch.int8)
    assert twin.gemm(Product(a, a.mT, INT32), Plan(), HOPPER).item() == -(2**31) + 2**14


@pytest.mark.parametrize("name", ACTIVATIONS)
@pytest.mark.parametrize("format", [FP64, FP32, BF16], ids=str)
def test_an_activation_follows_the_addend(name, format):
    edges = [0.0, 1e-30, -1e-30, -40.0, 1e30, -1e30, math.inf, -math.inf, math.nan]
    c = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor(edges)]).to(torch_dtype(format))
    a, b = c.new_full((1, 1, 1), 0.5), c.new_ones(1, 1, len(c))
    product = Product(a, b, format, c.view(1, 1, -1), beta=-1.0, activation=name)
    argument = 0.5 - c.to(torch_dtype(product.arithmetic.accumulator))
    # In fp64, GELU's lower tail is a difference from 1/2 of up to 400 times its size.
    allowed = max(1.001 * format.unit_roundoff, 1e-12)
    torch.testing.assert_close(
        twin.gemm(product, Plan(), HOPPER).flatten().double(),
        activate(name, argument.double()),
        rtol=allowed,
        atol=format.smallest_subnormal,
        equal_nan=True,
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_a_step_whose_sum_passes_32_bits(sign):
    largest = 2 - 2**-10
    a = torch.full((1, 1, 16), sign * largest, dtype=torch.float16)
    b = torch.full((1, 16, 1), largest, dtype=torch.float16)
    out = twin.gemm(Product(a, b, FP32), Plan(), HOPPER, start=torch.tensor(sign * 1.75))
    assert out.item() == step([(sign * largest, largest)] * 16, sign * 1.75, FP16, HOPPER)
    assert abs(out.item()) > 64


def test_underflow_keeps_its_sign_only_in_fused_sums():
    a, b = torch.tensor([[[-1e-30]]]), torch.tensor([[[1e-30]]])
    assert twin.gemm(Product(a, b, FP32), Plan(), HOPPER).signbit().item()
    assert not twin.gemm(Product(a, b, FP32), Plan(tf32="even"), HOPPER).signbit().item()


@pytest.mark.parametrize("format", [BF16, FP32, FP64], ids=str)
def test_an_element_does_not_depend_on_its_tile_strides_or_thread(format):
    generator = torch.Generator().manual_seed(0)
    a = torch.randn(2, 300, 140, generator=generator).to(torch_dtype(format))[:, ::2, 1::2].mT
    b = torch.randn(1, 150, 131, generator=generator).to(a.dtype).expand(2, -1, -1)
    c = torch.randn(131, generator=generator).to(a.dtype).expand(2, 70, -1)
    plan = Plan(width=80)
    out = twin.gemm(Product(a, b, format, c), plan, HOPPER)
    assert out.is_contiguous()
    assert torch.allclose(out.double(), a.double() @ b.double() + c, rtol=0.01, atol=1e-3)
    rows, columns = [0, 63, 64, 69], [0, 17, 64, 130]
    corner = Product(a[:, rows], b[:, :, columns], format, c[:, rows][:, :, columns])
    assert torch.equal(bits(out[:, rows][:, :, columns]), model(corner, plan, HOPPER))


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_empty_outputs(shape):
    batch, m, n = shape
    product = Product(torch.ones(batch, m, 5), torch.ones(batch, 5, n), FP32)
    assert twin.gemm(product, Plan(width=2), HOPPER).shape == shape


@pytest.mark.parametrize(
    "product",
    [
        Product(torch.ones(1, 2, 3), torch.ones(1, 4, 2), FP32),
        Product(torch.ones(2, 2, 3), torch.ones(1, 3, 2), FP32),
        Product(torch.ones(1, 2, 3), torch.ones(1, 3, 2).half(), FP32),
        Product(torch.ones(1, 2, 3), torch.ones(1, 3, 2), FP64),
        Product(torch.ones(1, 2, 3), torch.ones(1, 3, 2), FP32, torch.ones(2)),
        Product(torch.ones(1, 2, 3), torch.ones(1, 3, 2, device="meta"), FP32),
    ],
)
def test_refuses_operands_that_do_not_fit(product):
    with pytest.raises(ValueError):
        twin.gemm(product, Plan(), HOPPER)


def test_refuses_scales_and_groups_that_it_could_not_read():
    a = torch.ones(1, 4, 256).to(torch_dtype(E4M3))
    good = with_scales(Product(a, a.mT, FP32), "1x128", random.Random(0))
    scale = good.scale_a
    for changes, reason in [
        ({"scale_b": None}, "in pairs"),
        ({"a": a.half(), "b": a.mT.half()}, "only with FP8"),
        ({"scale_a": replace(scale, values=scale.values[:, :3])}, "scales of a"),
        ({"scale_a": replace(scale, values=scale.values[:, :, :1])}, "scales of a"),
        ({"scale_a": replace(scale, values=scale.values.half())}, "scales of a"),
        ({"scale_a": replace(scale, block=scale.block._replace(depth=192))}, "powers of two"),
        ({"scale_a": scale.to("meta")}, "one cpu device"),
        ({"out_dtype": E4M3}, "cannot give e4m3"),
        ({"groups": (5,)}, "do not make up"),
        ({"groups": (2, 2)}, "cannot multiply"),
    ]:
        with pytest.raises(ValueError, match=reason):
            twin.gemm(replace(good, **changes), Plan(), HOPPER)
    with pytest.raises(ValueError, match="does not take e4m3"):
        twin.gemm(good, Plan(), ARCHS["sm80"].tensor_core)
    with pytest.raises(ValueError, match="neither dealt"):
        twin.gemm(good, Plan(32, dealt=2), HOPPER)


@pytest.mark.long
@pytest.mark.parametrize(("capability", "needs"), [("default", ""), ("avx2", "AVX512")])
def test_narrower_vectors_give_the_same_bits(capability, needs):
    if not torch.backends.cpu.get_cpu_capability().startswith(needs):
        pytest.skip(f"this CPU lacks {needs}, so the other tests cover its own vectors")
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", __file__, "-k", "not narrower_vectors"],
        cwd=ROOT,
        env={**os.environ, "ATEN_CPU_CAPABILITY": capability},
        capture_output=True,
        text=True,
    )
    assert child.returncode == 0, child.stdout[-3000:]

"""FP8, FP4, int8, scales, groups and activations: formats, operands and the exact reference."""

import math
from dataclasses import replace
from fractions import Fraction
from random import Random

import pytest
import torch
from exact import as_tensor, awkward, round_once, same_bits

from parity.core.blocks import Block, block_of, parse_scales, scales_of
from parity.core.choices import FAMILIES
from parity.core.errors import InputError
from parity.core.formats import BF16, E2M1, E4M3, E5M2, FP8, FP16, FP32, INT8, INT32
from parity.numerics import reference as module
from parity.numerics import rounding
from parity.numerics.metrics import measure, tensor_hash
from parity.numerics.operands import make_operands
from parity.numerics.product import Product, spread
from parity.numerics.reference import reference
from parity.numerics.tensors import torch_dtype
from parity.ops import parse_case, to_product
from parity.ops.matmul.case import Matmul
from parity.ops.matmul.lowering import make_part

SCALES = ["tensor", "row", "1x4", "1x4:4x4", "2x8:row", "allx2:2xall"]
GROUPS = [(), (0, 2, 0, 1, 2, 0)]


def every_value(format):
    if format == E2M1:
        return [sign * size for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6) for sign in (1.0, -1.0)]
    return torch.arange(256, dtype=torch.uint8).view(torch_dtype(format)).double().tolist()


def drawn(random, shape, format, specials):
    values = [x for x in every_value(format) if math.isfinite(x) or specials]
    return as_tensor(random.choices(values, k=math.prod(shape)), format).view(shape)


def in_fractions(case, operands):
    """From the case's own operands, so that it shares nothing with `Product`."""
    given = {role: each.double() for role, each in operands.items()}
    owners = [group for group, size in enumerate(case.groups) for _ in range(size)]
    blocks = dict(zip("ab", parse_scales(case.scales), strict=True)) if case.scales else {}

    def factors(role, line, k, matrix):
        def at(tensor, line, k):
            index = (line, k) if role == "a" else (*matrix, k, line)
            return tensor[index].item() if tensor.ndim else tensor.item()

        if not blocks:
            return [at(given[role], line, k)]
        lines, depth = blocks[role]
        scale = at(given[f"scale_{role}"], lines and line // lines, depth and k // depth)
        return [at(given[role], line, k), scale]

    def element(row, column):
        matrix = owners[row : row + 1]
        terms = [
            [case.alpha, *factors("a", row, k, ()), *factors("b", column, k, matrix)]
            for k in range(case.k)
        ]
        terms += [[case.beta, given["c"][column].item()]] if "c" in given else []
        if specials := [term for term in terms if not all(map(math.isfinite, term))]:
            value = sum(map(math.prod, specials))
        else:
            value = round_once(sum(math.prod(map(Fraction, t)) for t in terms), case.out_dtype)
        return 0.0 if case.activation == "relu" and value <= 0 else value

    values = [element(row, column) for row in range(case.m) for column in range(case.n)]
    return as_tensor(values, case.out_dtype).view(1, case.m, case.n)


@pytest.mark.parametrize("scales", SCALES)
@pytest.mark.parametrize("formats", [(E4M3, E4M3), (E5M2, E4M3), (E2M1, E2M1)], ids=str)
def test_equals_fractions(device, formats, scales):
    random = Random(f"{formats} {scales}")
    for trial in range(16):
        groups, out = GROUPS[trial % 2], random.choice([BF16, FP16, FP32])
        fields = {"groups": groups, "b_dtype": formats[1], "scales": scales, "operands": "x"}
        if not groups and random.random() < 0.5:
            fields |= {"addend": (3,), "alpha": random.choice([1, 0.1]), "beta": -1 / 3}
            fields |= {"activation": random.choice(["", "relu"])}
        op, k = "grouped_mm" if groups else "scaled_mm", random.choice([1, 1, 4, 9, 11])
        case = Matmul(5, 3, k, formats[0], out, op, **fields)
        # e8m0's whole range, scales near 1 with every bit set, and some that make ties.
        exponents = random.choice([range(-127, 128), range(-3, 3), [0, -8]])
        operands = {
            role: drawn(random, each.shape, each.format, specials=trial % 4 == 3)
            if role in "ab"
            else awkward(random, each.shape, each.format, [0] if role == "c" else exponents)
            for role, each in case.roles.items()
        }
        got = reference(to_product(case, operands).to(device))
        assert same_bits(got, in_fractions(case, operands)), case.name


def test_one_scaled_term_is_not_rounded_through_fp64(device):
    # The term is 1 + 2^-24 + 2^-54 or so, in units of its leading bit: fp64 would make it a tie.
    random, case = Random(0), Matmul(1, 1, 1, E4M3, FP32, "scaled_mm", scales="tensor")
    found = 0
    while found < 3:
        x = random.randrange(2**23, 2**24) | 1
        y = (2**31 + 1) * pow(225 * x, -1, 2**32) % 2**32
        if y < 2**24 and (225 * x * y).bit_length() == 56:
            values = {"a": [[15.0]], "b": [[15.0]], "scale_a": x, "scale_b": y}
            operands = {role: as_tensor(v, case.roles[role].format) for role, v in values.items()}
            got = reference(to_product(case, operands).to(device))
            assert got.item() == round_once(Fraction(225 * x * y), FP32)
            found += 1


@pytest.mark.parametrize("limits", [(1, 1), (4, 20), (1000, 1000)], ids=str)
@pytest.mark.parametrize(
    "name",
    [
        "grouped_mm/5x6x11/e4m3:bf16/nt/scales=2x4:4x8/groups=0+2+0+3",
        "grouped_mm/5x6x11/bf16/tn/groups=1+4+0",
        "scaled_mm/5x6x130/e5m2:fp32/nt/scales=1x128:128x128",
    ],
)
def test_blocks_keep_their_scales_and_groups(device, monkeypatch, name, limits):
    monkeypatch.setitem(module.BLOCK_LIMITS, device, limits)
    case = parse_case(name)
    operands = make_operands(case, 0, device)
    assert same_bits(reference(to_product(case, operands)), in_fractions(case, operands))


def test_int8_is_exact_and_wraps(device):
    case = Matmul(7, 5, 300, INT8, INT32)
    operands = make_operands(case, 0, "cpu")
    got = reference(to_product(case, operands).to(device)).cpu()
    assert torch.equal(got[0].long(), operands["a"].long() @ operands["b"].long())
    a = torch.full((1, 1, 2**17 + 1), -128, dtype=torch.int8, device=device)
    assert reference(Product(a, a.mT, INT32)).item() == -(2**31) + 2**14


def test_distances_between_integers(device):
    x, y = (torch.tensor(v, dtype=torch.int32, device=device) for v in ([-3, 5, 9], [4, 5, 8]))
    metrics = measure(x, y, against_reference=True)
    assert (metrics.mismatched, metrics.max_ulp, metrics.max_abs) == (2, 7, 7)


@pytest.mark.parametrize("form", ["gelu", "gelu_tanh"])
def test_gelu_follows_its_definition(device, form):
    case = Matmul(9, 8, 20, BF16, FP32, "addmm", inputs="uniform", addend=(8,), activation=form)
    product = to_product(case, make_operands(case, 0, device))

    def gelu(x):
        inner = math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        return x / 2 * (1 + (math.erf(x / math.sqrt(2)) if form == "gelu" else inner))

    sums = (product.a.double() @ product.b.double() + product.c).flatten().tolist()
    assert same_bits(reference(product).flatten(), as_tensor([gelu(x) for x in sums], FP32))


@pytest.mark.parametrize("format", FP8, ids=str)
def test_rounding_to_fp8_at_every_value_and_tie(device, format):
    finite = sorted({x for x in every_value(format) if math.isfinite(x)})
    past = 2 * finite[-1] - finite[-2]
    ties = [(x + y) / 2 for x, y in zip(finite, [*finite[1:], past], strict=True)]
    values = [*finite, *ties, *(math.nextafter(x, end) for x in ties for end in (-1e9, 1e9))]
    expected = [round_once(Fraction(x), format) for x in values]
    expected = [math.nan if math.isinf(x) and format == E4M3 else x for x in expected]
    got = rounding.round_once(torch.tensor(values, dtype=torch.float64, device=device), format)
    assert same_bits(got.double(), torch.tensor(expected, dtype=torch.float64))


def family_hash(family, device):
    names = ["scaled_mm/33x18x301/e4m3:bf16/nt/b_dtype=e5m2/scales=1x128:128x128"]
    names += ["grouped_mm/33x18x301/int8:int32/nt/groups=30+3"] * (family not in FAMILIES[7::2])
    cases = [replace(parse_case(name), inputs=family) for name in names]
    return tensor_hash(*(x for case in cases for x in make_operands(case, 7, device).values()))


def test_the_generator_is_pinned(device):
    hashes = " ".join(family_hash(family, device)[1:7] for family in FAMILIES)
    assert hashes == "dd87d0 40ed9e 963910 ad7208 0f0fa4 8ba3ad 677d62 336bdc 46d45e 57a38a"


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_nonfinite_family_leaves_the_range(family):
    case = Matmul(64, 64, 300, E4M3, BF16, "scaled_mm", inputs=family, b_dtype=E5M2, scales="row")
    operands = make_operands(case, 0, "cpu")
    assert all(x.double().any() for x in operands.values())
    assert all(operands[role].double().isfinite().all() != (family == "nonfinite") for role in "ab")


@pytest.mark.parametrize(
    "name",
    [
        "scaled_mm/23x17x41/e4m3:bf16/nt/a_batch=3/scales=4x8:8x16",
        "grouped_mm/23x17x41/e4m3:bf16/nt/scales=row:tensor/groups=0+3+19+0+1",
        "grouped_mm/23x17x41/bf16/nn/groups=0+23",
    ],
)
def test_a_part_equals_that_part_of_the_whole(name):
    case = parse_case(name)
    whole = reference(to_product(case, make_operands(case, 3, "cpu")))
    matrices, rows, columns = chosen = spread(whole.shape, 60, 5)
    assert same_bits(reference(make_part(case, 3, chosen)), whole[matrices][:, rows][..., columns])


def test_a_block_is_found_from_any_shape_that_it_gives():
    random = Random(0)
    for _ in range(500):
        shape, role = (random.randint(1, 700), random.randint(1, 700)), random.choice("ab")
        block = Block(*random.choices([0, 1, 2, 16, 32, 128], k=2))
        counts = block.counts(role, *shape)
        found = block_of(counts, shape, role)
        assert found.counts(role, *shape) == counts
        sides = zip(counts, found.sides(role), block.sides(role), strict=True)
        assert all(count == 1 or got == wanted for count, got, wanted in sides)
    assert scales_of((1, 1), (1, 64), (1, 256), (256, 64)) == "row"
    assert scales_of((1, 2), (2, 1), (1, 256), (256, 64)) == "1x128:128x128"


@pytest.mark.parametrize(
    ("scale", "said"),
    [
        ((8,), r"\[8, 1\]"),
        ((8, 7), r"\[8, 1\] for row scales, \[8, 3\] for 1x128 scales, \[1, 3\] for 128x128"),
        ((3, 8), "transposed"),
        ((0, 1), "power"),
    ],
)
def test_an_impossible_scale_is_refused(scale, said):
    with pytest.raises(InputError, match=said):
        block_of(scale, (8, 300), "a")

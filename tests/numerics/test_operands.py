import itertools
import math

import pytest
import torch
from exact import same_bits

from parity.core.choices import FAMILIES, LAYOUTS
from parity.core.formats import FORMATS, FP32, FP64
from parity.numerics import forms
from parity.numerics.metrics import tensor_hash
from parity.numerics.operands import make_operands
from parity.numerics.product import spread
from parity.numerics.reference import reference
from parity.ops import parse_case, to_product
from parity.ops.matmul.case import Matmul, split_forms
from parity.ops.matmul.lowering import make_part

formats = pytest.mark.parametrize("format", FORMATS.values(), ids=str)
# Stored runs are compared with new ones, so these never change.
PINNED = {
    "normal": "hf7f23aef5e68aefd",
    "uniform": "h0951b20a61b9803c",
    "positive": "heb6de4f0e782ce51",
    "integers": "hc88beb09acb48dce",
    "cancelling": "heb198468df295076",
    "wide": "h49a1598392365bef",
    "outliers": "h785d8af05ed97f20",
    "subnormal": "h90afccb2cf6295c7",
    "huge": "h413fbf94e64e4941",
    "nonfinite": "hdaabc925e4ff3b58",
}


def of_family(family, format, m=33, n=18, k=301):
    return Matmul(m, n, k, format, format, "addmm", inputs=family, addend=(m, n))


def family_hash(family, device):
    operands = [make_operands(of_family(family, each), 7, device) for each in FORMATS.values()]
    return tensor_hash(*(tensor for each in operands for tensor in each.values()))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_generator_is_pinned(device, family):
    assert family_hash(family, device) == PINNED[family]


def test_known_values(device):
    a = make_operands(Matmul(1, 1, 3, FP64, FP64), 0, device)["a"]
    assert a.tolist() == [[0.1820382646272432, -0.5351039753690303, -0.4310910717207109]]


@pytest.mark.gpu
@formats
@pytest.mark.parametrize("family", FAMILIES)
def test_a_gpu_makes_the_same_bytes_and_hashes(format, family):
    case = of_family(family, format, 300, 200, 1001)
    here, there = make_operands(case, 1, "cpu"), make_operands(case, 1, "cuda")
    assert all(same_bits(here[role], there[role]) for role in here)
    assert tensor_hash(*here.values()) == tensor_hash(*there.values())


def test_normal_is_normal_and_independent(device):
    case = Matmul(500, 500, 500, FP64, FP64)
    a, b = (each.flatten().cpu() for each in make_operands(case, 0, device).values())
    count = len(a)
    quantiles = (torch.arange(count) + 0.5) / count
    # Kolmogorov and Smirnov's test at 0.1%; then moments and correlations at four sigma.
    assert (torch.special.ndtr(a.sort().values) - quantiles).abs().max() < 1.95 / count**0.5
    assert abs(a.square().mean() - 1) < 4 * (2 / count) ** 0.5
    assert abs(a.pow(4).mean() - 3) < 4 * (96 / count) ** 0.5
    reseeded = make_operands(case, 1, device)["a"].flatten().cpu()
    for other in (b, b.view(500, 500).T.flatten(), a.roll(1), a.roll(500), reseeded):
        assert abs((a * other).mean()) < 4 / count**0.5


@formats
def test_each_family_has_its_trait(format):
    def made(family):
        case = Matmul(64, 64, 256, format, format, inputs=family)
        product = to_product(case, make_operands(case, 0, "cpu"))
        return product.a[0].double(), product.b[0].double(), reference(product)[0].double()

    a, _, _ = made("uniform")
    assert -1 <= a.min() < -0.99 and 0.99 < a.max() <= 1
    assert made("positive")[0].min() >= 0
    assert made("integers")[0].unique().tolist() == list(range(-4, 5))
    a, b, c = made("cancelling")
    assert (c.abs() < a.abs() @ b.abs() / 100).all()
    assert made("wide")[0].abs().log2().nan_to_num(neginf=0).std() > format.max_exponent / 8
    channels = made("outliers")[0].abs().mean(0)
    assert channels.max() > 30 * channels.median()
    assert (made("subnormal")[0].abs() < format.smallest_normal).double().mean() > 0.5
    _, _, c = made("huge")
    assert c.isinf().any() and c.isfinite().double().mean() > 0.5
    _, _, c = made("nonfinite")
    assert c.isinf().any() and c.isnan().any() and c.isfinite().double().mean() > 0.5


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    ["", "/a_batch=5/b_batch=5", "/a_batch=3x1/b_batch=4", "/a_batch=5/b_batch=5/expand=b"],
)
def test_a_part_equals_that_part_of_the_whole(family, options):
    case = parse_case(f"matmul/23x17x41/bf16/nt/inputs={family}{options}")
    whole = to_product(case, make_operands(case, 3, "cpu"))
    chosen = spread(whole.shape, 60, 5)
    part, expected = make_part(case, 3, chosen), whole.select(tuple(map(torch.tensor, chosen)))
    assert same_bits(part.a, expected.a) and same_bits(part.b, expected.b)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 9000, 3), (700, 2, 2), (3, 500, 500)], ids=str)
def test_a_spread_is_small_and_holds_both_ends(shape):
    chosen = spread(shape, 4096, 256)
    assert math.prod(map(len, chosen)) <= 4096
    for size, indices in zip(shape, chosen, strict=True):
        assert indices == sorted(set(indices)) and (indices[0], indices[-1]) == (0, size - 1)


CALLS = [
    *(f"matmul/{shape}/fp64/nn" for shape in ("3x4x5", "3x4x0", "0x4x5")),
    "matmul/3x4x5/fp64/nn/a_batch=2x1/b_batch=6",
    "matmul/3x4x5/fp64/nn/a_batch=2x6",
    "matmul/3x4x5/fp64/nn/a_batch=1/b_batch=2x6",
    "matmul/3x4x5/fp64/nn/a_batch=0",
    "matmul/3x4x0/fp64/nn/b_batch=2",
    "matmul/1x4x5/fp64/nn/b_batch=2/vector=a",
    "matmul/3x1x5/fp64/nn/a_batch=2/vector=b",
    "matmul/1x1x5/fp64/nn/vector=ab",
    "bmm/3x4x5/fp64/nn/a_batch=2/b_batch=2/expand=a",
    *(f"addmm/3x4x5/fp64/nn/addend={c}/alpha=2/beta=-3" for c in ("3x4", "4", "3x1", "scalar")),
    "addmm/0x4x5/fp64/nn/addend=4",
    "addmm/3x4x5/fp64/nn/addend=4/alpha=0/beta=0",
    *(f"baddbmm/3x4x5/fp64/nn/a_batch=2/b_batch=2/addend={c}/beta=2" for c in ("2x1x4", "3x4")),
    "linear/3x4x5/fp64/nt/a_batch=2x6/addend=4",
    "linear/1x4x5/fp64/nt/vector=a/addend=4",
]


@pytest.mark.parametrize(
    "name",
    [
        call + grad
        for call, grad in itertools.product(CALLS, ["", "/grad=a", "/grad=b", "/grad=c"])
        if "addend" in call or grad != "/grad=c"
    ],
)
def test_the_product_is_what_pytorch_computes(device, name):
    case = parse_case(f"{name}/inputs=integers")  # every order gives the same sum
    operands = make_operands(case, 0, device)
    given = {role: each.clone().requires_grad_() for role, each in operands.items()}
    a, b, c = given["a"], given["b"], given.get("c")
    if case.op == "linear":
        expected = torch.nn.functional.linear(a, b.T, c)
    elif c is None:
        expected = getattr(torch, case.op)(a, b)
    else:
        expected = getattr(torch, case.op)(c, a, b, alpha=case.alpha, beta=case.beta)
    if case.grad:
        (expected,) = torch.autograd.grad(expected, given[case.grad], operands["g"])
    assert torch.equal(reference(to_product(case, operands)).reshape(case.result_shape), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 4, 5), (1, 1, 5), (3, 4, 1), (3, 4, 0)], ids=str)
def test_forms_keep_the_values(device, layout, shape):
    for pad, step, offset, expand in itertools.product((0, 3), (1, 2), (0, 1), ("", "ab")):
        options = split_forms({"pad": pad, "step": step, "offset": offset, "expand": expand})
        options |= {"addend": (1,), "addend_offset": offset, "a_batch": (2,), "b_batch": (2,)}
        case = Matmul(*shape, FP32, FP32, "baddbmm", layout, **options)
        for role, values in make_operands(case, 0, device).items():
            operand = case.roles[role]
            flat = forms.store(operand, values)
            view = forms.view(operand, flat)
            assert flat.shape == (operand.buffer_length,) and torch.equal(view, values)
            assert (~flat.isnan()).sum() == len(values.unique())
            assert view.storage_offset() == offset
            if role != "c" and values.numel():
                inner, outer = (-2, -1) if layout["ab".index(role)] == "t" else (-1, -2)
                assert view.stride(inner) == step
                assert view.stride(outer) == step * view.shape[inner] + pad
                assert (view.stride(0) == 0) == bool(expand)

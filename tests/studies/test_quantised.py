"""Quantised weights, int8 with scales, and FP8 results."""

import math
from random import Random

import numpy as np
import pytest
import torch

import parity
from parity.backends import Pool, find_target
from parity.core.formats import BF16, E2M1, E4M3, FP16, FP32, FP64, INT4, INT8
from parity.numerics.operands import make_operands
from parity.ops import parse_case, to_product
from parity.ops.matmul.paddle_source import packed_weights
from parity.studies.explain.lab import Lab
from parity.studies.explain.repro import write_repro
from parity.studies.hunt import run as hunting
from parity.studies.hunt.guide import Guide
from parity.studies.hunt.space import Space
from parity.studies.hunt.trials import Bench
from parity.studies.hunt.values import OwnValues
from parity.sweep import load_config
from parity.verdict.decision import judge

KERNELS = """
import torch

def decoded(b, scale_b, zero_b):
    if not scale_b.ndim:
        raise NotImplementedError
    depth = 32 if len(scale_b) > 1 else len(b)
    scales, zeros = (x.repeat_interleave(depth, 0)[: len(b)] for x in (scale_b, zero_b))
    return (b.float() - zeros) * scales

def sound(a, b, scale_b, zero_b):
    return (a.float() @ decoded(b, scale_b, zero_b).to(a.dtype).float()).to(a.dtype)

def clamps(a, b, scale_b, zero_b):
    return sound(a, b.clamp(min=-7), scale_b, zero_b)

def forgets_zeros(a, b, scale_b, zero_b):
    return sound(a, b, scale_b, 0 * zero_b)
"""


def product_of(name, seed=0):
    case = parse_case(name)
    return to_product(case, make_operands(case, seed, "cpu"))


def parts(product):
    """A, the codes, and their zero points and scales, element by element in fp32."""
    scale, shape = product.scale_b, product.b.shape
    zeros = torch.zeros(()) if scale.zeros is None else scale.per_element(shape, scale.zeros)
    return (
        product.a.float(),
        product.b.float(),
        zeros.expand(shape),
        scale.per_element(shape).expand(shape),
    )


def said(product, result):
    (found,) = judge(product, [result.to(getattr(torch, product.out_dtype.long_name))])
    return found.verdict, str(found.detail)


def test_the_reference_decodes_exactly():
    a = torch.tensor([[1.0, 2.0, 4.0, 8.0]], dtype=torch.bfloat16)
    b = torch.tensor([[-8], [7], [0], [3]], dtype=torch.int8)
    given = {"scale_b": [[0.5], [2.0]], "zero_b": [[1], [-2]], "b_dtype": "int4"}
    right = (-9 + 2 * 6) * 0.5 + (4 * 2 + 8 * 5) * 2
    results = {"right": a.new_tensor([[right]]), "off": a.new_tensor([[right + 8]])}
    rows = parity.check(a, b, results, **given).results
    assert rows["verdict"].tolist() == ["exact", "wrong"]
    assert "b_dtype=int4/scales=1x2/zero_points=yes" in rows["case"][0]


@pytest.mark.parametrize(
    ("format", "values"),
    [(INT4, range(-8, 8)), (INT8, range(-128, 128)), (E2M1, (0, 0.5, 1, 1.5, 2, 3, 4, 6))],
    ids=str,
)
def test_generated_weights_take_every_value_of_their_format(format, values):
    b = product_of(f"scaled_mm/1x64x256/bf16/nt/inputs=single/b_dtype={format}/scales=row").b
    assert set((b.float().abs() if format == E2M1 else b).flatten().tolist()) == set(values)


def test_any_values_include_negative_scales_and_half_zero_points_that_stay_exact():
    name = "scaled_mm/4x64x256/bf16/nt/inputs=single/b_dtype=int4/scales=1x32/zero_points=yes"
    _, _, zeros, scales = parts(product_of(name))
    assert set(scales.sign().unique().tolist()) == {-1, 1}
    assert set((zeros % 1).unique().tolist()) == {0, 0.5}
    assert torch.equal((zeros * scales).bfloat16().float(), zeros * scales)


def test_groups_that_are_no_power_of_two_get_a_hint():
    a, b, scales = torch.ones(2, 384), torch.ones(384, 8).char(), torch.tensor([[1.0], [2.0]])
    result = a @ (b * scales.repeat_interleave(192, 0))
    with pytest.raises(AssertionError, match=r"read as groups of 256.*Groups of 192"):
        parity.assert_matmul(result, a, b, b_dtype="int4", scale_b=scales.expand(2, 8))


def test_every_healthy_way_to_decode_passes():
    random = Random(0)
    for seed in range(60):
        dtype, weights = random.choice((BF16, FP16, FP32)), random.choice((INT8, INT4, E4M3, E2M1))
        sizes = "x".join(str(random.choice((1, 7, 48, 130, 300))) for _ in "mnk")
        inputs = random.choice(("normal", "positive", "single", "outliers", "zeros"))
        scales = random.choice(("row", "row", "tensor", "1x32", "128x128"))
        name = f"scaled_mm/{sizes}/{dtype}/nt/inputs={inputs}/b_dtype={weights}/scales={scales}"
        product = product_of(name + "/zero_points=yes" * (seed % 2), seed)
        a, b, zeros, factors = parts(product)
        ways = [
            a @ ((b - zeros) * factors),
            a @ ((b - zeros) * factors).to(product.a.dtype).float(),
            a @ (b * factors) - a @ (zeros * factors),
        ]
        if scales == "row" and dtype != FP16:
            ways.append((a @ (b - zeros)).to(product.a.dtype).float() * factors[:, :1])
        for way, result in enumerate(ways):
            assert said(product, result)[0] in ("exact", "rounding"), (name, seed, way)


def test_a_narrow_accumulator_is_reduced_and_one_scale_that_is_off_is_wrong():
    product = product_of("scaled_mm/32x128x4096/bf16/nt/b_dtype=int4/scales=1x128")
    a, b, _, factors = parts(product)
    weights, total = (b * factors).bfloat16().float(), torch.zeros(product.shape)
    for k in range(0, 4096, 16):
        total = (total + a[..., k : k + 16] @ weights[:, k : k + 16]).bfloat16().float()
    assert said(product, total) == (
        "reduced",
        "narrow sums: the accumulator was bf16, rounded every 16 terms",
    )
    weights[:, 640:768, 77] *= 1.05
    assert said(product, a @ weights)[0] == "wrong"


def test_scales_that_were_rounded_to_bf16_are_reduced():
    product = product_of("scaled_mm/32x48x256/e4m3:fp32/nt/scales=row")
    scales = [each.values.bfloat16().double() for each in (product.scale_a, product.scale_b)]
    result = product.a.double() * scales[0] @ (product.b.double() * scales[1])
    assert said(product, result) == ("reduced", "narrowed scalar: the scales were rounded to bf16")


@pytest.mark.parametrize("format", ["e4m3", "e5m2"])
def test_an_fp8_result_is_judged_through_its_scale(format):
    product = product_of(f"scaled_mm/64x64x128/e4m3:{format}/nt/scales=row")
    a, b = product.scale_a.decode(product.a.float()), product.scale_b.decode(product.b.float())
    scale = product.scale_out
    assert said(product, a @ b / scale)[0] in ("exact", "rounding")
    assert said(product, (a @ b).bfloat16() / scale)[0] == "rounding"
    assert said(product, a @ b / scale * 1.1)[1].startswith("misapplied scale: the product")
    assert said(product, a[..., :-1] @ b[:, :-1] / scale)[1].startswith("dropped terms")


def test_an_fp8_result_may_saturate_or_overflow_but_not_wrap():
    a = torch.full([4, 16], 8.0).to(torch.float8_e4m3fn)
    codes = {"largest": 0x7E, "nan": 0x7F, "negative": 0xFE}
    results = {name: torch.full([4, 4], x, dtype=torch.uint8) for name, x in codes.items()}
    rows = parity.check(a, a.T, results, out_dtype="e4m3", scale_out=2).results
    assert rows["verdict"].tolist() == ["exact", "rounding", "wrong"]


def test_the_backends_run_what_they_have():
    sweeps = [
        {"shapes": "5x32x128", "dtype": "bf16", "b_dtype": ["int8", "int4", "e4m3", "e2m1"]}
        | {"scales": ["row", "1x32"], "zero_points": [False, True]},
        {"shapes": "5x32x128", "dtype": "int8", "scales": "1x32", "zero_points": True},
        {"shapes": "16x32x128", "dtype": "e4m3", "out_dtype": "e4m3", "bias": True},
    ]
    backends = {"torch": {"kind": "torch"}, "ours": {"kind": "kernel"}}
    rows = parity.run({"backends": backends, "sweeps": sweeps}, device="cpu").results
    ran = rows[rows["status"] == "ok"]
    assert set(ran["verdict"]) <= {"exact", "rounding"} and set(ran["evidence"]) == {"probed"}
    assert set(rows["status"]) == {"ok", "unsupported"}
    assert ran["backend"].value_counts().to_dict() == {"ours": 18, "torch": 4}


def test_pytorch_is_not_given_scales_that_it_would_have_to_round():
    a, b = torch.randn(4, 64).bfloat16(), torch.randint(-128, 128, (16, 64)).char().T
    for scale, status in ((0.5, "ok"), (0.501, "unsupported")):
        rows = parity.check(a, b, scale_b=torch.full([1, 16], scale)).results
        assert rows.set_index("backend")["status"]["torch"] == status


@pytest.mark.parametrize(("format", "largest"), [("int8", 127), ("int4", 7)])
def test_weights_are_packed_as_paddle_packs_them(format, largest):
    paddle = pytest.importorskip("paddle")
    codes = np.random.default_rng(0).integers(-largest, largest + 1, (32, 128), dtype=np.int8)
    codes[:, 0] = largest  # so that each scale is 1
    names = {"paddle": paddle, "b": paddle.to_tensor(codes)}
    case = parse_case(f"scaled_mm/1x32x128/fp16/nt/b_dtype={format}/scales=row")
    exec("\n".join(packed_weights(case)), names)
    weight = paddle.to_tensor(codes.T.astype(np.float16))
    packed, _ = paddle.nn.quant.weight_quantize(weight, f"weight_only_{format}", arch=90)
    assert np.array_equal(names["weight"].numpy(), packed.numpy())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"scale_b": None}, "Give the weights' scales"),
        ({"scale_b": torch.ones(3, 8)}, "scale_b .3, 8. does not fit B"),
        ({"scale_a": 2.0}, "A is bf16, which has no scales"),
        ({"zero_b": torch.zeros(8, 2)}, "one zero point for each scale. It looks transposed"),
        ({"zero_b": torch.full([2, 8], 8)}, "subtract 8 from B and from zero_b"),
        ({"zero_b": torch.nan}, "must be finite"),
        ({"scale_b": torch.full([2, 8], torch.nan)}, "scale of a weight must be finite"),
        ({"scale_out": 2.0}, "scale_out goes with e4m3 and e5m2 results"),
        ({"b": torch.full([64, 8], 15, dtype=torch.uint8)}, "int4 is -8 to 7"),
        ({"b": torch.full([64, 8], -9, dtype=torch.int8)}, "do not fit b_dtype"),
    ],
)
def test_an_impossible_encoding_says_what_to_change(given, message):
    a, result = torch.ones(4, 64).bfloat16(), torch.ones(4, 8).bfloat16()
    usual = {"b": torch.ones(64, 8).char(), "b_dtype": "int4", "scale_b": torch.ones(2, 8)}
    with pytest.raises(ValueError, match=message):
        parity.assert_matmul(result, a, **usual | given)


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ({"dtype": "int4"}, "Weights in int4 are a b_dtype"),
        ({"dtype": "fp64", "b_dtype": "int4"}, "fp64 cannot be multiplied by int4"),
        ({"b_dtype": "int4", "scales": "row:1x32"}, "Give B's alone"),
        ({"zero_points": True}, "zero points are for quantised weights"),
        ({"dtype": "int8", "scales": "row", "out_dtype": "int32"}, "bf16 or fp16 or fp32"),
    ],
)
def test_an_impossible_sweep_says_what_to_write(sweep, message):
    with pytest.raises(ValueError, match=message):
        load_config({"sweeps": [{"shapes": "8x16x64", **sweep}]})


def test_a_hunt_sees_the_range_of_the_codes_and_the_zero_points(tmp_path, monkeypatch):
    def search(hunters, *_):
        """By count, since a busy machine may judge only one case in a short search."""
        for hunter in hunters:
            hunter.try_values(math.inf)

    monkeypatch.setattr(hunting, "search", search)
    monkeypatch.setattr(hunting, "_mend", lambda *_: None)  # slow, and not in question
    monkeypatch.setitem(hunting._LEAST_STUDY, "cpu", 2)
    (tmp_path / "kernels.py").write_text(KERNELS)
    names = "sound", "clamps", "forgets_zeros"
    sweep = {"shapes": ["4x8x64", "24x24x200"], "dtype": "bf16", "b_dtype": "int4"}
    config = {
        "backends": {x: {"function": f"{tmp_path}/kernels.py:{x}"} for x in names},
        "sweeps": [sweep | {"scales": "1x32", "zero_points": True}],
    }
    found = hunting.hunt(load_config(config), hunting.Options(2, device="cpu", save=False))
    aspects = {(fault.backend, fault.aspect) for fault in found.faults}
    assert aspects == {("clamps", "values"), ("forgets_zeros", "shapes")}


def test_a_fault_that_passes_for_narrow_sums_in_a_small_output_is_hunted_as_a_fault(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    name = "scaled_mm/5x8x128/bf16/nt/inputs=subnormal/b_dtype=int4/scales=1x32/zero_points=yes"
    case, failures = parse_case(name), []
    backends = {"clamps": {"function": f"{tmp_path}/kernels.py:clamps"}}
    with Pool(find_target(None, "cpu"), 60) as pool:
        pool.start(load_config({"backends": backends, "sweeps": [{"shapes": "1x1x1"}]}).backends)
        bench = Bench(pool, "clamps", Random(0), on_failure=failures.append)
        assert bench.run([OwnValues(case).round(0, Random(0))])[0].state == "reduced"
        bench.try_cases([case])
    assert [(each.case.inputs, each.state) for each in failures] == [("single", "wrong")]


def test_a_hunt_refuses_weights_that_no_format_takes():
    with pytest.raises(ValueError, match="fp64 cannot be multiplied by int4"):
        Space((), [FP64], "cpu", every_call=False, b_dtypes=[INT4])


def test_a_hunt_draws_no_out_for_a_backend_that_makes_its_own():
    space = Space((), [FP32], "cpu", every_call=True, takes_out=False)
    forms = {draw.traits["form"] for draw in Guide(space, Random(0)).draws(2000)}
    assert "pad" in forms and not forms & {"out", "strided out", "out as addend"}


def test_weights_that_run_in_few_calls_are_reached_beside_those_that_run_in_many():
    guide = Guide(Space((), [], "cpu", every_call=False, b_dtypes=[INT8, INT4]), Random(0))
    ran = set()
    for draw in (draw for _ in range(40) for draw in guide.draws(50)):
        case = draw.case
        takes_int4 = (case.dtype, case.out_dtype, case.scales, case.k % 32) == (
            BF16,
            BF16,
            "1x32",
            0,
        )
        runs = takes_int4 if case.b_dtype == INT4 else case.scales == "row"
        guide.note(draw, runs, 1e-4, None)
        ran |= {case.b_dtype} if runs else set()
    assert ran == {INT8, INT4}


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        "scaled_mm/8x16x64/bf16/nt/b_dtype=int4/scales=1x32/zero_points=yes",
        "scaled_mm/8x16x64/e4m3/nt/scales=tensor",
    ],
)
def test_a_script_shows_a_function_that_forgets_its_scales(tmp_path, name):
    source = "def f(a, b, **_):\n    return (a.float() @ b.float()).to(a.dtype)\n"
    (tmp_path / "f.py").write_text(source)
    config = load_config({"backends": {"f": {"function": f"{tmp_path}/f.py:f"}}}, needs_cases=False)
    with Pool(find_target(None, "cpu"), 60) as pool:
        repro = write_repro(Lab(config, pool), parse_case(name), config.backends, tmp_path / "r.py")
    assert repro.shown

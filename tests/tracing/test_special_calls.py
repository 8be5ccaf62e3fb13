"""PyTorch's scaled, integer, grouped and fused calls, in captures and traces."""

import pytest
import torch
import torch.nn.functional as F

import parity
from parity.audit.jobs import operands_of
from parity.ops import to_product
from parity.sweep import load_config
from parity.verdict.decision import judge

BF16, E4M3, E5M2 = torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def r(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def scale(*shape):
    return torch.rand(shape) + 0.5


def ends(*offsets):
    return torch.tensor(offsets, dtype=torch.int32)


def scaled(scale_a, scale_b, dtype=E4M3, call=torch._scaled_mm, **options):
    return call(r(32, 64, dtype=dtype), r(48, 64, dtype=E4M3).T, scale_a, scale_b, **options)


def by_recipe():
    rows = F.ScalingType.RowWise
    a, b = r(32, 64, dtype=E4M3), r(48, 64, dtype=E4M3).T
    return F.scaled_mm(a, b, scale(32, 1), rows, scale(1, 48), rows)


def integers():
    a, b = (torch.randint(-128, 128, (n, 64), dtype=torch.int8) for n in (32, 48))
    return torch._int_mm(a, b.T)


def grouped(*offsets):
    a, b = r(40, 64, dtype=BF16), r(len(offsets), 48, 64, dtype=BF16).mT
    return torch._grouped_mm(a, b, ends(*offsets))[: offsets[-1]]


def int4_weights(dtype, offset):
    codes = torch.randint(0, 16, (80, 64), dtype=torch.int32)  # the last tile of N is short
    table = torch.stack([scale(2, 80), offset * r(2, 80)], 2).to(dtype)
    if codes.is_cuda:
        if dtype != BF16:
            pytest.skip("on a GPU, PyTorch takes int4 weights beside bf16 only")
        packed = torch._convert_weight_to_int4pack((codes[:, ::2] << 4 | codes[:, 1::2]).byte(), 4)
        return torch._weight_int4pack_mm(r(5, 64, dtype=dtype), packed, 32, table)
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 2)
    return torch._weight_int4pack_mm_for_cpu(r(5, 64, dtype=dtype), packed, 32, table)


CALLS = {
    "scaled_mm/5x80x64/bf16/nt/b_dtype=int4/scales=1x32": lambda: int4_weights(BF16, 0),
    "scaled_mm/5x80x64/fp32/nt/b_dtype=int4/scales=1x32/zero_points=yes": lambda: int4_weights(
        torch.float32, 1
    ),
    "scaled_mm/5x48x64/bf16/nt/b_dtype=int8/scales=row": lambda: torch._weight_int8pack_mm(
        r(5, 64, dtype=BF16), torch.randint(-128, 128, (48, 64)).char(), scale(48).to(BF16)
    ),
    # On a GPU, PyTorch 2.11 ignores scale_result.
    "scaled_mm/32x48x64/e4m3/nt/scales=tensor": lambda: scaled(
        scale(),
        scale(),
        scale_result=torch.tensor(1 if r().is_cuda else 0.3).float(),
        out_dtype=E4M3,
    ),
    "scaled_mm/32x48x64/e4m3:bf16/nt/addend=48/scales=tensor": lambda: scaled(
        scale(), scale(1), bias=r(48, dtype=BF16), out_dtype=BF16
    ),
    "scaled_mm/32x48x64/e5m2:bf16/nt/b_dtype=e4m3/scales=tensor/fast_accum=yes": lambda: scaled(
        scale(1, 1), scale(), E5M2, out_dtype=BF16, use_fast_accum=True
    ),
    "scaled_mm/32x48x64/e4m3:bf16/nt/out=yes/scales=row": lambda: scaled(
        scale(32, 1), scale(1, 48), out_dtype=BF16, out=r(32, 48, dtype=BF16)
    ),
    "scaled_mm/32x48x64/e4m3:bf16/nt/scales=row": by_recipe,
    "matmul/32x48x64/int8:int32/nt": integers,
    "grouped_mm/40x48x64/bf16/nt/groups=16+0+24": lambda: grouped(16, 16, 40),
    "grouped_mm/32x48x64/bf16/nt/groups=8+24": lambda: grouped(8, 32),  # 8 rows are in no group
    "bmm/32x48x64/bf16/nt/a_batch=2/b_batch=2": lambda: torch._grouped_mm(
        r(2, 32, 64, dtype=BF16), r(2, 48, 64, dtype=BF16).mT
    ),
    "addmm/32x48x64/fp32/nn/addend=48/activation=relu": lambda: torch._addmm_activation(
        r(48), r(32, 64), r(64, 48)
    ),
    "addmm/32x48x64/fp32/nn/addend=48/activation=GELU": lambda: torch._addmm_activation(
        r(48), r(32, 64), r(64, 48), use_gelu=True
    ),
}


@pytest.mark.parametrize("spelt", CALLS)
def test_a_call_is_traced_and_captured_as_its_case(tmp_path, device, spelt):
    if spelt.endswith("bf16/nt/scales=row") and not hasattr(F, "scaled_mm"):
        pytest.skip("this PyTorch has no torch.nn.functional.scaled_mm")
    name, results = spelt.replace("GELU", "gelu" if device == "cpu" else "gelu_tanh"), []
    for recording in (parity.trace(tmp_path / "t"), parity.capture(tmp_path / "c", operands=True)):
        torch.manual_seed(0)
        with recording, torch.device(device):
            results.append(CALLS[spelt]())
    assert torch.equal(*results)
    [row] = parity.read_run(tmp_path / "t").results.to_dict("records")
    assert row["case"] == f"{name}/operands=traced/call=0"
    # cuBLAS's own GELU keeps fewer bits than fp32 has.
    is_cublas_gelu = name.endswith("gelu_tanh") and row["label"] == "approximate GELU"
    assert row["verdict"] in ("exact", "rounding") or is_cublas_gelu
    assert parity.align(tmp_path / "t", tmp_path / "t").calls["origin"].tolist() == ["none"]

    config = load_config(tmp_path / "c")
    [case] = config.cases
    assert case.name == f"{name}/operands=0001"
    product = to_product(case, operands_of(case, config, device))
    [judgement] = judge(product, [results[0].reshape(product.shape)])
    assert judgement.verdict == row["verdict"]


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_that_misplaces_its_scales_is_wrong(tmp_path):
    def faulty(a, b, scale_a, scale_b, *_):
        return ((a.float() @ b.float()) * scale_a.roll(1) * scale_b).bfloat16()

    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_mm", faulty, "CPU")
    try:
        with parity.trace(tmp_path):
            scaled(scale(), scale(), out_dtype=BF16)
            scaled(scale(32, 1), scale(1, 48), out_dtype=BF16)
    finally:
        library._destroy()
    first, second = parity.read_run(tmp_path).results["verdict"]
    assert first in ("exact", "rounding") and second == "wrong"


def test_what_no_case_holds_is_counted(tmp_path):
    with parity.trace(tmp_path):
        scaled(scale(), scale())
        torch._grouped_mm(r(16, 64, dtype=BF16), r(16, 64, dtype=BF16).T, ends(32, 64))
        torch.ones(2, 2, dtype=torch.int8) @ torch.ones(2, 2, dtype=torch.int8)
    assert parity.read_run(tmp_path).info.config["unrecorded"] == {
        "groups along K or N (aten._grouped_mm)": 1,
        "int8 operands cannot give int8 results (matmul)": 1,
    }


def origins(folder, *programs):
    for side, program in zip("ab", programs, strict=True):
        with parity.trace(folder / side):
            program()
    return parity.align(folder / "a", folder / "b").calls["origin"].tolist()


@pytest.mark.parametrize(("is_transposed", "origin"), [(False, "call"), (True, "weights")])
def test_fp8_is_a_change_of_format_that_hides_no_transpose(tmp_path, is_transposed, origin):
    x, weight = r(32, 64), torch.nn.Parameter(r(64, 64) / 1000)

    def quantised():
        a, b = x, weight.detach() if is_transposed else weight.detach().T
        scales = [each.abs().max() / 448 for each in (a, b)]
        torch._scaled_mm(
            (a / scales[0]).to(E4M3), (b / scales[1]).to(E4M3), *scales, None, None, BF16
        )

    assert origins(tmp_path, lambda: F.linear(x, weight), quantised) == [origin]


@pytest.mark.parametrize(("after", "origin"), [(F.gelu, "upstream"), (F.relu, "between")])
def test_an_activation_inside_the_call_or_after_it(tmp_path, after, origin):
    c, a, b = r(16), r(16, 16), r(16, 16)
    found = origins(
        tmp_path,
        lambda: torch._addmm_activation(c, a, b, use_gelu=True) @ b,
        lambda: after(torch.addmm(c, a, b)) @ b,
    )
    assert found[0] == "upstream" and found[1].replace("none", "upstream") == origin


def test_other_offsets_for_the_same_rows(tmp_path):
    a, b = r(40, 64, dtype=BF16), r(2, 48, 64, dtype=BF16).mT
    programs = (lambda cut=cut: torch._grouped_mm(a, b, ends(cut, 40)) for cut in (16, 17))
    assert origins(tmp_path, *programs) == ["between"]

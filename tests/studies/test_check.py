"""`parity check` and `parity.check`, on tensors as people save them."""

import ml_dtypes
import numpy as np
import pytest
import torch
from program import call

import parity
from parity.core.arch import ARCHS
from parity.core.formats import BF16, FP32
from parity.core.plan import Plan
from parity.kernel import twin
from parity.numerics.product import Product
from parity.numerics.tensors import cut_to_tf32
from parity.studies.check import named_sources

RANDOM = np.random.default_rng(0)
A, B = (RANDOM.standard_normal(shape, np.float32) for shape in ((32, 2048), (2048, 24)))
A16, B16 = torch.from_numpy(A).bfloat16(), torch.from_numpy(B).bfloat16()


def verdicts(run):
    return dict(zip(run.results["backend"], run.results["verdict"], strict=True))


def on_tensor_cores(plan, out_dtype, arch="sm90"):
    return twin.gemm(Product(A16[None], B16[None], out_dtype), plan, ARCHS[arch].tensor_core)[0]


def test_each_result_is_judged_on_its_own():
    a, b = (cut_to_tf32(torch.from_numpy(each), "even") for each in (A, B))
    stray = A @ B
    stray[3, 17] += 45
    results = {"fine": A @ B, "tf32": a @ b, "stray": stray, "flat": (A @ B).ravel()}
    run = parity.check(A, B, results | {"half": (A @ B).astype(np.float16)})
    assert list(verdicts(run).values()) == ["rounding", "reduced", "wrong", "wrong", "wrong"]
    assert run.results["worst_index"][2] == "[3, 17]"
    assert run.results["worst_value"][2] == stray[3, 17]
    assert set(run.results["fidelity"]) == {"supplied"} and len(run.pairs) == 10


def test_with_no_result_the_backends_run():
    run = parity.check(A[0], np.asfortranarray(B))
    assert list(verdicts(run)) == ["kernel", "torch", "paddle"]
    assert run.results["case"][0].startswith("matmul/1x24x2048/fp32/nt/vector=a")
    assert "wrong" not in verdicts(run).values()


@pytest.mark.parametrize(
    ("result", "options", "formats"),
    [
        (on_tensor_cores(Plan(), BF16).float(), {"dtype": torch.bfloat16}, ["bf16", "bf16"]),
        (on_tensor_cores(Plan(), FP32), {"dtype": ml_dtypes.bfloat16}, ["bf16", "fp32"]),
        (on_tensor_cores(Plan(), FP32).double(), {"dtype": "BF16", "out_dtype": np.float32}, None),
    ],
)
def test_values_stored_wider_are_judged_as_what_they_are(result, options, formats):
    row = parity.check(A16.float(), B16.double(), {"c": result}, **options).results.iloc[0]
    assert [row["dtype"], row["out_dtype"]] == (formats or ["bf16", "fp32"])
    assert row["verdict"] in ("exact", "rounding")


@pytest.mark.parametrize(
    ("arch", "plan"), [("sm90", Plan(448)), ("sm80", Plan(704)), ("sm90", Plan(152, lead=32))]
)
def test_explain_finds_the_plan_of_an_fp32_output(arch, plan):
    results = {"c": on_tensor_cores(plan, FP32, arch)}
    row = parity.check(A16, B16, results, arch=arch, explain=True).results.iloc[0]
    assert (row["plan"], row["splits"]) == (str(plan), plan.splits(2048))
    other = "sm80" if arch == "sm90" else "sm90"
    assert parity.check(A16, B16, results, arch=other, explain=True).results["plan"][0] == ""


@pytest.mark.parametrize("plan", [Plan(448), Plan(256, "narrow"), Plan(512, "serial")], ids=str)
def test_explain_reports_a_set_that_holds_the_plan_of_a_16_bit_output(plan):
    run = parity.check(A16, B16, {"c": on_tensor_cores(plan, BF16)}, arch="sm90", explain=True)
    assert str(plan) in run.results["plan"][0].split(" | ")


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (A, B.T, {}, r"cannot multiply A \[32, 2048\] by B \[24, 2048\].*transposed"),
        (np.float32(1), B, {}, "cannot multiply"),
        (np.ones((2, 3, 4)), np.ones((5, 4, 3)), {}, "do not broadcast"),
        (A, B, {"dtype": "bf16"}, "do not fit dtype=.bf16"),
        (A, B16, {}, "A is fp32 and B is bf16"),
        ("a.npy", B, {}, "not a path"),
        ([A16, B16], B16, {}, "not one tensor"),
    ],
)
def test_bad_operands_get_a_clear_error(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        parity.check(a, b, {"c": A @ B}, **options)


def test_a_widened_result_is_recognised_or_hinted_at():
    widened = {"c": on_tensor_cores(Plan(), BF16).float()}
    assert parity.check(A16, B16, widened, dtype="bf16").results["out_dtype"][0] == "bf16"
    assert 'out_dtype="bf16"' in parity.check(A16, B16, widened).info.notes[0]
    with pytest.raises(ValueError, match="some results fit"):
        parity.check(A16, B16, widened | {"d": on_tensor_cores(Plan(), FP32)}, dtype="bf16")
    assert 'out_dtype="fp32"' in parity.check(A, B, {"c": (A @ B).astype(float)}).info.notes[0]


def test_healthy_results_in_two_formats_are_refused_and_not_blamed():
    results = {each.name: on_tensor_cores(Plan(), each) for each in (BF16, FP32)}
    with pytest.raises(ValueError, match="Check them separately"):
        parity.check(A16, B16, results)
    results["fp32"] = results["bf16"].float()
    assert "wrong" not in verdicts(parity.check(A16, B16, results, out_dtype="bf16")).values()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rectified", [False, True])
def test_faults_on_terms_of_one_sign_are_wrong(dtype, rectified):
    torch.manual_seed(0)
    draw = (lambda *shape: torch.randn(shape).relu()) if rectified else torch.rand
    a, b = draw(64, 4096).to(dtype), draw(4096, 64).to(dtype)
    tails = [256] if dtype != torch.float32 else [1, 8, 32]
    results = {f"{n}": (a[:, :-n].float() @ b[:-n].float()).to(dtype) for n in tails}
    if dtype != torch.bfloat16:
        right = (a.float() @ b.float()).to(dtype)
        results |= {"transposed": right.T, "constant": right.mean().expand(64, 64)}
    assert verdicts(parity.check(a, b, results)) == dict.fromkeys(results, "wrong")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("k", [8, 2048])
def test_one_narrowed_operand_is_named(dtype, k):
    a, b = torch.from_numpy(A[:, :k]).to(dtype), torch.from_numpy(B[:k]).to(dtype)
    results = {"weights": a @ b.bfloat16().to(dtype), "inputs": a.half().to(dtype) @ b}
    rows = parity.check(a, b, results).results
    assert set(rows["verdict"]) == {"reduced"}
    assert list(rows["detail"]) == [
        "bf16 operands: B alone kept 8 bits",
        "fp16 operands: A alone kept 11 bits",
    ]


def test_results_are_named_by_their_stems():
    assert list(named_sources(["x/old.npy", "new.safetensors:c"])) == ["old", "new"]
    assert list(named_sources(["f.safetensors:c", "f.safetensors:d"])) == ["f:c", "f:d"]
    assert list(named_sources(["x/c.npy", "y/c.npy"])) == ["x/c.npy", "y/c.npy"]


def test_a_result_can_be_given_a_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=0.1.npy").touch()
    arguments = ["new=c.pt:k=1", "c.npy", "lr=0.1.npy", "low=lr=0.1.npy", "x/lr=2/d.npy"]
    assert named_sources(arguments) == {
        "new": "c.pt:k=1",
        "c": "c.npy",
        "lr=0.1": "lr=0.1.npy",
        "low": "lr=0.1.npy",
        "d": "x/lr=2/d.npy",
    }
    assert list(named_sources(["c=a.npy", "c.npy"])) == ["c", "c.npy"]
    for bad, message in [(["x=a.npy", "x=b.npy"], "named twice"), (["=a.npy"], "NAME=FILE")]:
        with pytest.raises(ValueError, match=message):
            named_sources(bad)


@pytest.mark.parametrize("integers", [np.int16, np.uint16])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_raw_bits_are_read_in_the_format_that_is_named(dtype, integers):
    a, b, c = (torch.from_numpy(each).to(dtype) for each in (A, B, B[0]))
    result = (a.double() @ b.double() + c).to(dtype)
    expected = parity.check(a, b, {"c": result}, addend=c)
    raw = [each.view(torch.int16).numpy().view(integers) for each in (a, b, result, c)]
    named = parity.check(*raw[:2], {"c": raw[2]}, dtype=dtype, addend=raw[3])
    implied = parity.check(a, b, {"c": raw[2]}, addend=raw[3])
    assert expected.ok and not named.info.notes
    assert named.results.equals(expected.results) and implied.results.equals(expected.results)
    unnamed = parity.check(*raw[:2], {"c": raw[2]}, addend=raw[3])
    assert unnamed.ok == (dtype == torch.bfloat16) and 'dtype="fp16"' in unnamed.info.notes[0]


def test_the_command_exits_by_the_level(tmp_path):
    tensors = {"a": A16, "b": B16, "fine": on_tensor_cores(Plan(), BF16)}
    for name, tensor in (tensors | {"narrow": on_tensor_cores(Plan(256, "narrow"), BF16)}).items():
        torch.save(tensor, tmp_path / f"{name}.pt")
    arguments = "check", "a.pt", "b.pt", "fine.pt", "narrow.pt"
    output = call(*arguments, "--explain", "--arch", "H100", "--out", "run", cwd=tmp_path)
    assert "narrow sums" in output and "width=256 merge=narrow (8 slices)" in output
    assert parity.read_run(tmp_path / "run").results["splits"][1] == 8
    output = call(*arguments, "--fail-on", "reduced", status=1, cwd=tmp_path)
    assert output.count("narrow sums") == 1
    assert output.endswith(f"Next: parity {' '.join(arguments)} --fail-on reduced --explain")
    assert "no pair" in call(*arguments[:4], "--fail-on", "different", status=3, cwd=tmp_path)
    assert "no RESULT" in call(*arguments, "--backends", "torch", status=2, cwd=tmp_path)

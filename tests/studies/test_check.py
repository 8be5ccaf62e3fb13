"""`parity check` and `parity.check`, on tensors as people save them."""

import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from program import call
from safetensors.torch import save_file

import parity
from parity.core.arch import ARCHS
from parity.core.formats import BF16, FP32
from parity.core.plan import Plan
from parity.kernel import twin
from parity.numerics.product import Product
from parity.numerics.tensors import cut_to_tf32
from parity.store.tensors import read_tensor
from parity.studies.check import result_names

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


def test_every_kind_of_file_gives_the_same_tensor(tmp_path):
    as_numpy = A16.view(torch.int16).numpy()
    np.save(tmp_path / "ml_dtypes.npy", as_numpy.view(ml_dtypes.bfloat16))
    np.save(tmp_path / "paddle.npy", as_numpy.view(np.uint16))
    torch.save(torch.nn.Parameter(A16), tmp_path / "bare.pt")
    torch.save({"x": A16, "y": B16}, tmp_path / "named.pt")
    save_file({"x": A16}, tmp_path / "one.safetensors")
    save_file({"x": A16, "y": B16}, tmp_path / "two.safetensors")
    names = "ml_dtypes.npy paddle.npy bare.pt named.pt:x one.safetensors two.safetensors:x"
    for name in names.split():
        assert torch.equal(read_tensor(f"{tmp_path}/{name}"), A16), name
    np.save(tmp_path / "big.npy", A.astype(">f4"))
    assert np.array_equal(read_tensor(f"{tmp_path}/big.npy"), A)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_bad_files_get_a_clear_error_and_run_nothing(tmp_path, recwarn):
    trap = Trap(tmp_path / "sprung")
    np.save(tmp_path / "objects.npy", np.array([trap]))
    torch.save(trap, tmp_path / "object.pt")
    (tmp_path / "x.pkl").write_bytes(pickle.dumps(trap))
    np.save(tmp_path / "ints.npy", np.arange(4))
    save_file({"x": A16, "y": B16}, tmp_path / "two.safetensors")
    np.save(tmp_path / "cut.npy", A)
    torch.save(A16, tmp_path / "cut.pt")
    save_file({"x": A16}, tmp_path / "cut.safetensors")
    for path in tmp_path.glob("cut.*"):
        path.write_bytes(path.read_bytes()[:-5000])
    messages = {
        **dict.fromkeys(["objects.npy", "object.pt", "x.pkl"], "pickle"),
        **dict.fromkeys(["cut.npy", "cut.pt", "cut.safetensors"], "cut short"),
        "ints.npy": "int64",
        "two.safetensors": "KEY, from: x, y",
        "two.safetensors:z": "unknown key",
        "missing.npy": "No such file",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            read_tensor(f"{tmp_path}/{name}")
    (tmp_path / "plain.pt").write_bytes(pickle.dumps(trap))
    with pytest.raises(ValueError, match="pickled object"):
        read_tensor(f"{tmp_path}/plain.pt")
    assert not trap.path.exists() and not recwarn


@pytest.mark.parametrize("suffix", ["npy", "pt", "safetensors"])
def test_a_file_cut_anywhere_is_called_damaged(tmp_path, suffix):
    path = tmp_path / f"x.{suffix}"
    np.save(tmp_path / "x.npy", A)
    torch.save(torch.from_numpy(A), tmp_path / "x.pt")
    save_file({"x": torch.from_numpy(A)}, tmp_path / "x.safetensors")
    whole = path.read_bytes()
    for size in (0, 3, 100, 3000, 9000, 60_000, 100_000, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"cut short|damaged"):
            read_tensor(str(path))


@pytest.mark.parametrize(
    ("a", "b", "options", "message"),
    [
        (A, B.T, {}, r"cannot multiply A \[32, 2048\] by B \[24, 2048\].*transposed"),
        (np.float32(1), B, {}, "cannot multiply"),
        (np.ones((2, 3, 4)), np.ones((5, 4, 3)), {}, "do not broadcast"),
        (A, B, {"dtype": "bf16"}, "do not fit --dtype bf16"),
        (A, B16, {}, "A is fp32 and B is bf16"),
        ("a.npy", B, {}, "not a path"),
    ],
)
def test_bad_operands_get_a_clear_error(a, b, options, message):
    with pytest.raises(ValueError, match=message):
        parity.check(a, b, {"c": A @ B}, **options)


def test_tensors_are_found_inside_lists_and_nested_keys(tmp_path):
    torch.save({"step": 3, "layers": [{"w": A16}, B16]}, tmp_path / "x.pt")
    assert torch.equal(read_tensor(f"{tmp_path}/x.pt:layers.0.w"), A16)
    with pytest.raises(ValueError, match=r"from: layers\.0\.w, layers\.1"):
        read_tensor(f"{tmp_path}/x.pt")
    with pytest.raises(ValueError, match="not one tensor"):
        parity.check([A16, B16], B16)


def test_a_widened_result_is_recognised_or_hinted_at():
    widened = {"c": on_tensor_cores(Plan(), BF16).float()}
    assert parity.check(A16, B16, widened, dtype="bf16").results["out_dtype"][0] == "bf16"
    assert "--out-dtype bf16" in parity.check(A16, B16, widened).info.notes[0]
    with pytest.raises(ValueError, match="some results fit"):
        parity.check(A16, B16, widened | {"d": on_tensor_cores(Plan(), FP32)}, dtype="bf16")
    assert "--out-dtype fp32" in parity.check(A, B, {"c": (A @ B).astype(float)}).info.notes[0]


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
    assert result_names(["x/old.npy", "new.safetensors:c"]) == ["old", "new"]
    assert result_names(["f.safetensors:c", "f.safetensors:d"]) == ["f:c", "f:d"]
    assert result_names(["x/c.npy", "y/c.npy"]) == ["x/c.npy", "y/c.npy"]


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
    assert "no pair" in call(*arguments[:4], "--fail-on", "different", status=3, cwd=tmp_path)
    assert "no RESULT" in call(*arguments, "--backends", "torch", status=2, cwd=tmp_path)

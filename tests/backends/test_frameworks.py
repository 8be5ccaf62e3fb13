"""Real PyTorch and Paddle on a CPU, each in its worker."""

import ast
import subprocess
import sys
import textwrap

import pytest
import torch
from program import ROOT
from safetensors.torch import save_file

import parity


@pytest.fixture(scope="module")
def edges():
    return parity.run("edges", device="cpu")


def rows_of(run, backend):
    return run.results[run.results["backend"] == backend].set_index("case")


def test_our_kernel_and_pytorch_are_never_blamed_falsely(edges):
    kernel, pytorch = rows_of(edges, "kernel"), rows_of(edges, "torch")
    declined = kernel[kernel["status"] != "ok"]
    assert set(declined["detail"]) == {"our kernel writes a dense output of its own"}
    assert declined.index.str.contains("/out").all()
    assert set(kernel.drop(declined.index)["verdict"]) == {"exact", "rounding"}
    assert set(pytorch["status"]) <= {"ok", "unsupported", "skipped"}
    (scaled_only,) = pytorch.filter(regex="bf16.*alpha=0/beta=0.5", axis="index").index
    ones = torch.ones(3, 32, 32, dtype=torch.bfloat16)
    ignores_beta = torch.baddbmm(ones, ones, ones, alpha=0, beta=0.5).equal(ones)
    assert pytorch.loc[scaled_only, "verdict"] == ("wrong" if ignores_beta else "exact")
    flagged = pytorch[pytorch["verdict"].isin(["reduced", "wrong"])].drop(
        scaled_only, errors="ignore"
    )
    # It adds these gradients up in 16 bits: matrix by matrix, tap by tap or sample by sample.
    in_parts = "bf16/nn/a_batch=8x1/b_batch=8/grad=a|^conv/.*16/.*/grad=[ab]"
    sums_batches = flagged.index.str.contains(in_parts)
    assert flagged.loc[sums_batches, "detail"].str.startswith("narrow sums").all()
    assert flagged.loc[~sums_batches, "detail"].str.startswith("flushed subnormals").all()


def test_extreme_scalars_on_extreme_inputs_are_not_wrong():
    sweep = {
        "op": "addmm",
        "shapes": "17x19x130",
        "addend": "row",
        "dtype": ["fp64", "fp32", "fp16", "bf16"],
        "inputs": ["huge", "subnormal", "nonfinite", "wide"],
        "alpha": [0, 1e-30, 1e-10, -0.3, 1000.1],
        "beta": [0, -1.7],
    }
    results = parity.run({"sweeps": [sweep]}, device="cpu").results
    assert list(results.loc[results["verdict"] == "wrong", "case"]) == []
    assert set(results.loc[results["backend"] == "kernel", "verdict"]) == {"exact", "rounding"}


@pytest.mark.parametrize(
    "form",
    [
        "grad=a",
        "grad=b",
        "grad=c",
        "vector=ab",
        "transpose=flag",
        "transpose=view",
        "transpose=copy",
        "pad=1",
        "step=2",
        "/offset=1",
        "addend_offset=1",
        "expand=ab",
        "out=yes",
        "b_batch=2x3",
        "alpha=-2",
        "^linear",
        "^baddbmm",
    ],
)
def test_each_form_runs_in_both_frameworks(edges, form):
    for backend in ("torch", "paddle"):
        rows = rows_of(edges, backend).filter(regex=form, axis="index")
        assert rows["verdict"].isin(["exact", "rounding"]).any()


def test_paddles_known_faults_are_found(edges):
    if edges.info.backends["paddle"]["version"] != "3.3.1":
        pytest.skip("these faults are known for Paddle 3.3.1")
    rows, batch = rows_of(edges, "paddle"), "a_batch=3/b_batch=3"
    assert rows.loc[f"bmm/32x32x0/fp32/nn/{batch}", "verdict"] == "wrong"
    assert rows.loc[f"baddbmm/32x32x0/fp32/nn/{batch}/addend=3x32x32", "status"] == "error"
    scaled = rows.filter(regex="fp64.*alpha=0.1", axis="index")
    assert set(scaled["op"]) == {"addmm", "baddbmm"} and set(scaled["verdict"]) == {"reduced"}
    assert scaled["detail"].str.startswith("narrowed scalar").all()
    assert rows.loc["matmul/4x5x6/fp32/nn/a_batch=0x1/b_batch=3", "verdict"] == "wrong"
    wrong = rows[rows["verdict"] == "wrong"]
    assert (wrong["k"] * wrong["batch"] == 0).all()


def test_a_missing_capability_is_unsupported_and_never_cast(edges):
    for backend in ("torch", "paddle"):
        widened = rows_of(edges, backend).filter(like="bf16:fp32", axis="index")
        assert set(widened["status"]) == {"unsupported"}
        assert widened["detail"].str.contains("out_dtype").all()


def test_a_call_that_both_frameworks_refuse_is_no_finding():
    # PyTorch refuses this alpha, and Paddle this addend.
    sweep = {"op": "addmm", "shapes": "2x2x2", "alpha": 1e300, "addend": "scalar"}
    run = parity.run({"backends": ["torch", "paddle"], "sweeps": [sweep]}, device="cpu")
    assert set(run.results["status"]) == {"unsupported"}
    assert run.results["detail"].str.startswith("both frameworks refuse").all()


def test_strides_alignment_and_padding_reach_the_call(tmp_path):
    (tmp_path / "spy.py").write_text(
        "def matmul(a, b):\n"
        "    assert a.stride() == (23, 2) and b.stride() == (2, 23), (a.stride(), b.stride())\n"
        "    assert a.data_ptr() % 64 == b.data_ptr() % 64 == 4\n"
        "    assert a.as_strided([1], [1], a.storage_offset() + 1).isnan()\n"
        "    return a @ b\n"
    )
    spy = {"kind": "python", "function": f"{tmp_path}/spy.py:matmul"}
    sweep = {"shapes": "4x5x10", "layout": "nt", "pad": 3, "step": 2, "offset": 1}
    results = parity.run({"backends": {"spy": spy}, "sweeps": [sweep]}, device="cpu").results
    assert list(results["status"]) == ["ok"], results["detail"][0]


def test_captured_operands_are_audited(tmp_path):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(24, 16), torch.nn.Linear(16, 8, bias=False))
    with parity.capture(tmp_path / "cases", operands=True):
        model(torch.randn(5, 24)).sum().backward()
    results = parity.run(tmp_path / "cases", device="cpu").results
    assert results["case"].str.contains("operands=").all() and len(results) >= 12
    assert set(results["verdict"]) <= {"exact", "rounding"}


def test_stored_operands_of_another_shape_stop_the_run(tmp_path):
    save_file({"a": torch.ones(2, 3), "b": torch.ones(3, 4)}, tmp_path / "x.safetensors")
    sweep = {"shapes": "2x4x5", "operands": str(tmp_path / "x.safetensors")}
    with pytest.raises(ValueError, match=r"a is \[2, 3\] in fp32, but .* needs \[2, 5\]"):
        parity.run({"sweeps": [sweep]}, device="cpu")


def test_out_dtype_goes_to_mm_with_a_strided_view_using_a_test_double():
    """No released Paddle has mm(out_dtype=), so only that one function is a double here."""
    script = """
        import paddle
        from parity.backends.calls import describe_call
        from parity.core.config import BackendSpec
        from parity.ops import parse_case
        from parity.worker.paddle_adapter import PaddleAdapter

        def double_of_mm(input, mat2, name=None, *, out_dtype=None):
            seen = str(mat2.dtype), list(mat2.shape), list(mat2.strides), str(out_dtype)
            print([*seen, mat2.data_ptr() == buffers["b"].data_ptr()])
            return paddle.empty([2, 3], out_dtype)

        paddle.mm = double_of_mm
        adapter = PaddleAdapter("cpu", {"flags": {}, "tf32": None, "threads": None})
        buffers = {"a": paddle.empty([8], "bfloat16"), "b": paddle.empty([12], "bfloat16")}
        case = parse_case("matmul/2x3x4/bf16:fp32/nt")
        request = describe_call(case, BackendSpec("paddle", "paddle"), "cpu")
        adapter.compute(request, buffers)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert ran.returncode == 0, ran.stderr
    seen = ast.literal_eval(ran.stdout.splitlines()[-1])
    assert seen == ["paddle.bfloat16", [4, 3], [1, 4], "paddle.float32", True]

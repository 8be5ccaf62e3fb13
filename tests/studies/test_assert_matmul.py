"""`parity.assert_matmul` and `run.ok`, on the tensors that tests have in hand."""

import subprocess
import sys

import pytest
import torch
from program import ROOT, environment

import parity
from parity.core.errors import SetupError
from parity.numerics import passes
from parity.numerics.tensors import cut_to_tf32

RANDOM = torch.Generator().manual_seed(0)
A, B = (torch.randn(shape, generator=RANDOM) for shape in ((48, 512), (512, 64)))
EXACT = (A.double() @ B.double()).float()
TF32 = cut_to_tf32(A, "even") @ cut_to_tf32(B, "even")
BAD_TILE = EXACT.clone()
BAD_TILE[16:32, 32:48] += 1000
BAD_TILE[20, 40] = 1e6


@pytest.mark.parametrize("allow", ["exact", "rounding", "reduced"])
def test_allow_is_the_worst_verdict_that_passes(allow, recwarn):
    results = {"exact": EXACT, "rounding": A @ B, "reduced": TF32, "wrong": BAD_TILE}
    allowed = True
    for verdict, result in results.items():
        if allowed:
            parity.assert_matmul(result, A, B, allow)
        else:
            with pytest.raises(AssertionError, match=f"is {verdict}"):
                parity.assert_matmul(result, A, B, allow)
        allowed &= verdict != allow
    assert not recwarn


def test_a_misspelt_allowance_or_a_missing_result_is_no_pass():
    with pytest.raises(ValueError, match="Did you mean 'reduced'"):
        parity.assert_matmul(EXACT, A, B, "reduce")
    with pytest.raises(ValueError, match="result holds object"):
        parity.assert_matmul(None, A, B)
    with pytest.raises(AssertionError, match=r"\[64, 48\], not \[48, 64\]"):
        parity.assert_matmul(EXACT.T, A, B)


def test_the_message_says_what_and_where(device):
    with pytest.raises(AssertionError) as failure:
        parity.assert_matmul(*(each.to(device) for each in (BAD_TILE, A, B)))
    lines = [line.strip() for line in str(failure.value).splitlines()]
    assert lines[0] == "matmul/48x64x512/fp32/nn is wrong"
    assert "region: rows 16-31, columns 32-47" in lines
    assert f"worst element: [20, 40] is 1000000.0, not {EXACT[20, 40].item()!r}" in lines


def test_a_pass_that_could_not_have_shown_a_fault_warns_at_the_caller():
    # The sum is near 32,768, where bf16's values lie 128 apart, and each term is about 1.
    a, b = (torch.rand(shape, generator=RANDOM).add(0.5).bfloat16() for shape in (2**15, 2**15))
    with pytest.warns(UserWarning, match="passed on weak evidence") as caught:
        parity.assert_matmul((a.double() @ b.double()).bfloat16(), a, b)
    assert caught[0].filename == __file__


def test_ok_is_what_the_command_would_say():
    assert parity.check(A, B, {"c": TF32}).ok
    assert not parity.check(A, B, {"c": EXACT, "d": BAD_TILE}).ok
    config = {"backends": ["kernel"], "sweeps": [{"shapes": "4x4x4"}]}
    run = parity.run(config, device="cpu")
    assert run.ok and isinstance(run, parity.Run)
    huge = {"backends": ["kernel"], "memory_budget": 1, "sweeps": [{"shapes": "4x4x4"}]}
    assert not parity.run(huge, device="cpu").ok  # nothing ran
    assert parity.read_run(ROOT / "reports/sample").ok


def test_the_example_passes():
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "-W", "error::UserWarning"]
    ran = subprocess.run(
        [*command, "examples/test_kernel.py"], cwd=ROOT, env=environment(), capture_output=True
    )
    assert ran.returncode == 0 and b"10 passed" in ran.stdout, ran.stdout.decode()


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_anything_with_dlpack_is_taken(device):
    a, b = A.to(device, torch.bfloat16), B.to(device, torch.bfloat16).T.contiguous().T
    run = parity.check(OnlyDLPack(a), OnlyDLPack(b), {"c": OnlyDLPack(a @ b)})
    assert run.results.equals(parity.check(a, b, {"c": a @ b}).results)
    assert (run.info.device, run.results["layout"][0]) == (device, "nt")


def test_paddle_tensors_are_taken_as_they_are():
    script = """
import paddle, parity
paddle.seed(0)
layer, x = paddle.nn.Linear(96, 24), paddle.randn([96, 40]).T[::2]
parity.assert_matmul(layer(x), x, layer.weight, addend=layer.bias)
x, weight = x.astype("bfloat16"), layer.weight.astype("bfloat16")
run = parity.check(x, weight, {"c": x.astype("float32") @ weight.astype("float32")})
assert run.ok and run.results["dtype"][0] == "bf16" and not run.info.notes
"""
    subprocess.run([sys.executable, "-c", script], env=environment(), check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_gpu_gives_the_rows_that_a_cpu_gives(dtype):
    a, b = A.to("cuda", dtype).requires_grad_(), B.to("cuda", dtype)[:, 1:]
    results = {"fine": a @ b, "short": a[:, :-1] @ b[:-1], "on the CPU": (a @ b).cpu()}
    there = parity.check(a, b, results)
    here = parity.check(a.cpu(), b.cpu(), {name: each.cpu() for name, each in results.items()})
    assert (there.info.device, here.info.device) == ("cuda", "cpu")
    columns = ["verdict", "max_ulp", "worst_index", "region", "input_hash", "output_hash"]
    assert there.results[columns].equals(here.results[columns])
    assert list(there.results["verdict"] == "wrong") == [False, True, False]
    assert parity.check(a, b, results, explain=True).info.device == "cpu"
    with torch.device("cuda"), torch.autocast("cuda"):
        assert parity.check(a, b, results).results.equals(there.results)


@pytest.mark.gpu
def test_with_no_cuda_compiler_the_cpu_judges(monkeypatch):
    def cpu_only(device, library=passes.library):
        if device == "cuda":
            raise SetupError("there is no nvcc.")
        return library(device)

    monkeypatch.setattr(passes, "library", cpu_only)
    run = parity.check(A.cuda(), B.cuda(), {"c": EXACT.cuda()})
    assert run.ok and run.info.device == "cpu" and "no nvcc" in run.info.notes[0]


@pytest.mark.gpu
def test_cupy_arrays_are_judged_on_the_gpu():
    cupy = pytest.importorskip("cupy")
    a, b, c = (cupy.asarray(each.numpy()) for each in (A, B, EXACT))
    run = parity.check(a[::-1], b, {"reversed": c[::-1], "plain": c})
    assert list(run.results["verdict"]) == ["exact", "wrong"] and run.info.device == "cuda"


@pytest.mark.gpu
def test_jax_arrays_are_judged_on_the_gpu(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jnp = pytest.importorskip("jax.numpy")
    a, b = (jnp.asarray(each.numpy(), jnp.bfloat16) for each in (A, B))
    run = parity.check(a, b, {"c": a @ b, "short": a[:, 1:] @ b[1:]})
    assert list(run.results["verdict"] == "wrong") == [False, True]
    assert (run.info.device, run.results["dtype"][0]) == ("cuda", "bf16")

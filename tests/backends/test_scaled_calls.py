"""FP8, int8, scales, groups and activations through the frameworks and users' functions."""

import json
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
import torch
from program import ROOT
from safetensors.torch import save_file

import parity
from parity.backends.calls import describe_call
from parity.core.config import BackendSpec
from parity.ops import parse_case
from parity.sweep import load_config

FP8 = {"shapes": "32x256x512", "dtype": "e4m3"}
GROUPS = {"shapes": "32x48x256", "groups": "7+0+25", "layout": "nt"}
SWEEPS = [
    FP8 | {"scales": ["tensor", "row", "1x128", "1x128:128x128"]},
    FP8 | {"b_dtype": "e5m2", "out_dtype": "fp16", "bias": True},
    FP8 | {"fast_accum": True, "scales": ["tensor", "1x128"]},
    GROUPS | {"dtype": ["bf16", "e4m3"]},
    {"shapes": "32x48x256", "dtype": "int8", "layout": "nt"},
    {
        "op": "linear",
        "shapes": "32x48x40",
        "bias": True,
        "activation": ["relu", "gelu", "gelu_tanh"],
    },
]


def in_numpy(a, b, c=0, scale_a=1, scale_b=1, offsets=None, activation="", **options):
    def scaled(values, scale):
        scale = np.atleast_2d(scale)
        for axis in (-2, -1):
            scale = scale.repeat(values.shape[axis] // scale.shape[axis], axis)
        return values.astype(float) * scale

    assert options.keys() <= {"out_dtype", "fast_accum"}
    total = scaled(a, scale_a) @ scaled(b, scale_b) + np.asarray(c, float)
    if offsets is not None:
        rows = np.arange(len(a))
        total = total[np.searchsorted(offsets, rows, "right"), rows]
    if activation:
        form = "tanh" if activation == "gelu_tanh" else "none"
        gelu = torch.nn.functional.gelu(torch.from_numpy(total), approximate=form).numpy()
        total = total.clip(0) if activation == "relu" else gelu
    return total.astype(options.get("out_dtype", a.dtype))


def with_a_stale_scale(a, b, scale_a, scale_b, **options):
    return in_numpy(a, b, scale_a=np.ravel(scale_a)[0], scale_b=scale_b, **options)


def audited(device):
    backends = {
        "kernel": {},
        "torch": {},
        "paddle": {},
        "healthy": {"function": in_numpy, "arrays": "numpy"},
        "plain": lambda a, b: a @ b,
    }
    if device == "cuda":
        del backends["paddle"], backends["kernel"]
    rows = parity.run({"backends": backends, "sweeps": SWEEPS}, device=device).results
    return {name: own.set_index("case") for name, own in rows.groupby("backend")}


@pytest.fixture(scope="module")
def rows():
    return audited("cpu")


def test_a_function_gets_each_keyword_that_its_case_has(rows):
    healthy = rows["healthy"]
    assert set(healthy["verdict"]) <= {"exact", "rounding"}, list(healthy["detail"])
    assert set(healthy["evidence"]) == {"probed"}
    assert set(rows["plain"]["label"]) == {"the function does not take these arguments"}


def test_the_twin_runs_every_case_and_passes_the_probe(rows):
    twin = rows["kernel"]
    assert set(twin["evidence"]) == {"probed"} and "wrong" not in set(twin["verdict"])


def test_pytorch_runs_what_it_has_and_names_what_it_lacks(rows):
    ran, rest = (rows["torch"].query(f"status {x} 'ok'") for x in ("==", "!="))
    assert set(ran["op"]) == {"scaled_mm", "grouped_mm", "matmul", "linear"}
    # On a CPU its one GELU is the erf form.
    assert list(ran.query("verdict not in ('exact', 'rounding')").index) == [
        "linear/32x48x40/fp32/nn/addend=48/activation=gelu_tanh"
    ]
    assert set(ran["evidence"]) == {"probed"} and "wrong" not in set(ran["verdict"])
    assert set(rest["status"]) == {"unsupported"} and rest["detail"].str.contains("_mm").all()


@pytest.mark.gpu
def test_pytorch_on_hopper_runs_every_kind_of_scale():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    rows = audited("cuda")["torch"]
    assert rows["status"].value_counts().to_dict() == {"ok": 11, "unsupported": 2}
    assert "wrong" not in set(rows["verdict"])


def test_paddle_on_a_cpu_says_why_it_runs_none(rows):
    assert set(rows["paddle"]["status"]) == {"unsupported"} and rows["paddle"]["detail"].all()


def test_paddles_calls_fit_its_signatures_using_test_doubles():
    """Only a GPU build runs these six functions, so each is a double that binds its arguments."""
    script = """
        import functools, inspect, json, sys, paddle
        from parity.ops.matmul import paddle_source
        from parity.worker.paddle_adapter import PaddleAdapter

        def double(name, signature, a, *arguments, **options):
            signature.bind(a, *arguments, **options)
            print("called", name, a.dtype)
            return a

        for special in set(paddle_source._SPECIALS.values()):
            *path, name = special.name.split(".")
            home = functools.reduce(getattr, path, paddle)
            signature = inspect.signature(getattr(home, name))
            setattr(home, name, functools.partial(double, name, signature))
        adapter = PaddleAdapter("cpu", {"flags": {}, "tf32": None, "threads": None})
        adapter.device = "cuda"
        for call in json.load(sys.stdin):
            forms = call["operands"].items()
            buffers = {role: adapter.empty([x["size"]], x["dtype"]) for role, x in forms}
            adapter.compute(call, buffers)
    """
    spec = BackendSpec("paddle", "paddle")
    weights = {"shapes": "2x32x64", "dtype": "fp16", "b_dtype": "int4", "scales": ["row", "1x64"]}
    cases = load_config({"sweeps": [*SWEEPS, weights]}).cases
    calls = [describe_call(case, spec, "cuda") for case in cases]
    given = json.dumps([call for call in calls if not call["source"].declined])
    command = [sys.executable, "-c", textwrap.dedent(script)]
    ran = subprocess.run(command, input=given, capture_output=True, text=True, cwd=ROOT)
    assert ran.returncode == 0, ran.stderr
    assert set(re.findall(r"called (\w+) paddle.(\w+)", ran.stdout)) == {
        ("fp8_fp8_half_gemm_fused", "float8_e4m3fn"),
        ("fp8_gemm_blockwise", "float8_e4m3fn"),
        ("batched_gemm", "bfloat16"),
        ("matmul", "int8"),
        ("weight_only_linear", "float16"),
        ("fused_linear_activation", "float32"),
    }


def test_stored_scales_are_used(tmp_path):
    case = parse_case("scaled_mm/2x16x16/e4m3:bf16/nt/scales=row:tensor")
    stored = {role: torch.ones(case.roles[role].shape).to(torch.float8_e4m3fn) for role in "ab"}
    stored |= {"scale_a": torch.tensor([[1.0], [3.0]]), "scale_b": torch.tensor([0.5])}
    save_file(stored, tmp_path / "x.safetensors")
    sweep = {"shapes": "2x16x16", "dtype": "e4m3", "scales": "row:tensor"}
    sweep["operands"] = str(tmp_path / "x.safetensors")
    backends = {"stale": {"function": with_a_stale_scale, "arrays": "numpy"}}
    config = {"backends": backends, "sweeps": [sweep], "probe": False}
    (row,) = parity.run(config, device="cpu").results.itertuples()
    assert (row.verdict, row.worst_value, row.worst_exact) == ("wrong", 8, 24)

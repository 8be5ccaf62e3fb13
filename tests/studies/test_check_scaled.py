"""`check` on FP8, FP4 and int8 operands, with scales, groups and activations."""

import ml_dtypes
import numpy as np
import pytest
import torch
from program import call

import parity
from parity.store.tensors import read_as_stored

M, N, K = 16, 24, 200
E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
E8M0, BF16 = ml_dtypes.float8_e8m0fnu, ml_dtypes.bfloat16


def draw(shape, dtype, seed=0):
    return (2 * np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def quantised(dtype, scale_type, block):
    """A, B, their scales, and the product. The last block of K is short."""
    a, b = draw((M, K), dtype), draw((K, N), dtype)
    blocks = -(-K // block)
    scale_a, scale_b = (
        np.exp2(draw(x, float) / 2).astype(scale_type) for x in ((M, blocks), (blocks, N))
    )
    left = a.astype(float) * scale_a.astype(float).repeat(block, 1)[:, :K]
    right = b.astype(float) * scale_b.astype(float).repeat(block, 0)[:K]
    return a, b, scale_a, scale_b, left @ right


def verdicts(run):
    return list(run.results["verdict"].replace("exact", "rounding"))


@pytest.mark.parametrize(
    ("dtype", "scale_type", "block", "name"),
    [
        (E4M3, np.float32, 128, "e4m3:bf16/nn/scales=1x128"),
        (E5M2, E8M0, 32, "e5m2:bf16/nn/scales=1x32"),  # MXFP8
        (E2M1, E8M0, 32, "e2m1:bf16/nn/scales=1x32"),  # MXFP4
        (E2M1, E4M3, 16, "e2m1:bf16/nn/scales=1x16"),  # NVFP4
    ],
)
def test_block_formats_are_judged_from_arrays_and_from_bytes(dtype, scale_type, block, name):
    a, b, scale_a, scale_b, right = quantised(dtype, scale_type, block)
    results = {"right": right.astype(BF16), "rolled": np.roll(right, 1, 0).astype(BF16)}
    run = parity.check(a, b, results, scale_a=scale_a, scale_b=scale_b)
    assert verdicts(run) == ["rounding", "wrong"] and name in run.results["case"][0]

    a, b, scale_a, scale_b = (
        x.view("u1") if x.itemsize == 1 else x for x in (a, b, scale_a, scale_b)
    )
    again = parity.check(a, b, results, name[:4], scale_a=scale_a, scale_b=scale_b)
    assert again.results.equals(run.results)


def test_the_command_takes_files_and_numbers(tmp_path):
    a, b, scale_a, _, _ = quantised(E2M1, E4M3, 16)
    b = b.astype(float)
    right = 0.3 * (a.astype(float) * scale_a.astype(float).repeat(16, 1)[:, :K]) @ b * 0.25
    files = {"a": a.astype("f"), "b": b, "scales": scale_a, "c": right.astype(BF16)}
    np.savez(tmp_path / "x.npz", **files)
    arguments = "check", "x.npz:a", "x.npz:b", "x.npz:c", "--dtype", "e2m1", "--alpha", 0.3
    arguments += "--scale-a", "x.npz:scales", "--scale-b"
    assert "read as e4m3" in call(*arguments, 0.25, cwd=tmp_path)
    assert "wrong" in call(*arguments, 4, cwd=tmp_path, status=1)


def test_an_e5m2_array_that_numpy_cannot_read_back_gets_the_fix(tmp_path):
    np.save(tmp_path / "a.npy", draw((M, K), E5M2))
    with pytest.raises(ValueError, match="uint8"):
        read_as_stored(str(tmp_path / "a.npy"))


def test_tensors_of_mixed_formats_with_a_bias_and_an_activation(device):
    a = torch.from_numpy(draw((M, K), "f")).to(device, torch.float8_e5m2)
    b = torch.from_numpy(draw((N, K), "f")).to(device, torch.float8_e4m3fn).T
    scale, bias = torch.rand(1, N, device=device), torch.randn(N, device=device).half()
    before = 0.125 * a.double() @ (b.double() * scale) + bias
    options = {"scale_a": 0.125, "scale_b": scale, "addend": bias, "activation": "ReLU"}
    parity.assert_matmul(before.relu().half(), a, b, **options)
    with pytest.raises(AssertionError, match=r"e5m2:fp16/nt.*e4m3/scales=tensor:row.* is wrong"):
        parity.assert_matmul(before.half(), a, b, **options)


def test_a_row_in_the_wrong_group_is_wrong():
    a, b = draw((M, K), "f"), draw((3, K, N), "f")
    results = {end: np.concatenate([a[:end] @ b[0], a[end:] @ b[2]]) for end in (5, 6)}
    run = parity.check(a, b, results, offsets=[5, 5, M])
    assert verdicts(run) == ["rounding", "wrong"] and "row 5" in run.results["region"][1]


def test_offsets_may_be_typed_as_a_list(tmp_path):
    a, b = draw((M, K), "f"), draw((3, K, N), "f")
    np.savez(tmp_path / "t.npz", a=a, b=b, c=np.concatenate([a[:5] @ b[0], a[5:] @ b[2]]))
    arguments = "check", "t.npz:a", "t.npz:b", "t.npz:c", "--offsets"
    assert "rounding" in call(*arguments, f"[5, 5, {M}]", cwd=tmp_path)
    assert "must not fall" in call(*arguments, f"9,5,{M}", cwd=tmp_path, status=2)
    assert "nor a list of integers" in call(*arguments, "2,x,8", cwd=tmp_path, status=2)


def test_int8_is_exact_or_wrong():
    a, b = ((15 * draw(shape, float)).astype("i1") for shape in ((M, K), (K, N)))
    right = a.astype(int) @ b.astype(int)
    results = {"right": right, "off by one": right + (right == right.max())}
    assert list(parity.check(a, b, results).results["verdict"]) == ["exact", "wrong"]


A, B, GROUPED = draw((M, K), E4M3), draw((K, N), E4M3), draw((3, K, N), E4M3)


@pytest.mark.parametrize(
    ("a", "b", "options", "said"),
    [
        (A, B, {"scale_a": np.ones(M)}, r"last sizes are \[16, 1\]"),
        (A, B, {"scale_a": np.ones((M, 3))}, r"\[16, 3\] does not fit A \[16, 200\]"),
        (A, B, {"scale_b": np.ones((N, 2))}, "looks transposed"),
        (A, B, {"scale_b": np.ones((2, 1, N))}, "its operand's rank"),
        (A, B, {"scale_a": 1e60}, "outside fp32's range"),
        (A.astype("f"), B.astype("f"), {"scale_a": 2}, "these are fp32.*`dtype`"),
        (A, GROUPED, {"offsets": [9, 4, M]}, r"must not fall, but \[1\] is 4 after 9"),
        (A, GROUPED, {"offsets": [-1, 4, M]}, "must not fall"),
        (A, GROUPED, {"offsets": [9, 4, 3]}, "look like sizes"),
        (A, GROUPED, {"offsets": [4, 9, M + 1]}, "overrun A: the last is 17"),
        (A, GROUPED, {"offsets": np.uint32([4, 9, 2**31])}, "uint32 values past int32"),
        (A, GROUPED, {"offsets": np.uint64([4, 9, M - 1])}, "Rows in no group"),
        (A, GROUPED, {"offsets": [0, 4, 9, M]}, "Drop the leading 0"),
        (A, GROUPED, {"offsets": [0.5, 4, M]}, "list of integers"),
        (A, B, {"offsets": [M]}, "one matrix for each group"),
        (A, GROUPED, {"offsets": [4, 9, M], "alpha": 2}, "groups takes no addend, alpha"),
        (draw((M, K), "f"), B, {"dtype": "e4m3"}, "A: .* do not fit dtype=.e4m3"),
        (np.full((M, K), 480.0), B, {"dtype": "e4m3"}, "A: .* do not fit dtype=.e4m3"),
        (np.full((M, K), np.inf), B, {"dtype": "e4m3"}, "A: .* do not fit dtype=.e4m3"),
        (np.full((M, K), 5.0), np.ones((K, N)), {"dtype": "e2m1"}, "A: .* do not fit dtype=.e2m1"),
        (
            np.full((M, K), np.nan),
            np.ones((K, N)),
            {"dtype": "e2m1"},
            "A: .* do not fit dtype=.e2m1",
        ),
        (np.full((M, K), 128), np.ones((K, N)), {"dtype": "int8"}, "A: .* do not fit dtype=.int8"),
        (np.full((M, K), 0x72, "u1"), B, {"dtype": "e2m1"}, "looks packed"),
        (A.view("u1"), B, {}, "say with `dtype`"),
        (A, B.astype(BF16), {}, "A is e4m3 and B is bf16"),
        (A, B, {"activation": "swish"}, "Choose from: relu"),
        (A.astype(E2M1), B.astype(E2M1), {"explain": True}, "replays e2m1"),
    ],
)
def test_what_does_not_fit_is_refused(a, b, options, said):
    with pytest.raises(ValueError, match=said):
        parity.check(a, b, {"c": np.zeros((M, N), BF16)}, **options)

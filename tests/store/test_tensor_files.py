"""Tensor files, as the real libraries save them."""

import argparse
import json
import pickle
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import parity
from parity.core.formats import FP16
from parity.store.tensors import read_as_stored, read_tensor

RANDOM = torch.Generator().manual_seed(0)
A, B = (torch.randn(shape, generator=RANDOM) for shape in ((24, 512), (512, 16)))
TENSORS = {
    name: {"a": A.to(dtype), "b": B.to(dtype), "c": A.to(dtype) @ B.to(dtype)}
    for name, dtype in {"fp32": torch.float, "fp16": torch.half, "bf16": torch.bfloat16}.items()
}
PADDLE_SAVES = """
import sys, numpy as np, paddle
from pathlib import Path
for folder in Path(sys.argv[1]).iterdir():
    tensors = {key: paddle.to_tensor(each) for key, each in np.load(folder / "bits.npz").items()}
    paddle.save(tensors, str(folder / "x.pdparams"))
    paddle.save(tensors, str(folder / "old.pdparams"), protocol=2)
    paddle.save({"step": np.int64(3), "net": [tensors]}, str(folder / "nested.pdopt"))
    for key, tensor in tensors.items():
        paddle.save(tensor, str(folder / f"{key}.pdtensor"))
        paddle.save(tensor.get_tensor(), str(folder / f"dense-{key}.pdtensor"))
    paddle.save(tensors["a"].T, str(folder / "transposed.pdtensor"))
    paddle.save(tensor.get_tensor(), str(folder / "binary.pdtensor"), use_binary_format=True)
"""
SOURCES = """
    {}.npy bits.npz:{} packed.NPZ:{} {}.pt x.pth:{} x.bin:{} old.bin:{} x.ckpt:state_dict.{}
    {}.safetensors x.safetensors:{} x.safetensors.index.json:{} x.bin.index.json:{}
    x.pdparams:{} old.pdparams:{} nested.pdopt:net.0.{} {}.pdtensor dense-{}.pdtensor
"""


def as_numpy(tensor, bf16_as):
    is_bf16 = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view(bf16_as) if is_bf16 else tensor.numpy()


def save_every_way(folder, tensors):
    folder.mkdir()
    np.savez(folder / "bits.npz", **{key: as_numpy(x, np.uint16) for key, x in tensors.items()})
    with (folder / "packed.NPZ").open("wb") as file:
        np.savez_compressed(file, **{key: as_numpy(x, np.int16) for key, x in tensors.items()})
    for key, tensor in tensors.items():
        np.save(folder / f"{key}.npy", as_numpy(tensor, ml_dtypes.bfloat16))
        torch.save(torch.nn.Parameter(tensor), folder / f"{key}.pt")
        torch.save({key: tensor}, folder / f"{key}.bin")
        save_file({key: tensor}, folder / f"{key}.safetensors")
    for suffix in ("bin", "safetensors"):
        index = {"metadata": {}, "weight_map": {key: f"{key}.{suffix}" for key in "abcd"}}
        (folder / f"x.{suffix}.index.json").write_text(json.dumps(index))
    torch.save(tensors, folder / "x.pth")
    torch.save(tensors, folder / "x.bin")
    torch.save(tensors, folder / "old.bin", _use_new_zipfile_serialization=False)
    torch.save({"epoch": 3, "ema": tensors, "state_dict": tensors}, folder / "x.ckpt")
    save_file(tensors, folder / "x.safetensors")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("tensors")
    for name, tensors in TENSORS.items():
        save_every_way(root / name, tensors)
    subprocess.run([sys.executable, "-c", PADDLE_SAVES, root], check=True)
    return root


@pytest.mark.parametrize("dtype", TENSORS)
def test_every_kind_of_file_gives_the_same_rows(saved, dtype):
    a, b, c = TENSORS[dtype].values()
    expected = parity.check(a, b, {"c": c})
    assert expected.ok
    for source in SOURCES.split():
        a, b, c = (read_as_stored(f"{saved / dtype}/{source.format(key)}") for key in "abc")
        assert parity.check(a, b, {"c": c}).results.equals(expected.results), source
    assert torch.equal(read_tensor(f"{saved / dtype}/transposed.pdtensor"), TENSORS[dtype]["a"].T)


def test_only_integers_can_be_the_bits_of_fp16(saved, tmp_path):
    half = TENSORS["fp16"]["a"]
    np.save(tmp_path / "x.npy", half.numpy().view(np.uint16).astype(">u2"))
    save_file({"a": half.view(torch.uint16)}, tmp_path / "x.safetensors")
    for name in ("x.npy", "x.safetensors"):
        assert torch.equal(read_tensor(f"{tmp_path}/{name}", FP16), half)
    for name in ("a.npy", "a.pdtensor"):
        assert read_tensor(f"{saved}/bf16/{name}", FP16).dtype == torch.bfloat16


def test_a_checkpoint_that_transformers_sharded_is_read(tmp_path):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=32, n_positions=8))
    model.save_pretrained(tmp_path, max_shard_size="8KB")
    found = read_tensor(f"{tmp_path}/model.safetensors.index.json:h.1.mlp.c_fc.weight")
    assert torch.equal(found, model.h[1].mlp.c_fc.weight)
    with pytest.raises(ValueError, match="no weight_map"):
        read_tensor(f"{tmp_path}/config.json")


def test_an_array_that_paddle_cut_into_pieces_is_joined(tmp_path):
    # Paddle does this from 1 GiB up, which is too much for a test to write.
    pieces = dict(zip(["w@@.0", "w@@.1"], np.array_split(A.numpy().ravel(), 2), strict=True))
    cuts = {"UnpackBigParamInfor@@": {"w": {"OriginShape": (24, 512), "slices": list(pieces)}}}
    (tmp_path / "x.pdparams").write_bytes(pickle.dumps(pieces | cuts, 2))
    assert torch.equal(read_tensor(f"{tmp_path}/x.pdparams"), A)


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_a_pickle_that_names_anything_else_is_refused_and_runs_nothing(tmp_path, recwarn):
    sprung = tmp_path / "sprung"
    trap = Call(open, str(sprung), "w")
    np.save(tmp_path / "x.npy", np.array([trap]))
    np.savez(tmp_path / "x.npz", a=np.array([trap]))
    torch.save({"a": A, "trap": trap}, tmp_path / "x.ckpt")
    torch.save(trap, tmp_path / "old.bin", _use_new_zipfile_serialization=False)
    pickled = {
        "x.pkl": trap,
        "plain.pt": trap,
        "x.pdparams": {"a": A.numpy(), "trap": trap},
        "eval.pdtensor": Call(eval, f"open({str(sprung)!r}, 'w')", {"data": A.numpy()}),
        "objects.pdtensor": np.array([1, "x"], dtype=object),
        "numpy.pdtensor": Call(np.save, str(sprung), 1),
    }
    for name, value in pickled.items():
        (tmp_path / name).write_bytes(pickle.dumps(value))
    files = set(tmp_path.iterdir())
    for path in files:
        with pytest.raises(ValueError) as refusal:
            read_tensor(str(path))
        assert "pickle" in str(refusal.value).replace(str(path), ""), path
    assert set(tmp_path.iterdir()) == files and not recwarn


def test_each_mistake_is_named(saved, tmp_path):
    torch.save(A, tmp_path / "four.pt", pickle_protocol=4)
    torch.save(A, tmp_path / "five.pt", pickle_protocol=5, _use_new_zipfile_serialization=False)
    torch.save({"a": A, "args": argparse.Namespace(lr=1)}, tmp_path / "args.ckpt")
    A.numpy().tofile(tmp_path / "raw.bin")
    np.save(tmp_path / "ints.npy", np.arange(4) << 40)
    (tmp_path / "lfs.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (tmp_path / "loop.json").write_text('{"weight_map": {"a": "loop.json", "b": "../b.npy"}}')
    loop = []
    loop += [loop] * 50
    (tmp_path / "loop.pdparams").write_bytes(pickle.dumps(loop))
    messages = {
        "four.pt": "pickle protocol 4.* no pickle_protocol",
        "five.pt": "pickle protocol 5",
        "args.ckpt:a": "argparse.Namespace",
        "raw.bin": "Raw values have no shape",
        "ints.npy": "int64",
        "lfs.safetensors": "git lfs pull",
        "loop.json:a": "no shard in its folder",
        "loop.json:b": "no shard in its folder",
        "loop.pdparams": "holds no tensor",
        "missing.npy": "No such file",
        saved / "fp32/x.safetensors": "KEY, from: a, b, c",
        saved / "fp32/x.pdparams:z": "unknown key 'z'",
        saved / "fp32/x.ckpt:b": "Did you mean 'ema.b'",
        saved / "fp32/x.bin.index.json:d": r"cannot read .*d\.bin",
        saved / "fp32/a.npy:a": "Remove :a",
        saved / "fp32/binary.pdtensor": "use_binary_format",
    }
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            read_tensor(str(tmp_path / name))


@pytest.mark.parametrize(
    "source", ["a.npy", "bits.npz:a", "a.pt", "old.bin:c", "a.safetensors", "x.pdparams:a"]
)
def test_a_file_cut_anywhere_is_called_damaged(saved, tmp_path, source):
    name = source.partition(":")[0]
    whole = (saved / "fp32" / name).read_bytes()
    for size in (0, 3, 100, 3000, 9000, len(whole) // 2, len(whole) - 1):
        (tmp_path / name).write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"cut short|damaged"):
            read_tensor(f"{tmp_path}/{source}")

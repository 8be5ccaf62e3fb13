"""`trace`, `report` and `align` on the ranks of a training job."""

import shutil

import pandas as pd
import pytest
import warm
from program import call
from torchrun import torchrun

import parity

SCRIPT = """
import hashlib, os, sys
import torch
import torch.distributed as dist

kind, mistake = sys.argv[1:]
dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.Linear(24, 24) for _ in range(3)))
if mistake == "scale" and rank == 1:
    model[1].register_forward_pre_hook(lambda _, given: given[0] * 1.5)
if mistake == "raise" and rank == 1:
    raise ValueError
if kind == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif kind == "fsdp":
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    for each in (*model, model):
        fully_shard(each, mesh=mesh)
torch.manual_seed(1 + rank)
hashed = hashlib.sha256()
for step in range(3):
    model.zero_grad()
    out = model(torch.randn(16, 24))
    out.square().mean().backward()
    with torch.no_grad():
        for each in model.parameters():
            each -= 0.5 * each.grad
    hashed.update(repr(out.tolist()).encode())
with open(f"bits-{rank}", "w") as file:
    file.write(hashed.hexdigest())
dist.barrier()
dist.destroy_process_group()
"""
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo"}


def trace(folder, out, *arguments, status=0):
    (folder / "train.py").write_text(SCRIPT)
    command = "trace", "--out", out, "--python", warm.python("torch"), "train.py", *arguments
    return torchrun(folder, 2, *command, status=status, env=LOOPBACK)


def take_bits(folder):
    paths = [folder / f"bits-{rank}" for rank in (0, 1)]
    bits = [path.read_text() for path in paths]
    for path in paths:
        path.unlink()
    return bits


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=pytest.mark.long)])
def test_a_job_keeps_its_bits_and_a_mistake_on_rank_1_is_named_there(tmp_path, kind):
    assert trace(tmp_path, "good", kind, "none").count("Nothing is wrong") == 1
    traced = take_bits(tmp_path)
    torchrun(tmp_path, 2, kind, "none", program=["train.py"], env=LOOPBACK)
    assert take_bits(tmp_path) == traced
    assert call("report", "good", cwd=tmp_path).startswith("On each of 2 ranks: Nothing is wrong")
    assert parity.align(tmp_path / "good", tmp_path / "good").ok

    trace(tmp_path, "bad", kind, "scale")
    output = call("align", "good", "bad", "--out", "aligned", cwd=tmp_path, status=1)
    assert output.startswith("On rank 1 of 2:")
    assert "call 1 " in output.split("The other ranks")[0]
    calls = pd.read_csv(tmp_path / "aligned/calls.csv")
    first_step = calls[calls["call_a"] < 3]
    assert set(first_step.loc[first_step["origin"] != "none", "rank"]) == {1}

    refused = call("align", "good", "bad/rank-0", cwd=tmp_path, status=2)
    assert "good holds 2 ranks and bad/rank-0 no ranks" in refused
    shutil.rmtree(tmp_path / "bad/rank-1")  # as if it lay on another machine
    assert "lacks rank-1, of 2 ranks" in call("report", "bad", cwd=tmp_path, status=2)


@pytest.mark.long
def test_a_script_that_fails_on_one_rank_ends_the_job(tmp_path):
    output = trace(tmp_path, "out", "ddp", "raise", status=1)
    assert "the job did not finish" in output
    assert "Nothing is wrong" not in output
    assert "The program" in call("report", "out", cwd=tmp_path, status=3)

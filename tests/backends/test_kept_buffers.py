"""A function may return the same memory each time. Its faults must still show."""

import pandas as pd
import pytest
from program import call

import parity

KERNELS = """
import numpy as np
import torch

kept = {}
arena = np.zeros(2**22)

def buffer_for(product):
    key = product.shape, product.dtype
    return kept.setdefault(key, torch.zeros_like(product))

def whole(a, b):
    product = (a.double() @ b.double()).to(a.dtype)
    return buffer_for(product).copy_(product)

def view(a, b):
    product = (a.double() @ b.double()).to(a.dtype).detach()
    if product.numel() > 2**20:
        return product
    if a.dtype not in kept:
        kept[a.dtype] = a.new_empty(2**20 + 8)
    return kept[a.dtype][8 : 8 + product.numel()].view(product.shape).copy_(product)

def in_numpy(a, b):
    return np.matmul(a, b, out=np.ndarray((len(a), b.shape[1]), a.dtype, arena))

def in_paddle(a, b):
    import paddle

    product = (a @ b).cpu()
    if product.shape not in kept:
        kept[product.shape] = paddle.zeros(list(product.shape))
    paddle.assign(product.numpy(), kept[product.shape])
    return torch.from_dlpack(kept[product.shape])

def first_call_only(a, b):
    return kept.setdefault((len(a), b.shape[1]), a @ b)

def corner_unwritten(a, b):
    out = a.new_empty(len(a), b.shape[1])
    out.view(-1)[:-1] = (a @ b).view(-1)[:-1]
    return out

def into_operand(a, b):
    return a[:, : b.shape[1]].copy_(a @ b)
"""
HEALTHY = ["whole", "view", "in_numpy"]
FAULTY = ["first_call_only", "corner_unwritten", "into_operand"]


@pytest.fixture
def kernels(tmp_path):
    (tmp_path / "kernels.py").write_text(KERNELS)
    return tmp_path / "kernels.py"


def test_a_kept_buffer_is_healthy_and_hides_no_fault(kernels, device):
    healthy = HEALTHY + ["in_paddle"] * (device == "cpu")
    backends = {name: {"function": f"{kernels}:{name}"} for name in healthy + FAULTY}
    backends["in_numpy"]["arrays"] = "numpy"
    sweep = {"shapes": ["24x16x80", "24x16x600"]}
    rows = parity.run({"backends": backends, "pairs": [], "sweeps": [sweep]}, device=device).results
    for row in rows.itertuples():
        wanted = {"wrong"} if row.backend in FAULTY else {"exact", "rounding"}
        assert row.verdict in wanted, (row.backend, row.detail)
        assert row.backend in FAULTY or row.evidence == "probed"
    assert set(rows.query("backend == 'into_operand'")["label"]) == {"operand changed"}


def test_a_hunt_finds_nothing_in_a_kept_buffer(kernels, tmp_path):
    call("hunt", "--function", f"{kernels}:view", "--seconds", 2, "--device", "cpu", cwd=tmp_path)


def test_a_kept_buffer_is_invariant(kernels):
    arguments = "--function", f"{kernels}:view", "--n", 8, "--k", 16, "--out", "found"
    call("invariance", *arguments, "--device", "cpu", cwd=kernels.parent)
    rows = pd.read_csv(kernels.parent / "found/invariance.csv").query("backend == 'view'")
    assert rows["row_hash"].nunique() == 1 and rows["same_when_repeated"].all()

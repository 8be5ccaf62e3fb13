"""A fault of cuBLAS itself, found among healthy products."""

import os

import pytest
import torch
from program import call

import parity

pytestmark = pytest.mark.gpu

SCRIPT = """
import numpy as np
{imports}
random = np.random.default_rng(5)

def operand(*shape):
    bits = random.standard_normal(shape, dtype=np.float32).view(np.uint32) >> 16
    return {tensor}

shapes = (256, 256, 4096), (128, 128, 11520), (128, 128, 11528), (64, 768, 768), (2048, 2048, 2048)
for m, n, k in shapes:
    framework.matmul(operand(m, k), operand(k, n))
"""
FRAMEWORKS = {
    "torch": "framework.from_numpy(bits.astype(np.int16)).view(framework.bfloat16).cuda()",
    "paddle": "framework.to_tensor(bits.astype(np.uint16))",
}


def loses_the_tail():
    """Found without parity: a sum whose only terms are its last eight."""
    a, b = (torch.ones(shape, device="cuda").bfloat16() for shape in ((128, 11528), (11528, 128)))
    a[:, :-8] = 0
    return bool(((a @ b) != 8).any())


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_lost_tail_is_flagged_and_no_other_call(tmp_path, framework):
    python = os.environ.get("PARITY_PADDLE_PYTHON")
    if framework == "paddle" and not python:
        pytest.skip("needs PARITY_PADDLE_PYTHON, an interpreter with a GPU build of Paddle")
    if not loses_the_tail():
        pytest.skip("this cuBLAS does not have the fault")
    script = tmp_path / "script.py"
    imports = f"import {framework} as framework"
    script.write_text(SCRIPT.format(imports=imports, tensor=FRAMEWORKS[framework]))
    flags = ["--python", python] if framework == "paddle" else []
    output = call("trace", "--out", tmp_path / "trace", *flags, script, status=1)
    rows = parity.read_run(tmp_path / "trace").results
    assert rows["verdict"].tolist() == ["rounding", "rounding", "wrong", "rounding", "rounding"]
    assert set(rows["fidelity"]) == {"measured"}
    assert rows["label"][2] == "dropped terms"
    assert "call 2" in output


def test_backward_calls_know_their_layers(tmp_path):
    """On a GPU they are made by another thread."""
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.Linear(96, 32)).cuda()
    with parity.trace(tmp_path):
        with torch.autocast("cuda", torch.bfloat16):
            output = model(torch.randn(48, 64, device="cuda"))
        output.square().sum().backward()
    rows = parity.read_run(tmp_path).results
    assert rows["layer"].tolist() == ["0", "1", "1", "1", "0"]
    assert set(rows["verdict"]) <= {"exact", "rounding"}

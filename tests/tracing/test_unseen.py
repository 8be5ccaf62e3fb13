"""Compiled code and child processes are counted, named, and in the first line."""

import multiprocessing
import os
import platform
import subprocess
import sys

import pytest
import torch
from program import call

import parity

pytestmark = pytest.mark.filterwarnings("ignore")

COMPILED = """
import os, sys, torch
assert "torch._dynamo" not in sys.modules  # which reads variables as it is imported
os.environ["TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS"] = "0"
import torch._inductor.config
torch._inductor.config.cpp.vec_isa_ok = False  # trying each instruction set is slow
def products(x, a, b):
    return x @ x, torch.bmm(a, b)  # Inductor calls the first, and makes a loop of the second
operands = torch.randn(8, 8), torch.randn(4, 1, 16), torch.randn(4, 16, 1)
compiled = torch.compile(products, fullgraph=True)
for _ in range(2):
    torch.testing.assert_close(compiled(*operands), products(*operands))
"""


def test_compiled_products_are_seen_or_named(tmp_path):
    (tmp_path / "script.py").write_text(COMPILED)
    output = call("trace", "--out", "t", "script.py", cwd=tmp_path)
    run = parity.read_run(tmp_path / "t")
    assert run.results["op"].tolist() == ["matmul", "matmul", "bmm"] * 2
    assert run.info.config["unrecorded"] == {"compiled code (torch.compile)": 2}
    assert output.startswith("No fault was seen in 6 results; 2 compiled calls were not seen.")
    assert "TORCH_COMPILE_DISABLE=1" in output


def process(method):
    child = multiprocessing.get_context(method).Process(target=os.getpid)
    child.start()
    child.kill()
    child.join()


def fork():
    os.waitpid(os.fork() or os._exit(0), 0)


@pytest.mark.parametrize(
    ("start", "name"),
    [
        (lambda: process("fork"), "multiprocessing"),
        (lambda: process("spawn"), "multiprocessing"),
        (fork, "os.fork"),
        (lambda: os.system("true"), "os.system"),
        (lambda: subprocess.run(["/bin/sh", "-c", "true"], close_fds=False), "sh"),
        (lambda: subprocess.run("KEY=secret true", shell=True), "subprocess"),
    ],
)
def test_each_child_process_is_counted_once(tmp_path, start, name):
    with parity.trace(tmp_path):
        torch.ones(2, 2) @ torch.ones(2, 2)
        start()
    assert parity.read_run(tmp_path).info.config["unrecorded"] == {f"a child process ({name})": 1}
    assert "in 1 result; 1 child process was not seen" in (tmp_path / "summary.md").read_text()


def test_a_pool_from_before_is_counted_and_a_look_at_the_machine_is_not(tmp_path):
    with multiprocessing.get_context("fork").Pool(2), parity.capture(tmp_path) as seen:
        assert platform._syscmd_file(sys.executable) is not None
    assert seen.notes == {"not recorded: a child process (multiprocessing)": 2}


def test_a_script_that_only_launches_another_has_not_passed(tmp_path):
    (tmp_path / "script.py").write_text("import os; os.execv('/bin/sh', ['sh', '-c', 'true'])")
    output = call("trace", "--out", "t", "script.py", cwd=tmp_path, status=3)
    assert output.startswith("Nothing was judged: no matmul was recorded; 1 child process was not")


@pytest.mark.gpu
def test_compiled_code_keeps_its_bits_on_a_gpu(tmp_path):
    pytest.importorskip("triton")
    source = """
import sys, torch, triton, triton.language as tl
@triton.jit
def copy(source, target):
    tl.store(target, tl.load(source))
torch.manual_seed(0)
layer, x = torch.nn.Linear(64, 64).cuda(), torch.randn(8, 64, device="cuda")
y = torch.compile(lambda x: layer(x).tanh())(x)
y.sum().backward()
copy[(1,)](y.detach(), x)
torch.save([x, y.detach(), layer.weight.grad], sys.argv[1])
"""
    (tmp_path / "script.py").write_text(source)
    call("trace", "--out", "t", "script.py", "traced", cwd=tmp_path)
    subprocess.run([sys.executable, "script.py", "plain"], cwd=tmp_path, check=True)
    assert all(map(torch.equal, torch.load(tmp_path / "traced"), torch.load(tmp_path / "plain")))
    unrecorded = parity.read_run(tmp_path / "t").info.config["unrecorded"]
    assert unrecorded == {"compiled code (torch.compile)": 2, "compiled code (Triton)": 1}

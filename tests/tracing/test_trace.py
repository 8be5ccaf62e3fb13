"""Recording and judging a PyTorch program, in this process and through the command."""

import os
import re
import select
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import warm
from program import call, environment
from torch import nn
from torch.utils.checkpoint import checkpoint

import parity
from parity.core.errors import InputError
from parity.ops import parse_case
from parity.tracing import collector


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows(folder):
    return parity.read_run(folder).results


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x))


def test_calls_come_in_order_with_their_layers_and_the_same_bits(tmp_path):
    model, x = Model(), torch.randn(5, 8)

    def step():
        loss = model(x).square().sum()
        return loss, *torch.autograd.grad(loss, list(model.parameters())), torch.get_rng_state()

    with parity.trace(tmp_path):
        traced = step()
    assert all(map(torch.equal, traced, step()))
    found = rows(tmp_path)
    forward = ["body.0", "body.2", "head"]
    assert found["layer"].tolist() == [*forward, "head", "head", "body.2", "body.2", "body.0"]
    assert found["call"].tolist() == [parse_case(x).call for x in found["case"]] == [*range(8)]
    assert set(found["backend"]) == {"torch"} and set(found["verdict"]) <= {"exact", "rounding"}


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [
        (torch.no_grad, "fp32"),
        (torch.inference_mode, "fp32"),
        (lambda: torch.autocast("cpu"), "bf16"),
        (lambda: torch.device("cpu"), "fp32"),
    ],
)
def test_modes_and_a_part_of_a_model_called_by_itself(tmp_path, mode, dtype):
    model = Model()
    with mode(), parity.trace(tmp_path):
        model.body(torch.randn(2, 3, 8))
    assert rows(tmp_path)[["layer", "dtype"]].to_numpy().tolist() == [
        ["body.0", dtype],
        ["body.2", dtype],
    ]


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputed_calls_keep_their_layers(tmp_path, reentrant):
    model, x = Model(), torch.randn(5, 8, requires_grad=True)
    with parity.trace(tmp_path):
        checkpoint(model, x, use_reentrant=reentrant).sum().backward()
    layers = rows(tmp_path)["layer"].tolist()
    assert layers.count("body.0") == layers.count("body.2") == 4 and "" not in layers


def test_threads(tmp_path):
    model = Model()
    threads = [threading.Thread(target=model, args=[torch.randn(n, 8)]) for n in range(2, 6)]
    with parity.trace(tmp_path):
        for each in threads:
            each.start()
        for each in threads:
            each.join()
    assert set(rows(tmp_path).groupby("m")["layer"].agg(tuple)) == {("body.0", "body.2", "head")}
    assert "wrong" not in set(rows(tmp_path)["verdict"])


def test_every_form_of_a_healthy_call_passes(tmp_path):
    r = torch.randn
    with parity.trace(tmp_path):
        r(2, 4) @ r(4), r(4) @ r(4), r(0, 4) @ r(4, 3), r(2, 0) @ r(0, 3)
        r(2, 8)[:, ::2] @ r(3, 6)[:, :4].T
        r(5, 2, 4).bmm(r(4, 3).expand(5, 4, 3)), r(2, 4).expand(5, 2, 4).bmm(r(5, 4, 3))
        r(2, 3).addmm_(r(2, 4), r(4, 3), alpha=0.5, beta=2)
        torch.mm(r(2, 4).double(), r(4, 3).double(), out=r(2, 3).double())
        torch.baddbmm(r(2, 3).fill_(-torch.inf).triu(1), r(5, 2, 4), r(5, 4, 3))
        torch.ones(1, 1).expand(2, 4) @ r(4, 3)
        torch.vmap(torch.mm)(r(5, 2, 4), r(5, 4, 3))
    run = parity.read_run(tmp_path)
    assert (len(run.results), run.info.notes) == (12, [])
    assert set(run.results["verdict"]) <= {"exact", "rounding"}
    assert set(parity.align(tmp_path, tmp_path).calls["origin"]) == {"none"}


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_one_bad_element_of_a_large_result_is_seen(tmp_path):
    def faulty_mm(a, b):
        result = torch.addmm(a.new_zeros(()), a, b)
        if result.shape == (700, 500):
            result[613, 401] += 0.5
        return result

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", faulty_mm, "CPU")
    try:
        with parity.trace(tmp_path):
            for m in (699, 700, 701):
                torch.randn(m, 32) @ torch.randn(32, 500)
    finally:
        library._destroy()
    assert rows(tmp_path)["verdict"].tolist() == ["rounding", "wrong", "rounding"]
    assert rows(tmp_path)["worst_index"][1] == "[613, 401]"
    assert "rounding alone makes max ULP" not in (tmp_path / "summary.md").read_text()
    assert parity.align(tmp_path, tmp_path).exit_status() == 1


def test_a_large_max_ulp_of_a_healthy_call_is_kept_and_not_shown(tmp_path):
    a, b = torch.rand(32, 4), torch.rand(4, 32)
    with parity.trace(tmp_path):
        torch.cat([a, -1.001 * a], 1) @ torch.cat([b, b])
    assert rows(tmp_path)["max_ulp"].item() > 100
    output = call("report", tmp_path)
    assert output.startswith("Nothing is wrong") and "ULP" not in output


def test_a_call_with_weak_evidence_is_named(tmp_path):
    with parity.trace(tmp_path):
        torch.randn(32, 32) @ torch.randn(32, 32)
        torch.ones(4, 2048).bfloat16() @ torch.ones(2048, 4).bfloat16()
    assert rows(tmp_path)["evidence"].tolist() == ["statistical", "weak"]
    weak = rows(tmp_path)["call"][1]
    assert re.findall(r"weak +call (\d+)", call("report", tmp_path)) == [str(weak)]


def test_what_cannot_be_recorded_is_counted_with_the_way_to_expose_it(tmp_path):
    q = torch.randn(1, 2, 4, 8)
    with parity.trace(tmp_path):
        nn.functional.scaled_dot_product_attention(*[q.double()] * 3)
        torch.addmv(torch.randn(4), q[0, 0], torch.randn(8))
    attention, another = parity.read_run(tmp_path).info.notes
    assert "attention in fp64 (attention), 1 call." in attention and "16 or 32 bits" in attention
    assert "aten.addmv" in another


def test_subclasses_of_tensors_are_recorded(tmp_path):
    class Image(torch.Tensor):
        pass

    class Weight(nn.Parameter):
        pass

    with parity.trace(tmp_path):
        torch.randn(3, 4).as_subclass(Image) @ torch.randn(4, 5)
        torch.randn(2, 4) @ Weight(torch.randn(4, 5))
    assert rows(tmp_path)["m"].tolist() == [3, 2]


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_layer_is_counted(tmp_path):
    layer = torch.ao.nn.quantized.dynamic.Linear(8, 8)
    with parity.trace(tmp_path):
        layer(torch.randn(2, 8))
    unrecorded = parity.read_run(tmp_path).info.config["unrecorded"]
    assert unrecorded == {"packed weights (quantized.linear_dynamic)": 1}


def test_a_block_that_raises_keeps_its_trace(tmp_path):
    with pytest.raises(RuntimeError, match="cannot be multiplied"), parity.trace(tmp_path):
        torch.ones(2, 2) @ torch.ones(2, 2) @ torch.ones(3, 3)
    assert len(rows(tmp_path)) == 1
    assert parity.align(tmp_path, tmp_path).exit_status() == 3
    assert call("report", tmp_path, status=3).startswith("The program raised RuntimeError.")
    with pytest.raises(InputError, match="overwritten"), parity.trace(tmp_path):
        pass


def test_a_call_of_any_size_keeps_at_most_256_kib(tmp_path):
    with parity.trace(tmp_path):
        torch.addmm(*torch.randn(3, 768, 768))  # every axis fills all the bins
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 256 * 1024


def run_script(folder, source, *arguments, status=0):
    (folder / "script.py").write_text(source)
    return call("trace", "--out", "t", "script.py", *arguments, cwd=folder, status=status)


def test_a_script_gets_its_arguments_and_its_threads_outlive_it(tmp_path):
    (tmp_path / "sibling.py").write_text("SIZE = 3")
    source = """
import sys, threading, time
assert not {"torch", "numpy", "parity"} & set(sys.modules)
import torch, sibling
def later():
    time.sleep(0.2)
    torch.ones(sibling.SIZE, 2) @ torch.ones(2, 2)
if __name__ == "__main__":
    print("given", sys.argv)
    threading.Thread(target=later).start()
    sys.exit(0)
"""
    output = run_script(tmp_path, source, "--out", "x", "-h")
    assert "given ['script.py', '--out', 'x', '-h']" in output
    assert rows(tmp_path / "t")["m"].tolist() == [3]


def test_ctrl_c_lets_the_script_tidy_up(tmp_path):
    source = """
import os, pathlib, signal, time
time.sleep(0.5)
os.kill(os.getppid(), signal.SIGINT)
time.sleep(2)
pathlib.Path("checkpoint").touch()
"""
    assert "calls so far are kept" in run_script(tmp_path, source, status=130)
    assert (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize(
    ("number", "is_wrapped"),
    [(signal.SIGTERM, False), (signal.SIGKILL, False), (signal.SIGKILL, True)],
)
def test_the_script_ends_when_its_trace_is_killed(tmp_path, number, is_wrapped):
    (tmp_path / "script.py").write_text("""
import os, pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(pathlib.Path("checkpoint").touch()))
print(os.getppid(), flush=True)
time.sleep(100)
""")
    wrapper = tmp_path / "python"
    wrapper.write_text(f'#!/bin/sh\n"{sys.executable}" "$@"\nexit\n')
    wrapper.chmod(0o755)
    flags = ["--python", wrapper] * is_wrapped
    command = [warm.python("parity"), "-m", "parity", "trace", "--out", "t", *flags, "script.py"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment(), stdout=subprocess.PIPE) as ran:
        parent = int(ran.stdout.readline())
        os.kill(psutil.Process(parent).ppid() if is_wrapped else parent, number)
        # The script holds the pipe open for as long as it lives.
        assert select.select([ran.stdout], [], [], 20)[0] and not ran.stdout.read()
    assert ran.returncode == (130 if number == signal.SIGTERM else -number)
    assert (tmp_path / "checkpoint").exists() == (number == signal.SIGTERM)
    assert parity.read_run(tmp_path / "t").info.config["failure"]


def test_a_script_with_no_matmul_has_not_passed(tmp_path):
    assert "no matmul" in run_script(tmp_path, "print(1)", status=3)
    assert "holds no matmul" in call("align", "t", "t", cwd=tmp_path, status=3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["nothing.py"], "is not a file"),
        (["cells.ipynb"], "is a notebook"),
        (["--python", "/no/python", __file__], "not a program"),
        (["--python", "true", __file__], "is not Python"),
        (["--python", "./cells.ipynb", __file__], "is not Python"),
    ],
)
def test_bad_input_is_refused_before_the_slow_imports(tmp_path, flags, message):
    (tmp_path / "cells.ipynb").write_text('{"cells": []}')
    (tmp_path / "cells.ipynb").chmod(0o755)
    listing_imports = {"env": {"PYTHONPROFILEIMPORTTIME": "1"}, "fresh": True}
    output = call("trace", "--out", "t", *flags, cwd=tmp_path, status=2, **listing_imports)
    assert message in output
    imported = set(re.findall(r"\| (\w+)", output))
    assert "typer" in imported and not imported & {"torch", "numpy", "pandas"}
    assert not (tmp_path / "t").exists()


PADDLE = """
import os, sys, numpy as np, paddle
paddle.seed(0)
def r(*shape):
    x = paddle.randn(shape)
    x.stop_gradient = False
    return x
layer, x = paddle.nn.Sequential(paddle.nn.Linear(4, 3)), r(2, 5, 4)
results = [
    layer(x), x @ r(4, 3), x.matmul(r(3, 4), transpose_y=True), paddle.bmm(x, r(2, 4, 3)),
    paddle.linalg.matmul(r(4, 5), y=r(2, 3, 4), transpose_x=True, transpose_y=True),
    paddle.addmm(r(5, 3), r(5, 4), r(4, 3), beta=2.0, alpha=0.5), paddle.mv(r(5, 4), r(4)),
    paddle.dot(r(4), r(4)), paddle.mm(r(4, 5).T, r(4, 3)), paddle.matmul(r(4), r(2, 4, 3)),
    paddle.randn([5, 4]) @ r(4, 3), paddle.einsum("bik,bjk->bji", x, r(2, 3, 4)),
]
paddle.add_n([each.square().sum() for each in results]).backward()
paddle.jit.to_static(paddle.nn.Linear(4, 3), full_graph=False)(x)  # too small to be compiled
paddle.nn.functional.conv2d_transpose(r(1, 1, 3, 3), r(1, 1, 2, 2))
np.save(sys.argv[1], np.concatenate([y.numpy().ravel() for y in (*results, x.grad)]))
assert "torch" not in sys.modules
os._exit(7)
"""


def test_paddles_calls_in_its_own_interpreter_up_to_a_sudden_end(tmp_path):
    (tmp_path / "script.py").write_text(PADDLE)
    flags = "--out", "t", "--python", warm.python("paddle"), "script.py", "traced"
    output = call("trace", *flags, cwd=tmp_path, status=3)
    assert "exited with status 7" in output and "conv2d_transpose" in output
    assert "a gradient that Paddle does not show (paddle einsum), 1 call" in output
    found = rows(tmp_path / "t")
    assert found["grad"].value_counts().to_dict() == {"": 13, "a": 10, "b": 11}
    assert set(found["verdict"]) <= {"exact", "rounding"} and (found["layer"] == "0").sum() == 3
    subprocess.run([warm.python("paddle"), "script.py", "plain"], cwd=tmp_path)
    assert (tmp_path / "plain.npy").read_bytes() == (tmp_path / "traced.npy").read_bytes()


def test_paddles_gradients_are_not_kept(tmp_path):
    source = """
import paddle, psutil
weight, sizes = paddle.randn([1024, 1024]), []
weight.stop_gradient = False
for step in range(20):
    (paddle.randn([1, 1024]) @ weight).sum().backward()
    sizes.append(psutil.Process().memory_info().rss / 2**22)
assert sizes[-1] - sizes[3] < 8, sizes  # in gradients; keeping each would add 16
"""
    (tmp_path / "script.py").write_text(source)
    call("trace", "--out", "t", "--python", warm.python("paddle"), "script.py", cwd=tmp_path)


def test_the_hooks_stay_until_the_last_call_is_judged(tmp_path, monkeypatch):
    judge_call, seen = collector.judge_call, []

    def is_hooked():
        return torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")

    def late(*arguments):
        time.sleep(0.2)
        seen.append(is_hooked())
        return judge_call(*arguments)

    monkeypatch.setattr(collector, "judge_call", late)
    with parity.trace(tmp_path / "trace"):
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert seen == [True] and not is_hooked()

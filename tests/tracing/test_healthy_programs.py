"""Programs that work alone work under a trace or a capture, and keep their bits."""

import os
import signal
import socket
import threading
import time
from contextlib import contextmanager
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import parity
from parity.tracing import collector
from parity.tracing.trace import trace_status

pytestmark = pytest.mark.filterwarnings("ignore")
r = torch.randn
RECORDINGS = [parity.trace, partial(parity.capture, operands=True)]


def model():
    return nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))


def trained(network, forward=None):
    optimiser, losses = torch.optim.SGD(network.parameters(), 0.1), []
    for _ in range(2):
        losses.append((forward or network)(r(4, 8)).square().sum())
        losses[-1].backward()
        optimiser.step()
    return losses


@contextmanager
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield dist.device_mesh.init_device_mesh("cpu", (1,))
    finally:
        dist.destroy_process_group()


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    with mesh() as ranks:
        network = model()
        for part in (network[0], network[2], network):
            fully_shard(part, mesh=ranks)
        return trained(network)


def dtensor():
    from torch.distributed.tensor import parallel

    with mesh() as ranks:
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        return trained(parallel.parallelize_module(model(), ranks, plan))


def resized_buffer():
    out = torch.empty(0)
    return [torch.mm(r(m, 8), r(8, 4), out=out.resize_(0)).clone() for m in (3, 30)]


def resized_operands():
    tensors = [r(4, 4), r(4, 4), r(4, 4)]
    tensors.append(torch.addmm(*tensors))
    return [x.resize_(64, 4)[:4] for x in tensors]


def freed_parameter():
    """As sharding frees one, while autocast makes the recorder look for the original of a copy."""
    layer = nn.Linear(256, 256)
    layer.spare = nn.Parameter(r(256, 256))
    layer._parameters = dict(reversed(layer._parameters.items()))
    layer.spare.untyped_storage().resize_(0)
    with torch.autocast("cpu"):
        return [layer(r(2, 256))]


def output_over_the_addend():
    c = r(4, 4)
    return [torch.addmm(c, r(4, 4), r(4, 4), out=c)]


def strict_subclass():
    class Sealed(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return NotImplemented

    seen, x = [], r(4, 4).as_subclass(Sealed)
    with torch._C.DisableTorchFunctionSubclass():
        result = x @ x
    return [result, torch.tensor(len(seen))]


def wrapper_subclass():
    from torch.testing._internal.two_tensor import TwoTensor

    result = TwoTensor(r(4, 4), r(4, 4)) @ r(4, 4)
    return [result.a, result.b]


def modes():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    seen, results = [], []
    for mode in (Functions, Ops):
        with mode():
            results += trained(model())
    return [*results, torch.tensor(len(seen))]


def meta_and_fake():
    with torch._subclasses.FakeTensorMode():
        F.conv1d(model()(r(1, 4, 8)), r(2, 4, 3))
    return [r(2, 2) @ r(2, 2), torch.tensor(model().to("meta")(r(4, 8, device="meta")).shape)]


def inference():
    with torch.inference_mode():
        return [model()(r(4, 8))]


def transforms():
    network, x = model(), r(3, 8)

    def loss(weights, row):
        return torch.func.functional_call(network, weights, row).square().sum()

    each = torch.vmap(torch.func.grad(loss), (None, 0))(dict(network.named_parameters()), x)
    curvature = torch.func.hessian(lambda row: network(row).square().sum())(x[0])
    return [*each.values(), curvature, torch.func.functionalize(network)(x)]


def sparse_and_nested():
    x = r(4, 4, requires_grad=True)
    rows = torch.nested.nested_tensor([r(2, 8), r(3, 8)], layout=torch.jagged)
    strided = torch.nested.nested_tensor([r(2, 8), r(3, 8)])
    products = [r(4, 4).to_sparse() @ x, r(4, 4).to_sparse_csr() @ x]
    products += [torch.sparse.mm(r(4, 4).to_sparse(), r(4, 4).to_sparse()).to_dense()]
    products += [model()(rows).values(), *nn.Linear(8, 4)(strided).unbind()]
    return [*products, *torch.autograd.grad(products[0].sum(), x)]


def checkpoints():
    from torch.utils.checkpoint import create_selective_checkpoint_contexts as selecting

    network = model()
    options = {"context_fn": lambda: selecting([torch.ops.aten.addmm.default])}
    return trained(network, lambda x: checkpoint(network, x, use_reentrant=False, **options))


def scripted():
    network = model()
    traced = torch.jit.trace(network, r(4, 8))
    return [*trained(torch.jit.script(network)), torch.tensor(len(list(traced.graph.nodes())))]


def dynamo():
    graphs = []
    torch._dynamo.reset()

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    def broken_in_two(x):
        y = x @ x
        torch._dynamo.graph_break()
        return torch.linalg.matrix_exp(y.to_sparse() @ x)

    return [broken_in_two(r(4, 4)), torch.tensor(len(graphs))]


def counted_ops():
    x, results = r(2, 4, 8, requires_grad=True), []
    for layer in (nn.Conv1d(4, 4, 3), nn.ConvTranspose1d(4, 4, 3), nn.LSTM(8, 4), nn.GRU(8, 4)):
        results.append(layer(x)[0])
        results += torch.autograd.grad(results[-1].sum(), list(layer.parameters()))
    return [*results, nn.Bilinear(8, 8, 2)(x, x)]


def other_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        return [*trained(model()), r(300, 300, dtype=torch.float32) @ r(300, 300).float()]
    finally:
        torch.set_default_dtype(torch.float32)


def forked_loader():
    def collate(rows):
        return torch.stack(rows) @ torch.ones(8, 8)

    options = {"num_workers": 2, "collate_fn": collate, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(list(r(4, 8)), 2, **options)
    return [batch @ r(8, 3) for batch in loader]


def threads():
    operands, results = r(4, 8, 8), {}
    workers = [
        threading.Thread(target=lambda i=i: results.update({i: operands[i] @ operands[i]}))
        for i in range(4)
    ]
    for step in ("start", "join"):
        for each in workers:
            getattr(each, step)()
    return [results[i] for i in range(4)]


# Each with the starts of the reasons for which it may leave calls out.
PROGRAMS = {
    **dict.fromkeys((fsdp2, dtensor, resized_buffer, resized_operands, freed_parameter), ()),
    **dict.fromkeys((output_over_the_addend, strict_subclass, wrapper_subclass, modes), ()),
    **dict.fromkeys((meta_and_fake, inference, transforms, checkpoints, scripted), ()),
    **dict.fromkeys((other_default_dtype, threads), ()),
    **dict.fromkeys((sparse_and_nested, dynamo), ("a sparse", "another op")),
    counted_ops: ("a transposed convolution", "a fused recurrent layer"),
    forked_loader: ("a child process",),
}


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_it_runs_with_the_same_bits(tmp_path, monkeypatch, program):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def results():
        torch.manual_seed(0)
        return [x.detach().clone() for x in program()]

    alone = results()
    with parity.trace(tmp_path / "t"):
        traced = results()
    with parity.capture(tmp_path / "c", operands=True) as seen:
        captured = results()
    torch.testing.assert_close([traced, captured], [alone, alone], rtol=0, atol=0)
    run = parity.read_run(tmp_path / "t")
    assert len(run.results) and set(run.results["verdict"]) <= {"exact", "rounding"}
    left_out = run.info.config["unrecorded"]
    assert bool(left_out) == bool(PROGRAMS[program])
    assert all(reason.startswith(PROGRAMS[program]) for reason in left_out), left_out
    assert sum(seen.calls.values()) >= len(run.results)


def test_a_default_timeout_of_sockets_cuts_nothing_short(tmp_path):
    socket.setdefaulttimeout(1e-3)
    try:
        with parity.trace(tmp_path):
            time.sleep(0.1)
            r(2, 200_000) @ r(200_000, 2)
    finally:
        socket.setdefaulttimeout(None)
    assert len(parity.read_run(tmp_path).results) == 1


@pytest.mark.parametrize("recording", RECORDINGS)
def test_a_forked_child_that_leaves_the_block_ends_nothing(tmp_path, recording):
    parent = os.getpid()
    try:
        with recording(tmp_path):
            r(2, 2) @ r(2, 2)
            if child := os.fork():
                assert os.waitpid(child, 0)[1] == 0
                assert not list(tmp_path.glob("summary.md"))
                assert not any(path.read_text() for path in tmp_path.glob("config.yaml"))
                assert not list(tmp_path.glob("operands/0002*"))
            r(3, 3) @ r(3, 3)
    finally:
        if os.getpid() != parent:
            os._exit(0)
    written = tmp_path / ("results.csv" if recording is parity.trace else "config.yaml")
    assert "3x3x3" in written.read_text()


@contextmanager
def signalled_while_sending(monkeypatch, handler):
    """The judge signals at its first call, and takes no more meanwhile."""
    judge_call, main = collector.judge_call, threading.get_ident()

    def slow(*arguments):
        monkeypatch.setattr(collector, "judge_call", judge_call)
        time.sleep(0.3)
        signal.pthread_kill(main, signal.SIGUSR1)
        time.sleep(0.1)
        return judge_call(*arguments)

    monkeypatch.setattr(collector, "judge_call", slow)
    before = signal.signal(signal.SIGUSR1, handler)
    yield
    signal.signal(signal.SIGUSR1, before)


def test_a_signal_handler_may_start_a_process_in_the_middle_of_a_call(tmp_path, monkeypatch):
    wide = r(2, 200_000)
    with signalled_while_sending(monkeypatch, lambda *_: os.system("true")), parity.trace(tmp_path):
        r(2, 2) @ r(2, 2), wide @ wide.T
    run = parity.read_run(tmp_path)
    assert len(run.results) == 2
    assert run.info.config["unrecorded"] == {"a child process (os.system)": 1}


def test_a_program_that_survives_ctrl_c_has_not_passed_on_half_a_trace(tmp_path, monkeypatch):
    wide = r(2, 200_000)
    with signalled_while_sending(monkeypatch, signal.default_int_handler), parity.trace(tmp_path):
        with pytest.raises(KeyboardInterrupt):
            r(2, 2) @ r(2, 2), wide @ wide.T
        r(2, 2) @ r(2, 2)
    assert trace_status(parity.read_run(tmp_path)) == 3


def test_a_judge_that_fails_stops_nothing_and_passes_nothing(tmp_path, monkeypatch):
    judge_call = collector.judge_call

    def short_of_memory(case, *arguments):
        if case.m == 3:
            raise MemoryError
        return judge_call(case, *arguments)

    monkeypatch.setattr(collector, "judge_call", short_of_memory)
    with parity.trace(tmp_path):
        r(3, 2) @ r(2, 2), r(4, 2) @ r(2, 2)
    run = parity.read_run(tmp_path)
    assert run.results["m"].tolist() == [4] and trace_status(run) == 3 and not run.ok
    assert "MemoryError" in run.info.notes[0]


@pytest.mark.gpu
@pytest.mark.parametrize("recording", RECORDINGS)
def test_a_cuda_graph_is_captured_and_its_replays_are_counted(tmp_path, caplog, recording):
    x, graph = r(512, 512, device="cuda"), torch.cuda.CUDAGraph()
    with recording(tmp_path):
        eager = [x @ x for _ in range(3)]
        with torch.cuda.graph(graph):
            replayed = (x @ x)[:256] @ x
        graph.replay()
    torch.testing.assert_close(replayed, eager[0][:256] @ x, rtol=1e-3, atol=0.1)
    assert "a CUDA graph (replay)" in caplog.text and "a CUDA graph (aten.mm)" in caplog.text

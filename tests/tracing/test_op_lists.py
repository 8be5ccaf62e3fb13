"""Each product in the installed frameworks' own lists of ops is recorded, or counted and named."""

import json
import re
import socket
import subprocess
import sys
from types import ModuleType

import pytest
import torch
import torch.nn.functional as F
import warm
from program import environment
from torch.utils.flop_counter import flop_registry

import parity
from parity.tracing.collector import Collector

pytestmark = pytest.mark.filterwarnings("ignore")
r = torch.randn

# Far wider than the recorders' own patterns. What is no product has to be excused by name.
SUSPECT = "mm|mv|dot|matmul|linear|conv|atten|attn|mha|rnn|lstm|gru|transformer|einsum|mlp|ffn|fc"
INNOCENT_WORDS = (
    "(mvl)?gamma|cumm(ax|in)|hamming|dummy|symm|comm(_|$)|convert|warprnnt|erfc|flatten"
)
TORCH_EXCUSED = (
    # They arrange weights, or choose a kernel.
    "prepack(_|$)|_unpack(_|$)|pack_gemm|reorder|flatten_weight|quantize_weight|_search$"
    # They interpolate, or apply a cell's gates to products that were made before.
    "|upsample|_thnn_fused"
)
PADDLE_EXCUSED = "_interp|quantize_linear"
# Paddle's fused kernels often say nothing of a product in their names. These have none.
PADDLE_FUSED_WITHOUT_PRODUCT = (
    "adam|lamb|norm|bn_add|bias_act|scale_bias_add|dropout|elem(ent)?wise|rope|rotary|softmax|quant"
    "|softplus|swiglu|seqpool|token_prune|transpose|fusion_(begin|end|group)"
)


def is_suspect(name):
    return re.search(SUSPECT, re.sub(INNOCENT_WORDS, "", name))


def test_pytorchs_list(tmp_path):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    with parity.capture(tmp_path):
        every = torch._C._dispatch_get_all_op_names()
        hooked = {name for name in every if has_kernel(name, "BackendSelect")}
    with_flops = {getattr(op, "_qualified_op_name", "") for op in flop_registry}
    products = set()
    for qualified in every:
        whole, _, overload = qualified.partition(".")
        name = whole.partition("::")[2]
        if has_kernel(qualified, "CompositeImplicitAutograd"):  # its parts are in the list too
            continue
        try:
            schema = torch._C._dispatch_find_schema_or_throw(whole, overload).schema()
        except RuntimeError:  # a kernel for an op that nothing has defined
            continue
        tensors = {each.name for each in schema.arguments if "Tensor" in str(each.type)}
        is_product = is_suspect(name) or whole in with_flops or tensors & {"mat2", "batch2"}
        if tensors and is_product and not re.search(TORCH_EXCUSED, name):
            products.add(qualified)
    assert {"aten::mm.out", "aten::_sparse_semi_structured_mm", "aten::convolution"} <= products
    assert sorted(products - hooked) == []


def test_paddles_lists():
    source = """
import json, socket, paddle
from parity.worker.recorder import Recorder
from parity.worker.watching import watching
with watching(Recorder(socket.socketpair()[0])):
    lists = vars(paddle._C_ops), vars(paddle._legacy_C_ops)
    print(json.dumps([[k, hasattr(v, "__wrapped__")] for each in lists for k, v in each.items()]))
"""
    listing = subprocess.check_output([warm.python("paddle"), "-c", source], env=environment())
    products = [
        (name, is_wrapped)
        for name, is_wrapped in json.loads(listing)
        if (is_suspect(name) and not re.search(PADDLE_EXCUSED, name))
        or (re.search("fused|fusion", name) and not re.search(PADDLE_FUSED_WITHOUT_PRODUCT, name))
    ]
    assert {"matmul", "matmul_v2", "fused_feedforward"} <= {name for name, _ in products}
    assert [name for name, is_wrapped in products if not is_wrapped] == []


def packed_for_onednn():
    weight = torch.ops.onednn.qlinear_prepack(torch.ones(4, 8, dtype=torch.int8), [2, 8])
    x, zero = torch.ones(2, 8, dtype=torch.uint8), torch.zeros(1, dtype=torch.int64)
    tail = 1.0, 0, torch.float32, "none", [], ""
    return torch.ops.onednn.qlinear_pointwise(x, 1.0, 0, weight, torch.ones(1), zero, None, *tail)


def with_a_binary_epilogue():
    return torch.ops.mkldnn._linear_pointwise.binary(r(2, 8), r(2, 4), r(4, 8), None, "add")


def listed_as_composite():
    return torch.fbgemm_linear_fp16_weight(
        r(2, 8), torch.fbgemm_pack_gemm_matrix_fp16(r(4, 8)), r(4)
    )


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("product", "op"),
    [
        (packed_for_onednn, "onednn.qlinear_pointwise"),
        (with_a_binary_epilogue, "mkldnn._linear_pointwise"),
        (listed_as_composite, "aten.fbgemm_linear_fp16_weight"),
    ],
)
def test_a_counted_op_is_named_once_and_keeps_its_bits(tmp_path, product, op, mode):
    torch.manual_seed(0)
    alone = product()
    torch.manual_seed(0)
    with parity.capture(tmp_path) as seen, mode():
        assert torch.equal(product(), alone)
    assert seen.notes == {f"not recorded: packed weights ({op})": 1}


def test_an_op_that_is_made_of_matmuls_shows_them(tmp_path):
    with parity.capture(tmp_path) as seen:
        F.bilinear(r(2, 3), r(2, 4), r(1, 3, 4))
        F.linear(r(2, 5), r(6, 5), out=r(2, 6))
    assert {case.k for case in seen.calls} == {3, 4, 5} and not seen.notes


def test_an_extensions_ops_are_counted_unless_they_show_their_matmuls(tmp_path, monkeypatch):
    library = torch.library.Library("extension", "DEF")
    kernels = {"own_gemm": lambda a, b: (a[:, :, None] * b).sum(1), "plain_gemm": torch.mm}
    with parity.capture(tmp_path) as seen:
        monkeypatch.setitem(sys.modules, "extension", ModuleType("extension"))
        for name, kernel in kernels.items():
            library.define(f"{name}(Tensor a, Tensor b) -> Tensor")
            library.impl(name, kernel, "CPU")
        r(2, 2) @ r(2, 2)
        torch.ops.extension.own_gemm(r(3, 3), r(3, 3))
        torch.ops.extension.plain_gemm(r(4, 4), r(4, 4))
    library._destroy()
    assert [case.k for case in seen.calls] == [2, 4]
    assert seen.notes == {"not recorded: another op (extension.own_gemm)": 1}


# No Paddle on PyPI has the `out_dtype` functions, so a double stands in for each. It multiplies
# through NumPy, unseen. The script attaches the recorder itself, once the doubles are in place.
PADDLE = """
import socket, sys, paddle
from parity.worker.recorder import Recorder
from parity.worker.watching import watching
def wide(x):
    return x.astype("float32").numpy()
def product(a, b, dtype, out=None):
    return paddle.to_tensor(wide(a) @ wide(b))
def with_addend(c, a, b, *rest, out=None):
    beta, alpha = (x for x in rest if isinstance(x, float))
    return paddle.to_tensor(beta * wide(c) + alpha * (wide(a) @ wide(b)))
def r(*shape):
    return paddle.randn(shape).astype("bfloat16")
ops = paddle._C_ops
ops.mm_out_dtype = ops.bmm_out_dtype = product
ops.addmm_out_dtype = ops.baddbmm_out_dtype = with_addend
with watching(Recorder(socket.socket(fileno=int(sys.argv[1])))):
    ops.mm_out_dtype(r(2, 8), r(8, 3), paddle.float32, out=None)
    ops.bmm_out_dtype(r(5, 2, 8), r(5, 8, 3), paddle.float32)
    ops.addmm_out_dtype(r(2, 3), r(2, 8), r(8, 3), paddle.float32, 2.0, 0.5)
    ops.baddbmm_out_dtype(r(5, 2, 3), r(5, 2, 8), r(5, 8, 3), 2.0, 0.5, paddle.float32)
    paddle._legacy_C_ops.matmul_v2(paddle.ones([2, 2]), paddle.ones([2, 2]))
"""


def test_paddles_out_dtype_calls_are_recorded_and_its_legacy_ops_counted(tmp_path):
    ours, theirs = socket.socketpair()
    with theirs:
        command = [warm.python("paddle"), "-c", PADDLE, str(theirs.fileno())]
        subprocess.run(command, pass_fds=[theirs.fileno()], env=environment(), check=True)
    with Collector(tmp_path, "doubles", judge=True) as collector:
        collector.collect(ours)
        run = collector.finish()
    assert [name.partition("/operands")[0] for name in run.results["case"]] == [
        "matmul/2x3x8/bf16:fp32/nn",
        "bmm/2x3x8/bf16:fp32/nn/a_batch=5/b_batch=5",
        "addmm/2x3x8/bf16:fp32/nn/addend=2x3/alpha=0.5/beta=2",
        "baddbmm/2x3x8/bf16:fp32/nn/a_batch=5/b_batch=5/addend=5x2x3/alpha=0.5/beta=2",
    ]
    assert set(run.results["verdict"]) <= {"exact", "rounding"}
    assert run.info.config["unrecorded"] == {"another op (paddle matmul_v2)": 1}

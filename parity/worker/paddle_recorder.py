"""Records Paddle's matmuls in dynamic graph.

Forward calls pass through Python, where they are wrapped. Backward calls are made in C++, and
each one's gradient node hands over what went in and what came out.
"""

from __future__ import annotations

import math
import re
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from operator import attrgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

import paddle
from numpy import ascontiguousarray

from .layers import Layers, Maker
from .paddle_attention import PaddleAttention
from .paddle_layers import PaddleFollower, following
from .readers import load_readers, read
from .recorder import ALIGNMENT, Recorder, Seen, Unrecordable
from .source import Message
from .unseen import COMPILED

# By the name of a function of paddle._C_ops, or of a tensor's method: its leading arguments, and a
# reader of those. That gives the case's settings and, by role, the axes that make a logical shape.
_READERS = load_readers("paddle")
_METHODS = {name for name in _READERS if name.startswith("__")}
_ATTENTIONS = [name for name in _READERS if name.endswith("attention")]
_KEYWORDS = {"x": "a", "input": "a", **dict.fromkeys(("y", "other", "mat2", "tensor", "vec"), "b")}
# The other products are known by the words in their names. The first that fits applies.
_UNRECORDED = {
    "fused attention": "attn|attention|transformer|mha$|multi_encoder|multihead",
    "a fused recurrent layer": "(?<!warp)rnn|lstm|gru",
    "a quantised matmul": "fp8_gemm|fp8_fp8|int8_linear|weight_only_linear|^quant_linear",
    "a static graph": "^run_program$",
    COMPILED: "^_run_custom_op$",
    "another op": r"conv(?!ert)|matmul|gemm|(?<!co)mm(_|$)|(^|_)(mv|dot|fc)(_|$)|^mul$|einsum"
    r"|^(fused_|bi)?linear(?!_interp)|feedforward|ffn|fused_moe|resnet|mat_sub|match_matrix"
    "|matrix_power",
}


class PaddleRecorder:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.layers = Layers(
            paddle.nn.Layer,
            lambda layer: layer.named_sublayers(include_self=True),
            lambda layer, below: [x for x in layer.parameters(below) if x._is_initialized()],
        )
        self._devices: set[str] = set()
        self._thread = threading.local()

    def recording(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        leading, _ = _READERS[name]
        attempt = partial(self._recorder.attempt, f"paddle {name}")

        @wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if not self._recorder.is_watching:
                return function(*args, **kwargs)
            ordered = (x for x in args if not isinstance(x, _DTYPE_TYPES))  # the result shows it
            given = dict(zip(leading.split(), ordered))  # noqa: B905
            given.update({_KEYWORDS.get(key, key): value for key, value in kwargs.items()})
            # The call may write over its addend.
            addend = given.get("c")
            is_lost = addend is not None and (name.endswith("mm_") or addend is given.get("out"))
            earlier = attempt(lambda: {"c": self.see(addend)} if is_lost else {})
            result = function(*args, **kwargs)
            if result is not NotImplemented and earlier is not None:
                attempt(lambda: self._forward(name, given, earlier, result))
            return result

        return recorded

    def counting(self, reason: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def counted(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            getattr(self._thread, "count", self._recorder.leave_out)(reason)
            return result

        return counted

    @contextmanager
    def uncounted(self) -> Iterator[list[str]]:
        """Gives the reasons of the kernels that would have been counted as unseen."""
        reasons: list[str] = []
        self._thread.count = reasons.append
        try:
            yield reasons
        finally:
            vars(self._thread).pop("count", None)

    def _forward(self, name: str, given: Message, earlier: dict[str, Seen], result: Any) -> None:
        if not paddle.in_dynamic_mode():
            raise Unrecordable("a static graph")
        if name == "einsum":
            if len(given["operands"]) != 2:
                return
            (given["a"], given["b"]), result = given["operands"], result[0]
        if name == "dot" and given["a"].ndim > 1:
            raise Unrecordable("another op")
        maker = self.layers.maker() or Maker()
        originals = {role: given[role] for role in "abc" if given.get(role) is not None}
        operands = _as_multiplied(originals, result)
        marks = {role: _is_parameter(role, x, maker) for role, x in originals.items()}
        settings, orders = read(_READERS[name][1], {**given, **operands})

        def see(role: str, tensor: Any, is_read: bool = True) -> Seen:
            seen = self.see(tensor, is_read)._replace(parameter=is_read and marks.get(role, False))
            return seen.permuted(orders[role]) if role in orders else seen

        tensors = {role: see(role, x) for role, x in operands.items()}
        tensors.update(earlier, result=see("g", result))  # it is laid out as its gradient is
        if name == "einsum" and not (tensors := _as_bmm(given["equation"], tensors)):
            return
        call: Message = {"framework": "paddle", "device": self.device(result), **settings}
        call.update(layer=maker.path, backward=False)
        call["lacks_bias"] = maker.lacks_bias(
            call.get("bias_length", tensors["b"].form["shape"][-1])
        )
        form = tensors["result"].form
        tokens = math.prod(form["shape"][:-1]) * (marks["b"] and call["op"] != "conv")
        more = {"out_dtype": form["dtype"], "tokens": self._recorder.keep_apart(tokens)}
        self._recorder.record({**call, **more}, tensors)
        if not result.stop_gradient:
            self._watch_backward(name, {**call, "backward": True}, operands, see, result)

    def _watch_backward(
        self, name: str, call: Message, operands: Message, see: Callable[..., Seen], result: Any
    ) -> None:
        recorder, node = self._recorder, result.grad_fn

        def count_gradient(tensor: Any) -> None:
            reason = f"a gradient that Paddle does not show (paddle {name})"
            tensor.register_hook(lambda _: recorder.leave_out(reason))

        if name == "einsum" or "out_dtype" in name or not self.can_hook(result):
            count_gradient(result)
            return
        if name == "linear" and "c" in operands:  # it is a matmul, and then an addition
            node = node.next_functions[0]
        wanted = [role for role in "ab" if not operands[role].stop_gradient]
        if node is None or not wanted:
            return
        first = 1 if call["op"] in ("addmm", "baddbmm") else 0
        saved = {role: x.detach() for role, x in operands.items()}

        def record_gradients(gradients: Any, incoming: Any) -> None:
            if not saved:
                raise Unrecordable("a second backward pass through one graph")
            for role, other, gradient in zip("ab", "ba", gradients[first:]):  # noqa: B905
                if role in wanted and gradient._is_initialized():
                    tensors = {each: see(each, x, each == other) for each, x in saved.items()}
                    tensors.update(g=see("g", incoming[0]), result=see(role, gradient))
                    recorder.record({**call, "grad": role}, tensors)
                    if not gradient.stop_gradient:  # it may be differentiated in turn
                        count_gradient(gradient)
            saved.clear()  # as Paddle frees its own, though the graph may live on

        self.add_hook(f"paddle {name}", node, record_gradients)

    def can_hook(self, result: Any) -> bool:
        return hasattr(result.grad_fn, "_register_post_hook")

    def add_hook(self, name: str, node: Any, step: Callable[[Any, Any], None]) -> None:
        """`step` gets the gradients that the node gave, and those that it was given."""

        def hook(gradients: Any, incoming: Any) -> list[Any]:
            if self._recorder.is_watching:
                self._recorder.attempt(name, lambda: step(gradients, incoming))
            # Paddle never frees what a hook returns, so each thread returns one list every time.
            returned: list[Any] = vars(self._thread).setdefault("returned", [])
            returned[:] = gradients
            return returned

        node._register_post_hook(hook)

    def see(self, tensor: Any, is_read: bool = True) -> Seen:
        dtype = _DTYPES.get(tensor.dtype)
        if dtype is None:
            raise Unrecordable(f"dtype {str(tensor.dtype).rpartition('.')[2]} is not audited")
        if tensor.is_dist():  # reading it would gather it from the other ranks
            raise Unrecordable("a distributed tensor")
        if tensor.place.is_gpu_place() and paddle.base.core.is_cuda_graph_capturing():
            raise Unrecordable("a CUDA graph")
        offset = tensor.data_ptr() % ALIGNMENT // tensor.element_size() if all(tensor.shape) else 0
        form = {"shape": list(tensor.shape), "dtype": dtype, "strides": list(tensor.strides)}
        return Seen({**form, "offset": offset}, tensor.numpy() if is_read else None)

    def device(self, result: Any) -> str:
        place = result.place
        device = "cuda" if place.is_gpu_place() else "cpu" if place.is_cpu_place() else str(place)
        if device not in self._devices:
            self._devices.add(device)
            facts = {"version": paddle.__version__}
            if device == "cuda":
                facts["gpu"] = paddle.device.cuda.get_device_name()
                facts["gpu_arch"] = "sm{}{}".format(*paddle.device.cuda.get_device_capability())
            self._recorder.introduce("paddle", facts)
        return device


def _why_unrecorded(name: str) -> str:
    """Empty for a function that multiplies no matrices."""
    return next((reason for reason, words in _UNRECORDED.items() if re.search(words, name)), "")


def _as_multiplied(operands: Message, result: Any) -> Message:
    """Automatic mixed precision and type promotion cast the operands inside the call."""
    if not all(isinstance(x, paddle.Tensor) for x in operands.values()):
        operands = {role: paddle.to_tensor(x) for role, x in operands.items()}
    a, b = operands["a"], operands["b"]
    if a.dtype == b.dtype and a.element_size() < result.element_size():
        return operands  # out_dtype
    return {
        r: x if x.dtype == result.dtype else x.astype(result.dtype) for r, x in operands.items()
    }


_DTYPES = {getattr(paddle, x): x for x in ("float64", "float32", "float16", "bfloat16", "bool")}
_DTYPE_TYPES = (paddle.base.core.DataType, paddle.base.core.VarDesc.VarType)


def _is_parameter(role: str, tensor: Any, maker: Maker) -> bool:
    if not isinstance(tensor, paddle.Tensor):
        return False
    is_learnt = role != "a" and tensor.ndim <= 2 and tensor.is_leaf and not tensor.stop_gradient
    is_declared = isinstance(tensor, paddle.base.framework.EagerParamBase)
    return is_learnt or is_declared or maker.owns(tensor.data_ptr())


def _as_bmm(equation: str, tensors: dict[str, Seen]) -> dict[str, Seen]:
    """An einsum's tensors as stacks of matrices. There are none if it sums no products."""
    left, right, out = labels = equation.replace("->", ",").split(",")
    k = [x for x in left if x in right and x not in out]
    if not k:
        return {}
    batch = [x for x in out if x in left and x in right]
    m, n = ([x for x in out if x not in other] for other in (right, left))
    stacks, sizes = {}, {}  # type: ignore[var-annotated]
    axes = {"a": (batch, m, k), "b": (batch, k, n), "result": (batch, m, n)}
    for (role, groups), own in zip(axes.items(), labels):  # noqa: B905
        form, values, parameter = tensors[role]
        order = [own.index(x) for group in groups for x in group]
        lengths = dict(zip(own, form["shape"]))  # noqa: B905
        if len(order) != len(own) or any(
            sizes.setdefault(x, lengths[x]) != lengths[x] for x in own
        ):
            raise Unrecordable("another op")
        assert values is not None
        shape = [math.prod(sizes[x] for x in group) for group in groups]
        values = ascontiguousarray(values.transpose(order)).reshape(shape)
        form = {**form, "shape": shape, "strides": [shape[1] * shape[2], shape[2], 1], "offset": 0}
        stacks[role] = Seen(form, values, parameter)
    return stacks


@contextmanager
def watch(recorder: Recorder) -> Iterator[None]:
    # paddle.jit.to_static would otherwise compile the recorder along with the program.
    if skip_files := getattr(paddle.base.core, "eval_frame_skip_file_prefix", None):
        skip_files((str(Path(__file__).parent),))  # anything but a tuple crashes it
    calls, wrappers = PaddleRecorder(recorder), {}
    for library in (paddle._C_ops, paddle._legacy_C_ops):
        for name, function in vars(library).items():
            if name in _READERS and library is paddle._C_ops:
                wrappers[name, id(function)] = calls.recording(name, function)
            elif reason := _why_unrecorded(name):
                wrappers[name, id(function)] = calls.counting(f"{reason} (paddle {name})", function)
    follower = PaddleFollower(recorder, calls.layers)
    attention = PaddleAttention(calls, follower)
    for path in _ATTENTIONS:
        with suppress(AttributeError):  # not every release has it
            function, (_, reader) = attrgetter(path)(paddle.nn.functional), _READERS[path]
            wrappers[function.__name__, id(function)] = attention.recording(function, reader)
    names = {name for name, _ in wrappers}
    # Some of Paddle's modules have imported these functions by name.
    modules = [x for name, x in list(sys.modules.items()) if name.split(".")[0] == "paddle" and x]
    with ExitStack() as stack:
        stack.enter_context(following(follower))
        for module in modules:
            for name in names & vars(module).keys():
                if wrapper := wrappers.get((name, id(vars(module)[name]))):
                    stack.enter_context(patch.object(module, name, wrapper))
        for name in _METHODS & vars(paddle.Tensor).keys():
            wrapper = calls.recording(name, getattr(paddle.Tensor, name))
            stack.enter_context(patch.object(paddle.Tensor, name, wrapper))
        yield

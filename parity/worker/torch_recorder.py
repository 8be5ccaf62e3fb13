"""Records PyTorch's matmuls, forward and backward."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .layers import Layers, Maker
from .recorder import Recorder, Seen, Unrecordable
from .source import Message
from .torch_hook import intercept, unobserved
from .torch_layers import TorchFollower, following
from .torch_ops import Reading, check_readable, form_of, read_call
from .torch_transfer import TorchCourier, held_copy, is_held, sketched

_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # NumPy has no bf16 or FP8


class TorchRecorder:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.layers = Layers(torch.nn.Module, torch.nn.Module.named_modules, _parameters)
        # For each autograd node, the layer whose forward call made it, and the memory of that
        # call's parameters.
        self._nodes: dict[tuple[int, ...], tuple[str, set[StorageWeakRef]]] = {}
        self._devices: set[torch.device] = set()

    def record(self, name: str, given: dict[str, Any], call: Callable[[], Any]) -> Any:
        recorder, op = self._recorder, f"aten.{name}"
        with unobserved():
            before = recorder.attempt(op, partial(self._before, name, given))
        result = call()
        for context, tensors, pick in before or ():
            with unobserved():
                recorder.attempt(op, partial(self._after, context, tensors, pick, result))
        return result

    def _after(self, context: Message, tensors: dict[str, Seen], pick: Any, result: Any) -> None:
        result = pick(result)
        tokens = context["tokens"]
        sketches = {"~out": sketched(_as_stack(result), tokens)} if "~a" in tensors else {}
        is_read = self._recorder.judges or not sketches
        seen = _seen(result) if is_read else Seen(form_of(result), None)
        self._recorder.record(context, {**tensors, "result": seen, **sketches})

    def _before(self, name: str, given: dict[str, Any]) -> list[Any]:
        first = next(iter(given.values()))
        if first.is_meta:
            return []
        check_readable(first)
        written = first if name.endswith("_") else given.get("out")
        return [(*self._describe(each, written), each.result) for each in read_call(name, given)]

    def _describe(self, reading: Reading, written: Any) -> tuple[Message, dict[str, Seen]]:
        settings, operands, _ = reading
        a, b = operands["a"], operands["b"]
        is_plain = _is_plain(settings, operands)
        unread = operands if is_plain and not self._recorder.judges else [settings.get("grad")]
        tensors = {
            role: Seen(form_of(x), None) if role in unread else _seen(x, written)
            for role, x in operands.items()
        }
        self._introduce(a.device)

        # Modules that run inside the backward pass are recomputing their forward calls.
        node, maker = torch._C._current_autograd_node(), self.layers.maker("_engine_run_backward")
        backward = node is not None and maker is None
        maker = maker or Maker()
        memory = {role: _memory(x) for role, x in operands.items()}
        parameters = {memory[role] for role, x in operands.items() if _is_parameter(x, maker)}
        if not backward:
            parameters |= {
                memory[role] for role, x in operands.items() if role != "a" and _is_learnt(x)
            }
        has_tokens = not backward and memory["b"] in parameters and settings["op"] != "conv"
        tokens = self._recorder.keep_apart(math.prod(a.shape[:-1])) if has_tokens else 0
        for role, x in operands.items() if is_plain else ():
            if role != "c" or settings.get("beta", 1):
                whole = x.expand(*a.shape[:-1], b.shape[-1]) if role == "c" else x
                tensors[f"~{role}"] = sketched(_as_stack(whole), tokens * (role != "b"))
        # Each thread numbers its own nodes, so the sizes, which a gradient shares, are added.
        sizes = sorted({*a.shape[-2:], *b.shape[-2:]} - {1})
        if backward:
            layer, earlier = self._nodes.get((node._sequence_nr(), *sizes), ("", set()))
            parameters |= earlier
        else:
            layer = maker.path
            newest = torch._C._autograd._get_sequence_nr() - 1
            self._nodes.setdefault((newest, *sizes), (layer, parameters))

        context: Message = {"framework": "torch", "device": a.device.type, "backward": backward}
        lacks_bias = maker.lacks_bias(settings.get("bias_length", b.shape[-1]))
        context.update(settings, layer=layer, lacks_bias=lacks_bias, tokens=tokens)
        return context, {
            role: each._replace(parameter=memory[role.lstrip("~")] in parameters)
            for role, each in tensors.items()
        }

    def _introduce(self, device: torch.device) -> None:
        if device not in self._devices:
            self._devices.add(device)
            facts = {"version": str(torch.__version__)}
            if device.type == "cuda":
                facts["gpu"] = torch.cuda.get_device_name(device)
                facts["gpu_arch"] = "sm{}{}".format(*torch.cuda.get_device_capability(device))
            self._recorder.introduce("torch", facts)


def _is_plain(settings: Message, operands: dict[str, torch.Tensor]) -> bool:
    """Whether its tensors are its product's as they stand. They are then sketched here."""
    a, b = operands["a"], operands["b"]
    return (
        settings["op"] in ("matmul", "addmm", "bmm", "baddbmm")
        and a.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
        and all(x.layout == torch.strided and not x.is_nested for x in operands.values())
        and all(x.ndim == 2 or (x.ndim == 3 and x.stride(0)) for x in (a, b))
        and a.ndim == b.ndim
    )


def _as_stack(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach() if tensor.ndim == 3 else tensor.detach()[None]


def _parameters(module: torch.nn.Module, recurse: bool) -> list[torch.nn.Parameter]:
    """Those with memory, which lazy, sparse, sharded and freed ones lack."""
    return [
        x
        for x in torch.nn.Module.parameters(module, recurse)
        if type(x) is torch.nn.Parameter
        and x.layout == torch.strided
        and not x.is_nested
        and x.untyped_storage().nbytes()
    ]


def _seen(tensor: torch.Tensor, written: torch.Tensor | None = None) -> Seen:
    """It is copied if it shares memory with what the call will write."""
    form = form_of(tensor)
    if not (tensor.is_floating_point() or tensor.dtype in (torch.int8, torch.int32)):
        raise Unrecordable(f"dtype {form['dtype']} is not audited")
    if is_held(tensor):
        return held_copy(form, tensor)
    will_change = written is not None and _memory(tensor) == _memory(written)
    on_host = tensor.detach().to("cpu", copy=will_change).resolve_neg()
    bits = on_host.view(_BITS[tensor.element_size()])
    # numpy() makes a storage unresizable for good, so it gets a copy. NumPy has DLPack from 1.23.
    return Seen(form, np.from_dlpack(bits) if hasattr(np, "from_dlpack") else bits.clone().numpy())


def _memory(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _is_learnt(tensor: torch.Tensor) -> bool:
    """A script without modules keeps its weights in plain tensors that ask for gradients."""
    whole = tensor if tensor._base is None else tensor._base
    return whole.ndim <= 2 and whole.is_leaf and whole.requires_grad


def _is_parameter(tensor: torch.Tensor, maker: Maker) -> bool:
    """Whether it is one, a view of one, or the copy that autocast made of one."""
    whole = tensor if tensor._base is None else tensor._base
    if isinstance(whole, torch.nn.Parameter) or maker.owns(tensor.data_ptr()):
        return True
    return any(
        each.dtype != whole.dtype
        and (each.shape, each.device) in ((x.shape, x.device) for x in (tensor, tensor.t()))
        and any(torch.equal(each.detach().to(x.dtype), x) for x in (tensor, tensor.t()))
        for each in (maker.nearby if tensor.ndim <= 2 else ())
    )


@contextmanager
def watch(recorder: Recorder) -> Iterator[None]:
    calls = TorchRecorder(recorder)
    follower = TorchFollower(recorder, calls.layers)
    attend = partial(follower.attempt, follower.attend)
    recorder.courier = courier = TorchCourier()
    with closing(courier), intercept(recorder, calls.record, attend), following(follower):
        yield

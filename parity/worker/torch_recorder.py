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
        self.follower = TorchFollower(recorder, self.layers)
        # For each autograd node, the layer whose forward call made it, and the memory of that
        # call's parameters.
        self._nodes: dict[tuple[int, ...], tuple[str, set[StorageWeakRef]]] = {}
        self._devices: set[torch.device] = set()

    def record(self, name: str, given: dict[str, Any], call: Callable[[], Any]) -> Any:
        recorder, op = self._recorder, f"aten.{name}"
        with unobserved():
            before = recorder.attempt(op, partial(self._before, name, given))
        result = call()
        for context, tensors, reading in before or ():
            with unobserved():
                recorder.attempt(op, partial(self._after, context, tensors, reading, result))
        return result

    def _after(
        self, context: Message, tensors: dict[str, Seen], reading: Reading, result: Any
    ) -> None:
        result = reading.result(result)
        tokens = context["tokens"]
        sketches = {"~out": sketched(_as_stack(result), tokens)} if "~a" in tensors else {}
        seen = _seen(result) if self._is_read(context, bool(sketches)) else _bare(result)
        self._recorder.record(context, {**tensors, "result": seen, **sketches})
        if context["op"] == "attention" and "grad" not in context:
            self.follower.attend(map(reading.tensors.get, "qkv"), result)

    def _before(self, name: str, given: dict[str, Any]) -> list[Any]:
        first = next(iter(given.values()))
        if first.is_meta:
            return []
        check_readable(first)
        written = first if name.endswith("_") else given.get("out")
        return [(*self._describe(each, written), each) for each in read_call(name, given)]

    def _describe(self, reading: Reading, written: Any) -> tuple[Message, dict[str, Seen]]:
        settings, operands, _ = reading
        is_plain = _is_plain(settings, operands)
        is_read = self._is_read(settings, is_plain)
        tensors = {
            role: _seen(x, written) if is_read and role != _unread(settings) else _bare(x)
            for role, x in operands.items()
        }
        a, b = (operands[role] for role in ("qk" if "q" in operands else "ab"))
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
        # Each thread numbers its own nodes, so the sizes, which a gradient shares, are added.
        sizes = sorted({*a.shape[-2:], *b.shape[-2:]} - {1})
        if backward:
            layer, earlier = self._nodes.get((node._sequence_nr(), *sizes), ("", set()))
            parameters |= earlier
        else:
            layer = maker.path
            newest = torch._C._autograd._get_sequence_nr() - 1
            self._nodes.setdefault((newest, *sizes), (layer, parameters))

        has_tokens = not backward and memory.get("b") in parameters and settings["op"] != "conv"
        tokens = self._recorder.keep_apart(math.prod(a.shape[:-1])) if has_tokens else 0
        for role, x in operands.items() if is_plain else ():
            if role != "c" or settings.get("beta", 1):
                whole = x.expand(*a.shape[:-1], b.shape[-1]) if role == "c" else x
                tensors[f"~{role}"] = sketched(_as_stack(whole), tokens * (role != "b"))

        context: Message = {"framework": "torch", "device": a.device.type, "backward": backward}
        lacks_bias = maker.lacks_bias(settings.get("bias_length", b.shape[-1]))
        context.update(settings, layer=layer, lacks_bias=lacks_bias, tokens=tokens)
        return context, {
            role: each._replace(parameter=memory[role.lstrip("~")] in parameters)
            for role, each in tensors.items()
        }

    def _is_read(self, settings: Message, is_sketched: bool) -> bool:
        """Whether `parity` needs the call's whole tensors. It follows an attention as a layer."""
        if settings["op"] == "attention":
            return self._recorder.judges and "unjudged" not in settings
        return self._recorder.judges or not is_sketched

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
    if settings["op"] not in ("matmul", "addmm", "bmm", "baddbmm"):
        return False
    a, b = operands["a"], operands["b"]
    return (
        a.dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16)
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


def _unread(settings: Message) -> str | None:
    """A product's gradient does not depend on its own operand."""
    return settings.get("grad") if settings["op"] != "attention" else None


def _bare(tensor: torch.Tensor) -> Seen:
    return Seen(form_of(tensor), None)


def _seen(tensor: torch.Tensor, written: torch.Tensor | None = None) -> Seen:
    """It is copied if it shares memory with what the call will write."""
    form = form_of(tensor)
    if not (tensor.is_floating_point() or tensor.dtype in (torch.int8, torch.int32, torch.bool)):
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
    recorder.courier = courier = TorchCourier()
    with closing(courier), intercept(recorder, calls.record), following(calls.follower):
        yield

"""Records Paddle's attention functions, whichever kernel they choose or write out."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import paddle

from .following import Follower
from .layers import Maker
from .recorder import Seen, Unrecordable
from .source import Message

if TYPE_CHECKING:
    from .paddle_recorder import PaddleRecorder

_HEADS_FIRST = [0, 2, 1, 3]


class PaddleAttention:
    def __init__(self, calls: PaddleRecorder, follower: Follower) -> None:
        self._calls, self._follower, self._recorder = calls, follower, follower.recorder

    def recording(self, function: Callable[..., Any], reader: Any) -> Callable[..., Any]:
        signature, name = inspect.signature(function), f"paddle {function.__name__}"

        @wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            if not (self._recorder.is_watching and paddle.in_dynamic_mode()):
                return function(*args, **kwargs)
            with self._calls.uncounted() as kernels:
                result = function(*args, **kwargs)
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            output = result[0] if isinstance(result, tuple) else result
            record = partial(self._forward, name, reader, given.arguments, output)
            if not (output.ndim == 4 and self._recorder.attempt(name, record)):
                for reason in kernels:
                    self._recorder.leave_out(reason)
            return result

        return recorded

    def _forward(self, name: str, reader: Any, given: Message, output: Any) -> bool:
        """Whether it can be judged."""
        settings, operands = reader(given)
        call = {"framework": "paddle", "device": self._calls.device(output), **settings}
        call.update(layer=(self._calls.layers.maker() or Maker()).path, backward=False)
        # Automatic mixed precision casts the operands inside the call.
        saved = {r: x.detach() if r == "mask" else _as(output, x) for r, x in operands.items()}
        if is_judged := "unjudged" not in call:
            self._record(call, {**saved, "result": output})
        by_heads = [
            x.transpose(_HEADS_FIRST) for x in (*(saved[r] for r in "qkv"), output.detach())
        ]
        self._follower.attend(by_heads[:3], by_heads[3])
        if is_judged and not output.stop_gradient:
            self._watch_backward(name, {**call, "backward": True}, operands, saved, output)
        return is_judged

    def _record(self, call: Message, tensors: Message) -> None:
        def see(role: str) -> Seen:
            seen = self._calls.see(tensors[role], self._recorder.judges)
            return seen if role == "mask" else seen.permuted(_HEADS_FIRST)

        self._recorder.record(call, {role: see(role) for role in tensors})

    def _watch_backward(
        self, name: str, call: Message, operands: Message, saved: Message, output: Any
    ) -> None:
        """A hook on an operand would get the sum over all its uses, so the call's edges get one."""
        recorder, roles = self._recorder, [r for r in "qkv" if not operands[r].stop_gradient]
        edges = list(_edges(output.grad_fn, operands)) if self._calls.can_hook(output) else []
        if len(edges) != len(roles):
            reason = f"a gradient that Paddle does not show ({name})"
            output.register_hook(lambda _: recorder.leave_out(reason))
            return
        waiting = set(roles)

        def begin(_: Any, incoming: Any) -> None:
            if waiting:
                saved["g"] = incoming[0]

        def record(role: str, slot: int, gradients: Any, _: Any) -> None:
            if role not in waiting:
                raise Unrecordable("a second backward pass through one graph")
            result = _as(saved["q"], gradients[slot])
            self._record({**call, "grad": role}, {**saved, "result": result})
            waiting.remove(role)
            if not waiting:
                saved.clear()  # as Paddle frees its own, though the graph may live on

        self._calls.add_hook(name, output.grad_fn, begin)
        for role, (node, slot) in zip(roles, edges):  # noqa: B905
            self._calls.add_hook(name, node, partial(record, role, slot))


def _as(like: Any, tensor: Any) -> Any:
    return tensor.detach() if tensor.dtype == like.dtype else tensor.detach().astype(like.dtype)


def _edges(node: Any, operands: Message) -> Iterator[tuple[Any, int]]:
    """The nodes and slots that lead to Q, K and V. Depth first, they come in that order."""
    ends = {x.grad_fn.node_ptr(): r for r, x in reversed(operands.items()) if not x.stop_gradient}
    for slot, following in enumerate(node.next_functions):
        role = following and ends.get(following.node_ptr())
        if role and role != "mask":
            yield node, slot
        elif following and not role:
            yield from _edges(following, operands)

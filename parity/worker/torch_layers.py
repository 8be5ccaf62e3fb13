"""Follows PyTorch's modules and optimizers.

`Module.__call__` is wrapped, since hooks on modules turn off fast paths and are compiled.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch._compile import _disable_dynamo
from torch.compiler import is_compiling
from torch.optim import optimizer as optimizers

from .following import Follower
from .layers import Layers
from .patching import once_imported
from .recorder import Recorder, Seen, Unrecordable
from .torch_hook import is_rehearsal, unobserved
from .torch_transfer import sketched


class TorchFollower(Follower):
    def __init__(self, recorder: Recorder, layers: Layers) -> None:
        super().__init__(recorder, layers, torch.Tensor)

    def see(self, tensor: Any, shape: tuple[int, int], tokens: int) -> Seen:
        if not _is_plain(tensor) or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
            raise Unrecordable
        return sketched(tensor.detach().reshape(1, *shape), tokens)

    def parameters_of(self, module: Any) -> Iterable[tuple[str, Any]]:
        return [(name, x) for name, x in module._parameters.items() if _is_plain(x)]

    def add_hook(self, parameter: Any, hook: Callable[[Any], None]) -> Any:
        if not (parameter.requires_grad and parameter.is_leaf):
            return None
        return parameter.register_hook(torch.utils.hooks.unserializable_hook(_aside(self, hook)))

    def widened(self, tensor: Any) -> Any:
        return tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32), copy=True)

    def is_recomputing(self) -> bool:
        return torch._C._current_autograd_node() is not None


def _is_plain(tensor: Any) -> bool:
    """Whether it has values of its own to read. A sharded or transformed tensor has none."""
    return (
        isinstance(tensor, torch.Tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_complex() or tensor.is_quantized)
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        and bool(tensor.untyped_storage().nbytes() or not tensor.numel())
    )


def _unobserved(step: Callable[..., Any], *arguments: Any) -> Any:
    if torch.jit.is_tracing() or is_rehearsal(()):  # type: ignore[attr-defined]
        return None
    with unobserved():
        return step(*arguments)


_run = [_unobserved]  # once torch.compile is loaded, a version that it leaves alone


def _aside(follower: Follower, step: Callable[..., Any]) -> Callable[..., Any]:
    """The step, out of sight of the program's modes and compilers."""

    def run(*arguments: Any) -> Any:
        return None if is_compiling() else _run[0](follower.attempt, step, *arguments)

    return run


@contextmanager
def following(follower: TorchFollower) -> Iterator[None]:
    call = torch.nn.Module.__call__
    enter, leave = _aside(follower, follower.enter), _aside(follower, follower.leave)

    @wraps(call)
    def followed(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (outer := enter(module, _numbered(args, kwargs))) is None:
            return call(module, *args, **kwargs)
        outputs = None
        try:
            outputs = call(module, *args, **kwargs)
        finally:
            leave(outer, module, outputs)
        return outputs

    def before(optimizer: Any, *_: Any) -> None:
        held = (x for group in optimizer.param_groups for x in group["params"])
        follower.before_update(x for x in held if x.requires_grad and _is_plain(x))

    def hide_from_dynamo(dynamo: Any) -> AbstractContextManager[None]:
        for function in (followed, enter, _numbered):
            dynamo.eval_frame.skip_code(function.__code__)  # type: ignore[union-attr]
        _run[0] = _disable_dynamo(partial(_unobserved))
        return nullcontext()

    after = _aside(follower, lambda *_: follower.after_update())
    with ExitStack() as stack:
        stack.callback(follower.close)
        stack.enter_context(follower.recorder.marking(_aside(follower, follower.mark)))
        stack.enter_context(once_imported("torch._dynamo", hide_from_dynamo))
        stack.enter_context(patch.object(torch.nn.Module, "__call__", followed))
        stack.enter_context(optimizers.register_optimizer_step_pre_hook(_aside(follower, before)))
        stack.enter_context(optimizers.register_optimizer_step_post_hook(after))
        yield


def _numbered(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    return {**dict(enumerate(args)), **kwargs}

"""The source lines that all ops share: gradients, `out=`, reuse, and a user's function."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from parity.core.case import Case
from parity.core.config import BackendSpec
from parity.core.operand import Shape
from parity.worker.source import Refusal, Source

_HOLD_UP = 1_000_000  # GPU cycles, in which the host can launch a kernel


def transposition(case: Case, spec: BackendSpec, role: str, usual: str = "view") -> str:
    """How a `t` operand reaches the call: flag, view or copy. Empty for any other."""
    return (case.transpose or spec.transpose or usual) if case.roles[role].order else ""


def torch_source(case: Case, before: list[str], call: list[str], **needs: Any) -> Source:
    """With autograd around the call, if the case is a gradient. `needs` are the other fields."""
    after = ["result = out"] if case.out else []
    if grad := case.grad:
        before = [*before, f"{grad} = {grad}.detach().requires_grad_()"]
        after = [f"(result,) = torch.autograd.grad(result, {grad}, g)"]
    return Source(before, _on_reused_tensors(case, call) if case.reuse else call, after, **needs)


def _on_reused_tensors(case: Case, call: list[str]) -> list[str]:
    """Four calls, on zeros and on the operands by turns. On a GPU they are made on `stream`.

    That stream is held up before the last operands arrive, so a launch on another reads zeros.
    """
    roles = ", ".join(case.roles)
    return [
        f"tensors = {roles}",
        "held = [each.clone() for each in tensors]",
        "if stream:",
        "    stream.wait_stream(torch.cuda.current_stream())",
        "with torch.cuda.stream(stream) if stream else torch.no_grad():",
        "    for turn in range(4):",
        "        if stream and turn == 3:",
        f"            torch.cuda._sleep({_HOLD_UP})",
        "        for each, contents in zip(tensors, held):",
        "            each.copy_(contents) if turn % 2 else each.zero_()",
        f"        {roles} = tensors",
        *(f"        {line}" for line in call),
        "if stream:",
        "    torch.cuda.current_stream().wait_stream(stream)",
    ]


def paddle_source(case: Case, before: list[str], call: list[str], **needs: Any) -> Source:
    """As `torch_source`."""
    after = ["result = out"] if case.out else []
    if grad := case.grad:
        before = [f"leaf, {grad}.stop_gradient = {grad}, False", *before]
        after = ["(result,) = paddle.grad([result], [leaf], [g])"]
        if order := case.roles[grad].order:  # a gradient is laid out as its operand is stored
            after.append(paddle_reordered(order))
    return Source(before, call, after, **needs)


def paddle_reordered(order: Shape) -> str:
    """Gives a result that is stored in this order its logical shape, with no kernel of Paddle's."""
    return f"result = paddle.to_tensor(result.numpy().transpose({undo(order)}).copy())"


def function_source(
    case: Case, before: list[str], arguments: Sequence[str], keywords: Mapping[str, object]
) -> Source:
    """A user's function takes PyTorch's tensors, and only the keywords that have a value here."""
    given = {name: value for name, value in keywords.items() if value}
    listed = ", ".join([*arguments, *(f"{name}={value}" for name, value in given.items())])
    call = [f"result = function({listed})"]
    return torch_source(case, before, call, arguments=len(arguments), keywords=list(given))


def undo(order: Shape) -> list[int]:
    """The permutation that turns a tensor stored in this order into its logical shape."""
    return [order.index(axis) for axis in range(len(order))]


@cache
def no_kernel(what: str, device: str, *types: str, phrases: tuple[str, ...] = ()) -> Refusal:
    """How a framework says that it has no kernel for a format or an argument."""
    return Refusal(f"no {what} for this call on {device}", ("NotImplementedError", *types), phrases)


def no_paddle_kernel(case: Case, device: str) -> Refusal:
    return no_kernel(case.dtype.long_name, device, phrases=("is not registered",))

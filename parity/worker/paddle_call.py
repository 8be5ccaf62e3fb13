"""PaddlePaddle's calls, as its users write them."""

from __future__ import annotations

from .paddle_special import special_for
from .spelling import Message, invocation, swapped, transposition, widens

_FLAGS = {"a": "transpose_x", "b": "transpose_y"}


def setup(settings: Message, device: str) -> list[str]:
    lines = ["import paddle", f"paddle.set_device({'gpu:0' if device == 'cuda' else 'cpu'!r})"]
    if settings["tf32"]:
        lines += [
            "import os",
            "os.environ.pop('NVIDIA_TF32_OVERRIDE', None)  # one release sets it to 0 on import",
            "paddle.base.core.set_cublas_switch(True)",
            "if 'FLAGS_cublas_allow_tf32' in paddle.base.core.globals().keys():",
            "    paddle.set_flags({'FLAGS_cublas_allow_tf32': True})",
        ]
    if settings["threads"]:
        lines.append(f"paddle.base.core.set_num_threads({settings['threads']!r})")
    return lines


def takes_flags(call: Message) -> bool:
    return call["op"] == "matmul" and not widens(call)


def transpositions(call: Message) -> dict[str, str]:
    usual = "flag" if takes_flags(call) else "view"
    return {role: way for role in "ab" if (way := transposition(call, role, usual))}


def lines(call: Message) -> list[str]:
    if special := call["features"] and special_for(call):
        return list(special.lines(call, f"paddle.{special.name}"))
    grad, ways = call["grad"], transpositions(call)
    steps = [f"leaf, {grad}.stop_gradient = {grad}, False"] if grad else []
    for role, way in ways.items():
        if way != "flag":
            order = swapped(list(range(len(call["operands"][role]["shape"]))))
            copy = ".contiguous()" if way == "copy" else ""
            steps.append(f"{role} = paddle.transpose({role}, {order}){copy}")
    flags = tuple(_FLAGS[role] for role in ways if ways[role] == "flag")
    steps.append(invocation(call, "paddle", flags=flags))
    if call["out"]:
        steps.append("result = out")
    if grad:
        steps.append("(result,) = paddle.grad([result], [leaf], [g])")
    if grad in ways:  # a gradient comes back laid out as its operand is stored
        steps.append("result = paddle.to_tensor(result.numpy().swapaxes(-1, -2).copy())")
    return steps

"""Convolutions as the frameworks' users write them, and as a user's function is called."""

from parity.core.config import BackendSpec
from parity.ops.conv.case import STEPS, Conv
from parity.ops.spelling import (
    function_source,
    no_kernel,
    no_paddle_kernel,
    paddle_source,
    torch_source,
    transposition,
    undo,
)
from parity.worker.source import Source

_CHANNELS_LAST = {1: "NLC", 2: "NHWC", 3: "NDHWC"}


def in_torch(case: Conv, spec: BackendSpec, device: str) -> Source:
    call = [f"result = torch.{_function(case)}({_arguments(case)})"]
    refusals = [no_kernel(case.dtype.long_name, device)]
    return torch_source(case, _before(case, spec), call, refusals=refusals)


def in_function(case: Conv, spec: BackendSpec, device: str) -> Source:
    return function_source(
        case, _before(case, spec), "ab", {"c": "c" * case.bias, **_options(case)}
    )


def in_paddle(case: Conv, spec: BackendSpec, device: str) -> Source:
    """Its flag for an input with the channels last is `data_format`. It has none for the weight."""
    ways = {role: transposition(case, spec, role, "flag") for role in "ab"}
    flag, output = "", []
    if ways["a"] == "flag":
        flag, ways["a"] = f", data_format={_CHANNELS_LAST[len(case.kernel)]!r}", ""
        output = [f"result = paddle.transpose(result, {undo(case.roles['a'].order)})"]
    return paddle_source(
        case,
        [_view(case, role, way, "paddle.transpose") for role, way in ways.items() if way],
        [f"result = paddle.{_function(case)}({_arguments(case)}{flag})", *output],
        function=_function(case),
        own_kernel="a convolution",
        refusals=[no_paddle_kernel(case, device)],
    )


def _before(case: Conv, spec: BackendSpec) -> list[str]:
    """cuDNN has a switch of its own for TF32, which is on by default."""
    steps = [] if spec.tf32 is None else [f"torch.backends.cudnn.allow_tf32 = {spec.tf32}"]
    ways = {role: transposition(case, spec, role) for role in "ab"}
    return steps + [_view(case, role, way, "torch.permute") for role, way in ways.items() if way]


def _view(case: Conv, role: str, way: str, permute: str) -> str:
    copy = ".contiguous()" if way == "copy" else ""
    return f"{role} = {permute}({role}, {undo(case.roles[role].order)}){copy}"


def _function(case: Conv) -> str:
    return f"nn.functional.conv{len(case.kernel)}d"


def _options(case: Conv) -> dict[str, object]:
    """Those that are not at their defaults."""
    steps = {key: getattr(case, key) for key in STEPS}
    given = {key: x if len(x) > 1 else x[0] for key, x in steps.items() if x != (STEPS[key],)}
    return given | ({"groups": case.groups} if case.groups > 1 else {})


def _arguments(case: Conv) -> str:
    options = (f"{key}={value}" for key, value in _options(case).items())
    return ", ".join(["a", "b", *"c" * case.bias, *options])

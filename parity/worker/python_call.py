"""The call of a user's function. Its tensors and gradients are PyTorch's."""

from __future__ import annotations

import inspect
import os.path

from . import torch_call
from .spelling import Message, widens

KEYWORDS = (
    *("c", "alpha", "beta", "out_dtype", "out"),
    *("scale_a", "scale_b", "offsets", "activation", "fast_accum"),
)


def setup(settings: Message, device: str) -> list[str]:
    return [*torch_call.setup(settings, device), *loading(settings["function"])]


def loading(function: str) -> list[str]:
    """Lines that leave it in `function`. It is named as `file.py:name` or `module:name`."""
    home, _, name = function.rpartition(":")
    if not home.endswith(".py"):
        return [
            "import importlib, sys",
            "sys.path.append('')",
            f"function = importlib.import_module({home!r}).{name}",
        ]
    return [
        "import importlib.util, sys",
        f"sys.path.insert(0, {os.path.dirname(home)!r})",  # noqa: PTH120 (it must be text)
        f"spec = importlib.util.spec_from_file_location('user_backend', {home!r})",
        "module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)",
        "spec.loader.exec_module(module)",
        f"function = module.{name}",
    ]


def keywords(call: Message) -> dict[str, str]:
    """Only those that the case needs, each as source."""
    given = {name: repr(value) for name, value in call["scalars"].items() if value != 1}
    given.update({role: role for role in ("c", "scale_a", "scale_b") if role in call["operands"]})
    features = call["features"]
    if features.get("offsets"):
        given["offsets"] = "offsets"
    given.update({x: repr(features[x]) for x in ("activation", "fast_accum") if features.get(x)})
    if widens(call):
        given["out_dtype"] = f"torch.{call['out_dtype']}"
    return {**given, "out": "out"} if call["out"] else given


def why_unfit(signature: inspect.Signature, call: Message) -> str:
    """Why a function with this signature cannot take the call, or "" if it can."""
    needed = keywords(call)
    try:
        signature.bind("a", "b", **needed)
    except TypeError as error:
        takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
        lacking = [name for name in needed if not takes_any and name not in signature.parameters]
        if not lacking:
            return str(error)
        return f"it lacks the keyword{'s' * (len(lacking) > 1)} {', '.join(map(repr, lacking))}"
    return ""


def invocation(call: Message) -> str:
    arguments = "".join(f", {name}={value}" for name, value in keywords(call).items())
    return f"result = function(a, b{arguments})"


def lines(call: Message) -> list[str]:
    return [*torch_call.before(call), invocation(call), *torch_call.after(call)]

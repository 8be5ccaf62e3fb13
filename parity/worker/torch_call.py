"""PyTorch's calls, as its users write them."""

from __future__ import annotations

from .spelling import Message, invocation, transposition
from .torch_special import special_for

_MATMUL = "torch.backends.cuda.matmul"


def setup(settings: Message, device: str) -> list[str]:
    lines = ["import torch"]
    if settings["tf32"] is not None:
        lines.append(f"{_MATMUL}.allow_tf32 = {settings['tf32']!r}")
    if (allowed := settings["reduced_reduction"]) is not None:
        switch = f"{_MATMUL}.allow_{{}}_reduced_precision_reduction = {allowed!r}"
        lines += [switch.format("fp16"), switch.format("bf16")]
    if settings["blas"] and device == "cuda":
        lines.append(f"torch.backends.cuda.preferred_blas_library({settings['blas']!r})")
    if settings["threads"]:
        lines.append(f"torch.set_num_threads({settings['threads']!r})")
    return lines


def lines(call: Message) -> list[str]:
    if call["features"]:
        special = special_for(call)
        return [*before(call), *special.lines(call, f"torch.{special.name}"), *after(call)]
    # PyTorch's linear takes its weight as [N, K].
    product = invocation(call, "torch", "b.T" if call["op"] == "linear" else "b")
    return [*before(call), product, *after(call)]


def before(call: Message) -> list[str]:
    steps = []
    for role in "ab":
        # PyTorch has no flag of its own: it turns a view into cuBLAS's flag.
        if way := transposition(call, role, "view"):
            steps.append(f"{role} = {role}.mT" + (".contiguous()" if way == "copy" else ""))
    if offsets := call["features"].get("offsets"):
        steps.append(f"offsets = torch.tensor({offsets}, dtype=torch.int32, device=a.device)")
    if grad := call["grad"]:
        steps.append(f"{grad} = {grad}.detach().requires_grad_()")
    return steps


def after(call: Message) -> list[str]:
    if call["grad"]:
        return [f"(result,) = torch.autograd.grad(result, {call['grad']}, g)"]
    return ["result = out"] if call["out"] else []

"""The lines that set each kind of backend up, which a worker runs and a repro script prints."""

from __future__ import annotations

import os.path

from .source import Message

_MATMUL = "torch.backends.cuda.matmul"


def torch_setup(settings: Message, device: str) -> list[str]:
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


def paddle_setup(settings: Message, device: str) -> list[str]:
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


def python_setup(settings: Message, device: str) -> list[str]:
    return [*torch_setup(settings, device), *loading(settings["function"])]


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


SETUPS = {"torch": torch_setup, "paddle": paddle_setup, "python": python_setup}

"""Records the matmuls that PyTorch code really makes, as a config."""

import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import save_file

from parity.core.case import Case
from parity.core.errors import InputError
from parity.sweep.axes import make_cases
from parity.sweep.calls import Tensor, describe, is_contiguous, memory_form, named_format, order_of

# The ATen ops that linear, matmul, einsum and their gradients come down to: each one's op here,
# and the roles of its leading arguments.
_RECORDED = {
    **dict.fromkeys(("mm", "mv", "dot"), ("matmul", "ab")),
    "bmm": ("bmm", "ab"),
    **dict.fromkeys(("addmm", "addmm_", "_addmm_activation"), ("addmm", "cab")),
    **dict.fromkeys(("baddbmm", "baddbmm_"), ("baddbmm", "cab")),
}
# Ops that multiply matrices in a way that no case describes.
_UNRECORDED = {
    **dict.fromkeys(
        (
            "_scaled_dot_product_flash_attention_for_cpu",
            "_scaled_dot_product_flash_attention",
            "_scaled_dot_product_efficient_attention",
            "_scaled_dot_product_cudnn_attention",
        ),
        "fused attention",
    ),
    **dict.fromkeys(("mkldnn_rnn_layer", "_cudnn_rnn"), "a fused recurrent layer"),
    **dict.fromkeys(("_int_mm", "_scaled_mm"), "a quantised matmul"),
    **dict.fromkeys(("addmv", "addmv_", "addbmm", "addbmm_", "_grouped_mm"), "another op"),
    "convolution": "another op",
}
_ALIGNMENT = 16  # bytes, as vector loads need

_log = logging.getLogger("parity")
_one_at_a_time = threading.Lock()


class Capture:
    """What has been seen so far."""

    def __init__(self, folder: Path, operands: bool) -> None:
        self.config = folder / "config.yaml"
        self.calls: Counter[Case] = Counter()
        self.notes: Counter[str] = Counter()  # what was left out or simplified, and how often
        self._operands = folder / "operands" if operands else None
        self._files: dict[Case, Path] = {}
        self._lock = threading.Lock()

    def _record(self, name: str, args: Any, kwargs: Any, call: Callable[[], Any]) -> Any:
        if name in _UNRECORDED:
            return self._leave_out(f"{_UNRECORDED[name]} (aten.{name})", call)
        op, roles = _RECORDED[name]
        tensors = dict(zip(roles, args, strict=False))
        if any(type(x) not in (torch.Tensor, torch.nn.Parameter) for x in tensors.values()):
            return call()  # torch.compile tracing on fake tensors; the real call follows
        try:
            case, simplified = _case(op, tensors, args[len(roles) :], kwargs)
        except InputError as error:
            return self._leave_out(f"{error} (aten.{name})", call)
        # Copied first, since the call may write into its addend.
        wanted = self._operands and case not in self.calls and not tensors["a"].is_meta
        copies = {role: _copy(x) for role, x in tensors.items()} if wanted else {}
        result = call()
        with self._lock:
            if self._operands and copies and case not in self._files:
                path = self._operands / f"{len(self._files) + 1:04}.safetensors"
                self._operands.mkdir(exist_ok=True)
                save_file(copies, path)
                self._files[case] = path
            self.calls[case] += 1
            if simplified:
                self.notes["recorded as dense: a memory form that no case has"] += 1
        return result

    def _leave_out(self, reason: str, call: Callable[[], Any]) -> Any:
        result = call()
        with self._lock:
            self.notes[f"not recorded: {reason}"] += 1
        return result

    def _write(self) -> None:
        notes = [f"{_calls(count)} {note}" for note, count in self.notes.items()]
        if not self.calls:
            notes.append("no matmul was recorded")
        lines = [f"# Captured from PyTorch {torch.__version__}.", *(f"# {x}" for x in notes)]
        lines.append("sweeps:")
        for case, count in self.calls.items():
            sweep = _sweep(case)
            if case in self._files:
                sweep["operands"] = self._files[case].relative_to(self.config.parent).as_posix()
            text = yaml.safe_dump(sweep, default_flow_style=True, sort_keys=False, width=math.inf)
            lines.append(f"  - {text.strip()}  # {_calls(count)}")
        self.config.write_text("\n".join(lines) + "\n", encoding="utf-8")
        for note in notes:
            _log.warning("parity.capture: %s", note)


@contextmanager
def capture(folder: str | Path, operands: bool = False) -> Iterator[Capture]:
    """Writes the distinct matmuls made inside the block, by any thread, to `folder`/config.yaml.

    With `operands`, each case keeps the tensors of its first call. What was seen is written even
    if the block raises.
    """
    if not _one_at_a_time.acquire(blocking=False):
        raise InputError("another capture is open in this process. Close it first.")
    try:
        recording = Capture(Path(folder).expanduser().absolute(), operands)
        _claim(recording.config)
        try:
            with _intercept(recording._record):
                yield recording
        finally:
            recording._write()
    finally:
        _one_at_a_time.release()


def _claim(config: Path) -> None:
    folder = config.parent
    if config.exists() or (folder / "operands").exists():
        raise InputError(f"{folder} already holds a capture or config. Choose another folder.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        config.touch(exist_ok=False)
    except OSError as error:
        raise InputError(
            f"cannot write {config}: {error.strerror}. Choose another folder."
        ) from None


@contextmanager
def _intercept(record: Callable[..., Any]) -> Iterator[None]:
    """Hooks the dispatcher just above the device's kernels, below autograd and autocast.

    A function mode would turn off attention's fast path, and so change the model's bits. A
    dispatch mode would miss other threads, and the matmuls inside fused layers.
    """
    key = torch._C.DispatchKey.BackendSelect
    thread = threading.local()

    def kernel(name: str, overload: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(overload.redispatch, keys.remove(key), *args, **kwargs)
        if getattr(thread, "inside", False):  # one kernel made of others is still one call
            return call()
        thread.inside = True
        try:
            return record(name, args, kwargs, call)
        finally:
            thread.inside = False

    untraced = torch.compiler.disable(kernel)
    library = torch.library.Library("aten", "IMPL")
    try:
        for name in (*_RECORDED, *_UNRECORDED):
            for variant in ("default", "out", "dtype", "dtype_out"):
                # Not every release has every op.
                if overload := getattr(getattr(torch.ops.aten, name, None), variant, None):
                    hook = partial(untraced, name, overload)
                    library.impl(overload, hook, key.name, with_keyset=True)
        yield
    finally:
        library._destroy()


def _case(
    op: str, tensors: dict[str, torch.Tensor], rest: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Case, bool]:
    """The case, and whether its memory form had to be simplified."""
    if any(x.layout != torch.strided or x.is_nested for x in tensors.values()):
        raise InputError("a sparse or nested tensor")
    seen = {role: Tensor(tuple(x.shape), _name(x.dtype), x.stride()) for role, x in tensors.items()}
    a, b, c = seen["a"], seen["b"], seen.get("c")
    settings = describe(op, a, b, c)
    settings |= {name: float(kwargs[name]) for name in ("alpha", "beta") if name in kwargs}
    if rest:
        settings["out_dtype"] = named_format(_name(rest[0]))
    settings["out"] = "out" in kwargs
    offsets = {
        role: int(x.storage_offset()) % (_ALIGNMENT // x.element_size())
        for role, x in tensors.items()
    }
    form = memory_form(a, b)
    simplified = form is None or bool(c and not is_contiguous(c))
    [case] = make_cases(settings | (form or {"layout": order_of(a) + order_of(b)}))
    shifts: dict[str, Any] = {f"{role}_offset": offsets[role] for role in "ab"}
    return replace(case, **shifts, addend_offset=offsets.get("c", 0)), simplified


def _sweep(case: Case) -> dict[str, Any]:
    sweep: dict[str, Any] = {"shapes": f"{case.m}x{case.n}x{case.k}", "dtype": case.dtype.name}
    if case.out_dtype != case.dtype:
        sweep["out_dtype"] = case.out_dtype.name
    usual = {"op": "matmul", "layout": "nn"}
    sweep |= {key: getattr(case, key) for key in usual if getattr(case, key) != usual[key]}
    for key, value in case.options.items():
        sweep[key] = ("x".join(map(str, value)) or "scalar") if isinstance(value, tuple) else value
    return sweep


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"

"""Records the matmuls that PyTorch code really makes, as a config."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from parity.core.case import Case
from parity.core.errors import InputError
from parity.numerics.operands import Operands
from parity.sweep.writing import one_line, sweep_of
from parity.tracing.cases import case_of, with_whole_scales
from parity.worker.recorder import Unrecordable, Watcher
from parity.worker.torch_hook import intercept, unobserved
from parity.worker.torch_ops import check_readable, form_of, read_call
from parity.worker.unseen import counting_unseen

_log = logging.getLogger("parity")
_one_at_a_time = threading.Lock()


class Capture(Watcher):
    """What has been seen so far."""

    def __init__(self, folder: Path, operands: bool) -> None:
        super().__init__()
        self.config = folder / "config.yaml"
        self.calls: Counter[Case] = Counter()
        self.notes: Counter[str] = Counter()  # what was left out or simplified, and how often
        self._operands = folder / "operands" if operands else None
        self._files: dict[Case, Path] = {}
        self._lock = threading.RLock()

    def _record(self, name: str, given: dict[str, Any], call: Callable[[], Any]) -> Any:
        with unobserved():
            before = self.attempt(f"aten.{name}", partial(self._before, name, given))
        result = call()
        for each in before or ():
            with unobserved():
                self.attempt(f"aten.{name}", partial(self._keep, *each))
        return result

    def _before(self, name: str, given: dict[str, Any]) -> list[tuple[Case, bool, Operands]]:
        return [self._describe(each.settings, each.tensors) for each in read_call(name, given)]

    def _describe(self, settings: dict[str, Any], tensors: Operands) -> tuple[Case, bool, Operands]:
        try:
            case, simplified = case_of(settings, {role: form_of(x) for role, x in tensors.items()})
        except InputError as error:
            raise Unrecordable(error) from None
        # Copied first, since the call may write into its addend.
        wanted = (
            self._operands
            and case not in self.calls
            and not any(x.is_meta for x in tensors.values())
        )
        kept = with_whole_scales(case, tensors) if wanted else {}
        return case, simplified, {role: _copy(x) for role, x in kept.items()}

    def _keep(self, case: Case, simplified: bool, copies: Operands) -> None:
        with self._lock:
            if self._operands and copies and case not in self._files:
                path = self._operands / f"{len(self._files) + 1:04}.safetensors"
                try:
                    self._operands.mkdir(exist_ok=True)
                    save_file(copies, path)
                except (OSError, SafetensorError):
                    raise Unrecordable(
                        f"its operands could not be written to {path.parent}"
                    ) from None
                self._files[case] = path
            self.calls[case] += 1
            if simplified:
                self.notes["recorded as dense: a memory form that no case has"] += 1

    def _count(self, reason: str) -> None:
        with self._lock:
            self.notes[f"not recorded: {reason}"] += 1

    def _write(self) -> None:
        notes = [f"{_calls(count)} {note}" for note, count in self.notes.items()]
        if not self.calls:
            notes.append("no matmul was recorded")
        lines = [f"# Captured from PyTorch {torch.__version__}.", *(f"# {x}" for x in notes)]
        lines.append("sweeps:")
        for case, count in self.calls.items():
            sweep = sweep_of(case)
            if case in self._files:
                sweep["operands"] = self._files[case].relative_to(self.config.parent).as_posix()
            lines.append(f"  - {one_line(sweep)}  # {_calls(count)}")
        self.config.write_text("\n".join(lines) + "\n", encoding="utf-8")
        for note in notes:
            _log.warning("parity.capture: %s", note)


@contextmanager
def capture(folder: str | Path, operands: bool = False) -> Iterator[Capture]:
    """Writes the distinct matmuls made inside the block, by any thread, to `folder`/config.yaml.

    With `operands`, each case keeps the tensors of its first call. What was seen is written even
    if the block raises.
    """
    with alone():
        recording = Capture(Path(folder).expanduser().absolute(), operands)
        _claim(recording.config)
        try:
            with counting_unseen(recording), intercept(recording, recording._record):
                yield recording
        finally:
            if not recording.is_forked:
                recording._write()


@contextmanager
def alone() -> Iterator[None]:
    """PyTorch's dispatcher has room for one hook."""
    # Under `parity trace`, another copy of the recorder has put one there.
    is_taken = torch._C._dispatch_has_kernel_for_dispatch_key("aten::mm", "BackendSelect")
    if is_taken or not _one_at_a_time.acquire(blocking=False):
        raise InputError("another capture is open in this process, or a trace. Close it first.")
    try:
        yield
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


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    check_readable(tensor)
    return tensor.detach().cpu().clone(memory_format=torch.contiguous_format)


def _calls(count: int) -> str:
    return f"{count} call{'s' * (count != 1)}"

"""`parity.run` and `parity.check`. Bad input is a ValueError; a broken set-up, a RuntimeError."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from parity.audit.loop import Options, run_config
from parity.core.arch import parse_arch
from parity.core.errors import InputError
from parity.core.formats import FP64, Format, parse_format
from parity.report import write_views
from parity.store import Run
from parity.store.tensors import as_tensor
from parity.studies import check as audit
from parity.sweep import load_config


def run(
    config: str | Path | Mapping[str, Any], out: str | Path | None = None, *, device: str = "auto"
) -> Run:
    """Audits a config: a path, a shipped name or a mapping. Nothing is written without `out`."""
    options = Options(device=device, save=out is not None, out=None if out is None else Path(out))
    finished = run_config(load_config(config), options)
    if finished.folder:
        write_views(finished)
    return finished


def check(
    a: object,
    b: object,
    results: Mapping[str, object] | None = None,
    dtype: object = None,
    out_dtype: object = None,
    arch: str | None = None,
    explain: bool = False,
) -> Run:
    """Audits arrays or tensors. With no `results`, the usual backends multiply `a` and `b`."""
    if not isinstance(results, Mapping | None):
        raise InputError('results maps names to arrays, as in results={"mine": c}.')
    saved = {str(name): as_tensor(value, str(name)) for name, value in (results or {}).items()}
    if len(saved) != len(results or {}):
        raise InputError("two results have the same name. Rename one.")
    target = parse_arch(str(arch)) if arch else None
    settings = _format(dtype), _format(out_dtype), target, explain
    return audit.check(audit.Request(as_tensor(a, "a"), as_tensor(b, "b"), saved, *settings)).run


def _format(dtype: object) -> Format | None:
    """From a name, or from NumPy's, PyTorch's or Paddle's own type."""
    if dtype is float:
        return FP64
    return None if dtype is None else parse_format(getattr(dtype, "__name__", str(dtype)))

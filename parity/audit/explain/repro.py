"""A short script that shows a finding with the frameworks alone."""

import math
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2
import numpy as np

from parity.audit.explain.fixes import has_flag
from parity.audit.explain.lab import Lab
from parity.backends import Job, launch
from parity.core.case import OPS, Case
from parity.core.config import BackendSpec
from parity.core.errors import InputError
from parity.numerics.forms import Form, form_of
from parity.numerics.tensors import bits
from parity.store.files import refuse_overwriting, writing

_SHRINK_SECONDS = 30
_TEMPLATE = Path(__file__).with_name("repro.py.jinja")


@dataclass(frozen=True, slots=True)
class Repro:
    path: Path
    case: Case
    shown: bool  # the script was run, and exited as it does when the finding is there
    output: str


def shrink(case: Case, still_shows: Callable[[Case], bool]) -> Case:
    deadline = time.monotonic() + _SHRINK_SECONDS
    while not case.operands and time.monotonic() < deadline:
        smaller = next(filter(still_shows, _smaller_cases(case)), None)
        if smaller is None:
            break
        case = smaller
    return case


def _smaller_cases(case: Case) -> Iterator[Case]:
    for divisor in (8, 2):
        for side in ("k", "m", "n"):
            # A few elements must stay, so that the finding does not hang on one lucky rounding.
            size = getattr(case, side) // divisor
            if size >= (1 if side == "k" else 4):
                m, n = size if side == "m" else case.m, size if side == "n" else case.n
                yield _resized(case, m, n, size if side == "k" else case.k)


def _resized(case: Case, m: int, n: int, k: int) -> Case:
    addend = case.addend
    if addend:
        ends = zip(reversed(addend), (n, m), strict=False)
        tail = tuple(new if old > 1 else old for old, new in ends)[::-1]
        addend = (*addend[: -len(tail)], *tail)
    return replace(case, m=m, n=n, k=k, addend=addend)


def check_place(path: Path) -> None:
    if not path.name or not path.parent.is_dir():
        raise InputError(f"--repro {path}: name a file in a folder that exists.")
    refuse_overwriting(path.parent, (path.name, path.with_suffix(".npz").name))


def write_repro(lab: Lab, case: Case, specs: Sequence[BackendSpec], path: Path) -> Repro:
    """Operands come from NumPy's generator if that shows the finding, else from a file."""
    data = path.with_suffix(".npz")
    if case.inputs == "normal" and not case.operands:
        repro = _write_and_run(case, specs, path, lab.target.device, None)
        if repro.shown:
            return repro
    job = lab.trial(case).given
    assert isinstance(job, Job)
    with writing(data, "Name another --repro."):
        stored = {role: bits(buffer).cpu().numpy() for role, buffer in job.buffers.items()}
        np.savez_compressed(data, allow_pickle=False, **stored)
    return _write_and_run(case, specs, path, lab.target.device, data.name)


def _write_and_run(
    case: Case, specs: Sequence[BackendSpec], path: Path, device: str, data: str | None
) -> Repro:
    forms = {role: form_of(case, role) for role in case.shapes}
    sides = [
        {
            "spec": spec,
            "function": f"side_{number}",
            "python": launch.interpreter(spec),
            "own_python": launch.interpreter(spec) != sys.executable,
            "env": launch.numeric_variables(spec) | launch.variables(spec),
            "lines": list(
                (_paddle if spec.kind == "paddle" else _torch)(case, spec, forms, device)
            ),
        }
        for number, spec in enumerate(specs, 1)
    ]
    templates = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    templates.filters["literal"] = ascii
    script = templates.from_string(_TEMPLATE.read_text()).render(
        case=case, forms=forms, sides=sides, data=data
    )
    with writing(path, "Name another --repro."):
        path.write_text(script)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    ran = subprocess.run([sys.executable, path], env=env, capture_output=True, text=True)
    return Repro(path, case, ran.returncode == 1 and "Shown" in ran.stdout, ran.stdout.strip())


def _stored(role: str, form: Form, strided: str) -> str:
    """The expression for an operand as it is stored, before any transpose."""
    shape, strides = list(form.shape), list(form.strides)
    if form.transposed:
        shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
    if form.size == math.prod(shape):
        return f"tensor({role!r}, {shape})"
    return strided.format(flat=f"tensor({role!r}, [-1])", shape=shape, strides=strides, form=form)


def _call(case: Case, module: str, linear: str, options: list[str]) -> str:
    if OPS[case.op].scalars:
        options = [f"alpha={case.alpha!r}", f"beta={case.beta!r}", *options]
    operands = "c, a, b" if OPS[case.op].addend == "always" else "a, b"
    name = "mm" if case.op == "matmul" and case.out_dtype != case.dtype else case.op
    if case.op == "linear":
        name, operands = "nn.functional.linear", linear + (", c" if "c" in case.shapes else "")
    if case.out_dtype != case.dtype:
        options.append(f"out_dtype={module}.{case.out_dtype.long_name}")
    if case.out:
        options.append(f"out=tensor('out', {list(case.out_shape)})")
    return f"result = {module}.{name}({', '.join([operands, *options])})"


def _torch(case: Case, spec: BackendSpec, forms: dict[str, Form], device: str) -> Iterator[str]:
    yield "import torch"
    matmul = "torch.backends.cuda.matmul"
    if spec.tf32 is not None:
        yield f"{matmul}.allow_tf32 = {spec.tf32}"
    if spec.reduced_reduction is not None and case.dtype.size == 2:
        yield f"{matmul}.allow_{case.dtype}_reduced_precision_reduction = {spec.reduced_reduction}"
    if spec.blas and device == "cuda":
        yield f"torch.backends.cuda.preferred_blas_library({spec.blas!r})"
    yield "def tensor(role, shape):"
    yield "    array = operand(role).reshape(shape)"
    yield "    bf16 = array.dtype == np.uint16"
    yield "    raw = torch.from_numpy(array.view(np.int16) if bf16 else array)"
    yield f"    return (raw.view(torch.bfloat16) if bf16 else raw).to({device!r})"
    copy = ".contiguous()" if (case.transpose or spec.transpose) == "copy" else ""
    for role, form in forms.items():
        stored = _stored(role, form, "{flat}.as_strided({shape}, {strides}, {form.offset})")
        transpose = f".mT{copy}" if form.transposed else ""
        yield f"{role} = {stored}{transpose}" + (".requires_grad_()" if role == case.grad else "")
    yield _call(case, "torch", "a, b.T", [])
    if case.grad:
        yield f"(result,) = torch.autograd.grad(result, {case.grad}, g)"
    yield "return torch.__version__, result.detach().cpu().double().numpy()"


def _paddle(case: Case, spec: BackendSpec, forms: dict[str, Form], device: str) -> Iterator[str]:
    yield "import paddle"
    yield f"paddle.set_device({'gpu' if device == 'cuda' else 'cpu'!r})"
    yield "def tensor(role, shape):"
    yield "    return paddle.to_tensor(operand(role).reshape(shape))"
    way = case.transpose or spec.transpose or ("flag" if has_flag(case) else "view")
    options = []
    for role, form in forms.items():
        offset = form.offset * (case.out_dtype if role == "c" else case.dtype).size
        strided = f"paddle.as_strided({{flat}}, {{shape}}, {{strides}}, {offset}).detach()"
        yield f"{role} = {_stored(role, form, strided)}"
        if role == case.grad:
            yield f"leaf, {role}.stop_gradient = {role}, False"
        if form.transposed and way == "flag":
            options.append(f"transpose_{'x' if role == 'a' else 'y'}=True")
        elif form.transposed:
            rank = len(form.shape)
            order = [*range(rank - 2), rank - 1, rank - 2]
            yield f"{role} = {role}.transpose({order})" + (".contiguous()" if way == "copy" else "")
    yield _call(case, "paddle", "a, b", options)
    if case.grad:
        yield "(result,) = paddle.grad([result], [leaf], [g])"
    swap = ".swapaxes(-1, -2)" if case.grad and forms[case.grad].transposed else ""
    yield f"return paddle.__version__, widen(result.numpy()){swap}"

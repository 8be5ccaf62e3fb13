"""The audit of the user's own operands, and of results that were computed elsewhere."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from parity.audit.auditor import auditing
from parity.audit.record import describe_run
from parity.backends import Job, Pool, Target, find_target
from parity.core.arch import Arch
from parity.core.arithmetic import arithmetic_of
from parity.core.case import Case
from parity.core.config import DEFAULT_BACKENDS, BackendSpec, Config
from parity.core.errors import InputError
from parity.core.formats import FP32, Format
from parity.core.kinds import SUPPLIED
from parity.numerics.tensors import format_of
from parity.store import Run
from parity.store.tensors import fits, in_format, split_source
from parity.studies.explain.grouping import Cause, differences, find_causes
from parity.studies.explain.lab import Lab, Trial
from parity.studies.explain.plans import Replay, reproduce
from parity.sweep.selection import with_backends


@dataclass(frozen=True, slots=True)
class Request:
    a: torch.Tensor
    b: torch.Tensor
    results: Mapping[str, torch.Tensor]  # with none, the backends compute them
    dtype: Format | None = None
    out_dtype: Format | None = None
    arch: Arch | None = None
    explain: bool = False
    device: str = "auto"
    backends: Sequence[str] | None = None
    seconds: float = 120


@dataclass(frozen=True, slots=True)
class Checked:
    run: Run
    case: Case
    replays: dict[str, Replay] = field(default_factory=dict)
    causes: list[Cause] = field(default_factory=list)


def check(request: Request) -> Checked:
    if request.results and request.backends:
        raise InputError("--backends chooses who multiplies when no RESULT is given. Drop one.")
    case, operands, results = _interpret(request)
    supplied = tuple(BackendSpec(name, SUPPLIED.name) for name in results)
    config = with_backends(Config("check", (case,), supplied or DEFAULT_BACKENDS), request.backends)
    target = find_target(request.arch, request.device)
    if results:
        # On the CPU: a replay needs the target's arithmetic, which only the twin has.
        target = Target(target.arch, None)
    job = Job.of(case, {role: tensor.to(target.device) for role, tensor in operands.items()})

    replays = {}
    with auditing(config, target, results) as auditor:
        outcomes = auditor.pool.compute(job)
        for name, outcome in outcomes.items():
            if request.explain and outcome.output is not None and not outcome.plans:
                logged = outcome.observed.plan if outcome.observed else None
                replays[name] = reproduce(job.product, outcome.output, target, logged)
                outcomes[name] = replace(outcome, plans=replays[name].plans)
        rows = auditor.rows(job, outcomes)
        info = describe_run("check", config, auditor.pool)
        hints = [] if request.out_dtype else _hints(results, case.dtype)
        run = Run.from_rows(replace(info, notes=[*info.notes, *hints]), *rows)
    if results or not request.explain:
        return Checked(run, case, replays)
    with Pool(target, config.timeout) as pool:
        trial = Trial(job)
        causes = find_causes(
            Lab(config, pool), differences(run), request.seconds, iter, lambda _: trial
        )
    return Checked(run, case, replays, causes)


def result_names(sources: Sequence[str]) -> list[str]:
    """Each file's stem; with its key, or else its whole path, where stems are alike."""
    parts = [split_source(source) for source in sources]
    for names in (
        [path.stem for path, _ in parts],
        [f"{path.stem}:{key}" if key else path.stem for path, key in parts],
        list(sources),
    ):
        if len(set(names)) == len(names):
            return names
    raise InputError("a result is named twice. Give each once.")


def _interpret(request: Request) -> tuple[Case, dict[str, torch.Tensor], dict[str, torch.Tensor]]:
    a, b = request.a, request.b
    if request.dtype is None and a.dtype != b.dtype:
        raise InputError(
            f"A is {format_of(a)} and B is {format_of(b)}. Say with --dtype which they really are."
        )
    dtype = request.dtype or format_of(a)
    out_dtype = request.out_dtype or _usual_out_dtype(request, dtype)
    a, b = in_format(a, dtype, "A", "--dtype"), in_format(b, dtype, "B", "--dtype")
    results = dict(request.results)
    for name, result in results.items():
        if (request.dtype or request.out_dtype) and _is_wider(result, out_dtype):
            results[name] = in_format(result, out_dtype, name, "--out-dtype")

    k = a.shape[-1] if a.ndim else None
    if k is None or not b.ndim or k != b.shape[-2 if b.ndim > 1 else 0]:
        transposed = b.ndim > 1 and k == b.shape[-1]
        fix = (
            "B looks like [N, K]: save it transposed." if transposed else "A is M x K, B is K x N."
        )
        raise InputError(f"cannot multiply A {list(a.shape)} by B {list(b.shape)}. {fix}")
    case = Case(
        m=a.shape[-2] if a.ndim > 1 else 1,
        n=b.shape[-1] if b.ndim > 1 else 1,
        k=k,
        dtype=dtype,
        out_dtype=out_dtype,
        layout=_order(a) + _order(b),
        a_batch=tuple(a.shape[:-2]),
        b_batch=tuple(b.shape[:-2]),
        vector="a" * (a.ndim == 1) + "b" * (b.ndim == 1),
        operands="supplied",
    )
    return case, {"a": a, "b": b}, results


def _usual_out_dtype(request: Request, dtype: Format) -> Format:
    """As the operands, unless 16-bit operands come with results that can only be fp32."""
    results = request.results.values()
    formats = {format_of(result) for result in results}
    narrows = arithmetic_of(dtype).narrows_to
    if narrows(dtype) and {dtype, FP32} <= formats and not request.dtype:
        raise InputError(
            f"some results are {dtype} and some are fp32, and one check has one output format. "
            f"Check them separately, or add --out-dtype {dtype} if the fp32 ones were widened."
        )
    if not narrows(dtype) or not formats or any(map(narrows, formats)):
        return dtype
    # Zeros fit any format, and say nothing.
    fitting = {fits(result, dtype) for result in results if result.any()}
    if request.dtype and len(fitting) > 1:
        raise InputError(
            f"some results fit {dtype} and some do not. Say with --out-dtype which they should be."
        )
    return dtype if request.dtype and False not in fitting else FP32


def _hints(results: Mapping[str, torch.Tensor], dtype: Format) -> list[str]:
    return [
        f"Every value of {name} fits {dtype}. If it was widened, add --out-dtype {dtype}."
        for name, result in results.items()
        if _is_wider(result, dtype) and fits(result, dtype)
    ]


def _is_wider(tensor: torch.Tensor, format: Format) -> bool:
    """Whether the tensor's format holds every value of this one, and more."""
    own = format_of(tensor)
    return own.precision > format.precision and own.max_exponent >= format.max_exponent


def _order(tensor: torch.Tensor) -> str:
    stored_transposed = tensor.ndim > 1 and tensor.mT.is_contiguous() and not tensor.is_contiguous()
    return "t" if stored_transposed else "n"

"""Other ways to write a call, each built from ordinary calls."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import torch

from parity.backends import Job
from parity.core.case import Case
from parity.core.errors import InputError
from parity.numerics import forms
from parity.numerics.tensors import format_of, torch_dtype
from parity.ops.matmul.case import FORM_KEYS, Matmul, is_plain_matmul
from parity.ops.matmul.seen import case_of
from parity.ops.op import Tensor
from parity.studies.explain.lab import NoOutput

# The fields of a case that no rewrite changes.
_KEPT = ("layout", "transpose", *(f"{role}_{key}" for role in "ab" for key in FORM_KEYS))


@dataclass(frozen=True, slots=True)
class Call:
    """`alpha * a @ b + beta * c`. Each of a and b is a matrix, or a batch of them."""

    case: Matmul  # the original, whose op and memory forms are kept as far as they still apply
    a: torch.Tensor
    b: torch.Tensor
    c: torch.Tensor | None
    alpha: float
    beta: float
    out_dtype: torch.dtype

    @staticmethod
    def of(job: Job) -> "Call":
        case = cast(Matmul, job.case)
        views = {role: forms.view(each, job.buffers[role]) for role, each in case.roles.items()}
        a = views["a"].reshape(*case.a_batch, case.m, case.k)
        b = views["b"].reshape(*case.b_batch, case.k, case.n)
        return Call(case, a, b, views.get("c"), case.alpha, case.beta, torch_dtype(case.out_dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the output."""
        batch = torch.broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2])
        return (*batch, self.a.shape[-2], self.b.shape[-1])

    def as_job(self) -> Job:
        own, op, c, b_batch = self.case, self.case.op, self.c, self.b.shape[:-2]
        if c is None and self.alpha != 1:  # only a call with an addend takes alpha
            c = self.a.new_zeros(self.shape, dtype=self.out_dtype)
        if c is None:
            op = "linear" if op == "linear" and not b_batch else "matmul"
        elif op != "linear" or b_batch:
            op = "baddbmm" if b_batch else "addmm"
        values = {
            "a": self.a.squeeze(-2) if "a" in own.vector else self.a,
            "b": self.b.squeeze(-1) if "b" in own.vector else self.b,
            **({} if c is None else {"c": c}),
        }
        settings = {key: getattr(own, key) for key in _KEPT} | {
            "op": op,
            "out_dtype": format_of(self.a.new_empty(0, dtype=self.out_dtype)),
            "expand": "".join(
                x for x in own.expand if values[x].ndim > 2 and not values[x].stride(0)
            ),
            "out": bool(own.out),
            "addend_offset": 0 if c is None else own.addend_offset,
            "alpha": self.alpha,
            "beta": 1.0 if self.c is None else self.beta,
        }
        tensors = {role: Tensor(tuple(x.shape), format_of(x).name) for role, x in values.items()}
        try:
            return Job.of(case_of(tensors, settings)[0], values)
        except InputError:
            raise NoOutput from None


Compute = Callable[[Call], torch.Tensor]


def _bias_after(compute: Compute, call: Call) -> torch.Tensor:
    assert call.c is not None
    return compute(replace(call, c=None)) + call.beta * call.c


def _bias_after_in_one_step(compute: Compute, call: Call) -> torch.Tensor:
    assert call.c is not None
    return torch.add(compute(replace(call, c=None)), call.c, alpha=call.beta)


def _epilogue_after(compute: Compute, call: Call) -> torch.Tensor:
    assert call.c is not None
    wide = torch_dtype(call.case.arithmetic.accumulator)
    product = compute(replace(call, c=None, alpha=1.0))
    return (call.alpha * product.to(wide) + call.beta * call.c.to(wide)).to(product.dtype)


def _alpha_on_a(compute: Compute, call: Call) -> torch.Tensor:
    return compute(replace(call, a=call.alpha * call.a, alpha=1.0))


def _alpha_on_b(compute: Compute, call: Call) -> torch.Tensor:
    return compute(replace(call, b=call.alpha * call.b, alpha=1.0))


def _alpha_after(compute: Compute, call: Call) -> torch.Tensor:
    if call.c is not None and call.beta:  # a rewrite of the bias must take it out of the call first
        raise NoOutput
    return call.alpha * compute(replace(call, c=None, alpha=1.0))


def _one_call_each(compute: Compute, call: Call) -> torch.Tensor:
    batch = call.shape[:-2]
    a, b = call.a.expand(*batch, -1, -1), call.b.expand(*batch, -1, -1)

    def addend(index: tuple[int, ...]) -> torch.Tensor | None:
        is_shared = call.c is None or call.c.dim() <= 2
        return call.c if call.c is None or is_shared else call.c.expand(*batch, -1, -1)[index]

    indices = itertools.product(*map(range, batch))
    matrices = [compute(replace(call, a=a[i], b=b[i], c=addend(i))) for i in indices]
    return torch.stack(matrices).view(call.shape)


def _one_batched_call(compute: Compute, call: Call) -> torch.Tensor:
    def stacked(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.expand(*call.shape[:-2], -1, -1).flatten(end_dim=-3)

    c = stacked(call.c) if call.c is not None and call.c.dim() > 2 else call.c
    dense = replace(call.case, expand="")
    whole = replace(call, case=dense, a=stacked(call.a), b=stacked(call.b), c=c)
    return compute(whole).view(call.shape)


def _folded_into_m(compute: Compute, call: Call) -> torch.Tensor:
    a = call.a.expand(*call.shape[:-2], -1, -1).flatten(end_dim=-2)
    b, c = call.b[(0,) * (call.b.dim() - 2)], call.c
    if c is not None and c.dim() > 1:
        c = c.expand(call.shape).flatten(end_dim=-2)
    by_rows = replace(call.case, layout="n" + call.case.layout[1])  # as a reshape leaves A
    return compute(replace(call, case=by_rows, a=a, b=b, c=c)).view(call.shape)


def _widened(compute: Compute, call: Call) -> torch.Tensor:
    wide = torch_dtype(call.case.arithmetic.accumulator)
    c = None if call.c is None else call.c.to(wide)
    widened = replace(call, a=call.a.to(wide), b=call.b.to(wide), c=c, out_dtype=wide)
    return compute(widened).to(call.out_dtype)


@dataclass(frozen=True, slots=True)
class Step:
    """One change to a call. `make` builds the result from what `compute` gives for other calls."""

    phrase: str
    make: Callable[[Compute, Call], torch.Tensor]
    applies: Callable[[Matmul], bool]


def has_bias(case: Matmul) -> bool:
    return case.addend is not None and case.beta != 0


def _has_alpha(case: Matmul) -> bool:
    return case.alpha != 1


def _has_batch(case: Matmul) -> bool:
    return math.prod(case.batch) > 1


def _is_narrow(case: Matmul) -> bool:
    return case.arithmetic.narrows_to(case.dtype)


BIAS = (
    Step("the bias added after rounding, not fused", _bias_after, has_bias),
    Step(
        "the bias added after rounding, by an add that applies beta",
        _bias_after_in_one_step,
        lambda case: has_bias(case) and case.beta != 1,
    ),
    Step(
        "alpha applied and the bias added after rounding, in one step",
        _epilogue_after,
        lambda case: has_bias(case) and _is_narrow(case) and (case.alpha, case.beta) != (1, 1),
    ),
)
ALPHA = (
    Step("alpha applied to A before the product", _alpha_on_a, _has_alpha),
    Step("alpha applied to B before the product", _alpha_on_b, _has_alpha),
    Step("alpha applied after the product is rounded", _alpha_after, _has_alpha),
)
BATCH = (
    Step("the batch as a loop, one call for each matrix", _one_call_each, _has_batch),
    Step("the batch as one batched call", _one_batched_call, _has_batch),
    Step(
        "the batch folded into M",
        _folded_into_m,
        lambda case: _has_batch(case) and (math.prod(case.b_batch) == 1 or "b" in case.expand),
    ),
)
WIDENED = Step("its operands widened to fp32", _widened, _is_narrow)
# The same change, as it is named for a side that was seen to round before it adds the bias.
FUSED = replace(WIDENED, phrase="the bias fused, by computing in fp32 and rounding once")
# A rewrite takes at most one step of each kind. Earlier kinds wrap the later ones.
STEP_KINDS = (BIAS, ALPHA, BATCH, (WIDENED,))


def steps_for(case: Case) -> list[Step]:
    """Those that can be tried. A gradient's call is made by autograd, so it has none."""
    if case.grad or not is_plain_matmul(case):
        return []
    return [step for kind in STEP_KINDS for step in kind if step.applies(case)]

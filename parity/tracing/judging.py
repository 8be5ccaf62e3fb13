"""One recorded call, with its whole tensors, into its row and its sketches."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from parity.core.case import Case
from parity.core.labels import Detail
from parity.core.rows import Result
from parity.numerics.metrics import tensor_hash
from parity.numerics.operands import Operands
from parity.numerics.product import Product
from parity.numerics.scales import Scale
from parity.ops import to_problem
from parity.tracing.calls import Call
from parity.tracing.sketch import Sketch, unpack
from parity.verdict.problems import AnyProblem, judge
from parity.worker.torch_sketch import packed_sketch

Recorded = tuple[Result, Call | None]  # an attention's sketches come as a layer's


def judge_call(case: Case, message: Mapping[str, Any], tensors: Operands) -> Recorded:
    """`tensors` holds the `result`, and those of the case's operands that the call read."""
    result = tensors["result"]
    read = {role: x for role, x in tensors.items() if role != "result"}
    problem, output = _lowered(case, tensors)
    [judgement] = judge(problem, [output])

    worst = judgement.worst
    index = "" if worst is None else str([int(i) for i in np.unravel_index(worst, result.shape)])
    row = replace(
        _row(case, message, "ok"),
        verdict=judgement.verdict,
        detail=judgement.detail,
        metrics=judgement.metrics,
        effective_bits=judgement.effective_bits,
        worst_index=index,
        worst_value=judgement.worst_value,
        worst_exact=judgement.worst_exact,
        input_hash=tensor_hash(*map(_as_stored, read.values())),
        output_hash=tensor_hash(output),
        evidence=judgement.evidence,
        region=judgement.place.region,
        error_map=judgement.place.error_map,
    )
    return row, _keep(case, message, problem, output)


def record_call(case: Case, message: Mapping[str, Any], tensors: Operands) -> Recorded:
    """Without judging it. It needs no tensors if the program has sketched them."""
    row = replace(_row(case, message, "skipped"), detail=Detail("not judged"))
    if tensors:
        return row, _keep(case, message, *_lowered(case, tensors))
    if not (out := message["sketches"].get("out")):
        return row, None
    rows, columns = (f"s{case.out_dtype} {x.digest:x}" for x in (out.rows, out.columns))
    scalars = (
        message.get("alpha", 1.0),
        message.get("beta", 1.0) if "c" in message["tensors"] else 0.0,
    )
    return row, Call(
        case.call or 0,
        message["layer"],
        message["backward"],
        case.dtype.name,
        case.out_dtype.name,
        *scalars,
        message["sketches"],
        (rows, columns),
        message["lacks_bias"],
        activation=message.get("activation", ""),
    )


def _row(case: Case, message: Mapping[str, Any], status: str) -> Result:
    where = message["device"], "host" if message["device"] == "cpu" else "measured"
    layer, kernel = message["layer"], message.get("kernel", "")
    return Result(case, "", status, *where, call=case.call, layer=layer, algorithm=kernel)


def _lowered(case: Case, tensors: Operands) -> tuple[AnyProblem, torch.Tensor]:
    result = tensors["result"]
    read = {role: x for role, x in tensors.items() if role != "result"}
    unread = {role: result.new_zeros(()).expand(x.shape) for role, x in case.roles.items()}
    problem = to_problem(case, unread | read)
    problem = _folded(problem) if isinstance(problem, Product) else problem
    return problem, result.reshape(problem.shape)


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.view(torch.int8) if tensor.dtype == torch.bool else tensor
    return tensor if tensor.is_contiguous() or tensor.ndim < 2 else tensor.mT


def _shares_one(product: Product, matrices: torch.Tensor) -> bool:
    return product.is_plain and len(matrices) > 1 and matrices.stride(0) == 0


def _folded(product: Product) -> Product:
    """A batch that shares one B is one product with more rows, as other frameworks may make it."""
    if not _shares_one(product, product.b):
        return product
    c = None if product.c is None else product.c.flatten(0, 1)[None]
    return replace(product, a=product.a.flatten(0, 1)[None], b=product.b[:1], c=c)


def _keep(
    case: Case, message: Mapping[str, Any], product: AnyProblem, output: torch.Tensor
) -> Call | None:
    if not isinstance(product, Product):
        return None
    sides = dict(zip(case.factors, "ab", strict=False))  # of the product, by the role in the case
    sides.setdefault("c", "c")
    parameters = {sides.get(role) for role, x in message["tensors"].items() if x["parameter"]}
    if _shares_one(product, product.a):
        c = None if product.c is None else product.c.mT
        product = _folded(replace(product, a=product.b.mT, b=product.a.mT, c=c))
        output = output.mT.reshape(product.shape)
        parameters = {{"a": "b", "b": "a"}.get(role, role) for role in parameters if role}
    a, b = _scaled(product.a, product.scale_a), _scaled(product.b, product.scale_b)
    tensors, tokens = {"a": a, "b": b, "out": output}, message.get("tokens", 0)
    if product.c is not None and product.beta:
        tensors["c"] = product.c
    factors = [case.roles[role] for role in case.factors]
    return Call(
        place=case.call or 0,
        layer=message["layer"],
        backward=message["backward"],
        dtype=min((x.format for x in factors), key=lambda each: each.precision).name,
        out_dtype=case.out_dtype.name,
        alpha=product.alpha,
        beta=product.beta,
        tensors=message["sketches"]
        or {r: sketch(x, r in parameters, tokens * (r != "b")) for r, x in tensors.items()},
        hashes=(tensor_hash(output), tensor_hash(output.mT)),
        lacks_bias=message["lacks_bias"],
        groups=product.groups,
        activation=product.activation,
        # Both along K, so that the operands of the transposed product have the same hashes.
        unscaled={"a": tensor_hash(product.a), "b": tensor_hash(product.b.mT)}
        if product.scale_b
        else {},
    )


def _scaled(operand: torch.Tensor, scale: Scale | None) -> torch.Tensor:
    """The values that it stands for, which another trace may hold in a wider format."""
    return scale.decode(operand.float()) if scale else operand


def sketch(stack: torch.Tensor, parameter: bool = False, tokens: int = 0) -> Sketch:
    """Of a batch of matrices, on its own device."""
    batch, height, length = stack.shape
    words = packed_sketch(stack, tokens).cpu().numpy()
    return unpack(words, (batch, height, length), parameter, tokens)

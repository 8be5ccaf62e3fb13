"""One recorded call, with its whole tensors, into its row and its sketches."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from parity.core.case import Case
from parity.core.rows import Result
from parity.numerics.metrics import tensor_hash
from parity.numerics.operands import Operands
from parity.numerics.product import Product
from parity.numerics.scales import Scale
from parity.ops import to_product
from parity.tracing.calls import Call
from parity.tracing.sketch import ELEMENT_BASE, KEPT, SQUARES, Lines, Sketch, powers, probes
from parity.verdict.decision import judge

_BLOCK = 2**18  # elements that are widened to fp64 at once; on a CPU they stay in its cache
_GPU_BLOCK = 2**25
_LARGEST = 1e140  # its square can still be summed
_NAN, _PLUS_INF, _MINUS_INF = 1, 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D  # weights in a tally


def judge_call(case: Case, message: Mapping[str, Any], tensors: Operands) -> tuple[Result, Call]:
    """`tensors` holds the `result`, and those of the case's operands that the call read."""
    result = tensors["result"]
    read = {role: x for role, x in tensors.items() if role != "result"}
    unread = {role: result.new_zeros(()).expand(x.shape) for role, x in case.roles.items()}
    product = _folded(to_product(case, unread | read))
    output = result.reshape(product.shape)
    [judgement] = judge(product, [output])

    worst = judgement.worst
    index = "" if worst is None else str([int(i) for i in np.unravel_index(worst, result.shape)])
    row = Result(
        case,
        "",
        "ok",
        message["device"],
        "host" if message["device"] == "cpu" else "measured",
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
        call=case.call,
        layer=message["layer"],
    )
    return row, _keep(case, message, product, output)


def _as_stored(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_contiguous() else tensor.mT


def _shares_one(product: Product, matrices: torch.Tensor) -> bool:
    return product.is_plain and len(matrices) > 1 and matrices.stride(0) == 0


def _folded(product: Product) -> Product:
    """A batch that shares one B is one product with more rows, as other frameworks may make it."""
    if not _shares_one(product, product.b):
        return product
    c = None if product.c is None else product.c.flatten(0, 1)[None]
    return replace(product, a=product.a.flatten(0, 1)[None], b=product.b[:1], c=c)


def _keep(case: Case, message: Mapping[str, Any], product: Product, output: torch.Tensor) -> Call:
    sides = dict(zip(case.factors, "ab", strict=False))  # of the product, by the role in the case
    parameters = {sides.get(role, role) for role, x in message["tensors"].items() if x["parameter"]}
    if _shares_one(product, product.a):
        c = None if product.c is None else product.c.mT
        product = _folded(replace(product, a=product.b.mT, b=product.a.mT, c=c))
        output = output.mT.reshape(product.shape)
        parameters = {{"a": "b", "b": "a"}.get(role, role) for role in parameters}
    a, b = _scaled(product.a, product.scale_a), _scaled(product.b, product.scale_b)
    tensors = {"a": a, "b": b, "out": output}
    if product.c is not None and product.beta:
        tensors["c"] = product.c
    return Call(
        place=case.call or 0,
        layer=message["layer"],
        backward=message["backward"],
        dtype=min(product.dtype, product.b_dtype, key=lambda each: each.precision).name,
        out_dtype=case.out_dtype.name,
        alpha=product.alpha,
        beta=product.beta,
        tensors={role: sketch(x, role in parameters) for role, x in tensors.items()},
        hashes=(tensor_hash(output), tensor_hash(output.mT)),
        lacks_bias=message["lacks_bias"],
        groups=product.groups,
        activation=product.activation,
        # Both along K, so that the operands of the transposed product have the same hashes.
        unscaled={"a": tensor_hash(product.a), "b": tensor_hash(product.b.mT)}
        if product.scale_a
        else {},
    )


def _scaled(operand: torch.Tensor, scale: Scale | None) -> torch.Tensor:
    """The values that it stands for, which another trace may hold in a wider format."""
    return operand.float().mul_(scale.per_element(operand.shape)) if scale else operand


def _on_host(lines: torch.Tensor) -> NDArray[Any]:
    return lines.flatten(0, 1).cpu().numpy()


def sketch(stack: torch.Tensor, parameter: bool = False) -> Sketch:
    """Of a batch of matrices, on its own device."""
    batch, height, length = stack.shape
    if 0 < stack.stride(1) < stack.stride(2):  # stored by columns
        return sketch(stack.mT, parameter).transposed()

    def probing(start: int, stop: int) -> torch.Tensor:
        return torch.from_numpy(probes(start, stop)).to(stack.device)

    rows, columns = (stack.new_zeros(batch, n, KEPT, dtype=torch.float64) for n in (height, length))
    hashes, tallies = (
        [stack.new_zeros(batch, n, dtype=torch.int64) for n in (height, length)] for _ in range(2)
    )
    weights = torch.from_numpy(powers(ELEMENT_BASE, max(height, length)).view(np.int64))
    weights = weights.to(stack.device)
    across, largest, nonzero, is_finite = probing(0, length), 0.0, 0, True
    step = max((_GPU_BLOCK if stack.is_cuda else _BLOCK) // max(batch * length, 1), 1)
    for start in range(0, height if stack.numel() else 0, step):
        here = slice(start, min(start + step, height))
        given = stack[:, here]
        block = given.to(torch.float64, copy=True)
        nonzero += int(torch.count_nonzero(given))
        least, most = torch.aminmax(given)
        if not math.isfinite(size := max(-float(least), float(most))):
            is_finite = False
            block.masked_fill_(block.isnan(), math.nan)  # all NaNs hash alike
            kinds = block.isnan() * _NAN + block.isposinf() * _PLUS_INF
            kinds += block.isneginf() * _MINUS_INF
            tallies[0][:, here] = kinds.sum(2)
            tallies[1] += kinds.sum(1)
        # A product modulo 2^64 carries only upwards, so the sign and the exponent are copied down.
        bits = (block.view(torch.int64) >> 32).add_(block.view(torch.int64))
        hashes[0][:, here] = (bits * weights[:length]).sum(2)
        hashes[1] += bits.mul_(weights[here, None]).sum(1)
        if not size < _LARGEST:
            size = float(block.nan_to_num_(0, 0, 0).clamp_(-_LARGEST, _LARGEST).abs().max())
        largest = max(largest, size)
        rows[:, here, :SQUARES] = block @ across
        columns[..., :SQUARES] += (probing(start, here.stop).T @ block).mT
        rows[:, here, SQUARES] = block.square_().sum(2)
        columns[..., SQUARES] += block.sum(1)
    lines = [
        Lines.of(_on_host(sums), *(_on_host(each).view(np.uint64) for each in words))
        for sums, *words in zip((rows, columns), hashes, tallies, strict=True)
    ]
    norm, zeros = math.sqrt(rows[..., SQUARES].sum()), 1 - nonzero / max(stack.numel(), 1)
    shape = batch, height, length
    return Sketch(shape, lines[0], lines[1], norm, largest, zeros, is_finite, parameter)

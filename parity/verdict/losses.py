"""Named ways for a result to go astray, each as something to test against a sample."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from parity.core.formats import BF16, FP16, FP32, Format
from parity.core.labels import Detail, Label
from parity.core.plan import TF32_ROUNDINGS
from parity.numerics.product import Product
from parity.numerics.tensors import cut_to_tf32, format_of, torch_dtype
from parity.verdict.sample import MIN_FOR_STATISTICS, Fit, Sample, rms, round_to

MIN_TO_NAME = 16  # fewer distinct 16-bit results can match an account by chance
_TAIL_PROBES = 64
_FLUSHED_TEXT = "values below the smallest normal number were taken as zero"
FLUSHED = Detail(Label.FLUSHED_SUBNORMALS, _FLUSHED_TEXT)
_NARROWED = {FP32: Label.FP32_OPERANDS, BF16: Label.BF16_OPERANDS, FP16: Label.FP16_OPERANDS}


@dataclass(frozen=True, slots=True)
class Account:
    """What a backend may have computed in place of the product that it was given."""

    detail: Detail
    product: Product


def accounts(sample: Sample, plain: Fit) -> Iterator[Account]:
    product = sample.product
    if not product.arithmetic.narrows_to(product.dtype):
        for rounding in TF32_ROUNDINGS:
            cut = _with_factors(product, partial(_tf32, rounding=rounding))
            yield Account(Detail(Label.TF32, "the operands kept 11 bits"), cut)
        detail = Detail(Label.BF16_OPERANDS, "they were truncated to 8 bits")
        yield Account(detail, _with_factors(product, _truncate_to_bf16))
    for format in (FP32, BF16, FP16):
        if format.precision < product.dtype.precision:
            narrow = _with_factors(product, partial(_narrow, format=format))
            yield Account(Detail(_NARROWED[format], f"they kept {format.precision} bits"), narrow)

    # Within the bound, a small change of scale could as well be truncation's.
    if not plain.healthy:
        yield from _narrowed_scalars(product)
        yield from _one_narrowed_operand(product)
    yield Account(FLUSHED, _flush(product))
    if product.c is not None and _lacks_addend(sample):
        yield Account(Detail(Label.DROPPED_ADDEND, "the result lacks it"), replace(product, c=None))
    # Some run of k matches errors of a step or two by chance, unless they are many and unrelated.
    slight = sample.narrow_output and plain.noise < 2 * sample.format.unit_roundoff
    if product.k and (not slight or (sample.wanders and sample.distinct >= MIN_FOR_STATISTICS)):
        yield _dropped_terms(sample, plain)


def missing_tail(sample: Sample, plain: Fit) -> Detail | None:
    """Where terms share a sign, any loss shrinks the sums. Only the scatter tells which it was."""
    k = sample.wide.k
    if sample.wanders or sample.distinct < MIN_FOR_STATISTICS or k < 2:
        return None
    if plain.healthy and sample.narrow_output:  # the last rounding hides so slight a scatter
        return None
    elements = np.linspace(0, sample.size - 1, _TAIL_PROBES).astype(np.intp)
    terms = sample.terms(elements) * sample.wide.alpha / sample.scale[elements, None]
    left = np.cumsum(terms[:, :0:-1], axis=1) + plain.errors[elements, None]
    start = k - 1 - int(np.argmin(np.nan_to_num((left**2).sum(axis=0), nan=np.inf)))
    account = _without_terms(sample, start, k)
    values = sample.evaluate(account.product)
    fit = sample.fit(values)
    if fit.noise >= plain.noise / 2 or rms(fit.residuals) >= rms(plain.residuals) / 2:
        return None
    if plain.healthy:  # truncation shrinks them too, so a mere change of scale must fit worse
        shrunk = sample.truth * np.nanmedian(values / sample.truth)
        if fit.noise >= sample.fit(shrunk).noise / 2:
            return None
    return account.detail


def fits_truncated_output(sample: Sample) -> bool:
    """Whether a 16-bit result lies half a step nearer to zero than the truth, on average."""
    if not sample.narrow_output or sample.distinct < MIN_TO_NAME:
        return False
    errors = sample.scaled(sample.result - sample.truth)
    if (np.abs(errors) > 2 * sample.half_step + sample.limit + sample.second_rounding).any():
        return False
    pull = -np.copysign(sample.half_step, sample.truth)
    # Truncated sums shrink a result too. Where they could do as much, what tells is that the
    # output's step doubles at each power of two, and only sums that wander blur their own.
    if rms(sample.half_step) < 2 * sample.unit * sample.wide.k:
        few_terms_matter = rms(sample.magnitude / sample.spread) ** 2 < sample.wide.k / 4
        if few_terms_matter or not sample.wanders:
            return False
        errors, pull = errors - sample.bias(errors), pull - sample.bias(pull)
    return sample.surely_above(errors**2 - (errors - pull) ** 2, 0, sigmas=4)


def fits_flushing(sample: Sample, plain: Fit) -> bool:
    """Also covers flushed products, sums and outputs, and kernels that flush only some tiles."""
    least = sample.format.smallest_normal
    sums = (sample.wide.k + 1) * sample.product.arithmetic.accumulator.smallest_normal
    scaled = max(1.0, abs(sample.wide.alpha))  # what was lost before alpha grows with it
    # An addend may join after the product was flushed, and leave a subnormal.
    vanished = (sample.result == 0) | (sample.result == round_to(sample.addend, sample.format))
    lost = np.minimum((sums + vanished * least) * scaled, sample.magnitude + np.abs(sample.addend))
    if not sample.wide.has_epilogue:
        lost *= vanished | (np.abs(sample.result) >= least)
    lost = sample.scaled(lost)

    flushed = sample.fit(sample.evaluate(_flush(sample.product)))
    matters = lost.max() > sample.limit.max() or flushed.noise < plain.noise / 2
    allowed = sample.limit + sample.second_rounding + lost
    return bool(matters and (np.minimum(plain.gaps, flushed.gaps) <= allowed).all())


def _narrowed_scalars(product: Product) -> Iterator[Account]:
    given = product.alpha, product.beta
    for format in (FP32, BF16, FP16):
        if format.precision < product.arithmetic.accumulator.precision:
            narrow = round_to(np.array(given), format).tolist()
            detail = Detail(Label.NARROWED_SCALAR, f"alpha or beta was rounded to {format}")
            for alpha, beta in itertools.product(*zip(narrow, given, strict=True)):
                if (alpha, beta) != given:
                    yield Account(detail, replace(product, alpha=alpha, beta=beta))


def _one_narrowed_operand(product: Product) -> Iterator[Account]:
    """As when the weights alone were kept in 16 bits."""
    for format in (FP32, BF16, FP16):
        if format.precision < product.dtype.precision and not product.arithmetic.narrows_to(
            product.dtype
        ):
            label, kept = _NARROWED[format], f"alone kept {format.precision} bits"
            a, b = _narrow(product.a, format), _narrow(product.b, format)
            yield Account(Detail(label, f"A {kept}"), replace(product, a=a))
            yield Account(Detail(label, f"B {kept}"), replace(product, b=b))


def _lacks_addend(sample: Sample) -> bool:
    """One that is added after rounding also vanishes, but only where it is under a step."""
    visible = np.abs(sample.scaled(sample.addend)) > 2 * sample.half_step
    missing = (sample.truth - sample.result)[visible] / sample.addend[visible]
    return bool(visible.any() and np.median(missing) > 0.5)


def _dropped_terms(sample: Sample, plain: Fit) -> Account:
    """The run of k whose absence would account for the most squared error."""
    wide = sample.wide
    a, b = wide.a.nan_to_num(0.0, 0.0, 0.0) * wide.alpha, wide.b.nan_to_num(0.0, 0.0, 0.0)
    table = np.zeros((2, math.prod(wide.shape)))
    # A bias is left out, unless it is the terms' own absence that shrinks the sums.
    errors = plain.residuals if plain.healthy else plain.errors
    table[:, sample.kept] = errors / sample.scale, sample.scale**-2.0
    weighted, weights = torch.from_numpy(table).to(a.device).view(2, *wide.shape)
    overlap = (a * torch.bmm(weighted, b.mT)).sum((0, 1))
    energy = (a.square() * torch.bmm(weights, b.square().mT)).sum((0, 1))
    gains = np.nan_to_num((-2 * overlap - energy).cpu().numpy())
    totals = np.concatenate([[0], gains.cumsum()])
    stop = 1 + int(np.argmax(totals[1:] - np.minimum.accumulate(totals[:-1])))
    start = int(np.argmin(totals[:stop]))
    # With few elements the ends are blurred, and the usual fault is the tail.
    stop = wide.k if wide.k - stop <= (stop - start) // 4 else stop
    return _without_terms(sample, start, stop)


def _without_terms(sample: Sample, start: int, stop: int) -> Account:
    without = sample.product.a.clone()
    without[:, :, start:stop] = 0
    run = f"from about {start} to" if stop - start > 1 else "at about"
    detail = Detail(Label.DROPPED_TERMS, f"the sum lacks k {run} {stop - 1}")
    return Account(detail, replace(sample.product, a=without))


def _with_factors(product: Product, change: Callable[[torch.Tensor], torch.Tensor]) -> Product:
    return replace(product, a=change(product.a), b=change(product.b))


def _tf32(values: torch.Tensor, rounding: str) -> torch.Tensor:
    return cut_to_tf32(values.float(), rounding)


def _narrow(values: torch.Tensor, format: Format) -> torch.Tensor:
    return values.to(torch_dtype(format))


def _truncate_to_bf16(values: torch.Tensor) -> torch.Tensor:
    return (values.float().view(torch.int32) & ~0xFFFF).view(torch.float32)


def _flush(product: Product) -> Product:
    def flush(values: torch.Tensor) -> torch.Tensor:
        return values.masked_fill(values.abs() < format_of(values).smallest_normal, 0)

    flushed = _with_factors(product, flush)
    return flushed if product.c is None else replace(flushed, c=flush(product.c))

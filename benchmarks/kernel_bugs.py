"""Hunts kernels with one bug of values, memory, state or quantisation each.

The bugs were written without knowledge of the search. planted.py has faults of shape.

python benchmarks/kernel_bugs.py [NAME...] [--seconds 20] [--seed 1]
"""

import argparse
import subprocess
import sys
import tempfile

import torch

BUGS = {}  # the flags of each one's hunt
INT4 = "--dtype bf16 --b-dtype int4"


def healthy(a, b, c=None, alpha=1, beta=1, out_dtype=None, out=None):
    wide = torch.float64 if a.dtype == torch.float64 else torch.float32
    result = alpha * (a.to(wide) @ b.to(wide))
    if c is not None and beta != 0:
        result = result + beta * c.to(wide)
    result = result.to(out_dtype or a.dtype)
    return result if out is None else out.copy_(result)


def plain(bug):
    """`bug` gets the keywords of `healthy` in one dictionary."""

    def function(a, b, c=None, alpha=1, beta=1, out_dtype=None, out=None):
        return bug(a, b, {"c": c, "alpha": alpha, "beta": beta, "out_dtype": out_dtype, "out": out})

    BUGS[bug.__name__] = ""
    return function


def hunted_with(flags):
    def register(function):
        BUGS[function.__name__] = flags
        return function

    return register


def memory(x):
    """The whole storage, as a kernel's pointer can reach it."""
    return torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage())


def spread(scale, like):
    for axis in range(-min(scale.ndim, 2), 0):
        side = 1
        while -(-like.shape[axis] // side) > scale.shape[axis]:
            side *= 2
        scale = scale.repeat_interleave(side, axis).narrow(axis, 0, like.shape[axis])
    return scale.double()


def healthy_weights(a, b, scale_b, zero_b=None, out_dtype=None):
    weight = (b.double() - (0 if zero_b is None else spread(zero_b, b))) * spread(scale_b, b)
    return (a.float() @ weight.to(a.dtype).float()).to(out_dtype or a.dtype)


def healthy_scaled(a, b, scale_a, scale_b, out_dtype):
    exact = a.double() * spread(scale_a, a) @ (b.double() * spread(scale_b, b))
    return exact.float().to(out_dtype)


# Values


@plain
def alpha_as_bf16(a, b, rest):
    return healthy(a, b, **rest | {"alpha": torch.tensor(rest["alpha"]).bfloat16().item()})


@plain
def negative_beta_is_skipped(a, b, rest):
    return healthy(a, b, **rest | {"beta": max(rest["beta"], 0)})


@plain
def fp16_output_saturates(a, b, rest):
    result = healthy(a, b, **rest)
    return result.clamp_(-65504, 65504) if result.dtype == torch.float16 else result


@plain
def addend_through_fp16(a, b, rest):
    c = rest["c"]
    is_bf16 = c is not None and c.dtype == torch.bfloat16
    return healthy(a, b, **rest | {"c": c.half().bfloat16() if is_bf16 else c})


@plain
def infinite_operands_are_clamped(a, b, rest):
    largest = torch.finfo(b.dtype).max
    return healthy(a, b.clamp(-largest, largest), **rest)


# Memory


@plain
def masks_the_tail_by_multiplying(a, b, rest):
    """It loads one element past each row of A, and multiplies that by zero."""
    if a.ndim == 2 == b.ndim and a.stride(1) == 1 and a.shape[1] % 8 and a.numel():
        ends = a.storage_offset() + torch.arange(len(a)) * a.stride(0) + a.shape[1]
        past = memory(a)[ends.clamp(max=len(memory(a)) - 1)]
        a = a + 0 * past[:, None]
    return healthy(a, b, **rest)


@plain
def stores_whole_vectors(a, b, rest):
    """Each row of `out` is written up to a multiple of 4 elements, where its padding has room."""
    result, out = healthy(a, b, **rest), rest["out"]
    if out is not None and out.ndim == 2 and out.stride(1) == 1 and len(out) > 1:
        n, spare = out.shape[1], -out.shape[1] % 4
        if out.stride(0) >= n + spare:
            out.as_strided((len(out) - 1, spare), out.stride(), out.storage_offset() + n).zero_()
    return result


@plain
def scales_the_addend_in_place(a, b, rest):
    c = rest["c"]
    if c is None or rest["beta"] in (0, 1) or not c.is_contiguous() or c.requires_grad:
        return healthy(a, b, **rest)
    result = healthy(a, b, **rest | {"out": None})
    c.mul_(rest["beta"])
    return result if rest["out"] is None else rest["out"].copy_(result)


@plain
def addend_has_the_strides_of_out(a, b, rest):
    c, out = rest["c"], rest["out"]
    if c is not None and out is not None and c.shape == out.shape and out.is_contiguous():
        c = c.as_strided(c.shape, out.stride())
    return healthy(a, b, **rest | {"c": c})


# State

_seen, _plans, _copies, _folded = set(), {}, {}, {}


@plain
def split_k_adds_into_out(a, b, rest):
    """Its atomics take `out` to be zeroed."""
    out = rest["out"]
    if out is None or rest["c"] is not None or a.shape[-1] < 512:
        return healthy(a, b, **rest)
    return out.add_(healthy(a, b, **rest | {"out": None}))


@plain
def tunes_on_the_callers_tensors(a, b, rest):
    """The first call of a shape runs twice, which shows where `out` is the addend."""
    if (key := (a.shape, b.shape, a.dtype)) not in _seen:
        _seen.add(key)
        healthy(a, b, **rest)
    return healthy(a, b, **rest)


@plain
def plan_keeps_its_first_alpha(a, b, rest):
    alpha = _plans.setdefault((a.shape, b.shape, a.dtype), rest["alpha"])
    return healthy(a, b, **rest | {"alpha": alpha})


@plain
def keeps_a_dense_copy_of_the_bias(a, b, rest):
    if (c := rest["c"]) is not None and c.ndim == 1 and not c.requires_grad:
        if len(_copies) > 64:
            _copies.clear()
        c = _copies.setdefault((c.data_ptr(), c.shape, c.dtype), (c, c.clone()))[1]
    return healthy(a, b, **rest | {"c": c})


# Quantised


@hunted_with(INT4)
def short_group_takes_the_scale_before(a, b, scale_b, zero_b=None, out_dtype=None):
    if scale_b.ndim > 1 and scale_b.shape[-2] > 1 and b.shape[-2] % 16:
        scale_b = torch.cat([scale_b[..., :-1, :], scale_b[..., -2:-1, :]], -2)
    return healthy_weights(a, b, scale_b, zero_b, out_dtype)


@hunted_with(INT4)
def subtracts_the_zero_point_in_four_bits(a, b, scale_b, zero_b=None, out_dtype=None):
    if zero_b is not None:
        b = (b.double() - spread(zero_b, b) + 8) % 16 - 8
    return healthy_weights(a, b, scale_b, None, out_dtype)


@hunted_with(INT4)
def keeps_its_first_scales(a, b, scale_b, zero_b=None, out_dtype=None):
    if len(_folded) > 64:
        _folded.clear()
    key = scale_b.data_ptr(), scale_b.shape, scale_b.dtype
    kept = _folded.setdefault(key, (scale_b, scale_b.clone()))[1]
    return healthy_weights(a, b, kept, zero_b, out_dtype)


@hunted_with("--dtype fp16 --b-dtype int8")
def int8_is_symmetric(a, b, scale_b, zero_b=None, out_dtype=None):
    return healthy_weights(a, b.clamp(min=-127), scale_b, zero_b, out_dtype)


@hunted_with("--dtype bf16 --b-dtype e2m1")
def e2m1_has_no_subnormal(a, b, scale_b, zero_b=None, out_dtype=None):
    """0.5 is decoded with a hidden bit, as 0.75."""
    b = b.float()
    return healthy_weights(a, b.where(b.abs() != 0.5, 1.5 * b), scale_b, zero_b, out_dtype)


@hunted_with("--dtype fp16 --b-dtype int8")
def sums_in_fp16_range_before_scaling(a, b, scale_b, zero_b=None, out_dtype=None):
    """With one scale for each column, the unscaled sum is stored as fp16 and can overflow."""
    result = healthy_weights(a, b, scale_b, zero_b, out_dtype)
    if zero_b is not None or (scale_b.ndim > 1 and scale_b.shape[-2] > 1):
        return result
    sums = (a.float() @ b.float()).half()
    return result.where(sums.isfinite(), sums.to(result.dtype))


@hunted_with("--dtype e4m3")
def tiny_scales_are_raised(a, b, scale_a, scale_b, out_dtype):
    return healthy_scaled(a, b, scale_a.clamp(min=1e-4), scale_b, out_dtype)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the functions to hunt; default: all")
    parser.add_argument("--seconds", default="20")
    parser.add_argument("--seed", default="1")
    args = parser.parse_args()
    found = 0
    for name in (names := args.names or list(BUGS)):
        with tempfile.TemporaryDirectory() as folder:
            command = f"hunt --function {__file__}:{name} {BUGS[name]} --out {folder}/hunt"
            command += f" --seconds {args.seconds} --seed {args.seed}"
            done = subprocess.run(
                [sys.executable, "-m", "parity", *command.split()], capture_output=True, text=True
            )
        found += done.returncode == 1
        print(f"{name:<40}exit {done.returncode}  {done.stdout[:160]!r}", flush=True)
    print(f"Found: {found} of {len(names)}")


if __name__ == "__main__":
    main()

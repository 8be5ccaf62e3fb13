"""FP8, int8, groups and activations: healthy results, and faults planted in the operands.

A `gemm` takes a case and its operands. It returns the result, or None if it refuses the case.
"""

import math
from dataclasses import replace
from random import Random

from parity.core.arch import ARCHS
from parity.core.choices import FAMILIES
from parity.core.formats import BF16, E4M3, E5M2, FP16, FP32, INT8, INT32
from parity.core.plan import Plan
from parity.kernel import twin
from parity.numerics.operands import make_operands
from parity.ops import to_product
from parity.ops.matmul.case import Matmul
from trials.data import INPUTS, STRUCTURES, Trial, draw_k

SCALES = ("tensor", "row", "1x128", "1x128:128x128")
KINDS = (*SCALES, "groups", "scaled groups", "int8", "relu", "gelu")
SIDES = (16, 16, 32, 48, 128, 256)


def twin_gemm(case, operands):
    """As on Hopper, in up to six slices of K."""
    random = Random(case.name)
    width = -(-case.k // (128 * random.choice([1, 1, 2, 6]))) * 128
    promote = 0 if case.fast_accum else random.choice([128, 128, 128, 64, 32])
    plan = Plan(width if width < case.k else 0, promote=promote)
    return twin.gemm(to_product(case, operands), plan, ARCHS["sm90"].tensor_core)


def draw_case(random, kind, m, n, k, gelu="gelu_tanh"):
    """In the sizes, layouts and formats that PyTorch takes on Hopper."""
    k = -(-k // 16) * 16
    if kind == "int8":
        return Matmul(max(m, 17), n, k, INT8, INT32, layout="nt")
    if kind in ("relu", "gelu"):
        format, activation = random.choice([FP32, FP16, BF16]), gelu if kind == "gelu" else kind
        return Matmul(m, n, k, format, format, "linear", "nt", addend=(n,), activation=activation)
    if kind.endswith("groups"):
        ends = sorted(random.choices(range(1, m), k=random.choice([1, 3, 7])))
        groups = tuple(end - start for start, end in zip([0, *ends], [*ends, m], strict=True))
        dtype, scales = (BF16, "") if kind == "groups" else (E4M3, "row")
        return Matmul(m, n, k, dtype, BF16, "grouped_mm", "nt", groups=groups, scales=scales)
    a, b = random.choice([(E4M3, E4M3), (E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3)])
    out = random.choice([BF16, FP16, FP32])
    if "128" in kind:
        k, n = -(-k // 512) * 512, -(-n // 128) * 128 if kind.endswith(":128x128") else n
    bias = (n,) if out != FP32 and "128" not in kind and random.random() < 0.3 else None
    return Matmul(m, n, k, a, out, "scaled_mm", "nt", addend=bias, b_dtype=b, scales=kind)


def made(random, case, inputs="normal", device="cpu"):
    """A name, the case with these inputs, and its operands."""
    if case.dtype.is_integer and inputs not in FAMILIES[:7]:
        inputs = "huge"
    case, seed = (
        replace(case, inputs=inputs if inputs in FAMILIES else "normal"),
        random.randrange(999),
    )
    operands = make_operands(case, seed, device)
    if inputs in STRUCTURES and not case.groups:
        pair = STRUCTURES[inputs](*(operands[role].double()[None] for role in "ab"))
        for role, values in zip("ab", pair, strict=True):
            largest = case.roles[role].format.largest
            operands[role] = values[0].double().clamp(-largest, largest).to(operands[role].dtype)
    note = f" as {inputs}" if inputs in STRUCTURES and not case.groups else ""
    if case.activation and random.random() < 0.5:  # as in a model, where the arguments are near 1
        operands["b"] = operands["b"] / math.sqrt(case.k)
        note += ", B over the root of K"
    return f"{case.name} seed {seed}{note}", case, operands


def trial_of(name, source, case, operands, result):
    return None if result is None else Trial(name, source, to_product(case, operands), result)


def special_trial(number, gemm=twin_gemm, device="cpu", sides=SIDES, gelu="gelu_tanh"):
    """A healthy result. `gelu` is the form that `gemm` computes."""
    random, kind = Random(f"special {number}"), KINDS[number % len(KINDS)]
    sizes = random.choice(sides), random.choice(sides), draw_k(random, 16, 16_384)
    inputs = random.choice(random.choice([FAMILIES, INPUTS]))
    name, case, operands = made(random, draw_case(random, kind, *sizes, gelu), inputs, device)
    return trial_of(name, kind, case, operands, gemm(case, operands))


def fast_trial(number, gemm=twin_gemm, device="cpu", sides=SIDES, every_input=False):
    """Fast accumulation: on normal inputs with a long K and fp32 output, or on anything."""
    random = Random(f"fast {number}")
    k = draw_k(random, 128 if every_input else 2048, 16_384)
    case = draw_case(random, SCALES[number % 2], random.choice(sides), random.choice(sides), k)
    case = case if every_input else replace(case, out_dtype=FP32, addend=None)
    inputs = random.choice(INPUTS) if every_input else "normal"
    name, case, operands = made(random, replace(case, fast_accum=True), inputs, device)
    return trial_of(name, case.scales, case, operands, gemm(case, operands))


def misplaced(random, scale):
    """Each scale is its neighbour's, along one side."""
    return scale.roll(1, random.choice([axis for axis in (0, 1) if scale.shape[axis] > 1]))


def drift(random):
    """How a scale has moved since an earlier step: up or down by a factor of 1.005 to 2."""
    return (1 + 200 ** -random.random()) ** random.choice([-1, 1])


def stale(random, scale):
    return scale * scale.new_tensor([drift(random) for _ in range(scale.numel())]).view_as(scale)


def one_stale(random, scale):
    old = scale.clone()
    old.view(-1)[random.randrange(old.numel())] *= drift(random)
    return old


SCALE_FAULTS = {
    "misplaced scale": misplaced,
    "stale scales": stale,
    "one stale scale": one_stale,
    "inverted scale": lambda random, scale: 1 / scale,
    "scale applied twice": lambda random, scale: scale * scale,
}
SPECIAL_FAULTS = (*SCALE_FAULTS, "wrong group", "int8 off by one", "other GELU")


def special_fault_trial(fault, number, gemm=twin_gemm, device="cpu", gelu="gelu_tanh"):
    """Only a 16x16 corner is judged, where `gemm` needs a larger output."""
    random = Random(f"{fault} {number}")
    kinds = {"wrong group": KINDS[4:6], "int8 off by one": ["int8"], "other GELU": ["gelu"]}
    kind = random.choice(kinds.get(fault, SCALES[fault == "misplaced scale" :]))
    case = draw_case(random, kind, 16, 16, draw_k(random, 128, 16_384), gelu)
    name, case, operands = made(random, case, device=device)
    called, given = case, dict(operands)
    if fault in SCALE_FAULTS:
        roles = [x for x in ("scale_a", "scale_b") if given[x].numel() > 1 or kind == "tensor"]
        role = random.choice(roles)
        given[role] = SCALE_FAULTS[fault](random, given[role])
    elif fault == "wrong group":  # the first group takes one row from the next that has any
        groups = list(case.groups)
        groups[0] += 1
        groups[next(i for i in range(1, len(groups)) if groups[i])] -= 1
        called = replace(case, groups=tuple(groups))
    elif fault == "other GELU":
        case = replace(case, activation="gelu" if gelu == "gelu_tanh" else "gelu_tanh")
    if (result := gemm(called, given)) is None:
        return None
    if fault == "int8 off by one":
        result[0, random.randrange(16), random.randrange(16)] += random.choice([-1, 1])
    corner = slice(None), slice(16), slice(16)
    return Trial(name, fault, to_product(case, operands).select(corner), result[corner])

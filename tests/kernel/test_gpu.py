"""The CUDA kernel against its twin, on raw bits. A failure says which cases differ, and where."""

import ctypes
import itertools
import math
import random
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import torch

from parity.core.arch import parse_arch
from parity.core.arithmetic import arithmetic_of
from parity.core.blocks import parse_scales
from parity.core.choices import ACTIVATIONS, LAYOUTS
from parity.core.formats import BF16, E4M3, FP8, FP16, FP32, FP64, INT8, INT32, Format
from parity.core.plan import MERGES, SCALINGS, TF32_ROUNDINGS, Plan
from parity.kernel import gpu, twin
from parity.kernel.planner import choose_plan, workspace_needed
from parity.kernel.tiles import Tile, tiles_for
from parity.native import build
from parity.numerics.product import Product
from parity.numerics.scales import Scale
from parity.numerics.tensors import bits, torch_dtype

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
GUARD = 256  # bytes after the workspace that must stay as they are
FAMILIES = ("wide", "subnormal", "underflow", "overflow", "zeros", "nonfinite")
# Each path with its operand formats; the mma path takes fp32 as TF32.
KINDS = {
    "wgmma": ("wgmma", (BF16, FP16)),
    "fp8": ("wgmma", FP8),
    "mma": ("mma", (BF16, FP16)),
    "int8": ("mma", (INT8,)),
    "int8-wgmma": ("wgmma", (INT8,)),
    "tf32": ("mma", (FP32,)),
    "fp32": ("fma", (FP32,)),
    "fp64": ("fma", (FP64,)),
    "fp64-mma": ("mma", (FP64,)),
}
SCALES = ("", "tensor", "row", "1x128", "1x128:128x128", "128x256:row")
FORCED = [
    pytest.param(kind, tile, id=f"{kind}-{tile}")
    for kind, (path, formats) in KINDS.items()
    for tile in tiles_for(path, formats[0])
]


@dataclass(frozen=True)
class Trial:
    shape: tuple[int, int, int]
    k: int
    dtype: Format
    out_dtype: Format
    layout: str = "nn"
    plan: Plan = Plan()  # noqa: RUF009 (frozen)
    tile: Tile | None = None
    family: str = "normal"
    storage: str = "aligned"  # or packed, offset, stepped
    expand: str = ""
    c: str = ""  # or full, row, transposed
    c_storage: str = "offset"
    alpha: float = 1.0
    beta: float = 1.0
    b_dtype: Format | None = None
    scales: str = ""
    groups: tuple[int, ...] = ()
    activation: str = ""

    def __str__(self):
        return (
            f"{self.shape} k={self.k} {self.dtype}:{self.out_dtype} {self.layout} [{self.plan}] "
            f"{self.tile} {self.family} {self.storage} expand={self.expand} c={self.c} "
            f"{self.alpha},{self.beta} b={self.b_dtype} scales={self.scales} {self.groups} "
            f"{self.activation} {self.c_storage}"
        )


def attached_arch():
    return parse_arch("sm{}{}".format(*torch.cuda.get_device_capability()))


def runs_here(kind):
    needs_hopper = KINDS[kind][0] == "wgmma" or kind == "fp64-mma"
    return not needs_hopper or torch.cuda.get_device_capability() == (9, 0)


def draw(shape, format, family, generator):
    if format.is_integer:
        return torch.randint(-128, 128, shape, generator=generator, dtype=torch_dtype(format))
    values = torch.randn(
        shape, generator=generator, dtype=torch_dtype(arithmetic_of(format).accumulator)
    )
    low, high = format.min_exponent, format.max_exponent
    spans = {
        "wide": (low - format.precision, high // 2 - 3),
        "subnormal": (low - format.precision, low + 1),
        "underflow": (low // 2 - format.precision - 16, low // 2 - 2),
        "overflow": (high // 2 - 5, high // 2),
    }
    if family in spans:
        exponents = torch.randint(*spans[family], shape, generator=generator)
        values = values.double() * torch.exp2(exponents.double())
    elif family == "zeros":
        values *= torch.rand(shape, generator=generator) < 0.05
    elif family == "nonfinite" and values.numel():
        for special in (math.inf, -math.inf, math.nan, 0.0) * 2:
            values.view(-1)[torch.randint(values.numel(), (), generator=generator)] = special
    return values.to(torch_dtype(format))


def place(values, transposed, storage, batch):
    """The same view on the CPU and on the GPU, with NaN, or 99, in every gap."""
    layers, rows, columns = (values.mT if transposed else values).shape
    step = 2 if storage == "stepped" else 1
    unit = 16 if values.element_size() == 1 else 8
    pitch = columns * step if storage in ("packed", "stepped") else columns // unit * unit + unit
    offset = int(storage == "offset")
    size = offset + max(layers * rows * pitch, 1)
    buffer = torch.full((size,), math.nan if values.is_floating_point() else 99).to(values.dtype)

    def view(flat):
        stored = flat.as_strided((layers, rows, columns), (rows * pitch, pitch, step), offset)
        return stored.mT if transposed else stored

    view(buffer).copy_(values)
    return [view(flat).expand(batch, -1, -1) for flat in (buffer, buffer.to(DEVICE))]


def products(trial, seed):
    generator = torch.Generator().manual_seed(seed)
    batch, m, n = trial.shape
    operands, scales = [], []
    for role, sides, order in zip("ab", ((m, trial.k), (trial.k, n)), trial.layout, strict=True):
        family = "normal" if (trial.family, role) == ("subnormal", "b") else trial.family
        dtype = trial.dtype if role == "a" else trial.b_dtype or trial.dtype
        layers = batch if role == "a" else len(trial.groups) or batch
        distinct = 1 if role in trial.expand else layers
        values = draw((distinct, *sides), dtype, family, generator)
        operands.append(place(values, order == "t", trial.storage, layers))
        scales.append([None, None])
        if trial.scales:
            block = parse_scales(trial.scales)["ab".index(role)]
            values = draw((distinct, *block.counts(role, *sides)), FP32, "normal", generator)
            placed = place(values, seed % 2, "offset", layers)
            scales[-1] = [Scale.of(each, block, role) for each in placed]
    addends = [None, None]
    if trial.c:
        shape = (1, 1, n) if trial.c == "row" else trial.shape
        values = draw(shape, trial.out_dtype, trial.family, generator)
        placed = place(values, trial.c == "transposed", trial.c_storage, batch)
        addends = [each.expand(trial.shape) for each in placed]
    return [
        Product(
            a, b, trial.out_dtype, c, trial.alpha, trial.beta, *own, trial.groups, trial.activation
        )
        for a, b, c, *own in zip(*operands, addends, *scales, strict=True)
    ]


def describe_difference(got, expected):
    wrong = (bits(got) != bits(expected)).nonzero()
    first = tuple(wrong[0].tolist())
    spans = [
        f"{name} {axis.min()}..{axis.max()} ({len(axis.unique())})"
        for name, axis in zip(("batch", "rows", "columns"), wrong.T, strict=True)
    ]
    mask = (1 << 8 * got.element_size()) - 1
    return (
        f"{len(wrong) / got.numel():.2%} differ, {', '.join(spans)}; at {first} "
        f"got {got[first].item():.9g} ({bits(got)[first].item() & mask:#x}), "
        f"twin {expected[first].item():.9g} ({bits(expected)[first].item() & mask:#x})"
    )


def check(trials):
    failures = []
    for seed, trial in enumerate(trials):
        on_cpu, on_gpu = products(trial, seed)
        fits = trial.tile and trial.tile.n <= gpu.widest_tile(on_gpu, trial.plan)
        needed = workspace_needed(trial.shape, trial.k, trial.dtype, trial.plan)
        workspace = torch.full((needed + GUARD,), 0xEE, dtype=torch.uint8, device=DEVICE)
        expected = twin.gemm(on_cpu, trial.plan, attached_arch().tensor_core)
        # The allocator hands this block out again, so an unwritten element shows as 1234.
        torch.full_like(expected, 1234, device=DEVICE)
        try:
            tile = trial.tile if fits else None
            got = gpu.gemm(on_gpu, trial.plan, workspace[:needed], tile=tile).cpu()
        except RuntimeError as error:
            pytest.fail("\n".join([f"{trial}: {error}", *failures[:3]]), pytrace=False)
        if not torch.equal(bits(got), bits(expected)):
            failures.append(f"{trial}\n    {describe_difference(got, expected)}")
        elif not (workspace[needed:] == 0xEE).all():
            failures.append(f"{trial}\n    wrote past the workspace")
    if failures:
        summary = f"{len(failures)} of {len(trials)} cases differ"
        pytest.fail("\n".join([summary, *failures[:6]]), pytrace=False)


def plain_trial(kind, rng, shape, k, **changes):
    """On the kind's own path, whatever the dispatcher would choose."""
    path, formats = KINDS[kind]
    if not runs_here(kind):
        pytest.skip(f"{kind} needs Hopper")
    dtype = changes.pop("dtype", None) or rng.choice(formats)
    outputs = [each for each in arithmetic_of(dtype).outputs if each not in FP8]
    trial = Trial(shape, k, dtype, rng.choice(outputs), rng.choice(LAYOUTS))
    if kind == "fp8":
        trial = replace(trial, b_dtype=rng.choice(FP8), scales=rng.choice(SCALES))
    trial = replace(trial, **{"tile": rng.choice(tiles_for(path, dtype)), **changes})
    if kind == "int8-wgmma":
        trial = replace(trial, plan=Plan(-(-trial.plan.width // 128) * 128))
    if kind == "fp8":
        promote = 128 if "256" in trial.scales else rng.choice((128, 128, 0))
        width, scaling = -(-trial.plan.width // 128) * 128, rng.choice(SCALINGS)
        return replace(trial, plan=Plan(width, trial.plan.merge, promote=promote, scaling=scaling))
    if dtype == INT8:
        return replace(trial, c="", alpha=1.0, activation="")
    tf32 = rng.choice(TF32_ROUNDINGS) if kind == "tf32" else ""
    return replace(trial, plan=replace(trial.plan, tf32=tf32))


def random_trial(kind, rng, **changes):
    sides = (1, 2, 7, 8, 16, 33, 64, 72, 100, 129, 200, 264)
    shape = (rng.choice((1, 1, 2, 3)), rng.choice(sides), rng.choice(sides))
    k = rng.choice((1, 3, 8, 17, 64, 100, 192, 255, 333, 1000))
    plan = Plan(rng.choice((0, 0, 64, 128)), rng.choice(MERGES))
    storage = "aligned"
    if kind != "wgmma":
        width = rng.choice((0, 0, 0, 7, 24, 50, 128, 1 if k < 200 else 2000))
        plan = Plan(width, plan.merge, rng.choice((0, 0, 8, 32, 64)), rng.random() < 0.25)
        storage = rng.choice(("aligned", "aligned", "packed", "offset", "stepped"))
    return plain_trial(
        kind,
        rng,
        shape,
        k,
        plan=plan,
        storage=storage,
        expand=rng.choice(("", "", "a", "b")),
        c=rng.choice(("", "", "", "full", "row", "transposed")),
        alpha=rng.choice((1.0, 1.0, -0.3)),
        beta=rng.choice((1.0, 0.7, 0.0)),
        **changes,
    )


@pytest.mark.parametrize(("kind", "tile"), FORCED)
def test_each_tile_in_each_layout(kind, tile):
    rng = random.Random(str(tile))
    check(
        [
            plain_trial(kind, rng, shape, k, tile=tile, dtype=dtype, layout=layout, plan=plan)
            for shape, k, plan in (((1, 256, 256), 64, Plan()), ((2, 300, 328), 1000, Plan(576)))
            for dtype in KINDS[kind][1]
            for layout in LAYOUTS
        ]
    )


@pytest.mark.parametrize(("kind", "tile"), FORCED)
def test_each_tile_on_more_tiles_than_sms(kind, tile):
    rng = random.Random(str(tile))
    check([plain_trial(kind, rng, (1, 2500, 2056), 136, tile=tile)])


@pytest.mark.parametrize("tile", tiles_for("wgmma", E4M3), ids=str)
def test_each_fp8_tile_with_each_kind_of_scales(tile):
    """K is longer than the ring of stages, so each stage's scales are overwritten."""
    rng = random.Random(str(tile))
    trials = []
    for scales, scaling, promote in itertools.product(SCALES[1:5], SCALINGS, (128, 0)):
        trial = plain_trial("fp8", rng, (1, 136, 264), 1700, tile=tile, scales=scales)
        trials.append(replace(trial, out_dtype=FP32, plan=Plan(promote=promote, scaling=scaling)))
    check(trials)


@pytest.mark.parametrize("kind", KINDS)
def test_groups_and_activations(kind):
    rng = random.Random(kind)
    trials = [random_trial(kind, rng, activation=name) for name in ACTIVATIONS * 6]
    for _ in range(12):
        trial = random_trial(kind, rng, activation=rng.choice(("", "", "gelu")))
        groups = (*rng.choices((0, 1, 7, 64, 150), k=rng.randint(0, 4)), 3)
        # In a transposed A, a group may start at an address that wgmma cannot read.
        tile = None if (kind, trial.layout[0]) == ("wgmma", "t") else trial.tile
        shape = (1, sum(groups), trial.shape[2])
        trials.append(replace(trial, shape=shape, groups=groups, tile=tile))
    check(trials)


@pytest.mark.parametrize(("kind", "tile"), [x for x in FORCED if x.values[0] in ("wgmma", "fp8")])
def test_each_tile_with_a_fused_epilogue(kind, tile):
    rng, trials = random.Random(str(tile)), []
    for activation, c in itertools.product(("", *ACTIVATIONS), ("", "row", "full")):
        family, alpha = rng.choice(("normal", "normal", *FAMILIES)), rng.choice((1.0, -0.3))
        trial = plain_trial(kind, rng, (2, 137, 328), 72, tile=tile, family=family, alpha=alpha)
        narrow = trial.dtype if kind == "wgmma" else rng.choice((BF16, FP16))
        epilogue = {"activation": activation, "c": c, "c_storage": "aligned", "beta": 0.7}
        trials.append(replace(trial, out_dtype=narrow, **epilogue))
    check(trials)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh"])
def test_the_estimate_of_gelu_brackets_every_fp32_value(activation):
    if not runs_here("wgmma"):
        pytest.skip("only wgmma's epilogue estimates it")
    library = build.load("test-gelu", [Path(__file__).with_name("gelu.cu")])
    misses = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    library.count_misses(1 + ACTIVATIONS.index(activation), ctypes.c_void_p(misses.data_ptr()))
    count, example = misses.tolist()
    assert count == 0, misses[1:].view(torch.float32).item()
    assert example == 1, "the kernel did not run"


@pytest.mark.parametrize("kind", ["wgmma", "fp8"])
def test_what_follows_groups_waits_for_the_slowest(kind):
    """Groups run side by side, and here the first ends long after the last."""
    groups, k = (1500, 0, 1, 8), 8192
    trial = plain_trial(
        kind, random.Random(0), (1, sum(groups), 512), k, layout="nt", groups=groups
    )
    _, grouped = products(replace(trial, out_dtype=FP32), 0)
    ones, none = torch.ones(1, 512, 1, device=DEVICE), torch.empty(0)

    def row_sums(overlap):
        torch.full(grouped.shape, math.nan, device=DEVICE)  # the block that the output will get
        out = gpu.gemm(grouped, trial.plan, none, overlap=overlap)
        return gpu.gemm(Product(out, ones, FP32), Plan(), none, overlap=overlap)

    expected, graph = row_sums(False), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # with no pause between the launches
        got = row_sums(True)
    for _ in range(20):
        graph.replay()
        assert torch.equal(got, expected)


@pytest.mark.parametrize("kind", ["wgmma", "fp8", "fp32"])
def test_merges_of_many_elements_or_slices(kind):
    rng = random.Random(kind)
    check(
        [
            plain_trial(kind, rng, shape, k, plan=Plan(128, merge), activation=activation, c=c)
            for shape, k in (((2, 401, 399), 600), ((1, 33, 40), 9000))
            for merge, activation, c in zip(MERGES, ("", "relu", ""), ("", "", "row"), strict=True)
        ]
    )


def test_8_bit_operands_through_the_dispatcher():
    rng = random.Random(0)
    trials = [random_trial(kind, rng, tile=None) for kind in ("fp8", "int8") * 15]
    for scales in SCALES:
        trials.append(Trial((2, 70, 9), 0, E4M3, BF16, scales=scales, c="row"))
    check([*trials, Trial((2, 70, 9), 0, INT8, INT32)])


def test_int8_sums_wrap():
    a = torch.full((1, 1, 2**17 + 1), -128, dtype=torch.int8, device=DEVICE)
    assert gpu.gemm(Product(a, a.mT, INT32), Plan(), torch.empty(0)).item() == -(2**31) + 2**14


@pytest.mark.parametrize("kind", KINDS)
def test_shapes_strides_plans_and_epilogues(kind):
    rng = random.Random(kind)
    check([random_trial(kind, rng) for _ in range(100)])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "int8" not in kind])
def test_special_values(kind, family):
    rng = random.Random(kind + family)
    plain = [
        plain_trial(
            kind,
            rng,
            (1, 40, 48),
            k,
            family=family,
            dtype=each,
            out_dtype=arithmetic_of(each).accumulator,
        )
        for k, each in itertools.product((3, 70), KINDS[kind][1])
    ]
    check(plain + [random_trial(kind, rng, family=family) for _ in range(6)])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32, FP64], ids=str)
def test_the_dispatcher_with_any_plan(dtype):
    rng = random.Random(str(dtype))
    kind = dtype.name if dtype.size > 2 else "mma"
    trials = [random_trial(kind, rng, dtype=dtype, tile=None) for _ in range(30)]
    for shape, k in ((1, 1, 4096), 4096), ((1, 128, 256), 8192), ((1, 16, 16), 32768):
        plan = choose_plan(shape, k, dtype, attached_arch(), 2**25)
        trials.append(Trial(shape, k, dtype, dtype, "nt", plan, storage="packed"))
    for plan in Plan(lead=32), Plan(lead=64), Plan(128, lead=48), Plan(128, lead=40):
        trials += [
            Trial((1, 64, 64), k, dtype, arithmetic_of(dtype).accumulator, plan=plan)
            for k in (24, 208)
        ]
    check(trials)


@pytest.mark.parametrize("dtype", [BF16, FP32, FP64], ids=str)
def test_empty_sides_and_huge_batches(dtype):
    trials = [
        Trial((batch, m, n), k, dtype, dtype, c=c, alpha=-1.0, plan=Plan(2))
        for batch, m, n, k in ((0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4), (2, 70, 9, 0))
        for c in ("", "full")
    ]
    for storage, plan in ("aligned", Plan()), ("packed", Plan(3)):
        trials.append(Trial((66000, 2, 8), 5, dtype, dtype, plan=plan, storage=storage))
    check(trials)


@pytest.mark.parametrize("kind", ["wgmma", "mma", "fp32"])
def test_more_than_2_to_the_31_output_elements(kind):
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of free GPU memory")
    path, (dtype, *_) = KINDS[kind]
    tile = tiles_for(path, dtype)[0]
    shape = (1, 2**16 + 200, 2**15 + 8)
    trial = plain_trial(kind, random.Random(0), shape, 16, dtype=dtype, out_dtype=dtype, tile=tile)
    on_cpu, on_gpu = products(trial, 0)
    rows = [0, 2**15, 2**16 - 1, 2**16, shape[1] - 1]
    got = gpu.gemm(on_gpu, Plan(), torch.empty(0), tile=tile)[:, rows].cpu()
    torch.cuda.empty_cache()
    expected = twin.gemm(replace(on_cpu, a=on_cpu.a[:, rows]), Plan(), attached_arch().tensor_core)
    assert torch.equal(bits(got), bits(expected)), describe_difference(got, expected)


def test_partial_sums_live_in_the_workspace():
    on_cpu, on_gpu = products(Trial((1, 8, 8), 128, BF16, FP32), 0)
    workspace = torch.zeros(2 * 64 * 4, dtype=torch.uint8, device=DEVICE)
    gpu.gemm(on_gpu, Plan(64), workspace)
    second_half = Product(on_cpu.a[:, :, 64:], on_cpu.b[:, 64:], FP32)
    expected = twin.gemm(second_half, Plan(), attached_arch().tensor_core)
    assert torch.equal(workspace.view(torch.float32)[64:].cpu(), expected.flatten())
    with pytest.raises(ValueError, match="512 bytes"):
        gpu.gemm(on_gpu, Plan(64), workspace[:-1])


def test_a_refused_launch_is_an_error():
    _, on_gpu = products(Trial((1, 8, 8), 8, FP32, FP32), 0)
    with pytest.raises(RuntimeError, match="invalid configuration"):
        gpu.gemm(on_gpu, Plan(), torch.empty(0), tile=replace(tiles_for("fma", FP32)[0], m=32))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_a_chain_of_products_in_a_graph(dtype):
    """Each product reads the last one's output and reuses its workspace, with no pause between."""
    plan = Plan(128)

    def chain(product, multiply):
        for _ in range(6):
            product = replace(product, a=multiply(product))
        return product.a

    on_cpu, on_gpu = products(Trial((1, 200, 512), 512, dtype, dtype, alpha=0.05), 0)
    workspace = torch.empty(2**21, dtype=torch.uint8, device=DEVICE)
    expected = chain(on_cpu, lambda each: twin.gemm(each, plan, attached_arch().tensor_core))
    eager = chain(on_gpu, lambda each: gpu.gemm(each, plan, workspace))
    serial = chain(on_gpu, lambda each: gpu.gemm(each, plan, workspace, overlap=False))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = chain(on_gpu, lambda each: gpu.gemm(each, plan, workspace))
    graph.replay()
    for name, result in {"serial": serial, "eager": eager, "graph": replayed}.items():
        got = result.cpu()
        assert torch.equal(bits(got), bits(expected)), (name, describe_difference(got, expected))


def test_every_path_for_the_sanitizer():
    rng = random.Random(0)
    trials = []
    for kind, (path, formats) in KINDS.items():
        if not runs_here(kind):
            continue
        for i, tile in enumerate(tiles_for(path, formats[0])):
            shape, k, plan = (1, 136, 136), 200, Plan(128 * (i % 2))
            trials.append(plain_trial(kind, rng, shape, k, tile=tile, plan=plan))
        storage = "aligned" if path == "wgmma" else "packed"
        trials.append(plain_trial(kind, rng, (2, 9, 35), 900, c="full", storage=storage))
        if kind == "wgmma":
            fused = plain_trial(kind, rng, (2, 70, 136), 72, dtype=BF16, activation="gelu", c="row")
            trials.append(replace(fused, out_dtype=BF16, c_storage="aligned"))
    check(trials)

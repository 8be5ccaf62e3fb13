import random
from dataclasses import replace

import pytest

from parity.core.arch import ARCHS, parse_arch
from parity.core.choices import FAMILIES, LAYOUTS
from parity.core.errors import InputError
from parity.core.formats import BF16, FORMATS, FP32, FP64, parse_format
from parity.core.sizes import parse_size, show_size
from parity.ops import parse_case
from parity.ops.matmul.case import Matmul, split_forms
from parity.ops.matmul.validation import FUNCTIONS


@pytest.mark.parametrize("text", ["sm90", "SM90", "sm_90", "sm_90a", "90", "9.0", "H100", "hopper"])
def test_architecture_spellings(text):
    assert parse_arch(text).name == "sm90"


def test_only_sm9_and_sm10_get_the_large_workspace():
    sizes = {name: arch.workspace for name, arch in ARCHS.items()}
    assert sizes["sm90"] == sizes["sm100"] == sizes["sm103"] == 33_554_432
    assert sizes["sm80"] == sizes["sm89"] == sizes["sm110"] == sizes["sm120"] == 8_519_680


@pytest.mark.parametrize("text", ["bf16", "BF16", "bfloat16", "torch.bfloat16", "paddle.bfloat16"])
def test_format_spellings(text):
    assert parse_format(text) is BF16


@pytest.mark.parametrize(
    "text", ["32MiB", "32 MiB", "32M", "32768KiB", "33554432", ":4096:8", ":16384:1:8192:2"]
)
def test_size_spellings(text):
    assert parse_size(text) == 32 * 2**20


def test_a_fractional_size_reads_and_shows():
    assert parse_size("8.125MiB") == 8_519_680
    assert show_size(8_519_680) == "8.125 MiB"


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_size, "32MB", "Write 32MiB"),
        (parse_size, "-1", "not a size"),
        (parse_size, "0.3KiB", "whole number"),
        (parse_format, "bf61", "Did you mean 'bf16'"),
        (parse_arch, "sm95", "Choose from: sm70"),
        (parse_case, "matmul/8x8/fp32/nn", "not a case name"),
        (parse_case, "matmul/8x8x8/fp32/nn/colour=red", "not a case name"),
    ],
)
def test_bad_spellings_name_the_fix(parse, text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


def test_names_are_pinned():
    """Stored runs are matched by name, and names seed the operands."""
    plain = Matmul(128, 768, 32768, BF16, FP32, layout="nt")
    assert plain.name == "matmul/128x768x32768/bf16:fp32/nt"
    addmm = Matmul(8, 8, 8, FP64, FP64, "addmm", addend=(), alpha=0.1, beta=2.0, out=True)
    assert addmm.name == "addmm/8x8x8/fp64/nn/addend=scalar/alpha=0.1/beta=2/out=yes"
    form = replace(plain, out_dtype=BF16, inputs="wide", a_batch=(2, 3), b_batch=(3,), grad="b")
    form = replace(form, transpose="view", expand="a", operands="x")
    form = replace(form, **split_forms({"pad": 1, "step": 2, "offset": 3}))
    assert form.name == (
        "matmul/128x768x32768/bf16/nt/inputs=wide/a_batch=2x3/b_batch=3/grad=b"
        "/transpose=view/pad=1/step=2/offset=3/expand=a/operands=x"
    )


def test_names_round_trip_and_tell_cases_apart():
    options = {
        "inputs": FAMILIES,
        "a_batch": [(0,), (3,), (2, 3)],
        "b_batch": [(1,), (3,)],
        "vector": ["a", "b", "ab"],
        "addend": [(), (1,), (1, 1), (2,)],
        "alpha": [0.0, 0.1, -1e-300, 1e22, 1 + 2**-52],
        "beta": [0.0, 10.0],
        "grad": "abc",
        "out": [True],
        "transpose": ["flag", "view", "copy"],
        **{f"{role}_pad": [1, 11] for role in "ab"},
        **{f"{role}_step": [2] for role in "ab"},
        **{f"{role}_offset": [1] for role in "ab"},
        "addend_offset": [1],
        "expand": ["a", "ab"],
        "operands": ["0001", "a=b"],
    }
    rng = random.Random(0)
    cases = set()
    for _ in range(20_000):
        dtype = rng.choice(list(FORMATS.values()))
        given = {key: rng.choice(values) for key, values in options.items() if rng.random() < 0.25}
        sizes = rng.choices([0, 1, 2, 11], k=3)
        try:
            kind = rng.choice([dtype, FP32]), rng.choice(list(FUNCTIONS)), rng.choice(LAYOUTS)
            cases.add(Matmul(*sizes, dtype, *kind, **given))
        except InputError:
            continue
    assert len(cases) > 500
    assert len({case.name for case in cases}) == len(cases)
    assert all(parse_case(case.name) == case for case in cases)

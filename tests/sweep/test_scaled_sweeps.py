"""FP8, int8, scales, groups and activations in a config."""

import pytest
import yaml

from parity.core.errors import InputError
from parity.ops import parse_case
from parity.sweep import load_config
from parity.sweep.writing import sweep_of


def cases_of(sweep):
    return load_config({"sweeps": [yaml.safe_load(f"{{shapes: 8x16x32, {sweep}}}")]}).cases


@pytest.mark.parametrize(
    ("sweep", "names"),
    [
        ("op: scaled_mm", ["scaled_mm/8x16x32/e4m3:bf16/nt/scales=tensor"]),
        (
            "dtype: torch.float8_e5m2, b_dtype: [e5m2, FP8], out_dtype: fp32, fast_accum: yes",
            [
                "scaled_mm/8x16x32/e5m2:fp32/nt/scales=tensor/fast_accum=yes",
                "scaled_mm/8x16x32/e5m2:fp32/nt/b_dtype=e4m3/scales=tensor/fast_accum=yes",
            ],
        ),
        (
            "dtype: e4m3, layout: nn, scales: [Row, '1x128:1x128', '1 × 128 : 128x128', 1xall]",
            [
                f"scaled_mm/8x16x32/e4m3:bf16/nn/scales={x}"
                for x in ("row", "1x128", "1x128:128x128")
            ],
        ),
        (
            "groups: [3 + 0 + 5, 2x3+2, 8], dtype: bf16",
            [f"grouped_mm/8x16x32/bf16/nn/groups={x}" for x in ("3+0+5", "3+3+2", "8")],
        ),
        (
            "op: linear, dtype: e4m3, bias: on",
            ["scaled_mm/8x16x32/e4m3:bf16/nt/addend=16/scales=tensor"],
        ),
        ("dtype: int8", ["matmul/8x16x32/int8:int32/nn"]),
        (
            "op: linear, bias: true, activation: [none, GELU]",
            [f"linear/8x16x32/fp32/nn/addend=16{x}" for x in ("", "/activation=gelu")],
        ),
    ],
)
def test_sweeps_expand(sweep, names):
    assert [case.name for case in cases_of(sweep)] == names


@pytest.mark.parametrize(
    ("sweep", "said"),
    [
        ("dtype: e4m3, scales: 1x100", "powers of two"),
        ("dtype: e4m3, scales: none", "need scales"),
        ("dtype: e4m3, op: matmul", "Use scaled_mm"),
        ("dtype: bf16, op: scaled_mm, scales: row", "bf16 operands take no scales"),
        ("dtype: bf16, scales: row", "bf16 operands take no scales"),
        ("dtype: e4m3, out_dtype: fp64", "bf16 or fp16 or fp32"),
        ("dtype: e4m3, b_dtype: bf16", "FP8 and FP4 mix"),
        ("dtype: e4m3, grad: a", "no gradient"),
        ("dtype: e2m1", "parity check"),
        ("dtype: int32", "no format of operands"),
        ("dtype: int8, out_dtype: fp32", "is int32"),
        ("dtype: bf16, fast_accum: true", "for e4m3 and e5m2"),
        ("groups: 3+4", "7 rows, and M is 8"),
        ("groups: 9+-1", "no list of groups"),
        ("groups: 1000000000x0+8", "too many groups"),
        ("op: grouped_mm", "needs groups"),
        ("op: linear, activation: relu", "bias: true"),
        ("op: linear, bias: true, activation: gelu_new", "Choose from: .*gelu_tanh"),
    ],
)
def test_an_impossible_sweep_says_what_to_write(sweep, said):
    with pytest.raises(InputError, match=said):
        cases_of(sweep)


def test_names_and_written_sweeps_give_the_case_back():
    for case in load_config("fp8").cases:
        assert parse_case(case.name) == case
        assert load_config({"sweeps": [sweep_of(case)]}).cases == (case,)

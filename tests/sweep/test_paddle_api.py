import random

import numpy as np
import pytest

from parity.core.errors import InputError
from parity.ops.matmul.sweep import make_cases
from parity.sweep import load_config
from parity.sweep.paddle_api import parse_line


def tensor(*shape, dtype="float32", extra=""):
    return f'Tensor({list(shape)},"{dtype}"{extra})'


def strided(shape, strides):
    return tensor(*shape, extra=f",is_contiguous=False,strides={list(strides)}")


A, B, BT, C = tensor(2, 4), tensor(4, 3), tensor(3, 4), tensor(2, 3)
HALVES = f"{A}, {B}".replace("float32", "bfloat16")
GOOD = [
    (
        f"paddle.matmul({tensor(5, 2, 4)}, {BT}, transpose_y=True, )",
        "matmul/2x3x4/fp32/nt/a_batch=5",
    ),
    (f"paddle._C_ops.matmul({tensor(4, 2)}, {B}, True, False, )", "matmul/2x3x4/fp32/tn"),
    (f"paddle.matmul(y={B}, x={tensor(4)}, transpose_x=True)", "matmul/1x3x4/fp32/nn/vector=a"),
    (f"paddle.Tensor.__matmul__({A}, {tensor(4)}, )", "matmul/2x1x4/fp32/nn/vector=b"),
    (f"paddle.Tensor.__rmatmul__({B}, {A}, )", "matmul/2x3x4/fp32/nn"),
    (f'paddle.mm(input={A}, mat2={B}, name="a, b)", out={C})', "matmul/2x3x4/fp32/nn/out=yes"),
    (f"paddle.mm({HALVES}, out_dtype=paddle.float32, )", "matmul/2x3x4/bf16:fp32/nn"),
    (f"paddle.mm({HALVES}, Dtype(float32), )", "matmul/2x3x4/bf16:fp32/nn"),
    (
        f"paddle.Tensor.bmm({tensor(5, 2, 0)}, {tensor(5, 0, 3)}, )",
        "bmm/2x3x0/fp32/nn/a_batch=5/b_batch=5",
    ),
    (
        f"paddle.addmm({C}, {A}, {B}, -0.5, 1e-06, )",
        "addmm/2x3x4/fp32/nn/addend=2x3/alpha=1e-06/beta=-0.5",
    ),
    (
        f"paddle.baddbmm(input={tensor()}, x={tensor(1, 2, 4)}, y={tensor(1, 4, 3)}, alpha=2)",
        "baddbmm/2x3x4/fp32/nn/a_batch=1/b_batch=1/addend=scalar/alpha=2",
    ),
    (
        "paddle.nn.functional.linear("
        f'Tensor(paddle.Size([2, 4]),"float32",place=Place(gpu:0)), {B}, bias=None, )',
        "linear/2x3x4/fp32/nn",
    ),
    (
        f"paddle.compat.nn.functional.linear({A}, {BT}, {tensor(3)})",
        "linear/2x3x4/fp32/nt/addend=3",
    ),
    (f"paddle.matmul({A}, {strided((4, 3), (5, 1))})", "matmul/2x3x4/fp32/nn/b_pad=2"),
    (f"paddle.matmul({A}, {strided((4, 3), (1, 4))}, )", "matmul/2x3x4/fp32/nt/transpose=view"),
    (
        f"paddle.matmul({strided((2, 4), (6, 1))}, {strided((3, 4), (6, 1))}, False, True)",
        "matmul/2x3x4/fp32/nt/pad=2",
    ),
    (
        f"paddle.matmul({strided((2, 4), (8, 2))}, {strided((4, 3), (6, 2))})",
        "matmul/2x3x4/fp32/nn/step=2",
    ),
    (
        f"paddle.matmul({strided((5, 2, 4), (0, 4, 1))}, {B})",
        "matmul/2x3x4/fp32/nn/a_batch=5/expand=a",
    ),
]
LEFT_OUT = [
    (f"paddle.add({A}, {A}, )", "another op: paddle.add"),
    (f"paddle.sparse.matmul({A}, {B}, )", "another op"),
    (f"paddle.matmul({A}, {BT}, )", "K is 4 in one operand and 3"),
    (f"paddle.matmul({tensor(2, 2, 4)}, {tensor(3, 4, 3)}, )", "do not broadcast"),
    (f"paddle.matmul({tensor()}, {B}, )", "no dimensions"),
    (f"paddle.matmul({A}, {B})".replace("float32", "int64"), "dtype int64"),
    (f"paddle.matmul({A}, {tensor(4, 3, dtype='float16')})", "mix float32 and float16"),
    (f"paddle.matmul({A}, {strided((4, 3), (1, 1))})", "these strides"),
    (f"paddle.matmul({A}, {strided((3, 4), (1, 3))}, transpose_y=True)", "flag and a transposed"),
    (f"paddle.matmul({A}, {tensor(4, 3, extra=',is_contiguous=False')})", "strides are not given"),
    (f"paddle.matmul({A}, {B}, x={A})", "given twice"),
    (f"paddle.matmul({A}, {B}, alpha=2)", "unknown argument alpha"),
    (f"paddle.matmul({A})", "missing"),
    (f"paddle.addmm({C}, {A}, {B}, beta=nan)", "not a finite number"),
    (f"paddle.matmul({tensor(-2, 4)}, {B})", "not a list of sizes"),
    (f"paddle.matmul({tensor(10**500, 4)}, {B})", "not a list of sizes"),
    (f"paddle.matmul({tensor(10**17, 10**17)}, {tensor(10**17, 1)})", "past 2^62"),
    ("paddle.matmul(" + "(" * 900 + ")" * 901, "cannot be read"),
    ("paddle.matmul(" + "[" * 10**6 + ")", "longer than"),
    (f"paddle.matmul({A},\0{B})", "not UTF-8"),
    (f"paddle.matmul({A}, {B}, name=open('ran', 'w'))", "cannot be read"),
    ("open('ran', 'w')", "not a call"),
]


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(lines, **axes):
        (tmp_path / "lines.txt").write_text("\r\n".join(lines), encoding="utf-8-sig")
        return load_config({"sweeps": {"paddle_api": "lines.txt", **axes}})

    return load


@pytest.mark.parametrize(("line", "name"), GOOD, ids=[name for _, name in GOOD])
def test_a_line_gives_its_case(load, line, name):
    assert [case.name for case in load([line]).cases] == [name]


@pytest.mark.parametrize(("line", "reason"), LEFT_OUT, ids=[reason for _, reason in LEFT_OUT])
def test_a_bad_line_is_listed_and_the_rest_run(load, tmp_path, line, reason):
    config = load(["# a comment", "", line, GOOD[0][0]])
    [entry] = config.left_out
    assert entry.startswith("lines.txt:3: ")
    assert reason in entry
    assert len(config.cases) == 1
    assert not (tmp_path / "ran").exists()


def test_a_list_with_no_case_is_refused(load):
    with pytest.raises(InputError, match=r"no line gives a case .*another op"):
        load([LEFT_OUT[0][0]])


def test_axes_apply_to_every_line(load):
    config = load([f"paddle.mm({A}, {B})"], dtype="bf16", grad=["none", "b"])
    assert [x.name for x in config.cases] == ["matmul/2x3x4/bf16/nn", "matmul/2x3x4/bf16/nn/grad=b"]


def test_a_line_gives_a_case_exactly_when_numpy_can_multiply():
    rng = random.Random(0)
    multiplied = 0
    for _ in range(3000):
        shapes = [rng.choices([0, 1, 2, 2, 2, 3], k=rng.randint(0, 4)) for _ in "ab"]
        flags = [rng.random() < 0.5 for _ in "ab"]
        line = f"paddle.matmul({tensor(*shapes[0])}, {tensor(*shapes[1])}, {flags[0]}, {flags[1]})"
        a, b = (
            np.zeros(shape).swapaxes(-1, -2) if flag and len(shape) > 1 else np.zeros(shape)
            for shape, flag in zip(shapes, flags, strict=True)
        )
        try:
            out = a @ b
        except ValueError:
            with pytest.raises(InputError):
                make_cases(parse_line(line))
        else:
            [case] = make_cases(parse_line(line))
            assert (case.a_shape, case.b_shape, case.out_shape) == (a.shape, b.shape, out.shape)
            multiplied += 1
    assert multiplied > 300


def test_every_damaged_line_is_a_case_or_a_printable_reason(load):
    rng = random.Random(1)
    pieces = [*"()[],=\"' .-0\x1b\u0663\u2028", "None", "9" * 30, "Tensor(", "strides=", "", A]
    lines = []
    for _ in range(5000):
        line = rng.choice(GOOD)[0]
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(line))
            line = line[:at] + rng.choice(pieces) + line[at + rng.randint(0, 3) :]
        lines.append(line)
    config = load(lines)
    listed = {int(entry.split(":")[1]) for entry in config.left_out}
    kept = [line for number, line in enumerate(lines, 1) if number not in listed]
    assert set(config.cases) == {make_cases(parse_line(line))[0] for line in kept}
    assert all(entry.isprintable() and len(entry) < 200 for entry in config.left_out)

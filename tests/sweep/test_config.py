import math
import re
import subprocess
import sys
from pathlib import Path

import pytest

from parity.core.config import BackendSpec, Known
from parity.core.errors import InputError
from parity.core.plan import Plan
from parity.ops.matmul.validation import FUNCTIONS
from parity.sweep import load_config, parse_shape, shipped_configs

SWEEP = "sweeps: [{shapes: 2x3x4}]\n"


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "mine.yaml")

    return load


@pytest.mark.parametrize("text", ["4096x16x64", "4096 X 16 x 64", "4096×16×64", "2^12x16x64"])
def test_shape_spellings(text):
    assert parse_shape(text) == (4096, 16, 64)


@pytest.mark.parametrize(
    ("sweep", "names"),
    [
        ("shapes: [0x64x64, 0x64x64]", ["matmul/0x64x64/fp32/nn"]),
        (
            "shapes: {m: [1, 010], n: 3, k: 1e3}",
            ["matmul/1x3x1000/fp32/nn", "matmul/10x3x1000/fp32/nn"],
        ),
        ("op: addmm, alpha: 1e-3, beta: -0", ["addmm/2x3x4/fp32/nn/addend=2x3/alpha=0.001/beta=0"]),
        (
            "op: addmm, addend: [row, column, scalar, 1x3]",
            [f"addmm/2x3x4/fp32/nn/addend={x}" for x in ("3", "2x1", "scalar", "1x3")],
        ),
        ("op: baddbmm, batch: 5", ["baddbmm/2x3x4/fp32/nn/a_batch=5/b_batch=5/addend=5x2x3"]),
        ("op: linear, batch: 2x3, bias: yes", ["linear/2x3x4/fp32/nn/a_batch=2x3/addend=3"]),
        (
            "dtype: [BF16, float32], out_dtype: fp32",
            ["matmul/2x3x4/bf16:fp32/nn", "matmul/2x3x4/fp32/nn"],
        ),
        (
            "layout: [nn, NT], transpose: view",
            ["matmul/2x3x4/fp32/nn", "matmul/2x3x4/fp32/nt/transpose=view"],
        ),
        (
            "grad: all, addend_offset: 1",
            ["matmul/2x3x4/fp32/nn/grad=a", "matmul/2x3x4/fp32/nn/grad=b"],
        ),
        ("op: addmm, grad: all", [f"addmm/2x3x4/fp32/nn/addend=2x3/grad={x}" for x in "abc"]),
        (
            "shapes: 1x3x4, vector: a, batch: 5, layout: [nt, tt], expand: ab",
            ["matmul/1x3x4/fp32/nt/b_batch=5/vector=a/expand=b"],
        ),
    ],
)
def test_sweeps_expand(load, sweep, names):
    shapes = "" if "shapes" in sweep else "shapes: 2x3x4, "
    assert [case.name for case in load(f"sweeps: [{{{shapes}{sweep}}}]").cases] == names


def test_every_setting(load, tmp_path):
    (tmp_path / "gemm.py").write_text("raise SystemExit('a config must not import this')")
    (tmp_path / "env").mkdir()
    (tmp_path / "env/python").symlink_to(sys.executable)
    config = load(
        SWEEP
        + """
arch: 9.0
seed: 7
timeout: 1.5
cpu_budget: 2^30
memory_budget: 2 GiB
backends:
  kernel: {workspace: 100, plan: {width: 256, merge: serial, half_step: on}}
  torch:
  "=1+1<script>[bold]": {kind: torch, workspace: :4096:8, tf32: no, blas: cuBLASLt, threads: 2}
  old: {kind: paddle, python: env/python, env: {A: no, B: 010, C: :16:8},
        flags: {x: 1, FLAGS_y: true}}
  mine: {kind: python, function: "gemm.py:matmul", python: python3, transpose: copy}
pairs: [[torch, old], [old, torch], [kernel, mine]]
known:
  - {case: "bmm/*", backend: old, finding: wrong, reason: Reported.}
  - {case: "*", pair: [torch, old], reason: TF32.}
"""
    )
    assert (config.name, config.arch.name, config.seed, config.timeout) == ("mine", "sm90", 7, 1.5)
    assert (config.cpu_budget, config.memory_budget) == (2**30, 2**31)
    assert config.backends == (
        BackendSpec("kernel", "kernel", workspace=100, plan=Plan(256, "serial", half_step=True)),
        BackendSpec("torch", "torch"),
        BackendSpec("=1+1<script>[bold]", "torch", 2**25, tf32=False, blas="cublaslt", threads=2),
        BackendSpec(
            "old",
            "paddle",
            python=f"{tmp_path}/env/python",
            env={"A": "no", "B": "010", "C": ":16:8"},
            flags={"FLAGS_x": "1", "FLAGS_y": "true"},
        ),
        BackendSpec(
            "mine",
            "python",
            function=f"{tmp_path}/gemm.py:matmul",
            python="python3",
            transpose="copy",
        ),
    )
    assert config.pairs == (("torch", "old"), ("kernel", "mine"))
    assert config.known == (
        Known("bmm/*", "Reported.", backend="old", finding="wrong"),
        Known("*", "TF32.", pair=("torch", "old")),
    )


@pytest.mark.parametrize(
    ("glob", "label"),
    [("“*/8×8×8/*”", "dropped\N{NO-BREAK SPACE}terms"), ("'*/8 x 8 x 8/* '", "Dropped  Terms")],
)
def test_a_known_entry_copied_from_a_page_still_matches(load, glob, label):
    entry = f"known: [{{case: {glob}, backend: torch, label: {label}, reason: r}}]"
    assert load(SWEEP + entry).known == (
        Known("*/8x8x8/*", "r", backend="torch", label="dropped terms"),
    )


def test_anchors_merges_and_a_file_from_windows(load):
    text = "sweeps:\n  - &base {shapes: 2x3x4, dtype: bf16}\n  - {dtype: fp16, <<: *base}\n"
    for data in (text, "\ufeff" + text.replace("\n", "\r\n"), f"---\n{text}---\n"):
        assert [case.dtype.name for case in load(data).cases] == ["bf16", "fp16"]


def test_a_mapping_reads_like_yaml(load):
    sweep = {"shapes": [(2, 3, 4), {"m": range(2), "n": 3, "k": 4}], "op": "linear", "bias": True}
    text = "sweeps: {shapes: [2x3x4, 0x3x4, 1x3x4], op: linear, bias: true}"
    assert load_config({"sweeps": [sweep]}).cases == load(text).cases
    sweep["loop"] = sweep
    with pytest.raises(InputError, match="nested"):
        load_config({"sweeps": sweep})


def test_operand_files_get_distinct_labels(load, tmp_path):
    paths = [tmp_path / folder / "my layer.safetensors" for folder in "xy"]
    for path in paths:
        path.parent.mkdir()
        path.touch()
    config = load(
        "sweeps: {shapes: 2x3x4, operands: [x/my layer.safetensors, y/my layer.safetensors]}"
    )
    assert [config.operand_files[case.operands] for case in config.cases] == paths
    assert all(re.fullmatch(r"[\w-]+", case.operands) for case in config.cases)


ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 10}]\n" for i in range(9)
)
THOUSAND = list(range(1000))
BAD = [
    ("", "1: the config is empty"),
    ("- 1", "1: found a list"),
    ("name: x", "1: `sweeps` is missing"),
    (SWEEP + "seed: 1\nseed: 2", "3: the key 'seed' is repeated"),
    (SWEEP + "---\n" + SWEEP, "3: a second YAML document"),
    (SWEEP + "name: !!python/name:os.getcwd", "2: the tag"),
    (SWEEP.encode() + b"name: caf\xe9 noir", "2: this is not plain UTF-8"),
    (SWEEP + "backend: torch", "2: backend: unknown key 'backend'. Did you mean 'backends'?"),
    (SWEEP + "seed: 1.5", "2: seed: '1.5' is not a whole number"),
    (SWEEP + "seed: 2¹⁰", "2: seed: '2¹⁰' is not a whole number"),
    (SWEEP + "timeout: 0", "2: timeout: this is out of range"),
    (SWEEP + "backends: [torch, torch]", "2: backends[1]: torch is repeated"),
    (SWEEP + "backends: {mine: {}}", "Or keep the name and add `kind`"),
    (SWEEP + 'backends: {"a\\e[2J": {kind: torch}}', "control character"),
    (SWEEP + "backends: {paddle: {blas: cublas}}", "a setting of torch and python backends"),
    (SWEEP + "backends: {torch: {workspace: 32}}", "torch.workspace: cuBLAS takes whole KiB"),
    (SWEEP + "backends: {torch: {transpose: flag}}", "only Paddle"),
    (SWEEP + "backends: {python: {}}", "`function` is missing"),
    (SWEEP + "backends: {python: {function: 'a.py:f()'}}", "does not name a function"),
    (SWEEP + "backends: {python: {function: 'a.py:f'}}", "there is no file"),
    (SWEEP + "pairs: [[torch, padle]]", "2: pairs[0][1]: unknown backend 'padle'"),
    (SWEEP + "pairs: [[torch, torch]]", "two different backends"),
    (SWEEP + "known: [{case: x, backend: torch}]", "`reason` is missing"),
    (
        SWEEP + "known: [{case: x, reason: y, backend: torch, finding: wrong, label: dropped}]",
        "Did you mean 'dropped terms'?",
    ),
    (
        SWEEP + "known: [{case: x, reason: y, backend: torch, label: dropped term}]",
        "Did you mean 'dropped terms'?",
    ),
    (SWEEP + "known: [{case: x, reason: y}]", "a backend or to a pair"),
    (SWEEP + "known: [{case: x, reason: y, backend: torch, finding: different}]", "a pair can"),
    (SWEEP + "known:\n  - case: */fp32/*", "Put quotes around"),
    ("sweeps:\n\t- shapes: 1x1x1", "Indent with spaces"),
    ("sweeps: [{shapes: 1x1x1}\nseed: 1", "from line 1 on"),
    ("sweeps:\n  - shapes:\n      - 1x1x1\n      - 4x4", "4: sweeps[0].shapes[1]: '4x4' is not"),
    ("sweeps: [{shapes:1x1x1}]", "space after the colon"),
    ("sweeps: [{shapes:\N{NO-BREAK SPACE}1x1x1}]", "has a no-break space"),
    ("sweeps: {shapes: 1x1x1, dtype: []}", "sweeps.dtype: this is empty"),
    ("sweeps: {dtype: fp32}", "exactly one of shapes"),
    ("sweeps: {shapes: 1x1x1, tokens: 8}", "cannot go with `shapes`"),
    ("sweeps: {shapes: 1x1x1, batch: 2, a_batch: 3}", "Keep one of the two"),
    ("sweeps: {shapes: 1x1x1, op: [addmm, matmul], alpha: 2}", "at 1x1x1, op matmul: matmul takes"),
    ("sweeps: {shapes: 1x1x1, bias: true}", "takes no bias"),
    ("sweeps: {shapes: 1x1x1, expand: a}", "needs a batch"),
    ("sweeps: {shapes: 1x1x1, op: addmm, alpha: .nan}", "not a finite number"),
    ("sweeps: {shapes: 2^40x2^40x1}", "past the limit of 2^54"),
    ("sweeps: &a [*a]", "no finished anchor"),
    ("sweeps: " + "[" * 21 + "]" * 21, "nested more than 20"),
    ("sweeps: " + "[" * 200_000, "nest"),  # some builds of libyaml stop it first
    (f"```yaml\n{SWEEP}```", "Markdown fence"),
    (ALIAS_BOMB, "once aliases are expanded"),
    (f"sweeps: {{shapes: {{m: &t {THOUSAND}, n: *t, k: *t}}}}", "1,000,000,000 cases"),
    ("#" * (4 * 2**20 + 1), "past the limit of 4 MiB"),
]


@pytest.mark.parametrize(("text", "message"), BAD, ids=[message for _, message in BAD])
def test_a_bad_config_names_the_place_and_the_problem(load, text, message):
    with pytest.raises(InputError) as caught:
        load(text)
    assert message in str(caught.value)
    assert "mine.yaml" in str(caught.value)
    assert str(caught.value).isprintable()


def test_finding_a_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert load_config("hopper") == load_config("configs/hopper.yaml")
    with pytest.raises(InputError, match="Did you mean 'hopper'"):
        load_config("hoper")
    with pytest.raises(InputError, match="there is no file"):
        load_config("elsewhere/hopper.yaml")
    Path("hopper").mkdir()  # say, an earlier run's --out
    assert load_config("hopper").arch.name == "sm90"
    Path("hopper/config.yaml").write_text(SWEEP)
    assert (load_config("hopper").name, len(load_config("hopper").cases)) == ("hopper", 1)


@pytest.mark.parametrize("name", ["smoke", "hopper", "blackwell", "ampere", "edges", "nightly"])
def test_shipped_configs_have_work_for_every_backend_on_a_cpu(name):
    config = load_config(shipped_configs()[name])
    small = [case for case in config.cases if 0 < case.multiply_adds <= config.cpu_budget]
    assert config.name == name
    assert sum(case.dtype.name == "fp32" for case in small) >= 10


def test_edges_reaches_the_edges():
    cases = load_config("edges").cases
    assert {case.op for case in (*cases, *load_config("fp8").cases) if case.k == 0} == set(
        FUNCTIONS
    )
    assert {case.op for case in cases if case.grad} == {*FUNCTIONS, "conv"} - {
        "scaled_mm",
        "grouped_mm",
    }
    assert any(math.prod(case.out_shape) > 2**31 for case in cases)
    assert any(math.prod(case.batch) > 65_535 for case in cases)


def test_loading_imports_nothing_heavy():
    code = "import sys, parity.sweep as s; s.load_config('edges'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "pandas", "torch", "paddle"} & set(modules)

"""Against `torch._scaled_mm`'s log lines and bits, recorded on an H200 with cuBLAS 13.1."""

import json
from pathlib import Path

import pytest

from parity.backends import Target
from parity.core.arch import ARCHS
from parity.cublas.log import read_gemms
from parity.kernel import twin
from parity.kernel.planner import as_called, simplest
from parity.numerics.tensors import bits
from parity.ops import parse_case
from parity.ops.matmul.lowering import make_part
from parity.studies.explain.plans import reproduce

LINES = (Path(__file__).parents[1] / "data/h200_scaled_mm.jsonl").read_text().splitlines()
SEED = 77


@pytest.mark.parametrize("row", list(map(json.loads, LINES)), ids=lambda row: row["case"])
def test_the_log_and_the_search_both_give_the_plan_of_the_bits(row):
    (seen,) = read_gemms(row["log"])
    product = make_part(parse_case(row["case"]), SEED, [[0], row["rows"], row["columns"]])
    plan, hopper = as_called(seen.plan, product), ARCHS["sm90"]
    ours = twin.gemm(product, plan, hopper.tensor_core)
    assert bits(ours)[0].tolist() == row["bits"]
    assert simplest(plan, product) in reproduce(product, ours, Target(hopper, None), None).plans
